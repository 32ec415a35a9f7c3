"""One solve, from a checked problem to its Solution. Every public function comes through here.

`choose_route` picks one of four functions. What only some solves need is a wrapper round that
function, and `_wrappers_for` picks those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from aca._adjoint.backward import Targets
from aca._adjoint.checked_graph import solve_by_checked_graph
from aca._adjoint.drivers import BatchedDriver, Driver, ScalarDriver
from aca._adjoint.out_of_memory import advise_in_forward
from aca._adjoint.plain_autograd import solve_by_autograd
from aca._adjoint.route import Parts, solve_by_checkpoints
from aca._compile.export.solve import solve_for_export
from aca._compile.route import solve_compiled
from aca._compile.transformed import solve_transformed
from aca._errors import Interrupted, OptionError, StepLimitError
from aca._field.sharding import watching_for_shards
from aca._options import Options
from aca._problem.build import build_problem, for_batched_loop
from aca._problem.distributed import SharedNorm
from aca._problem.generic_point import GenericPoint
from aca._problem.problem import BLURRED_RTOL, BatchedProblem, Problem, ScalarProblem, with_knots
from aca._problem.span import Knots
from aca._problem.time_checks import refuse_coarse_time, refuse_hidden_time
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.failures import explain
from aca._stepping.readout import solve_then_read_out
from aca._stepping.scalar import Observer, stay_at_start
from aca._stepping.stiff.fit import fit_stepper, with_consistent_start
from aca._switches.hidden import Examiner, HiddenJump, TooSteep, tightened
from aca._switches.holding import Site
from aca._switches.rewriting import Rewritten, SwitchedProblem, rewrite_if_needed, with_switch_times
from aca._torch.interrupts import holding_signals
from aca._torch.messages import is_vmap_error
from aca._torch.transforms import fsdp_may_be_active, transforms_active
from aca.solvers.algebra import State

Route = Callable[[Problem, Driver, Parts], Solution]
Solve = Callable[[Problem, Parts], Solution]
Wrapper = Callable[[Solve, Problem, Parts], Solution]

_USUAL_STEPS = 100


@holding_signals
def run(
    problem: Problem, observers: Sequence[Observer] = (), targets: Targets | None = None
) -> Solution:
    """Solve the problem. `observers` and `targets` serve torchdiffeq's conventions."""
    options = problem.options
    if options.compile and transforms_active():
        if observers or targets:
            raise OptionError(
                "Under torch.func, compile cannot be combined with adjoint_params, max_num_steps "
                "or func's callback methods."
            )
        return solve_transformed(partial(_solve_again, problem), problem)
    stats = Stats(step_times=[problem.extent.start], gradient=problem.gradient)
    if options.checkpoints is not None:
        stats.checkpoints = int(options.checkpoints)
    solve: Solve = _solve
    for wrapper in reversed(_wrappers_for(problem)):
        solve = partial(wrapper, solve)
    try:
        return solve(problem, Parts(stats, targets or Targets(), observers))
    except Interrupted as cause:
        failure = explain(cause, problem, stats)
        cause.__traceback__ = None  # a frame that has the cause as a variable would form a cycle
        problem.field.finish()  # drops the slopes that it holds, since the traceback keeps it alive
    except RuntimeError as error:
        advise_in_forward(error, stats, options)
        raise
    finally:
        stats.nfe_forward = problem.field.count
        stats.nfe_probes = problem.field.calls.value - problem.field.evaluated
    # Raised outside the handler, so that its traceback keeps no step alive.
    try:
        raise failure
    finally:
        del failure  # or the error and this frame would form a cycle


def _solve(problem: Problem, parts: Parts) -> Solution:
    problem.refuse_too_many_steps()
    if isinstance(problem, BatchedProblem):
        if torch.compiler.is_exporting():  # the loop itself must become part of the graph
            return solve_for_export(problem, parts.stats)
        return choose_route(problem)(problem, BatchedDriver(problem, parts.stats), parts)
    assert isinstance(problem, ScalarProblem)
    driver = ScalarDriver(problem, parts.observers, parts.stats)
    timeline = problem.timeline
    fires = driver.event is not None and driver.event.fires_at_start(timeline.start, problem.z0)
    if fires or timeline.start == timeline.end:
        if problem.options.compile in (True, "native"):
            parts.stats.why_not_native = "the solve takes no step"
        return stay_at_start(problem, parts.stats, fires)
    return choose_route(problem)(problem, driver, parts)


def choose_route(problem: Problem) -> Route:
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or transforms_active():
        return solve_by_autograd  # these follow only plain PyTorch code
    if problem.options.compile:
        return partial(solve_compiled, _solve_call)
    if not torch.is_grad_enabled():
        return solve_by_autograd  # which then records nothing
    if problem.gradient != "backprop":
        return solve_by_checkpoints
    # "backprop" is also the default of `odeint` and `odesolve`. As a default it leaves the error
    # control of the gradient on. Only if the user asks for it is the gradient left unchecked.
    if problem.gradient_control is not None:
        return solve_by_checked_graph
    return solve_by_autograd


def _solve_call(
    func: Callable[..., Any], z0: Any, options: Options, knots: Sequence[Knots]
) -> Solution:
    problem = build_problem(func, z0, options)
    return run(with_knots(problem, list(knots)) if knots else problem)


def _solve_again(problem: Problem, func: Callable[..., Any], z0: Any, options: Options) -> Solution:
    """The same call with other tensors. torchdiffeq's names have changed some parts of its own."""
    again = build_problem(func, z0, options)
    field = type(problem.field)(again.field.call, again.field.layout, again.field.limit)
    field.watches_next_call = again.field.watches_next_call
    names = ("stepper", "limits", "has_default_rtol", "small_state")
    return run(replace(again, field=field, **{name: getattr(problem, name) for name in names}))


def _wrappers_for(problem: Problem) -> list[Wrapper]:
    """The outermost comes first."""
    options = problem.options
    wrappers: list[Wrapper] = []
    if options.print_neval:
        wrappers.append(_printing_evaluations)
    if torch.jit.is_tracing():
        wrappers.append(_with_grad_enabled)
    elif options.process_group is not None:
        wrappers.append(_failing_on_all_ranks)
    if options.readout is not None and (options.t_eval is None or torch.compiler.is_exporting()):
        wrappers.append(_reading_out_afterwards)
    if fsdp_may_be_active():
        wrappers.append(_watching_for_shards)
    if transforms_active():
        wrappers.append(_explaining_late_vmap)
    if problem.stepper.system_states or problem.stepper.has_many_stages:
        wrappers.append(_with_fitted_stepper)
    if problem.timeline.shift is not None or options.on_event is not None:
        wrappers.append(_refusing_hidden_time)
    if problem.has_coarse_time:
        wrappers.append(_refusing_coarse_time)
    if problem.tolerance is not None or options.switches:
        wrappers.append(_locating_switches)
    if options.mass is not None:
        wrappers.append(_restoring_constraints_at_jumps)
    return wrappers


def _printing_evaluations(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    solution = solve(problem, parts)
    print(f"Number of evaluations: {problem.field.count}")
    return solution


def _with_grad_enabled(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    """`torch.jit.trace` checks its graph against one made without grad, so both must be alike."""
    with torch.enable_grad():
        return solve(problem, parts)


def _failing_on_all_ranks(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    if problem.tolerance is None:  # fixed steps send no messages
        return solve(problem, parts)
    assert isinstance(problem.tolerance.norm, SharedNorm)
    with problem.tolerance.norm.failing_together():
        return solve(problem, parts)


def _reading_out_afterwards(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    """One output has no memory to save, and an exported loop can carry only states."""
    return solve_then_read_out(problem, lambda plain: solve(plain, parts))


def _watching_for_shards(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    route = choose_route(problem)
    will_replay = route is not solve_by_autograd and torch.is_grad_enabled()
    may_differ = problem.tolerance is not None and problem.options.process_group is None
    refusal = None
    if route is solve_by_checked_graph:
        refusal = (
            'Its adaptive steps can be checked only by odeint_adjoint, or with gradient="aca".'
        )
    elif will_replay and may_differ and torch.distributed.get_world_size() > 1:
        refusal = (
            "All ranks must take the same steps, so pass "
            "process_group=torch.distributed.group.WORLD, or use fixed steps."
        )
    with watching_for_shards(problem.field, will_replay, refusal):
        return solve(problem, parts)


def _explaining_late_vmap(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    try:
        return solve(problem, parts)
    except RuntimeError as error:
        branches_on_values = problem.tolerance is not None or problem.options.event is not None
        if not (isinstance(problem, ScalarProblem) and branches_on_values and is_vmap_error(error)):
            raise
        raise OptionError(
            "vmap refused an operation; see the error above. If the solver's own step control made "
            "it, then func, event or norm uses a mapped tensor, but not in the first call, and the "
            "solve took all calls to be alike. Make z0 depend on it, as in z0 + 0 * x.sum()."
        ) from error


def _with_fitted_stepper(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    """A stiff method needs the means to differentiate the field, and a consistent start."""
    return solve(with_consistent_start(fit_stepper(problem)), parts)


def _refusing_hidden_time(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    solution = solve(problem, parts)
    resets_move = problem.options.on_event is not None and _event_times_have_grad(solution)
    if problem.steps_have_grad or resets_move:
        refuse_hidden_time(problem, solution)
    return solution


def _refusing_coarse_time(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    def refuse_at_once(problem: Problem, slope: State, differentiates: bool) -> None:
        refuse_coarse_time(problem, _USUAL_STEPS)

    solution = solve(problem, parts.with_check(refuse_at_once))
    refuse_coarse_time(problem, parts.stats.accepted)
    return solution


def _locating_switches(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    """Begin again with another problem, if the field's first call shows switches or signals.

    Begin once more whenever the steps show a jump at an operation that was taken for a kink, or a
    transition that is too steep for the tolerance.
    """
    is_sharp = problem.tolerance is not None and problem.rtol < BLURRED_RTOL
    if is_sharp and problem.options.switches is not False:
        problem = replace(problem, examiner=Examiner(problem))
        problem.field.seeks_jumps = True
    jumping: set[Site] = set()
    while True:
        try:
            return _solve_rewriting(solve, problem, parts, jumping)
        except HiddenJump as jump:
            if jump.sites <= jumping:
                raise jump.error() from None
            jumping |= jump.sites
        except TooSteep:
            problem = tightened(problem)
        _forget_steps(parts.stats)


def _solve_rewriting(solve: Solve, problem: Problem, parts: Parts, jumping: set[Site]) -> Solution:
    def look_for_switches(problem: Problem, slope: State, differentiates: bool) -> None:
        if differentiates and problem.examines_steps:
            GenericPoint(problem, slope).look_into_unwatched_code()
        if problem.field.traits.may_jump or jumping:
            rewrite_if_needed(problem, slope, differentiates, bool(parts.observers), jumping)

    try:
        return solve(problem, parts.with_check(look_for_switches))
    except Rewritten as found:
        rewriting = found.rewriting
    if rewriting.switched is None:
        solution = solve(rewriting.problem, parts)
    else:
        solution = _solve_switched(solve, rewriting.problem, rewriting.switched, parts)
    return with_switch_times(rewriting.problem, solution)


def _forget_steps(stats: Stats) -> None:
    """The solve begins again. Its evaluations so far still count."""
    fresh = Stats(
        step_times=stats.step_times[:1], gradient=stats.gradient, checkpoints=stats.checkpoints
    )
    vars(stats).update(vars(fresh))


def _solve_switched(
    solve: Solve, problem: Problem, switched: SwitchedProblem, parts: Parts
) -> Solution:
    """Solve with the switches as events. If that fails and none is required, solve without."""
    rewritten = switched.problem()
    try:
        solution = switched.solution(solve(rewritten, parts))
        if switched.is_required and _event_times_have_grad(solution):
            refuse_hidden_time(problem, solution)
        return solution
    except Interrupted as cause:
        if switched.is_required or cause.kind is StepLimitError:
            raise
        _forget_steps(parts.stats)
    finally:
        problem.field.count = rewritten.field.count
        problem.field.evaluated = rewritten.field.evaluated
    # No gradient needs the switches, so the error control may find them alone.
    return solve(problem, parts)


def _restoring_constraints_at_jumps(solve: Solve, problem: Problem, parts: Parts) -> Solution:
    """After a jump the algebraic variables are solved for again, as only the batched loop can."""
    if isinstance(problem, ScalarProblem) and problem.constraints and problem.timeline.has_jumps:
        if parts.observers:
            raise OptionError(
                "A singular mass with jumps cannot be combined with max_num_steps or func's "
                "callback methods. Use the options neval_max and callback."
            )
        problem = for_batched_loop(problem, "a singular mass with jumps")
    return solve(problem, parts)


def _event_times_have_grad(solution: Solution) -> bool:
    """Whether an event or a switch has happened, at a time that has a gradient."""
    tables = (solution.event_times, solution.switch_times)
    return any(x is not None and x.numel() and x.requires_grad for x in tables)
