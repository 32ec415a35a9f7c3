"""Recording the accepted steps while the loop runs.

A replay makes only the evaluations that accepted steps need, one straight after the other. The
forward pass also made others, and each may have drawn random numbers or updated a buffer:

    forward pass   start  guess  step(rejected)  step  estimate  start  step
    replay         start ----------------------> step ---------> start  step
                                  before_step[0]       before_start[1]

The recorder numbers the evaluations. Where the numbers show such a gap, the log keeps a snapshot of
the side effects after it. Elsewhere the replay reproduces them by itself, which saves the memory.
"""

from __future__ import annotations

from typing import Any

from aca._adjoint.log import ScalarLog
from aca._adjoint.stores import Store
from aca._adjoint.tape import Checkpoint
from aca._problem.problem import ScalarProblem
from aca._replay.recorder import Recorder
from aca._stepping.scalar.loop import Attempt, Observer
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance


class ScalarWriter(Observer, Stepping):
    """Stands between the loop and its stepper, and fills a log and a store.

    It must be made straight after the solve's first `start`.
    """

    def __init__(self, problem: ScalarProblem, stepper: Stepping, recorder: Recorder, store: Store):
        self.log = ScalarLog(problem.timeline, problem.stepper, [problem.timeline.start])
        self._stepper, self._recorder, self._store = stepper, recorder, store
        self._before_start = self._before_step = self._after_step = recorder.first_mark
        self._after_start = recorder.serial
        self._after_accepted = 0

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        self._before_start = self._recorder.mark()
        carry = self._stepper.start(field, t, z)
        self._after_start = self._recorder.serial
        return carry

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        choices = self._stepper.choose(field, interval, z, carry)
        self._before_step = self._recorder.mark()
        step = self._stepper.step(field, interval, z, carry, choices)
        self._after_step = self._recorder.mark()
        return step

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(field, step, tolerance)

    def next_carry(self, step: Step) -> Carry | None:
        if carry := self._stepper.next_carry(step):
            # A reused slope was the first evaluation after `step`, and a replay's `start` repeats
            # it, so count one. A carried velocity costs none.
            self._before_start = self._after_step
            self._after_start = self._after_step.serial + (not carry.state)
        return carry

    def read(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """Evaluate a stage that only outputs need. A callback may have run since the last one."""
        serial, mark = self._recorder.serial, self._recorder.mark()
        if mark.serial != serial:
            evaluations = serial - self._after_step.serial
            self.log.before_reading[self.log.steps - 1] = evaluations, mark.snapshot
            self._after_step = self._after_step if evaluations else mark
        return self._recorder(t, z, transform)

    def after_attempt(self, attempt: Attempt) -> None:
        if not attempt.is_accepted:
            return
        log, n, step = self.log, self.log.steps, attempt.step
        if self._before_start.serial != self._after_accepted:
            log.before_start[n] = self._before_start.snapshot
        if self._before_step.serial != self._after_start:
            log.before_step[n] = self._before_step.snapshot
        if step.choices is not None:
            log.choices[n] = step.choices
        log.times.append(attempt.t1)
        log.errors.append(attempt.error)
        self._after_accepted = self._after_step.serial
        checkpoint = Checkpoint(step.z0, attempt.carry.state, self._before_start.snapshot)
        self._store.add_step(n, checkpoint, attempt, self._before_step.snapshot)
        self.result = step.z1


class MarkBeforeHooks(Observer):
    """Marks the side effects before callbacks and event functions run, so their changes show."""

    def __init__(self, recorder: Recorder) -> None:
        self._mark = recorder.mark

    def before_attempt(self, t: float, h: float, z: State) -> None:
        self._mark()

    def after_attempt(self, attempt: Attempt) -> None:
        self._mark()
