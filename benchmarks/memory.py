"""How much tensor memory a call uses, counted at the allocator."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _ExtraFields_Allocation
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# From torch 2.15, cuBLAS otherwise allocates a workspace in every call, which would count towards
# each peak. This must be set before the process's first matrix product on CUDA.
os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")

_PROFILER_CHATTER = re.compile(rb"(Profiler\w*|DeviceProperties|CPUAllocator)\.cpp:\d+\]")


class Usage(NamedTuple):
    """Bytes above the level at entry."""

    peak: int
    live: int  # still alive once the call has returned and its result is dropped


def measure(fn: Callable[[], object], device: torch.device | str = "cpu") -> Usage:
    """Call ``fn`` once and count the tensor memory that it uses on ``device``.

    The result of ``fn`` is dropped: to count a tensor as live, have ``fn`` store it somewhere.
    The garbage collector is not run, so memory held by a reference cycle counts as live.

    The devices differ in two ways. CUDA rounds each block up to 512 bytes. And on the CPU, freeing
    a tensor that is older than the call does not lower the count, since its size is not known.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return _measure_cpu(fn)
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "max_memory_allocated"):
        raise ValueError(f"Memory can be measured on 'cpu' or 'cuda', not on {device.type!r}.")
    return _measure_accelerator(fn, device, backend)


def peak_of_results(fn: Callable[[], object]) -> int:
    """The peak bytes in the tensors that operators return during ``fn``, without their workspaces.

    For long calls: ``measure`` keeps a record of every allocation, which can fill the machine.
    """
    with _ResultCounter() as counter:
        fn()
    return counter.peak


class _ResultCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:  # else it is a view, or was written in place
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self._live += change
        self.peak = max(self.peak, self._live)


def _storages(nest: Any) -> dict[int, torch.UntypedStorage]:
    found = [x.untyped_storage() for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]
    return {id(storage): storage for storage in found}


def _measure_accelerator(fn: Callable[[], object], device: torch.device, backend: Any) -> Usage:
    _allocate_workspaces(device)
    _settle(device, backend)
    backend.reset_peak_memory_stats(device)
    entry = backend.memory_allocated(device)
    fn()
    _settle(device, backend)
    peak, live = backend.max_memory_allocated(device), backend.memory_allocated(device)
    return Usage(peak - entry, live - entry)


def _allocate_workspaces(device: torch.device) -> None:
    """cuBLAS allocates on the first product in each thread, and the backward pass has its own."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(8, 8, device=device, requires_grad=True)
        y = torch.nn.functional.linear(x, x, x[0]) @ x  # with a bias, cuBLASLt does the work
        y.register_hook(lambda gradient: torch.nn.functional.linear(gradient, x, x[0]))
        torch.autograd.grad(y.sum(), x)


def _settle(device: torch.device, backend: Any) -> None:
    """Wait for the device's autograd thread, which frees tensors after `backward` has returned.

    That thread takes its tasks in turn, so it has finished once it has run a pass over no bytes.
    """
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch.autograd.grad(nothing.clone(), nothing, nothing.detach())
    backend.synchronize(device)


def _measure_cpu(fn: Callable[[], object]) -> Usage:
    # The profiler hears from the allocator itself, so it also sees what no operator returns:
    # the workspaces of kernels and the buffers of compiled code.
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with _without_profiler_chatter(), profiler:
        # An event for every operator would cost more than the allocations that we came for.
        torch.autograd._enable_record_function(False)
        try:
            fn()
        finally:
            torch.autograd._enable_record_function(True)
    assert profiler.kineto_results is not None
    return _tally(_allocations(profiler.kineto_results.experimental_event_tree()))


def _allocations(roots: Iterable[Any]) -> list[tuple[int, int]]:
    """The address and size of each allocation in order of time. A release has a negative size."""
    found = []
    pending = list(roots)
    for event in pending:
        fields = event.extra_fields
        if not isinstance(fields, _ExtraFields_Allocation):
            pending.extend(event.children)
        elif fields.device.type == "cpu":
            found.append((event.start_time_ns, fields.ptr, fields.alloc_size))
    found.sort(key=lambda allocation: allocation[0])
    return [(address, size) for _, address, size in found]


def _tally(allocations: Iterable[tuple[int, int]]) -> Usage:
    # Releases are matched by address. The allocator remembers sizes from earlier measurements,
    # and reports them for whichever block has since taken that address.
    sizes: dict[int, int] = {}
    peak = live = 0
    for address, size in allocations:
        live -= sizes.pop(address, 0)
        if size > 0:
            sizes[address] = size
            live += size
            peak = max(peak, live)
    return Usage(peak, live)


@contextmanager
def _without_profiler_chatter() -> Iterator[None]:
    """Hold back stderr, then pass on all but the lines that the profiler logs from C++."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _PROFILER_CHATTER.search(line))
