"""The forward loop. It serves every gradient mode, and knows nothing of adjoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.state import Layout
from aca._problem.problem import ScalarProblem
from aca._problem.time_reader import CONSTANT
from aca._problem.timelines import GivenTime, ScalarTimeline, time_tensor
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.dense import DenseOutput, Evaluator, Interpolant, Readings
from aca._stepping.events import longest_step
from aca._stepping.failures import is_past_horizon, never_happens, unsolved_step, why_stalled
from aca._stepping.progress import time_bar
from aca._stepping.scalar_events import Crossing, Event
from aca._torch.host import is_any
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State
from aca.solvers.control import Stalled
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.stepper import Carry, Interval, Step, Stepper, Stepping, VectorField
from aca.solvers.transfer import upload


class Attempt(NamedTuple):
    """A step, and the controller's verdict on it."""

    t0: float
    t1: float
    step: Step
    carry: Carry
    error: float
    """In units of the tolerance; 0 for a fixed step."""
    is_accepted: bool


class Observer:
    """Is told of a solve's attempts. Subclasses replace the methods that they need."""

    def before_solve(self, problem: ScalarProblem) -> None:
        """Called before the field's first evaluation, if the solve will take a step."""

    def before_attempt(self, t: float, h: float, z: State) -> None:
        pass

    def after_attempt(self, attempt: Attempt) -> None:
        pass


class Callback(Observer):
    """Calls the `callback` option."""

    def __init__(self, callback: Callable[..., object], layout: Layout) -> None:
        self._callback, self._layout = callback, layout

    def after_attempt(self, attempt: Attempt) -> None:
        z = self._layout.present_copy(attempt.step.z0)
        self._callback(attempt.t0, attempt.t1 - attempt.t0, z, attempt.is_accepted)


class ScalarLoop:
    """Takes the steps of one solve, with parts that are fixed when it is made.

    `carry` is the result of `stepper.start` at the problem's start. The caller makes that first
    evaluation, since the choice of parts may depend on what it shows.
    """

    def __init__(
        self,
        problem: ScalarProblem,
        field: VectorField,
        stepper: Stepping,
        carry: Carry,
        observers: Sequence[Observer] = (),
        reading_field: VectorField | None = None,
    ) -> None:
        self.problem, self.field, self._stepper = problem, field, stepper
        self._carry: Carry | None = carry
        self._observers = observers
        self.reading_field = reading_field or field
        """The field for the stages that only outputs need."""
        self.h = 0.0
        """The signed size of the latest attempt."""

    def steps(self, stats: Stats) -> Iterator[Attempt]:
        """The accepted attempts, from the start to the end of the timeline."""
        problem, timeline, stepper = self.problem, self.problem.timeline, self._stepper
        field, tolerance = self.field, problem.tolerance
        t, z, end = timeline.start, problem.z0, timeline.end
        carry, self._carry = self._carry, None
        assert carry is not None  # a loop runs once
        if carry.linearization is not None:
            stats.jacobians += 1
        self.controller = controller = problem.controller(field, carry.slope)
        while t != end:
            t1 = controller.propose(t)
            self.h, interval = t1 - t, timeline.interval(t, t1)
            for observer in self._observers:
                observer.before_attempt(t, self.h, z)
            if carry is None:
                carry = stepper.start(field, interval.first, z)
                if carry.linearization is not None:
                    stats.jacobians += 1
            step = stepper.step(field, interval, z, carry)
            if step.has_failed is not None and is_any(step.has_failed):
                raise unsolved_step()
            error = stepper.error_size(field, step, tolerance) if tolerance else 0.0
            problem.field.check_results()
            retake = partial(self._retake, interval, step.choices)
            worst = problem.error_with_derivatives(error, abs(self.h), field, step, retake)
            try:
                attempt = Attempt(t, t1, step, carry, error, controller.accept(worst))
            except Stalled:
                raise why_stalled(t, abs(self.h), worst, problem.limits) from None
            if problem.idle is not None:
                controller.limit_next(problem.idle.longest_step(error, problem.span()))
            for observer in self._observers:
                observer.after_attempt(attempt)
            if attempt.is_accepted:
                t, z = t1, step.z1
                stats.accepted += 1
                stats.step_times.append(t)
                yield attempt
                carry = None if timeline.jumps_at(t) else stepper.next_carry(step)
            else:
                stats.rejected += 1
            del attempt, step  # or the stages would stay alive through the next attempt

    def _retake(self, interval: Interval, choices: Any, z: State) -> tuple[VectorField, Step]:
        carry = self._stepper.start(self.field, interval.first, z)
        return self.field, self._stepper.step(self.field, interval, z, carry, choices)


# Reading a step: the outputs that fall in it, or its interpolant, which is its input and stages.
#
# Both passes read through these functions, so the backward pass differentiates what was returned.


class OutputCollector:
    """The outputs so far. Without a graph they go straight into their final place."""

    def __init__(self, problem: ScalarProblem, field: VectorField) -> None:
        self._stepper, self._field, self._timeline = problem.stepper, field, problem.timeline
        self._times, self._count = problem.timeline.outputs or [], 0
        self._in_place = not (torch.is_grad_enabled() or transforms_active())
        rows = len(self._times) if self._in_place else 0
        self._blocks = [[x.new_empty(rows, *x.shape) for x in problem.z0]] if self._times else []

    def read(self, step: Step, ends: tuple[float, float], until: float) -> None:
        """Collect the outputs of an accepted step, up to the time `until`."""
        start, times = self._count, self._times
        if start == len(times) or (times[start].value - until) * (ends[1] - ends[0]) > 0:
            return
        self._count = stop = self._timeline.outputs_until(until)
        out = [rows[start:stop] for rows in self._blocks[0]] if self._in_place else None
        block = read_outputs(
            self._stepper, self._field, self._timeline, step, ends, times[start:stop], out
        )
        if out is None:
            self._blocks.append(block)

    def stacked(self) -> State:
        if not self._in_place:
            return concatenate(self._blocks)
        count = self._count
        return [rows if len(rows) == count else rows[:count].clone() for rows in self._blocks[0]]


def split_at_ends(
    timeline: ScalarTimeline, ends: tuple[float, float], outputs: list[GivenTime]
) -> tuple[int, int]:
    """The range of a step's outputs that need its interpolant. Those at its ends cost no stage."""
    first, last = 0, len(outputs)
    while first < last and timeline.coincides(outputs[first], ends[0]):
        first += 1
    while first < last and timeline.coincides(outputs[last - 1], ends[1]):
        last -= 1
    return first, last


def read_outputs(
    stepper: Stepper,
    field: VectorField,
    timeline: ScalarTimeline,
    step: Step,
    ends: tuple[float, float],
    outputs: list[GivenTime],
    out: State | None = None,
) -> State:
    """The state at the output times within a step, stacked; in `out`, if that is given."""
    first, last = split_at_ends(timeline, ends, outputs)
    inner: State = []
    if first < last:
        times = timeline.given_with_grad(outputs[first:last])
        weights = output_weights(stepper, step.interval.start, step.interval.h, times)
        stages = interpolant_stages(stepper, field, step)
        inner = [
            interpolate(
                z[None], [k[m] for k in stages], weights, out[m][first:last] if out else None
            )
            for m, z in enumerate(step.z0)
        ]
    if out is None:
        at_start, at_end = _repeat(step.z0, first), _repeat(step.z1, len(outputs) - last)
        return concatenate([block for block in (at_start, inner, at_end) if block])
    for rows, z in ((slice(0, first), step.z0), (slice(last, len(outputs)), step.z1)):
        for block, member in zip(out, z if rows.start < rows.stop else (), strict=False):
            block[rows] = member
    return out


def pack_interpolant(stepper: Stepper, field: VectorField, step: Step) -> State:
    """The step's input and the stages of its interpolant, stacked, under a step axis of one."""
    rows = [step.z0, *interpolant_stages(stepper, field, step)]
    return [torch.stack(member).unsqueeze(0) for member in zip(*rows, strict=True)]


def concatenate(blocks: list[State]) -> State:
    return [torch.cat(member) for member in zip(*blocks, strict=True)]


def output_weights(stepper: Stepper, start: Any, h: Any, times: Any) -> Tensor:
    if isinstance(h, Tensor) and not isinstance(times, Tensor):
        times = upload(times, h.dtype, h.device)
    return stage_weights(stepper.extension.weights, (times - start) / h, h)


def interpolant_stages(stepper: Stepper, field: VectorField, step: Step) -> list[State]:
    return [stepper.stage(field, step, index) for index in stepper.extension.stages]


def _repeat(z: State, count: int) -> State:
    return [member.expand(count, *member.shape) for member in z] if count else []


# The forward pass: run the loop, watch for the event, and collect what was asked for.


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
    has_bar = problem.options.progress
    with time_bar("forward", timeline.start, timeline.end) if has_bar else nullcontext() as show:
        for attempt in loop.steps(stats):
            z, ends = attempt.step.z1, (attempt.t0, attempt.t1)
            crossing = None if event is None else _search(event, loop, attempt)
            if crossing or problem.options.dense_output:
                interpolants.append(
                    pack_interpolant(problem.stepper, loop.reading_field, attempt.step)
                )
                knots[-1:] = ends
            outputs.read(attempt.step, ends, crossing.reached if crossing else attempt.t1)
            if show is not None:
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


# From the results of the scalar loop to a `Solution`.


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
