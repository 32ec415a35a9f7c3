"""Explicit Runge-Kutta methods (Hairer, Nørsett and Wanner, section II.1)."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from aca.solvers.algebra import State, combine, nonzero_terms, weighted_sum
from aca.solvers.null_rules import NullRules, null_rules
from aca.solvers.stepper import Carry, ContinuousExtension, Interval, Step, Stepper, VectorField
from aca.solvers.tableau import (
    ButcherTableau,
    error_order,
    has_end_stage,
    solution_stages,
    stage_matrix,
    with_interpolant,
)


class RungeKutta(Stepper):
    """The stepper for a tableau. A step evaluates only the stages that its result needs."""

    advice = (
        "If the problem is stiff, try method='rodas5p' for a small system, or 'rkc' for a large "
        "diffusive one."
    )

    def __init__(self, tableau: ButcherTableau) -> None:
        tableau = with_interpolant(tableau)
        self.tableau = tableau
        self.stage_count = solution_stages(tableau)
        self.error_order = None if tableau.b_error is None else error_order(tableau)
        self._rows = [nonzero_terms(row) for row in tableau.a]
        self._solution = nonzero_terms(tableau.b)
        estimates = (tableau.b_error, tableau.b_error_coarse)
        self._errors = [nonzero_terms(weights) for weights in estimates if weights]
        self.end_stage = self.stage_count if has_end_stage(tableau) else None
        """The index of the stage that is f(t1, z1), if there is one."""
        self.error_stage_count = self.stage_count
        """How many stages the solution and its error estimates need together."""
        for terms in self._errors:
            last_stage, _ = terms[-1]
            self.error_stage_count = max(self.error_stage_count, last_stage + 1)
        dense = np.array(tableau.b_dense)
        stages = np.flatnonzero(np.abs(dense).max(0) > 1e-14).tolist()
        self.extension = ContinuousExtension(
            stages, dense[:, stages], ends_with_slope=self.end_stage == stages[-1]
        )

    @cached_property
    def null_rules(self) -> NullRules | None:
        used = slice(self.stage_count)
        a = stage_matrix(self.tableau)[used, used]
        b = np.array(self.tableau.b[used])
        return null_rules(a, b, self.tableau.order)

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: None = None
    ) -> Step:
        """z1 = z + h·Σ b_i·k_i, where k_i = f(t + c_i·h, z + h·Σ a_ij·k_j)."""
        first_stage = carry.state or carry.slope  # the leapfrog method carries a velocity
        step = Step(interval, z, z, [first_stage])  # its z1 is set below
        self._extend(field, step, self.stage_count)
        step.z1 = combine(z, interval.h, self._solution, step.stages)
        return step

    def errors(self, field: VectorField, step: Step) -> list[State]:
        self._extend(field, step, self.error_stage_count)
        return [weighted_sum(step.interval.h, terms, step.stages) for terms in self._errors]

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        self._extend(field, step, index + 1)
        return step.stages[index]

    def next_carry(self, step: Step) -> Carry | None:
        end = self.end_stage
        if end is None or end >= len(step.stages):
            return None
        return Carry(step.stages[end])

    def stages_held(self, interpolated: bool, choices: None = None) -> int:
        if not interpolated:
            return self.stage_count
        return max(self.stage_count, self.extension.stages[-1] + 1)

    def _extend(self, field: VectorField, step: Step, count: int) -> None:
        """Evaluate more of the step's stages, until it has `count`."""
        stages = step.stages
        interval = step.interval
        for i in range(len(stages), count):
            if i == self.end_stage:
                point = step.z1
            else:
                point = combine(step.z0, interval.h, self._rows[i], stages)
            stages.append(field(interval.time(self.tableau.c[i]), point))
