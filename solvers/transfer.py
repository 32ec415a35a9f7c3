"""What a device can do, and sending small host data to it without waiting for its queued work."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

HostData = float | Sequence[object] | np.ndarray
"""A number, a sequence of numbers to any depth, or an array."""


class _Tracer(threading.local):
    is_on = False


_tracer = _Tracer()


@cache
def has_float64(device: torch.device) -> bool:
    """Whether the device can hold float64. MPS cannot."""
    if device.type in ("cpu", "mps"):  # known without asking, which a tracer would record
        return device.type == "cpu"
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


@cache
def pins_memory(device: torch.device) -> bool:
    """Whether the device can copy from pinned host memory while the host goes on."""
    accelerator = torch.accelerator.current_accelerator()
    # MPS may read the source of such a copy after it is freed.
    if accelerator is None or accelerator.type != device.type or device.type == "mps":
        return False
    try:
        return torch.empty(1, device="cpu").pin_memory().is_pinned()
    except RuntimeError:
        return False


def upload(data: HostData | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers, an array or a tensor, as a tensor on `device`. Gradients flow back to a tensor.

    Use this in place of `new_tensor` and `to`, whose copies wait until the device is idle. The copy
    may happen later, so do not write into `data` afterwards.
    """
    if isinstance(data, Tensor):
        tensor = data.to(dtype)
    elif device.type != "cpu" and is_traced():
        return _constant(data, dtype, device)
    else:
        tensor = torch.tensor(data, dtype=dtype, device="cpu")
    if tensor.device == device:
        return tensor
    if not tensor.is_cpu or is_traced() or not pins_memory(device):
        return tensor.to(device)
    if is_plain(tensor):
        # A copy from pageable memory may wait. Pinned memory is not reused until the copy is done.
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def _constant(data: HostData, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A traced graph holds this on the device. It would copy an array from the host each time."""
    if isinstance(data, np.ndarray):
        return torch.tensor(data.tolist(), dtype=dtype, device=device).reshape(data.shape)
    return torch.tensor(data, dtype=dtype, device=device)


@contextmanager
def tracing() -> Iterator[None]:
    """Put this around a tracer that `torch.compiler.is_compiling` does not know of."""
    was_on = _tracer.is_on
    _tracer.is_on = True
    try:
        yield
    finally:
        _tracer.is_on = was_on


def is_traced() -> bool:
    """Whether the operations are being recorded into a graph, which cannot depend on values."""
    return torch.compiler.is_compiling() or _tracer.is_on


def is_plain(tensor: Tensor) -> bool:
    """False under a tracer, `vmap` or forward mode, where many operations have no rule."""
    if is_traced() or torch.func.debug_unwrap(tensor) is not tensor:
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def take_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """`tensor[rows]`, without the blocking upload of the list."""
    return tensor[rows if tensor.is_cpu else upload(rows, torch.int64, tensor.device)]
