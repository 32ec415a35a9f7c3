"""Parts of one recorded step, taken again as steps of their own.

`Substeps` is the interface that the refiner uses. Each of the two loops has a subclass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.batched_tape import BatchedTape
from aca._adjoint.cotangents import (
    ResultsAndCotangents,
    add,
    any_batched,
    negated,
    rows_of,
    weighted_rows,
)
from aca._adjoint.refine.control import IDLE_ERROR, IDLE_LENGTH
from aca._adjoint.refine.estimators import Estimator
from aca._adjoint.scalar_tape import CANCELLED, UNEXPLAINED, Outputs, ScalarTape
from aca._adjoint.stagewise import stagewise_field
from aca._adjoint.tape import ScalarLog, StepInput, Tape
from aca._field.replayer import Cotangents, filled, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._field.trial import nudging
from aca._problem.problem import Chord, ScalarProblem
from aca._problem.timelines import GivenTime
from aca._stepping.batched.step import BatchedInterpolant, UnitStep, to_device
from aca._stepping.dense import Reading
from aca._stepping.scalar import interpolant_for, output_weights, pack_interpolant, read_outputs
from aca._torch.graphs import safe_to_walk
from aca._torch.host import to_host
from aca.solvers.algebra import Scalar, State, sample_norms, select, split_states, spread
from aca.solvers.interpolation import interpolate
from aca.solvers.methods import named_stepper
from aca.solvers.stepper import Interval, Step, Stepper, Stepping, Transform


class Substeps(ABC):
    """One recorded step. A part of it runs from the fraction s0 to s1, and may hold outputs.

    With `by_stages`, a part is pulled back one evaluation at a time.
    """

    def __init__(self, tape: Tape, step_input: StepInput, by_stages: bool) -> None:
        self._replayer = tape.replayer
        self._step_input = step_input
        self._n = step_input.n
        self._effects = step_input.checkpoint.effects
        state = step_input.checkpoint.z
        members = len(tape.replayer.field.layout.shapes)
        self.z = [x.detach() for x in state[:members]]
        self._clock = [x.detach() for x in state[members:]]
        """The samples' start times in the batched loop. It is empty in the scalar loop."""
        self.stepper = substep_method(tape.stepper)
        self._field = stagewise_field(tape, self._n, []) if by_stages else tape.replayer
        self._draws = self._effects.generators
        """The state of the random generators that each stage of the next part starts from."""

    @abstractmethod
    def open(self, cotangent: Cotangents) -> tuple[State, Cotangents]:
        """The cotangent of the last substep's result, and that which bypasses the substeps."""

    @abstractmethod
    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        """One cotangent to stand for those of all outputs in the part, or an empty list.

        Their weights differ, or the cotangents of a difference of two outputs would cancel.
        """

    @abstractmethod
    def knows_outputs(self) -> bool:
        """False if dense output was read at unknown times, as inside another solve's field."""

    @abstractmethod
    def as_graph(
        self, fractions: Sequence[float], state: State
    ) -> tuple[State, ResultsAndCotangents]:
        """The whole step from `state`, as substeps with one graph: its result and its outputs."""

    @abstractmethod
    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, ResultsAndCotangents]:
        """The part's result, and with `reads` its outputs."""

    @abstractmethod
    def _interpolate(self, s: float) -> State:
        """The recorded step's own value at the fraction s."""

    @abstractmethod
    def _interval(self, s0: float, s1: float) -> Interval:
        """The part's true times."""

    def chord(self, s0: float, s1: float) -> Chord:
        """The part's ends. This leaves the field's side effects as at the step's start."""
        _, _, first, last = self._interval(s0, s1)
        chord = Chord(first, self._state_at(s0), last, self._state_at(s1))
        self._replayer.effects.restore(self._effects)
        return chord

    def nudge(self, tensors: State) -> None:
        """From now on, take the parts with these tensors of the field changed a little."""
        field = self._field

        def nudged_field(t: Scalar, z: State, transform: Transform | None = None) -> State:
            with nudging(tensors):
                return field(t, z, transform)

        self._field = nudged_field

    def pull(
        self, s0: float, s1: float, cotangent: State, estimator: Estimator | None, reads: bool
    ) -> Cotangents:
        """Pull the cotangent at s1 back to s0, and with `reads` those of the outputs between."""
        inputs = fresh_leaves([*self._state_at(s0), *self._clock])
        with torch.enable_grad():
            z1, (results, of_results) = self._take(estimator or self.stepper, s0, s1, inputs, reads)
        pull = partial(self._replayer.pull, step=self._n)
        if estimator is not None:
            pull = partial(estimator.pull, pull)
        pulled = pull(z1 + results, [*cotangent, *of_results], inputs)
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
        z, _ = self._take(self.stepper, 0.0, s, [*self.z, *self._clock], reads=False)
        return z

    def _steady_field(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """The field, with the same random numbers in each stage. Noise would look like an error."""
        self._replayer.effects.generators.restore(self._draws)
        if torch.is_grad_enabled():
            return self._field(t, z, transform)
        return self._replayer.values(t, z, transform)


OpenSubsteps = Callable[..., Substeps]
"""Takes a tape and one of its steps, and the keyword `by_stages` unless that is bound already."""


def substep_method(stepper: Stepper) -> Stepper:
    """A leapfrog step is refined by a method that has no parasitic mode."""
    return named_stepper("dopri5") if stepper.carried_states else stepper


# The scalar loop.


def idle_leapfrog_steps(problem: ScalarProblem, log: ScalarLog) -> set[int]:
    """The long leapfrog steps that the state did not hold back. One stage cannot show a forcing."""
    least_length = IDLE_LENGTH * abs(log.times[-1] - log.times[0])
    most_error = IDLE_ERROR / problem.rtol
    idle = set()
    for n, (t0, t1) in enumerate(pairwise(log.times)):
        if log.errors[n] < most_error and abs(t1 - t0) >= least_length:
            idle.add(n)
    return idle


class ScalarSubsteps(Substeps):
    def __init__(self, tape: ScalarTape, step_input: StepInput, by_stages: bool) -> None:
        super().__init__(tape, step_input, by_stages)
        self._tape = tape
        self._ends = tape.log.ends(self._n)

    def open(self, cotangent: Cotangents) -> tuple[State, Cotangents]:
        outputs = self._tape.outputs
        n = self._n
        members = len(self.z)
        if (readouts := self._tape.readouts) is not None:
            times = list(readouts.times_in(n).values())
            self._outputs = outputs.inside(
                n, Outputs(times, readouts.of_states(n, self._state_by_time))
            )
        # The next step has pulled back the last stage's share of this step's outputs: take that
        # back. A leapfrog velocity stands for the slope at the same point.
        of_last_slope = cotangent[members:] or negated(outputs.deferred(n))
        z1 = fresh_leaves(self._step_input.end)
        z0 = fresh_leaves(self.z)
        with torch.enable_grad():
            results, of_results = self._dense_correction()
            of_first_slope = outputs.deferred(n - 1)
            if of_last_slope:
                results = results + self._slope(1.0, z1)
                of_results = of_results + of_last_slope
            if of_first_slope:
                results = results + self._slope(0.0, z0)
                of_results = of_results + of_first_slope
        pulled = self._replayer.pull(results, of_results, [*z1, *z0], step=n)
        of_end = filled(add(cotangent[:members], pulled[:members]), self.z)
        return of_end, pulled[members:]

    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        rows = self._rows(s0, s1)
        times = self._outputs.times[rows]
        t0 = self._time(s0)
        t1 = self._time(s1)
        if not times:
            return []
        length = (t1 - t0) or 1
        shares = torch.tensor([[0.5 + 0.5 * (x.value - t0) / length] for x in times], device="cpu")
        sums = weighted_rows(shares, rows_of(self._outputs.cotangents, rows))
        return rows_of(sums, 0)

    def knows_outputs(self) -> bool:
        return self._tape.outputs.has_readings(self._n)

    def as_graph(
        self, fractions: Sequence[float], state: State
    ) -> tuple[State, ResultsAndCotangents]:
        z = state[: len(self.z)]
        results, of_results = self._dense_correction()
        for s0, s1 in pairwise(fractions):
            step = self._step(self.stepper, s0, s1, safe_to_walk(z))
            z = step.z1
            for outputs, of_outputs in (
                self._read_outputs(step, s0, s1),
                self._read_out(step, s0, s1),
            ):
                results = results + outputs
                of_results = of_results + of_outputs
        velocity = self._slope(1.0, z) if self._tape.stepper.carried_states else []
        return z + velocity, (results, of_results)

    def pull(
        self, s0: float, s1: float, cotangent: State, estimator: Estimator | None, reads: bool
    ) -> Cotangents:
        if estimator is not None and not (reads and self._outputs.times[self._rows(s0, s1)]):
            # A compiled tape can pull back a part that holds no output.
            interval = self._interval(s0, s1)
            compiled = self._tape.pull_substep(interval, partial(self._state_at, s0), cotangent)
            if compiled is not None:
                pulled, estimator.norms = compiled
                return pulled
        return super().pull(s0, s1, cotangent, estimator, reads)

    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, ResultsAndCotangents]:
        step = self._step(stepper, s0, s1, state)
        return step.z1, self._read_outputs(step, s0, s1) if reads else ([], [])

    def _step(self, stepper: Stepping, s0: float, s1: float, state: State) -> Step:
        field = self._steady_field
        self._restore_effects(s0)
        interval = self._interval(s0, s1)
        return stepper.step(field, interval, state, stepper.start(field, interval.first, state))

    def _interval(self, s0: float, s1: float) -> Interval:
        return self._tape.timeline.interval(self._time(s0), self._time(s1))

    def _read_outputs(self, step: Step, s0: float, s1: float) -> ResultsAndCotangents:
        rows = self._rows(s0, s1)
        times = self._outputs.times[rows]
        if not times:
            return [], []
        ends = (self._time(s0), self._time(s1))
        timeline = self._tape.timeline
        outputs = read_outputs(self.stepper, self._steady_field, timeline, step, ends, times)
        return outputs, rows_of(self._outputs.cotangents, rows)

    def _read_out(self, step: Step, s0: float, s1: float) -> ResultsAndCotangents:
        """The part's readouts with their graphs. A first derivative has them from `open`."""
        readouts = self._tape.readouts
        if readouts is None:
            return [], []
        of_step = readouts.times_in(self._n)
        times = dict(list(of_step.items())[self._between(list(of_step.values()), s0, s1)])
        ends = (self._time(s0), self._time(s1))
        interpolant = interpolant_for(
            self.stepper, self._steady_field, self._tape.timeline, step, ends, list(times.values())
        )
        return readouts.read(self._n, interpolant, ends, times, checks=False)

    def _interpolate(self, s: float) -> State:
        return self._state_by_time(self._time(s))

    def _state_by_time(self, t: float) -> State:
        return [member[0] for member in self._read(self._ends, [t])]

    def _read(self, ends: Sequence[Scalar], times: list[float]) -> State:
        """The recorded step's interpolant at these times, if it lay between `ends`."""
        t0, t1 = ends
        weights = output_weights(self._tape.stepper, t0, t1 - t0, np.array(times))
        return [interpolate(x[:, 0], x[0, 1:].unbind(), weights) for x in self._packed]

    @cached_property
    @torch.no_grad()
    def _packed(self) -> State:
        """The recorded step's input and stages. Each member has shape (1, 1 + stages, *shape)."""
        field = self._replayer.values
        checkpoint = self._step_input.checkpoint
        step = self._tape.take(field, self._n, checkpoint.state, checkpoint.effects)
        return pack_interpolant(self._tape.stepper, field, step)

    @cached_property
    def _outputs(self) -> Outputs:
        return self._tape.outputs.inside(self._n)

    def _dense_correction(self) -> ResultsAndCotangents:
        """Dense output has given the step's ends a gradient that its stages would have offset."""
        timeline = self._tape.timeline
        if timeline.shift is None:
            return [], []
        times, of_values = self._tape.outputs.dense_inside(self._n)
        if not times:
            return [], []
        ends = list(map(timeline.with_grad, self._ends))
        return self._read(ends, times), negated(of_values)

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
        return self._between(self._outputs.times, s0, s1)

    def _between(self, times: list[GivenTime], s0: float, s1: float) -> slice:
        """The times after `s0`, up to and including `s1`."""
        direction = self._tape.timeline.direction

        def count_until(s: float) -> int:
            return bisect_right(times, direction * self._time(s), key=lambda x: direction * x.value)

        first = 0 if s0 == 0 else count_until(s0)
        last = len(times) if s1 == 1 else count_until(s1)
        return slice(first, last)


# The batched loop. All samples share the parts, as fractions of their own steps.
#
# All that was taken from a step is a reading of its interpolant at some fraction θ, so the first
# job is to find those readings and their cotangents.


class _Read(NamedTuple):
    """Readings of the interpolant, along a leading axis."""

    theta: Tensor
    cotangents: State


class _Recorded(NamedTuple):
    """The whole step, as the forward pass took it."""

    interpolant: BatchedInterpolant
    effects: Snapshot
    """The field's side effects after the step."""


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
            # The outer parts also take the fractions that lie at the step's ends or beyond.
            lower = s0 if s0 > 0 else -1
            upper = s1 if s1 < 1 else 2
            is_inside = (theta > lower) & (theta <= upper)
            found = interpolant.at(torch.where(is_inside, (theta - s0) / (s1 - s0), 0.0), samples)
            values = select(is_inside, found, values) if values else found
        return values


class BatchedSubsteps(Substeps):
    def __init__(self, tape: BatchedTape, step_input: StepInput, by_stages: bool) -> None:
        super().__init__(tape, step_input, by_stages)
        self._tape = tape
        self._decisions, _ = tape.decisions(self._n)
        (self._t,) = self._clock
        self._reads: list[_Read] = []
        """All readings of the step's interpolant. `open` finds them."""

    def open(self, cotangent: Cotangents) -> tuple[State, Cotangents]:
        """Pull back through all that follows the step: outputs, events and resets."""
        tape = self._tape
        n = self._n
        members = len(self.z)
        (t,) = fresh_leaves(self._clock)
        interpolant, effects = self._recorded
        watched = _WatchedInterpolant(**vars(interpolant))
        watched.z1 = fresh_leaves(interpolant.z1)
        tape.replayer.effects.restore(effects)
        with torch.enable_grad():
            finished = tape.finish_step(tape.replayer, n, t, watched, by_sample=True)
            outputs, of_outputs = tape.outputs_with_cotangents(tape.replayer, n, finished)

        leaves = [t, *watched.z1]
        for read in watched.reads:
            leaves += read.cotangents
        pulled = tape.replayer.pull(finished.z1 + outputs, cotangent + of_outputs, leaves, step=n)
        of_t, *found = filled(pulled, leaves)
        of_end, *of_reads = split_states(found, members)
        reads = [_Read(read.theta, x) for read, x in zip(watched.reads, of_reads, strict=True)]
        self._reads = reads + self._dense_reads
        of_z0: Cotangents = [None] * members
        return of_end, [*of_z0, of_t]

    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        total: Cotangents = []
        for theta, parts in self._reads_in(s0, s1):
            shares = [spread((0.5 + 0.5 * theta).to(x.dtype.to_real()), x) for x in parts]
            total = add(total, [(share * x).sum(0) for share, x in zip(shares, parts, strict=True)])
        return total

    def knows_outputs(self) -> bool:
        interpolants = self._tape.packed_cotangent(self._n)[:-1]
        if any_batched(interpolants):
            return True
        for m, of_interpolants in enumerate(interpolants):
            if of_interpolants is None:
                continue
            # Take from the interpolant's cotangent all that the known readings explain.
            miss = of_interpolants.movedim(self._t.dim(), 0)
            size = miss.norm()
            for theta, cotangents in self._dense_reads:
                stage_weights = self._recorded.interpolant.weights(theta).movedim(-1, 0)
                weights = torch.cat([torch.ones_like(theta)[None], stage_weights])
                part = cotangents[m][None]
                miss = miss - (spread(weights.to(size.dtype), part) * part).sum(1)
                size = size + CANCELLED * part.norm()
            if miss.norm() > UNEXPLAINED * size:
                return False
        return True

    def as_graph(
        self, fractions: Sequence[float], state: State
    ) -> tuple[State, ResultsAndCotangents]:
        *z, t = state
        recorded, effects = self._recorded
        parts = []
        for s0, s1 in pairwise(fractions):
            part = self._interpolant(self.stepper, s0, s1, [*safe_to_walk(z), t], reads=True)
            parts.append((s0, s1, part))
            z = part.z1
        interpolant = _SplitInterpolant(**vars(recorded), parts=parts)
        interpolant.z1 = z
        self._replayer.effects.restore(effects)
        finished = self._tape.finish_step(self._replayer, self._n, t, interpolant)
        results, of_results = self._tape.outputs_with_cotangents(self._replayer, self._n, finished)
        for theta, cotangents in self._dense_reads:
            results = results + interpolant.at(theta)
            of_results = [*of_results, *cotangents]
        return finished.z1, (results, of_results)

    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, ResultsAndCotangents]:
        inside = self._reads_in(s0, s1) if reads else []
        interpolant = self._interpolant(stepper, s0, s1, state, reads=bool(inside))
        results: State = []
        of_results: Cotangents = []
        for read in inside:
            results += interpolant.at(read.theta)
            of_results += read.cotangents
        return interpolant.z1, (results, of_results)

    def _interpolant(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> BatchedInterpolant:
        """Take the part from s0 to s1. Without `reads`, only the interpolant's ends are of use."""
        problem = self._tape.problem
        active = self._decisions.active
        *z, t = state
        self._replayer.effects.restore(self._recorded.effects if s0 else self._effects)
        t0, t1 = self._signed_times(t, s0, s1)
        unit = UnitStep(problem, self._steady_field, t0, t1, z, active, self._tape.log.fallback)
        unit.take(self.stepper.choose, stepper=stepper)
        return unit.interpolant(active, active if reads else None)

    def _signed_times(self, t: Tensor, s0: float, s1: float) -> tuple[Tensor, Tensor]:
        """The ends of a part, of the steps that begin at `t`."""
        problem = self._tape.problem
        start = problem.step_start(t)
        end = problem.timeline.with_grad(self._decisions.end, self._decisions.stop)
        return torch.lerp(start, end, s0), torch.lerp(start, end, s1)

    def _interval(self, s0: float, s1: float) -> Interval:
        t0, t1 = self._signed_times(self._t, s0, s1)
        return self._tape.problem.timeline.interval(t0, torch.where(self._decisions.active, t1, t0))

    def _interpolate(self, s: float) -> State:
        return self._recorded.interpolant.at_one(torch.full_like(self._t, s))

    @cached_property
    @torch.no_grad()
    def _recorded(self) -> _Recorded:
        active = self._decisions.active
        unit = self._tape.step(self._replayer.values, self._n, [*self.z, self._t], self._effects)
        return _Recorded(unit.interpolant(active, active), self._replayer.effects.snapshot())

    @cached_property
    def _dense_reads(self) -> list[_Read]:
        readings = self._tape.dense_readings
        return [self._dense_read(x) for x in readings if (x.steps == self._n).any()]

    def _dense_read(self, reading: Reading) -> _Read:
        """The reading, with zeros for the other members and for times in other steps."""
        parts = [x.new_zeros(len(reading.theta), *x.shape) for x in self.z]
        is_in_step = spread(reading.steps == self._n, reading.cotangent)
        parts[reading.member] = torch.where(is_in_step, reading.cotangent, 0)
        return _Read(reading.theta, parts)

    @cached_property
    def _thetas(self) -> list[np.ndarray]:
        """The fractions of `_reads` on the host, with NaN for a reading that has no cotangent."""
        found = []
        for theta, cotangents in self._reads:
            matters = sample_norms(cotangents, 1 + self._t.dim()) != 0
            found.append(to_host(torch.where(matters, theta, torch.nan).unbind()).clip(0, 1))
        return found

    def _reads_in(self, s0: float, s1: float) -> list[_Read]:
        """The readings after `s0`, up to and including `s1`, at fractions of that part."""
        lower = s0 if s0 > 0 else -1  # the first part also takes the readings at 0
        found = []
        for (theta, cotangents), on_host in zip(self._reads, self._thetas, strict=True):
            is_inside = (on_host > lower) & (on_host <= s1)
            rows = np.flatnonzero(is_inside.any(1))
            if not len(rows):
                continue
            span = slice(rows[0], rows[-1] + 1)
            mask = to_device(np.ascontiguousarray(is_inside[span].T), self._t).movedim(-1, 0)
            fractions = torch.where(mask, (theta[span] - s0) / (s1 - s0), 0.0)
            zeros = [x.new_zeros(()) for x in cotangents]
            found.append(_Read(fractions, select(mask, [x[span] for x in cotangents], zeros)))
        return found
