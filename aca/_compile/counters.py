"""A field's counts of its own calls. Graphs leave them out, and the solve keeps them up to date."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from torch import Tensor

from aca._field.reach import Slot
from aca._field.watchers import FunctionWatcher, TorchCall

Skipped = dict[int, float]
"""Amounts, by the id of the tensor that they were meant for."""


@dataclass
class Counters:
    """Where the field counts, and how much one evaluation adds there."""

    slots: dict[Slot, int] = field(default_factory=dict)
    tensors: list[tuple[Tensor, float]] = field(default_factory=list)

    def add(self, evaluations: int, *, is_replay: bool) -> None:
        """As in an eager solve, a replay counts in Python's numbers but leaves tensors alone."""
        for (place, key), increment in self.slots.items():
            place.write(key, place.get(key) + increment * evaluations)
        if not is_replay:
            for tensor, amount in self.tensors:
                tensor.add_(amount * evaluations)

    @contextmanager
    def paused(self) -> Iterator[Skipped]:
        """For calls of the field that must not count. Yields what they would add to tensors."""
        skipped: Skipped = {}
        handler = partial(_skip_adding, {id(x) for x, _ in self.tensors}, skipped)
        before = {slot: slot.place.get(slot.key) for slot in self.slots}
        watcher = FunctionWatcher(handler) if self.tensors else nullcontext()
        try:
            with watcher:
                yield skipped
        finally:
            for (place, key), value in before.items():
                place.write(key, value)


def _skip_adding(counters: set[int], skipped: Skipped, call: TorchCall) -> object:
    """Run the call, unless it adds a number to a tensor whose id is among `counters`."""
    adds = call.facts.name in ("add_", "__iadd__") and not call.kwargs
    if not (adds and id(call.args[0]) in counters and type(call.args[-1]) in (int, float)):
        return call.run()
    counter, amount = call.args
    skipped[id(counter)] = skipped.get(id(counter), 0) + amount
    return counter


class WatchedCount:
    """Stands in for a count. Every use of it but adding an integer raises.

    It is no subclass of `int`, whose value C code would read unseen, as in `table[count]`.
    """

    def __init__(self, slot: Slot, added: int = 0) -> None:
        self.slot = slot
        self.added = added

    def __add__(self, amount: object) -> WatchedCount:
        if not isinstance(amount, int):
            self._refuse()
        return WatchedCount(self.slot, self.added + amount)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the field reads its counter")

    __radd__ = __add__
    __eq__ = __ne__ = __hash__ = __bool__ = __repr__ = _refuse  # which every object has
