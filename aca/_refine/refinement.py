"""What a solve keeps for the error control of its backward passes."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from aca._adjoint.tape import StepInput
from aca._problem.gradient_control import GradientControl
from aca._problem.problem import BaseProblem
from aca._refine.estimators import Gauging
from aca._refine.substeps import Substeps
from aca._stepping.dense import Readings


@dataclass(frozen=True)
class Refinement:
    control: GradientControl
    rtol: float
    gauging: Gauging
    open_step: Callable[[Any, StepInput], Substeps]
    """Takes a tape and one of its steps."""
    unjudged: Container[int] = ()
    """Steps of which a gauge can tell nothing. They are always refined."""
    readings: Readings = field(default_factory=Readings)

    @classmethod
    def of(
        cls,
        problem: BaseProblem,
        open_step: Any,
        reuses_graphs: bool,
        unjudged: Container[int] = (),
    ) -> Refinement | None:
        control, gauging = problem.control, Gauging.of(problem, reuses_graphs)
        if control is None or gauging is None:
            return None
        return cls(control, problem.aimed_rtol, gauging, open_step, unjudged)
