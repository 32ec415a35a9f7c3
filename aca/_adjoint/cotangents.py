"""Where the cotangents of a trajectory enter each step.

Outputs are linear in a step's input and stages. So while times are constants, their cotangents
become cotangents of those by one matrix product, and the interpolant needs no graph.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.tape_log import ScalarLog
from aca._field.replayer import Cotangents
from aca._problem.timelines import GivenTime, ScalarTimeline
from aca._stepping.dense_readings import Reading
from aca._stepping.scalar_outputs import (
    output_weights,
    pack_interpolant,
    read_outputs,
    split_at_ends,
)
from aca._torch.transforms import is_batched
from aca.solvers.algebra_combine import State
from aca.solvers.algebra_product import product
from aca.solvers.stepper import Step, VectorField
from aca.solvers.transfer import take_rows, upload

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


def any_given(cotangents: Cotangents) -> bool:
    return any(cotangent is not None for cotangent in cotangents)


def any_batched(cotangents: Cotangents) -> bool:
    return any(cotangent is not None and is_batched(cotangent) for cotangent in cotangents)


def add(a: Cotangents, b: Cotangents) -> Cotangents:
    """Add `b` to the leading members of `a`."""
    if not (a and b):
        return a or b
    sums = [y if x is None else x if y is None else x + y for x, y in zip(a, b, strict=False)]
    return sums + a[len(b) :]


def negated(cotangent: Cotangents) -> Cotangents:
    return [None if part is None else -part for part in cotangent]


def rows_of(cotangents: Cotangents, rows: int | slice | list[int]) -> Cotangents:
    if isinstance(rows, list):
        return [None if block is None else take_rows(block, rows) for block in cotangents]
    return [None if cotangent is None else cotangent[rows] for cotangent in cotangents]


def _sum(cotangents: Cotangents, rows: slice) -> Cotangents:
    if rows.stop - rows.start <= 1:
        return rows_of(cotangents, rows.start) if rows.start < rows.stop else []
    return [None if cotangent is None else cotangent[rows].sum(0) for cotangent in cotangents]


def weighted_rows(weights: Tensor, blocks: Cotangents) -> Cotangents:
    return [None if block is None else _weighted(weights, block) for block in blocks]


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


def _weighted(weights: Tensor, block: Tensor) -> Tensor:
    """(times, stages) and (times, *shape) → (stages, *shape)."""
    weights = upload(weights.t(), block.dtype, block.device)
    flat = product(weights, block.reshape(len(block), block[0].numel()))
    return flat.view(len(flat), *block.shape[1:])
