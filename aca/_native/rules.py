"""What each of torch's operations is, in terms of those in `engine/operations.hpp`.

A rule has the signature of the ATen operation of its name, with `Elements` in place of tensors.
Names are without their outer underscores, so a rule serves the in-place form too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aca._compile.cache import NotCompilable
from aca._native.elements import Elements

MOVES = {
    *("view", "unsafe_view", "reshape", "expand", "permute", "t", "transpose", "squeeze"),
    *("unsqueeze", "select", "slice", "narrow", "unbind", "split", "split_with_sizes", "unfold"),
    *("diagonal", "alias", "clone", "cat", "stack", "roll", "flip", "repeat", "copy", "zero"),
    *("tril", "triu", "diag_embed", "index", "index_select", "gather", "index_put"),
    *("select_scatter", "slice_scatter", "reflection_pad1d", "reflection_pad2d"),
    *("replication_pad1d", "replication_pad2d", "constant_pad_nd", "fill", "to_copy"),
}
"""These only move elements, or put in zeros. So they run on the codes."""

INDICES = {"index": 1, "index_put": 1, "index_select": 2, "gather": 2}
"""Which argument of a move says where to, and so must be a constant."""

NUMBERS = {"constant_pad_nd": 2, "fill": 1}
"""Which argument of a move is a number to put in."""

FACTORIES = {
    *("zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
"""These read only the shape of their operand."""

_LARGEST_POWER = 8  # a whole exponent up to this is a few products


def _apply(operation: str, x: Elements, *others: Any) -> Elements:
    return x.apply(operation, *others)


def _not(x: Elements) -> Elements:
    return x.apply("Equal", 0)


def _divide(x: Elements, y: Any, rounding_mode: str | None = None) -> Elements:
    if rounding_mode == "trunc":
        raise NotCompilable("it divides with rounding_mode='trunc'")
    return (x / y).apply("Floor") if rounding_mode else x / y


def _power(x: Any, y: Any) -> Elements:
    if not isinstance(x, Elements):
        return y.like(x).apply("Pow", y)
    if isinstance(y, Elements) or not (y in (0.5, -0.5) or (y % 1 == 0 < abs(y) <= _LARGEST_POWER)):
        return x.apply("Pow", y)
    if y < 0:
        return x.like(1) / _power(x, -y)
    if y < 1:
        return x.apply("Sqrt")
    return x.apply("Copy") if y == 1 else x * (x if y == 2 else _power(x, y - 1))


def _clamp(x: Elements, min: Any = None, max: Any = None) -> Elements:
    x = x if min is None else x.apply("AtLeast", min)
    return x if max is None else x.apply("AtMost", max)


def _hardtanh(x: Elements, low: float = -1, high: float = 1) -> Elements:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return ((x > low) * (x < high)).where(x, _clamp(x, low, high).apply("Detach"))


def _softplus(x: Elements, beta: float = 1, threshold: float = 20) -> Elements:
    scaled = x * beta
    smooth = scaled.apply("AtMost", threshold).apply("Exp").apply("Log1p") * (1 / beta)
    return (scaled > threshold).where(x, smooth)


def _elu(x: Elements, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Elements:
    return (x > 0).where(x, (x.apply("AtMost", 0) * input_scale).apply("Expm1") * alpha) * scale


def _gelu(x: Elements, approximate: str = "none") -> Elements:
    if approximate == "tanh":
        step = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh")
    else:
        step = (x * math.sqrt(0.5)).apply("Erf")
    return x * (step + 1) * 0.5


def _sum(x: Elements, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Elements:
    return x.reduce("Add", dim, keepdim)


def _mean(x: Elements, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Elements:
    total = x.reduce("Add", dim, keepdim)
    return total / (x.codes.numel() // total.codes.numel())


def _variance(x: Elements, dim: Any = None, correction: Any = 1, keepdim: bool = False) -> Elements:
    total = _sum(_power(x - _mean(x, dim, True), 2), dim, keepdim)
    return total / (
        x.codes.numel() // total.codes.numel() - (1 if correction is None else correction)
    )


def _extreme(operation: str, x: Elements, dim: Any = None, keepdim: bool = False) -> Elements:
    """Equal elements share the gradient evenly. Torch's second result, an index, is left out."""
    is_extreme = x.apply("Equal", x.reduce(operation, dim, True))
    return _sum(is_extreme.apply("If", x), dim, keepdim) / _sum(is_extreme, dim, keepdim)


def _norm(
    x: Elements, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Elements:
    if ord == 0:
        raise NotCompilable("it takes a norm of order 0")
    if math.isinf(ord):
        return _extreme("Maximum" if ord > 0 else "Minimum", x.apply("Abs"), dim, keepdim)
    total = _sum(_power(x if ord == 2 else x.apply("Abs"), ord), dim, keepdim)
    is_zero = _not(total)  # there torch has a gradient of zero
    return is_zero.apply("Unless", _power(total + is_zero, 1 / ord))


def _logsumexp(x: Elements, dim: Any, keepdim: bool = False) -> Elements:
    top = x.reduce("Maximum", dim, True).apply("Detach")
    total = _sum((x - top).apply("Exp"), dim, keepdim).apply("Log")
    return total + top.codes.reshape(total.shape)


def _softmax(x: Elements, dim: int, half_to_float: bool = False) -> Elements:
    weights = (x - x.reduce("Maximum", dim, True).apply("Detach")).apply("Exp")
    return weights / _sum(weights, dim, True)


def _layer_norm(
    x: Elements, shape: list[int], weight: Any, bias: Any, eps: float
) -> list[Elements]:
    dims = list(range(-len(shape), 0))
    centred = x - _mean(x, dims, True)
    y = centred / (_mean(centred * centred, dims, True) + eps).apply("Sqrt")
    y = y if weight is None else y * weight
    return [y if bias is None else y + bias]


def _cumsum(x: Elements, dim: int, dtype: Any = None) -> Elements:
    sums = [x.like(part) for part in x.codes.unbind(dim)]
    for i in range(1, len(sums)):
        sums[i] = sums[i - 1] + sums[i]
    return x.like(torch.stack([part.codes for part in sums], dim))


def _cross(a: Elements, b: Elements, dim: int = -1) -> Elements:
    a1, a2, b1, b2 = (x.like(x.codes.roll(-k, dim)) for x in (a, b) for k in (1, 2))
    return a1 * b2 - a2 * b1


def _matrix_vector(a: Elements, x: Elements) -> Elements:
    return a.like((a @ x.like(x.codes[:, None])).codes[:, 0])


_SAME_NAMES = (
    *("neg", "abs", "sign", "floor", "relu", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "erf"),
    *("mul", "atan2", "maximum", "minimum", "detach"),
)

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_apply, name.capitalize()) for name in _SAME_NAMES},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: x.like(y) - x * alpha,
    "div": _divide,
    "reciprocal": lambda x: x.like(1) / x,
    "pow": _power,
    "rsqrt": lambda x: _power(x, -0.5),
    "exp2": lambda x: (x * math.log(2)).apply("Exp"),
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log10": lambda x: x.apply("Log") / math.log(10),
    "hypot": lambda x, y: (x * x + y * y).apply("Sqrt"),
    "remainder": lambda x, y: x - _divide(x, y, "floor") * y,
    "ceil": lambda x: x.apply("Neg").apply("Floor").apply("Neg"),
    "sgn": partial(_apply, "Sign"),
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lt": lambda x, y: x < y,
    "gt": lambda x, y: x > y,
    "le": lambda x, y: (x < y) + x.apply("Equal", y),
    "ge": lambda x, y: (x > y) + x.apply("Equal", y),
    "eq": partial(_apply, "Equal"),
    "ne": lambda x, y: _not(x.apply("Equal", y)),
    "logical_not": _not,
    "logical_and": lambda x, y: _not(_not(x) + _not(y)),
    "logical_or": lambda x, y: _not(_not(x) * _not(y)),
    "where": lambda mask, x, y: mask.where(x, y),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "clamp": _clamp,
    "clamp_min": partial(_apply, "AtLeast"),
    "clamp_max": partial(_apply, "AtMost"),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "silu": lambda x: x * x.apply("Sigmoid"),
    "mish": lambda x: x * _softplus(x).apply("Tanh"),
    "gelu": _gelu,
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": lambda *arguments, **named: _variance(*arguments, **named).apply("Sqrt"),
    "prod": lambda x, dim=None, keepdim=False, dtype=None: x.reduce("Mul", dim, keepdim),
    **dict.fromkeys(("amax", "max"), partial(_extreme, "Maximum")),
    **dict.fromkeys(("amin", "min"), partial(_extreme, "Minimum")),
    "cumsum": _cumsum,
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": lambda x, dim, half_to_float: x - _logsumexp(x, dim, True),
    "native_layer_norm": _layer_norm,
    **dict.fromkeys(("mm", "bmm"), lambda a, b: a @ b),
    "addmm": lambda bias, a, b, beta=1, alpha=1: (a @ b) * alpha + bias * beta,
    "mv": _matrix_vector,
    "addmv": lambda bias, a, x, beta=1, alpha=1: _matrix_vector(a, x) * alpha + bias * beta,
    "dot": lambda x, y: _sum(x * y),
    "linalg_cross": _cross,
}

OF_MASKS = {f"bitwise_{x}": f"logical_{x}" for x in ("not", "and", "or")} | {"add": "logical_or"}
"""What these operations are, if their result is a mask."""
