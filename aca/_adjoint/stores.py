"""Where a step's input comes from in the backward pass: it was kept, or it is recomputed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import islice

from torch import Tensor

from aca._adjoint.schedules import Offline, Online, reversal, thinned
from aca._adjoint.tape import Checkpoint, Checkpoints, Rewinding, Tape
from aca._field.side_effects import Snapshot
from aca._stats import Stats
from aca._stepping.scalar import Attempt
from aca.solvers.algebra import State


class Store(ABC):
    """Is offered every checkpoint of the forward pass, and gives each back in reverse order."""

    def __init__(self, stats: Stats) -> None:
        self.held: Checkpoints = {}
        self._stats = stats
        self._lent: list[tuple[int, int, int, Snapshot]] = []
        self._checkpoint_bytes = self._peak_bytes = 0

    def __enter__(self) -> Store:
        """The forward pass runs inside this context."""
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.held.clear()  # a traceback would keep the checkpoints alive

    @abstractmethod
    def add(self, n: int, checkpoint: Checkpoint) -> None:
        """Take note of the input of step n."""

    def add_step(self, n: int, checkpoint: Checkpoint, attempt: Attempt, effects: Snapshot) -> None:
        """The same, with more of the step. `effects` are from just before `Stepper.step`."""
        self.add(n, checkpoint)

    @abstractmethod
    def rewind(self, tape: Tape) -> Rewinding:
        """Each step's input, from the last step to the first. This uses up `tape.checkpoints`."""

    def finish(self, steps: int, result: State) -> None:
        self.held[steps] = Checkpoint(result, [], self.held[0].effects)

    def lend(self) -> list[Tensor]:
        """Hand over, for `save_for_backward`, the tensors that every backward pass will need."""
        lent = {n: self.held.pop(n) for n in self.lasting(self.held)}
        self._lent = [(n, len(x.z), len(x.carried), x.effects) for n, x in lent.items()]
        return [tensor for checkpoint in lent.values() for tensor in checkpoint.state]

    def reclaim(self, saved: Sequence[Tensor]) -> Checkpoints:
        """The checkpoints that one backward pass starts with, given the tensors from `lend`."""
        tensors = iter(saved)
        held, self.held = self.held, {}
        for n, z, carried, effects in self._lent:
            held[n] = Checkpoint(list(islice(tensors, z)), list(islice(tensors, carried)), effects)
        return held

    def lasting(self, held: Checkpoints) -> list[int]:
        """The positions of those checkpoints that a further backward pass needs."""
        return list(held)

    def _count(self, checkpoints: int, like: Checkpoint) -> None:
        """Note that this many checkpoints are stored at once."""
        self._checkpoint_bytes = max(self._checkpoint_bytes, sum(x.nbytes for x in like.state))
        self._peak_bytes = max(self._peak_bytes, checkpoints * self._checkpoint_bytes)
        self._stats.checkpoint_bytes = self._peak_bytes


class StoreAll(Store):
    """Stores the input of every step."""

    def add(self, n: int, checkpoint: Checkpoint) -> None:
        self.held[n] = checkpoint
        self._peak_bytes += sum(member.nbytes for member in checkpoint.state)
        self._stats.checkpoint_bytes = self._peak_bytes

    def rewind(self, tape: Tape) -> Rewinding:
        del tape.checkpoints[tape.steps]
        for n in reversed(range(tape.steps)):
            yield n, tape.checkpoints.pop(n), 1.0


class StoreSome(Store):
    """Stores at most `slots` step inputs, besides that of the step being worked on."""

    def __init__(self, stats: Stats, slots: int, steps: int | None) -> None:
        super().__init__(stats)
        self._slots = slots
        self._placement = Online(slots) if steps is None else Offline(steps, slots)

    def add(self, n: int, checkpoint: Checkpoint) -> None:
        # The newest input belongs to the step being worked on. It needs a slot once another comes.
        if n and (dropped := self._placement.admit(n - 1)) is not None:
            del self.held[dropped]
        self.held[n] = checkpoint
        self._count(min(len(self.held), self._slots), checkpoint)

    def stored(self, steps: int) -> list[int]:
        """The positions that take a slot, once the forward pass has ended after `steps` steps."""
        return [n for n in self.held if n < steps - 1]

    def shrink(self, slots: int, steps: int) -> None:
        stored = self.stored(steps)
        for n in set(stored) - set(thinned(stored, steps, slots)):
            del self.held[n]
        self._slots = slots

    def rewind(self, tape: Tape) -> Rewinding:
        held, steps = tape.checkpoints, tape.steps
        del held[steps]
        if steps - 1 in held:
            steps -= 1
            yield steps, held.pop(steps), 1.0
        for start, stops in reversal(list(held), steps, self._slots):
            n = start
            for stop in stops:
                self._count(len(held), held[n])
                held[stop], n = tape.advance(held[n], n, stop), stop
            # Kernels that are not deterministic make a recomputed state drift like a random walk.
            yield n, held.pop(n), math.sqrt(n + 2)

    def lasting(self, held: Checkpoints) -> list[int]:
        # Only z0 and the result. If a retained graph pinned the others, memory would double when
        # the first backward pass fills the slots anew. A second pass starts again from z0.
        return [0, max(held)]
