"""Reading a step: the outputs that fall in it, or its interpolant, which is its input and stages.

Both passes read through these functions, so the backward pass differentiates what was returned.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from aca._problem.problem import ScalarProblem
from aca._problem.timelines import GivenTime, ScalarTimeline
from aca._torch.transforms import transforms_active
from aca.solvers.algebra_combine import State
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.stepper import Step, Stepper, VectorField
from aca.solvers.transfer import upload


class OutputCollector:
    """The outputs so far. Without a graph they go straight into their final place."""

    def __init__(self, problem: ScalarProblem, field: VectorField) -> None:
        self._stepper, self._field, self._timeline = problem.stepper, field, problem.timeline
        self._times, self._count = problem.timeline.outputs or [], 0
        self._in_place = not (torch.is_grad_enabled() or transforms_active())
        rows = len(self._times) if self._in_place else 0
        self._blocks = [[x.new_empty(rows, *x.shape) for x in problem.z0]] if self._times else []

    def read(self, step: Step, ends: tuple[float, float], until: float) -> None:
        """Collect the outputs of an accepted step, up to the time `until`."""
        start, times = self._count, self._times
        if start == len(times) or (times[start].value - until) * (ends[1] - ends[0]) > 0:
            return
        self._count = stop = self._timeline.outputs_until(until)
        out = [rows[start:stop] for rows in self._blocks[0]] if self._in_place else None
        block = read_outputs(
            self._stepper, self._field, self._timeline, step, ends, times[start:stop], out
        )
        if out is None:
            self._blocks.append(block)

    def stacked(self) -> State:
        if not self._in_place:
            return concatenate(self._blocks)
        count = self._count
        return [rows if len(rows) == count else rows[:count].clone() for rows in self._blocks[0]]


def split_at_ends(
    timeline: ScalarTimeline, ends: tuple[float, float], outputs: list[GivenTime]
) -> tuple[int, int]:
    """The range of a step's outputs that need its interpolant. Those at its ends cost no stage."""
    first, last = 0, len(outputs)
    while first < last and timeline.coincides(outputs[first], ends[0]):
        first += 1
    while first < last and timeline.coincides(outputs[last - 1], ends[1]):
        last -= 1
    return first, last


def read_outputs(
    stepper: Stepper,
    field: VectorField,
    timeline: ScalarTimeline,
    step: Step,
    ends: tuple[float, float],
    outputs: list[GivenTime],
    out: State | None = None,
) -> State:
    """The state at the output times within a step, stacked; in `out`, if that is given."""
    first, last = split_at_ends(timeline, ends, outputs)
    inner: State = []
    if first < last:
        times = timeline.given_with_grad(outputs[first:last])
        weights = output_weights(stepper, step.interval.start, step.interval.h, times)
        stages = interpolant_stages(stepper, field, step)
        inner = [
            interpolate(
                z[None], [k[m] for k in stages], weights, out[m][first:last] if out else None
            )
            for m, z in enumerate(step.z0)
        ]
    if out is None:
        at_start, at_end = _repeat(step.z0, first), _repeat(step.z1, len(outputs) - last)
        return concatenate([block for block in (at_start, inner, at_end) if block])
    for rows, z in ((slice(0, first), step.z0), (slice(last, len(outputs)), step.z1)):
        for block, member in zip(out, z if rows.start < rows.stop else (), strict=False):
            block[rows] = member
    return out


def pack_interpolant(stepper: Stepper, field: VectorField, step: Step) -> State:
    """The step's input and the stages of its interpolant, stacked, under a step axis of one."""
    rows = [step.z0, *interpolant_stages(stepper, field, step)]
    return [torch.stack(member).unsqueeze(0) for member in zip(*rows, strict=True)]


def concatenate(blocks: list[State]) -> State:
    return [torch.cat(member) for member in zip(*blocks, strict=True)]


def output_weights(stepper: Stepper, start: Any, h: Any, times: Any) -> Tensor:
    if isinstance(h, Tensor) and not isinstance(times, Tensor):
        times = upload(times, h.dtype, h.device)
    return stage_weights(stepper.extension.weights, (times - start) / h, h)


def interpolant_stages(stepper: Stepper, field: VectorField, step: Step) -> list[State]:
    return [stepper.stage(field, step, index) for index in stepper.extension.stages]


def _repeat(z: State, count: int) -> State:
    return [member.expand(count, *member.shape) for member in z] if count else []
