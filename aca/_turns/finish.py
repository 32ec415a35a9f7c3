"""The rest of a turn, once its steps are taken: outputs, events and resets.

Both passes run this, so the backward pass differentiates what the forward pass returned.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._forward.event_function import EventFunction
from aca._host import is_any
from aca._problem.field import OtherFunction, conform, needs_enable_grad
from aca._problem.problem import TurnProblem
from aca._problem.schedule import Schedule
from aca._torch.autograd import is_no_grad_error, transforms_active
from aca._turns.clock import is_finite
from aca._turns.events import first_fired
from aca._turns.move import Hit, Move, Summary
from aca._turns.step import UNIT, TurnCurve
from aca.solvers.combine import State
from aca.solvers.samples import select, spread
from aca.solvers.stepper import Invoke, Step, VectorField


@dataclass(slots=True, kw_only=True)
class Turn(Step):
    """A finished turn. Its `z0` and `z1` have the signed time as a last member."""

    outputs: State
    """Each has a leading axis of `Summary.width`."""
    output_rows: Tensor | None
    """Which output each of those is. Where a sample has fewer, this is one past the last."""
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
        rows = None
        if summary.width:
            outputs, rows = self._read_outputs(curve, move, summary, start, end)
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
            for index in summary.jumps:  # there are several only under vmap
                z1 = self._reset(field, "on_jump", move.jump == index, [*z1, t1], others, index)
        return Turn(
            UNIT, [*curve.z0, t], [*z1, t1], [], outputs=outputs, output_rows=rows, piece=piece
        )

    def _read_outputs(
        self, curve: TurnCurve, move: Move, summary: Summary, start: Tensor, end: Tensor
    ) -> tuple[State, Tensor]:
        schedule = self.problem.schedule
        rows, theta, times = output_fractions(schedule, move, summary, start, end)
        values = (
            curve.at(theta) if summary.reads else [x.expand(len(rows), *x.shape) for x in curve.z1]
        )
        if schedule.shift is None and self.problem.tolerance is None and summary.reads:
            # Without error control the slope at a step's end may be NaN, and need not be used.
            values = select(times == end, [x[None] for x in curve.z1], values)
        elif schedule.shift is not None and summary.any_zero_length:
            drift = theta * schedule.direction * (end == start)
            values = [
                x + spread(drift.to(x.dtype.to_real()), x) * slope.detach()
                for x, slope in zip(values, curve.slope, strict=True)
            ]
        return values, rows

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
        problem, function = self.problem, getattr(self.problem.options, name)
        layout = problem.field.layout

        def call(_: Invoke, t: Tensor, z: State) -> State:
            try:
                result = function(
                    t, layout.nest(z), which.clone() if isinstance(which, Tensor) else which
                )
            except RuntimeError as error:
                if is_no_grad_error(error):
                    raise needs_enable_grad(name) from error
                raise
            return conform(layout.align(result), result, layout, name)

        def evaluate(others: State) -> State:
            *z, t = select(due, state, others)
            return field(problem.schedule.direction * t, z, OtherFunction(name, call))

        reset = evaluate(others)
        if due.dim() and is_any(~(is_sound := due | is_finite(reset, 1))):
            # The function is not defined where these samples are. Its NaN would reach the shared
            # gradients, so lend them the input of a sample that is due.
            lender = due.to(torch.uint8).argmax(0, keepdim=True)
            reset = evaluate(select(is_sound, others, [x.detach()[lender] for x in state]))
        return select(due, reset, state[:-1])


def output_fractions(
    schedule: Schedule, move: Move, summary: Summary, start: Tensor, end: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`Turn.output_rows`, and for each its fraction of the step and its signed time.

    In a step of length zero, the fraction is of a step of length one.
    """
    assert schedule.outputs is not None
    rows = move.first_output + spread(torch.arange(summary.width, device=end.device), end[None])
    is_held, count, h = rows < move.last_output, len(schedule.outputs), end - start
    times = schedule.outputs_with_grad(rows.clamp(max=count - 1))
    theta = (times - start).masked_fill(~is_held, 0) / (h + (h == 0))
    return rows.masked_fill(~is_held, count), theta, times


def has_slope(hit: Hit) -> Tensor:
    """Whether the event function's rate of change can give the event's time a gradient."""
    return hit.rate.abs() > 0
