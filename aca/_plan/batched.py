"""Running the batched loop, with or without a tape."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.refine.substeps import BatchedSubsteps
from aca._adjoint.stores import Store
from aca._adjoint.writer import BatchedWriter
from aca._compile.inductor.batched import CompiledAttempter, CompiledBatch, compile_batched
from aca._compile.inductor.program import Program
from aca._errors import Interrupted
from aca._field.recorder import Recorder
from aca._plan.driver import Compiled, Driver, LoopRecord, Outcome
from aca._problem.problem import BatchedProblem
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.batched.attempt import Attempter, Listener
from aca._stepping.batched.coupling import hinting_at_shapes, require_independent
from aca._stepping.batched.loop import BatchedLoop
from aca._stepping.batched.results import Results, give_up
from aca._stepping.batched.solution import assemble
from aca._stepping.dense import Readings
from aca._torch.autograd import next_node_number
from aca.solvers.algebra import State
from aca.solvers.stepper import Carry, VectorField


class BatchedDriver(Driver[BatchedProblem]):
    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def start(self, problem: BatchedProblem, field: VectorField) -> Carry:
        self._first_node = next_node_number()
        with hinting_at_shapes() if problem.options.per_sample else nullcontext():
            return problem.stepper.start(field, problem.timeline.first_time(), problem.z0)

    def compile(
        self, problem: BatchedProblem, carry: Carry, differentiates: bool, program: Program
    ) -> Compiled:
        return compile_batched(problem, carry, differentiates, program)

    def run(self, problem: BatchedProblem, carry: Carry, compiled: Any) -> Outcome:
        loop, results = self._run(problem, problem.field, carry, Listener(problem), compiled)
        return self._outcome(problem, loop, results)

    def record(
        self, problem: BatchedProblem, carry: Carry, compiled: Any, recorder: Recorder, store: Store
    ) -> Outcome:
        writer = BatchedWriter(problem, recorder, store)
        loop, results = self._run(problem, recorder, carry, writer, compiled)
        if not (log := writer.log).steps:
            return self._outcome(problem, loop, results)
        log.fallback, log.event = loop.fallback, loop.finisher.event
        log.lengths = list(map(len, results))
        with torch.enable_grad():
            inputs = [*problem.z0, problem.timeline.start_with_grad()]
        store.held[0] = store.held[0]._replace(z=inputs)  # `create_graph` needs the start's graph
        may_stop = problem.options.on_failure == "stop"
        stop = partial(give_up, loop.failed, log.lengths) if may_stop else None
        recorded = LoopRecord(
            log, inputs, results.state, BatchedTape, BatchedSubsteps, give_up=stop
        )
        # The caller may write into the last state, and the tape needs it.
        results = results._replace(state=[member.clone() for member in results.state])
        return self._outcome(problem, loop, results)._replace(recorded=recorded)

    def _run(
        self,
        problem: BatchedProblem,
        field: VectorField,
        carry: Carry,
        listener: Listener,
        compiled: CompiledBatch | None,
    ) -> tuple[BatchedLoop, Results]:
        parts = problem, field, listener
        attempter = CompiledAttempter(*parts, *compiled) if compiled else Attempter(*parts, carry)
        loop = BatchedLoop(problem, field, carry, listener, attempter, self._stats)
        try:
            results = loop.run()
        except Interrupted:
            require_independent(problem, loop.state, loop.finisher.event)  # it may be the cause
            raise
        require_independent(problem, loop.state, loop.finisher.event)
        if compiled and (problem.options.callback or problem.options.event):
            compiled.program.require_unchanged()
        return loop, results

    def _outcome(self, problem: BatchedProblem, loop: BatchedLoop, results: Results) -> Outcome:
        lengths = list(map(len, results))

        def solution(flat: State, readings: Readings | None) -> Solution:
            attached = Results.from_flat(flat, lengths)
            return assemble(problem, loop, attached, self._stats, readings, self._first_node)

        return Outcome(results.flat(), solution)
