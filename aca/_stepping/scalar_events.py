"""Stopping where an event function reaches zero, and differentiating the time at which it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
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
    narrow,
    refuse_gradient,
)
from aca._stepping.failures import returned_nan
from aca._stepping.leaps import look_beside_leaps, refuse_touch
from aca._torch.graphs import derivative
from aca._torch.host import to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State
from aca.solvers.newton import EXACT_DERIVATIVES, with_implicit_gradient

_MOST_BISECTIONS = 64  # floats are dense without end near 0


class Crossing(NamedTuple):
    """Where the event function reaches zero."""

    time: float
    """The last time before the zero, so that a restart from there begins on the same side."""
    reached: float
    """The first time at or past it, one rounding later."""
    component: int
    """Which of the event function's components crosses."""
    z: State
    """The state at `time`, rounded just as it was when the event function saw it."""


class Event:
    """The event that ends a solve of the scalar loop.

    With `ends_on_zero`, the solve ends where the function is exactly zero, if there is such a time.
    Otherwise it ends just before the zero.
    """

    def __init__(self, options: Options, field: Field, ends_on_zero: bool) -> None:
        self._field = field
        self._ends_on_zero = ends_on_zero
        self._function = EventFunction(options, field)
        device = field.layout.device
        self._zero = torch.zeros((), dtype=precise_dtype(device), device=device)
        """Adding a float to this makes a tensor of it, with no copy to the device."""
        self._largest = self._zero[None].to(field.layout.time_dtype)
        """The largest magnitude that each component has had."""
        self._rounding: Tensor | None = None
        self.roughness = 0.0
        """`Scan.roughness` of the latest step."""

    @torch.no_grad()
    def fires_at_start(self, t: float, z: State) -> bool:
        values = _checked(self._function(t, z))
        return bool(self._function.fires_at_start(values).any())

    @torch.no_grad()
    def find(self, interpolant: Interpolant, t0: float, t1: float) -> Crossing | None:
        """The first crossing in a step, if there is one."""

        def values(theta: Tensor, z: State) -> Tensor:
            return self._function(t0 + theta * (t1 - t0), z)

        def time_at(theta: Tensor) -> float:
            return t1 if theta == 1 else t0 + float(theta) * (t1 - t0)

        def state_at(t: float) -> State:
            return interpolant.at_one(self._zero + (t - t0) / (t1 - t0))

        # Most steps are cleared by the function's values at a few nodes.
        scan = Scan(values, interpolant, self._zero, self._rounding)
        self._rounding = scan.rounding
        self._largest = scan.values.abs().amax(0).fmax(self._largest)
        on_host = to_host([scan.roughness(self._largest), scan.may_cross()])
        self.roughness, may_cross = on_host[:, 0].tolist()
        if not may_cross:
            return None

        # Look for two nodes with a crossing between them.
        scan.resolve(self._largest)
        start = self._zero + t0
        end = self._zero + t1
        touch = look_beside_leaps(scan, slice(None), start, end)
        near = NearZero.none(_checked(scan.values)[0])
        bracket = scan.bracket(near, self._function.directions)
        refuse_touch(touch, bracket, start, end)
        if not bracket.is_found:
            return None

        bracket = narrow(bracket, values, interpolant, start, end)
        time = time_at(bracket.inside)
        reached = time_at(bracket.outside)
        z = interpolant.at_one(bracket.inside)

        def margin(t: float) -> float:
            return float(bracket.margins(self._function(t, state_at(t))).min())

        if self._ends_on_zero:
            # The function sees a rounded time, so prefer the time that it sees.
            first = _first_float_at_zero(margin, time, reached, self._field.layout.time_dtype)
            for candidate in (float(self._field.time(first)), first):
                if margin(candidate) == 0:
                    time = candidate
                    z = state_at(candidate)
                    break
        component = int(bracket.margins(_checked(bracket.at_outside)).argmin())
        return Crossing(time, reached, component, z)

    def differentiable_time(self, crossing: Crossing, dense: DenseOutput) -> Tensor:
        """The crossing's time, with its gradient. `dense` has the step in which it lies.

        The time is a root of the residual g(t, z(t)), so the implicit function theorem applies.
        """

        def residual(output: DenseOutput, time: Tensor) -> Tensor:
            z = output.at_one(output.direction * time)
            return self._function(time, z)[crossing.component]

        time = self._zero + crossing.time
        tracked = [x for x in [residual(dense, time), *dense.interpolants] if x.requires_grad]
        if not (tracked or transforms_active()):
            return time

        frozen = [packed.detach() for packed in dense.interpolants]
        constant = replace(dense, interpolants=frozen, spans=dense.spans.detach(), readings=None)
        rate = float(derivative(partial(residual, constant), time))
        if rate == 0 or not math.isfinite(rate):
            # These empty sums join the time to the graph, so that differentiating it can raise.
            time = time + sum(x.flatten()[:0].real.sum() for x in tracked)
            refuse_gradient([time], FLAT_EVENT)
            return time

        def newton_step(t: Tensor) -> Tensor:
            return residual(dense, t).to(t.dtype) / rate

        return with_implicit_gradient(time, newton_step, EXACT_DERIVATIVES)


def _first_float_at_zero(
    margin: Callable[[float], float], inside: float, outside: float, dtype: torch.dtype
) -> float:
    """Bisect a narrow bracket until `margin` is exactly zero, or no time of this dtype is left."""
    rounded = np.float64 if dtype == torch.float64 else np.float32
    at_outside = margin(outside)
    for _ in range(_MOST_BISECTIONS):
        middle = (inside + outside) / 2
        if at_outside == 0 or rounded(middle) in (rounded(inside), rounded(outside)):
            break
        at_middle = margin(middle)
        if at_middle > 0:
            inside = middle
        else:
            outside = middle
            at_outside = at_middle
    return outside


def _checked(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise returned_nan()
    return values
