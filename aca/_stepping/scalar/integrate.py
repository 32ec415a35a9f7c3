"""The forward pass: run the loop, watch for the event, and collect what was asked for."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from aca._problem.problem import Problem
from aca._stats import Stats
from aca._stepping.crossings import Bracket
from aca._stepping.dense import Dense, Readings, time_tensor
from aca._stepping.event_function import HORIZON, never_happens
from aca._stepping.interpolant import Curve
from aca._stepping.progress import time_bar
from aca._stepping.scalar.events import Crossing, Event
from aca._stepping.scalar.loop import Attempt, Loop
from aca._stepping.scalar.outputs import (
    OutputCollector,
    concatenate,
    interpolant_stages,
    read_piece,
)
from aca.solvers.combine import State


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
            bracket = None if event is None else _search(event, loop, attempt)
            if bracket or problem.options.dense_output:
                pieces.append(read_piece(problem.stepper, loop.reading_field, attempt.step))
                knots[-1:] = ends
            if event is not None and bracket:
                crossing = _locate(event, problem, knots[-2:], pieces[-1], bracket)
            outputs.read(attempt.step, ends, crossing.reached if crossing else attempt.t1)
            show(attempt.t1)
            if bracket:
                break
            del attempt  # or its stages would stay alive through the next step
    values = z if timeline.outputs is None else outputs.stacked()
    return Trajectory(values, concatenate(pieces), knots, crossing)


def _search(event: Event, loop: Loop, attempt: Attempt) -> Bracket | None:
    stepper, timeline, (t0, t1, step, *_) = loop.problem.stepper, loop.problem.timeline, attempt
    stages = interpolant_stages(stepper, loop.reading_field, step)
    curve = Curve(step.z0, step.z1, stages, (t1 - t0) * stepper.interpolant.weights)
    bracket = event.search(curve, t0, t1)
    if not bracket and math.isinf(timeline.end) and abs(t1) > HORIZON * max(1, abs(timeline.start)):
        raise never_happens()
    return bracket


@torch.no_grad()
def _locate(
    event: Event, problem: Problem, ends: list[float], piece: State, bracket: Bracket
) -> Crossing:
    times = time_tensor(ends, piece[0].device)
    return event.locate(Dense(ends, times, piece, problem.stepper.interpolant.weights), bracket)
