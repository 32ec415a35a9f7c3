"""The graphs of evaluations that the forward pass keeps, so that a replay need not make them again.

Where not all fit, the latest are kept. The backward pass frees those before it recomputes any, so
the same memory serves both. If it has to recompute sooner, the oldest graphs give way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from aca._field.side_effects import Snapshot
from aca.solvers.algebra import Scalar, State

T = TypeVar("T")


class KeptGraph(NamedTuple):
    """An evaluation whose inputs are leaves, so that its graph is tied to no other."""

    t: Scalar
    z: State
    slope: State
    leaves: list[Tensor]
    """The tensors at which the graph begins."""
    effects: Snapshot
    """The field's side effects after the evaluation."""


class EvaluationNodes(NamedTuple):
    """An evaluation's place in the graph of a whole solve. It holds no tensor."""

    inputs: list[Any]
    """For each member, the node of an alias, or None if it requires no grad."""
    own: list[Any]


class KeptGraphs(Generic[T]):
    """Holds evaluations by their serial numbers. `room(n)` of them fit while step n is taken.

    Splitting a step takes the memory of `lent` of them.
    """

    def __init__(self, room: Callable[[int], int], lent: int = 0) -> None:
        self.room, self.capacity, self.lent = room, room(0), lent
        self._graphs: dict[int, T] = {}
        self._oldest: deque[int] = deque()
        self._pending: list[int] = []
        """Those that belong to no accepted step so far."""
        self._steps: dict[int, list[int]] = {}
        """The evaluations that a replay of each step makes, in order."""

    def make_room(self) -> bool:
        """Whether the next evaluation can be kept."""
        self.set_aside(1)
        return self.capacity > 0

    def set_aside(self, count: int) -> None:
        """Drop the oldest graphs, until there is memory for this many others."""
        self._shrink(max(self.capacity - count, 0))

    def add(self, serial: int, graph: T) -> None:
        self._graphs[serial] = graph
        self._oldest.append(serial)
        self._pending.append(serial)

    def drop_pending(self, after: int = 0, until: float = float("inf")) -> None:
        """Let go of the evaluations between these serial numbers, which no replay will make."""
        for serial in self._pending:
            if after < serial <= until:
                self._graphs.pop(serial, None)
        self._pending = [serial for serial in self._pending if serial in self._graphs]

    def assign(self, n: int, serials: Iterable[int], last: int) -> None:
        """Note the evaluations of step n. Any after `last` may still serve the next step."""
        self._steps[n] = list(serials)
        self._pending = [serial for serial in self._pending if serial not in self._steps[n]]
        self.drop_pending(until=last)
        self.capacity = self.room(n + 1)
        self._shrink(self.capacity)

    def finish(self, is_usable: bool) -> int:
        """End the forward pass, and return the number of steps that have graphs."""
        self.drop_pending()
        self._shrink(self.capacity if is_usable else 0)
        del self.room  # which holds the whole problem
        self._steps = {
            n: x for n, x in self._steps.items() if not self._graphs.keys().isdisjoint(x)
        }
        return len(self._steps)

    def of_step(self, n: int) -> list[T | None]:
        return [self._graphs.get(serial) for serial in self._steps.get(n, ())]

    def take(self, n: int) -> list[T | None]:
        """Hand over the evaluations of step n, and let go of those of any later step."""
        taken: list[T | None] = []
        while self._steps and (latest := next(reversed(self._steps))) >= n:
            graphs = [self._graphs.pop(serial, None) for serial in self._steps.pop(latest)]
            taken = graphs if latest == n else []
        return taken

    def _shrink(self, count: int) -> None:
        while len(self._graphs) > count:
            self._graphs.pop(self._oldest.popleft(), None)
