"""The second part of a batched step: outputs, events and resets.

Both passes run the `Finisher`, so the backward pass differentiates the very code that gave the
forward pass its results.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aca._field.field import OtherFunction, call_user, conform
from aca._problem.problem import BatchedProblem
from aca._problem.timelines import BatchedTimeline
from aca._stepping.batched.clock import is_finite
from aca._stepping.batched.events import deciding_value
from aca._stepping.batched.failures import blame
from aca._stepping.batched.step import (
    UNIT,
    BatchedInterpolant,
    Decisions,
    EventHits,
    Summary,
    to_device,
)
from aca._stepping.dense import Interpolant
from aca._stepping.events import EventFunction
from aca._stepping.stiff.constraints import no_root
from aca._torch.host import is_any
from aca.solvers.algebra import State, own_rows, select, spread
from aca.solvers.newton import with_implicit_gradient
from aca.solvers.stepper import Invoke, Step, VectorField

Index = tuple[Tensor, ...]
"""Into a table of outputs: rows, and with a batch axis the samples that they are for."""


@dataclass(slots=True, kw_only=True)
class FinishedStep(Step):
    """A finished step. Its `z0` and `z1` have the signed time as a last member."""

    outputs: State
    """Each has a leading axis for the `Slots`."""
    output_index: Index | None
    """Where those belong in the tables of outputs."""
    packed: State
    """Each member's input and stages, then the step's two ends. Empty if no user will read it."""
    interpolant: BatchedInterpolant | None
    """Given if a readout is still to be called on the step's outputs, which are then empty."""


@dataclass(frozen=True)
class Finisher:
    """Finishes the steps of one pass."""

    problem: BatchedProblem
    event: EventFunction | None
    exact_derivatives: int
    """The order up to which the derivatives of an event's time must be exact."""

    def __call__(
        self,
        field: VectorField,
        t: Tensor,
        interpolant: BatchedInterpolant,
        decisions: Decisions,
        summary: Summary,
        hits: EventHits | None,
        fallback: State,
    ) -> FinishedStep:
        """Finish the step that began at the signed times `t`. `fallback` is as in `UnitStep`."""
        problem = self.problem
        timeline = problem.timeline
        start = problem.step_start(t)
        end = timeline.with_grad(decisions.end, decisions.stop)
        z1 = interpolant.z1
        t1 = torch.where(decisions.accepted, end, t)

        # Read the outputs, and pack the interpolant for dense output.
        outputs: State = []
        output_index = None
        if summary.width and problem.options.readout is None:
            slots = find_slots(timeline, decisions, summary, start, end)
            outputs = read_outputs(problem, interpolant, slots, summary, is_still=end == start)
            output_index = slots.places
        packed = []
        if problem.options.dense_output or (hits is not None and is_any(hits.ends_solve)):
            packed = self._packed(interpolant, decisions, start, end)

        if hits is not None or summary.restarts or summary.jumps:
            # The user's functions get these inputs for the samples that they are not called for.
            own = [x.detach() for x in (*z1, t1)]
            others = select(decisions.accepted, own, [*fallback, timeline.start])

        # Move back to the events, and apply `on_event`.
        if hits is not None:
            theta = self._event_fraction(field, interpolant, hits, start, end, others)
            z1 = select(hits.fires, interpolant.at_one(theta), z1)
            t1 = torch.where(hits.fires, torch.lerp(start, end, theta), t1)
            if problem.options.on_event is not None and is_any(hits.resets):
                assert self.event is not None
                fired = (hits.fired & hits.resets[..., None]).reshape(self.event.shape)
                z1 = self._reset(field, "on_event", hits.resets, [*z1, t1], others, which=fired)

        # Apply `on_jump`.
        if summary.jumps and timeline.batch_dims:
            due = decisions.jump >= 0
            indices = decisions.jump.clamp(min=0)
            z1 = self._reset(field, "on_jump", due, [*z1, t1], others, which=indices)
        else:
            for jump in summary.jumps:  # there are several only under vmap
                due = decisions.jump == jump
                z1 = self._reset(field, "on_jump", due, [*z1, t1], others, which=jump)

        # Solve the constraints again, wherever the state or the field has jumped.
        if problem.constraints is not None and (summary.restarts or hits is not None):
            due = decisions.restarts
            if hits is not None:
                due = due | hits.resets
            if is_any(due):
                z1 = self._consistent(field, due, [*z1, t1], others)

        return FinishedStep(
            interval=UNIT,
            z0=[*interpolant.z0, t],
            z1=[*z1, t1],
            stages=[],
            outputs=outputs,
            output_index=output_index,
            packed=packed,
            interpolant=interpolant if summary.width and not outputs else None,
        )

    def event_call(self) -> OtherFunction:
        """The transform by which the field calls the event function in place of func."""
        event = self.event
        assert event is not None
        return OtherFunction("event", lambda _, t, z: [event.invoke(t, z)])

    def _packed(
        self, interpolant: BatchedInterpolant, decisions: Decisions, start: Tensor, end: Tensor
    ) -> State:
        """`FinishedStep.packed`. A sample whose step is not active gets stages of zero."""
        zeros = [torch.zeros_like(x) for x in interpolant.z0]
        stages = [select(decisions.active, stage, zeros) for stage in interpolant.stages]
        if not stages:
            stages = [zeros] * interpolant.coefficients.shape[1]
        rows = [interpolant.z0, *stages]
        members = [torch.stack(member, end.dim()) for member in zip(*rows, strict=True)]
        return [*members, torch.stack([start, end], -1)]

    def _event_fraction(
        self,
        field: VectorField,
        interpolant: BatchedInterpolant,
        hits: EventHits,
        start: Tensor,
        end: Tensor,
        others: State,
    ) -> Tensor:
        """`hits.theta`, with its gradient as the root of the event's `deciding_value`."""
        rate = torch.where(has_slope(hits), hits.rate, math.inf)

        def newton_step(theta: Tensor) -> Tensor:
            at_event = [*interpolant.at_one(theta), torch.lerp(start, end, theta)]
            *z, t = select(hits.fires, at_event, others)
            (values,) = field(self.problem.timeline.direction * t, z, self.event_call())
            value = deciding_value(values, hits.fired, hits.resets)
            return torch.where(hits.fires, value, 0.0).to(theta.dtype) / rate

        return with_implicit_gradient(hits.theta, newton_step, self.exact_derivatives)

    def _consistent(self, field: VectorField, due: Tensor, state: State, others: State) -> State:
        """The members of `state`, with the constraints solved for the samples that are `due`."""
        problem = self.problem
        *z, t = select(due, state, others)
        members = len(z) - 1 if problem.has_switches else len(z)  # the held values do not move
        transform = problem.constraints.transform(members, self.exact_derivatives, due)
        solve = partial(field, problem.timeline.interval(t, t).first)
        z = solve(z, OtherFunction("constraints", transform))
        if self.event is not None and problem.has_switches:
            # The new values may set off a switch, which may change the constraints in turn.
            none_fired = due.new_zeros(self.event.shape)
            z = self._reset(field, "on_event", due, [*z, t], others, which=none_fired)
            z = solve(z, OtherFunction("constraints", transform))
        dims = due.dim()
        is_lost = due & ~is_finite(z, dims) & is_finite(state[:-1], dims)
        if problem.options.on_failure == "raise" and is_any(is_lost):
            raise blame(problem, no_root(), is_lost, t.detach(), t.detach())
        return select(due, z, state[:-1])

    def _reset(
        self,
        field: VectorField,
        name: str,
        due: Tensor,
        state: State,
        others: State,
        which: Tensor | int,
    ) -> State:
        """The members of `state`, after the reset of those samples that are `due`.

        The reset sees `others` for the other samples. Both states have the signed time last.
        `name` and `which` are as in `reset_call`.
        """
        problem = self.problem
        reset_at = reset_call(problem, name, which)

        def evaluate(inputs: State) -> State:
            *z, t = inputs
            in_place_of_func = OtherFunction(name, lambda _, t, z: reset_at(t, z))
            return field(problem.timeline.direction * t, z, in_place_of_func)

        inputs = select(due, state, others)
        reset = evaluate(inputs)
        if due.dim():
            is_sound = is_finite(reset, 1)
            if is_any(~is_sound):
                # The function is not defined where these samples are. Its NaN would reach the
                # shared gradients, so lend them the input of a sound sample, if possible a due one.
                preference = is_sound * (1 + due)
                lender = preference.argmax(0, keepdim=True)
                lent = [x.detach()[lender] for x in inputs]
                again = evaluate(select(is_sound, inputs, lent))
                reset = select(is_sound, again, [x.detach() for x in reset])
        return select(due, reset, state[:-1])


def reset_call(problem: BatchedProblem, name: str, which: Tensor | int) -> Invoke:
    """The option `name`, "on_jump" or "on_event", as a function of flat states.

    `which` is its last argument: the index of the jump, or the components that have fired.
    """
    layout = problem.field.layout
    function = getattr(problem.options, name)

    def call(t: Tensor, z: State) -> State:
        own = which.clone() if isinstance(which, Tensor) else which
        result = call_user(name, function, t, layout.nest(z), own)
        return conform(layout.align(result), result, layout, name)

    return call


def has_slope(hits: EventHits) -> Tensor:
    """Whether the event function's rate of change can give the event's time a gradient."""
    return hits.rate.abs() > 0


# Reading the outputs that fall in a batched step.
#
# With `per_sample` the host lists each output with its sample, and only those are computed. Where
# the host cannot, as under `vmap`, every sample gets as many slots as the fullest step needs.


class Slots(NamedTuple):
    """Where a step's outputs are. The first two have a leading axis for the slots."""

    places: Index
    """A spare slot has the row after the last."""
    theta: Tensor
    """The fraction of the step; or in a step of length zero, of one of length one."""
    samples: Tensor | None
    """If given, there is a column for each of these, in place of one for each sample."""

    def own(self, x: Tensor) -> Tensor:
        """From an entry for each sample to an entry for each column."""
        return x if self.samples is None else x.index_select(0, self.samples)


def find_slots(
    timeline: BatchedTimeline,
    decisions: Decisions,
    summary: Summary,
    start: Tensor,
    end: Tensor,
    first: int = 0,
) -> Slots:
    """The slots for the outputs of the steps between the signed times `start` and `end`.

    The `first` outputs of each sample are left out.
    """
    assert timeline.outputs is not None
    count = len(timeline.outputs)
    h = end - start
    h = h + (h == 0)  # a length of zero counts as one
    if summary.pairs is not None:
        rows, samples = to_device(summary.pairs, end)
        index = (rows[None], samples)
        theta = (timeline.outputs_with_grad(index) - start[samples]) / h[samples]
        return Slots(index, theta, samples)
    slot_numbers = torch.arange(first, summary.width, device=end.device)
    rows = decisions.first_output + spread(slot_numbers, end[None])
    is_spare = rows >= decisions.last_output
    times = timeline.outputs_with_grad(own_rows(rows.clamp(max=count - 1)))
    theta = (times - start).masked_fill(is_spare, 0) / h
    return Slots(own_rows(rows.masked_fill(is_spare, count)), theta, None)


def read_outputs(
    problem: BatchedProblem,
    interpolant: BatchedInterpolant,
    slots: Slots,
    summary: Summary,
    is_still: Tensor,
) -> State:
    """The state in each slot. `is_still` marks the steps of length zero."""
    timeline = problem.timeline
    theta = slots.theta
    if summary.reads:
        values = interpolant.at(theta, slots.samples)
    else:
        values = [_repeated(slots.own(x), len(theta)) for x in interpolant.z1]
    if timeline.shift is None and problem.tolerance is None and summary.reads:
        # Without error control the slope at a step's end may be NaN, and need not be used.
        return select(theta == 1, [slots.own(x)[None] for x in interpolant.z1], values)
    if timeline.shift is None or not summary.any_zero_length:
        return values
    # In a step of length zero, only the slope tells how an output moves with its time.
    drift = theta * slots.own(timeline.direction * is_still)
    return [
        x + spread(drift.to(x.dtype.to_real()), x) * slots.own(slope.detach())
        for x, slope in zip(values, interpolant.slope, strict=True)
    ]


def pull_outputs(interpolant: Interpolant, slots: Slots, table: Tensor) -> Tensor:
    """Given the cotangent of one member's table, those of its z0 and of its stages, stacked."""
    block = table[slots.places]
    weights = interpolant.weights(slots.theta)
    weight_of_z0 = torch.ones_like(weights[..., :1])
    weights = torch.cat([weight_of_z0, weights], -1).movedim(-1, 0)
    parts = spread(weights.to(block.dtype.to_real()), block[None]) * block
    if slots.samples is None:
        return parts.sum(1)
    by_sample = parts.new_zeros(len(parts), *table.shape[1:])
    return by_sample.index_add_(1, slots.samples, parts[:, 0])


def _repeated(x: Tensor, count: int) -> Tensor:
    return x.expand(count, *x.shape)
