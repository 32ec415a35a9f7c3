"""`compile=True` for "rkc". Its steps differ in their number of stages, so a stage is the graph.

A *change* is a stage's state minus z0, as in `solvers/chebyshev.py`. A name that begins with `of_`
is a cotangent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from aca._adjoint.cotangents import add
from aca._adjoint.drivers import ScalarDriver
from aca._adjoint.refine.estimators import TrapezoidEstimator
from aca._adjoint.scalar_readouts import ScalarReadouts
from aca._adjoint.scalar_tape import ScalarTape, StepCotangents
from aca._adjoint.sweep import Measuring, Pullback
from aca._adjoint.tape import Checkpoint, OpenTape, ScalarLog, StepInput, TapeInputs
from aca._compile.cache import Graph, NotCompilable
from aca._compile.inductor.program import Program, added, gradients_of, take
from aca._compile.inductor.tensors import AddingGraph, Tensors, dense, zero_totals
from aca._field.replayer import Cotangents, Receiver, fresh_leaves
from aca._problem.problem import ScalarProblem
from aca.solvers.algebra import Scalar, State, combine, split_states
from aca.solvers.chebyshev import (
    END_SLOPE,
    MEAN_SLOPE,
    FusedStages,
    Row,
    changes,
    next_change,
    step_rows,
)
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.tolerance import Tolerance


@dataclass(frozen=True)
class _Stage:
    """(numbers, z0, the first slope, the last two changes, tensors) → the next change."""

    members: int

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        h, *row = next(inputs).unbind()
        z, first, change, before = (take(inputs, self.members) for _ in range(4))
        return next_change(field, h, Row(*row), z, first, change, before)


class _Sums(NamedTuple):
    """The cotangents that are open, part of the way back through a step's stages."""

    z: State
    first: State
    """Of the first slope."""
    before: State
    """Of the change that precedes `change`."""
    change: State
    """Of the change of the stage that is to be pulled back next."""


@dataclass(frozen=True)
class _StagePullback:
    """(numbers, z0, the last change, `_Sums`, totals, tensors) → (`_Sums`, totals)."""

    members: int
    wanted: tuple[int, ...]

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        h, *row = next(inputs).unbind()
        z = fresh_leaves(take(inputs, self.members))
        change = fresh_leaves(take(inputs, self.members))
        sums = _Sums._make(take(inputs, self.members) for _ in _Sums._fields)
        totals = take(inputs, len(self.wanted))
        tensors = list(inputs)
        # These two enter linearly, so any value serves.
        first = fresh_leaves(z)
        before = fresh_leaves(z)
        with torch.enable_grad():
            following = next_change(field, h, Row(*row), z, first, change, before)
        targets = [*z, *first, *before, *change, *(tensors[i] for i in self.wanted)]
        so_far = [*sums.z, *sums.first, *map(torch.zeros_like, z), *sums.before, *totals]
        return added(so_far, gradients_of(following, sums.change, targets))


class CompiledChebyshev(Stepping):
    """Makes every evaluation by the graph of a stage."""

    def __init__(self, problem: ScalarProblem, differentiates: bool, program: Program) -> None:
        if problem.timeline.shift is not None:
            raise NotCompilable("method='rkc' has no compiled form for times that require grad")
        self._stepper = problem.stepper
        self.program = program
        members = len(problem.z0)

        def examples(states: int) -> list[Tensor]:
            numbers = program.tensors.numbers([0.0] * (1 + len(Row._fields))).clone()
            return [numbers, *(x for _ in range(states) for x in program.example_state())]

        value = program.graph(_Stage(members), lambda: examples(4))
        self._fused = _Fused(value, program.tensors, program.tensors.values, is_replay=False)
        if differentiates:
            wanted = program.wanted()
            pull = program.graph(
                _StagePullback(members, wanted),
                lambda: examples(2 + len(_Sums._fields)) + zero_totals(wanted, program.tensors),
            )
            self._backward = _BackwardGraphs(program.tensors, wanted, value, pull)
            program.tensors.remember()

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        return self._stepper.start(self._fused, t, z)

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> int:
        return self._stepper.choose(self._fused, interval, z, carry)

    def step(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        carry: Carry,
        choices: int | None = None,
    ) -> Step:
        return self._stepper.step(self._fused, interval, z, carry, choices)

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(self._fused, step, tolerance)

    def next_carry(self, step: Step) -> Carry | None:
        return self._stepper.next_carry(step)

    def take_over(self, driver: ScalarDriver) -> None:
        driver.stepper = self

    def replay(self, log: ScalarLog) -> tuple[OpenTape, Pullback]:
        return partial(_ChebyshevTape, self._backward, log), _ChebyshevTape.pull_step


class _Fused(FusedStages):
    """A field that is the graph of a stage. `values` are the field's tensors."""

    def __init__(self, graph: Graph, tensors: Tensors, values: State, is_replay: bool) -> None:
        self._run = graph.run
        self._tensors = tensors
        self._values = values
        self._is_replay = is_replay
        self._zeros: State = []

    def zeros(self, like: State) -> State:
        """One state of zeros serves every call, since no graph writes into its inputs."""
        self._zeros = self._zeros or [x.new_zeros(x.shape) for x in like]
        return self._zeros

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        zeros = self.zeros(z)
        return self.next_change(1.0, _slope_row(t), z, zeros, zeros, zeros)

    def next_change(self, h: Scalar, row: Row, *states: State) -> State:
        self._tensors.count(1, self._is_replay)
        members = [x.contiguous() for state in states for x in state]
        return list(self._run([self._tensors.numbers((h, *row)), *members, *self._values]))


@dataclass(frozen=True)
class _BackwardGraphs:
    tensors: Tensors
    wanted: tuple[int, ...]
    value: Graph
    pull: Graph


class _ChebyshevTape(ScalarTape):
    """Runs a step's recurrence forwards for its values, and then backwards for the cotangents."""

    def __init__(self, graphs: _BackwardGraphs, log: ScalarLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        self._numbers = graphs.tensors.numbers
        self._adding_graph = AddingGraph(graphs.pull, graphs.tensors, graphs.wanted, self.replayer)
        self._fused = _Fused(
            graphs.value, graphs.tensors, self._adding_graph.values, is_replay=True
        )

    def pull_step(
        self, step_input: StepInput, cotangent: Cotangents, estimator: Measuring | None
    ) -> Cotangents:
        n = step_input.n
        step = Step(self.interval(n), step_input.checkpoint.z, step_input.end, stages=[])
        direct = self.outputs.of_step(n)
        if self.readouts is not None and self.readouts.times_in(n):
            self._add_readouts(direct, self.readouts, n, step)
        of_z1 = add(cotangent, direct.z1)
        pull_stages = partial(self._pull_stages, step, self.log.choices[n], of_z1, direct)
        if not isinstance(estimator, TrapezoidEstimator):
            return pull_stages()
        own = estimator.new_samples()
        with self._adding_graph.diverted(own, self.replayer.totals.add):
            of_z0 = pull_stages()
        estimator.compare(step, of_z1, of_z0, own, self._pull_slope_apart)
        return of_z0

    @torch.no_grad()
    def _add_readouts(
        self, direct: StepCotangents, readouts: ScalarReadouts, n: int, step: Step
    ) -> None:
        """The interpolant's stages follow from the step's two ends."""
        z0 = step.z0
        mean_slope = [(b - a) / step.interval.h for a, b in zip(z0, step.z1, strict=True)]
        stages = [self._fused(step.interval.first, z0), mean_slope]
        _, pulled = readouts.pulled_back(self._fused, n, replace(step, stages=stages))
        of_z0, of_z1, *of_stages = split_states(pulled, len(z0))
        direct.z0 = add(direct.z0, of_z0)
        direct.z1 = add(direct.z1, of_z1)
        for index, of_stage in zip(self.stepper.extension.stages, of_stages, strict=False):
            direct.stages[index] = add(direct.stages.get(index, []), of_stage)

    def _pull_stages(
        self, step: Step, stages: int, of_z1: Cotangents, direct: StepCotangents
    ) -> Cotangents:
        """The cotangent of z0. `direct` has the cotangents that the outputs give this step."""
        z = step.z0
        interval = step.interval
        h = interval.h
        if END_SLOPE in direct.stages:
            of_z1 = self._pull_slope(interval.last, step.z1, direct.stages[END_SLOPE], of_z1)
        of_mean = [x if x is None else x / h for x in direct.stages.get(MEAN_SLOPE, [])]
        of_z = add(of_z1, direct.z0)
        of_first = direct.stages.get(0)
        of_change = add(of_z1, of_mean)
        zeros = self._fused.zeros(z)
        sums = _Sums(
            z=dense(of_z, z),
            first=dense(of_first or zeros, z),
            before=zeros,
            change=dense(of_change, z),
        )

        first, *rows = step_rows(interval, stages)
        slope = self._fused(interval.first, z)
        values = list(changes(self._fused, h, [first, *rows[:-1]], z, slope))
        del slope, zeros, of_z1, of_z, of_change
        for row in reversed(rows):
            sums = self._pull(h, row, z, values.pop(), sums)
        of_slope = combine(sums.first, h, ((0, first.of_first),), [sums.change])
        return self._pull_slope(interval.first, z, of_slope, sums.z)

    def _pull_slope_apart(
        self, t: Scalar, z: State, of_slope: State, watch: Receiver
    ) -> Cotangents:
        with self._adding_graph.diverted(watch):
            return self._pull_slope(t, z, of_slope, self._fused.zeros(z))

    @torch.no_grad()
    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        z = checkpoint.z
        for n in range(start, stop):
            z = self.take(self._fused, n, z, checkpoint.effects).z1
        return checkpoint._replace(z=z)

    def finish(self) -> None:
        self._adding_graph.finish()
        super().finish()

    def _pull_slope(
        self, t: Scalar, z: State, of_slope: Sequence[Tensor | None], of_z: Sequence[Tensor | None]
    ) -> Cotangents:
        """`of_z`, plus what the cotangent of f(t, z) adds to it."""
        zeros = self._fused.zeros(z)
        sums = _Sums(z=dense(of_z, z), first=zeros, before=zeros, change=dense(of_slope, z))
        return [*self._pull(1.0, _slope_row(t), z, zeros, sums).z]

    def _pull(self, h: Scalar, row: Row, z: State, change: State, sums: _Sums) -> _Sums:
        """Pull back through the stage with this `row`, which was evaluated at `z + change`."""
        inputs = [self._numbers((h, *row)), *dense(z + change, z * 2), *chain(*sums)]
        results = iter(self._adding_graph.run(inputs, len(z) * len(sums)))
        return _Sums(*(take(results, len(z)) for _ in sums))


def _slope_row(t: Scalar) -> Row:
    """With this row, h = 1 and no change so far, a stage is just f(t, z)."""
    return Row(0.0, 0.0, 1.0, 0.0, t)
