"""Sending small host data to a device without waiting for the work that is queued there."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def upload(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers, an array or a tensor, as a tensor on `device`. A tensor keeps its graph.

    Use this in place of `new_tensor` and `to`, whose copies wait until the device is idle. The copy
    may happen later, so do not write into `data` afterwards.
    """
    if isinstance(data, Tensor):
        tensor = data.to(dtype)
    else:
        tensor = torch.tensor(data, dtype=dtype, device="cpu")
    if tensor.device == device:
        return tensor
    if not tensor.is_cpu or device.type == "mps":  # MPS may read the source after it is freed
        return tensor.to(device)
    if device.type == "cuda" and is_plain(tensor):
        # A copy from pageable memory may wait. Pinned memory is not reused until the copy is done.
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def is_plain(tensor: Tensor) -> bool:
    """False under `torch.export`, `vmap` or forward mode, where many operations have no rule."""
    if torch.compiler.is_compiling() or torch.func.debug_unwrap(tensor) is not tensor:
        return False
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def take_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """`tensor[rows]`, without the blocking upload of the list."""
    return tensor[rows if tensor.is_cpu else upload(rows, torch.int64, tensor.device)]
