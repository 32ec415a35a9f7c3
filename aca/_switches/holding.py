"""Running the user's field with some of its operations held fixed."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._errors import users_frame
from aca._field.jumps import Operation, may_jump, read_operation
from aca._field.operations import is_in_place


class Site(NamedTuple):
    """Tells one call of an operation from the others in an evaluation.

    A count alone would not do, since a Python branch changes which calls are made.
    """

    file: str
    line: int
    name: str
    shape: torch.Size
    repeat: int = 0
    """How often this evaluation has made such a call before."""

    def __str__(self) -> str:
        return f"{self.name.strip('_')} in line {self.line} of {self.file}"


Choose = Callable[[Site, Operation], Tensor | None]
"""Gives the values to hold an operation at, or None to leave it alone."""


class Holding(TorchFunctionMode):
    """Serves one evaluation. It sits above autograd, so the margins are differentiable."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose, self._calls = choose, Counter[Site]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if may_jump(name, kwargs):
            # The margins are computed later, so keep the operand from before it is overwritten.
            operands = (args[0].clone(), *args[1:]) if is_in_place(name) else args
            if operation := read_operation(name, operands, kwargs):
                held = self._choose(self._site(name, operation), operation)
                if held is not None:
                    result = operation.result(held)
                    return args[0].copy_(result) if is_in_place(name) else result
        return func(*args, **(kwargs or {}))

    def _site(self, name: str, operation: Operation) -> Site:
        frame = users_frame()[0] or sys._getframe()
        first = Site(frame.f_code.co_filename, frame.f_lineno, name, operation.shape)
        self._calls[first] += 1
        return first._replace(repeat=self._calls[first] - 1)
