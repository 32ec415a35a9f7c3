"""Small facts about the times that a user gives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca.solvers.transfer import has_float64

CONSTANT = 0
"""The source of every time that needs no gradient."""

SINGLE_EPS = torch.finfo(torch.float32).eps
TOO_MANY_TIMES = 10**8  # reading this many would take minutes, and more than 10 GB


def as_float(time: float | Tensor) -> float:
    return float(time.detach() if isinstance(time, Tensor) else time)


def is_one_time(t: Any) -> bool:
    """Whether this is a number or a 0-d tensor, and so its result has no time axis."""
    return not isinstance(t, list | tuple | range) and getattr(t, "ndim", 0) == 0


def precise_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def has_too_many(times: Any) -> bool:
    """A range or a broadcast array can stand for more times than memory holds."""
    if isinstance(times, range):
        return bool(times[TOO_MANY_TIMES - 1 :])  # `len` overflows on a long range
    count = math.prod(times.shape) if isinstance(times, Tensor | np.ndarray) else 0
    return isinstance(count, int) and count >= TOO_MANY_TIMES  # a dynamic size gets no bound
