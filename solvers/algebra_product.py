"""Matrix products for the solver's own arithmetic, which autocast and TF32 must not round."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, or for two batches of them."""
    if _would_round(b):
        total = a[..., :1] * b[..., :1, :]
        for k in range(1, a.shape[-1]):
            total = torch.addcmul(total, a[..., k : k + 1], b[..., k : k + 1, :])
        return total
    return torch.bmm(a, b) if a.dim() == 3 else torch.mm(a, b)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _would_round(x: Tensor) -> bool:
    if x.dtype.to_real() == torch.float64:
        return False
    backend: Any = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    return is_autocast(x) or backend.matmul.fp32_precision not in ("none", "ieee")
