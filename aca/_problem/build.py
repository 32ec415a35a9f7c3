"""From a call to a problem, for the loop that can solve it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError, StepLimitError, bad_value, warn
from aca._field.field import Call, Field
from aca._field.state import Layout, flatten
from aca._options import (
    FORMAT_1_TOLERANCES,
    TIME_OPTIONS,
    Gradient,
    Options,
    changed,
    is_adaptive,
    method_name,
    refuse_for_batched_loop,
    stepper_for,
)
from aca._problem.problem import BatchedProblem, Problem, ScalarProblem, build_gradient_control
from aca._problem.time_reader import has_too_many, is_one_time
from aca._problem.timelines import build_batched_timeline, build_scalar_timeline
from aca._problem.tolerances import batched_norm, build_tolerance, typical_rtol
from aca._problem.tracing import (
    needs_loop_in_graph,
    refuse_bad_constant_times,
    refuse_unexportable,
    refuse_unfaithful_trace,
    warn_of_onnx_precision,
)
from aca._stats import Stats
from aca._torch.host import is_vmapped
from aca._torch.transforms import transforms_active, vmap_active
from aca.solvers.control import StepLimits
from aca.solvers.rosenbrock import Rosenbrock

_MOST_TIMES_READ_UNCHECKED = 100_000
_STEP_CONTROL = ("rtol", "atol", "norm", "safety", "min_step", "max_step")


def build_problem(
    func: Callable[..., Any], z0: Any, options: Options, default_gradient: Gradient = "aca"
) -> ScalarProblem | BatchedProblem:
    if not callable(func):
        raise bad_value("func", func, "callable as func(t, z)")
    problem_for = partial(_build, func, z0, options, default_gradient)
    if torch.jit.is_tracing():
        refuse_unfaithful_trace(options)
    if torch.compiler.is_exporting():
        refuse_unexportable(options)
        warn_of_onnx_precision(layout := Layout(z0))
        if is_batched_loop := needs_loop_in_graph(options):
            refuse_bad_constant_times(options, layout)
        return problem_for(is_batched_loop=is_batched_loop)
    if changed(options, "per_sample", "on_jump", "on_event"):
        return problem_for(is_batched_loop=True)
    if not vmap_active():
        # Only the batched loop has a compiled form of "rodas5p".
        is_rosenbrock = isinstance(stepper_for(options.method), Rosenbrock)
        return problem_for(
            is_batched_loop=is_rosenbrock and bool(options.compile) and not options.process_group
        )
    # The scalar loop serves if all calls of `vmap` take the same steps.
    if not _any_vmapped([getattr(options, name) for name in (*TIME_OPTIONS, "rtol", "atol")]):
        problem = problem_for(is_batched_loop=False)
        if not _steps_may_differ(problem):
            return problem
    refuse_for_batched_loop(options, stepper_for(options.method), "vmap")
    return problem_for(is_batched_loop=True)


def _steps_may_differ(problem: ScalarProblem) -> bool:
    """This costs an evaluation, since `func` may capture what `vmap` maps over."""
    field, options = problem.field, problem.options
    if problem.tolerance is None and options.event is None:
        return False
    if _any_vmapped([problem.z0, options.mass]):
        return True
    calls: list[Any] = [(field.call.func, field.call.args)]
    if options.event is not None:
        calls.append((options.event, ()))
    if (norm := options.norm) is not None and problem.tolerance is not None:
        calls.append((lambda _, z: norm(z), ()))
    t = problem.timeline.first_time()
    return any(
        _any_vmapped(function(field.time(t), field.layout.present_copy(problem.z0), *args))
        for function, args in calls
    )


def _any_vmapped(nest: Any) -> bool:
    return any(isinstance(x, Tensor) and is_vmapped(x) for x in flatten(nest))


def _build(
    func: Callable[..., Any],
    z0: Any,
    options: Options,
    default_gradient: Gradient,
    is_batched_loop: bool,
) -> Any:
    layout, stepper = Layout(z0), stepper_for(options.method)
    if options.per_sample:
        _check_batch(layout)
    _refuse_too_many_stops(options)
    field = Field(Call(func, tuple(options.args)), layout, int(options.neval_max))
    members = layout.promote(list(map(_packed, flatten(z0))))
    adaptive = is_adaptive(options)
    tolerance = build_tolerance(options, layout, is_batched=is_batched_loop) if adaptive else None
    if not adaptive:
        _check_fixed_steps(options, layout)
    is_controlled = adaptive and not torch.compiler.is_exporting()
    control = build_gradient_control(options, layout) if is_controlled else None
    needs_adjoint = changed(options, "checkpoints", "memory_budget")
    gradient = options.gradient or ("aca" if needs_adjoint else default_gradient)
    if gradient == "backprop" and control is not None and torch.is_grad_enabled():
        members = [x.clone() for x in members]  # the caller may write into z0, as in `x += ...`
    limits = StepLimits(float(options.safety), float(options.min_step), float(options.max_step))
    rtol = typical_rtol(options, layout) if adaptive else 0.0
    parts = field, members, stepper, tolerance, limits, gradient, control, options, rtol
    problem: ScalarProblem | BatchedProblem
    if is_batched_loop:
        others = changed(options, "event", "on_jump", "on_event")
        field.call.others = {name: getattr(options, name) for name in others}
        times = build_batched_timeline(options, layout, adaptive=adaptive)
        problem = BatchedProblem(*parts, times, has_default_rtol=options.rtol is None)
    else:
        timeline = build_scalar_timeline(options, layout, adaptive=adaptive)
        problem = ScalarProblem(*parts, timeline, has_default_rtol=options.rtol is None)
    field.watches_next_call = adaptive or bool(options.switches) or _has_doubtful_times(problem)
    if math.isfinite(problem.extent.end) or options.event is not None:
        return problem
    if not adaptive:
        raise OptionError("A steady state needs adaptive steps, so leave out grid.")
    assert isinstance(stepper, Rosenbrock)  # the times have checked this
    problem = replace(problem, settles=True, stepper=replace(stepper, settles=True))
    return (
        for_batched_loop(problem, "a steady state")
        if isinstance(problem, ScalarProblem)
        else problem
    )


def _has_doubtful_times(problem: Problem) -> bool:
    """Whether the times are safe only if the field does not read `t`, or reads it with care."""
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return not is_traced and (problem.steps_have_grad or problem.has_coarse_time)


def _packed(member: Tensor) -> Tensor:
    """A slice gets the strides of the later states, so that every call of the field sees those."""
    if transforms_active() or torch.compiler.is_exporting() or member.is_contiguous():
        return member
    return member if member.is_contiguous(memory_format=torch.channels_last) else member.clone()


def _check_batch(layout: Layout) -> None:
    if not all(shape and shape[0] == layout.shapes[0][0] for shape in layout.shapes):
        raise OptionError(
            "With per_sample, every member of z0 needs the batch as its first axis, but z0 is "
            f"{layout}."
        )


def _refuse_too_many_stops(options: Options) -> None:
    """Reading millions of times takes long, so count them first."""
    if options.event is not None or options.callback is not None or torch.compiler.is_exporting():
        return
    for name in changed(options, "grid", "step_t", "jump_t"):
        times = getattr(options, name)
        count = 1 if has_too_many(times) or is_one_time(times) else len(times)
        if count > max(options.neval_max, _MOST_TIMES_READ_UNCHECKED):
            message = (
                f"{name} has {count:,} times, which need more than neval_max={options.neval_max} "
                "evaluations. Give fewer, or raise neval_max."
            )
            raise StepLimitError(message, math.nan, math.nan, Stats())


def _check_fixed_steps(options: Options, layout: Layout) -> None:
    method = method_name(options)
    if options.h is None and options.grid is None:
        raise OptionError(f"{method} takes fixed steps, so it needs h or grid.")
    # Dictionaries written for torch_ACA, and files of format 1, hold these whatever the method.
    usual = [
        k for k, x in vars(options).items() if type(x) is float and x == FORMAT_1_TOLERANCES.get(k)
    ]
    if unused := [name for name in changed(options, *_STEP_CONTROL) if name not in usual]:
        build_tolerance(replace(options, process_group=None), layout)  # bad values are still errors
        cause = method if options.grid is None else "grid"
        warn(f"Steps are fixed with {cause}, so these have no effect: {', '.join(unused)}.")


def for_batched_loop(problem: ScalarProblem, cause: str) -> BatchedProblem:
    """The same problem, for the other loop. `cause` names what needs that."""
    options, layout, tolerance = problem.options, problem.field.layout, problem.tolerance
    refuse_for_batched_loop(options, problem.stepper, cause)
    parts = {x.name: getattr(problem, x.name) for x in fields(Problem)}
    parts["timeline"] = build_batched_timeline(
        options, layout, adaptive=tolerance is not None, knots=problem.knots
    )
    parts["tolerance"] = tolerance and replace(tolerance, norm=batched_norm(options, layout))
    problem.field.call.others = {} if options.event is None else {"event": options.event}
    return BatchedProblem(**parts)
