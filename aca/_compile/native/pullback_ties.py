"""How the installed torch shares a gradient between a value and a bound that equals it.

Its versions differ. At a bound of `clamp` that is a number, the value gets all of the gradient in
torch 2.11, and none in 2.14. So the rules ask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from aca._compile.native.pullback import pull_by_nodes


@functools.cache
@torch.enable_grad()
def shares(
    clamp: Callable[..., Tensor], bounds_are_tensors: bool, x: float, *bounds: float | None
) -> tuple[float, ...]:
    """The derivatives of `clamp(x, *bounds)` by x, and by each bound that is a tensor."""
    arguments = [_leaf(x), *(_leaf(bound) if bounds_are_tensors else bound for bound in bounds)]
    result = clamp(*arguments)
    leaves = [argument for argument in arguments if isinstance(argument, Tensor)]
    return tuple(map(float, pull_by_nodes([result], [torch.ones_like(result)], leaves)))


def _leaf(value: float | None) -> Tensor | None:
    if value is None:
        return None
    return torch.tensor(value, dtype=torch.float32, device="cpu", requires_grad=True)
