"""How one step is taken. A stepper holds coefficients only, so any step can be taken again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aca.solvers.combine import Scalar, State, VectorField, combine, nonzero_terms, weighted_sum
from aca.solvers.tableau import (
    ButcherTableau,
    error_order,
    has_end_stage,
    solution_stages,
    with_interpolant,
)
from aca.solvers.tolerance import Tolerance


class Interval(NamedTuple):
    """The time that one step spans."""

    start: Scalar
    h: Scalar
    first: Scalar
    """The time that the field sees at the start: `start`, unless the field jumps there."""
    last: Scalar
    """The time that the field sees at the end."""

    def time(self, fraction: float) -> Scalar:
        if fraction == 1:
            return self.last
        return self.start + fraction * self.h if fraction else self.first


@dataclass(slots=True)
class Step:
    interval: Interval
    z0: State
    z1: State
    stages: list[State]
    """The slopes evaluated so far. Those that only an error or an output needs come on demand."""


class RungeKutta:
    """An explicit Runge-Kutta method (Hairer, Nørsett and Wanner, section II.1)."""

    carries_state = False
    """Whether `carry` is part of the state, rather than a cache of f(t1, z1)."""

    def __init__(self, tableau: ButcherTableau) -> None:
        self.tableau = tableau = with_interpolant(tableau)
        self.stage_count = solution_stages(tableau)
        self.error_order = None if tableau.b_error is None else error_order(tableau)
        self._rows = [nonzero_terms(row) for row in tableau.a]
        self._solution = nonzero_terms(tableau.b)
        self._errors = [nonzero_terms(e) for e in (tableau.b_error, tableau.b_error_coarse) if e]
        self.end_stage = self.stage_count if has_end_stage(tableau) else None
        self.error_stage_count = max([self.stage_count, *(e[-1][0] + 1 for e in self._errors)])
        self.estimates_with_end_stage = (
            self.end_stage is not None and self.end_stage < self.error_stage_count
        )
        dense = np.array(tableau.b_dense)
        self.dense_stages: list[int] = np.flatnonzero(np.abs(dense).max(0) > 1e-14).tolist()
        self.dense_weights = dense[:, self.dense_stages]
        self.shares_last_dense_stage = self.end_stage == self.dense_stages[-1]
        """Whether the interpolant's last stage is also the next step's first."""

    def advance(self, field: VectorField, interval: Interval, z: State, slope: State) -> Step:
        """Take a step from `z`, whose first stage is `slope`."""
        step = Step(interval, z, z, [slope])
        self._extend(field, step, self.stage_count)
        step.z1 = combine(z, interval.h, self._solution, step.stages)
        return step

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        """The step's error in units of the tolerance: at most 1 is good enough."""
        return tolerance.judge(self.errors(field, step), step.z0, step.z1)

    def errors(self, field: VectorField, step: Step) -> list[State]:
        """The embedded error estimates, the finest first."""
        self._extend(field, step, self.error_stage_count)
        return [weighted_sum(step.interval.h, terms, step.stages) for terms in self._errors]

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        self._extend(field, step, index + 1)
        return step.stages[index]

    def interpolation_stages(self, field: VectorField, step: Step) -> list[State]:
        """The stages that the columns of `dense_weights` refer to."""
        return [self.stage(field, step, i) for i in self.dense_stages]

    def carry(self, step: Step) -> State | None:
        """The next step's first stage, if this step has it."""
        end = self.end_stage
        return step.stages[end] if end is not None and end < len(step.stages) else None

    def _extend(self, field: VectorField, step: Step, count: int) -> None:
        stages, interval = step.stages, step.interval
        for i in range(len(stages), count):
            if i == self.end_stage:
                point = step.z1
            else:
                point = combine(step.z0, interval.h, self._rows[i], stages)
            stages.append(field(interval.time(self.tableau.c[i]), point))


class Leapfrog(RungeKutta):
    """The asynchronous leapfrog method (Zhuang et al., *MALI*, ICLR 2021).

    It is the midpoint rule whose first stage is a carried velocity v in place of f(t0, z0).
    Reflecting v in the midpoint slope makes the step its own inverse under h → -h.
    """

    carries_state = True

    def carry(self, step: Step) -> State:
        velocity, slope = step.stages
        return [2 * k - v for k, v in zip(slope, velocity, strict=True)]

    def invert(
        self, field: VectorField, interval: Interval, z1: State, v1: State
    ) -> tuple[State, State]:
        """The state and velocity from which a step over `interval` arrives at `z1` and `v1`."""
        backwards = interval._replace(h=-interval.h)
        midpoint = combine(z1, backwards.h, self._rows[1], [v1])
        stages = [v1, field(interval.time(0.5), midpoint)]
        z0 = combine(z1, backwards.h, self._solution, stages)
        return z0, self.carry(Step(backwards, z1, z0, stages))
