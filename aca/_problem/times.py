"""Reading the times that a user gives: their values as floats, and their gradients kept apart."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import bad_value
from aca._problem.state import is_too_deep
from aca._problem.values import batch_hint, overflows
from aca._torch.transforms import transforms_active

CONSTANT = 0
"""The source of every time that needs no gradient."""

SINGLE_EPS = torch.finfo(torch.float32).eps
TOO_MANY_TIMES = 10**8  # reading this many would take minutes, and more than 10 GB


class GivenTime(NamedTuple):
    """A time that the user gave."""

    value: float
    source: int = CONSTANT
    """Its index in `TimeReader.shift()`."""


def as_float(time: float | Tensor) -> float:
    return float(time.detach() if isinstance(time, Tensor) else time)


def is_near(a: float, b: float, eps: float, span: float) -> bool:
    """Whether two times differ by no more than rounding, and that is little beside the span."""
    return math.isclose(a, b, rel_tol=eps) and (not span or abs(a - b) <= 0.01 * abs(span))


def is_one_time(t: Any) -> bool:
    """Whether this is a number or a 0-d tensor, and so its result has no time axis."""
    return not isinstance(t, list | tuple | range) and getattr(t, "ndim", 0) == 0


def precise_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class TimeReader:
    """Turns numbers, sequences and tensors into moments, and collects the differentiable ones."""

    def __init__(self, device: torch.device) -> None:
        self.eps = math.ulp(1.0)
        """The precision of the coarsest time read so far."""
        self._device = device
        self._differentiable: list[Tensor] = []
        self._sources = 1

    def one(self, name: str, value: Any, *, finite: bool = True) -> GivenTime:
        moments = self.many(name, value, finite=finite)
        if len(moments) != 1:
            raise bad_value(name, value, "a number or a one-element tensor", batch_hint(value, 0))
        return moments[0]

    def many(self, name: str, value: Any, *, finite: bool = True) -> list[GivenTime]:
        if has_too_many(value):
            raise bad_value(name, value, f"fewer than {TOO_MANY_TIMES:,} times")
        moments = None if is_too_deep(value) else self._read(value)
        if moments is None:
            raise bad_value(
                name, value, "real numbers, in at most one dimension", batch_hint(value, 1)
            )
        if any(math.isnan(t) or (finite and math.isinf(t)) for t, _ in moments):
            raise bad_value(name, value, "finite")
        return moments

    def shift(self) -> Tensor | None:
        """Zeros that carry the gradients: a time is its float plus its entry here."""
        if not self._differentiable:
            return None
        dtype = precise_dtype(self._device)
        parts = [part.to(dtype).to(self._device) for part in self._differentiable]
        joined = torch.cat([parts[0].new_zeros(1), *parts])
        return joined - joined.detach()

    def _read(self, value: Any) -> list[GivenTime] | None:
        if isinstance(value, Tensor):
            return self._read_tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._read_array(np.asarray(value))
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return [GivenTime(math.nan if overflows(value) else float(value))]
        if not isinstance(value, list | tuple | range):
            return None
        items = [[] if has_too_many(item) else self._read(item) or [] for item in value]
        return [item[0] for item in items] if all(len(item) == 1 for item in items) else None

    def _read_array(self, times: np.ndarray) -> list[GivenTime] | None:
        """Not by way of a tensor, whose values `torch.export` would hide."""
        if times.dtype.kind not in "fiu" or (times.ndim > 1 and times.size != 1):
            return None
        if times.dtype.kind == "f" and times.itemsize < 8:
            self.eps = SINGLE_EPS
        return [GivenTime(float(t)) for t in times.reshape(-1).tolist()]

    def _read_tensor(self, times: Tensor) -> list[GivenTime] | None:
        if times.is_complex() or (times.dim() > 1 and times.numel() != 1):
            return None
        if times.is_floating_point() and times.dtype != torch.float64:
            self.eps = SINGLE_EPS
        flat = times.reshape(-1)
        transformed = transforms_active()
        values = [float(t) for t in (flat.detach() if transformed else flat.tolist())]
        tracked = transformed or (times.requires_grad and torch.is_grad_enabled())
        if not tracked or not all(map(math.isfinite, values)):
            return [GivenTime(t) for t in values]
        first, self._sources = self._sources, self._sources + len(values)
        self._differentiable.append(flat)
        return [GivenTime(t, first + i) for i, t in enumerate(values)]


def has_too_many(times: Any) -> bool:
    """A range or a broadcast array can stand for more times than memory holds."""
    if isinstance(times, range):
        return bool(times[TOO_MANY_TIMES - 1 :])  # `len` overflows on a long range
    count = math.prod(times.shape) if isinstance(times, Tensor | np.ndarray) else 0
    return isinstance(count, int) and count >= TOO_MANY_TIMES  # a dynamic size gets no bound
