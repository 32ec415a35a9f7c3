"""Learning from a solve's first evaluation."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from aca._torch.graphs import Survey
from aca.solvers.algebra_combine import State
from aca.solvers.stepper import Invoke, Transform


class Watcher:
    """This one only passes the evaluation on to the `inner` one, if there is any.

    With a watcher, every member of z requires grad in that evaluation, so that its graph is as
    large as a replay's.
    """

    inner: Watcher | None = None

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        if self.inner is not None:
            return self.inner.watch(invoke, transform, t, z)
        return transform(invoke, t, z) if transform else invoke(t, z)

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        pass

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        """The same for the first call of each `OtherFunction`."""
