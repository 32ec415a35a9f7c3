"""The forward loop's stepper, with each attempt as one call of a compiled graph."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from aca._compile.graphs import Forward
from aca._compile.program import Program
from aca._problem.problem import Problem
from aca.solvers.combine import State, VectorField
from aca.solvers.stepper import Interval, RungeKutta, Step
from aca.solvers.tolerance import Tolerance, blend, default_norm


@dataclass(slots=True)
class _CompiledStep(Step):
    errors: list[Tensor]


class CompiledStepper(RungeKutta):
    """Stages that only an interpolant needs are still evaluated eagerly, on demand."""

    def __init__(self, problem: Problem, program: Program) -> None:
        vars(self).update(vars(problem.stepper))
        tolerance = problem.tolerance
        self._function = function = Forward(
            problem.stepper,
            members=len(problem.z0),
            adaptive=tolerance is not None,
            own_norm=tolerance is not None and tolerance.norm is not default_norm,
            all_stages=problem.interpolates,
            tolerance_shapes=tuple(x.shape for x in _tolerances(tolerance)),
        )
        self._graph = program.graph(function, lambda: self._examples(problem))
        self._constants = [*_tolerances(tolerance), *program.tensors.values]
        self._times, self._count = program.tensors.times, problem.field.add_evaluations
        self._reuses_stage, self._evaluations = function.reuses_stage, function.evaluations
        self._stages_end = function.members * (1 + function.returned_stages)

    def advance(self, field: VectorField, interval: Interval, z: State, slope: State) -> Step:
        members, end = self._function.members, self._stages_end
        self._count(self._evaluations)
        given = [x.contiguous() for x in ([*z, *slope] if self._reuses_stage else z)]
        results = list(self._graph([self._times(interval), *given, *self._constants]))
        stages = [slope] if self._reuses_stage else []
        stages += [results[i : i + members] for i in range(members, end, members)]
        return _CompiledStep(interval, z, results[:members], stages, results[end:])

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        errors, members = step.errors, self._function.members  # type: ignore[attr-defined]
        if not self._function.own_norm:
            return blend([size.item() for size in errors])
        return blend(
            [tolerance.norm(errors[i : i + members]) for i in range(0, len(errors), members)]
        )

    def carry(self, step: Step) -> State:
        """An empty carry tells the loop that the next call evaluates its own first stage."""
        if not self._reuses_stage:
            return []
        return step.stages[self.stage_count if self._function.all_stages else 1]

    def _examples(self, problem: Problem) -> list[Tensor]:
        slope = [x.new_zeros(x.shape) for x in problem.z0] if self._function.reuses_stage else []
        return [*slope, *_tolerances(problem.tolerance)]


def _tolerances(tolerance: Tolerance | None) -> list[Tensor]:
    return [] if tolerance is None else [x.contiguous() for x in (*tolerance.rtol, *tolerance.atol)]
