"""The settings of an adaptive solve that depend on its start, and on the field's first call."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from aca._problem.distributed import SharedNorm
from aca._problem.generic_point import GenericPoint
from aca._problem.problem import Problem
from aca._problem.slivers import with_slivers
from aca._problem.small_elements import ISOLATED, LEAST_UNIT, SWAMPED, with_own_atols
from aca._problem.tolerances import ATOL_PER_RTOL, RTOL, tolerance_tensors
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, spread
from aca.solvers.control import InputGuard
from aca.solvers.runge_kutta import RungeKutta

P = TypeVar("P", bound=Problem)

RTOL_PER_EPS = 1 / 8  # the error estimate averages the rounding of several stages
# An error estimate counts as vanished if it is below both of these:
_IDLE_ERROR = 1e-13  # relative to z
_IDLE_SHARE = 1e-5  # relative to the tolerance
# No sample follows a loose solve's rest, so the mere tail of an input must not end that rest.
_LOOSE_REST = InputGuard(vanishing_error=_IDLE_SHARE, vanishing_change=1e-2)
_POINTS = 50  # over the span, at which a field that has an input is evaluated at least
_MOST_POINTS = 1024  # at rest, with many outputs


def fit_to_field(problem: P, slope: State) -> P:
    """Adapt the default tolerances to the field's precision and to the sizes of the start, and
    guard the steps if the field may have an input. `slope` is the result of its first call."""
    if problem.tolerance is None or problem.is_fitted:
        return problem
    problem, suited_size = _with_bearable_rtol(problem)
    slope = [x.detach() for x in slope]
    bases = None
    if suited_size is not None:
        sizes = units(problem, slope)
        problem = _with_scaled_atol(problem, [size / suited_size for size in sizes])
        bases = [size.clamp(max=1) for size in sizes]

    # Two questions need a further call of the field, and the start shows whether either is open.
    may_have_small, may_have_clock = _open_questions(problem, slope, bases)
    if may_have_small or may_have_clock:
        point = GenericPoint(problem, slope)
        if bases is not None and may_have_small:
            problem = with_own_atols(problem, slope, bases, point)
        if may_have_clock:
            point.look_for_clock()
    if problem.timeline.shift is not None and problem.needs_slivers:
        problem = with_slivers(problem)
    return replace(problem, input_guard=_input_guard(problem), is_fitted=True)


def _with_bearable_rtol(problem: P) -> tuple[P, float | None]:
    """Also returns the size of the start that a default `atol` suits, or None for a given one."""
    assert problem.tolerance is not None
    suited_size = 1.0 if problem.options.atol is None else problem.small_state
    # A tighter tolerance would spend the steps on following the rounding. On the way to a steady
    # state, the rounding of the fast modes adds up, over steps as long as the slowest mode.
    rtol = max(RTOL_PER_EPS * problem.field.traits.eps, RTOL if problem.settles else 0.0)
    if not (problem.has_default_rtol and rtol > problem.rtol):
        return problem, suited_size
    layout = problem.field.layout
    tolerance = replace(problem.tolerance, rtol=tolerance_tensors(rtol, layout))
    if suited_size is not None:
        tolerance = replace(tolerance, atol=tolerance_tensors(ATOL_PER_RTOL * rtol, layout))
        suited_size = 1.0
    return replace(problem, tolerance=tolerance, rtol=rtol), suited_size


def _with_scaled_atol(problem: P, factors: State) -> P:
    """A default `atol` shrinks for a small start, and never grows."""
    assert problem.tolerance is not None
    least = LEAST_UNIT if problem.field.traits.eps > 1e-10 else 0.0
    atol = []
    for unscaled, factor in zip(problem.tolerance.atol, factors, strict=True):
        scaled = unscaled * factor.clamp(least, 1).to(unscaled.dtype)
        atol.append(scaled.clamp(min=torch.finfo(unscaled.dtype).tiny))
    return replace(problem, tolerance=replace(problem.tolerance, atol=atol))


def _open_questions(problem: Problem, slope: State, bases: State | None) -> tuple[bool, bool]:
    """Whether an element may need an `atol` of its own, and whether the state may have a clock.

    `bases` are the sizes that each member's `atol` suits, if it is a default.
    """
    if torch.compiler.is_exporting():  # which has no values to ask
        return True, False
    traits = problem.field.traits
    is_endless = math.isinf(problem.extent.end)
    may_have_clock = traits.has_clock is None and not (traits.reads_time or is_endless)
    may_have_clock &= problem.is_tight
    asks_of_network = may_have_clock and traits.has_layers
    if transforms_active() or (bases is None and not asks_of_network):  # `vmap` forbids asking
        return bases is not None, may_have_clock

    has_small = []
    for z, rate, base in zip(problem.z0, slope, bases or (), strict=False):
        drift = rate.abs() * spread(problem.finite_span(), rate)
        size = torch.maximum(z.detach().abs(), SWAMPED * drift)
        has_small.append(((size > 0) & (size < ISOLATED * base)).any())
    # A further call of a network may be costly, so there a clock counts only if it shows the time.
    has_unit_rate = [(rate == 1).any() for rate in slope]
    answers = torch.stack([*has_unit_rate, *has_small]).tolist()
    if asks_of_network:
        may_have_clock = any(answers[: len(slope)])
    return problem.any_rank(any(answers[len(slope) :])), problem.any_rank(may_have_clock)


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
    unit = torch.where(size > 0, size, torch.where(drift > LEAST_UNIT, drift, 1.0))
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


def _input_guard(problem: Problem) -> InputGuard | None:
    traits = problem.field.traits
    # A branch in Python may lead to code that reads the time only later.
    may_read_time = traits.reads_time or traits.reads_into_python
    if not (may_read_time or traits.has_clock):
        return None
    points_at_rest = _POINTS
    if problem.output_count > _POINTS:
        points_at_rest = min(power_of_four(problem.output_count), _MOST_POINTS)
    if not may_read_time:  # a state that rests has no clock running
        points_at_rest = 0
    # rtol is rounded to 1e-2, 1e-6 and so on, so that few values need their own compiled graph.
    typical = 10 ** (4 * math.ceil(math.log10(problem.rtol) / 4) - 2)
    is_tight = problem.is_tight
    guard = InputGuard(min(_IDLE_ERROR / typical, _IDLE_SHARE)) if is_tight else _LOOSE_REST
    points_in_motion = _POINTS if is_tight else 0

    # A stiff mode makes the defect of any interpolant large, and an exported loop cannot sample.
    if type(problem.stepper) is not RungeKutta or torch.compiler.is_exporting():
        return replace(guard, steps_at_rest=points_at_rest, steps_in_motion=points_in_motion)
    # A forcing of weight zero shows in no sample, and only short steps give it its gradient. A
    # network whose last layer starts at zero is at rest too, but its features are smooth.
    needs_steps = is_tight or not traits.has_layers
    return replace(
        guard,
        steps_at_rest=points_at_rest if needs_steps else 0,
        samples_at_rest=min(points_in_motion, points_at_rest) if needs_steps else points_at_rest,
        samples_in_motion=points_in_motion,
    )


def power_of_four(count: int) -> int:
    """The count rounded up, so that few counts need a compiled graph of their own."""
    return 4 ** math.ceil(math.log2(count) / 2)
