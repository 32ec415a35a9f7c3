"""Data that other code changes between the two passes, such as a NumPy buffer that is refilled.

`Check` compares only values, so it would miss a change in front of a weight of zero. A replay
therefore gets a copy of the old data. Where there is none, reading the new data is an error.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from aca._errors import ReplayError

LARGEST_COPY = 256 * 1024
"""Bytes. A larger array or tensor may be a data set, and is not copied."""
MOST_COPIED = 1024 * 1024
MOST_WATCHED = 64
_SAMPLES = 256  # elements of an array that is not copied; a refill changes some of them


class Arrays:
    """Watches the NumPy arrays that a field can reach, by their ids."""

    def __init__(self, arrays: dict[int, np.ndarray]) -> None:
        self._real = dict(list(arrays.items())[:MOST_WATCHED])
        self._copies: dict[int, np.ndarray] = {}
        self._samples: dict[int, bytes] = {}
        room = MOST_COPIED
        for identity, array in self._real.items():
            if array.nbytes <= min(LARGEST_COPY, room):
                self._copies[identity] = array.copy()
                room -= array.nbytes
            else:
                self._samples[identity] = sampled(array)

    def close(self) -> None:
        """End the forward pass. An array that has changed by now is the field's own scratch."""
        self._real = {i: array for i, array in self._real.items() if not self._has_changed(i)}

    def begin_replay(self) -> dict[int, Any]:
        """What stands in for each array that has changed since."""
        return {
            i: self._copies[i].copy() if i in self._copies else ChangedAfterForwardPass(array)
            for i, array in self._real.items()
            if self._has_changed(i)
        }

    def _has_changed(self, identity: int) -> bool:
        array = self._real[identity]
        if identity in self._copies:
            return array.tobytes() != self._copies[identity].tobytes()
        return sampled(array) != self._samples[identity]


def sampled(data: np.ndarray | Tensor) -> bytes:
    """Some elements of an array, or of a tensor on the CPU."""
    size = math.prod(data.shape)
    positions = np.linspace(0, size - 1, min(_SAMPLES, size)).astype(np.int64)
    if isinstance(data, Tensor):
        return data.detach().take(torch.from_numpy(positions)).view(torch.uint8).numpy().tobytes()
    return np.asarray(data).flat[positions].tobytes()


class ChangedAfterForwardPass:
    """Stands in for data whose old values are lost. A field that never reads them can replay."""

    def __init__(self, data: np.ndarray | Tensor) -> None:
        self.shape = data.shape
        self.ndim = data.ndim
        self.size = data.size
        self.dtype = data.dtype
        self.device = getattr(data, "device", "cpu")

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _changed(f"of shape {list(self.shape)} ")

    __len__ = __getitem__ = __array__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and NumPy ask for protocols this way
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise _changed("")


def _changed(which: str) -> ReplayError:
    return ReplayError(
        f"A tensor or an array {which}that func reads was changed after the forward pass, and was "
        "too large to be copied, so no step can be replayed. Call backward() before changing it, "
        "or give each solve a copy of its own."
    )
