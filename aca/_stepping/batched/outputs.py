"""Reading the outputs that fall in a turn's steps.

With `per_sample` the host lists each output with its sample, and only those are computed. Where it
cannot, as under `vmap`, every sample gets as many slots as the fullest step needs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from aca._problem.batched_timeline import Schedule
from aca._problem.problem import TurnProblem
from aca._stepping.batched.decisions import Move, Summary, to_device
from aca._stepping.batched.step import TurnCurve
from aca._stepping.interpolant import Curve
from aca.solvers.combine import State
from aca.solvers.samples import select, spread

Index = tuple[Tensor, ...]
"""Into a table of outputs: rows, and with a batch axis the samples that they are for."""


class Slots(NamedTuple):
    """Where a turn's outputs are. The first two have a leading axis for the slots."""

    places: Index
    """A spare slot has the row after the last."""
    theta: Tensor
    """The fraction of the step; or in a step of length zero, of one of length one."""
    samples: Tensor | None
    """If given, there is a column for each of these, in place of one for each sample."""

    def own(self, x: Tensor) -> Tensor:
        return x if self.samples is None else x.index_select(0, self.samples)


def find_slots(
    schedule: Schedule, move: Move, summary: Summary, start: Tensor, end: Tensor
) -> Slots:
    assert schedule.outputs is not None
    h, count = end - start, len(schedule.outputs)
    h = h + (h == 0)
    if summary.pairs is not None:
        rows, samples = to_device(summary.pairs, end)
        index = rows[None], samples
        return Slots(
            index, (schedule.outputs_with_grad(index) - start[samples]) / h[samples], samples
        )
    rows = move.first_output + spread(torch.arange(summary.width, device=end.device), end[None])
    is_spare = rows >= move.last_output
    times = schedule.outputs_with_grad(own_rows(rows.clamp(max=count - 1)))
    theta = (times - start).masked_fill(is_spare, 0) / h
    return Slots(own_rows(rows.masked_fill(is_spare, count)), theta, None)


def own_rows(rows: Tensor) -> Index:
    """The index of the rows that each sample has named, along a leading axis."""
    return (rows, torch.arange(rows.shape[1], device=rows.device)) if rows.dim() == 2 else (rows,)


def read_outputs(
    problem: TurnProblem, curve: TurnCurve, slots: Slots, summary: Summary, is_still: Tensor
) -> State:
    """`is_still` marks the steps of length zero."""
    theta, schedule = slots.theta, problem.schedule
    if summary.reads:
        values = curve.at(theta, slots.samples)
    else:
        values = [_repeated(slots.own(x), len(theta)) for x in curve.z1]
    if schedule.shift is None and problem.tolerance is None and summary.reads:
        # Without error control the slope at a step's end may be NaN, and need not be used.
        return select(theta == 1, [slots.own(x)[None] for x in curve.z1], values)
    if schedule.shift is None or not summary.any_zero_length:
        return values
    drift = theta * slots.own(schedule.direction * is_still)
    return [
        x + spread(drift.to(x.dtype.to_real()), x) * slots.own(slope.detach())
        for x, slope in zip(values, curve.slope, strict=True)
    ]


def pull_outputs(curve: Curve, slots: Slots, table: Tensor) -> Tensor:
    """Given the cotangent of one member's table, those of its z0 and of its stages, stacked."""
    block, weights = table[slots.places], curve.weights(slots.theta)
    weights = torch.cat([torch.ones_like(weights[..., :1]), weights], -1).movedim(-1, 0)
    parts = spread(weights.to(block.dtype.to_real()), block[None]) * block
    if slots.samples is None:
        return parts.sum(1)
    return parts.new_zeros(len(parts), *table.shape[1:]).index_add_(1, slots.samples, parts[:, 0])


def _repeated(x: Tensor, count: int) -> Tensor:
    return x.expand(count, *x.shape)
