"""The rules of `control`, as pure functions of tensors with one entry per sample.

Time always increases here. Nothing waits for the device, or branches on a value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aca.solvers.combine import State
from aca.solvers.control import (
    CAUTIOUS_STEP,
    MOST_NON_FINITE_TRIALS,
    STRETCH,
    StepLimits,
    first_aim,
)
from aca.solvers.tolerance import SampleTolerance


class ControllerState(NamedTuple):
    """What the adaptive controller remembers."""

    h: Tensor
    """The size that the next attempt would have if no stop were near."""
    was_rejected: Tensor
    non_finite_trials: Tensor

    @classmethod
    def starting_at(cls, h: Tensor, limits: StepLimits) -> ControllerState:
        no = torch.zeros_like(h, dtype=torch.bool)
        return cls(h.clamp(limits.min_step, limits.max_step), no, no.long())


class Proposal(NamedTuple):
    end: Tensor
    lands: Tensor
    """Whether that end is the next stop."""


def resolution(t: Tensor) -> Tensor:
    """The shortest step from `t` that rounding does not swallow."""
    precision = torch.finfo(t.dtype)
    return t.abs() * (3 * precision.eps) + precision.tiny / precision.eps


def propose(t: Tensor, stop: Tensor, controller: ControllerState, limits: StepLimits) -> Proposal:
    least = resolution(t)
    h = torch.maximum(controller.h, least)
    longest = torch.where(controller.was_rejected, h, (STRETCH * h).clamp(max=limits.max_step))
    lands = stop - t <= longest + least
    return Proposal(torch.where(lands, stop, t + h), lands)


def propose_on_grid(t: Tensor, stop: Tensor, t0: Tensor, h: Tensor, eps: float) -> Proposal:
    """The next of the points t0 + n·h, unless it is past `stop` or within rounding of it."""

    def slack(time: Tensor) -> Tensor:
        return (4 * eps * (t0.abs() + time.abs()) / h).clamp(max=0.01)

    n = ((t - t0) / h + slack(t)).floor() + 1
    lands = (stop - t0) / h - n <= slack(stop)
    return Proposal(torch.where(lands, stop, t0 + n * h), lands)


def judge(
    t: Tensor,
    proposal: Proposal,
    error: Tensor,
    controller: ControllerState,
    error_order: int,
    limits: StepLimits,
) -> tuple[Tensor, Tensor, ControllerState]:
    """Which attempts to accept, which samples have no shorter step to try, and the new pace."""
    h, least = proposal.end - t, resolution(t)
    is_accepted, is_finite = error <= 1, error < math.inf
    trials = torch.where(is_finite, 0, controller.non_finite_trials + 1)
    cannot_shrink = (trials >= MOST_NON_FINITE_TRIALS) | (h <= 3 * least)
    if limits.min_step > 0:
        cannot_shrink = cannot_shrink | (h <= limits.min_step + 2 * least)
    ideal = torch.where(is_finite, limits.safety * error ** (-1 / error_order), 0.0)
    factor = ideal.clamp(limits.most_shrinkage, limits.most_growth)
    # Growth straight after a rejection tends to be rejected again.
    grown = h * torch.where(controller.was_rejected, factor.clamp(max=1), factor)
    # A step that lands was cut short by the stop, not by its error.
    grown = torch.where(proposal.lands, torch.maximum(grown, controller.h), grown)
    following = torch.where(is_accepted, grown, h * factor.clamp(max=0.95))
    is_rejected = ~is_accepted
    controller = ControllerState(
        following.clamp(limits.min_step, limits.max_step), is_rejected, trials
    )
    return is_accepted, is_rejected & cannot_shrink, controller


def initial_step(
    slope_after: Callable[[Tensor], State],
    room: Tensor,
    z0: State,
    slope: State,
    tolerance: SampleTolerance,
    error_order: int,
) -> Tensor:
    """`control.initial_step`. `slope_after(h)` is the slope at the end of an Euler step."""
    z0, slope = [x.detach() for x in z0], [x.detach() for x in slope]
    scale = tolerance.scale(z0, z0)
    d0, d1 = (tolerance.size(x, scale).to(room.dtype) for x in (z0, slope))
    informative = (torch.minimum(d0, d1) > 1e-5) & (torch.maximum(d0, d1) < math.inf)
    h0 = torch.minimum(torch.where(informative, 0.01 * d0 / d1, CAUTIOUS_STEP), room / 2)
    ahead = slope_after(h0)
    change = tolerance.size([b.detach() - a for a, b in zip(slope, ahead, strict=True)], scale)
    rate = torch.maximum(d1, change / h0)
    h = torch.minimum(100 * h0, (first_aim(error_order) / rate) ** (1 / error_order))
    h = torch.where(rate <= 1e-15, (1e-3 * h0).clamp(min=CAUTIOUS_STEP), h)
    return torch.where((d1 + change < math.inf) & (h0 > 0), h, h0)
