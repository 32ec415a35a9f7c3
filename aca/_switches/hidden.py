"""Jumps that no operation of the catalogue has shown, found from the steps.

A jump that moves with the state, or with anything learned, adds a term to the gradient. If it was
not located then that term is lost, and so the solve raises. A kink is a jump of the field's
derivative, and does the same to a second derivative. A transition that is only steep is solved
again at a tighter tolerance.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from aca._errors import OptionError
from aca._field.trial import TrialEvaluator
from aca._options import changed
from aca._problem.defaults import RTOL_PER_EPS
from aca._problem.problem import Chord, Problem, StepChooser, StepExaminer
from aca._stepping.bisection import Function, Jump, Point, holds_transition, search_chord
from aca._switches.chord import FieldOnChord
from aca._switches.holding import Site
from aca._switches.tracing import Trace, trace_call
from aca._torch.host import is_any, to_host
from aca._torch.transforms import derivative_levels, is_differentiated
from aca.solvers.algebra import select
from aca.solvers.control import LEFT_OF_JUMP

_TIGHTER = 100
_TIGHTEST = 1e-12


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
    return problem.asks_for_accuracy and problem.rtol > 2 * _tightest(problem)


def _tightest(problem: Problem) -> float:
    return max(RTOL_PER_EPS * problem.field.traits.eps, _TIGHTEST)


class Examiner(StepExaminer):
    """`users` is the problem as the user gave it. Those of the methods may be rewritings of it."""

    def __init__(self, users: Problem) -> None:
        self._users = users.field
        self._hooks = changed(users.options, "on_jump", "on_event", "callback")
        """Each may send the field into another branch, unless the solve is compiled."""
        self._has_users_jumps = False
        """Whether the user has taken over the gradient of a jump. The solve's gradient is then not
        the ODE's own anyway, and a quantiser would take dozens of calls to excuse in every step."""

    def step_chooser(self, problem: Problem) -> StepChooser | None:
        """A later call may take a branch with a sign of a jump, so this has some calls watched."""
        users = self._users
        if problem.examines_every_step():
            return lambda: True
        if problem.gradient_control is None or not problem.examines_steps:
            return None
        hooks = [] if problem.options.compile else self._hooks
        reads_values = users.traits.reads_into_python and not users.traits.runs_compiled
        if not problem.any_rank(reads_values or bool(hooks)):
            return None
        if problem.has_switches:  # whose calls are made on another `Field`, which is not watched
            return lambda: True

        users.looks_again_after = hooks

        def has_shown_sign() -> bool:
            has_sign = problem.any_rank(users.traits.may_hide_jump)
            if not has_sign and (reads_values or "callback" in hooks):
                users.look_again()
            return has_sign

        return has_shown_sign

    def refuse_jump(
        self, problem: Problem, chord: Chord, *, is_rough: bool, is_recorded: bool
    ) -> None:
        if is_rough and chord.first_slope and problem.field.traits.reads_into_python:
            FieldOnChord(problem, chord).refuse_memory(list(chord.first_slope))
        if problem.gradient_control is None or not (is_recorded or is_differentiated(chord.z1)):
            return
        if not self._has_users_jumps:
            self._refuse_in_slope(FieldOnChord(problem, chord), is_rough)
        if derivative_levels() > 1 and (kink := self.find_kink(problem, chord)):
            raise OptionError(kink)

    def _refuse_in_slope(self, step: FieldOnChord, is_rough: bool) -> None:
        jump, narrow = step.search(step.start, step.end)
        if jump is None:
            if (is_rough or narrow) and step.problem.asks_for_accuracy:
                self._refuse_steep(step, is_rough, narrow)
            return
        found = self._judge(step, step.slope, jump)
        if found is None:
            return
        if step.has_surrogate(jump):
            self._has_users_jumps = True
            return
        # A very steep transition looks like a jump until the search goes on between its sides.
        if _can_tighten(step.problem) and step.search(jump.before, jump.after).jump is None:
            raise TooSteep
        raise found

    def find_kink(self, problem: Problem, chord: Chord) -> str | None:
        step = FieldOnChord(problem, chord)
        jump = search_chord(problem, step.derivative, step.start, step.end).jump
        if jump is None or step.is_lost_in_rounding(jump):
            return None
        if (found := self._judge(step, step.derivative, jump)) is None:
            return None
        return (
            f"func has a kink near t={found.t:.6g}, as relu, abs, clamp and minimum have, and a "
            "second derivative would lack the term from the time of that kink. Smooth it, as "
            "softplus does for relu. Or pass switches=False for the derivative without that term."
        )

    def _refuse_steep(
        self, step: FieldOnChord, is_rough: bool, narrow: list[tuple[Point, Point]]
    ) -> None:
        """Raise if the tolerance is too loose for a continuous transition in the step."""
        # A tolerance that the user has given is tightened only if a whole transition is lost.
        is_doubtful = is_rough and step.problem.has_default_rtol
        if is_doubtful and _can_tighten(step.problem) and step.is_too_steep():
            raise TooSteep
        for start, end in narrow or [(step.start, step.end)]:
            if not self._has_users_jumps:
                self._refuse_transition(step, start, end)

    def _refuse_transition(self, step: FieldOnChord, start: Point, end: Point) -> None:
        """Raise if all of a transition lies between these points."""
        problem = step.problem
        *z1, t1 = end
        *_, t0 = start
        is_found = holds_transition(problem, step.slope, start, [*z1, t0], step.noise)
        if not problem.any_rank(is_any(is_found)):
            return
        if step.has_surrogate(Jump(is_found, start, end, step.slope(start), step.slope(end))):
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

    def _judge(self, step: FieldOnChord, function: Function, jump: Jump) -> HiddenJump | None:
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
