"""A state as one real vector, for methods that do linear algebra on it."""

from __future__ import annotations

import torch
from torch import Tensor

from aca.solvers.combine import State


def to_vector(members: State) -> Tensor:
    """The members joined, in their widest dtype. A complex element takes two entries."""
    parts = [
        (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1) for x in members
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def from_vector(vector: Tensor, like: State) -> State:
    """The inverse of `to_vector`."""
    parts = [vector] if len(like) == 1 else vector.split([real_size(x) for x in like])
    members = []
    for part, x in zip(parts, like, strict=True):
        value = torch.complex(part[::2], part[1::2]) if x.is_complex() else part
        members.append(value.reshape(x.shape).to(x.dtype))
    return members


def real_size(member: Tensor) -> int:
    return member.numel() * (1 + member.is_complex())
