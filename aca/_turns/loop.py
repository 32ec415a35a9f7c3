"""Turns, until no sample is running. It serves every gradient mode, and knows nothing of tapes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.need import is_differentiated
from aca._errors import Interrupted, StepLimitError, warn
from aca._forward.event_function import EXACT_DERIVATIVES, EventFunction
from aca._forward.progress import time_bar
from aca._host import is_any, to_host
from aca._problem.problem import TurnProblem
from aca._replay.generators import saved_draws
from aca._stats import Stats
from aca._torch.autograd import has_graph, transforms_active
from aca._turns import failures
from aca._turns.clock import (
    Verdict,
    advance,
    assess,
    is_finite,
    needs_field,
    propose,
    start_clock,
    stop_row,
)
from aca._turns.danger import SampleDangerWatch
from aca._turns.events import EventWatch
from aca._turns.finish import Finisher, Turn, has_slope
from aca._turns.move import HOST_DTYPES, Hit, Move, Summary
from aca._turns.results import Collector, Results, is_batch
from aca._turns.step import TurnCurve, UnitStep
from aca.solvers.combine import State
from aca.solvers.sample_control import Proposal
from aca.solvers.samples import select
from aca.solvers.stepper import Carry, Interval, VectorField


class Report(NamedTuple):
    """A turn as the host sees it. Reading it is the turn's one wait for the device."""

    move: Move
    t: np.ndarray
    """The signed time before the turn."""
    was_running: np.ndarray
    next_t: np.ndarray
    is_running: np.ndarray
    direction: np.ndarray
    failure: np.ndarray
    error: np.ndarray
    motion: np.ndarray
    is_stiff: np.ndarray
    may_cross: np.ndarray

    @property
    def h(self) -> np.ndarray:
        """The length of each accepted step, and 0 for the other samples."""
        return (self.move.end - self.t) * self.move.moves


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


class TurnLoop:
    """Takes the turns of one solve. `carry` is the result of `stepper.start` at the start."""

    def __init__(
        self,
        problem: TurnProblem,
        field: VectorField,
        carry: Carry,
        listener: Listener,
        stats: Stats,
    ) -> None:
        self._problem, self._field, self._listener, self._stats = problem, field, listener, stats
        self._carry: Carry | None = carry
        self._has_graph = torch.is_grad_enabled() or transforms_active()
        self.state = [*problem.z0, problem.schedule.start_with_grad()]
        """Each sample's members, and its signed time."""
        self.rest = [member.detach() for member in problem.z0]
        """Each sample's input to its first step, which follows any resets at the start."""
        self.failed = torch.zeros_like(problem.schedule.start, dtype=torch.bool)
        self.collector = Collector(problem)
        self.danger = SampleDangerWatch(problem.stepper) if problem.control else None
        event = (
            None if problem.options.event is None else EventFunction(problem.options, problem.field)
        )
        differentiates = self._has_graph or listener.records
        self.events = EventWatch(problem, event, differentiates) if event else None
        self.finisher = Finisher(problem, event, EXACT_DERIVATIVES if self._has_graph else 1)
        self._forced_steps = 0

    def run(self) -> Results:
        problem, extent = self._problem, self._problem.extent
        is_running = self._start()
        with time_bar("forward", extent.start, extent.end, problem.options.progress) as show:
            while is_running:
                is_running = self._turn_or_stop()
                show(self._stats.step_times[-1])
        if forced := self._forced_steps:
            warn(f"{forced} steps of min_step={problem.limits.min_step} missed the tolerance.")
        return self.collector.results(self.state, self.events.count if self.events else None)

    def _start(self) -> bool:
        problem, start = self._problem, self._problem.schedule.start
        assert self._carry is not None
        self._stats.jacobians += self._carry.linearization is not None
        if problem.tolerance is not None or problem.options.on_failure == "stop":
            is_bad = ~is_finite([*problem.z0, *self._carry.slope], start.dim())
            if is_any(is_bad):
                raise self._blamed(failures.bad_start(), is_bad, start, start)
        if self.events is not None and self._listener.records:
            # Until the recorder has seen the event's tensors, it looks for them in every call.
            self._field(problem.schedule.direction * start, problem.z0, self.finisher.event_call())
        self.clock = start_clock(problem, self._field, self._carry.slope)
        return start.numel() > 0

    def _turn_or_stop(self) -> bool:
        self._before = clock = self.clock
        proposal = propose(self._problem, clock)
        try:
            return self._turn(proposal)
        except Interrupted as cause:
            if cause.t is not None:
                raise
            # The cause is the field's, such as the limit on evaluations, and concerns all samples.
            if cause.kind is StepLimitError and self._problem.options.on_failure == "stop":
                self.failed, self.clock = self.failed | clock.running, clock
                return False
            raise self._blamed(cause, clock.running, clock.t, proposal.end) from None

    def _turn(self, proposal: Proposal) -> bool:
        """Take one turn. Returns whether any sample is still running."""
        problem, carry, self._carry = self._problem, self._carry, None
        take_back_draws = saved_draws(proposal.end.device) if self._has_graph else None
        unit = self._step(proposal, needs_field(problem, self._before, proposal), carry)
        verdict = assess(problem, self._before, proposal, unit)
        move, hit, report = self._decide(proposal, verdict, unit)
        problem.field.check_results()
        if report.move.moves.any():
            summary = Summary.of(report.move, report.t)
            if take_back_draws and self._must_retake(unit, report):
                del unit
                take_back_draws()
                unit = self._step(proposal, move.live, carry)
                if problem.tolerance is not None:  # so that the same numbers have been drawn
                    problem.stepper.errors(unit, unit.step)
            curve = unit.curve_for(move, summary)
            del unit
            self._note(report, proposal, move)
            self._finish(curve, move, summary, hit, report)
        else:
            self._note(report, proposal, move)
        return bool(report.is_running.any())

    def _finish(
        self, curve: TurnCurve, move: Move, summary: Summary, hit: Hit | None, report: Report
    ) -> None:
        self._listener.before_finish()
        turn = self.finisher(self._field, self.state[-1], curve, move, summary, hit, self.rest)
        self._listener.after_turn(turn, report, summary, hit)
        self.collector.add(turn, move, hit)
        self.state = turn.z1
        if summary.jumps or hit is not None:
            self._after_resets(hit)

    def _step(self, proposal: Proposal, live: Tensor, carry: Carry | None) -> UnitStep:
        problem, listener, (*z, t) = self._problem, self._listener, self.state
        end = problem.schedule.with_grad(proposal.end, stop_row(self._before, proposal))
        if carry is None:
            listener.before_start()
        unit = UnitStep(problem, self._field, t, end, z, live, self.rest).take(
            listener.choose, carry
        )
        listener.after_step()
        self._stats.jacobians += carry is None and unit.carry.linearization is not None
        return unit

    def _decide(
        self, proposal: Proposal, verdict: Verdict, unit: UnitStep
    ) -> tuple[Move, Hit | None, Report]:
        """Look for events, and move the clock on."""
        problem, clock, events, hit = self._problem, self._before, self.events, None
        is_stiff = self.danger.test_stiffness(unit) if self.danger else None
        may_cross = None
        if events is not None:
            live = verdict.is_accepted & needs_field(problem, clock, proposal)
            curve = unit.curve(live, live)
            may_cross = events.scan(clock.t, proposal.end, curve, verdict.is_accepted, self.rest)
        move, self.clock = advance(problem, clock, proposal, verdict)
        report = self._report(move, verdict, is_stiff, may_cross)
        if events is not None:
            if report.may_cross.any():
                verdict, hit = events.locate(verdict)
                move, self.clock = advance(problem, clock, proposal, verdict, hit)
                report = self._report(move, verdict, is_stiff, None)
            events.release()
        if report.failure.any():
            self._fail(verdict, proposal)
        return move, hit, report

    def _report(self, move: Move, verdict: Verdict, *flags: Tensor | None) -> Report:
        before, after, direction = self._before, self.clock, self._problem.schedule.direction
        no = torch.zeros_like(before.running)
        rows = to_host(
            [
                *(*move, before.t, before.running, after.t, after.running, direction),
                *(verdict.failure, verdict.error, verdict.motion),
                *(no if flag is None else flag for flag in flags),
            ]
        )
        on_host = Move(*(row.astype(dtype) for row, dtype in zip(rows, HOST_DTYPES, strict=False)))
        return Report(on_host, *rows[len(move) :])

    def _fail(self, verdict: Verdict, proposal: Proposal) -> None:
        problem, t, fails = self._problem, self._before.t, verdict.failure != 0
        self.failed = self.failed | fails
        if problem.options.on_failure == "raise":
            rows = to_host(
                [verdict.failure, problem.schedule.direction * t, proposal.end - t, verdict.error]
            )
            cause = failures.explain(problem, *rows[:, np.flatnonzero(rows[0])[0]].tolist())
            raise self._blamed(cause, fails, t, proposal.end)

    def _blamed(self, cause: Interrupted, fails: Tensor, t: Tensor, end: Tensor) -> Interrupted:
        schedule = self._problem.schedule
        true_t, *ends = (schedule.direction * x for x in (t, schedule.start, schedule.end))
        return failures.blame(self._problem, cause, to_host([fails, true_t, end - t, *ends]))

    def _note(self, report: Report, proposal: Proposal, move: Move) -> None:
        """Tell the counts, the danger watch and the user's callback of a turn."""
        problem, stats, moves = self._problem, self._stats, report.move.moves
        if moves.any():
            stats.accepted += 1
            behind = np.where(report.was_running, report.next_t, np.inf).argmin()
            stats.step_times.append(float(report.direction[behind] * report.next_t[behind]))
        else:
            stats.rejected += 1
        if problem.limits.accept_at_min_step:
            self._forced_steps += int((moves & (report.error > 1)).sum())
        if self.danger is not None:
            self.danger.note(report.h, report.error, report.motion, report.is_stiff)
        if (callback := problem.options.callback) is not None:
            t, direction = self._before.t, problem.schedule.direction
            facts: list[Any] = [direction * t, direction * (proposal.end - t), move.moves.clone()]
            t, h, is_accepted = facts if is_batch(problem, facts) else (x.item() for x in facts)
            callback(t, h, problem.field.layout.present_copy(self.state[:-1]), is_accepted)

    def _must_retake(self, unit: UnitStep, report: Report) -> bool:
        """Whether a graph holds a rejected attempt. Its NaN could reach the shared gradients."""
        has_rejections = bool((report.was_running > report.move.moves).any())
        return has_rejections and any(map(has_graph, unit.step.z1))

    def _after_resets(self, hit: Hit | None) -> None:
        is_at_start = self.clock.t == self._problem.schedule.start
        self.rest = select(is_at_start, [x.detach() for x in self.state[:-1]], self.rest)
        may_differentiate = self._listener.records or is_differentiated(self.state[-1:])
        if hit is not None and may_differentiate and is_any(~has_slope(hit)):
            warn("event does not change where it fires, so that time has no gradient.")
