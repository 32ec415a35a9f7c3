"""The facts about a solve's accepted steps. Their inputs are kept apart, in a store."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from aca._problem.timeline import ScalarTimeline
from aca._replay.effects import Snapshot
from aca.solvers.stepper import Stepper


@dataclass
class ScalarLog:
    """Written by the forward pass, and only read afterwards. Step n starts at `times[n]`."""

    timeline: ScalarTimeline
    stepper: Stepper
    times: list[float]
    errors: list[float] = field(default_factory=list)
    """Each step's error estimate, in units of the tolerance."""
    choices: dict[int, Any] = field(default_factory=dict)
    """`Step.choices`, for the steps that made any."""
    before_start: dict[int, Snapshot] = field(default_factory=dict)
    """The side effects before `Stepper.start`, if a replay skips the work that led up to it."""
    before_step: dict[int, Snapshot] = field(default_factory=dict)
    """The same before `Stepper.step`: after a rejected attempt, for example."""
    before_reading: dict[int, tuple[int, Snapshot]] = field(default_factory=dict)
    """The same after a callback that had side effects, and how many evaluations after `step`."""

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    def ends(self, n: int) -> tuple[float, float]:
        return self.times[n], self.times[n + 1]

    def hands_on(self, n: int) -> bool:
        """Whether another step follows step n with no jump between, and so may use its carry."""
        return n + 1 < self.steps and not self.timeline.jumps_at(self.times[n + 1])
