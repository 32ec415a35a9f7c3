"""The first part of a turn: each running sample attempts a step, and the host is told."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from aca._host import to_host
from aca._problem.problem import TurnProblem
from aca._stepping.batched.clock import (
    Clock,
    Verdict,
    advance,
    assess,
    needs_field,
    propose,
    stop_row,
)
from aca._stepping.batched.decisions import HOST_DTYPES, Hit, Move, Summary
from aca._stepping.batched.finish import Turn
from aca._stepping.batched.step import TurnCurve, UnitStep
from aca._torch.transforms import transforms_active
from aca.solvers.combine import State
from aca.solvers.sample_control import Proposal
from aca.solvers.stepper import Carry, Interval, VectorField


class Steps(Protocol):
    """Steps that have been taken: a `UnitStep`, or what a compiled graph returned."""

    def curve(self, moved: Tensor | None, reads: Tensor | None) -> TurnCurve: ...

    def curve_for(self, move: Move, summary: Summary) -> TurnCurve: ...


class Attempt(NamedTuple):
    """Everything as it stands if no sample has an event."""

    proposal: Proposal
    verdict: Verdict
    move: Move
    clock: Clock
    """After the turn."""
    facts: Tensor
    """For `Report.read`."""


class Report(NamedTuple):
    """A turn as the host sees it. Reading it is the turn's one wait for the device."""

    move: Move
    h: np.ndarray
    """The length of each accepted step, and 0 for the other samples."""
    t: np.ndarray
    """The signed time before the turn."""
    was_running: np.ndarray
    next_t: np.ndarray
    is_running: np.ndarray
    direction: np.ndarray
    failure: np.ndarray
    error: np.ndarray
    may_cross: np.ndarray | None = None

    @classmethod
    def read(cls, facts: Tensor, may_cross: Tensor | None = None) -> Report:
        rows = to_host(facts if may_cross is None else [*facts, may_cross])
        move = Move(*map(np.ndarray.astype, rows, HOST_DTYPES))
        t, *others = rows[len(move) :]
        return cls(move, (move.end - t) * move.moves, t, *others)


class Listener:
    """Is told how far a turn has come. A tape's writer replaces these methods."""

    records = False

    def __init__(self, problem: TurnProblem) -> None:
        self._stepper = problem.stepper

    def before_start(self) -> None:
        pass

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Any:
        return self._stepper.choose(field, interval, z, carry)

    def after_step(self) -> None:
        pass

    def before_finish(self) -> None:
        pass

    def after_turn(self, turn: Turn, report: Report, summary: Summary, hit: Hit | None) -> None:
        """Called only if some sample moved."""


class Attempter:
    """Makes the attempts of one solve. `carry` is the result of `stepper.start` at its start."""

    def __init__(
        self, problem: TurnProblem, field: VectorField, listener: Listener, carry: Carry | None
    ) -> None:
        self._problem, self._field, self._listener = problem, field, listener
        self._next_carry = self._carry = carry
        self.starts = 0
        """How often it has called `stepper.start`."""

    def attempt(self, clock: Clock, state: State, rest: State) -> tuple[Attempt, Steps]:
        """`state` has the signed time as its last member."""
        problem, proposal = self._problem, propose(self._problem, clock)
        self._carry, self._next_carry = self._next_carry, None
        unit = self.step(clock, proposal, state, needs_field(problem, clock, proposal), rest)
        verdict = assess(problem, clock, proposal, unit)
        return conclude(problem, clock, proposal, verdict), unit

    def step(
        self, clock: Clock, proposal: Proposal, state: State, live: Tensor, rest: State
    ) -> UnitStep:
        problem, listener, (*z, t) = self._problem, self._listener, state
        if self._carry is None:
            listener.before_start()
            self.starts += 1
        end = proposal.end
        if torch.is_grad_enabled() or transforms_active():
            end = problem.schedule.with_grad(end, stop_row(clock, proposal))
        unit = UnitStep(problem, self._field, t, end, z, live, rest).take(
            listener.choose, self._carry
        )
        listener.after_step()
        return unit

    def after_resets(self) -> None:
        pass


def conclude(
    problem: TurnProblem,
    clock: Clock,
    proposal: Proposal,
    verdict: Verdict,
    hit: Hit | None = None,
) -> Attempt:
    move, after = advance(problem, clock, proposal, verdict, hit)
    times = (clock.t, clock.running, after.t, after.running, problem.schedule.direction)
    facts = torch.stack([*move, *times, verdict.failure, verdict.error])
    return Attempt(proposal, verdict, move, after, facts)
