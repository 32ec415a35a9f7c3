"""One backward pass: the choice among the plain, the refining and the differentiable sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from aca._adjoint.higher_order import differentiable_sweep
from aca._adjoint.refinement import Refinement
from aca._adjoint.stores import Store
from aca._adjoint.sweep import Pullback, sweep
from aca._adjoint.tape import BaseTape, Checkpoints
from aca._forward.progress import time_bar
from aca._replay.replayer import Cotangents, Replayer
from aca._stats import Stats


@dataclass(frozen=True)
class BackwardPass:
    """A `Backward`. Each call opens a tape of its own."""

    open_tape: Callable[..., BaseTape]
    """Takes the cotangents, the readings of dense output, and the arguments of `BaseTape`."""
    open_fast_tape: Callable[..., BaseTape]
    """The same, or a compiled tape, whose graphs cannot be differentiated again."""
    times: Sequence[float]
    store: Store
    pullback: Pullback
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
            open_tape = self.open_tape if create_graph else self.open_fast_tape
            tape = open_tape(cotangents, readings, self.store, checkpoints, replayer, show)
            if create_graph:
                return differentiable_sweep(tape)
            if refinement is not None and refines:
                return refinement.sweep(tape, self.pullback, self.stats, wants_start)
            return sweep(tape, self.pullback)
