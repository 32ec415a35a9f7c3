"""The `mass` option: checked, and laid out for the state as one real vector."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._problem.options import bad_value
from aca.solvers.combine import State
from aca.solvers.tolerance import Tolerance, default_norm
from aca.solvers.vector import from_vector, to_vector


def build_mass(given: Any, z0: State) -> Tensor:
    count, like = sum(x.numel() for x in z0), to_vector(z0)
    allowed = (
        f"a finite matrix of shape [{count}, {count}], or its diagonal, over the flattened state"
    )
    try:
        mass = _as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise bad_value("mass", given, allowed) from None
    mass = mass.reshape(1) if mass.dim() == 0 else mass
    if mass.shape not in ((count,), (count, count)) or not mass.isfinite().all():
        raise bad_value("mass", given, allowed)
    if not any(x.is_complex() for x in z0):
        if mass.is_complex():
            raise bad_value("mass", given, "real, like the state")
        return mass.to(like)
    return _on_real_parts(mass.to(like.device), z0).to(like)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    if isinstance(value, list | tuple):  # `torch.tensor` would drop the graphs of its items
        return torch.stack([_as_tensor(item).cpu() for item in value])
    return torch.as_tensor(np.asarray(value) * 1.0, device="cpu")


def _on_real_parts(mass: Tensor, z0: State) -> Tensor:
    """The same linear map, acting on the real and imaginary parts of the elements."""
    widths = torch.cat([torch.full((x.numel(),), 1 + x.is_complex(), device=x.device) for x in z0])
    element = torch.repeat_interleave(widths)
    part = torch.arange(len(element), device=mass.device) - (widths.cumsum(0) - widths)[element]
    spread = (mass.diag() if mass.dim() == 1 else mass)[element][:, element]
    turn = part[:, None] - part
    return spread.real * (turn == 0) + (spread.imag * turn if spread.is_complex() else 0)


@torch.no_grad()
def require_consistent(
    mass: Tensor, tolerance: Tolerance, z0: State, slope: Tensor, jacobian: Tensor
) -> None:
    """Raise if z0 misses the constraints of a singular mass by more than the tolerance."""
    mass, slope, jacobian = (x.detach().cpu().double() for x in (mass, slope, jacobian))
    if mass.dim() == 1:
        constraints = torch.eye(len(mass), dtype=mass.dtype, device="cpu")[mass == 0]
    else:
        left, sizes, _ = torch.linalg.svd(mass)
        constraints = left.t()[sizes <= 4 * torch.finfo(to_vector(z0).dtype).eps * sizes[0]]
    residual, rows = constraints @ slope, constraints @ jacobian
    if not (len(residual) and residual.isfinite().all() and rows.isfinite().all()):
        return
    correction = from_vector((torch.linalg.pinv(rows) @ residual).to(to_vector(z0)), z0)
    scale = tolerance.scale(z0, z0)
    is_stuck = bool(((residual != 0) & ~rows.any(1)).any())
    if is_stuck or default_norm([x / unit for x, unit in zip(correction, scale, strict=True)]) > 1:
        raise OptionError(
            "z0 breaks a constraint: where mass is singular, func(t0, z0) must be 0, but it is "
            f"off by {float(residual.abs().max()):.3g}. Solve the constraints for z0 first."
        )
