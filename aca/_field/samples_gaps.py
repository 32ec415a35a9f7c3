"""Where a signal's missing values lie, so that a read finds the observations around them.

A search for them costs as much as the whole signal, so its result is kept until the samples change.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from aca._field.samples import check_samples, is_observed
from aca._torch.autograd import unrecorded, versions
from aca._torch.host import is_any
from aca._torch.transforms import outside_transforms
from aca.solvers.algebra_samples import spread

NO_ROWS = slice(0)
_MOST_COMPARED = 2**15  # elements; comparing more would cost more than the read itself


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


# Kept outside the signals, where a solve would take a new survey for a side effect of the field.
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
    survey = _SURVEYS[signal] = _survey(fingerprint, times, values)
    return survey.tables


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Where the elements lie. An address would not do, since another tensor may be given it."""
    return ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()


def _holds(survey: _Survey, times: Tensor, values: Tensor, rows: slice | None) -> bool:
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
    """The answers for each row, and for one past the last."""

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
    """Goes through all the rows, as a graph must if it is to be right for any values."""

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
