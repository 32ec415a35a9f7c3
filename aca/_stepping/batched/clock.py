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
from aca.solvers.algebra import State, pick, select, spread
from aca.solvers.control import ControllerState, Proposal
from aca.solvers.stepper import VectorField
from aca.solvers.tolerance import Tolerance, sample_rms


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
        """Take the tensors of one clock from the iterator, and leave the rest."""
        t, running, stop, outputs = islice(tensors, 4)
        controller = islice(tensors, len(ControllerState._fields))
        return cls(t, running, stop, outputs, ControllerState(*controller))


class Verdict(NamedTuple):
    """Whether each sample's attempt is accepted, and the state of its controller afterwards."""

    is_accepted: Tensor
    failure: Tensor
    """A `Failure` for each sample."""
    error: Tensor
    """In units of the tolerance; 0 for a fixed step."""
    controller: ControllerState


def blank_clock(problem: BatchedProblem) -> Clock:
    """The clock at the start, but for the size of the first step."""
    start = problem.timeline.start
    zeros = torch.zeros_like(start, dtype=torch.long)
    running = torch.ones_like(start, dtype=torch.bool)
    controller = ControllerState.starting_at(torch.zeros_like(start), problem.limits)
    return Clock(t=start, running=running, stop=zeros, outputs=zeros, controller=controller)


def start_clock(problem: BatchedProblem, field: VectorField, slope: State) -> Clock:
    """The clock at the start. Guessing the first step costs one evaluation of `field`."""
    clock = blank_clock(problem)
    if problem.tolerance is None:
        return clock
    h = problem.timeline.first_step
    if h is None:
        h = _guess_first_step(problem, problem.tolerance, field, slope)
    h = problem.guarded_first_step(h)
    return clock._replace(controller=ControllerState.starting_at(h, problem.limits))


def _guess_first_step(
    problem: BatchedProblem, tolerance: Tolerance, field: VectorField, slope: State
) -> Tensor:
    timeline = problem.timeline
    start = timeline.start
    next_stop = torch.where(timeline.stops > start, timeline.stops, timeline.end).amin(0)
    first_time = timeline.interval(start, start).first

    def slope_after(h: Tensor) -> State:
        """The slope at the end of an Euler step of length `h`."""
        h = timeline.direction * h
        t = first_time + h
        pairs = zip(problem.z0, slope, strict=True)
        return field(t, [z + spread(h.to(z.dtype.to_real()), z) * k for z, k in pairs])

    order = problem.stepper.error_order or 1
    room = next_stop - start
    return control.initial_step(slope_after, room, problem.z0, slope, tolerance, order)


def propose(problem: BatchedProblem, clock: Clock) -> Proposal:
    """The end of each sample's next attempt. A sample that is not running stays where it is."""
    timeline = problem.timeline
    stop = pick(timeline.stops, clock.stop) if timeline.stops.shape[0] > 1 else timeline.stops[0]
    if problem.tolerance is not None:
        end, lands = control.propose(clock.t, stop, clock.controller, problem.limits)
    elif timeline.spacing is not None:
        end, lands = control.propose_on_grid(
            clock.t, stop, t0=timeline.start, h=timeline.spacing, eps=timeline.eps
        )
    else:
        end = stop
        lands = clock.running
    return Proposal(torch.where(clock.running, end, clock.t), lands)


def stop_row(clock: Clock, proposal: Proposal) -> Tensor:
    """The row of the stop that each step lands on, or `NO_STOP`."""
    return torch.where(proposal.lands, clock.stop, NO_STOP)


def needs_field(problem: BatchedProblem, clock: Clock, proposal: Proposal) -> Tensor:
    """Which samples' steps depend on the field.

    A step of length zero, as between two resets, matters only to the gradients of its times.
    """
    return clock.running if problem.times_have_grad else proposal.end != clock.t


def assess(problem: BatchedProblem, clock: Clock, proposal: Proposal, unit: UnitStep) -> Verdict:
    """Accept or reject each sample's step, and find the samples that cannot go on."""
    no_error = torch.zeros_like(clock.t)
    no_failure = torch.zeros_like(clock.stop)
    verdict = Verdict(clock.running, no_failure, no_error, clock.controller)
    if problem.tolerance is not None:
        verdict = _control_error(problem, problem.tolerance, clock, proposal, unit)
    elif problem.options.on_failure == "stop":
        is_lost = ~is_finite(unit.step.z1, clock.t.dim())
        verdict = failing(verdict, is_lost, Failure.NOT_FINITE)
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


def rejecting(
    problem: BatchedProblem, clock: Clock, proposal: Proposal, verdict: Verdict, longest: Tensor
) -> Verdict:
    """The verdict with the steps rejected that have missed an input. Their `longest` is finite."""
    has_missed = longest < math.inf
    error = torch.full_like(longest, control.MISSED_INPUT)
    order = problem.stepper.error_order or 1
    _, _, rejected = control.accept_or_reject(
        clock.t, proposal, error, clock.controller, order, problem.limits
    )
    shortened = rejected.limited(longest, problem.limits)
    controller = ControllerState(*select(has_missed, [*shortened], [*verdict.controller]))
    return verdict._replace(is_accepted=verdict.is_accepted & ~has_missed, controller=controller)


def is_finite(z: State, batch_dims: int) -> Tensor:
    """Which samples hold no NaN and no inf. Zero times either of those is NaN."""
    return sample_rms([x.detach() * 0 for x in z], batch_dims) == 0


def _control_error(
    problem: BatchedProblem, tolerance: Tolerance, clock: Clock, proposal: Proposal, unit: UnitStep
) -> Verdict:
    stepper = problem.stepper
    t = clock.t
    error: Any = stepper.error_size(unit, unit.step, tolerance)  # a tensor, in this loop
    error = error.to(t.dtype)
    order = stepper.error_order or 1
    h = proposal.end - t
    worst_error = problem.error_with_derivatives(error, h, unit, unit.step, unit.again)
    is_accepted, has_stalled, controller = control.accept_or_reject(
        t, proposal, worst_error, clock.controller, order, problem.limits
    )
    if (guard := problem.input_guard) is not None and guard.steps_at_rest:
        is_at_rest = guard.is_at_rest(error, tolerance, unit.step.z0, unit.step.z1)
        longest = guard.longest_step(is_at_rest, problem.span())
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
    """The decisions about a step, and the clock after it. An event in `hits` cuts it short."""
    timeline = problem.timeline
    accepted = verdict.is_accepted
    controller = verdict.controller

    # How far each sample gets. At an event, `t` is just before the zero and `reached` just past it.
    arrives = accepted & proposal.lands
    t = torch.where(accepted, proposal.end, clock.t)
    reached = t
    running = clock.running & (verdict.failure == 0)
    reads = accepted if problem.options.dense_output else torch.zeros_like(accepted)
    if hits is not None:
        t = torch.where(hits.fires, torch.lerp(clock.t, proposal.end, hits.theta), t)
        reached = torch.where(hits.fires, torch.lerp(clock.t, proposal.end, hits.past), reached)
        arrives = arrives & ~hits.fires
        running = running & (hits.resets | ~hits.fires)
        reads = reads | hits.fires
        controller = _after_event(problem, clock, proposal, controller, hits)

    # The outputs that the step passes.
    outputs = clock.outputs
    if timeline.outputs is not None:
        outputs = torch.where(accepted, timeline.outputs_until(reached).maximum(outputs), outputs)
        is_inside = outputs > clock.outputs
        if timeline.shift is None:  # an output at the step's end is then just the step's result
            first = pick(timeline.outputs, clock.outputs.clamp(max=len(timeline.outputs) - 1))
            is_inside = is_inside & (first != proposal.end)
        reads = reads | is_inside

    # The stop that it arrives at.
    jump = torch.full_like(outputs, -1)
    if timeline.resets is not None:
        jump = torch.where(arrives, pick(timeline.resets, clock.stop), jump)
    active = accepted & needs_field(problem, clock, proposal)
    stop = stop_row(clock, proposal)
    has_ended = arrives & (clock.stop == timeline.last_stop)
    restarts = torch.zeros_like(arrives)
    if problem.constraints is not None and timeline.jumps is not None:
        restarts = arrives & ~has_ended & timeline.jumps_at(proposal.end)

    decisions = Decisions(
        accepted=accepted,
        active=active,
        end=proposal.end,
        stop=stop,
        first_output=clock.outputs,
        last_output=outputs,
        reads=reads & active,
        jump=jump,
        restarts=restarts,
    )
    running = running & ~has_ended
    passes_stop = arrives & ~has_ended
    next_stop = clock.stop + passes_stop
    return decisions, Clock(t, running, next_stop, outputs, controller)


def _after_event(
    problem: BatchedProblem,
    clock: Clock,
    proposal: Proposal,
    controller: ControllerState,
    hits: EventHits,
) -> ControllerState:
    """Keep the steps on the scale of the events. A field that is easy would let them grow."""
    fitting = (proposal.end - clock.t) * (4 * hits.theta).clamp(min=0.1)
    longest = torch.where(hits.fires & (fitting > 0), fitting, math.inf)
    return controller.limited(longest, problem.limits)
