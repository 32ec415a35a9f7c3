"""The one autograd Function: it joins a finished forward pass to the graph, and runs the sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents
from aca._adjoint.higher_order import differentiable_sweep
from aca._adjoint.log import StepLog
from aca._adjoint.refinement import Refinement
from aca._adjoint.stores import Store
from aca._adjoint.sweep import Pullback, sweep
from aca._adjoint.tape import Checkpoints, Tape
from aca._forward.integrate import Trajectory
from aca._forward.progress import time_bar
from aca._replay.recorder import Recording
from aca._replay.replayer import Cotangents, Replayer
from aca._stats import Stats
from aca._torch.autograd import graph_is_retained, release_saved_tensors
from aca._torch.compiler import untraced
from aca.solvers.combine import State


class Targets:
    """Which of the field's tensors get gradients. By default, all that it used."""

    required: tuple[Tensor, ...] = ()
    """Tensors that get a gradient of zeros if the field did not use them."""

    def select(self, recording: Recording) -> list[Tensor | None]:
        """`recording.tensors`, with None in place of those that get no gradient."""
        return list(recording.tensors)


@dataclass(frozen=True)
class Adjoint:
    """All that a solve keeps for its backward pass."""

    log: StepLog
    store: Store
    recording: Recording
    """Its last tensor is the timeline's shift, if there is one."""
    make_tape: Callable[..., Tape]
    pullback: Pullback
    stats: Stats
    progress: bool
    refinement: Refinement | None
    unused: Sequence[Tensor] = ()
    """Required targets that the field did not use."""

    def attach(self, trajectory: Trajectory, z0: State, targets: Targets) -> Trajectory:
        """The trajectory as a function of `z0`, of the targets and of differentiable times."""
        recording, timeline, values = self.recording, self.log.timeline, trajectory.values
        if timeline.outputs is None:  # the caller may write into it, and the replay check needs it
            values = [member.clone() for member in values]
        inputs = targets.select(recording)
        if timeline.shift is not None:
            inputs.append(timeline.shift)
            recording = recording.with_tensor(timeline.shift)
        used = set(map(id, recording.tensors))
        unused = [tensor for tensor in targets.required if id(tensor) not in used]
        readings = self.refinement.readings if self.refinement else None
        adjoint = replace(self, recording=recording, unused=unused)
        results = _Attach.apply(adjoint, values + trajectory.pieces, *z0, *inputs, *unused)
        return trajectory._replace(
            values=list(results[: len(z0)]), pieces=list(results[len(z0) :]), readings=readings
        )


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adjoint: Adjoint, results: State, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.adjoint = adjoint
        # Saved this way, checkpoints obey `save_on_cpu` and an outer `checkpoint`.
        ctx.save_for_backward(*adjoint.store.lend())
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        adjoint, checkpoints = _unpack(ctx)
        context, needs_grad = adjoint.recording.context.copy(), ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *context.run(_backward, adjoint, checkpoints, needs_grad, list(cotangents)),
        )


@untraced
def _backward(
    adjoint: Adjoint, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
) -> Cotangents:
    log, members, create_graph = adjoint.log, len(checkpoints[0].z), torch.is_grad_enabled()
    replayer = Replayer(
        adjoint.recording, needs_grad[members:], checkpoints[0].z if create_graph else None
    )
    refinement, adjoint.stats.refined = adjoint.refinement, 0
    readings = refinement.readings.take() if refinement else []
    outputs = OutputCotangents(log, cotangents[:members], cotangents[members:], readings)
    refines = refinement is not None and refinement.applies(cotangents)
    bar = time_bar("backward", log.times[-1], log.times[0], adjoint.progress and not create_graph)
    count_before = replayer.field.count
    try:
        with replayer.replaying(), bar as show:
            parts = log, adjoint.store, checkpoints, replayer, outputs, show
            if create_graph:
                of_z0 = differentiable_sweep(Tape(*parts))
            elif refinement is not None and refines:
                wants_start = any(needs_grad[:members]) or log.timeline.shift is not None
                of_z0 = refinement.sweep(
                    adjoint.make_tape(*parts), adjoint.pullback, adjoint.stats, wants_start
                )
            else:
                of_z0 = sweep(adjoint.make_tape(*parts), adjoint.pullback)
    finally:
        checkpoints.clear()  # a traceback would keep them alive
        adjoint.stats.nfe_backward = replayer.field.count - count_before
    # The engine casts each total back to its tensor's dtype.
    return [*of_z0[:members], *replayer.totals, *map(torch.zeros_like, adjoint.unused)]


def _unpack(ctx: Any) -> tuple[Adjoint, Checkpoints]:
    saved = ctx.saved_tensors  # on a freed graph, this raises PyTorch's usual error
    adjoint: Adjoint = ctx.adjoint
    if not graph_is_retained():
        ctx.adjoint = None
        release_saved_tensors(ctx)
    return adjoint, adjoint.store.reclaim(saved)
