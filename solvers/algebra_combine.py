"""Flat states, and the linear combinations that every explicit method is made of."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

State = list[Tensor]
"""The members of a state, with their nesting removed."""

Scalar = float | Tensor
"""A time or a step size: a float, or a 0-d tensor where it must be part of a graph."""

Terms = tuple[tuple[int, float], ...]
"""The non-zero weights of a row of a tableau, as (stage, weight) pairs."""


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
        for stage, weight in terms[1:]:
            total.add_(stages[stage][m], alpha=h * weight)
        result.append(total)
    return result
