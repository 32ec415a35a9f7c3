"""The local error of a step's pullback, measured while the pullback runs.

A gauge stands in for the stepper while one step is taken again, and then does its pullback. It
leaves the norms that it needs in one tensor, so that a compiled graph can return them, and so that
reading them is the step's one wait for the device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.sweep import Pull
from aca._refine.control import (
    KINK,
    MOST_EXCUSED,
    MOST_WATCHED,
    ROUGHNESS_IF_LARGE,
    ROUGHNESS_IF_SMALL,
    Estimate,
)
from aca._replay.replayer import Cotangents, Pulled, filled
from aca.solvers.combine import Scalar, State
from aca.solvers.order import Array
from aca.solvers.samples import sample_norms
from aca.solvers.stepper import Carry, Step, Stepper, Stepping, VectorField
from aca.solvers.tolerance import Tolerance


class Gauge(Stepping, ABC):
    norms: Tensor
    """Rows with an entry per sample, and then rows with one per watched gradient, flattened."""
    rows: int
    """The number of rows of the second kind. The first kind has two more: |z| and |λ|."""

    def __init__(
        self, stepper: Stepper, batch_dims: int, watched: dict[int, Tensor], is_small: bool
    ) -> None:
        self._stepper, self._batch_dims = stepper, batch_dims
        self._watched, self._is_small = watched, is_small

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        return self._stepper.start(field, t, z)

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return self._stepper.error_size(field, step, tolerance)

    @abstractmethod
    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        """Pull back through the step just taken. `inputs` begin with the members of its z0."""

    @abstractmethod
    def _errors(self, rows: Array) -> Sequence[Array]:
        """`Estimate.error` and `Estimate.roughness`, from rows of norms."""

    @np.errstate(all="ignore")
    def estimate(self, has_outputs: bool) -> Estimate:
        sizes = (x.numel() * (1 + x.is_complex()) for x in self._watched.values())
        count = self.rows * (sum(sizes) if self._is_small else len(self._watched))
        norms = self.norms.cpu().numpy().astype(float).ravel()
        of_state, of_shares = norms[: len(norms) - count], norms[len(norms) - count :]
        rows = of_state.reshape(2 + self.rows, -1)
        error, roughness = self._errors(rows[2:])
        shares = of_shares.reshape(self.rows, -1)
        share_errors = np.add(*self._errors(shares)) if count else of_shares
        weight = ROUGHNESS_IF_SMALL if self._is_small else ROUGHNESS_IF_LARGE
        roughness, share_errors = weight * roughness, weight * share_errors
        if not self._is_small:
            # A kink shows a little in the rule for fast modes too. And an output's cotangent enters
            # as a jump, which looks like a kink. Neither is worth a second look in a large model.
            of_kinks = np.minimum(roughness, KINK * rows[1])
            error = np.maximum(error - of_kinks, error / MOST_EXCUSED)
            roughness = roughness - has_outputs * of_kinks
        return Estimate(rows[0], rows[1], error, roughness, shares[0], share_errors)

    def _measure(self, z: State, cotangent: Cotangents, rows: State, shares: State) -> None:
        """`rows` are norms by sample. `shares` has a matrix of sampled rows per watched tensor."""
        sizes = [self._norm([x.detach() for x in z]), self._norm(filled(cotangent[: len(z)], z))]
        self._keep(torch.stack([*sizes, *rows]), shares)

    def _keep(self, norms: Tensor, shares: State) -> None:
        if shares:
            norms = torch.cat([norms.flatten(), _sizes(shares, self._is_small, norms).flatten()])
        self.norms = norms

    def _norm(self, members: State) -> Tensor:
        return sample_norms(members, self._batch_dims)


def watched_sizes(gradients: State, is_small: bool) -> Tensor:
    """The size of each element of a small model's gradients, or else of each tensor."""
    return _sizes([sampled(x)[None] for x in gradients], is_small, gradients[0].real)[0]


def _sizes(matrices: State, is_small: bool, like: Tensor) -> Tensor:
    groups = (x.abs() if is_small else x.norm(dim=1, keepdim=True) for x in matrices)
    return torch.cat([x.to(like) for x in groups], 1)


def sampled(x: Tensor) -> Tensor:
    """About `MOST_WATCHED` elements of a tensor, as a real vector of float32 or better."""
    x = x.to_dense() if x.layout != torch.strided else x
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten()
    if len(flat) > MOST_WATCHED:
        flat = flat[:: len(flat) // MOST_WATCHED | 1]  # odd, so as not to follow one column
    return flat if flat.itemsize >= 4 else flat.float()
