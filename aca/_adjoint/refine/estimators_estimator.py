"""The local error of a step's pullback, measured while the pullback runs.

An estimator stands in for the stepper while one step is taken again, and then does its pullback. It
leaves the norms that it needs in one tensor, so that a compiled graph can return them, and so that
reading them is the step's one wait for the device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.refine.control import (
    KINK,
    MOST_EXCUSED,
    MOST_WATCHED,
    ROUGHNESS_IF_LARGE,
    ROUGHNESS_IF_SMALL,
    Estimate,
)
from aca._adjoint.sweep import Pull
from aca._field.replayer import Cotangents, Pulled, filled
from aca._torch.graphs import place_of
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.algebra_samples import sample_norms
from aca.solvers.order import Array
from aca.solvers.stepper import Carry, Step, Stepper, Stepping, VectorField
from aca.solvers.tolerance import Tolerance

Shares = dict[int, Tensor]
"""For watched tensors, a matrix whose rows are sums of sampled shares of the gradient."""


class Watchlist:
    """The field's tensors whose gradients are watched, by their places in `Pulled.gradients`."""

    def __init__(self, tensors: dict[int, Tensor], is_small: bool) -> None:
        self.tensors, self.is_small = tensors, is_small
        self.by_place = {place_of(x): key for key, x in tensors.items()}
        sizes = [x.numel() * (1 + x.is_complex()) if is_small else 1 for x in tensors.values()]
        self.size = sum(sizes)
        ends = zip(tensors, accumulate(sizes), sizes, strict=True)
        self.columns = {key: range(end - size, end) for key, end, size in ends}
        """Where each tensor's entries are in `Estimate.shares`."""


class Estimator(Stepping, ABC):
    norms: Tensor
    """Rows with an entry per sample, and then rows with one per watched gradient, flattened."""
    rows: int
    """The number of rows of the second kind. The first kind has two more: |z| and |λ|."""

    def __init__(self, stepper: Stepper, batch_dims: int, watched: Watchlist) -> None:
        self._stepper, self._batch_dims = stepper, batch_dims
        self._watched, self._is_small = watched, watched.is_small
        self.skips_unused = False
        """Whether `norms` may leave out the tensors that the step has not used."""
        self._measured: Collection[int] = watched.tensors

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
        columns = [i for key in self._measured for i in self._watched.columns[key]]
        count = self.rows * len(columns)
        norms = self.norms.cpu().numpy().astype(float).ravel()
        of_state, of_shares = norms[: len(norms) - count], norms[len(norms) - count :]
        rows = of_state.reshape(2 + self.rows, -1)
        error, roughness = self._errors(rows[2:])
        shares = np.zeros((self.rows, self._watched.size))
        shares[:, columns] = of_shares.reshape(self.rows, -1)
        share_errors = np.add(*self._errors(shares)) if count else shares[0]
        weight = ROUGHNESS_IF_SMALL if self._is_small else ROUGHNESS_IF_LARGE
        roughness, share_errors = weight * roughness, weight * share_errors
        if not self._is_small:
            # A kink shows a little in the rule for fast modes too. And an output's cotangent enters
            # as a jump, which looks like a kink. Neither is worth a second look in a large model.
            of_kinks = np.minimum(roughness, KINK * rows[1])
            error = np.maximum(error - of_kinks, error / MOST_EXCUSED)
            roughness = roughness - has_outputs * of_kinks
        return Estimate(rows[0], rows[1], error, roughness, shares[0], share_errors)

    def _measure(self, z: State, cotangent: Cotangents, rows: State, shares: Shares) -> None:
        """`rows` are norms by sample."""
        sizes = [self._norm([x.detach() for x in z]), self._norm(filled(cotangent[: len(z)], z))]
        self._keep(torch.stack([*sizes, *rows]), shares)

    def _keep(self, norms: Tensor, shares: Shares) -> None:
        if self.skips_unused:
            self._measured = list(shares)
        if matrices := [shares[i] if i in shares else self._no_shares(i) for i in self._measured]:
            norms = torch.cat([norms.flatten(), _sizes(matrices, self._is_small, norms).flatten()])
        self.norms = norms

    def _no_shares(self, key: int) -> Tensor:
        sample = sampled(self._watched.tensors[key].detach())
        return sample.new_zeros(self.rows, len(sample))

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
