"""Writing the tape, step by step, and joining the finished forward pass to the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents
from aca._adjoint.function import Plan, attach
from aca._adjoint.pullbacks import Pullback
from aca._adjoint.stores import Store
from aca._adjoint.tape import Checkpoint, Retrace, Tape
from aca._forward.integrate import Trajectory
from aca._forward.loop import Accepted
from aca._problem.problem import Problem
from aca._replay.effects import Snapshot
from aca._replay.graph import edge_of, leaves_of, nodes_behind
from aca._replay.recorder import Recording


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
        carried = (
            stepper.carries_state and n > 0 and not self._problem.timeline.jumps_at(accepted.t0)
        )
        # A replay runs straight on from one evaluation to the next. Where the forward pass did
        # anything else in between, the serial numbers show a gap, and the snapshot is needed.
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
        pullback: Callable[[Retrace, OutputCotangents], Pullback],
    ) -> Trajectory:
        problem, timeline = self._problem, self._problem.timeline
        self.store.finish(self._steps, self._result)
        if timeline.outputs is None:  # the caller may write into it, and the check needs it
            trajectory.values = [member.clone() for member in trajectory.values]
        inputs = _selected(recording, problem.habits.gradients_for)
        if timeline.shift is not None:
            inputs.append(timeline.shift)
            tensors, versions = [*recording.tensors, timeline.shift], [*recording.versions, None]
            recording = replace(recording, tensors=tensors, versions=versions)
        tape = Tape(
            recording=recording,
            timeline=timeline,
            stepper=problem.stepper,
            times=list(problem.stats.step_times),
            reopenings=self._reopenings,
            resumptions=self._resumptions,
            output_count=0 if timeline.outputs is None else len(trajectory.values[0]),
            piece_count=len(trajectory.pieces[0]) if trajectory.pieces else 0,
        )
        used = set(map(id, recording.tensors))
        unused = [x for x in problem.habits.gradients_for or () if id(x) not in used]
        plan = Plan(tape, self.store, pullback, problem.stats, problem.options.progress, unused)
        return attach(plan, trajectory, problem.z0, inputs)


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
