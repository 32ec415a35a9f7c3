"""The forward loop. It serves every gradient mode, and knows nothing of adjoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from aca._field.state import Layout
from aca._problem.problem import ScalarProblem
from aca._stats import Stats
from aca._stepping.failures import unsolved_step, why_stalled
from aca._torch.host import is_any
from aca.solvers.algebra_combine import State
from aca.solvers.control_controllers import Stalled
from aca.solvers.stepper import Carry, Interval, Step, Stepping, VectorField


class Attempt(NamedTuple):
    """A step, and the controller's verdict on it."""

    t0: float
    t1: float
    step: Step
    carry: Carry
    error: float
    """In units of the tolerance; 0 for a fixed step."""
    is_accepted: bool


class Observer:
    """Is told of a solve's attempts. Subclasses replace the methods that they need."""

    def before_solve(self, problem: ScalarProblem) -> None:
        """Called before the field's first evaluation, if the solve will take a step."""

    def before_attempt(self, t: float, h: float, z: State) -> None:
        pass

    def after_attempt(self, attempt: Attempt) -> None:
        pass


class Callback(Observer):
    """Calls the `callback` option."""

    def __init__(self, callback: Callable[..., object], layout: Layout) -> None:
        self._callback, self._layout = callback, layout

    def after_attempt(self, attempt: Attempt) -> None:
        z = self._layout.present_copy(attempt.step.z0)
        self._callback(attempt.t0, attempt.t1 - attempt.t0, z, attempt.is_accepted)


class ScalarLoop:
    """Takes the steps of one solve, with parts that are fixed when it is made.

    `carry` is the result of `stepper.start` at the problem's start. The caller makes that first
    evaluation, since the choice of parts may depend on what it shows.
    """

    def __init__(
        self,
        problem: ScalarProblem,
        field: VectorField,
        stepper: Stepping,
        carry: Carry,
        observers: Sequence[Observer] = (),
        reading_field: VectorField | None = None,
    ) -> None:
        self.problem, self.field, self._stepper = problem, field, stepper
        self._carry: Carry | None = carry
        self._observers = observers
        self.reading_field = reading_field or field
        """The field for the stages that only outputs need."""
        self.h = 0.0
        """The signed size of the latest attempt."""

    def steps(self, stats: Stats) -> Iterator[Attempt]:
        """The accepted attempts, from the start to the end of the timeline."""
        problem, timeline, stepper = self.problem, self.problem.timeline, self._stepper
        field, tolerance = self.field, problem.tolerance
        t, z, end = timeline.start, problem.z0, timeline.end
        carry, self._carry = self._carry, None
        assert carry is not None  # a loop runs once
        if carry.linearization is not None:
            stats.jacobians += 1
        self.controller = controller = problem.controller(field, carry.slope)
        while t != end:
            t1 = controller.propose(t)
            self.h, interval = t1 - t, timeline.interval(t, t1)
            for observer in self._observers:
                observer.before_attempt(t, self.h, z)
            if carry is None:
                carry = stepper.start(field, interval.first, z)
                if carry.linearization is not None:
                    stats.jacobians += 1
            step = stepper.step(field, interval, z, carry)
            if step.has_failed is not None and is_any(step.has_failed):
                raise unsolved_step()
            error = stepper.error_size(field, step, tolerance) if tolerance else 0.0
            problem.field.check_results()
            retake = partial(self._retake, interval, step.choices)
            worst = problem.error_with_derivatives(error, abs(self.h), field, step, retake)
            try:
                attempt = Attempt(t, t1, step, carry, error, controller.accept(worst))
            except Stalled:
                raise why_stalled(t, abs(self.h), worst, problem.limits) from None
            if problem.idle is not None:
                controller.limit_next(problem.idle.longest_step(error, problem.span()))
            for observer in self._observers:
                observer.after_attempt(attempt)
            if attempt.is_accepted:
                t, z = t1, step.z1
                stats.accepted += 1
                stats.step_times.append(t)
                yield attempt
                carry = None if timeline.jumps_at(t) else stepper.next_carry(step)
            else:
                stats.rejected += 1
            del attempt, step  # or the stages would stay alive through the next attempt

    def _retake(self, interval: Interval, choices: Any, z: State) -> tuple[VectorField, Step]:
        carry = self._stepper.start(self.field, interval.first, z)
        return self.field, self._stepper.step(self.field, interval, z, carry, choices)
