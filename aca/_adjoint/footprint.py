"""The memory that one evaluation of the field needs, measured on the first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import Node

from aca._field.recorder import Inspector
from aca._field.state import flatten
from aca._field.watchers import Arguments, DispatchWatcher, Keywords
from aca._torch.autograd import AccumulateGrad, Operator, StorageWeakRef, result_types, storage_id
from aca._torch.graphs import Survey
from aca._torch.saved import saved_by
from aca.solvers.algebra import State
from aca.solvers.stepper import Invoke, Transform

_BLOCK = 512  # an accelerator's allocator rounds each tensor up to this many bytes


class GraphSize(Inspector):
    """Measures the first evaluation's graph, in bytes. That does not slow the evaluation down."""

    def __init__(self, inner: Inspector | None) -> None:
        self.inner = inner
        self.recomputed = 0
        """The most that one `checkpoint` inside the field makes again in a backward pass."""
        self._saved: dict[int, int] = {}
        """By address, the size of each storage that the graph has saved and alone holds."""

    @property
    def graph(self) -> int:
        """The bytes that the evaluation's graph holds."""
        return sum(self._saved.values())

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self._saved = self._saved_by(found, _addresses(captured, found))

    def _saved_by(self, found: Survey, older: set[int]) -> dict[int, int]:
        """`_saved` for any graph, given the addresses of `older` storages. Updates `recomputed`."""
        saved: dict[int, int] = {}
        by_checkpoint: defaultdict[object, set[Node]] = defaultdict(set)
        for node in found.nodes:
            tensors, hook, hidden = saved_by(node)
            saved.update(map(_storage, tensors))
            if hidden:
                by_checkpoint[hook].update(_makers(node, hidden))
        for nodes in by_checkpoint.values():
            self.recomputed = max(self.recomputed, sum(_result_sizes(nodes)))
        return {address: size for address, size in saved.items() if address not in older}


def _makers(node: Node, names: list[str]) -> list[Node]:
    """The nodes whose results may be the tensors that a node has saved under these names.

    A weight takes no new memory, and nor does the transpose that a linear layer makes of it.
    """
    makers = [node] if any(name.startswith("result") for name in names) else []
    if not all(name.startswith("result") for name in names):
        makers += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return [x for x in makers if type(x) is not AccumulateGrad and x.name() != "TBackward0"]


def _addresses(captured: Iterable[Tensor], found: Survey) -> set[int]:
    """Of the field's own tensors, and of those at which a graph begins."""
    return {_storage(x).address for x in [*filter(_is_plain, captured), *found.tensors]}


def _result_sizes(nodes: Iterable[Node]) -> list[int]:
    return [dtype.itemsize * math.prod(shape) for dtype, shape in result_types(nodes)]


class Footprint(GraphSize):
    """Also watches each operation of the first evaluation, for all the memory that it takes."""

    def __init__(self, inner: Inspector | None) -> None:
        super().__init__(inner)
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
        self._results = dict(map(_storage, slope))
        self._survivors = [x for x in allocations.alive() if x[1].address not in self._results]
        return slope

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        older = _addresses(captured, found)
        self._saved = self._saved_by(found, older)
        new_results = self._results.keys() - older - self._inputs.keys()
        self.result = sum(self._results[address] for address in new_results)

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.other_graphs += sum(self._saved_by(found, _addresses(captured, found)).values())

    @property
    def graph(self) -> int:
        return sum(self._held_by_graph().values())

    @property
    def kept_graph(self) -> int:
        """The bytes of the graph, together with the evaluation's input and result."""
        return sum((self._held_by_graph() | self._inputs).values()) + self.result

    def _held_by_graph(self) -> dict[int, int]:
        """That is also all that has died with the graph, such as the input of a `checkpoint`."""
        return self._saved | dict(storage for ref, storage in self._survivors if ref.expired())

    def _saved_by(self, found: Survey, older: set[int]) -> dict[int, int]:
        self.largest = max([self.largest, *_result_sizes(found.nodes)])
        return super()._saved_by(found, older)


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

    def alive(self) -> list[tuple[StorageWeakRef, _Storage]]:
        return [(ref, storage) for ref, storage in self._live if not ref.expired()]

    def __call__(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        before = _allocated_so_far(self._device)
        result = op(*args, **kwargs)
        allocated = _allocated_so_far(self._device) - before
        given = {_storage(x).address for x in flatten([args, kwargs]) if isinstance(x, Tensor)}
        made = [x for x in flatten(result) if _is_plain(x) and _storage(x).address not in given]
        self._live = self.alive()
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
