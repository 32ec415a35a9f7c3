"""The readouts of the scalar loop, during one backward pass."""

from __future__ import annotations

from collections.abc import Callable

import torch

from aca._adjoint.cotangents import ResultsAndCotangents, rows_of
from aca._adjoint.readouts import digest, pull_one_by_one
from aca._adjoint.tape import ScalarLog, Tape
from aca._field.replayer import Cotangents, filled, fresh_leaves
from aca._problem.timelines import GivenTime, ScalarTimeline
from aca._stepping.dense import Interpolant
from aca._stepping.scalar import interpolant_for, output_time, read_one
from aca.solvers.algebra import State
from aca.solvers.stepper import Step, VectorField

Ends = tuple[float, float]
Times = dict[int, GivenTime]
"""Output times, by their rows in the tables."""


class ScalarReadouts:
    """`tables` are the cotangents of the readout's results, and `rows` has those of each step."""

    def __init__(
        self,
        tape: Tape,
        log: ScalarLog,
        timeline: ScalarTimeline,
        tables: Cotangents,
        rows: dict[int, slice],
    ) -> None:
        assert log.readouts is not None
        self._calls = log.readouts
        self._log = log
        self._timeline = timeline
        self._replayer = tape.replayer
        self._check = tape.check
        self._tables = tables
        self._rows = rows

    def times_in(self, n: int) -> Times:
        outputs = self._timeline.outputs or []
        return {row: outputs[row] for row in range(len(outputs))[self._rows.get(n, slice(0))]}

    def with_graphs(self, field: VectorField, n: int, step: Step) -> ResultsAndCotangents:
        """All readouts of step n, with their graphs."""
        ends = self._log.ends(n)
        times = self.times_in(n)
        return self.read(n, self._interpolant(field, step, ends, times), ends, times, checks=True)

    def read(
        self, n: int, interpolant: Interpolant, ends: Ends, times: Times, checks: bool
    ) -> ResultsAndCotangents:
        """The readouts at the `times`, from step n or from a substep of it, between `ends`."""
        results: State = []
        of_results: Cotangents = []
        for row, time in times.items():
            z = read_one(self._timeline, interpolant, ends, time)
            more, of_more = self._call(n, row, z, checks)
            results += more
            of_results += of_more
        return results, of_results

    def pulled_back(self, field: VectorField, n: int, step: Step) -> ResultsAndCotangents:
        """The step's ends and the stages of its interpolant, with the readouts' cotangents.

        This adds the gradients of the readout's own tensors to the totals.
        """
        times = self.times_in(n)
        if not times:
            return [], []
        ends = self._log.ends(n)
        interpolant = self._interpolant(field, step, ends, times)

        def read(leaves: State, row: int) -> ResultsAndCotangents:
            same = interpolant.with_tensors(leaves)
            return self.read(n, same, ends, {row: times[row]}, checks=True)

        tensors = interpolant.tensors()
        return tensors, pull_one_by_one(self._replayer, n, tensors, read, times)

    def of_states(self, n: int, state_at: Callable[[float], State]) -> Cotangents:
        """The cotangents of the states at `times_in(n)`, stacked. This adds to the totals too."""
        rows = []
        for row, time in self.times_in(n).items():
            z = fresh_leaves(state_at(time.value))
            with torch.enable_grad():
                results, of_results = self._call(n, row, z, checks=False)
            rows.append(filled(self._replayer.pull(results, of_results, z, step=n), z))
        return [torch.stack(member) for member in zip(*rows, strict=True)]

    def _interpolant(self, field: VectorField, step: Step, ends: Ends, times: Times) -> Interpolant:
        stepper = self._log.stepper
        return interpolant_for(stepper, field, self._timeline, step, ends, list(times.values()))

    def _call(self, n: int, row: int, z: State, checks: bool) -> ResultsAndCotangents:
        assert self._timeline.outputs is not None
        t = output_time(self._timeline, self._timeline.outputs[row])
        results = self._calls.replay(self._replayer, row, t, z)
        if checks:
            self._check.compare_digests(n, digest(results, z), self._calls.digest_of(row))
        return results, rows_of(self._tables, row)
