"""Event functions that jump towards zero and then move away again, as `t % 0.4 - 0.01` does.

The nodes of a scan miss the short stretch beside such a jump, so both its sides become nodes too.
If one side is zero itself, as in `t % 0.4`, the function never changes sign, and is refused.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._stepping.events import Bracket, Scan
from aca._torch.host import is_any, to_host
from aca.solvers.algebra import pick, select

_HALVINGS = 50  # which take an interval down to the rounding of float64
_TOUCHES = 1e-4  # of the usual change between two nodes; a value below this is zero
_ROUNDINGS = 8  # a value within so many roundings of zero is zero too


class _Point(NamedTuple):
    """For each sample, a fraction of the step and one component's value there."""

    theta: Tensor
    value: Tensor


def look_beside_leaps(scan: Scan, own: slice, t0: Tensor, t1: Tensor) -> Tensor:
    """Add nodes at the leaps of the `own` components, in the step between two true times.

    Returns for each sample the first fraction at which one leaps onto zero or off it, or inf.
    """
    first_touch = torch.full_like(scan.nodes[0], torch.inf)
    values = scan.values[..., own]
    if not values.shape[-1]:
        return first_touch
    sizes = values.abs()
    changes = values.diff(dim=0).abs()
    usual = changes.median(0).values
    # One change stands out, and the usual slope would take one of its ends to zero.
    is_suspect = (values[:-1] * values[1:] > 0) & (changes > 2 * usual)
    is_suspect = is_suspect & (sizes[:-1].minimum(sizes[1:]) <= 2 * usual)
    per_time = usual * len(changes) / (t1 - t0).abs()[..., None]
    rounding = torch.finfo(values.dtype).eps * (changes.amax(0) + per_time * t1.abs()[..., None])
    zero = _TOUCHES * usual + _ROUNDINGS * (rounding + scan.rounding[..., own])

    # Each round looks into one suspect interval of one component, for each sample.
    pending = is_suspect.movedim(0, -2).flatten(-2)
    while is_any(pending):
        index = pending.long().argmax(-1, keepdim=True)
        is_due = pending.any(-1)
        pending = pending & (pending.cumsum(-1) > 1)
        row = index[..., 0] // values.shape[-1]
        component = index % values.shape[-1]
        left = _Point(pick(scan.nodes, row), _chosen(pick(values, row), component))
        next_row = row + 1
        right = _Point(pick(scan.nodes, next_row), _chosen(pick(values, next_row), component))
        found = _narrowed(scan, own, component, is_due, low=left, high=right)
        if found is None:
            continue
        leaps, low, high = found
        scan.add_node(torch.where(leaps, low.theta, 1.0))
        scan.add_node(torch.where(leaps, high.theta, 1.0))
        # A constant, or a leap just after a start, is a guard against firing there.
        is_guard = (low.value == left.value) & (low.value.abs() > high.value.abs())
        is_guard = is_guard | ((row == 0) & scan.is_first)
        touches = low.value.abs().minimum(high.value.abs()) <= _chosen(zero, component)
        touches = touches & leaps & ~is_guard & (low.value * high.value >= 0)
        first_touch = torch.where(touches, low.theta, torch.inf).minimum(first_touch)
    return first_touch


def _narrowed(
    scan: Scan, own: slice, component: Tensor, is_due: Tensor, low: _Point, high: _Point
) -> tuple[Tensor, _Point, _Point] | None:
    """Bisect from `low` to `high`, always into the half in which the component changes more.

    A sample has a leap if a third of the whole change is still there at the end. Returns a mask of
    those samples and the two sides of their leaps, or None if no sample that `is_due` has one.
    """
    whole = (high.value - low.value).abs()
    for _ in range(_HALVINGS):
        theta = (low.theta + high.theta) / 2
        middle = _Point(theta, _chosen(scan.at(theta)[..., own], component))
        is_early = (middle.value - low.value).abs() > (high.value - middle.value).abs()
        low = _Point(*select(is_early, list(low), list(middle)))
        high = _Point(*select(is_early, list(middle), list(high)))
        leaps = is_due & ((high.value - low.value).abs() > whole / 3)
        if not is_any(leaps):
            return None
    return leaps, low, high


def _chosen(values: Tensor, component: Tensor) -> Tensor:
    return values.gather(-1, component)[..., 0]


def refuse_touch(touch: Tensor, crossing: Bracket, t0: Tensor, t1: Tensor) -> None:
    """Raise if the result of `look_beside_leaps` comes no later than the step's first crossing."""
    is_reached = touch <= torch.where(crossing.is_found, crossing.inside, 1.0)
    if is_any(is_reached):
        found, times = to_host([is_reached, torch.lerp(t0, t1, touch.clamp(max=1))])
        raise OptionError(
            f"event meets zero at t={times[found.argmax()]:.6g}, but jumps there and keeps its "
            "sign, as t % period does, so it cannot be relied on to fire. Write a function that "
            "crosses zero, such as torch.sin(math.pi * t / period), or list the times in jump_t."
        )
