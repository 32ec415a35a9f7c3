"""The forward pass of a solve whose times are floats, so that all samples share their steps.

It serves every gradient mode, and knows nothing of adjoints. From top to bottom:

1. `ScalarLoop.steps` attempts steps, and yields those that the controller accepts.
2. `integrate` runs that loop, watches for the event, and collects the results.
3. `read_outputs` and `pack_interpolant` read the results from one step. The backward pass calls
   them too, so it differentiates exactly the values that were returned.
4. `assemble` makes a `Solution` of the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.state import Layout
from aca._problem.problem import Chord, ScalarProblem
from aca._problem.time_reader import CONSTANT
from aca._problem.timelines import GivenTime, ScalarTimeline, time_tensor
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.dense import DenseOutput, Evaluator, Interpolant, Readings
from aca._stepping.events import longest_step
from aca._stepping.failures import is_past_horizon, never_happens, unsolved_step, why_stalled
from aca._stepping.progress import time_bar
from aca._stepping.readout import ReadOut, Readout, Rows, read_out_afterwards
from aca._stepping.sampling import guard_scalar_step
from aca._stepping.scalar_events import Crossing, Event
from aca._torch.host import is_any
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import Scalar, State
from aca.solvers.control import Stalled
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.order import Array
from aca.solvers.stepper import Carry, Choices, Interval, Step, Stepper, Stepping, VectorField
from aca.solvers.transfer import upload


class Attempt(NamedTuple):
    """A step, and the controller's verdict on it."""

    t0: float
    t1: float
    step: Step
    carry: Carry
    """The carry that the step began with."""
    error: float
    """In units of the tolerance; 0 for a fixed step."""
    is_accepted: bool


class Observer:
    """Is told of a solve's attempts. Subclasses replace the methods that they need."""

    may_change_field = True
    """Whether it runs code of the user's."""

    def before_solve(self, problem: ScalarProblem) -> None:
        """Called before the field's first evaluation, if the solve will take a step."""

    def before_attempt(self, t: float, h: float, z: State) -> None:
        """Called before each attempt to step from `z` at `t` to the time `t + h`."""

    def after_attempt(self, attempt: Attempt) -> None:
        """Called after each attempt, whether it was accepted or not."""


class Callback(Observer):
    """Calls the `callback` option."""

    def __init__(self, callback: Callable[..., object], layout: Layout) -> None:
        self._callback = callback
        self._layout = layout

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
        self.problem = problem
        self.field = field
        self.reading_field = reading_field or field
        """The field for the stages that only outputs need."""
        self.h = 0.0
        """The signed size of the latest attempt."""
        self._stepper = stepper
        self._carry: Carry | None = carry
        self._observers = observers
        self._is_recorded = field is not problem.field

    def steps(self, stats: Stats) -> Iterator[Attempt]:
        """The accepted attempts, from the start to the end of the timeline."""
        problem = self.problem
        timeline = problem.timeline
        tolerance = problem.tolerance
        field = self.field
        stepper = self._stepper

        carry = self._carry
        assert carry is not None  # a loop runs once
        self._carry = None  # so that the first slope is freed after the first step
        if carry.linearization is not None:
            stats.jacobians += 1
        controller = problem.controller(field, carry.slope)
        self.controller = controller

        rough_steps = problem.rough_steps()
        is_step_due = problem.step_chooser(self._is_recorded)
        direction = 0.0 if rough_steps is None else timeline.direction

        t = timeline.start
        end = timeline.end
        z = problem.z0
        while t != end:
            # Choose where the attempt ends.
            t1 = controller.propose(t)
            self.h = t1 - t
            interval = timeline.interval(t, t1)
            for observer in self._observers:
                observer.before_attempt(t, self.h, z)

            # Take the step.
            if carry is None:
                carry = stepper.start(field, interval.first, z)
                if carry.linearization is not None:
                    stats.jacobians += 1
            step = stepper.step(field, interval, z, carry)
            if step.has_failed is not None and is_any(step.has_failed):
                raise unsolved_step()

            # Judge it by its error.
            error = stepper.error_size(field, step, tolerance) if tolerance else 0.0
            problem.field.check_results()
            retake = partial(self._retake, interval, step.choices)
            worst_error = problem.error_with_derivatives(error, abs(self.h), field, step, retake)
            longest = None
            if problem.input_guard is not None:
                worst_error, longest = guard_scalar_step(problem, step, error, worst_error)
            try:
                is_accepted = controller.accept(worst_error)
            except Stalled:
                raise why_stalled(t, abs(self.h), worst_error, problem.limits) from None
            if longest is not None:
                controller.limit_next(longest)
            attempt = Attempt(t, t1, step, carry, error, is_accepted)
            for observer in self._observers:
                observer.after_attempt(attempt)
            is_rough = rough_steps and rough_steps.judge(
                direction * t, direction * t1, error, is_accepted
            )

            # Move on, or try again from the same point.
            if is_accepted:
                t = t1
                z = step.z1
                stats.accepted += 1
                stats.step_times.append(t)
                yield attempt
                # Only now, since an event may have ended the solve before the jump.
                if is_rough or (is_step_due and is_step_due()):
                    self._examine(attempt, bool(is_rough))
                jumps = timeline.jumps_at(t)
                if jumps and rough_steps:
                    rough_steps.restart()
                carry = None if jumps else stepper.next_carry(step)
            else:
                stats.rejected += 1
            del attempt, step  # or the stages would stay alive through the next attempt

    def _examine(self, attempt: Attempt, is_rough: bool) -> None:
        problem = self.problem
        step = attempt.step
        chord = Chord(step.interval.first, step.z0, step.interval.last, step.z1)
        if not any(x.may_change_field for x in self._observers):
            chord = chord._replace(first_slope=attempt.carry.slope)
        assert problem.examiner is not None
        is_recorded = self._is_recorded
        problem.examiner.refuse_jump(problem, chord, is_rough=is_rough, is_recorded=is_recorded)

    def _retake(self, interval: Interval, choices: Choices, z: State) -> tuple[VectorField, Step]:
        """Take an attempt again from the input `z`, to find the error of its derivatives."""
        carry = self._stepper.start(self.field, interval.first, z)
        return self.field, self._stepper.step(self.field, interval, z, carry, choices)


# Running the loop.


class Trajectory(NamedTuple):
    """The tensors that a forward pass produced, before they are nested and handed to the user."""

    last: State
    """The last step's result."""
    tables: State
    """The state or its readout at each output time, stacked; without output times, nothing."""
    interpolants: State
    """Those of all steps for dense output, or that of the step in which the event fell, or none."""
    knots: list[float]
    """The times at which the interpolants begin and end."""
    crossing: Crossing | None
    """Where the event ended the solve, if it did."""

    def flat(self) -> State:
        return [*self.last, *self.tables, *self.interpolants]

    def with_flat(self, flat: State) -> Trajectory:
        members = len(self.last)
        first_interpolant = members + len(self.tables)
        tables = flat[members:first_interpolant]
        return Trajectory(flat[:members], tables, flat[first_interpolant:], *self[3:])


def integrate(
    loop: ScalarLoop, event: Event | None, stats: Stats, read_out: ReadOut | None
) -> Trajectory:
    """Run the loop to the end of the timeline, or until the event happens."""
    problem = loop.problem
    timeline = problem.timeline
    outputs = OutputCollector(problem, loop.reading_field, read_out)
    interpolants: list[State] = []
    knots: list[float] = []
    crossing = None
    z = problem.z0
    has_bar = problem.options.progress
    bar = time_bar("forward", timeline.start, timeline.end) if has_bar else nullcontext()

    with bar as show_progress:
        for attempt in loop.steps(stats):
            step = attempt.step
            z = step.z1
            if event is not None:
                crossing = _find_crossing(event, loop, attempt)
            if crossing or problem.options.dense_output:
                interpolants.append(pack_interpolant(problem.stepper, loop.reading_field, step))
                if not knots:
                    knots.append(attempt.t0)
                knots.append(attempt.t1)
            reached = crossing.reached if crossing else attempt.t1
            outputs.read(step, (attempt.t0, attempt.t1), reached)
            if show_progress is not None:
                show_progress(attempt.t1)
            if crossing:
                break
            del attempt, step  # or the stages would stay alive through the next step

    tables = [] if timeline.outputs is None else outputs.stacked()
    return Trajectory(z, tables, concatenate(interpolants), knots, crossing)


def _find_crossing(event: Event, loop: ScalarLoop, attempt: Attempt) -> Crossing | None:
    """Search an accepted step for the event, and limit the next step so that it can be searched."""
    problem = loop.problem
    timeline = problem.timeline
    step = attempt.step
    h = attempt.t1 - attempt.t0
    stages = interpolant_stages(problem.stepper, loop.reading_field, step)
    interpolant = Interpolant(step.z0, step.z1, stages, h * problem.stepper.extension.weights)
    crossing = event.find(interpolant, attempt.t0, attempt.t1)

    elapsed = abs(attempt.t1 - timeline.start)
    loop.controller.limit_next(longest_step(abs(h), event.roughness, elapsed, problem.span()))
    if not crossing and is_past_horizon(attempt.t1, timeline.start, timeline.end):
        raise never_happens()
    return crossing


# Reading results from a step.


class OutputCollector:
    """The states at the output times that the loop has passed.

    Without a graph they are written in place, into one block that has a row for every output time.
    Otherwise each step adds a block, and the blocks are joined at the end. With `read_out`, its
    results are collected in place of the states.
    """

    def __init__(
        self, problem: ScalarProblem, field: VectorField, read_out: ReadOut | None
    ) -> None:
        self._stepper = problem.stepper
        self._field = field
        self._timeline = problem.timeline
        self._times = problem.timeline.outputs or []
        self._count = 0
        self._in_place = not (torch.is_grad_enabled() or transforms_active())
        self._blocks: list[State] = []
        self._read_out = read_out
        if read_out is not None:
            self._readouts = Rows(len(self._times))
        elif self._times:
            rows = len(self._times) if self._in_place else 0
            self._blocks.append([x.new_empty(rows, *x.shape) for x in problem.z0])

    def read(self, step: Step, ends: tuple[float, float], until: float) -> None:
        """Collect the outputs of an accepted step between the times `ends`, up to `until`."""
        start = self._count
        if start == len(self._times):
            return
        t0, t1 = ends
        next_is_later = (self._times[start].value - until) * (t1 - t0) > 0
        if next_is_later:
            return
        stop = self._timeline.outputs_until(until)
        self._count = stop
        times = self._times[start:stop]
        if self._read_out is not None:
            timeline = self._timeline
            interpolant = interpolant_for(self._stepper, self._field, timeline, step, ends, times)
            for time in times:
                z = read_one(timeline, interpolant, ends, time)
                self._readouts.append(self._read_out(output_time(timeline, time), z))
            return
        out = [rows[start:stop] for rows in self._blocks[0]] if self._in_place else None
        block = read_outputs(self._stepper, self._field, self._timeline, step, ends, times, out=out)
        if out is None:
            self._blocks.append(block)

    def stacked(self) -> State:
        """The outputs along a first axis. There are fewer than times if an event came first."""
        if self._read_out is not None:
            return self._readouts.stacked()
        if not self._in_place:
            return concatenate(self._blocks)
        count = self._count
        return [rows if len(rows) == count else rows[:count].clone() for rows in self._blocks[0]]


def read_outputs(
    stepper: Stepper,
    field: VectorField,
    timeline: ScalarTimeline,
    step: Step,
    ends: tuple[float, float],
    outputs: list[GivenTime],
    out: State | None = None,
) -> State:
    """The state at the times `outputs`, which lie in a step between the times `ends`.

    Each member has the shape (outputs, *shape). It is written into `out`, if that is given.
    """
    first, last = split_at_ends(timeline, ends, outputs)

    inside: State = []
    if first < last:
        times = timeline.given_with_grad(outputs[first:last])
        weights = output_weights(stepper, step.interval.start, step.interval.h, times)
        stages = interpolant_stages(stepper, field, step)
        for m, z0 in enumerate(step.z0):
            own_stages = [stage[m] for stage in stages]
            target = None if out is None else out[m][first:last]
            inside.append(interpolate(z0[None], own_stages, weights, out=target))

    if out is None:
        at_start = _repeat(step.z0, first)
        at_end = _repeat(step.z1, len(outputs) - last)
        return concatenate([block for block in (at_start, inside, at_end) if block])
    if first > 0:
        for rows, z0 in zip(out, step.z0, strict=True):
            rows[:first] = z0
    if last < len(outputs):
        for rows, z1 in zip(out, step.z1, strict=True):
            rows[last:] = z1
    return out


def interpolant_for(
    stepper: Stepper,
    field: VectorField,
    timeline: ScalarTimeline,
    step: Step,
    ends: tuple[float, float],
    outputs: list[GivenTime],
) -> Interpolant:
    """What `read_one` needs for these outputs. It has no stages if all lie at the step's ends."""
    first, last = split_at_ends(timeline, ends, outputs)
    stages = interpolant_stages(stepper, field, step) if first < last else []
    return Interpolant(step.z0, step.z1, stages, stepper.extension.weights)


def read_one(
    timeline: ScalarTimeline, interpolant: Interpolant, ends: tuple[float, float], output: GivenTime
) -> State:
    """The state at one output time, from the interpolant of a step between the times `ends`."""
    if timeline.coincides(output, ends[0]):
        return interpolant.z0
    if timeline.coincides(output, ends[1]):
        return interpolant.z1
    start, h, _, _ = timeline.interval(*ends)
    weights = _weights(interpolant.coefficients, start, h, timeline.given_with_grad([output]))
    stages_by_member = zip(*interpolant.stages, strict=True)
    pairs = zip(interpolant.z0, stages_by_member, strict=True)
    return [interpolate(z0[None], stages, weights)[0] for z0, stages in pairs]


def output_time(timeline: ScalarTimeline, output: GivenTime) -> Scalar:
    time = timeline.given_with_grad([output])
    return time[0] if isinstance(time, Tensor) else output.value


def split_at_ends(
    timeline: ScalarTimeline, ends: tuple[float, float], outputs: list[GivenTime]
) -> tuple[int, int]:
    """The range `first:last` of the outputs that need a step's interpolant.

    The outputs before that range are at the step's start, and those after it are at its end. They
    cost no stage.
    """
    t0, t1 = ends
    first = 0
    last = len(outputs)
    while first < last and timeline.coincides(outputs[first], t0):
        first += 1
    while first < last and timeline.coincides(outputs[last - 1], t1):
        last -= 1
    return first, last


def output_weights(stepper: Stepper, start: Scalar, h: Scalar, times: Array | Tensor) -> Tensor:
    """h·b_i(θ) at θ = (times - start) / h, shaped (times, stages)."""
    return _weights(stepper.extension.weights, start, h, times)


def _weights(
    coefficients: Array | Tensor, start: Scalar, h: Scalar, times: Array | Tensor
) -> Tensor:
    if isinstance(h, Tensor) and not isinstance(times, Tensor):
        times = upload(times, h.dtype, h.device)
    return stage_weights(coefficients, (times - start) / h, h)


def interpolant_stages(stepper: Stepper, field: VectorField, step: Step) -> list[State]:
    """The stages k_i of a step's interpolant. Those that the step lacks are evaluated now."""
    return [stepper.stage(field, step, index) for index in stepper.extension.stages]


def pack_interpolant(stepper: Stepper, field: VectorField, step: Step) -> State:
    """The step's input and the stages of its interpolant. A member is (1, 1 + stages, *shape)."""
    rows = [step.z0, *interpolant_stages(stepper, field, step)]
    return [torch.stack(member).unsqueeze(0) for member in zip(*rows, strict=True)]


def concatenate(blocks: list[State]) -> State:
    return [torch.cat(member) for member in zip(*blocks, strict=True)]


def _repeat(z: State, count: int) -> State:
    return [member.expand(count, *member.shape) for member in z] if count else []


# Making the `Solution`.


def assemble(
    problem: ScalarProblem,
    trajectory: Trajectory,
    event: Event | None,
    stats: Stats,
    readings: Readings | None,
    readout: Readout | None,
) -> Solution:
    """The solution of a solve that took steps. Its dense output reports to `readings`."""
    timeline = problem.timeline
    tables = trajectory.tables
    if readout is not None:
        tables = tables or readout.no_rows(problem)
    crossing = trajectory.crossing
    dense = None
    if trajectory.interpolants:
        dense = _dense_output(problem, trajectory, stats.accepted, readings)
    if event is None or crossing is None or dense is None:
        end = GivenTime(timeline.end, timeline.end_source)
        return _solution(problem, stats, trajectory.last, tables, readout, dense, end)

    event_t = event.differentiable_time(crossing, dense)
    # The state has the value that the search found, and the gradient of the dense output. The dense
    # output's rounding could put the state past the zero, where a restart would miss the event.
    interpolated = dense.at_one(timeline.direction * event_t)
    at_event = [
        found.detach() + (x - x.detach()) for found, x in zip(crossing.z, interpolated, strict=True)
    ]
    last = [x.clone() for x in at_event]
    end = GivenTime(crossing.time)
    return _solution(
        problem, stats, last, tables, readout, dense, end, event_t=event_t, at_event=at_event
    )


def _dense_output(
    problem: ScalarProblem, trajectory: Trajectory, steps: int, readings: Readings | None
) -> DenseOutput:
    """The trajectory's interpolants, which are those of the last few of the solve's `steps`."""
    timeline = problem.timeline
    device = trajectory.interpolants[0].device
    times = time_tensor([timeline.with_grad(t) for t in trajectory.knots], device)
    count = len(trajectory.knots) - 1
    return DenseOutput.of_steps(
        times,
        timeline.direction,
        trajectory.interpolants,
        problem.stepper.extension.weights,
        readings=readings,
        step_numbers=torch.arange(steps - count, steps, device=device),
    )


def stay_at_start(problem: ScalarProblem, stats: Stats, fired: bool) -> Solution:
    """The solution of a solve that takes no step: its span is empty, or its event `fired` at once.

    The field matters only for dense output and for the gradients of times.
    """
    timeline = problem.timeline
    device = problem.z0[0].device
    line = _tangent_line(problem)
    source = timeline.sources[timeline.start] if fired else timeline.end_source
    end = GivenTime(timeline.start, source)
    last = line.at_one(timeline.tensor_of([end], device)[0])
    tables = []
    if timeline.outputs is not None:
        reached = timeline.outputs[: timeline.outputs_until(timeline.start)]
        tables = line.at(timeline.tensor_of(reached, device))
    event_t = timeline.tensor_of([end], device)[0] if fired else None
    dense = line if fired or problem.options.dense_output else None
    solution = _solution(problem, stats, last, tables, None, dense, end, event_t=event_t)
    return read_out_afterwards(problem, solution)


def _tangent_line(problem: ScalarProblem) -> DenseOutput:
    """z0 + (t - t0)·f(t0, z0), as the dense output of a solve that never left its start."""
    timeline = problem.timeline
    z0 = problem.z0
    needs_slope = timeline.shift is not None or problem.options.dense_output
    if needs_slope and problem.options.mass is not None:
        raise OptionError(
            "With mass, a solve that takes no step has no slope to give to dense_output or "
            "to the gradients of times."
        )
    if needs_slope:
        slope = problem.field(timeline.first_time(), z0)
    else:
        slope = [torch.zeros_like(member) for member in z0]
    start = timeline.with_grad(timeline.start)
    length = max(1.0, abs(timeline.start))
    times = time_tensor([start, start + length], z0[0].device)
    interpolants = [torch.stack(rows).unsqueeze(0) for rows in zip(z0, slope, strict=True)]
    return DenseOutput.of_steps(times, 1.0, interpolants, weights=np.ones((1, 1)))


def _solution(
    problem: ScalarProblem,
    stats: Stats,
    last: State,
    tables: State,
    readout: Readout | None,
    dense: DenseOutput | None,
    end: GivenTime,
    *,
    event_t: Tensor | None = None,
    at_event: State | None = None,
) -> Solution:
    """The solution of a solve that stopped at `end`, in the state `last`.

    If an event stopped it, `event_t` is that time with its gradient, and `at_event` is the state.
    """
    timeline = problem.timeline
    layout = problem.field.layout
    options = problem.options
    dtype = reported_dtype(options, layout)

    z1 = layout.present(last)
    z = z1
    if timeline.outputs is not None:
        z = layout.present(tables) if readout is None else readout.nest(tables)
        reached = timeline.outputs[: len(tables[0])]
        t = timeline.tensor_of(reached, layout.device)
    elif event_t is not None:
        t = event_t
    elif end.source != CONSTANT:
        t = timeline.tensor_of([end], layout.device)[0]
    else:
        t = problem.field.time(end.value)

    evaluator = None
    if dense is not None:
        signed_end = dense.direction * end.value
        evaluator = Evaluator(dense, layout, signed_end, timeline.eps, options.dense_output)

    event_times = None
    if event_t is not None:
        event_t = event_t.to(dtype)
        event_times = event_t[None]
    elif options.event is not None:
        event_times = torch.empty(0, dtype=dtype, device=layout.device)
    if evaluator is not None and at_event is not None:
        evaluator = replace(evaluator, last=at_event, event_t=event_t)

    return Solution(
        t=t.to(dtype),
        z=z,
        z1=z1,
        stats=stats,
        event_t=event_t,
        _evaluate=evaluator,
        event_times=event_times,
    )
