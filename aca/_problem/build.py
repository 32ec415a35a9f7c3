"""From a call to a problem, for the loop that can solve it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aca._errors import OptionError, bad_value, warn
from aca._problem.field import Call, Field
from aca._problem.gradient_control import build_gradient_control
from aca._problem.options import Gradient, Options, changed, stepper_for
from aca._problem.problem import Problem, TurnProblem
from aca._problem.sample_span import build_schedule
from aca._problem.span import build_timeline
from aca._problem.state import Layout, flatten
from aca._problem.stiff import fit_stepper
from aca._problem.tolerances import build_sample_tolerance, build_tolerance
from aca.solvers.control import StepLimits

_STEP_CONTROL = ("rtol", "atol", "norm", "safety", "min_step", "max_step")


def build_problem(
    func: Callable[..., Any], z0: Any, options: Options, default_gradient: Gradient = "aca"
) -> Problem | TurnProblem:
    if not callable(func):
        raise bad_value("func", func, "callable as func(t, z)")
    layout, stepper = Layout(z0), stepper_for(options.method)
    if options.per_sample:
        _check_batch(layout)
    field = Field(Call(func, tuple(options.args)), layout, int(options.neval_max))
    members = layout.promote(flatten(z0))
    adaptive = stepper.error_order is not None and options.grid is None
    has_turns = bool(changed(options, "per_sample", "on_jump", "on_event"))
    make_tolerance = build_sample_tolerance if has_turns else build_tolerance
    tolerance = make_tolerance(options, layout) if adaptive else None
    if not adaptive:
        _check_fixed_steps(options, layout)
    control = build_gradient_control(options, layout) if adaptive else None
    needs_adjoint = changed(options, "checkpoints", "memory_budget") or (
        control and control.every_step
    )
    gradient = options.gradient or ("aca" if needs_adjoint else default_gradient)
    limits = StepLimits(float(options.safety), float(options.min_step), float(options.max_step))

    kind: Any = TurnProblem if has_turns else Problem
    times: tuple[Any, ...]
    if has_turns:
        others = changed(options, "event", "on_jump", "on_event")
        field.call.others = {name: getattr(options, name) for name in others}
        times = build_schedule(options, layout, adaptive=adaptive)
    else:
        times = (build_timeline(options, layout, adaptive=adaptive),)
    problem = kind(field, members, stepper, tolerance, limits, gradient, control, options, *times)
    return fit_stepper(problem)


def _check_batch(layout: Layout) -> None:
    if not all(shape and shape[0] == layout.shapes[0][0] for shape in layout.shapes):
        raise OptionError(
            "With per_sample, every member of z0 needs the batch as its first axis, but z0 is "
            f"{layout}."
        )


def _check_fixed_steps(options: Options, layout: Layout) -> None:
    method = f"method={options.method!r}" if isinstance(options.method, str) else "this method"
    if options.h is None and options.grid is None:
        raise OptionError(f"{method} takes fixed steps, so it needs h or grid.")
    if unused := changed(options, *_STEP_CONTROL):
        build_tolerance(replace(options, process_group=None), layout)  # bad values are still errors
        cause = method if options.grid is None else "grid"
        warn(f"Steps are fixed with {cause}, so these have no effect: {', '.join(unused)}.")
