"""A default `atol` for each element that is far smaller than the others of its member.

The seed of an epidemic, or a quantity in other units, must be solved to its own size. Two kinds of
small element must not, or they would cost many steps:

- One that its slope *swamps*, such as the rounding that stands for a zero. Its size is how far that
  slope would carry it. A slope that cancels at the start is taken at a generic point.
- One on a *ladder* of ever smaller elements, such as the tail of a Gaussian. Each rung will be
  overrun by the one above it, and the steps that suit the large ones suit them all.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from aca._problem.generic_point import GenericPoint
from aca._problem.problem import Problem
from aca._torch.host import is_any
from aca.solvers.algebra import State, spread

P = TypeVar("P", bound=Problem)

# Sizes here are relative to the size that the member's `atol` suits.
SMALL = 1e-3
"""Above this size, an element's `rtol` outweighs the member's `atol`."""
_RUNG = 0.75
"""The next rung above a size is at most that size to this power, as in a Gaussian whose points are
half its width apart."""
ISOLATED = SMALL ** (1 / _RUNG)
"""Only an element below this can be more than a rung below the large ones."""
SWAMPED = 1e-4
"""An element is swamped if it is less than this share of its drift over the span."""
LEAST_UNIT = 1e-15
"""A drift below this is the tail of a later input, and no float32 step could follow such a size."""


def with_own_atols(problem: P, slope: State, bases: State, point: GenericPoint) -> P:
    """`bases` are the sizes that each member's `atol` suits, and `slope` is the first one."""
    tolerance = problem.tolerance
    assert tolerance is not None
    rates = [x.abs() for x in slope]
    sizes = _own_sizes(problem, rates, bases)
    if not torch.compiler.is_exporting():
        if not problem.any_rank(any(is_any(size.isfinite()) for size in sizes)):
            return problem
        if point.slope is not None:
            rates = [x.fmax(y.abs()) for x, y in zip(rates, point.slope, strict=True)]
            sizes = _own_sizes(problem, rates, bases)
    atols = []
    for rtol, atol, size in zip(tolerance.rtol, tolerance.atol, sizes, strict=True):
        own = rtol.clamp(min=problem.aimed_rtol) * size.to(atol.dtype)
        atols.append(torch.minimum(atol, own.clamp(min=torch.finfo(atol.dtype).tiny)))
    return replace(problem, tolerance=replace(tolerance, atol=atols))


def _own_sizes(problem: Problem, rates: State, bases: State) -> State:
    """The size of each element that needs an `atol` of its own, and inf for the others."""
    batch_dims = int(problem.options.per_sample)
    sizes = []
    for z, rate, base in zip(problem.z0, rates, bases, strict=True):
        start = z.detach().abs() / base
        drift = rate * spread(problem.finite_span(), rate).to(rate.dtype) / base
        size = torch.where(start > SWAMPED * drift, start, drift)
        size = torch.where((start > 0) | (drift > LEAST_UNIT), size, SMALL).clamp(max=SMALL)
        lowest = torch.where(start > 0, start.minimum(size), size)
        is_own = lowest < _lowest_rung(lowest, size**_RUNG, batch_dims)
        sizes.append(torch.where(is_own, size.clamp(min=LEAST_UNIT) * base, torch.inf))
    return sizes


def _lowest_rung(lows: Tensor, highs: Tensor, batch_dims: int) -> Tensor:
    """For each sample, the least size that is joined to `SMALL` by overlapping intervals.

    With both kinds of end sorted, there is a gap wherever a high lies below the next low.
    """

    def in_order(x: Tensor) -> Tensor:
        rows = x.unsqueeze(-1).flatten(batch_dims)
        return torch.nn.functional.pad(rows, (0, 1), value=SMALL).sort(-1).values

    above = in_order(lows)
    below = in_order(highs).roll(1, -1)  # the first low gets the largest high, and so has no gap
    return spread(torch.where(below < above, above, 0.0).amax(-1), lows)
