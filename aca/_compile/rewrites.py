"""Faster forms of a few CPU operations, swapped in while a graph is traced.

Each returns NotImplemented where the operation is better left as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from aca._torch import materialized, onednn_product

_LARGEST_FUSED_PRODUCT = 2**14  # multiplications; above this a BLAS call earns its overhead
# MKL, which `mm` calls, leaves AVX-512 unused on processors that are not Intel's.
_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_ONEDNN_PRODUCT = 2 ** int(__import__("os").environ.get("DNN", 21))
_TANH_SATURATES = 9.0  # beyond which tanh rounds to 1 in float32
_TANH_TERMS = 16

# An operator of our own, since Inductor lowers oneDNN's only for weights that never change.
_LIBRARY = torch.library.Library("aca", "DEF")
_LIBRARY.define("product(Tensor a, Tensor b) -> Tensor")
_LIBRARY.impl("product", onednn_product, "CPU")
_LIBRARY.impl("product", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), "Meta")


def _mm(a: Tensor, b: Tensor) -> Any:
    if not a.is_cpu or a.dtype not in (torch.float32, torch.float64) or 0 in (*a.shape, *b.shape):
        return NotImplemented
    multiplications = a.numel() * b.shape[1]
    if multiplications <= _LARGEST_FUSED_PRODUCT:
        return _product(a, b).contiguous()
    suits_onednn = a.dtype == torch.float32 and a.is_contiguous()  # else it would copy `a`
    if _ONEDNN_IS_FASTER and suits_onednn and multiplications >= _LEAST_ONEDNN_PRODUCT:
        return torch.ops.aca.product(a, b)
    return NotImplemented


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
    """A ratio of polynomials: within a few roundings, and several times faster than Inductor's."""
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
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.tanh.default: _tanh,
}
