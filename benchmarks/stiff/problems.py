"""Two classic stiff problems, written once for the arrays of PyTorch, NumPy and JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    name: str
    field: Callable[[Any], list[Any]]  # from the state to the components of its derivative
    z0: tuple[float, ...]
    t1: float
    atol_per_rtol: float


class Outcome(NamedTuple):
    z1: np.ndarray
    steps: int  # accepted
    evaluations: int


def _robertson(z: Any) -> list[Any]:
    a, b, c = z
    r1, r2, r3 = 0.04 * a, 3e7 * b * b, 1e4 * b * c
    return [r3 - r1, r1 - r2 - r3, r2]


def _van_der_pol(z: Any) -> list[Any]:
    x, v = z
    return [v, 1000 * (1 - x * x) * v - x]


PROBLEMS = (
    Problem("Robertson", _robertson, (1.0, 0.0, 0.0), 1e5, 1e-4),
    Problem("van der Pol, μ = 1000", _van_der_pol, (2.0, 0.0), 1e3, 1e-2),  # one jump, at t = 807
)
