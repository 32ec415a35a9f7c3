"""Recording the accepted steps while the loop runs.

A replay makes only the evaluations that accepted steps need, one straight after the other. The
forward pass also made others, and each may have drawn random numbers or updated a buffer:

    forward pass   start  guess  step(rejected)  step  estimate  start  step
    replay         start ----------------------> step ---------> start  step
                                  before_step[0]       before_start[1]

The recorder numbers the evaluations. Where the numbers show such a gap, and the side effects have
changed in it, the log keeps a snapshot from after it. Elsewhere the replay reproduces them by
itself, which saves the memory.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from aca._adjoint.stores import Store
from aca._adjoint.tape import BatchedLog, Checkpoint, Entry, ScalarLog, StepLog
from aca._field.recorder import Mark, Recorder
from aca._field.side_effects import Snapshot
from aca._problem.problem import BatchedProblem, ScalarProblem
from aca._stepping.batched.attempt import Listener, Report
from aca._stepping.batched.finish import FinishedStep
from aca._stepping.batched.step import EventHits, Summary
from aca._stepping.scalar import Attempt, Observer
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance


class TapeWriter:
    """Fills a log and a store. It must be made straight after the solve's first `start`."""

    log: StepLog

    def __init__(self, recorder: Recorder, store: Store) -> None:
        self._recorder, self._store = recorder, store
        self._before_start = self._before_step = self._after_step = recorder.first_mark
        self._after_start = recorder.mark()
        self._after_last_step = recorder.first_mark
        """The side effects where a replay of the steps so far would leave them."""

    def _record(self, t1: float, choices: Any, replays_alike: bool = True) -> int:
        """Add the step that has just been taken to the log, and return its number."""
        log, n = self.log, self.log.steps
        _keep_after_gap(log.before_start, n, self._after_last_step, self._before_start)
        _keep_after_gap(log.before_step, n, self._after_start, self._before_step)
        if choices is not None:
            log.choices[n] = choices
        log.times.append(t1)
        replayed = [(self._before_start, self._after_start), (self._before_step, self._after_step)]
        self._recorder.note_step(n, replayed if replays_alike else [], self._after_step)
        return n


def _keep_after_gap(kept: dict[int, Snapshot], n: int, replayed: Mark, actual: Mark) -> None:
    if actual.serial != replayed.serial and actual.snapshot is not replayed.snapshot:
        kept[n] = actual.snapshot


class ScalarWriter(TapeWriter, Observer, Stepping):
    """Stands between the scalar loop and its stepper."""

    log: ScalarLog
    result: State
    """The state after the last accepted step."""

    def __init__(self, problem: ScalarProblem, stepper: Stepping, recorder: Recorder, store: Store):
        super().__init__(recorder, store)
        timeline, self._stepper, self._carry_is_from_last_step = problem.timeline, stepper, False
        self.log = ScalarLog(times=[timeline.start], timeline=timeline, stepper=problem.stepper)

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        self._before_start, self._carry_is_from_last_step = self._recorder.mark(), False
        carry = self._stepper.start(field, t, z)
        self._after_start = self._recorder.mark()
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
            self._before_start = self._after_start = self._after_step
            self._carry_is_from_last_step = True
            if not carry.state:
                # The slope was the first evaluation after `step`, and a replay's `start` repeats
                # it. Only its number is known, since nothing marked the side effects there.
                self._after_start = Mark(self._after_step.serial + 1, cast(Snapshot, None))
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
            self._recorder.note_rejection(self._after_start)
            return
        n = self._record(attempt.t1, attempt.step.choices)
        self.log.errors.append(attempt.error)
        # What `start` has computed must be computed again, or its gradient would be lost.
        carried = attempt.carry.state if self._carry_is_from_last_step else []
        checkpoint = Checkpoint(attempt.step.z0, carried, self._before_start.snapshot)
        self._store.add_step(n, checkpoint, attempt, self._before_step.snapshot)
        self._after_last_step, self.result = self._after_step, attempt.step.z1


class BatchedWriter(TapeWriter, Listener):
    """Listens to the batched loop, and records the steps in which some sample moved."""

    log: BatchedLog
    records = True

    def __init__(self, problem: BatchedProblem, recorder: Recorder, store: Store) -> None:
        TapeWriter.__init__(self, recorder, store)
        Listener.__init__(self, problem)
        self.log = BatchedLog(times=[problem.extent.start], problem=replace(problem, z0=[]))
        self._has_started, self._choices = True, None

    def before_start(self) -> None:
        # A compiled attempt makes no further call before `after_step`.
        self._before_start = self._after_start = self._before_step = self._recorder.mark()
        self._has_started, self._choices = False, None

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Any:
        if not self._has_started:
            self._after_start = self._recorder.mark()
        self._choices = super().choose(field, interval, z, carry)
        self._before_step = self._recorder.mark()
        return self._choices

    def after_step(self) -> None:
        self._after_step = self._recorder.mark()

    def before_finish(self) -> None:
        _keep_after_gap(
            self.log.before_finish, self.log.steps, self._after_step, self._recorder.mark()
        )

    def after_finish(
        self, finished: FinishedStep, report: Report, summary: Summary, hits: EventHits | None
    ) -> None:
        # A replay does not repeat a sample's rejected attempt, whose derivatives may be infinite.
        n = self._record(report.slowest_time(), self._choices, not report.has_rejections())
        on_host = hits and [x.cpu().numpy().reshape(len(report.t), -1).copy() for x in hits]
        with np.errstate(over="ignore"):
            lengths = report.h.astype(np.float32)
        self.log.entries.append(Entry(report.decisions, summary, on_host, lengths))
        self._store.add(n, Checkpoint(finished.z0, [], self._before_start.snapshot))
        self._after_last_step = self._recorder.mark()


class MarkBeforeHooks(Observer):
    """Marks the side effects before callbacks and event functions run, so their changes show."""

    def __init__(self, recorder: Recorder) -> None:
        self._mark = recorder.mark

    def before_attempt(self, t: float, h: float, z: State) -> None:
        self._mark()

    def after_attempt(self, attempt: Attempt) -> None:
        self._mark()
