"""Whether a field computes with `t` where autograd cannot follow, as in `math.cos(3 * t)`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from aca._field.state import flatten
from aca._field.watchers import FunctionWatcher, TorchCall
from aca._torch.transforms import running_eagerly


@contextmanager
def following(t: Tensor) -> Iterator[TimeFollower]:
    """Follow what a field computes from `t`, which must require grad."""
    follower = TimeFollower(t)
    # Compiled code reads values into Python where no watcher sees it.
    with running_eagerly(), FunctionWatcher(follower):
        yield follower


class TimeFollower:
    """A `FunctionWatcher`'s handler that follows the values computed from `t`."""

    def __init__(self, t: Tensor) -> None:
        self.is_hidden = False
        """Whether such a value has lost its graph, by `detach` or in any other way."""
        self._from_time = {id(t): t}

    def __call__(self, call: TorchCall) -> object:
        operands = [self._from_time[id(x)] for x in call.value_operands if id(x) in self._from_time]
        if not operands:
            return call.run()
        if call.facts.reads_into_python:  # NumPy refuses a tensor that requires grad
            call.args = (call.args[0].detach(), *call.args[1:])
        result = call.run()
        made = flatten(result)
        self._from_time.update({id(x): x for x in made if isinstance(x, Tensor)})
        if any(map(_lacks_graph, made)):
            self.is_hidden |= any(x.requires_grad for x in operands)
        return result


def _lacks_graph(value: object) -> bool:
    """A bool or an integer has no derivative to lose."""
    if isinstance(value, Tensor):
        return value.is_floating_point() and not value.requires_grad
    return isinstance(value, float | complex | np.ndarray)
