"""One solve, from a checked problem to its Solution. Every public function comes through here."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor

from aca._adjoint.function import Targets
from aca._errors import Interrupted, OptionError, SolveError, StepLimitError, StepSizeError
from aca._forward.dense import Dense, moment_tensor, tangent_line, time_tensor
from aca._forward.events import Event
from aca._forward.integrate import Trajectory, integrate
from aca._forward.loop import Callback, Observer
from aca._hidden_time import refuse_hidden_time
from aca._noise import is_stopped_by_noise
from aca._plan import choose_plan
from aca._problem.distributed import SharedNorm
from aca._problem.problem import Problem, TurnProblem
from aca._problem.time_checks import refuse_coarse_time
from aca._problem.times import Moment
from aca._signals import holding_signals
from aca._solution import Evaluator, Solution, reported_dtype
from aca._stats import Stats
from aca._torch.messages import is_vmap_error
from aca._torch.transforms import transforms_active
from aca._turns.plan import solve_in_turns
from aca.solvers.combine import State


@holding_signals
def run(
    problem: Problem | TurnProblem,
    observers: Sequence[Observer] = (),
    targets: Targets | None = None,
) -> Solution:
    options = problem.options
    checkpoints = None if options.checkpoints is None else int(options.checkpoints)
    stats = Stats(
        step_times=[problem.extent.start], gradient=problem.gradient, checkpoints=checkpoints
    )
    try:
        # `torch.jit.trace` checks its graph against one made without grad, so both must be alike.
        with torch.enable_grad() if torch.jit.is_tracing() else _together(problem):
            problem.refuse_too_many_steps()
            if isinstance(problem, TurnProblem):
                solution = solve_in_turns(problem, targets or Targets(), stats)
            else:
                solution = _solve(problem, observers, targets or Targets(), stats)
            refuse_coarse_time(problem, stats.accepted)
            refuse_hidden_time(problem, solution)
    except Interrupted as cause:
        failure = _explain(cause, problem, stats)
        cause.__traceback__ = None  # a frame that has the cause as a variable would form a cycle
        problem.field.finish()  # drops the slopes that it holds, since the traceback keeps it alive
    except RuntimeError as error:
        decides = isinstance(problem, Problem) and (problem.tolerance or options.event)
        if decides and transforms_active() and is_vmap_error(error):
            raise OptionError(_LATE_VMAP) from error
        raise
    else:
        if options.print_neval:
            print(f"Number of evaluations: {problem.field.count}")
        return solution
    finally:
        stats.nfe_forward = problem.field.count
    # Raised outside the handler, so that its traceback keeps no step alive.
    try:
        raise failure
    finally:
        del failure  # or the error and this frame would form a cycle


def _explain(cause: Interrupted, problem: Problem | TurnProblem, stats: Stats) -> SolveError:
    t = stats.step_times[-1] if cause.t is None else cause.t
    start, end = cause.ends or problem.extent[:2]
    is_noisy = is_stopped_by_noise(problem, cause, stats)
    advice = _FRESH_NOISE if is_noisy else cause.advice
    whose, unit = ("", "steps") if cause.sample is None else (f" of sample {cause.sample}", "turns")
    message = (
        f"The solve{whose} from {start:.6g} to {end:.6g} stopped at t={t:.9g}, after "
        f"{stats.accepted} {unit} and with h={cause.h:.3g}: {cause.reason}. {advice}"
    )
    if cause.kind is StepLimitError and problem.options.event is not None:
        message += " Check that event can reach zero in this direction of time."
    if cause.kind in (StepLimitError, StepSizeError) and problem.field.count and not is_noisy:
        message = f"{message} {problem.stepper.advice}".rstrip()
    if cause.sample is not None and problem.options.on_failure == "raise" and stats.accepted:
        message += ' on_failure="stop" gives up on such a sample, and finishes the others.'
    elif _may_be_a_batch(problem) and cause.kind is not SolveError and problem.field.count:
        message += "" if is_noisy else _TRY_PER_SAMPLE
    return cause.kind(message, t, cause.h, stats)


def _may_be_a_batch(problem: Problem | TurnProblem) -> bool:
    sizes = {shape[0] if shape else 0 for shape in problem.field.layout.shapes}
    return len(sizes) == 1 and min(sizes) > 1 and not problem.options.per_sample


def _together(problem: Problem | TurnProblem) -> AbstractContextManager[None]:
    norm = problem.tolerance and problem.tolerance.norm
    return norm.failing_together() if isinstance(norm, SharedNorm) else nullcontext()


def _solve(
    problem: Problem, observers: Sequence[Observer], targets: Targets, stats: Stats
) -> Solution:
    timeline, options = problem.timeline, problem.options
    if options.callback is not None:
        observers = [*observers, Callback(options.callback, problem.field.layout)]
    event = None if options.event is None else Event(options, problem.field, problem.ends_on_zero)
    fires_at_start = event is not None and event.fires_at_start(timeline.start, problem.z0)
    if fires_at_start or timeline.start == timeline.end:
        return _stay_at_start(problem, stats, fires_at_start)
    with ExitStack() as scope:
        plan = choose_plan(problem, observers, targets, stats, scope)
        try:
            with plan.context:
                trajectory = integrate(plan.loop, event, stats)
            return _assemble(problem, stats, plan.finish(trajectory), event)
        except Interrupted as cause:
            cause.h = abs(plan.loop.h)
            raise


def _assemble(
    problem: Problem, stats: Stats, trajectory: Trajectory, event: Event | None
) -> Solution:
    timeline, (_, pieces, knots, crossing, readings), dense = problem.timeline, trajectory, None
    if pieces:
        knot_tensor = time_tensor([timeline.with_grad(t) for t in knots], pieces[0].device)
        dense = Dense(knots, knot_tensor, pieces, problem.stepper.interpolant.weights, readings)
    values, end, event_t = trajectory.values, Moment(timeline.end, timeline.end_source), None
    if event is not None and crossing is not None and dense is not None:
        end, event_t = Moment(crossing.time), event.differentiable_time(crossing, dense)
        if timeline.outputs is None:
            values = dense.at_one(crossing.time, event_t)
    return _solution(problem, stats, values, dense, end, event_t)


def _stay_at_start(problem: Problem, stats: Stats, fired: bool) -> Solution:
    """A solve that takes no step. The field matters only for the gradients of times."""
    timeline, device = problem.timeline, problem.z0[0].device
    needs_slope = timeline.shift is not None or problem.options.dense_output
    if needs_slope and problem.options.mass is not None:
        raise OptionError(
            "With mass, a solve that takes no step has no slope to give to dense_output or "
            "to the gradients of times."
        )
    if needs_slope:
        slope = problem.field(timeline.first_time(), problem.z0)
    else:
        slope = [torch.zeros_like(member) for member in problem.z0]
    line = tangent_line(timeline, problem.z0, slope)
    end = Moment(timeline.start, timeline.sources[timeline.start] if fired else timeline.end_source)
    reached = timeline.outputs_until(timeline.start)
    moments = [end] if timeline.outputs is None else timeline.outputs[:reached]
    values = line.at([t for t, _ in moments], moment_tensor(timeline, moments, device))
    if timeline.outputs is None:
        values = [member[0] for member in values]
    event_t = moment_tensor(timeline, [end], device)[0] if fired else None
    dense = line if fired or problem.options.dense_output else None
    return _solution(problem, stats, values, dense, end, event_t)


def _solution(
    problem: Problem,
    stats: Stats,
    values: State,
    dense: Dense | None,
    end: Moment,
    event_t: Tensor | None,
) -> Solution:
    timeline, layout, options = problem.timeline, problem.field.layout, problem.options
    dtype = reported_dtype(options, layout)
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
    event_times = None if event_t is None else event_t[None]
    if event_t is None and options.event is not None:
        event_times = torch.empty(0, dtype=dtype, device=layout.device)
    return Solution(t.to(dtype), layout.present(values), stats, event_t, evaluator, event_times)


_FRESH_NOISE = (
    "func gives different results for the same t and z, as it does if it draws fresh random noise "
    "or a dropout mask at every call, and error control shrinks the steps to follow that. Draw the "
    "noise once before the solve, or use a fixed-step method."
)
_TRY_PER_SAMPLE = (
    " If the first axis is a batch of independent problems, per_sample=True gives each its own "
    "steps, and names the one that fails."
)
_LATE_VMAP = (
    "vmap refused an operation; see the error above. If the solver's own step control made it, "
    "then func, event or norm uses a mapped tensor, but not in the first call, and the solve took "
    "all calls to be alike. Make z0 depend on it, as in z0 + 0 * x.sum()."
)
