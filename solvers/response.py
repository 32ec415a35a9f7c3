"""What a Runge-Kutta step does to the test equation z' = ρ·z, as functions of the rate |h·ρ|."""

from __future__ import annotations

from typing import Any

import numpy as np

from aca.solvers.order import Array


class Response:
    """Sizes are for a mode of size 1, and an imaginary ρ, where these polynomials do not vanish.

    A rate may be a number or an array.
    """

    def __init__(self, a: Array, b: Array, b_error: Array) -> None:
        powers = [np.linalg.matrix_power(a, k) for k in range(len(a))]
        self._error = [float(np.sum(b_error @ power)) for power in reversed(powers)]
        self._cotangent = [float((b @ power)[1]) for power in reversed(powers)]
        growth = [*(np.sum(b @ power) for power in reversed(powers)), 1]
        rates = np.arange(0.01, 2.1 * len(a) ** 2, 0.01)  # no method is stable beyond 2·stages²
        self.stability_bound = float(rates[np.argmax(np.abs(np.polyval(growth, -rates)) > 1)])
        """The rate beyond which the step amplifies a mode that should decay."""

    def error(self, rate: Any) -> Any:
        """The size of the embedded error estimate."""
        return _size(self._error, rate)

    def second_stage(self, rate: Any) -> Any:
        """The size of the cotangent at the second stage's input."""
        return _size(self._cotangent, rate)


def _size(coefficients: list[float], rate: Any) -> Any:
    """|x·p(x)| at x = i·rate. On plain numbers, this is several times faster than `np.polyval`."""
    x = 1j * (np.minimum(rate, 1e6) if isinstance(rate, np.ndarray) else min(rate, 1e6))
    total = 0 * x
    for coefficient in coefficients:
        total = (total + coefficient) * x
    return abs(total)
