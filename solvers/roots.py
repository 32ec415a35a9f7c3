"""Root finding on a bracket."""

from __future__ import annotations

import math
from collections.abc import Callable


def last_positive(g: Callable[[float], float], inside: float, outside: float) -> float:
    """Where `g`, positive at `inside` and not at `outside`, reaches zero.

    Returns an exact zero if it meets one, and otherwise the nearest point on the positive side.
    This is regula falsi with the Illinois rule; every third round bisects, which bounds the work
    for any `g`.
    """
    resolution = 2 * math.ulp(max(abs(inside), abs(outside)))
    above, below = g(inside), g(outside)
    if not above > 0:
        return inside
    rounds, moved_inside = 0, None
    while below != 0 and abs(outside - inside) > resolution:
        rounds += 1
        t = inside + (outside - inside) * above / (above - below)
        if rounds % 3 == 0 or not min(inside, outside) < t < max(inside, outside):
            t = (inside + outside) / 2
        value = g(t)
        if value > 0:
            inside, above, below = t, value, below / 2 if moved_inside is True else below
        else:
            outside, below, above = t, value, above / 2 if moved_inside is False else above
        moved_inside = value > 0
    return outside if below == 0 else inside
