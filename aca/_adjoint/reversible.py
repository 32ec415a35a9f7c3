"""A store that works each step's input out from its result, for methods that can be inverted."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._adjoint.scalar_tape import ScalarTape
from aca._adjoint.stores import Store
from aca._adjoint.tape import Checkpoint, Rewinding, Tape
from aca._errors import ReplayError
from aca._field.side_effects import Snapshot
from aca._stats import Stats
from aca._stepping.scalar import Attempt
from aca.solvers.algebra import State
from aca.solvers.stepper import Invertible, Step, Stepper


class Invert(Store):
    """Stores only the result, and the points where the velocity restarts: t0 and each jump.

    An entry's `carried` holds the velocity that arrives there, if any, and then the velocity that
    leaves, if any.
    """

    def __init__(self, stats: Stats, stepper: Stepper) -> None:
        super().__init__(stats)
        assert isinstance(stepper, Invertible)  # the options have checked this
        self._stepper = stepper
        self._effects: list[Snapshot] = []
        self._latest: Step | None = None

    def add(self, n: int, checkpoint: Checkpoint) -> None:
        self.held[n] = checkpoint
        self.count(len(self.held), checkpoint)

    def add_step(self, n: int, checkpoint: Checkpoint, attempt: Attempt, effects: Snapshot) -> None:
        self._effects.append(effects)
        if not checkpoint.carried:
            self.add(n, checkpoint._replace(carried=self._arriving() + attempt.carry.slope))
        self._latest = attempt.step

    def finish(self, steps: int, result: State) -> None:
        self.held[steps] = Checkpoint(result, self._arriving(), self.held[0].effects)
        self._latest = None

    def rewind(self, tape: Tape) -> Rewinding:
        assert isinstance(tape, ScalarTape)
        drift = _Drift(tape)
        z, v, _ = tape.checkpoints.pop(tape.log.steps)
        for n in reversed(range(tape.log.steps)):
            drift.observe(z)
            tape.replayer.effects.restore(self._effects[n])
            with torch.no_grad():
                z, v = self._stepper.invert(tape.replayer.values, tape.interval(n), z, v)
            if n not in tape.checkpoints:
                yield n, Checkpoint(z, v, self._effects[n]), math.inf
                continue
            stored = tape.checkpoints.pop(n)
            members = len(z)
            drift.check(n, z, v, true_z=stored.z, true_v=stored.carried[-members:])
            z = stored.z
            v = stored.carried[:members]
            yield n, stored._replace(carried=[]), math.inf

    def _arriving(self) -> State:
        """The velocity at the end of the latest step, or nothing before the first."""
        if self._latest is None:
            return []
        carry = self._stepper.next_carry(self._latest)
        return [] if carry is None else carry.state


class _Drift:
    """Compares an inverted state with the stored one. If they agree, so did the steps between."""

    def __init__(self, tape: ScalarTape) -> None:
        self._log = tape.log
        self._precision = tape.replayer.recording.precision
        self._largest: Tensor | None = None
        """The largest norm of each member since the last check."""
        self._began_finite: Tensor | None = None

    def observe(self, z: State) -> None:
        size = _norms(z)
        if self._largest is None:
            self._began_finite = size.isfinite().all()
            self._largest = size
        else:
            self._largest = torch.maximum(self._largest, size)

    def check(self, n: int, z: State, v: State, true_z: State, true_v: State) -> None:
        """Raise unless the inverted input z and velocity v of step n are near the stored ones."""
        largest = self._largest
        self._largest = None
        if largest is None or largest.is_meta or not self._began_finite:
            return  # NaN from the forward pass flows on into the gradient
        precision = self._precision
        h = self._log.times[n + 1] - self._log.times[n]
        miss = _norms([a - b for a, b in zip(z, true_z, strict=True)])
        miss += abs(h) * _norms([a - b for a, b in zip(v, true_v, strict=True)])
        # The miss is measured against the stored state, since a solution that has grown would hide
        # it. That state may be zero, so also allow for the rounding of the way there and back.
        start = vector_norm(_norms(true_z)) + abs(h) * vector_norm(_norms(true_v))
        rounding = min(4 * self._log.steps * precision.low_eps, precision.allowance)
        allowed = precision.allowance * start + rounding * largest
        if not bool(((miss <= allowed) & miss.isfinite()).all()):
            raise ReplayError(
                f"Inverting the steps back to step {n} (t={self._log.times[n]:.6g}) missed the "
                f"state there by {float(miss.max()):.3g}, so the gradient would be wrong. "
                "Inversion drifts on dissipative problems; it also fails if func or its tensors "
                'changed after the forward pass. Use gradient="aca" with checkpoints, or float64.'
            )


def _norms(z: State) -> Tensor:
    return torch.stack([vector_norm(member.detach()) for member in z])
