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
from aca._adjoint.tape import BaseTape, Checkpoints
from aca._forward.progress import time_bar
from aca._refine.refinement import Refinement
from aca._refine.refiner import Refiner
from aca._replay.replayer import Cotangents, Replayer
from aca._stats import Stats


class Replay(NamedTuple):
    """A way to take the steps again."""

    open_tape: Callable[..., BaseTape]
    """Takes the cotangents, the readings of dense output, and the arguments of `BaseTape`."""
    pullback: Pullback

    @classmethod
    def eager(cls, open_tape: Callable[..., BaseTape], by_stages: bool) -> Replay:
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

    def __call__(
        self,
        checkpoints: Checkpoints,
        replayer: Replayer,
        cotangents: Cotangents,
    ) -> Cotangents | None:
        refinement, create_graph = self.refinement, torch.is_grad_enabled()
        readings = refinement.readings.take() if refinement else []
        shown = self.progress and not create_graph
        with time_bar("backward", self.times[-1], self.times[0], shown) as show:

            def open_tape(replay: Replay, held: Checkpoints, show: Any = show) -> BaseTape:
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
                split = (
                    Refiner(refinement, tape, self.stats).split_steps(splits) if refinement else {}
                )
                return differentiable_sweep(tape, split)
            replay = self.compiled or self.eager
            tape = open_tape(replay, checkpoints)
            if refinement is None or is_opaque:
                return sweep(tape, replay.pullback)
            return Refiner(refinement, tape, self.stats).sweep(replay.pullback)
