"""What the forward pass leaves for the backward pass, and taking a step again from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from aca._clock import Clock
from aca._readout import read_piece, read_samples
from aca._replay.recorder import Recording
from aca._replay.replayer import Cotangents, Replayer
from aca._replay.world import Snapshot
from aca.solvers.linear import State, VectorField
from aca.solvers.stepper import Interval, RungeKutta, Step


class Checkpoint(NamedTuple):
    state: State
    """A step's input: the members of z, then those of the velocity if the stepper carries one."""
    world: Snapshot
    """From before the step's first stage."""


@dataclass(frozen=True)
class Tape:
    recording: Recording
    """Its last tensor is the clock's shift, if there is one."""
    clock: Clock
    stepper: RungeKutta
    times: list[float]
    reopenings: dict[int, Snapshot]
    """The world before a step's first stage, where the previous step did not leave it so."""
    resumptions: dict[int, Snapshot]
    """The world before its other stages, where the first did not leave it so: after a rejection."""
    sample_count: int
    piece_count: int

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def members(self) -> int:
        return len(self.recording.field.layout.shapes)


class Seeds(NamedTuple):
    """The cotangents of a trajectory's values and pieces."""

    values: Cotangents
    pieces: Cotangents


class Retrace:
    """Takes the steps of a tape again."""

    def __init__(self, tape: Tape, replayer: Replayer, seeds: Seeds) -> None:
        self.tape = tape
        self.replayer = replayer
        self.stepper = tape.stepper
        self.members = tape.members
        self.clock = tape.clock
        if tape.clock.shift is not None:
            self.clock = replace(tape.clock, shift=replayer.targets[-1])
        self.seeds = seeds
        self._reads_samples = self.clock.samples is not None and _any(seeds.values)

    @property
    def final_cotangent(self) -> Cotangents:
        return self.seeds.values if self.clock.samples is None else [None] * self.members

    def interval(self, n: int) -> Interval:
        return self.clock.interval(self.tape.times[n], self.tape.times[n + 1])

    def step(self, field: VectorField, n: int, state: State) -> Step:
        """Take step n, in a world that is as it was before the step's first stage."""
        interval, z = self.interval(n), state[: self.members]
        slope = state[self.members :] or field(interval.first, z)
        if n in self.tape.resumptions:
            self.replayer.world.restore(self.tape.resumptions[n])
        return self.stepper.advance(field, interval, z, slope)

    def next_state(self, n: int, step: Step) -> State:
        """The input of step n + 1."""
        carries = self.stepper.carries_state and not self.clock.jumps_at(self.tape.times[n + 1])
        return [*step.z1, *(self.stepper.carry(step) or ())] if carries else step.z1

    def next_world(self, n: int) -> Snapshot:
        """The world before step n + 1. Call it straight after taking step n."""
        return self.tape.reopenings.get(n + 1) or self.replayer.world.snapshot()

    @torch.no_grad()
    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        """The checkpoint of step `stop`, from that of step `start`."""
        state, world = checkpoint
        for n in range(start, stop):
            self.replayer.world.restore(world)
            state = self.next_state(n, self.step(self.replayer.values, n, state))
            world = self.next_world(n)
        return Checkpoint(state, world)

    def is_read(self, n: int) -> bool:
        """Whether anything read from step n has a cotangent."""
        return bool(self.sample_rows(n)) or self.piece_row(n) is not None

    def sample_rows(self, n: int) -> range:
        """The outputs that fall in step n, if they have a cotangent."""
        if not self._reads_samples:
            return range(0)
        times, until = self.tape.times, self.clock.samples_until
        return range(until(times[n]) if n else 0, min(until(times[n + 1]), self.tape.sample_count))

    def piece_row(self, n: int) -> int | None:
        row = n - (self.tape.steps - self.tape.piece_count)
        return row if row >= 0 and _any(self.seeds.pieces) else None

    def readings(self, field: VectorField, n: int, step: Step) -> tuple[State, Cotangents]:
        """What the forward pass read from step n, and the cotangents of that."""
        results: State = []
        cotangents: Cotangents = []
        if (row := self.piece_row(n)) is not None:
            results += read_piece(self.stepper, field, step)
            cotangents += _rows(self.seeds.pieces, row, row + 1)
        if (rows := self.sample_rows(n)) and self.clock.samples is not None:
            ends = (self.tape.times[n], self.tape.times[n + 1])
            samples = self.clock.samples[rows.start : rows.stop]
            results += read_samples(self.stepper, field, self.clock, step, ends, samples)
            cotangents += _rows(self.seeds.values, rows.start, rows.stop)
        return results, cotangents


def _any(cotangents: Cotangents) -> bool:
    return any(cotangent is not None for cotangent in cotangents)


def _rows(cotangents: Cotangents, start: int, stop: int) -> Cotangents:
    return [None if cotangent is None else cotangent[start:stop] for cotangent in cotangents]
