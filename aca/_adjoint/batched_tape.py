"""Taking the recorded turns again."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from aca._adjoint.batched_writer import TurnLog
from aca._adjoint.cotangents import add, any_batched
from aca._adjoint.tape import BaseTape, Checkpoint, StepInput
from aca._replay.effects import Snapshot
from aca._replay.replayer import Cotangents, fresh_leaves
from aca._stepping.batched.decisions import Hit, Move, MoveOnDevice, to_device
from aca._stepping.batched.finish import Finisher, Turn
from aca._stepping.batched.outputs import find_slots, pull_outputs
from aca._stepping.batched.results import Results, event_rows, named_rows
from aca._stepping.batched.step import UNIT, TurnCurve, UnitStep
from aca._stepping.dense import Reading
from aca._stepping.event_function import EXACT_DERIVATIVES
from aca._stepping.interpolant import Curve
from aca.solvers.combine import State
from aca.solvers.order import Array
from aca.solvers.stepper import Step, Stepping, VectorField


class TurnTape(BaseTape):
    """The recorded turns during one backward pass."""

    def __init__(
        self, log: TurnLog, cotangents: Cotangents, readings: list[Reading], *parts: Any
    ) -> None:
        """`parts` are the arguments of `BaseTape` that follow the times."""
        super().__init__(log.times, *parts)
        self.log, self.problem, self.dense_readings = log, log.problem, readings
        self.stepper = log.problem.stepper
        if log.problem.schedule.shift is not None:
            shift, totals = self.replayer.targets[-1], self.replayer.totals
            is_table = log.problem.options.grid is not None and shift.is_leaf and shift.dim() > 1
            is_sparse = is_table and shift.is_cpu and not any_batched(cotangents)
            schedule = replace(log.problem.schedule, shift=shift, has_sparse_gradient=is_sparse)
            totals[-1] = torch.zeros_like(shift) if is_sparse else None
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
            self._latest = n, cast(Move, MoveOnDevice(entry.move, like)), hit
        return self._latest[1:]

    def lengths(self, n: int) -> Array:
        return self.log.entries[n].h.astype(float)

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Turn:
        move, summary = self.decisions(n)[0], self.log.entries[n].summary
        curve = self.step(field, n, state, effects, stepper).curve_for(move, summary)
        return self.finish_turn(field, n, state[-1], curve)

    def replay(
        self, field: VectorField, step_input: StepInput, state: State, stepper: Stepping | None
    ) -> Step:
        """A plain turn is taken only as far as its curve. `results` knows the rest."""
        n, checkpoint, end, slack = step_input
        if not self.is_plain(n):
            return super().replay(field, step_input, state, stepper)
        move, summary = self.decisions(n)[0], self.log.entries[n].summary
        curve = self.step(field, n, state, checkpoint.effects, stepper).curve_for(move, summary)
        self.check.compare(n, curve.z0, curve.z1, end[:-1], slack)
        return Step(UNIT, state, curve.z1, curve.stages)

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> tuple[State, Cotangents]:
        if isinstance(step, Turn):
            return super().results(field, n, step, cotangent)
        of_input, of_curve = self.pull_plain(n, step.z0[-1], cotangent)
        return [*step.z0, *step.z1, *chain(*step.stages)], of_input + of_curve

    def is_plain(self, n: int) -> bool:
        """Whether nothing follows turn n's steps but outputs at constant times."""
        entry, problem = self.log.entries[n], self.problem
        return not (
            entry.hit or entry.summary.jumps or problem.times_have_grad or self.cotangents.pieces
        )

    def pull_plain(self, n: int, t: Tensor, cotangent: Cotangents) -> tuple[Cotangents, Cotangents]:
        """The cotangents of a plain turn's input, and of its curve's end and stages.

        Outputs are linear in those, and so need no graph.
        """
        (*of_z1, of_t), summary = cotangent, self.log.entries[n].summary
        interpolant, move = self.problem.stepper.interpolant, self.decisions(n)[0]
        rows: list[Cotangents] = [
            [None] * len(of_z1) for _ in range(1 + len(interpolant.stages) * summary.reads)
        ]
        if summary.width:
            slots = find_slots(self.problem.schedule, move, summary, t.detach(), move.end)
            curve = Curve([], [], [], interpolant.weights)
            for m, table in enumerate(self.cotangents.outputs):
                for row, part in zip(
                    rows, () if table is None else pull_outputs(curve, slots, table), strict=False
                ):
                    row[m] = part
        of_z0, *of_stages = rows
        if not summary.reads:  # each output is the result of its step
            of_z0, of_z1 = [None] * len(of_z1), add(of_z1, of_z0)
        return [*of_z0, of_t], [*of_z1, *chain(*of_stages)]

    def step(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> UnitStep:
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
        return UnitStep(problem, field, t, end, z, live, log.rest, is_smooth).take(
            resume, stepper=stepper
        )

    def _test_rest(self, effects: Snapshot) -> bool:
        """Whether the field's derivative is finite where the idle samples are evaluated."""
        schedule, z = self.log.problem.schedule, fresh_leaves(self.log.rest)
        if not schedule.start.is_cpu:
            return False  # asking would take a wait, which costs more than the guards
        self.replayer.effects.restore(effects)
        with torch.enable_grad():
            slope = self.replayer(schedule.interval(schedule.start, schedule.start).first, z)
        pulled = self.replayer.pull_apart(slope, list(map(torch.zeros_like, slope)), z, step=0)
        return not any(x is not None and bool(x.any()) for x in pulled.cotangent)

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
        return bool(
            entry.summary.width or entry.summary.jumps or entry.hit or self.cotangents.pieces
        )

    def readings(self, field: VectorField, n: int, step: Step) -> tuple[State, Cotangents]:
        """The outputs, the time of any event, and last the piece."""
        turn, given, hit = cast(Turn, step), self.cotangents, self.decisions(n)[1]
        results, weights = [*turn.outputs], []
        if turn.output_index is not None:
            weights = [x if x is None else x[turn.output_index] for x in given.outputs]
        if hit is not None and given.event_times[0] is not None:
            results.append(turn.z1[-1][None])
            weights.append(named_rows(given.event_times[0], event_rows(hit)))
        return results + turn.piece, weights + [x if x is None else x[n] for x in given.pieces]
