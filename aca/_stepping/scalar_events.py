"""Stopping where an event function reaches zero, and differentiating the time at which it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aca._field.field import Field
from aca._field.state import precise_dtype
from aca._options import Options
from aca._stepping.dense import DenseOutput, Interpolant
from aca._stepping.events import (
    FLAT_EVENT,
    EventFunction,
    NearZero,
    Scan,
    derivative,
    narrow,
    refuse_gradient,
)
from aca._stepping.failures import returned_nan
from aca._stepping.leaps import look_beside_leaps, refuse_touch
from aca._torch.host import to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State
from aca.solvers.newton import EXACT_DERIVATIVES, with_implicit_gradient


class Crossing(NamedTuple):
    time: float
    """The last time before the zero, so that a restart from there begins on the same side."""
    reached: float
    """The first time at or past it, one rounding later."""
    component: int
    z: State
    """The state at `time`, rounded just as it was when the event function saw it."""


class Event:
    """The event that ends a solve of the scalar loop."""

    def __init__(self, options: Options, field: Field, ends_on_zero: bool) -> None:
        self._field, self._ends_on_zero = field, ends_on_zero
        self._values, device = EventFunction(options, field), field.layout.device
        self._clock = torch.zeros((), dtype=precise_dtype(device), device=device)
        self._largest = self._clock[None].to(field.layout.time_dtype)
        self._rounding: Tensor | None = None
        self.roughness = 0.0
        """`Scan.roughness` of the latest step."""

    @torch.no_grad()
    def fires_at_start(self, t: float, z: State) -> bool:
        return bool(self._values.fires_at_start(_checked(self._values(t, z))).any())

    @torch.no_grad()
    def find(self, interpolant: Interpolant, t0: float, t1: float) -> Crossing | None:
        """The first crossing in a step, if there is one."""

        def values(theta: Tensor, z: State) -> Tensor:
            return self._values(t0 + theta * (t1 - t0), z)

        def time_at(theta: Tensor) -> float:
            return t1 if theta == 1 else t0 + float(theta) * (t1 - t0)

        scan = Scan(values, interpolant, self._clock, self._rounding)
        self._rounding = scan.rounding
        self._largest = scan.values.abs().amax(0).fmax(self._largest)
        self.roughness, may_cross = to_host([scan.roughness(self._largest), scan.may_cross()])[
            :, 0
        ].tolist()
        if not may_cross:
            return None
        scan.resolve(self._largest)
        ends = self._clock + t0, self._clock + t1
        touch = look_beside_leaps(scan, slice(None), *ends)
        bracket = scan.bracket(NearZero.none(_checked(scan.values)[0]), self._values.directions)
        refuse_touch(touch, bracket, *ends)
        if not bracket.is_found:
            return None
        bracket = narrow(bracket, values, interpolant, *ends)
        time, reached = time_at(bracket.inside), time_at(bracket.outside)

        z = interpolant.at_one(bracket.inside)

        def state_at(t: float) -> State:
            return interpolant.at_one(self._clock + (t - t0) / (t1 - t0))

        def margin(t: float) -> float:
            return float(bracket.margins(self._values(t, state_at(t))).min())

        if self._ends_on_zero:
            # The function sees a rounded time, so prefer the time that it sees.
            first = _first_float_at_zero(margin, time, reached)
            zeros = (t for t in (float(self._field.time(first)), first) if margin(t) == 0)
            if (zero := next(zeros, None)) is not None:
                time, z = zero, state_at(zero)
        component = int(bracket.margins(_checked(bracket.at_outside)).argmin())
        return Crossing(time, reached, component, z)

    def differentiable_time(self, crossing: Crossing, dense: DenseOutput) -> Tensor:
        """The crossing's time, with its gradient. `dense` has the step in which it lies."""

        def residual(output: DenseOutput, time: Tensor) -> Tensor:
            return self._values(time, output.at_one(output.direction * time))[crossing.component]

        time = self._clock + crossing.time
        tracked = [x for x in [residual(dense, time), *dense.interpolants] if x.requires_grad]
        if not (tracked or transforms_active()):
            return time
        frozen = [packed.detach() for packed in dense.interpolants]
        constant = replace(dense, interpolants=frozen, spans=dense.spans.detach(), readings=None)
        rate = float(derivative(partial(residual, constant), time))
        if rate == 0 or not math.isfinite(rate):
            time = time + sum(x.flatten()[:0].real.sum() for x in tracked)
            refuse_gradient([time], FLAT_EVENT)
            return time
        return with_implicit_gradient(
            time, lambda t: residual(dense, t).to(t.dtype) / rate, EXACT_DERIVATIVES
        )


def _first_float_at_zero(g: Callable[[float], float], inside: float, outside: float) -> float:
    """Bisect a narrow bracket until `g` is exactly zero, or no float lies between its ends."""
    for _ in range(64):  # floats are dense without end near 0
        if g(outside) == 0 or (middle := (inside + outside) / 2) in (inside, outside):
            break
        inside, outside = (middle, outside) if g(middle) > 0 else (inside, middle)
    return outside


def _checked(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise returned_nan()
    return values
