"""Arithmetic that every method shares: on numbers, on flat states, and sample by sample.

The scalar loop has its times in floats, which is fastest. The batched loop has them in tensors,
with an entry per sample. A rule that is written with `where`, `minimum` and the like serves both.
It must not branch on a value, and it computes both sides of a `where`, so neither side may raise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca.solvers.transfer import upload

T = TypeVar("T")

State = list[Tensor]
"""The members of a state, with their nesting removed."""

Scalar = float | Tensor
"""A time or a step size: a float, or a 0-d tensor where it must be part of a graph."""

Terms = tuple[tuple[int, float], ...]
"""The non-zero weights of a row of a tableau, as (stage, weight) pairs."""

Number = Any
"""A float, or a tensor that is 0-d or has an entry per sample."""

Mask = Any
"""A bool, or a tensor of them. `&` and `|` work on both."""

_DOUBLE = torch.finfo(torch.float64)


# Elementwise operations on Python numbers and on tensors alike.


def where(condition: Mask, chosen: Number, other: Number) -> Number:
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, other)
    return chosen if condition else other


def minimum(a: Number, b: Number) -> Number:
    """`b` may be a float where `a` is a tensor. NaN in `a` is passed on."""
    return a.clamp(max=b) if isinstance(a, Tensor) else min(a, b)


def maximum(a: Number, b: Number) -> Number:
    """`b` may be a float where `a` is a tensor. NaN in `a` is passed on."""
    return a.clamp(min=b) if isinstance(a, Tensor) else max(a, b)


def clamp(x: Number, least: float, most: float) -> Number:
    return x.clamp(least, most) if isinstance(x, Tensor) else min(max(x, least), most)


def logical_not(mask: Mask) -> Mask:
    return ~mask if isinstance(mask, Tensor) else not mask


def floor(x: Number) -> Number:
    return x.floor() if isinstance(x, Tensor) else math.floor(x)


def sign(x: Number) -> Number:
    if isinstance(x, Tensor):
        return x.sign()
    return math.copysign(1.0 if x != 0 else 0.0, x)


def detached(x: Number) -> Number:
    return x.detach() if isinstance(x, Tensor) else x


def as_float(time: float | Tensor) -> float:
    return float(time.detach() if isinstance(time, Tensor) else time)


def cast_like(x: Number, like: Number) -> Number:
    return x.to(like.dtype) if isinstance(x, Tensor) else x


def resolution(t: Number) -> Number:
    """The shortest step from `t` that rounding does not swallow."""
    precision = torch.finfo(t.dtype) if isinstance(t, Tensor) else _DOUBLE
    return abs(t) * (3 * precision.eps) + precision.tiny / precision.eps


# The linear combinations of states that every explicit method is made of.


def split_states(flat: list[T], members: int) -> list[list[T]]:
    """Part a list that has several states one after another."""
    return [flat[i : i + members] for i in range(0, len(flat), members)]


def nonzero_terms(weights: Sequence[float]) -> Terms:
    return tuple((stage, weight) for stage, weight in enumerate(weights) if weight != 0)


def combine(z: State, h: Scalar, terms: Terms, stages: Sequence[State]) -> State:
    """Return z + h·Σ weight·stage in new tensors."""
    if not terms:
        return [member.clone() for member in z]
    if not isinstance(h, float):
        return [a + b for a, b in zip(z, weighted_sum(h, terms, stages), strict=True)]
    first, leading = terms[0]
    result = []
    for m, member in enumerate(z):
        total = member.add(stages[first][m], alpha=h * leading)
        for stage, weight in terms[1:]:
            total.add_(stages[stage][m], alpha=h * weight)
        result.append(total)
    return result


def weighted_sum(h: Scalar, terms: Terms, stages: Sequence[State]) -> State:
    """Return h·Σ weight·stage in new tensors."""
    if not isinstance(h, float):
        return [part * h.to(part.dtype.to_real()) for part in weighted_sum(1.0, terms, stages)]
    first, leading = terms[0]
    result = []
    for m, member in enumerate(stages[first]):
        total = member * (h * leading)
        # In nested forward mode, its tangent may be a zero that cannot be written into.
        add = Tensor.add_ if torch.func.debug_unwrap(total, recurse=False) is total else Tensor.add
        for stage, weight in terms[1:]:
            total = add(total, stages[stage][m], alpha=h * weight)
        result.append(total)
    return result


# Matrix products for the solver's own arithmetic, which autocast and TF32 must not round.


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, or for two batches of them."""
    if _would_round(b):
        total = a[..., :1] * b[..., :1, :]
        for k in range(1, a.shape[-1]):
            total = torch.addcmul(total, a[..., k : k + 1], b[..., k : k + 1, :])
        return total
    return torch.bmm(a, b) if a.dim() == 3 else torch.mm(a, b)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _would_round(x: Tensor) -> bool:
    if x.dtype.to_real() == torch.float64:
        return False
    backend: Any = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    return is_autocast(x) or backend.matmul.fp32_precision not in ("none", "ieee")


# Values that have one entry per sample, beside states whose members start with the batch axis.
#
# With `batch_dims` 0 there is no batch axis: the whole state is one sample, and such a value is
# 0-d.


def spread(per_sample: Tensor, member: Tensor) -> Tensor:
    """Append axes, so that the value broadcasts along the member's leading axes, not its last."""
    missing = member.dim() - per_sample.dim()
    if not missing or not per_sample.dim():
        return per_sample
    new_axes = [None] * missing
    return per_sample[(..., *new_axes)]


def select(mask: Tensor, chosen: State, others: State) -> State:
    """Each sample from `chosen` where its mask is set. NaN in the rest goes nowhere."""
    return [torch.where(spread(mask, a), a, b) for a, b in zip(chosen, others, strict=True)]


def pick(table: Tensor, row: Tensor) -> Tensor:
    """Each sample's own row of a table, whose first axis is for the rows."""
    index = row[None]
    if table.dim() > index.dim():
        index = spread(index, table).expand(1, *table.shape[1:])
    return table.gather(0, index)[0]


def sample_size(member: Tensor, batch_dims: int) -> int:
    return math.prod(member.shape[batch_dims:])


def sample_norms(members: State, batch_dims: int) -> Tensor:
    """The Euclidean norm of each sample, over all members."""
    norms = []
    for x in members:
        own_axes = tuple(range(batch_dims, x.dim()))
        norms.append(vector_norm(x, dim=own_axes) if own_axes else x.abs())
    return norms[0] if len(norms) == 1 else vector_norm(torch.stack(norms), dim=0)


def own_rows(rows: Tensor) -> tuple[Tensor, ...]:
    """The index into a table of shape (row, *batch, ...) that `named_rows` uses."""
    if rows.dim() == 2:
        return rows, torch.arange(rows.shape[1], device=rows.device)
    return (rows,)


def named_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Each sample's own rows of a table: result[i, sample] = table[rows[i, sample], sample]."""
    return table[own_rows(rows)]


# A state as one real vector, for methods that do linear algebra on it.


def to_vector(members: State, batch_dims: int = 0) -> Tensor:
    """Each sample's members joined, in their widest dtype. A complex element takes two entries."""
    parts = []
    for x in members:
        if x.is_complex():
            # The pullback of `view_as_real` would fail at an odd offset, as after a real member.
            x = torch.stack([x.real, x.imag], -1)
        parts.append(x.flatten(batch_dims) if x.dim() > batch_dims else x.unsqueeze(-1))
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def from_vector(vector: Tensor, like: State) -> State:
    """The inverse of `to_vector`."""
    batch_dims = vector.dim() - 1
    parts: Sequence[Tensor] = [vector]
    if len(like) != 1:
        parts = vector.split([real_size(x, batch_dims) for x in like], -1)
    members = []
    for value, x in zip(parts, like, strict=True):
        if x.is_complex():
            value = torch.complex(value[..., ::2], value[..., 1::2])
        if value.shape != x.shape:
            value = value.reshape(x.shape)
        if value.dtype != x.dtype:
            value = value.to(x.dtype)
        members.append(value)
    return members


def real_size(member: Tensor, batch_dims: int = 0) -> int:
    """How many real numbers one sample of the member has."""
    size = sample_size(member, batch_dims)
    return 2 * size if member.is_complex() else size


def noise_like(members: State) -> State:
    """Values with a share of every mode. They never change, and use no generator of torch's."""
    generator = np.random.default_rng(0)
    values = (generator.standard_normal(x.shape, np.float32) for x in members)
    return [upload(v, x.dtype, x.device) for v, x in zip(values, members, strict=True)]
