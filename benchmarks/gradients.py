"""One forward and backward pass, and the distance between two gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.workloads import State, Workload, loss

Solver = Callable[[Workload], State]
"""Returns the states at every time of the workload but the first."""


class Gradient(NamedTuple):
    loss: Tensor
    z0: list[Tensor]
    parameters: list[Tensor]


class GradientError(NamedTuple):
    """Relative errors in the Euclidean norm. The two parts differ in scale, so they stay apart."""

    z0: float
    parameters: float


def members(state: State) -> tuple[Tensor, ...]:
    return state if isinstance(state, tuple) else (state,)


def nest_like(state: State, parts: Sequence[Tensor]) -> State:
    return tuple(parts) if isinstance(state, tuple) else parts[0]


def converted(workload: Workload, **to: Any) -> Workload:
    """A copy on another ``device`` or in another ``dtype``."""
    z0 = nest_like(workload.z0, [part.to(**to) for part in members(workload.z0)])
    # A deep copy of a buffer copies its storage, which the stand-in device cannot do.
    clones = {id(buffer): buffer.clone() for buffer in workload.func.buffers()}
    func = copy.deepcopy(workload.func, clones).to(**to)
    return replace(workload, func=func, z0=z0, times=workload.times.to(**to))


def differentiate(solver: Solver, workload: Workload) -> Gradient:
    """The unit that is timed: the loss, and its gradient for the initial state and parameters."""
    z0 = [part.detach().requires_grad_() for part in members(workload.z0)]
    try:
        value = loss(solver(replace(workload, z0=nest_like(workload.z0, z0))))
        value.backward()
        return Gradient(value.detach(), _grads(z0), _grads(list(workload.func.parameters())))
    finally:
        workload.func.zero_grad()


def _grads(leaves: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def gradient_error(gradient: Gradient, reference: Gradient) -> GradientError:
    return GradientError(
        relative_error(gradient.z0, reference.z0),
        relative_error(gradient.parameters, reference.parameters),
    )


def relative_error(parts: Sequence[Tensor], reference_parts: Sequence[Tensor]) -> float:
    actual, expected = _joined(parts), _joined(reference_parts)
    return float((actual - expected).norm() / expected.norm())


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten().cpu().double() for part in parts])
