"""Values that a field stashes for other code, such as a regulariser in an attribute.

The forward pass keeps no graph, so such a value would silently add nothing to a gradient. It is
therefore sealed: it still serves for logging, but differentiating a loss that uses it is an error.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from aca._errors import ReplayError
from aca._field.state import Nest, flatten, rebuild_sequence
from aca._field.watchers import (
    Arguments,
    Keywords,
    TorchCall,
)
from aca._torch.autograd import base_of, remove_hooks

_USES_SEALED = "aca: uses a sealed value"
_WITHOUT_GRAPH = ("grad", "__reduce_ex__", "__deepcopy__")  # a gradient, and copies of the tensor
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Sealed(Tensor):
    """A tensor whose graph is missing. So is that of every result computed from it.

    Operations get a plain, detached alias. Code that bypasses `__torch_function__`, as a custom
    Function does, finds a leaf whose hook raises.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if func in _BACKWARDS:
            _refuse([True])
        call = TorchCall(func, args, kwargs)
        facts = call.facts
        result = func(*_unsealed(args), **_unsealed(call.kwargs))
        needs_no_graph = facts.detaches or facts.reads_only_shape or facts.name in _WITHOUT_GRAPH
        is_template = facts.name.split("_")[-1] in ("as", "to") and not isinstance(args[0], Sealed)
        if needs_no_graph or is_template or not torch.is_grad_enabled():
            return result
        if facts.is_in_place and args:
            changed = flatten([args[0], result])
            changed += [base_of(x) for x in changed if type(x) is Tensor]
        else:
            changed = [x for x in flatten(result) if not any(x is given for given in call.operands)]
        for x in changed:
            if isinstance(x, Tensor) and x.grad_fn is not None:
                x.grad_fn.register_prehook(_refuse)
                _metadata(x.grad_fn)[_USES_SEALED] = True
            elif isinstance(x, Tensor):
                seal(x)
        return result


def seal(tensor: Tensor) -> None:
    """Drop the tensor's graph in place, so that it does not matter what holds the tensor."""
    if type(tensor) is Tensor and (tensor.is_floating_point() or tensor.is_complex()):
        if base_of(tensor) is None:  # a view cannot be detached in place
            tensor.detach_()
        tensor.requires_grad_().register_hook(_refuse_gradient)
        tensor.__class__ = Sealed


def unseal(tensor: Tensor) -> None:
    tensor.__class__ = Tensor
    remove_hooks(tensor.requires_grad_(False))


def any_uses_sealed(nodes: Iterable[Node]) -> bool:
    return any(_USES_SEALED in _metadata(node) for node in nodes)


def _unsealed(value: Nest) -> Nest:
    if isinstance(value, Sealed):
        return Tensor.__torch_function__(Tensor.detach, (), (value,))
    if isinstance(value, dict):
        return {key: _unsealed(item) for key, item in value.items()}
    is_nest = isinstance(value, tuple | list) and not isinstance(value, torch.Size)
    return rebuild_sequence(value, list(map(_unsealed, value))) if is_nest else value


def _refuse_gradient(gradient: Tensor | None) -> None:
    _refuse([gradient])


def _refuse(gradients: Iterable[object]) -> None:
    if any(gradient is not None for gradient in gradients):
        raise ReplayError(
            "The loss depends on a tensor that your function stored during a solve or a scan, "
            "where no graph is kept, so that part of the gradient would be lost. Compute it "
            'afterwards, or make it a member of the state. A solve also takes gradient="backprop".'
        )


def _metadata(node: Node) -> dict[str, bool]:
    """Torch declares this attribute as a method."""
    return cast("dict[str, bool]", node.metadata)
