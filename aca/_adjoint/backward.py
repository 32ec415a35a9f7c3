"""One backward pass: the choice among the plain, the refining and the differentiable sweep."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from aca._adjoint.cotangents import any_batched
from aca._adjoint.refine.own_graph import Measured, OwnGraph
from aca._adjoint.refine.refiner import Refinement, Refiner
from aca._adjoint.stores import Store
from aca._adjoint.sweep import Pullback, differentiable_sweep, sweep
from aca._adjoint.tape import Checkpoints, Tape, TapeInputs
from aca._errors import Interrupted, SolveError
from aca._field.replayer import Cotangents, Replayer
from aca._stats import Stats
from aca._stepping.dense import Reading
from aca._stepping.progress import time_bar
from aca.solvers.stepper import VectorField

GiveUp = Callable[[list[int], Cotangents, list[Reading]], tuple[Cotangents, list[Reading]]]
"""Marks samples as failed, and returns the cotangents and the readings without theirs."""


class TapeAndPullback(NamedTuple):
    """A way to take the steps again."""

    open_tape: Callable[[TapeInputs], Tape]
    pullback: Pullback


@dataclass(frozen=True)
class BackwardPass:
    """A `Backward`. Each call opens a tape of its own."""

    eager: TapeAndPullback
    compiled: TapeAndPullback | None
    """Its graphs take plain tensors, so `create_graph` and batched cotangents do not use it."""
    times: Sequence[float]
    store: Store
    refinement: Refinement | None
    stats: Stats
    progress: bool
    give_up: GiveUp | None = None
    """Only with on_failure="stop"."""
    graph: OwnGraph | None = None
    measured: Measured | None = None

    def pull_own_graph(
        self, checkpoints: Checkpoints, is_wanted: list[bool], cotangents: Cotangents
    ) -> tuple[Cotangents, BackwardPass]:
        assert self.graph is not None
        gradients, measured = self.graph.pull(checkpoints, is_wanted, cotangents)
        return gradients, replace(self, measured=measured)

    @property
    def has_own_graph(self) -> bool:
        return self.graph is not None

    def __call__(
        self,
        checkpoints: Checkpoints,
        replayer: Replayer,
        cotangents: Cotangents,
    ) -> Cotangents | None:
        readings = self.refinement.readings.take() if self.refinement else []
        given_up: set[int] = set()
        while True:
            # A sweep uses up its checkpoints, and one that gives up on a sample begins again.
            positions = self.store.lasting(checkpoints) if self.give_up else []
            lasting = {n: checkpoints[n] for n in positions}
            try:
                return self._sweep(checkpoints, replayer, cotangents, readings)
            except Interrupted as cause:
                if self.give_up is None or given_up.issuperset(cause.samples):
                    raise self._error(cause) from None
                given_up.update(cause.samples)
                cotangents, readings = self.give_up(cause.samples, cotangents, readings)
            checkpoints = lasting
            replayer.roll_back(to_start=True)

    def _error(self, cause: Interrupted) -> SolveError:
        whose = f" of sample {cause.samples[0]}" if cause.samples else ""
        message = f"The backward pass{whose} stopped: {cause.reason}. {cause.advice}"
        return cause.kind(message, math.nan if cause.t is None else cause.t, cause.h, self.stats)

    def _sweep(
        self,
        checkpoints: Checkpoints,
        replayer: Replayer,
        cotangents: Cotangents,
        readings: list[Reading],
    ) -> Cotangents | None:
        refinement, create_graph = self.refinement, torch.is_grad_enabled()
        shown = self.progress and not create_graph
        with time_bar("backward", self.times[-1], self.times[0], shown) as show:

            def open_tape(replay: TapeAndPullback, held: Checkpoints, show: Any = show) -> Tape:
                return replay.open_tape(
                    TapeInputs(cotangents, readings, held, self.store.rewind, replayer, show)
                )

            if refinement is not None and self.measured is not None:
                trial = open_tape(self.eager, dict(checkpoints), lambda t: None)
                if Refiner(refinement, trial, self.stats).passes_all(
                    self.measured, self.eager.pullback
                ):
                    return None
                replayer.roll_back(to_start=True)
            splits = {}
            cannot_read_cotangents = create_graph or any_batched(cotangents)
            if refinement is not None and cannot_read_cotangents:
                with torch.no_grad():
                    trial = open_tape(self.eager, dict(checkpoints), lambda t: None)
                    splits = Refiner(refinement, trial, self.stats).find_substeps()
            if cannot_read_cotangents and not splits and replayer.recording.has_graph:
                return None
            if create_graph or splits:
                tape = open_tape(self.eager, checkpoints)
                refiner = Refiner(refinement, tape, self.stats) if refinement else None
                return differentiable_sweep(tape, refiner.split_steps(splits) if refiner else {})
            replay = self.eager if cannot_read_cotangents else self.compiled or self.eager
            tape = open_tape(replay, checkpoints)
            if refinement is None or cannot_read_cotangents:
                return sweep(tape, replay.pullback)
            return Refiner(refinement, tape, self.stats).sweep(replay.pullback)

    @torch.no_grad()
    def rehearse(
        self, checkpoints: Checkpoints, replayer: Replayer, results: int, field: VectorField
    ) -> None:
        inputs = TapeInputs(
            [None] * results, [], checkpoints, self.store.rewind, replayer, lambda t: None
        )
        tape = self.eager.open_tape(inputs)
        checkpoint = checkpoints[0]._replace(carried=[])
        for n in range(tape.steps):
            checkpoint = tape.after(n, tape.take(field, n, checkpoint.state, checkpoint.effects))
