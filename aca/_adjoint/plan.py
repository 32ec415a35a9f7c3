"""Which store holds a solve's checkpoints, and which pullback differentiates its steps."""

from __future__ import annotations

from aca._adjoint.backward import Sweeper
from aca._adjoint.drivers import ForwardPass
from aca._adjoint.reversible import Invert
from aca._adjoint.stores import Store, StoreAll, StoreSome
from aca._adjoint.sweep import Sweep
from aca._adjoint.tape import StepLog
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
        return Sweeper.of(problem, forward, recording, is_stagewise=problem.gradient == "stagewise")
