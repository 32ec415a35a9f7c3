"""Where each sample's step ends, and whether it is accepted. These are pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._problem.timelines import NO_STOP
from aca._stepping.batched.failures import Failure
from aca._stepping.batched.step import Decisions, EventHits, UnitStep
from aca._stepping.failures import is_past_horizon
from aca.solvers import control
from aca.solvers.algebra import State, pick, spread
from aca.solvers.control import ControllerState, Proposal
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
    controller: ControllerState

    @classmethod
    def from_flat(cls, tensors: Iterator[Tensor]) -> Clock:
        t, running, stop, outputs, *controller = islice(tensors, 4 + len(ControllerState._fields))
        return cls(t, running, stop, outputs, ControllerState(*controller))


class Verdict(NamedTuple):
    is_accepted: Tensor
    failure: Tensor
    """A `Failure` for each sample."""
    error: Tensor
    """In units of the tolerance; 0 for a fixed step."""
    controller: ControllerState


def blank_clock(problem: BatchedProblem) -> Clock:
    """The clock at the start, but for the size of the first step."""
    start = problem.timeline.start
    count = torch.zeros_like(start, dtype=torch.long)
    running = torch.ones_like(start, dtype=torch.bool)
    controller = ControllerState.starting_at(torch.zeros_like(start), problem.limits)
    return Clock(start, running, count, count, controller)


def start_clock(problem: BatchedProblem, field: VectorField, slope: State) -> Clock:
    """Guessing the first step costs one evaluation of `field`."""
    clock, h = blank_clock(problem), problem.timeline.first_step
    if problem.tolerance is None:
        return clock
    h = _guess(problem, field, slope) if h is None else h
    return clock._replace(controller=ControllerState.starting_at(h, problem.limits))


def _guess(problem: BatchedProblem, field: VectorField, slope: State) -> Tensor:
    timeline, start = problem.timeline, problem.timeline.start
    ahead = torch.where(timeline.stops > start, timeline.stops, timeline.end).amin(0)
    first = timeline.interval(start, start).first

    def slope_after(h: Tensor) -> State:
        h = timeline.direction * h
        pairs = zip(problem.z0, slope, strict=True)
        return field(first + h, [z + spread(h.to(z.dtype.to_real()), z) * k for z, k in pairs])

    tolerance: Any = problem.tolerance
    order = problem.stepper.error_order or 1
    return control.initial_step(slope_after, ahead - start, problem.z0, slope, tolerance, order)


def propose(problem: BatchedProblem, clock: Clock) -> Proposal:
    """The end of each sample's next attempt. A sample that is not running stays where it is."""
    timeline = problem.timeline
    stop = pick(timeline.stops, clock.stop) if timeline.stops.shape[0] > 1 else timeline.stops[0]
    if problem.tolerance is not None:
        end, lands = control.propose(clock.t, stop, clock.controller, problem.limits)
    elif timeline.spacing is not None:
        grid = timeline.start, timeline.spacing, timeline.eps
        end, lands = control.propose_on_grid(clock.t, stop, *grid)
    else:
        end, lands = stop, clock.running
    return Proposal(torch.where(clock.running, end, clock.t), lands)


def stop_row(clock: Clock, proposal: Proposal) -> Tensor:
    return torch.where(proposal.lands, clock.stop, NO_STOP)


def needs_field(problem: BatchedProblem, clock: Clock, proposal: Proposal) -> Tensor:
    """A step of length zero, as between two resets, matters only to the gradients of its times."""
    return clock.running if problem.times_have_grad else proposal.end != clock.t


def assess(problem: BatchedProblem, clock: Clock, proposal: Proposal, unit: UnitStep) -> Verdict:
    zeros = torch.zeros_like(clock.t)
    verdict = Verdict(clock.running, torch.zeros_like(clock.stop), zeros, clock.controller)
    if problem.tolerance is not None:
        verdict = _control_error(problem, clock, proposal, unit)
    elif problem.options.on_failure == "stop":
        verdict = failing(verdict, ~is_finite(unit.step.z1, clock.t.dim()), Failure.NOT_FINITE)
    if unit.step.has_failed is not None:
        verdict = failing(verdict, unit.step.has_failed, Failure.UNSOLVED)
    if math.isinf(problem.extent.end):
        is_endless = is_past_horizon(clock.t, problem.timeline.start, problem.timeline.end)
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
    problem: BatchedProblem, clock: Clock, proposal: Proposal, unit: UnitStep
) -> Verdict:
    stepper, step, t = problem.stepper, unit.step, clock.t
    tolerance: Any = problem.tolerance
    error: Any = stepper.error_size(unit, step, tolerance)
    error, order = error.to(t.dtype), stepper.error_order or 1
    worst_error = problem.error_with_derivatives(error, proposal.end - t, unit, step, unit.again)
    is_accepted, has_stalled, controller = control.accept_or_reject(
        t, proposal, worst_error, clock.controller, order, problem.limits
    )
    if problem.idle is not None:
        longest = problem.idle.longest_step(error, problem.span())
        controller = controller.limited(longest, problem.limits)
    failure = torch.where(has_stalled & clock.running, int(Failure.STALLED), int(Failure.NONE))
    return Verdict(is_accepted & clock.running, failure, error, controller)


def advance(
    problem: BatchedProblem,
    clock: Clock,
    proposal: Proposal,
    verdict: Verdict,
    hits: EventHits | None = None,
) -> tuple[Decisions, Clock]:
    timeline, accepted, controller = problem.timeline, verdict.is_accepted, verdict.controller
    arrives = accepted & proposal.lands
    t = reached = torch.where(accepted, proposal.end, clock.t)
    running = clock.running & (verdict.failure == 0)
    reads = accepted if problem.options.dense_output else torch.zeros_like(accepted)
    if hits is not None:
        t, reached = (
            torch.where(hits.fires, torch.lerp(clock.t, proposal.end, theta), t)
            for theta in (hits.theta, hits.past)
        )
        arrives, running = arrives & ~hits.fires, running & (hits.resets | ~hits.fires)
        reads, controller = (
            reads | hits.fires,
            _after_event(problem, clock, proposal, controller, hits),
        )
    outputs = clock.outputs
    if timeline.outputs is not None:
        outputs = torch.where(accepted, timeline.outputs_until(reached).maximum(outputs), outputs)
        is_inside = outputs > clock.outputs
        if timeline.shift is None:  # an output at the step's end is then just the step's result
            first = pick(timeline.outputs, clock.outputs.clamp(max=len(timeline.outputs) - 1))
            is_inside = is_inside & (first != proposal.end)
        reads = reads | is_inside
    jump = torch.full_like(outputs, -1)
    if timeline.resets is not None:
        jump = torch.where(arrives, pick(timeline.resets, clock.stop), jump)
    active, stop = accepted & needs_field(problem, clock, proposal), stop_row(clock, proposal)
    has_ended, restarts = arrives & (clock.stop == timeline.last_stop), torch.zeros_like(arrives)
    if problem.constraints is not None and timeline.jumps is not None:
        restarts = arrives & ~has_ended & timeline.jumps_at(proposal.end)
    decisions = Decisions(
        accepted, active, proposal.end, stop, clock.outputs, outputs, reads & active, jump, restarts
    )
    return decisions, Clock(
        t, running & ~has_ended, clock.stop + (arrives & ~has_ended), outputs, controller
    )


def _after_event(
    problem: BatchedProblem,
    clock: Clock,
    proposal: Proposal,
    controller: ControllerState,
    hits: EventHits,
) -> ControllerState:
    """Keep the steps on the scale of the events. A field that is easy would let them grow."""
    fitting = (proposal.end - clock.t) * (4 * hits.theta).clamp(min=0.1)
    return controller.limited(
        torch.where(hits.fires & (fitting > 0), fitting, math.inf), problem.limits
    )
