"""Taking the scalar loop's recorded steps again."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.cotangents import add, any_batched, rows_of, weighted_rows
from aca._adjoint.tape import ScalarLog, Tape, TapeInputs
from aca._field.replayer import Cotangents, Pulled
from aca._field.side_effects import Snapshot
from aca._problem.timelines import GivenTime, ScalarTimeline
from aca._stepping.dense import Reading
from aca._stepping.scalar import output_weights, pack_interpolant, read_outputs, split_at_ends
from aca.solvers.algebra import Scalar, State
from aca.solvers.order import Array
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.transfer import take_rows


class ScalarTape(Tape):
    """The steps of the scalar loop."""

    log: ScalarLog

    def __init__(self, log: ScalarLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        cotangents = inputs.cotangents
        members = len(self.checkpoints[0].z)
        outputs = OutputCotangents(log, cotangents[:members], cotangents[members:], inputs.readings)
        self.outputs, self.last_cotangent = outputs, outputs.of_last_state
        self.stepper, self.timeline = log.stepper, log.timeline
        if self.timeline.shift is not None:
            self.timeline = replace(self.timeline, shift=self.replayer.targets[-1])

    def lengths(self, n: int) -> Array:
        return np.array([abs(self.times[n + 1] - self.times[n])])

    def is_read(self, n: int) -> bool:
        return self.outputs.touches(n)

    def readings(self, field: VectorField, n: int, step: Step) -> tuple[State, Cotangents]:
        return self.outputs.read_again(self.reading(field, n), self.timeline, n, step)

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> tuple[State, Cotangents]:
        field = self.reading(field, n)
        results = step.z1 + self._carried(n, step) if len(cotangent) > len(step.z1) else step.z1
        if self.timeline.shift is not None:
            readings, weights = self.outputs.read_again(field, self.timeline, n, step)
            return results + readings, cotangent + weights
        direct = self.outputs.of_step(n)
        results, weights = [*results], [*add(cotangent, direct.z1)]
        for index, weight in direct.stages.items():
            results += self.stepper.stage(field, step, index)
            weights += weight
        return (results + step.z0, weights + direct.z0) if direct.z0 else (results, weights)

    def reading(self, field: VectorField, n: int) -> VectorField:
        """`field`, for the stages that step n evaluates on demand after it has been taken."""
        if n not in self.log.before_reading:
            return field
        (gap, effects), calls = self.log.before_reading[n], count()

        def resuming(t: Scalar, z: State, transform: Transform | None = None) -> State:
            if next(calls) == gap:
                self.replayer.effects.restore(effects)
            return field(t, z, transform)

        return resuming

    def pull_substep(
        self, interval: Interval, z: Callable[[], State], cotangent: State
    ) -> tuple[Pulled, Tensor] | None:
        """The pullback of a step over any interval, and its error norms, if that is compiled."""
        return None

    def interval(self, n: int) -> Interval:
        return self.timeline.interval(*self.log.ends(n))

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Step:
        stepper = stepper or self.stepper
        interval, members = self.interval(n), len(self.replayer.field.layout.shapes)
        z, carried = state[:members], state[members:]
        self.replayer.effects.restore(effects)
        carry = Carry(state=carried) if carried else stepper.start(field, interval.first, z)
        return stepper.step(field, interval, z, carry, self._resume(n))

    def _carried(self, n: int, step: Step) -> State:
        carry = self.stepper.next_carry(step) if self.log.hands_on(n) else None
        return carry.state if carry else []


# Where the cotangents of a trajectory enter each step.
#
# Outputs are linear in a step's input and stages. So while times are constants, their cotangents
# become cotangents of those by one matrix product, and the interpolant needs no graph.

UNEXPLAINED = 1e-4  # the share of an interpolant's cotangent that its readings may miss


CANCELLED = 0.1  # the weight, in that whole, of readings that may have cancelled each other


@dataclass
class StepCotangents:
    """Cotangents for one step. An empty list stands for zeros."""

    z0: Cotangents = field(default_factory=list)
    z1: Cotangents = field(default_factory=list)
    stages: dict[int, Cotangents] = field(default_factory=dict)


class OutputCotangents:
    """The cotangents of the outputs and of dense output, sorted by the step that they enter."""

    def __init__(
        self, log: ScalarLog, values: Cotangents, interpolants: Cotangents, readings: list[Reading]
    ) -> None:
        self._log, self._values, self._interpolants = log, values, interpolants
        self._first_packed = log.steps - _count_rows(interpolants)
        times = log.timeline.outputs
        self._outputs = times[: _count_rows(values)] if times else []
        self._step_rows = _rows_by_step(log, self._outputs)
        self._readings = readings
        self.of_last_state: Cotangents = [None] * len(values) if times else values
        """The cotangent of the last step's result. That is the output if there is no `t_eval`."""

    def touches(self, n: int) -> bool:
        """Whether step n may have any cotangent besides that of its result."""
        return n >= self._first_packed or n in self._step_rows or n - 1 in self._step_rows

    def read_again(
        self, field: VectorField, timeline: ScalarTimeline, n: int, step: Step
    ) -> tuple[State, Cotangents]:
        """The interpolant and outputs of step n with their graphs, and their cotangents.

        This is slower than `of_step`, and also gives the gradients of times.
        """
        stepper, results, cotangents = self._log.stepper, [], []
        if n >= self._first_packed:
            row = n - self._first_packed
            results += pack_interpolant(stepper, field, step)
            cotangents += rows_of(self._interpolants, slice(row, row + 1))
        if rows := self._step_rows.get(n):
            results += read_outputs(
                stepper, field, timeline, step, self._log.ends(n), self._outputs[rows]
            )
            cotangents += rows_of(self._values, rows)
        return results, cotangents

    def of_step(self, n: int) -> StepCotangents:
        """The cotangents that enter the input, result and stages of step n directly.

        If a step's last stage is also the next step's first, its cotangent is deferred to that next
        step, which saves evaluating the stage twice.
        """
        found, stages = StepCotangents(), self._log.stepper.extension.stages
        if not self.touches(n):
            return found
        self._add_own(found, n, range(len(stages) - self._defers(n)), with_ends=True)
        if deferred := self.deferred(n - 1):
            found.stages[0] = add(found.stages.get(0, []), deferred)
        return found

    def deferred(self, n: int) -> Cotangents:
        """The cotangent of step n's last stage, if `of_step` gives it to the next step."""
        found, stages = StepCotangents(), self._log.stepper.extension.stages
        if n >= 0 and self._log.timeline.shift is None and self._defers(n):
            self._add_own(found, n, range(len(stages) - 1, len(stages)), with_ends=False)
        return found.stages.get(stages[-1], [])

    def inside(self, n: int) -> tuple[list[GivenTime], Cotangents]:
        """Every time in step n at which the user read the state, in order, and the cotangents."""
        rows = self._step_rows.get(n, slice(0))
        times, values = self._outputs[rows], rows_of(self._values, rows) if self._outputs else []
        dense_times, dense_values = self.dense_inside(n)
        if not dense_times:
            return times, values
        values = _joined([values, dense_values]) if times else dense_values
        times = times + list(map(GivenTime, dense_times))
        order = sorted(
            range(len(times)), key=lambda i: self._log.timeline.direction * times[i].value
        )
        return [times[i] for i in order], rows_of(values, order)

    def dense_inside(self, n: int) -> tuple[list[float], Cotangents]:
        """Those of the times in step n that were read from its interpolant, in any order."""
        times: list[float] = []
        blocks: list[Cotangents] = []
        for reading, rows in self._readings_by_step.get(n, ()):
            times += (self._log.timeline.direction * take_rows(reading.times, rows)).tolist()
            blocks.append([None] * len(self._values))
            blocks[-1][reading.member] = take_rows(reading.cotangent, rows)
        # See `has_readings`. The interpolant's cotangent tells their sum.
        if not times and n >= self._first_packed:
            row = n - self._first_packed
            return [sum(self._log.ends(n)) / 2], rows_of(rows_of(self._interpolants, row), slice(1))
        return times, _joined(blocks)

    def has_readings(self, n: int) -> bool:
        """Whether `dense_inside` accounts for the cotangent of step n's interpolant.

        It does not if that came from a nested backward pass, or from a derivative of dense output.
        """
        if n < self._first_packed or any_batched(self._interpolants):
            return True
        (t0, t1), (times, values) = self._log.ends(n), self.dense_inside(n)
        weights = output_weights(self._log.stepper, t0, t1 - t0, np.array(times))
        implied = weighted_rows(torch.nn.functional.pad(weights, (1, 0), value=1.0), values)
        scale = 1 + float(weights.abs().max())
        for packed, found, value in zip(
            rows_of(self._interpolants, n - self._first_packed), implied, values, strict=True
        ):
            if packed is None:
                continue
            # The cotangents at an event's time may cancel, which leaves their rounding.
            size = packed.norm() + (0 if value is None else CANCELLED * scale * value.norm())
            if (packed if found is None else packed - found).norm() > UNEXPLAINED * size:
                return False
        return True

    @cached_property
    def _readings_by_step(self) -> dict[int, list[tuple[Reading, list[int]]]]:
        found = defaultdict(list)
        for reading in self._readings:
            rows = defaultdict(list)
            for row, n in enumerate(reading.steps.tolist()):
                rows[n].append(row)
            for n in rows:
                found[n].append((reading, rows[n]))
        return found

    def _defers(self, n: int) -> bool:
        return self._log.stepper.extension.ends_with_slope and self._log.hands_on(n)

    def _add_own(self, found: StepCotangents, n: int, columns: range, *, with_ends: bool) -> None:
        """Add the cotangents of step n's interpolant and outputs, for these interpolant stages."""
        log, stages = self._log, self._log.stepper.extension.stages
        if n >= self._first_packed:
            packed = rows_of(self._interpolants, n - self._first_packed)
            found.z0 = rows_of(packed, 0)
            found.stages = {stages[c]: rows_of(packed, 1 + c) for c in columns}
        if not (rows := self._step_rows.get(n)):
            return
        (t0, t1), outputs = self._log.ends(n), self._outputs[rows]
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
        rows[n] = slice(rows[n].start if n in rows else row, row + 1)
    return rows


def _count_rows(cotangents: Cotangents) -> int:
    return next((len(cotangent) for cotangent in cotangents if cotangent is not None), 0)


def _sum(cotangents: Cotangents, rows: slice) -> Cotangents:
    if rows.stop - rows.start <= 1:
        return rows_of(cotangents, rows.start) if rows.start < rows.stop else []
    return [None if cotangent is None else cotangent[rows].sum(0) for cotangent in cotangents]


def _joined(blocks: list[Cotangents]) -> Cotangents:
    """The blocks' rows, one after the other. Each block must have a member that is not None."""
    joined: Cotangents = []
    for parts in zip(*blocks, strict=True):
        like = next((part for part in parts if part is not None), None)
        if like is not None:
            like = torch.cat(
                [
                    like.new_zeros(_count_rows(block), *like.shape[1:]) if part is None else part
                    for part, block in zip(parts, blocks, strict=True)
                ]
            )
        joined.append(like)
    return joined
