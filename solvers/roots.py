"""Root finding on a bracket."""

from __future__ import annotations

import math
from collections.abc import Callable


def bracket_zero(g: Callable[[float], float], inside: float, outside: float) -> tuple[float, float]:
    """Narrow to rounding a bracket that has `g` positive at `inside`, and not at `outside`.

    This is regula falsi with the Illinois rule; every third round bisects, which bounds the work
    for any `g`.
    """
    resolution = 2 * math.ulp(max(abs(inside), abs(outside)))
    above, below = g(inside), g(outside)
    if not above > 0:
        return inside, inside
    rounds, moved_inside = 0, None
    while abs(outside - inside) > resolution:
        rounds += 1
        # On an exact zero the secant would stand still.
        t = inside + (outside - inside) * (above / (above - below) if below else 0.999)
        if rounds % 3 == 0 or not min(inside, outside) < t < max(inside, outside):
            t = (inside + outside) / 2
        value = g(t)
        if value > 0:
            inside, above, below = t, value, below / 2 if moved_inside is True else below
        else:
            outside, below, above = t, value, above / 2 if moved_inside is False else above
        moved_inside = value > 0
    return inside, outside


def first_float_at_zero(g: Callable[[float], float], inside: float, outside: float) -> float:
    """Bisect a narrow bracket until `g` is exactly zero, or no float lies between its ends."""
    for _ in range(64):  # floats are dense without end near 0
        if g(outside) == 0 or (middle := (inside + outside) / 2) in (inside, outside):
            break
        inside, outside = (middle, outside) if g(middle) > 0 else (inside, middle)
    return outside
