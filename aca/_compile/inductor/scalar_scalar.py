"""`compile=True` in the forward pass: each attempt is one call of a compiled graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from aca._adjoint.backward import TapeAndPullback
from aca._adjoint.tape_log import ScalarLog
from aca._compile.cache import NotCompilable
from aca._compile.inductor.chebyshev import CompiledChebyshev
from aca._compile.inductor.program import Program
from aca._compile.inductor.scalar import CompiledTape, backward_graphs, example_inputs
from aca._compile.inductor.scalar_scalar_graphs import ForwardStep
from aca._problem.problem import ScalarProblem
from aca._problem.time_reader_times import as_float
from aca.solvers.algebra_combine import State
from aca.solvers.chebyshev import Chebyshev
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, Interval, Step, Stepping, VectorField
from aca.solvers.tolerance import Tolerance, blend, default_norm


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

    def replay(self, log: ScalarLog) -> TapeAndPullback:
        return TapeAndPullback(partial(CompiledTape, self._backward, log), CompiledTape.pull_step)


def compile_steps(
    problem: ScalarProblem, differentiates: bool, program: Program
) -> CompiledSolve | CompiledChebyshev:
    if isinstance(problem.stepper, Chebyshev):
        return CompiledChebyshev(problem, differentiates, program)
    if type(problem.stepper) is not RungeKutta:
        raise NotCompilable("this method has no compiled form for these options")
    return CompiledSolve(problem, problem.stepper, differentiates, program)
