"""Which store holds a solve's checkpoints, and which pullback differentiates its steps."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from aca._adjoint.backward import Sweeper
from aca._adjoint.drivers import ForwardPass
from aca._adjoint.footprint import GraphSize, allocated_bytes
from aca._adjoint.kept import AllOrNone, GraphOrSlopeRecorder, KeptEvaluation, KeptEvaluations
from aca._adjoint.reversible import Invert
from aca._adjoint.stagewise import stage_by_stage
from aca._adjoint.stores import Store, StoreAll, StoreSome
from aca._adjoint.sweep import Sweep
from aca._adjoint.tape import StepLog
from aca._field.reach import Captured
from aca._field.recorder import Recorder, Recording
from aca._problem.problem import Problem
from aca._stats import Stats


class MemoryPlan:
    """The plan that the options `gradient` and `checkpoints` name. `Budget` works one out.

    A route calls these methods in order, after the field's first call.
    """

    def __init__(self, recorder: Recorder, stats: Stats) -> None:
        self.recorder = recorder
        """The field of the forward pass."""
        self._stats = stats

    def for_whole_steps(self, problem: Problem, factor: float) -> MemoryPlan | None:
        """The plan for a route that pulls back whole steps, in `factor` times the usual memory.

        None if there is no room for that. The default route does not call this.
        """
        return self

    def open_store(self, problem: Problem) -> Store:
        if problem.gradient == "reversible":
            return Invert(self._stats, problem.stepper)
        if problem.options.checkpoints is None:
            return StoreAll(self._stats)
        return StoreSome(self._stats, int(problem.options.checkpoints), problem.count_steps())

    def close_store(self, problem: Problem, log: StepLog) -> None:
        """Called after the last step, when the number of steps is known."""

    def make_sweep(self, problem: Problem, forward: ForwardPass, recording: Recording) -> Sweep:
        return Sweeper.of(problem, forward, recording, is_stagewise=False)


class Stagewise(MemoryPlan):
    """Pulls back one evaluation at a time. It keeps the slopes, if all fit in one graph's memory.

    Otherwise the state is a large part of the memory, and less memory is what was asked for.
    """

    recorder: GraphOrSlopeRecorder

    def __init__(self, problem: Problem, captured: Captured, stats: Stats) -> None:
        self._size = GraphSize(None)
        learned_times = problem.given_learned_times()
        field = problem.field
        recorder = GraphOrSlopeRecorder(field, captured, problem.z0, learned_times, self._size)
        super().__init__(recorder, stats)

    def open_store(self, problem: Problem) -> Store:
        graph = self._size.graph + self._size.recomputed
        count = graph // slope_bytes(problem, self.recorder)
        self.recorder.keep_slopes(AllOrNone(problem.least_among_ranks(count)))
        return super().open_store(problem)

    def make_sweep(self, problem: Problem, forward: ForwardPass, recording: Recording) -> Sweep:
        return stagewise_sweeper(problem, forward, recording, self.recorder.kept)


def stagewise_sweeper(
    problem: Problem,
    forward: ForwardPass,
    recording: Recording,
    slopes: KeptEvaluations[KeptEvaluation] | None,
) -> Sweeper:
    sweeper = Sweeper.of(problem, forward, recording, is_stagewise=True)
    return replace(sweeper, pullback=partial(stage_by_stage, kept=slopes))


def slope_bytes(problem: Problem, recorder: Recorder) -> int:
    """The memory that each kept slope takes."""
    return max(allocated_bytes(problem.z0) + recorder.snapshot_bytes(), 1)
