"""Faster forms of a few CPU operations, swapped in while a graph is traced.

Each returns NotImplemented where the operation is better left as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from aca._torch.compiler import materialized

_LARGEST_FUSED_PRODUCT = 2**14  # multiplications; above this a BLAS call is faster
_LARGEST_FUSED_SYSTEM = 64  # likewise, for each matrix of a batch
_TANH_SATURATES = 9.0  # beyond this argument, tanh rounds to 1 in float32
_TANH_TERMS = 16


def _mm(a: Tensor, b: Tensor) -> Any:
    is_small = 0 < a.numel() * b.shape[1] <= _LARGEST_FUSED_PRODUCT
    if not (is_small and a.is_cpu and a.dtype in (torch.float32, torch.float64)):
        return NotImplemented
    return _product(a, b).contiguous()


def _bmm(a: Tensor, b: Tensor) -> Any:
    is_small = 0 < a[0].numel() * b.shape[2] <= _LARGEST_FUSED_SYSTEM
    return (
        (a.unsqueeze(3) * b.unsqueeze(1)).sum(2)
        if is_small and a.is_cpu and a.dtype in (torch.float32, torch.float64)
        else NotImplemented
    )


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _mm(a, b)
    return product if product is NotImplemented else bias + product


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A small product as multiply and sum, which fuses with its neighbours into one kernel.

    The operands are laid out so that the longest of the three loops runs over adjacent elements.
    """
    (rows, inner), columns = a.shape, b.shape[1]
    if inner > max(rows, columns):
        return (materialized(a).unsqueeze(1) * materialized(b.t()).unsqueeze(0)).sum(2)
    if rows > columns:
        return _product(b.t(), a.t()).t()
    stored = materialized(a) if a.stride(0) >= a.stride(1) else materialized(a.t()).t()
    return (stored.unsqueeze(2) * materialized(b).unsqueeze(0)).sum(1)


def _lambert_fraction(terms: int) -> tuple[list[float], list[float]]:
    """tanh(x)/x = 1/(1 + x²/(3 + x²/(5 + ...))), cut off, as two polynomials in x²."""
    numerator, denominator = Polynomial([1.0]), Polynomial([2.0 * terms - 1])
    for odd in range(2 * terms - 3, 0, -2):
        numerator, denominator = denominator, odd * denominator + Polynomial([0, 1]) * numerator
    scale = denominator.coef[0]
    return (numerator.coef / scale).tolist(), (denominator.coef / scale).tolist()


_TANH_NUMERATOR, _TANH_DENOMINATOR = _lambert_fraction(_TANH_TERMS)


def _tanh(x: Tensor) -> Any:
    """tanh as a rational function: good to a few roundings, and much faster than Inductor's."""
    if not (x.is_cpu and x.dtype == torch.float32):
        return NotImplemented
    x = x.clamp(-_TANH_SATURATES, _TANH_SATURATES)
    square = x * x
    return (x * _horner(_TANH_NUMERATOR, square) / _horner(_TANH_DENOMINATOR, square)).clamp(-1, 1)


def _horner(coefficients: list[float], x: Tensor) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.bmm.default: _bmm,
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.tanh.default: _tanh,
}
