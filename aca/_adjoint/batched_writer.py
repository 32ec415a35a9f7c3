"""Recording the steps in which some sample moved.

A replay skips some of the forward pass's evaluations: the guess at the first step, error estimates,
the search for events, and steps in which no sample moved. Where those changed the field's side
effects, the log keeps a snapshot from after them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from aca._adjoint.stores import Store
from aca._adjoint.tape import Checkpoint
from aca._problem.problem import BatchedProblem
from aca._replay.effects import Snapshot
from aca._replay.recorder import Recorder
from aca._stepping.batched.attempt import Listener, Report
from aca._stepping.batched.decisions import Decisions, EventHits, Summary
from aca._stepping.batched.finish import FinishedStep
from aca._stepping.event_function import EventFunction
from aca.solvers.combine import State
from aca.solvers.stepper import Carry, Interval, VectorField


class Entry(NamedTuple):
    """One step. Its arrays are on the host, and have an element per sample."""

    decisions: Decisions
    summary: Summary
    hits: list[np.ndarray] | None
    h: np.ndarray
    """The length of each accepted step, and 0 for the other samples."""


@dataclass
class BatchedLog:
    """Written by the forward pass, and only read afterwards."""

    problem: BatchedProblem
    times: list[float] = field(default_factory=list)
    """`Stats.step_times`."""
    entries: list[Entry] = field(default_factory=list)
    choices: dict[int, Any] = field(default_factory=dict)
    before_start: dict[int, Snapshot] = field(default_factory=dict)
    before_step: dict[int, Snapshot] = field(default_factory=dict)
    before_finish: dict[int, Snapshot] = field(default_factory=dict)
    fallback: State = field(default_factory=list)
    event: EventFunction | None = None
    lengths: list[int] = field(default_factory=list)
    """How many tensors each part of the `Results` has."""


class BatchedWriter(Listener):
    """Fills a log and a store. It must be made straight after the solve's first `start`."""

    records = True

    def __init__(self, problem: BatchedProblem, recorder: Recorder, store: Store) -> None:
        super().__init__(problem)
        self.log = BatchedLog(replace(problem, z0=[]))
        self._recorder, self._store = recorder, store
        self._before_start = self._after_finish = recorder.first_mark.snapshot
        self._after_start: Snapshot | None = self._now()

    def before_start(self) -> None:
        self._before_start, self._after_start = self._now(), None
        self._before_step: Snapshot | None = None
        self._choices = None

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Any:
        self._after_start = self._after_start or self._now()
        self._choices = super().choose(field, interval, z, carry)
        self._before_step = self._now()
        return self._choices

    def after_step(self) -> None:
        self._after_step = self._now()

    def before_finish(self) -> None:
        self._before_finish = self._now()

    def after_finish(
        self, finished: FinishedStep, report: Report, summary: Summary, hits: EventHits | None
    ) -> None:
        log, n = self.log, len(self.log.entries)
        for snapshots, replayed, actual in (
            (log.before_start, self._after_finish, self._before_start),
            (log.before_step, self._after_start, self._before_step),
            (log.before_finish, self._after_step, self._before_finish),
        ):
            if actual is not None and actual is not replayed:
                snapshots[n] = actual
        if self._choices is not None:
            log.choices[n] = self._choices
        on_host = hits and [x.cpu().numpy().reshape(len(report.t), -1).copy() for x in hits]
        with np.errstate(over="ignore"):
            log.entries.append(
                Entry(report.decisions, summary, on_host, report.h.astype(np.float32))
            )
        self._store.add(n, Checkpoint(finished.z0, [], self._before_start))
        self._after_finish = self._now()

    def _now(self) -> Snapshot:
        return self._recorder.mark().snapshot
