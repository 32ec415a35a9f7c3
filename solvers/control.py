"""Step size control (Hairer, Nørsett and Wanner, section II.4).

Each rule is a pure function of floats, or of tensors with an entry per sample; see `algebra`. Time
always increases in the rules, so a solve that runs backwards passes its times negated. The
controllers at the end apply the rules to one trajectory, whose times are floats and may decrease.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from aca.solvers.algebra import (
    Mask,
    Number,
    State,
    cast_like,
    clamp,
    floor,
    logical_not,
    maximum,
    minimum,
    resolution,
    where,
)
from aca.solvers.tolerance import Tolerance

# The native engine reads the public constants by name; see `_compile.native.source`.
CAUTIOUS_STEP = 1e-6  # the first step, if the start tells nothing of its size
MOST_NON_FINITE_TRIALS = 30  # the step has shrunk by 1e-21 by then
STRETCH = 1.01  # a step may grow by this much to reach a stop, rather than leave a sliver
LEAST_SHRINKAGE = 0.95  # after a rejection, whatever the safety factor is
GRID_ROUNDINGS = 4  # a grid point within so many roundings of a stop is that stop
MOST_GRID_SLACK = 0.01  # but never one that is farther away than this share of a step
TRIAL_SHARE = 0.01  # by which the trial for the first step changes the state
LEAST_SIZE = 1e-5  # of a state or slope, in units of the tolerance; less tells nothing of the step
LEAST_RATE = 1e-15  # likewise; below this the solution is at rest
SHARE_AT_REST = 1e-3  # of the way to the first stop
MOST_DEFECT = 30  # in units of the tolerance; a sound step's interpolant stays well below it
LEAST_JUMP_ERROR = 1e-3  # a step with less has not been held back by a jump
ROUGHER = 30  # the factor that makes a step rough; see `RoughSteps`
BISECTIONS = 14  # of a step, in search of a jump
LEFT_OF_JUMP = 1 / 3  # the share of a jump that is left after them, at least
NARROW_HALVINGS = 2  # a transition that is left after so many may fall between a step's stages
LEFT_OUTSIDE = 0.1  # the most change beside a transition, relative to that inside
LEAST_JUMP = 1e-3  # relative to the slope; a smaller one adds no term that matters
STEEPEST = 1e-4  # for these three, see `is_too_steep` in `_switches/chord.py`
MOST_BEND = 0.3
LEAST_MOVED = 10
MISSED_INPUT = 1.01  # an error that rejects a step, and hardly shortens the next attempt
_TINY = 1e-300  # in place of a zero, by which a float cannot be divided


@dataclass(frozen=True)
class StepLimits:
    """Bounds on the size of an adaptive step, and on its ratio to the step before."""

    safety: float = 0.9
    min_step: float = 0.0
    max_step: float = math.inf
    most_growth: float = 10.0
    most_shrinkage: float = 0.2


class ControllerState(NamedTuple):
    """What the adaptive controller remembers from one attempt to the next."""

    h: Number
    """The size that the next attempt would have if no stop were near."""
    was_rejected: Mask
    non_finite_trials: Number
    """How many attempts in a row have had an error of NaN or inf."""

    @classmethod
    def starting_at(cls, h: Number, limits: StepLimits) -> ControllerState:
        h = clamp(h, limits.min_step, limits.max_step)
        if not isinstance(h, Tensor):
            return cls(h, was_rejected=False, non_finite_trials=0)
        return cls(
            h,
            was_rejected=torch.zeros_like(h, dtype=torch.bool),
            non_finite_trials=torch.zeros_like(h, dtype=torch.long),
        )

    def limited(self, longest: Number, limits: StepLimits) -> ControllerState:
        """The state whose next attempt is at most this long."""
        return self._replace(h=maximum(minimum(self.h, longest), limits.min_step))


class Proposal(NamedTuple):
    """Where an attempt ends."""

    end: Number
    lands: Mask
    """Whether that end is the next stop: a time that the steps must land on."""


def propose(t: Number, stop: Number, state: ControllerState, limits: StepLimits) -> Proposal:
    """The end of the next attempt from `t`: after `state.h`, or at `stop` if it is near."""
    least = resolution(t)
    h = maximum(state.h, least)
    longest = where(state.was_rejected, h, minimum(STRETCH * h, limits.max_step))
    lands = stop - t <= longest + least
    return Proposal(where(lands, stop, t + h), lands)


def propose_on_grid(t: Number, stop: Number, t0: Number, h: Number, eps: float) -> Proposal:
    """The next of the points t0 + n·h, unless it is past `stop` or within rounding of it.

    `eps` is the precision of the times that the user gave.
    """

    def slack(time: Number) -> Number:
        return minimum(GRID_ROUNDINGS * eps * (abs(t0) + abs(time)) / h, MOST_GRID_SLACK)

    n = floor((t - t0) / h + slack(t)) + 1
    n = where(t0 + n * h > t, n, n + 1)  # a step of a few roundings is beyond the slack
    lands = (stop - t0) / h - n <= slack(stop)
    return Proposal(where(lands, stop, t0 + n * h), lands)


def accept_or_reject(
    t: Number,
    proposal: Proposal,
    error: Number,
    state: ControllerState,
    error_order: int,
    limits: StepLimits,
) -> tuple[Mask, Mask, ControllerState]:
    """Whether the attempt is accepted, whether it leaves no shorter one to try, and the new state.

    `error` is in units of the tolerance, and at most 1 is accepted. The next step is this one times
    safety·error^(-1 / error_order), within the `limits`.
    """
    h = proposal.end - t
    is_accepted = error <= 1
    is_finite = error < math.inf
    trials = where(is_finite, 0, state.non_finite_trials + 1)
    cannot_shrink = (trials >= MOST_NON_FINITE_TRIALS) | (h <= 3 * resolution(t))
    if limits.min_step > 0:
        cannot_shrink = cannot_shrink | is_at_min_step(t, h, limits)

    ideal = where(is_finite, limits.safety * maximum(error, _TINY) ** (-1 / error_order), 0.0)
    factor = clamp(ideal, limits.most_shrinkage, limits.most_growth)
    # Growth straight after a rejection tends to be rejected again.
    grown = h * where(state.was_rejected, minimum(factor, 1), factor)
    # A step that lands was cut short by the stop, not by its error.
    grown = where(proposal.lands, maximum(grown, state.h), grown)
    following = where(is_accepted, grown, h * minimum(factor, LEAST_SHRINKAGE))
    is_rejected = logical_not(is_accepted)
    state = ControllerState(clamp(following, limits.min_step, limits.max_step), is_rejected, trials)
    return is_accepted, is_rejected & cannot_shrink, state


def is_at_min_step(t: Number, h: Number, limits: StepLimits) -> Mask:
    return (limits.min_step > 0) & (h <= limits.min_step + 2 * resolution(t))


@dataclass(frozen=True)
class InputGuard:
    """Keeps the steps from passing over an input of the field, which no stage has seen.

    It asks for a number of steps over the whole span, or for a number of samples inside longer
    steps. Each number is 0 if it does not apply. A state is at rest while its error estimate and
    its change both vanish.
    """

    vanishing_error: float
    vanishing_change: float = 1.0
    """Both are in units of the tolerance."""
    steps_at_rest: int = 0
    steps_in_motion: int = 0
    samples_at_rest: int = 0
    samples_in_motion: int = 0

    def is_at_rest(self, error: Number, tolerance: Tolerance, z0: State, z1: State) -> Mask:
        is_exact = error < self.vanishing_error
        if is_exact is False:  # spares the scalar loop a norm
            return False
        change = [end.detach() - start.detach() for start, end in zip(z0, z1, strict=True)]
        return is_exact & (tolerance.error_norm([change], z0, z1) < self.vanishing_change)

    def longest_step(self, is_at_rest: Mask, span: Number) -> Number:
        in_motion = span / self.steps_in_motion if self.steps_in_motion else math.inf
        at_rest = span / self.steps_at_rest if self.steps_at_rest else math.inf
        return where(is_at_rest, at_rest, in_motion)

    def pieces(self, is_at_rest: Mask, h: Number, span: Number, limits: StepLimits) -> Number:
        """Into how many pieces the samples cut a step. Below 2, it has no sample."""
        samples = where(is_at_rest, self.samples_at_rest, self.samples_in_motion)
        # A step that is only a little too long needs none, nor one that could not be shortened.
        pieces = -floor(-h / span * samples / STRETCH)
        return where(h > 2 * limits.min_step, pieces, 0)


class RoughSteps:
    """Tells which accepted steps may hold a jump of the field, from the error control's own record.

    Error control closes in on a jump with rejections. The step that finally passes it lies inside a
    rejected attempt. Its error is far larger than the step before would predict for its length, or
    it is far shorter than that attempt. This runs on the host, on arrays of samples or on floats.
    """

    def __init__(self, error_order: int) -> None:
        self._error_order = error_order
        self._rejected_until: Number = -math.inf
        self._error_constant: Number = math.nan
        """error / h^order of the latest accepted step, or at first of the first attempt."""
        self._longest_rejected: Number = 0.0
        """Among the rejected attempts that overlap each other up to `_rejected_until`."""

    @np.errstate(all="ignore")
    def judge(self, t: Number, end: Number, error: Number, is_accepted: Mask) -> Mask:
        """Take note of an attempt from `t` to `end`. Returns whether it is accepted, and rough."""
        constant = error / np.power(end - t, self._error_order)
        is_inside = t < self._rejected_until
        is_sudden = constant > ROUGHER * self._error_constant
        has_collapsed = ROUGHER * (end - t) < self._longest_rejected
        is_rough = is_inside & (error > LEAST_JUMP_ERROR) & (is_sudden | has_collapsed)

        is_new = (is_accepted | np.isnan(self._error_constant)) & (end > t)
        self._error_constant = np.where(is_new, constant, self._error_constant)
        longest = np.maximum(is_inside * self._longest_rejected, end - t)
        self._longest_rejected = np.where(is_accepted, self._longest_rejected, longest)
        until = np.maximum(self._rejected_until, end)
        self._rejected_until = np.where(is_accepted, self._rejected_until, until)
        return is_accepted & is_rough

    def restart(self, is_new: Mask = True) -> None:
        """After a known jump of the field or the state, the steps so far predict nothing."""
        self._error_constant = np.where(is_new, math.nan, self._error_constant)


def first_error(error_order: int) -> float:
    """The error that the first step aims at.

    The book has 0.01. High-order methods have error constants near 1e-3, and would spend whole
    steps on growing out of that. A step that is too long costs one attempt.
    """
    return 10 if error_order >= 5 else 0.01


def initial_step(
    slope_after: Callable[[Number], State],
    room: Number,
    z0: State,
    slope: State,
    tolerance: Tolerance,
    error_order: int,
) -> Number:
    """A first step size. `slope_after(h)` is the slope at the end of an Euler step of length h.

    `room` is the distance to the first stop, beyond which the field is not evaluated.

    In units of the tolerance, let d0 be the size of the state, d1 that of its slope, and d2 that of
    the slope's rate of change over a trial step h0 = 0.01·d0 / d1. The result is the h for which
    max(d1, d2)·h^error_order is `first_error`, but at most 100·h0.
    """
    z0 = [x.detach() for x in z0]
    slope = [x.detach() for x in slope]
    scale = tolerance.scale(z0, z0)
    d0 = cast_like(tolerance.size(z0, scale), room)
    d1 = cast_like(tolerance.size(slope, scale), room)
    informative = (d0 > LEAST_SIZE) & (d1 > LEAST_SIZE) & (d0 + d1 < math.inf)
    h0 = where(informative, TRIAL_SHARE * d0 / maximum(d1, _TINY), CAUTIOUS_STEP)
    h0 = minimum(h0, room / 2)

    ahead = slope_after(h0)
    change = tolerance.size([b.detach() - a for a, b in zip(slope, ahead, strict=True)], scale)
    rate = maximum(d1, change / maximum(h0, _TINY))
    longest = 1 / TRIAL_SHARE * h0
    ideal = (first_error(error_order) / maximum(rate, _TINY)) ** (1 / error_order)
    h = minimum(longest, ideal)
    at_rest = where(room < math.inf, SHARE_AT_REST * room, CAUTIOUS_STEP)
    h = where(rate <= LEAST_RATE, at_rest, h)
    return where((d1 + change < math.inf) & (h0 > 0), h, h0)


# The controllers of the scalar loop.


class Controller(Protocol):
    """Proposes the end of each attempt, and accepts or rejects it. One serves one solve."""

    def propose(self, t: float) -> float:
        """The end of the next attempt from `t`."""

    def accept(self, error: float) -> bool:
        """Whether to accept that attempt, whose error is given in units of the tolerance."""

    def limit_next(self, longest: float) -> None:
        """Keep the next attempt at most this long."""
        return


class Stalled(Exception):
    """No step that the controller may take meets the tolerance."""


class GridController(Controller):
    """Steps through given times and accepts every step."""

    def __init__(self, ends: Iterable[float]) -> None:
        self._ends = iter(ends)

    def propose(self, t: float) -> float:
        return next(self._ends)

    def accept(self, error: float) -> bool:
        return True


def uniform_grid(t0: float, h: float, stops: Sequence[float], eps: float) -> Iterator[float]:
    """The points t0 + n·h after t0, merged with `stops`, the last of which is the end."""
    direction = math.copysign(1, h)
    start = direction * t0
    t = start
    for stop in stops:
        lands = False
        while not lands:
            t, lands = propose_on_grid(t, direction * stop, start, abs(h), eps)
            yield stop if lands else direction * t


class AdaptiveController(Controller):
    """Chooses each step by the error of the last, and lands on each of `stops`."""

    def __init__(self, h: float, error_order: int, stops: Sequence[float], limits: StepLimits):
        self._error_order = error_order
        self._limits = limits
        self._stops = list(reversed(stops))  # the next stop is the last
        self._state = ControllerState.starting_at(h, limits)

    def propose(self, t: float) -> float:
        stop = self._stops[-1]
        direction = math.copysign(1, stop - t)
        self._t = direction * t
        self._proposal = propose(self._t, direction * stop, self._state, self._limits)
        return direction * self._proposal.end

    def accept(self, error: float) -> bool:
        is_accepted, has_stalled, self._state = accept_or_reject(
            self._t, self._proposal, error, self._state, self._error_order, self._limits
        )
        if has_stalled:
            raise Stalled
        if is_accepted and self._proposal.lands:
            self._stops.pop()
        return is_accepted

    def limit_next(self, longest: float) -> None:
        self._state = self._state.limited(longest, self._limits)
