"""Where the next step ends. All of this is arithmetic on Python floats."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from aca.solvers.combine import State, combine
from aca.solvers.stepper import VectorField
from aca.solvers.tolerance import Tolerance

CAUTIOUS_STEP = 1e-6
MOST_NON_FINITE_TRIALS = 30  # the step has shrunk by 1e-21 by then
STRETCH = 1.01  # a step may grow by this much to reach a stop, rather than leave a sliver


class Controller(Protocol):
    """Proposes the end of each attempt, and accepts or rejects it. One serves one solve."""

    def propose(self, t: float) -> float:
        """The end of the next attempt from `t`."""

    def judge(self, t0: float, t1: float, error: float) -> bool:
        """Whether to accept the attempt, whose error is given in units of the tolerance."""

    def limit_next(self, longest: float) -> None:
        """Keep the next attempt at most this long."""
        return


class GridController(Controller):
    """Steps through given times and accepts every step."""

    def __init__(self, ends: Iterable[float]) -> None:
        self._ends = iter(ends)

    def propose(self, t: float) -> float:
        return next(self._ends)

    def judge(self, t0: float, t1: float, error: float) -> bool:
        return True


def uniform_grid(t0: float, h: float, stops: Sequence[float], eps: float) -> Iterator[float]:
    """The points t0 + n·h after t0, merged with `stops`, the last of which is the end.

    A point within rounding of a stop gives way to it; `eps` is the precision of the inputs.
    """
    n = 1
    for stop in stops:
        slack = min(4 * eps * (abs(t0) + abs(stop)) / abs(h), 0.01)
        while (steps_left := (stop - t0) / h - n) >= -slack:
            if steps_left > slack:
                yield t0 + n * h
            n += 1
        yield stop


@dataclass(frozen=True)
class StepLimits:
    """Bounds on the size of an adaptive step, and on its ratio to the step before."""

    safety: float = 0.9
    min_step: float = 0.0
    max_step: float = math.inf
    most_growth: float = 10.0
    most_shrinkage: float = 0.2


@dataclass(frozen=True)
class IdleLimit:
    """Keeps the steps short while their error estimate vanishes, for a field that reads `t`.

    Otherwise the steps of a solution at rest would grow until they pass over the field's input.
    """

    vanishing_error: float
    """In units of the tolerance."""
    steps: int
    """The number of steps that it asks for over the whole span."""

    def longest_step(self, error: Any, span: Any) -> Any:
        """After a step with this error. The arguments are floats, or tensors by sample."""
        if isinstance(error, float):
            return span / self.steps if error < self.vanishing_error else math.inf
        return torch.where(error < self.vanishing_error, span / self.steps, math.inf)


class Stalled(Exception):
    """No step that the controller may take meets the tolerance."""

    def __init__(self, *, non_finite: bool, at_min_step: bool) -> None:
        self.non_finite = non_finite
        self.at_min_step = at_min_step


class AdaptiveController(Controller):
    """The elementary controller of Hairer, Nørsett and Wanner, section II.4."""

    def __init__(self, h: float, error_order: int, stops: Sequence[float], limits: StepLimits):
        self._limits = limits
        self.h = self._clamp(h)
        """The size that the next attempt would have if no stop were near."""
        self._exponent = -1 / error_order
        self._stops = list(reversed(stops))
        self._rejections = self._non_finite_trials = 0

    def propose(self, t: float) -> float:
        stop = self._stops[-1]
        h = max(self.h, _resolution(t))
        longest = h if self._rejections else min(STRETCH * h, self._limits.max_step)
        if abs(stop - t) <= longest + _resolution(t):
            return stop
        return t + math.copysign(h, stop - t)

    def judge(self, t0: float, t1: float, error: float) -> bool:
        h = abs(t1 - t0)
        if not error <= 1:
            self._require_room_to_shrink(t0, h, error)
            self._rejections += 1
            self.h = self._clamp(h * min(self._factor(error), 0.95))
            return False
        # Growth straight after a rejection tends to be rejected again.
        grown = h * min(self._factor(error), 1 if self._rejections else math.inf)
        if t1 == self._stops[-1]:  # cut short by the stop, not by its error
            self._stops.pop()
            grown = max(grown, self.h)
        self.h = self._clamp(grown)
        self._rejections = self._non_finite_trials = 0
        return True

    def limit_next(self, longest: float) -> None:
        self.h = self._clamp(min(self.h, longest))

    def _require_room_to_shrink(self, t: float, h: float, error: float) -> None:
        finite = math.isfinite(error)
        self._non_finite_trials = 0 if finite else self._non_finite_trials + 1
        min_step = self._limits.min_step
        at_min_step = min_step > 0 and h <= min_step + 2 * _resolution(t)
        hopeless = self._non_finite_trials >= MOST_NON_FINITE_TRIALS
        if at_min_step or hopeless or h <= 3 * _resolution(t):
            raise Stalled(non_finite=not finite, at_min_step=at_min_step)

    def _factor(self, error: float) -> float:
        limits = self._limits
        if error == 0:
            return limits.most_growth
        ideal = limits.safety * error**self._exponent if math.isfinite(error) else 0.0
        return min(limits.most_growth, max(limits.most_shrinkage, ideal))

    def _clamp(self, h: float) -> float:
        return min(max(h, self._limits.min_step), self._limits.max_step)


def _resolution(t: float) -> float:
    """The shortest step from `t` that rounding does not swallow."""
    return max(4 * math.ulp(t), 1e-300)


def initial_step(
    field: VectorField,
    t0: float,
    room: float,
    z0: State,
    slope: State,
    tolerance: Tolerance,
    error_order: int,
) -> float:
    """A first step size, by the rule of Hairer, Nørsett and Wanner, section II.4.

    `room` is the signed distance to the first stop, beyond which the field is not evaluated.
    """
    with torch.no_grad():
        scale = tolerance.scale(z0, z0)
        d0, d1 = tolerance.size(z0, scale), tolerance.size(slope, scale)
    informative = 1e-5 < d0 < math.inf and 1e-5 < d1 < math.inf
    h0 = min(0.01 * d0 / d1 if informative else CAUTIOUS_STEP, abs(room) / 2)
    signed = math.copysign(h0, room)
    ahead = field(t0 + signed, combine(z0, signed, ((0, 1.0),), [slope]))
    with torch.no_grad():
        change = tolerance.size([b - a for a, b in zip(slope, ahead, strict=True)], scale)
    if not math.isfinite(d1 + change) or h0 == 0:
        return h0
    rate = max(d1, change / h0)
    if rate <= 1e-15:
        return max(CAUTIOUS_STEP, 1e-3 * h0)
    return min(100 * h0, (first_aim(error_order) / rate) ** (1 / error_order))


def first_aim(error_order: int) -> float:
    # The book aims at 0.01. High-order methods have error constants near 1e-3, and would spend
    # whole steps on growing out of that; a first step that is too long costs only one attempt.
    return 10 if error_order >= 5 else 0.01
