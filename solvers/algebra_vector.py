"""A state as one real vector, for methods that do linear algebra on it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from aca.solvers.algebra_combine import State
from aca.solvers.algebra_samples import sample_size
from aca.solvers.transfer import upload


def to_vector(members: State, batch_dims: int = 0) -> Tensor:
    """Each sample's members joined, in their widest dtype. A complex element takes two entries."""
    # The pullback of `view_as_real` would fail at an odd offset, as after a real member.
    reals = (torch.stack([x.real, x.imag], -1) if x.is_complex() else x for x in members)
    parts = [x.flatten(batch_dims) if x.dim() > batch_dims else x.unsqueeze(-1) for x in reals]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def from_vector(vector: Tensor, like: State) -> State:
    """The inverse of `to_vector`."""
    dims = vector.dim() - 1
    parts = [vector] if len(like) == 1 else vector.split([real_size(x, dims) for x in like], -1)
    members = []
    for part, x in zip(parts, like, strict=True):
        value = torch.complex(part[..., ::2], part[..., 1::2]) if x.is_complex() else part
        value = value if value.shape == x.shape else value.reshape(x.shape)
        members.append(value if value.dtype == x.dtype else value.to(x.dtype))
    return members


def real_size(member: Tensor, batch_dims: int = 0) -> int:
    return sample_size(member, batch_dims) * (1 + member.is_complex())


def noise_like(members: State) -> State:
    """Values with a share of every mode. They never change, and use no generator of torch's."""
    generator = np.random.default_rng(0)
    values = (generator.standard_normal(x.shape, np.float32) for x in members)
    return [upload(v, x.dtype, x.device) for v, x in zip(values, members, strict=True)]
