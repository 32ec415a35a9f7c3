"""Parts of one recorded step, taken again as steps of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.cotangents import add, any_batched, negated, rows_of, weighted_rows
from aca._adjoint.refine.control import IDLE_ERROR, IDLE_LENGTH
from aca._adjoint.refine.estimators import Estimator
from aca._adjoint.scalar_tape import CANCELLED, UNEXPLAINED, ScalarTape
from aca._adjoint.sweep import stagewise_field
from aca._adjoint.tape import ScalarLog, StepInput, Tape
from aca._field.replayer import Cotangents, Pulled, filled, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._problem.problem import ScalarProblem
from aca._stepping.batched.step import BatchedInterpolant, UnitStep, to_device
from aca._stepping.dense import Reading
from aca._stepping.scalar import output_weights, pack_interpolant, read_outputs
from aca._torch.graphs import safe_to_walk
from aca._torch.host import to_host
from aca.solvers.algebra import Scalar, State, sample_norms, select, spread
from aca.solvers.interpolation import interpolate
from aca.solvers.methods import named_stepper
from aca.solvers.stepper import Stepper, Stepping, Transform

# Parts of one recorded step, taken again as steps of their own.

Weighted = tuple[State, Cotangents]
"""Results with their graphs, and the cotangent of each."""


class Substeps(ABC):
    """A part of the step runs from the fraction s0 to s1, and may hold outputs."""

    def __init__(self, tape: Tape, step_input: StepInput, by_stages: bool) -> None:
        self._replayer, self._step_input, self._n = tape.replayer, step_input, step_input.n
        state, _, self._effects = step_input.checkpoint
        members = len(tape.replayer.field.layout.shapes)
        self.z, self._clock = ([x.detach() for x in z] for z in (state[:members], state[members:]))
        self.stepper = substep_method(tape.stepper)
        self._field = stagewise_field(tape.replayer, self._n) if by_stages else tape.replayer
        self._draws = self._effects.generators

    @abstractmethod
    def open(self, cotangent: Cotangents) -> tuple[State, Pulled]:
        """The cotangent of the last substep's result, and the pullback of all that bypasses it."""

    @abstractmethod
    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        """One cotangent to stand for those of all outputs in the part, or an empty list.

        Their weights differ, or the cotangents of a difference of two outputs would cancel.
        """

    @abstractmethod
    def knows_outputs(self) -> bool:
        """False if dense output was read at unknown times, as inside another solve's field."""

    @abstractmethod
    def as_graph(self, fractions: Sequence[float], state: State) -> tuple[State, Weighted]:
        """The whole step from `state`, as substeps with one graph: its result and its outputs."""

    @abstractmethod
    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, Weighted]:
        """The part's result, and with `reads` its outputs."""

    @abstractmethod
    def _interpolate(self, s: float) -> State:
        """The recorded step's own value."""

    def pull(
        self, s0: float, s1: float, cotangent: State, estimator: Estimator, reads: bool
    ) -> Pulled:
        """Pull back through a part. This adds nothing to the totals."""
        inputs = fresh_leaves([*self._state_at(s0), *self._clock])
        with torch.enable_grad():
            z1, (results, weights) = self._take(estimator, s0, s1, inputs, reads)
        pull = partial(self._replayer.pull_without_adding, step=self._n)
        pulled = estimator.pull(pull, z1 + results, [*cotangent, *weights], inputs)
        self._draws = self._replayer.effects.generators.snapshot(field_ran=True)
        return pulled

    @torch.no_grad()
    def _state_at(self, s: float) -> State:
        """A substep's input. Where the cotangent has died out, substeps are too long to give it."""
        if s == 0:
            return self.z
        if self.stepper.damping is None:
            return self._interpolate(s)
        # An interpolated state would excite the stiff modes.
        return self._take(self.stepper, 0.0, s, [*self.z, *self._clock], False)[0]

    def _steady_field(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """The field, with the same random numbers in each stage. Noise would look like an error."""
        self._replayer.effects.generators.restore(self._draws)
        return (self._field if torch.is_grad_enabled() else self._replayer.values)(t, z, transform)


OpenSubsteps = Callable[..., Substeps]
"""Takes a tape and one of its steps, and the keyword `by_stages` unless that is bound already."""


def substep_method(stepper: Stepper) -> Stepper:
    """A leapfrog step is refined by a method that has no parasitic mode."""
    return named_stepper("dopri5") if stepper.carried_states else stepper


# Parts of one step of the scalar loop, taken again.


def idle_leapfrog_steps(problem: ScalarProblem, log: ScalarLog) -> set[int]:
    """The long leapfrog steps that the state did not hold back. One stage cannot show a forcing."""
    least, most = IDLE_LENGTH * abs(log.times[-1] - log.times[0]), IDLE_ERROR / problem.rtol
    steps = enumerate(zip(log.errors, pairwise(log.times), strict=True))
    return {n for n, (error, (t0, t1)) in steps if error < most and abs(t1 - t0) >= least}


class ScalarSubsteps(Substeps):
    """For the scalar loop."""

    def __init__(self, tape: ScalarTape, step_input: StepInput, by_stages: bool) -> None:
        super().__init__(tape, step_input, by_stages)
        self._tape, self._ends = tape, tape.log.ends(self._n)

    def open(self, cotangent: Cotangents) -> tuple[State, Pulled]:
        tape, n, members = self._tape, self._n, len(self.z)
        # The next step has pulled back the last stage's share of this step's outputs: take that
        # back. A leapfrog velocity stands for the slope at the same point.
        of_slope = cotangent[members:] or negated(tape.outputs.deferred(n))
        z1, z0 = map(fresh_leaves, (self._step_input.end, self.z))
        with torch.enable_grad():
            results, weights = self._dense_correction()
            for s, z, weight in ((1.0, z1, of_slope), (0.0, z0, tape.outputs.deferred(n - 1))):
                results, weights = results + (self._slope(s, z) if weight else []), weights + weight
        pulled, gradients = self._replayer.pull_without_adding(results, weights, [*z1, *z0], step=n)
        of_end = filled(add(cotangent[:members], pulled[:members]), self.z)
        return of_end, Pulled(pulled[members:], gradients)

    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        (times, values), rows, t0, t1 = (
            self._outputs,
            self._rows(s0, s1),
            *map(self._time, (s0, s1)),
        )
        if not (shares := [[0.5 + 0.5 * (x.value - t0) / (t1 - t0 or 1)] for x in times[rows]]):
            return []
        return rows_of(weighted_rows(torch.tensor(shares, device="cpu"), rows_of(values, rows)), 0)

    def knows_outputs(self) -> bool:
        return self._tape.outputs.has_readings(self._n)

    def as_graph(self, fractions: Sequence[float], state: State) -> tuple[State, Weighted]:
        z, (results, weights) = state[: len(self.z)], self._dense_correction()
        for s0, s1 in pairwise(fractions):
            z, (outputs, of_outputs) = self._take(self.stepper, s0, s1, safe_to_walk(z), True)
            results, weights = results + outputs, weights + of_outputs
        velocity = self._slope(1.0, z) if self._tape.stepper.carried_states else []
        return z + velocity, (results, weights)

    def pull(
        self, s0: float, s1: float, cotangent: State, estimator: Estimator, reads: bool
    ) -> Pulled:
        if not (reads and self._outputs[0][self._rows(s0, s1)]):
            interval = self._tape.timeline.interval(self._time(s0), self._time(s1))
            if found := self._tape.pull_substep(interval, partial(self._state_at, s0), cotangent):
                pulled, estimator.norms = found
                return pulled
        return super().pull(s0, s1, cotangent, estimator, reads)

    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, Weighted]:
        timeline, field, ends = (
            self._tape.timeline,
            self._steady_field,
            (self._time(s0), self._time(s1)),
        )
        self._restore_effects(s0)
        interval, rows = timeline.interval(*ends), self._rows(s0, s1) if reads else slice(0)
        step = stepper.step(field, interval, state, stepper.start(field, interval.first, state))
        if not (reads and (times := self._outputs[0][rows])):
            return step.z1, ([], [])
        outputs = read_outputs(self.stepper, field, timeline, step, ends, times)
        return step.z1, (outputs, rows_of(self._outputs[1], rows))

    def _interpolate(self, s: float) -> State:
        return [member[0] for member in self._read(self._ends, [self._time(s)])]

    def _read(self, ends: Sequence[Scalar], times: list[float]) -> State:
        """The recorded step's interpolant at these times, if it lay between `ends`."""
        weights = output_weights(self._tape.stepper, ends[0], ends[1] - ends[0], np.array(times))
        return [interpolate(x[:, 0], x[0, 1:].unbind(), weights) for x in self._packed]

    @cached_property
    @torch.no_grad()
    def _packed(self) -> State:
        tape, field, checkpoint = self._tape, self._replayer.values, self._step_input.checkpoint
        step = tape.take(field, self._n, checkpoint.state, checkpoint.effects)
        return pack_interpolant(tape.stepper, field, step)

    @cached_property
    def _outputs(self) -> tuple[list[Any], Cotangents]:
        return self._tape.outputs.inside(self._n)

    def _dense_correction(self) -> Weighted:
        """Dense output has given the step's ends a gradient that its stages would have offset."""
        tape = self._tape
        times, weights = (
            tape.outputs.dense_inside(self._n) if tape.timeline.shift is not None else ([], [])
        )
        if not times:
            return [], []
        return self._read(list(map(tape.timeline.with_grad, self._ends)), times), negated(weights)

    def _slope(self, s: float, z: State) -> State:
        self._restore_effects(s)
        return self._steady_field(self._tape.timeline.with_grad(self._time(s)), z)

    def _restore_effects(self, s: float) -> None:
        """Put the field's side effects back, for evaluations that begin at `s`."""
        replayer = self._replayer
        replayer.effects.restore(self._effects)
        if s and replayer.effects.stashes_values:
            # A value that the field caches at the step's first evaluation must come from there.
            with torch.no_grad():
                replayer.values(self._tape.log.timeline.interval(*self._ends).first, self.z)

    def _time(self, s: float) -> float:
        start, end = self._ends
        return end if s == 1 else start + s * (end - start)

    def _rows(self, s0: float, s1: float) -> slice:
        """The outputs after `s0`, up to and including `s1`."""
        sign, times = self._tape.timeline.direction, self._outputs[0]
        first, last = (
            bisect_right(times, sign * self._time(s), key=lambda x: sign * x.value)
            for s in (s0, s1)
        )
        return slice(first if s0 else 0, len(times) if s1 == 1 else last)


# Parts of one step, taken again. All samples share the parts, as fractions of their own steps.
#
# All that was taken from a step is a reading of its interpolant at some fraction θ, so the first
# job is to find those readings and their cotangents.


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
