"""`compile=True` in the backward pass: each step is one call of a compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aca._adjoint.cotangents import StepCotangents, add
from aca._adjoint.refine.estimators import EstimatorFactory
from aca._adjoint.scalar_tape import ScalarTape
from aca._adjoint.sweep import Measuring
from aca._adjoint.tape import Checkpoint, StepInput, TapeInputs
from aca._adjoint.tape_log import ScalarLog
from aca._compile.cache import Graph
from aca._compile.inductor.program import Program
from aca._compile.inductor.scalar_scalar_graphs import ForwardStep, StepPullback
from aca._compile.inductor.tensors import Tensors, Totals, dense, zero_totals
from aca._field.replayer import Cotangents, Pulled, fresh_leaves
from aca._problem.problem import ScalarProblem
from aca._problem.timelines import time_tensor
from aca.solvers.algebra_combine import State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Interval, Step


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
