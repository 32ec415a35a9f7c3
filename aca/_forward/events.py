"""Stopping where an event function reaches zero, and differentiating the time at which it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._errors import Interrupted, NonFiniteError, OptionError, warn
from aca._forward.dense import Dense
from aca._problem.field import Field, needs_enable_grad
from aca._problem.state import describe
from aca._torch.autograd import is_no_grad_error, transforms_active
from aca.solvers.combine import Scalar, State
from aca.solvers.roots import bracket_zero

_EXACT_DERIVATIVES = 3


class Crossing(NamedTuple):
    time: float
    """The last time before the zero, so that a restart from there begins on the same side."""
    reached: float
    """The first time at or past it, one rounding later."""
    component: int


class Event:
    """An event function, and the side of zero on which each of its components began."""

    def __init__(self, function: Callable[[Tensor, Any], Any], field: Field) -> None:
        self._function = function
        self._field = field
        self._signs: Tensor | None = None

    def has_happened(self, t: float, z: State) -> bool:
        """Whether a component has reached zero. The first call must be for the start."""
        return self._distance(t, z)[0] <= 0

    def locate(self, step: Dense) -> Crossing:
        """Find the first zero on the interpolant of a step that ends past it."""
        t0, t1 = step.knots

        def distance(t: float) -> float:
            size = self._distance(t, step.at_one(t))[0]
            return min(size, 0.0) if t == t1 else size  # the step's own end said so

        time, reached = bracket_zero(distance, t0, t1)
        # Ask just past the root: before it, a component of smaller scale may be nearer to zero.
        for fraction in (0.0, 1e-9, 1e-6, 1e-3, 1.0):
            past = reached + fraction * (t1 - reached)
            size, component = self._distance(past, step.at_one(past))
            if size <= 0:
                break
        return Crossing(time, reached, component)

    def differentiable_time(self, crossing: Crossing, dense: Dense) -> Tensor:
        """The crossing's time, with the gradient that the implicit function theorem gives it.

        These are Newton steps whose residual has value zero: they leave the time where it is, and
        each makes one more order of its derivatives exact.
        """

        def residual(curve: Dense, time: Tensor) -> Tensor:
            return self._values(time, curve.at_one(crossing.time, time))[crossing.component]

        time = dense.knot_tensor.new_tensor(crossing.time)
        value = residual(dense, time)
        if not (value.requires_grad or transforms_active()):
            return time
        frozen = [piece.detach() for piece in dense.pieces]
        curve = replace(dense, knot_tensor=dense.knot_tensor.detach(), pieces=frozen, readings=None)
        rate = _derivative(lambda t: residual(curve, t), time)
        if rate == 0 or not math.isfinite(rate):
            warn(f"event changes at rate {rate} where it fires, so event_t has no gradient.")
            return time
        for order in range(_EXACT_DERIVATIVES):
            value = residual(dense, time) if order else value
            time = time - (value - value.detach()).to(time.dtype) / rate
        return time

    @torch.no_grad()
    def _distance(self, t: float, z: State) -> tuple[float, int]:
        """The least signed component, which is positive until the event, and its index."""
        values = self._values(t, z)
        if self._signs is None:
            self._signs = values.sign()
        least, component = (values * self._signs).min(0)
        if math.isnan(size := float(least)):
            advice = "Check event, and that the state is finite."
            raise Interrupted(NonFiniteError, "event returned NaN", advice)
        return size, int(component)

    def _values(self, t: Scalar, z: State) -> Tensor:
        try:
            values = self._function(self._field.time(t), self._field.layout.present_copy(z))
        except RuntimeError as error:
            if is_no_grad_error(error):
                raise needs_enable_grad("event") from error
            raise
        if not (isinstance(values, Tensor) and values.is_floating_point() and values.numel()):
            came = (
                values.dtype if isinstance(values, Tensor) and values.numel() else describe(values)
            )
            raise OptionError(f"event must return a real floating tensor, but returned {came}.")
        return values.reshape(-1)


def _derivative(function: Callable[[Tensor], Tensor], at: Tensor) -> float:
    if transforms_active():
        return float(torch.func.grad(function)(at).detach())
    at = at.detach().requires_grad_()
    value = function(at)
    if not value.requires_grad:
        return 0.0
    # The event's own tensors may hang on a graph that the caller has yet to use.
    return float(torch.autograd.grad(value, at, retain_graph=True, materialize_grads=True)[0])
