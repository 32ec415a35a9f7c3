"""One evaluation of the field at a point near the start that has nothing special about it.

The start itself often has: its elements are round numbers, and symmetry makes terms cancel.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from torch import Tensor

from aca._field.field import Field
from aca._field.jump_signs import JumpSigns
from aca._field.reach import Captured
from aca._field.state import flatten
from aca._field.trial import TrialEvaluator
from aca._field.watchers import Arguments, DispatchWatcher, Keywords
from aca._problem.problem import Problem
from aca._torch.autograd import Operator
from aca._torch.host import is_any
from aca._torch.transforms import running_eagerly
from aca.solvers.algebra import State, noise_like, spread
from aca.solvers.stepper import Invoke

LATER = 0.382
"""The share of the span at which the point lies. No round time or period falls there."""
_MOVED = 0.1  # the most by which an element is changed, as a share of itself
_STARTED = 1e-3  # the share of the span over which an element follows its slope, so that zeros move


class GenericPoint:
    """`first_slope` is the field's at the start. The evaluation is made only if it is needed."""

    def __init__(self, problem: Problem, first_slope: State) -> None:
        self._problem = problem
        self._first_slope = first_slope
        self._reads_time = False

    @cached_property
    def z(self) -> State:
        problem = self._problem
        span = problem.timeline.direction * problem.finite_span()
        z = []
        for x, rate, noise in zip(
            problem.z0, self._first_slope, noise_like(problem.z0), strict=True
        ):
            started = spread(_STARTED * span, x).to(x.dtype.to_real()) * rate
            z.append(x.detach() * (1 + _MOVED * noise.real.sin()) + started)
        return z

    @cached_property
    def slope(self) -> State | None:
        return self.slope_at(self.z)

    def slope_at(
        self, z: State, share: float = LATER, invoke: Invoke | None = None
    ) -> State | None:
        """At that share of the span. None if the field refuses a point that it may never reach."""
        problem = self._problem
        timeline = problem.timeline
        span = timeline.direction * problem.finite_span()
        t = problem.field.time(timeline.first_time()).detach() + share * span
        trial = TrialEvaluator(problem.field)
        with trial.generators_preserved(), suppress(Exception):
            return trial.evaluate(t, z, invoke or self._invoke)
        return None

    def look_for_clock(self) -> None:
        """Add to the field's traits whether it can tell the time, although no call showed that."""
        pairs = zip(self._first_slope, self.slope or (), strict=False)
        has_clock = any(is_any((first == later) & (first != 0)) for first, later in pairs)
        field = self._problem.field
        field.traits = field.traits._replace(has_clock=self._problem.any_rank(has_clock))
        if self._reads_time:
            field.traits = field.traits._replace(reads_time=True, cuts_time=True)

    def look_into_unwatched_code(self) -> None:
        """Add to the field's traits any `JumpSigns` in code that the first call could not watch."""
        field = self._problem.field
        is_due = not field.traits.may_hide_jump and _runs_unwatched_code(field)
        if not self._problem.any_rank(is_due):
            return

        def invoke(t: Tensor, z: State) -> State:
            signs = JumpSigns(t, z)
            with running_eagerly(), DispatchWatcher(signs.dispatch):
                slope = field.invoke(t, z)
            field.note_signs(signs)
            return slope

        self.slope_at(self.z, invoke=invoke)

    def _invoke(self, t: Tensor, z: State) -> State:
        """TorchScript reads `t` where only the dispatcher sees it."""

        def note(op: Operator, args: Arguments, kwargs: Keywords) -> object:
            self._reads_time |= any(x is t for x in flatten(list(args)))
            return op(*args, **kwargs)

        with DispatchWatcher(note, sees_compiled=False):
            return self._problem.field.invoke(t, z)


def _runs_unwatched_code(field: Field) -> bool:
    """Such as TorchScript, `torch.compile` or an extension in C++."""
    traits = field.traits
    if traits.runs_compiled or field.reaches_script:
        return True
    strangers = traits.strangers - field.reached_tensors
    # The route without a tape makes no search of its own.
    return bool(strangers) and not strangers <= Captured(field.call).tensors.keys()
