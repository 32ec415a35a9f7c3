"""What the forward pass keeps of its evaluations, so that a replay need not make them again.

That is the graph of each, where a budget has room, or for `"stagewise"` only the slope. Where not
all fit, the latest are kept. The backward pass frees those before it recomputes any, so the same
memory serves both. If it has to recompute sooner, the oldest give way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from aca._field.field import without_graph
from aca._field.recorder import Mark, Recorder, Recording
from aca._field.side_effects import Snapshot
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Transform

T = TypeVar("T")


class KeptGraph(NamedTuple):
    """The inputs of an evaluation. They are leaves, so that its graph is tied to no other."""

    t: Scalar
    z: State
    leaves: list[Tensor]
    """All the tensors at which the graph begins."""


class KeptEvaluation(NamedTuple):
    slope: State
    effects: Snapshot
    """The field's side effects after the evaluation."""
    graph: KeptGraph | None
    """None if the slope has no graph."""


class KeptEvaluations(Generic[T]):
    """Holds evaluations by their serial numbers. `room(n)` of them fit while step n is taken.

    Splitting a step takes the memory of `lent` of them.
    """

    def __init__(self, room: Callable[[int], int], lent: int = 0) -> None:
        self.room = room
        self.capacity = room(0)
        self.lent = lent
        self._kept: dict[int, T] = {}
        self._oldest: deque[int] = deque()
        self._pending: list[int] = []
        """The evaluations that belong to no accepted step so far."""
        self._steps: dict[int, list[int]] = {}
        """The evaluations that a replay of each step makes, in order."""

    def make_room(self) -> bool:
        """Whether the next evaluation can be kept."""
        self.set_aside(1)
        return self.capacity > 0

    def set_aside(self, count: int) -> None:
        """Drop the oldest evaluations, until there is memory for this many others."""
        self._shrink(max(self.capacity - count, 0))

    def add(self, serial: int, evaluation: T) -> None:
        self._kept[serial] = evaluation
        self._oldest.append(serial)
        self._pending.append(serial)

    def drop_pending(self, after: int = 0, until: float = float("inf")) -> None:
        """Let go of the evaluations between these serial numbers, which no replay will make."""
        for serial in self._pending:
            if after < serial <= until:
                self._kept.pop(serial, None)
        self._pending = [serial for serial in self._pending if serial in self._kept]

    def assign(self, n: int, serials: Iterable[int], last: int) -> None:
        """Note the evaluations of step n. Any after `last` may still serve the next step."""
        self._steps[n] = list(serials)
        self._pending = [serial for serial in self._pending if serial not in self._steps[n]]
        self.drop_pending(until=last)
        self.capacity = self.room(n + 1)
        self._shrink(self.capacity)

    @property
    def steps(self) -> int:
        """After the forward pass, the number of steps of which something is kept."""
        return len(self._steps)

    def finish(self, is_usable: bool) -> None:
        """End the forward pass. Unless `is_usable`, all are dropped."""
        self.drop_pending()
        self._shrink(self.capacity if is_usable else 0)
        del self.room  # which holds the whole problem
        self._steps = {
            n: serials
            for n, serials in self._steps.items()
            if not self._kept.keys().isdisjoint(serials)
        }

    def of_step(self, n: int) -> list[T | None]:
        return [self._kept.get(serial) for serial in self._steps.get(n, ())]

    def take(self, n: int) -> list[T | None]:
        """Hand over the evaluations of step n, and let go of those of any later step."""
        taken: list[T | None] = []
        while self._steps:
            latest = next(reversed(self._steps))
            if latest < n:
                break
            of_step = [self._kept.pop(serial, None) for serial in self._steps.pop(latest)]
            taken = of_step if latest == n else []
        return taken

    def _shrink(self, count: int) -> None:
        while len(self._kept) > count:
            self._kept.pop(self._oldest.popleft(), None)


class AllOrNone(KeptEvaluations[T]):
    """Holds up to `count` evaluations. If one more comes, it lets go of them all for good."""

    def __init__(self, count: int) -> None:
        super().__init__(lambda n: count)

    def make_room(self) -> bool:
        if len(self._kept) >= self.capacity:
            self.room = lambda n: 0
            self.capacity = 0
        return super().make_room()


class KeepingRecorder(Recorder, Generic[T]):
    """A recorder that tells its `KeptEvaluations` which evaluations each step is made of."""

    kept: KeptEvaluations[T] | None = None

    def note_step(self, n: int, replayed: list[tuple[Mark, Mark]], end: Mark) -> None:
        if self.kept is not None:
            spans = (range(before.serial + 1, after.serial + 1) for before, after in replayed)
            self.kept.assign(n, chain.from_iterable(spans), last=end.serial)

    def note_rejection(self, start: Mark) -> None:
        if self.kept is not None:
            self.kept.drop_pending(after=start.serial)

    @contextmanager
    def _dropping_graphs_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.kept is not None:
                self.kept.finish(is_usable=False)  # a traceback would keep the graphs alive
            raise


class GraphOrSlopeRecorder(KeepingRecorder[KeptEvaluation]):
    """After the first call, a plan tells it to keep graphs, or slopes, or neither."""

    keeps_graphs = False
    _first_slope: State | None = None

    def keep_graphs(self, kept: KeptEvaluations[KeptEvaluation] | None) -> None:
        self.kept = kept
        self.keeps_graphs = True
        self._first_slope = None

    def keep_slopes(self, kept: KeptEvaluations[KeptEvaluation]) -> None:
        self.kept = kept
        if self._first_slope is not None and kept.make_room():
            kept.add(1, self._evaluation(self._first_slope, None))
        self._first_slope = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._dropping_graphs_on_error(), super().active():
            yield

    def finish(self) -> Recording:
        if self.kept is None:
            return super().finish()
        if not self.keeps_graphs:
            recording = super().finish()
            # A replay must make a value that the stages share, and the graph of that value.
            self.kept.finish(is_usable=not recording.stages_share_graphs)
            return recording
        self.probe.follow_late_values()
        self.kept.finish(is_usable=self.probe.may_keep_graphs)
        return replace(super().finish(), allows_stand_ins=not self.kept.steps)

    def _first_call(self, t: Scalar, z: State, transform: Transform | None) -> State:
        slope = super()._first_call(t, z, transform)
        if transform is None:
            self._first_slope = slope
        return slope

    def _later_call(self, t: Scalar, inputs: State, transform: Transform | None) -> State:
        kept = self.kept
        may_keep = transform is None and (self.probe.may_keep_graphs or not self.keeps_graphs)
        if kept is None or not (may_keep and kept.make_room()):
            return super()._later_call(t, inputs, transform)
        if not self.keeps_graphs:
            slope = super()._later_call(t, inputs, transform)
            # The field's result may be a view of a larger tensor, or one that it will write into.
            kept.add(self.serial, self._evaluation(list(map(torch.clone, slope)), None))
            return slope
        t = self.probed_time(t)
        slope, leaves = self.probe.evaluate_and_keep(self._field, t, inputs)
        if self.probe.may_keep_graphs:
            kept.add(self.serial, self._evaluation(slope, KeptGraph(t, inputs, leaves)))
        return without_graph(slope)

    def _evaluation(self, slope: State, graph: KeptGraph | None) -> KeptEvaluation:
        effects = self.mark().snapshot
        assert effects is not None
        return KeptEvaluation(slope, effects, graph)
