"""A field's side effects: generator states, buffers written in place, and rebound attributes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor

from aca._field import buffers
from aca._field import buffers_arrays as arrays
from aca._field import side_effects as bindings
from aca._field import side_effects_generators as generators
from aca._field.operations import Operations
from aca._field.reach import Captured
from aca._field.side_effects_sharing import claim


class Snapshot(NamedTuple):
    """The state of all side effects at one moment. Snapshots share their unchanged parts."""

    generators: generators.States
    buffers: buffers.Values
    bindings: bindings.Values


class SideEffects:
    """Saves and restores the generators, buffers and bindings of a field together.

    The forward pass calls `snapshot` as it goes, and `close` at its end. The backward pass runs
    inside `rewound`, and calls `restore` with a step's snapshot before replaying that step.
    """

    def __init__(self, captured: Captured, device: torch.device) -> None:
        self.bindings = bindings.Bindings(captured)
        self.buffers = buffers.Buffers(captured)
        self._arrays = arrays.Arrays(captured.arrays)
        self.generators = generators.Generators(device, captured.generators)
        self.captured = captured
        self._latest: Snapshot | None = None

    @property
    def is_static(self) -> bool:
        """Whether the field has had no side effects so far."""
        return not (
            self.generators.any_drawn or self.buffers.any_written or self.bindings.any_written
        )

    @property
    def keeps_values(self) -> bool:
        """Whether one call of the field may leave a value for the next."""
        return self.buffers.any_written or self.bindings.has_state

    @property
    def snapshot_bytes(self) -> int:
        """The memory that each further snapshot takes."""
        drawn = self.generators.snapshot_bytes if self.generators.any_drawn else 0
        return drawn + self.buffers.snapshot_bytes + self.bindings.snapshot_bytes

    def watching(
        self, is_first_call: bool, tensors: Iterable[int] = (), first_node: int = 0
    ) -> Operations:
        """A context for one evaluation, which notes its draws and saves what it overwrites.

        The other arguments are those of `Operations`.
        """
        saves = is_first_call and self.buffers.has_uncopied
        before_write = self.buffers.copy_before_write if saves else None
        return Operations(tensors, before_write, self.generators.noting, first_node)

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

    def close(self, retired: dict[int, Tensor], has_graph: bool = False) -> None:
        """End the forward pass."""
        self.snapshot()
        self.generators.close()
        self.bindings.close(retired)
        if not has_graph:
            self.buffers.detach()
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

        def containers() -> tuple[set[int], set[int]]:
            swaps.update(
                {**stand_ins, **self.buffers.begin_replay(), **self._arrays.begin_replay()}
            )
            return self.captured.owners(), self.bindings.to_write([*swaps, *self.buffers.advancing])

        with claim(containers), self.bindings.rewound(swaps):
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
