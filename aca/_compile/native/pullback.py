"""Torch's own gradient of a small graph, without a backward pass.

On a machine with an accelerator, the first backward pass starts autograd's threads, after which no
forked child can differentiate. A build must leave its process fit to fork, so it calls the graph's
nodes one by one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from aca._field.replayer import filled, with_cotangents
from aca._torch.autograd import call_node, node_number
from aca._torch.graphs import Edge, place_of, survey
from aca.solvers.algebra import State


@torch.no_grad()
def pull_by_nodes(results: State, cotangents: State, inputs: State) -> State:
    """Like `autograd.grad`, but no hook runs, and nothing behind an input is entered."""
    results, weights = with_cotangents(results, [*cotangents])
    totals: dict[Edge, Tensor] = {}

    def add(edge: Edge, share: Tensor) -> None:
        totals[edge] = totals[edge] + share if edge in totals else share

    for result, weight in zip(results, weights, strict=True):
        add(place_of(result), weight)
    for node in nodes_between(results, inputs):
        given = {index: x for (owner, index), x in totals.items() if owner is node}
        totals = {edge: x for edge, x in totals.items() if edge[0] is not node}
        if given:
            for edge, share in call_node(node, given):
                add(edge, share)
    return filled([totals.get(place_of(x)) for x in inputs], inputs)


def nodes_between(results: State, inputs: State) -> list[Node]:
    """In an order in which each node comes after all that use its results."""
    stops = {place_of(x): x for x in inputs}
    return sorted(survey(results, stops, first_node=0).nodes, key=node_number, reverse=True)


@functools.cache
@torch.enable_grad()
def shares(
    clamp: Callable[..., Tensor], bounds_are_tensors: bool, x: float, *bounds: float | None
) -> tuple[float, ...]:
    """The derivatives of `clamp(x, *bounds)` by x, and by each bound that is a tensor.

    Torch's versions differ in how they share a gradient between a value and a bound that equals
    it. At a bound of `clamp` that is a number, the value gets all of the gradient in torch 2.11,
    and none in 2.14. So the rules ask the installed torch.
    """
    arguments = [_leaf(x), *(_leaf(bound) if bounds_are_tensors else bound for bound in bounds)]
    result = clamp(*arguments)
    leaves = [argument for argument in arguments if isinstance(argument, Tensor)]
    return tuple(map(float, pull_by_nodes([result], [torch.ones_like(result)], leaves)))


def _leaf(value: float | None) -> Tensor | None:
    if value is None:
        return None
    return torch.tensor(value, dtype=torch.float32, device="cpu", requires_grad=True)
