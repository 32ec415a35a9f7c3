"""The tensors that a replay differentiates for, in place of those that the field used.

A gradient must not run on through a non-leaf's history, or the caller's backward pass would count
it again. Autograd stops there by itself, unless another of the field's tensors lies behind. Only
then is the user's tensor swapped for a stand-in, since other threads would see that. If it is out
of reach, what ran on is taken back instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from aca._field.recorder_recording import Recording
from aca._torch.autograd import node_number
from aca._torch.graphs import edges_behind, leaves_of, place_of
from aca.solvers.algebra_combine import State


def choose_targets(recording: Recording, history: State | None) -> State:
    """Under `create_graph`, stand-ins stay attached, and leaves behind z0 get one too."""
    tensors, captured = recording.tensors, recording.effects.captured
    shift = tensors[len(recording.field_tensors) :]
    computed = [x for x in tensors if x.grad_fn is not None]
    held = [x for x in computed if id(x) in captured.slots]
    swapped = set(map(id, [*shift, *filter(captured.is_only_in_root, held)]))
    if history is not None:
        swapped.update(map(id, leaves_of([*history, *computed])))
        return [_alias(x) if id(x) in swapped else x for x in tensors]
    others = [x for x in tensors if id(x) not in swapped and x.requires_grad]
    swapped.update(id(x) for x in entangled(others) if id(x) in captured.slots)
    if recording.kept_steps:
        swapped = set(map(id, shift))
    return [x.detach().requires_grad_() if id(x) in swapped else x for x in tensors]


def entangled(tensors: State) -> State:
    """Those that were computed from another of them, the latest first."""
    if not (computed := [x for x in tensors if x.grad_fn is not None]):
        return []
    if not (behind := edges_behind(computed).intersection(map(place_of, tensors))):
        return []
    found = [x for x in computed if not behind.isdisjoint(edges_behind([x]))]
    return sorted(found, key=lambda x: -node_number(x.grad_fn))  # type: ignore[arg-type]


def take_back_double_counts(
    gradients: dict[int, Tensor | None], tensors: State, entangled: State, create_graph: bool
) -> None:
    """Take from the `tensors`' gradients, by id, what has come through one of the `entangled`."""
    for x in entangled:
        if (gradient := gradients.get(id(x))) is not None:
            others = [other for other in tensors if other is not x]
            parts = torch.autograd.grad(x, others, gradient, True, create_graph, allow_unused=True)
            for other, part in zip(others, parts, strict=True):
                if part is not None and (total := gradients.get(id(other))) is not None:
                    gradients[id(other)] = total - part


@contextmanager
def left_as_they_are(recording: Recording, real: State) -> Iterator[None]:
    """Undo what a replay adds to a retained gradient, and what it writes into a parameter."""
    retaining = [(x, x.grad) for x in real if x.retains_grad]
    pairs = zip(recording.field_tensors, recording.versions, strict=False)
    written = [
        (x, x.detach().clone())
        for x, version in pairs
        if version is None and x.is_leaf and not recording.has_graph
    ]
    try:
        yield
    finally:
        for x, gradient in retaining:
            x.grad = gradient
        with torch.no_grad():
            for x, value in written:
                x.copy_(value)


def _alias(x: Tensor) -> Tensor:
    return x.view_as(x) if x.layout == torch.strided else x.clone()
