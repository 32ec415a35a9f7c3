"""Telling a jump from a kink.

A leaky ReLU may be written with `where`, and the field is then continuous. So find a point where
one element's margin is zero, and see whether its two branches differ there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto

import torch
from torch import Tensor

from aca._host import is_any
from aca._switches.holding import Site
from aca._switches.tracing import Seen, Tracing
from aca.solvers.algebra import Number
from aca.solvers.combine import State

_SECANT_STEPS = 8
_NEAR, _FAR = 1e-5, 0.1  # distances from that point, along the line of `Tracing`
_SHRINKS = 0.03  # a kink's difference shrinks at least as much between them, even a square root's


class Shape(Enum):
    KINK = auto()
    JUMP = auto()
    UNDEFINED = auto()
    """It jumps, and a branch gives NaN past the jump, so that branch cannot be held."""
    UNKNOWN = auto()
    """The branches do not differ here, or there is no such point nearby."""


def shape_at(
    tracing: Tracing, site: Site, seen: Seen, path: Mapping[Site, Tensor], slope: State
) -> Shape:
    """`path` has the held values that make the field come to this site, and return `slope`."""
    forced = {**path, site: seen.held}

    def margins(s: Number) -> Tensor:
        found = tracing.at(s, forced).tracer.seen[site]
        return found.operation.margins(found.held).detach().flatten()

    here, ahead = seen.operation.margins(seen.held).detach().flatten(), margins(_FAR)
    distance = (here / (here - ahead)).abs().nan_to_num(math.inf)
    element = distance.masked_fill(here == 0, math.inf).argmin(0, keepdim=True)
    root = _root(lambda s: margins(s).gather(0, element)[0], here, ahead, element, tracing.eps)
    if root is None:
        return Shape.UNKNOWN
    fired = torch.arange(len(here), device=here.device) == element

    def difference(s: Number) -> Tensor:
        own = tracing.at(s, forced)
        operation = own.tracer.seen[site].operation
        other = operation.crossed(seen.held, fired.view(*seen.held.shape, operation.sides))
        pairs = zip(own.slope, tracing.at(s, {**path, site: other}).slope, strict=True)
        sizes = [(a - b).abs().masked_fill(a.isnan() & b.isnan(), 0).flatten() for a, b in pairs]
        return torch.cat(sizes).max()

    # On one side a branch may be out of its domain, as that of √z is.
    for side in (1, -1):
        near, far = (difference(root + side * distance) for distance in (_NEAR, _FAR))
        if not is_any(~(near + far).isfinite()):
            break
    else:
        return Shape.UNDEFINED
    if is_any(far == 0):
        return Shape.UNKNOWN
    rounding = 8 * tracing.eps * torch.cat([x.abs().flatten() for x in slope]).nan_to_num(0).max()
    if not is_any(near > _SHRINKS * far + rounding):
        return Shape.KINK
    is_defined = side == 1 and not is_any(~difference(root - _NEAR).isfinite())
    return Shape.JUMP if is_defined else Shape.UNDEFINED


def _root(
    margin: Callable[[Tensor], Tensor], here: Tensor, ahead: Tensor, element: Tensor, eps: float
) -> Tensor | None:
    """By the secant method, from the margins at 0 and at `_FAR`."""
    g0, g1 = (x.gather(0, element)[0] for x in (here, ahead))
    s0, s1 = torch.zeros_like(g0), torch.full_like(g0, _FAR)
    for _ in range(_SECANT_STEPS):
        step = torch.where(g1 == 0, 0.0, g1 * (s1 - s0) / (g0 - g1))
        if is_any(~step.isfinite()):
            return None
        if not is_any(step.abs() > max(0.1 * _NEAR, 100 * eps) * (1 + s1.abs())):
            return s1 + step
        s0, g0, s1 = s1, g1, s1 + step
        g1 = margin(s1)
    return None
