"""Jumps that no operation of the catalogue has shown, found from the steps.

A jump that moves with the state, or with anything learned, adds a term to the gradient. If it was
not located then that term is lost, and so the solve raises. A kink is a jump of the field's
derivative, and does the same to a second derivative. A transition that is only steep is solved
again at a tighter tolerance.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Field
from aca._field.trial import TrialEvaluator
from aca._options import changed
from aca._problem.defaults import RTOL_PER_EPS
from aca._problem.problem import Chord, Problem, StepExaminer
from aca._stepping.bisection import (
    Function,
    Jump,
    Point,
    ends_of,
    find_jump,
    holds_transition,
    rounding_reach,
)
from aca._switches.holding import Site
from aca._switches.tracing import Trace, trace_call
from aca._torch.graphs import gradients_at
from aca._torch.host import is_any, to_host
from aca._torch.transforms import (
    derivative_levels,
    has_derivative,
    is_differentiated,
)
from aca.solvers.algebra import State, noise_like, select, spread, to_vector
from aca.solvers.control import LEAST_MOVED, LEFT_OF_JUMP, MOST_BEND, STEEPEST

_TIGHTER = 100
_TIGHTEST = 1e-12
_NUDGE = 1e-3
_SIDE = 1e-3  # the share of the span over which the two sides of a jump are followed
_EXCESS = 0.01  # relative; autograd and a difference quotient agree to this
_LEAST_SPREAD = 0.1  # the share of a jump that a surrogate would make up for over the span
_SAME = 1e-3  # relative; a value that differs by less is the same


class HiddenJump(Exception):
    """The field jumps at the true time `t`. `sites` has the operations that change there."""

    def __init__(self, t: float, sites: set[Site]) -> None:
        self.t = t
        self.sites = sites

    def error(self) -> OptionError:
        return OptionError(
            f"func jumps near t={self.t:.6g}, in a way that cannot be located, so the gradient "
            "would lack the term from the time of that jump. Write it as a comparison of tensors, "
            "as in torch.where(z > 1, a, b) or torch.sign(z), outside no_grad and TorchScript, and "
            "not by way of item() or float(). The derivative of a ReLU jumps too. Or smooth the "
            "jump, or pass switches=False for the gradient without that term."
        )


class TooSteep(Exception):
    """The field is continuous, but the gradient needs a tighter tolerance than the state does."""


def tightened(problem: Problem) -> Problem:
    assert problem.tolerance is not None
    rtol = max(problem.rtol / _TIGHTER, _tightest(problem))
    factor = rtol / problem.rtol
    tolerance = replace(
        problem.tolerance,
        rtol=[factor * x for x in problem.tolerance.rtol],
        atol=[factor * x for x in problem.tolerance.atol],
    )
    # A native solve keeps its settings for as long as the timeline is the same object.
    return replace(problem, tolerance=tolerance, rtol=rtol, timeline=replace(problem.timeline))


def _can_tighten(problem: Problem) -> bool:
    return problem.has_default_rtol and problem.rtol > 2 * _tightest(problem)


def _tightest(problem: Problem) -> float:
    return max(RTOL_PER_EPS * problem.field.traits.eps, _TIGHTEST)


class Examiner(StepExaminer):
    """`users` is the field as the user wrote it. That of a problem may be a rewriting of it."""

    def __init__(self, users: Field) -> None:
        self._users = users
        self._has_users_jumps = False
        """Whether the user has taken over the gradient of a jump. The solve's gradient is then not
        the ODE's own anyway, and a quantiser would take dozens of calls to excuse in every step."""

    def refuse_jump(
        self, problem: Problem, chord: Chord, *, is_rough: bool, is_recorded: bool
    ) -> None:
        if is_rough and chord.first_slope and problem.field.traits.reads_into_python:
            _Step(problem, chord).refuse_memory(list(chord.first_slope))
        if problem.gradient_control is None or not (is_recorded or is_differentiated(chord.z1)):
            return
        if not self._has_users_jumps:
            self._refuse_in_slope(_Step(problem, chord), is_rough)
        if derivative_levels() > 1 and (kink := self.find_kink(problem, chord)):
            raise OptionError(kink)

    def _refuse_in_slope(self, step: _Step, is_rough: bool) -> None:
        jump = step.find_jump(step.start, step.end)
        if jump is None:
            if is_rough:
                self._refuse_steep(step)
            return
        found = self._judge(step, step.slope, jump)
        if found is None:
            return
        if step.has_surrogate(jump):
            self._has_users_jumps = True
            return
        # A very steep transition looks like a jump until the search goes on between its sides.
        if _can_tighten(step.problem) and step.find_jump(jump.before, jump.after) is None:
            raise TooSteep
        raise found

    def find_kink(self, problem: Problem, chord: Chord) -> str | None:
        step = _Step(problem, chord)
        jump = find_jump(problem, step.derivative, step.start, step.end)
        if jump is None or (found := self._judge(step, step.derivative, jump)) is None:
            return None
        return (
            f"func has a kink near t={found.t:.6g}, as relu, abs, clamp and minimum have, and a "
            "second derivative would lack the term from the time of that kink. Smooth it, as "
            "softplus does for relu. Or pass switches=False for the derivative without that term."
        )

    def _refuse_steep(self, step: _Step) -> None:
        """Raise if the default tolerance is too loose for a continuous transition in the step."""
        problem = step.problem
        if not problem.has_default_rtol:
            return
        *z1, t1 = step.end
        *_, t0 = step.start
        is_found = step.is_too_steep() if _can_tighten(problem) else None
        if is_found is None or not problem.any_rank(is_any(is_found)):
            is_found = holds_transition(problem, step.slope, step.start, [*z1, t0], step.noise)
        if not problem.any_rank(is_any(is_found)):
            return
        values = map(step.slope, (step.start, step.end))
        if step.has_surrogate(Jump(is_found, step.start, step.end, *values)):
            self._has_users_jumps = True
            return
        if _can_tighten(problem):
            raise TooSteep
        raise OptionError(
            f"func changes so steeply near t={_time_of(is_found, t1):.6g} that no step can resolve "
            "it in this precision, so the gradient would be wrong. Write it as a true jump, as in "
            "torch.sign(z) or torch.where(z > 1, a, b), which is located exactly. Or make it less "
            "steep, or solve in float64."
        )

    def _judge(self, step: _Step, function: Function, jump: Jump) -> HiddenJump | None:
        """None if nothing learned can move the jump, or if the user has taken it over."""
        problem = step.problem
        moves = jump.is_found & ~step.is_fixed_in_time(function, jump)
        if not problem.any_rank(is_any(moves)):
            return None
        trial = TrialEvaluator(self._users)
        members = len(self._users.layout.shapes)

        def trace(point: Point) -> Trace:
            z = point[:members]
            return trace_call(trial, self._users, point[-1], z, {}, keeps_ungraded=True)

        after = select(moves, jump.after, jump.before)
        near = (trace(jump.before), trace(after))
        if _is_taken_over(near, far=(trace(step.start), trace(step.end))):
            self._has_users_jumps = True
            return None
        return HiddenJump(_time_of(moves, after[-1]), _changed_sites(*near))


def _time_of(is_chosen: Tensor, t: Tensor) -> float:
    """The time of the first chosen sample."""
    chosen, times = to_host([is_chosen.to(t.dtype), t])
    return float(times[chosen.argmax()])


class _Step:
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

    def find_jump(self, start: Point, end: Point) -> Jump | None:
        """Of the slope."""
        return find_jump(self.problem, self.slope, start, end, self.noise)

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

    def _changes(self, point: Point, weights: Tensor, way: Point) -> Tensor:
        """By autograd, each input's part in the change of a weighted sum of `slope` along `way`."""
        field = self.problem.field

        def total(inputs: Point) -> Tensor:
            slope = field.invoke(inputs[-1].clone(), field.copy_inputs(inputs[:-1]))
            return (weights * self._scaled(slope)).sum()

        with self._trial.generators_preserved(), self._trial.isolated():
            gradients = gradients_at(total, point)
        parts = [x.conj() * dx for x, dx in zip(gradients, way, strict=True)]
        return to_vector([x.real for x in parts], self._batch_dims)

    def has_surrogate(self, jump: Jump) -> bool:
        """Whether autograd spreads the jump over both sides, as a straight-through estimator does.

        There it then promises more change, in the jump's direction, than the values show. Among
        many quantised values it may promise less too. But any `detach` may have that effect, so
        such a difference must be large enough to stand for the jump.
        """
        problem = self.problem
        change = jump.value_after - jump.value_before
        weights = change / change.abs().amax(-1, keepdim=True)
        least_spread = _LEAST_SPREAD * _SIDE * (weights * change).sum(-1)
        h = (_SIDE * problem.timeline.direction * problem.finite_span()).to(self.start[-1])
        h = h.expand_as(self.start[-1])
        has_surrogate = jump.is_found
        for sign, near, value in (
            (-1, jump.before, jump.value_before),
            (1, jump.after, jump.value_after),
        ):
            way = [spread(h, x).to(x.dtype.to_real()) * x for x in self._evaluate(near)]
            way.append(0 * h if problem.field.traits.hides_time else h)
            far = [x + sign * dx for x, dx in zip(near, way, strict=True)]
            way = [sign * (b - a) for a, b in zip(near, far, strict=True)]  # as it was rounded
            middle = [(a + b) / 2 for a, b in zip(near, far, strict=True)]
            # However a continuous function bends, its change lies among those that it promises.
            promises = [self._changes(x, weights, way).sum(-1) for x in (near, middle, far)]
            least, most = torch.stack(promises).aminmax(dim=0)
            shown = sign * (weights * (self.slope(far) - value)).sum(-1)
            rounding = 16 * problem.field.traits.eps * (weights * value).abs().sum(-1)
            promises_more = least - shown > _EXCESS * shown.abs() + rounding
            promises_less = shown - most > least_spread + rounding
            has_surrogate = has_surrogate & (promises_more | promises_less)
        return not problem.any_rank(is_any(jump.is_found & ~has_surrogate))

    def is_too_steep(self) -> Tensor:
        """For each sample, whether an error of one tolerance would spoil the step's gradient.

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
        return (moved > LEAST_MOVED) & (bend > most * speed)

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


def _is_taken_over(near: tuple[Trace, Trace], far: tuple[Trace, Trace]) -> bool:
    """Whether the jump lies in a value whose gradient the user supplies, or has cut.

    The traces are from either side of the jump: just beside it, and at the ends of the step.
    """
    for values in zip(*(trace.ungraded for trace in (*near, *far)), strict=False):
        before, after, first, last = values
        if before.numel() and len({x.shape for x in values}) == 1:
            change = (after - before).abs()
            if is_any((change > 0) & (change > LEFT_OF_JUMP * (last - first).abs())):
                return True
    return False


def _changed_sites(before: Trace, after: Trace) -> set[Site]:
    both = before.tracer.seen.keys() & after.tracer.seen.keys()
    return {x for x in both if is_any(before.tracer.seen[x].held != after.tracer.seen[x].held)}


def _differs(a: Tensor, b: Tensor) -> bool:
    """Whether an element differs by more than rounding, beside the largest."""
    if not a.numel():
        return False
    least = max(_SAME, 16 * torch.finfo(a.dtype).eps)
    return is_any((a - b).abs().max() > least * a.abs().max().maximum(b.abs().max()))
