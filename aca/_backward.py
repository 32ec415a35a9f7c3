"""One backward pass: the choice among the plain, the refining and the differentiable sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from aca._adjoint.cotangents import any_batched
from aca._adjoint.higher_order import differentiable_sweep
from aca._adjoint.stagewise import stage_by_stage
from aca._adjoint.stores import Store
from aca._adjoint.sweep import Pullback, sweep, whole_step
from aca._adjoint.tape import Checkpoints, Tape
from aca._errors import SolveError
from aca._refine.refinement import Refinement
from aca._refine.refiner import Refiner
from aca._replay.replayer import Cotangents, Replayer
from aca._stats import Stats
from aca._stepping.dense import Reading
from aca._stepping.progress import time_bar
from aca.solvers.stepper import VectorField

GiveUp = Callable[[list[int], Cotangents, list[Reading]], tuple[Cotangents, list[Reading]]]
"""Marks samples as failed, and returns the cotangents and the readings without theirs."""


class Replay(NamedTuple):
    """A way to take the steps again."""

    open_tape: Callable[..., Tape]
    """Takes the cotangents, the readings of dense output, and the arguments of `Tape`."""
    pullback: Pullback

    @classmethod
    def eager(cls, open_tape: Callable[..., Tape], by_stages: bool) -> Replay:
        return cls(open_tape, stage_by_stage if by_stages else whole_step)


@dataclass(frozen=True)
class BackwardPass:
    """A `Backward`. Each call opens a tape of its own."""

    eager: Replay
    compiled: Replay | None
    """Its graphs cannot be differentiated again, so `create_graph` does not use it."""
    times: Sequence[float]
    store: Store
    refinement: Refinement | None
    stats: Stats
    progress: bool
    give_up: GiveUp | None = None
    """Only with on_failure="stop"."""

    def __call__(
        self,
        checkpoints: Checkpoints,
        replayer: Replayer,
        cotangents: Cotangents,
    ) -> Cotangents | None:
        readings = self.refinement.readings.take() if self.refinement else []
        given_up: set[int] = set()
        while True:
            refiners: list[Refiner] = []
            lasting = {n: checkpoints[n] for n in self.store.lasting(checkpoints) if self.give_up}
            try:
                return self._sweep(checkpoints, replayer, cotangents, readings, refiners)
            except SolveError:
                samples = refiners[-1].failed_samples if refiners else []
                if self.give_up is None or given_up.issuperset(samples):
                    raise
            # Their later steps are in the totals already, so begin again.
            given_up.update(samples)
            cotangents, readings = self.give_up(samples, cotangents, readings)
            checkpoints, replayer.totals = lasting, [None] * len(replayer.totals)

    def _sweep(
        self,
        checkpoints: Checkpoints,
        replayer: Replayer,
        cotangents: Cotangents,
        readings: list[Reading],
        refiners: list[Refiner],
    ) -> Cotangents | None:
        refinement, create_graph = self.refinement, torch.is_grad_enabled()
        shown = self.progress and not create_graph
        with time_bar("backward", self.times[-1], self.times[0], shown) as show:

            def open_tape(replay: Replay, held: Checkpoints, show: Any = show) -> Tape:
                return replay.open_tape(cotangents, readings, self.store, held, replayer, show)

            splits = {}
            is_opaque = create_graph or any_batched(cotangents)
            if refinement is not None and is_opaque:
                with torch.no_grad():
                    trial = open_tape(self.eager, dict(checkpoints), lambda t: None)
                    splits = Refiner(refinement, trial, self.stats).find_substeps()
            if is_opaque and not splits and replayer.recording.is_plain is not None:
                return None
            if create_graph or splits:
                tape = open_tape(self.eager, checkpoints)
                refiner = Refiner(refinement, tape, self.stats) if refinement else None
                return differentiable_sweep(tape, refiner.split_steps(splits) if refiner else {})
            replay = self.compiled or self.eager
            tape = open_tape(replay, checkpoints)
            if refinement is None or is_opaque:
                return sweep(tape, replay.pullback)
            refiners.append(Refiner(refinement, tape, self.stats))
            return refiners[-1].sweep(replay.pullback)

    @torch.no_grad()
    def rehearse(
        self, checkpoints: Checkpoints, replayer: Replayer, results: int, field: VectorField
    ) -> None:
        parts = self.store, checkpoints, replayer, lambda t: None
        tape = self.eager.open_tape([None] * results, [], *parts)
        checkpoint = checkpoints[0]._replace(carried=[])
        for n in range(tape.steps):
            checkpoint = tape.after(n, tape.take(field, n, checkpoint.state, checkpoint.effects))
