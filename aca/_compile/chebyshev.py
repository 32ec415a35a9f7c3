"""`compile=True` for "rkc". Its steps differ in their number of stages, so a stage is the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.backward import Replay
from aca._adjoint.log import StepLog
from aca._adjoint.screen import Tap
from aca._adjoint.sweep import whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._compile.cache import Graph, NotCompilable
from aca._compile.graphs import gradients_of, take
from aca._compile.program import Program, Tensors
from aca._compile.tape import dense
from aca._problem.problem import Problem
from aca._replay.replayer import Cotangents, fresh_leaves
from aca.solvers.chebyshev import FusedStages, Row, next_change
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance

_STATES = 4  # that a stage takes: z0, the first slope, and the last two changes


@dataclass(frozen=True)
class _Stage:
    """(numbers, states, tensors) → the next change.

    With `wanted`, a cotangent follows the states, and the result is the gradients of the states and
    of those of the field's tensors.
    """

    members: int
    wanted: tuple[int, ...] | None = None

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        h, *row = next(inputs).unbind()
        states = [take(inputs, self.members) for _ in range(_STATES)]
        if self.wanted is None:
            return next_change(field, h, Row(*row), *states)
        states, cotangent = list(map(fresh_leaves, states)), take(inputs, self.members)
        tensors = list(inputs)
        with torch.enable_grad():
            change = next_change(field, h, Row(*row), *states)
        targets = [*(x for state in states for x in state), *(tensors[i] for i in self.wanted)]
        return gradients_of(change, cotangent, targets)


class CompiledChebyshev(Stepping):
    """Makes every evaluation by the graph of a stage."""

    def __init__(self, problem: Problem, differentiates: bool, program: Program) -> None:
        if problem.timeline.shift is not None:
            raise NotCompilable("method='rkc' has no compiled form for times that require grad")
        self._stepper, self.program, members = problem.stepper, program, len(problem.z0)

        def examples(states: int) -> list[Tensor]:
            numbers = program.tensors.numbers([0.0] * (1 + len(Row._fields))).clone()
            return [numbers, *(x for _ in range(states) for x in program.example_state())]

        self._value = program.graph(_Stage(members), lambda: examples(_STATES))
        if differentiates:
            wanted = program.wanted()
            pull = program.graph(_Stage(members, wanted), lambda: examples(_STATES + 1))
            self._backward = _BackwardGraphs(program.tensors, wanted, self._value, pull)
            program.tensors.remember()

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        return self._stepper.start(self._fused, t, z)

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Any:
        return self._stepper.choose(self._fused, interval, z, carry)

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        return self._stepper.step(self._fused, interval, z, carry, choices)

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(self._fused, step, tolerance)

    def next_carry(self, step: Step) -> Carry | None:
        return self._stepper.next_carry(step)

    def replay(self, log: StepLog) -> Replay:
        return Replay(partial(_ChebyshevTape, self._backward, log), _ChebyshevTape.pull_step)

    @property
    def _fused(self) -> _Fused:
        return _Fused(self._stage)

    def _stage(self, numbers: list[float], members: State) -> State:
        tensors = self.program.tensors
        tensors.count(1)
        inputs = [tensors.numbers(numbers), *(x.contiguous() for x in members), *tensors.values]
        return list(self._value.run(inputs))


class _Fused(FusedStages):
    """A field that is the graph of a stage. With the right row, a stage is just the slope."""

    def __init__(self, stage: Callable[[list[Any], State], State]) -> None:
        self._stage = stage

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        zeros = [torch.zeros_like(member) for member in z]
        return self.next_change(1.0, Row(0.0, 0.0, 1.0, 0.0, t), z, zeros, zeros, zeros)

    def next_change(self, h: Scalar, row: Row, *states: State) -> State:
        return self._stage([h, *row], [x for state in states for x in state])


@dataclass(frozen=True)
class _BackwardGraphs:
    tensors: Tensors
    wanted: tuple[int, ...]
    value: Graph
    pull: Graph


class _ChebyshevTape(Tape):
    def __init__(self, graphs: _BackwardGraphs, *parts: Any) -> None:
        super().__init__(*parts)
        self.graphs, self.values = graphs, graphs.tensors.as_remembered()
        positions = graphs.tensors.positions(graphs.wanted, self.replayer)
        self._targets = [self.replayer.targets[i] for i in positions]

    def pull_step(
        self, step_input: StepInput, cotangent: Cotangents, tap: Tap | None
    ) -> Cotangents:
        return whole_step(self, step_input, cotangent, tap, _Fused(self.stage))

    def stage(self, numbers: list[float], members: State) -> State:
        return list(_ReplayedStage.apply(self, numbers, *members, *self._targets))

    def call(self, graph: Graph, numbers: list[float], given: State) -> tuple[Tensor, ...]:
        tensors = self.graphs.tensors
        tensors.count(1, is_replay=True)
        return tuple(graph.run([tensors.numbers(numbers), *given, *self.values]))


class _ReplayedStage(torch.autograd.Function):
    """One stage as one node, which keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, tape: _ChebyshevTape, numbers: list[float], *inputs: Tensor) -> Any:
        states = inputs[: len(inputs) - len(tape.graphs.wanted)]
        ctx.call = tape, numbers
        ctx.save_for_backward(*states)
        return tape.call(tape.graphs.value, numbers, [x.contiguous() for x in states])

    @staticmethod
    def backward(ctx: Any, *cotangent: Tensor) -> Any:
        (tape, numbers), given = ctx.call, [*ctx.saved_tensors, *cotangent]
        return None, None, *tape.call(tape.graphs.pull, numbers, dense(given, given))
