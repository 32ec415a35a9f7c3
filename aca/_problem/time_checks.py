"""The times that are safe only if the field does not read `t`, or reads it with care."""

from __future__ import annotations

import math

import torch

from aca._errors import OptionError
from aca._problem.problem import Problem

_FINE = 0.01  # a rounding of time below this, or below this share of a step, is harmless


def has_doubtful_times(problem: Problem) -> bool:
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return not is_traced and (problem.steps_have_grad or _resolution(problem) > _FINE)


def refuse_coarse_time(problem: Problem, steps: int) -> None:
    resolution, (start, end, *_) = _resolution(problem), problem.extent
    step = abs(end - start) / max(steps, 1)
    if (
        resolution > _FINE * max(1, step if math.isfinite(step) else 0)
        and problem.field.traits.reads_time
    ):
        raise OptionError(
            f"func sees t in {problem.field.layout.time_dtype}, which rounds it to about "
            f"{resolution:.2g}. Subtract the first time from all times, or make z0 float64."
        )


def _resolution(problem: Problem) -> float:
    """The rounding of the field's time, if a start nearer to 0 would make it much finer."""
    start, end, *_ = problem.extent
    is_offset = math.isinf(end) or abs(start) > 10 * abs(end - start)
    return abs(start) * torch.finfo(problem.field.layout.time_dtype).eps * is_offset
