"""Running the batched loop: under plain autograd, or with a tape and the adjoint."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import torch

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.batched_writer import BatchedWriter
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
from aca._adjoint.stores import plain_store
from aca._backward import BackwardPass, Replay
from aca._compile.admission import SignatureWatcher, compile_or_warn
from aca._compile.batched import CompiledAttempter, CompiledBatch, compile_batched
from aca._compile.export import solve_for_export
from aca._errors import Interrupted
from aca._problem.defaults import fit_to_field
from aca._problem.problem import BatchedProblem
from aca._refine.batched_substeps import BatchedSubsteps
from aca._refine.forward import limiting_steps
from aca._refine.refinement import Refinement
from aca._replay.recorder import Recorder
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.batched.attempt import Attempter, Listener
from aca._stepping.batched.coupling import hinting_at_shapes, require_independent
from aca._stepping.batched.loop import BatchedLoop
from aca._stepping.batched.results import Results, give_up
from aca._stepping.batched.solution import assemble
from aca._torch.transforms import transforms_active
from aca.solvers.combine import Scalar
from aca.solvers.stepper import Carry, VectorField


def solve_batched(problem: BatchedProblem, targets: Targets, stats: Stats) -> Solution:
    if torch.compiler.is_exporting():
        return solve_for_export(problem, stats)
    if is_left_to_autograd(problem):
        problem = replace(problem, z0=[own_node(member) for member in problem.z0])
        carry = _start(problem, problem.field)
        note_transforms(problem, problem.z0 + carry.slope, stats)
        problem = fit_to_field(problem, carry.slope)
        problem = limiting_steps(problem) if transforms_active() else problem
        return _by_autograd(problem, carry, None, stats)
    options, grad_enabled = problem.options, torch.is_grad_enabled()
    signature = SignatureWatcher() if options.compile else None
    footprint = None if options.memory_budget is None else Footprint()
    with ExitStack() as scope:
        recorder = open_recorder(problem, scope, signature or footprint)
        compiled = None
        with recorder.recording():
            carry = _start(problem, recorder)
            problem = fit_to_field(problem, carry.slope)
            if recorder.keeps_graph:
                problem = limiting_steps(problem, recorder.may_not_replay)
            budget = Budget(problem, footprint, recorder) if footprint else None
            records = grad_enabled and needs_gradient(
                problem, recorder, targets, problem.timeline.shift
            )
            if signature and problem.timeline.start.numel():
                build, t = partial(compile_batched, problem, carry, records), _first_time(problem)
                compiled = compile_or_warn(problem, recorder, signature.signature, t, carry, build)
        if records:
            return _by_adjoint(problem, recorder, carry, budget, compiled, targets, stats)
        # Nothing needs a gradient so far. If a tensor that does steps up, autograd will see it.
        with torch.no_grad() if compiled else nullcontext():
            return _by_autograd(problem, carry, compiled, stats)


def _first_time(problem: BatchedProblem) -> Scalar:
    start = problem.timeline.start_with_grad()
    return problem.timeline.interval(start, start).first


def _start(problem: BatchedProblem, field: VectorField) -> Carry:
    with hinting_at_shapes() if problem.options.per_sample else nullcontext():
        return problem.stepper.start(field, _first_time(problem), problem.z0)


def _run(
    problem: BatchedProblem,
    field: VectorField,
    carry: Carry,
    listener: Listener,
    compiled: CompiledBatch | None,
    stats: Stats,
) -> tuple[BatchedLoop, Results]:
    parts = problem, field, listener
    attempter = CompiledAttempter(*parts, *compiled) if compiled else Attempter(*parts, carry)
    loop = BatchedLoop(problem, field, carry, listener, attempter, stats)
    try:
        results = loop.run()
    except Interrupted:
        require_independent(problem, loop.state, loop.finisher.event)  # it may be the cause
        raise
    require_independent(problem, loop.state, loop.finisher.event)
    if compiled and (problem.options.callback or problem.options.event):
        compiled.program.require_unchanged()
    return loop, results


def _by_autograd(
    problem: BatchedProblem, carry: Carry, compiled: CompiledBatch | None, stats: Stats
) -> Solution:
    loop, results = _run(problem, problem.field, carry, Listener(problem), compiled, stats)
    return assemble(problem, loop, results, stats, None)


def _by_adjoint(
    problem: BatchedProblem,
    recorder: Recorder,
    carry: Carry,
    budget: Budget | None,
    compiled: CompiledBatch | None,
    targets: Targets,
    stats: Stats,
) -> Solution:
    store = budget.open_store(stats) if budget else plain_store(problem, stats)
    inputs = [*problem.z0, problem.timeline.start_with_grad()]
    try:
        with recorder.recording():
            writer = BatchedWriter(problem, recorder, store)
            loop, results = _run(problem, recorder, carry, writer, compiled, stats)
    except BaseException:
        store.held.clear()  # a traceback would keep the checkpoints alive
        raise
    log, steps = writer.log, len(writer.log.entries)
    if not steps:
        return assemble(problem, loop, results, stats, None)
    log.times, log.fallback, log.event = list(stats.step_times), loop.fallback, loop.finisher.event
    log.lengths = list(map(len, results))
    mode = budget.close_store(steps, log.choices, stats) if budget else problem.gradient
    by_stages = mode == "stagewise" or problem.stepper.has_many_stages
    store.finish(steps, results.state)
    store.held[0] = store.held[0]._replace(z=inputs)  # `create_graph` needs the start's own graph
    recording, substeps = recorder.finish(), partial(BatchedSubsteps, by_stages=by_stages)
    refinement = Refinement.of(problem, substeps, recording.may_reuse_graphs and not compiled)
    replays = (
        Replay.eager(partial(BatchedTape, log), by_stages),
        compiled.replay(log) if compiled else None,
    )
    options = problem.options
    stop = partial(give_up, loop.failed, log.lengths) if options.on_failure == "stop" else None
    backward = BackwardPass(*replays, log.times, store, refinement, stats, options.progress, stop)
    adjoint = Adjoint(backward, store, recording, stats, problem.timeline.shift)
    # The caller may write into the last state, and the replay check needs it.
    flat = results._replace(
        state=[x.clone() if recorder.keeps_graph else x.detach().clone() for x in results.state]
    ).flat()
    results = Results.from_flat(adjoint.attach(flat, inputs, targets), log.lengths)
    return assemble(problem, loop, results, stats, refinement.readings if refinement else None)
