"""Signals in the engine's terms.

Adaptive steps land on a signal's samples, so between two stops the samples around `t` stay the
same. The field is recorded with *placeholders* for their times and values, which become parameters.
A table has a row of those for each interval between stops, and the engine loads them step by step.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.native.call import EngineProblem
from aca._compile.native.lowering import Lowered
from aca._compile.signature import Signature
from aca._field.samples import interpolate_samples
from aca._problem.problem import Problem
from aca._signal import Signal, changing_knots, samples_around, substitute
from aca._torch.autograd import base_of, unrecorded, versions
from aca.solvers.algebra import State


class Read(NamedTuple):
    """One call of a signal in a recorded evaluation."""

    signal: Signal
    t: Tensor
    is_derivative: bool
    placeholders: State
    """For the times and the values."""

    def samples_of_elements(self, samples: int) -> Tensor:
        """Which of the solve's samples each element of `t` is the time of."""
        t = self.t
        numbers = torch.arange(samples, device="cpu")
        numbers = numbers.as_strided(t.shape, t.stride(), t.storage_offset())
        return numbers.expand(torch.broadcast_shapes(t.shape, self.signal.times.shape[1:]))

    def snapshot(self, samples: int) -> Snapshot:
        return Snapshot(self.signal.kind, self.samples_of_elements(samples), self.is_derivative)


@contextmanager
def reading_placeholders() -> Iterator[list[Read]]:
    """Meanwhile signals interpolate between placeholders. Yields the list of those reads."""
    reads: list[Read] = []

    def read(signal: Signal, t: Tensor, is_derivative: bool) -> Tensor:
        with unrecorded():
            like_t, times, values = samples_around(signal, t, is_derivative)
            placeholders = [_as_leaf(times, t.dtype), _as_leaf(values, values.dtype)]
            shape = like_t.shape
            channel_dims = signal.values.dim() - signal.times.dim()
        reads.append(Read(signal, t, is_derivative, placeholders))
        # Adding a zero that depends on `t` keeps torch from computing with them once and for all.
        t = t.expand(shape[: len(shape) - channel_dims]).reshape(shape)
        zero = 0 * t
        times, values = (x + zero.to(x.dtype) for x in placeholders)
        return interpolate_samples(t, times.unbind(), values.unbind(), is_derivative)

    outer = substitute.read
    substitute.read = read
    try:
        yield reads
    finally:
        substitute.read = outer


def _as_leaf(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(dtype).contiguous().clone().requires_grad_(x.requires_grad)


def refuse_unserved(reads: list[Read], signature: Signature, problem: Problem) -> None:
    time = signature.values[0]
    for read in reads:
        if problem.tolerance is None:
            raise NotCompilable("it reads a Signal, whose samples fixed steps do not land on")
        if not (read.t is time or base_of(read.t) is time) or versions([time]) != [0]:
            raise NotCompilable("it reads a Signal at another time than t itself")


def knots_of(reads: list[Read], spans: np.ndarray, per_sample: bool, records: bool) -> list[bytes]:
    """The stops that the signals ask for now. `spans` is as in `Times`."""
    if not reads:
        return []
    true_ends = spans[:, :1] * spans[:, 1:3]
    ends = torch.from_numpy(np.array([true_ends.min(), true_ends.max()]))
    signals = dict.fromkeys(read.signal for read in reads)
    return [changing_knots(x, ends, per_sample, records).numpy().tobytes() for x in signals]


def table_of(reads: list[Read], middles: np.ndarray, dtype: torch.dtype) -> Tensor:
    """All the placeholders, flattened, for each interval. It has the signals' graphs.

    `middles` has the true time in the middle of each interval, and a column for each sample.
    """
    columns = []
    for read in reads:
        t = torch.from_numpy(middles)[:, read.samples_of_elements(middles.shape[1])]
        _, *parts = samples_around(read.signal, t, read.is_derivative)
        columns += [x.movedim(1, 0).reshape(len(middles), -1).to(dtype) for x in parts]
    return torch.cat(columns, 1)


@dataclass(frozen=True)
class Inputs:
    """Which of a lowered field's parameters come from the table."""

    roots: dict[int, int]
    """For each root that is a placeholder, which one it is, counting through all reads."""
    slots: np.ndarray
    columns: np.ndarray
    """For each sample and each of the `slots`, a column of the table."""

    @classmethod
    def of(cls, field: Lowered, signature: Signature, reads: list[Read]) -> Inputs:
        placeholders = [x for read in reads for x in read.placeholders]
        positions = {id(x): i for i, x in enumerate(placeholders)}
        firsts = np.cumsum([0, *(x.numel() for x in placeholders)])
        roots = {}
        column_by_place = [np.full(len(field.fixed), -1)]
        for i, number in enumerate(field.roots):
            root = signature.values[number]
            if id(root) in positions:
                roots[i] = positions[id(root)]
                column_by_place.append(firsts[roots[i]] + np.arange(root.numel()))
            else:
                column_by_place.append(np.full(root.numel(), -1))
        column_of = np.concatenate(column_by_place)
        slots = np.flatnonzero(column_of[field.shared] >= 0).astype(np.int64)
        return cls(roots, slots, column_of[field.places_of(slots)].astype(np.int64, "C"))

    def give_to(self, given: EngineProblem, table: Tensor) -> None:
        given.input_width = table.shape[1]
        given.input_count = len(self.slots)
        rows = table.detach().contiguous().numpy()
        given.point_to(input_table=rows, input_slots=self.slots, input_columns=self.columns)

    def deciding_places(self, field: Lowered, signature: Signature) -> np.ndarray | None:
        """The constants that set the times of the field's switches. None if more has a say."""
        if field.deciding is None:
            return None
        places = np.unique(field.places_of(field.deciding))
        sizes = [signature.values[number].numel() for number in field.roots]
        roots = np.searchsorted(len(field.fixed) + np.cumsum([0, *sizes]), places, "right") - 1
        # Interpolation compares the times of samples. Only the user compares their values.
        of_values = [root for root, placeholder in self.roots.items() if placeholder % 2]
        return None if np.isin(roots, of_values).any() else places[~np.isin(roots, [*self.roots])]


class Snapshot(NamedTuple):
    """A read without its tensors, by which an eager solve can repeat it."""

    kind: str
    samples: Tensor
    """As from `Read.samples_of_elements`."""
    is_derivative: bool

    def placeholders(self, signal: Signal, t: Tensor) -> State:
        own = t[self.samples] if t.dim() else t.expand(self.samples.shape)
        _, times, values = samples_around(signal, own, self.is_derivative)
        return [times.to(t.dtype), values]
