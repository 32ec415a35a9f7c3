"""A call, checked and flattened."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from aca._errors import Interrupted, OptionError, StepLimitError, warn
from aca._problem.field import Call, Field
from aca._problem.gradient_control import GradientControl, build_gradient_control
from aca._problem.options import Gradient, Options, bad_value, changed, stepper_for
from aca._problem.span import build_timeline
from aca._problem.state import Layout, flatten
from aca._problem.stiff import fit_stepper
from aca._problem.timeline import Timeline
from aca._problem.times import as_float
from aca._problem.tolerances import build_tolerance
from aca.solvers.combine import State
from aca.solvers.control import (
    AdaptiveController,
    Controller,
    GridController,
    StepLimits,
    initial_step,
)
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Stepper, VectorField
from aca.solvers.tolerance import Tolerance

_STEP_CONTROL = ("rtol", "atol", "norm", "safety", "min_step", "max_step")
_BRIEF_SOLVE = 1000  # evaluations; a shorter solve runs into its limit, and shows how far it got
_MOST_STEPS = 999_000_000  # whatever `neval_max` is: `stats.step_times` alone would fill 32 GB


@dataclass(frozen=True)
class BaseProblem(ABC):
    """What to solve and by which method, apart from the times. How to run it is not said here."""

    field: Field
    z0: State
    stepper: Stepper
    tolerance: Tolerance | None
    """None where the steps are fixed."""
    limits: StepLimits
    gradient: Gradient
    control: GradientControl | None
    """None where the steps are fixed, or the user has turned it off."""
    options: Options

    @property
    def may_refine(self) -> bool:
        """Whether the adjoint's backward pass may take a step as substeps."""
        return self.control is not None and not self.stepper.carried_states

    @property
    @abstractmethod
    def interpolates(self) -> bool:
        """Whether anything may be read from between the ends of a step."""

    @property
    @abstractmethod
    def scales_stages(self) -> bool:
        """Whether a replayed step holds each stage a second time, times a tensor h."""

    @property
    @abstractmethod
    def copied_outputs(self) -> int:
        """How many outputs the backward pass may compute again, or hold in another dtype."""

    @abstractmethod
    def count_steps(self) -> int | None:
        """The number of steps, if it is known before they are taken."""


@dataclass(frozen=True)
class Problem(BaseProblem):
    """A problem whose times are floats."""

    timeline: Timeline

    @property
    def interpolates(self) -> bool:
        timeline = self.timeline
        between = any(output.value not in timeline.sources for output in timeline.outputs or ())
        return between or self.options.dense_output or self.options.event is not None

    @property
    def scales_stages(self) -> bool:
        return self.timeline.shift is not None

    @property
    def copied_outputs(self) -> int:
        copies = self.timeline.shift is not None or self.field.layout.is_promoted
        return len(self.timeline.outputs or ()) if copies else 0

    def count_steps(self) -> int | None:
        if self.tolerance is not None or self.options.event is not None:
            return None
        most = min(int(self.options.neval_max), _MOST_STEPS)
        return sum(1 for _ in islice(self.timeline.fixed_steps(), most))

    def refuse_too_many_steps(self) -> None:
        """Raise now if even the longest steps allowed would run into the step limit."""
        timeline, options, stepper = self.timeline, self.options, self.stepper
        if options.event is not None or timeline.start == timeline.end:
            return
        h = self.limits.max_step if self.tolerance else math.inf
        h = timeline.spacing.value if timeline.spacing else h
        longest = h + 8 * math.ulp(max(abs(timeline.start), abs(timeline.end)))
        steps = max(len(timeline.stops), abs(timeline.end / longest - timeline.start / longest) - 1)
        cost = 1
        if isinstance(stepper, RungeKutta):
            cost = stepper.stage_count - stepper.carried_states
        # A callback may end the solve early, by raising.
        if steps * cost > max(self.field.limit, _BRIEF_SOLVE) and options.callback is None:
            reason = f"it needs more than neval_max={self.field.limit} evaluations"
            advice = "Take longer steps, or raise neval_max."
        elif steps > _MOST_STEPS:
            reason, advice = "it needs more memory than a solve may take", "Take longer steps."
        else:
            return
        source = "the step size" if timeline.spacing else "max_step"
        source = "the given step times" if steps == len(timeline.stops) else source
        cause = Interrupted(
            StepLimitError, f"{reason}, for about {steps + 1:.2g} steps set by {source}", advice
        )
        cause.h = min(h, abs(timeline.stops[0] - timeline.start))
        raise cause

    def controller(self, field: VectorField, slope: State) -> Controller:
        """A controller for one solve. Guessing the first step costs one evaluation of `field`."""
        timeline, order = self.timeline, self.stepper.error_order
        if self.tolerance is None or order is None:
            return GridController(timeline.fixed_steps())
        if self.options.h is not None:
            h = abs(as_float(self.options.h))
        else:
            t0, room = as_float(timeline.first_time()), timeline.stops[0] - timeline.start
            h = initial_step(field, t0, room, self.z0, slope, self.tolerance, order)
        return AdaptiveController(h, order, timeline.stops, self.limits)


def build_problem(
    func: Callable[..., Any], z0: Any, options: Options, default_gradient: Gradient = "aca"
) -> Problem:
    if not callable(func):
        raise bad_value("func", func, "callable as func(t, z)")
    layout = Layout(z0)
    stepper = stepper_for(options.method)
    adaptive = stepper.error_order is not None and options.grid is None
    tolerance = build_tolerance(options, layout) if adaptive else None
    if not adaptive:
        _check_fixed_steps(options, layout)
    control = build_gradient_control(options, layout) if adaptive else None
    needs_adjoint = bool(
        changed(options, "checkpoints", "memory_budget") or (control and control.every_step)
    )
    field = Field(Call(func, tuple(options.args)), layout, int(options.neval_max))
    members, timeline = (
        layout.promote(flatten(z0)),
        build_timeline(options, layout, adaptive=adaptive),
    )
    return Problem(
        field=field,
        z0=members,
        timeline=timeline,
        stepper=fit_stepper(stepper, field, members, timeline, options),
        tolerance=tolerance,
        limits=StepLimits(float(options.safety), float(options.min_step), float(options.max_step)),
        gradient=options.gradient or ("aca" if needs_adjoint else default_gradient),
        control=control,
        options=options,
    )


def _check_fixed_steps(options: Options, layout: Layout) -> None:
    method = f"method={options.method!r}" if isinstance(options.method, str) else "this method"
    if options.h is None and options.grid is None:
        raise OptionError(f"{method} takes fixed steps, so it needs h or grid.")
    if unused := changed(options, *_STEP_CONTROL):
        build_tolerance(replace(options, process_group=None), layout)  # bad values are still errors
        cause = method if options.grid is None else "grid"
        warn(f"Steps are fixed with {cause}, so these have no effect: {', '.join(unused)}.")
