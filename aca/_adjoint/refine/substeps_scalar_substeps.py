"""Parts of one step of the scalar loop, taken again."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from aca._adjoint.cotangents import add, negated, rows_of, weighted_rows
from aca._adjoint.refine.control import IDLE_ERROR, IDLE_LENGTH
from aca._adjoint.refine.estimators_estimator import Estimator
from aca._adjoint.refine.substeps_substeps import Substeps, Weighted
from aca._adjoint.scalar_tape import ScalarTape
from aca._adjoint.tape import StepInput
from aca._adjoint.tape_log import ScalarLog
from aca._field.replayer import Cotangents, Pulled, filled, fresh_leaves
from aca._problem.problem import ScalarProblem
from aca._stepping.scalar_outputs import output_weights, pack_interpolant, read_outputs
from aca._torch.graphs import safe_to_walk
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.interpolation import interpolate
from aca.solvers.stepper import Stepping


def idle_leapfrog_steps(problem: ScalarProblem, log: ScalarLog) -> set[int]:
    """The long leapfrog steps that the state did not hold back. One stage cannot show a forcing."""
    if not problem.stepper.carried_states:
        return set()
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
        if s and replayer.effects.keeps_values:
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
