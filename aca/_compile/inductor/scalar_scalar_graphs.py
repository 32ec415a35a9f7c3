"""The scalar loop's step and its pullback, as functions of flat lists of tensors.

Times come in as one tensor, so that no step, solve or update needs a new graph.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.inductor.program_graphs import TracedPull, take
from aca._field.replayer import fresh_leaves
from aca.solvers.algebra_combine import State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, Interval, VectorField
from aca.solvers.tolerance import Tolerance, sample_rms


@dataclass(frozen=True)
class ForwardStep:
    """(times, z, [first stage], [rtol, atol], tensors) → (z1, stages, errors)."""

    stepper: RungeKutta
    members: int
    adaptive: bool = False
    own_norm: bool = False
    """Whether to return the scaled errors for the user's norm, rather than their sizes."""
    all_stages: bool = False
    """Whether to return every stage that it evaluates, rather than just the one to be reused."""
    tolerance_shapes: tuple[torch.Size, ...] = ()

    @property
    def reuses_stage(self) -> bool:
        """Whether the error estimate evaluates f(t1, z1), which the next step can then reuse."""
        end = self.stepper.end_stage
        return self.adaptive and end is not None and end < self.stepper.error_stage_count

    @property
    def evaluations(self) -> int:
        stages = self.stepper.error_stage_count if self.adaptive else self.stepper.stage_count
        return stages - self.reuses_stage

    @property
    def returned_stages(self) -> int:
        return self.evaluations if self.all_stages else int(self.reuses_stage)

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        interval, z = Interval(*next(inputs).unbind()), take(inputs, self.members)
        slope = take(inputs, self.members) if self.reuses_stage else field(interval.first, z)
        step = self.stepper.step(field, interval, z, Carry(slope))
        errors: State = []
        if self.adaptive:
            tolerance = Tolerance(take(inputs, self.members), take(inputs, self.members))
            scale = tolerance.scale(step.z0, step.z1)
            for error in self.stepper.errors(field, step):
                scaled = [part / unit for part, unit in zip(error, scale, strict=True)]
                errors += scaled if self.own_norm else [sample_rms(scaled)]
        if self.all_stages:
            stages = step.stages[self.reuses_stage :]
        else:
            stages = step.stages[self.stepper.stage_count :][:1] if self.reuses_stage else []
        return [*step.z1, *chain(*stages), *errors]


@dataclass(frozen=True)
class StepPullback:
    """(times, z, cotangents of z1 and of stages, totals, tensors) → (cotangent of z, totals)."""

    stepper: RungeKutta
    members: int
    read_stages: tuple[int, ...]
    """The stages that outputs are read from, and that therefore have cotangents."""
    wanted: tuple[int, ...]
    """Which of the field's tensors have totals."""
    estimators: EstimatorFactory | None
    """With this, an estimator's norms are returned last."""
    moves_times: bool
    """Whether to return the cotangent of the times, after the totals."""

    def __call__(self, field: VectorField, inputs: Iterator[Tensor]) -> list[Tensor]:
        times = next(inputs).detach().requires_grad_(self.moves_times)
        z = fresh_leaves(take(inputs, self.members))
        cotangents = take(inputs, self.members * (1 + len(self.read_stages)))
        totals, tensors = take(inputs, len(self.wanted)), list(inputs)
        pull = TracedPull(self.estimators, self.stepper, [tensors[i] for i in self.wanted])

        with torch.enable_grad():
            interval, stepper = Interval(*times.unbind()), pull.estimator or self.stepper
            step = stepper.step(field, interval, z, stepper.start(field, interval.first, z))
            stages = [self.stepper.stage(field, step, index) for index in self.read_stages]
        differentiated = [*step.z1, *chain(*stages)]
        return pull(differentiated, cotangents, z, [times] if self.moves_times else [], totals)
