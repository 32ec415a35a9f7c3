"""Values that have one entry per sample, beside states whose members start with the batch axis.

With `batch_dims` 0 there is no batch axis: the whole state is one sample, and such a value is 0-d.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca.solvers.algebra_combine import State


def spread(per_sample: Tensor, member: Tensor) -> Tensor:
    """Append axes, so that the value broadcasts along the member's leading axes, not its last."""
    missing = member.dim() - per_sample.dim()
    return per_sample[(..., *[None] * missing)] if missing and per_sample.dim() else per_sample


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
    norms = [
        vector_norm(x, dim=tuple(range(batch_dims, x.dim()))) if x.dim() > batch_dims else x.abs()
        for x in members
    ]
    return norms[0] if len(norms) == 1 else vector_norm(torch.stack(norms), dim=0)


def own_rows(rows: Tensor) -> tuple[Tensor, ...]:
    """The index of the rows that each sample has named, along a leading axis."""
    return (rows, torch.arange(rows.shape[1], device=rows.device)) if rows.dim() == 2 else (rows,)


def named_rows(table: Tensor, rows: Tensor) -> Tensor:
    """The rows of a table that each sample has named. `rows` has a leading axis of its own."""
    return table[own_rows(rows)]
