"""Differentiating one recorded step as adaptive substeps, under the error of the gradient.

The cotangent, pulled back through a step's embedded error estimate, gives the local error of both
the state's cotangent and the gradients of the field's tensors.
"""

from __future__ import annotations

from bisect import bisect_right
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from aca._adjoint.cotangents import add, negated, rows_of, weighted_rows
from aca._adjoint.error_size import ErrorScale, Explained, Pulled, lasting_error
from aca._adjoint.screen import frozen_norms, norm_or_zero
from aca._adjoint.tape import StepInput, Tape
from aca._forward.danger import joint_norm
from aca._forward.dense import Dense, time_tensor
from aca._forward.outputs import interpolant_stages, read_outputs, read_piece
from aca._replay.replayer import Cotangents, accumulate, filled, fresh_leaves
from aca.solvers.combine import Scalar, State
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.stepper import Step, Transform, VectorField
from aca.solvers.tolerance import blend


class Trial(NamedTuple):
    """The pullback of one substep, not yet added to the totals."""

    cotangent: Cotangents
    gradients: Cotangents
    """One for each of the replayer's totals."""
    error: float
    """The largest relative error among both."""


class Substeps:
    """Differentiates parts of one recorded step. `floor` is the cotangent's negligible size."""

    def __init__(self, tape: Tape, field: VectorField, step_input: StepInput, floor: float) -> None:
        self._tape, self._field, self._floor = tape, field, floor
        self._n, self._checkpoint, self._result, _ = step_input
        self.start, self.end = tape.log.ends(self._n)
        self._times, self._weights = tape.outputs.inside(self._n)
        self._original: tuple[Step, list[State]] | None = None
        self._damping = tape.stepper.damping
        has_shift = tape.timeline.shift is not None
        self._scale = ErrorScale(tape.replayer, self._checkpoint.z, floor, has_shift)

    def total_cotangent(self, cotangent: Cotangents) -> Cotangents:
        """One cotangent to stand for that of the step's result and those of all its outputs."""
        return self._with_outputs(cotangent, self.start, self.end)

    def attempt(
        self, t0: float, t1: float, cotangent: Cotangents, linearised: Explained | None = None
    ) -> Trial:
        """Pull back from `t1` to `t0`, and estimate the error of doing so.

        With `linearised`, every stage sees the state at the step's start, so that the state crosses
        no kink of a ReLU, and only the error beyond what is explained counts.
        """
        tape, z, total = self._tape, self._state_at(t0), self._with_outputs(cotangent, t0, t1)
        self._restore_effects(t0)
        found = None
        if tape.examiner and not (linearised or self._times[self._rows(t0, t1)]):
            found = tape.examiner.pull_substep(tape.timeline.interval(t0, t1), z, cotangent)
        field = pinned(self._field, self._checkpoint.z) if linearised else self._field
        pulled, *errors = found or self._pull(field, t0, t1, fresh_leaves(z), cotangent, total)
        sizes = [self._scale.relative(e, total, pulled, linearised or Explained()) for e in errors]
        return Trial(*pulled, blend([size.item() for size in sizes]))

    def _pull(
        self,
        field: VectorField,
        t0: float,
        t1: float,
        z: State,
        cotangent: Cotangents,
        total: Cotangents,
    ) -> list[Pulled]:
        """The substep's pullback, and then those of `total` through its error estimates."""
        tape, stepper, rows = self._tape, self._tape.stepper, self._rows(t0, t1)
        with torch.enable_grad():
            interval = tape.timeline.interval(t0, t1)
            carry = stepper.start(field, interval.first, z)
            step = stepper.step(field, interval, z, carry)
            slope = carry.slope if self._damping else []
            del carry
            errors, results, weights = stepper.errors(field, step), step.z1, cotangent
            if times := self._times[rows]:
                results = results + read_outputs(
                    stepper, field, tape.timeline, step, (t0, t1), times
                )
                weights = weights + rows_of(self._weights, rows)
        step.stages = []  # frees those that the graph does not need
        replayer, n = tape.replayer, self._n
        of_errors = [Pulled(*replayer.pull_apart(e, total, z, n, retain=True)) for e in errors]
        del errors
        if self._damping is not None:
            of_errors = [
                lasting_error(replayer, self._damping, step, slope, z, n, e) for e in of_errors
            ]
        del step, slope
        return [Pulled(*replayer.pull_apart(results, weights, z, n)), *of_errors]

    def unless_negligible(self, cotangent: Cotangents) -> Cotangents:
        """Zeros in place of a cotangent that has died out, so that the substeps may grow again."""
        keeps = norm_or_zero(cotangent, self._result[0]) >= self._floor
        return [None if part is None else part * keeps for part in cotangent]

    def frozen_error(self, cotangent: Cotangents, least_size: float) -> tuple[float, float]:
        """The cotangent's relative error with the Jacobian frozen, and h·ρ for that error's mode.

        This takes the step on the linear equation λ' = Jᵀλ. It is cheaper than `attempt`, and does
        not mistake the kinks of a ReLU for a mode that the step cannot follow.
        """
        tape, point = self._tape, fresh_leaves(self._checkpoint.z)
        interval = tape.log.timeline.interval(self.start, self.end)
        v = filled(self.total_cotangent(cotangent), point)
        self._restore_effects(self.start)
        norms = tape.examiner.frozen_norms(interval, point, v) if tape.examiner else None
        if norms is None:
            with torch.enable_grad():
                slope = self._field(interval.first, point)
            pull = partial(tape.replayer.pull_to_inputs, slope, inputs=point)
            norms = frozen_norms(tape.stepper, interval, pull, v, joint_norm)
        size, speed, growth, *sizes = norms.tolist()
        # An estimate that has vanished shows no mode, so take the cotangent's own rate.
        quotient = growth / sizes[0] if sizes[0] > 1e-6 * size else speed / (size or 1.0)
        rate = abs(self.end - self.start) * quotient
        return blend(sizes) / max(size, least_size, 1e-300), rate

    def close(self, cotangent: Cotangents) -> Cotangents:
        """Add what the substeps have not covered to the cotangent of the step's input."""
        tape, n = self._tape, self._n
        times, weights = tape.outputs.dense_inside(n)
        if times and tape.timeline.shift is not None:
            # Dense output has given the step's ends a gradient that its stages would have offset.
            step, _ = self._original_step()
            piece = read_piece(tape.stepper, tape.replayer.values, step)
            with torch.enable_grad():
                ends = time_tensor(
                    list(map(tape.timeline.with_grad, (self.start, self.end))), step.z0[0].device
                )
                dense = Dense([self.start, self.end], ends, piece, tape.stepper.interpolant.weights)
                values = dense.at(times, time_tensor(times, ends.device))
            tape.replayer.pull(values, negated(weights), [], n)
        return add(
            cotangent,
            self._pull_slope(self.start, self._checkpoint.z, tape.outputs.deferred(n - 1)),
        )

    def open(self, cotangent: Cotangents) -> Cotangents:
        """Take back the share of this step's outputs that the next step has pulled back for it."""
        deferred = negated(self._tape.outputs.deferred(self._n))
        return add(cotangent, self._pull_slope(self.end, self._result, deferred))

    def _pull_slope(self, t: float, z: State, weights: Cotangents) -> Cotangents:
        if not weights:
            return []
        z = fresh_leaves(z)
        self._restore_effects(t)
        with torch.enable_grad():
            slope = self._tape.replayer(t, z)
        return self._tape.replayer.pull(slope, weights, z, self._n)

    def _restore_effects(self, t: float) -> None:
        """Put the field's side effects back, for evaluations that begin at `t`."""
        replayer, (z, _, effects) = self._tape.replayer, self._checkpoint
        replayer.effects.restore(effects)
        if t != self.start and replayer.effects.keeps_values:
            # A value that the field caches at the step's first evaluation must come from there.
            with torch.no_grad():
                replayer.values(self._tape.log.timeline.interval(self.start, self.end).first, z)

    def _state_at(self, t: float) -> State:
        """A substep's input, from the original interpolant. Substeps may be too unstable for it."""
        if t == self.start:
            return self._checkpoint.z
        if self._damping is not None:  # an interpolated state would excite the stiff modes
            return self._step_to(t)
        (step, stages), h = self._original_step(), self.end - self.start
        theta = np.array([(t - self.start) / h])
        weights = stage_weights(self._tape.stepper.interpolant.weights, theta, h)
        return [
            interpolate(z[None], [k[m] for k in stages], weights)[0] for m, z in enumerate(step.z0)
        ]

    @torch.no_grad()
    def _step_to(self, t: float) -> State:
        tape, field, z = self._tape, self._tape.replayer.values, self._checkpoint.z
        interval = tape.log.timeline.interval(self.start, t)
        self._restore_effects(self.start)
        return tape.stepper.step(
            field, interval, z, tape.stepper.start(field, interval.first, z)
        ).z1

    @torch.no_grad()
    def _original_step(self) -> tuple[Step, list[State]]:
        if self._original is None:
            tape, field = self._tape, self._tape.replayer.values
            step = tape.take(field, self._n, self._checkpoint.z, self._checkpoint.effects)
            self._original = step, interpolant_stages(tape.stepper, field, step)
        return self._original

    def _rows(self, t0: float, t1: float) -> slice:
        """The outputs after `t0`, up to and including `t1`."""
        sign = self._tape.timeline.direction
        first, last = (
            bisect_right(self._times, sign * t, key=lambda x: sign * x.value) for t in (t0, t1)
        )
        return slice(0 if t0 == self.start else first, len(self._times) if t1 == self.end else last)

    def _with_outputs(self, cotangent: Cotangents, t0: float, t1: float) -> Cotangents:
        # The shares differ, or the cotangents of a difference of two outputs would cancel.
        rows = self._rows(t0, t1)
        if not (
            shares := [[0.5 + 0.5 * (time.value - t0) / (t1 - t0)] for time in self._times[rows]]
        ):
            return cotangent
        summed = weighted_rows(torch.tensor(shares, device="cpu"), rows_of(self._weights, rows))
        return add(cotangent, rows_of(summed, 0))


def pinned(field: VectorField, at: State) -> VectorField:
    def evaluate(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return field(
            t, [x - x.detach() + x0.detach() for x, x0 in zip(z, at, strict=True)], transform
        )

    return evaluate


def commit(gradients: Cotangents, totals: Cotangents) -> None:
    for i, part in enumerate(gradients):
        totals[i] = accumulate(totals[i], part, in_place=False)
