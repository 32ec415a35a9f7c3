"""Order conditions of Runge-Kutta methods, by rooted trees.

Hairer, Nørsett and Wanner, *Solving Ordinary Differential Equations I*: section II.2 for the
conditions, section II.6 for continuous extensions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Tree = tuple["Tree", ...]
"""A rooted tree is the sorted tuple of the subtrees under its root."""

COEFFICIENT_ROUNDING = 1e-9
"""Coefficients of a tableau, and sums of them, count as equal if they differ by no more."""

_HIGHEST_ORDER = 10


@cache
def trees(order: int) -> tuple[Tree, ...]:
    """All rooted trees with `order` nodes."""
    if order == 1:
        return ((),)
    return tuple(sorted({grown for tree in trees(order - 1) for grown in _with_new_leaf(tree)}))


def _with_new_leaf(tree: Tree) -> Iterator[Tree]:
    yield tuple(sorted((*tree, ())))
    for i, child in enumerate(tree):
        for grown in _with_new_leaf(child):
            yield tuple(sorted((*tree[:i], grown, *tree[i + 1 :])))


def _size(tree: Tree) -> int:
    return 1 + sum(map(_size, tree))


def _density(tree: Tree) -> int:
    """The book's γ(tree). The order condition of a tree is b·Φ(tree) = 1 / γ(tree)."""
    return _size(tree) * math.prod(map(_density, tree))


def _elementary_weights(a: Array, tree: Tree) -> Array:
    """The book's Φ(tree), with an entry per stage."""
    weights = np.ones(len(a))
    for child in tree:
        weights = weights * (a @ _elementary_weights(a, child))
    return weights


def _conditions(a: Array, order: int) -> tuple[Array, Array]:
    """The linear system that weights must solve for the trees of exactly this order."""
    matrix = np.array([_elementary_weights(a, tree) for tree in trees(order)])
    return matrix, np.array([1 / _density(tree) for tree in trees(order)])


def order_of(a: Array, b: Array) -> int:
    """The order of the method with stage matrix `a` and weights `b`."""
    for order in range(1, _HIGHEST_ORDER + 1):
        matrix, exact = _conditions(a, order)
        if np.abs(matrix @ b - exact).max() > COEFFICIENT_ROUNDING:
            return order - 1
    return _HIGHEST_ORDER


def continuous_extension(a: Array, b: Array, order: int) -> Array:
    """Polynomial weights b(θ) with b(1) = b, of the highest order up to `order` that `a` allows.

    Row p holds the coefficients of θ^(p+1), so the number of rows is the order reached.
    """
    for degree in range(order, 1, -1):
        middle = [_power_weights(a, power, degree) for power in range(2, degree)]
        rows = [np.eye(len(a))[0]]
        rows += [row for row in middle if row is not None]
        if len(rows) == degree - 1:
            return np.array([*rows, b - np.sum(rows, axis=0)])
    return b[None]


def _power_weights(a: Array, power: int, order: int) -> Array | None:
    """The coefficients of θ^power in an extension of this order, if there are any."""
    matrices = []
    targets = []
    for size in range(1, order + 1):
        rows, exact = _conditions(a, size)
        matrices.append(rows)
        targets.append(exact if size == power else np.zeros_like(exact))
    matrix = np.vstack(matrices)
    target = np.concatenate(targets)
    weights = np.linalg.lstsq(matrix, target, rcond=1e-12)[0].astype(float)
    return weights if np.abs(matrix @ weights - target).max() < COEFFICIENT_ROUNDING else None
