"""The forward pass: run the loop, watch for the event, and collect what was asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from aca._errors import Interrupted, StepLimitError
from aca._forward.dense import Dense, time_tensor
from aca._forward.events import Crossing, Event
from aca._forward.loop import Accepted, Loop
from aca._forward.outputs import concatenate, read_outputs, read_piece
from aca._forward.progress import time_bar
from aca._torch import transforms_active
from aca.solvers.combine import State

_HORIZON = 1e15  # steps that grow without bound get this far before anything overflows


@dataclass
class Trajectory:
    values: State
    """The state at each output time, stacked; without output times, the last step's result."""
    pieces: State
    """The pieces of all steps for dense output, or of the step in which the event fell, or none."""
    crossing: Crossing | None


def integrate(
    loop: Loop, event: Event | None, on_step: Callable[[Accepted], None] | None = None
) -> Trajectory:
    problem, timeline = loop.problem, loop.problem.timeline
    outputs = _Outputs(loop)
    pieces: list[State] = []
    crossing, z = None, problem.z0
    with time_bar("forward", timeline.start, timeline.end, problem.options.progress) as reach:
        for accepted in loop.steps():
            if on_step is not None:
                on_step(accepted)
            z = accepted.step.z1
            stops_here = event is not None and _ends_past(event, loop, accepted)
            if stops_here or problem.options.dense_output:
                pieces.append(read_piece(loop.stepper, loop.field, accepted.step))
            if event is not None and stops_here:
                crossing = _locate(event, loop, accepted, pieces[-1])
            outputs.read(accepted, crossing.reached if crossing else accepted.t1)
            reach(accepted.t1)
            if stops_here:
                break
            del accepted  # or its stages would live through the next step
    values = z if timeline.outputs is None else outputs.stacked()
    return Trajectory(values, concatenate(pieces), crossing)


def _ends_past(event: Event, loop: Loop, accepted: Accepted) -> bool:
    loop.mark()  # so that the next one can tell what the event function changed
    if event.has_happened(accepted.t1, accepted.step.z1):
        return True
    timeline = loop.problem.timeline
    if math.isinf(timeline.end) and abs(accepted.t1) > _HORIZON * max(1, abs(timeline.start)):
        raise Interrupted(StepLimitError, "the event has not happened", "It probably never will.")
    return False


@torch.no_grad()
def _locate(event: Event, loop: Loop, accepted: Accepted, piece: State) -> Crossing:
    knots = [accepted.t0, accepted.t1]
    knot_tensor = time_tensor(knots, piece[0].device)
    return event.locate(Dense(knots, knot_tensor, piece, loop.stepper.dense_weights))


class _Outputs:
    """The outputs so far. Without a graph they go straight into their final place."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._count = 0
        self._in_place = not (torch.is_grad_enabled() or transforms_active())
        z0, times = loop.problem.z0, loop.problem.timeline.outputs
        rows = len(times or ()) if self._in_place else 0
        self._blocks = [[x.new_empty(rows, *x.shape) for x in z0]] if times else []

    def read(self, accepted: Accepted, until: float) -> None:
        loop, timeline = self._loop, self._loop.problem.timeline
        if timeline.outputs is None or self._count == len(timeline.outputs):
            return
        if (timeline.outputs[self._count].value - until) * (accepted.t1 - accepted.t0) > 0:
            return
        stop = timeline.outputs_until(until)
        ends, times = (accepted.t0, accepted.t1), timeline.outputs[self._count : stop]
        out = [rows[self._count : stop] for rows in self._blocks[0]] if self._in_place else None
        block = read_outputs(loop.stepper, loop.field, timeline, accepted.step, ends, times, out)
        if out is None:
            self._blocks.append(block)
        self._count = stop

    def stacked(self) -> State:
        if not self._in_place:
            return concatenate(self._blocks)
        count = self._count
        return [rows if len(rows) == count else rows[:count].clone() for rows in self._blocks[0]]
