"""Recording a field as plain autograd runs it, whatever modes the caller has entered.

One plan then serves training and inference alike. Otherwise:

- saved-tensor hooks would be given the tensors of evaluations that only look at the field. An outer
  `checkpoint` counts those, and a first solve makes more of them than its recomputation;
- inference mode would leave composite operations such as `linear` whole, and would not show what
  the field detaches, which a Jacobian depends on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._compile.cache import NotCompilable
from aca._problem.field import without_graph
from aca._problem.state import flatten
from aca._torch.autograd import saved_tensor_hooks_suspended


@contextmanager
def plain_autograd() -> Iterator[None]:
    with saved_tensor_hooks_suspended():
        if not torch.is_inference_mode_enabled():
            yield
            return
        try:
            with torch.inference_mode(False), torch.no_grad(), _CopyingInferenceTensors():
                yield
        except RuntimeError as error:
            raise NotCompilable(f"it runs only in inference mode ({error})") from error


def ordinary(value: Any) -> Any:
    """Arguments with copies in place of their inference tensors, which autograd cannot save."""
    if type(value) in (list, tuple):
        return type(value)(map(ordinary, value))
    if type(value) is dict:
        return {name: ordinary(item) for name, item in value.items()}
    if isinstance(value, Tensor) and value.is_inference():
        return without_graph([value])[0].clone()
    return value


class _CopyingInferenceTensors(TorchFunctionMode):
    """Lets the field use tensors that were made in inference mode, such as its `args`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, Tensor) and x.requires_grad for x in flatten([args, kwargs])):
            args, kwargs = ordinary((args, kwargs))
        return func(*args, **(kwargs or {}))
