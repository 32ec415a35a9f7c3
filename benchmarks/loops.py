"""The loops that a user writes by hand: fixed Runge-Kutta steps under ``torch.utils.checkpoint``.

This module imports only torch, so that the library's tests can compare with it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Field = Callable[[Tensor, Tensor], Tensor]
Step = Callable[[Field, Tensor, Tensor, float], Tensor]
Loop = Callable[[Field, Tensor, str, int], Tensor]
"""Takes the field, the state at t = 0, a method and a number of steps. Returns the state at 1."""


def _euler(func: Field, t: Tensor, z: Tensor, h: float) -> Tensor:
    return z + h * func(t, z)


def _midpoint(func: Field, t: Tensor, z: Tensor, h: float) -> Tensor:
    return z + h * func(t + h / 2, z + h / 2 * func(t, z))


def _heun2(func: Field, t: Tensor, z: Tensor, h: float) -> Tensor:
    k1 = func(t, z)
    k2 = func(t + h, z + h * k1)
    return z + h / 2 * (k1 + k2)


def _rk4(func: Field, t: Tensor, z: Tensor, h: float) -> Tensor:
    k1 = func(t, z)
    k2 = func(t + h / 2, z + h / 2 * k1)
    k3 = func(t + h / 2, z + h / 2 * k2)
    k4 = func(t + h, z + h * k3)
    return z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


METHODS: dict[str, Step] = {"euler": _euler, "midpoint": _midpoint, "heun2": _heun2, "rk4": _rk4}


def plain(func: Field, z0: Tensor, method: str, steps: int) -> Tensor:
    """Backpropagation, which keeps the graph of every call."""
    return _integrate(METHODS[method], func, z0, steps)


def checkpoint_each_step(func: Field, z0: Tensor, method: str, steps: int) -> Tensor:
    """Keeps the input of each step, and rebuilds the graph of one step at a time."""
    step = partial(checkpoint, METHODS[method], use_reentrant=False)
    return _integrate(step, func, z0, steps)


def checkpoint_each_call(func: Field, z0: Tensor, method: str, steps: int) -> Tensor:
    """Keeps the input of each call of the field, and rebuilds the graph of one call at a time."""
    checkpointed = partial(checkpoint, func, use_reentrant=False)
    return _integrate(METHODS[method], checkpointed, z0, steps)


def _integrate(step: Step, func: Field, z0: Tensor, steps: int) -> Tensor:
    # Half precision cannot tell the times of short steps apart.
    time_dtype = torch.promote_types(z0.dtype, torch.float32)
    z = z0
    for index in range(steps):
        t = z0.new_full((), index / steps, dtype=time_dtype)
        z = step(func, t, z, 1 / steps)
    return z
