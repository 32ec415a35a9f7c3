"""One backward pass: the choice among the plain, the refining and the differentiable sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from aca._adjoint.higher_order import differentiable_sweep
from aca._adjoint.refinement import Refinement
from aca._adjoint.stagewise import stage_by_stage
from aca._adjoint.stores import Store
from aca._adjoint.sweep import Pullback, sweep, whole_step
from aca._adjoint.tape import BaseTape, Checkpoints
from aca._forward.progress import time_bar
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
        wants_start: bool,
    ) -> Cotangents:
        refinement, create_graph = self.refinement, torch.is_grad_enabled()
        readings = refinement.readings.take() if refinement else []
        refines = refinement is not None and refinement.applies(cotangents)
        shown = self.progress and not create_graph
        with time_bar("backward", self.times[-1], self.times[0], shown) as show:
            open_tape, pullback = self.eager if create_graph else self.compiled or self.eager
            tape = open_tape(cotangents, readings, self.store, checkpoints, replayer, show)
            if create_graph:
                return differentiable_sweep(tape)
            if refinement is not None and refines:
                return refinement.sweep(tape, pullback, self.stats, wants_start)
            return sweep(tape, pullback)
