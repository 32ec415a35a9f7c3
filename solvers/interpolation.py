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

FIRST = 0  # the index of the stage f(t0, z0)
MEAN = 1  # that of the mean slope (z1 - z0) / h
LAST = -1  # that of f(t1, z1)
BY_ENDS = {
    "linear": ContinuousExtension([MEAN], np.ones((1, 1))),
    "cubic": ContinuousExtension(
        [FIRST, MEAN, LAST], np.array([[1.0, 0, 0], [-2, 3, -1], [1, -2, 1]])
    ),
}
"""Interpolants that need only the ends of a step, for methods that have no stages to read."""


def stage_weights(coefficients: Array | Tensor, theta: Array | Tensor, h: Scalar) -> Tensor:
    """h·b_i(θ), shaped (times, stages). `h` is a scalar, or a column with a row per time.

    `coefficients` are as in `ContinuousExtension.weights`.
    """
    if not isinstance(theta, Tensor):
        powers = theta[:, None] ** np.arange(1, len(coefficients) + 1)
        return torch.from_numpy(powers @ coefficients * h)
    rows = [theta]
    for _ in range(1, len(coefficients)):
        rows.append(rows[-1] * theta)
    weights = product(torch.stack(rows).t(), upload(coefficients, theta.dtype, theta.device))
    if isinstance(h, float) and h == 1:
        return weights
    return weights * h


def interpolate(
    z0: Tensor, stages: Sequence[Tensor], weights: Tensor, out: Tensor | None = None
) -> Tensor:
    """z0 + Σ weights[:, i]·stages[i] for one member, shaped (times, *shape).

    `weights` is (times, stages). `z0` has a time axis, of length one if all times share it.

    This is a matrix product written as multiply-adds, which neither autocast nor TF32 rounds, and
    which needs no temporary when there is an `out`.
    """
    weights = upload(weights, z0.dtype.to_real(), z0.device)
    member_axes = [1] * (z0.dim() - 1)
    columns = weights.reshape(*weights.shape, *member_axes).unbind(1)
    for stage, column in zip(stages, columns, strict=True):
        z0 = torch.addcmul(z0, stage, column, out=out)
    return z0


def stage_of(field: VectorField, step: Step, index: int) -> State:
    """`Stepper.stage` for a step whose stages begin with `FIRST` and `MEAN`."""
    return field(step.interval.last, step.z1) if index == LAST else step.stages[index]
