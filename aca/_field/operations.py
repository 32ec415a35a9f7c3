"""Watching the torch operations of one evaluation."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._field.state import flatten
from aca._torch.autograd import node_number
from aca.solvers.algebra import State

# Only a shortcut. A draw that it misses is found later, at the cost of one evaluation.
_MAY_DRAW = re.compile(r"rand|drop|normal(?!ize)|uniform|bernoulli|multinomial|gumbel")


class Operations(TorchFunctionMode):
    """Notes which of the `watched` tensors an evaluation reads, and which tensors it makes.

    `before_write` is given the operands of each operation that might write into one. Those that
    might draw random numbers run in the context `around_draw()`.
    """

    def __init__(
        self,
        watched: Iterable[int],
        before_write: Callable[[Any], None] | None,
        around_draw: Callable[[], AbstractContextManager[Any]],
        first_node: int,
    ) -> None:
        super().__init__()
        self.unread = set(watched)
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.older: State = []
        """The operands whose nodes are numbered below `first_node`."""
        self._first_node = first_node
        self._before_write, self._around_draw = before_write, around_draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # a compiled field must not trace the bookkeeping
            return func(*args, **(kwargs or {}))
        name = operation_name(func)
        if self._first_node:
            # A device's own thread numbers its nodes apart, so leave out what this call has made.
            operands = (x for x in flatten([args, kwargs]) if id(x) not in self.made)
            self.older += [
                x
                for x in operands
                if isinstance(x, Tensor) and x.grad_fn and node_number(x.grad_fn) < self._first_node
            ]
        if self.unread:
            self.unread.difference_update(map(id, flatten([args, kwargs])))
        if self._before_write and (is_in_place(name) or name == "data" or "norm" in name):
            self._before_write(flatten([args, kwargs]))
        with self._around_draw() if may_draw(name) else nullcontext():
            result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple | list) else (result,):
            if isinstance(x, Tensor):
                self.made[id(x)] = x
        return result


def operation_name(func: Any) -> str:
    """The name of an operation, or of the attribute that it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def is_in_place(name: str) -> bool:
    if name in ("__index__", "__int__", "__invert__", "__iter__"):
        return False
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def may_draw(name: str) -> bool:
    return bool(_MAY_DRAW.search(name))
