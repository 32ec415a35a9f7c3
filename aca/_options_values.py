"""Which values each option allows, taken by itself."""

from __future__ import annotations

import math
import numbers
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGEST: Any = sys.float_info.max


def budget_bytes(budget: Any) -> int | None:
    """The number of bytes that a `memory_budget` stands for, or None if it is malformed."""
    if not isinstance(budget, str):
        return int(budget) if is_real(budget) and 0 < budget < math.inf else None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(i?)b|b)?\s*", budget.lower())
    if not match:
        return None
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** " kmg".index(prefix or " ")
    size = float(number) * unit
    return (round(size) or None) if size < math.inf else None


def overflows(value: Any) -> bool:
    """Whether this is an exact number, such as 10**400, that no float can hold."""
    return isinstance(value, numbers.Rational) and not -_LARGEST <= value <= _LARGEST


def batch_hint(times: Any, dims: int) -> str:
    """A sentence for times that have one axis more than the `dims` that are allowed."""
    shape: Any = getattr(times, "shape", ())
    while isinstance(times, list | tuple) and times and len(shape) <= dims + 1:
        shape, times = (*shape, len(times)), times[0]
        shape += getattr(times, "shape", ())
    if len(shape) != dims + 1 or math.prod(shape) == 1:
        return ""
    return " For times that differ between the samples of a batch, pass per_sample=True."


def _is_direction(value: Any) -> bool:
    try:
        signs = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    except (ValueError, TypeError):
        return False
    is_numeric = signs.dtype.kind in "iuf" and signs.size > 0
    return is_numeric and bool(np.isin(signs, (-1, 0, 1)).all())


def _is_float(value: Any) -> bool:
    return is_real(value) and not overflows(value)


def is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_count(value: Any) -> bool:
    return is_real(value) and 1 <= value < math.inf and value == int(value)


def _is_group(value: Any) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


_FLAG = (lambda x: isinstance(x, int | np.bool_) and x in (0, 1), "True or False")
RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "h": (lambda x: _is_float(x) and 0 < abs(x) < math.inf, "a finite number other than 0"),
    "safety": (lambda x: is_real(x) and 0 < x <= 1, "a number above 0 and at most 1"),
    "min_step": (lambda x: _is_float(x) and 0 <= x < math.inf, "a finite number, at least 0"),
    "max_step": (lambda x: _is_float(x) and x > 0, "a number above 0, or math.inf"),
    "gradient_rtol": (lambda x: _is_float(x) and x > 0, "a number above 0, or math.inf"),
    "neval_max": (is_count, "a whole number, at least 1"),
    "checkpoints": (is_count, "a whole number, at least 1"),
    "memory_budget": (
        lambda x: budget_bytes(x) is not None,
        'a positive number of bytes, or text such as "500MB" in KB, MB, GB, KiB, MiB or GiB',
    ),
    "args": (lambda x: isinstance(x, tuple | list), "a tuple, such as (x,)"),
    "norm": (callable, "callable"),
    "event": (callable, "callable"),
    "callback": (callable, "callable"),
    "process_group": (_is_group, "a torch.distributed.ProcessGroup that this rank is in"),
    "dense_output": _FLAG,
    "compile": (
        lambda x: x in ("native", "inductor") if isinstance(x, str) else _FLAG[0](x),
        'True, False, "native" or "inductor"',
    ),
    "progress": _FLAG,
    "print_neval": _FLAG,
    "per_sample": _FLAG,
    "switches": _FLAG,
    "on_failure": (lambda x: isinstance(x, str) and x in ("raise", "stop"), '"raise" or "stop"'),
    "on_jump": (callable, "callable"),
    "on_event": (callable, "callable"),
    "event_direction": (_is_direction, "-1, 0 or 1, or one of these per component of event"),
    "max_events": (is_count, "a whole number, at least 1"),
}
"""By option: a test of its value, and the words for what passes it."""
