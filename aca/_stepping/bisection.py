"""Telling whether a function of time and state jumps along the chord of a step.

An element's *bend* is its second difference over the chord. Halving the chord quarters the bend of
a smooth function, and halves that of a kink. So both are cleared after a few halvings, and only the
bend of a jump stays as it is. Each element is judged alone, or a large one would hide the others.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aca._problem.problem import Chord, Problem
from aca._problem.tolerances import ATOL_PER_RTOL
from aca._torch.host import is_any
from aca.solvers.algebra import Number, State, noise_like, select
from aca.solvers.control import BISECTIONS, LEAST_JUMP, LEFT_OF_JUMP, LEFT_OUTSIDE, NARROW_HALVINGS

Point = State
"""The members of a state, and then the time."""
Function = Callable[[Point], Tensor]
"""Gives a real vector for each sample, whose elements are in comparable units."""

_ROUNDINGS = 1024  # a jump must stand out over this many on either side, or it is one of them
_WIDEST = 0.25  # of the state, which those roundings may not exceed


class Jump(NamedTuple):
    """Two points that are very close, with a jump between them in the samples that have one."""

    is_found: Tensor
    before: Point
    after: Point
    value_before: Tensor
    value_after: Tensor


class Search(NamedTuple):
    """What the halving of a chord has found."""

    jump: Jump | None
    narrow: list[tuple[Point, Point]]
    """If the bend may come from a transition that is too short for the stages: the ends of the
    chord, and of ever shorter parts round it. A sample without such a part has the whole chord."""


def ends_of(problem: Problem, chord: Chord) -> tuple[Point, Point]:
    """The times are in the field's own precision, like the states."""
    t0, t1 = (problem.field.time(t).detach() for t in (chord.t0, chord.t1))
    return [*(x.detach() for x in chord.z0), t0], [*(x.detach() for x in chord.z1), t1]


def rounding_reach(problem: Problem) -> State:
    """For each element, a distance that spans many stairs of the field's rounding, even near zero.

    In 1 + z or exp(z), the stairs do not shrink with z. They are set by the size that z is solved
    to, which `atol` tells, and which is at most that of the start.
    """
    assert problem.tolerance is not None
    sizes = [x.detach().abs().amax() for x in problem.z0 if x.numel()]
    start = torch.stack(sizes).amax()
    most = torch.where(start > 0, start.clamp(max=1), 1)
    suited = (atol / (ATOL_PER_RTOL * problem.rtol) for atol in problem.tolerance.atol)
    return [_width(problem) * x.minimum(most.to(x.dtype)) for x in suited]


def _width(problem: Problem) -> float:
    return min(_ROUNDINGS * problem.field.traits.eps, _WIDEST)


def search_chord(
    problem: Problem, function: Function, start: Point, end: Point, least: Number = 0.0
) -> Search:
    """Look between these points for a jump that is larger than `least`."""

    def with_value(point: Point) -> Point:
        return [function(point), *point]

    def between(a: Point, b: Point) -> Point:
        return with_value([(x + y) / 2 for x, y in zip(a[1:], b[1:], strict=True)])

    def bend(a: Point, b: Point, c: Point) -> Tensor:
        return ((c[0] - b[0]) - (b[0] - a[0])).abs()

    whole = (start, end)
    narrow: list[tuple[Point, Point]] = []
    # From here on, each point has the function's value in front.
    start = with_value(start)
    end = with_value(end)
    middle = between(start, end)
    first_bend = bend(start, middle, end)
    level = start[0].abs().minimum(end[0].abs())
    least_bend = (LEFT_OF_JUMP * first_bend).maximum(LEAST_JUMP * level + least)
    may_jump = first_bend > least_bend
    for halvings in range(BISECTIONS):
        if not problem.any_rank(is_any(may_jump)):
            return Search(None, narrow)
        if halvings and halvings % NARROW_HALVINGS == 0:
            wider = _widened(start[1:], end[1:], 1 / 2)  # a transition may straddle an end
            before, after = map(partial(select, may_jump.any(-1)), wider, whole)
            narrow = [*(narrow or [whole]), (before, after)]
        early = between(start, middle)
        late = between(middle, end)
        early_bend = bend(start, early, middle)
        late_bend = bend(middle, late, end)

        # A transition round the very middle of a half gives that half no bend.
        if halvings < NARROW_HALVINGS:
            is_across = may_jump & (bend(early, middle, late) > least_bend)
            narrow = [whole] if problem.any_rank(is_any(is_across)) else narrow

        # Keep the half that has the largest bend among the elements that may still jump.
        larger = early_bend.maximum(late_bend)
        element = torch.where(may_jump & (larger > least_bend), larger, 0).argmax(-1, keepdim=True)
        is_early = (early_bend > late_bend).gather(-1, element)
        is_left = torch.where(is_early, early_bend, late_bend) > least_bend
        # A point that is exactly on the jump may give 0 / 0, and then the ends stay as they are.
        is_on_jump = (may_jump & larger.isnan()).any(-1, keepdim=True)
        may_jump = may_jump & (is_left | is_on_jump)
        takes_early = (is_early & ~is_on_jump)[..., 0]
        takes_late = ~(is_early | is_on_jump)[..., 0]
        start = select(takes_late, middle, start)
        end = select(takes_early, middle, end)
        middle = select(takes_early, early, select(takes_late, late, middle))

    is_found = may_jump.any(-1)
    jump = Jump(is_found, start[1:], end[1:], start[0], end[0])
    is_found = is_found & _stands_out(problem, function, jump)
    has_jump = problem.any_rank(is_any(is_found))
    return Search(jump._replace(is_found=is_found) if has_jump else None, narrow)


def _widened(start: Point, end: Point, share: float) -> tuple[Point, Point]:
    """Each end moved outwards by this share of their distance."""
    ways = [share * (b - a) for a, b in zip(start, end, strict=True)]
    before = [x - way for x, way in zip(start, ways, strict=True)]
    after = [x + way for x, way in zip(end, ways, strict=True)]
    return before, after


def holds_transition(
    problem: Problem, function: Function, start: Point, end: Point, least: Tensor
) -> Tensor:
    """For each sample, whether all of a transition larger than `least` lies between these points.

    Then the function changes far less over the same distance on either side.
    """
    at_start = function(start)
    at_end = function(end)
    before, after = map(function, _widened(start, end, 1))
    outside = (at_start - before).abs().maximum((after - at_end).abs())
    is_inside = outside < LEFT_OUTSIDE * ((at_end - at_start).abs() - least)
    is_found = is_inside.any(-1)
    if not problem.any_rank(is_any(is_found)):
        return is_found
    jump = Jump(is_found, start, end, at_start, torch.where(is_inside, at_end, at_start))
    return is_found & _stands_out(problem, function, jump)


def _stands_out(problem: Problem, function: Function, jump: Jump) -> Tensor:
    """Whether the jump is no stair of the rounding, which makes any function a staircase."""
    eps = problem.field.traits.eps
    size, element = (jump.value_after - jump.value_before).abs().max(-1, keepdim=True)
    level = jump.value_before.abs().maximum(jump.value_after.abs()).gather(-1, element)
    *z, t = jump.before
    ways = [
        (_width(problem) * x.abs()).maximum(reach) * noise.real.sign()
        for x, reach, noise in zip(z, rounding_reach(problem), noise_like(z), strict=True)
    ]
    above = function([*(x + way for x, way in zip(z, ways, strict=True)), t])
    below = function([*(x - way for x, way in zip(z, ways, strict=True)), t])
    nearby = (above - below).abs().nan_to_num(0).amax(-1, keepdim=True)
    is_large = size > max(LEAST_JUMP, 16 * eps) * level
    return (is_large & (size > LEFT_OF_JUMP * nearby))[..., 0]
