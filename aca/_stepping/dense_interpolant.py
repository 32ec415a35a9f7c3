"""One step's interpolant, read at fractions θ of the step. Each sample may have its own."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aca.solvers.algebra_combine import State
from aca.solvers.algebra_product import product
from aca.solvers.algebra_samples import sample_size
from aca.solvers.interpolation import stage_weights
from aca.solvers.order import Array
from aca.solvers.transfer import upload


@dataclass
class Interpolant:
    """z(θ) = z0 + Σ b_i(θ)·k_i. Either the stages k_i or the b_i include the factor h."""

    z0: State
    z1: State
    stages: list[State]
    """Empty if nothing is read from inside the step, or if the step has length zero."""
    coefficients: Array | Tensor
    """As in `ContinuousExtension.weights`."""

    def at(self, theta: Tensor, samples: Tensor | None = None) -> State:
        """The states at `theta`. Its first axis, which the result gets too, lists the fractions.

        With `samples`, its columns are for those samples.
        """
        return self._combined(self.weights(theta), samples)

    def at_one(self, theta: Tensor) -> State:
        return [member[0] for member in self.at(theta[None])]

    def along_tangent(self, theta: Tensor) -> State:
        """Where each sample would be at its `theta`, if it kept its slope at the start."""
        first = upload(self.coefficients[0], theta.dtype, theta.device)
        return [member[0] for member in self._combined(theta[None, ..., None] * first)]

    def weights(self, theta: Tensor) -> Tensor:
        """b_i(θ), along a new last axis."""
        flat = stage_weights(self.coefficients, theta.flatten(), 1.0)
        return flat.reshape(*theta.shape, flat.shape[1])

    def detached(self) -> Interpolant:
        z0, z1, *stages = ([x.detach() for x in z] for z in (self.z0, self.z1, *self.stages))
        return Interpolant(z0, z1, stages, self.coefficients)

    def _combined(self, weights: Tensor, samples: Tensor | None = None) -> State:
        count, batch_dims = len(weights), weights.dim() - 2
        if not self.stages:
            return [member.expand(count, *member.shape) for member in self.z0]
        members = []
        for m, member in enumerate(self.z0):
            stages = torch.stack([stage[m] for stage in self.stages], batch_dims)
            if samples is not None:
                member, stages = member.index_select(0, samples), stages.index_select(0, samples)
            rows = stages.reshape(*stages.shape[: batch_dims + 1], sample_size(member, batch_dims))
            change = product(weights.to(member.dtype).transpose(0, batch_dims), rows)
            members.append(change.transpose(0, batch_dims).reshape(count, *member.shape) + member)
        return members
