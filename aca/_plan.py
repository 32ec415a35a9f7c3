"""Choosing how a solve runs: its field, stepper, store and pullback.

The choice may depend on what the field does. So the field is evaluated once, here, and only then is
the loop put together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from aca._adjoint.budget import Budget
from aca._adjoint.footprint import Footprint
from aca._adjoint.function import Adjoint, Targets
from aca._adjoint.need import (
    is_left_to_autograd,
    needs_gradient,
    note_transforms,
    open_recorder,
    own_node,
)
from aca._adjoint.reversible import Invert
from aca._adjoint.scalar_tape import ScalarTape
from aca._adjoint.scalar_writer import MarkBeforeHooks, ScalarWriter
from aca._adjoint.stores import Store, plain_store
from aca._backward import BackwardPass, Replay
from aca._compile.admission import SignatureWatcher, compile_or_warn
from aca._compile.chebyshev import CompiledChebyshev
from aca._compile.program import Program
from aca._compile.scalar import CompiledSolve, compile_steps
from aca._problem.defaults import fit_to_field
from aca._problem.problem import ScalarProblem
from aca._refine.forward import limiting_steps
from aca._refine.refinement import Refinement
from aca._refine.scalar_substeps import ScalarSubsteps, idle_leapfrog_steps
from aca._replay.recorder import Recorder
from aca._stats import Stats
from aca._stepping.scalar.integrate import Trajectory
from aca._stepping.scalar.loop import Observer, ScalarLoop
from aca._torch.transforms import transforms_active
from aca.solvers.stepper import Carry


@dataclass(frozen=True)
class Plan:
    """A loop that is ready to run, the context to run it in, and what to do with its result."""

    loop: ScalarLoop
    context: AbstractContextManager[object]
    finish: Callable[[Trajectory], Trajectory] = lambda trajectory: trajectory


def choose_plan(
    problem: ScalarProblem,
    observers: Sequence[Observer],
    targets: Targets,
    stats: Stats,
    scope: ExitStack,
) -> Plan:
    """`scope` must stay open until the plan has finished."""
    if is_left_to_autograd(problem):
        problem = replace(problem, z0=[own_node(member) for member in problem.z0])
        for observer in observers:
            observer.before_solve(problem)
        carry = problem.stepper.start(problem.field, problem.timeline.first_time(), problem.z0)
        note_transforms(problem, problem.z0 + carry.slope, stats)
        problem = fit_to_field(problem, carry.slope)
        problem = limiting_steps(problem) if transforms_active() else problem
        return Plan(
            ScalarLoop(problem, problem.field, problem.stepper, carry, observers), nullcontext()
        )

    options, grad_enabled = problem.options, torch.is_grad_enabled()
    signature = SignatureWatcher() if options.compile else None
    footprint = None if options.memory_budget is None else Footprint()
    recorder = open_recorder(problem, scope, signature or footprint)
    has_hooks = bool(observers) or options.event is not None
    with recorder.recording():
        for observer in observers:
            observer.before_solve(problem)
        carry = problem.stepper.start(recorder, problem.timeline.first_time(), problem.z0)
        problem = fit_to_field(problem, carry.slope)
        if recorder.keeps_graph:
            problem = limiting_steps(problem, recorder.may_not_replay)
        records = grad_enabled and needs_gradient(
            problem, recorder, targets, problem.timeline.shift
        )
        budget = Budget(problem, footprint, recorder) if footprint else None
        compiled = None
        if signature:
            build = partial(compile_steps, problem, records)
            t = problem.timeline.first_time()
            compiled = compile_or_warn(problem, recorder, signature.signature, t, carry, build)
    if records:
        plan = _adjoint_plan(problem, recorder, carry, observers, targets, stats, budget, compiled)
    else:
        # Nothing needs a gradient so far. If a tensor that does turns up, autograd will see it.
        loop = ScalarLoop(problem, problem.field, compiled or problem.stepper, carry, observers)
        plan = Plan(loop, torch.no_grad() if compiled else nullcontext())
    return _checking_at_end(plan, compiled.program) if compiled and has_hooks else plan


def _checking_at_end(plan: Plan, program: Program) -> Plan:
    def finish(trajectory: Trajectory) -> Trajectory:
        program.require_unchanged()
        return plan.finish(trajectory)

    return replace(plan, finish=finish)


def _adjoint_plan(
    problem: ScalarProblem,
    recorder: Recorder,
    carry: Carry,
    observers: Sequence[Observer],
    targets: Targets,
    stats: Stats,
    budget: Budget | None,
    compiled: CompiledSolve | CompiledChebyshev | None,
) -> Plan:
    store = budget.open_store(stats) if budget else _store(problem, stats)
    writer = ScalarWriter(problem, compiled or problem.stepper, recorder, store)

    has_hooks = bool(observers) or problem.options.event is not None
    observers = [MarkBeforeHooks(recorder), *observers] if has_hooks else observers

    @contextmanager
    def recording() -> Iterator[None]:
        try:
            with recorder.recording():
                yield
        except BaseException:
            store.held.clear()  # a traceback would keep the checkpoints alive
            raise

    def finish(trajectory: Trajectory) -> Trajectory:
        log = writer.log
        mode = budget.close_store(log.steps, log.choices, stats) if budget else problem.gradient
        by_stages = mode == "stagewise" or problem.stepper.has_many_stages
        store.finish(log.steps, writer.result)
        recording, refinement = recorder.finish(), None
        if problem.gradient_control is not None:
            substeps = partial(ScalarSubsteps, by_stages=by_stages)
            reuses_graphs = recording.may_reuse_graphs and not compiled
            refinement = Refinement.of(
                problem, substeps, reuses_graphs, idle_leapfrog_steps(problem, log)
            )
        replays = (
            Replay.eager(partial(ScalarTape, log), by_stages),
            compiled.replay(log) if compiled else None,
        )
        backward = BackwardPass(
            *replays, log.times, store, refinement, stats, problem.options.progress
        )
        adjoint = Adjoint(backward, store, recording, stats, problem.timeline.shift)
        trajectory = _attached(adjoint, problem, trajectory, targets)
        return trajectory._replace(readings=refinement.readings if refinement else None)

    observers = [writer, *observers]
    return Plan(
        ScalarLoop(problem, recorder, writer, carry, observers, writer.read if has_hooks else None),
        recording(),
        finish,
    )


def _attached(
    adjoint: Adjoint, problem: ScalarProblem, trajectory: Trajectory, targets: Targets
) -> Trajectory:
    values, members = trajectory.values, len(problem.z0)
    if problem.timeline.outputs is None:  # the caller may write into it; the replay check needs it
        values = [member.clone() for member in values]
    results = adjoint.attach(values + trajectory.interpolants, problem.z0, targets)
    return trajectory._replace(values=results[:members], interpolants=results[members:])


def _store(problem: ScalarProblem, stats: Stats) -> Store:
    if problem.gradient == "reversible":
        return Invert(stats, problem.stepper)
    return plain_store(problem, stats)
