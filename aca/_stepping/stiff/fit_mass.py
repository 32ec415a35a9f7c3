"""The `mass` option: checked, and laid out for the state as one real vector."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import bad_value
from aca._torch.host import is_any
from aca.solvers.algebra_combine import State
from aca.solvers.algebra_vector import to_vector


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
