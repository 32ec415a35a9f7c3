"""Finding a time among a signal's times, at a cost that hardly grows with their number."""

from __future__ import annotations

import torch
from torch import Tensor

from aca._torch.transforms import vmap_active

_LONGEST_COPY = 2**15  # times; up to here, a search of a converted copy is the faster one
_BRANCHES = 32


def count_until(times: Tensor, t: Tensor) -> Tensor:
    """How many of the times are at most `t`, once they are rounded to the dtype of `t`.

    `times` has shape [T], or [T, B] with NaN for padding. Then the last axis of `t` is the batch.
    """
    t = t.detach()
    is_long = len(times) > _LONGEST_COPY and (
        torch.compiler.is_compiling() or len(times) > _BRANCHES * t.numel()
    )
    if times.dim() == 2 or is_long:
        return _search_by_parts(times, t)
    knots = times.detach().to(t.dtype)
    if torch.compiler.is_compiling() or vmap_active():  # ONNX has no search, and vmap's warns
        return (knots <= t[..., None]).sum(-1)
    return torch.searchsorted(knots.contiguous(), t.contiguous(), right=True)


def times_at(times: Tensor, rows: Tensor) -> Tensor:
    """The times in these rows. Those of a batch are each sample's own, along the last axis."""
    rows = rows.clamp(0, len(times) - 1)
    if times.dim() == 1:
        return times[rows[None]][0]  # a 0-d index would be read as a number
    return times[rows, torch.arange(times.shape[1], device=rows.device)]


def _search_by_parts(times: Tensor, t: Tensor) -> Tensor:
    """Like a bisection, but each round cuts the range into many parts, so there are few rounds."""
    t = t.expand(torch.broadcast_shapes(t.shape, times.shape[1:]))
    count = torch.zeros_like(t, dtype=torch.long)
    cuts = torch.arange(1, _BRANCHES, device=t.device).reshape(-1, *[1] * t.dim())
    part = 1
    while part * _BRANCHES <= len(times):
        part *= _BRANCHES
    while part:
        trials = count + part * cuts
        is_reached = times_at(times, trials - 1).to(t.dtype) <= t
        count = count + part * (is_reached & (trials <= len(times))).sum(0)
        part //= _BRANCHES
    return count
