"""From the results of the scalar loop to a `Solution`."""

from __future__ import annotations

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._problem.problem import ScalarProblem
from aca._problem.times import GivenTime
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.dense import Dense, moment_tensor, tangent_line, time_tensor
from aca._stepping.scalar.dense import Evaluator
from aca._stepping.scalar.events import Event
from aca._stepping.scalar.integrate import Trajectory
from aca.solvers.combine import State


def assemble(
    problem: ScalarProblem, stats: Stats, trajectory: Trajectory, event: Event | None
) -> Solution:
    timeline, (_, interpolants, knots, crossing, readings), dense = (
        problem.timeline,
        trajectory,
        None,
    )
    if interpolants:
        knot_tensor = time_tensor([timeline.with_grad(t) for t in knots], interpolants[0].device)
        dense = Dense(knots, knot_tensor, interpolants, problem.stepper.extension.weights, readings)
    values, end, event_t = trajectory.values, GivenTime(timeline.end, timeline.end_source), None
    if event is not None and crossing is not None and dense is not None:
        end, event_t = GivenTime(crossing.time), event.differentiable_time(crossing, dense)
        if timeline.outputs is None:
            values = dense.at_one(crossing.time, event_t)
    return _solution(problem, stats, values, dense, end, event_t)


def stay_at_start(problem: ScalarProblem, stats: Stats, fired: bool) -> Solution:
    """A solve that takes no step. The field matters only for the gradients of times."""
    timeline, device = problem.timeline, problem.z0[0].device
    needs_slope = timeline.shift is not None or problem.options.dense_output
    if needs_slope and problem.options.mass is not None:
        raise OptionError(
            "With mass, a solve that takes no step has no slope to give to dense_output or "
            "to the gradients of times."
        )
    if needs_slope:
        slope = problem.field(timeline.first_time(), problem.z0)
    else:
        slope = [torch.zeros_like(member) for member in problem.z0]
    line = tangent_line(timeline, problem.z0, slope)
    end = GivenTime(
        timeline.start, timeline.sources[timeline.start] if fired else timeline.end_source
    )
    reached = timeline.outputs_until(timeline.start)
    moments = [end] if timeline.outputs is None else timeline.outputs[:reached]
    values = line.at([t for t, _ in moments], moment_tensor(timeline, moments, device))
    if timeline.outputs is None:
        values = [member[0] for member in values]
    event_t = moment_tensor(timeline, [end], device)[0] if fired else None
    dense = line if fired or problem.options.dense_output else None
    return _solution(problem, stats, values, dense, end, event_t)


def _solution(
    problem: ScalarProblem,
    stats: Stats,
    values: State,
    dense: Dense | None,
    end: GivenTime,
    event_t: Tensor | None,
) -> Solution:
    timeline, layout, options = problem.timeline, problem.field.layout, problem.options
    dtype = reported_dtype(options, layout)
    if timeline.outputs is not None:
        t = moment_tensor(timeline, timeline.outputs[: len(values[0])], layout.device)
    elif event_t is not None:
        t = event_t
    elif end.source:
        t = moment_tensor(timeline, [end], layout.device)[0]
    else:
        t = problem.field.time(end.value)
    eps = max(timeline.eps, 4 * torch.finfo(layout.time_dtype).eps)
    evaluator = (
        None if dense is None else Evaluator(dense, layout, end.value, eps, options.dense_output)
    )
    event_t = None if event_t is None else event_t.to(dtype)
    event_times = None if event_t is None else event_t[None]
    if event_t is None and options.event is not None:
        event_times = torch.empty(0, dtype=dtype, device=layout.device)
    return Solution(t.to(dtype), layout.present(values), stats, event_t, evaluator, event_times)
