"""The memory that one evaluation of the field needs, measured on the first."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from aca._graph import Survey
from aca._problem.state import flatten
from aca._replay.recorder import Watcher
from aca._torch.autograd import (
    StorageWeakRef,
    TorchDispatchMode,
    result_types,
    saved_by,
    storage_id,
)
from aca.solvers.combine import State
from aca.solvers.stepper import Invoke, Transform


class Footprint(Watcher):
    """Watches the first evaluation, and measures its memory in bytes."""

    def __init__(self) -> None:
        self.graph = 0
        """The bytes that the evaluation's graph keeps."""
        self.other_graphs = 0
        """The same for the event and reset functions that have been called so far, together."""
        self.largest = 0
        """The largest tensor that it makes, or whose gradient it needs."""
        self.peak = 0
        """The most that it holds at once, with or without a graph."""

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        # A fused TorchScript graph would hide the tensors that it saves.
        with torch.jit.optimized_execution(False), _Allocations(self):
            return super().watch(invoke, transform, t, z)

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.graph = self._measure(found, captured)

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.other_graphs += self._measure(found, captured)

    def _measure(self, found: Survey, captured: Iterable[Tensor]) -> int:
        saved = dict(_storage(tensor) for node in found.nodes for tensor in saved_by(node))
        existing = {
            _storage(tensor)[0] for tensor in [*filter(_is_plain, captured), *found.tensors]
        }
        results = (result for node in found.nodes for result in result_types(node))
        self.largest = max([self.largest, *(d.itemsize * math.prod(shape) for d, shape in results)])
        return sum(size for address, size in saved.items() if address not in existing)


class _Allocations(TorchDispatchMode):
    def __init__(self, footprint: Footprint) -> None:
        super().__init__()
        self._footprint = footprint
        self._live: list[tuple[StorageWeakRef, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = {_storage(x)[0] for x in flatten([args, kwargs]) if isinstance(x, Tensor)}
        made = [x for x in flatten(result) if _is_plain(x) and _storage(x)[0] not in given]
        self._live = [entry for entry in self._live if not entry[0].expired()]
        self._live += [(StorageWeakRef(x.untyped_storage()), _storage(x)[1]) for x in made]
        sizes, footprint = [size for _, size in self._live], self._footprint
        footprint.peak = max(footprint.peak, sum(sizes))
        footprint.largest = max([footprint.largest, *sizes])
        return result


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _storage(tensor: Tensor) -> tuple[int, int]:
    """An identity for the memory that a tensor keeps alive, and its size."""
    if not _is_plain(tensor):
        return id(tensor), tensor.numel() * tensor.itemsize
    storage = tensor.untyped_storage()
    return storage_id(storage), storage.nbytes()
