"""Checkpoints under saved-tensor hooks, such as those of `save_on_cpu` or an outer `checkpoint`.

Each is handed to the hooks once its step is done, and fetched when the backward pass reaches it.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any

from aca._adjoint.tape import Checkpoint
from aca._torch.saved import Hooks

Fetch = Callable[[], Checkpoint]


class OffloadedCheckpoints(UserDict[int, Any]):
    """Checkpoints by step number. It packs each that it is given, until `stop_packing`.

    An entry is a checkpoint, or a function that fetches one. The start is not packed here: it has a
    graph, so the solve's Function saves it.
    """

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self._hooks: Hooks | None = hooks
        self._latest = 0
        """It is packed only when the next comes, since a store may drop it before then."""

    def __setitem__(self, n: int, checkpoint: Checkpoint) -> None:
        if n > self._latest:
            self._pack_latest()
            self._latest = n
        self.data[n] = checkpoint

    def __getitem__(self, n: int) -> Checkpoint:
        entry = self.data[n]
        return entry() if callable(entry) else entry

    def stop_packing(self) -> None:
        self._pack_latest()
        self._hooks = None

    def begin_pass(self, fetch_start: Fetch) -> None:
        """Hooks may unpack a tensor only once in a backward pass, so remember what is fetched."""
        self.data[0] = fetch_start
        self.data = {n: cache(fetch) for n, fetch in self.data.items()}

    def clear(self) -> None:
        self.data.clear()

    def copy(self) -> OffloadedCheckpoints:
        return copy(self)  # the inherited method would fetch every entry

    def _pack_latest(self) -> None:
        if self._hooks is not None and self._latest and self._latest in self.data:
            self.data[self._latest] = _packed(self.data[self._latest], self._hooks)


def _packed(checkpoint: Checkpoint, hooks: Hooks) -> Fetch:
    z = [hooks.pack(x.detach()) for x in checkpoint.z]
    carried = [hooks.pack(x.detach()) for x in checkpoint.carried]
    effects = checkpoint.effects
    return lambda: Checkpoint([*map(hooks.unpack, z)], [*map(hooks.unpack, carried)], effects)
