"""The two kinds of `TimeReader`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._problem.time_reader import TimeReader
from aca._problem.time_reader_times import precise_dtype
from aca._torch.host import to_host
from aca._torch.transforms import transforms_active
from aca.solvers.transfer import upload


class HostReader(TimeReader):
    """Reads the times of one trajectory into NumPy arrays, whose values no tracer hides."""

    xp = np

    def __init__(self, device: torch.device) -> None:
        super().__init__((), device)
        self.eps = math.ulp(1.0)

    def refuse(self, is_bad: Any, name: str, value: Any, allowed: str) -> None:
        if is_bad:
            raise bad_value(name, value, allowed)

    def to_host(self, *rows: Any) -> np.ndarray:
        return np.array(rows, dtype=float)[:, None]

    def take(self, table: Any, rows: Any) -> Any:
        return table[rows]

    def sorting_order(self, table: Any) -> Any:
        return table.argsort(kind="stable")

    def _values(self, data: Tensor | np.ndarray) -> Any:
        if not isinstance(data, Tensor):
            return data
        flat = data.detach().reshape(-1)
        values = list(map(float, flat)) if transforms_active() else flat.tolist()
        return np.array(values, dtype=float).reshape(tuple(map(int, data.shape)))

    def _range(self, start: int, stop: int) -> Any:
        return np.arange(start, stop)


class DeviceReader(TimeReader):
    """Reads times into tensors on the state's device, and checks them all with one wait."""

    xp = torch

    def __init__(self, batch: tuple[int, ...], device: torch.device) -> None:
        super().__init__(batch, device)
        self._faults: list[tuple[Tensor, str, Any, str]] = []

    def refuse(self, is_bad: Tensor, name: str, value: Any, allowed: str) -> None:
        self._faults.append((is_bad.expand(self._batch), name, value, allowed))

    def faulty_samples(self) -> Tensor:
        return torch.stack([fault[0] for fault in self._faults]).any(0)

    def to_host(self, *rows: Tensor) -> np.ndarray:
        found = to_host([*rows, *(fault[0] for fault in self._faults)])
        for is_bad, (_, name, value, allowed) in zip(found[len(rows) :], self._faults, strict=True):
            if is_bad.any() and not self._batch:
                raise bad_value(name, value, allowed)
            if is_bad.any():
                is_square = tuple(getattr(value, "shape", ())) == self._batch * 2
                hint = " Its axes may be swapped: time comes first, and the batch second."
                raise OptionError(
                    f"{name} must be {allowed}, but is not in sample "
                    f"{is_bad.argmax() % self._batch[0]}.{hint if is_square else ''}"
                )
        return found[: len(rows)]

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
