"""Recording the turns in which some sample moved, and taking them again.

A replay skips some of the forward pass's evaluations: the guess at the first step, error estimates,
the search for events, and turns in which no sample moved. Where those changed the field's side
effects, the log keeps a snapshot from after them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.stores import Store
from aca._adjoint.tape import BaseTape, Checkpoint
from aca._forward.dense import Reading
from aca._forward.event_function import EXACT_DERIVATIVES, EventFunction
from aca._problem.problem import TurnProblem
from aca._replay.effects import Snapshot
from aca._replay.recorder import Recorder
from aca._replay.replayer import Cotangents, fresh_leaves
from aca._turns.attempt import Listener, Report
from aca._turns.finish import Finisher, Turn
from aca._turns.move import Hit, Move, Summary, to_device
from aca._turns.results import Results, event_rows, rows_of
from aca._turns.step import TurnCurve, UnitStep
from aca.solvers.combine import State
from aca.solvers.stepper import Carry, Interval, Step, VectorField


class Entry(NamedTuple):
    """One turn. Its arrays are on the host, and have an element per sample."""

    move: Move
    summary: Summary
    hit: list[np.ndarray] | None
    h: np.ndarray
    """The length of each accepted step, and 0 for the other samples."""
    error: np.ndarray
    motion: np.ndarray


@dataclass
class TurnLog:
    """Written by the forward pass, and only read afterwards."""

    problem: TurnProblem
    times: list[float] = field(default_factory=list)
    """`Stats.step_times`."""
    entries: list[Entry] = field(default_factory=list)
    choices: dict[int, Any] = field(default_factory=dict)
    before_start: dict[int, Snapshot] = field(default_factory=dict)
    before_step: dict[int, Snapshot] = field(default_factory=dict)
    before_finish: dict[int, Snapshot] = field(default_factory=dict)
    rest: State = field(default_factory=list)
    event: EventFunction | None = None
    lengths: list[int] = field(default_factory=list)
    """How many tensors each part of the `Results` has."""


class TurnWriter(Listener):
    """Fills a log and a store. It must be made straight after the solve's first `start`."""

    records = True

    def __init__(self, problem: TurnProblem, recorder: Recorder, store: Store) -> None:
        super().__init__(problem)
        self.log = TurnLog(replace(problem, z0=[]))
        self._recorder, self._store = recorder, store
        self._before_start = self._after_turn = recorder.first_mark.snapshot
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

    def after_turn(self, turn: Turn, report: Report, summary: Summary, hit: Hit | None) -> None:
        log, n = self.log, len(self.log.entries)
        for snapshots, replayed, actual in (
            (log.before_start, self._after_turn, self._before_start),
            (log.before_step, self._after_start, self._before_step),
            (log.before_finish, self._after_step, self._before_finish),
        ):
            if actual is not None and actual is not replayed:
                snapshots[n] = actual
        if self._choices is not None:
            log.choices[n] = self._choices
        on_host = hit and [x.cpu().numpy().reshape(len(report.t), -1).copy() for x in hit]
        with np.errstate(over="ignore"):
            sizes = [x.astype(np.float32) for x in (report.h, report.error, report.motion)]
        log.entries.append(Entry(report.move, summary, on_host, *sizes))
        self._store.add(n, Checkpoint(turn.z0, [], self._before_start))
        self._after_turn = self._now()

    def _now(self) -> Snapshot:
        return self._recorder.mark().snapshot


class TurnTape(BaseTape):
    """The recorded turns during one backward pass."""

    def __init__(
        self, log: TurnLog, cotangents: Cotangents, readings: list[Reading], *parts: Any
    ) -> None:
        """`parts` are the arguments of `BaseTape` that follow the times."""
        super().__init__(log.times, *parts)
        self.log, self.problem, self.dense_readings = log, log.problem, readings
        if log.problem.schedule.shift is not None:
            schedule = replace(log.problem.schedule, shift=self.replayer.targets[-1])
            self.problem = replace(log.problem, schedule=schedule)
        self.cotangents = Results.from_flat(cotangents, log.lengths)
        self.last_cotangent = self.cotangents.state
        orders = EXACT_DERIVATIVES if torch.is_grad_enabled() else 1
        self._finisher = Finisher(self.problem, log.event, orders)
        self._is_rest_smooth: bool | None = None
        self._latest: tuple[int, Move, Hit | None] | None = None

    def decisions(self, n: int) -> tuple[Move, Hit | None]:
        """Turn n's move and events, on the device."""
        if self._latest is None or self._latest[0] != n:
            entry, like, hit = self.log.entries[n], self.problem.schedule.start, None
            if entry.hit is not None:
                columns = Hit(*(to_device(x, like) for x in entry.hit))
                hit = Hit(*(x[..., 0] for x in columns))._replace(fired=columns.fired)
            self._latest = n, Move(*(to_device(x, like) for x in entry.move)), hit
        return self._latest[1:]

    def take(self, field: VectorField, n: int, state: State, effects: Snapshot) -> Turn:
        move, summary = self.decisions(n)[0], self.log.entries[n].summary
        curve = self.step(field, n, state, effects).curve_for(move, summary)
        return self.finish_turn(field, n, state[-1], curve)

    def step(self, field: VectorField, n: int, state: State, effects: Snapshot) -> UnitStep:
        log, problem, (move, _), (*z, t) = self.log, self.problem, self.decisions(n), state

        def resume(*_: Any) -> Any:
            if n in log.before_step:
                self.replayer.effects.restore(log.before_step[n])
            return log.choices.get(n)

        live = None if log.entries[n].summary.all_live else move.live
        if live is not None and self._is_rest_smooth is None:
            self._is_rest_smooth = self._test_rest(effects)
        self.replayer.effects.restore(effects)
        end = problem.schedule.with_grad(move.end, move.stop)
        is_smooth = bool(self._is_rest_smooth)
        return UnitStep(problem, field, t, end, z, live, log.rest, is_smooth).take(resume)

    def _test_rest(self, effects: Snapshot) -> bool:
        """Whether the field's derivative is finite where the idle samples are evaluated."""
        schedule, z = self.log.problem.schedule, fresh_leaves(self.log.rest)
        if not schedule.start.is_cpu:
            return False  # asking would take a wait, which costs more than the guards
        self.replayer.effects.restore(effects)
        with torch.enable_grad():
            slope = self.replayer(schedule.interval(schedule.start, schedule.start).first, z)
        pulled = self.replayer.pull_to_inputs(slope, list(map(torch.zeros_like, slope)), z)
        return not any(x is not None and bool(x.any()) for x in pulled)

    def finish_turn(
        self, field: VectorField, n: int, t: Tensor, curve: TurnCurve, by_sample: bool = False
    ) -> Turn:
        """With `by_sample`, every reading of the curve has a column for each sample."""
        log, (move, hit), summary = self.log, self.decisions(n), self.log.entries[n].summary
        summary = summary._replace(pairs=None) if by_sample else summary
        if n in log.before_finish:
            self.replayer.effects.restore(log.before_finish[n])
        return self._finisher(field, t, curve, move, summary, hit, log.rest)

    def after(self, n: int, step: Step) -> Checkpoint:
        effects = self.log.before_start.get(n + 1) or self.replayer.effects.snapshot()
        return Checkpoint(step.z1, [], effects)

    def is_read(self, n: int) -> bool:
        entry = self.log.entries[n]
        return bool(entry.summary.width or entry.hit or self.cotangents.pieces)

    def readings(self, field: VectorField, n: int, step: Step) -> tuple[State, Cotangents]:
        """The outputs, the time of any event, and last the piece."""
        turn, given, hit = cast(Turn, step), self.cotangents, self.decisions(n)[1]
        results, weights = [*turn.outputs], []
        if turn.output_index is not None:
            weights = [x if x is None else x[turn.output_index] for x in given.outputs]
        if hit is not None and given.event_times[0] is not None:
            results.append(turn.z1[-1][None])
            weights.append(rows_of(given.event_times[0], event_rows(hit)))
        return results + turn.piece, weights + [x if x is None else x[n] for x in given.pieces]
