"""Reading the outputs that fall in a batched step.

With `per_sample` the host lists each output with its sample, and only those are computed. Where it
cannot, as under `vmap`, every sample gets as many slots as the fullest step needs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._problem.timelines_batched_timeline import BatchedTimeline
from aca._stepping.batched.step import BatchedInterpolant
from aca._stepping.batched.step_decisions import Decisions, Summary, to_device
from aca._stepping.dense_interpolant import Interpolant
from aca.solvers.algebra_combine import State
from aca.solvers.algebra_samples import own_rows, select, spread

Index = tuple[Tensor, ...]
"""Into a table of outputs: rows, and with a batch axis the samples that they are for."""


class Slots(NamedTuple):
    """Where a step's outputs are. The first two have a leading axis for the slots."""

    places: Index
    """A spare slot has the row after the last."""
    theta: Tensor
    """The fraction of the step; or in a step of length zero, of one of length one."""
    samples: Tensor | None
    """If given, there is a column for each of these, in place of one for each sample."""

    def own(self, x: Tensor) -> Tensor:
        return x if self.samples is None else x.index_select(0, self.samples)


def find_slots(
    timeline: BatchedTimeline, decisions: Decisions, summary: Summary, start: Tensor, end: Tensor
) -> Slots:
    assert timeline.outputs is not None
    h, count = end - start, len(timeline.outputs)
    h = h + (h == 0)
    if summary.pairs is not None:
        rows, samples = to_device(summary.pairs, end)
        index = rows[None], samples
        return Slots(
            index, (timeline.outputs_with_grad(index) - start[samples]) / h[samples], samples
        )
    rows = decisions.first_output + spread(
        torch.arange(summary.width, device=end.device), end[None]
    )
    is_spare = rows >= decisions.last_output
    times = timeline.outputs_with_grad(own_rows(rows.clamp(max=count - 1)))
    theta = (times - start).masked_fill(is_spare, 0) / h
    return Slots(own_rows(rows.masked_fill(is_spare, count)), theta, None)


def read_outputs(
    problem: BatchedProblem,
    interpolant: BatchedInterpolant,
    slots: Slots,
    summary: Summary,
    is_still: Tensor,
) -> State:
    """`is_still` marks the steps of length zero."""
    theta, timeline = slots.theta, problem.timeline
    if summary.reads:
        values = interpolant.at(theta, slots.samples)
    else:
        values = [_repeated(slots.own(x), len(theta)) for x in interpolant.z1]
    if timeline.shift is None and problem.tolerance is None and summary.reads:
        # Without error control the slope at a step's end may be NaN, and need not be used.
        return select(theta == 1, [slots.own(x)[None] for x in interpolant.z1], values)
    if timeline.shift is None or not summary.any_zero_length:
        return values
    drift = theta * slots.own(timeline.direction * is_still)
    return [
        x + spread(drift.to(x.dtype.to_real()), x) * slots.own(slope.detach())
        for x, slope in zip(values, interpolant.slope, strict=True)
    ]


def pull_outputs(interpolant: Interpolant, slots: Slots, table: Tensor) -> Tensor:
    """Given the cotangent of one member's table, those of its z0 and of its stages, stacked."""
    block, weights = table[slots.places], interpolant.weights(slots.theta)
    weights = torch.cat([torch.ones_like(weights[..., :1]), weights], -1).movedim(-1, 0)
    parts = spread(weights.to(block.dtype.to_real()), block[None]) * block
    if slots.samples is None:
        return parts.sum(1)
    return parts.new_zeros(len(parts), *table.shape[1:]).index_add_(1, slots.samples, parts[:, 0])


def _repeated(x: Tensor, count: int) -> Tensor:
    return x.expand(count, *x.shape)
