"""The forward pass of the adjoint modes: run the loop without a graph, and write a tape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from aca._adjoint.budget import Budget
from aca._adjoint.compiled import Compilation
from aca._adjoint.footprint import Footprint
from aca._adjoint.function import Plan, attach
from aca._adjoint.pullbacks import Pullback, StageByStage, WholeStep
from aca._adjoint.seeds import Seeds
from aca._adjoint.stores import Invert, KeepAll, KeepSome, Store
from aca._adjoint.tape import Checkpoint, Retrace, Tape
from aca._events import Event
from aca._forward import Trajectory, integrate
from aca._loop import Accepted, Loop, no_bookmark
from aca._problem import Problem
from aca._replay.graph import edge_of, leaves_of, nodes_behind
from aca._replay.recorder import Recorder, Recording
from aca._replay.world import Snapshot
from aca._schedules import Offline, Online
from aca.solvers.stepper import Leapfrog


def integrate_with_adjoint(loop: Loop, event: Event | None) -> Trajectory:
    problem, grad_enabled = loop.problem, torch.is_grad_enabled()
    recorder = Recorder(problem.field, problem.z0)
    loop.field, loop.bookmark = recorder, recorder.bookmark
    compilation = Compilation(loop, recorder) if problem.options.compile else None
    with recorder.recording():
        budget = _open(loop, recorder)
        records = grad_enabled and _needs_gradient(problem, recorder)
        is_compiled = compilation is not None and compilation.adopt(differentiates=records)
    if records:
        trajectory = _record(loop, event, recorder, budget, compilation and compilation.pullback)
    else:
        # Should a tensor that needs a gradient turn up after all, autograd will see it.
        loop.field, loop.bookmark = problem.field, no_bookmark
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
    compiled: Callable[[Retrace, Seeds], Pullback] | None,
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


class TapeWriter:
    def __init__(self, problem: Problem, store: Store) -> None:
        self.store = store
        self._problem = problem
        self._reopenings: dict[int, Snapshot] = {}
        self._resumptions: dict[int, Snapshot] = {}
        self._steps = self._serial = 0
        self._result = problem.z0

    def add(self, accepted: Accepted) -> None:
        n, step, opening, attempt = self._steps, accepted.step, accepted.opening, accepted.attempt
        stepper = self._problem.stepper
        carried = stepper.carries_state and n > 0 and not self._problem.clock.jumps_at(accepted.t0)
        if opening.serial != self._serial:
            self._reopenings[n] = opening.snapshot
        if attempt.serial != opening.serial + (not carried):
            self._resumptions[n] = attempt.snapshot
        self._serial = attempt.serial + stepper.stage_count - 1
        state = [*step.z0, *step.stages[0]] if carried else step.z0
        self.store.add(n, Checkpoint(state, opening.snapshot), accepted)
        self._steps, self._result = n + 1, step.z1

    def attach(
        self,
        trajectory: Trajectory,
        recording: Recording,
        pullback: Callable[[Retrace, Seeds], Pullback],
    ) -> Trajectory:
        problem, clock = self._problem, self._problem.clock
        self.store.finish(self._steps, self._result)
        if clock.samples is None:  # the caller may write into it, and the check needs it
            trajectory.values = [member.clone() for member in trajectory.values]
        inputs = _selected(recording, problem.habits.gradients_for)
        if clock.shift is not None:
            inputs.append(clock.shift)
            tensors, versions = [*recording.tensors, clock.shift], [*recording.versions, None]
            recording = replace(recording, tensors=tensors, versions=versions)
        tape = Tape(
            recording=recording,
            clock=clock,
            stepper=problem.stepper,
            times=list(problem.stats.step_times),
            reopenings=self._reopenings,
            resumptions=self._resumptions,
            sample_count=0 if clock.samples is None else len(trajectory.values[0]),
            piece_count=len(trajectory.pieces[0]) if trajectory.pieces else 0,
        )
        used = set(map(id, recording.tensors))
        unused = [x for x in problem.habits.gradients_for or () if id(x) not in used]
        plan = Plan(tape, self.store, pullback, problem.stats, problem.options.progress, unused)
        return attach(plan, trajectory, problem.z0, inputs)


def _open(loop: Loop, recorder: Recorder) -> Budget | None:
    """Make the first evaluation, and measure it if there is a budget."""
    problem = loop.problem
    if problem.options.memory_budget is None:
        loop.open()
        return None
    footprint = Footprint(recorder.reach.tensors.values())
    problem.field.intercept_next_call = partial(footprint.watch, problem.field.invoke)
    recorder.probe.first_graph_readers.append(footprint.read_graph)
    recorder.flag_all_inputs()
    with torch.jit.optimized_execution(False):  # a fused TorchScript graph hides what it saves
        loop.open()
    recorder.bookmark()  # finds what the field advances
    return Budget(problem, footprint, recorder.world, recorder.probe.used())


def _needs_gradient(problem: Problem, recorder: Recorder) -> bool:
    if recorder.probe.expects_gradients:
        return True
    inputs = [*problem.z0, *(problem.habits.gradients_for or ())]
    return problem.clock.shift is not None or any(tensor.requires_grad for tensor in inputs)


def _store(problem: Problem, budget: Budget | None) -> Store:
    stats = problem.stats
    if stats.gradient == "reversible" and isinstance(problem.stepper, Leapfrog):
        return Invert(stats, problem.stepper, problem.clock)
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
    return sum(1 for _ in islice(problem.clock.fixed_steps(), int(problem.options.neval_max)))


def _settle(problem: Problem, budget: Budget, store: Store) -> None:
    """Choose the mode for good, now that the number of steps is known."""
    stats = problem.stats
    if isinstance(store, KeepSome) and _steps_if_known(problem) is None:
        stats.gradient = budget.fastest(stats.accepted, store.stored(stats.accepted))
        stats.checkpoints = budget.slots[stats.gradient]
        store.shrink(stats.checkpoints, stats.accepted)


def _selected(recording: Recording, listed: tuple[Tensor, ...] | None) -> list[Tensor | None]:
    """The recording's tensors, with None for those through which no listed tensor is reached."""
    if listed is None:
        return list(recording.tensors)
    ids = set(map(id, listed))
    nodes = {edge_of(tensor)[0] for tensor in listed} - {None}
    if recording.shares_graphs:  # a listed non-leaf that is out of reach stands for its leaves
        held = set(map(id, recording.tensors))
        ids.update(map(id, leaves_of(tensor for tensor in listed if id(tensor) not in held)))

    def leads_to_listed(tensor: Tensor) -> bool:
        if id(tensor) in ids or not nodes.isdisjoint(nodes_behind([tensor.grad_fn])):
            return True
        return not ids.isdisjoint(map(id, leaves_of([tensor])))

    return [tensor if leads_to_listed(tensor) else None for tensor in recording.tensors]
