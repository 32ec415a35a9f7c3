"""Checking and interpolating the samples of a `Signal`."""

from __future__ import annotations

import datetime
import math
from collections.abc import Sequence
from numbers import Number as AnyNumber

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._torch.host import to_host
from aca.solvers.algebra import Number, cast_like, where
from aca.solvers.algebra_samples import spread
from aca.solvers.transfer import has_float64

_PADDED_AT_THE_END = "times may be padded with NaN only after a sample's last time"
_NO_REPEATS = (
    "times must not repeat. Keep one sample for each, or use kind='hold' for a jump. If rounding "
    "to float32 has made them equal, subtract the first time from all"
)
_TO_SECONDS = {
    np.datetime64: "(x - min(x)) / np.timedelta64(1, 's')",
    np.timedelta64: "x / np.timedelta64(1, 's')",
    datetime.date: "[(t - x[0]).total_seconds() for t in x]",
    datetime.timedelta: "[t.total_seconds() for t in x]",
}


def as_samples(name: str, given: object, dtype: torch.dtype) -> Tensor:
    """A floating tensor stays as it is, and a floating array keeps its precision.

    Whatever marks a missing value becomes NaN. What was no tensor is put on the host.
    """
    if isinstance(given, Tensor):
        return given if given.is_floating_point() or given.is_complex() else given.to(dtype)
    try:
        if isinstance(given, list | tuple) and any(isinstance(x, Tensor) for x in given):
            return _stack(name, given, dtype)
        array = _as_array(name, given)
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    except OptionError:
        raise
    except (TypeError, ValueError, RuntimeError):
        raise bad_value(name, given, "a tensor or an array of numbers") from None
    is_floating = getattr(getattr(given, "dtype", None), "kind", None) == "f"
    return tensor if tensor.is_complex() or is_floating else tensor.to(dtype)


def on_device(samples: Tensor, device: torch.device) -> Tensor:
    """In single precision, if the device has no other."""
    if samples.dtype.to_real() == torch.float64 and not has_float64(device):
        samples = in_single_precision(samples)
    return samples.to(device)


def in_single_precision(samples: Tensor) -> Tensor:
    return samples.to(torch.complex64 if samples.is_complex() else torch.float32)


def _stack(name: str, rows: Sequence[object], dtype: torch.dtype) -> Tensor:
    like = next(as_samples(name, row, dtype) for row in rows if isinstance(row, Tensor))
    missing = torch.full_like(like, math.nan)
    tensors = [missing if _is_missing(row) else as_samples(name, row, dtype) for row in rows]
    return torch.stack([on_device(x, like.device) for x in tensors])


def _as_array(name: str, given: object) -> np.ndarray:
    # NumPy would drop the masks of the rows, and refuse None in place of a row.
    if isinstance(given, list | tuple) and not set(map(type, given)) <= {int, float}:
        rows = [None if _is_missing(row) else _as_array(name, row) for row in given]
        shape = next((row.shape for row in rows if row is not None), ())
        return np.array([np.full(shape, math.nan) if row is None else row for row in rows])
    array = np.asanyarray(given)
    if array.dtype.kind in "OMm":
        numbers = [_as_number(name, x) for x in array.flat]
        return np.array(numbers).reshape(array.shape)
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), math.nan, np.ma.getdata(array))
    return array


def _as_number(name: str, item: object) -> float | complex:
    if _is_missing(item):
        return math.nan
    for kind, conversion in _TO_SECONDS.items():
        if isinstance(item, kind):
            raise OptionError(
                f"{name} must be numbers, but has a {type(item).__name__}. Convert them to the "
                f"unit of the solve's t. For seconds, pass {conversion} in place of x."
            )
    if not isinstance(item, AnyNumber):
        raise TypeError
    return item if isinstance(item, complex) else float(item)  # type: ignore[arg-type]


def _is_missing(item: object) -> bool:
    is_pandas_na = type(item).__name__ == "NAType"  # known by name, so that pandas is not needed
    return item is None or item is np.ma.masked or is_pandas_na


def check_samples(times: Tensor, values: Tensor, rows: slice | None = None) -> None:
    """Check all the samples, or only some `rows`."""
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
    if torch.compiler.is_exporting() or values.is_meta:  # there are no values to check
        return
    first_row = rows.start if rows else 0
    if rows:
        times = times[rows]
        values = values[rows]
    is_padding = times.isnan()
    faults = {
        "times must be finite": times.isinf() | (is_padding if times.dim() == 1 else False),
        _PADDED_AT_THE_END: is_padding[:-1] & ~is_padding[1:],
        _NO_REPEATS: times[1:] == times[:-1],
        "times must be sorted in increasing order": times[1:] < times[:-1],
        "values must be finite, or NaN for a missing observation": values.isinf(),
    }
    is_empty = ~is_observed(times, values).any(0)
    verdicts = to_host([x.any() for x in (*faults.values(), is_empty)])  # with a single wait
    *are_broken, has_empty = (row.any() for row in verdicts)
    for (rule, is_bad), is_broken in zip(faults.items(), are_broken, strict=True):
        if is_broken:
            row = int(to_host(is_bad.reshape(len(is_bad), -1)).any(1).argmax())
            raise OptionError(f"{rule}. See the samples from index {first_row + row} on.")
    if has_empty and not rows:
        raise OptionError("values has a channel with no sample: all its entries are NaN.")


def is_observed(times: Tensor, values: Tensor) -> Tensor:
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
