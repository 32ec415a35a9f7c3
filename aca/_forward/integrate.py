"""The forward pass: run the loop, watch for the event, and collect what was asked for."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from aca._errors import Interrupted, StepLimitError
from aca._forward.dense import Dense, Readings, time_tensor
from aca._forward.events import Crossing, Event
from aca._forward.loop import Attempt, Loop
from aca._forward.outputs import OutputCollector, concatenate, read_piece
from aca._forward.progress import time_bar
from aca._problem.problem import Problem
from aca._stats import Stats
from aca.solvers.combine import State

_HORIZON = 1e15  # steps that grow without bound get this far before anything overflows


class Trajectory(NamedTuple):
    """The tensors that a forward pass produced, before they are nested and handed to the user."""

    values: State
    """The state at each output time, stacked; without output times, the last step's result."""
    pieces: State
    """The pieces of all steps for dense output, or of the step in which the event fell, or none."""
    knots: list[float]
    """The times at which the pieces begin and end."""
    crossing: Crossing | None
    readings: Readings | None = None


def integrate(loop: Loop, event: Event | None, stats: Stats) -> Trajectory:
    problem, timeline = loop.problem, loop.problem.timeline
    outputs = OutputCollector(problem, loop.reading_field)
    pieces: list[State] = []
    knots: list[float] = []
    crossing, z = None, problem.z0
    with time_bar("forward", timeline.start, timeline.end, problem.options.progress) as show:
        for attempt in loop.steps(stats):
            z, ends = attempt.step.z1, (attempt.t0, attempt.t1)
            stops_here = event is not None and _ends_past(event, problem, attempt)
            if stops_here or problem.options.dense_output:
                pieces.append(read_piece(problem.stepper, loop.reading_field, attempt.step))
                knots[-1:] = ends
            if event is not None and stops_here:
                crossing = _locate(event, problem, knots[-2:], pieces[-1])
            outputs.read(attempt.step, ends, crossing.reached if crossing else attempt.t1)
            show(attempt.t1)
            if stops_here:
                break
            del attempt  # or its stages would stay alive through the next step
    values = z if timeline.outputs is None else outputs.stacked()
    return Trajectory(values, concatenate(pieces), knots, crossing)


def _ends_past(event: Event, problem: Problem, attempt: Attempt) -> bool:
    if event.has_happened(attempt.t1, attempt.step.z1):
        return True
    timeline = problem.timeline
    if math.isinf(timeline.end) and abs(attempt.t1) > _HORIZON * max(1, abs(timeline.start)):
        raise Interrupted(StepLimitError, "the event has not happened", "It probably never will.")
    return False


@torch.no_grad()
def _locate(event: Event, problem: Problem, ends: list[float], piece: State) -> Crossing:
    times = time_tensor(ends, piece[0].device)
    return event.locate(Dense(ends, times, piece, problem.stepper.interpolant.weights))
