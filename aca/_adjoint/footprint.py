"""The memory that one evaluation of the field needs, measured on the first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import Node

from aca._field.recorder import Inspector
from aca._field.state import flatten
from aca._field.watchers import Arguments, DispatchWatcher, Keywords
from aca._torch.autograd import Operator, StorageWeakRef, result_types, storage_id
from aca._torch.graphs import Survey
from aca._torch.saved import saved_by
from aca.solvers.algebra import State
from aca.solvers.stepper import Invoke, Transform

_BLOCK = 512  # an accelerator's allocator rounds each tensor up to this many bytes


class GraphSize(Inspector):
    """Measures the first evaluation's graph, in bytes. That does not slow the evaluation down."""

    def __init__(self, inner: Inspector | None) -> None:
        self.inner = inner
        self.graph = 0
        """The bytes that the evaluation's graph holds."""
        self.recomputed = 0
        """The most that one `checkpoint` inside the field makes again in a backward pass."""

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.graph = sum(self._saved(found, captured).values())

    def _saved(self, found: Survey, captured: Iterable[Tensor]) -> dict[int, int]:
        """By address, the size of each storage that only the graph holds. Updates `recomputed`."""
        saved: dict[int, int] = {}
        by_checkpoint: Counter[object] = Counter()
        for node in found.nodes:
            tensors, hook = saved_by(node)
            saved.update(map(_storage, tensors))
            if hook is not None:  # its tensors are out of sight, so go by the node's results
                by_checkpoint[hook] += sum(_result_sizes([node]))
        self.recomputed = max([self.recomputed, *by_checkpoint.values()])
        older_tensors = [*filter(_is_plain, captured), *found.tensors]
        existing = {_storage(tensor).address for tensor in older_tensors}
        return {address: size for address, size in saved.items() if address not in existing}


def _result_sizes(nodes: list[Node]) -> list[int]:
    return [dtype.itemsize * math.prod(shape) for dtype, shape in result_types(nodes)]


class Footprint(GraphSize):
    """Also watches each operation of the first evaluation, for all the memory that it takes."""

    def __init__(self, inner: Inspector | None) -> None:
        super().__init__(inner)
        self.kept_graph = 0
        """The bytes of the graph, together with the evaluation's input and result."""
        self.result = 0
        """The new memory that its result keeps alive."""
        self.other_graphs = 0
        """The bytes that the graphs of the event and reset functions called so far hold."""
        self.largest = 0
        """The largest tensor that it makes, or whose gradient it needs."""
        self.workspace = 0
        """The most that one of its kernels takes for itself on a GPU."""
        self.peak = 0
        """The most that it holds at once, with or without a graph."""

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        allocations = _Allocations(self, t.device)
        # A fused TorchScript graph would hide the tensors that it saves. Compiled code shows them,
        # and must run compiled: with `fullgraph`, torch refuses to run it otherwise.
        with (
            torch.jit.optimized_execution(False),
            DispatchWatcher(allocations, sees_compiled=False),
        ):
            slope = super().watch(invoke, transform, t, z)
        self._inputs = dict(map(_storage, z))
        results = {x.address: x.size for x in map(_storage, slope) if x.address not in self._inputs}
        self.result = sum(results.values())
        # The graph also holds the inputs of a `checkpoint`, and leaves that the evaluation made.
        alive = allocations.alive()
        self._left_alive = {address: alive[address] for address in alive.keys() - results.keys()}
        return slope

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        saved = self._saved(found, captured) | self._left_alive
        self.graph = sum(saved.values())
        self.kept_graph = sum((saved | self._inputs).values()) + self.result

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.other_graphs += sum(self._saved(found, captured).values())

    def _saved(self, found: Survey, captured: Iterable[Tensor]) -> dict[int, int]:
        self.largest = max([self.largest, *_result_sizes(found.nodes)])
        return super()._saved(found, captured)


class _Storage(NamedTuple):
    """The memory that a tensor keeps alive."""

    address: int
    size: int


class _Allocations:
    """Follows the memory that operators take, and tells the footprint."""

    def __init__(self, footprint: Footprint, device: torch.device) -> None:
        self._footprint = footprint
        self._device = device
        self._live: list[tuple[StorageWeakRef, _Storage]] = []
        """The storages that operators have made."""

    def alive(self) -> dict[int, int]:
        """By address, the size of each of those storages that is still in use."""
        return dict(storage for ref, storage in self._live if not ref.expired())

    def __call__(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        before = _allocated_so_far(self._device)
        result = op(*args, **kwargs)
        allocated = _allocated_so_far(self._device) - before
        given = {_storage(x).address for x in flatten([args, kwargs]) if isinstance(x, Tensor)}
        made = [x for x in flatten(result) if _is_plain(x) and _storage(x).address not in given]
        self._live = [(ref, storage) for ref, storage in self._live if not ref.expired()]
        self._live += [(StorageWeakRef(x.untyped_storage()), _storage(x)) for x in made]

        footprint = self._footprint
        workspace = allocated - sum(_storage(x).size for x in made)
        footprint.workspace = max(footprint.workspace, workspace)
        sizes = [storage.size for _, storage in self._live]
        footprint.peak = max(footprint.peak, sum(sizes))
        footprint.largest = max([footprint.largest, *sizes])
        return result


def _is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a dense tensor of no subclass, and so has a storage."""
    if not isinstance(value, Tensor):
        return False
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _storage(tensor: Tensor) -> _Storage:
    if not _is_plain(tensor):
        return _Storage(id(tensor), tensor.numel() * tensor.itemsize)
    storage = tensor.untyped_storage()
    return _Storage(storage_id(storage), _rounded(storage.nbytes(), tensor.device))


def allocated_bytes(tensors: Iterable[Tensor], least_itemsize: int = 1) -> int:
    return sum(_rounded(x.numel() * max(x.itemsize, least_itemsize), x.device) for x in tensors)


def _rounded(size: int, device: torch.device) -> int:
    if device.type == "cpu":
        return size
    blocks = (size + _BLOCK - 1) // _BLOCK
    return blocks * _BLOCK


def _allocated_so_far(device: torch.device) -> int:
    """All that CUDA's allocator has ever handed out, which includes the workspaces of cuDNN."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
