"""The local error of a Runge-Kutta step's pullback, from the cotangents of its stage inputs.

Given the cotangent λ of the step's result, autograd computes these on its way to λ + Σ g_i:

    g_i = h·J_iᵀ(b_i·λ + Σ_j a_ji·g_j).

A *null rule* is a vector of weights w for which the leading powers of h cancel in Σ w_i·g_i, as in
adaptive quadrature. That sum is small where the step resolves the cotangent, and large elsewhere.
The same holds for each stage's share of a parameter's gradient.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from aca.solvers.algebra import nonzero_terms
from aca.solvers.order import COEFFICIENT_ROUNDING, Array

_TYPICAL_ERROR = 1e-3  # the estimate for a linear mode is exact at this size
_BACKUP = 0.1  # a rule of low degree also responds to much that the method integrates exactly


class NullRules:
    """Null rules for the method with the stages `a` and `b`, and the errors that they imply.

    The first rule sees a fast mode of a constant Jacobian. The second sees a Jacobian that has a
    kink or changes fast. On an oscillation that one vanishes at some phases, so a third, of lower
    degree, backs it up. Each is scaled to give the true error on an example of its kind.

    `by_degree[d - 1]` holds the first two rules of degree d, as rows with an entry per stage.
    """

    def __init__(self, a: Array, b: Array, order: int, by_degree: list[Array]) -> None:
        degree = len(by_degree)
        self.nodes: Array = a.sum(1)
        """The fraction of the step at which each stage lies."""
        jumps = _jumps(self.nodes, b)
        rules = list(by_degree[-1])
        degrees = [degree, degree]
        examples: list[tuple[NDArray[np.inexact], Array]] = [_linear_mode(a, b), jumps]
        if degree > 1:
            rules.append(by_degree[-2][1])
            degrees.append(degree - 1)
            examples.append(jumps)

        self.weights: Array = np.vstack([np.ones(len(b)), *rules])
        """A row for the plain sum Σ g_i, and one for each rule."""
        self.after_two: Array = np.eye(2 + len(self.weights), 2 + len(b))
        """`weights`, for a stack in which two other vectors come first, and are passed on."""
        self.after_two[2:, 2:] = self.weights
        significant = np.where(abs(self.weights) > COEFFICIENT_ROUNDING, self.weights, 0.0)
        self.terms = [nonzero_terms(row) for row in significant.tolist()]
        self.powers = order / np.array(degrees)[:, None] - 1
        self.largest = abs(self.weights * b).sum(1).max()

        self.scales = np.ones(self.powers.shape)
        for rule, (stages, true_errors) in enumerate(examples):
            found = self._by_rule(np.abs(self.weights @ stages))[rule]
            is_seen = found > COEFFICIENT_ROUNDING * found.max()
            self.scales[rule] = np.median(true_errors[is_seen] / found[is_seen])
        self.scales[2:] *= _BACKUP

    def errors(self, norms: Array) -> tuple[Array, Array]:
        """The errors from fast modes and from roughness. `norms` has a row per row of weights."""
        found = self._by_rule(norms)
        return found[0], found[1:].max(0)

    def _by_rule(self, norms: Array) -> Array:
        # A rule's sum over the plain sum shrinks with a known power of h, which extrapolates the
        # rule to the order of the method. The plain sum may cancel, so that ratio is bounded.
        total = norms[0]
        sums = norms[1:]
        ratios = sums / (total + sums / self.largest + 1e-300)
        return self.scales * sums * ratios**self.powers


def null_rules(a: Array, b: Array, order: int) -> NullRules | None:
    """The rules that cancel the most powers of h while a change in time still shows, if any do.

    Of the next terms, one rule responds to that of a linear mode, and the other to that of a
    polynomial in time. If the stages allow it, neither responds to the other's.
    """
    terms = [b[None]]
    by_degree = []
    for degree in range(1, max(order, 2)):
        space = _null_space(np.vstack(terms))
        terms.append(_next_terms(a, b, terms))
        of_linear_mode = b @ np.linalg.matrix_power(a, degree)
        of_polynomial = terms[-1][0]
        responses = space @ np.array([of_linear_mode, of_polynomial]).T
        if np.linalg.norm(responses[:, 1]) <= COEFFICIENT_ROUNDING:
            break
        by_degree.append(np.linalg.pinv(responses, COEFFICIENT_ROUNDING) @ space)
    return NullRules(a, b, order, by_degree) if by_degree else None


def _next_terms(a: Array, b: Array, terms: list[Array]) -> Array:
    """The coefficients over the stages of the terms of g with one more power of h."""
    c = a.sum(1)
    k = len(terms)
    powers = [c**j / math.factorial(j) for j in range(k + 1)]
    through_stages = [powers[j] * (terms[k - 1 - j] @ a) for j in range(k)]
    return np.vstack([powers[k] * b, *through_stages])


def _null_space(vectors: Array) -> Array:
    _, sizes, basis = np.linalg.svd(vectors)
    rank = np.count_nonzero(sizes > COEFFICIENT_ROUNDING * sizes[0])
    return basis[rank:]


def _linear_mode(a: Array, b: Array) -> tuple[NDArray[np.inexact], Array]:
    """The g_i and the true error, for the oscillation that the step misses by a typical error."""
    rate = 0.01j
    while True:
        stages = np.linalg.solve(np.eye(len(b)) - rate * a.T, rate * b)[:, None]
        error = np.abs(1 + stages.sum(0) - np.exp(rate))
        if error >= _TYPICAL_ERROR:
            return stages, error
        rate *= 1.1


def _jumps(c: Array, b: Array) -> tuple[Array, Array]:
    """The g_i and the true errors, for a small Jacobian that sets in or stops at many points."""
    points = np.linspace(0.005, 0.995, 100)
    stages = np.where(c[:, None] > points, b[:, None], 0.0)
    errors = np.abs(stages.sum(0) - (1 - points))
    return np.hstack([stages, b[:, None] - stages]), np.tile(errors, 2)
