"""A field's side effects: random draws, rebound attributes, and buffers written in place.

The forward pass takes snapshots of them, and a replay puts them back. `SideEffects` does that for
all kinds together. It has a part for each: `Generators`, `Bindings`, and those of `buffers`.
"""

from __future__ import annotations

import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._field.buffers import Arrays, Buffers, Copies
from aca._field.reach import (
    MISSING,
    Captured,
    Contents,
    Hooks,
    Place,
    Slot,
    differing,
    substitute,
    tensors_in,
)
from aca._field.watchers import (
    DispatchWatcher,
    Draw,
    TorchCall,
    watching_draws,
)
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State

States = list[Tensor]

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]
"""The functions that get and set a generator's state."""

Values = dict[Slot, object]

WATCHED_CALLS = 2
"""The first calls, which are always looked into. The second shows what is reused from the first."""

_LONGEST_HISTORY = 256  # items; each snapshot has them all, so the cost is quadratic up to here
_LONGEST_WAIT = 120.0  # seconds
_CHANGED = threading.Condition()
_CLAIMS: list[_Claim] = []


class Snapshot(NamedTuple):
    """The state of all side effects at one moment. Snapshots share their unchanged parts."""

    generators: States
    buffers: Copies
    bindings: Values


class SideEffects:
    """Saves and restores the generators, buffers and bindings of a field together.

    The forward pass calls `snapshot` as it goes, and `close` at its end. The backward pass runs
    inside `rewound`, and calls `restore` with a step's snapshot before replaying that step.
    """

    def __init__(self, captured: Captured, device: torch.device) -> None:
        self.bindings = Bindings(captured)
        self.buffers = Buffers(captured)
        self._arrays = Arrays(captured.arrays)
        self.generators = Generators(device, captured.generators)
        self.captured = captured
        self._latest: Snapshot | None = None

    @property
    def is_static(self) -> bool:
        """Whether the field has had no side effects so far."""
        return not (
            self.generators.any_drawn or self.buffers.any_written or self.bindings.any_written
        )

    @property
    def stashes_values(self) -> bool:
        """Whether one call of the field may leave a value for the next."""
        return self.buffers.any_written or self.bindings.has_state

    @property
    def snapshot_bytes(self) -> int:
        """The memory that each further snapshot takes."""
        drawn = self.generators.snapshot_bytes if self.generators.any_drawn else 0
        return drawn + self.buffers.snapshot_bytes + self.bindings.snapshot_bytes

    def run_watched(self, call: TorchCall, is_first_call: bool) -> object:
        """A `FunctionWatcher`'s handler, which notes draws and saves what is overwritten."""
        if is_first_call and call.facts.may_write:
            self.buffers.copy_before_write(call.operands)
        if not call.facts.may_draw:
            return call.run()
        with self.generators.noting():
            return call.run()

    def snapshot(self, *, field_ran: bool = True) -> Snapshot:
        """The present state. If nothing has changed, the previous Snapshot object is returned."""
        parts = (
            self.generators.snapshot(field_ran),
            self.buffers.snapshot(field_ran),
            self.bindings.snapshot(),
        )
        if self._latest is None or not all(map(is_, parts, self._latest)):
            self._latest = Snapshot(*parts)
        return self._latest

    def close(self, retired: dict[int, Tensor]) -> None:
        """End the forward pass."""
        self.snapshot()
        self.generators.close()
        self.bindings.close(retired)
        self.buffers.close()
        self._arrays.close()
        self._latest = None

    @contextmanager
    def rewound(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Set up a replay, and undo the replay's side effects on exit.

        Slots get the values that they had when the solve began. `stand_ins` maps the ids of tensors
        to the tensors that replace them meanwhile.
        """
        swaps: dict[int, Tensor] = {}
        present: Values = {}

        def containers() -> tuple[set[int], set[int]]:
            nonlocal present
            swaps.update(stand_ins | self.buffers.begin_replay() | self._arrays.begin_replay())
            present = self.bindings.present_values()
            written = self.bindings.to_write(present, [*swaps, *self.buffers.advancing])
            return self.captured.owners(), written

        with claim(containers), self.bindings.rewound(present, swaps):
            try:
                yield
            finally:
                self.generators.close()
                self.buffers.finish()
                self._latest = None

    def restore(self, snapshot: Snapshot) -> None:
        if self.is_static:
            return
        self.generators.restore(snapshot.generators)
        self.bindings.swap(self.buffers.restore(snapshot.buffers))
        self.bindings.restore(snapshot.bindings)


# The random number generators that a field may draw from.


def torch_accessors(device: torch.device, own: Iterable[torch.Generator] = ()) -> list[Accessors]:
    """For the default generators of the CPU and of `device`, and for the field's `own`."""
    accessors: list[Accessors] = []
    for generator in dict.fromkeys([torch.default_generator, *own]):
        accessors.append((generator.get_state, generator.set_state))
    if device.type not in ("cpu", "meta"):
        backend = torch.get_device_module(device)
        get_state = partial(backend.get_rng_state, device=device)
        accessors.append((get_state, partial(backend.set_rng_state, device=device)))
    return accessors


class Generators:
    """Saves and restores generator states, so that a replay draws the same random numbers.

    It covers the default generators of the CPU and of `device`, and the field's `own`. Another
    thread may have moved them. So a replay touches them only once the field has been seen to draw.
    """

    def __init__(self, device: torch.device, own: Iterable[torch.Generator]) -> None:
        self._accessors = torch_accessors(device, own)
        self._states = self._read()
        self._contents = _contents(self._states)
        self.any_drawn = False
        """Whether a generator moved while the field ran."""
        self.field_draws = False
        """Whether the field has been seen to draw."""
        self._is_closed = False
        self._present: States | None = None
        """During a replay that draws, the states to go back to afterwards."""
        self.initialisations: dict[bytes, States] = {}
        """The states after each draw that filled a lazy parameter, by the states before it."""

    @property
    def snapshot_bytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    @property
    def are_replayed(self) -> bool:
        return self._present is not None

    def snapshot(self, field_ran: bool) -> States:
        """The generators' states. If nothing was drawn, the previous list is returned."""
        if not self._is_closed or self._present is not None:
            states = self._read()
            contents = _contents(states)
            if contents != self._contents:
                self._states = states
                self._contents = contents
                self.any_drawn |= field_ran
        return self._states

    def restore(self, states: States) -> None:
        if self.field_draws and self.any_drawn:
            self._present = self._present or self._read()
            self._write(states)
            self._contents = _contents(states)
        self._states = states

    def close(self) -> None:
        """End a pass. After a backward pass, the generators return to where it found them."""
        if self._present is not None:
            self._write(self._present)
        self._is_closed = True
        self._present = None

    def noting(self) -> DispatchWatcher:
        """A context that notes the field's draws."""

        def note(draw: Draw) -> object:
            before = _contents(self._read())
            result = draw()
            after = self._read()
            is_drawn = before != _contents(after)
            self.field_draws |= is_drawn
            if is_drawn and draw.args and isinstance(draw.args[0], torch.nn.Parameter):
                self.initialisations[before] = after
            return result

        return watching_draws(note)

    def unless_it_draws(self, evaluate: Callable[[], State]) -> State | None:
        """The result of an evaluation. If that draws, its draws are taken back, and it is None."""
        before = self._read()
        with self.noting():
            result = evaluate()
        if self.field_draws:
            self._write(before)
        return None if self.field_draws else result

    def skipping_initialisations(self) -> DispatchWatcher:
        """A context for replays, in which lazy parameters are not filled again."""

        def skip(draw: Draw) -> object:
            while after := self.initialisations.get(_contents(self._read())):
                self._write(after)
            return draw()

        return watching_draws(skip)

    def _read(self) -> States:
        return [get() for get, _ in self._accessors]

    def _write(self, states: States) -> None:
        for (_, set_state), state in zip(self._accessors, states, strict=True):
            set_state(state)


def foreign_generators() -> tuple[object, ...]:
    """The states of Python's and NumPy's global generators."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), *numpy_state[2:]


def saved_draws(device: torch.device) -> Callable[[], None]:
    """A function that takes back all later draws from the default generators."""
    if transforms_active():  # which wrap the generators' states, so that they cannot be set
        return lambda: None
    generators = Generators(device, ())
    return partial(generators._write, generators._states)


def _contents(states: States) -> bytes:
    """Bytes compare several times faster than tensors do."""
    return b"".join([state.numpy().tobytes() for state in states])


class Change(NamedTuple):
    """A slot that was rebound between two scans. `MISSING` stands for an absent value."""

    slot: Slot
    old: object
    new: object


class Bindings:
    """Tracks the values in a field's slots, so that a replay sees those of the forward pass.

    Most slots never change during a solve, and just get their initial values back before a replay.
    The slots that the field rebinds are of three kinds:

    - An integer that rises at each call is a counter, and a list that keeps growing is a log.
      Neither is restored, so both keep growing in the backward pass.
    - A slot that a `scan` finds changed is state: snapshots hold its value.
    - Any other slot that the field writes starts each replayed step at its initial value, so that
      the field computes the value again, this time with a graph.

    A scan's step may read what it counts or appends, so a scan `replays_everything`: there are no
    counters then, and only a long container is a log.
    """

    def __init__(self, captured: Captured) -> None:
        self.replays_everything = False
        self._captured = captured
        self._latest: dict[Place, Contents] = {}
        """The contents of each place that a scan has found changed."""
        self._scans = 0
        self._rises: Counter[Slot] = Counter()
        """After how many of the first calls each slot held a higher integer."""
        self.logs: set[Place] = set()
        self._written: dict[Slot, None] = {}
        """An ordered set, as `_state` is too."""
        self._written_places: set[Place] = set()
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
            may_count = after_func and self._scans < WATCHED_CALLS and not self.replays_everything
            if may_count and _has_risen(old, new):
                self._rises[slot] += 1
        if after_func:
            self._scans += 1
        if self._scans == WATCHED_CALLS:
            self._state = {slot: None for slot in self._state if not self._is_counter(slot)}
        return changes

    def treat_as_scratch(self, slot: Slot) -> None:
        """Leave out of snapshots a slot that the field fills afresh at each call."""
        self._state.pop(slot, None)

    def unscanned(self) -> list[tuple[Slot, object]]:
        """The slots that have changed although no scan has found so, with their values."""
        found = []
        for place in self._places():
            keys = place.changed_keys(self._latest.get(place, place.initial))
            now = place.read() if keys else {}
            for key in keys:
                if key in now and Slot(place, key) not in self._written:
                    found.append((Slot(place, key), now[key]))
        return found

    def written_owners(self) -> set[int]:
        """After `close`, the ids of the containers that the forward pass has changed."""
        return {identity for p in self._written_places | self.logs for identity in p.identities}

    def close(self, retired: dict[int, Tensor]) -> None:
        """End the forward pass. `retired` maps the ids of tensors to let go of to replacements."""
        for change in self._changes():
            self._written[change.slot] = None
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
            # To `differing`, a slot that has been deleted is like one that was never state.
            if len(values) != len(self._values) or differing(values, self._values):
                self._values = values
        return self._values

    @contextmanager
    def rewound(self, present: Values, swaps: dict[int, Tensor]) -> Iterator[None]:
        """Give each slot its initial value, and its `present` value back on exit.

        `swaps` replaces tensors meanwhile, as in `swap`.
        """
        self._swaps = {}
        try:
            self._reset(present, {})
            self.swap(swaps)
            yield
        finally:
            self._reset_to(present)
            self._swaps = {}
            self._values = {}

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

    def present_values(self) -> Values:
        """The present value of every slot that a replay may write."""
        slots = []
        for place in self._places():
            for key in place.changed_keys(place.initial):
                slots.append(Slot(place, key))
        slots += self._written
        # One read for each place, since a read of most kinds copies all the contents.
        contents = {place: place.read() for place in {slot.place for slot in slots}}
        rewound = filter(self._is_rewound, slots)
        return {slot: contents[slot.place].get(slot.key, MISSING) for slot in rewound}

    def to_write(self, present: Values, swapped: Iterable[int]) -> set[int]:
        """The ids of the containers that a replay will write, if it swaps these tensors."""
        identities: set[int] = set()
        for slot in [*present, *self._slots_of(swapped)]:
            identities.update(slot.place.identities)
        return identities

    def swap(self, swaps: dict[int, Tensor]) -> None:
        """Replace tensors in every slot that holds them. `swaps` maps ids to replacements."""
        self._swaps.update(swaps)
        self._reset(self._slots_of(swaps), {})

    def restore(self, values: Values) -> None:
        """Give state slots their values from a snapshot, and other written slots initial ones."""
        # Only what differs is written. A dict that logs every call has a slot for each of them.
        stale = {
            Slot(p, key): None for p in self._written_places for key in p.changed_keys(p.initial)
        }
        self._reset(
            {slot: None for slot in [*stale, *self._state] if slot in self._written}, values
        )
        self._values = values

    def _places(self) -> Iterator[Place]:
        return filterfalse(self.logs.__contains__, self._captured.places())

    def _changes(self) -> list[Change]:
        """The slots that were rebound since the last look. This also finds the logs."""
        changes = []
        for place in self._places():
            before = self._latest.get(place, place.initial)
            keys = place.changed_keys(before)
            if not keys:
                continue
            now = place.read()
            if isinstance(place, Hooks):
                place.initial = now
            elif len(now) != len(before) and self._is_log(place, len(now)):
                self.logs.add(place)
                self._state = {slot: None for slot in self._state if slot.place is not place}
            else:
                self._latest[place] = now
                changes += [
                    Change(Slot(place, key), before.get(key, MISSING), now.get(key, MISSING))
                    for key in keys
                ]
        return changes

    def _is_log(self, place: Place, length: int) -> bool:
        """Whether to stop restoring a container whose length has changed."""
        if self.replays_everything:
            return length > _LONGEST_HISTORY
        return place.is_sequence and self._scans > 0

    def _reset(self, slots: Values | dict[Slot, None], values: Values) -> None:
        for slot in sorted(slots, key=_index_in_sequence):
            if self._is_rewound(slot):
                place, key = slot
                value = values[slot] if slot in values else place.initial.get(key, MISSING)
                place.write(key, substitute(value, self._swaps))

    def _reset_to(self, present: Values) -> None:
        swapped_slots = self._slots_of(self._swaps)
        self._swaps = {}
        self._reset({**swapped_slots, **present}, present)

    def _slots_of(self, tensors: Iterable[int]) -> dict[Slot, None]:
        slots: dict[Slot, None] = {}
        for identity in tensors:
            slots.update(dict.fromkeys(self._captured.slots.get(identity, ())))
        return slots

    def _is_rewound(self, slot: Slot) -> bool:
        return slot.place not in self.logs and not self._is_counter(slot)

    def _is_counter(self, slot: Slot) -> bool:
        return slot in self._rises and self._rises[slot] == min(self._scans, WATCHED_CALLS)


def _index_in_sequence(slot: Slot) -> int:
    """The items of a list must be written in ascending order, however they first changed."""
    return slot.key if slot.place.is_sequence else 0


def _has_risen(old: object, new: object) -> bool:
    return type(new) is int and (old is MISSING or (type(old) is int and old < new))


# Keeping solves in different threads apart while a replay changes a field that they share.


class _Claim(NamedTuple):
    """The ids of the containers that one thread's pass reads and writes."""

    thread: int
    reads: set[int]
    writes: set[int]

    def conflicts_with(self, other: _Claim) -> bool:
        overlaps = bool(self.reads & other.writes or self.writes & other.reads)
        return overlaps and self.thread != other.thread


def is_inside_a_pass() -> bool:
    """Whether this thread is in the middle of recording or replaying a field."""
    with _CHANGED:
        return threading.get_ident() in map(attrgetter("thread"), _CLAIMS)


@contextmanager
def claim(find: Callable[[], tuple[set[int], set[int]]]) -> Iterator[None]:
    """Wait until no other thread's solve writes what this one reads, or reads what it writes.

    `find` returns the ids of the containers to read and of those to write. It is called again after
    each wait, since it may have seen another thread's temporary values.
    """
    me = threading.get_ident()
    mine = _Claim(me, set(), set())

    def is_free() -> bool:
        nonlocal mine
        mine = _Claim(me, *find())
        return not any(map(mine.conflicts_with, _CLAIMS))

    with _CHANGED:
        # A thread that waits while it holds a claim could be what the other thread waits for.
        is_nested = me in map(attrgetter("thread"), _CLAIMS)
        if not _CHANGED.wait_for(is_free, 0 if is_nested else _LONGEST_WAIT):
            raise ReplayError(
                "Another thread is solving with the same func, and a backward pass has to change "
                "func's attributes or buffers for a while. Give each thread its own copy of func."
            )
        _CLAIMS.append(mine)
    try:
        yield
    finally:
        with _CHANGED:
            _CLAIMS.remove(mine)
            _CHANGED.notify_all()
