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
from aca._host import is_any
from aca._problem.distributed import SharedNorm
from aca._problem.options import Options
from aca._problem.state import Layout, broadcasts, describe
from aca._problem.values import overflows
from aca.solvers.combine import State
from aca.solvers.tolerance import Norm, SampleTolerance, Tolerance, default_norm, sample_rms


def build_tolerance(options: Options, layout: Layout) -> Tolerance:
    rtol, atol = (_per_member(name, getattr(options, name), layout) for name in ("rtol", "atol"))
    if any(_is_zero(r) and _is_zero(a) for r, a in zip(rtol, atol, strict=True)):
        raise OptionError("rtol and atol are both 0, which no step can meet. Make one positive.")
    norm = None if options.norm is None else _flat_norm(options.norm, layout)
    if options.process_group is not None:
        norm = SharedNorm(options.process_group, layout, norm)
    return Tolerance(_tensors(rtol, layout), _tensors(atol, layout), norm or default_norm)


def build_sample_tolerance(options: Options, layout: Layout) -> SampleTolerance:
    plain = build_tolerance(options, layout)
    batch = layout.shapes[0][: int(options.per_sample)]

    def norm(scaled: State) -> Tensor:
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
