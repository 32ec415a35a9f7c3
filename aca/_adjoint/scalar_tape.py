"""Taking the scalar loop's recorded steps again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np
from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents, add
from aca._adjoint.tape import Tape, TapeInputs
from aca._adjoint.tape_log import ScalarLog
from aca._field.replayer import Cotangents, Pulled
from aca._field.side_effects_effects import Snapshot
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.order import Array
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField


class ScalarTape(Tape):
    """The steps of the scalar loop."""

    log: ScalarLog

    def __init__(self, log: ScalarLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        cotangents, readings, *_ = inputs
        members = len(self.checkpoints[0].z)
        outputs = OutputCotangents(log, cotangents[:members], cotangents[members:], readings)
        self.outputs, self.last_cotangent = outputs, outputs.of_last_state
        self.stepper, self.timeline = log.stepper, log.timeline
        if self.timeline.shift is not None:
            self.timeline = replace(self.timeline, shift=self.replayer.targets[-1])

    def lengths(self, n: int) -> Array:
        return np.array([abs(self.times[n + 1] - self.times[n])])

    def is_read(self, n: int) -> bool:
        return self.outputs.touches(n)

    def readings(self, field: VectorField, n: int, step: Step) -> tuple[State, Cotangents]:
        return self.outputs.read_again(self.reading(field, n), self.timeline, n, step)

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> tuple[State, Cotangents]:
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

    def pull_substep(
        self, interval: Interval, z: Callable[[], State], cotangent: State
    ) -> tuple[Pulled, Tensor] | None:
        """The pullback of a step over any interval, and its error norms, if that is compiled."""
        return None

    def interval(self, n: int) -> Interval:
        return self.timeline.interval(*self.log.ends(n))

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Step:
        stepper = stepper or self.stepper
        interval, members = self.interval(n), len(self.replayer.field.layout.shapes)
        z, carried = state[:members], state[members:]
        self.replayer.effects.restore(effects)
        carry = Carry(state=carried) if carried else stepper.start(field, interval.first, z)
        return stepper.step(field, interval, z, carry, self._resume(n))

    def _carried(self, n: int, step: Step) -> State:
        carry = self.stepper.next_carry(step) if self.log.hands_on(n) else None
        return carry.state if carry else []
