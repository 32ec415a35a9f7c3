"""A call, checked and flattened: all that the forward loop needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from aca._errors import OptionError, warn
from aca._problem.field import Call, Field
from aca._problem.options import Options, bad_value, changed, stepper_for
from aca._problem.span import build_timeline
from aca._problem.state import Layout, flatten
from aca._problem.timeline import Timeline
from aca._problem.tolerances import build_tolerance
from aca._stats import Stats
from aca.solvers.combine import State
from aca.solvers.control import StepLimits
from aca.solvers.stepper import RungeKutta
from aca.solvers.tolerance import Tolerance

_STEP_CONTROL = ("rtol", "atol", "norm", "safety", "min_step", "max_step")


@dataclass(frozen=True)
class Habits:
    """How an entry point differs from `solve`, in ways that no option offers."""

    default_gradient: str = "aca"
    limits: StepLimits = StepLimits()  # noqa: RUF009 - frozen, so safe to share
    jumps_everywhere: bool = False
    outputs_follow_steps: bool = False
    loose_shapes: bool = False
    """Whether the field may return what reshapes or broadcasts to the state."""
    before_attempt: Callable[[float, float, Any], object] | None = None
    gradients_for: tuple[Tensor, ...] | None = None
    """If given, the only tensors of the field to get gradients."""


@dataclass(frozen=True)
class Problem:
    field: Field
    z0: State
    timeline: Timeline
    stepper: RungeKutta
    tolerance: Tolerance | None
    """None where the steps are fixed."""
    options: Options
    habits: Habits
    stats: Stats

    @property
    def interpolates(self) -> bool:
        """Whether anything may be read from between the ends of a step."""
        timeline = self.timeline
        between = any(output.value not in timeline.sources for output in timeline.outputs or ())
        return between or self.options.dense_output or self.options.event is not None

    @property
    def limits(self) -> StepLimits:
        given = {name: float(getattr(self.options, name)) for name in _STEP_CONTROL[3:]}
        return replace(self.habits.limits, **given)  # type: ignore[arg-type]


def build_problem(func: Callable[..., Any], z0: Any, options: Options, habits: Habits) -> Problem:
    if not callable(func):
        raise bad_value("func", func, "callable as func(t, z)")
    layout = Layout(z0)
    stepper = stepper_for(options.method)
    adaptive = stepper.error_order is not None and options.grid is None
    tolerance = build_tolerance(options, layout) if adaptive else None
    if not adaptive:
        _check_fixed_steps(options, layout)
    timeline = build_timeline(options, layout, adaptive=adaptive)
    if habits.jumps_everywhere or habits.outputs_follow_steps:
        timeline = replace(
            timeline,
            jumps_everywhere=habits.jumps_everywhere,
            outputs_follow_steps=habits.outputs_follow_steps,
        )
    field = Field(
        Call(func, tuple(options.args)), layout, int(options.neval_max), habits.loose_shapes
    )
    stats = Stats(
        step_times=[timeline.start],
        gradient=_gradient_mode(options, habits),
        checkpoints=None if options.checkpoints is None else int(options.checkpoints),
    )
    members = layout.promote(flatten(z0))
    return Problem(field, members, timeline, stepper, tolerance, options, habits, stats)


def _gradient_mode(options: Options, habits: Habits) -> str:
    limits_memory = options.checkpoints is not None or options.memory_budget is not None
    return options.gradient or ("aca" if limits_memory else habits.default_gradient)


def _check_fixed_steps(options: Options, layout: Layout) -> None:
    method = f"method={options.method!r}" if isinstance(options.method, str) else "this method"
    if options.h is None and options.grid is None:
        raise OptionError(f"{method} takes fixed steps, so it needs h or grid.")
    if unused := changed(options, *_STEP_CONTROL):
        build_tolerance(replace(options, process_group=None), layout)  # bad values are still errors
        cause = method if options.grid is None else "grid"
        warn(f"Steps are fixed with {cause}, so these have no effect: {', '.join(unused)}.")
