"""Single arguments in the forms that torchdiffeq takes, and in ours."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.state import Layout, flatten, is_too_deep
from aca._torch.host import is_vmapped
from aca.solvers.tableau import ButcherTableau


def our_method(method: str | ButcherTableau | None) -> str | ButcherTableau:
    name = method.lower() if isinstance(method, str) else None
    if name == "scipy_solver":
        raise OptionError(
            f"aca has no method {method!r}, which passes no gradient. The nearest is 'dopri5' "
            "(SciPy's RK45), 'bosh3' (RK23), 'dopri8' (DOP853), or 'rodas5p' for a stiff problem "
            "(Radau, BDF or LSODA)."
        )
    return "rk38" if name == "rk4" else method or "dopri5"


def our_tolerance(value: Any, y0: Any) -> Any:
    """In torchdiffeq, an iterable is per member of a tuple, and per element of a tensor."""
    if isinstance(y0, Tensor):
        return np.array(value) if isinstance(value, list | tuple) else value
    if isinstance(value, Tensor | np.ndarray) and value.ndim:
        value = tuple(value)
    members = [] if is_too_deep(y0) else flatten(y0)
    if not (isinstance(value, list | tuple) and len(value) == len(members)):
        return value
    parts = [
        x.reshape(like.shape) if getattr(x, "shape", None) == (like.numel(),) else x
        for x, like in zip(value, members, strict=True)
    ]
    return Layout(y0).nest(parts)


def flattened(y0: Any) -> Any:
    return y0 if isinstance(y0, Tensor) else torch.cat([x.reshape(-1) for x in flatten(y0)])


def unless_zero(h: Any) -> Any:
    is_number = isinstance(h, int | float) or (
        isinstance(h, Tensor) and not is_vmapped(h) and h.numel() == 1
    )
    return None if is_number and not torch.compiler.is_exporting() and h == 0 else h


def finite_times(times: Any) -> Any:
    """A time that is never reached may be given as inf."""
    if isinstance(times, list | tuple):
        return [t for t in times if not (isinstance(t, float) and math.isinf(t))]
    is_plain = isinstance(times, Tensor) and not (
        is_vmapped(times) or torch.compiler.is_exporting()
    )
    return times[~times.isinf()] if is_plain and times.dim() <= 1 else times
