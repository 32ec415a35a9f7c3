"""The first part of a batched step: every running sample makes an attempt, and the host is told."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._stepping.batched.clock import (
    Clock,
    Verdict,
    advance,
    assess,
    needs_field,
    propose,
    stop_row,
)
from aca._stepping.batched.finish import FinishedStep
from aca._stepping.batched.step import (
    HOST_DTYPES,
    BatchedInterpolant,
    Decisions,
    EventHits,
    Summary,
    UnitStep,
)
from aca._stepping.readout import ReadOut, Readout
from aca._torch.host import to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State
from aca.solvers.control import Proposal
from aca.solvers.stepper import Carry, Interval, VectorField


class Steps(Protocol):
    """Steps that have been taken: a `UnitStep`, or the results of a compiled graph."""

    def interpolant(self, moved: Tensor | None, reads: Tensor | None) -> BatchedInterpolant: ...

    def interpolant_for(self, decisions: Decisions, summary: Summary) -> BatchedInterpolant: ...


class Attempt(NamedTuple):
    """The outcome of one attempt. Until `conclude` is given the hits, it assumes no events."""

    proposal: Proposal
    verdict: Verdict
    decisions: Decisions
    clock: Clock
    """After the step."""
    facts: Tensor
    """The rows that `Report.read` copies to the host, stacked."""


class Report(NamedTuple):
    """A step as the host sees it. Reading it is the step's one wait for the device."""

    decisions: Decisions
    h: np.ndarray
    """The length of each accepted step, and 0 for the other samples."""
    t: np.ndarray
    """The signed time before the step."""
    was_running: np.ndarray
    next_t: np.ndarray
    is_running: np.ndarray
    direction: np.ndarray
    failure: np.ndarray
    error: np.ndarray
    may_cross: np.ndarray | None = None
    """Whether the step may hold an event. None unless `read` was given the result of a scan."""

    @classmethod
    def read(cls, facts: Tensor, may_cross: Tensor | None = None) -> Report:
        """`facts` has a row for each of the `Decisions`, and then the fields from `t` on."""
        rows = to_host(facts if may_cross is None else [*facts, may_cross])
        typed_rows = map(np.ndarray.astype, rows, HOST_DTYPES)
        decisions = Decisions(*typed_rows)
        t, *later_fields = rows[len(decisions) :]
        h = (decisions.end - t) * decisions.accepted
        return cls(decisions, h, t, *later_fields)

    def has_rejections(self) -> bool:
        return bool((self.was_running > self.decisions.accepted).any())

    def slowest_time(self) -> float:
        """The true time, after the step, of the sample that is furthest behind."""
        behind = np.where(self.was_running, self.next_t, np.inf).argmin()
        return float(self.direction[behind] * self.next_t[behind])


class Listener:
    """Is told how far a step has come. A tape's writer replaces these methods."""

    records = False

    def __init__(self, problem: BatchedProblem) -> None:
        self._stepper = problem.stepper

    def read_out(self, readout: Readout, field: VectorField) -> ReadOut:
        return readout.through(field)

    def before_start(self) -> None:
        pass

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Any:
        return self._stepper.choose(field, interval, z, carry)

    def after_step(self) -> None:
        pass

    def before_finish(self) -> None:
        pass

    def after_finish(
        self, finished: FinishedStep, report: Report, summary: Summary, hits: EventHits | None
    ) -> None:
        """Called only if some sample moved."""


class Attempter:
    """Makes the attempts of one solve. `carry` is the result of `stepper.start` at its start."""

    def __init__(
        self, problem: BatchedProblem, field: VectorField, listener: Listener, carry: Carry | None
    ) -> None:
        self._problem = problem
        self._field = field
        self._listener = listener
        self._carry = carry
        self._next_carry = carry
        """Only the first attempt has one. Each later attempt calls `stepper.start`."""
        self.starts = 0
        """How often `stepper.start` has been called here."""

    def attempt(self, clock: Clock, state: State, fallback: State) -> tuple[Attempt, Steps]:
        """`state` has the signed time as its last member. `fallback` is as in `UnitStep`."""
        problem = self._problem
        proposal = propose(problem, clock)
        self._carry = self._next_carry
        self._next_carry = None
        active = needs_field(problem, clock, proposal)
        unit = self.step(clock, proposal, state, active, fallback)
        verdict = assess(problem, clock, proposal, unit)
        return conclude(problem, clock, proposal, verdict), unit

    def step(
        self, clock: Clock, proposal: Proposal, state: State, active: Tensor, fallback: State
    ) -> UnitStep:
        """Take the proposed step for the `active` samples."""
        problem = self._problem
        listener = self._listener
        *z, t = state
        if self._carry is None:
            listener.before_start()
            self.starts += 1
        end = proposal.end
        if torch.is_grad_enabled() or transforms_active():
            end = problem.timeline.with_grad(end, stop_row(clock, proposal))
        unit = UnitStep(problem, self._field, t, end, z, active, fallback)
        unit.take(listener.choose, self._carry)
        listener.after_step()
        return unit

    def after_resets(self) -> None:
        pass


def conclude(
    problem: BatchedProblem,
    clock: Clock,
    proposal: Proposal,
    verdict: Verdict,
    hits: EventHits | None = None,
) -> Attempt:
    """Advance the clock, and stack the facts that the host will read."""
    decisions, after = advance(problem, clock, proposal, verdict, hits)
    rows = [  # in the order of the fields of `Report`
        *decisions,
        clock.t,
        clock.running,
        after.t,
        after.running,
        problem.timeline.direction,
        verdict.failure,
        verdict.error,
    ]
    facts = torch.stack(rows)
    return Attempt(proposal, verdict, decisions, after, facts)
