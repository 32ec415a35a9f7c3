"""One solve, from a posed problem to its Solution. Every public entry point comes through here."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.record import integrate_with_adjoint
from aca._errors import Interrupted, OptionError, ReplayError
from aca._forward.dense import Dense, moment_tensor, tangent_line, time_tensor
from aca._forward.events import Event
from aca._forward.integrate import Trajectory, integrate
from aca._forward.loop import Loop
from aca._problem.distributed import SharedNorm
from aca._problem.options import Options
from aca._problem.problem import Habits, Problem, build_problem
from aca._problem.state import Layout
from aca._problem.times import Moment, precise_dtype
from aca._solution import Evaluator, Solution
from aca._torch import is_vmap_error, transforms_active
from aca.solvers.combine import State
from aca.solvers.control import Stalled


def run(func: Callable[..., Any], z0: Any, options: Options, habits: Habits) -> Solution:
    problem = build_problem(func, z0, options, habits)
    loop = Loop(problem, problem.field)
    try:
        with _together(problem):
            solution = _solve(loop)
    except (Interrupted, Stalled) as cause:
        failure = loop.explain(cause)
    except RuntimeError as error:
        if problem.tolerance and transforms_active() and is_vmap_error(error):
            raise OptionError(_NO_ADAPTIVE_VMAP) from error
        raise
    else:
        if options.print_neval:
            print(f"Number of evaluations: {problem.field.count}")
        return solution
    finally:
        problem.stats.nfe_forward = problem.field.count
    # Raised out here so that its traceback holds no step, and no name holds it in a cycle.
    try:
        raise failure
    finally:
        del failure, loop, problem


def _together(problem: Problem) -> AbstractContextManager[None]:
    norm = problem.tolerance and problem.tolerance.norm
    return norm.failing_together() if isinstance(norm, SharedNorm) else nullcontext()


def _solve(loop: Loop) -> Solution:
    problem, timeline = loop.problem, loop.problem.timeline
    event = None if problem.options.event is None else Event(problem.options.event, problem.field)
    fires_at_start = event is not None and event.has_happened(timeline.start, problem.z0)
    if fires_at_start or timeline.start == timeline.end:
        return _stay_at_start(loop, fires_at_start)
    if _backpropagates(problem):
        problem.z0[:] = [_own_node(member) for member in problem.z0]
        return _assemble(problem, integrate(loop, event), event)
    return _assemble(problem, integrate_with_adjoint(loop, event), event)


def _backpropagates(problem: Problem) -> bool:
    """Whether the solve is left to autograd as it stands. Under `no_grad` that records nothing."""
    mode, compiles = problem.stats.gradient, problem.options.compile
    if not transforms_active():
        return not compiles and (mode == "backprop" or not torch.is_grad_enabled())
    if mode != "backprop" and torch.is_grad_enabled():
        raise ReplayError(
            f"gradient={mode!r} cannot run under torch.func transforms or forward-mode AD. "
            'Pass gradient="backprop", which can.'
        )
    if compiles:
        raise OptionError(
            "compile cannot be combined with torch.func transforms or forward-mode AD."
        )
    return True


def _own_node(member: Tensor) -> Tensor:
    """Keeps a field that differentiates with respect to z from seeing what else z0 led to."""
    return (
        member.view_as(member)
        if torch.is_grad_enabled() or transforms_active()
        else member.detach()
    )


def _assemble(problem: Problem, trajectory: Trajectory, event: Event | None) -> Solution:
    timeline, crossing = problem.timeline, trajectory.crossing
    dense = _dense(problem, trajectory.pieces) if trajectory.pieces else None
    values, end, event_t = trajectory.values, Moment(timeline.end, timeline.end_source), None
    if event is not None and crossing is not None and dense is not None:
        end, event_t = Moment(crossing.time), event.differentiable_time(crossing, dense)
        if timeline.outputs is None:
            values = dense.at_one(crossing.time, event_t)
    return _solution(problem, values, dense, end, event_t)


def _dense(problem: Problem, pieces: State) -> Dense:
    knots = problem.stats.step_times[-len(pieces[0]) - 1 :]
    knot_tensor = time_tensor([problem.timeline.with_grad(t) for t in knots], pieces[0].device)
    return Dense(knots, knot_tensor, pieces, problem.stepper.dense_weights)


def _stay_at_start(loop: Loop, fired: bool) -> Solution:
    """A solve that takes no step. The field matters only for the gradients of times."""
    problem, timeline, device = loop.problem, loop.problem.timeline, loop.problem.z0[0].device
    needs_slope = timeline.shift is not None or problem.options.dense_output
    if needs_slope:
        slope = problem.field(timeline.opening_time(), problem.z0)
    else:
        slope = [torch.zeros_like(member) for member in problem.z0]
    line = tangent_line(timeline, problem.z0, slope)
    end = Moment(timeline.start, timeline.sources[timeline.start] if fired else timeline.end_source)
    moments = (
        [end]
        if timeline.outputs is None
        else timeline.outputs[: timeline.outputs_until(timeline.start)]
    )
    values = line.at([t for t, _ in moments], moment_tensor(timeline, moments, device))
    if timeline.outputs is None:
        values = [member[0] for member in values]
    event_t = moment_tensor(timeline, [end], device)[0] if fired else None
    dense = line if fired or problem.options.dense_output else None
    return _solution(problem, values, dense, end, event_t)


def _solution(
    problem: Problem, values: State, dense: Dense | None, end: Moment, event_t: Tensor | None
) -> Solution:
    timeline, layout, options = problem.timeline, problem.field.layout, problem.options
    dtype = _reported_dtype(options, layout)
    if timeline.outputs is not None:
        t = moment_tensor(timeline, timeline.outputs[: len(values[0])], layout.device)
    elif event_t is not None:
        t = event_t
    elif end.source:
        t = moment_tensor(timeline, [end], layout.device)[0]
    else:
        t = problem.field.time(end.value)
    eps = max(timeline.eps, 4 * torch.finfo(layout.time_dtype).eps)
    evaluator = (
        None if dense is None else Evaluator(dense, layout, end.value, eps, options.dense_output)
    )
    event_t = None if event_t is None else event_t.to(dtype)
    return Solution(t.to(dtype), layout.present(values), problem.stats, event_t, evaluator)


def _reported_dtype(options: Options, layout: Layout) -> torch.dtype:
    """Times come back in the field's dtype, or in float64 if they were given so as tensors."""
    given = (options.t0, options.t1, options.t_eval)
    double = any(isinstance(t, Tensor) and t.dtype == torch.float64 for t in given)
    return precise_dtype(layout.device) if double else layout.time_dtype


_NO_ADAPTIVE_VMAP = (
    "An adaptive method cannot run under vmap, since each sample would need its own steps. Pass "
    'h with a fixed-step method, or grid, together with gradient="backprop".'
)
