"""Storing the input of each step in the forward pass, and giving it back in the backward pass.

`StoreAll` is the default. `StoreSome` stores a few inputs and recomputes the others. A third store
is in `reversible.py`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from aca._adjoint.offload import OffloadedCheckpoints
from aca._adjoint.schedules import Offline, Online, reversal, thinned
from aca._adjoint.tape import Checkpoint, Checkpoints, Rewinding, Tape
from aca._field.side_effects import Snapshot
from aca._stats import Stats
from aca._stepping.scalar import Attempt
from aca._torch.autograd import saved_tensor_hooks_active
from aca._torch.saved import active_hooks
from aca.solvers.algebra import State


class Store(ABC):
    """Is offered every checkpoint of the forward pass, and gives each back in reverse order.

    To add a store, write `add` and `rewind` in a subclass, and return an instance from
    `MemoryPlan.open_store` in `plan.py`. (A budget and the checked graph choose their own.) A store
    serves one solve, which calls it in this order:

    1. `add(n, checkpoint)` for each accepted step n = 0, 1, ..., inside `with store` and without
       grad. (The scalar loop calls `add_step`, which passes the call on.) Put the checkpoints that
       you store into `held[n]`. You may drop any of them later, except `held[0]`.
    2. `finish(steps, result)`, after the last step. `held` must then have the start at 0 and the
       result at `steps`. Any of the checkpoints between may be missing.
    3. `lend()`, when the results are joined to the caller's graph. It moves the start to autograd.
    4. `reclaim(saved, is_retained)`, at the start of each backward pass. It hands over all the
       checkpoints. For a further pass it holds on to those that `lasting` names.
    5. `rewind(tape)`, with those checkpoints in `tape.checkpoints`. It yields
       `(n, checkpoint, slack)` for every step, from n = `tape.steps - 1` down to 0. A pass under
       `create_graph` takes the steps forwards, and rewinds only to check adaptive ones.

    In either pass, call `count` whenever more checkpoints are stored than before.

    A backward pass may rewind more than once, each time with a tape of its own, and a retained
    graph has several backward passes. So `rewind` must not use up anything but `tape.checkpoints`.
    """

    def __init__(self, stats: Stats) -> None:
        self.held: Checkpoints = {}
        """The stored checkpoints, by step number."""
        if saved_tensor_hooks_active() and (hooks := active_hooks()):
            self.held = OffloadedCheckpoints(hooks)
        self._stats = stats
        self._checkpoint_bytes = 0
        self._peak_bytes = 0

    def __enter__(self) -> Store:
        """The forward pass runs inside this context."""
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.held.clear()  # a traceback would keep the checkpoints alive

    @abstractmethod
    def add(self, n: int, checkpoint: Checkpoint) -> None:
        """Store the input of step n, or pass it over. Never write into its tensors."""

    def add_step(self, n: int, checkpoint: Checkpoint, attempt: Attempt, effects: Snapshot) -> None:
        """`add`, for a store that needs more of the step. `effects` precede `Stepper.step`."""
        self.add(n, checkpoint)

    @abstractmethod
    def rewind(self, tape: Tape) -> Rewinding:
        """Yield each step's number, checkpoint and slack, from the last step to the first.

        Pop each checkpoint from `tape.checkpoints`, so that it is freed once its step is done.
        The entry at `tape.steps` is the solve's result, which the tape has read already: delete it.
        `tape.advance` recomputes a missing checkpoint from an earlier one.

        The sweep checks that each recomputed step ends at the input of the next. The slack
        multiplies the miss that it allows. Give 1 if both ends of the step were stored, √(n + 2) if
        either was recomputed, since rounding may then differ, and inf for no check.
        """

    def finish(self, steps: int, result: State) -> None:
        """Store the last step's result, to check that step's replay against."""
        self.held[steps] = Checkpoint(result, [], self.held[0].effects)

    def lasting(self, held: Checkpoints) -> list[int]:
        """The step numbers of those checkpoints that a further backward pass needs.

        They must include the start and the result.
        """
        return list(held)

    def only_lasting(self, held: Checkpoints) -> Checkpoints:
        """A copy of `held`, without the checkpoints that a further pass can do without."""
        lasting = held.copy()
        for n in set(held).difference(self.lasting(held)):
            del lasting[n]
        return lasting

    def lend(self) -> list[Tensor]:
        """Hand over the start, for `save_for_backward`, which notices if it is written into."""
        if isinstance(self.held, OffloadedCheckpoints):
            self.held.stop_packing()
        start = self.held[0]
        self._members = len(start.z)
        self.held[0] = start._replace(z=[], carried=[])
        return start.state

    def reclaim(self, saved: Callable[[], Sequence[Tensor]], is_retained: bool) -> Checkpoints:
        """The checkpoints that one backward pass starts with. `saved` fetches what was lent."""
        checkpoints = self.held
        self.held = self.only_lasting(checkpoints) if is_retained else {}
        effects = checkpoints[0].effects

        def start() -> Checkpoint:
            tensors = list(saved())
            return Checkpoint(tensors[: self._members], tensors[self._members :], effects)

        if isinstance(checkpoints, OffloadedCheckpoints):
            checkpoints.begin_pass(start)
        else:
            checkpoints[0] = start()
        return checkpoints

    def count(self, checkpoints: int, like: Checkpoint) -> None:
        """Note in the stats that this many checkpoints, of the size of `like`, are stored now."""
        self._checkpoint_bytes = max(self._checkpoint_bytes, sum(x.nbytes for x in like.state))
        self._peak_bytes = max(self._peak_bytes, checkpoints * self._checkpoint_bytes)
        self._stats.checkpoint_bytes = self._peak_bytes


class StoreAll(Store):
    """Stores the input of every step."""

    def add(self, n: int, checkpoint: Checkpoint) -> None:
        self.held[n] = checkpoint
        for member in checkpoint.state:
            self._peak_bytes += member.nbytes
        self._stats.checkpoint_bytes = self._peak_bytes

    def rewind(self, tape: Tape) -> Rewinding:
        del tape.checkpoints[tape.steps]
        for n in reversed(range(tape.steps)):
            yield n, tape.checkpoints.pop(n), 1.0


class StoreSome(Store):
    """Stores at most `slots` step inputs, besides that of the step being worked on.

    `steps` is the number of steps to come, if that is known.
    """

    def __init__(self, stats: Stats, slots: int, steps: int | None) -> None:
        super().__init__(stats)
        self._slots = slots
        self._placement = Online(slots) if steps is None else Offline(steps, slots)

    def add(self, n: int, checkpoint: Checkpoint) -> None:
        # The newest input belongs to the step being worked on. It needs a slot once another comes.
        if n > 0:
            dropped = self._placement.admit(n - 1)
            if dropped is not None:
                del self.held[dropped]
        self.held[n] = checkpoint
        self.count(min(len(self.held), self._slots), checkpoint)

    def stored(self, steps: int) -> list[int]:
        """The positions that take a slot, once the forward pass has ended after `steps` steps."""
        return [n for n in self.held if n < steps - 1]

    def shrink(self, slots: int, steps: int) -> None:
        """Drop the checkpoints that do not fit into `slots`, once the forward pass has ended."""
        stored = self.stored(steps)
        for n in set(stored) - set(thinned(stored, steps, slots)):
            del self.held[n]
        self._slots = slots

    def rewind(self, tape: Tape) -> Rewinding:
        held = tape.checkpoints
        steps = tape.steps
        del held[steps]
        if steps - 1 in held:
            steps -= 1
            yield steps, held.pop(steps), 1.0
        for start, stops in reversal(list(held), steps, self._slots):
            n = start
            for stop in stops:
                self.count(len(held), held[n])
                held[stop] = tape.advance(held[n], n, stop)
                n = stop
            # Kernels that are not deterministic make a recomputed state drift like a random walk.
            yield n, held.pop(n), math.sqrt(n + 2)

    def lasting(self, held: Checkpoints) -> list[int]:
        # Only z0 and the result. If a retained graph pinned the others, memory would double when
        # the first backward pass fills the slots anew. A second pass starts again from z0.
        return [0, max(held)]
