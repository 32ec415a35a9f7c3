"""Refusing an event function that meets zero only at a jump, as `t % 0.4` does.

Such a function never changes sign, so no crossing is found, although it is meant to fire.
"""

from __future__ import annotations

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._host import is_any, to_host
from aca._stepping.crossings import Bracket, Scan
from aca.solvers.samples import pick, select

_HALVINGS = 50  # which take an interval down to the rounding of float64
_ROUNDINGS = 8


def refuse_touches(scan: Scan, crossing: Bracket, own: slice, t0: Tensor, t1: Tensor) -> None:
    """Raise if one of the `own` components does so in the step, before any `crossing`.

    `t0` and `t1` are the true times of the step's ends.
    """
    values = scan.values[..., own]
    if not values.shape[-1]:
        return
    changes = values.diff(dim=0).abs()
    jump, row = changes.max(0)
    usual = changes.median(0).values
    before = values.gather(0, row[None])[0]
    after = values.gather(0, row[None] + 1)[0]
    # One change stands out, and the usual slope would take one of its ends to zero.
    is_suspect = (before * after > 0) & (jump > 2 * usual)
    is_suspect = is_suspect & (before.abs().minimum(after.abs()) <= 2 * usual)
    if not is_any(is_suspect):
        return

    component = is_suspect.long().argmax(-1, keepdim=True)

    def chosen(x: Tensor) -> Tensor:
        return x.gather(-1, component)[..., 0]

    low = [pick(scan.nodes, chosen(row)), chosen(before)]
    high = [pick(scan.nodes, chosen(row) + 1), chosen(after)]
    for _ in range(_HALVINGS):
        theta = (low[0] + high[0]) / 2
        middle = [theta, chosen(scan.at(theta)[..., own])]
        is_early = (middle[1] - low[1]).abs() > (high[1] - middle[1]).abs()
        low = select(is_early, low, middle)
        high = select(is_early, middle, high)
        jumps = chosen(is_suspect) & ((high[1] - low[1]).abs() > chosen(jump) / 3)
        if not is_any(jumps):
            return

    per_time = chosen(usual) * len(changes) / (t1 - t0).abs()
    rounding = torch.finfo(values.dtype).eps * (chosen(jump) + per_time * t1.abs())
    rounding = rounding + chosen(scan.rounding[..., own])
    touches = jumps & (low[1].abs().minimum(high[1].abs()) <= _ROUNDINGS * rounding)
    touches = touches & (~crossing.is_found | (low[0] < crossing.inside))
    if is_any(touches):
        found, times = to_host([touches, torch.lerp(t0, t1, low[0])])
        raise OptionError(
            f"event meets zero at t={times[found.argmax()]:.6g}, but jumps there and keeps its "
            "sign, as t % period does, so it cannot be relied on to fire. Write a function that "
            "crosses zero, such as torch.sin(math.pi * t / period), or list the times in jump_t."
        )
