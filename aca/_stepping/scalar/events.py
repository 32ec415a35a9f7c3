"""Stopping where an event function reaches zero, and differentiating the time at which it does."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aca._problem.field import Field
from aca._problem.options import Options
from aca._problem.times import precise_dtype
from aca._stepping.crossings import Bracket, NearZero, Scan
from aca._stepping.dense import Dense
from aca._stepping.event_function import (
    EXACT_DERIVATIVES,
    FLAT_EVENT,
    EventFunction,
    derivative,
    refuse_gradient,
)
from aca._stepping.failures import returned_nan
from aca._stepping.interpolant import Interpolant
from aca._torch.transforms import transforms_active
from aca.solvers.combine import State
from aca.solvers.roots import bracket_zero, first_float_at_zero


class Crossing(NamedTuple):
    time: float
    """The last time before the zero, so that a restart from there begins on the same side."""
    reached: float
    """The first time at or past it, one rounding later."""
    component: int


class Event:
    """The event that ends a solve of the scalar loop."""

    def __init__(self, options: Options, field: Field, ends_on_zero: bool) -> None:
        self._field, self._ends_on_zero = field, ends_on_zero
        self._values, device = EventFunction(options, field), field.layout.device
        self._clock = torch.zeros((), dtype=precise_dtype(device), device=device)

    @torch.no_grad()
    def fires_at_start(self, t: float, z: State) -> bool:
        values = _checked(self._values(t, z))
        return bool(((values == 0) & (self._values.directions == 0)).any())

    @torch.no_grad()
    def search(self, interpolant: Interpolant, t0: float, t1: float) -> Bracket | None:
        """The part of a step in which the first crossing lies, if there is one."""
        scan = Scan(
            lambda theta, z: self._values(t0 + theta * (t1 - t0), z), interpolant, self._clock
        )
        if not scan.may_cross():
            return None
        bracket = scan.bracket(NearZero.none(_checked(scan.values)[0]), self._values.directions)
        return bracket if bracket.is_found else None

    @torch.no_grad()
    def locate(self, step: Dense, bracket: Bracket) -> Crossing:
        t0, t1 = step.knots
        inside, outside = (
            t1 if x == 1 else t0 + float(x) * (t1 - t0) for x in (bracket.inside, bracket.outside)
        )
        known = {inside: bracket.at_inside, outside: bracket.at_outside}

        def distance(t: float) -> float:
            if t not in known:
                known[t] = _checked(self._values(t, step.at_one(t)))
            return float(bracket.margins(known[t]).min())

        time, reached = bracket_zero(distance, inside, outside)
        component = int(bracket.margins(known[reached]).argmin())
        if self._ends_on_zero:
            # The function sees a rounded time, so prefer the time that it sees.
            first = first_float_at_zero(distance, time, reached)
            zeros = (t for t in (float(self._field.time(first)), first) if distance(t) == 0)
            time = next(zeros, time)
        return Crossing(time, reached, component)

    def differentiable_time(self, crossing: Crossing, dense: Dense) -> Tensor:
        """The crossing's time, with the gradient that the implicit function theorem gives it.

        These are Newton steps whose residual has value zero: they leave the time where it is, and
        each makes one more order of its derivatives exact.
        """

        def residual(interpolant: Dense, time: Tensor) -> Tensor:
            return self._values(time, interpolant.at_one(crossing.time, time))[crossing.component]

        time = dense.knot_tensor.new_tensor(crossing.time)
        value = residual(dense, time)
        tracked = [x for x in [value, *dense.interpolants] if x.requires_grad]
        if not (tracked or transforms_active()):
            return time
        frozen = [packed.detach() for packed in dense.interpolants]
        interpolant = replace(
            dense, knot_tensor=dense.knot_tensor.detach(), interpolants=frozen, readings=None
        )
        rate = float(derivative(lambda t: residual(interpolant, t), time))
        if rate == 0 or not math.isfinite(rate):
            time = time + sum(x.flatten()[:0].real.sum() for x in tracked)
            refuse_gradient([time], FLAT_EVENT)
            return time
        for order in range(EXACT_DERIVATIVES):
            value = residual(dense, time) if order else value
            time = time - (value - value.detach()).to(time.dtype) / rate
        return time


def _checked(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise returned_nan()
    return values
