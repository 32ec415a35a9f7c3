"""A default `atol` for each element that is far smaller than the others of its member.

The seed of an epidemic, or a quantity in other units, must be solved to its own size. Two kinds of
small element must not, or they would cost many steps:

- One that its slope *swamps*, such as the rounding that stands for a zero. Its size is how far that
  slope would carry it. A slope that cancels at the start is taken at a generic point.
- One on a *ladder* of ever smaller elements, such as the tail of a Gaussian. Each rung will be
  overrun by the one above it, and the steps that suit the large ones suit them all. An element
  that grows by itself is no rung, whatever sizes the others have.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from aca._problem.generic_point import GenericPoint
from aca._problem.problem import Problem
from aca._torch.host import is_any
from aca.solvers.algebra import Mask, State, noise_like, spread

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

_SPREADING = 0.25  # a small size is multiplied by itself to this power
_SAME_RATE = 0.01
_CLOSE = 1000  # roundings between the close points
_CLOSE_POINTS = 5  # with fewer, rounding too often gives them all the same slope
_STEPS_IN_NOISE = 10  # steps of a tenth of the span may still pass where the slope is all noise
_FAR_POINTS = ((0.618, 0.1), (0.973, 3.0))  # shares of the span, and factors on the large elements
_ROUNDINGS = 100


def with_own_atols(problem: P, slope: State, bases: State, point: GenericPoint) -> P:
    """`bases` are the sizes that each member's `atol` suits, and `slope` is the first one."""
    tolerance = problem.tolerance
    assert tolerance is not None
    rates = [x.abs() for x in slope]
    if torch.compiler.is_exporting():  # which cannot call the field only if need be
        sizes = _own_sizes(problem, rates, bases, seeds=[False] * len(slope))
        floors = list(map(torch.zeros_like, sizes))
    else:
        seeds = _seeds(problem, slope, bases, point)
        sizes = _own_sizes(problem, rates, bases, seeds)
        if _has_any(problem, sizes) and point.slope is not None:
            rates = [x.fmax(y.abs()) for x, y in zip(rates, point.slope, strict=True)]
            sizes = _own_sizes(problem, rates, bases, seeds)
        if not _has_any(problem, sizes):
            return problem
        floors = _least_atols(problem, sizes, slope, point)

    atols = []
    for rtol, atol, size, floor in zip(tolerance.rtol, tolerance.atol, sizes, floors, strict=True):
        own = (rtol.clamp(min=problem.aimed_rtol) * size).maximum(floor).to(atol.dtype)
        atols.append(torch.minimum(atol, own.clamp(min=torch.finfo(atol.dtype).tiny)))
    return replace(problem, tolerance=replace(tolerance, atol=atols))


def _has_any(problem: Problem, sizes: State) -> bool:
    return problem.any_rank(any(is_any(size.isfinite()) for size in sizes))


def _least_atols(problem: Problem, sizes: State, first: State, point: GenericPoint) -> State:
    """For each element, the error below which the steps would only follow the rounding.

    Rounding shows in the second differences of slopes at points that are very close. And a slope
    that comes later, or when the large elements have moved, brings rounding of its own size.
    """
    eps = problem.field.traits.eps
    spans = [spread(problem.finite_span(), x) for x in sizes]

    # A trace of a slope that is there at the start, and exactly zero nearby, was rounding too.
    noise = []
    for x, later in zip(map(torch.abs, first), point.slope or first, strict=True):
        noise.append(x * (later == 0) * (x < _ROUNDINGS * eps * x.sum()))

    ways = [_CLOSE * eps * x * way for x, way in zip(point.z, noise_like(sizes), strict=True)]
    line = [point.slope]
    for k in range(1, _CLOSE_POINTS):
        line.append(point.slope_at([x + k * way for x, way in zip(point.z, ways, strict=True)]))
    slopes = list(filter(None, line))
    for three in zip(slopes, slopes[1:], slopes[2:], strict=False):
        for m, (a, b, c) in enumerate(zip(*three, strict=True)):
            noise[m] = noise[m].fmax((a - 2 * b + c).abs())
    floors = [x * span / _STEPS_IN_NOISE for x, span in zip(noise, spans, strict=True)]

    for share, factor in _FAR_POINTS:
        pairs = zip(point.z, sizes, strict=True)
        far = [torch.where(size.isfinite(), x, factor * x) for x, size in pairs]
        for m, slope in enumerate(point.slope_at(far, share) or ()):
            drift = slope.abs() * spans[m]
            is_swamped = sizes[m] < SWAMPED * drift
            floors[m] = floors[m].fmax(torch.where(is_swamped, _ROUNDINGS * eps * drift, 0.0))
    return [x.nan_to_num(0) for x in floors]


def _seeds(problem: Problem, slope: State, bases: State, point: GenericPoint) -> State:
    """Which small elements grow by themselves, as do the seeds in a batch of epidemics.

    Their relative rates stay the same when the small elements are spread further apart in size.
    """
    start = [x.detach() for x in problem.z0]
    sizes = [x.abs() / base for x, base in zip(start, bases, strict=True)]
    rates = [x / z for x, z in zip(slope, start, strict=True)]
    pairs = zip(sizes, rates, strict=True)
    grow = [(size > 0) & (size < ISOLATED) & (rate.real > 0) for size, rate in pairs]
    if not problem.any_rank(any(map(is_any, grow))):
        return grow
    factors = [(size / SMALL).clamp(max=1) ** _SPREADING for size in sizes]
    apart = [x * factor.to(x.dtype.to_real()) for x, factor in zip(start, factors, strict=True)]
    slope_apart = point.slope_at(apart, share=0.0) or list(map(torch.zeros_like, slope))
    changes = [x / z / rate - 1 for x, z, rate in zip(slope_apart, apart, rates, strict=True)]
    return [x & (change.abs() < _SAME_RATE) for x, change in zip(grow, changes, strict=True)]


def _own_sizes(problem: Problem, rates: State, bases: State, seeds: Sequence[Mask]) -> State:
    """The size of each element that needs an `atol` of its own, and inf for the others."""
    batch_dims = int(problem.options.per_sample)
    sizes = []
    for z, rate, base, is_seed in zip(problem.z0, rates, bases, seeds, strict=True):
        start = z.detach().abs() / base
        drift = rate * spread(problem.finite_span(), rate).to(rate.dtype) / base
        size = torch.where(start > SWAMPED * drift, start, drift)
        size = torch.where((start > 0) | (drift > LEAST_UNIT), size, SMALL).clamp(max=SMALL)
        lowest = torch.where(start > 0, start.minimum(size), size)
        is_own = (lowest < _lowest_rung(lowest, size**_RUNG, batch_dims)) | is_seed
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
