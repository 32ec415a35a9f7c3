"""Faster forms of a few CPU operations, swapped in while a graph is traced.

Each returns NotImplemented where the operation is better left as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from aca._torch.autograd import Operator
from aca._torch.compiler import materialized

_LARGEST_FUSED_PRODUCT = 2**14  # multiplications; above this a BLAS call is faster
_LARGEST_FUSED_SYSTEM = 64  # likewise, for each matrix of a batch
_LARGEST_FUSED_INVERSE = 4  # rows
_SMALLEST_WRAPPED = 256  # elements
_TANH_SATURATES = 9.0  # beyond this argument, tanh rounds to 1 in float32

# tanh(x)/x as a ratio of polynomials in x², with the least largest relative error up to saturation.
# That error is 2.2e-8. The fit is by Lawson's iteration, and the lowest power comes first.
_TANH_NUMERATOR = [1.0, 0.1338398041, 3.49899624e-3, 2.066126534e-5, 1.341982591e-8]
_TANH_DENOMINATOR = [1.0, 0.4671730189, 2.589020699e-2, 3.291038644e-4, 7.804730978e-7]


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.float64)


def _mm(a: Tensor, b: Tensor) -> Tensor | NotImplementedType:
    is_small = 0 < a.numel() * b.shape[1] <= _LARGEST_FUSED_PRODUCT
    if not (is_small and _is_plain(a)):
        return NotImplemented
    return _product(a, b).contiguous()


def _bmm(a: Tensor, b: Tensor) -> Tensor | NotImplementedType:
    is_small = 0 < a[0].numel() * b.shape[2] <= _LARGEST_FUSED_SYSTEM
    if not (is_small and _is_plain(a)):
        return NotImplemented
    return (a.unsqueeze(3) * b.unsqueeze(1)).sum(2)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor | NotImplementedType:
    if scales:
        return NotImplemented
    product = _mm(a, b)
    return product if product is NotImplemented else bias + product


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A small product as multiply and sum, which fuses with its neighbours into one kernel.

    The operands are laid out so that the longest of the three loops runs over adjacent elements.
    """
    rows, inner = a.shape
    columns = b.shape[1]
    if inner > max(rows, columns):
        return (materialized(a).unsqueeze(1) * materialized(b.t()).unsqueeze(0)).sum(2)
    if rows > columns:
        return _product(b.t(), a.t()).t()
    left = materialized(a) if a.stride(0) >= a.stride(1) else materialized(a.t()).t()
    return (left.unsqueeze(2) * materialized(b).unsqueeze(0)).sum(1)


def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor] | NotImplementedType:
    """Many tiny inverses by Gauss-Jordan with row pivoting. LAPACK takes them one at a time."""
    is_tiny = a.dim() == 3 and 0 < a.shape[-1] <= _LARGEST_FUSED_INVERSE
    if check_errors or not (is_tiny and _is_plain(a)):
        return NotImplemented
    size = a.shape[-1]
    unit = torch.eye(size, dtype=a.dtype, device=a.device).expand_as(a)
    rows = list(torch.cat([a, unit], 2).unbind(1))
    for k in range(size):
        for i in range(k + 1, size):
            swaps = rows[i][:, k, None].abs() > rows[k][:, k, None].abs()
            rows[k], rows[i] = rows[i].where(swaps, rows[k]), rows[k].where(swaps, rows[i])
        pivot = materialized(rows[k] / rows[k][:, k, None])
        rows = [pivot if i == k else x - x[:, k, None] * pivot for i, x in enumerate(rows)]
    inverse = torch.stack([row[:, size:] for row in rows], 1)
    return inverse, (~inverse.isfinite()).flatten(1).any(1).int()


def _roll(x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Tensor | NotImplementedType:
    """A roll as a slice of a wrapped copy, which the rolls of a stencil share.

    Inductor would take each index modulo the length, and so fetch the elements one at a time.
    """
    if not (x.is_cpu and len(dims) == 1 and x.numel() >= _SMALLEST_WRAPPED):
        return NotImplemented
    (shift,) = shifts
    (dim,) = dims
    length = x.shape[dim]
    width = abs(shift)
    if not 0 < width < length:
        return NotImplemented
    x = materialized(x)
    if math.prod(x.shape[dim:]) > length:  # whole rows move, and each is read as it lies
        return x.index_select(dim, (torch.arange(length, device=x.device) - shift) % length)
    wrapped = torch.cat([x.narrow(dim, -width, width), x, x.narrow(dim, 0, width)], dim)
    return wrapped.narrow(dim, width - shift, length).contiguous()


def _tanh(x: Tensor) -> Tensor | NotImplementedType:
    """tanh as a rational function: good to a few roundings, and much faster than Inductor's."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return NotImplemented
    x = x.clamp(-_TANH_SATURATES, _TANH_SATURATES)
    square = x * x
    y = (x * _horner(_TANH_NUMERATOR, square) / _horner(_TANH_DENOMINATOR, square)).clamp(-1, 1)
    # Left to itself, Inductor saves x beside y, and computes y again for the derivative.
    return materialized(y) if y.dim() > 1 and y.is_contiguous() else y


def _horner(coefficients: list[float], x: Tensor) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


REWRITES: dict[Operator, Callable[..., object]] = {
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.bmm.default: _bmm,
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.linalg_inv_ex.default: _inverse,
    torch.ops.aten.roll.default: _roll,
    torch.ops.aten.tanh.default: _tanh,
}
