"""From `rtol`, `atol`, `norm` and `process_group` to a tolerance on flat states."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._host import is_any, to_host
from aca._problem.distributed import SharedNorm
from aca._problem.options import Options, stepper_for
from aca._problem.state import Layout, broadcasts, describe, flatten
from aca._problem.values import overflows
from aca.solvers.combine import State
from aca.solvers.tolerance import (
    DILUTING,
    Norm,
    SampleTolerance,
    Tolerance,
    default_norm,
    largest_rms,
    peak,
    sample_rms,
)

ATOL_PER_RTOL = 1e-3
RTOL = 1e-6  # float32 bears it, and it leaves the gradients of textbook models within 1%
_STIFF_RTOL = 1e-8  # a stiff method's long steps give the gradient fewer digits than the state


def default_rtol(options: Options, layout: Layout) -> float:
    is_double = all(dtype.to_real() == torch.float64 for dtype in layout.dtypes)
    return _STIFF_RTOL if is_double and stepper_for(options.method).damping else RTOL


def typical_rtol(options: Options, layout: Layout) -> float:
    """The relative tolerance as one number: its least positive value, or else `atol`'s."""
    given = () if options.rtol is None else (options.rtol, options.atol)
    return min(next(filter(None, map(_least_positive, given)), default_rtol(options, layout)), 1.0)


def _least_positive(tolerance: object) -> float:
    if isinstance(tolerance, float):
        return tolerance
    if tolerance is None or torch.compiler.is_exporting():  # a tensor has no values there
        return 0.0
    given = [float(x) if isinstance(x, int) else x for x in flatten(tolerance)]  # may pass int64
    parts = [to_host([torch.as_tensor(part) * 1.0]) for part in given]
    return min((float(x[x > 0].min()) for x in parts if (x > 0).any()), default=0.0)


def minds_peaks(options: Options, layout: Layout) -> bool:
    """Whether the norm watches the worst element too, as it does in a large state by default."""
    sizes = (math.prod(shape[int(options.per_sample) :]) for shape in layout.shapes)
    is_large = any(isinstance(size, int) and size > DILUTING for size in sizes)
    return is_large and options.rtol is None and options.norm is None


def build_tolerance(options: Options, layout: Layout) -> Tolerance:
    """A default `atol` is that of a state of size 1, until `fit_to_field` has scaled it."""
    default = default_rtol(options, layout)
    rtol = _per_member("rtol", default if options.rtol is None else options.rtol, layout)
    if options.atol is None:
        atol = [ATOL_PER_RTOL * (x + default * (x == 0)) for x in rtol]
    else:
        atol = _per_member("atol", options.atol, layout)
    if any(_is_zero(r) and _is_zero(a) for r, a in zip(rtol, atol, strict=True)):
        raise OptionError("rtol and atol are both 0, which no step can meet. Make one positive.")
    norm = None if options.norm is None else _flat_norm(options.norm, layout)
    if options.process_group is not None:
        norm = SharedNorm(options.process_group, layout, norm, minds_peaks=options.rtol is None)
    elif minds_peaks(options, layout):
        norm = lambda scaled: float(largest_rms(scaled).maximum(peak(scaled)))  # noqa: E731
    return Tolerance(_tensors(rtol, layout), _tensors(atol, layout), norm or default_norm)


def build_sample_tolerance(options: Options, layout: Layout) -> SampleTolerance:
    plain = build_tolerance(options, layout)
    batch = layout.shapes[0][: int(options.per_sample)]

    def norm(scaled: State) -> Tensor:
        if minds_peaks(options, layout):
            return sample_rms(scaled, len(batch)).maximum(peak(scaled, len(batch)))
        if options.norm is None:
            return sample_rms(scaled, len(batch))
        size = options.norm(layout.nest(scaled))
        if not batch:
            _require_one_number(size)
            return torch.as_tensor(size, device=layout.device).reshape(()).abs()
        if not isinstance(size, Tensor) or size.shape != batch:
            raise OptionError(
                f"With per_sample, norm must return one size per sample, of shape {list(batch)}, "
                f"but returned {describe(size)}."
            )
        return size.abs()

    return SampleTolerance(plain.rtol, plain.atol, norm)


def _per_member(name: str, value: Any, layout: Layout) -> list[float | Tensor]:
    nested = isinstance(value, tuple | list | dict)
    parts = layout.align(value) if nested else [value] * len(layout.shapes)
    if parts is None:
        raise bad_value(name, value, f"a number, a tensor, or one of these per member of {layout}")
    return [_checked(name, part, shape) for part, shape in zip(parts, layout.shapes, strict=True)]


def _checked(name: str, value: Any, shape: torch.Size) -> float | Tensor:
    if isinstance(value, numbers.Real) and not overflows(value) and float(value) >= 0:
        return float(value)
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "bfiu"):
        tensor = torch.as_tensor(value).detach()
        tensor = tensor.reshape(()) if tensor.numel() == 1 else tensor
        if not broadcasts(tensor.shape, shape):
            raise OptionError(
                f"{name} must broadcast to the state's {list(shape)}, "
                f"but has shape {list(tensor.shape)}."
            )
        if not tensor.is_complex() and not is_any(~(tensor >= 0)):
            return tensor
    raise bad_value(name, value, "a number or a tensor, at least 0")


def _is_zero(value: float | Tensor) -> bool:
    return value == 0 if isinstance(value, float) else value.numel() > 0 and not is_any(value != 0)


def tolerance_tensors(value: float, layout: Layout) -> list[Tensor]:
    return _tensors([value] * len(layout.shapes), layout)


def _tensors(values: list[float | Tensor], layout: Layout) -> list[Tensor]:
    tensors = []
    for value, carried in zip(values, layout.working_dtypes, strict=True):
        dtype = carried.to_real()
        least = torch.finfo(dtype).tiny  # so that no error in an element that is 0 is not 0/0
        if isinstance(value, float):
            held = value if value == math.inf else min(max(value, least), torch.finfo(dtype).max)
            tensor = torch.scalar_tensor(held, dtype=dtype, device=layout.device)
        else:
            tensor = value.to(dtype).to(layout.device).clamp(min=least)
        tensors.append(tensor)
    return tensors


def _flat_norm(norm: Callable[[Any], Any], layout: Layout) -> Norm:
    def flat(scaled: State) -> float:
        size = norm(layout.nest(scaled))
        _require_one_number(size)
        return abs(float(size))

    return flat


def _require_one_number(size: Any) -> None:
    if not (isinstance(size, numbers.Real) or (isinstance(size, Tensor) and size.numel() == 1)):
        raise OptionError(f"norm must return one number, but returned {describe(size)}.")
