"""The samples of a `Signal`.

They are converted and checked, searched for a time, interpolated, and surveyed for missing values.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Sequence
from numbers import Number as AnyNumber
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor, nn

from aca._errors import OptionError, bad_value
from aca._torch.autograd import unrecorded, versions
from aca._torch.host import is_any, to_host
from aca._torch.transforms import outside_transforms, vmap_active
from aca.solvers.algebra import Number, cast_like, spread, where
from aca.solvers.transfer import has_float64

NO_ROWS = slice(0)

_LONGEST_COPY = 2**15  # times; up to here, a search of a converted copy is the faster one
_BRANCHES = 32
_MOST_COMPARED = 2**15  # elements; comparing more would cost more than the read itself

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


# Converting and checking the samples.


def as_samples(name: str, given: object, dtype: torch.dtype) -> Tensor:
    """A floating tensor stays as it is, and a floating array keeps its precision.

    Whatever marks a missing value becomes NaN. Anything but a tensor is put on the host.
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
    given_dtype = getattr(given, "dtype", None)
    is_floating = getattr(given_dtype, "kind", None) == "f"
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
    is_stray_nan = is_padding if times.dim() == 1 else False  # only a table may be padded
    faults = {
        "times must be finite": times.isinf() | is_stray_nan,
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


# Finding a time among a signal's times, at a cost that hardly grows with their number.


def count_rounded_until(times: Tensor, t: Tensor) -> Tensor:
    """How many of the times are at most `t`, once they are rounded to the dtype of `t`.

    `times` has shape [T], or [T, B] with NaN for padding. Then the last axis of `t` is the batch.
    """
    t = t.detach()
    is_long = False
    if len(times) > _LONGEST_COPY:
        is_long = torch.compiler.is_compiling() or len(times) > _BRANCHES * t.numel()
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


# Interpolating.


def interpolate_samples(
    t: Number, times: Sequence[Number], values: Sequence[Tensor], is_derivative: bool
) -> Tensor:
    """The signal at `t`, or its derivative, from one sample, the two around `t`, or the four.

    Past an end of the signal, the caller repeats the sample at that end. Let (t0, v0) and (t1, v1)
    be the samples on either side of `t`, h = t1 - t0, s = (t - t0) / h, and chord = v1 - v0. Then

        linear:  v0 + s·chord
        cubic:   v0 + s·(chord + (1 - s)·((1 - s)·bend0 - s·bend1))

    The cubic's slope at t0 is that of the parabola through three samples. bend0 is h times that
    slope, less the chord, and bend1 is the same at t1.
    """
    if len(values) == 1:
        return 0 * values[0] if is_derivative else 1 * values[0]  # a new tensor, with the graph
    middle = len(values) // 2
    t0, t1 = times[middle - 1 : middle + 1]
    v0, v1 = values[middle - 1 : middle + 1]
    h = _nonzero(t1 - t0)
    s = cast_like(where(t1 > t0, (t - t0) / h, 0.0), v0)
    chord = v1 - v0
    if len(values) == 2:
        if is_derivative:
            return chord / cast_like(h, v0)
        return v0 + s * chord

    before = (t0 - times[0], v0 - values[0])
    after = (times[3] - t1, values[3] - v1)
    bends = []
    for gap, change in (before, after):
        share = cast_like(where((gap > 0) & (t1 > t0), h / (gap + h), 0.0), v0)
        outer_chord = change * cast_like(h / _nonzero(gap), v0)
        bends.append(share * (outer_chord - chord))
    bend0, bend1 = bends
    if is_derivative:
        by_s = chord + (1 - s) * (1 - 3 * s) * bend0 + s * (3 * s - 2) * bend1
        return by_s / cast_like(h, v0)
    return v0 + s * (chord + (1 - s) * ((1 - s) * bend0 - s * bend1))


def _nonzero(gap: Number) -> Number:
    return where(gap > 0, gap, 1.0)


# Where a signal's missing values lie, so that a read finds the observations around them.
#
# A search for them costs as much as the whole signal, so its result is cached until the samples
# change.


class Gaps(Protocol):
    """`rows` has a row number for each channel. At an end, the nearest observation stands in."""

    channels: tuple[Tensor, ...]
    """What follows `rows` in an index of the values."""

    def before(self, rows: Tensor) -> Tensor:
        """The row of each channel's last observation before this row."""

    def onward(self, rows: Tensor) -> Tensor:
        """The row of each channel's first observation from this row on."""


def gaps_of(
    signal: nn.Module, times: Tensor, values: Tensor, doubted: slice | None = None
) -> Gaps | None:
    """None if every channel has a value at every time. Raises if the samples are not valid.

    torch counts the writes into a tensor, but not those through NumPy or its `data`. So the
    `doubted` rows are compared with what is known of them, and by default all of a short signal's
    on the host.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _Search(times, values)
    with unrecorded():
        plain_times = torch.func.debug_unwrap(times)
        plain_values = torch.func.debug_unwrap(values)
        if _has_values(plain_times, times) and _has_values(plain_values, values):
            with outside_transforms():
                return _look_up(signal, plain_times, plain_values, doubted)
    return _Search(times, values)


def _has_values(plain: Tensor, wrapped: Tensor) -> bool:
    """False for a tracer's tensor, and for one that differs between the calls of `vmap`."""
    is_real = type(plain) in (Tensor, nn.Parameter) and not plain.is_meta
    return is_real and plain.dim() == wrapped.dim()


class _Survey(NamedTuple):
    fingerprint: list[object]
    observed: Tensor | None
    """Which values are there. None if all are."""
    tables: _Tables | None


# Cached outside the signals. Inside, a solve would take a new survey for the field's side effect.
_SURVEYS: WeakKeyDictionary[nn.Module, _Survey] = WeakKeyDictionary()


def _look_up(
    signal: nn.Module, times: Tensor, values: Tensor, doubted: slice | None
) -> Gaps | None:
    fingerprint: list[object] = [*versions([times, values]), _place(times), _place(values)]
    if doubted is None and values.is_cpu and values.numel() <= _MOST_COMPARED:
        doubted = slice(None)
    survey = _SURVEYS.get(signal)
    if survey and survey.fingerprint == fingerprint and _holds(survey, times, values, doubted):
        return survey.tables
    survey = _survey(fingerprint, times, values)
    _SURVEYS[signal] = survey
    return survey.tables


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Where the elements lie. An address would not do, since another tensor may be given it."""
    return ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()


def _holds(survey: _Survey, times: Tensor, values: Tensor, rows: slice | None) -> bool:
    """Whether the survey is still right about which values are missing in these rows."""
    if rows is None or rows == NO_ROWS:
        return True
    if survey.observed is None:
        return not is_any(values[rows].isnan())
    return torch.equal(is_observed(times[rows], values[rows]), survey.observed[rows])


def _survey(fingerprint: list[object], times: Tensor, values: Tensor) -> _Survey:
    check_samples(times, values)
    observed = is_observed(times, values)
    if times.dim() == 1 and not is_any(~observed):
        return _Survey(fingerprint, None, None)
    with torch.inference_mode(False):  # the tables outlive it
        return _Survey(fingerprint, observed, _Tables(observed))


class _Tables:
    """`Gaps` that are looked up: the tables hold the answers for each row, and for one more."""

    def __init__(self, observed: Tensor) -> None:
        rows = spread(torch.arange(len(observed), device=observed.device), observed)
        latest = torch.where(observed, rows, -1).cummax(0).values
        following = torch.where(observed, rows, len(observed)).flip(0).cummin(0).values.flip(0)
        first = following[:1]
        last = latest[-1:]
        self.channels = _channel_indices(observed)
        self._before = torch.cat([first, latest.maximum(first)])
        self._onward = torch.cat([following.minimum(last), last])

    def before(self, rows: Tensor) -> Tensor:
        return self._own_rows(self._before, rows)

    def onward(self, rows: Tensor) -> Tensor:
        return self._own_rows(self._onward, rows)

    def _own_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return table[(rows[None], *self.channels)][0]  # a 0-d index would be read as a number


class _Search:
    """`Gaps` that search all the rows, as a graph must if it is to be right for any values."""

    def __init__(self, times: Tensor, values: Tensor) -> None:
        observed = is_observed(times, values).movedim(0, -1)
        self.channels = _channel_indices(values)
        self._length = len(times)
        self._numbers = torch.arange(self._length, device=values.device)
        self._or_low = torch.where(observed, self._numbers, -1)
        self._or_high = torch.where(observed, self._numbers, self._length)

    def before(self, rows: Tensor) -> Tensor:
        latest = torch.where(self._numbers < rows[..., None], self._or_low, -1).amax(-1)
        return latest.maximum(self._or_high.amin(-1))

    def onward(self, rows: Tensor) -> Tensor:
        is_onward = self._numbers >= rows[..., None]
        following = torch.where(is_onward, self._or_high, self._length).amin(-1)
        return following.minimum(self._or_low.amax(-1))


def _channel_indices(table: Tensor) -> tuple[Tensor, ...]:
    """The indices for all axes but the first. They broadcast to the shape of one row."""
    axes = [torch.arange(size, device=table.device) for size in table.shape[1:]]
    return tuple(axis.reshape(-1, *[1] * (len(axes) - i - 1)) for i, axis in enumerate(axes))
