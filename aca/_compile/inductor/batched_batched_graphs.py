"""The parts of a step that `compile=True` makes graphs of, as functions of flat lists of tensors.

The schedule and the tolerances are inputs, so that other times need no other graph.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.inductor.program_graphs import TracedPull, take
from aca._field.replayer import fresh_leaves
from aca._field.state import flatten
from aca._problem.defaults import power_of_four
from aca._problem.problem import BatchedProblem
from aca._stepping.batched.attempt import Attempter, Listener
from aca._stepping.batched.clock import Clock
from aca._stepping.batched.step import BatchedInterpolant, UnitStep
from aca.solvers.algebra_combine import State
from aca.solvers.stepper import Carry, Stepping, VectorField

_PER_SAMPLE = ("direction", "start", "last_stop", "spacing")
_TABLES = {"stops": 0, "resets": 0, "outputs": 0, "jumps": -1, "output_keys": -1}  # their time axes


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
        tolerance, found = self.problem.tolerance, self._tables()
        found |= {
            name: _padded(found[name], fill) for name, fill in _TABLES.items() if name in found
        }
        for i, x in enumerate([*tolerance.rtol, *tolerance.atol] if tolerance else []):
            found[str(i)] = x
        return {name: x.contiguous() for name, x in found.items()}

    def key(self, constants: dict[str, Tensor], carry: Carry) -> Hashable:
        """All that the functions depend on, but for their inputs' values and the field."""
        problem, options, timeline = self.problem, self.problem.options, self.problem.timeline
        given = (timeline.shift, options.on_event, options.mass, problem.constraints)
        return (
            (
                problem.stepper.graph_key(carry),
                problem.limits,
                problem.idle,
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
        clock, z, fallback = Clock.from_flat(inputs), self._state(inputs), self._state(inputs)
        attempter = Attempter(problem, field, Listener(problem), None)
        attempt, steps = attempter.attempt(clock, [*z, clock.t], fallback)
        active = attempt.decisions.active
        return flatten(attempt) + self._flat(
            steps.interpolant(active, active if problem.interpolates else None)
        )

    def step(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        """(t0, t1, active, reads, z, fallback) → an interpolant."""
        problem = self._problem(inputs)
        return self._flat(
            self._interpolant(
                problem, field, *take(inputs, 4), self._state(inputs), self._state(inputs)
            )
        )

    def pull(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        """(the same, cotangents of z1 and of the stages, totals) → (that of z, totals, more).

        Those of t0 and t1 follow if times have gradients, and last an estimator's norms.
        """
        problem, members = self._problem(inputs), len(self.problem.z0)
        times, masks = take(inputs, 2), take(inputs, 2)
        times = fresh_leaves(times) if problem.times_have_grad else times
        z, fallback = fresh_leaves(self._state(inputs)), self._state(inputs)
        cotangents = take(inputs, members * (1 + self.stages))
        totals = take(inputs, len(self.wanted))
        tensors = list(inputs)
        pull = TracedPull(
            EstimatorFactory.of(problem), problem.stepper, [tensors[i] for i in self.wanted]
        )
        with torch.enable_grad():
            interpolant = self._interpolant(
                problem, field, *times, *masks, z, fallback, stepper=pull.estimator
            )
        results = [*interpolant.z1, *chain(*interpolant.stages)]
        return pull(results, cotangents, z, times if problem.times_have_grad else [], totals)

    @property
    def stages(self) -> int:
        return len(self.problem.stepper.extension.stages) if self.problem.interpolates else 0

    def _interpolant(
        self,
        problem: BatchedProblem,
        field: VectorField,
        *inputs: Any,
        stepper: Stepping | None = None,
    ) -> BatchedInterpolant:
        t0, t1, active, reads, z, fallback = inputs
        unit = UnitStep(problem, field, t0, t1, z, active, fallback).take(
            problem.stepper.choose, stepper=stepper
        )
        return unit.interpolant(active, reads if problem.interpolates else None)

    def _flat(self, interpolant: BatchedInterpolant) -> list[Tensor]:
        slope = [] if self.problem.timeline.shift is None else interpolant.slope
        return [*interpolant.z1, *chain(*interpolant.stages), *slope]

    def _state(self, inputs: Iterator[Tensor]) -> State:
        return take(inputs, len(self.problem.z0))

    def _problem(self, inputs: Iterator[Tensor]) -> BatchedProblem:
        problem, tolerance = self.problem, self.problem.tolerance
        tables: dict[str, Any] = {name: next(inputs) for name in self._tables()}
        if tolerance is not None:
            tolerance = replace(tolerance, rtol=self._state(inputs), atol=self._state(inputs))
        return replace(problem, timeline=replace(problem.timeline, **tables), tolerance=tolerance)


def _padded(table: Tensor, axis: int) -> Tensor:
    """Lengthened with times that are never reached."""
    shape = list(table.shape)
    shape[axis] = power_of_four(shape[axis]) - shape[axis]
    return torch.cat(
        [table, table.new_full(shape, math.inf if table.is_floating_point() else -1)], axis
    )
