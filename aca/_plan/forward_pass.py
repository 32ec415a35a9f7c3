"""Choosing how a solve runs: its field, stepper, store and pullback.

The choice may depend on what the field does. So the field is evaluated once, here, and only then is
the loop put together.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from aca._adjoint.backward import BackwardPass, TapeAndPullback
from aca._adjoint.budget import Budget, Footprint
from aca._adjoint.function import Adjoint, Targets
from aca._adjoint.kept_graphs import giving_way, with_kept_graphs
from aca._adjoint.need import (
    alias_for_first_call,
    is_left_to_autograd,
    needs_gradient,
    note_transforms,
    open_recorder,
)
from aca._adjoint.refine.forward import limiting_steps
from aca._adjoint.refine.own_graph import OwnGraph
from aca._adjoint.refine.refiner import Refinement
from aca._adjoint.reversible import Invert
from aca._adjoint.stores import KeepAll, KeepSome, Store
from aca._adjoint.sweep import Pullback, stage_by_stage, whole_step
from aca._compile.admission import SignatureWatcher, compile_or_warn
from aca._compile.route import Native, choose_backend, solve_if_admitted
from aca._field.kept_graphs import EvaluationNodes, KeptGraphs
from aca._field.recorder import Recorder, Recording
from aca._plan.driver import Compiled, Driver, LoopRecord
from aca._problem.defaults import fit_to_field
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._stats import Stats
from aca._switches.rewriting import rewrite_if_needed
from aca._torch.autograd import saved_tensor_hooks_active
from aca._torch.transforms import forward_mode_active, transforms_active
from aca.solvers.algebra import State
from aca.solvers.stepper import Carry

P = TypeVar("P", bound=Problem)


def forward_pass(
    problem: P,
    driver: Driver[P],
    targets: Targets,
    stats: Stats,
    solve_eagerly: Callable[..., Solution],
) -> Solution:
    if is_left_to_autograd(problem):
        return _by_autograd(problem, driver, stats)
    if (solution := solve_if_admitted(problem, driver, targets, stats, solve_eagerly)) is not None:
        return solution
    options, grad_enabled = problem.options, torch.is_grad_enabled()
    signature = SignatureWatcher() if options.compile else None
    footprint = None if options.memory_budget is None else Footprint(signature)
    with ExitStack() as scope:
        recorder = open_recorder(problem, scope, footprint or signature)
        compiled: Any = None
        if recorder.keeps_graph:  # an inner pass must not set off the hooks of the user's z0
            problem = replace(problem, z0=[x.view_as(x) for x in problem.z0])
        with recorder.recording():
            carry = driver.start(problem, recorder)
            problem = fit_to_field(problem, carry.slope)
            records = grad_enabled and needs_gradient(problem, recorder, targets)
            differentiates = records or (grad_enabled and recorder.expects_gradients)
            rewrite_if_needed(problem, carry.slope, differentiates, driver.obstacle)
            if recorder.keeps_graph:
                problem = limiting_steps(problem, recorder.may_not_replay)
            budget = Budget(problem, footprint, recorder) if footprint else None
            if signature and not problem.is_empty_batch and (not budget or budget.is_compiled):
                build = partial(choose_backend, problem, driver, carry, records, targets)
                compiled = compile_or_warn(problem, recorder, signature.signature, carry, build)
        if isinstance(compiled, Native):
            return compiled.run(problem, stats, solve_eagerly)
        stats.backend = "inductor" if compiled else "eager"
        if budget and not compiled:
            budget.run_eagerly()
        if not records:
            # Nothing needs a gradient so far. If a tensor that does turns up, autograd will see it.
            with torch.no_grad() if compiled else nullcontext():
                outcome = driver.run(problem, carry, compiled)
            return outcome.assemble(outcome.results, None)
        return _with_tape(problem, driver, carry, compiled, recorder, budget, targets, stats)


def _with_tape(
    problem: P,
    driver: Driver[P],
    carry: Carry,
    compiled: Compiled | None,
    recorder: Recorder,
    budget: Budget | None,
    targets: Targets,
    stats: Stats,
) -> Solution:
    """Run the loop, record its steps, and attach the backward pass to the results."""
    store = budget.open_store(stats) if budget else _store(problem, stats)
    if budget and budget.allows_graphs and not compiled:
        recorder.kept = budget.open_graphs(stats)
    kept = recorder.kept
    try:
        with recorder.recording():
            outcome = driver.record(problem, carry, compiled, recorder, store)
    except BaseException:
        store.held.clear()  # a traceback would keep the checkpoints and the graphs alive
        if kept:
            kept.finish(is_usable=False)
        raise
    if (recorded := outcome.recorded) is None:
        return outcome.assemble(outcome.results, None)
    mode = budget.close_store(recorded.log, stats) if budget else problem.gradient
    store.finish(recorded.log.steps, recorded.last_state)
    recording = recorder.finish()
    stats.kept = recording.kept_steps
    pullback: Pullback = whole_step
    if mode == "stagewise" or problem.stepper.has_many_stages:
        pullback = stage_by_stage
    elif budget and kept and recording.kept_steps:
        pullback = partial(with_kept_graphs, kept)
        recorded = recorded._replace(substeps=partial(giving_way, kept, recorded.substeps))
    backward = _backward_pass(problem, recorded, recording, compiled, store, pullback, stats)
    if recording.has_graph and recorder.kept is not None:
        graph = _own_graph(problem, outcome.results, recording, recorder.kept, backward.refinement)
        backward = replace(backward, graph=graph)
    adjoint = Adjoint(backward, store, recording, stats, problem.timeline.shift)
    results = adjoint.attach(outcome.results, recorded.inputs, targets)
    readings = backward.refinement.readings if backward.refinement else None
    return outcome.assemble(results, readings)


def _by_autograd(problem: P, driver: Driver[P], stats: Stats) -> Solution:
    problem = replace(problem, z0=[alias_for_first_call(member) for member in problem.z0])
    carry = driver.start(problem, problem.field)
    note_transforms(problem, problem.z0 + carry.slope, stats)
    problem = fit_to_field(problem, carry.slope)
    differentiates = torch.is_grad_enabled() or forward_mode_active()
    rewrite_if_needed(problem, carry.slope, differentiates, driver.obstacle)
    outcome = driver.run(limiting_steps(problem) if transforms_active() else problem, carry, None)
    return outcome.assemble(outcome.results, None)


def _own_graph(
    problem: Problem,
    results: State,
    recording: Recording,
    evaluations: KeptGraphs[EvaluationNodes],
    refinement: Refinement | None,
) -> OwnGraph | None:
    """None if only a replay of every step can check the gradient."""
    stepper = problem.stepper
    if refinement is None or refinement.control.consensus or stepper.null_rules is None:
        return None
    if stepper.carried_states or not recording.kept_steps or saved_tensor_hooks_active():
        return None
    if not OwnGraph.is_separate(problem.z0, recording):
        return None
    edges = OwnGraph.edges(results)
    return OwnGraph(edges, problem.z0, recording, evaluations, stepper, refinement.estimators)


def _store(problem: Problem, stats: Stats) -> Store:
    if problem.gradient == "reversible":
        return Invert(stats, problem.stepper)
    if problem.options.checkpoints is None:
        return KeepAll(stats)
    return KeepSome(stats, int(problem.options.checkpoints), problem.count_steps())


def _backward_pass(
    problem: Problem,
    recorded: LoopRecord,
    recording: Recording,
    compiled: Compiled | None,
    store: Store,
    pullback: Pullback,
    stats: Stats,
) -> BackwardPass:
    log, by_stages = recorded.log, pullback is stage_by_stage
    substeps = partial(recorded.substeps, by_stages=by_stages)
    reuses_graphs = recording.may_reuse_graphs and not compiled
    return BackwardPass(
        eager=TapeAndPullback(partial(recorded.tape, log), pullback),
        compiled=compiled.replay(log) if compiled else None,
        times=log.times,
        store=store,
        refinement=Refinement.of(problem, substeps, reuses_graphs, recorded.always_refined),
        stats=stats,
        progress=problem.options.progress,
        give_up=recorded.give_up,
    )
