"""Running a function of plain tensors once for each row of a batched cotangent.

`is_grads_batched` and `vmap` wrap a cotangent, so that NumPy cannot read it. An operator is called
on each row of such a tensor instead, so the function is called from inside one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from aca.solvers.algebra import State

RowFunction = Callable[[Tensor], Tensor]

_RUNNING: dict[int, RowFunction] = {}


def for_each_row(function: RowFunction, x: Tensor) -> Tensor:
    """`function(x)`, where x may stand for a batch of tensors. The result has no graph."""
    _library()
    key = id(function)
    _RUNNING[key] = function
    try:
        return torch.ops.aca.for_each_row(x, key)
    finally:
        del _RUNNING[key]


def flattened(tensors: State) -> Tensor:
    return torch.cat([x.reshape(-1) for x in tensors])


def unflattened(flat: Tensor, like: State) -> State:
    parts = flat.split_with_sizes([x.numel() for x in like])
    return [part.reshape(x.shape).to(x.dtype) for part, x in zip(parts, like, strict=True)]


@cache
def _library() -> torch.library.Library:
    """The operator is defined for as long as this lives."""
    library = torch.library.Library("aca", "DEF")
    library.define("for_each_row(Tensor x, int key) -> Tensor")
    library.impl("for_each_row", lambda x, key: _RUNNING[key](x), "CompositeExplicitAutograd")
    torch.library.register_vmap("aca::for_each_row", _mapped, lib=library)
    return library


def _mapped(_: object, in_dims: tuple[int, None], x: Tensor, key: int) -> tuple[Tensor, int]:
    """`is_grads_batched` loops by itself. `vmap` would too, but with a warning."""
    return torch.stack([torch.ops.aca.for_each_row(row, key) for row in x.unbind(in_dims[0])]), 0
