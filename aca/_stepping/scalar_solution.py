"""From the results of the scalar loop to a `Solution`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._problem.problem import ScalarProblem
from aca._problem.time_reader_times import CONSTANT
from aca._problem.timelines import GivenTime, time_tensor
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.dense import DenseOutput, Evaluator
from aca._stepping.dense_readings import Readings
from aca._stepping.scalar_events import Event
from aca._stepping.scalar_integrate import Trajectory
from aca.solvers.algebra_combine import State


def assemble(
    problem: ScalarProblem,
    trajectory: Trajectory,
    event: Event | None,
    stats: Stats,
    readings: Readings | None,
) -> Solution:
    timeline, (values, interpolants, knots, crossing), dense = problem.timeline, trajectory, None
    if interpolants:
        device, weights = interpolants[0].device, problem.stepper.extension.weights
        times = time_tensor([timeline.with_grad(t) for t in knots], device)
        numbers = torch.arange(stats.accepted - len(knots) + 1, stats.accepted, device=device)
        dense = DenseOutput.of_steps(
            times,
            timeline.direction,
            interpolants,
            weights,
            readings=readings,
            step_numbers=numbers,
        )
    if event is None or crossing is None or dense is None:
        return _solution(
            problem, stats, values, dense, GivenTime(timeline.end, timeline.end_source)
        )
    event_t = event.differentiable_time(crossing, dense)
    # Other rounding could put the state past the zero, where a restart would miss the event.
    pairs = zip(crossing.z, dense.at_one(timeline.direction * event_t), strict=True)
    last = [found.detach() + (x - x.detach()) for found, x in pairs]
    values = [x.clone() for x in last] if timeline.outputs is None else values
    return _solution(problem, stats, values, dense, GivenTime(crossing.time), event_t, last)


def stay_at_start(problem: ScalarProblem, stats: Stats, fired: bool) -> Solution:
    """A solve that takes no step. The field matters only for the gradients of times."""
    timeline, device, line = problem.timeline, problem.z0[0].device, _tangent_line(problem)
    source = timeline.sources[timeline.start] if fired else timeline.end_source
    end, reached = GivenTime(timeline.start, source), timeline.outputs_until(timeline.start)
    if timeline.outputs is None:
        values = line.at_one(timeline.tensor_of([end], device)[0])
    else:
        values = line.at(timeline.tensor_of(timeline.outputs[:reached], device))
    event_t = timeline.tensor_of([end], device)[0] if fired else None
    dense = line if fired or problem.options.dense_output else None
    return _solution(problem, stats, values, dense, end, event_t)


def _tangent_line(problem: ScalarProblem) -> DenseOutput:
    """The dense output of a solve that never left its start: right there in value and slope."""
    timeline, z0 = problem.timeline, problem.z0
    needs_slope = timeline.shift is not None or problem.options.dense_output
    if needs_slope and problem.options.mass is not None:
        raise OptionError(
            "With mass, a solve that takes no step has no slope to give to dense_output or "
            "to the gradients of times."
        )
    slope = problem.field(timeline.first_time(), z0) if needs_slope else map(torch.zeros_like, z0)
    start, length = timeline.with_grad(timeline.start), max(1.0, abs(timeline.start))
    times = time_tensor([start, start + length], z0[0].device)
    interpolants = [torch.stack(rows).unsqueeze(0) for rows in zip(z0, slope, strict=True)]
    return DenseOutput.of_steps(times, 1.0, interpolants, np.ones((1, 1)))


def _solution(
    problem: ScalarProblem,
    stats: Stats,
    values: State,
    dense: DenseOutput | None,
    end: GivenTime,
    event_t: Tensor | None = None,
    at_event: State | None = None,
) -> Solution:
    timeline, layout, options = problem.timeline, problem.field.layout, problem.options
    dtype, evaluator = reported_dtype(options, layout), None
    if timeline.outputs is not None:
        t = timeline.tensor_of(timeline.outputs[: len(values[0])], layout.device)
    elif event_t is not None:
        t = event_t
    elif end.source != CONSTANT:
        t = timeline.tensor_of([end], layout.device)[0]
    else:
        t = problem.field.time(end.value)
    if dense is not None:
        signed_end = dense.direction * end.value
        evaluator = Evaluator(dense, layout, signed_end, timeline.eps, options.dense_output)
    event_t = None if event_t is None else event_t.to(dtype)
    if evaluator is not None and at_event is not None:
        evaluator = replace(evaluator, last=at_event, event_t=event_t)
    event_times = None if event_t is None else event_t[None]
    if event_t is None and options.event is not None:
        event_times = torch.empty(0, dtype=dtype, device=layout.device)
    return Solution(t.to(dtype), layout.present(values), stats, event_t, evaluator, event_times)
