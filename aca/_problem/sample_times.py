"""Reading the times that a user gives as tensors, with one entry or one column per sample."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._host import is_vmapped, to_host
from aca._problem.state import is_too_deep
from aca._problem.times import SINGLE_EPS, TOO_MANY_TIMES, has_too_many, precise_dtype
from aca._problem.values import batch_hint, overflows
from aca.solvers.transfer import upload


class SampleTimeReader:
    """Turns times into tensors that keep their graphs, and checks them with one wait at the end.

    `batch` is (B,) with `per_sample`, and otherwise empty.
    """

    def __init__(self, batch: tuple[int, ...], device: torch.device) -> None:
        self.eps = torch.finfo(precise_dtype(device)).eps
        """The precision of the coarsest time read so far."""
        self._batch, self._device = batch, device
        self._faults: list[tuple[Tensor, str, Any, str]] = []

    def one(self, name: str, value: Any, *, finite: bool = True) -> Tensor:
        time = self._tensor(name, value)
        if time.numel() == 1:
            time = time.reshape(())
        elif time.shape != self._batch:
            if not self._batch:
                allowed = "a number or a one-element tensor"
                raise bad_value(name, value, allowed, batch_hint(value, 0))
            raise OptionError(
                f"With per_sample, {name} must be a number or have shape {list(self._batch)}, "
                f"but has shape {list(time.shape)}."
            )
        time = time.expand(self._batch)
        self.refuse(~time.isfinite() if finite else time.isnan(), name, value, "finite")
        return time

    def many(self, name: str, value: Any) -> Tensor:
        """A table with the time axis first. NaN stands for no time."""
        times = self._tensor(name, value)
        may_pad = is_vmapped(times) or (times.dim() == 2 and bool(self._batch))
        if times.dim() <= 1 or times.numel() == 1:
            times = times.reshape(times.numel(), *[1] * len(self._batch))
        elif not self._batch:
            allowed = "real numbers, in at most one dimension"
            raise bad_value(name, value, allowed, batch_hint(value, 1))
        elif times.dim() > 2 or times.shape[1] not in (1, *self._batch):
            is_swapped = times.dim() == 2 and times.shape[:1] == self._batch
            raise OptionError(
                f"With per_sample, {name} must have shape [T] or [T, {self._batch[0]}], but has "
                f"shape {list(times.shape)}."
                + f" Its axes are swapped: time comes first, so pass {name}.T."
                * is_swapped
            )
        times = times.expand(len(times), *self._batch)
        self.refuse((times.isinf() if may_pad else ~times.isfinite()).any(0), name, value, "finite")
        return times

    def refuse(self, is_bad: Tensor, name: str, value: Any, allowed: str) -> None:
        """Have `raise_faults` raise if `is_bad` is set for any sample."""
        self._faults.append((is_bad.expand(self._batch), name, value, allowed))

    def faulty(self) -> Tensor:
        return torch.stack([fault[0] for fault in self._faults]).any(0)

    def raise_faults(self, *wanted: Tensor) -> np.ndarray:
        """Raise for the first fault, if there is one. Returns `wanted`, as `to_host` does."""
        rows = to_host([*wanted, *(fault[0] for fault in self._faults)])
        for is_bad, (_, name, value, allowed) in zip(
            rows[len(wanted) :], self._faults, strict=True
        ):
            if is_bad.any() and self._batch:
                raise OptionError(
                    f"{name} must be {allowed}, but is not in sample "
                    f"{is_bad.argmax() % self._batch[0]}.{self._axes_hint(value)}"
                )
            if is_bad.any():
                raise bad_value(name, value, allowed)
        return rows[: len(wanted)]

    def _axes_hint(self, value: Any) -> str:
        shape = tuple(getattr(value, "shape", ()))
        if shape == self._batch * 2:
            return " Its axes may be swapped: time comes first, and the batch second."
        return ""

    def _tensor(self, name: str, value: Any) -> Tensor:
        if has_too_many(value):
            raise bad_value(name, value, f"fewer than {TOO_MANY_TIMES:,} times")
        if is_too_deep(value) or (tensor := self._convert(value)) is None:
            raise bad_value(name, value, "real numbers, padded with NaN to one length")
        return tensor

    def _convert(self, value: Any) -> Tensor | None:
        dtype = precise_dtype(self._device)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiu":
            value = torch.from_numpy(np.array(value))
        if isinstance(value, Tensor) and not value.is_complex():
            if value.is_floating_point() and value.dtype != torch.float64:
                self.eps = SINGLE_EPS
            return upload(value, dtype, self._device)
        if _is_number(value):
            return upload(_as_float(value), dtype, self._device)
        if not isinstance(value, list | tuple | range) or has_too_many(value):
            return None
        if all(map(_is_number, value)):
            return upload(list(map(_as_float, value)), dtype, self._device)
        rows = [self._convert(item) for item in value]
        parts = [row.reshape(()) if row.numel() == 1 else row for row in rows if row is not None]
        if len(parts) < len(rows) or len({x.shape for x in parts if x.dim()}) > 1:
            return None
        return torch.stack(torch.broadcast_tensors(*parts))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _as_float(value: Any) -> float:
    return math.inf if overflows(value) else float(value)
