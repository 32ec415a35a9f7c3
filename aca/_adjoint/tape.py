"""What the forward pass leaves for the backward pass, and taking its steps again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import torch

from aca._adjoint.cotangents import OutputCotangents, add
from aca._adjoint.log import StepLog
from aca._replay.check import Check
from aca._replay.effects import Snapshot
from aca._replay.replayer import Cotangents, Replayer
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Carry, Interval, Step, Transform, VectorField

if TYPE_CHECKING:
    from aca._adjoint.stores import Store


class Checkpoint(NamedTuple):
    """All that it takes to start a step again."""

    z: State
    carried: State
    """The stepper's `Carry.state`, which most methods leave empty."""
    effects: Snapshot
    """The field's side effects before the step's first evaluation."""

    @property
    def state(self) -> State:
        return self.z + self.carried


Checkpoints = dict[int, Checkpoint]
"""By step number. The entry after the last step holds the result, to check the replay against."""


class StepInput(NamedTuple):
    n: int
    checkpoint: Checkpoint
    end: State
    """Where the step ended in the forward pass."""
    slack: float
    """By what factor rounding may make the replay miss `end` further than usual."""


@dataclass
class Tape:
    """The recorded steps during one backward pass, which uses up `checkpoints`."""

    log: StepLog
    store: Store
    checkpoints: Checkpoints
    replayer: Replayer
    outputs: OutputCotangents
    show_progress: Callable[[float], None]

    def __post_init__(self) -> None:
        self.stepper, self.timeline = self.log.stepper, self.log.timeline
        if self.timeline.shift is not None:
            self.timeline = replace(self.timeline, shift=self.replayer.targets[-1])
        self.check = Check(self.replayer.recording.precision, self.log.times)

    def rewind(self) -> Iterator[StepInput]:
        """The input of each step, from the last step to the first."""
        end = self.checkpoints[self.log.steps].z
        for n, checkpoint, slack in self.store.rewind(self):
            yield StepInput(n, checkpoint, end, slack)
            end = checkpoint.z
            self.show_progress(self.log.times[n])

    def replay(self, field: VectorField, step_input: StepInput, state: State) -> Step:
        """Take the step again from `state`, and check that it ends where it did before."""
        n, checkpoint, end, slack = step_input
        step = self.take(field, n, state, checkpoint.effects)
        self.check.compare(n, step.z0, step.z1, end, slack)
        return step

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> tuple[State, Cotangents]:
        """All that later steps and the user took from step n, and the cotangent of each."""
        field = self.reading(field, n)
        results = step.z1 + self._carried(n, step) if len(cotangent) > len(step.z1) else step.z1
        if self.timeline.shift is not None:
            readings, weights = self.outputs.read_again(field, self.timeline, n, step)
            return results + readings, cotangent + weights
        direct = self.outputs.of_step(n)
        results, weights = [*results], [*add(cotangent, direct.z1)]
        for index, weight in direct.stages.items():
            results += self.stepper.stage(field, step, index)
            weights += weight
        return (results + step.z0, weights + direct.z0) if direct.z0 else (results, weights)

    def reading(self, field: VectorField, n: int) -> VectorField:
        """`field`, for the stages that step n evaluates on demand after it has been taken."""
        if n not in self.log.before_reading:
            return field
        (gap, effects), calls = self.log.before_reading[n], count()

        def resuming(t: Scalar, z: State, transform: Transform | None = None) -> State:
            if next(calls) == gap:
                self.replayer.effects.restore(effects)
            return field(t, z, transform)

        return resuming

    def finish(self) -> None:
        self.check.finish()

    def interval(self, n: int) -> Interval:
        return self.timeline.interval(*self.log.ends(n))

    def take(self, field: VectorField, n: int, state: State, effects: Snapshot) -> Step:
        """Take step n, with the field's side effects put back as the forward pass had them."""
        interval, members = self.interval(n), len(self.replayer.field.layout.shapes)
        z, carried = state[:members], state[members:]
        self.replayer.effects.restore(effects)
        carry = Carry(state=carried) if carried else self.stepper.start(field, interval.first, z)
        if n in self.log.before_step:
            self.replayer.effects.restore(self.log.before_step[n])
        return self.stepper.step(field, interval, z, carry, self.log.choices.get(n))

    def after(self, n: int, step: Step) -> Checkpoint:
        """The checkpoint of step n + 1. Call this straight after taking step n."""
        effects = self.log.before_start.get(n + 1) or self.replayer.effects.snapshot()
        return Checkpoint(step.z1, self._carried(n, step), effects)

    @torch.no_grad()
    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        """The checkpoint of step `stop`, recomputed without a graph from that of step `start`."""
        field = self.replayer.values
        for n in range(start, stop):
            checkpoint = self.after(n, self.take(field, n, checkpoint.state, checkpoint.effects))
        return checkpoint

    def _carried(self, n: int, step: Step) -> State:
        carry = self.stepper.next_carry(step) if self.log.hands_on(n) else None
        return carry.state if carry else []
