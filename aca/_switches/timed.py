"""Switches in time alone, which nothing learned moves.

They add no term to the gradient, so the steps need only land on them. The few operations from `t`
to such a switch are run again without the rest of the field, for many times at once, until each
change lies between two neighbouring floats.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aca._field.jumps import read_operation
from aca._field.state import flatten, refill
from aca._field.watchers import Arguments, Keywords, TorchCall
from aca._problem.problem import Problem
from aca._problem.timelines import ScalarTimeline
from aca._torch.host import to_host
from aca.solvers.transfer import upload

Array = NDArray[Any]
"""Of times, indices or flags."""

_FIRST_PIECES = 1024  # of the span. A pulse is also found between their ends, from its margins
_LEAST_PIECES = 4
_MOST_PIECES = 256
_ELEMENTS_PER_ROUND = 2**14  # below this, a round costs no more than its Python
_ELEMENTS_AT_ONCE = 2**20
_STEEPER = 1.5  # a margin may change this much faster than it is seen to nearby


class Line(NamedTuple):
    """A call of torch on values of `t` and on constants, and the values that it gave."""

    number: int
    call: TorchCall
    results: list[object]


def lines_for(operands: object, makers: Mapping[int, list[Line]]) -> list[Line]:
    """The lines that the operands need, in order. `makers` has those that gave each tensor."""
    needed: dict[int, Line] = {}
    waiting = flatten(operands)
    while waiting:
        for line in makers.get(id(waiting.pop()), ()):
            if line.number not in needed:
                needed[line.number] = line
                waiting += line.call.operands
    return [needed[number] for number in sorted(needed)]


@dataclass(frozen=True)
class TimedSwitch:
    """An operation that may jump, and the lines that compute its operands from `t`."""

    t: Tensor
    lines: list[Line]
    name: str
    args: Arguments
    kwargs: Keywords
    is_lookup: bool
    formula: int
    """As in `Origin`. Switches that have the same one change together."""

    @property
    def size(self) -> int:
        """The elements of the largest tensor that it reads or computes from `t`."""
        made = (x for line in self.lines for x in line.results if isinstance(x, Tensor))
        return max(x.numel() for x in [self.t, *made])

    def state_at(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Which branch is in force, and how far it is from changing."""
        values: dict[int, object] = {id(self.t): t.clone()}

        def now(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
            given = (args, kwargs)
            return refill(given, [values.get(id(x), x) for x in flatten(given)])

        for _, call, results in self.lines:
            args, kwargs = now(call.args, call.kwargs)
            made = flatten(call.function(*args, **kwargs))
            pairs = zip(results, made, strict=False)
            values.update({id(old): new for old, new in pairs if isinstance(old, Tensor)})
        operation = read_operation(self.name, *now(self.args, self.kwargs))
        assert operation is not None
        held = operation.natural().to(t.dtype)
        return held, operation.margins(held).amin(-1).to(t.dtype)


class Changes(NamedTuple):
    """Each is a table of true times, with a column for each sample, and NaN for padding."""

    of_all: Array
    of_switches: Array
    """Without those at which only an index changes."""


class _Pieces(NamedTuple):
    """Intervals of time. Each has a sample, and its ends are floats of the field's dtype."""

    samples: Array
    starts: Array
    ends: Array


class Search:
    """Finds the times at which some switches change, within each sample's span."""

    def __init__(self, problem: Problem, switches: Sequence[TimedSwitch]) -> None:
        self._switches = list(switches)
        self._field = problem.field
        self._batch = problem.z0[0].shape[: int(problem.options.per_sample)]
        self._dtype = np.float64 if problem.field.layout.time_dtype == torch.float64 else np.float32
        low, high = np.sort(true_ends(problem), 0).astype(self._dtype)
        self._span = _Pieces(np.arange(len(low)), low, high)
        eps = np.finfo(self._dtype).eps
        self._shortest = eps * (high - low)
        self._finest = eps * self._shortest  # since floats are dense without end near zero
        self._widths: list[int] = []
        """For each switch, the number of its elements in one sample."""

    def changes(self, most: int, most_of_an_index: int) -> Changes | None:
        """None if a sample has over `most`. An index that changes more often is left out."""
        if any(x.is_lookup for x in self._switches):
            self._drop_fine_indices(most_of_an_index)
        found: list[tuple[Array, Array, Array]] = []
        pieces = self._span
        count = _FIRST_PIECES
        while self._switches and len(pieces.samples):
            narrower = []
            for part in self._parts(pieces, count):
                narrower.append(self._narrow(part, count, found))
            pieces = _Pieces(*map(np.concatenate, zip(*narrower, strict=True)))
            if len(pieces.samples) and np.bincount(pieces.samples).max() > most:
                return None
            work = max(len(pieces.samples) * sum(self._widths), 1)
            count = int(np.clip(_ELEMENTS_PER_ROUND // work, _LEAST_PIECES, _MOST_PIECES))
        none = (np.zeros(0, int), np.zeros(0), np.zeros(0, bool))
        samples, times, is_switch = map(np.concatenate, zip(none, *found, strict=True))
        return Changes(
            self._table(samples, times), self._table(samples[is_switch], times[is_switch])
        )

    def _drop_fine_indices(self, most: int) -> None:
        """An index into a long table makes a fine staircase, which the steps average out."""
        held, _ = self._evaluate(self._span.samples, self._nodes(self._span, _MOST_PIECES))
        passed = np.abs(np.diff(held, axis=1)).sum(1).max(0)
        of_each = np.split(passed, np.cumsum(self._widths)[:-1])
        pairs = zip(self._switches, of_each, strict=True)
        self._switches = [x for x, own in pairs if not (x.is_lookup and own.sum() > most)]

    def _parts(self, pieces: _Pieces, count: int) -> Iterator[_Pieces]:
        """So many pieces at a time that their evaluation takes little memory."""
        size = sum(x.size for x in self._switches) // len(self._span.samples)
        step = max(_ELEMENTS_AT_ONCE // (count * max(size, 1)), len(self._span.samples))
        for first in range(0, len(pieces.samples), step):
            yield _Pieces(*(x[first : first + step] for x in pieces))

    def _narrow(
        self, pieces: _Pieces, count: int, found: list[tuple[Array, Array, Array]]
    ) -> _Pieces:
        """Cut each piece in `count`. Returns the new ones that may hold a change, and are not yet
        as narrow as can be. Adds to `found` the changes in those that are."""
        nodes = self._nodes(pieces, count)
        held, margins = self._evaluate(pieces.samples, nodes)
        differs = held[:, 1:] != held[:, :-1]
        starts = nodes[:, :-1]
        ends = nodes[:, 1:]
        samples = np.broadcast_to(pieces.samples[:, None], starts.shape)
        is_wide = (np.nextafter(starts, ends) < ends) & (ends - starts > self._finest[samples])

        # Of two neighbouring floats, the switch's own time is the one at which the margin is zero.
        is_final = differs.any(-1) & ~is_wide
        changed = differs[is_final]
        before, after = (
            np.where(changed, x[is_final], 0).sum(-1) for x in (margins[:, :-1], margins[:, 1:])
        )
        times = np.where(before < after, starts[is_final], ends[is_final])
        times = np.where((starts[is_final] <= 0) & (ends[is_final] >= 0), 0, times)
        is_switch = np.repeat([not x.is_lookup for x in self._switches], self._widths)
        found.append((samples[is_final], times, (changed & is_switch).any(-1)))

        # A pulse that is shorter than the span's rounding would add nothing.
        may_hold_pulse = _may_dip(margins).any(-1) & (ends - starts > self._shortest[samples])
        is_open = (differs.any(-1) | may_hold_pulse) & is_wide
        return _Pieces(samples[is_open], starts[is_open], ends[is_open])

    def _nodes(self, pieces: _Pieces, count: int) -> Array:
        nodes = np.linspace(pieces.starts.astype(float), pieces.ends.astype(float), count + 1)
        return nodes.T.astype(self._dtype)

    def _evaluate(self, samples: Array, nodes: Array) -> tuple[Array, Array]:
        """The held values and the margins, each shaped (pieces, nodes, elements)."""
        # The field takes a time for every sample at once, so each piece gets a row among its own.
        rows = _ranks(samples)
        times = np.empty((rows.max() + 1, nodes.shape[1], len(self._span.samples)), self._dtype)
        times[:] = self._span.starts
        times[rows, :, samples] = nodes
        layout = self._field.layout
        t = upload(times.reshape(-1, *self._batch), layout.time_dtype, layout.device)
        at_once = max(_ELEMENTS_AT_ONCE // sum(x.size for x in self._switches), 1)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of operations that `vmap` runs one by one
            states = torch.vmap(self._states_at, chunk_size=at_once if len(t) > at_once else None)(
                t
            )
        table = to_host(states).reshape(*times.shape, 2, -1)[rows, :, samples]
        table = np.nan_to_num(table)
        return table[:, :, 0], table[:, :, 1]

    def _states_at(self, t: Tensor) -> Tensor:
        """Of shape (samples, 2, elements)."""
        count = len(self._span.samples)
        parts = []
        for switch in self._switches:
            both = torch.stack(switch.state_at(t))
            if self._batch:
                both = both.movedim(1 + both.shape[1:].index(count), 0)
            parts.append(both.reshape(count, 2, -1))
        self._widths = [x.shape[-1] for x in parts]
        return torch.cat(parts, -1)

    def _table(self, samples: Array, times: Array) -> Array:
        samples, times = np.unique(np.stack([samples, times.astype(float)]), axis=1)
        samples = samples.astype(int)
        rows = _ranks(samples)
        table = np.full((rows.max(initial=-1) + 1, len(self._span.samples)), math.nan)
        table[rows, samples] = times
        return table


def true_ends(problem: Problem) -> Array:
    """Two rows, with each sample's start and end."""
    timeline = problem.timeline
    if isinstance(timeline, ScalarTimeline):
        return np.array([[timeline.start], [timeline.end]])
    signed = [timeline.start, timeline.end]
    return to_host([timeline.direction * t for t in signed]).astype(float)


@np.errstate(over="ignore")
def _may_dip(margins: Array) -> Array:
    """Between which neighbouring nodes a margin could reach zero and come back."""
    change = np.abs(np.diff(margins, axis=1))
    nearby = change.copy()
    np.maximum(nearby[:, 1:], change[:, :-1], out=nearby[:, 1:])
    np.maximum(nearby[:, :-1], change[:, 1:], out=nearby[:, :-1])
    return margins[:, 1:] + margins[:, :-1] < _STEEPER * nearby


def _ranks(samples: Array) -> Array:
    """For each entry, how many earlier ones have the same sample."""
    order = np.argsort(samples, kind="stable")
    in_order = samples[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return ranks
