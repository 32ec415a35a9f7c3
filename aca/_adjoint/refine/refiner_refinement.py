"""What a solve keeps for the error control of its backward passes."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._adjoint.refine.substeps_substeps import Substeps
from aca._problem.problem import Problem
from aca._problem.problem_gradient_control import GradientControl
from aca._stepping.dense_readings import Readings


@dataclass(frozen=True)
class Refinement:
    control: GradientControl
    rtol: float
    estimators: EstimatorFactory
    open_step: Callable[..., Substeps]
    """Takes a tape and one of its steps. The keyword `by_stages` overrides the solve's choice."""
    always_refined: Container[int]
    """Steps of which an estimator can tell nothing. They are always refined."""
    readings: Readings = field(default_factory=Readings)

    @classmethod
    def of(
        cls,
        problem: Problem,
        open_step: Any,
        reuses_graphs: bool,
        always_refined: Container[int],
    ) -> Refinement | None:
        control, estimators = problem.gradient_control, EstimatorFactory.of(problem, reuses_graphs)
        if control is None or estimators is None:
            return None
        return cls(control, problem.aimed_rtol, estimators, open_step, always_refined)
