"""The scalar loop by compiled graphs: each attempt, and each pullback, is one call.

`ForwardStep` and `StepPullback` are the functions that are traced. `CompiledSolve` takes the
forward pass by the first, and `CompiledTape` the backward pass by the second. Times come in as one
tensor, so that no step, solve or update needs a new graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from aca._adjoint.cotangents import add
from aca._adjoint.drivers import ScalarDriver
from aca._adjoint.refine.estimators import EstimatorFactory
from aca._adjoint.scalar_tape import ScalarTape, StepCotangents
from aca._adjoint.sweep import Measuring, Pullback
from aca._adjoint.tape import Checkpoint, OpenTape, ScalarLog, StepInput, TapeInputs
from aca._compile.cache import Graph, NotCompilable
from aca._compile.inductor.chebyshev import CompiledChebyshev
from aca._compile.inductor.program import Program, TracedPull, take
from aca._compile.inductor.tensors import AddingGraph, Tensors, dense, zero_totals
from aca._field.replayer import Cotangents, fresh_leaves
from aca._problem.problem import ScalarProblem
from aca._problem.timelines import time_tensor
from aca.solvers.algebra import State, as_float, split_states
from aca.solvers.chebyshev import Chebyshev
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, Interval, Step, Stepping, VectorField
from aca.solvers.tolerance import Tolerance, blend, default_norm, sample_rms


def compile_steps(
    problem: ScalarProblem, differentiates: bool, program: Program
) -> CompiledSolve | CompiledChebyshev:
    if isinstance(problem.stepper, Chebyshev):
        return CompiledChebyshev(problem, differentiates, program)
    if type(problem.stepper) is not RungeKutta:
        raise NotCompilable("this method has no compiled form for these options")
    return CompiledSolve(problem, problem.stepper, differentiates, program)


# The forward pass


@dataclass(frozen=True)
class ForwardStep:
    """(times, z, [first stage], [rtol, atol], tensors) → (z1, stages, errors)."""

    stepper: RungeKutta
    members: int
    adaptive: bool = False
    own_norm: bool = False
    """Whether to return the scaled errors for the user's norm, rather than their sizes."""
    all_stages: bool = False
    """Whether to return every stage that it evaluates, rather than just the one to be reused."""
    tolerance_shapes: tuple[torch.Size, ...] = ()
    """Only for the key in the cache."""

    @property
    def reuses_stage(self) -> bool:
        """Whether the error estimate evaluates f(t1, z1), which the next step can then reuse."""
        end = self.stepper.end_stage
        return self.adaptive and end is not None and end < self.stepper.error_stage_count

    @property
    def evaluations(self) -> int:
        stages = self.stepper.error_stage_count if self.adaptive else self.stepper.stage_count
        return stages - 1 if self.reuses_stage else stages

    @property
    def returned_stages(self) -> int:
        if self.all_stages:
            return self.evaluations
        return 1 if self.reuses_stage else 0

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        interval = Interval(*next(inputs).unbind())
        z = take(inputs, self.members)
        slope = take(inputs, self.members) if self.reuses_stage else field(interval.first, z)
        step = self.stepper.step(field, interval, z, Carry(slope))
        errors: State = []
        if self.adaptive:
            rtol = take(inputs, self.members)
            atol = take(inputs, self.members)
            tolerance = Tolerance(rtol, atol)
            scale = tolerance.scale(step.z0, step.z1)
            for error in self.stepper.errors(field, step):
                scaled = [part / unit for part, unit in zip(error, scale, strict=True)]
                errors += scaled if self.own_norm else [sample_rms(scaled)]
        if self.all_stages:
            stages = step.stages[1:] if self.reuses_stage else step.stages
        elif self.reuses_stage:
            stages = [step.stages[self.stepper.stage_count]]
        else:
            stages = []
        return [*step.z1, *chain(*stages), *errors]


@dataclass(slots=True)
class _CompiledStep(Step):
    errors: State = dataclasses.field(kw_only=True)
    """The last of `ForwardStep`'s results."""


class CompiledSolve(Stepping):
    """Takes a solve's steps by a compiled graph. Stages that only outputs need stay eager."""

    def __init__(
        self, problem: ScalarProblem, method: RungeKutta, differentiates: bool, program: Program
    ) -> None:
        tolerance = problem.tolerance
        tolerances = []
        if tolerance:
            tolerances = [x.contiguous() for x in (*tolerance.rtol, *tolerance.atol)]
        function = ForwardStep(
            method,
            members=len(problem.z0),
            adaptive=tolerance is not None,
            own_norm=tolerance is not None and tolerance.norm is not default_norm,
            all_stages=problem.interpolates or problem.samples_interpolants,
            tolerance_shapes=tuple(x.shape for x in tolerances),
        )
        self.program = program
        self._function = function
        self._tolerances = tolerances
        self._graph = program.graph(function, self._examples)
        self._constants = [*tolerances, *program.tensors.values]
        self._times = program.tensors.numbers
        self._count = program.tensors.count
        self._reuses_stage = function.reuses_stage
        self._has_shift = problem.timeline.shift is not None
        self._stages_end = function.members * (1 + function.returned_stages)
        self._end_stage = method.stage_count if function.all_stages else 1
        if differentiates:
            self._backward = _backward_graphs(problem, method, program)

    def _examples(self) -> list[Tensor]:
        slope = self.program.example_state() if self._function.reuses_stage else []
        return [*_example_inputs(self.program), *slope, *self._tolerances]

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: None = None
    ) -> Step:
        members = self._function.members
        end = self._stages_end
        self._count(self._graph.evaluations)
        states = z + carry.slope if self._reuses_stage else z
        given = [x.contiguous() for x in states]
        times = self._times(list(map(as_float, interval)) if self._has_shift else interval)
        results = list(self._graph.run([times, *given, *self._constants]))
        stages = [carry.slope] if self._reuses_stage else []
        stages += [results[i : i + members] for i in range(members, end, members)]
        return _CompiledStep(interval, z, results[:members], stages, errors=results[end:])

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        assert isinstance(step, _CompiledStep)
        errors = step.errors
        if not self._function.own_norm:
            return blend([size.item() for size in errors])
        members = self._function.members
        starts = range(0, len(errors), members)
        return blend([tolerance.norm(errors[i : i + members]) for i in starts])

    def next_carry(self, step: Step) -> Carry:
        """The carry is empty if the graph evaluates its own first stage."""
        return Carry(step.stages[self._end_stage]) if self._reuses_stage else Carry()

    def take_over(self, driver: ScalarDriver) -> None:
        driver.stepper = self

    def replay(self, log: ScalarLog) -> tuple[OpenTape, Pullback]:
        return partial(CompiledTape, self._backward, log), CompiledTape.pull_step


def _example_inputs(program: Program) -> list[Tensor]:
    """The times and the state, with which the inputs of every step's graph begin."""
    times = program.tensors.numbers([0.0] * len(Interval._fields)).clone()
    return [times, *program.example_state()]


# The backward pass


@dataclass(frozen=True)
class StepPullback:
    """(times, z, cotangents of z1 and of stages, totals, tensors) → (cotangent of z, totals)."""

    stepper: RungeKutta
    members: int
    read_stages: tuple[int, ...]
    """The stages that outputs are read from, and that therefore have cotangents."""
    wanted: tuple[int, ...]
    """Which of the field's tensors have totals."""
    estimators: EstimatorFactory | None
    """With this, an estimator's norms are returned last."""
    moves_times: bool
    """Whether to return the cotangent of the times, after the totals."""

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        times = next(inputs).detach().requires_grad_(self.moves_times)
        z = fresh_leaves(take(inputs, self.members))
        cotangents = take(inputs, self.members * (1 + len(self.read_stages)))
        totals = take(inputs, len(self.wanted))
        tensors = list(inputs)
        pull = TracedPull(self.estimators, self.stepper, [tensors[i] for i in self.wanted])
        stepper = pull.estimator or self.stepper

        with torch.enable_grad():
            interval = Interval(*times.unbind())
            step = stepper.step(field, interval, z, stepper.start(field, interval.first, z))
            stages = [self.stepper.stage(field, step, index) for index in self.read_stages]
        differentiated = [*step.z1, *chain(*stages)]
        return pull(differentiated, cotangents, z, [times] if self.moves_times else [], totals)


@dataclass(frozen=True)
class BackwardGraphs:
    """The graphs of one solve's backward pass, and the tensors to call them with."""

    tensors: Tensors
    function: StepPullback
    pull: Graph
    advance: Graph | None
    """A step without error estimate, for recomputing between checkpoints."""


def _backward_graphs(
    problem: ScalarProblem, method: RungeKutta, program: Program
) -> BackwardGraphs:
    members = len(problem.z0)
    moves_times = problem.timeline.shift is not None
    reads_eagerly = moves_times or problem.options.readout is not None
    reads = problem.interpolates or (reads_eagerly and problem.timeline.outputs is not None)
    if not reads:
        read_stages = []
    elif reads_eagerly:  # from the stages that the step takes itself
        read_stages = list(range(method.stage_count))
    elif method.extension.ends_with_slope:  # see `OutputCotangents.of_step`
        read_stages = method.extension.stages[:-1]
    else:
        read_stages = method.extension.stages
    function = StepPullback(
        method,
        members,
        read_stages=tuple(read_stages),
        wanted=program.wanted(),
        estimators=EstimatorFactory.of(problem),
        moves_times=moves_times,
    )

    advance = None
    if problem.drops_checkpoints or (reads_eagerly and reads):
        step = ForwardStep(method, members, all_stages=reads_eagerly and reads)
        advance = program.graph(step, lambda: _example_inputs(program))
    program.tensors.remember()
    pull = program.graph(
        function, lambda: _example_inputs(program) + _example_sums(program, function)
    )
    return BackwardGraphs(program.tensors, function, pull, advance)


def _example_sums(program: Program, function: StepPullback) -> list[Tensor]:
    """The cotangents and the totals, which a pullback takes after the times and the state."""
    states = program.example_state() * (1 + len(function.read_stages))
    cotangents = [x.new_zeros(x.shape) for x in states]
    return [*cotangents, *zero_totals(function.wanted, program.tensors)]


class CompiledTape(ScalarTape):
    """A tape that recomputes and differentiates its steps by compiled graphs."""

    def __init__(self, graphs: BackwardGraphs, log: ScalarLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        self._graphs = graphs
        self._numbers = graphs.tensors.numbers
        self._adding_graph = AddingGraph(
            graphs.pull, graphs.tensors, graphs.function.wanted, self.replayer
        )
        self.field_tensors = self._adding_graph.field_tensors
        self._float_times = self.timeline
        if self.timeline.shift is not None:
            self._float_times = replace(self.timeline, shift=None)

    def pull_step(
        self, step_input: StepInput, cotangent: Cotangents, estimator: Measuring | None
    ) -> Cotangents:
        """A `Pullback`: one call recomputes the step, differentiates it and adds to the totals."""
        n = step_input.n
        z = step_input.checkpoint.z
        function = self._graphs.function
        interval = self._float_times.interval(*self.log.ends(n))
        if self.log.has_linear_outputs:
            direct = self.outputs.of_step(n)
        else:
            direct = self._pull_readings(n, interval, step_input.checkpoint)
        cotangent = add(cotangent, direct.z1)
        end_stage = function.stepper.end_stage
        if end_stage in direct.stages and end_stage not in function.read_stages:
            # The cotangent of f(t1, z1) normally enters through the next step's first stage. There
            # is no such step here, so take one of length zero.
            still = Interval(interval.last, 0.0, interval.last, interval.last)
            stages = {0: direct.stages[end_stage]}
            cotangent = [*self._pull(still, step_input.end, cotangent, stages)[: len(z)]]
        results = self._pull(interval, z, cotangent, direct.stages)
        if function.moves_times:
            with torch.enable_grad():
                times = time_tensor(self.interval(n), z[0].device)
            self.replayer.pull([times], [results[len(z)]], [], step=n)
        if estimator:
            estimator.norms = results[-1]
        return add([*results[: len(z)]], direct.z0)

    def pull_substep(
        self, interval: Interval, z: Callable[[], State], cotangent: State
    ) -> tuple[Cotangents, Tensor] | None:
        if self._graphs.function.moves_times:
            return None
        *of_z, norms = self._pull(interval, z(), [*cotangent], {})
        return [*of_z], norms

    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        z = checkpoint.z
        for n in range(start, stop):
            z = self._step(self._float_times.interval(*self.log.ends(n)), z)[: len(z)]
        return checkpoint._replace(z=z)

    def finish(self) -> None:
        self._adding_graph.finish()
        super().finish()

    def _step(self, interval: Interval, z: State) -> State:
        graph = self._graphs.advance
        assert graph is not None  # it is built for every solve that recomputes a step's values
        self._graphs.tensors.count(graph.evaluations, is_replay=True)
        return list(graph.run([self._numbers(interval), *dense(z, z), *self._adding_graph.values]))

    def _pull_readings(self, n: int, interval: Interval, checkpoint: Checkpoint) -> StepCotangents:
        """`OutputCotangents.of_step` for a readout or learned times, whose shares it adds."""
        z = checkpoint.z
        if not (self._graphs.function.read_stages and self.is_read(n)):
            return StepCotangents()
        members = len(z)
        leaves = fresh_leaves(z + self._step(interval, z))
        z0, z1, *stages = split_states(leaves, members)
        self.replayer.effects.restore(checkpoint.effects)
        with torch.enable_grad():
            step = Step(self.interval(n), z0, z1, stages)
            results, of_results = self.read_to_pull(
                self.field_for_outputs(self.replayer, n), n, step
            )
            del step  # it holds the stages that the readings evaluated on demand
        pulled = self.replayer.pull(results, of_results, leaves, step=n)
        of_z0, of_z1, *of_stages = split_states(pulled, members)
        return StepCotangents(of_z0, of_z1, dict(enumerate(of_stages)))

    def _pull(
        self,
        interval: Interval,
        z: State,
        cotangent: Cotangents,
        stages: dict[int, Cotangents],
    ) -> list[Tensor]:
        """Call `StepPullback`, with the cotangents of z1 and of the `stages`, by their indices."""
        inputs = [self._numbers(interval), *dense(z, z), *dense(cotangent, z)]
        for stage in self._graphs.function.read_stages:
            inputs += dense(stages.get(stage) or [None] * len(z), z)
        return self._adding_graph.run(inputs, len(z))
