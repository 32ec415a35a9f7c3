"""The settings of an adaptive solve that depend on its start, and on the field's first call."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from aca._problem.distributed import SharedNorm
from aca._problem.problem import Problem
from aca._problem.tolerances import ATOL_PER_RTOL, RTOL, tolerance_tensors
from aca.solvers.algebra import State, spread
from aca.solvers.control import IdleLimit

P = TypeVar("P", bound=Problem)

_RTOL_PER_EPS = 1 / 8  # the error estimate averages the rounding of several stages
_LEAST_DRIFT = 1e-15  # a slope that moves the state less than this is the tail of a later input
_LEAST_SINGLE_UNIT = 1e-15  # below this, no step could follow the rounding of a float32 field
# An error estimate counts as vanished if it is below both of these:
_IDLE_ERROR = 1e-13  # relative to z
_IDLE_SHARE = 1e-5  # relative to the tolerance
# While the estimate vanishes, the span is still cut into at least this many steps:
_IDLE_STEPS = 50
_MOST_IDLE_STEPS = 1024  # with many outputs


def fit_to_field(problem: P, slope: State) -> P:
    """Adapt the default tolerances to the field's precision, and to the size of the start.

    `slope` is the result of the field's first call.
    """
    if problem.tolerance is None or problem.is_fitted:
        return problem
    traits = problem.field.traits
    tolerance = problem.tolerance
    rtol = problem.rtol
    # A default atol suits a start of this size or more, and shrinks for a smaller one.
    suited_size = 1.0 if problem.options.atol is None else problem.small_state
    # A tighter tolerance would spend the steps on following the rounding. On the way to a steady
    # state, the rounding of the fast modes adds up, over steps as long as the slowest mode.
    tightest = max(_RTOL_PER_EPS * traits.eps, RTOL if problem.settles else 0.0)
    if problem.has_default_rtol and tightest > rtol:
        rtol = tightest
        layout = problem.field.layout
        tolerance = replace(tolerance, rtol=tolerance_tensors(rtol, layout))
        if suited_size is not None:
            tolerance = replace(tolerance, atol=tolerance_tensors(ATOL_PER_RTOL * rtol, layout))
            suited_size = 1.0
    if suited_size is not None:
        least = _LEAST_SINGLE_UNIT if traits.eps > 1e-10 else 0.0
        factors = [(unit / suited_size).clamp(least, 1) for unit in units(problem, slope)]
        atol = []
        for unscaled, factor in zip(tolerance.atol, factors, strict=True):
            scaled = unscaled * factor.to(unscaled.dtype)
            atol.append(scaled.clamp(min=torch.finfo(unscaled.dtype).tiny))
        tolerance = replace(tolerance, atol=atol)
    idle = _idle_limit(problem, rtol) if traits.reads_time else None
    return replace(problem, tolerance=tolerance, rtol=rtol, idle=idle, is_fitted=True)


def scales_atol(problem: Problem) -> bool:
    """Whether `fit_to_field` scales `atol` by the size of the start."""
    return problem.options.atol is None or problem.small_state is not None


def units(problem: Problem, slope: State) -> State:
    """For each member and sample, the size of its values.

    That is the start's largest entry. A member that starts at zero takes the size of the others.
    If all do, the size is how far the first slope would carry them.
    """
    batch_dims = int(problem.options.per_sample)
    span = problem.span()
    sizes = [_largest(x, batch_dims) for x in problem.z0]
    drift = torch.stack([_largest(x, batch_dims) for x in slope]).amax(0) * span
    norm = None if problem.tolerance is None else problem.tolerance.norm
    if isinstance(norm, SharedNorm):
        drift = drift.new_tensor(norm.largest(drift))
        sizes = [x.new_tensor(norm.largest(x)) for x in sizes]
    size = torch.stack(sizes).amax(0)
    unit = torch.where(size > 0, size, torch.where(drift > _LEAST_DRIFT, drift, 1.0))
    return [
        spread(torch.where(own > 0, own, unit), member)
        for own, member in zip(sizes, problem.z0, strict=True)
    ]


def _largest(member: Tensor, batch_dims: int) -> Tensor:
    """The largest magnitude in each sample, or 0 if the member is empty."""
    sizes = member.detach().abs()
    count = sizes.numel()
    if isinstance(count, int) and not count:  # under export the count may be a symbol
        return sizes.new_zeros(sizes.shape[:batch_dims])
    if sizes.dim() <= batch_dims:
        return sizes
    return sizes.amax(tuple(range(batch_dims, sizes.dim())))


def _idle_limit(problem: Problem, rtol: float) -> IdleLimit:
    """A limit on steps that show no error, lest they pass over a later input of the field."""
    steps = _IDLE_STEPS
    if problem.output_count > steps:
        steps = min(power_of_four(problem.output_count), _MOST_IDLE_STEPS)
    # rtol is rounded to 1e-2, 1e-6 and so on, so that few values need their own compiled graph.
    typical = 10 ** (4 * math.ceil(math.log10(rtol) / 4) - 2)
    return IdleLimit(min(_IDLE_ERROR / typical, _IDLE_SHARE), steps)


def power_of_four(count: int) -> int:
    """The count rounded up, so that few counts need a compiled graph of their own."""
    return 4 ** math.ceil(math.log2(count) / 2)
