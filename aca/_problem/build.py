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
from aca._field.state import Layout, Nest, flatten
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
    func: Callable[..., Nest], z0: Nest, options: Options, default_gradient: Gradient = "aca"
) -> ScalarProblem | BatchedProblem:
    """Check the call, and choose between the scalar loop and the batched one."""
    if not callable(func):
        raise bad_value("func", func, "callable as func(t, z)")
    problem_for = partial(_build, func, z0, options, default_gradient)
    if torch.jit.is_tracing():
        refuse_unfaithful_trace(options)
    if torch.compiler.is_exporting():
        refuse_unexportable(options)
        layout = Layout(z0)
        warn_of_onnx_precision(layout)
        is_batched_loop = needs_loop_in_graph(options)
        if is_batched_loop:
            refuse_bad_constant_times(options, layout)
        return problem_for(is_batched_loop=is_batched_loop)
    if changed(options, "per_sample", "on_jump", "on_event"):
        return problem_for(is_batched_loop=True)
    if vmap_active():
        # The scalar loop serves if all calls of `vmap` take the same steps.
        step_settings = [getattr(options, name) for name in (*TIME_OPTIONS, "rtol", "atol")]
        if not _any_vmapped(step_settings):
            problem = problem_for(is_batched_loop=False)
            if not _steps_may_differ(problem):
                return problem
        refuse_for_batched_loop(options, stepper_for(options.method), "vmap")
        return problem_for(is_batched_loop=True)
    if options.compile and not options.process_group:
        # Only the batched loop has a compiled form of "rodas5p".
        return problem_for(is_batched_loop=isinstance(stepper_for(options.method), Rosenbrock))
    return problem_for(is_batched_loop=False)


def _build(
    func: Callable[..., Nest],
    z0: Nest,
    options: Options,
    default_gradient: Gradient,
    is_batched_loop: bool,
) -> ScalarProblem | BatchedProblem:
    layout = Layout(z0)
    stepper = stepper_for(options.method)
    if options.per_sample:
        _check_batch(layout)
    _refuse_too_many_stops(options)
    field = Field(Call(func, tuple(options.args)), layout, int(options.neval_max))
    members = layout.promote(list(map(_packed, flatten(z0))))

    adaptive = is_adaptive(options)
    tolerance = None
    control = None
    if adaptive:
        tolerance = build_tolerance(options, layout, is_batched=is_batched_loop)
        if not torch.compiler.is_exporting():
            control = build_gradient_control(options, layout)
    else:
        _check_fixed_steps(options, layout)

    if options.checkpoints is not None or options.memory_budget is not None:
        default_gradient = "aca"
    gradient = options.gradient or default_gradient
    if gradient == "backprop" and control is not None and torch.is_grad_enabled():
        members = [x.clone() for x in members]  # the caller may write into z0, as in `x += ...`

    limits = StepLimits(float(options.safety), float(options.min_step), float(options.max_step))
    settings: dict[str, Any] = {
        "field": field,
        "z0": members,
        "stepper": stepper,
        "tolerance": tolerance,
        "limits": limits,
        "gradient": gradient,
        "gradient_control": control,
        "options": options,
        "rtol": typical_rtol(options, layout) if adaptive else 0.0,
        "has_default_rtol": options.rtol is None,
    }
    problem: ScalarProblem | BatchedProblem
    field.call.others = other_functions(options, is_batched_loop)
    if is_batched_loop:
        batched_timeline = build_batched_timeline(options, layout, adaptive=adaptive)
        problem = BatchedProblem(timeline=batched_timeline, **settings)
    else:
        scalar_timeline = build_scalar_timeline(options, layout, adaptive=adaptive)
        problem = ScalarProblem(timeline=scalar_timeline, **settings)

    field.watches_next_call = adaptive or bool(options.switches) or _has_doubtful_times(problem)
    if math.isfinite(problem.timeline.extent.end) or options.event is not None:
        return problem
    return _for_steady_state(problem)


def other_functions(options: Options, is_batched_loop: bool) -> dict[str, Callable[..., Any]]:
    """The options that are recorded and replayed as the field is. See `Call.others`."""
    names = ["event", "on_jump", "on_event"] if is_batched_loop else []
    if options.t_eval is not None:  # else the readout is called once, after the solve
        names.append("readout")
    return {name: getattr(options, name) for name in changed(options, *names)}


def _for_steady_state(problem: ScalarProblem | BatchedProblem) -> BatchedProblem:
    """Without an event, an end at infinity asks for the steady state."""
    if problem.tolerance is None:
        raise OptionError("A steady state needs adaptive steps, so leave out grid.")
    assert isinstance(problem.stepper, Rosenbrock)  # `read_span` has refused the other methods
    problem = replace(problem, settles=True, stepper=replace(problem.stepper, settles=True))
    if isinstance(problem, ScalarProblem):
        return for_batched_loop(problem, "a steady state")
    return problem


def for_batched_loop(problem: ScalarProblem, cause: str) -> BatchedProblem:
    """The same problem, for the batched loop. `cause` names the feature that needs that loop."""
    options = problem.options
    layout = problem.field.layout
    tolerance = problem.tolerance
    refuse_for_batched_loop(options, problem.stepper, cause)
    settings = {x.name: getattr(problem, x.name) for x in fields(Problem)}
    settings["timeline"] = build_batched_timeline(
        options, layout, adaptive=tolerance is not None, knots=problem.knots
    )
    if tolerance is not None:
        settings["tolerance"] = replace(tolerance, norm=batched_norm(options, layout))
    problem.field.call.others = other_functions(options, is_batched_loop=True)
    return BatchedProblem(**settings)


def _steps_may_differ(problem: Problem) -> bool:
    """Whether the calls of a `vmap` may need different steps.

    This costs an evaluation, since `func`, `event` or `norm` may capture a mapped tensor.
    """
    field = problem.field
    options = problem.options
    if problem.tolerance is None and options.event is None:
        return False
    if _any_vmapped([problem.z0, options.mass]):
        return True
    t = problem.timeline.first_time()

    def gives_mapped(function: Callable[..., object], *args: object) -> bool:
        return _any_vmapped(function(field.time(t), field.layout.present_copy(problem.z0), *args))

    if gives_mapped(field.call.func, *field.call.args):
        return True
    if options.event is not None and gives_mapped(options.event):
        return True
    norm = options.norm
    if norm is None or problem.tolerance is None:
        return False
    return gives_mapped(lambda _, z: norm(z))


def _any_vmapped(nest: Nest) -> bool:
    return any(isinstance(x, Tensor) and is_vmapped(x) for x in flatten(nest))


def _has_doubtful_times(problem: Problem) -> bool:
    """Whether the times are safe only if the field does not read `t`, or reads it with care."""
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return not is_traced and (problem.steps_have_grad or problem.has_coarse_time)


def _packed(member: Tensor) -> Tensor:
    """A slice gets the strides of the later states, so that every call of the field sees those."""
    if transforms_active() or torch.compiler.is_exporting() or member.is_contiguous():
        return member
    if member.is_contiguous(memory_format=torch.channels_last):
        return member
    return member.clone()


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
        if has_too_many(times) or is_one_time(times):
            continue  # `TimeReader` refuses too many times, with a message of its own
        count = len(times)
        if count > max(options.neval_max, _MOST_TIMES_READ_UNCHECKED):
            message = (
                f"{name} has {count:,} times, which need more than neval_max={options.neval_max} "
                "evaluations. Give fewer, or raise neval_max."
            )
            raise StepLimitError(message, math.nan, math.nan, Stats())


def _check_fixed_steps(options: Options, layout: Layout) -> None:
    """Raise if nothing sets the steps, and warn of options that only adaptive steps use."""
    if options.h is None and options.grid is None:
        raise OptionError(f"{method_name(options)} takes fixed steps, so it needs h or grid.")
    # Dictionaries written for torch_ACA, and files of format 1, hold the old default tolerances
    # whatever the method. Those get no warning.
    unused = []
    for name in changed(options, *_STEP_CONTROL):
        value = getattr(options, name)
        is_old_default = type(value) is float and value == FORMAT_1_TOLERANCES.get(name)
        if not is_old_default:
            unused.append(name)
    if unused:
        build_tolerance(replace(options, process_group=None), layout)  # bad values are still errors
        cause = method_name(options) if options.grid is None else "grid"
        warn(f"Steps are fixed with {cause}, so these have no effect: {', '.join(unused)}.")
