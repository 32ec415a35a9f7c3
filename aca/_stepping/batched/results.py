"""Collecting what the steps give."""

from __future__ import annotations

import math
from collections.abc import Iterator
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
"""What one step writes into the tables, and where."""


class Results(NamedTuple):
    """The differentiable results of a solve, or their cotangents. A part may be empty."""

    state: list[Any]
    """The last members, and the last signed time."""
    outputs: list[Any]
    """Each has a spare last row, to which the samples that have no output in a step write."""
    event_times: list[Any]
    """One table of signed times, with such a row too."""
    interpolants: list[Any]
    """`FinishedStep.packed`, with a leading axis for the steps."""

    def flat(self) -> list[Any]:
        return [tensor for part in self for tensor in part]

    @classmethod
    def from_flat(cls, flat: list[Any], lengths: list[int]) -> Results:
        items: Iterator[Any] = iter(flat)
        return cls(*(list(islice(items, length)) for length in lengths))


def give_up(
    failed: Tensor,
    lengths: list[int],
    samples: list[int],
    cotangents: list[Any],
    readings: list[Reading],
) -> tuple[list[Any], list[Reading]]:
    """A `GiveUp`, given `Solution.failed` and the lengths of the parts of `Results`."""
    failed[samples] = True

    def without(x: Any, axis: int) -> Any:
        return x if x is None else x.masked_fill(spread(failed[(None,) * axis], x), 0)

    parts = [without(x, int(i >= lengths[0])) for i, x in enumerate(cotangents)]
    return parts, [x._replace(cotangent=without(x.cotangent, 1)) for x in readings]


class Collector:
    """The results so far. Without a graph, outputs go straight into their final place."""

    def __init__(self, problem: BatchedProblem) -> None:
        self._problem, times = problem, problem.timeline.outputs
        rows = 0 if times is None else len(times) + 1
        self._outputs = [x.new_zeros(rows, *x.shape) for x in problem.z0] if rows else []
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
        if finished.output_index is not None and self._in_place:
            for table, block in zip(self._outputs, finished.outputs, strict=True):
                table[finished.output_index] = block
        elif finished.output_index is not None:
            self._blocks.append((finished.output_index, finished.outputs))
        if hits is not None:
            self._events.append((own_rows(event_rows(hits)), [finished.z1[-1][None]]))
            self._switches.append((own_rows(event_rows(hits)), [hits.is_switch[None]]))
        if finished.packed and self._problem.options.dense_output:
            self._interpolants.append(finished.packed)
            end = finished.z1[-1].detach()
            self.interpolant_ends.append(torch.where(decisions.accepted, end, -math.inf))
        elif finished.packed and hits is not None:
            self._keep_last_step(finished.packed, hits.ends_solve)
        self._steps += 1

    def add_tie(self, hits: EventHits) -> None:
        self._ties.append((own_rows(event_rows(hits)), [hits.is_tied[None]]))

    def tied_times(self, times: Tensor) -> Tensor | None:
        """From `Results.event_times`, the resets at which several components fired, or else 0."""
        if not self._ties:
            return None
        (is_tied,) = _written([torch.zeros_like(times, dtype=torch.bool)], self._ties)
        return torch.where(is_tied, times, 0.0)

    def _keep_last_step(self, packed: State, has_ended: Tensor) -> None:
        """Without dense output there is one interpolant, to which each sample writes as it ends."""
        if self.step_numbers is None:
            self.step_numbers = torch.full_like(has_ended, -1, dtype=torch.long)[None]
            *members, span = packed
            self._interpolants = [[*map(torch.zeros_like, members), never(span)]]
            self.interpolant_ends = [never(span[..., 0])]
        self._interpolants = [select(has_ended, packed, self._interpolants[0])]
        self.step_numbers = torch.where(has_ended, self._steps, self.step_numbers)

    def split_events(self, times: Tensor) -> list[Tensor]:
        """The times of the user's events and those of the switches, from a table of both."""
        blank = times.new_zeros((len(times) + 1, *times.shape[1:]), dtype=torch.bool)
        is_switch, tables = _written([blank], self._switches)[0][:-1], []
        for mask in (~is_switch & ~times.isnan(), is_switch):
            order = (~mask).long().sort(dim=0, stable=True)[1]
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
        return Results(state, _written(self._outputs, self._blocks), event_times, interpolants)


def is_batch(problem: BatchedProblem, tensors: State) -> bool:
    """Whether the tensors are for several samples, whose results need padding to one length."""
    return bool(problem.options.per_sample) or any(map(is_vmapped, tensors))


def event_rows(hits: EventHits) -> Tensor:
    """The row of `Results.event_times` that each sample writes to."""
    return torch.where(hits.fires, hits.number, -1)[None]


def _written(tables: State, blocks: list[Block]) -> State:
    """The tables with all blocks in place."""
    if not blocks:
        return tables
    dims = len(blocks[0][0])
    flat = [
        [x.flatten(0, dims - 1) for x in (*torch.broadcast_tensors(*index), *parts)]
        for index, parts in blocks
    ]
    rows, *joined = (torch.cat(column) for column in zip(*flat, strict=True))
    index = (rows % len(tables[0]), *joined[: dims - 1])
    return [x.index_put(index, part) for x, part in zip(tables, joined[dims - 1 :], strict=True)]
