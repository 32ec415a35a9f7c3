"""Attributes and other slots that get rebound: their past values, restored for a replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from aca._field.reach import Captured
from aca._field.reach_places import MISSING, Hooks, Place, Slot, differing, substitute, tensors_in

Values = dict[Slot, Any]


class Change(NamedTuple):
    """A slot that was rebound between two scans. `MISSING` stands for an absent value."""

    slot: Slot
    old: Any
    new: Any


class Bindings:
    """Tracks the values in a field's slots, so that a replay sees those of the forward pass.

    Most slots never change during a solve, and just get their initial values back before a replay.
    The slots that the field rebinds are of three kinds:

    - An integer that rises at each call is a counter, and a list that keeps growing is a log.
      Neither is restored, so both keep growing in the backward pass.
    - A slot that a `scan` finds changed is state: snapshots hold its value.
    - Any other slot that the field writes starts each replayed step at its initial value, so that
      the field computes the value again, this time with a graph.
    """

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._latest: dict[Place, dict[Any, Any]] = {}
        self._scans = 0
        self._rises: Counter[Slot] = Counter()
        self.logs: set[Place] = set()
        self._written: dict[Slot, None] = {}
        self._state: dict[Slot, None] = {}
        self._values: Values = {}
        self._swaps: dict[int, Tensor] = {}

    @property
    def any_written(self) -> bool:
        return bool(self._written or self.logs)

    @property
    def has_state(self) -> bool:
        return bool(self._state)

    @property
    def snapshot_bytes(self) -> int:
        return sum(t.nbytes for value in self._values.values() for t in tensors_in(value))

    def scan(self, after_func: bool = True) -> list[Change]:
        """Find the slots that were rebound since the last scan, and track them.

        Only func can have counters. What a reset counts may decide its result, and so is state.
        """
        changes = self._changes()
        for slot, old, new in changes:
            if slot not in self._written:
                self._state[slot] = None
                self._captured.extend(new, slot)
            self._written[slot] = None
            if after_func and self._scans < 2 and _has_risen(old, new):
                self._rises[slot] += 1
        if after_func:
            self._scans += 1
        if self._scans == 2:
            self._state = {slot: None for slot in self._state if not self._is_counter(slot)}
        return changes

    def treat_as_scratch(self, slot: Slot) -> None:
        """Leave out of snapshots a slot that the field fills afresh at each call."""
        self._state.pop(slot, None)

    def unscanned(self) -> list[tuple[Slot, Any]]:
        """The slots that have changed although no scan has found so, with their values."""
        contents = ((place, place.read()) for place in self._places())
        return [
            (Slot(place, key), now[key])
            for place, now in contents
            for key in differing(now, self._latest.get(place, place.initial))
            if key in now and Slot(place, key) not in self._written
        ]

    def written_owners(self) -> set[int]:
        """After `close`, the ids of the containers that the forward pass has changed."""
        return {identity for p in self._written_places | self.logs for identity in p.identities()}

    def close(self, retired: dict[int, Tensor]) -> None:
        """End the forward pass. `retired` maps the ids of tensors to let go of to replacements."""
        self._written.update({change.slot: None for change in self._changes()})
        self._written_places = {slot.place for slot in self._written} - self.logs
        self._latest.clear()
        for place, key in self._slots_of(retired):
            if key in place.initial:
                place.initial[key] = substitute(place.initial[key], retired)
        for identity in retired:
            self._captured.slots.pop(identity, None)

    def snapshot(self) -> Values:
        """The values of the state slots. If none has changed, the previous dict is returned."""
        if self._state:
            values = {slot: slot.place.get(slot.key) for slot in self._state}
            if differing(values, self._values):
                self._values = values
        return self._values

    @contextmanager
    def rewound(self, swaps: dict[int, Tensor]) -> Iterator[None]:
        """Give each slot its initial value, and its present value back on exit.

        `swaps` replaces tensors meanwhile, as in `swap`.
        """
        present = self._present_values()
        self._swaps = {}
        try:
            self._reset(present, {})
            self.swap(swaps)
            yield
        finally:
            self._reset_to(present)
            self._swaps, self._values = {}, {}

    @contextmanager
    def swapped(self, swaps: dict[int, Tensor]) -> Iterator[None]:
        """Replace tensors meanwhile, and leave all else as it is now."""
        present = {slot: slot.place.get(slot.key) for slot in self._slots_of(swaps)}
        try:
            for (place, key), value in present.items():
                place.write(key, substitute(value, swaps))
            yield
        finally:
            for (place, key), value in present.items():
                place.write(key, value)

    def counters(self) -> list[Slot]:
        """The slots that have held a higher integer after each of the first calls."""
        return list(filter(self._is_counter, self._rises))

    def to_write(self, swapped: Iterable[int]) -> set[int]:
        """The ids of the containers that a replay will write, if it swaps these tensors."""
        slots = [*self._present_values(), *self._slots_of(swapped)]
        return {
            identity for place in {slot.place for slot in slots} for identity in place.identities()
        }

    def swap(self, swaps: dict[int, Tensor]) -> None:
        """Replace tensors in every slot that holds them. `swaps` maps ids to replacements."""
        self._swaps.update(swaps)
        self._reset(self._slots_of(swaps), {})

    def restore(self, values: Values) -> None:
        """Give state slots their values from a snapshot, and other written slots initial ones."""
        # Only what differs is written. A dict that logs every call has a slot for each of them.
        stale = {
            Slot(p, key): None
            for p in self._written_places
            for key in differing(p.read(), p.initial)
        }
        self._reset(
            {slot: None for slot in [*stale, *self._state] if slot in self._written}, values
        )
        self._values = values

    def _places(self) -> list[Place]:
        """Those that may have changed. Most places are hook tables that stay empty."""
        places = self._captured.places
        return [
            p
            for p in places
            if (type(p) is not Hooks or p.owner or p.initial) and p not in self.logs
        ]

    def _changes(self) -> list[Change]:
        changes = []
        for place in self._places():
            before, now = self._latest.get(place, place.initial), place.read()
            if not (keys := differing(now, before)):
                continue
            if isinstance(place, Hooks):
                place.initial = now
            elif place.is_sequence and len(now) != len(before) and self._scans:
                self.logs.add(place)
                self._state = {slot: None for slot in self._state if slot.place is not place}
            else:
                self._latest[place] = now
                changes += [
                    Change(Slot(place, key), before.get(key, MISSING), now.get(key, MISSING))
                    for key in keys
                ]
        return changes

    def _present_values(self) -> Values:
        """The present value of every slot that a replay may write."""
        contents = {place: place.read() for place in self._places()}
        moved = [Slot(p, key) for p, now in contents.items() for key in differing(now, p.initial)]
        return {
            slot: contents[slot.place].get(slot.key, MISSING)
            for slot in [*moved, *self._written]
            if self._is_rewound(slot)
        }

    def _reset(self, slots: Values | dict[Slot, None], values: Values) -> None:
        for slot in slots:
            if self._is_rewound(slot):
                place, key = slot
                value = values[slot] if slot in values else place.initial.get(key, MISSING)
                place.write(key, substitute(value, self._swaps))

    def _reset_to(self, present: Values) -> None:
        swapped, self._swaps = self._swaps, {}
        self._reset({**self._slots_of(swapped), **present}, present)

    def _slots_of(self, tensors: Iterable[int]) -> dict[Slot, None]:
        return {
            slot: None for identity in tensors for slot in self._captured.slots.get(identity, ())
        }

    def _is_rewound(self, slot: Slot) -> bool:
        return slot.place not in self.logs and not self._is_counter(slot)

    def _is_counter(self, slot: Slot) -> bool:
        return slot in self._rises and self._rises[slot] == min(self._scans, 2)


def _has_risen(old: Any, new: Any) -> bool:
    return type(new) is int and (old is MISSING or (type(old) is int and old < new))
