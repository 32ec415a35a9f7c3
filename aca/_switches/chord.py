"""The field along the chord of one step, and the questions that `hidden` asks of it."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.trial import TrialEvaluator
from aca._options import changed
from aca._problem.problem import Chord, Problem
from aca._stepping.bisection import (
    Function,
    Jump,
    Point,
    Search,
    ends_of,
    rounding_reach,
    search_chord,
)
from aca._torch.graphs import gradients_at
from aca._torch.host import is_any, to_host
from aca._torch.transforms import has_derivative
from aca.solvers.algebra import State, noise_like, spread, to_vector
from aca.solvers.control import LEAST_MOVED, MOST_BEND, STEEPEST

_NUDGE = 1e-3
_SIDE = 1e-3  # the share of the span over which the two sides of a jump are followed
_EXCESS = 0.01  # relative; autograd and a difference quotient agree to this
_LEAST_SPREAD = 0.1  # the share of a jump that a surrogate would make up for over the span
_SAME = 1e-3  # relative; a value that differs by less is the same


class FieldOnChord:
    """The field along one chord. Each call makes the same random draws, and leaves no trace."""

    def __init__(self, problem: Problem, chord: Chord) -> None:
        assert problem.tolerance is not None
        self.problem = problem
        self.start, self.end = ends_of(problem, chord)
        self._trial = TrialEvaluator(problem.field)
        self._scale = problem.tolerance.scale(self.start[:-1], self.end[:-1])
        self._batch_dims = self.start[-1].dim()

    def slope(self, point: Point) -> Tensor:
        """In units of the tolerance."""
        return self._scaled(self._evaluate(point))

    def search(self, start: Point, end: Point) -> Search:
        """For a jump of the slope."""
        return search_chord(self.problem, self.slope, start, end, self.noise)

    @cached_property
    def noise(self) -> Tensor:
        """A change of `slope` that would move the state by no more than rounding does."""
        span = self.problem.finite_span()
        rates = []
        for reach, z in zip(rounding_reach(self.problem), self.start, strict=False):
            rate = (reach / spread(span, z)).to(z.dtype)
            rates.append(rate * (1 + 1j) if z.is_complex() else rate)
        return self._scaled(rates)

    def derivative(self, point: Point) -> Tensor:
        """Each input's part in the change of a random sum of the slope, along the chord."""
        weights = to_vector(noise_like(self._scale), self._batch_dims)
        way = [end - start for start, end in zip(self.start, self.end, strict=True)]
        return self._changes(point, weights, way)

    def is_lost_in_rounding(self, jump: Jump) -> bool:
        """Whether a jump of `derivative` changes the slope by less than that is rounded.

        The derivative of a saturated tanh, 1 - y², is a staircase of such jumps.
        """
        size = (jump.value_after - jump.value_before).abs().amax(-1)
        rounding = self.problem.field.traits.eps * self.slope(jump.before).abs().amax(-1)
        return not self.problem.any_rank(is_any(jump.is_found & (size > 16 * rounding)))

    def _changes(self, point: Point, weights: Tensor, way: Point) -> Tensor:
        """By autograd, each input's part in the change of a weighted sum of `slope` along `way`."""
        pairs = zip(self._gradients(point, weights), way, strict=True)
        return to_vector([(x.conj() * dx).real for x, dx in pairs], self._batch_dims)

    def _gradients(self, point: Point, weights: Tensor) -> Point:
        field = self.problem.field

        def total(inputs: Point) -> Tensor:
            slope = field.invoke(inputs[-1].clone(), field.copy_inputs(inputs[:-1]))
            return (weights * self._scaled(slope)).sum()

        with self._trial.generators_preserved(), self._trial.isolated():
            return gradients_at(total, point)

    def has_surrogate(self, jump: Jump) -> bool:
        """Whether autograd spreads the jump over both sides, as a straight-through estimator does.

        There it then promises another change, in the jump's direction, than the values show.
        """
        problem = self.problem
        change = jump.value_after - jump.value_before
        weights = change / change.abs().amax(-1, keepdim=True)
        size = (weights * change).sum(-1)
        h = (_SIDE * problem.timeline.direction * problem.finite_span()).to(self.start[-1])
        h = h.expand_as(self.start[-1])

        def along_solution(point: Point) -> Point:
            way = [spread(h, x).to(x.dtype.to_real()) * x for x in self._evaluate(point)]
            return [*way, 0 * h if problem.field.traits.hides_time else h]

        def disagrees(start: Point, way: Point) -> Tensor:
            return self._disagrees(start, _moved(start, way), weights, size)

        earlier = _moved(jump.before, [-dx for dx in along_solution(jump.before)])
        on = along_solution(jump.after)
        has_surrogate = self._disagrees(earlier, jump.before, weights, size)
        has_surrogate = has_surrogate & disagrees(jump.after, on)
        if problem.any_rank(is_any(jump.is_found & ~has_surrogate)):
            # The surrogates of many values may cancel along the solution, but not uphill. That way
            # crosses the jump from one side at most, so the other side decides.
            gradients = self._gradients(jump.after, weights)
            uphill = [dx.abs() * x.sgn() for dx, x in zip(on, gradients, strict=True)]
            on_both_sides = disagrees(jump.before, uphill) & disagrees(jump.after, uphill)
            has_surrogate = has_surrogate | on_both_sides
        return not problem.any_rank(is_any(jump.is_found & ~has_surrogate))

    def _disagrees(self, start: Point, end: Point, weights: Tensor, jump_size: Tensor) -> Tensor:
        """Whether a weighted sum of `slope` changes otherwise than autograd promises.

        Any `detach` may make it promise less, so that counts only if it could stand for the jump.
        """
        way = [b - a for a, b in zip(start, end, strict=True)]
        middle = [(a + b) / 2 for a, b in zip(start, end, strict=True)]
        # However a continuous function bends, its change lies among those that it promises.
        promises = [self._changes(x, weights, way).sum(-1) for x in (start, middle, end)]
        least, most = torch.stack(promises).aminmax(dim=0)
        first = weights * self.slope(start)
        shown = (weights * self.slope(end) - first).sum(-1)
        rounding = 16 * self.problem.field.traits.eps * first.abs().sum(-1)
        promises_more = least - shown > _EXCESS * shown.abs() + rounding
        promises_less = shown - most > _LEAST_SPREAD * _SIDE * jump_size + rounding
        return promises_more | promises_less

    def is_too_steep(self) -> bool:
        """Whether an error of one tolerance in the state would spoil the step's gradient.

        That is so in a steep sigmoid: the slope bends by a good share of itself, while the state
        moves by only some hundreds of tolerances.
        """
        *z0, t = self.start
        *z1, _ = self.end
        moved = self._scaled([b - a for a, b in zip(z0, z1, strict=True)]).abs().amax(-1)
        middle = [(a + b) / 2 for a, b in zip(z0, z1, strict=True)]
        first, second, third = (self.slope([*z, t]) for z in (z0, middle, z1))
        bend = ((first - 2 * second + third).abs() - self.noise).amax(-1)
        speed = first.abs().maximum(third.abs()).amax(-1)
        # A step that bends this much has passed the error control only by chance.
        most = (STEEPEST * moved).clamp(max=MOST_BEND)
        # Near rest the slope is all rounding, and the state's error does not move it along.
        return self.problem.any_rank(is_any((moved > LEAST_MOVED) & (bend > most * speed)))

    def refuse_memory(self, earlier: State) -> None:
        """Raise if the slope at the start is not as `earlier`, and no random number explains it."""
        *z, t = self.start
        with self._trial.generators_preserved() as has_drawn:
            now = self._scaled(self._trial.evaluate(t, z))
            is_random = has_drawn()
        has_changed = not is_random and _differs(now, self._scaled(earlier).detach())
        if self.problem.any_rank(has_changed) and not _differs(now, self.slope(self.start)):
            raise OptionError(
                f"Near t={float(to_host([t]).max()):.6g}, func gave two slopes for the same t and "
                "z, so it remembers its earlier calls, as a relay that keeps a flag does. The "
                "solver also calls func at points that the solution never reaches. Keep that "
                "memory in the state, and set it in on_event. Or pass switches=False to solve it "
                "anyway."
            )

    def is_fixed_in_time(self, function: Function, jump: Jump) -> Tensor:
        """Whether the jump is still there, between the same times, when all else is nudged."""
        *z, t = jump.before
        ways = zip(z, self._scale, noise_like(z), strict=True)
        moved = [x + (_NUDGE * x + unit) * way.real for x, unit, way in ways]
        clocks = self._clocks(jump, [*moved, t])  # which tell the time too
        values = []
        for point in (jump.before, jump.after):
            members = map(torch.where, clocks, point[:-1], moved)
            with self._trial.nudging_learned():
                values.append(function([*members, point[-1]]))
        size, element = (jump.value_after - jump.value_before).abs().max(-1, keepdim=True)
        left = (values[1] - values[0]).abs().gather(-1, element)
        return (left > _SAME * size)[..., 0]

    def _clocks(self, jump: Jump, moved: Point) -> State:
        """For each member, which elements move at a constant rate that nothing learned changes."""
        problem = self.problem
        point = jump.before
        has_resets = bool(changed(problem.options, "on_jump", "on_event"))
        starts = [*problem.z0, problem.timeline.shift]
        is_learned = any(has_derivative(x) for x in starts if x is not None)
        if has_resets or is_learned:
            return [torch.zeros_like(x, dtype=torch.bool) for x in point[:-1]]
        first = self._evaluate([*problem.z0, problem.field.time(problem.timeline.first_time())])
        here = self._evaluate(point)
        three = zip(first, here, self._evaluate(jump.after), strict=True)
        are_steady = [(a == b) & (a == c) for a, b, c in three]
        with self._trial.nudging_learned():
            there = self._evaluate([*map(torch.where, are_steady, point, moved), point[-1]])
        return [steady & (a == b) for steady, a, b in zip(are_steady, here, there, strict=True)]

    def _evaluate(self, point: Point) -> State:
        with self._trial.generators_preserved():
            return self._trial.evaluate(point[-1], point[:-1])

    def _scaled(self, slope: State) -> Tensor:
        parts = [x / unit for x, unit in zip(slope, self._scale, strict=True)]
        return to_vector(parts, self._batch_dims)


def _moved(point: Point, way: Point) -> Point:
    return [x + dx for x, dx in zip(point, way, strict=True)]


def _differs(a: Tensor, b: Tensor) -> bool:
    """Whether an element differs by more than rounding, beside the largest."""
    if not a.numel():
        return False
    least = max(_SAME, 16 * torch.finfo(a.dtype).eps)
    return is_any((a - b).abs().max() > least * a.abs().max().maximum(b.abs().max()))
