"""Values inside a step: z(θ) = z0 + h·Σ b_i(θ)·k_i, for many θ at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aca.solvers.algebra import Scalar, State, product
from aca.solvers.order import Array
from aca.solvers.stepper import ContinuousExtension, Step, VectorField
from aca.solvers.transfer import upload


def stage_weights(coefficients: Array | Tensor, theta: Array | Tensor, h: Scalar) -> Tensor:
    """h·b_i(θ), shaped (times, stages). `h` is a scalar, or a column with a row per time."""
    if not isinstance(theta, Tensor):
        powers = theta[:, None] ** np.arange(1, len(coefficients) + 1)
        return torch.from_numpy(powers @ coefficients * h)
    rows = [theta]
    for _ in range(1, len(coefficients)):
        rows.append(rows[-1] * theta)
    weights = product(torch.stack(rows).t(), upload(coefficients, theta.dtype, theta.device))
    return weights if isinstance(h, float) and h == 1 else weights * h


def interpolate(
    z0: Tensor, stages: Sequence[Tensor], weights: Tensor, out: Tensor | None = None
) -> Tensor:
    """One member at each row of `weights`. `z0` has a time axis, of length one if it is shared.

    This is a matrix product written as multiply-adds, which neither autocast nor TF32 rounds, and
    which needs no temporary when there is an `out`.
    """
    weights = upload(weights, z0.dtype.to_real(), z0.device)
    columns = weights.reshape(*weights.shape, *[1] * (z0.dim() - 1)).unbind(1)
    for stage, column in zip(stages, columns, strict=True):
        z0 = torch.addcmul(z0, stage, column, out=out)
    return z0


# Interpolants that need only the ends of a step, for methods that have no stages to read.
#
# Their stages are f(t0, z0), the mean slope (z1 - z0) / h, and f(t1, z1).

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
