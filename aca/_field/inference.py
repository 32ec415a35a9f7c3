"""Differentiating a field whose tensors were made in inference mode. Autograd cannot save those."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.nn.parameter import is_lazy

from aca._field.field import without_graph
from aca._field.state import Nest
from aca._field.watchers import (
    FunctionWatcher,
    TorchCall,
)


def saveable(tensors: Iterable[Tensor]) -> Callable[[], AbstractContextManager[object]]:
    """A context in which autograd can record a field that has these tensors. Most need none."""
    is_needed = any(not is_lazy(x) and x.is_inference() for x in tensors)
    return copying_inference_tensors if is_needed else nullcontext


def ordinary(value: Nest) -> Nest:
    """Arguments with copies in place of their inference tensors. Call it outside inference mode."""
    if type(value) in (list, tuple):
        return type(value)(map(ordinary, value))
    if type(value) is dict:
        return {name: ordinary(item) for name, item in value.items()}
    if isinstance(value, Tensor) and value.is_inference():
        return without_graph([value])[0].clone()
    return value


def copying_inference_tensors() -> FunctionWatcher:
    """A context that gives `ordinary` arguments to each operation that autograd would record."""
    return FunctionWatcher(_run_on_ordinary)


def _run_on_ordinary(call: TorchCall) -> object:
    if any(isinstance(x, Tensor) and x.requires_grad for x in call.operands):
        call.args = ordinary(call.args)
        call.kwargs = ordinary(call.kwargs)
    return call.run()
