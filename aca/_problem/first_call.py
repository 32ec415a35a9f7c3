"""What the field's first call shows: whether it reads `t`, and how coarsely it rounds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._problem.state import flatten
from aca.solvers.combine import State
from aca.solvers.product import is_autocast
from aca.solvers.stepper import Invoke


class Habits(NamedTuple):
    reads_time: bool = True
    eps: float = 0.0
    """The precision of the coarsest dtype that the field computes in."""


def watch_call(invoke: Invoke, t: Tensor, z: State) -> tuple[State, Habits]:
    with _Watch([t, *z]) as watch:
        slope = invoke(t, z)
    # TorchScript and compiled code hide their operations. Assume the worst of those.
    is_hidden = watch.unread.issuperset(map(id, z))
    if is_hidden and is_autocast(z[0]) and z[0].dtype == torch.float32:
        watch.dtypes.add(torch.get_autocast_dtype(z[0].device.type))
    reads_time = is_hidden or id(t) not in watch.unread
    return slope, Habits(reads_time, coarsest_eps([*watch.dtypes, *(x.dtype for x in z)]))


def coarsest_eps(dtypes: Iterable[torch.dtype | None]) -> float:
    inexact = (d for d in dtypes if d is not None and (d.is_floating_point or d.is_complex))
    return max((torch.finfo(dtype).eps for dtype in inexact), default=0.0)


class _Watch(TorchFunctionMode):
    """Notes which of the `inputs` no operation has read, and the dtypes of the results."""

    def __init__(self, inputs: State) -> None:
        super().__init__()
        self.unread = set(map(id, inputs))
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
            self.unread.difference_update(map(id, flatten([args, kwargs])))
            if isinstance(result, Tensor):
                self.dtypes.add(result.dtype)
        return result
