"""Cutting the graph of a step and its pullback in two, so that the halves can run apart."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from operator import getitem
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Graph, GraphModule, Node

T = TypeVar("T")


class Cut(NamedTuple):
    """Which inputs and results belong to which half. The inputs begin with the times and z."""

    forward_only: range
    """The places of the inputs that the backward half does not take. They follow z."""
    backward_only: range
    forward_results: int
    """How many of the results, from the first on, the forward half returns."""


def partition(joint: GraphModule, cut: Cut) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward half of a graph that writes into nothing.

    After its own results, the forward half returns the residuals: those of its values that the
    backward half needs. The backward half takes them before its own inputs.
    """
    nodes = list(joint.graph.nodes)
    inputs, results = [x for x in nodes if x.op == "placeholder"], list(nodes[-1].args[0])
    first, rest = results[: cut.forward_results], results[cut.forward_results :]
    early, late = without(inputs, cut.backward_only), without(inputs, cut.forward_only)

    # What does not depend on the state, such as a weight's transpose, is the same in each step.
    # Keeping that would store it once for every step.
    varying = set(inputs[1 : cut.forward_only.stop])
    for node in nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    worth_keeping = {x for x in _needed_for(first, ()) if x in varying and not _is_view(x)}
    worth_keeping.difference_update(late)
    needed = _needed_for(rest, worth_keeping)
    residuals = [node for node in nodes if node in needed and node in worth_keeping]
    return _subgraph(joint, early, first + residuals), _subgraph(joint, residuals + late, rest)


def without(items: list[T], places: range) -> list[T]:
    return items[: places.start] + items[places.stop :]


def _is_view(node: Node) -> bool:
    source: Any = node.args[0] if node.target is getitem else node
    return getattr(source.target, "is_view", False)


def _needed_for(results: Iterable[Node], given: Container[Node]) -> set[Node]:
    """The results and all that they are computed from, as far back as the `given` nodes."""
    found = list(dict.fromkeys(results))
    seen = set(found)
    for node in found:  # the loop appends to this list
        earlier = [] if node in given else [x for x in node.all_input_nodes if x not in seen]
        seen.update(earlier)
        found += earlier
    return seen


def _subgraph(joint: GraphModule, inputs: Sequence[Node], results: Sequence[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    needed, copy_of = _needed_for(results, copies), copies.__getitem__
    for node in joint.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
    # A compiled graph may not return one of its inputs.
    clone: Callable[..., Any] = torch.ops.aten.clone.default
    given = set(inputs)
    graph.output(
        [graph.call_function(clone, (copies[x],)) if x in given else copies[x] for x in results]
    )
    return GraphModule(joint, graph)
