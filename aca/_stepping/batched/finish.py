"""The rest of a turn, once its steps are taken: outputs, events and resets.

Both passes run this, so the backward pass differentiates what the forward pass returned.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._host import is_any
from aca._problem.field import OtherFunction, call_user, conform
from aca._problem.problem import TurnProblem
from aca._stepping.batched.clock import is_finite
from aca._stepping.batched.decisions import Hit, Move, Summary
from aca._stepping.batched.events import first_fired
from aca._stepping.batched.outputs import Index, find_slots, read_outputs
from aca._stepping.batched.step import UNIT, TurnCurve
from aca._stepping.event_function import EventFunction
from aca._torch.transforms import transforms_active
from aca.solvers.combine import State
from aca.solvers.samples import select
from aca.solvers.stepper import Invoke, Step, VectorField


@dataclass(slots=True, kw_only=True)
class Turn(Step):
    """A finished turn. Its `z0` and `z1` have the signed time as a last member."""

    outputs: State
    """Each has a leading axis for the `Slots`."""
    output_index: Index | None
    """Where those belong in the tables of outputs."""
    piece: State
    """For dense output: each member's input and stages, and last the ends of the step."""


@dataclass(frozen=True)
class Finisher:
    """Finishes the turns of one pass."""

    problem: TurnProblem
    event: EventFunction | None
    exact_derivatives: int
    """The order up to which the derivatives of an event's time must be exact."""

    def __call__(
        self,
        field: VectorField,
        t: Tensor,
        curve: TurnCurve,
        move: Move,
        summary: Summary,
        hit: Hit | None,
        rest: State,
    ) -> Turn:
        problem, schedule = self.problem, self.problem.schedule
        start, end = problem.step_start(t), schedule.with_grad(move.end, move.stop)
        z1, t1 = curve.z1, torch.where(move.moves, end, t)
        outputs: State = []
        index = None
        if summary.width:
            slots = find_slots(schedule, move, summary, start, end)
            outputs = read_outputs(problem, curve, slots, summary, end == start)
            index = slots.places
        piece = self._piece(curve, move, start, end) if problem.options.dense_output else []
        if hit is not None or summary.jumps:
            # What the user's functions see of the samples that they are not called for.
            own = [x.detach() for x in (*z1, t1)]
            others = select(move.moves, own, [*rest, schedule.start])
        if hit is not None:
            theta = self._event_fraction(field, curve, hit, start, end, others)
            z1 = select(hit.fires, curve.at_one(theta), z1)
            t1 = torch.where(hit.fires, torch.lerp(start, end, theta), t1)
            if problem.options.on_event is not None and is_any(hit.resets):
                assert self.event is not None
                fired = (hit.fired & hit.resets[..., None]).reshape(self.event.shape)
                z1 = self._reset(field, "on_event", hit.resets, [*z1, t1], others, fired)
        if summary.jumps and schedule.batch_dims:
            z1 = self._reset(
                field, "on_jump", move.jump >= 0, [*z1, t1], others, move.jump.clamp(min=0)
            )
        else:
            for jump in summary.jumps:  # there are several only under vmap
                z1 = self._reset(field, "on_jump", move.jump == jump, [*z1, t1], others, jump)
        return Turn(
            UNIT, [*curve.z0, t], [*z1, t1], [], outputs=outputs, output_index=index, piece=piece
        )

    def _piece(self, curve: TurnCurve, move: Move, start: Tensor, end: Tensor) -> State:
        zeros = [torch.zeros_like(x) for x in curve.z0]
        stages = [select(move.live, stage, zeros) for stage in curve.stages]
        rows = [curve.z0, *(stages or [zeros] * curve.coefficients.shape[1])]
        members = [torch.stack(member, end.dim()) for member in zip(*rows, strict=True)]
        return [*members, torch.stack([start, end], -1)]

    def _event_fraction(
        self,
        field: VectorField,
        curve: TurnCurve,
        hit: Hit,
        start: Tensor,
        end: Tensor,
        others: State,
    ) -> Tensor:
        """`hit.theta`, with the gradient that the implicit function theorem gives it.

        These are Newton steps whose residual has value zero: they leave θ where it is, and each
        makes one more order of its derivatives exact.
        """
        theta, direction = hit.theta, self.problem.schedule.direction
        rate = torch.where(has_slope(hit), hit.rate, math.inf)
        for _ in range(self.exact_derivatives):
            at_event = [*curve.at_one(theta), torch.lerp(start, end, theta)]
            *z, t = select(hit.fires, at_event, others)
            (values,) = field(direction * t, z, self.event_call())
            if not (values.requires_grad or transforms_active()):
                break
            value = torch.where(hit.fires, first_fired(values, hit.fired), 0.0)
            theta = theta - (value - value.detach()).to(theta.dtype) / rate
        return theta

    def event_call(self) -> OtherFunction:
        event = self.event
        assert event is not None
        return OtherFunction("event", lambda _, t, z: [event.invoke(t, z)])

    def _reset(
        self, field: VectorField, name: str, due: Tensor, state: State, others: State, which: Any
    ) -> State:
        """The members of `state`, after the reset of those samples that are `due`."""
        problem, reset_at = self.problem, reset_call(self.problem, name, which)

        def evaluate(inputs: State) -> State:
            *z, t = inputs
            return field(
                problem.schedule.direction * t,
                z,
                OtherFunction(name, lambda _, t, z: reset_at(t, z)),
            )

        reset = evaluate(inputs := select(due, state, others))
        if due.dim() and is_any(~(is_sound := is_finite(reset, 1))):
            # The function is not defined where these samples are. Its NaN would reach the shared
            # gradients, so lend them the input of a sound sample, if possible one that is due.
            lender = (is_sound * (1 + due)).argmax(0, keepdim=True)
            again = evaluate(select(is_sound, inputs, [x.detach()[lender] for x in inputs]))
            reset = select(is_sound, again, [x.detach() for x in reset])
        return select(due, reset, state[:-1])


def reset_call(problem: TurnProblem, name: str, which: Any) -> Invoke:
    """`on_jump` or `on_event` on flat states. `which` is its last argument."""
    layout, function = problem.field.layout, getattr(problem.options, name)

    def call(t: Tensor, z: State) -> State:
        own = which.clone() if isinstance(which, Tensor) else which
        result = call_user(name, function, t, layout.nest(z), own)
        return conform(layout.align(result), result, layout, name)

    return call


def has_slope(hit: Hit) -> Tensor:
    """Whether the event function's rate of change can give the event's time a gradient."""
    return hit.rate.abs() > 0
