"""Collecting the outputs, the event times and the interpolants of the batched steps."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._stepping.batched.finish import FinishedStep, Index
from aca._stepping.batched.step import Decisions, EventHits
from aca._stepping.dense import Reading, never
from aca._torch.host import is_vmapped, to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, own_rows, select, spread

Block = tuple[Index, State]
"""Where one step writes into some tables, and the values for each table."""

Part = list[Any]
"""Tensors, in a solve's results. In their cotangents, an entry is None where it would be zero."""


class Results(NamedTuple):
    """The differentiable results of a solve, or their cotangents. A part may be empty."""

    state: Part
    """The last members, and the last signed time."""
    outputs: Part
    """Each has a spare last row, to which the samples that have no output in a step write."""
    event_times: Part
    """One table of signed times, with such a row too."""
    interpolants: Part
    """`FinishedStep.packed`, with a leading axis for the steps."""

    def flat(self) -> Part:
        return [tensor for part in self for tensor in part]

    @classmethod
    def from_flat(cls, flat: Part, lengths: list[int]) -> Results:
        items = iter(flat)
        parts = [list(islice(items, length)) for length in lengths]
        return cls(*parts)


def give_up(
    failed: Tensor,
    lengths: list[int],
    samples: list[int],
    cotangents: list[Tensor | None],
    readings: list[Reading],
) -> tuple[list[Tensor | None], list[Reading]]:
    """Mark the `samples` as failed, and zero the cotangents of all that have failed.

    Given `Solution.failed` and the lengths of the parts of `Results`, this is a `GiveUp`.
    """
    failed[samples] = True

    def without_failed(x: Tensor, batch_axis: int) -> Tensor:
        mask = failed if batch_axis == 0 else failed[None]
        return x.masked_fill(spread(mask, x), 0)

    masked: list[Tensor | None] = []
    for i, cotangent in enumerate(cotangents):
        batch_axis = 0 if i < lengths[0] else 1  # the parts after the state are tables
        masked.append(None if cotangent is None else without_failed(cotangent, batch_axis))
    return masked, [x._replace(cotangent=without_failed(x.cotangent, 1)) for x in readings]


class Collector:
    """The results so far. Without a graph, outputs go straight into their final place."""

    def __init__(self, problem: BatchedProblem) -> None:
        self._problem = problem
        self._outputs: State = []
        if problem.timeline.outputs is not None and problem.options.readout is None:
            self._outputs = blank_tables(problem, problem.z0)
        self._in_place = not (torch.is_grad_enabled() or transforms_active())
        self._blocks: list[Block] = []
        self._events: list[Block] = []
        self._switches: list[Block] = []
        self._ties: list[Block] = []
        self._interpolants: list[State] = []
        self._steps = 0
        self.step_numbers: Tensor | None = None
        """As in `DenseOutput`."""
        self.interpolant_ends: State = []
        """The signed time up to which each interpolant holds; -inf if the sample did not move."""

    def add(self, finished: FinishedStep, decisions: Decisions, hits: EventHits | None) -> None:
        if finished.output_index is not None:
            self.add_outputs(finished.output_index, finished.outputs)
        if hits is not None:
            self._events.append((own_rows(event_rows(hits)), [finished.z1[-1][None]]))
            self._switches.append((own_rows(event_rows(hits)), [hits.is_switch[None]]))
        if finished.packed and self._problem.options.dense_output:
            self._interpolants.append(finished.packed)
            end = finished.z1[-1].detach()
            self.interpolant_ends.append(torch.where(decisions.accepted, end, -math.inf))
        elif finished.packed and hits is not None:
            self._add_last_step(finished.packed, hits.ends_solve)
        self._steps += 1

    def add_outputs(self, index: Index, blocks: State) -> None:
        self._outputs = self._outputs or blank_tables(self._problem, [x[0] for x in blocks])
        if not self._in_place:
            self._blocks.append((index, blocks))
            return
        for table, block in zip(self._outputs, blocks, strict=True):
            table[index] = block

    def add_tie(self, hits: EventHits) -> None:
        self._ties.append((own_rows(event_rows(hits)), [hits.is_tied[None]]))

    def tied_times(self, times: Tensor) -> Tensor | None:
        """From `Results.event_times`, the resets at which several components fired, or else 0."""
        if not self._ties:
            return None
        (is_tied,) = _written([torch.zeros_like(times, dtype=torch.bool)], self._ties)
        return torch.where(is_tied, times, 0.0)

    def _add_last_step(self, packed: State, has_ended: Tensor) -> None:
        """Without dense output there is one interpolant, to which each sample writes as it ends."""
        if self.step_numbers is None:
            self.step_numbers = torch.full_like(has_ended, -1, dtype=torch.long)[None]
            *members, span = packed
            zeros = [torch.zeros_like(member) for member in members]
            self._interpolants = [[*zeros, never(span)]]
            self.interpolant_ends = [never(span[..., 0])]
        self._interpolants = [select(has_ended, packed, self._interpolants[0])]
        self.step_numbers = torch.where(has_ended, self._steps, self.step_numbers)

    def split_events(self, times: Tensor) -> list[Tensor]:
        """The times of the user's events and those of the switches, from a table of both."""
        blank = times.new_zeros((len(times) + 1, *times.shape[1:]), dtype=torch.bool)
        (with_spare_row,) = _written([blank], self._switches)
        is_switch = with_spare_row[:-1]
        is_own = ~is_switch & ~times.isnan()
        tables = []
        for mask in (is_own, is_switch):
            order = (~mask).long().sort(dim=0, stable=True).indices  # the masked rows come first
            most = int(to_host([mask.sum(0)]).max(initial=0))
            tables.append(torch.where(mask, times, math.nan).gather(0, order)[:most])
        return tables

    def results(self, state: State, event_counts: Tensor | None) -> Results:
        event_times = []
        if event_counts is not None:
            most = int(to_host([event_counts]).max(initial=0))
            blank = state[-1].new_full((most + 1, *state[-1].shape), math.nan)
            event_times = _written([blank], self._events)
        interpolants = [torch.stack(part) for part in zip(*self._interpolants, strict=True)]
        outputs = _written(self._outputs, self._blocks)
        return Results(state, outputs, event_times, interpolants)


def blank_tables(problem: BatchedProblem, like: State) -> State:
    """`Results.outputs` before any is written, for outputs like these."""
    return [x.new_zeros(problem.output_count + 1, *x.shape) for x in like]


def is_batch(problem: BatchedProblem, tensors: State) -> bool:
    """Whether the tensors are for several samples, whose results need padding to one length."""
    return bool(problem.options.per_sample) or any(map(is_vmapped, tensors))


def event_rows(hits: EventHits) -> Tensor:
    """The row of `Results.event_times` that each sample writes to. -1 is the spare row."""
    return torch.where(hits.fires, hits.number, -1)[None]


def _written(tables: State, blocks: list[Block]) -> State:
    """The tables with all blocks in place."""
    if not blocks:
        return tables
    first_index, _ = blocks[0]
    dims = len(first_index)

    # Give each block one axis for its entries, and join the blocks along that axis.
    flat_blocks = []
    for index, parts in blocks:
        columns = [*torch.broadcast_tensors(*index), *parts]
        flat_blocks.append([x.flatten(0, dims - 1) for x in columns])
    joined = [torch.cat(column) for column in zip(*flat_blocks, strict=True)]

    rows, *samples = joined[:dims]
    index = (rows % len(tables[0]), *samples)
    values = joined[dims:]
    return [table.index_put(index, x) for table, x in zip(tables, values, strict=True)]
