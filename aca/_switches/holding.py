"""Running the user's field with some of its operations held fixed."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aca._errors import users_frame
from aca._field.jumps import Operation, read_operation
from aca._field.watchers import TorchCall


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


def run_held(counts: Counter[Site], choose: Choose, call: TorchCall) -> object:
    """Run one torch call. If it may jump, `choose` says at which values it is held.

    This is a `FunctionWatcher`'s handler. That watcher sits above autograd, so the margins are
    differentiable. `counts` serves one evaluation, and starts empty.
    """
    if not call.may_jump:
        return call.run()
    name = call.facts.name
    args = call.args
    if call.facts.is_in_place:
        # The margins are computed later, so copy the operand before it is overwritten.
        args = (args[0].clone(), *args[1:])
    operation = read_operation(name, args, call.kwargs)
    if operation is None:
        return call.run()
    held = choose(_next_site(counts, name, operation), operation)
    if held is None:
        return call.run()
    result = operation.result(held)
    return call.args[0].copy_(result) if call.facts.is_in_place else result


def _next_site(counts: Counter[Site], name: str, operation: Operation) -> Site:
    frame, _ = users_frame()
    if frame is None:
        frame = sys._getframe()
    first = Site(frame.f_code.co_filename, frame.f_lineno, name, operation.shape)
    counts[first] += 1
    return first._replace(repeat=counts[first] - 1)
