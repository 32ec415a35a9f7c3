"""Telling a jump from a kink.

A leaky ReLU may be written with `where`, and the field is then continuous. So find a point where
one element's margin is zero, and compare the field's limits from both sides of it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import IntEnum

import torch
from torch import Tensor

from aca._switches.holding import Site
from aca._switches.tracing import Seen, Tracing
from aca._torch.host import is_any
from aca.solvers.algebra import Number
from aca.solvers.algebra_vector import to_vector

MOST_TESTED = 4
"""The elements of one site that are tested. They are taken from different channels."""

_SECANT_STEPS = 8
_FAR = 0.1  # a distance along the line of `Tracing`
_SHRINKS = 0.3  # what is left of a square root's apparent jump at a hundredth of the distance


class Shape(IntEnum):
    """In order of precedence among the elements of a site."""

    UNKNOWN = 0
    """The branches do not differ here, or there is no such point nearby."""
    KINK = 1
    JUMP = 2
    UNDEFINED = 3
    """It jumps, and a branch gives NaN past the jump, so that branch cannot be held."""


class SiteTest:
    """`path` has the held values that make the field come to the site."""

    def __init__(
        self, tracing: Tracing, site: Site, seen: Seen, path: Mapping[Site, Tensor]
    ) -> None:
        self._tracing, self._site, self._seen, self._path = tracing, site, seen, path
        self._near = max(1e-5, 300 * torch.finfo(seen.operation.magnitude().dtype).eps)

    def shape(self, tested: int) -> Shape:
        seen = self._seen
        here, ahead = seen.operation.margins(seen.held).detach().flatten(), self._margins(_FAR)
        distance = (
            (here / (here - ahead)).abs().nan_to_num(math.inf).masked_fill(here == 0, math.inf)
        )
        number = torch.arange(len(here), device=here.device) // seen.operation.sides
        shapes = []
        for channel in range(min(tested, seen.held.numel())):
            element = distance.masked_fill(number % tested != channel, math.inf).argmin(0, True)
            root = self._root(element, here, ahead)
            shapes.append(Shape.UNKNOWN if root is None else self._shape_at(root, element))
            if shapes[-1] >= Shape.JUMP:
                return shapes[-1]
        if min(shapes) is Shape.UNKNOWN and len(shapes) == seen.held.numel():
            return Shape.UNKNOWN
        # If it matters elsewhere but never at its own zero, as sign(x) does where |x| > 1, it is a
        # kink.
        all_fired = torch.ones(len(here), dtype=torch.bool, device=here.device)
        return (
            Shape.KINK if max(shapes) or is_any(self._effect(0.0, all_fired) > 0) else Shape.UNKNOWN
        )

    def _shape_at(self, root: Tensor, element: Tensor) -> Shape:
        fired = (
            torch.arange(self._seen.held.numel() * self._seen.operation.sides, device=root.device)
            == element
        )
        distance = self._beyond_rounding(root, element)
        near = self._jump(root, distance)
        if is_any(near > 0) and is_any(near > _SHRINKS * self._jump(root, 100 * distance)):
            sides = torch.stack([self._effect(root + s, fired) for s in (-distance, distance)])
            return Shape.UNDEFINED if is_any(sides.isnan()) else Shape.JUMP
        return Shape.UNKNOWN if is_any(self._effect(root + _FAR, fired) == 0) else Shape.KINK

    def _beyond_rounding(self, root: Tensor, element: Tensor) -> float:
        """A distance at which the margin has both its signs. In c + 273.15, rounding hides less."""
        distance = self._near
        while distance < _FAR:
            before, after = (
                self._margins(root + s).gather(0, element) for s in (-distance, distance)
            )
            if not is_any(before.sign() * after.sign() >= 0):
                return distance
            distance *= 10
        return self._near  # it stays at zero on one side

    def _jump(self, root: Tensor, distance: float) -> Tensor:
        """How far the lines through two points on either side miss each other, beyond rounding."""
        a, b, c, d = (self._slope(root + k * distance, self._path) for k in (-3, -1, 1, 3))
        miss = (c - b - (b - a + d - c) / 2).abs().nan_to_num(0)
        rounding = 16 * self._tracing.eps * c.abs().nan_to_num(0).max()
        return (
            (miss - rounding - 0.3 * ((b - a).abs() + (d - c).abs()).nan_to_num(0))
            .max()
            .clamp(min=0)
        )

    def _effect(self, s: Number, fired: Tensor) -> Tensor:
        """The most that the slope changes if these margins fire. NaN if a branch is undefined."""
        operation, held = self._seen.operation, self._seen.held
        other = operation.crossed(held, fired.view(*held.shape, operation.sides))
        a, b = (self._slope(s, {**self._path, self._site: x}) for x in (held, other))
        return (a - b).abs().masked_fill(a.isnan() & b.isnan(), 0).max()

    def _slope(self, s: Number, forced: Mapping[Site, Tensor]) -> Tensor:
        return to_vector(self._tracing.at(s, forced).slope)

    def _margins(self, s: Number) -> Tensor:
        found = self._tracing.at(s, {**self._path, self._site: self._seen.held}).tracer.seen[
            self._site
        ]
        return found.operation.margins(found.held).detach().flatten()

    def _root(self, element: Tensor, here: Tensor, ahead: Tensor) -> Tensor | None:
        """Of one margin, by the secant method, from the margins at 0 and at `_FAR`."""
        g0, g1 = (x.gather(0, element)[0] for x in (here, ahead))
        s0, s1 = torch.zeros_like(g0), torch.full_like(g0, _FAR)
        for _ in range(_SECANT_STEPS):
            step = torch.where(g1 == 0, 0.0, g1 * (s1 - s0) / (g0 - g1))
            if is_any(~step.isfinite()):
                return None
            if not is_any(step.abs() > 0.3 * self._near * (1 + s1.abs())):
                return s1 + step
            s0, g0, s1 = s1, g1, s1 + step
            g1 = self._margins(s1).gather(0, element)[0]
        return None
