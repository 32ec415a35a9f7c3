"""Where each sample's step ends, and whether it is accepted. These are pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._problem.batched_timeline import NO_STOP
from aca._problem.problem import TurnProblem
from aca._stepping.batched.decisions import Hit, Move
from aca._stepping.batched.failures import Failure
from aca._stepping.batched.step import UnitStep
from aca._stepping.event_function import HORIZON
from aca.solvers import sample_control
from aca.solvers.combine import State
from aca.solvers.rosenbrock import BRIEF_STEP
from aca.solvers.sample_control import Pace, Proposal
from aca.solvers.samples import pick, spread
from aca.solvers.stepper import VectorField
from aca.solvers.tolerance import sample_rms


class Clock(NamedTuple):
    """How far each sample has come. Nothing here has a graph."""

    t: Tensor
    """The signed time."""
    running: Tensor
    stop: Tensor
    """The row of the next stop."""
    outputs: Tensor
    """How many outputs have been read."""
    pace: Pace

    @classmethod
    def from_flat(cls, tensors: Iterator[Tensor]) -> Clock:
        t, running, stop, outputs, *pace = islice(tensors, 4 + len(Pace._fields))
        return cls(t, running, stop, outputs, Pace(*pace))


class Verdict(NamedTuple):
    is_accepted: Tensor
    failure: Tensor
    """A `Failure` for each sample."""
    error: Tensor
    """In units of the tolerance; 0 for a fixed step."""
    pace: Pace


def blank_clock(problem: TurnProblem) -> Clock:
    """The clock at the start, but for the size of the first step."""
    start = problem.schedule.start
    count = torch.zeros_like(start, dtype=torch.long)
    return Clock(start, count == 0, count, count, Pace.starting_at(start * 0, problem.limits))


def start_clock(problem: TurnProblem, field: VectorField, slope: State) -> Clock:
    """Guessing the first step costs one evaluation of `field`."""
    clock, h = blank_clock(problem), problem.first_step
    if problem.tolerance is None:
        return clock
    h = _guess(problem, field, slope) if h is None else h
    return clock._replace(pace=Pace.starting_at(h, problem.limits))


def _guess(problem: TurnProblem, field: VectorField, slope: State) -> Tensor:
    schedule, start = problem.schedule, problem.schedule.start
    ahead = torch.where(schedule.stops > start, schedule.stops, schedule.end).amin(0)
    first = schedule.interval(start, start).first

    def slope_after(h: Tensor) -> State:
        h = schedule.direction * h
        pairs = zip(problem.z0, slope, strict=True)
        return field(first + h, [z + spread(h.to(z.dtype.to_real()), z) * k for z, k in pairs])

    tolerance: Any = problem.tolerance
    order = problem.stepper.error_order or 1
    return sample_control.initial_step(
        slope_after, ahead - start, problem.z0, slope, tolerance, order
    )


def propose(problem: TurnProblem, clock: Clock) -> Proposal:
    """The end of each sample's next attempt. A sample that is not running stays where it is."""
    schedule = problem.schedule
    stop = pick(schedule.stops, clock.stop) if len(schedule.stops) > 1 else schedule.stops[0]
    if problem.tolerance is not None:
        end, lands = sample_control.propose(clock.t, stop, clock.pace, problem.limits)
    elif schedule.spacing is not None:
        grid = schedule.start, schedule.spacing, schedule.eps
        end, lands = sample_control.propose_on_grid(clock.t, stop, *grid)
    else:
        end, lands = stop, clock.running
    return Proposal(torch.where(clock.running, end, clock.t), lands)


def stop_row(clock: Clock, proposal: Proposal) -> Tensor:
    return torch.where(proposal.lands, clock.stop, NO_STOP)


def needs_field(problem: TurnProblem, clock: Clock, proposal: Proposal) -> Tensor:
    """A step of length zero, as between two resets, matters only to the gradients of its times."""
    return clock.running if problem.times_have_grad else proposal.end != clock.t


def assess(problem: TurnProblem, clock: Clock, proposal: Proposal, unit: UnitStep) -> Verdict:
    zeros = torch.zeros_like(clock.t)
    verdict = Verdict(clock.running, torch.zeros_like(clock.stop), zeros, clock.pace)
    if problem.tolerance is not None:
        verdict = _control_error(problem, clock, proposal, unit)
    elif problem.options.on_failure == "stop":
        verdict = failing(verdict, ~is_finite(unit.step.z1, clock.t.dim()), Failure.NOT_FINITE)
    if math.isinf(problem.extent.end):
        horizon = HORIZON * problem.schedule.start.abs().clamp(min=1)
        is_endless = problem.schedule.end.isinf() & (clock.t.abs() > horizon)
        verdict = failing(verdict, is_endless, Failure.NO_EVENT)
    return verdict


def failing(verdict: Verdict, mask: Tensor, failure: Failure) -> Verdict:
    """The verdict with those of the accepted steps that are in `mask` turned into failures."""
    fails = mask & verdict.is_accepted
    return verdict._replace(
        is_accepted=verdict.is_accepted & ~fails,
        failure=torch.where(fails, int(failure), verdict.failure),
    )


def is_finite(z: State, batch_dims: int) -> Tensor:
    return sample_rms([x.detach() * 0 for x in z], batch_dims) == 0


def _control_error(
    problem: TurnProblem, clock: Clock, proposal: Proposal, unit: UnitStep
) -> Verdict:
    stepper, step, t = problem.stepper, unit.step, clock.t
    tolerance: Any = problem.tolerance
    error: Any = stepper.error_size(unit, step, tolerance)
    if problem.options.mass is not None and problem.schedule.jumps is not None:
        # A constraint may have jumped, and no interpolant can follow that.
        is_brief = problem.schedule.jumps_at(t) & (proposal.end - t < BRIEF_STEP * t.abs())
        at_end = tolerance.judge(stepper.errors(unit, step), step.z0, step.z1)
        error = torch.where(is_brief, at_end, error)
    error, order = error.to(t.dtype), stepper.error_order or 1
    judged = error
    if problem.derivative_error is not None:
        h = torch.where(judged <= 1, proposal.end - t, 0.0)
        judged = judged.maximum(problem.derivative_error(unit, step, h, unit.again))
    is_accepted, has_stalled, pace = sample_control.judge(
        t, proposal, judged, clock.pace, order, problem.limits
    )
    if problem.idle is not None:
        longest = problem.idle.longest_step(error, problem.span())
        pace = pace._replace(h=pace.h.minimum(longest).clamp(min=problem.limits.min_step))
    failure = (has_stalled & clock.running) * int(Failure.STALLED)
    return Verdict(is_accepted & clock.running, failure, error, pace)


def advance(
    problem: TurnProblem, clock: Clock, proposal: Proposal, verdict: Verdict, hit: Hit | None = None
) -> tuple[Move, Clock]:
    schedule, moves, pace = problem.schedule, verdict.is_accepted, verdict.pace
    arrives = moves & proposal.lands
    t = reached = torch.where(moves, proposal.end, clock.t)
    running = clock.running & (verdict.failure == 0)
    reads = moves if problem.options.dense_output else torch.zeros_like(moves)
    if hit is not None:
        t, reached = (
            torch.where(hit.fires, torch.lerp(clock.t, proposal.end, theta), t)
            for theta in (hit.theta, hit.past)
        )
        arrives, running = arrives & ~hit.fires, running & (hit.resets | ~hit.fires)
        reads, pace = reads | hit.fires, _after_event(problem, clock, proposal, pace, hit)
    outputs = clock.outputs
    if schedule.outputs is not None:
        outputs = torch.where(moves, schedule.outputs_until(reached).maximum(outputs), outputs)
        is_inside = outputs > clock.outputs
        if schedule.shift is None:  # an output at the step's end is then just the step's result
            first = pick(schedule.outputs, clock.outputs.clamp(max=len(schedule.outputs) - 1))
            is_inside = is_inside & (first != proposal.end)
        reads = reads | is_inside
    jump = torch.full_like(outputs, -1)
    if schedule.resets is not None:
        jump = torch.where(arrives, pick(schedule.resets, clock.stop), jump)
    live, stop = moves & needs_field(problem, clock, proposal), stop_row(clock, proposal)
    move = Move(moves, live, proposal.end, stop, clock.outputs, outputs, reads & live, jump)
    has_ended = arrives & (clock.stop == schedule.last_stop)
    return move, Clock(t, running & ~has_ended, clock.stop + (arrives & ~has_ended), outputs, pace)


def _after_event(
    problem: TurnProblem, clock: Clock, proposal: Proposal, pace: Pace, hit: Hit
) -> Pace:
    """Keep the steps on the scale of the events. A field that is easy would let them grow."""
    fitting = (proposal.end - clock.t) * (4 * hit.theta).clamp(min=0.1)
    h = torch.minimum(pace.h, fitting).clamp(min=problem.limits.min_step)
    return pace._replace(h=torch.where(hit.fires & (fitting > 0), h, pace.h))
