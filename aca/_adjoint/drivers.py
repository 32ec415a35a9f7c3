"""Running either of the two loops, with or without a tape. The routes see only a `Driver`."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.late_values import seal_late_values
from aca._adjoint.refine.substeps import (
    BatchedSubsteps,
    OpenSubsteps,
    ScalarSubsteps,
    idle_leapfrog_steps,
)
from aca._adjoint.scalar_tape import ScalarTape
from aca._adjoint.stores import Store
from aca._adjoint.sweep import SweepWrapper
from aca._adjoint.sweep_wrappers import giving_up, with_progress, with_readings
from aca._adjoint.tape import OpenTape, StepLog
from aca._adjoint.writer import BatchedWriter, MarkBeforeHooks, ScalarWriter
from aca._errors import Interrupted
from aca._field.recorder import Recorder, Recording
from aca._problem.problem import BatchedProblem, ScalarProblem
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.batched.attempt import Attempter, Listener
from aca._stepping.batched.coupling import hinting_at_shapes, require_independent
from aca._stepping.batched.loop import BatchedLoop
from aca._stepping.batched.results import Results, give_up
from aca._stepping.batched.solution import assemble as assemble_batch
from aca._stepping.dense import Readings
from aca._stepping.readout import ReadOut, Readout
from aca._stepping.scalar import Callback, Observer, ScalarLoop, Trajectory, assemble, integrate
from aca._stepping.scalar_events import Event
from aca._torch.autograd import next_node_number
from aca.solvers.algebra import State
from aca.solvers.stepper import Carry, Stepping, VectorField


@dataclass(frozen=True)
class Outcome:
    """What a loop has found."""

    results: State
    """The differentiable outputs, as a flat list."""
    assemble: Callable[[State], Solution]
    """Makes the solution from those results, or from the same values with another graph."""

    def solution(self) -> Solution:
        return self.assemble(self.results)


@dataclass(frozen=True, kw_only=True)
class ForwardPass(Outcome):
    """An outcome, with all that the loop has left for the backward pass."""

    log: StepLog
    store: Store
    stats: Stats
    start: State
    """The first checkpoint's state, with its graph."""
    shift: torch.Tensor | None
    """Carries the gradients of the times, if any requires grad."""
    open_tape: OpenTape
    open_substeps: OpenSubsteps
    always_refined: Container[int] = ()
    sweep_wrappers: Sequence[SweepWrapper] = ()
    """What the solve's options add to each backward pass, the outermost first."""

    def finish_recording(self, recorder: Recorder) -> Recording:
        """All that the backward pass needs to know of the field and the times."""
        recording = recorder.finish()
        if self.shift is not None:
            recording = recording.with_given([self.shift])
        if recording.late is not None:
            recording = seal_late_values(recording, self.store, self.open_tape, len(self.results))
        return recording


class Driver(Protocol):
    """Runs one of the two loops, for one solve. Each takes only the problems of its own loop."""

    calls_hooks: bool
    """Whether a callback or an event function runs between the field's evaluations."""

    def start(self, problem: Any, field: VectorField) -> Carry:
        """Evaluate the field for the first time."""

    def run(self, problem: Any, carry: Carry) -> Outcome:
        """Take the steps as plain PyTorch code."""

    def record(self, problem: Any, carry: Carry, recorder: Recorder, store: Store) -> ForwardPass:
        """Take the steps with the recorder as the field, and write each down."""


class ScalarDriver(Driver):
    def __init__(self, problem: ScalarProblem, observers: Sequence[Observer], stats: Stats) -> None:
        options = problem.options
        self._stats = stats
        self._observers = list(observers)
        if options.callback is not None:
            self._observers.append(Callback(options.callback, problem.field.layout))
        self.event: Event | None = None
        if options.event is not None:
            self.event = Event(options, problem.field, problem.ends_on_zero)
        self.calls_hooks = bool(self._observers) or self.event is not None
        self._readout = None if options.readout is None else Readout(problem)
        self.stepper: Stepping = problem.stepper
        """Takes the steps. A route may put its own here, after the first call."""

    def start(self, problem: ScalarProblem, field: VectorField) -> Carry:
        for observer in self._observers:
            observer.before_solve(problem)
        return problem.stepper.start(field, problem.timeline.first_time(), problem.z0)

    def run(self, problem: ScalarProblem, carry: Carry) -> Outcome:
        loop = ScalarLoop(problem, problem.field, self.stepper, carry, self._observers)
        read_out = None if self._readout is None else self._readout.through(problem.field)
        trajectory = self._integrate(loop, read_out)
        return Outcome(trajectory.flat(), partial(self._assemble, problem, trajectory, None))

    def record(
        self, problem: ScalarProblem, carry: Carry, recorder: Recorder, store: Store
    ) -> ForwardPass:
        # The writer passes each step on to the stepper, and gives its input to the store.
        writer = ScalarWriter(problem, self.stepper, recorder, store)
        if self.calls_hooks:
            observers = [writer, MarkBeforeHooks(recorder), *self._observers]
            loop = ScalarLoop(problem, recorder, writer, carry, observers, writer.read)
        else:
            loop = ScalarLoop(problem, recorder, writer, carry, [writer])
        read_out = None if self._readout is None else writer.log_readouts(self._readout)
        trajectory = self._integrate(loop, read_out)
        log = writer.log
        log.tables = len(trajectory.tables)
        store.finish(log.steps, writer.result)

        trajectory = trajectory._replace(last=_copies_for_caller(trajectory.last))
        is_refined = problem.gradient_control is not None
        readings = Readings() if is_refined and trajectory.interpolants else None
        is_leapfrog = is_refined and problem.stepper.carried_states > 0
        return ForwardPass(
            trajectory.flat(),
            partial(self._assemble, problem, trajectory, readings),
            log=log,
            store=store,
            stats=self._stats,
            start=problem.z0,
            shift=problem.timeline.shift,
            open_tape=partial(ScalarTape, log),
            open_substeps=ScalarSubsteps,
            always_refined=idle_leapfrog_steps(problem, log) if is_leapfrog else (),
            sweep_wrappers=_sweep_wrappers(log, readings, None, problem.options.progress),
        )

    def _integrate(self, loop: ScalarLoop, read_out: ReadOut | None) -> Trajectory:
        try:
            return integrate(loop, self.event, self._stats, read_out)
        except Interrupted as cause:
            cause.h = abs(loop.h)
            raise

    def _assemble(
        self,
        problem: ScalarProblem,
        trajectory: Trajectory,
        readings: Readings | None,
        results: State,
    ) -> Solution:
        trajectory = trajectory.with_flat(results)
        return assemble(problem, trajectory, self.event, self._stats, readings, self._readout)


MakeAttempter = Callable[[BatchedProblem, VectorField, Listener, Carry], Attempter]


class BatchedDriver(Driver):
    def __init__(self, problem: BatchedProblem, stats: Stats) -> None:
        self._stats = stats
        self._first_node = next_node_number()
        self.calls_hooks = problem.options.callback is not None or problem.options.event is not None
        self.make_attempter: MakeAttempter = Attempter
        """Makes the attempter of the steps. A route may put its own here, after the first call."""

    def start(self, problem: BatchedProblem, field: VectorField) -> Carry:
        self._first_node = next_node_number()
        with hinting_at_shapes() if problem.options.per_sample else nullcontext():
            return problem.stepper.start(field, problem.timeline.first_time(), problem.z0)

    def run(self, problem: BatchedProblem, carry: Carry) -> Outcome:
        loop, results = self._run(problem, problem.field, carry, Listener(problem))
        lengths = list(map(len, results))
        return Outcome(results.flat(), partial(self._assemble, problem, loop, lengths, None))

    def record(
        self, problem: BatchedProblem, carry: Carry, recorder: Recorder, store: Store
    ) -> ForwardPass:
        # The writer listens to the loop, and gives each step's input to the store.
        writer = BatchedWriter(problem, recorder, store)
        loop, results = self._run(problem, recorder, carry, writer)
        log = writer.log
        log.fallback = loop.fallback
        log.event = loop.finisher.event
        log.lengths = list(map(len, results))
        with torch.enable_grad():
            start = [*problem.z0, problem.timeline.start_with_grad()]
        readings = None
        if log.steps:
            # `create_graph` needs the start's graph.
            store.held[0] = store.held[0]._replace(z=start)
            store.finish(log.steps, results.state)
            results = results._replace(state=_copies_for_caller(results.state))
            readings = None if problem.gradient_control is None else Readings()

        on_failure = None
        if problem.options.on_failure == "stop":
            mark_failed = partial(give_up, loop.failed, log.lengths)
            on_failure = partial(giving_up, mark_failed, store)
        return ForwardPass(
            results.flat(),
            partial(self._assemble, problem, loop, log.lengths, readings),
            log=log,
            store=store,
            stats=self._stats,
            start=start,
            shift=problem.timeline.shift,
            open_tape=partial(BatchedTape, log),
            open_substeps=BatchedSubsteps,
            sweep_wrappers=_sweep_wrappers(log, readings, on_failure, problem.options.progress),
        )

    def _run(
        self, problem: BatchedProblem, field: VectorField, carry: Carry, listener: Listener
    ) -> tuple[BatchedLoop, Results]:
        attempter = self.make_attempter(problem, field, listener, carry)
        loop = BatchedLoop(problem, field, carry, listener, attempter, self._stats)
        try:
            results = loop.run()
        except Interrupted:
            require_independent(problem, loop.state, loop.finisher.event)  # it may be the cause
            raise
        require_independent(problem, loop.state, loop.finisher.event)
        return loop, results

    def _assemble(
        self,
        problem: BatchedProblem,
        loop: BatchedLoop,
        lengths: list[int],
        readings: Readings | None,
        flat: State,
    ) -> Solution:
        results = Results.from_flat(flat, lengths)
        return assemble_batch(problem, loop, results, self._stats, readings, self._first_node)


def _copies_for_caller(last_state: State) -> State:
    """The caller may write into its results, and the store needs the last state as it is."""
    return list(map(torch.clone, last_state))


def _sweep_wrappers(
    log: StepLog, readings: Readings | None, on_failure: SweepWrapper | None, shows_progress: bool
) -> list[SweepWrapper]:
    wrappers: list[SweepWrapper] = []
    if readings is not None:
        wrappers.append(partial(with_readings, readings))
    if on_failure is not None:
        wrappers.append(on_failure)
    if shows_progress:
        wrappers.append(partial(with_progress, log.times))
    return wrappers
