"""The forward pass: run the loop, watch for the event, and collect what was asked for."""

from __future__ import annotations

from typing import NamedTuple

from aca._stats import Stats
from aca._stepping.dense_interpolant import Interpolant
from aca._stepping.events import longest_step
from aca._stepping.failures import is_past_horizon, never_happens
from aca._stepping.progress import time_bar
from aca._stepping.scalar import Attempt, ScalarLoop
from aca._stepping.scalar_events import Crossing, Event
from aca._stepping.scalar_outputs import (
    OutputCollector,
    concatenate,
    interpolant_stages,
    pack_interpolant,
)
from aca.solvers.algebra_combine import State


class Trajectory(NamedTuple):
    """The tensors that a forward pass produced, before they are nested and handed to the user."""

    values: State
    """The state at each output time, stacked; without output times, the last step's result."""
    interpolants: State
    """Those of all steps for dense output, or that of the step in which the event fell, or none."""
    knots: list[float]
    """The times at which the interpolants begin and end."""
    crossing: Crossing | None


def integrate(loop: ScalarLoop, event: Event | None, stats: Stats) -> Trajectory:
    problem, timeline = loop.problem, loop.problem.timeline
    outputs = OutputCollector(problem, loop.reading_field)
    interpolants: list[State] = []
    knots: list[float] = []
    crossing, z = None, problem.z0
    with time_bar("forward", timeline.start, timeline.end, problem.options.progress) as show:
        for attempt in loop.steps(stats):
            z, ends = attempt.step.z1, (attempt.t0, attempt.t1)
            crossing = None if event is None else _search(event, loop, attempt)
            if crossing or problem.options.dense_output:
                interpolants.append(
                    pack_interpolant(problem.stepper, loop.reading_field, attempt.step)
                )
                knots[-1:] = ends
            outputs.read(attempt.step, ends, crossing.reached if crossing else attempt.t1)
            show(attempt.t1)
            if crossing:
                break
            del attempt  # or its stages would stay alive through the next step
    values = z if timeline.outputs is None else outputs.stacked()
    return Trajectory(values, concatenate(interpolants), knots, crossing)


def _search(event: Event, loop: ScalarLoop, attempt: Attempt) -> Crossing | None:
    stepper, timeline, (t0, t1, step, *_) = loop.problem.stepper, loop.problem.timeline, attempt
    stages = interpolant_stages(stepper, loop.reading_field, step)
    interpolant = Interpolant(step.z0, step.z1, stages, (t1 - t0) * stepper.extension.weights)
    crossing = event.find(interpolant, t0, t1)
    loop.controller.limit_next(
        longest_step(abs(t1 - t0), event.roughness, abs(t1 - timeline.start), loop.problem.span())
    )
    if not crossing and is_past_horizon(t1, timeline.start, timeline.end):
        raise never_happens()
    return crossing
