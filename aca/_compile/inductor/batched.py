"""`compile=True` for the batched loop: an attempt, controller included, is one call of a graph.

So is the pullback through its stages. What follows the steps stays eager, which lets events and
resets be any code. `BatchedFunctions` has the functions that are traced. The times and the
tolerances are among their inputs, so that other times need no other graph.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.cotangents import add
from aca._adjoint.drivers import BatchedDriver
from aca._adjoint.refine.estimators import EstimatorFactory
from aca._adjoint.sweep import Measuring, Pullback
from aca._adjoint.tape import BatchedLog, OpenTape, StepInput, TapeInputs
from aca._compile.cache import Graph, NotCompilable
from aca._compile.inductor.program import Program, TracedPull, take
from aca._compile.inductor.tensors import AddingGraph, Tensors, dense, zero_totals
from aca._field.replayer import Cotangents, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._field.state import flatten
from aca._problem.defaults import power_of_four
from aca._problem.problem import BatchedProblem
from aca._stepping.batched.attempt import Attempt, Attempter, Listener, Steps
from aca._stepping.batched.clock import Clock, Verdict, blank_clock
from aca._stepping.batched.finish import FinishedStep
from aca._stepping.batched.step import BatchedInterpolant, Decisions, Summary, UnitStep
from aca.solvers.algebra import State, select
from aca.solvers.control import ControllerState, Proposal
from aca.solvers.stepper import Carry, Stepping, VectorField

# The timeline's tensors that are inputs of the graphs.
_PER_SAMPLE = ("direction", "start", "last_stop", "spacing")
_TABLES = {"stops": 0, "resets": 0, "outputs": 0, "jumps": -1, "output_keys": -1}  # their time axes


def compile_batched(
    problem: BatchedProblem, carry: Carry, differentiates: bool, program: Program
) -> CompiledBatch:
    if problem.stepper.has_many_stages:
        raise NotCompilable("method='rkc' has no compiled form with resets")
    if problem.tolerance is not None and problem.options.norm is not None:
        raise NotCompilable("the compiled controller cannot call a norm of your own")
    functions = BatchedFunctions(problem, program.wanted())
    clock = blank_clock(problem)
    named = functions.constants()
    constants = list(named.values())
    key = functions.key(named, carry)

    def graph(name: str, first: list[Tensor], states: int, wanted: tuple[int, ...] = ()) -> Graph:
        """Its inputs are the constants, `first`, so many states, and the `wanted` totals."""

        def examples() -> list[Tensor]:
            leading = [x.clone() for x in constants + first]
            members = [x for _ in range(states) for x in program.example_state()]
            return [*leading, *members, *zero_totals(wanted, program.tensors)]

        return program.graph(getattr(functions, name), examples, key=(name, wanted, key))

    attempt = graph("attempt", flatten(clock), states=2)
    pull = None
    step = None
    if differentiates:
        span = [clock.t, clock.t, clock.running, clock.running]
        pull = graph("pull", span, states=3 + functions.stages, wanted=functions.wanted)
        if (
            problem.field.call.others
            or problem.constraints
            or problem.times_have_grad
            or problem.options.dense_output
            or problem.drops_checkpoints
        ):
            step = graph("step", span, states=2)
        program.tensors.remember()
    graphs = BatchedGraphs(
        tensors=program.tensors,
        constants=constants,
        wanted=functions.wanted,
        stages=functions.stages,
        attempt=attempt,
        pull=pull,
        step=step,
    )
    return CompiledBatch(graphs, program)


@dataclass(frozen=True)
class BatchedGraphs:
    """The graphs of one solve, and the tensors to call them with."""

    tensors: Tensors
    constants: list[Tensor]
    wanted: tuple[int, ...]
    stages: int
    attempt: Graph
    pull: Graph | None
    step: Graph | None
    """For a backward pass that needs the values of a step."""


class CompiledBatch(NamedTuple):
    graphs: BatchedGraphs
    program: Program
    """For the forward pass alone, since it holds the recorder and z0."""

    def take_over(self, driver: BatchedDriver) -> None:
        driver.make_attempter = partial(CompiledAttempter, self.graphs, self.program)

    def replay(self, log: BatchedLog) -> tuple[OpenTape, Pullback]:
        return partial(CompiledBatchedTape, self.graphs, log), CompiledBatchedTape.pull_step


# The functions that are traced


@dataclass(frozen=True)
class BatchedFunctions:
    """Each function's inputs begin with `constants`, and end with the field's tensors."""

    problem: BatchedProblem
    wanted: tuple[int, ...]
    """Which of the field's tensors have totals."""

    def _tables(self) -> dict[str, Tensor]:
        found = {name: getattr(self.problem.timeline, name) for name in (*_PER_SAMPLE, *_TABLES)}
        return {name: x for name, x in found.items() if x is not None}

    def constants(self) -> dict[str, Tensor]:
        """The times and the tolerances, by name, in the order in which `_problem` reads them."""
        found = self._tables()
        for name, axis in _TABLES.items():
            if name in found:
                found[name] = _padded(found[name], axis)
        if tolerance := self.problem.tolerance:
            for i, x in enumerate([*tolerance.rtol, *tolerance.atol]):
                found[str(i)] = x
        return {name: x.contiguous() for name, x in found.items()}

    def key(self, constants: dict[str, Tensor], carry: Carry) -> Hashable:
        """All that the functions depend on, but for their inputs' values and the field."""
        problem = self.problem
        options = problem.options
        timeline = problem.timeline
        given = (timeline.shift, options.on_event, options.mass, problem.constraints)
        return (
            (
                problem.stepper.graph_key(carry),
                problem.limits,
                problem.input_guard,
                EstimatorFactory.of(problem),
            ),
            (options.on_failure, bool(options.dense_output), options.rtol is None),
            (problem.interpolates, math.isinf(problem.extent.end), *(x is None for x in given)),
            (None if timeline.spacing is None else timeline.eps, *(x.dtype for x in problem.z0)),
            tuple((name, x.shape, x.dtype) for name, x in constants.items()),
        )

    def attempt(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        """(clock, z, fallback) → (an `Attempt`, an interpolant)."""
        problem = self._problem(inputs)
        clock = Clock.from_flat(inputs)
        z = self._state(inputs)
        fallback = self._state(inputs)
        attempter = Attempter(problem, field, Listener(problem), None)
        attempt, steps = attempter.attempt(clock, [*z, clock.t], fallback)
        active = attempt.decisions.active
        interpolant = steps.interpolant(active, active if problem.interpolates else None)
        return flatten(attempt) + self._flat(interpolant)

    def step(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        """(t0, t1, active, reads, z, fallback) → an interpolant."""
        problem = self._problem(inputs)
        return self._flat(self._take(problem, field, self._step_inputs(inputs)))

    def pull(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        """(`step`'s inputs, cotangents of z1 and of the stages, totals) → (that of z, totals).

        The cotangents of t0 and t1 follow if times have gradients, and last an estimator's norms.
        """
        problem = self._problem(inputs)
        members = len(problem.z0)
        given = self._step_inputs(inputs)
        times = []
        if problem.times_have_grad:
            times = fresh_leaves([given.t0, given.t1])
            given = given._replace(t0=times[0], t1=times[1])
        given = given._replace(z=fresh_leaves(given.z))
        cotangents = take(inputs, members * (1 + self.stages))
        totals = take(inputs, len(self.wanted))
        tensors = list(inputs)
        pull = TracedPull(
            EstimatorFactory.of(problem), problem.stepper, [tensors[i] for i in self.wanted]
        )
        with torch.enable_grad():
            interpolant = self._take(problem, field, given, stepper=pull.estimator)
        results = [*interpolant.z1, *chain(*interpolant.stages)]
        return pull(results, cotangents, given.z, times, totals)

    @property
    def stages(self) -> int:
        return len(self.problem.stepper.extension.stages) if self.problem.interpolates else 0

    def _step_inputs(self, inputs: Iterator[Tensor]) -> _StepInputs:
        t0, t1, active, reads = take(inputs, 4)
        z = self._state(inputs)
        fallback = self._state(inputs)
        return _StepInputs(t0, t1, active, reads, z, fallback)

    def _take(
        self,
        problem: BatchedProblem,
        field: VectorField,
        given: _StepInputs,
        stepper: Stepping | None = None,
    ) -> BatchedInterpolant:
        unit = UnitStep(problem, field, given.t0, given.t1, given.z, given.active, given.fallback)
        unit = unit.take(problem.stepper.choose, stepper=stepper)
        return unit.interpolant(given.active, given.reads if problem.interpolates else None)

    def _flat(self, interpolant: BatchedInterpolant) -> list[Tensor]:
        slope = [] if self.problem.timeline.shift is None else interpolant.slope
        return [*interpolant.z1, *chain(*interpolant.stages), *slope]

    def _state(self, inputs: Iterator[Tensor]) -> State:
        return take(inputs, len(self.problem.z0))

    def _problem(self, inputs: Iterator[Tensor]) -> BatchedProblem:
        """The problem, with the graph's first inputs as its times and tolerances."""
        problem = self.problem
        tolerance = problem.tolerance
        tables: dict[str, Any] = {name: next(inputs) for name in self._tables()}
        if tolerance is not None:
            tolerance = replace(tolerance, rtol=self._state(inputs), atol=self._state(inputs))
        return replace(problem, timeline=replace(problem.timeline, **tables), tolerance=tolerance)


class _StepInputs(NamedTuple):
    """What it takes to repeat a step. See `UnitStep` and `Decisions`."""

    t0: Tensor
    t1: Tensor
    active: Tensor
    reads: Tensor
    z: State
    fallback: State


def _padded(table: Tensor, axis: int) -> Tensor:
    """Lengthened with times that are never reached, so that few lengths need a graph."""
    shape = list(table.shape)
    shape[axis] = power_of_four(shape[axis]) - shape[axis]
    filler = math.inf if table.is_floating_point() else -1
    return torch.cat([table, table.new_full(shape, filler)], axis)


def _interpolant(
    problem: BatchedProblem, graphs: BatchedGraphs, z: State, flat: list[Tensor]
) -> BatchedInterpolant:
    """The interpolant of a step from `z`, from the list that `BatchedFunctions._flat` made."""
    z1, *stages = (flat[i * len(z) : (i + 1) * len(z)] for i in range(1 + graphs.stages))
    slope = flat[(1 + graphs.stages) * len(z) :]
    return BatchedInterpolant(z, z1, stages, problem.stepper.extension.weights, slope)


# The forward pass


class CompiledAttempter(Attempter):
    """Makes each attempt by one call of a graph."""

    def __init__(
        self,
        graphs: BatchedGraphs,
        program: Program,
        problem: BatchedProblem,
        field: VectorField,
        listener: Listener,
        carry: Carry,
    ) -> None:
        super().__init__(problem, field, listener, None)  # each graph evaluates its first stage
        self._graphs = graphs
        self._program = program
        self._run = graphs.attempt.run

    def attempt(self, clock: Clock, state: State, fallback: State) -> tuple[Attempt, Steps]:
        graphs = self._graphs
        z = state[:-1]
        self._listener.before_start()
        self.starts += 1
        given = [x.contiguous() for x in (*clock[:-1], *clock.controller, *z, *fallback)]
        results = iter(self._run([*graphs.constants, *given, *graphs.tensors.values]))
        self._listener.after_step()
        # Only now, so that the tape logs tensor counters for the resets. A replay adds nothing.
        graphs.tensors.count(graphs.attempt.evaluations)
        proposal = Proposal(*take(results, 2))
        verdict = Verdict._make([*take(results, 3), ControllerState(*take(results, 3))])
        decisions = Decisions(*take(results, len(Decisions._fields)))
        following = Clock.from_flat(results)
        attempt = Attempt(proposal, verdict, decisions, following, facts=next(results))
        interpolant = _interpolant(self._problem, graphs, z, list(results))
        return attempt, _CompiledSteps(interpolant, moved=decisions.active)

    def after_resets(self) -> None:
        self._program.require_unchanged()


@dataclass(frozen=True)
class _CompiledSteps:
    """The `Steps` that a graph has taken."""

    taken: BatchedInterpolant
    moved: Tensor

    def interpolant(self, moved: Tensor | None, reads: Tensor | None) -> BatchedInterpolant:
        return self.taken

    def interpolant_for(self, decisions: Decisions, summary: Summary) -> BatchedInterpolant:
        if decisions.active is not self.moved:  # the search for events may have made a sample fail
            self.taken.z1 = select(decisions.active, self.taken.z1, self.taken.z0)
        return self.taken


# The backward pass


class CompiledBatchedTape(BatchedTape):
    """A tape that recomputes and differentiates its steps by compiled graphs."""

    def __init__(self, graphs: BatchedGraphs, log: BatchedLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        assert graphs.pull is not None
        self._graphs = graphs
        self._adding_graph = AddingGraph(graphs.pull, graphs.tensors, graphs.wanted, self.replayer)
        self.field_tensors = self._adding_graph.field_tensors

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> FinishedStep:
        self.replayer.effects.restore(effects)
        return self.finish_step(field, n, state[-1], self._step(n, state))

    def pull_step(
        self, step_input: StepInput, cotangent: Cotangents, estimator: Measuring | None
    ) -> Cotangents:
        """A `Pullback`: first through what follows the steps, and then by one call through them."""
        n = step_input.n
        *z, t = step_input.checkpoint.z
        graphs = self._graphs
        problem = self.problem
        if self.is_plain(n):
            of_input, of_interpolant = self.pull_plain(n, t, cotangent)
            of_interpolant += [None] * (len(z) * (1 + graphs.stages) - len(of_interpolant))
        else:
            of_input, of_interpolant = self._pull_finish(step_input, cotangent)
        inputs = self._inputs(n, step_input.checkpoint.z)
        inputs += dense(of_interpolant, z * (1 + graphs.stages))
        results = self._adding_graph.run(inputs, len(z))
        if estimator:
            estimator.norms = results[-1]
        if not problem.times_have_grad:
            return add(of_input, [*results[: len(z)]])
        if problem.timeline.shift is not None:
            decisions = self.decisions(n)[0]
            with torch.enable_grad():
                end = problem.timeline.with_grad(decisions.end, decisions.stop)
            self.replayer.pull([end], [results[len(z) + 1]], [], step=n)
        return add(of_input, [*results[: len(z) + 1]])

    def finish(self) -> None:
        self._adding_graph.finish()
        super().finish()

    def _pull_finish(
        self, step_input: StepInput, cotangent: Cotangents
    ) -> tuple[Cotangents, Cotangents]:
        """The cotangents of the step's input, and of its interpolant's end and stages."""
        n = step_input.n
        checkpoint = step_input.checkpoint
        replayer = self.replayer
        interpolant = self._step(n, checkpoint.z)
        state = fresh_leaves(checkpoint.z)
        *interpolant.z0, t = state
        interpolant.z1 = fresh_leaves(interpolant.z1)
        interpolant.stages = list(map(fresh_leaves, interpolant.stages))
        replayer.effects.restore(checkpoint.effects)
        with torch.enable_grad():
            finished = self.finish_step(replayer, n, t, interpolant)
            results, of_results = self.results(replayer, n, finished, cotangent)
        self.check.compare(n, finished.z0, finished.z1, step_input.end, step_input.slack)
        leaves = [*state, *interpolant.z1, *chain(*interpolant.stages)]
        pulled = replayer.pull(results, of_results, leaves, step=n)
        return pulled[: len(state)], pulled[len(state) :]

    def _step(self, n: int, state: State) -> BatchedInterpolant:
        graphs = self._graphs
        assert graphs.step is not None
        graphs.tensors.count(graphs.step.evaluations, is_replay=True)
        results = graphs.step.run(self._inputs(n, state) + self._adding_graph.values)
        return _interpolant(self.problem, graphs, state[:-1], list(results))

    def _inputs(self, n: int, state: State) -> list[Tensor]:
        """The constants and the `_StepInputs` of step n."""
        decisions = self.decisions(n)[0]
        *z, t = state
        given = [t, decisions.end, decisions.active, decisions.reads, *z, *self.log.fallback]
        return [*self._graphs.constants, *(x.contiguous() for x in given)]
