"""The forward pass of the adjoint modes: run the loop without a graph, with a store that suits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice

import torch

from aca._adjoint.budget import Budget
from aca._adjoint.cotangents import OutputCotangents
from aca._adjoint.footprint import Footprint
from aca._adjoint.pullbacks import Pullback, StageByStage, WholeStep
from aca._adjoint.schedules import Offline, Online
from aca._adjoint.stores import Invert, KeepAll, KeepSome, Store
from aca._adjoint.tape import Retrace
from aca._adjoint.writer import TapeWriter
from aca._compile.pullback import Compilation
from aca._forward.events import Event
from aca._forward.integrate import Trajectory, integrate
from aca._forward.loop import Loop, no_bookmark
from aca._problem.problem import Problem
from aca._replay.recorder import Recorder
from aca.solvers.stepper import Leapfrog


def integrate_with_adjoint(loop: Loop, event: Event | None) -> Trajectory:
    problem, grad_enabled = loop.problem, torch.is_grad_enabled()
    recorder = Recorder(problem.field, problem.z0)
    loop.field, loop.mark = recorder, recorder.mark
    compilation = Compilation(loop, recorder) if problem.options.compile else None
    with recorder.recording():
        budget = _open(loop, recorder)
        records = grad_enabled and _needs_gradient(problem, recorder)
        is_compiled = compilation is not None and compilation.adopt(differentiates=records)
    if records:
        compiled = None if compilation is None else compilation.pullback
        trajectory = _record(loop, event, recorder, budget, compiled)
    else:
        # Should a tensor that needs a gradient turn up after all, autograd will see it.
        loop.field, loop.mark = problem.field, no_bookmark
        with torch.set_grad_enabled(grad_enabled and not is_compiled):
            trajectory = integrate(loop, event)
    if compilation is not None:
        compilation.finish()
    return trajectory


def _record(
    loop: Loop,
    event: Event | None,
    recorder: Recorder,
    budget: Budget | None,
    compiled: Callable[[Retrace, OutputCotangents], Pullback] | None,
) -> Trajectory:
    problem = loop.problem
    writer = TapeWriter(problem, _store(problem, budget))
    try:
        with recorder.recording():
            trajectory = integrate(loop, event, writer.add)
    except BaseException:
        writer.store.held.clear()  # a traceback would keep it
        raise
    if budget is not None:
        _settle(problem, budget, writer.store)
    eager = StageByStage if problem.stats.gradient == "stagewise" else WholeStep
    return writer.attach(trajectory, recorder.finish(), compiled or eager)


def _open(loop: Loop, recorder: Recorder) -> Budget | None:
    """Make the first evaluation, and measure it if there is a budget."""
    problem = loop.problem
    if problem.options.memory_budget is None:
        loop.open()
        return None
    footprint = Footprint(recorder.captured.tensors.values())
    problem.field.intercept_next_call = partial(footprint.watch, problem.field.invoke)
    recorder.probe.first_graph_readers.append(footprint.read_graph)
    recorder.flag_all_inputs()
    with torch.jit.optimized_execution(False):  # a fused TorchScript graph hides what it saves
        loop.open()
    recorder.mark()  # finds what the field advances
    return Budget(problem, footprint, recorder.effects, recorder.probe.used())


def _needs_gradient(problem: Problem, recorder: Recorder) -> bool:
    if recorder.probe.expects_gradients:
        return True
    inputs = [*problem.z0, *(problem.habits.gradients_for or ())]
    return problem.timeline.shift is not None or any(tensor.requires_grad for tensor in inputs)


def _store(problem: Problem, budget: Budget | None) -> Store:
    stats = problem.stats
    if stats.gradient == "reversible" and isinstance(problem.stepper, Leapfrog):
        return Invert(stats, problem.stepper, problem.timeline)
    if budget is None and stats.checkpoints is None:
        return KeepAll(stats)
    steps = _steps_if_known(problem)
    if budget is not None:
        # Without a count, store for the mode with the most slots; `_settle` can still drop some.
        stats.gradient = budget.roomiest() if steps is None else budget.fastest(steps)
        stats.checkpoints = budget.slots[stats.gradient]
    slots = stats.checkpoints or 1
    return KeepSome(stats, slots, Online(slots) if steps is None else Offline(steps, slots))


def _steps_if_known(problem: Problem) -> int | None:
    if problem.tolerance is not None or problem.options.event is not None:
        return None
    return sum(1 for _ in islice(problem.timeline.fixed_steps(), int(problem.options.neval_max)))


def _settle(problem: Problem, budget: Budget, store: Store) -> None:
    """Choose the mode for good, now that the number of steps is known."""
    stats = problem.stats
    if isinstance(store, KeepSome) and _steps_if_known(problem) is None:
        stats.gradient = budget.fastest(stats.accepted, store.stored(stats.accepted))
        stats.checkpoints = budget.slots[stats.gradient]
        store.shrink(stats.checkpoints, stats.accepted)
