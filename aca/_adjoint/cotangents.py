"""Where the cotangents of a trajectory enter each step.

Outputs are linear in a step's input and stages. So while times are constants, their cotangents
become cotangents of those by one matrix product, and the interpolant needs no graph.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.tape import Tape
from aca._forward.outputs import output_weights, read_outputs, read_piece, split_at_ends
from aca._problem.timeline import Timeline
from aca._replay.replayer import Cotangents
from aca.solvers.combine import State, VectorField
from aca.solvers.stepper import Step


@dataclass
class StepCotangents:
    """Cotangents for one step. An empty list stands for zeros."""

    z0: Cotangents = field(default_factory=list)
    z1: Cotangents = field(default_factory=list)
    stages: dict[int, Cotangents] = field(default_factory=dict)


class OutputCotangents:
    def __init__(self, tape: Tape, values: Cotangents, pieces: Cotangents) -> None:
        self._tape, self._values, self._pieces = tape, values, pieces
        self._outputs = tape.timeline.outputs if any_given(values) else None
        self._first_piece = tape.steps - (tape.piece_count if any_given(pieces) else 0)
        self._step_rows = _rows_by_step(tape) if self._outputs else {}

    @property
    def of_result(self) -> Cotangents:
        """The cotangent of the last step's result, where that is the output."""
        return self._values if self._tape.timeline.outputs is None else [None] * len(self._values)

    def with_graph(
        self, field: VectorField, timeline: Timeline, n: int, step: Step
    ) -> tuple[State, Cotangents]:
        """What was read from step n, read again, and its cotangents: for differentiable times."""
        stepper, results, cotangents = self._tape.stepper, [], []
        if n >= self._first_piece:
            row = n - self._first_piece
            results += read_piece(stepper, field, step)
            cotangents += _rows(self._pieces, slice(row, row + 1))
        if self._outputs and (rows := self._step_rows.get(n)):
            results += read_outputs(
                stepper, field, timeline, step, self._ends(n), self._outputs[rows]
            )
            cotangents += _rows(self._values, rows)
        return results, cotangents

    def linear(self, n: int) -> StepCotangents:
        """The cotangents that enter step n directly.

        A step's last stage may be the next one's first. It is then left to that step, which saves
        evaluating it twice.
        """
        seeds, end_stage = StepCotangents(), self._tape.stepper.end_stage
        if not self.enter(n):
            return seeds
        columns = len(self._tape.stepper.dense_stages)
        self._add_own(seeds, n, range(columns - self._is_deferred(n)), with_ends=True)
        if n and self._is_deferred(n - 1) and end_stage is not None:
            earlier = StepCotangents()
            self._add_own(earlier, n - 1, range(columns - 1, columns), with_ends=False)
            if end_stage in earlier.stages:
                seeds.stages[0] = add(seeds.stages.get(0, []), earlier.stages[end_stage])
        return seeds

    def enter(self, n: int) -> bool:
        """Whether step n may have any cotangent but that of its result."""
        return n >= self._first_piece or n in self._step_rows or n - 1 in self._step_rows

    def _is_deferred(self, n: int) -> bool:
        tape = self._tape
        goes_on = n + 1 < tape.steps and not tape.timeline.jumps_at(tape.times[n + 1])
        return goes_on and tape.stepper.shares_last_dense_stage

    def _add_own(self, seeds: StepCotangents, n: int, columns: range, *, with_ends: bool) -> None:
        """Add the cotangents of what was read from step n, for these of its dense stages."""
        tape, stages = self._tape, self._tape.stepper.dense_stages
        if n >= self._first_piece:
            piece = _rows(self._pieces, n - self._first_piece)
            seeds.z0 = _rows(piece, 0)
            seeds.stages = {stages[c]: _rows(piece, 1 + c) for c in columns}
        if not self._outputs or not (rows := self._step_rows.get(n)):
            return
        (t0, t1), outputs = self._ends(n), self._outputs[rows]
        first, last = split_at_ends(tape.timeline, (t0, t1), outputs)
        values = _rows(self._values, rows)
        if with_ends:
            seeds.z0 = add(seeds.z0, _sum(values, slice(0, last)))
            seeds.z1 = _sum(values, slice(last, len(outputs)))
        if first < last:
            times = np.array([output.value for output in outputs[first:last]])
            weights = output_weights(tape.stepper, t0, t1 - t0, times)[
                :, columns.start : columns.stop
            ]
            parts = [None if x is None else _weighted(weights, x[first:last]) for x in values]
            for i, column in enumerate(columns):
                stage = stages[column]
                seeds.stages[stage] = add(seeds.stages.get(stage, []), _rows(parts, i))

    def _ends(self, n: int) -> tuple[float, float]:
        return self._tape.times[n], self._tape.times[n + 1]


def _rows_by_step(tape: Tape) -> dict[int, slice]:
    """For each step that has outputs, which they are. One on a step time belongs to the earlier."""
    outputs, direction = (tape.timeline.outputs or [])[: tape.output_count], tape.timeline.direction
    rows: dict[int, slice] = {}
    for row, output in enumerate(outputs):
        n = bisect_left(tape.times, direction * output.value, 1, key=lambda t: direction * t) - 1
        rows[n] = slice(rows[n].start if n in rows else row, row + 1)
    return rows


def any_given(cotangents: Cotangents) -> bool:
    return any(cotangent is not None for cotangent in cotangents)


def add(a: Cotangents, b: Cotangents) -> Cotangents:
    """Add `b` to the leading members of `a`."""
    if not (a and b):
        return a or b
    sums = [y if x is None else x if y is None else x + y for x, y in zip(a, b, strict=False)]
    return sums + a[len(b) :]


def _rows(cotangents: Cotangents, rows: int | slice) -> Cotangents:
    return [None if cotangent is None else cotangent[rows] for cotangent in cotangents]


def _sum(cotangents: Cotangents, rows: slice) -> Cotangents:
    if rows.stop - rows.start <= 1:
        return _rows(cotangents, rows.start) if rows.start < rows.stop else []
    return [None if cotangent is None else cotangent[rows].sum(0) for cotangent in cotangents]


def _weighted(weights: Tensor, block: Tensor) -> Tensor:
    """(times, stages) and (times, *shape) → (stages, *shape)."""
    kind = block.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return _weighted(weights, block)
    flat = weights.t().to(block.dtype).to(block.device) @ block.reshape(
        len(block), block[0].numel()
    )
    return flat.view(len(flat), *block.shape[1:])
