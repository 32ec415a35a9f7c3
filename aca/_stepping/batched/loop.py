"""The batched loop. It serves every gradient mode, and knows nothing of tapes."""

from __future__ import annotations

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from aca._errors import Interrupted, StepLimitError
from aca._field.side_effects import saved_draws
from aca._problem.problem import BatchedProblem, Chord
from aca._problem.slivers import sliver_length
from aca._stats import Stats
from aca._stepping.batched import failures
from aca._stepping.batched.attempt import Attempt, Attempter, Listener, Report, Steps, conclude
from aca._stepping.batched.clock import Clock, is_finite, propose, rejecting, start_clock
from aca._stepping.batched.events import EventWatch
from aca._stepping.batched.finish import Finisher, has_slope
from aca._stepping.batched.readouts import readout_input
from aca._stepping.batched.results import Collector, Results, is_batch
from aca._stepping.batched.step import (
    BatchedInterpolant,
    Decisions,
    EventHits,
    Summary,
    UnitStep,
    any_set,
)
from aca._stepping.events import FLAT_EVENT, EventFunction
from aca._stepping.progress import time_bar
from aca._stepping.readout import Readout
from aca._stepping.sampling import has_long_step, missed_in_batch
from aca._stepping.stiff.steady import SteadyWatch, never_settles
from aca._torch.host import is_any, to_host
from aca._torch.transforms import has_graph, is_differentiated, transforms_active
from aca.solvers.algebra import State, select
from aca.solvers.newton import EXACT_DERIVATIVES
from aca.solvers.stepper import Carry, VectorField


class BatchedLoop:
    """Takes the steps of one solve. `carry` is the result of `stepper.start` at the start."""

    def __init__(
        self,
        problem: BatchedProblem,
        field: VectorField,
        carry: Carry,
        listener: Listener,
        attempter: Attempter,
        stats: Stats,
    ) -> None:
        self._problem = problem
        self._field = field
        self._listener = listener
        self._stats = stats
        self._attempter = attempter
        self._slope = carry.slope
        self._forms_jacobians = carry.linearization is not None
        self._has_graph = torch.is_grad_enabled() or transforms_active()
        self.state = [*problem.z0, problem.timeline.start_with_grad()]
        """Each sample's members, and its signed time."""
        self.fallback = [member.detach() for member in problem.z0]
        """Each sample's input to its first step, which follows any resets at the start."""
        self.failed = torch.zeros_like(problem.timeline.start, dtype=torch.bool)
        self.collector = Collector(problem)
        self.readout = None if problem.options.readout is None else Readout(problem)
        self._read_out = None if self.readout is None else listener.read_out(self.readout, field)
        event = None
        self.events: EventWatch | None = None
        if problem.options.event is not None:
            event = EventFunction(problem.options, problem.field)
            differentiates = self._has_graph or listener.records
            self.events = EventWatch(problem, event, differentiates)
        exact_derivatives = EXACT_DERIVATIVES if self._has_graph else 1
        self.finisher = Finisher(problem, event, exact_derivatives)
        self._spans: np.ndarray | None = None
        """Each sample's span on the host, if long steps are sampled."""
        if problem.input_guard is not None and problem.input_guard.samples_at_rest:
            (self._spans,) = to_host([problem.span()])
        self._interrupted_h: Tensor | None = None
        """If resets need slivers: the step that each sample takes after its sliver, or else 0."""
        if problem.options.on_event is not None and problem.needs_slivers:
            self._interrupted_h = torch.zeros_like(problem.timeline.start)
        self._rough_steps = problem.rough_steps()
        self._is_step_due = problem.step_chooser(self._listener.records)
        self._steady = SteadyWatch(problem, field) if problem.settles else None
        self.no_gradient: str | None = None
        """Why the results cannot be differentiated, if they cannot."""

    def run(self) -> Results:
        extent = self._problem.extent
        is_running = self._start()
        has_bar = self._problem.options.progress
        bar = time_bar("forward", extent.start, extent.end) if has_bar else nullcontext()
        with bar as show:
            while is_running:
                is_running = self._attempt_or_stop()
                if show is not None:
                    show(self._stats.step_times[-1])
        event_counts = None if self.events is None else self.events.count
        return self.collector.results(self.state, event_counts)

    def _start(self) -> bool:
        """Check the start, and set the clock. Returns whether there is any sample."""
        problem = self._problem
        start = problem.timeline.start
        slope = self._slope
        self._slope = []  # so that it does not outlive the first step
        if problem.tolerance is not None or problem.options.on_failure == "stop":
            is_bad = ~is_finite([*problem.z0, *slope], start.dim())
            if is_any(is_bad):
                raise failures.blame(problem, failures.bad_start(), is_bad, start, start)
        if self.events is not None and self._listener.records:
            # Until the recorder has seen the event's tensors, it looks for them in every call.
            self._field(problem.timeline.direction * start, problem.z0, self.finisher.event_call())
        self.clock = start_clock(problem, self._field, slope)
        return start.numel() > 0

    def _attempt_or_stop(self) -> bool:
        """`_attempt`, with the handling of an interruption that names no sample."""
        problem = self._problem
        clock = self.clock
        try:
            return self._attempt(clock)
        except Interrupted as cause:
            if cause.t is not None:
                raise
            # The cause is the field's, such as the limit on evaluations, and concerns all samples.
            if cause.kind is StepLimitError and problem.options.on_failure == "stop":
                self.failed = self.failed | clock.running
                return False
            end = propose(problem, clock).end
            raise failures.blame(problem, cause, clock.running, clock.t, end) from None
        finally:
            if self._forms_jacobians:
                self._stats.jacobians = 1 + self._attempter.starts

    def _attempt(self, clock: Clock) -> bool:
        """Take one step. Returns whether any sample is still running."""
        problem = self._problem
        take_back_draws = saved_draws(clock.t.device) if self._has_graph else None
        attempt, steps = self._attempter.attempt(clock, self.state, self.fallback)
        report = self._report(clock, attempt, steps)
        if self._spans is not None and has_long_step(problem, report.h, report.error, self._spans):
            attempt, report = self._look_for_inputs(clock, attempt, steps, report)
        attempt, hits, report = self._look_for_events(clock, attempt, report)
        problem.field.check_results()
        if any_set(report.failure):
            self._fail(clock, attempt)
        is_rough = (
            self._rough_steps
            and self._rough_steps.judge(
                report.t, report.decisions.end, report.error, report.decisions.accepted
            ).any()
        )
        if not any_set(report.decisions.accepted):
            self._note(clock, attempt, report)
            return any_set(report.is_running)

        if take_back_draws is not None and _holds_rejected(steps, report):
            # Free that graph, and take the step again for the accepted samples alone.
            del steps
            take_back_draws()
            steps = self._attempter.step(
                clock, attempt.proposal, self.state, attempt.decisions.active, self.fallback
            )
            if problem.tolerance is not None:  # so that the same numbers have been drawn
                problem.stepper.errors(steps, steps.step)

        lists_samples = problem.options.per_sample and not transforms_active()
        summary = Summary.of(report.decisions, report.t, lists_samples)
        interpolant = steps.interpolant_for(attempt.decisions, summary)
        del steps  # frees the stages that the interpolant does not need
        if is_rough or (self._is_step_due and self._is_step_due()):
            self._examine(clock, attempt.decisions, interpolant, hits, bool(is_rough))
        if self._rough_steps:
            is_cut_short = report.next_t != report.decisions.end
            self._rough_steps.restart(
                report.decisions.accepted & (is_cut_short | (report.decisions.jump >= 0))
            )
        self._note(clock, attempt, report)
        before = self.state
        self._finish(interpolant, attempt.decisions, summary, hits, report)
        if self._interrupted_h is not None:
            self._take_slivers(self._interrupted_h, attempt.decisions, hits)
        if self._steady is not None:
            return self._look_for_rest(self._steady, clock, before, attempt.decisions, hits)
        return any_set(report.is_running)

    def _examine(
        self,
        clock: Clock,
        decisions: Decisions,
        interpolant: BatchedInterpolant,
        hits: EventHits | None,
        is_rough: bool,
    ) -> None:
        """A sample that has not taken its whole step gets a chord of no length."""
        problem = self._problem
        is_whole = decisions.active if hits is None else decisions.active & ~hits.fires
        start = problem.timeline.start
        t0, t1 = (torch.where(is_whole, t, start) for t in (clock.t, decisions.end))
        z0, z1 = (select(is_whole, z, self.fallback) for z in (interpolant.z0, interpolant.z1))
        interval = problem.timeline.interval(t0, t1)
        last = torch.where(is_whole, interval.last, interval.first)
        assert problem.examiner is not None
        chord = Chord(interval.first, z0, last, z1)
        is_recorded = self._listener.records
        problem.examiner.refuse_jump(problem, chord, is_rough=is_rough, is_recorded=is_recorded)

    def _take_slivers(
        self, interrupted_h: Tensor, decisions: Decisions, hits: EventHits | None
    ) -> None:
        """Make the step after a reset a sliver, and go on after that as if it had not come."""
        clock = self.clock
        h = clock.controller.h.maximum(interrupted_h * decisions.accepted)
        self._interrupted_h = interrupted_h * ~decisions.accepted
        if hits is not None:
            self._interrupted_h = torch.where(hits.resets, h, self._interrupted_h)
            h = torch.where(hits.resets, h.minimum(sliver_length(self._problem, clock.t)), h)
        self.clock = clock._replace(controller=clock.controller._replace(h=h))

    def _look_for_rest(
        self,
        steady: SteadyWatch,
        clock: Clock,
        before: State,
        decisions: Decisions,
        hits: EventHits | None,
    ) -> bool:
        """End the samples that have settled. Returns whether any is still running."""
        problem = self._problem
        timeline = problem.timeline
        after = self.clock

        # A sample is free to settle if it has moved, and no stop, output or event lies ahead.
        is_free = decisions.accepted & (clock.stop == timeline.last_stop) & timeline.end.isinf()
        if timeline.outputs is not None:
            is_free = is_free & (after.outputs == timeline.outputs.isfinite().sum(0))
        if self.events is not None:
            is_free = is_free & ~self.events.approaches
        if hits is not None:
            is_free = is_free & ~hits.fires

        has_settled, never_will, longest = steady.after_step(is_free, before, self.state)
        fails = never_will & after.running & ~has_settled
        self.failed = self.failed | fails
        if problem.options.on_failure == "raise" and is_any(fails):
            raise failures.blame(problem, never_settles(), fails, clock.t, after.t)
        controller = after.controller.limited(longest, problem.limits)
        running = after.running & ~has_settled & ~fails
        self.clock = after._replace(running=running, controller=controller)
        return is_any(running)

    def _look_for_inputs(
        self, clock: Clock, attempt: Attempt, steps: Steps, report: Report
    ) -> tuple[Attempt, Report]:
        """The attempt with those steps rejected that have passed over an input."""
        problem = self._problem
        decisions = attempt.decisions
        reads = decisions.active if problem.samples_interpolants else None
        interpolant = steps.interpolant(decisions.active, reads)
        end = torch.where(decisions.accepted, decisions.end, clock.t)
        longest = missed_in_batch(problem, interpolant, clock.t, end, attempt.verdict.error)
        if longest is None:
            return attempt, report
        verdict = rejecting(problem, clock, attempt.proposal, attempt.verdict, longest)
        attempt = conclude(problem, clock, attempt.proposal, verdict)
        if self.events is not None:
            self.events.take_back_scan()
        return attempt, self._report(clock, attempt, steps)

    def _report(self, clock: Clock, attempt: Attempt, steps: Steps) -> Report:
        """Tell the host of the attempt, and whether its steps may hold an event."""
        if self.events is None:
            return Report.read(attempt.facts)
        decisions = attempt.decisions
        interpolant = steps.interpolant(decisions.active, decisions.active)
        may_cross = self.events.scan(
            clock.t, decisions.end, interpolant, decisions.accepted, self.fallback
        )
        return Report.read(attempt.facts, may_cross)

    def _look_for_events(
        self, clock: Clock, attempt: Attempt, report: Report
    ) -> tuple[Attempt, EventHits | None, Report]:
        """The attempt as any events have cut it short, those events, and the host's report."""
        problem = self._problem
        events = self.events
        if events is None:
            return attempt, None, report
        hits = None
        if np.any(report.may_cross):
            verdict, hits = events.locate(attempt.verdict)
            attempt = conclude(problem, clock, attempt.proposal, verdict, hits)
            report = Report.read(attempt.facts)
        if problem.tolerance is not None:
            controller = attempt.clock.controller.limited(events.longest_step(), problem.limits)
            attempt = attempt._replace(clock=attempt.clock._replace(controller=controller))
        events.release()
        return attempt, hits, report

    def _finish(
        self,
        interpolant: BatchedInterpolant,
        decisions: Decisions,
        summary: Summary,
        hits: EventHits | None,
        report: Report,
    ) -> None:
        self._listener.before_finish()
        finished = self.finisher(
            field=self._field,
            t=self.state[-1],
            interpolant=interpolant,
            decisions=decisions,
            summary=summary,
            hits=hits,
            fallback=self.fallback,
        )
        self._listener.after_finish(finished, report, summary, hits)
        self.collector.add(finished, decisions, hits)
        if self._read_out is not None:
            for slot in range(summary.width):
                t, z, index = readout_input(
                    self._problem, self.state[-1], interpolant, decisions, summary, slot
                )
                self.collector.add_outputs(index, [x[None] for x in self._read_out(t, z)])
        self.state = finished.z1
        if summary.jumps or summary.restarts or hits is not None:
            self._after_resets(hits)

    def _fail(self, clock: Clock, attempt: Attempt) -> None:
        """Mark the samples that have failed, and raise unless the user has asked to go on."""
        problem = self._problem
        verdict = attempt.verdict
        fails = verdict.failure != 0
        self.failed = self.failed | fails
        if problem.options.on_failure == "raise":
            end = attempt.proposal.end
            true_t = problem.timeline.direction * clock.t
            rows = to_host([verdict.failure, true_t, end - clock.t, verdict.error])
            first = np.flatnonzero(rows[0])[0]
            failure, t, h, error = rows[:, first].tolist()
            cause = failures.explain(problem, failure, t, h, error)
            raise failures.blame(problem, cause, fails, clock.t, end)

    def _note(self, clock: Clock, attempt: Attempt, report: Report) -> None:
        """Move the clock on, count the attempt, and tell the user's callback."""
        problem = self._problem
        stats = self._stats
        self.clock = attempt.clock
        if any_set(report.decisions.accepted):
            stats.accepted += 1
            stats.step_times.append(report.slowest_time())
        else:
            stats.rejected += 1

        callback = problem.options.callback
        if callback is None:
            return
        direction = problem.timeline.direction
        t = direction * clock.t
        h = direction * (attempt.proposal.end - clock.t)
        is_accepted = attempt.decisions.accepted.clone()
        z = problem.field.layout.present_copy(self.state[:-1])
        if is_batch(problem, [t, h, is_accepted]):
            callback(t, h, z, is_accepted)
        else:
            callback(t.item(), h.item(), z, is_accepted.item())

    def _after_resets(self, hits: EventHits | None) -> None:
        """Follow up a step that ended in an event or a reset."""
        self._attempter.after_resets()
        if self.events is not None:
            self.events.after_resets()
        is_at_start = self.clock.t == self._problem.timeline.start
        self.fallback = select(is_at_start, [x.detach() for x in self.state[:-1]], self.fallback)
        may_differentiate = self._listener.records or is_differentiated(self.state[-1:])
        if hits is None or not may_differentiate:
            return
        lacks_slope = ~has_slope(hits) & ~hits.is_switch
        is_flat, is_tied = to_host([lacks_slope, hits.is_tied])
        if is_flat.any():
            self.no_gradient = FLAT_EVENT
        if is_tied.any():
            self.collector.add_tie(hits)


def _holds_rejected(steps: Steps, report: Report) -> bool:
    """Whether a graph holds a rejected attempt. Its NaN could reach the shared gradients."""
    return (
        report.has_rejections()
        and isinstance(steps, UnitStep)
        and any(map(has_graph, steps.step.z1))
    )
