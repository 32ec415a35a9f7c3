"""Differentiating one recorded step as adaptive substeps, under the error of the gradient.

The cotangent, pulled back through a step's embedded error estimate, gives the local error of both
the state's cotangent and the gradients of the field's tensors.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._adjoint.cotangents import add, rows_of, weighted_rows
from aca._adjoint.screen import norm_or_zero
from aca._adjoint.tape import StepInput, Tape
from aca._forward.danger import joint_norm
from aca._forward.dense import Dense, time_tensor
from aca._forward.outputs import interpolant_stages, read_outputs, read_piece
from aca._replay.replayer import Cotangents, accumulate, fresh_leaves
from aca.solvers.combine import Scalar, State
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.stepper import Damping, Step, Transform, VectorField
from aca.solvers.tolerance import blend

# Errors are relative. A value that is smaller than this share of its peers counts as that large.
_SMALL_ELEMENT = 1e-3
_SMALL_GRADIENT = 1e-2
_STABLE = 0.1  # a cotangent with a relative error below this has the right order of magnitude


class Trial(NamedTuple):
    """The pullback of one substep, not yet added to the totals."""

    cotangent: Cotangents
    gradients: Cotangents
    """One for each of the replayer's totals."""
    error: float
    """The largest relative error among both."""


class Explained(NamedTuple):
    """The error that a step's gradient may be expected to have, given the error of its state."""

    of_cotangent: float
    """Relative."""
    of_gradients: Sequence[float]
    """Absolute, for each of the field's tensors."""


class Substeps:
    """Differentiates parts of one recorded step. `floor` is the cotangent's negligible size."""

    def __init__(self, tape: Tape, field: VectorField, step_input: StepInput, floor: float) -> None:
        self._tape, self._field, self._floor = tape, field, floor
        self._n, self._checkpoint, self._result, _ = step_input
        self.start, self.end = tape.log.ends(self._n)
        self._times, self._weights = tape.outputs.inside(self._n)
        self._original: tuple[Step, list[State]] | None = None
        self.damping = cast(Damping, tape.stepper) if hasattr(tape.stepper, "damp") else None
        self._seen_sizes: list[float] = []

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
        tape, stepper = self._tape, self._tape.stepper
        field = _pinned(self._field, self._checkpoint.z) if linearised else self._field
        z, rows = fresh_leaves(self._state_at(t0)), self._rows(t0, t1)
        tape.replayer.effects.restore(self._checkpoint.effects)
        with torch.enable_grad():
            interval = tape.timeline.interval(t0, t1)
            carry = stepper.start(field, interval.first, z)
            step = stepper.step(field, interval, z, carry)
            slope = carry.slope if self.damping else []
            del carry
            errors, results, weights = stepper.errors(field, step), step.z1, cotangent
            if times := self._times[rows]:
                results = results + read_outputs(
                    stepper, field, tape.timeline, step, (t0, t1), times
                )
                weights = weights + rows_of(self._weights, rows)
        step.stages = []  # frees those that the graph does not need
        total = self._with_outputs(cotangent, t0, t1)
        of_errors = [tape.replayer.pull_apart(e, total, z, self._n, retain=True) for e in errors]
        del errors
        if self.damping is not None:
            of_errors = [self._lasting(self.damping, step, slope, *error) for error in of_errors]
        del step, slope
        pulled, gradients = tape.replayer.pull_apart(results, weights, z, self._n)
        explained = linearised or Explained(0.0, [0.0] * len(gradients))
        sizes = [
            self._relative(*of_error, total, pulled, gradients, explained) for of_error in of_errors
        ]
        return Trial(pulled, gradients, blend(sizes))

    def _lasting(
        self,
        damping: Damping,
        step: Step,
        slope: State,
        error: Cotangents,
        of_gradients: Cotangents,
    ) -> tuple[Cotangents, Cotangents]:
        """What the steps before this one will leave of its error.

        The estimate also counts perturbations of the stiff modes, which no earlier step can hand
        on. Their shares in the cotangent and in the gradients are large, and cancel.
        """
        # They can be so large that it takes two steps to damp them.
        once, first = damping.damp(step, _filled(error, step.z0))
        damped, second = damping.damp(step, once)
        _, more = self._tape.replayer.pull_apart(
            slope, add(list(first), list(second)), step.z0, self._n, retain=True
        )
        return list(damped), add(of_gradients, more)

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
        tape.replayer.effects.restore(self._checkpoint.effects)
        with torch.enable_grad():
            slope = self._field(interval.first, point)

        def transposed(t: Scalar, z: State, transform: Transform | None = None) -> State:
            return _filled(tape.replayer.pull_to_inputs(slope, z, point), point)

        v = _filled(self.total_cotangent(cotangent), point)
        step = tape.stepper.step(transposed, interval, v, tape.stepper.start(transposed, 0.0, v))
        errors = tape.stepper.errors(transposed, step)
        norms = list(map(joint_norm, [v, step.stages[0], transposed(0.0, errors[0]), *errors]))
        size, speed, growth, *sizes = torch.stack(norms).tolist()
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
            tape.replayer.pull(values, _negated(weights), [], n)
        return add(
            cotangent,
            self._pull_slope(self.start, self._checkpoint.z, tape.outputs.deferred(n - 1)),
        )

    def open(self, cotangent: Cotangents) -> Cotangents:
        """Take back the share of this step's outputs that the next step has pulled back for it."""
        deferred = _negated(self._tape.outputs.deferred(self._n))
        return add(cotangent, self._pull_slope(self.end, self._result, deferred))

    def _pull_slope(self, t: float, z: State, weights: Cotangents) -> Cotangents:
        if not weights:
            return []
        z = fresh_leaves(z)
        self._tape.replayer.effects.restore(self._checkpoint.effects)
        with torch.enable_grad():
            slope = self._tape.replayer(t, z)
        return self._tape.replayer.pull(slope, weights, z, self._n)

    def _state_at(self, t: float) -> State:
        """A substep's input, from the original interpolant. Substeps may be too unstable for it."""
        if t == self.start:
            return self._checkpoint.z
        if self.damping is not None:  # an interpolated state would excite the stiff modes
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
        tape.replayer.effects.restore(self._checkpoint.effects)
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

    def _relative(
        self,
        error: Cotangents,
        of_gradients: Cotangents,
        before: Cotangents,
        after: Cotangents,
        gradients: Cotangents,
        explained: Explained,
    ) -> float:
        """The largest relative error of a member's cotangent, or of a tensor's gradient."""
        z, totals = self._checkpoint.z, self._tape.replayer.totals
        sizes = [
            torch.maximum(a.abs(), b.abs())
            for a, b in zip(_filled(before, z), _filled(after, z), strict=True)
        ]
        count = math.sqrt(max(sum(x.numel() for x in z), 1))
        small = (_SMALL_ELEMENT * norm_or_zero(sizes, z[0]) + self._floor) / count
        norms = [
            vector_norm(e / (size + small).clamp(min=torch.finfo(size.dtype).tiny))
            / math.sqrt(max(e.numel(), 1))
            for e, size in zip(_filled(error, z), sizes, strict=True)
        ]
        # The last total is that of the times, if they have one. It follows from the cotangent.
        tensors = range(len(totals) - (self._tape.timeline.shift is not None))
        triples = [(of_gradients[i], gradients[i], totals[i]) for i in tensors]
        smallest, *values = _read([small, *norms, *(x for triple in triples for x in triple)])
        of_state, (errors, parts, sums) = (
            values[: len(z)],
            (values[len(z) + i :: 3] for i in range(3)),
        )
        if not all(map(math.isfinite, [smallest, *of_state, *errors, *parts])):
            return math.inf
        scales = list(map(max, parts, sums, self._seen_sizes or parts))
        if max(of_state) < _STABLE:
            # A gradient that starts from nothing has no scale, but for what longer attempts found.
            self._seen_sizes = scales
        least = _SMALL_GRADIENT * max(scales, default=0.0) or 1.0
        relative = [
            (e - excused) / max(scale, least)
            for e, scale, excused in zip(errors, scales, explained.of_gradients, strict=False)
        ]
        return max(0.0, max(of_state) - explained.of_cotangent, *relative)


def _pinned(field: VectorField, at: State) -> VectorField:
    def evaluate(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return field(
            t, [x - x.detach() + x0.detach() for x, x0 in zip(z, at, strict=True)], transform
        )

    return evaluate


def commit(trial: Trial, totals: Cotangents) -> None:
    for i, part in enumerate(trial.gradients):
        totals[i] = accumulate(totals[i], part, in_place=False)


def _read(tensors: list[Tensor | None]) -> list[float]:
    """The norm of each, with one wait for the device."""
    given = [_stored_elements(x) for x in tensors if x is not None]
    dtype = given[0].dtype
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in given)
    norms = iter(torch.stack([vector_norm(x).to(given[0].device, dtype) for x in wide]).tolist())
    return [0.0 if x is None else next(norms) for x in tensors]


def _stored_elements(x: Tensor) -> Tensor:
    return x if x.layout == torch.strided else (x.coalesce() if x.is_sparse else x).values()


def _filled(cotangent: Cotangents, like: State) -> State:
    return [
        torch.zeros_like(x) if part is None else part
        for part, x in zip(cotangent, like, strict=True)
    ]


def _negated(cotangent: Cotangents) -> Cotangents:
    return [None if part is None else -part for part in cotangent]
