"""Steps of next to no length, which give learned times their gradients.

A step whose end moves has stages whose times move, so its derivative needs ∂f/∂t. Autograd does not
have that for a field that computes `math.cos(t)` or `t.detach()`. But the part that it lacks is
proportional to the step's length. So for such a field, the steps on either side of a learned time
are *slivers*, and every real step has constant times. The gradient is then the slope at that time.
"""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from aca._problem.problem import Problem, with_knots
from aca._problem.span import Knots
from aca._problem.time_reader import CONSTANT
from aca._problem.timelines import ScalarTimeline

P = TypeVar("P", bound=Problem)

_ROUNDINGS = 16  # so that each stage of a sliver beside a jump falls on the right side of it
_SHARE = 1e-7  # of the span; a shorter sliver would leave second derivatives to rounding


def sliver_length(problem: Problem, t: Tensor) -> Tensor:
    eps = max(problem.timeline.eps, torch.finfo(problem.field.layout.time_dtype).eps)
    return torch.maximum(_ROUNDINGS * eps * t.abs(), _SHARE * problem.finite_span().to(t))


def with_slivers(problem: P) -> P:
    """The problem with a constant stop just before and after each learned one."""
    times = _learned_times(problem).detach()
    length = sliver_length(problem, times)
    beside = torch.cat([times - length, times + length])
    return with_knots(problem, [Knots(beside, are_jumps=False)])


def _learned_times(problem: Problem) -> Tensor:
    """The true times that steps begin or end at, and that may have a gradient."""
    timeline = problem.timeline
    if isinstance(timeline, ScalarTimeline):
        learned = [t for t, source in timeline.sources.items() if source != CONSTANT]
        return torch.tensor(learned, dtype=torch.float64, device="cpu")
    # This timeline does not tell which of its times are learned.
    options = problem.options
    has_inner_times = options.jump_t is not None or options.step_t is not None
    later = timeline.stops if has_inner_times else timeline.end[None]
    return timeline.direction * torch.cat([timeline.start[None], later])
