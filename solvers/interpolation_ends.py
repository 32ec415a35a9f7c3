"""Interpolants that need only the ends of a step, for methods that have no stages to read.

Their stages are f(t0, z0), the mean slope (z1 - z0) / h, and f(t1, z1).
"""

from __future__ import annotations

import numpy as np

from aca.solvers.algebra_combine import State
from aca.solvers.stepper import ContinuousExtension, Step, VectorField

FIRST, MEAN, LAST = 0, 1, -1
BY_ENDS = {
    "linear": ContinuousExtension([MEAN], np.ones((1, 1))),
    "cubic": ContinuousExtension(
        [FIRST, MEAN, LAST], np.array([[1.0, 0, 0], [-2, 3, -1], [1, -2, 1]])
    ),
}


def stage_of(field: VectorField, step: Step, index: int) -> State:
    """`Stepper.stage` for a step whose stages begin with `FIRST` and `MEAN`."""
    return field(step.interval.last, step.z1) if index == LAST else step.stages[index]
