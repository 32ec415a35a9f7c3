"""From `rtol`, `atol`, `norm` and `process_group` to a tolerance on flat states."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._field.state import Layout, Nest, broadcasts, describe, flatten, precise_dtype
from aca._options import Options, overflows, stepper_for
from aca._problem.distributed import SharedNorm
from aca._torch.host import is_any, to_host
from aca.solvers.algebra import State
from aca.solvers.tolerance import DILUTING, Norm, Tolerance, default_norm, peak, sample_rms
from aca.solvers.transfer import upload

ATOL_PER_RTOL = 1e-3
RTOL = 1e-6  # float32 bears it, and it leaves the gradients of textbook models within 1%
_STIFF_RTOL = 1e-8  # a stiff method's long steps give the gradient fewer digits than the state


def build_tolerance(options: Options, layout: Layout, *, is_batched: bool = False) -> Tolerance:
    """Check `rtol` and `atol`, and make a tensor of each for every member of the state.

    A default `atol` is that of a state of size 1, until `fit_to_field` has scaled it.
    For the batched loop the norm gives a tensor, and otherwise a float.
    """
    default = default_rtol(options, layout)
    rtol = _per_member("rtol", default if options.rtol is None else options.rtol, layout)
    if options.atol is None:
        # Where rtol is 0, the default stands in for it. The sum serves floats and tensors alike.
        atol = [ATOL_PER_RTOL * (x + default * (x == 0)) for x in rtol]
    else:
        atol = _per_member("atol", options.atol, layout)
    if any(_is_zero(r) and _is_zero(a) for r, a in zip(rtol, atol, strict=True)):
        raise OptionError("rtol and atol are both 0, which no step can meet. Make one positive.")
    norm = batched_norm(options, layout) if is_batched else _scalar_norm(options, layout)
    return Tolerance(_tensors(rtol, layout), _tensors(atol, layout), norm)


def default_rtol(options: Options, layout: Layout) -> float:
    is_double = all(dtype.to_real() == torch.float64 for dtype in layout.dtypes)
    return _STIFF_RTOL if is_double and stepper_for(options.method).damping else RTOL


def typical_rtol(options: Options, layout: Layout) -> float:
    """The relative tolerance as one number: its least positive value, or else `atol`'s."""
    if options.rtol is not None:
        for tolerance in (options.rtol, options.atol):
            if least := _least_positive(tolerance):
                return min(least, 1.0)
    return default_rtol(options, layout)


def _least_positive(tolerance: object) -> float:
    """0 if there is no positive value."""
    if isinstance(tolerance, float):
        return tolerance
    if tolerance is None or torch.compiler.is_exporting():  # a tensor has no values there
        return 0.0
    # An int may be too large for int64.
    given = [float(x) if isinstance(x, int) else x for x in flatten(tolerance)]
    parts = [to_host([_as_tensor(part) * 1.0]) for part in given]
    return min((float(x[x > 0].min()) for x in parts if (x > 0).any()), default=0.0)


def _as_tensor(value: object) -> Tensor:
    """`torch.as_tensor` would move the value to the default device, which may lack float64."""
    return value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")


def minds_peaks(options: Options, layout: Layout) -> bool:
    """Whether the norm watches the worst element too, as it does in a large state by default."""
    sizes = (math.prod(shape[int(options.per_sample) :]) for shape in layout.shapes)
    is_large = any(isinstance(size, int) and size > DILUTING for size in sizes)
    return is_large and options.rtol is None and options.norm is None


def _scalar_norm(options: Options, layout: Layout) -> Norm:
    batched = batched_norm(options, layout)

    def norm(scaled: State) -> float:
        return float(batched(scaled))

    if options.process_group is not None:
        own = None if options.norm is None else norm
        return SharedNorm(options.process_group, layout, own, minds_peaks=options.rtol is None)
    if options.norm is not None or minds_peaks(options, layout):
        return norm
    return default_norm


def batched_norm(options: Options, layout: Layout) -> Norm:
    """A norm that gives a tensor: of shape (B,) with `per_sample`, and otherwise 0-d."""
    batch = layout.shapes[0][: int(options.per_sample)]
    if options.norm is not None:
        return partial(_users_norm, options.norm, layout, batch)
    if minds_peaks(options, layout):
        return lambda scaled: sample_rms(scaled, len(batch)).maximum(peak(scaled, len(batch)))
    return partial(sample_rms, batch_dims=len(batch))


def _users_norm(
    norm: Callable[[Nest], object], layout: Layout, batch: torch.Size, scaled: State
) -> Tensor:
    size = norm(layout.nest(scaled))
    if batch and not (isinstance(size, Tensor) and size.shape == batch):
        raise OptionError(
            f"With per_sample, norm must return one size per sample, of shape {list(batch)}, "
            f"but returned {describe(size)}."
        )
    if isinstance(size, numbers.Real):
        return upload(abs(float(size)), precise_dtype(layout.device), layout.device)
    if not isinstance(size, Tensor) or not (batch or size.numel() == 1):
        raise OptionError(f"norm must return one number, but returned {describe(size)}.")
    return size.detach().to(layout.device).reshape(batch).abs()


def _per_member(name: str, value: object, layout: Layout) -> list[float | Tensor]:
    nested = isinstance(value, tuple | list | dict)
    parts = layout.align(value) if nested else [value] * len(layout.shapes)
    if parts is None:
        raise bad_value(name, value, f"a number, a tensor, or one of these per member of {layout}")
    return [_checked(name, part, shape) for part, shape in zip(parts, layout.shapes, strict=True)]


def _checked(name: str, value: object, shape: torch.Size) -> float | Tensor:
    if isinstance(value, numbers.Real) and not overflows(value) and float(value) >= 0:
        return float(value)
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "bfiu"):
        tensor = _as_tensor(value).detach()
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
    if isinstance(value, float):
        return value == 0
    return value.numel() > 0 and not is_any(value != 0)


def tolerance_tensors(value: float, layout: Layout) -> list[Tensor]:
    return _tensors([value] * len(layout.shapes), layout)


def _tensors(values: list[float | Tensor], layout: Layout) -> list[Tensor]:
    tensors = []
    for value, working_dtype in zip(values, layout.working_dtypes, strict=True):
        dtype = working_dtype.to_real()
        least = torch.finfo(dtype).tiny  # or an element that stays at 0 would have the error 0/0
        if isinstance(value, float):
            if value != math.inf:
                value = min(max(value, least), torch.finfo(dtype).max)
            tensor = torch.scalar_tensor(value, dtype=dtype, device=layout.device)
        else:
            tensor = value.to(dtype).to(layout.device).clamp(min=least)
        tensors.append(tensor)
    return tensors
