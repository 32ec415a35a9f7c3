"""The `mass` option: checked, and laid out for the state as one real vector."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._host import is_any, to_host
from aca.solvers.combine import State
from aca.solvers.tolerance import Tolerance, sample_rms
from aca.solvers.vector import from_vector, to_vector


def build_mass(given: Any, z0: State) -> Tensor:
    """`z0` is one sample's."""
    count, like = sum(x.numel() for x in z0), to_vector(z0)
    allowed = (
        f"a finite matrix of shape [{count}, {count}], or its diagonal, over the flattened state"
    )
    try:
        mass = _as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise bad_value("mass", given, allowed) from None
    mass = mass.reshape(1) if mass.dim() == 0 else mass
    if mass.shape not in ((count,), (count, count)) or is_any(~mass.isfinite()):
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
    dims, like = slope.dim() - 1, slope
    mass, slope, jacobian = (x.detach().cpu().double() for x in (mass, slope, jacobian))
    if mass.dim() == 1:
        constraints = (mass == 0).to(mass.dtype).diag()
    else:
        left, sizes, _ = torch.linalg.svd(mass)
        constraints = left.t() * (sizes <= 4 * torch.finfo(like.dtype).eps * sizes[0])[:, None]
    if not is_any(constraints != 0):
        return
    # A slope that is not finite is for the solve itself to report.
    residual = (constraints @ slope.unsqueeze(-1)).nan_to_num(0, 0, 0)
    rows = constraints @ jacobian
    correction = from_vector((torch.linalg.pinv(rows) @ residual).squeeze(-1).to(like), z0)
    scaled = [x / unit for x, unit in zip(correction, tolerance.scale(z0, z0), strict=True)]
    is_stuck = ((residual[..., 0] != 0) & ~rows.any(-1)).any(-1)
    is_broken = is_stuck | (sample_rms(scaled, dims).cpu() > 1)
    (misses,) = to_host([residual.abs().amax((-2, -1)) * is_broken])
    if misses.any():
        where = f" in sample {misses.argmax() % len(slope)}" if dims else ""
        raise OptionError(
            f"z0 breaks a constraint{where}: where mass is singular, func(t0, z0) must be 0, but "
            f"it is off by {misses.max():.3g}. Solve the constraints for z0 first."
        )
