"""Values that a field keeps for other code, such as a regulariser in an attribute.

The forward pass keeps no graph, so such a value would silently add nothing to a gradient. It is
therefore sealed: it still serves for logging, but differentiating a loss that uses it is an error.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._problem.state import flatten
from aca._replay.operations import is_in_place, operation_name
from aca._torch.autograd import is_view

_USES_SEALED = "aca: uses a sealed value"
_COPIES = ("__reduce_ex__", "__deepcopy__")
_CUTS = ("detach", "data", "grad", *_COPIES)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Sealed(Tensor):
    """A tensor whose graph is missing. So is that of every result computed from it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        if func in _BACKWARDS:
            _refuse(True)
        # Copies and saved files get a plain tensor. So does an operation on a sealed view.
        if name in _COPIES or (args and _has_graph(args[0])):
            args = (_plain(Tensor.detach, args[:1]), *args[1:])
        result = _plain(func, args, kwargs)
        reads_shape = name.endswith("like") or name.startswith("new_")
        is_template = name.split("_")[-1] in ("as", "to") and not isinstance(args[0], Sealed)
        if name in _CUTS or reads_shape or is_template or not torch.is_grad_enabled():
            return result
        operands = [] if is_in_place(name) else flatten([args, kwargs])
        for x in flatten(args[0] if name == "__setitem__" else result):
            if isinstance(x, Tensor) and not any(x is operand for operand in operands):
                if x.grad_fn is None:
                    seal(x)
                else:
                    node: Any = x.grad_fn
                    node.register_prehook(
                        lambda gradients: _refuse(any(g is not None for g in gradients))
                    )
                    node.metadata[_USES_SEALED] = True
        return result


def seal(tensor: Tensor) -> None:
    """Drop the tensor's graph in place, so that it does not matter what holds the tensor."""
    if type(tensor) is Tensor and (tensor.is_floating_point() or tensor.is_complex()):
        if not is_view(tensor):  # a view cannot be detached in place
            tensor.detach_()
        tensor.__class__ = Sealed


def any_uses_sealed(nodes: Iterable[Any]) -> bool:
    return any(_USES_SEALED in node.metadata for node in nodes)


def _plain(func: Any, args: Any, kwargs: Any = None) -> Any:
    return Tensor.__torch_function__(func, (), args, kwargs)


def _has_graph(x: Any) -> bool:
    return isinstance(x, Sealed) and _plain(Tensor.requires_grad.__get__, (x,))  # type: ignore[attr-defined]


def _refuse(is_differentiated: bool) -> None:
    if is_differentiated:
        raise ReplayError(
            "The loss uses a tensor that func stored during a solve, where no graph is kept, "
            "so that part of the gradient would be lost. Compute it after the solve, integrate "
            'it as a member of the state, or pass gradient="backprop".'
        )
