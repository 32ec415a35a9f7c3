"""`compile=True` in the backward pass: each step is one call of a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.cotangents import add
from aca._adjoint.screen import Tap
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
    function = Backward(
        method,
        len(z0),
        tuple(own_stages if problem.interpolates else ()),
        wanted,
        problem.may_refine,
    )

    def examples() -> list[Tensor]:
        cotangents = [x.new_zeros(x.shape) for x in z0 * (1 + len(function.read_stages))]
        return [*cotangents, *_zero_totals(function, tensors)]

    recomputes = problem.options.checkpoints is not None
    advance = program.graph(Forward(method, len(z0)), list) if recomputes else None
    tensors.remember()
    return BackwardGraphs(tensors, function, program.graph(function, examples), advance)


def open_tape(graphs: BackwardGraphs, *parts: Any) -> Tape:
    """Compiled graphs cannot be differentiated again, so `create_graph` replays eagerly."""
    return Tape(*parts) if torch.is_grad_enabled() else CompiledTape(graphs, *parts)


class CompiledTape(Tape):
    """A tape that recomputes and differentiates its steps by compiled graphs."""

    def __init__(self, graphs: BackwardGraphs, *parts: Any) -> None:
        super().__init__(*parts)
        self._graphs, self._tensors = graphs, graphs.tensors.as_remembered()
        position = {id(tensor): i for i, tensor in enumerate(self.replayer.recording.tensors)}
        self._slots = [position[id(graphs.tensors.values[i])] for i in graphs.function.wanted]
        """Where each total that the graph updates stands among the replayer's."""
        for i, total in zip(
            self._slots, _zero_totals(graphs.function, graphs.tensors), strict=True
        ):
            self.replayer.totals[i] = total
        self._count = self.replayer.field.add_evaluations
        self._evaluations = graphs.function.evaluations

    def pull_step(
        self, step_input: StepInput, cotangent: Cotangents, tap: Tap | None
    ) -> Cotangents:
        """A `Pullback`: one call recomputes the step, differentiates it and adds to the totals."""
        interval, direct = self.interval(step_input.n), self.outputs.of_step(step_input.n)
        cotangent, function = add(cotangent, direct.z1), self._graphs.function
        end_stage = function.stepper.end_stage
        if end_stage in direct.stages and end_stage not in function.read_stages:
            # The cotangent of f(t1, z1) normally enters through the next step's first stage. There
            # is no such step here, so take one of length zero.
            still = Interval(interval.last, 0.0, interval.last, interval.last)
            cotangent = self._pull(still, step_input.end, cotangent, {0: direct.stages[end_stage]})
        cotangent = self._pull(interval, step_input.checkpoint.z, cotangent, direct.stages, tap)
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
        for i in set(self._slots).difference(self.replayer.wanted):
            self.replayer.totals[i] = None
        super().finish()

    def _pull(
        self,
        interval: Interval,
        z: State,
        cotangent: Cotangents,
        stages: dict[int, Cotangents],
        tap: Tap | None = None,
    ) -> Cotangents:
        graphs = self._graphs
        self._count(self._evaluations)
        inputs = [graphs.tensors.times(interval), *_dense(z, z), *_dense(cotangent, z)]
        for stage in graphs.function.read_stages:
            inputs += _dense(stages.get(stage) or [None] * len(z), z)
        totals: list[Any] = self.replayer.totals
        for i in self._slots:
            inputs.append(totals[i].contiguous())
            totals[i] = None  # so that the call can free it as it goes
        inputs += self._tensors
        results = graphs.pull(inputs)
        for i, total in zip(self._slots, results[len(z) :], strict=False):
            totals[i] = total
        if tap:
            tap.norms = results[-1]
        return list(results[: len(z)])


def _zero_totals(function: Backward, tensors: Tensors) -> State:
    likes = (tensors.values[i] for i in function.wanted)
    return [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in likes]


def _dense(cotangent: Sequence[Tensor | None], like: State) -> State:
    return [
        x.new_zeros(x.shape) if part is None else part.resolve_conj().contiguous()
        for part, x in zip(cotangent, like, strict=True)
    ]
