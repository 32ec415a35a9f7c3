"""Parts of one step, taken again. All samples share the parts, as fractions of their own steps.

All that was taken from a step is a reading of its interpolant at some fraction θ, so the first job
is to find those readings and their cotangents.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.cotangents import CANCELLED, UNEXPLAINED, add, any_batched
from aca._adjoint.refine.substeps_substeps import Substeps, Weighted
from aca._adjoint.tape import StepInput
from aca._field.replayer import Cotangents, Pulled, filled, fresh_leaves
from aca._field.side_effects_effects import Snapshot
from aca._stepping.batched.step import BatchedInterpolant, UnitStep
from aca._stepping.batched.step_decisions import to_device
from aca._stepping.dense_readings import Reading
from aca._torch.graphs import safe_to_walk
from aca._torch.host import to_host
from aca.solvers.algebra_combine import State
from aca.solvers.algebra_samples import sample_norms, select, spread
from aca.solvers.stepper import Stepping


class _Read(NamedTuple):
    """Readings of the interpolant, along a leading axis."""

    theta: Tensor
    cotangents: State


@dataclass
class _WatchedInterpolant(BatchedInterpolant):
    """Adds a leaf of zeros to each reading. The leaf's gradient is the reading's cotangent."""

    reads: list[_Read] = field(default_factory=list)

    def at(self, theta: Tensor, samples: Tensor | None = None) -> State:
        assert samples is None
        values = super().at(theta)
        leaves = fresh_leaves([x.new_zeros(()).expand_as(x) for x in values])
        self.reads.append(_Read(theta.detach(), leaves))
        return [value + leaf for value, leaf in zip(values, leaves, strict=True)]


@dataclass
class _SplitInterpolant(BatchedInterpolant):
    """A step's interpolant, made of those of its parts, each with the fractions that it spans."""

    parts: list[tuple[float, float, BatchedInterpolant]] = field(default_factory=list)

    def at(self, theta: Tensor, samples: Tensor | None = None) -> State:
        values: State = []
        for s0, s1, interpolant in self.parts:
            is_inside = (theta > (s0 or -1)) & (theta <= (s1 if s1 < 1 else 2))
            found = interpolant.at(torch.where(is_inside, (theta - s0) / (s1 - s0), 0.0), samples)
            values = select(is_inside, found, values) if values else found
        return values


class BatchedSubsteps(Substeps):
    def __init__(self, tape: BatchedTape, step_input: StepInput, by_stages: bool) -> None:
        super().__init__(tape, step_input, by_stages)
        self._tape, self._decisions, (self._t,) = tape, tape.decisions(self._n)[0], self._clock
        self._reads: list[_Read] = []

    def open(self, cotangent: Cotangents) -> tuple[State, Pulled]:
        """Pull back through all that follows the step: outputs, events and resets."""
        tape, n, members, (t,) = self._tape, self._n, len(self.z), fresh_leaves(self._clock)
        interpolant, effects = self._recorded
        watched = _WatchedInterpolant(**{**vars(interpolant), "z1": fresh_leaves(interpolant.z1)})
        tape.replayer.effects.restore(effects)
        with torch.enable_grad():
            finished = tape.finish_step(tape.replayer, n, t, watched, by_sample=True)
            results, weights = tape.results(tape.replayer, n, finished, cotangent)
        leaves = [t, *watched.z1, *(x for read in watched.reads for x in read.cotangents)]
        pulled, gradients = tape.replayer.pull_without_adding(results, weights, leaves, step=n)
        of_t, *found = filled(pulled, leaves)
        of_end, *parts = (found[i : i + members] for i in range(0, len(found), members))
        reads = [_Read(read.theta, part) for read, part in zip(watched.reads, parts, strict=True)]
        self._reads = reads + self._dense_reads
        return of_end, Pulled([*[None] * members, of_t], gradients)

    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        total: Cotangents = []
        for theta, parts in self._reads_in(s0, s1):
            shares = [spread((0.5 + 0.5 * theta).to(x.dtype.to_real()), x) for x in parts]
            total = add(total, [(share * x).sum(0) for share, x in zip(shares, parts, strict=True)])
        return total

    def knows_outputs(self) -> bool:
        interpolants = self._tape.packed_cotangent(self._n)[:-1]
        for m, of_interpolants in enumerate(() if any_batched(interpolants) else interpolants):
            if of_interpolants is None:
                continue
            packed = of_interpolants.movedim(self._t.dim(), 0)
            miss, size = packed, packed.norm()
            for theta, cotangents in self._dense_reads:
                of_stages = self._recorded[0].weights(theta).movedim(-1, 0)
                weights = torch.cat([torch.ones_like(theta)[None], of_stages])
                part = cotangents[m][None]
                miss = miss - (spread(weights.to(size.dtype), part) * part).sum(1)
                size = size + CANCELLED * part.norm()
            if miss.norm() > UNEXPLAINED * size:
                return False
        return True

    def as_graph(self, fractions: Sequence[float], state: State) -> tuple[State, Weighted]:
        (*z, t), (recorded, effects), parts = state, self._recorded, []
        for s0, s1 in pairwise(fractions):
            parts.append(
                (s0, s1, self._interpolant(self.stepper, s0, s1, [*safe_to_walk(z), t], reads=True))
            )
            z = parts[-1][2].z1
        interpolant = _SplitInterpolant(**{**vars(recorded), "z1": z}, parts=parts)
        self._replayer.effects.restore(effects)
        finished = self._tape.finish_step(self._replayer, self._n, t, interpolant)
        results, weights = self._tape.readings(self._replayer, self._n, finished)
        for theta, cotangents in self._dense_reads:
            results, weights = results + interpolant.at(theta), [*weights, *cotangents]
        return finished.z1, (results, weights)

    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, Weighted]:
        inside = self._reads_in(s0, s1) if reads else []
        interpolant = self._interpolant(stepper, s0, s1, state, bool(inside))
        results = [x for read in inside for x in interpolant.at(read.theta)]
        return interpolant.z1, (results, [x for read in inside for x in read.cotangents])

    def _interpolant(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> BatchedInterpolant:
        problem, decisions, (*z, t) = self._tape.problem, self._decisions, state
        self._replayer.effects.restore(self._recorded[1] if s0 else self._effects)
        start, end = (
            problem.step_start(t),
            problem.timeline.with_grad(decisions.end, decisions.stop),
        )
        t0, t1 = (torch.lerp(start, end, s) for s in (s0, s1))
        unit = UnitStep(
            problem, self._steady_field, t0, t1, z, decisions.active, self._tape.log.fallback
        )
        unit.take(self.stepper.choose, stepper=stepper)
        return unit.interpolant(decisions.active, decisions.active if reads else None)

    def _interpolate(self, s: float) -> State:
        return self._recorded[0].at_one(torch.full_like(self._t, s))

    @cached_property
    @torch.no_grad()
    def _recorded(self) -> tuple[BatchedInterpolant, Snapshot]:
        """The step's interpolant, and the field's side effects after the step."""
        state, active = [*self.z, self._t], self._decisions.active
        interpolant = self._tape.step(
            self._replayer.values, self._n, state, self._effects
        ).interpolant(active, active)
        return interpolant, self._replayer.effects.snapshot()

    @cached_property
    def _dense_reads(self) -> list[_Read]:
        readings = self._tape.dense_readings
        return [self._dense_read(x) for x in readings if (x.steps == self._n).any()]

    def _dense_read(self, reading: Reading) -> _Read:
        _, theta, steps, member, cotangent = reading
        parts = [x.new_zeros(len(theta), *x.shape) for x in self.z]
        parts[member] = torch.where(spread(steps == self._n, cotangent), cotangent, 0)
        return _Read(theta, parts)

    @cached_property
    def _thetas(self) -> list[np.ndarray]:
        """On the host, with NaN for a reading that has no cotangent."""
        found = []
        for theta, cotangents in self._reads:
            matters = sample_norms(cotangents, 1 + self._t.dim()) != 0
            found.append(to_host(torch.where(matters, theta, torch.nan).unbind()).clip(0, 1))
        return found

    def _reads_in(self, s0: float, s1: float) -> list[_Read]:
        """The readings after `s0`, up to and including `s1`, at fractions of that part."""
        found = []
        for (theta, cotangents), on_host in zip(self._reads, self._thetas, strict=True):
            is_inside = (on_host > (s0 or -1)) & (on_host <= s1)
            if len(rows := np.flatnonzero(is_inside.any(1))):
                span = slice(rows[0], rows[-1] + 1)
                counts = to_device(np.ascontiguousarray(is_inside[span].T), self._t).movedim(-1, 0)
                fractions = torch.where(counts, (theta[span] - s0) / (s1 - s0), 0.0)
                zeros = [x.new_zeros(()) for x in cotangents]
                found.append(_Read(fractions, select(counts, [x[span] for x in cotangents], zeros)))
        return found
