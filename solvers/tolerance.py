"""How large an error is, in units of what the user tolerates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aca.solvers.algebra import Number, State, detached, sample_norms, sample_size, where

Norm = Callable[[State], Number]
"""From a scaled error to its size: a float, or a tensor with an entry per sample."""

COARSE_WEIGHT = 0.01
DILUTING = 1024
"""In a state of more elements, a root mean square would hide too much of the error of one."""


def sample_rms(scaled: State, batch_dims: int = 0) -> Tensor:
    """For each sample, the largest root mean square among the members. NaN wins."""
    sizes = [_rms(x, batch_dims) for x in scaled]
    return sizes[0] if len(sizes) == 1 else torch.stack(sizes).amax(0)


def _rms(x: Tensor, batch_dims: int) -> Tensor:
    size = sample_size(x, batch_dims)
    if isinstance(size, int):
        return sample_norms([x], batch_dims) / math.sqrt(max(size, 1))
    return x.abs().square().mean(tuple(range(batch_dims, x.dim()))).sqrt()  # its size is symbolic


def default_norm(scaled: State) -> float:
    if len(scaled) == 1:  # the common case, with one operation fewer
        return float(torch.linalg.vector_norm(scaled[0])) / math.sqrt(max(scaled[0].numel(), 1))
    return float(sample_rms(scaled))


def peak(scaled: State, batch_dims: int = 0) -> Tensor:
    """For each sample, the size that its worst element alone has in a state of `DILUTING`."""
    sizes = []
    for x in scaled:
        own_axes = tuple(range(batch_dims, x.dim()))
        if own_axes and x.numel():
            sizes.append(x.abs().amax(own_axes))
    none = scaled[0].real.new_zeros(scaled[0].shape[:batch_dims])
    return torch.stack([none, *sizes]).amax(0) / math.sqrt(DILUTING)


def blend(sizes: Sequence[Number]) -> Number:
    """One size from a method's error estimates (Hairer, Nørsett and Wanner, section II.10).

    Two estimates give fine² / sqrt(fine² + 0.01·coarse²).
    """
    if len(sizes) == 1:
        return sizes[0]
    fine, coarse = sizes
    length = (fine * fine + COARSE_WEIGHT * coarse * coarse) ** 0.5
    blended = fine * (fine / where(length > 0, length, 1.0))
    return where(fine == 0, fine, where(length < math.inf, blended, math.inf))


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in each element of a state, and the norm that sums it up."""

    rtol: Sequence[Tensor]
    """One tensor per member, which broadcasts to it; likewise `atol`."""
    atol: Sequence[Tensor]
    norm: Norm = default_norm

    def scale(self, z0: State, z1: State) -> State:
        """The error allowed in each element, on a step: atol + rtol·max(|z0|, |z1|)."""
        scale = [
            torch.addcmul(atol, torch.maximum(start.abs(), end.abs()), rtol)
            for start, end, rtol, atol in zip(z0, z1, self.rtol, self.atol, strict=True)
        ]
        if not torch.compiler.is_exporting():
            return scale
        # ONNX's optimiser drops the addition of a constant below 1e-8, which would leave 0 / 0.
        return [torch.maximum(x, atol) for x, atol in zip(scale, self.atol, strict=True)]

    def size(self, x: State, scale: State) -> Number:
        """The norm of x / scale."""
        return self.norm([part / unit for part, unit in zip(x, scale, strict=True)])

    def error_norm(self, errors: Sequence[State], z0: State, z1: State) -> Number:
        """The size of a step's error estimates. A step is accepted at 1 or less."""
        # An export that changes the grad mode may not load again, and it differentiates no loop.
        if torch.is_grad_enabled() and not torch.compiler.is_exporting():
            with torch.no_grad():
                return self.error_norm(errors, z0, z1)
        scale = self.scale(z0, z1)
        return blend([detached(self.size(error, scale)) for error in errors])
