"""Values that a field keeps or caches only after its first calls, when it runs without grad.

Such a value has no graph, whether or not backpropagation would have given it one. If a solve ends
with any, its steps are rehearsed with grad, to see which it is.
"""

from __future__ import annotations

import torch

from aca._problem.field import OtherFunction, without_graph
from aca._replay.buffers import ACCUMULATORS
from aca._replay.operations import Operations
from aca._replay.recorder import LateValues
from aca._replay.replayer import Replayer, fresh_leaves
from aca._replay.stored_values import seal
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Invoke, Transform


class Rehearsal:
    """A field that notes whether a differentiable value outlives any of its evaluations."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self.keeps_graphs = False

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if type(transform) is OtherFunction:  # the forward pass has run all of these with grad
            return self._replayer.values(t, z, transform)
        operations = Operations(())

        def watched(invoke: Invoke, t: torch.Tensor, z: State) -> State:
            operations.made.update({id(x): x for x in [t, *z]})
            with operations:
                return transform(invoke, t, z) if transform else invoke(t, z)

        with torch.enable_grad():
            slope = without_graph(self._replayer(t, fresh_leaves(z), watched))
        own = set(map(id, self._replayer.targets))
        self.keeps_graphs |= any(
            x.requires_grad for i, x in operations.made.items() if i not in own
        )
        return slope


def seal_late_values(late: LateValues) -> None:
    ACCUMULATORS.update({id(x): x for x in late.written})
    for tensor in [*late.stored, *late.written]:
        seal(tensor)
