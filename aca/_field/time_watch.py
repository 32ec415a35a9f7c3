"""Whether a field computes with `t` where autograd cannot follow, as in `math.cos(3 * t)`."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._field.state import flatten

_EXPORTS = ("__float__", "__array__", "item", "tolist", "numpy", "tensor")
_BLANKS = ("zeros", "ones", "new_zeros")  # these read only the shape of their operand


class TimeWatch(TorchFunctionMode):
    """Follows the values that are computed from `t`, which must require grad."""

    def __init__(self, t: Tensor) -> None:
        super().__init__()
        self.is_exported = False
        """Whether such a value has become a Python number or an array."""
        self.is_hidden = False
        """Whether such a value has lost its graph, in that way or by `detach`."""
        self._from_time = {id(t): t}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [x for x in flatten([args, kwargs]) if id(x) in self._from_time]
        if not operands:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _EXPORTS:
            self.is_exported = True
            args = (args[0].detach(), *args[1:]) if isinstance(args[0], Tensor) else args
        result = func(*args, **(kwargs or {}))
        made = flatten(result)
        self._from_time.update({id(x): x for x in made if isinstance(x, Tensor)})
        if any(x.requires_grad for x in operands) and not name.startswith(_BLANKS):
            self.is_hidden |= any(map(_lacks_graph, made))
        return result


def _lacks_graph(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and not value.requires_grad
    return isinstance(value, float | np.ndarray)
