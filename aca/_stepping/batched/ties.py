"""Resets at which several components of the event fire together.

An input that moves their time could set them apart. There would then be two resets in place of one,
and the solve has no derivative by that input. If nothing learned moves the time, it has.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from aca._errors import ReplayError, SolveError
from aca._graph import nodes_since
from aca._stats import Stats
from aca._torch.autograd import AccumulateGrad, hooks_muted
from aca._torch.transforms import transforms_active
from aca.solvers.vector import noise_like

MOVED_TIE = (
    "Several components of event fire at the same time, and a tensor that requires grad moves that "
    "time, so the gradient would be wrong if it set them apart. If they belong to independent "
    "systems, use per_sample=True. If they always fire together, keep only one of them."
)
_ROUNDINGS = 16  # the derivatives by the ends of the event's step cancel only to rounding


def are_moved(times: Tensor, first_node: int, eps: float, stats: Stats) -> bool:
    """Whether any of the times has a derivative by an input of the solve.

    This takes a backward pass. The solve's own graph begins at the node numbered `first_node`.
    """
    if transforms_active():
        return True
    if not times.requires_grad:
        return False
    (noise,) = noise_like([times])
    total = (times * (1 + noise.abs())).sum()  # with even weights, two derivatives could cancel
    inputs = _inputs_of(total, first_node)
    leaves = {x: cast(Any, x.node).variable for x in inputs if type(x.node) is AccumulateGrad}
    try:
        with hooks_muted(leaves.values()):
            gradients = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)
    except (ReplayError, SolveError):
        return True
    finally:
        stats.nfe_backward = stats.refined = 0
    for edge, gradient in zip(inputs, gradients, strict=True):
        size = leaves[edge].detach().to_dense().abs().clamp(min=1) if edge in leaves else 1
        if gradient is not None and (gradient.to_dense().abs() * size > _ROUNDINGS * eps).any():
            return True
    return False


def _inputs_of(result: Tensor, first_node: int) -> list[GradientEdge]:
    own = nodes_since(first_node, [result])
    inner = {None, *own}
    edges = {edge: None for node in own for edge in node.next_functions if edge[0] not in inner}
    return [GradientEdge(*edge) for edge in edges]
