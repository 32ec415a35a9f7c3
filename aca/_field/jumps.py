"""The torch operations whose results jump. `_switches` holds them fixed during a step."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._field.samples import count_until, times_at

# The torch operations whose results jump, and how each is held fixed.
#
# A *held value* says which branch of the operation is in force, such as 0 or 1 for a comparison, or
# the integer for `floor`. Its *margins* are positive while that branch is the true one.


class Operation(ABC):
    """One call of such an operation. Held values are real, and have the shape of `natural()`."""

    operands: list[Tensor]
    """The tensors that decide the branch."""
    shape: torch.Size
    sides: int
    """The number of margins of each held value."""
    result: Callable[[Tensor], Any]
    """What the operation returns for these held values."""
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
        """Along a new last axis."""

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
    """Holds 1 for `above > below`, and otherwise 0."""

    sides = 1

    def __init__(
        self, above: Any, below: Any, is_strict: bool, result: Callable[[Tensor], Any] | None = None
    ) -> None:
        self._above, self._below, self._is_strict = above, below, is_strict
        self.operands = [x for x in (above, below) if isinstance(x, Tensor)]
        self.shape = torch.broadcast_shapes(*(x.shape for x in self.operands))
        self.result = lambda held: result(held > 0.5) if result else held > 0.5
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
    """Holds an integer while `x` stays between two bounds, which depend on that integer."""

    sides = 2

    def __init__(
        self,
        x: Tensor,
        level_of: Callable[[Tensor], Tensor],
        bounds: Callable[[Tensor], tuple[Tensor, Tensor]],
        result: Callable[[Tensor], Any] | None = None,
    ) -> None:
        self.operands, self.shape = [x], x.shape
        self._level_of, self._bounds = level_of, bounds
        self.result = result or (lambda held: held.to(x.dtype, copy=True))

    def natural(self) -> Tensor:
        return self._level_of(self.operands[0].detach())

    def margins(self, held: Tensor) -> Tensor:
        x, (lower, upper) = self.operands[0], self._bounds(held)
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

    def __init__(self, x: Tensor, k: int, result: Callable[[Tensor], Any]) -> None:
        self.operands, self.shape = [x], torch.Size([*x.shape[:-1], k])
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

    def _runner_up(self, held: Tensor) -> Any:
        return self.operands[0].scatter(-1, held.long(), -math.inf).max(-1, keepdim=True)


def _finite(margins: Tensor) -> Tensor:
    """An infinite bound is never reached."""
    return torch.where(margins.isinf(), margins.detach().sign(), margins)


_BOUNDS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "floor": lambda n: (n, n + 1),
    "ceil": lambda n: (n - 1, n),
    "round": lambda n: (n - 0.5, n + 0.5),
    "trunc": lambda n: (torch.where(n > 0, n, n - 1), torch.where(n < 0, n, n + 1)),
}


def _rounded(way: str, x: Tensor, result: Callable[[Tensor], Any] | None = None) -> Level:
    return Level(x, getattr(torch, way), _BOUNDS[way], result)


def _round(x: Tensor, decimals: int = 0) -> Level:
    return _rounded("round", x * 10.0**decimals, lambda n: n.to(x.dtype) / 10.0**decimals)


def _remainder(way: str, x: Any, other: Any = 1.0) -> Level:
    quotient = x / other
    level = _rounded(way, quotient, lambda n: x - n.to(quotient.dtype) * other)
    level.is_constant = False
    return level


def _divided(x: Any, other: Any, rounding_mode: str | None = None) -> Level | None:
    return None if rounding_mode is None else _rounded(rounding_mode, x / other)


def _as_index(dtype: torch.dtype, x: Tensor) -> Level:
    level = _rounded("trunc", x, lambda n: n.to(dtype))
    level.is_lookup = True
    return level


def _searched(knots: Tensor, x: Any, right: bool = False, side: str | None = None) -> Level | None:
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

    level = Level(x, level_of, lambda n: (bound(n), bound(n + 1)), lambda n: n.long())
    level.operands.append(knots)
    level.is_lookup = True
    return level


def _signal(times: Tensor, t: Tensor, *_: Any) -> Level | None:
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
        partial(count_until, times),
        lambda count: (bound(count), bound(count + 1)),
        lambda count: count.long(),
    )
    level.operands.append(times)
    level.is_lookup = True
    return level


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Largest:
    rows = x.movedim(dim, -1)

    def result(held: Tensor) -> Any:
        values, order = rows.gather(-1, held).sort(descending=largest)
        positions = held.gather(-1, order)
        return torch.return_types.topk((values.movedim(-1, dim), positions.movedim(-1, dim)))

    operation = Largest(rows if largest else -rows, k, result)
    operation.is_constant = False
    return operation


def _position(sign: int, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Largest:
    if dim is None:
        return Largest(sign * x.flatten(), 1, lambda held: held.reshape([1] * x.dim() * keepdim))
    return Largest(
        sign * x.movedim(dim, -1),
        1,
        lambda held: held.movedim(-1, dim) if keepdim else held[..., 0],
    )


def _extreme(sign: int, x: Tensor, dim: Any = None, keepdim: bool = False) -> Largest | None:
    if not isinstance(dim, int) or not x.dim():  # then it returns no position
        return None
    kind: Any = torch.return_types.max if sign > 0 else torch.return_types.min

    def result(held: Tensor) -> Any:
        found = x.gather(dim, held.movedim(-1, dim)), held.movedim(-1, dim)
        return kind([part if keepdim else part.squeeze(dim) for part in found])

    operation = Largest(sign * x.movedim(dim, -1), 1, result)
    operation.is_constant = False
    return operation


def _threshold(x: Tensor, threshold: float, value: float, inplace: bool = False) -> Any:
    return None if inplace else Comparison(x, threshold, True, lambda c: torch.where(c, x, value))


_READERS_BY_FAMILY: dict[str, Callable[..., Operation | None]] = {
    "gt greater": lambda x, other: Comparison(x, other, True),
    "ge greater_equal": lambda x, other: Comparison(x, other, False),
    "lt less": lambda x, other: Comparison(other, x, True),
    "le less_equal": lambda x, other: Comparison(other, x, False),
    "signbit": lambda x: Comparison(0.0, x, True),
    "sign sgn": Sign,
    "heaviside": lambda x, values: Comparison(
        x, 0.0, bool((values < 0.5).all()), lambda c: c.to(x)
    ),
    "copysign": lambda x, other: Comparison(
        other, 0.0, False, lambda c: x.abs().where(c, -x.abs())
    ),
    "threshold _threshold": _threshold,
    "hardshrink": lambda x, lambd=0.5: Comparison(x.abs(), lambd, True, lambda c: x * c),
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


def read_operation(name: str, args: Any, kwargs: Any) -> Operation | None:
    """None if the call cannot jump as real numbers change, or is in a form that is not known."""
    kwargs = dict(kwargs or {})
    args = (kwargs.pop("input"), *args) if "input" in kwargs else args
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not any(x.is_floating_point() for x in tensors) or any(x.is_complex() for x in tensors):
        return None
    try:
        operation = READERS[name](*args, **kwargs)
    except TypeError:
        return None
    return operation if operation and operation.operands and operation.shape.numel() else None
