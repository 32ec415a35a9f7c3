"""The mechanistic workloads for one sample, on sequences of any library's numbers."""

from __future__ import annotations

from typing import Any


def predators(z: Any, rates: Any) -> list[Any]:
    (prey, hunters), (a, b, c, d) = z, rates
    return [(a - b * hunters) * prey, (d * prey - c) * hunters]


def hires(z: Any, rates: Any) -> list[Any]:
    a, b, c, d, e, f, g, h = z
    k1, k2, k3, k4, k5, k6, bind, unbind, act, source = rates
    bound, released = bind * f * h, (k2 + unbind + act) * g
    return [
        -k1 * a + k2 * b + k6 * c + source,
        k1 * a - (k2 + k3) * b,
        -(k1 + k6) * c + k2 * d + k5 * e,
        k3 * b + k1 * c - (k2 + k4) * d,
        -(k1 + k5) * e + k2 * (f + g),
        -bound + k4 * d + k1 * e - k2 * f + unbind * g,
        bound - released,
        released - bound,
    ]


def lorenz(z: Any, rho: Any) -> list[Any]:
    x, y, w = z
    return [10 * (y - x), x * (rho - w) - y, x * y - 8 / 3 * w]
