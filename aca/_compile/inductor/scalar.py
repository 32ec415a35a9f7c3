"""The scalar loop by compiled graphs: each attempt, and each pullback, is one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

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
from aca._compile.inductor.tensors import Tensors, Totals, dense, zero_totals
from aca._field.replayer import Cotangents, Pulled, fresh_leaves
from aca._problem.problem import ScalarProblem
from aca._problem.timelines import time_tensor
from aca.solvers.algebra import State, as_float
from aca.solvers.chebyshev import Chebyshev
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, Interval, Step, Stepping, VectorField
from aca.solvers.tolerance import Tolerance, blend, default_norm, sample_rms

# The scalar loop's step and its pullback, as functions of flat lists of tensors.
#
# Times come in as one tensor, so that no step, solve or update needs a new graph.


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

    @property
    def reuses_stage(self) -> bool:
        """Whether the error estimate evaluates f(t1, z1), which the next step can then reuse."""
        end = self.stepper.end_stage
        return self.adaptive and end is not None and end < self.stepper.error_stage_count

    @property
    def evaluations(self) -> int:
        stages = self.stepper.error_stage_count if self.adaptive else self.stepper.stage_count
        return stages - self.reuses_stage

    @property
    def returned_stages(self) -> int:
        return self.evaluations if self.all_stages else int(self.reuses_stage)

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        interval, z = Interval(*next(inputs).unbind()), take(inputs, self.members)
        slope = take(inputs, self.members) if self.reuses_stage else field(interval.first, z)
        step = self.stepper.step(field, interval, z, Carry(slope))
        errors: State = []
        if self.adaptive:
            tolerance = Tolerance(take(inputs, self.members), take(inputs, self.members))
            scale = tolerance.scale(step.z0, step.z1)
            for error in self.stepper.errors(field, step):
                scaled = [part / unit for part, unit in zip(error, scale, strict=True)]
                errors += scaled if self.own_norm else [sample_rms(scaled)]
        if self.all_stages:
            stages = step.stages[self.reuses_stage :]
        else:
            stages = step.stages[self.stepper.stage_count :][:1] if self.reuses_stage else []
        return [*step.z1, *chain(*stages), *errors]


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
        totals, tensors = take(inputs, len(self.wanted)), list(inputs)
        pull = TracedPull(self.estimators, self.stepper, [tensors[i] for i in self.wanted])

        with torch.enable_grad():
            interval, stepper = Interval(*times.unbind()), pull.estimator or self.stepper
            step = stepper.step(field, interval, z, stepper.start(field, interval.first, z))
            stages = [self.stepper.stage(field, step, index) for index in self.read_stages]
        differentiated = [*step.z1, *chain(*stages)]
        return pull(differentiated, cotangents, z, [times] if self.moves_times else [], totals)


# `compile=True` in the forward pass: each attempt is one call of a compiled graph.


@dataclass(slots=True)
class _CompiledStep(Step):
    errors: Any = None


class CompiledSolve(Stepping):
    """Takes a solve's steps by a compiled graph. Stages that only outputs need stay eager."""

    def __init__(
        self, problem: ScalarProblem, method: RungeKutta, differentiates: bool, program: Program
    ) -> None:
        tolerance = problem.tolerance
        tolerances = (
            [x.contiguous() for x in (*tolerance.rtol, *tolerance.atol)] if tolerance else []
        )
        self._function = function = ForwardStep(
            method,
            members=len(problem.z0),
            adaptive=tolerance is not None,
            own_norm=tolerance is not None and tolerance.norm is not default_norm,
            all_stages=problem.interpolates,
            tolerance_shapes=tuple(x.shape for x in tolerances),
        )
        self._tolerances, self.program = tolerances, program
        self._graph = program.graph(function, self._examples)
        self._constants = [*tolerances, *program.tensors.values]
        self._times, self._count = program.tensors.numbers, program.tensors.count
        self._reuses_stage = function.reuses_stage
        self._has_shift = problem.timeline.shift is not None
        self._stages_end = function.members * (1 + function.returned_stages)
        self._end_stage = method.stage_count if function.all_stages else 1
        if differentiates:
            self._backward = backward_graphs(problem, method, program)

    def _examples(self) -> list[Tensor]:
        slope = self.program.example_state() if self._function.reuses_stage else []
        return [*example_inputs(self.program), *slope, *self._tolerances]

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: None = None
    ) -> Step:
        members, end = self._function.members, self._stages_end
        self._count(self._graph.evaluations)
        given = [x.contiguous() for x in (z + carry.slope if self._reuses_stage else z)]
        times = self._times(list(map(as_float, interval)) if self._has_shift else interval)
        results = list(self._graph.run([times, *given, *self._constants]))
        stages = [carry.slope] if self._reuses_stage else []
        stages += [results[i : i + members] for i in range(members, end, members)]
        return _CompiledStep(interval, z, results[:members], stages, None, results[end:])

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        errors, members = step.errors, self._function.members  # type: ignore[attr-defined]
        if not self._function.own_norm:
            return blend([size.item() for size in errors])
        return blend(
            [tolerance.norm(errors[i : i + members]) for i in range(0, len(errors), members)]
        )

    def next_carry(self, step: Step) -> Carry:
        """The carry is empty if the graph evaluates its own first stage."""
        return Carry(step.stages[self._end_stage]) if self._reuses_stage else Carry()

    def take_over(self, driver: ScalarDriver) -> None:
        driver.stepper = self

    def replay(self, log: ScalarLog) -> tuple[OpenTape, Pullback]:
        return (partial(CompiledTape, self._backward, log), CompiledTape.pull_step)


def compile_steps(
    problem: ScalarProblem, differentiates: bool, program: Program
) -> CompiledSolve | CompiledChebyshev:
    if isinstance(problem.stepper, Chebyshev):
        return CompiledChebyshev(problem, differentiates, program)
    if type(problem.stepper) is not RungeKutta:
        raise NotCompilable("this method has no compiled form for these options")
    return CompiledSolve(problem, problem.stepper, differentiates, program)


@dataclass(frozen=True)
class BackwardGraphs:
    """The graphs of one solve's backward pass, and the tensors to call them with."""

    tensors: Tensors
    function: StepPullback
    pull: Graph
    advance: Graph | None
    """A step without error estimate, for recomputing between checkpoints."""


def example_inputs(program: Program) -> list[Tensor]:
    """The times and the state, with which the inputs of every step's graph begin."""
    return [
        program.tensors.numbers([0.0] * len(Interval._fields)).clone(),
        *program.example_state(),
    ]


def example_sums(program: Program, function: StepPullback) -> list[Tensor]:
    """The cotangents and the totals, which a pullback takes next."""
    states = program.example_state() * (1 + len(function.read_stages))
    return [*(x.new_zeros(x.shape) for x in states), *zero_totals(function.wanted, program.tensors)]


def backward_graphs(problem: ScalarProblem, method: RungeKutta, program: Program) -> BackwardGraphs:
    tensors, z0, moves_times = program.tensors, problem.z0, problem.timeline.shift is not None
    stages, _, ends_with_slope = method.extension
    own_stages = stages[:-1] if ends_with_slope else stages  # see `OutputCotangents.of_step`
    if moves_times:  # the outputs are then read eagerly, from the stages that the step takes itself
        own_stages = list(range(method.stage_count))
    reads = problem.interpolates or (moves_times and problem.timeline.outputs is not None)
    function = StepPullback(
        method,
        len(z0),
        tuple(own_stages if reads else ()),
        program.wanted(),
        EstimatorFactory.of(problem),
        moves_times,
    )

    advance = None
    if problem.drops_checkpoints or (moves_times and reads):
        step = ForwardStep(method, len(z0), all_stages=moves_times and reads)
        advance = program.graph(step, lambda: example_inputs(program))
    tensors.remember()
    pull = program.graph(
        function, lambda: example_inputs(program) + example_sums(program, function)
    )
    return BackwardGraphs(tensors, function, pull, advance)


class CompiledTape(ScalarTape):
    """A tape that recomputes and differentiates its steps by compiled graphs."""

    def __init__(self, graphs: BackwardGraphs, log: ScalarLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        self._graphs, self._numbers = graphs, graphs.tensors.numbers
        self._totals = Totals(graphs.pull, graphs.tensors, graphs.function.wanted, self.replayer)
        self._float_times, self.field_tensors = self.timeline, self._totals.field_tensors
        if self.timeline.shift is not None:
            self._float_times = replace(self.timeline, shift=None)

    def pull_step(
        self, step_input: StepInput, cotangent: Cotangents, estimator: Measuring | None
    ) -> Cotangents:
        """A `Pullback`: one call recomputes the step, differentiates it and adds to the totals."""
        n, function, z = step_input.n, self._graphs.function, step_input.checkpoint.z
        interval = self._float_times.interval(*self.log.ends(n))
        if function.moves_times:
            direct = self._pull_readings(n, interval, step_input.checkpoint)
        else:
            direct = self.outputs.of_step(n)
        cotangent, end_stage = add(cotangent, direct.z1), function.stepper.end_stage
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
            self.replayer.pull([times], [results[len(z)]], [], n)
        if estimator:
            estimator.norms = results[-1]
        return add([*results[: len(z)]], direct.z0)

    def pull_substep(
        self, interval: Interval, z: Callable[[], State], cotangent: State
    ) -> tuple[Pulled, Tensor] | None:
        if self._graphs.function.moves_times:
            return None
        with self._totals.apart() as gradients:
            *of_z, norms = self._pull(interval, z(), [*cotangent], {})
        return Pulled([*of_z], gradients), norms

    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        z = checkpoint.z
        for n in range(start, stop):
            z = self._step(self._float_times.interval(*self.log.ends(n)), z)[: len(z)]
        return checkpoint._replace(z=z)

    def finish(self) -> None:
        self._totals.finish()
        super().finish()

    def _step(self, interval: Interval, z: State) -> State:
        graph = self._graphs.advance
        assert graph is not None  # it is built for every solve that recomputes a step's values
        self._graphs.tensors.count(graph.evaluations, True)
        return list(graph.run([self._numbers(interval), *dense(z, z), *self._totals.values]))

    def _pull_readings(self, n: int, interval: Interval, checkpoint: Checkpoint) -> StepCotangents:
        """`OutputCotangents.of_step` for times that require grad. Their share joins the totals."""
        z = checkpoint.z
        if not (self._graphs.function.read_stages and self.is_read(n)):
            return StepCotangents()
        leaves, members = fresh_leaves(z + self._step(interval, z)), len(z)
        z0, z1, *stages = (leaves[i : i + members] for i in range(0, len(leaves), members))
        self.replayer.effects.restore(checkpoint.effects)
        with torch.enable_grad():
            results, weights = self.readings(
                self.replayer, n, Step(self.interval(n), z0, z1, stages)
            )
        pulled = self.replayer.pull(results, weights, leaves, n)
        of_z0, of_z1, *of_stages = (pulled[i : i + members] for i in range(0, len(leaves), members))
        return StepCotangents(of_z0, of_z1, dict(enumerate(of_stages)))

    def _pull(
        self,
        interval: Interval,
        z: State,
        cotangent: Cotangents,
        stages: dict[int, Cotangents],
    ) -> list[Tensor]:
        inputs = [self._numbers(interval), *dense(z, z), *dense(cotangent, z)]
        for stage in self._graphs.function.read_stages:
            inputs += dense(stages.get(stage) or [None] * len(z), z)
        return self._totals.run(inputs, len(z))
