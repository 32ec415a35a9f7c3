"""Reading an autograd graph, to learn which tensors a result depends on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from aca._torch.autograd import AccumulateGrad, node_number
from aca._torch.transforms import inner_grad, transforms_active

Edge = tuple[Any, int]
"""A node and the index of one of its results: how a graph refers to a tensor that is no leaf."""

CustomNode = torch.autograd.function.BackwardCFunction
"""The node of a custom Function."""

Gradients = tuple[Tensor | None, ...]


class Survey(NamedTuple):
    """The inputs and the nodes of one evaluation's autograd graph."""

    tensors: list[Tensor]
    """The leaves, and the known non-leaves, at which the graph begins."""
    nodes: list[Node]
    """The nodes that the evaluation made itself."""
    meets_older_graph: bool
    """Whether the evaluation used an unknown, older non-leaf, whose leaves are in `tensors`."""


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def place_of(tensor: Tensor) -> Edge:
    """`edge_of`, for any tensor that requires grad."""
    return get_gradient_edge(tensor)[:2]


def leaves_of(results: Iterable[Tensor]) -> list[Tensor]:
    """The leaves that require grad, on which the results depend."""
    results = list(results)
    leaves = [result for result in results if result.requires_grad and result.grad_fn is None]
    return leaves + _leaves_behind([result.grad_fn for result in results])


def _leaves_behind(roots: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes_behind(roots) if type(node) is AccumulateGrad]


def inputs_of(results: list[Tensor], stops: Mapping[Edge, Tensor]) -> list[Tensor]:
    """The leaves, and those of the `stops`, at which the graph of the results begins."""
    return survey(results, stops, first_node=0).tensors if stops else leaves_of(results)


def edges_behind(tensors: Iterable[Tensor]) -> set[Edge]:
    """The places of all the tensors that these were computed from."""
    nodes = nodes_behind([x.grad_fn for x in tensors])
    return {edge for node in nodes for edge in node.next_functions}


def nodes_behind(roots: list[Any]) -> list[Any]:
    """The roots and all the nodes that they depend on."""
    nodes = [node for node in dict.fromkeys(roots) if node is not None]
    seen = {None, *nodes}
    for node in nodes:  # the loop appends to this list
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def may_lead_to(roots: list[Tensor], others: list[Tensor], most_nodes: int) -> bool:
    """Whether a root was computed from one of the others, or has too long a history to tell."""
    places = set(map(place_of, others))
    nodes: list[Any] = [x.grad_fn for x in roots if x.grad_fn is not None]
    seen = {None, *nodes}
    for node in nodes:  # the loop appends to this list
        if len(nodes) > most_nodes or not places.isdisjoint(node.next_functions):
            return True
        earlier = {x for x, _ in node.next_functions} - seen
        seen |= earlier
        nodes += earlier
    return False


def survey(results: list[Tensor], known: Mapping[Edge, Tensor], first_node: int) -> Survey:
    """Walk back from an evaluation's results, stopping at leaves and at the `known` non-leaves.

    Nodes numbered below `first_node` were made before the evaluation began.
    """
    tensors = [result for result in results if result.requires_grad and result.grad_fn is None]
    edges = [edge_of(result) for result in results]
    own: list[Node] = []
    older: list[Node] = []
    seen = {None}
    for edge in edges:  # the loop appends to this list
        node = edge[0]
        if edge in known:
            tensors.append(known[edge])
        elif node not in seen:
            seen.add(node)
            if type(node) is AccumulateGrad:
                tensors.append(node.variable)
            elif node_number(node) < first_node:
                older.append(node)
            else:
                own.append(node)
                edges += node.next_functions
    tensors += _leaves_behind(older)
    return Survey(tensors, own, bool(older))


def nodes_since(first_node: int, results: list[Tensor]) -> list[Any]:
    """The nodes behind the results that were made from the number `first_node` on."""
    nodes: list[Any] = [result.grad_fn for result in results]
    own = []
    seen = {None}
    for node in nodes:  # the loop appends to this list
        if (
            node not in seen
            and type(node) is not AccumulateGrad
            and node_number(node) >= first_node
        ):
            seen.add(node)
            own.append(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return own


def edges_leaving(nodes: list[Any]) -> list[Edge]:
    """The edges from these nodes to other ones, each once."""
    inner = {None, *nodes}
    edges = dict.fromkeys(edge for node in nodes for edge in node.next_functions)
    return [edge for edge in edges if edge[0] not in inner]


@contextmanager
def diverting(
    nodes: Iterable[Node], places: Mapping[Edge, int], receive: Callable[[int, Tensor], None]
) -> Iterator[None]:
    """Meanwhile a gradient that a node sends to one of the `places` goes to `receive` instead.

    `receive` is given that place's number. Autograd is left with None, and so has nothing to sum.
    """
    thread = threading.get_ident()

    def divert(edges: dict[int, int], sent: Gradients, _: Gradients) -> Gradients | None:
        if threading.get_ident() != thread:  # it shares the graph of a cached value
            return None
        passed_on = list(sent)
        for edge, number in edges.items():
            if (gradient := sent[edge]) is not None:
                receive(number, gradient)
                passed_on[edge] = None
        return tuple(passed_on)

    handles = []
    for node in nodes:
        edges = {i: places[edge] for i, edge in enumerate(node.next_functions) if edge in places}
        if edges:
            handles.append(node.register_hook(partial(divert, edges)))
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def safe_to_walk(tensors: list[Tensor]) -> list[Tensor]:
    """Aliases to put between the steps of a long graph whose nodes Python will look at.

    Torch 2.14 frees such nodes by recursion, and some 30,000 in a row overflow the stack. Python
    frees its own objects without deep recursion, and the node of a custom Function is one of those.
    """
    return [_Alias.apply(x) if x.requires_grad else x for x in tensors]


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Tensor:
        return cotangents[0]


def differentiable_copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copies to differentiate for, which keep the graphs that the tensors have. Call with grad on.

    To reach a fresh leaf, autograd would search the whole history of the other copies, and a solve
    would take quadratic time. So a tensor without a graph is tied to one that has one, by a zero.
    """
    tracked = next((x for x in tensors if x.requires_grad), None)
    if tracked is None:
        return [x.clone().requires_grad_() for x in tensors]
    zero = tracked.flatten()[:0].sum().real
    return [x.clone() if x.requires_grad else x + zero.to(x.real.dtype) for x in tensors]


def derivatives(
    result: Tensor, inputs: Sequence[Tensor], weight: Tensor | None, create_graph: bool
) -> list[Tensor]:
    """The pullback of `weight`, with zeros for an unused input. The result's graph is retained.

    `materialize_grads` would make those zeros leaves, which look like tensors of the field's.
    """
    found = torch.autograd.grad(result, inputs, weight, True, create_graph, allow_unused=True)
    return [torch.zeros_like(x) if y is None else y for x, y in zip(inputs, found, strict=True)]


def leads_beyond(results: list[Tensor], copies: list[Tensor]) -> bool:
    """Whether the results depend on a tensor that requires grad, besides leaves among `copies`."""
    own = {id(x) for x in copies if x.is_leaf}
    return len(own) < len(copies) or not own.issuperset(map(id, leaves_of(results)))


def derivative(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """The derivative of each element of the result by the same element of `at`, without a graph."""
    return gradients_at(lambda inputs: function(inputs[0]).sum(), [at])[0]


def gradients_at(function: Callable[[list[Tensor]], Tensor], at: list[Tensor]) -> list[Tensor]:
    """The gradients of a scalar function by its inputs, without a graph."""
    if transforms_active():
        return [x.detach() for x in inner_grad(function, [x.detach() for x in at])]
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in at]
        total = function(inputs)
    if not total.requires_grad:
        return list(map(torch.zeros_like, at))
    # The function's own tensors may hang on a graph that the caller has yet to use.
    return list(torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True))
