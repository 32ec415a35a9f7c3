"""Values that a field stores for other code, such as a regulariser in an attribute.

The forward pass keeps no graph, so such a value would silently add nothing to a gradient. The value
is replaced by an equal tensor that raises an error when it is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._errors import ReplayError
from aca._problem.state import flatten
from aca._replay.places import MISSING, Slot, substitute, tensors_in


def guard(slots: Iterable[Slot], is_sound: Callable[[Tensor], bool]) -> None:
    """Replace the tensors in these slots by equal ones that raise when differentiated.

    A tensor for which `is_sound` is true has a complete graph, and is left alone.
    """
    slots = list(slots)
    contents = {place: place.read() for place in {slot.place for slot in slots}}
    for place, key in slots:
        value = contents[place].get(key, MISSING)
        inexact = [x for x in tensors_in(value) if x.is_floating_point() or x.is_complex()]
        if unsound := [tensor for tensor in inexact if not is_sound(tensor)]:
            place.write(key, substitute(value, {id(x): _guarded(x) for x in unsound}))


@torch.enable_grad()
def _guarded(tensor: Tensor) -> Tensor:
    return _Guard.apply(tensor.detach().requires_grad_())


class _Guard(torch.autograd.Function):
    """The identity, with a backward that raises `ReplayError` if a gradient arrives."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> None:
        if cotangents[0] is not None:
            raise ReplayError(
                "The loss uses a tensor that func stored during a solve, where no graph is kept, "
                "so that part of the gradient would be lost. Compute it after the solve, integrate "
                'it as a member of the state, or pass gradient="backprop".'
            )


class Readers(TorchFunctionMode):
    """Watches tensors by id. Those that no torch function receives stay in `unread`."""

    def __init__(self, watched: Iterable[int]) -> None:
        super().__init__()
        self.unread = set(watched)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.unread.difference_update(map(id, flatten([args, kwargs])))
        return func(*args, **(kwargs or {}))
