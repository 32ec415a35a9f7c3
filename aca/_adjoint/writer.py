"""Recording the accepted steps while the loop runs.

Each step's time goes into the log, and its input goes to the store. That happens in
`ScalarWriter.after_attempt`, and for the batched loop in `BatchedWriter.after_finish`.

A replay makes only the evaluations that accepted steps need, one straight after the other. The
forward pass also made others, and each may have drawn random numbers or updated a buffer:

    forward pass   start  guess  step(rejected)  step  estimate  start  step
    replay         start ----------------------> step ---------> start  step
                                  before_step[0]       before_start[1]

The recorder numbers the evaluations. Where the numbers show such a gap, and the side effects have
changed in the gap, the log gets a snapshot from after the gap. Elsewhere the replay reproduces the
side effects by itself, which saves the memory.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from aca._adjoint.readouts import ReadoutLog
from aca._adjoint.stores import Store
from aca._adjoint.tape import BatchedLog, Checkpoint, Entry, ScalarLog, StepLog
from aca._field.recorder import Mark, Recorder
from aca._field.side_effects import Snapshot
from aca._problem.problem import BatchedProblem, ScalarProblem
from aca._stepping.batched.attempt import Listener, Report
from aca._stepping.batched.finish import FinishedStep
from aca._stepping.batched.step import EventHits, Summary
from aca._stepping.readout import ReadOut, Readout
from aca._stepping.scalar import Attempt, Observer
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance


class TapeWriter:
    """Fills a log and a store. It must be made straight after the solve's first `start`."""

    log: StepLog

    def __init__(self, recorder: Recorder, store: Store) -> None:
        self._recorder = recorder
        self._store = store
        # Marks on either side of the latest `Stepper.start`, and of the latest `Stepper.step`.
        self._before_start = recorder.first_mark
        self._after_start = recorder.mark()
        self._before_step = recorder.first_mark
        self._after_step = recorder.first_mark
        self._after_last_step = recorder.first_mark
        """The side effects where a replay of the steps so far would leave them."""

    def log_readouts(self, readout: Readout) -> ReadOut:
        """The function by which the loop must call the readout."""
        self.log.readouts = ReadoutLog(readout)
        return partial(self.log.readouts.record, self._recorder)

    def _log_step(self, t1: float, choices: object, replays_alike: bool = True) -> int:
        """Add the step that has just been taken to the log, and return its number.

        `replays_alike` is false if a replay will evaluate the field at other points.
        """
        log = self.log
        n = log.steps
        _note_gap(log.before_start, n, self._after_last_step, self._before_start)
        _note_gap(log.before_step, n, self._after_start, self._before_step)
        if choices is not None:
            log.choices[n] = choices
        log.times.append(t1)
        replayed = [(self._before_start, self._after_start), (self._before_step, self._after_step)]
        self._recorder.note_step(n, replayed if replays_alike else [], self._after_step)
        return n


def _note_gap(snapshots: dict[int, Snapshot], n: int, replayed: Mark, actual: Mark) -> None:
    """Give step n a snapshot, if a replay would be at `replayed` where the solve was `actual`."""
    if actual.serial != replayed.serial and actual.snapshot is not replayed.snapshot:
        assert actual.snapshot is not None
        snapshots[n] = actual.snapshot


class ScalarWriter(TapeWriter, Observer, Stepping):
    """Stands between the scalar loop and its stepper, and observes each attempt."""

    may_change_field = False
    log: ScalarLog
    result: State
    """The state after the last accepted step."""

    def __init__(self, problem: ScalarProblem, stepper: Stepping, recorder: Recorder, store: Store):
        super().__init__(recorder, store)
        self._stepper = stepper
        self._carry_is_from_last_step = False
        timeline = problem.timeline
        self.log = ScalarLog(times=[timeline.start], timeline=timeline, stepper=problem.stepper)

    def after_attempt(self, attempt: Attempt) -> None:
        """Log an accepted step, and give its input to the store."""
        if not attempt.is_accepted:
            self._recorder.note_rejection(self._after_start)
            return
        step = attempt.step
        n = self._log_step(attempt.t1, step.choices)
        self.log.errors.append(attempt.error)

        # A carry from `start` must be computed again, or its gradient would be lost.
        carried = attempt.carry.state if self._carry_is_from_last_step else []
        assert self._before_start.snapshot is not None
        assert self._before_step.snapshot is not None
        checkpoint = Checkpoint(step.z0, carried, self._before_start.snapshot)
        self._store.add_step(n, checkpoint, attempt, self._before_step.snapshot)

        self._after_last_step = self._after_step
        self.result = step.z1

    # The other methods pass the loop's calls on, and mark the side effects around them.

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        self._before_start = self._recorder.mark()
        self._carry_is_from_last_step = False
        carry = self._stepper.start(field, t, z)
        self._after_start = self._recorder.mark()
        return carry

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: object = None
    ) -> Step:
        choices = self._stepper.choose(field, interval, z, carry)
        self._before_step = self._recorder.mark()
        step = self._stepper.step(field, interval, z, carry, choices)
        self._after_step = self._recorder.mark()
        return step

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(field, step, tolerance)

    def next_carry(self, step: Step) -> Carry | None:
        carry = self._stepper.next_carry(step)
        if carry is None:
            return None
        self._carry_is_from_last_step = True
        self._before_start = self._after_step
        if carry.state:
            self._after_start = self._after_step
        else:
            # The slope was the first evaluation after `step`, and a replay's `start` repeats it.
            self._after_start = Mark.unobserved(self._after_step.serial + 1)
        return carry

    def read(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """Evaluate a stage that only outputs need. A callback may have run since the last one."""
        serial = self._recorder.serial
        mark = self._recorder.mark()
        if mark.serial != serial:  # the callback has changed the side effects
            assert mark.snapshot is not None
            evaluations = serial - self._after_step.serial
            self.log.before_reading[self.log.steps - 1] = (evaluations, mark.snapshot)
            if not evaluations:
                self._after_step = mark
        return self._recorder(t, z, transform)


class BatchedWriter(TapeWriter, Listener):
    """Listens to the batched loop, and records the steps in which some sample moved."""

    log: BatchedLog
    records = True

    def __init__(self, problem: BatchedProblem, recorder: Recorder, store: Store) -> None:
        TapeWriter.__init__(self, recorder, store)
        Listener.__init__(self, problem)
        self.log = BatchedLog(times=[problem.extent.start], problem=replace(problem, z0=[]))
        self._has_started = True
        self._choices: object = None

    def read_out(self, readout: Readout, field: VectorField) -> ReadOut:
        return self.log_readouts(readout)

    def before_start(self) -> None:
        # A compiled attempt makes no further call before `after_step`.
        mark = self._recorder.mark()
        self._before_start = mark
        self._after_start = mark
        self._before_step = mark
        self._has_started = False
        self._choices = None

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> object:
        if not self._has_started:
            self._after_start = self._recorder.mark()
        self._choices = super().choose(field, interval, z, carry)
        self._before_step = self._recorder.mark()
        return self._choices

    def after_step(self) -> None:
        self._after_step = self._recorder.mark()

    def before_finish(self) -> None:
        _note_gap(self.log.before_finish, self.log.steps, self._after_step, self._recorder.mark())

    def after_finish(
        self, finished: FinishedStep, report: Report, summary: Summary, hits: EventHits | None
    ) -> None:
        """Log the step, and give its input to the store."""
        # A replay does not repeat a sample's rejected attempt, whose derivatives may be infinite.
        replays_alike = not report.has_rejections()
        n = self._log_step(report.slowest_time(), self._choices, replays_alike)
        hits_on_host = None
        if hits is not None:
            hits_on_host = [x.cpu().numpy().reshape(len(report.t), -1).copy() for x in hits]
        with np.errstate(over="ignore"):
            lengths = report.h.astype(np.float32)
        if self.log.readouts is not None:
            self.log.first_readouts[n] = len(self.log.readouts)
        self.log.entries.append(Entry(report.decisions, summary, hits_on_host, lengths))

        assert self._before_start.snapshot is not None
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
