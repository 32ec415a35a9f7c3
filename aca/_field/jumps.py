"""The torch operations whose results jump, and how `_switches` holds each fixed during a step.

A *held value* says which branch of the operation is in force, such as 0 or 1 for a comparison, or
the integer for `floor`. Its *margins* are positive while that branch is the true one.

`read_operation` turns a torch call into an `Operation`, by the table of readers at the end.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._field.samples import count_rounded_until, times_at
from aca.solvers.algebra import Number

Result = Callable[[Tensor], object]
"""From the held values to the result of the operation: a tensor, or a tuple as from `topk`."""

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# By the way of rounding: the bounds between which a number is rounded to n.
_BOUNDS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "floor": lambda n: (n, n + 1),
    "ceil": lambda n: (n - 1, n),
    "round": lambda n: (n - 0.5, n + 0.5),
    "trunc": lambda n: (torch.where(n > 0, n, n - 1), torch.where(n < 0, n, n + 1)),
}


def read_operation(
    name: str, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> Operation | None:
    """None if the call cannot jump as real numbers change, or is in a form that is not known."""
    kwargs = dict(kwargs or {})
    if "input" in kwargs:
        args = (kwargs.pop("input"), *args)
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not any(x.is_floating_point() for x in tensors) or any(x.is_complex() for x in tensors):
        return None
    try:
        operation = READERS[name](*args, **kwargs)
    except TypeError:
        return None
    if operation is None or not operation.operands or not operation.shape.numel():
        return None
    return operation


class Operation(ABC):
    """One call of an operation that jumps. Its held values are real, and have its `shape`."""

    operands: list[Tensor]
    """The tensors that decide the branch."""
    shape: torch.Size
    sides: int
    """The number of margins of each held value."""
    result: Callable[[Tensor], Any]
    """From the held values to the value that the torch function returns."""
    is_constant = True
    """Whether that result is constant between its jumps."""
    has_plateau = False
    """Whether a margin may stay at exactly zero, because an operand has been clamped."""
    is_lookup = False
    """Whether it is an index into a table, which may have very many entries."""

    @abstractmethod
    def natural(self) -> Tensor:
        """The held values that the operands call for."""

    @abstractmethod
    def margins(self, held: Tensor) -> Tensor:
        """The margins of these held values, of shape (*shape, sides)."""

    @abstractmethod
    def crossed(self, held: Tensor, fired: Tensor) -> Tensor:
        """The held values after the `fired` margins have passed zero."""

    def rounding(self) -> Tensor:
        """By how much rounding its operands once may change a margin."""
        magnitude = self.magnitude()
        return magnitude * torch.finfo(magnitude.dtype).eps / 2

    def magnitude(self) -> Tensor:
        """The size of the numbers that a margin is the difference of, which sets its rounding."""
        return self.operands[0].detach().abs().expand(self.shape)


class Comparison(Operation):
    """Holds 1 for `above > below`, and otherwise 0. Unless `is_strict`, equality gives 1 too.

    `result` makes the operation's result from the comparison's. By default they are the same.
    """

    sides = 1

    def __init__(
        self, above: Number, below: Number, is_strict: bool, result: Result | None = None
    ) -> None:
        self._above = above
        self._below = below
        self._is_strict = is_strict
        self.operands = [x for x in (above, below) if isinstance(x, Tensor)]
        self.shape = torch.broadcast_shapes(*(x.shape for x in self.operands))
        if result is None:
            self.result = lambda held: held > 0.5
        else:
            self.result = lambda held: result(held > 0.5)
        self.is_constant = result is None

    def natural(self) -> Tensor:
        return self._above > self._below if self._is_strict else self._above >= self._below

    def margins(self, held: Tensor) -> Tensor:
        return _finite((self._above - self._below) * (2 * held - 1))[..., None]

    def crossed(self, held: Tensor, fired: Tensor) -> Tensor:
        return torch.where(fired[..., 0], 1 - held, held)

    def magnitude(self) -> Tensor:
        return _finite(abs(self._above) + abs(self._below)).detach()


class Level(Operation):
    """Holds an integer while `x` stays between two bounds, which depend on that integer.

    `level_of(x)` gives the integers, and `bounds(held)` their lower and upper bounds. By default
    the result is the integers themselves, in the dtype of `x`.
    """

    sides = 2

    def __init__(
        self,
        x: Tensor,
        level_of: Callable[[Tensor], Tensor],
        bounds: Callable[[Tensor], tuple[Tensor, Tensor]],
        result: Result | None = None,
    ) -> None:
        self.operands = [x]
        self.shape = x.shape
        self._level_of = level_of
        self._bounds = bounds
        self.result = result or (lambda held: held.to(x.dtype, copy=True))

    def natural(self) -> Tensor:
        return self._level_of(self.operands[0].detach())

    def margins(self, held: Tensor) -> Tensor:
        x = self.operands[0]
        lower, upper = self._bounds(held)
        return _finite(torch.stack([x - lower, upper - x], -1))

    def crossed(self, held: Tensor, fired: Tensor) -> Tensor:
        return torch.where(fired[..., 0], held - 1, torch.where(fired[..., 1], held + 1, held))


class Sign(Level):
    """The level 0 has no width, so it is held only from a start at zero, or on a plateau."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x, torch.sign, self._around_zero)

    @staticmethod
    def _around_zero(held: Tensor) -> tuple[Tensor, Tensor]:
        zero = torch.zeros_like(held)
        return zero.masked_fill(held < 0, -math.inf), zero.masked_fill(held > 0, math.inf)

    def crossed(self, held: Tensor, fired: Tensor) -> Tensor:
        if self.has_plateau:
            return super().crossed(held, fired)
        return torch.where(fired[..., 0], -1.0, torch.where(fired[..., 1], 1.0, held))


class Largest(Operation):
    """Holds the positions of the k largest values along the last axis."""

    sides = 1

    def __init__(self, x: Tensor, k: int, result: Result) -> None:
        self.operands = [x]
        self.shape = torch.Size([*x.shape[:-1], k])
        self.result = lambda held: result(held.long())

    def natural(self) -> Tensor:
        return self.operands[0].topk(self.shape[-1]).indices

    def margins(self, held: Tensor) -> Tensor:
        chosen = self.operands[0].gather(-1, held.long())
        return _finite(chosen - self._runner_up(held).values)[..., None]

    def crossed(self, held: Tensor, fired: Tensor) -> Tensor:
        return torch.where(fired[..., 0], self._runner_up(held).indices.to(held), held)

    def magnitude(self) -> Tensor:
        return _finite(self.operands[0].detach().abs()).amax(-1, keepdim=True).expand(self.shape)

    def _runner_up(self, held: Tensor) -> torch.return_types.max:
        """The largest value that is not among the held ones, and its position."""
        return self.operands[0].scatter(-1, held.long(), -math.inf).max(-1, keepdim=True)


def _finite(margins: Tensor) -> Tensor:
    """An infinite bound is never reached, so its margin may be the constant 1 or -1."""
    return torch.where(margins.isinf(), margins.detach().sign(), margins)


# The readers. Each takes the arguments of a torch function, and gives its `Operation` or None.


def _rounded(way: str, x: Tensor, result: Result | None = None) -> Level:
    return Level(x, getattr(torch, way), _BOUNDS[way], result)


def _round(x: Tensor, decimals: int = 0) -> Level:
    return _rounded("round", x * 10.0**decimals, lambda n: n.to(x.dtype) / 10.0**decimals)


def _remainder(way: str, x: Number, other: Number = 1.0) -> Level:
    quotient = x / other
    level = _rounded(way, quotient, lambda n: x - n.to(quotient.dtype) * other)
    level.is_constant = False
    return level


def _divided(x: Number, other: Number, rounding_mode: str | None = None) -> Level | None:
    return None if rounding_mode is None else _rounded(rounding_mode, x / other)


def _as_index(dtype: torch.dtype, x: Tensor) -> Level:
    level = _rounded("trunc", x, lambda n: n.to(dtype))
    level.is_lookup = True
    return level


def _converted(x: Tensor, *args: object, **kwargs: object) -> Level | None:
    """`to` and `type`, which round only on the way to an integer dtype."""
    dtype = integer_dtype([*args, *kwargs.values()])
    return None if dtype is None or not x.is_floating_point() else _as_index(dtype, x)


def integer_dtype(arguments: Sequence[object]) -> torch.dtype | None:
    """The first integer dtype among the arguments, if there is one."""
    return next((x for x in arguments if isinstance(x, torch.dtype) and x in _INTEGERS), None)


def _searched(
    knots: Tensor, x: object, right: bool = False, side: str | None = None
) -> Level | None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    edge = knots.new_full((*knots.shape[:-1], 1), math.inf, dtype=x.dtype)
    padded = torch.cat([-edge, knots.to(x.dtype), edge], -1)

    def bound(n: Tensor) -> Tensor:
        rows = n.long().clamp(0, knots.shape[-1] + 1)
        return padded.take(rows) if knots.dim() == 1 else padded.gather(-1, rows)

    def level_of(x: Tensor) -> Tensor:
        sorted_knots = knots.detach().to(x.dtype).contiguous()
        return torch.searchsorted(sorted_knots, x.contiguous(), right=right or side == "right")

    level = Level(x, level_of, bounds=lambda n: (bound(n), bound(n + 1)), result=lambda n: n.long())
    level.operands.append(knots)
    level.is_lookup = True
    return level


def _signal(times: Tensor, t: Tensor, *_: object) -> Level | None:
    """See `aca._signal.knots_until`. Its times have the time axis first, and NaN for padding."""
    if times.dim() == 2 and t.dim() > 1:
        return None

    def bound(count: Tensor) -> Tensor:
        """The time at which the count reaches this."""
        knot = times_at(times, count.long() - 1).to(t.dtype)
        knot = torch.where((count > len(times)) | knot.isnan(), math.inf, knot)
        return torch.where(count < 1, -math.inf, knot)

    level = Level(
        t if times.dim() == 1 else t.expand(times.shape[1]),
        level_of=partial(count_rounded_until, times),
        bounds=lambda count: (bound(count), bound(count + 1)),
        result=lambda count: count.long(),
    )
    level.operands.append(times)
    level.is_lookup = True
    return level


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Largest:
    rows = x.movedim(dim, -1)

    def result(held: Tensor) -> object:
        values, order = rows.gather(-1, held).sort(descending=largest)
        positions = held.gather(-1, order)
        return torch.return_types.topk((values.movedim(-1, dim), positions.movedim(-1, dim)))

    operation = Largest(rows if largest else -rows, k, result)
    operation.is_constant = False
    return operation


def _position(sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Largest:
    """`argmax` with `sign` 1, and `argmin` with -1."""
    if dim is None:
        shape = [1] * x.dim() if keepdim else []
        return Largest(sign * x.flatten(), 1, lambda held: held.reshape(shape))
    rows = sign * x.movedim(dim, -1)
    if keepdim:
        return Largest(rows, 1, lambda held: held.movedim(-1, dim))
    return Largest(rows, 1, lambda held: held[..., 0])


def _extreme(sign: int, x: Tensor, dim: object = None, keepdim: bool = False) -> Largest | None:
    """`max` with `sign` 1, and `min` with -1."""
    if not isinstance(dim, int) or not x.dim():  # then it returns no position
        return None
    kind: Any = torch.return_types.max if sign > 0 else torch.return_types.min

    def result(held: Tensor) -> object:
        values = x.gather(dim, held.movedim(-1, dim))
        positions = held.movedim(-1, dim)
        if keepdim:
            return kind([values, positions])
        return kind([values.squeeze(dim), positions.squeeze(dim)])

    operation = Largest(sign * x.movedim(dim, -1), 1, result)
    operation.is_constant = False
    return operation


def _threshold(
    x: Tensor, threshold: float, value: float, inplace: bool = False
) -> Comparison | None:
    if inplace:
        return None
    return Comparison(x, threshold, is_strict=True, result=lambda on: torch.where(on, x, value))


def _heaviside(x: Tensor, values: Tensor) -> Comparison:
    is_off_at_zero = bool((values < 0.5).all())
    return Comparison(x, 0.0, is_strict=is_off_at_zero, result=lambda on: on.to(x))


def _copysign(x: Tensor, other: Number) -> Comparison:
    return Comparison(other, 0.0, is_strict=False, result=lambda on: x.abs().where(on, -x.abs()))


def _hardshrink(x: Tensor, lambd: float = 0.5) -> Comparison:
    return Comparison(x.abs(), lambd, is_strict=True, result=lambda on: x * on)


_READERS_BY_FAMILY: dict[str, Callable[..., Operation | None]] = {
    "gt greater": lambda x, other: Comparison(x, other, is_strict=True),
    "ge greater_equal": lambda x, other: Comparison(x, other, is_strict=False),
    "lt less": lambda x, other: Comparison(other, x, is_strict=True),
    "le less_equal": lambda x, other: Comparison(other, x, is_strict=False),
    "signbit": lambda x: Comparison(0.0, x, is_strict=True),
    "sign sgn": Sign,
    "heaviside": _heaviside,
    "copysign": _copysign,
    "threshold _threshold": _threshold,
    "hardshrink": _hardshrink,
    "floor": partial(_rounded, "floor"),
    "ceil": partial(_rounded, "ceil"),
    "trunc fix": partial(_rounded, "trunc"),
    "round": _round,
    "remainder mod": partial(_remainder, "floor"),
    "rmod": lambda x, other: _remainder("floor", other, x),
    "fmod frac": partial(_remainder, "trunc"),
    "floor_divide floordiv": partial(_divided, rounding_mode="floor"),
    "div divide": _divided,
    "long": partial(_as_index, torch.int64),
    "int": partial(_as_index, torch.int32),
    "short": partial(_as_index, torch.int16),
    "to type": _converted,
    "searchsorted": _searched,
    "bucketize": lambda x, boundaries, right=False: _searched(boundaries, x, right),
    "knots_until": _signal,
    "topk": _top_k,
    "max": partial(_extreme, 1),
    "min": partial(_extreme, -1),
    "argmax": partial(_position, 1),
    "argmin": partial(_position, -1),
}
"""By the names of the functions. A reader takes the function's arguments."""

READERS = {
    spelling: reader
    for names, reader in _READERS_BY_FAMILY.items()
    for name in names.split()
    for spelling in (name, f"{name}_", f"__{name}__", f"__i{name}__")
    if spelling != "__int__"  # a Python number, which cannot be held
}
"""The same, by every spelling of those names."""
