"""What is read from a step: the outputs that fall in it, or the piece that interpolates it.

Both passes read through these functions, so the backward pass differentiates what was returned.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from aca._clock import Clock
from aca._times import Moment
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.linear import State, VectorField
from aca.solvers.stepper import RungeKutta, Step


def read_samples(
    stepper: RungeKutta,
    field: VectorField,
    clock: Clock,
    step: Step,
    ends: tuple[float, float],
    samples: list[Moment],
) -> State:
    """The state at the output times within a step, stacked. Its two ends cost no stage."""
    first, last = 0, len(samples)
    while first < last and clock.coincides(samples[first], ends[0]):
        first += 1
    while first < last and clock.coincides(samples[last - 1], ends[1]):
        last -= 1
    blocks = [_repeat(step.z0, first)] if first else []
    if first < last:
        blocks.append(_interpolate(stepper, field, step, clock.lift_moments(samples[first:last])))
    if last < len(samples):
        blocks.append(_repeat(step.z1, len(samples) - last))
    return blocks[0] if len(blocks) == 1 else concatenate(blocks)


def read_piece(stepper: RungeKutta, field: VectorField, step: Step) -> State:
    """The step's input and the stages of its interpolant, stacked, under a step axis of one."""
    rows = [step.z0, *stepper.interpolation_stages(field, step)]
    return [torch.stack(member).unsqueeze(0) for member in zip(*rows, strict=True)]


def concatenate(blocks: list[State]) -> State:
    return [torch.cat(member) for member in zip(*blocks, strict=True)]


def sample_weights(stepper: RungeKutta, start: Any, h: Any, times: Any) -> Tensor:
    if isinstance(h, Tensor) and not isinstance(times, Tensor):
        times = h.new_tensor(times)
    return stage_weights(stepper.dense_weights, (times - start) / h, h)


def _interpolate(stepper: RungeKutta, field: VectorField, step: Step, times: Any) -> State:
    weights = sample_weights(stepper, step.interval.start, step.interval.h, times)
    stages = stepper.interpolation_stages(field, step)
    return [
        interpolate(member.unsqueeze(0), [stage[m] for stage in stages], weights)
        for m, member in enumerate(step.z0)
    ]


def _repeat(z: State, count: int) -> State:
    return [member.expand(count, *member.shape) for member in z]
