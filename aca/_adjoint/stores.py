"""Where a step's input comes from in the backward pass: kept, recomputed, or inverted."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._adjoint.schedules import Placement, reversal, thinned
from aca._adjoint.tape import Checkpoint, Retrace
from aca._errors import ReplayError
from aca._forward.loop import Accepted
from aca._problem.timeline import Timeline
from aca._replay.effects import Snapshot
from aca._stats import Stats
from aca.solvers.combine import State
from aca.solvers.stepper import Leapfrog, Step

Checkpoints = dict[int, Checkpoint]
"""By step number. The entry after the last step holds the result, for the check."""

Advance = Callable[[Checkpoint, int, int], Checkpoint]
"""From the checkpoint of one step to that of a later one."""


class StepInput(NamedTuple):
    n: int
    checkpoint: Checkpoint
    slack: float = 1.0
    """How much further than a recorded one this step may miss its end, by rounding alone."""


class Store(ABC):
    def __init__(self, stats: Stats) -> None:
        self.held: Checkpoints = {}
        self._stats = stats
        self._lent: list[tuple[int, int, Snapshot]] = []
        self._checkpoint_bytes = 0

    @abstractmethod
    def add(self, n: int, checkpoint: Checkpoint, accepted: Accepted) -> None:
        """Offered the input of each step of the forward pass."""

    @abstractmethod
    def rewind(self, held: Checkpoints, retrace: Retrace, advance: Advance) -> Iterator[StepInput]:
        """Each step's input, from the last step to the first. It uses up `held`."""

    def finish(self, steps: int, result: State) -> None:
        self.held[steps] = Checkpoint(result, self.held[0].effects)

    def lend(self) -> list[Tensor]:
        """Hand over, for `save_for_backward`, what every backward pass will need."""
        lent = {n: self.held.pop(n) for n in self._lasting()}
        self._lent = [(n, len(state), effects) for n, (state, effects) in lent.items()]
        return [tensor for checkpoint in lent.values() for tensor in checkpoint.state]

    def reclaim(self, saved: Sequence[Tensor]) -> Checkpoints:
        """All that one backward pass starts with."""
        tensors = iter(saved)
        held, self.held = self.held, {}
        held.update({n: Checkpoint(list(islice(tensors, size)), w) for n, size, w in self._lent})
        return held

    def _lasting(self) -> list[int]:
        return list(self.held)

    def _count(self, checkpoints: int, like: Checkpoint) -> None:
        """Note that this many checkpoints are stored at once."""
        self._checkpoint_bytes = max(self._checkpoint_bytes, sum(x.nbytes for x in like.state))
        most = max(self._stats.checkpoint_bytes, checkpoints * self._checkpoint_bytes)
        self._stats.checkpoint_bytes = most


class KeepAll(Store):
    def add(self, n: int, checkpoint: Checkpoint, accepted: Accepted) -> None:
        self.held[n] = checkpoint
        self._stats.checkpoint_bytes += sum(member.nbytes for member in checkpoint.state)

    def rewind(self, held: Checkpoints, retrace: Retrace, advance: Advance) -> Iterator[StepInput]:
        del held[retrace.tape.steps]
        for n in reversed(range(retrace.tape.steps)):
            yield StepInput(n, held.pop(n))


class KeepSome(Store):
    """At most `slots` step inputs, besides that of the step being worked on."""

    def __init__(self, stats: Stats, slots: int, placement: Placement) -> None:
        super().__init__(stats)
        self._slots = slots
        self._placement = placement

    def add(self, n: int, checkpoint: Checkpoint, accepted: Accepted) -> None:
        # The newest input is the last step's until another comes, and only then needs a slot.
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

    def rewind(self, held: Checkpoints, retrace: Retrace, advance: Advance) -> Iterator[StepInput]:
        steps = retrace.tape.steps
        del held[steps]
        if steps - 1 in held:
            steps -= 1
            yield StepInput(steps, held.pop(steps))
        for start, stops in reversal(list(held), steps, self._slots):
            n = start
            for stop in stops:
                self._count(len(held), held[n])
                held[stop], n = advance(held[n], n, stop), stop
            # Kernels that are not deterministic make a recomputed state drift like a random walk.
            yield StepInput(n, held.pop(n), math.sqrt(n + 2))

    def _lasting(self) -> list[int]:
        # The rest are used up by the first backward pass, so that a retained graph does not pin
        # them while that pass fills the slots anew. A second pass starts from z0.
        return [0, max(self.held)]


class Invert(Store):
    """Works each input out from the step's result. It keeps only the states around restarts.

    The velocity restarts at t0 and after each jump. An entry holds z and the velocity that arrives
    there, if any, and then the velocity that leaves, if any.
    """

    def __init__(self, stats: Stats, stepper: Leapfrog, timeline: Timeline) -> None:
        super().__init__(stats)
        self._stepper, self._timeline = stepper, timeline
        self._effects: list[Snapshot] = []
        self._latest: Step | None = None

    def add(self, n: int, checkpoint: Checkpoint, accepted: Accepted) -> None:
        self._effects.append(accepted.attempt.snapshot)
        if n == 0 or self._timeline.jumps_at(accepted.t0):
            state = [*checkpoint.state, *self._arriving(), *accepted.step.stages[0]]
            self.held[n] = Checkpoint(state, checkpoint.effects)
            self._count(len(self.held), self.held[n])
        self._latest = accepted.step

    def finish(self, steps: int, result: State) -> None:
        super().finish(steps, [*result, *self._arriving()])
        self._latest = None

    def rewind(self, held: Checkpoints, retrace: Retrace, advance: Advance) -> Iterator[StepInput]:
        members, drift = retrace.members, _Drift(retrace)
        state = held.pop(retrace.tape.steps).state
        for n in reversed(range(retrace.tape.steps)):
            drift.observe(state[:members])
            retrace.replayer.effects.restore(self._effects[n])
            with torch.no_grad():
                z, v = self._stepper.invert(
                    retrace.replayer.values, retrace.interval(n), state[:members], state[members:]
                )
            if n not in held:
                state = [*z, *v]
                yield StepInput(n, Checkpoint(state, self._effects[n]), math.inf)
                continue
            kept, effects = held.pop(n)
            drift.check(n, z, v, kept[:members], kept[-members:])
            state = kept[: 2 * members]
            yield StepInput(n, Checkpoint(kept[:members], effects), math.inf)

    def _arriving(self) -> State:
        return [] if self._latest is None else self._stepper.carry(self._latest)


class _Drift:
    """Compares an inverted state with the recorded one, which vouches for all the steps between."""

    def __init__(self, retrace: Retrace) -> None:
        self._tape = retrace.tape
        self._largest: Tensor | None = None
        self._began_finite: Tensor | None = None

    def observe(self, z: State) -> None:
        size = _norms(z)
        if self._largest is None:
            self._began_finite = size.isfinite().all()
        self._largest = size if self._largest is None else torch.maximum(self._largest, size)

    def check(self, n: int, z: State, v: State, true_z: State, true_v: State) -> None:
        largest, self._largest = self._largest, None
        if largest is None or largest.is_meta or not self._began_finite:
            return  # NaN from the forward pass flows on into the gradient
        precision, h = self._tape.recording.precision, self._tape.times[n + 1] - self._tape.times[n]
        miss = _norms([a - b for a, b in zip(z, true_z, strict=True)])
        miss += abs(h) * _norms([a - b for a, b in zip(v, true_v, strict=True)])
        # Judged by the start, so that growth cannot hide a miss. The second term is the rounding
        # of the way there and back, which is all that a start at zero can be judged by.
        start = vector_norm(_norms(true_z)) + abs(h) * vector_norm(_norms(true_v))
        rounding = min(4 * self._tape.steps * precision.low_eps, precision.allowance)
        allowed = precision.allowance * start + rounding * largest
        if not bool(((miss <= allowed) & miss.isfinite()).all()):
            raise ReplayError(
                f"Inverting the steps back to step {n} (t={self._tape.times[n]:.6g}) missed the "
                f"state there by {float(miss.max()):.3g}, so the gradient would be wrong. "
                "Inversion drifts on dissipative problems; it also fails if func or its tensors "
                'changed after the forward pass. Use gradient="aca" with checkpoints, or float64.'
            )


def _norms(z: State) -> Tensor:
    return torch.stack([vector_norm(member.detach()) for member in z])
