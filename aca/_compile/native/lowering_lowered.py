"""A field in the engine's terms, and its recorded operations, which torch can run again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._compile.native.elements import Instruction
from aca._compile.signature import writes_in_place
from aca._field.state import flatten
from aca.solvers.algebra_combine import State


class Call(NamedTuple):
    """One operation, as in a `Signature`, with the numbers of its results."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    has_grad: bool
    results: list[int]
    gives_roots: bool


@dataclass(frozen=True)
class Lowered:
    """A field in the engine's terms. It holds no tensor of the user's."""

    instructions: list[Instruction]
    slots: int
    slope: int
    """The first slot of the result."""
    roots: list[int]
    """Their numbers in the signature. The constants of a solve are `fixed`, and then the roots."""
    fixed: Any
    shared: Any
    """For each parameter, its place among the constants. That of an own one is for any sample."""
    own_slots: Any
    own: Any
    """For each sample, the places of the parameters in `own_slots`."""
    calls: list[Call]
    """With the next two, the means to evaluate the field in torch, given its roots."""
    stand_ins: dict[int, Tensor]
    returned: list[Any]

    def evaluate(self, t: Tensor, z: State, roots: State) -> State:
        values = {**self.stand_ins, **dict(zip(self.roots, roots, strict=True))}
        tensors = {**values, **dict(enumerate([t, *z]))}
        for op, args, kwargs, has_grad, results, gives_roots in self.calls:
            with torch.set_grad_enabled(has_grad and torch.is_grad_enabled()):
                if not gives_roots:
                    made = op(*fill_in(args, tensors.get), **fill_in(kwargs, tensors.get))
                elif writes_in_place(op):
                    made = tensors[args[0][0]].copy_(values[results[0]])
                else:
                    made = [values[number].clone() for number in results]
            tensors.update(zip(results, tensors_of(made), strict=True))
        return fill_in(self.returned, tensors.get)


def described(value: Any) -> list[tuple[int, bool]]:
    """The tensors among a signature's arguments: each one's number, and if it requires grad."""
    if type(value) is tuple and len(value) == 2:
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return (
        [x for item in items for x in described(item)] if type(value) in (list, tuple, dict) else []
    )


def fill_in(value: Any, tensor: Callable[[int], Any]) -> Any:
    if isinstance(value, dict):
        return {name: fill_in(item, tensor) for name, item in value.items()}
    if isinstance(value, list):
        return [fill_in(item, tensor) for item in value]
    return tensor(value[0]) if isinstance(value, tuple) else value


def tensors_of(value: Any) -> State:
    return [x for x in flatten(value) if isinstance(x, Tensor)]
