"""One step for every sample, by a stepper that knows nothing of samples.

With t = t0 + s·h, a step of z' = f(t, z) is the step from s = 0 to 1 of dz/ds = h·f. The stepper is
given that equation, and so its times are the same floats for all samples. A sample that sits the
step out has h = 0.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._stepping.batched.step_decisions import Decisions, Summary
from aca._stepping.dense_interpolant import Interpolant
from aca._stepping.scalar_outputs import interpolant_stages
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.algebra_samples import select, spread
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField

UNIT = Interval(0.0, 1.0, 0.0, 1.0)

Choose = Callable[[VectorField, Interval, State, Carry], Any]
"""Stands in for `Stepping.choose`. A tape also uses it to act between `start` and `step`."""


@dataclass
class BatchedInterpolant(Interpolant):
    slope: State
    """f(t0, z0). A step of length zero has no other trace of it."""


class UnitStep:
    """The step from the signed times `t0` to `t1`. It is also the field h·f, in unit time.

    `active` marks the samples that are stepping; None means all. The others are evaluated at
    `fallback`, a state where the field is finite. Their own state might give NaN, or an infinite
    derivative, and a zero cotangent times that would put NaN into the gradients that the samples
    share. Unless the field's derivative is known to be finite at `fallback` too, each stage of such
    a sample is cut off from the one before.
    """

    step: Step
    carry: Carry
    """In unit time."""

    def __init__(
        self,
        problem: BatchedProblem,
        field: VectorField,
        t0: Tensor,
        t1: Tensor,
        z: State,
        active: Tensor | None,
        fallback: State,
        is_fallback_smooth: bool = False,
    ) -> None:
        self._stepper, self._field, self._z, self._fallback = problem.stepper, field, z, fallback
        self._guarded, timeline = None if is_fallback_smooth else active, problem.timeline
        t0 = problem.step_start(t0)
        if active is not None:
            t0, t1 = (torch.where(active, t, timeline.start) for t in (t0, t1))
        self.interval = timeline.interval(t0, t1)
        self.input = z if active is None else select(active, z, fallback)
        self.h = torch.as_tensor(self.interval.h, device=t0.device)
        self._lengths = [spread(self.h.to(x.dtype.to_real()), x) for x in z]

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if self._guarded is not None and torch.is_grad_enabled():
            z = select(self._guarded, z, self._fallback)
        time = (
            self.interval.last if t == 1 else torch.add(self.interval.start, self.h, alpha=float(t))
        )
        found = self._field(time if t else self.interval.first, z, transform)
        if transform is None:
            return self._scaled(found)
        return [x * spread(self.h.to(x.dtype.to_real()), x) for x in found]

    def take(
        self, choose: Choose, carry: Carry | None = None, stepper: Stepping | None = None
    ) -> UnitStep:
        """`carry` is the result of `Stepper.start`, if the caller has it already.

        `stepper` stands in for the problem's own.
        """
        stepper, interval, z = stepper or self._stepper, self.interval, self.input
        carry = carry or stepper.start(self._field, interval.first, z)
        self._slope, linearization = carry.slope, carry.linearization
        if linearization is not None:
            linearization = self._stepper.in_unit_time(self._field, interval, z, carry)
        choices = choose(self._field, interval, z, carry)
        self.carry = Carry(self._scaled(carry.slope), linearization=linearization)
        self.step = stepper.step(self, UNIT, z, self.carry, choices)
        return self

    def again(self, z: State) -> tuple[UnitStep, Step]:
        """The same step, from another tensor for its input."""
        unit = copy(self)
        unit.input = z
        return unit, unit.take(lambda *_: self.step.choices).step

    def interpolant(self, moved: Tensor | None, reads: Tensor | None) -> BatchedInterpolant:
        """The interpolant of the samples that `moved`; None means all. The rest stay as they are.

        `reads` marks the samples that are read inside their steps; None means that none is.
        """
        z1 = self.step.z1 if moved is None else select(moved, self.step.z1, self._z)
        stages = []
        if reads is not None:
            self._guarded = reads  # a stage that comes on demand does not concern the others
            stages = interpolant_stages(self._stepper, self, self.step)
        return BatchedInterpolant(self._z, z1, stages, self._stepper.extension.weights, self._slope)

    def interpolant_for(self, decisions: Decisions, summary: Summary) -> BatchedInterpolant:
        if not summary.any_active:  # leave the field out of the graph altogether
            return BatchedInterpolant(
                self._z, self._z, [], self._stepper.extension.weights, self._slope
            )
        return self.interpolant(
            None if summary.all_active else decisions.active,
            decisions.reads if summary.reads else None,
        )

    def _scaled(self, slope: State) -> State:
        return [part * h for part, h in zip(slope, self._lengths, strict=True)]
