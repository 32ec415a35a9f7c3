"""One step's interpolant, read at fractions θ of the step. Each sample may have its own."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from aca.solvers.combine import State
from aca.solvers.order import Array
from aca.solvers.samples import spread
from aca.solvers.transfer import upload


@dataclass
class Curve:
    """z(θ) = z0 + Σ b_i(θ)·k_i. Either the stages k_i or the b_i include the factor h."""

    z0: State
    z1: State
    stages: list[State]
    """Empty if nothing is read from inside the step, or if the step has length zero."""
    coefficients: Array
    """As in `Interpolant.weights`."""

    def at(self, theta: Tensor) -> State:
        """The states at `theta`. Its first axis, which the result gets too, lists the fractions."""
        return self._combined(self.weights(theta))

    def at_one(self, theta: Tensor) -> State:
        return [member[0] for member in self.at(theta[None])]

    def along_tangent(self, theta: Tensor) -> State:
        """Where each sample would be at its `theta`, if it kept its slope at the start."""
        first = upload(self.coefficients[0], theta.dtype, theta.device)
        weights = first.reshape(-1, 1, *[1] * theta.dim()) * theta
        return [member[0] for member in self._combined(weights)]

    def weights(self, theta: Tensor) -> Tensor:
        """b_i(θ), with the stage axis first."""
        powers = [theta]
        for _ in self.coefficients[1:]:
            powers.append(powers[-1] * theta)
        return torch.tensordot(
            upload(self.coefficients.T, theta.dtype, theta.device), torch.stack(powers), 1
        )

    def detached(self) -> Curve:
        z0, z1, *stages = ([x.detach() for x in z] for z in (self.z0, self.z1, *self.stages))
        return Curve(z0, z1, stages, self.coefficients)

    def _combined(self, weights: Tensor) -> State:
        # These are multiply-adds, since autocast and TF32 would round a matrix product.
        if not self.stages:
            return [member.expand(weights.shape[1], *member.shape) for member in self.z0]
        members = []
        for m, member in enumerate(self.z0):
            total = member[None]
            columns = spread(weights.to(member.dtype.to_real()), total[None]).unbind()
            for stage, column in zip(self.stages, columns, strict=True):
                total = torch.addcmul(total, stage[m], column)
            members.append(total)
        return members
