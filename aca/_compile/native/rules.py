"""What each of torch's operations is, in terms of those in `engine/operations.hpp`.

A rule has the signature of the ATen operation of its name, with `Elements` in place of tensors.
It must give torch's own value and derivatives, also at a tie and where a formula overflows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

import torch

from aca._compile.cache import NotCompilable
from aca._compile.native.elements import Dims, Elements
from aca._compile.native.pullback import shares

MOVES = {
    *("view", "unsafe_view", "expand", "permute", "t", "transpose", "squeeze"),
    *("unsqueeze", "select", "slice", "unbind", "split", "split_with_sizes", "unfold"),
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

_SAME_NAMES = (
    *("neg", "abs", "sign", "floor", "relu", "sqrt", "rsqrt", "sigmoid", "erf"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh"),
    *("mul", "atan2", "hypot", "maximum", "minimum", "detach"),
)
"""The engine has each of these, with a capital letter."""

_LARGEST_POWER = 8  # a whole exponent up to this is a few products

Operand = Elements | float


# Operations on each element


def _apply(operation: str, x: Elements, *others: Operand) -> Elements:
    return x.apply(operation, *others)


def _not(x: Elements) -> Elements:
    return x.apply("Equal", 0)


def _detached_at_zero(x: Elements) -> Elements:
    """Torch gives the root in a norm no gradient at zero, where its slope is infinite."""
    return x.where(x, 0)


def _divide(x: Elements, y: Operand, rounding_mode: str | None = None) -> Elements:
    if rounding_mode == "trunc":
        raise NotCompilable("it divides with rounding_mode='trunc'")
    return x.apply("FloorDiv", y) if rounding_mode else x / y


def _power(x: Elements, y: Operand) -> Elements:
    if isinstance(y, Elements):
        return x.apply("Pow", y)
    if abs(y) == 0.5:
        return x.apply("Sqrt" if y > 0 else "Rsqrt")
    if y % 1 == 0 and abs(y) <= _LARGEST_POWER:
        return x.apply(f"Power<{int(y)}>")
    return x.apply("Pow", y)


def _lerp(x: Elements, y: Elements, weight: Operand) -> Elements:
    """From the nearer end, so that both ends are exact."""
    weight = x.like(weight).expand(x.shape)
    gap = y - x
    return (weight.apply("Abs") < 0.5).where(x + gap * weight, y - gap * (x.like(1) - weight))


def _at_least(x: Elements, bound: Operand, share: float) -> Elements:
    """`share` is the part of the gradient that x gets at the bound: 0, 0.5 or 1."""
    if share == 0:
        return x.like(bound).apply("AtLeast", x)
    return x.apply("AtLeast" if share == 1 else "Maximum", bound)


def _at_most(x: Elements, bound: Operand, share: float) -> Elements:
    if share == 0:
        return x.like(bound).apply("AtMost", x)
    return x.apply("AtMost" if share == 1 else "Minimum", bound)


def _clamp_min(x: Elements, low: Operand) -> Elements:
    at_bound = shares(torch.clamp_min, isinstance(low, Elements), 0, 0)
    return _at_least(x, low, share=at_bound[0])


def _clamp_max(x: Elements, high: Operand) -> Elements:
    at_bound = shares(torch.clamp_max, isinstance(high, Elements), 0, 0)
    return _at_most(x, high, share=at_bound[0])


def _clamp(x: Elements, min: Operand | None = None, max: Operand | None = None) -> Elements:
    has_tensors = isinstance(min, Elements) or isinstance(max, Elements)
    shares_at = partial(shares, torch.clamp, has_tensors)  # takes examples of x, min and max
    y = x
    if min is not None:
        at_min = shares_at(0, 0, None if max is None else 1)
        y = _at_least(y, min, share=at_min[0])
    if max is not None:
        at_max = shares_at(1, None if min is None else 0, 1)
        y = _at_most(y, max, share=at_max[0])
    if not (isinstance(min, Elements) and isinstance(max, Elements)):
        return y
    # Where the bounds meet, torch's shares follow no rule. They depend on the side that x is on.
    at_meeting = y.detach()
    by_side = [shares_at(side, 0, 0) for side in (-1, 0, 1)]
    for operand, below, at, above in zip((x, min, max), *by_side, strict=True):
        share = (x < min).where(below, (x > min).where(above, at))
        at_meeting = at_meeting + operand.apply("Slope", share)
    return min.apply("Equal", max).where(at_meeting, y)


def _hardtanh(x: Elements, low: float = -1, high: float = 1) -> Elements:
    return _at_most(_at_least(x, low, share=0), high, share=0)


def _softplus(x: Elements, beta: float = 1, threshold: float = 20) -> Elements:
    scaled = x * beta
    smooth = scaled.apply("AtMost", threshold).apply("Exp").apply("Log1p") * (1 / beta)
    return (scaled > threshold).where(x, smooth)


def _elu(x: Elements, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Elements:
    return (x > 0).where(x, (x.apply("AtMost", 0) * input_scale).apply("Expm1") * alpha) * scale


def _gelu(x: Elements, approximate: str = "none") -> Elements:
    if approximate == "tanh":
        step = ((x + _power(x, 3) * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh")
    else:
        step = (x * math.sqrt(0.5)).apply("Erf")
    return x * 0.5 * (step + 1)


# Reductions, and what is built on them


def _count(x: Elements, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in x.axes(dim))


def _sum(x: Elements, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Elements:
    return x.reduce("Add", dim, keepdim)


def _mean(x: Elements, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Elements:
    return _sum(x, dim, keepdim) / _count(x, dim)


def _centred(x: Elements, dim: Dims) -> Elements:
    """The deviations from the mean. Those of equal elements are zero, however their sum rounds."""
    first = x.codes
    for axis in x.axes(dim):
        first = first.narrow(axis, 0, 1)
    offsets = x - x.like(first).detach()
    return offsets - _mean(offsets, dim, True)


def _mean_square(x: Elements, dim: Dims, correction: float | None, keepdim: bool) -> Elements:
    freedom = _count(x, dim) - (1 if correction is None else correction)
    return _sum(_power(x, 2), dim, keepdim) / max(freedom, 0)


def _variance(
    x: Elements, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Elements:
    return _mean_square(_centred(x, dim), dim, correction, keepdim)


def _deviation(
    x: Elements, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Elements:
    centred = _centred(x, dim)
    if x.builder.dtype == torch.float64:
        return _detached_at_zero(_mean_square(centred, dim, correction, keepdim)).apply("Sqrt")
    # Torch squares float32 numbers in float64, where they neither overflow nor vanish.
    largest = centred.apply("Abs").reduce("Maximum", dim, True).detach()
    unit = largest.where(largest, 1)
    variance = _mean_square(centred / unit, dim, correction, keepdim)
    return _detached_at_zero(variance).apply("Sqrt") * unit.codes.reshape(variance.shape)


def _with_slopes(value: Elements, x: Elements, slopes: Elements, dim: Dims) -> Elements:
    """A reduction of x that has this value, and these derivatives by the elements of x."""
    return _sum(x.apply("Slope", slopes), dim, True) + value.detach()


def _squeezed(y: Elements, x: Elements, dim: Dims, keepdim: bool) -> Elements:
    """`y`, a reduction of x, without the reduced axes, unless `keepdim` wants them."""
    return y if keepdim else y.like(y.codes.squeeze(x.axes(dim)))


def _extreme(operation: str, x: Elements, dim: Dims = None, keepdim: bool = False) -> Elements:
    """Equal elements share the gradient evenly."""
    extreme = x.reduce(operation, dim, True)
    is_extreme = x.apply("Equal", extreme)
    y = _with_slopes(extreme, x, is_extreme / _sum(is_extreme, dim, True), dim)
    return _squeezed(y, x, dim, keepdim)


def _max(x: Elements, dim: int | None = None, keepdim: bool = False) -> Elements:
    """Along an axis, the first of equal elements gets the gradient. The index is left out."""
    if dim is None:
        return _extreme("Maximum", x)
    return x.reduce("AtLeast", dim, keepdim, in_order=True)


def _min(x: Elements, dim: int | None = None, keepdim: bool = False) -> Elements:
    if dim is None:
        return _extreme("Minimum", x)
    return x.reduce("AtMost", dim, keepdim, in_order=True)


def _norm(
    x: Elements, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Elements:
    if ord == 0:
        raise NotCompilable("it takes a norm of order 0")
    sizes = x if ord == 2 else x.apply("Abs")
    if math.isinf(ord):
        return _extreme("Maximum" if ord > 0 else "Minimum", sizes, dim, keepdim)
    if _count(x, dim) == 1:  # torch takes no power then
        return _sum(x.apply("Abs"), dim, keepdim)
    if ord < 1:
        sizes = _detached_at_zero(sizes)
    total = _sum(_power(sizes, ord), dim, keepdim)
    return _power(_detached_at_zero(total), 1 / ord)


def _below_top(x: Elements, dim: Dims) -> Elements:
    return x - x.reduce("Maximum", dim, True).detach()


def _logsumexp(x: Elements, dim: Dims, keepdim: bool = False) -> Elements:
    top = x.reduce("Maximum", dim, True).detach()
    shift = (top.apply("Abs") < math.inf).where(top, 0)
    y = _sum((x - shift).apply("Exp"), dim, True).apply("Log") + shift
    return _squeezed(_with_slopes(y, x, (x - y).apply("Exp"), dim), x, dim, keepdim)


def _softmax(x: Elements, dim: int, half_to_float: bool = False) -> Elements:
    weights = _below_top(x, dim).apply("Exp")
    return weights / _sum(weights, dim, True)


def _log_softmax(x: Elements, dim: int, half_to_float: bool = False) -> Elements:
    shifted = _below_top(x, dim)
    return shifted - _sum(shifted.apply("Exp"), dim, True).apply("Log")


def _layer_norm(
    x: Elements, shape: list[int], weight: Elements | None, bias: Elements | None, eps: float
) -> Elements:
    dims = list(range(-len(shape), 0))
    centred = _centred(x, dims)
    variance = _mean_square(centred, dims, 0, True)
    variance = (variance < math.inf).where(variance, math.nan)  # or an overflow would give zeros
    y = centred * (variance + eps).apply("Rsqrt")
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y


def _cumsum(x: Elements, dim: int, dtype: object = None) -> Elements:
    sums = [x.like(part) for part in torch.atleast_1d(x.codes).unbind(dim)]
    for i in range(1, len(sums)):
        sums[i] = sums[i - 1] + sums[i]
    return x.like(torch.stack([part.codes for part in sums], dim))


# Products


def _cross(a: Elements, b: Elements, dim: int = -1) -> Elements:
    def ahead(x: Elements, places: int) -> Elements:
        return x.like(x.codes.roll(-places, dim))

    return ahead(a, 1) * ahead(b, 2) - ahead(a, 2) * ahead(b, 1)


def _matrix_vector(a: Elements, x: Elements) -> Elements:
    return a.like((a @ x.like(x.codes[:, None])).codes[:, 0])


def _add_product(
    multiply: Callable[[Elements, Elements], Elements],
    bias: Elements,
    a: Elements,
    b: Elements,
    beta: float = 1,
    alpha: float = 1,
) -> Elements:
    product = multiply(a, b) * alpha
    if beta == 0:  # torch does not read the bias then, which may hold NaN
        return product
    product.builder.context = [product.codes]  # which tells the sample of each element of the bias
    return product + bias.expand(product.shape) * beta


# The rules by name

ELEMENTWISE: dict[str, Callable[..., Elements]] = {
    **{name: partial(_apply, name.capitalize()) for name in _SAME_NAMES},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: x.like(y) - x * alpha,
    "div": _divide,
    "reciprocal": lambda x: _power(x, -1),
    "pow": _power,
    "remainder": partial(_apply, "Modulo"),
    "ceil": lambda x: x.apply("Neg").apply("Floor").apply("Neg"),
    "sgn": partial(_apply, "Sign"),
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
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
    "clamp_min": _clamp_min,
    "clamp_max": _clamp_max,
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "silu": lambda x: x * x.apply("Sigmoid"),
    "mish": lambda x: x * _softplus(x).apply("Tanh"),
    "gelu": _gelu,
}
"""These get their tensors broadcast to the shape of the result, and never a number first."""

RULES: dict[str, Callable[..., Elements]] = {
    **ELEMENTWISE,
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": _deviation,
    "prod": lambda x, dim=None, keepdim=False, dtype=None: x.reduce("Mul", dim, keepdim),
    "amax": partial(_extreme, "Maximum"),
    "amin": partial(_extreme, "Minimum"),
    "max": _max,
    "min": _min,
    "cumsum": _cumsum,
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    **dict.fromkeys(("mm", "bmm"), operator.matmul),
    "addmm": partial(_add_product, operator.matmul),
    "mv": _matrix_vector,
    "addmv": partial(_add_product, _matrix_vector),
    "dot": lambda x, y: _sum(x * y),
    "linalg_cross": _cross,
}
"""A rule gives only the first result of an operation that has several."""

OF_MASKS = {
    "bitwise_not": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "add": "logical_or",
}
"""What these operations are, if their result is a mask."""
