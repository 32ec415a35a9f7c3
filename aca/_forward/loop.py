"""The forward loop. There is one, for every gradient mode, and it knows nothing of adjoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aca._errors import Interrupted, NonFiniteError, SolveError, StepLimitError, StepSizeError, warn
from aca._problem.problem import Problem
from aca._problem.times import as_float
from aca.solvers.combine import Scalar, State, VectorField
from aca.solvers.control import (
    AdaptiveController,
    Controller,
    GridController,
    Stalled,
    initial_step,
)
from aca.solvers.stepper import Step


class Opening(NamedTuple):
    """A step's first stage, and the mark from before it was evaluated."""

    slope: State
    mark: Any = None


class Accepted(NamedTuple):
    t0: float
    t1: float
    step: Step
    opening: Any
    """The mark from before the step's first stage, which an earlier step may have evaluated."""
    attempt: Any
    """The mark from before its other stages."""


def no_bookmark() -> None:
    return None


class Loop:
    """Takes the steps of one solve.

    `mark` is called wherever a step may later be resumed, and its results are handed back with
    the accepted steps.
    """

    def __init__(
        self, problem: Problem, field: VectorField, mark: Callable[[], Any] = no_bookmark
    ) -> None:
        self.problem = problem
        self.field = field
        self.mark = mark
        self.stepper = problem.stepper
        self.opening: Opening | None = None
        self._advanced: Any = None
        self._announced = False
        self._h = 0.0

    def open(self) -> Opening:
        """Evaluate the first stage of the solve. A caller may do so early, to learn from it."""
        problem, timeline = self.problem, self.problem.timeline
        if self.opening is None:
            if problem.tolerance is None and problem.habits.before_attempt is not None:
                self._h = next(timeline.fixed_steps()) - timeline.start
                self._announce(timeline.start, problem.z0)
            self.opening = self._evaluate_opening(timeline.opening_time(), problem.z0)
        return self.opening

    def steps(self) -> Iterator[Accepted]:
        problem, timeline, stats = self.problem, self.problem.timeline, self.problem.stats
        t, z, end = timeline.start, problem.z0, timeline.end
        controller = self._controller(self.open().slope)
        while t != end:
            accepted = self._attempt(controller, t, z)
            if accepted is None:
                stats.rejected += 1
                continue
            t, z = accepted.t1, accepted.step.z1
            stats.accepted += 1
            stats.step_times.append(t)
            yield accepted
            carry = None if timeline.jumps_at(t) else self.stepper.carry(accepted.step)
            self.opening = None if carry is None else Opening(carry, self._advanced)
            del accepted, carry  # or its stages would live through the next step
        if forced := getattr(controller, "forced_steps", 0):
            warn(f"{forced} steps of min_step={problem.limits.min_step} missed the tolerance.")

    def explain(self, cause: Interrupted | Stalled) -> SolveError:
        """The error for a solve that stopped here."""
        problem, stats = self.problem, self.problem.stats
        if isinstance(cause, Stalled):
            cause = _why_stalled(cause, problem.limits.min_step)
        t, timeline = stats.step_times[-1], problem.timeline
        message = (
            f"The solve from {timeline.start:.6g} to {timeline.end:.6g} stopped at t={t:.9g}, after "
            f"{stats.accepted} steps and with h={abs(self._h):.3g}: {cause.reason}. {cause.advice}"
        )
        if cause.kind is StepLimitError and problem.options.event is not None:
            message += " Check that event can reach zero in this direction of time."
        if cause.kind is StepLimitError and problem.stepper.carries_state:
            message += " The leapfrog methods are unstable where solutions decay: try another."
        return cause.kind(message, t, abs(self._h), stats)

    def _attempt(self, controller: Controller, t0: float, z: State) -> Accepted | None:
        problem, field, stepper = self.problem, self.field, self.stepper
        t1 = controller.propose(t0)
        self._h = t1 - t0
        interval = problem.timeline.interval(t0, t1)
        if problem.habits.before_attempt is not None:
            self._announce(t0, z)
            self._announced = False
        opening = self.opening = self.opening or self._evaluate_opening(interval.first, z)
        attempt = self.mark()
        step = stepper.advance(field, interval, z, opening.slope)
        self._advanced = self.mark()
        error = stepper.error_size(field, step, problem.tolerance) if problem.tolerance else 0.0
        problem.field.check_results()
        is_accepted = controller.judge(t0, t1, error)
        if problem.options.callback is not None:
            self._tell(problem.options.callback, t0, z, is_accepted)
        return Accepted(t0, t1, step, opening.mark, attempt) if is_accepted else None

    def _evaluate_opening(self, t: Scalar, z: State) -> Opening:
        mark = self.mark()
        return Opening(self.field(t, z), mark)

    def _announce(self, t: float, z: State) -> None:
        if not self._announced and self.problem.habits.before_attempt is not None:
            self._tell(self.problem.habits.before_attempt, t, z)
            self._announced = True

    def _tell(self, callback: Callable[..., object], t: float, z: State, *more: bool) -> None:
        self.mark()  # so that the next one can tell what the callback changed
        copy = [member.clone() for member in z]
        callback(t, self._h, self.problem.field.layout.present(copy), *more)

    def _controller(self, slope: State) -> Controller:
        problem, timeline, order = self.problem, self.problem.timeline, self.stepper.error_order
        if problem.tolerance is None or order is None:
            return GridController(timeline.fixed_steps())
        if problem.options.h is not None:
            h = abs(as_float(problem.options.h))
        else:
            room = timeline.stops[0] - timeline.start
            t0 = as_float(timeline.opening_time())
            h = initial_step(self.field, t0, room, problem.z0, slope, problem.tolerance, order)
        return AdaptiveController(h, order, timeline.stops, problem.limits)


def _why_stalled(stalled: Stalled, min_step: float) -> Interrupted:
    if stalled.non_finite and not stalled.at_min_step:
        return Interrupted(
            NonFiniteError,
            "the state or func's result is NaN or inf, however short the step",
            "Check z0, the parameters, and func near this time.",
        )
    if stalled.at_min_step:
        return Interrupted(
            NonFiniteError if stalled.non_finite else StepSizeError,
            f"a step of min_step={min_step} "
            + ("gives NaN or inf" if stalled.non_finite else "misses the tolerance"),
            "Lower min_step, or loosen rtol and atol.",
        )
    return Interrupted(
        StepSizeError,
        "the tolerance needs a step below the resolution of time",
        "The solution may blow up here. If func jumps here, pass jump_t; or loosen the tolerance.",
    )
