"""Checking and interpolating the samples of a `Signal`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._host import is_any, to_host
from aca.solvers.algebra import Number, cast_like, where
from aca.solvers.samples import spread


def as_samples(name: str, given: Any, dtype: torch.dtype) -> Tensor:
    """A floating tensor stays as it is, and a floating array keeps its precision."""
    if isinstance(given, Tensor):
        return given if given.is_floating_point() or given.is_complex() else given.to(dtype)
    try:
        if isinstance(given, list | tuple) and any(isinstance(x, Tensor) for x in given):
            return torch.stack([as_samples(name, x, dtype) for x in given])
        array = np.array(given)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    except (TypeError, ValueError, RuntimeError):
        raise bad_value(name, given, "a tensor or an array of numbers") from None
    keeps = tensor.is_complex() or (tensor.is_floating_point() and hasattr(given, "dtype"))
    return tensor if keeps else tensor.to(dtype)


def check_samples(times: Tensor, values: Tensor) -> None:
    if times.dim() not in (1, 2) or times.is_complex():
        raise OptionError(
            f"times must be real, of shape [T] or [T, B], but has shape {list(times.shape)}."
        )
    if not times.numel():
        raise OptionError("A Signal needs at least one sample, but times is empty.")
    if values.shape[: times.dim()] != times.shape:
        raise OptionError(
            f"values must have one entry for each time, with time as the first axis, but times has "
            f"shape {list(times.shape)} and values {list(values.shape)}."
        )
    times, is_padding = times.detach(), times.isnan()
    faults = {
        "times must be finite": times.isinf() | (is_padding if times.dim() == 1 else False),
        "times may be padded with NaN only after a sample's last time": is_padding[:-1]
        & ~is_padding[1:],
        "times must not repeat. Keep one sample for each, or use kind='hold' for a jump": times[1:]
        == times[:-1],
        "times must be sorted in increasing order": times[1:] < times[:-1],
        "values must be finite, or NaN for a missing observation": values.isinf(),
    }
    for rule, is_bad in faults.items():
        if is_any(is_bad):
            row = int(to_host(is_bad.reshape(len(is_bad), -1)).any(1).argmax())
            raise OptionError(f"{rule}. See the samples from index {row} on.")
    if is_any(~_is_observed(times, values).any(0)):
        raise OptionError("values has a channel with no sample: all its entries are NaN.")


def neighbour_rows(times: Tensor, values: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """For each row, and one past the last: each channel's observation before it, and from it on.

    At either end, the nearest observation stands in. Both are None if nothing is missing.
    """
    is_observed = _is_observed(times, values)
    if times.dim() == 1 and not is_any(~is_observed):
        return None, None
    rows = spread(torch.arange(len(times), device=values.device), values)
    latest = torch.where(is_observed, rows, -1).cummax(0).values
    following = torch.where(is_observed, rows, len(times)).flip(0).cummin(0).values.flip(0)
    first, last = following[:1], latest[-1:]
    return torch.cat([first, latest.maximum(first)]), torch.cat([following.minimum(last), last])


def _is_observed(times: Tensor, values: Tensor) -> Tensor:
    return ~(values.isnan() | spread(times.isnan(), values))


def interpolate_samples(
    t: Number, times: Sequence[Number], values: Sequence[Tensor], is_derivative: bool
) -> Tensor:
    """From one sample, the two around `t`, or the four. Past an end, that sample is repeated."""
    if len(values) == 1:
        return 0 * values[0] if is_derivative else 1 * values[0]
    middle = len(values) // 2
    (t0, t1), (v0, v1) = times[middle - 1 : middle + 1], values[middle - 1 : middle + 1]
    h = _nonzero(t1 - t0)
    s = cast_like(where(t1 > t0, (t - t0) / h, 0.0), v0)
    if len(values) == 2:
        return (v1 - v0) / cast_like(h, v0) if is_derivative else v0 + s * (v1 - v0)
    # Each slope is that of the parabola through three samples, times h. It differs from the
    # chord's by these.
    chord, bends = v1 - v0, []
    for gap, change in ((t0 - times[0], v0 - values[0]), (times[3] - t1, values[3] - v1)):
        share = where((gap > 0) & (t1 > t0), h / (gap + h), 0.0)
        bends.append(cast_like(share, v0) * (change * cast_like(h / _nonzero(gap), v0) - chord))
    if is_derivative:
        return (chord + (1 - s) * (1 - 3 * s) * bends[0] + s * (3 * s - 2) * bends[1]) / cast_like(
            h, v0
        )
    return v0 + s * (chord + (1 - s) * ((1 - s) * bends[0] - s * bends[1]))


def _nonzero(gap: Number) -> Number:
    return where(gap > 0, gap, 1.0)
