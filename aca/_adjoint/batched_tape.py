"""Taking the batched loop's recorded steps again."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from aca._adjoint.cotangents import ResultsAndCotangents, add, any_batched, any_given, rows_of
from aca._adjoint.readouts import digest, pull_one_by_one
from aca._adjoint.tape import BatchedLog, StepInput, Tape, TapeInputs
from aca._field.replayer import Cotangents, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._stepping.batched.finish import FinishedStep, Finisher, find_slots, pull_outputs
from aca._stepping.batched.readouts import readout_input
from aca._stepping.batched.results import Results, event_rows
from aca._stepping.batched.step import (
    UNIT,
    BatchedInterpolant,
    Decisions,
    DecisionsOnDevice,
    EventHits,
    UnitStep,
    to_device,
)
from aca._stepping.dense import Interpolant
from aca._torch.host import is_any
from aca.solvers.algebra import State, named_rows, spread
from aca.solvers.newton import EXACT_DERIVATIVES
from aca.solvers.order import Array
from aca.solvers.stepper import Step, Stepping, VectorField


class BatchedTape(Tape):
    """The steps of the batched loop. The last member of a state is each sample's time."""

    log: BatchedLog

    def __init__(self, log: BatchedLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        self.problem = log.problem
        if log.problem.timeline.shift is not None:
            self._differentiate_times(inputs.cotangents)
        self.stepper = log.problem.stepper
        self.dense_readings = inputs.readings
        self.cotangents = Results.from_flat(inputs.cotangents, log.lengths)
        self.last_cotangent = self.cotangents.state
        self._has_dense_output = log.problem.options.dense_output
        orders = EXACT_DERIVATIVES if torch.is_grad_enabled() else 1
        self._finisher = Finisher(self.problem, log.event, orders)
        self._is_fallback_smooth: bool | None = None
        self._cached_step: int | None = None
        self._cached_decisions: tuple[Decisions, EventHits | None]

    def _differentiate_times(self, cotangents: Cotangents) -> None:
        """Let the problem's times depend on the replayer's last target, which is their shift."""
        problem = self.problem
        shift = self.replayer.targets[-1]
        is_table = problem.options.grid is not None and shift.is_leaf and shift.dim() > 1
        is_sparse = is_table and shift.is_cpu and not any_batched(cotangents)
        timeline = replace(problem.timeline, shift=shift, has_sparse_gradient=is_sparse)
        self.replayer.totals.sums[-1] = torch.zeros_like(shift) if is_sparse else None
        self.problem = replace(problem, timeline=timeline)

    def decisions(self, n: int) -> tuple[Decisions, EventHits | None]:
        """Step n's move and events, on the device."""
        if self._cached_step != n:
            entry = self.log.entries[n]
            like = self.problem.timeline.start
            hits = None
            if entry.hits is not None:
                # On the host every field has a last axis, which only `fired` needs.
                columns = EventHits(*(to_device(x, like) for x in entry.hits))
                hits = EventHits(*(x[..., 0] for x in columns))._replace(fired=columns.fired)
            decisions = cast(Decisions, DecisionsOnDevice(entry.decisions, like))
            self._cached_decisions = (decisions, hits)
            self._cached_step = n
        return self._cached_decisions

    def lengths(self, n: int) -> Array:
        return self.log.entries[n].h.astype(float)

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> FinishedStep:
        interpolant = self._interpolant(n, self.step(field, n, state, effects, stepper))
        return self.finish_step(field, n, state[-1], interpolant)

    def _interpolant(self, n: int, step: UnitStep) -> BatchedInterpolant:
        decisions, _ = self.decisions(n)
        return step.interpolant_for(decisions, self.log.entries[n].summary)

    def replay(
        self, field: VectorField, step_input: StepInput, state: State, stepper: Stepping | None
    ) -> Step:
        """A plain step is taken only as far as its interpolant. `results` knows the rest."""
        n, checkpoint, end, slack = step_input
        if not self.is_plain(n):
            return super().replay(field, step_input, state, stepper)
        interpolant = self._interpolant(n, self.step(field, n, state, checkpoint.effects, stepper))
        self.check.compare(n, interpolant.z0, interpolant.z1, end[:-1], slack)
        return Step(UNIT, state, interpolant.z1, interpolant.stages)

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> ResultsAndCotangents:
        if isinstance(step, FinishedStep):
            outputs, of_outputs = self._taken_from(n, step)
            tensors, of_tensors = self._pull_readouts(n, step)
            return step.z1 + outputs + tensors, cotangent + of_outputs + of_tensors
        of_input, of_interpolant = self.pull_plain(n, step.z0[-1], cotangent)
        return [*step.z0, *step.z1, *chain(*step.stages)], of_input + of_interpolant

    def is_plain(self, n: int) -> bool:
        """Whether nothing follows the stages of step n but outputs at constant times."""
        has_readouts = self.log.readouts is not None and self.log.entries[n].summary.width
        return not (self._has_more_than_outputs(n) or self.problem.times_have_grad or has_readouts)

    def _has_more_than_outputs(self, n: int) -> bool:
        entry = self.log.entries[n]
        summary = entry.summary
        return bool(entry.hits or summary.jumps or summary.restarts or self._has_dense_output)

    def pull_plain(self, n: int, t: Tensor, cotangent: Cotangents) -> tuple[Cotangents, Cotangents]:
        """The cotangents of a plain step's input, and of its interpolant's end and stages.

        Outputs are linear in those, and so need no graph.
        """
        *of_z1, of_t = cotangent
        members = len(of_z1)
        summary = self.log.entries[n].summary
        extension = self.problem.stepper.extension
        decisions, _ = self.decisions(n)
        stage_count = len(extension.stages) if summary.reads else 0
        rows: list[Cotangents] = [[None] * members for _ in range(1 + stage_count)]
        if summary.width:
            slots = find_slots(self.problem.timeline, decisions, summary, t.detach(), decisions.end)
            interpolant = Interpolant([], [], [], extension.weights)
            for m, table in enumerate(self.cotangents.outputs):
                if table is None:
                    continue
                for row, part in zip(rows, pull_outputs(interpolant, slots, table), strict=False):
                    row[m] = part
        of_z0, *of_stages = rows
        if not summary.reads:  # each output is the result of its step
            of_z1 = add(of_z1, of_z0)
            of_z0 = [None] * members
        return [*of_z0, of_t], [*of_z1, *chain(*of_stages)]

    def step(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> UnitStep:
        """The stages of step n: `take`, without the outputs, events and resets that follow."""
        log = self.log
        problem = self.problem
        decisions, _ = self.decisions(n)
        *z, t = state
        active = None if log.entries[n].summary.all_active else decisions.active
        if active is not None and self._is_fallback_smooth is None:
            self._is_fallback_smooth = self._test_fallback(effects)
        self.replayer.effects.restore(effects)
        end = problem.timeline.with_grad(decisions.end, decisions.stop)
        is_smooth = bool(self._is_fallback_smooth)
        unit_step = UnitStep(problem, field, t, end, z, active, log.fallback, is_smooth)
        return unit_step.take(lambda *_: self._resume(n), stepper=stepper)

    def _test_fallback(self, effects: Snapshot) -> bool:
        """Whether the field's derivative is finite where the idle samples are evaluated."""
        timeline = self.log.problem.timeline
        z = fresh_leaves(self.log.fallback)
        if not timeline.start.is_cpu:
            return False  # asking would take a wait, which costs more than the guards
        self.replayer.effects.restore(effects)
        with torch.enable_grad():
            slope = self.replayer(timeline.interval(timeline.start, timeline.start).first, z)
        # Zeros pull back to zeros, or to NaN where the derivative is not finite.
        zeros: Cotangents = list(map(torch.zeros_like, slope))
        with self.replayer.totals.ignoring():
            pulled = self.replayer.pull(slope, zeros, z, step=0)
        return not any(x is not None and bool(x.any()) for x in pulled)

    def finish_step(
        self,
        field: VectorField,
        n: int,
        t: Tensor,
        interpolant: BatchedInterpolant,
        by_sample: bool = False,
    ) -> FinishedStep:
        """The outputs, events and resets of step n, which began at the times `t`.

        With `by_sample`, every reading of the interpolant has a column for each sample.
        """
        log = self.log
        decisions, hits = self.decisions(n)
        summary = log.entries[n].summary
        if by_sample:
            summary = summary._replace(pairs=None)
        if n in log.before_finish:
            self.replayer.effects.restore(log.before_finish[n])
        return self._finisher(field, t, interpolant, decisions, summary, hits, log.fallback)

    def is_read(self, n: int) -> bool:
        return bool(self.log.entries[n].summary.width) or self._has_more_than_outputs(n)

    def outputs_with_cotangents(
        self, field: VectorField, n: int, step: Step
    ) -> ResultsAndCotangents:
        finished = cast(FinishedStep, step)
        results, of_results = self._taken_from(n, finished)
        if finished.interpolant is not None:
            for slot in self._slots(n):
                more, of_more = self._read_out(n, finished.z0[-1], finished.interpolant, slot)
                results += more
                of_results += of_more
        return results, of_results

    def _pull_readouts(self, n: int, finished: FinishedStep) -> ResultsAndCotangents:
        """The step's start time and its interpolant, with the cotangents from its readouts."""
        interpolant = finished.interpolant
        if interpolant is None:
            return [], []

        def read(leaves: State, slot: int) -> ResultsAndCotangents:
            t, *of_interpolant = leaves
            return self._read_out(n, t, interpolant.with_tensors(of_interpolant), slot)

        tensors = [finished.z0[-1], *interpolant.tensors()]
        return tensors, pull_one_by_one(self.replayer, n, tensors, read, self._slots(n))

    def _slots(self, n: int) -> range:
        has_cotangent = any_given(self.cotangents.outputs)
        return range(self.log.entries[n].summary.width if has_cotangent else 0)

    def _read_out(
        self, n: int, t: Tensor, interpolant: BatchedInterpolant, slot: int
    ) -> ResultsAndCotangents:
        calls = self.log.readouts
        assert calls is not None
        decisions, _ = self.decisions(n)
        summary = self.log.entries[n].summary
        time, z, index = readout_input(self.problem, t, interpolant, decisions, summary, slot)
        number = self.log.first_readouts[n] + slot
        results = calls.replay(self.replayer, number, time, z)
        if type(interpolant) is BatchedInterpolant:  # that of a split step has other values
            self.check.compare_digests(n, digest(results, z), calls.digest_of(number))
        return results, [x if x is None else x[index][0] for x in self.cotangents.outputs]

    def _taken_from(self, n: int, finished: FinishedStep) -> ResultsAndCotangents:
        """The outputs, the time of any event, and last the interpolant."""
        given = self.cotangents
        _, hits = self.decisions(n)
        results = list(finished.outputs)
        of_results: Cotangents = []
        if finished.output_index is not None:
            of_results = [x if x is None else x[finished.output_index] for x in given.outputs]
        if hits is not None and given.event_times[0] is not None:
            results.append(finished.z1[-1][None])
            of_results.append(named_rows(given.event_times[0], event_rows(hits)))
        return results + finished.packed, of_results + self.packed_cotangent(n)

    def packed_cotangent(self, n: int) -> Cotangents:
        """The cotangent of `FinishedStep.packed` for step n."""
        given = self.cotangents.interpolants
        _, hits = self.decisions(n)
        if self._has_dense_output:
            return rows_of(given, n)
        if hits is None or not is_any(hits.ends_solve):
            return []
        mask = hits.ends_solve
        return [x if x is None else x * spread(mask, x) for x in rows_of(given, 0)]
