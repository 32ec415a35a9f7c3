"""Taking the scalar loop's recorded steps again, and finding the cotangents that enter each.

Outputs are linear in a step's input and stages. So while times are constants, the cotangents of the
outputs become cotangents of those by one matrix product, and the interpolant needs no graph.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.cotangents import ResultsAndCotangents, add, any_batched, rows_of, weighted_rows
from aca._adjoint.scalar_readouts import ScalarReadouts
from aca._adjoint.tape import ScalarLog, Tape, TapeInputs
from aca._field.replayer import Cotangents
from aca._field.side_effects import Snapshot
from aca._problem.timelines import GivenTime, ScalarTimeline
from aca._stepping.dense import Reading
from aca._stepping.scalar import output_weights, pack_interpolant, read_outputs, split_at_ends
from aca.solvers.algebra import Scalar, State
from aca.solvers.order import Array
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.transfer import take_rows

UNEXPLAINED = 1e-4  # the share of an interpolant's cotangent that its readings may miss
CANCELLED = 0.1  # the weight, in that whole, of readings that may have cancelled each other


class ScalarTape(Tape):
    """The steps of the scalar loop."""

    log: ScalarLog

    def __init__(self, log: ScalarLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        self.stepper = log.stepper
        self.timeline = log.timeline
        if self.timeline.shift is not None:
            self.timeline = replace(self.timeline, shift=self.replayer.targets[-1])
        members = len(self.checkpoints[self.steps].z)
        self.last_cotangent = inputs.cotangents[:members]
        of_tables = inputs.cotangents[members : members + log.tables]
        of_interpolants = inputs.cotangents[members + log.tables :]
        of_states: Cotangents = [None] * members
        self.readouts: ScalarReadouts | None = None
        if log.readouts is None:
            of_states = of_tables or of_states
        else:
            rows = _rows_by_step(log, (log.timeline.outputs or [])[: _count_rows(of_tables)])
            self.readouts = ScalarReadouts(self, log, self.timeline, of_tables, rows)
        self.outputs = OutputCotangents(log, of_states, of_interpolants, inputs.readings)

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Step:
        stepper = stepper or self.stepper
        interval = self.interval(n)
        members = len(self.replayer.field.layout.shapes)
        z = state[:members]
        carried = state[members:]
        self.replayer.effects.restore(effects)
        carry = Carry(state=carried) if carried else stepper.start(field, interval.first, z)
        choices = self._resume(n)
        return stepper.step(field, interval, z, carry, choices)

    def interval(self, n: int) -> Interval:
        return self.timeline.interval(*self.log.ends(n))

    def lengths(self, n: int) -> Array:
        return np.array([abs(self.times[n + 1] - self.times[n])])

    def is_read(self, n: int) -> bool:
        return self.outputs.touches(n) or bool(self.readouts and self.readouts.times_in(n))

    def outputs_with_cotangents(
        self, field: VectorField, n: int, step: Step
    ) -> ResultsAndCotangents:
        field = self.field_for_outputs(field, n)
        results, of_results = self.outputs.read_again(field, self.timeline, n, step)
        if self.readouts is None:
            return results, of_results
        readouts, of_readouts = self.readouts.with_graphs(field, n, step)
        return results + readouts, of_results + of_readouts

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> ResultsAndCotangents:
        field = self.field_for_outputs(field, n)
        results = list(step.z1)
        if len(cotangent) > len(step.z1):  # the next step has used the carried state too
            results += self._carried(n, step)
        if not self.log.has_linear_outputs:
            outputs, of_outputs = self.read_to_pull(field, n, step)
            return results + outputs, cotangent + of_outputs
        direct = self.outputs.of_step(n)
        of_results = list(add(cotangent, direct.z1))
        for index, of_stage in direct.stages.items():
            results += self.stepper.stage(field, step, index)
            of_results += of_stage
        if direct.z0:
            results += step.z0
            of_results += direct.z0
        return results, of_results

    def read_to_pull(self, field: VectorField, n: int, step: Step) -> ResultsAndCotangents:
        """`outputs_with_cotangents`, with any readouts already pulled back as far as the step."""
        results, of_results = self.outputs.read_again(field, self.timeline, n, step)
        if self.readouts is None:
            return results, of_results
        tensors, of_tensors = self.readouts.pulled_back(field, n, step)
        return results + tensors, of_results + of_tensors

    def field_for_outputs(self, field: VectorField, n: int) -> VectorField:
        """`field`, for the stages that step n evaluates on demand after it has been taken."""
        if n not in self.log.before_reading:
            return field
        calls_before_callback, effects = self.log.before_reading[n]
        calls = count()

        def resuming(t: Scalar, z: State, transform: Transform | None = None) -> State:
            if next(calls) == calls_before_callback:
                self.replayer.effects.restore(effects)
            return field(t, z, transform)

        return resuming

    def pull_substep(
        self, interval: Interval, z: Callable[[], State], cotangent: State
    ) -> tuple[Cotangents, Tensor] | None:
        """The pullback of a step over any interval, and its error norms, if that is compiled."""
        return None

    def _carried(self, n: int, step: Step) -> State:
        if not self.log.hands_on(n):
            return []
        carry = self.stepper.next_carry(step)
        return [] if carry is None else carry.state


@dataclass
class StepCotangents:
    """Cotangents for one step. An empty list stands for zeros."""

    z0: Cotangents = field(default_factory=list)
    z1: Cotangents = field(default_factory=list)
    stages: dict[int, Cotangents] = field(default_factory=dict)


class Outputs(NamedTuple):
    """Times at which the user read the state. Each cotangent has a row for each time."""

    times: list[GivenTime]
    cotangents: Cotangents


class OutputCotangents:
    """The cotangents of the outputs and of dense output, sorted by the step that they enter.

    Args:
        log: The steps.
        values: For each member, the cotangent of its outputs, of shape (times, *shape).
        interpolants: For each member, the cotangent of the packed interpolants of the last few
            steps, of shape (steps, 1 + stages, *shape). A step's first row is for its input.
        readings: Where those interpolants were read.
    """

    def __init__(
        self, log: ScalarLog, values: Cotangents, interpolants: Cotangents, readings: list[Reading]
    ) -> None:
        self._log = log
        self._values = values
        self._interpolants = interpolants
        self._first_packed = log.steps - _count_rows(interpolants)
        """The first step whose interpolant has a cotangent."""
        times = log.timeline.outputs
        self._outputs = times[: _count_rows(values)] if times else []
        self._step_rows = _rows_by_step(log, self._outputs)
        self._readings = readings

    def touches(self, n: int) -> bool:
        """Whether step n may have any cotangent besides that of its result."""
        return n >= self._first_packed or n in self._step_rows or n - 1 in self._step_rows

    def read_again(
        self, field: VectorField, timeline: ScalarTimeline, n: int, step: Step
    ) -> ResultsAndCotangents:
        """The interpolant and outputs of step n with their graphs, and their cotangents.

        This is slower than `of_step`, and also gives the gradients of times.
        """
        stepper = self._log.stepper
        results: State = []
        cotangents: Cotangents = []
        if n >= self._first_packed:
            row = n - self._first_packed
            results += pack_interpolant(stepper, field, step)
            cotangents += rows_of(self._interpolants, slice(row, row + 1))
        if (rows := self._step_rows.get(n)) is not None:
            ends = self._log.ends(n)
            results += read_outputs(stepper, field, timeline, step, ends, self._outputs[rows])
            cotangents += rows_of(self._values, rows)
        return results, cotangents

    def of_step(self, n: int) -> StepCotangents:
        """The cotangents that enter the input, result and stages of step n directly.

        If a step's last stage is also the next step's first, its cotangent is deferred to that next
        step, which saves evaluating the stage twice.
        """
        found = StepCotangents()
        if not self.touches(n):
            return found
        own_stages = len(self._log.stepper.extension.stages)
        if self._defers(n):
            own_stages -= 1
        self._add_own(found, n, range(own_stages), with_ends=True)
        deferred = self.deferred(n - 1)
        if deferred:
            found.stages[0] = add(found.stages.get(0, []), deferred)
        return found

    def deferred(self, n: int) -> Cotangents:
        """The cotangent of step n's last stage, if `of_step` gives it to the next step."""
        found = StepCotangents()
        stages = self._log.stepper.extension.stages
        if n >= 0 and self._defers(n):
            self._add_own(found, n, range(len(stages) - 1, len(stages)), with_ends=False)
        return found.stages.get(stages[-1], [])

    def inside(self, n: int, of_readouts: Outputs | None = None) -> Outputs:
        """Every time in step n at which the user read the state, in order, and the cotangents."""
        rows = self._step_rows.get(n, slice(0))
        times = self._outputs[rows]
        values = rows_of(self._values, rows) if self._outputs else []
        if of_readouts is not None:
            times, values = of_readouts
        dense_times, dense_values = self.dense_inside(n)
        if not dense_times:
            return Outputs(times, values)
        values = _joined([values, dense_values]) if times else dense_values
        times = times + list(map(GivenTime, dense_times))
        direction = self._log.timeline.direction
        order = sorted(range(len(times)), key=lambda i: direction * times[i].value)
        return Outputs([times[i] for i in order], rows_of(values, order))

    def dense_inside(self, n: int) -> tuple[list[float], Cotangents]:
        """The times at which step n's interpolant was read, in any order, and the cotangents."""
        times: list[float] = []
        blocks: list[Cotangents] = []
        for reading, rows in self._readings_by_step.get(n, ()):
            times += (self._log.timeline.direction * take_rows(reading.times, rows)).tolist()
            block: Cotangents = [None] * len(self._values)
            block[reading.member] = take_rows(reading.cotangent, rows)
            blocks.append(block)
        if not times and n >= self._first_packed:
            # The times are unknown; see `has_readings`. The cotangent of the interpolant's first
            # row is the sum of theirs, so it stands for them, in the middle of the step.
            middle = sum(self._log.ends(n)) / 2
            packed = rows_of(self._interpolants, n - self._first_packed)
            return [middle], rows_of(packed, slice(1))
        return times, _joined(blocks)

    def has_readings(self, n: int) -> bool:
        """Whether `dense_inside` accounts for the cotangent of step n's interpolant.

        It does not if that came from a nested backward pass, or from a derivative of dense output.
        """
        if n < self._first_packed or any_batched(self._interpolants):
            return True
        t0, t1 = self._log.ends(n)
        times, values = self.dense_inside(n)
        weights = output_weights(self._log.stepper, t0, t1 - t0, np.array(times))
        implied = weighted_rows(torch.nn.functional.pad(weights, (1, 0), value=1.0), values)
        scale = 1 + float(weights.abs().max())
        of_interpolant = rows_of(self._interpolants, n - self._first_packed)
        for packed, explained, value in zip(of_interpolant, implied, values, strict=True):
            if packed is None:
                continue
            # The cotangents at an event's time may cancel, which leaves their rounding.
            size = packed.norm() + (0 if value is None else CANCELLED * scale * value.norm())
            miss = packed if explained is None else packed - explained
            if miss.norm() > UNEXPLAINED * size:
                return False
        return True

    @cached_property
    def _readings_by_step(self) -> dict[int, list[tuple[Reading, list[int]]]]:
        """For each step, the readings that have times in it, each with the rows of those times."""
        found = defaultdict(list)
        for reading in self._readings:
            rows = defaultdict(list)
            for row, n in enumerate(reading.steps.tolist()):
                rows[n].append(row)
            for n in rows:
                found[n].append((reading, rows[n]))
        return found

    def _defers(self, n: int) -> bool:
        log = self._log
        return log.has_linear_outputs and log.stepper.extension.ends_with_slope and log.hands_on(n)

    def _add_own(self, found: StepCotangents, n: int, columns: range, *, with_ends: bool) -> None:
        """Add the cotangents of step n's interpolant and outputs, for these interpolant stages."""
        log = self._log
        stages = log.stepper.extension.stages
        if n >= self._first_packed:
            packed = rows_of(self._interpolants, n - self._first_packed)
            found.z0 = rows_of(packed, 0)
            found.stages = {stages[c]: rows_of(packed, 1 + c) for c in columns}
        rows = self._step_rows.get(n)
        if rows is None:
            return
        t0, t1 = log.ends(n)
        outputs = self._outputs[rows]
        # Outputs before `first` are the step's input, and those from `last` on are its result.
        first, last = split_at_ends(log.timeline, (t0, t1), outputs)
        values = rows_of(self._values, rows)
        if with_ends:
            found.z0 = add(found.z0, _sum(values, slice(0, last)))
            found.z1 = _sum(values, slice(last, len(outputs)))
        if first < last:
            times = np.array([output.value for output in outputs[first:last]])
            weights = output_weights(log.stepper, t0, t1 - t0, times)
            weights = weights[:, columns.start : columns.stop]
            parts = weighted_rows(weights, rows_of(values, slice(first, last)))
            for i, column in enumerate(columns):
                stage = stages[column]
                found.stages[stage] = add(found.stages.get(stage, []), rows_of(parts, i))


def _rows_by_step(log: ScalarLog, outputs: list[GivenTime]) -> dict[int, slice]:
    """The outputs of each step that has any. An output on a step time is the earlier step's."""
    direction = log.timeline.direction
    rows: dict[int, slice] = {}
    for row, output in enumerate(outputs):
        n = bisect_left(log.times, direction * output.value, 1, key=lambda t: direction * t) - 1
        first_row = rows[n].start if n in rows else row
        rows[n] = slice(first_row, row + 1)
    return rows


def _count_rows(cotangents: Cotangents) -> int:
    for cotangent in cotangents:
        if cotangent is not None:
            return len(cotangent)
    return 0


def _sum(cotangents: Cotangents, rows: slice) -> Cotangents:
    if rows.stop <= rows.start:
        return []
    if rows.stop == rows.start + 1:
        return rows_of(cotangents, rows.start)
    return [None if cotangent is None else cotangent[rows].sum(0) for cotangent in cotangents]


def _joined(blocks: list[Cotangents]) -> Cotangents:
    """The blocks' rows, one after the other. Each block must have a member that is not None."""
    joined: Cotangents = []
    for parts in zip(*blocks, strict=True):
        like = next((part for part in parts if part is not None), None)
        if like is None:
            joined.append(None)
            continue
        pieces = [
            like.new_zeros(_count_rows(block), *like.shape[1:]) if part is None else part
            for part, block in zip(parts, blocks, strict=True)
        ]
        joined.append(torch.cat(pieces))
    return joined
