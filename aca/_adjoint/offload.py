"""Checkpoints under saved-tensor hooks, such as those of `save_on_cpu` or an outer `checkpoint`.

Each is handed to the hooks once its step is done, and fetched when the backward pass reaches it.
"""

from __future__ import annotations

from collections import UserDict
from copy import copy

from aca._adjoint.tape import Checkpoint
from aca._torch.saved import Hooks


class OffloadedCheckpoints(UserDict[int, Checkpoint]):
    """Checkpoints by step number. It packs each that it is given, until `stop_packing`.

    The start is left as it is. It has a graph, so the solve's Function saves it.
    """

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self._hooks: Hooks | None = hooks
        self._latest = 0
        """It is packed only when the next comes, since a store may drop it before then."""

    def __setitem__(self, n: int, checkpoint: Checkpoint) -> None:
        if self._hooks is not None and n > self._latest:
            self._pack_latest(self._hooks)
            self._latest = n
        self.data[n] = checkpoint

    def __getitem__(self, n: int) -> Checkpoint:
        entry: object = self.data[n]
        return entry.fetch() if isinstance(entry, _Packed) else self.data[n]

    def stop_packing(self) -> None:
        if self._hooks is not None:
            self._pack_latest(self._hooks)
        self._hooks = None

    def clear(self) -> None:
        self.data.clear()

    def copy(self) -> OffloadedCheckpoints:
        """The copy shares what is fetched, since hooks may unpack only once in a backward pass."""
        return copy(self)

    def fetch_anew(self) -> None:
        """Stop sharing with other copies what is fetched from now on."""
        self.data = {n: copy(entry) for n, entry in self.data.items()}

    def _pack_latest(self, hooks: Hooks) -> None:
        if self._latest and self._latest in self.data:
            packed = _Packed(self.data[self._latest], hooks)
            self.data[self._latest] = packed  # type: ignore[assignment]


class _Packed:
    def __init__(self, checkpoint: Checkpoint, hooks: Hooks) -> None:
        self._z = [hooks.pack(x.detach()) for x in checkpoint.z]
        self._carried = [hooks.pack(x.detach()) for x in checkpoint.carried]
        self._effects = checkpoint.effects
        self._unpack = hooks.unpack
        self._fetched: Checkpoint | None = None

    def fetch(self) -> Checkpoint:
        if self._fetched is None:
            z = list(map(self._unpack, self._z))
            self._fetched = Checkpoint(z, list(map(self._unpack, self._carried)), self._effects)
        return self._fetched
