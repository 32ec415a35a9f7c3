"""What the forward pass leaves for the backward pass, and taking a step again from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from aca._problem.timeline import Timeline
from aca._replay.effects import Snapshot
from aca._replay.recorder import Recording
from aca._replay.replayer import Replayer
from aca.solvers.combine import State, VectorField
from aca.solvers.stepper import Interval, RungeKutta, Step


class Checkpoint(NamedTuple):
    state: State
    """A step's input: the members of z, then those of the velocity if the stepper carries one."""
    effects: Snapshot
    """From before the step's first stage."""


@dataclass(frozen=True)
class Tape:
    recording: Recording
    """Its last tensor is the timeline's shift, if there is one."""
    timeline: Timeline
    stepper: RungeKutta
    times: list[float]
    reopenings: dict[int, Snapshot]
    """The effects before a step's first stage, where the previous step did not leave it so."""
    resumptions: dict[int, Snapshot]
    """The effects before its other stages, where the first did not leave it so: after a rejection."""
    output_count: int
    piece_count: int

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def members(self) -> int:
        return len(self.recording.field.layout.shapes)


class Retrace:
    """Takes the steps of a tape again."""

    def __init__(self, tape: Tape, replayer: Replayer) -> None:
        self.tape = tape
        self.replayer = replayer
        self.stepper = tape.stepper
        self.members = tape.members
        self.timeline = tape.timeline
        if tape.timeline.shift is not None:
            self.timeline = replace(tape.timeline, shift=replayer.targets[-1])

    def interval(self, n: int) -> Interval:
        return self.timeline.interval(self.tape.times[n], self.tape.times[n + 1])

    def step(self, field: VectorField, n: int, state: State) -> Step:
        """Take step n, in a effects that is as it was before the step's first stage."""
        interval, z = self.interval(n), state[: self.members]
        slope = state[self.members :] or field(interval.first, z)
        if n in self.tape.resumptions:
            self.replayer.effects.restore(self.tape.resumptions[n])
        return self.stepper.advance(field, interval, z, slope)

    def next_state(self, n: int, step: Step) -> State:
        """The input of step n + 1."""
        carries = self.stepper.carries_state and not self.timeline.jumps_at(self.tape.times[n + 1])
        return [*step.z1, *(self.stepper.carry(step) or ())] if carries else step.z1

    def next_world(self, n: int) -> Snapshot:
        """The effects before step n + 1. Call it straight after taking step n."""
        return self.tape.reopenings.get(n + 1) or self.replayer.effects.snapshot()

    @torch.no_grad()
    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        """The checkpoint of step `stop`, from that of step `start`."""
        state, effects = checkpoint
        for n in range(start, stop):
            self.replayer.effects.restore(effects)
            state = self.next_state(n, self.step(self.replayer.values, n, state))
            effects = self.next_world(n)
        return Checkpoint(state, effects)
