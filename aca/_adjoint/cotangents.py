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

from aca._adjoint.log import StepLog
from aca._forward.outputs import output_weights, read_outputs, read_piece, split_at_ends
from aca._problem.timeline import Timeline
from aca._problem.times import Moment
from aca._replay.replayer import Cotangents
from aca.solvers.combine import State
from aca.solvers.stepper import Step, VectorField


@dataclass
class StepCotangents:
    """Cotangents for one step. An empty list stands for zeros."""

    z0: Cotangents = field(default_factory=list)
    z1: Cotangents = field(default_factory=list)
    stages: dict[int, Cotangents] = field(default_factory=dict)


class OutputCotangents:
    """The cotangents of a trajectory's values and pieces, sorted by the step that they enter."""

    def __init__(self, log: StepLog, values: Cotangents, pieces: Cotangents) -> None:
        self._log, self._values, self._pieces = log, values, pieces
        self._first_piece = log.steps - _count_rows(pieces)
        times = log.timeline.outputs
        self._outputs = times[: _count_rows(values)] if times else []
        self._step_rows = _rows_by_step(log, self._outputs)
        self.of_last_state: Cotangents = [None] * len(values) if times else values
        """The cotangent of the last step's result. That is the output if there is no `t_eval`."""

    def touches(self, n: int) -> bool:
        """Whether step n may have any cotangent besides that of its result."""
        return n >= self._first_piece or n in self._step_rows or n - 1 in self._step_rows

    def read_again(
        self, field: VectorField, timeline: Timeline, n: int, step: Step
    ) -> tuple[State, Cotangents]:
        """The piece and outputs of step n with their graphs, and their cotangents.

        This is slower than `of_step`, and also gives the gradients of times.
        """
        stepper, results, cotangents = self._log.stepper, [], []
        if n >= self._first_piece:
            row = n - self._first_piece
            results += read_piece(stepper, field, step)
            cotangents += _rows(self._pieces, slice(row, row + 1))
        if rows := self._step_rows.get(n):
            results += read_outputs(
                stepper, field, timeline, step, self._log.ends(n), self._outputs[rows]
            )
            cotangents += _rows(self._values, rows)
        return results, cotangents

    def of_step(self, n: int) -> StepCotangents:
        """The cotangents that enter the input, result and stages of step n directly.

        If a step's last stage is also the next step's first, its cotangent is deferred to that next
        step, which saves evaluating the stage twice.
        """
        found, stages = StepCotangents(), self._log.stepper.interpolant.stages
        if not self.touches(n):
            return found
        self._add_own(found, n, range(len(stages) - self._defers(n)), with_ends=True)
        if n and self._defers(n - 1):
            earlier = StepCotangents()
            self._add_own(earlier, n - 1, range(len(stages) - 1, len(stages)), with_ends=False)
            if stages[-1] in earlier.stages:
                found.stages[0] = add(found.stages.get(0, []), earlier.stages[stages[-1]])
        return found

    def _defers(self, n: int) -> bool:
        return self._log.stepper.interpolant.ends_with_slope and self._log.hands_on(n)

    def _add_own(self, found: StepCotangents, n: int, columns: range, *, with_ends: bool) -> None:
        """Add the cotangents of step n's piece and outputs, for these interpolant stages."""
        log, stages = self._log, self._log.stepper.interpolant.stages
        if n >= self._first_piece:
            piece = _rows(self._pieces, n - self._first_piece)
            found.z0 = _rows(piece, 0)
            found.stages = {stages[c]: _rows(piece, 1 + c) for c in columns}
        if not (rows := self._step_rows.get(n)):
            return
        (t0, t1), outputs = self._log.ends(n), self._outputs[rows]
        first, last = split_at_ends(log.timeline, (t0, t1), outputs)
        values = _rows(self._values, rows)
        if with_ends:
            found.z0 = add(found.z0, _sum(values, slice(0, last)))
            found.z1 = _sum(values, slice(last, len(outputs)))
        if first < last:
            times = np.array([output.value for output in outputs[first:last]])
            weights = output_weights(log.stepper, t0, t1 - t0, times)
            weights = weights[:, columns.start : columns.stop]
            parts = [None if x is None else _weighted(weights, x[first:last]) for x in values]
            for i, column in enumerate(columns):
                stage = stages[column]
                found.stages[stage] = add(found.stages.get(stage, []), _rows(parts, i))


def _rows_by_step(log: StepLog, outputs: list[Moment]) -> dict[int, slice]:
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
