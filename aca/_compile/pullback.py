"""`compile=True`: switching a solve to compiled steps, and the compiled pullback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents, add
from aca._adjoint.stores import StepInput
from aca._adjoint.tape import Checkpoint, Retrace
from aca._compile.cache import Graph, NotCompilable
from aca._compile.graphs import Backward, Forward
from aca._compile.program import Program, Tensors
from aca._compile.signature import Signature, record
from aca._compile.stepper import CompiledStepper
from aca._errors import warn
from aca._forward.loop import Loop
from aca._problem.problem import Problem
from aca._replay.recorder import Recorder
from aca._replay.replayer import Cotangents
from aca.solvers.combine import State
from aca.solvers.stepper import Interval

_WARNED: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class BackwardGraphs:
    tensors: Tensors
    function: Backward
    pull: Graph
    advance: Graph | None
    """A step without error estimate, for recomputing between checkpoints."""


class Compilation:
    """Made before the first evaluation, which it records; `adopt` then compiles, or warns."""

    def __init__(self, loop: Loop, recorder: Recorder) -> None:
        self.pullback: Callable[[Retrace, OutputCotangents], CompiledPullback] | None = None
        self._loop, self._recorder = loop, recorder
        self._signature = Signature()
        self._program: Program | None = None
        recorder.flag_all_inputs()
        loop.problem.field.intercept_next_call = self._record

    def adopt(self, *, differentiates: bool) -> bool:
        loop, problem, recorder = self._loop, self._loop.problem, self._recorder
        mark = recorder.mark()
        try:
            self._require_compilable()
            program = Program(problem, recorder, self._signature)
            stepper = CompiledStepper(problem, program)
            if differentiates:
                graphs = _backward_graphs(problem, program, recorder)
                self.pullback = partial(CompiledPullback, graphs)
        except NotCompilable as reason:
            _warn_once(problem.field.call.func, reason)
            return False
        # A field without branches or side effects has nothing more to show.
        recorder.probe.is_needed = False
        loop.stepper, loop.mark, self._program = stepper, lambda: mark, program
        return True

    def finish(self) -> None:
        problem = self._loop.problem
        hooks = (problem.options.callback, problem.options.event, problem.habits.before_attempt)
        if self._program is not None and any(hook is not None for hook in hooks):
            self._program.require_unchanged()

    def _record(self, t: Tensor, z: State) -> State:
        slope, self._signature = record(self._loop.problem.field.invoke, t, z)
        return slope

    def _require_compilable(self) -> None:
        problem, effects, probe = self._loop.problem, self._recorder.effects, self._recorder.probe
        obstacles = {
            self._signature.obstacle: self._signature.obstacle is not None,
            "it draws random numbers": effects.generators.any_drawn,
            "it updates a buffer, as BatchNorm does in training": effects.buffers.any_written,
            "it sets an attribute or a variable, such as a counter": effects.bindings.any_written,
            "it uses a computed tensor that is out of reach": probe.uses_hidden_graph,
            "the times of the solve require grad": problem.timeline.shift is not None,
            "the leapfrog methods have no compiled form": problem.stepper.carries_state,
            "the state is on the meta device": problem.z0[0].is_meta,
        }
        for reason, applies in obstacles.items():
            if applies:
                raise NotCompilable(reason)


def _backward_graphs(problem: Problem, program: Program, recorder: Recorder) -> BackwardGraphs:
    tensors, stepper, z0 = program.tensors, problem.stepper, problem.z0
    used = set(map(id, recorder.probe.used()))
    wanted = tuple(i for i, tensor in enumerate(tensors.values) if id(tensor) in used)
    # A last stage that is the next step's first is left to that step.
    stages = stepper.dense_stages[:-1] if stepper.shares_last_dense_stage else stepper.dense_stages
    function = Backward(stepper, len(z0), tuple(stages if problem.interpolates else ()), wanted)

    def examples() -> list[Tensor]:
        cotangents = [x.new_zeros(x.shape) for x in z0 * (1 + len(function.seeded_stages))]
        return [*cotangents, *_zero_totals(function, tensors)]

    recomputes = problem.stats.checkpoints is not None
    advance = program.graph(Forward(stepper, len(z0)), list) if recomputes else None
    tensors.remember()
    return BackwardGraphs(tensors, function, program.graph(function, examples), advance)


class CompiledPullback:
    """Each step is one call, which recomputes it, differentiates it and adds to the totals."""

    def __init__(self, graphs: BackwardGraphs, retrace: Retrace, seeds: OutputCotangents) -> None:
        self._tensors = graphs.tensors.as_remembered()
        self._graphs, self._retrace, self._seeds = graphs, retrace, seeds
        self._totals = _zero_totals(graphs.function, graphs.tensors)
        self._count = retrace.replayer.field.add_evaluations
        self._evaluations = graphs.function.evaluations

    def __call__(
        self, rewound: StepInput, recorded_end: State, cotangent: Cotangents
    ) -> Cotangents:
        interval, seeds = self._retrace.interval(rewound.n), self._seeds.linear(rewound.n)
        cotangent, end_stage = add(cotangent, seeds.z1), self._retrace.stepper.end_stage
        if end_stage in seeds.stages and end_stage not in self._graphs.function.seeded_stages:
            # No later step has this stage as its first, so let a step of length zero do so.
            still = Interval(interval.last, 0.0, interval.last, interval.last)
            cotangent = self._pull(still, recorded_end, cotangent, {0: seeds.stages[end_stage]})
        return add(
            self._pull(interval, rewound.checkpoint.state, cotangent, seeds.stages), seeds.z0
        )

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

    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        graph, tensors = self._graphs.advance, self._graphs.tensors
        assert graph is not None  # a store that recomputes comes with `checkpoints`
        z = [member.contiguous() for member in checkpoint.state]
        for n in range(start, stop):
            z = list(graph([tensors.times(self._retrace.interval(n)), *z, *self._tensors]))
        self._count((stop - start) * self._retrace.stepper.stage_count)
        return Checkpoint(z, checkpoint.effects)

    def finish(self) -> None:
        values, replayer = self._graphs.tensors.values, self._retrace.replayer
        wanted = self._graphs.function.wanted
        totals = {id(values[i]): total for i, total in zip(wanted, self._totals, strict=True)}
        for i in replayer.wanted:
            replayer.totals[i] = totals.get(id(replayer.recording.tensors[i]))


def _zero_totals(function: Backward, tensors: Tensors) -> State:
    likes = (tensors.values[i] for i in function.wanted)
    return [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in likes]


def _dense(cotangent: Sequence[Tensor | None], like: State) -> State:
    return [
        x.new_zeros(x.shape) if part is None else part.resolve_conj().contiguous()
        for part, x in zip(cotangent, like, strict=True)
    ]


def _warn_once(func: Any, reason: NotCompilable) -> None:
    owner = getattr(func, "__self__", func)  # each look-up makes a new bound method
    with suppress(TypeError):  # not every callable can be hashed and weakly held
        if owner in _WARNED:
            return
        _WARNED.add(owner)
    warn(f"func runs eagerly in spite of compile=True, because {reason}.")
