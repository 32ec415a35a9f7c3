"""Everything outside its arguments that a field reads or advances, to be saved and restored."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor

from aca._replay import bindings, buffers, generators
from aca._replay.captured import Captured


class Snapshot(NamedTuple):
    """What the field has advanced. Parts that did not change are shared between snapshots."""

    generators: generators.States
    buffers: buffers.Values
    bindings: bindings.Values


class SideEffects:
    def __init__(self, captured: Captured, device: torch.device) -> None:
        self.bindings = bindings.Bindings(captured)
        self.buffers = buffers.Buffers(captured)
        self.generators = generators.Generators([device], captured.generators)
        self._latest: Snapshot | None = None

    @property
    def is_static(self) -> bool:
        """Whether the field has changed nothing so far."""
        return not (
            self.generators.any_drawn or self.buffers.any_written or self.bindings.any_written
        )

    @property
    def snapshot_bytes(self) -> int:
        """The memory that each further snapshot takes."""
        drawn = self.generators.snapshot_bytes if self.generators.any_drawn else 0
        return drawn + self.buffers.snapshot_bytes + self.bindings.snapshot_bytes

    def snapshot(self, *, field_ran: bool = True) -> Snapshot:
        """The effects as it is now: the same object as last time, if nothing has changed."""
        parts = (
            self.generators.snapshot(),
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
        self.buffers.detach()
        self.buffers.finish()
        self._latest = None

    @contextmanager
    def rewound(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Inside, the effects is as at the start of the solve. Afterwards it is as it is now."""
        swaps = {**stand_ins, **self.buffers.begin_replay()}
        try:
            with self.generators.preserved(), self.bindings.rewound(swaps):
                yield
        finally:
            self.buffers.finish()
            self._latest = None

    def restore(self, snapshot: Snapshot) -> None:
        if self.is_static:
            return
        self.generators.restore(snapshot.generators)
        self.bindings.swap(self.buffers.restore(snapshot.buffers))
        self.bindings.restore(snapshot.bindings)
