"""Reading the times that a user gives, into arrays of values and a record of their gradients.

Step control works on the values alone. The times that require grad are gathered into `shift`, a
vector of zeros that carries their graph. Such a time is its value plus its entry in `shift`, and
the index of that entry is called its source.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._field.state import is_too_deep, precise_dtype
from aca._options import batch_hint, is_real, overflows
from aca._torch.host import is_vmapped, to_host
from aca._torch.transforms import transforms_active
from aca.solvers.transfer import upload

ReaderArray = Any
"""A NumPy array from a `HostReader`, or a tensor from a `DeviceReader`. See `TimeReader.xp`."""

CONSTANT = 0
"""The source of every time that needs no gradient."""

SINGLE_EPS = torch.finfo(torch.float32).eps
TOO_MANY_TIMES = 10**8  # reading this many would take minutes, and more than 10 GB
_ONE_DIMENSION = "real numbers, in at most one dimension"


class TimeTable(NamedTuple):
    """Two arrays of one shape. Any axis of time comes first, and any batch axis last."""

    values: ReaderArray
    sources: ReaderArray


class TimeReader(ABC):
    """Reads and checks the times of one call. `batch` is (B,) with `per_sample`, or else empty."""

    xp: ModuleType
    """The module whose arrays it makes: NumPy or torch."""

    def __init__(self, batch: tuple[int, ...], device: torch.device) -> None:
        self.eps = torch.finfo(precise_dtype(device)).eps
        """The precision of the coarsest time read so far."""
        self._batch = batch
        self._device = device
        self._differentiable: list[Tensor] = []
        self._next_source = CONSTANT + 1

    def one(
        self, name: str, value: object, *, finite: bool = True, absolute: bool = False
    ) -> TimeTable:
        """Read the option `name` as one time for each sample. `absolute` drops its sign."""
        time = self._read(name, value, absolute)
        if math.prod(time.values.shape) == 1:
            time = self._reshaped(time, (), self._batch)
        elif not self._batch:
            raise bad_value(name, value, "a number or a one-element tensor", batch_hint(value, 0))
        elif time.values.shape != self._batch:
            raise OptionError(
                f"With per_sample, {name} must be a number or have shape {list(self._batch)}, "
                f"but has shape {list(time.values.shape)}."
            )
        is_bad = ~self.xp.isfinite(time.values) if finite else self.xp.isnan(time.values)
        self.refuse(is_bad, name, value, "finite")
        return time

    def many(self, name: str, value: object, *, finite: bool = True) -> TimeTable:
        """Read the option `name` as a table of shape (T, *batch). In a batch, NaN pads a column."""
        xp = self.xp
        times = self._read(name, value, absolute=False)
        shape = times.values.shape
        is_table = len(shape) == 2 and bool(self._batch)
        is_mapped = isinstance(times.values, Tensor) and is_vmapped(times.values)
        may_pad = is_table or is_mapped
        table_shape = shape
        if len(shape) <= 1 or math.prod(shape) == 1:
            table_shape = (math.prod(shape), *[1] * len(self._batch))
        elif not self._batch:
            raise bad_value(name, value, _ONE_DIMENSION, batch_hint(value, 1))
        elif len(shape) > 2 or shape[1] not in (1, *self._batch):
            hint = ""
            if shape[:-1] == self._batch:
                hint = f" Its axes are swapped: time comes first, so pass {name}.T."
            raise OptionError(
                f"With per_sample, {name} must have shape [T] or [T, {self._batch[0]}], but has "
                f"shape {list(shape)}.{hint}"
            )
        times = self._reshaped(times, table_shape, (table_shape[0], *self._batch))
        if finite:
            self.refuse(xp.isinf(times.values).any(0), name, value, "finite")
        if not may_pad:
            self.refuse(xp.isnan(times.values).any(0), name, value, "finite")
        return times

    def constants(self, times: Tensor) -> TimeTable:
        """A column, or one for each sample, that has been checked and gets no gradient."""
        table = self._constant(self._values(times))
        rows = times.shape[0]  # `len` would make a dynamic size of an export static
        shape = times.shape if times.dim() > 1 else (rows, *[1] * len(self._batch))
        return self._reshaped(table, shape, (rows, *self._batch))

    @property
    def has_gradients(self) -> bool:
        return bool(self._differentiable)

    def shift(self) -> Tensor | None:
        """Zeros that carry the gradients of the times read so far, if any has one."""
        if not self._differentiable:
            return None
        parts = [upload(x, precise_dtype(self._device), self._device) for x in self._differentiable]
        joined = torch.cat([parts[0].new_zeros(1), *parts])
        joined = torch.where(joined.isfinite(), joined, 0.0)
        return joined - joined.detach()

    @abstractmethod
    def refuse(self, is_bad: ReaderArray, name: str, value: object, allowed: str) -> None:
        """Raise if `is_bad` is set for any sample: now, or at the latest in `to_host`."""

    @abstractmethod
    def to_host(self, *rows: ReaderArray) -> np.ndarray:
        """Arrays with an entry per sample, as the rows of one NumPy matrix."""

    @abstractmethod
    def take(self, table: ReaderArray, rows: ReaderArray) -> ReaderArray:
        """`table[rows[i, b], b]`: each sample takes its own rows, from its own column."""

    @abstractmethod
    def sorting_order(self, table: ReaderArray) -> ReaderArray:
        """The rows that put each column in order. Equal values keep theirs."""

    @abstractmethod
    def _values(self, data: Tensor | np.ndarray) -> ReaderArray:
        """An array of this reader's kind, in full precision and without a graph."""

    @abstractmethod
    def _range(self, start: int, stop: int) -> ReaderArray:
        pass

    def row_numbers(self, table: ReaderArray) -> ReaderArray:
        rows = self._range(0, table.shape[0]).reshape(-1, *[1] * len(self._batch))
        return self.xp.broadcast_to(rows, table.shape)

    def _read(self, name: str, value: object, absolute: bool) -> TimeTable:
        if has_too_many(value):
            raise bad_value(name, value, f"fewer than {TOO_MANY_TIMES:,} times")
        if isinstance(value, list | tuple) and is_too_deep(value):
            times = None
        else:
            times = self._convert(value, absolute)
        if times is None:
            allowed = "real numbers, padded with NaN to one length"
            raise bad_value(name, value, allowed if self._batch else _ONE_DIMENSION)
        return times

    def _convert(self, value: object, absolute: bool) -> TimeTable | None:
        """None if these are no real numbers, or do not form an array."""
        if isinstance(value, Tensor):
            return None if value.is_complex() else self._from_tensor(value, absolute)
        array: np.ndarray | np.generic
        if isinstance(value, np.ndarray | np.generic):
            array = value
        elif isinstance(value, float):
            array = np.float64(value)
        elif is_real(value):
            array = np.float64(_as_float(value))
        elif isinstance(value, list | tuple | range) and not has_too_many(value):
            if not all(type(item) in (int, float) for item in value):
                return self._stacked([self._convert(item, absolute) for item in value])
            array = np.array(list(map(_as_float, value)))
        else:
            return None
        if array.dtype.kind not in "fiu":
            return None
        if array.dtype.kind == "f" and array.itemsize < 8:
            self.eps = SINGLE_EPS
        values = np.array(array, dtype=float)
        return self._constant(self._values(np.abs(values) if absolute else values))

    def _from_tensor(self, times: Tensor, absolute: bool) -> TimeTable:
        if times.is_floating_point() and times.dtype != torch.float64:
            self.eps = SINGLE_EPS
        times = times.abs() if absolute else times
        has_gradient = transforms_active() or (times.requires_grad and torch.is_grad_enabled())
        if not has_gradient or torch.compiler.is_exporting():
            return self._constant(self._values(times))
        first_source = self._next_source
        self._next_source += int(times.numel())
        self._differentiable.append(times.reshape(-1))
        values = self._values(times)
        sources = self._range(first_source, self._next_source).reshape(times.shape)
        return TimeTable(values, sources)

    def _constant(self, values: ReaderArray) -> TimeTable:
        return TimeTable(values, self.xp.zeros_like(values, dtype=self.xp.int64))

    def _stacked(self, items: list[TimeTable | None]) -> TimeTable | None:
        """A single number among rows stands for a row of that number."""
        rows = [item for item in items if item is not None]
        sizes = [math.prod(row.values.shape) for row in rows]
        shapes = {row.values.shape for row, size in zip(rows, sizes, strict=True) if size != 1}
        if len(rows) < len(items) or len(shapes) > 1:
            return None
        shape = shapes.pop() if shapes else ()
        rows = [
            self._reshaped(row, (), shape) if size == 1 else row
            for row, size in zip(rows, sizes, strict=True)
        ]
        values = self.xp.stack([row.values for row in rows])
        sources = self.xp.stack([row.sources for row in rows])
        return TimeTable(values, sources)

    def _reshaped(
        self, times: TimeTable, shape: Sequence[int], expanded: Sequence[int]
    ) -> TimeTable:
        """Reshape both arrays to `shape`, and then broadcast them to `expanded`."""
        if shape == expanded:
            return TimeTable(times.values.reshape(shape), times.sources.reshape(shape))
        values = self.xp.broadcast_to(times.values.reshape(shape), expanded)
        sources = self.xp.broadcast_to(times.sources.reshape(shape), expanded)
        return TimeTable(values, sources)


class HostReader(TimeReader):
    """Reads the times of one trajectory into NumPy arrays, whose values no tracer hides."""

    xp = np

    def __init__(self, device: torch.device) -> None:
        super().__init__((), device)
        self.eps = math.ulp(1.0)

    def refuse(self, is_bad: np.ndarray, name: str, value: object, allowed: str) -> None:
        if is_bad:
            raise bad_value(name, value, allowed)

    def to_host(self, *rows: np.ndarray) -> np.ndarray:
        return np.array(rows, dtype=float)[:, None]

    def take(self, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return table[rows]

    def sorting_order(self, table: np.ndarray) -> np.ndarray:
        return table.argsort(kind="stable")

    def _values(self, data: Tensor | np.ndarray) -> np.ndarray:
        if not isinstance(data, Tensor):
            return data
        flat = data.detach().reshape(-1)
        values = list(map(float, flat)) if transforms_active() else flat.tolist()
        return np.array(values, dtype=float).reshape(tuple(map(int, data.shape)))

    def _range(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop)


class _Check(NamedTuple):
    """A rule for an option, whose outcome is still on the device."""

    is_bad: Tensor
    name: str
    value: object
    allowed: str


class DeviceReader(TimeReader):
    """Reads times into tensors on the state's device, and checks them all with one wait."""

    xp = torch

    def __init__(self, batch: tuple[int, ...], device: torch.device) -> None:
        super().__init__(batch, device)
        self._checks: list[_Check] = []

    def refuse(self, is_bad: Tensor, name: str, value: object, allowed: str) -> None:
        self._checks.append(_Check(is_bad.expand(self._batch), name, value, allowed))

    def faulty_samples(self) -> Tensor:
        return torch.stack([check.is_bad for check in self._checks]).any(0)

    def to_host(self, *rows: Tensor) -> np.ndarray:
        found = to_host([*rows, *(check.is_bad for check in self._checks)])
        for is_bad, check in zip(found[len(rows) :], self._checks, strict=True):
            if is_bad.any():
                raise self._error(check, is_bad)
        return found[: len(rows)]

    def _error(self, check: _Check, is_bad: np.ndarray) -> OptionError:
        if not self._batch:
            return bad_value(check.name, check.value, check.allowed)
        sample = is_bad.argmax() % self._batch[0]
        hint = ""
        if tuple(getattr(check.value, "shape", ())) == (*self._batch, *self._batch):
            hint = " Its axes may be swapped: time comes first, and the batch second."
        return OptionError(
            f"{check.name} must be {check.allowed}, but is not in sample {sample}.{hint}"
        )

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.gather(0, rows)

    def sorting_order(self, table: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            # ONNX has no stable sort. With no resets and no gradients, equal times are all alike.
            return table.sort(0)[1]
        return table.sort(dim=0, stable=True)[1]

    def _values(self, data: Tensor | np.ndarray) -> Tensor:
        data = data.detach() if isinstance(data, Tensor) else data.tolist()
        return upload(data, precise_dtype(self._device), self._device)

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._device)


def is_one_time(t: object) -> bool:
    """Whether this is a number or a 0-d tensor, and so its result has no time axis."""
    return not isinstance(t, list | tuple | range) and getattr(t, "ndim", 0) == 0


def has_too_many(times: object) -> bool:
    """A range or a broadcast array can stand for more times than memory holds."""
    if isinstance(times, range):
        return bool(times[TOO_MANY_TIMES - 1 :])  # `len` overflows on a long range
    count = math.prod(times.shape) if isinstance(times, Tensor | np.ndarray) else 0
    return isinstance(count, int) and count >= TOO_MANY_TIMES  # a dynamic size gets no bound


def _as_float(value: SupportsFloat) -> float:
    return math.nan if overflows(value) else float(value)
