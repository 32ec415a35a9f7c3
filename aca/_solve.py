"""One solve, from a checked problem to its Solution. Every public function comes through here."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from aca._adjoint.function import Targets
from aca._compile.export.solve import settle_for_export, solve_for_export
from aca._errors import Interrupted, OptionError, SolveError, StepLimitError, StepSizeError
from aca._field.state import flatten
from aca._options import Options
from aca._plan.batched import BatchedDriver
from aca._plan.forward_pass import forward_pass
from aca._plan.scalar import ScalarDriver
from aca._problem.build import build_problem, for_batched_loop
from aca._problem.distributed import SharedNorm
from aca._problem.hidden_time import refuse_hidden_time
from aca._problem.problem import BatchedProblem, Problem, ScalarProblem
from aca._problem.time_checks import refuse_coarse_time
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.scalar import Observer, stay_at_start
from aca._stepping.stiff.fit import fit_stepper, with_consistent_start
from aca._switches.rewriting import Rewritten
from aca._torch.interrupts import holding_signals
from aca._torch.messages import is_vmap_error
from aca._torch.transforms import has_graph, transforms_active


@holding_signals
def run(
    problem: ScalarProblem | BatchedProblem,
    observers: Sequence[Observer] = (),
    targets: Targets | None = None,
) -> Solution:
    problem, options = fit_stepper(problem), problem.options
    checkpoints = None if options.checkpoints is None else int(options.checkpoints)
    stats = Stats(
        step_times=[problem.extent.start], gradient=problem.gradient, checkpoints=checkpoints
    )
    try:
        # `torch.jit.trace` checks its graph against one made without grad, so both must be alike.
        with torch.enable_grad() if torch.jit.is_tracing() else _failing_on_all_ranks(problem):
            problem.refuse_too_many_steps()
            problem = with_consistent_start(problem)
            solution = _solve_with_switches(problem, observers, targets or Targets(), stats)
            refuse_coarse_time(problem, stats.accepted)
            refuse_hidden_time(
                problem, solution, problem.steps_have_grad or _events_move(problem, solution)
            )
    except Interrupted as cause:
        failure = _explain(cause, problem, stats)
        cause.__traceback__ = None  # a frame that has the cause as a variable would form a cycle
        problem.field.finish()  # drops the slopes that it holds, since the traceback keeps it alive
    except RuntimeError as error:
        branches_on_values = isinstance(problem, ScalarProblem) and (
            problem.tolerance or options.event
        )
        if branches_on_values and transforms_active() and is_vmap_error(error):
            raise OptionError(_LATE_VMAP) from error
        raise
    else:
        if stats.gradient == "backprop" and any(map(has_graph, flatten(solution.z))):
            stats.kept = stats.accepted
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


def _solve_with_switches(
    problem: ScalarProblem | BatchedProblem,
    observers: Sequence[Observer],
    targets: Targets,
    stats: Stats,
) -> Solution:
    """Begin again if the field's first call shows switches or signals."""
    try:
        return _solve(problem, observers, targets, stats)
    except Rewritten as found:
        problem, switched = found.problem, found.switched
    if switched is not None:
        rewritten, blank = switched.problem(), replace(stats, step_times=stats.step_times[:1])
        try:
            solution = switched.solution(_solve(rewritten, (), targets, stats))
            refuse_hidden_time(
                problem, solution, switched.is_required and _events_move(rewritten, solution)
            )
            return solution
        except Interrupted as cause:
            if switched.is_required or cause.kind is StepLimitError:
                raise
            vars(stats).update(vars(blank))
        finally:
            problem.field.count = rewritten.field.count
    return _solve(problem, observers, targets, stats)


def _solve(
    problem: ScalarProblem | BatchedProblem,
    observers: Sequence[Observer],
    targets: Targets,
    stats: Stats,
) -> Solution:
    if isinstance(problem, ScalarProblem) and problem.constraints and problem.timeline.has_jumps:
        if observers:
            raise OptionError(
                "A singular mass with jumps cannot be combined with max_num_steps or func's "
                "callback methods. Use the options neval_max and callback."
            )
        problem = for_batched_loop(problem, "a singular mass with jumps")
    if isinstance(problem, BatchedProblem):
        if torch.compiler.is_exporting():
            return solve_for_export(*settle_for_export(problem), stats)
        return forward_pass(problem, BatchedDriver(stats), targets, stats, _solve_call)
    driver, timeline = ScalarDriver(problem, observers, stats), problem.timeline
    fires = driver.event is not None and driver.event.fires_at_start(timeline.start, problem.z0)
    if fires or timeline.start == timeline.end:
        return stay_at_start(problem, stats, fires)
    return forward_pass(problem, driver, targets, stats, _solve_call)


def _solve_call(func: Any, z0: Any, options: Options) -> Solution:
    return run(build_problem(func, z0, options))


def _events_move(problem: Problem, solution: Solution) -> bool:
    """Whether a step begins at the time of an event or a switch, and that has a gradient."""
    tables = (solution.event_times, solution.switch_times)
    has_gradient = any(x is not None and x.numel() and x.requires_grad for x in tables)
    return has_gradient and problem.options.on_event is not None


def _explain(
    cause: Interrupted, problem: ScalarProblem | BatchedProblem, stats: Stats
) -> SolveError:
    t = stats.step_times[-1] if cause.t is None else cause.t
    start, end = cause.ends or problem.extent[:2]
    whose = f" of sample {cause.samples[0]}" if cause.samples else ""
    message = (
        f"The solve{whose} from {start:.6g} to {end:.6g} stopped at t={t:.9g}, after "
        f"{stats.accepted} steps and with h={cause.h:.3g}: {cause.reason}. {cause.advice}"
    )
    if cause.kind is StepLimitError and problem.options.event is not None:
        message += " Check that event can reach zero in this direction of time."
    if cause.kind in (StepLimitError, StepSizeError) and problem.field.count:
        message = f"{message} {problem.stepper.advice}".rstrip()
        message += _FRESH_NOISE if problem.tolerance else ""
    if cause.samples and problem.options.on_failure == "raise" and stats.accepted:
        message += ' on_failure="stop" gives up on such a sample, and finishes the others.'
    elif _may_be_a_batch(problem) and cause.kind is not SolveError and problem.field.count:
        message += _TRY_PER_SAMPLE
    return cause.kind(message, t, cause.h, stats)


def _may_be_a_batch(problem: ScalarProblem | BatchedProblem) -> bool:
    sizes = {shape[0] if shape else 0 for shape in problem.field.layout.shapes}
    return len(sizes) == 1 and min(sizes) > 1 and not problem.options.per_sample


def _failing_on_all_ranks(problem: ScalarProblem | BatchedProblem) -> AbstractContextManager[None]:
    norm = problem.tolerance and problem.tolerance.norm
    return norm.failing_together() if isinstance(norm, SharedNorm) else nullcontext()


_FRESH_NOISE = (
    " If func draws fresh noise or a dropout mask at every call, error control shrinks the steps "
    "to follow that: draw it once before the solve, or use a fixed-step method."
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
