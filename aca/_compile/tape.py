"""`compile=True` in the backward pass: each step is one call of a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.cotangents import add
from aca._adjoint.tape import Checkpoint, StepInput, Tape
from aca._compile.cache import Graph
from aca._compile.graphs import Backward, Forward
from aca._compile.program import Program, Tensors
from aca._problem.problem import Problem
from aca._replay.replayer import Cotangents
from aca.solvers.combine import State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Interval


@dataclass(frozen=True)
class BackwardGraphs:
    """The graphs of one solve's backward pass, and the tensors to call them with."""

    tensors: Tensors
    function: Backward
    pull: Graph
    advance: Graph | None
    """A step without error estimate, for recomputing between checkpoints."""


def backward_graphs(
    problem: Problem, method: RungeKutta, program: Program, used: list[Tensor]
) -> BackwardGraphs:
    tensors, z0, used_ids = program.tensors, problem.z0, set(map(id, used))
    wanted = tuple(i for i, tensor in enumerate(tensors.values) if id(tensor) in used_ids)
    stages, _, ends_with_slope = method.interpolant
    own_stages = stages[:-1] if ends_with_slope else stages  # see `OutputCotangents.of_step`
    function = Backward(method, len(z0), tuple(own_stages if problem.interpolates else ()), wanted)

    def examples() -> list[Tensor]:
        cotangents = [x.new_zeros(x.shape) for x in z0 * (1 + len(function.seeded_stages))]
        return [*cotangents, *_zero_totals(function, tensors)]

    recomputes = problem.options.checkpoints is not None
    advance = program.graph(Forward(method, len(z0)), list) if recomputes else None
    tensors.remember()
    return BackwardGraphs(tensors, function, program.graph(function, examples), advance)


class CompiledTape(Tape):
    """A tape that recomputes and differentiates its steps by compiled graphs."""

    def __init__(self, graphs: BackwardGraphs, *parts: Any) -> None:
        super().__init__(*parts)
        self._graphs, self._tensors = graphs, graphs.tensors.as_remembered()
        self._totals = _zero_totals(graphs.function, graphs.tensors)
        self._count = self.replayer.field.add_evaluations
        self._evaluations = graphs.function.evaluations

    def pull_step(self, step_input: StepInput, cotangent: Cotangents) -> Cotangents:
        """A `Pullback`: one call recomputes the step, differentiates it and adds to the totals."""
        interval, direct = self.interval(step_input.n), self.outputs.of_step(step_input.n)
        cotangent, function = add(cotangent, direct.z1), self._graphs.function
        end_stage = function.stepper.end_stage
        if end_stage in direct.stages and end_stage not in function.seeded_stages:
            # The graph leaves f(t1, z1) to the next step. None follows, so take one of length zero.
            still = Interval(interval.last, 0.0, interval.last, interval.last)
            cotangent = self._pull(still, step_input.end, cotangent, {0: direct.stages[end_stage]})
        cotangent = self._pull(interval, step_input.checkpoint.z, cotangent, direct.stages)
        return add(cotangent, direct.z0)

    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        graph, tensors = self._graphs.advance, self._graphs.tensors
        assert graph is not None  # a store that recomputes comes with `checkpoints`
        z = [member.contiguous() for member in checkpoint.z]
        for n in range(start, stop):
            z = list(graph([tensors.times(self.interval(n)), *z, *self._tensors]))
        self._count((stop - start) * self._graphs.function.stepper.stage_count)
        return checkpoint._replace(z=z)

    def finish(self) -> None:
        values, replayer = self._graphs.tensors.values, self.replayer
        wanted = self._graphs.function.wanted
        totals = {id(values[i]): total for i, total in zip(wanted, self._totals, strict=True)}
        for i in replayer.wanted:
            replayer.totals[i] = totals.get(id(replayer.recording.tensors[i]))

    def _pull(
        self, interval: Interval, z: State, cotangent: Cotangents, stages: dict[int, Cotangents]
    ) -> Cotangents:
        graphs = self._graphs
        self._count(self._evaluations)
        inputs = [graphs.tensors.times(interval), *_dense(z, z), *_dense(cotangent, z)]
        for stage in graphs.function.seeded_stages:
            inputs += _dense(stages.get(stage) or [None] * len(z), z)
        inputs += [*self._totals, *self._tensors]
        self._totals = []  # so that the call can free them as it goes
        results = graphs.pull(inputs)
        self._totals = list(results[len(z) :])
        return list(results[: len(z)])


def _zero_totals(function: Backward, tensors: Tensors) -> State:
    likes = (tensors.values[i] for i in function.wanted)
    return [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in likes]


def _dense(cotangent: Sequence[Tensor | None], like: State) -> State:
    return [
        x.new_zeros(x.shape) if part is None else part.resolve_conj().contiguous()
        for part, x in zip(cotangent, like, strict=True)
    ]
