"""Resets at which several components of the event fire together.

An input that moves their time could set them apart. There would then be two resets in place of one,
and the solve has no derivative by that input. If nothing learned moves the time, it has.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from aca._errors import ReplayError, SolveError
from aca._stats import Stats
from aca._torch.autograd import AccumulateGrad, hooks_muted
from aca._torch.graphs import nodes_since
from aca._torch.transforms import transforms_active
from aca.solvers.algebra_combine import State
from aca.solvers.algebra_vector import noise_like

MOVED_TIE = (
    "Several components of event fire at the same time, and a tensor that requires grad moves that "
    "time, so the gradient would be wrong if it set them apart. If they belong to independent "
    "systems, use per_sample=True. If they always fire together, keep only one of them."
)
_ROUNDINGS = 16  # the derivatives by the ends of the event's step cancel only to rounding


def are_moved(tied: Tensor, all_times: State, first_node: int, eps: float, stats: Stats) -> bool:
    """Whether any of the `tied` times has a derivative by an input of the solve.

    This takes a backward pass. A derivative that is only the rounding of that of `all_times`, at
    which the steps may begin, counts as none. The solve's graph begins at `first_node`.
    """
    if transforms_active():
        return True
    if not tied.requires_grad:
        return False
    inputs = _inputs_of(_mixed([tied]), first_node)
    try:
        of_tied = _derivatives([tied], inputs)
        if not any(x.any() for x in of_tied):
            return False
        of_all = _derivatives(all_times, inputs)
    except (ReplayError, SolveError):
        return True
    finally:
        stats.nfe_backward = stats.refined = 0
    return any((a > _ROUNDINGS * eps * b).any() for a, b in zip(of_tied, of_all, strict=True))


def _mixed(times: State) -> Tensor:
    """A sum with uneven weights, so that no two derivatives cancel."""
    pairs = zip(times, noise_like(times), strict=True)
    return torch.stack([(x.nan_to_num(0) * (1 + noise.abs())).sum() for x, noise in pairs]).sum()


def _derivatives(times: State, inputs: list[GradientEdge]) -> State:
    """Their sizes. An unused input has a 0-d zero."""
    nodes: list[Any] = [x.node for x in inputs]
    total = _mixed(times)
    with hooks_muted(x.variable for x in nodes if type(x) is AccumulateGrad):
        found = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)
    return [total.new_zeros(()) if x is None else x.to_dense().abs() for x in found]


def _inputs_of(result: Tensor, first_node: int) -> list[GradientEdge]:
    own = nodes_since(first_node, [result])
    inner = {None, *own}
    edges = {edge: None for node in own for edge in node.next_functions if edge[0] not in inner}
    return [GradientEdge(*edge) for edge in edges]
