"""The memory that one evaluation of the field needs, measured on the first."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from aca._field.recorder_watcher import Watcher
from aca._field.state import flatten
from aca._torch.autograd import (
    StorageWeakRef,
    TorchDispatchMode,
    result_types,
    saved_by,
    storage_id,
)
from aca._torch.graphs import Survey
from aca.solvers.algebra_combine import State
from aca.solvers.stepper import Invoke, Transform

_BLOCK = 512  # an accelerator's allocator rounds each tensor up to this many bytes


class Footprint(Watcher):
    """Watches the first evaluation, and measures its memory in bytes."""

    def __init__(self, inner: Watcher | None) -> None:
        self.inner = inner
        self.graph = 0
        """The bytes that the evaluation's graph keeps."""
        self.kept_graph = 0
        """The same, together with the evaluation's input and result."""
        self.result = 0
        """The new memory that its result keeps alive."""
        self.other_graphs = 0
        """The bytes that the graphs of the event and reset functions called so far keep."""
        self.largest = 0
        """The largest tensor that it makes, or whose gradient it needs."""
        self.workspace = 0
        """The most that one of its kernels takes for itself on a GPU."""
        self.peak = 0
        """The most that it holds at once, with or without a graph."""

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        # A fused TorchScript graph would hide the tensors that it saves.
        with torch.jit.optimized_execution(False), _Allocations(self, t.device) as allocations:
            slope = super().watch(invoke, transform, t, z)
        self._inputs, self._made = dict(map(_storage, z)), allocations.alive()
        self.result = sum(self._new(slope).values())
        return slope

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        # The graph also holds any leaf that the evaluation has made for its own use.
        saved = self._saved(found, captured) | self._new(found.tensors)
        self.graph = sum(saved.values())
        self.kept_graph = sum((saved | self._inputs).values()) + self.result

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.other_graphs += sum(self._saved(found, captured).values())

    def _new(self, tensors: Iterable[Tensor]) -> dict[int, int]:
        return {address: size for address, size in map(_storage, tensors) if address in self._made}

    def _saved(self, found: Survey, captured: Iterable[Tensor]) -> dict[int, int]:
        saved = dict(_storage(tensor) for node in found.nodes for tensor in saved_by(node))
        existing = {
            _storage(tensor)[0] for tensor in [*filter(_is_plain, captured), *found.tensors]
        }
        results = (result for node in found.nodes for result in result_types(node))
        self.largest = max([self.largest, *(d.itemsize * math.prod(shape) for d, shape in results)])
        return {address: size for address, size in saved.items() if address not in existing}


class _Allocations(TorchDispatchMode):
    def __init__(self, footprint: Footprint, device: torch.device) -> None:
        super().__init__()
        self._footprint, self._device = footprint, device
        self._live: list[tuple[StorageWeakRef, int, int]] = []
        """For each storage that an operation has made, also its address and its size."""

    def alive(self) -> set[int]:
        return {address for storage, address, _ in self._live if not storage.expired()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _allocated_so_far(self._device)
        result = op(*args, **(kwargs or {}))
        total = _allocated_so_far(self._device) - before
        given = {_storage(x)[0] for x in flatten([args, kwargs]) if isinstance(x, Tensor)}
        made = [x for x in flatten(result) if _is_plain(x) and _storage(x)[0] not in given]
        self._live = [entry for entry in self._live if not entry[0].expired()]
        self._live += [(StorageWeakRef(x.untyped_storage()), *_storage(x)) for x in made]
        sizes, footprint = [size for *_, size in self._live], self._footprint
        footprint.workspace = max(footprint.workspace, total - sum(_storage(x)[1] for x in made))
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
    return storage_id(storage), _rounded(storage.nbytes(), tensor.device)


def allocated_bytes(tensors: Iterable[Tensor], least_itemsize: int = 1) -> int:
    return sum(_rounded(x.numel() * max(x.itemsize, least_itemsize), x.device) for x in tensors)


def _rounded(size: int, device: torch.device) -> int:
    return size if device.type == "cpu" else -(-size // _BLOCK) * _BLOCK


def _allocated_so_far(device: torch.device) -> int:
    """All that CUDA's allocator has ever handed out, which includes the workspaces of cuDNN."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
