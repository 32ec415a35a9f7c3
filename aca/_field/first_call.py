"""What the field's first call shows: whether it reads `t`, and how coarsely it rounds."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._field.jumps import may_jump
from aca._field.state import flatten
from aca.solvers.algebra import State, is_autocast
from aca.solvers.stepper import Invoke


class FieldTraits(NamedTuple):
    reads_time: bool = True
    eps: float = 0.0
    """The precision of the coarsest dtype that the field computes in."""
    has_layers: bool = False
    """Whether it calls a layer of a network."""
    may_jump: bool = False
    """Whether it compares or rounds anything, or reads a signal."""


def watch_call(invoke: Invoke, t: Tensor, z: State) -> tuple[State, FieldTraits]:
    with _Watch([t, *z]) as watch:
        slope = invoke(t, z)
    # TorchScript and compiled code hide their operations. Assume the worst of those.
    is_hidden = watch.unread.issuperset(map(id, z))
    if is_hidden and is_autocast(z[0]) and z[0].dtype == torch.float32:
        watch.dtypes.add(torch.get_autocast_dtype(z[0].device.type))
    reads_time = is_hidden or id(t) not in watch.unread
    eps = coarsest_eps([*watch.dtypes, *(x.dtype for x in z)])
    return slope, FieldTraits(
        reads_time,
        max(eps, tf32_eps(watch.single_operations, z[0].device)),
        is_hidden or watch.has_layers,
        watch.may_jump,
    )


def coarsest_eps(dtypes: Iterable[torch.dtype | None]) -> float:
    inexact = (d for d in dtypes if d is not None and (d.is_floating_point or d.is_complex))
    return max((torch.finfo(dtype).eps for dtype in inexact), default=0.0)


def tf32_eps(operations: Iterable[str], device: torch.device) -> float:
    """TF32's precision if any of these float32 operations or graph nodes may use it, or else 0."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 0.0
    cudnn: Any = torch.backends.cudnn
    kernels = {r"mm(\b|back)|matmul|linear|einsum|attention|compiled": torch.backends.cuda.matmul}
    if cudnn.enabled:
        kernels |= {"conv|compiled": cudnn.conv, "rnn|lstm|gru": cudnn.rnn}
    names = " ".join(operations).lower()
    may_round = any(x.fp32_precision == "tf32" and re.search(k, names) for k, x in kernels.items())
    return 2.0**-10 if may_round and torch.cuda.get_device_capability(device) >= (8, 0) else 0.0


class _Watch(TorchFunctionMode):
    """Notes which `inputs` no operation has read, and the results' dtypes."""

    def __init__(self, inputs: State) -> None:
        super().__init__()
        self.unread = set(map(id, inputs))
        self.dtypes: set[torch.dtype] = set()
        self.has_layers = self.may_jump = False
        self.single_operations: set[str] = set()
        """The names of those that gave float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
            name = getattr(func, "__name__", "")
            self.unread -= set(map(id, flatten([args, kwargs])))
            self.may_jump |= may_jump(name, kwargs)
            self.has_layers |= name.startswith(("linear", "conv"))
            if isinstance(first := next(iter(flatten(result)), None), Tensor):
                self.dtypes.add(first.dtype)
                if first.dtype == torch.float32:
                    self.single_operations.add(name)
        return result
