"""Arithmetic on lists of cotangents, in which None stands for zero."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from aca._field.replayer import Cotangents
from aca._torch.transforms import is_batched
from aca.solvers.algebra import State, product
from aca.solvers.transfer import take_rows, upload

ResultsAndCotangents = tuple[State, Cotangents]
"""Results with their graphs, and their weights: the cotangent of each."""


def any_given(cotangents: Cotangents) -> bool:
    for cotangent in cotangents:  # noqa: SIM110 (every step asks, and a generator is slower)
        if cotangent is not None:
            return True
    return False


def any_batched(cotangents: Cotangents) -> bool:
    """Whether a cotangent stands for a batch of them, as under `vmap`."""
    for cotangent in cotangents:  # noqa: SIM110
        if cotangent is not None and is_batched(cotangent):
            return True
    return False


def add(a: Cotangents, b: Cotangents) -> Cotangents:
    """Add `b` to the leading members of `a`. Either may be empty, which stands for zeros."""
    if not (a and b):
        return a or b
    sums: Cotangents = []
    for x, y in zip(a, b, strict=False):
        if x is None:
            sums.append(y)
        elif y is None:
            sums.append(x)
        else:
            sums.append(x + y)
    return sums + a[len(b) :]


def linear_combination(terms: Sequence[tuple[float, Cotangents]]) -> Cotangents:
    """Σ weight·cotangent, in new tensors. The first cotangent must have an entry per member."""
    _, first = terms[0]
    total: Cotangents = [None] * len(first)
    for weight, cotangent in terms:
        for m, part in enumerate(cotangent):
            if weight and part is not None:
                so_far = total[m]
                total[m] = part * weight if so_far is None else so_far.add_(part, alpha=weight)
    return total


def negated(cotangent: Cotangents) -> Cotangents:
    return [None if part is None else -part for part in cotangent]


def rows_of(cotangents: Cotangents, rows: int | slice | list[int]) -> Cotangents:
    """Index the first axis of each member."""
    if isinstance(rows, list):
        return [None if block is None else take_rows(block, rows) for block in cotangents]
    return [None if cotangent is None else cotangent[rows] for cotangent in cotangents]


def weighted_rows(weights: Tensor, blocks: Cotangents) -> Cotangents:
    """Sums of each member's rows: (times, sums) and (times, *shape) give (sums, *shape)."""
    return [None if block is None else _weighted(weights, block) for block in blocks]


def _weighted(weights: Tensor, block: Tensor) -> Tensor:
    weights = upload(weights.t(), block.dtype, block.device)
    flat = product(weights, block.reshape(len(block), block[0].numel()))
    return flat.view(len(flat), *block.shape[1:])
