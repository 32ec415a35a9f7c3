"""The facts about a solve's accepted steps. Their inputs are kept apart, in a store."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from aca._field.side_effects_effects import Snapshot
from aca._problem.problem import BatchedProblem
from aca._problem.timelines import ScalarTimeline
from aca._stepping.batched.step_decisions import Decisions, Summary
from aca._stepping.events_event_function import EventFunction
from aca.solvers.algebra_combine import State
from aca.solvers.stepper import Stepper


@dataclass(kw_only=True)
class StepLog:
    """Written by the forward pass, and only read afterwards. Step n starts at `times[n]`."""

    times: list[float]
    choices: dict[int, Any] = field(default_factory=dict)
    """`Step.choices`, for the steps that made any."""
    before_start: dict[int, Snapshot] = field(default_factory=dict)
    """The side effects before `Stepper.start`, if a replay skips the work that led up to it."""
    before_step: dict[int, Snapshot] = field(default_factory=dict)
    """The same before `Stepper.step`: after a rejected attempt, for example."""

    @property
    def steps(self) -> int:
        return len(self.times) - 1


@dataclass(kw_only=True)
class ScalarLog(StepLog):
    timeline: ScalarTimeline
    stepper: Stepper
    errors: list[float] = field(default_factory=list)
    """Each step's error estimate, in units of the tolerance."""
    before_reading: dict[int, tuple[int, Snapshot]] = field(default_factory=dict)
    """How many evaluations after `step` a callback changed the side effects, and to what."""

    def ends(self, n: int) -> tuple[float, float]:
        return self.times[n], self.times[n + 1]

    def hands_on(self, n: int) -> bool:
        """Whether another step follows step n with no jump between, and so may use its carry."""
        return n + 1 < self.steps and not self.timeline.jumps_at(self.times[n + 1])


class Entry(NamedTuple):
    """One batched step. Its arrays are on the host, and have an element per sample."""

    decisions: Decisions
    summary: Summary
    hits: list[np.ndarray] | None
    h: np.ndarray
    """The length of each accepted step, and 0 for the other samples."""


@dataclass(kw_only=True)
class BatchedLog(StepLog):
    """Its `times` are those of the sample that is furthest behind."""

    problem: BatchedProblem
    entries: list[Entry] = field(default_factory=list)
    before_finish: dict[int, Snapshot] = field(default_factory=dict)
    """The side effects before the outputs and resets, which follow the search for events."""
    fallback: State = field(default_factory=list)
    event: EventFunction | None = None
    lengths: list[int] = field(default_factory=list)
    """How many tensors each part of the `Results` has."""
