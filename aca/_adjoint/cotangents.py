"""Arithmetic on lists of cotangents, in which None stands for zero."""

from __future__ import annotations

from torch import Tensor

from aca._field.replayer import Cotangents
from aca._torch.transforms import is_batched
from aca.solvers.algebra import product
from aca.solvers.transfer import take_rows, upload


def any_given(cotangents: Cotangents) -> bool:
    return any(cotangent is not None for cotangent in cotangents)


def any_batched(cotangents: Cotangents) -> bool:
    return any(cotangent is not None and is_batched(cotangent) for cotangent in cotangents)


def add(a: Cotangents, b: Cotangents) -> Cotangents:
    """Add `b` to the leading members of `a`."""
    if not (a and b):
        return a or b
    sums = [y if x is None else x if y is None else x + y for x, y in zip(a, b, strict=False)]
    return sums + a[len(b) :]


def negated(cotangent: Cotangents) -> Cotangents:
    return [None if part is None else -part for part in cotangent]


def rows_of(cotangents: Cotangents, rows: int | slice | list[int]) -> Cotangents:
    if isinstance(rows, list):
        return [None if block is None else take_rows(block, rows) for block in cotangents]
    return [None if cotangent is None else cotangent[rows] for cotangent in cotangents]


def weighted_rows(weights: Tensor, blocks: Cotangents) -> Cotangents:
    return [None if block is None else _weighted(weights, block) for block in blocks]


def _weighted(weights: Tensor, block: Tensor) -> Tensor:
    """(times, stages) and (times, *shape) → (stages, *shape)."""
    weights = upload(weights.t(), block.dtype, block.device)
    flat = product(weights, block.reshape(len(block), block[0].numel()))
    return flat.view(len(flat), *block.shape[1:])
