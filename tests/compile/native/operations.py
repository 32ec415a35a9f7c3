"""A use of every operation that the native back end lowers.

Each function takes x and y, whose last axis has three elements, and treats other axes as a batch.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F


def unary(function, *args, **kwargs):
    return lambda x, y: function(x, *args, **kwargs)


def in_place(name, *args):
    return lambda x, y: getattr(x.clone(), name)(*args)


def by_rows(function):
    def batched(x, y):
        return function(x, y) if x.dim() == 1 else torch.stack(list(map(function, x, y)))

    return batched


def norm(order):
    return unary(torch.linalg.vector_norm, order, -1)


def without_grad(x, y):
    with torch.no_grad():
        root = x.abs().sqrt()
    return root * y


def assigned(x, y):
    out = x.clone()
    out[..., 0] = y[..., 1]
    out[..., 1].zero_()
    out[..., 2:].fill_(0.5)
    return out


def put(x, y):
    out = x.clone()
    out[..., [2, 0]] = y[..., :2]
    return out


def square(x, y):
    return torch.stack([x, y, x.flip(-1)], -2)


def padded(mode, *widths):
    def function(x, y):
        planes = square(x, y)[..., None, :, :] if len(widths) == 4 else square(x, y)
        return F.pad(planes, widths, mode)

    return function


def filled_like(factory):
    return lambda x, y: torch.cat([factory(x).fill_(2), y], -1)


OF_ONE_NUMBER = (
    *("neg", "abs", "sign", "sgn", "floor", "ceil", "sqrt", "rsqrt", "reciprocal", "erf"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "detach", "relu"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "logical_not"),
)
OF_TWO_NUMBERS = (
    *("add", "sub", "mul", "div", "pow", "remainder", "atan2", "hypot", "maximum", "minimum"),
    *("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "clamp_min", "clamp_max"),
)
ACTIVATIONS = ("leaky_relu", "elu", "celu", "selu", "softplus", "silu", "mish", "gelu", "hardtanh")
EXPONENTS = (0, 1, 2, 3, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5, 0.8)

ELEMENTWISE = {
    **{name: unary(getattr(torch, name)) for name in OF_ONE_NUMBER},
    **{name: getattr(torch, name) for name in OF_TWO_NUMBERS},
    **{name: unary(getattr(F, name)) for name in ACTIVATIONS},
    **{f"x ** {exponent}": unary(torch.pow, exponent) for exponent in EXPONENTS},
    "2 ** x": lambda x, y: 2**x,
    "0 ** x": lambda x, y: 0**x,
    "1 - x": lambda x, y: 1 - x,
    "sub of a number": lambda x, y: torch.sub(1, x),
    "mul of a number": lambda x, y: torch.mul(3, x),
    "add with alpha": partial(torch.add, alpha=2),
    "sub with alpha": partial(torch.sub, alpha=2),
    "rsub with alpha": partial(torch.rsub, alpha=2),
    "x % 0.1": lambda x, y: x % 0.1,
    "x % -0.1": lambda x, y: x % -0.1,
    "1 % x": lambda x, y: 1 % x.detach(),
    "div to the floor": partial(torch.div, rounding_mode="floor"),
    "div by 0.1 to the floor": unary(torch.div, 0.1, rounding_mode="floor"),
    "lerp by 0.25": partial(torch.lerp, weight=0.25),
    "lerp by 1": partial(torch.lerp, weight=1),
    "lerp by a tensor": lambda x, y: torch.lerp(x, y, y.roll(1, -1)),
    "addcmul": lambda x, y: torch.addcmul(y.roll(1, -1), x, y, value=2),
    "addcdiv": lambda x, y: torch.addcdiv(y.roll(1, -1), x, y, value=2),
    "not a mask": lambda x, y: ~(x < y),
    "and of masks": lambda x, y: (x > 0) & (y > 0),
    "or of masks": lambda x, y: (x > 0) | (y > 0),
    "sum of masks": lambda x, y: (x > 0) + (y > 0),
    "product of masks": lambda x, y: (x > 0) * (y > 0),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "where with a constant mask": lambda x, y: torch.where(torch.arange(3) == 1, x, 0.5),
    "masked_fill": lambda x, y: x.masked_fill(x <= y, 2),
    "clamp": unary(torch.clamp, -1, 1),
    "clamp below": unary(torch.clamp, min=0),
    "clamp above": unary(torch.clamp, max=0),
    "clamp to one number": unary(torch.clamp, 1, 1),
    "clamp to crossed numbers": unary(torch.clamp, 1, -1),
    "clamp_min to a number": unary(torch.clamp_min, 0),
    "clamp_max to a number": unary(torch.clamp_max, 0),
    "clamp below by a tensor": lambda x, y: x.clamp(min=y),
    "clamp above by a tensor": lambda x, y: x.clamp(max=y),
    "clamp by tensors": lambda x, y: x.clamp(y, x.roll(1, -1)),
    "relu6": unary(F.relu6),
    "gelu by tanh": unary(F.gelu, approximate="tanh"),
    "softplus at its threshold": unary(F.softplus, 2, 2),
    "celu with alpha": unary(F.celu, 0.5),
    "relu in place": in_place("relu_"),
    "clamp in place": in_place("clamp_", -1, 1),
    **{
        f"{name} in place": lambda x, y, name=name: getattr(F, name)(x.clone(), inplace=True)
        for name in ("leaky_relu", "elu", "hardtanh", "silu")
    },
    # The root has an infinite slope at zero, which must not reach the gradient.
    "a detached root": lambda x, y: x.abs().sqrt().detach() * y,
    "a root without grad": without_grad,
    "a compared root": lambda x, y: torch.where(x.abs().sqrt() > 1, x, y),
    "reciprocal of abs": lambda x, y: 1 / x.abs(),
}

ALONG_AN_AXIS = ("sum", "mean", "var", "std", "prod", "amax", "amin", "logsumexp", "cumsum")
ORDERS = (1, 2, 3, 1.5, 0.5, -1, math.inf, -math.inf)

REDUCTIONS = {
    **{name: unary(getattr(torch, name), -1) for name in ALONG_AN_AXIS},
    **{f"norm {order}": norm(order) for order in ORDERS},
    "norm of one element": lambda x, y: x[..., None].norm(dim=-1),
    "var of the population": unary(torch.var, -1, correction=0, keepdim=True),
    "std over two axes": lambda x, y: torch.stack([x, x], -1).std((-1, -2)),
    "max along an axis": lambda x, y: torch.cat([y[..., :2], x], -1).max(-1).values,
    "min along an axis": lambda x, y: torch.cat([y[..., :2], x], -1).min(-1, True).values,
    "softmax": unary(torch.softmax, -1),
    "log_softmax": unary(torch.log_softmax, -1),
    "layer_norm": unary(F.layer_norm, (3,)),
    "layer_norm with weights": unary(
        lambda x: F.layer_norm(x, (3,), x.new_tensor([1, 2, -1]), x.new_ones(3))
    ),
    "bmm": lambda x, y: torch.bmm(x.reshape(-1, 1, 3), y.reshape(-1, 3, 1)),
    "cross": torch.linalg.cross,
}

MOVES = {
    "views": lambda x, y: square(x, y).transpose(-1, -2).reshape(*x.shape[:-1], 9)[..., 1::3],
    "permute": lambda x, y: square(x, y).movedim(-1, -2)[..., :1].squeeze(-1),
    "alias": lambda x, y: x[...],
    "unbind": lambda x, y: torch.stack(x.unbind(-1)[::-1], -1),
    "split": lambda x, y: torch.cat([x.split(2, -1)[1], y.split([2, 1], -1)[0]], -1),
    "unfold": lambda x, y: x.unfold(-1, 2, 1),
    "diagonal": lambda x, y: square(x, y).diagonal(0, -1, -2),
    "diag_embed": unary(torch.diag_embed),
    "triangles": lambda x, y: torch.cat([square(x, y).tril(), square(x, y).triu(1)], -1),
    "repeat": lambda x, y: x.tile(2),
    "index": lambda x, y: x[..., [2, 0]],
    "index_select": lambda x, y: x.index_select(-1, torch.tensor([2, 0])),
    "gather": lambda x, y: x.gather(-1, torch.tensor([2, 0, 1]).expand(x.shape)),
    "assignments": assigned,
    "index_put": put,
    "select_scatter": lambda x, y: x.select_scatter(y[..., 0], -1, 1),
    "slice_scatter": lambda x, y: x.slice_scatter(y[..., :2], -1, 1),
    "constant padding": unary(F.pad, (1, 1), value=0.5),
    "reflection in 1d": padded("reflect", 1, 0),
    "reflection in 2d": padded("reflect", 1, 0, 0, 1),
    "replication in 1d": padded("replicate", 1, 0),
    "replication in 2d": padded("replicate", 1, 0, 0, 1),
    **{
        name: filled_like(getattr(torch, name))
        for name in ("zeros_like", "ones_like", "empty_like")
    },
    "full_like": filled_like(partial(torch.full_like, fill_value=1)),
    **{
        name: filled_like(lambda x, name=name: getattr(x, name)(x.shape))
        for name in ("new_zeros", "new_ones", "new_empty")
    },
    "new_full": filled_like(lambda x: x.new_full(x.shape, 1)),
}

UNBATCHED = {
    "max of all": unary(torch.max),
    "min of all": unary(torch.min),
    "cumsum of a scalar": lambda x, y: x[0].cumsum(0),
    "t": lambda x, y: torch.stack([x, y]).t(),
    "dot": torch.dot,
    "mm": lambda x, y: x[:, None] @ y[None],
    "mv": lambda x, y: x.expand(2, 3) @ y,
    "addmm": lambda x, y: torch.addmm(y[:1], x[None], y[:, None], beta=2, alpha=0.5),
    "addmm without its bias": lambda x, y: torch.addmm(y[:1], x[:1, None], x[None], beta=0),
    "addmv": lambda x, y: torch.addmv(y[:1], x[None], y, beta=2, alpha=0.5),
}

BATCHED = ELEMENTWISE | REDUCTIONS | MOVES
OPERATIONS = BATCHED | {name: by_rows(function) for name, function in UNBATCHED.items()}
