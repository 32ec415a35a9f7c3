"""The torch operations whose results jump, and how each is held fixed.

A *held value* says which branch of the operation is in force, such as 0 or 1 for a comparison, or
the integer for `floor`. Its *margins* are positive while that branch is the true one.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
