"""The one autograd Function: it joins a finished forward pass to the graph, and runs the sweep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents, any_given
from aca._adjoint.higher_order import differentiable_sweep
from aca._adjoint.pullbacks import Pullback
from aca._adjoint.stores import Checkpoints, Store
from aca._adjoint.tape import Retrace, Tape
from aca._forward.integrate import Trajectory
from aca._forward.progress import time_bar
from aca._replay.replayer import Cotangents, Replayer
from aca._stats import Stats
from aca._torch import graph_is_retained, release_saved_tensors, untraced
from aca.solvers.combine import State


@dataclass(frozen=True)
class Plan:
    """One solve's backward pass."""

    tape: Tape
    store: Store
    pullback: Callable[[Retrace, OutputCotangents], Pullback]
    stats: Stats
    progress: bool
    zeros_for: list[Tensor]
    """Tensors that the field did not use, and that are owed a gradient all the same."""


def attach(
    plan: Plan, trajectory: Trajectory, z0: State, tensors: Sequence[Tensor | None]
) -> Trajectory:
    """The trajectory as a function of `z0` and of the recording's tensors, where not None."""
    results = _Adjoint.apply(plan, trajectory, *z0, *tensors, *plan.zeros_for)
    return Trajectory(list(results[: len(z0)]), list(results[len(z0) :]), trajectory.crossing)


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, trajectory: Trajectory, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.plan = plan
        # Saved this way, checkpoints obey `save_on_cpu` and an outer `checkpoint`.
        ctx.save_for_backward(*plan.store.lend())
        ctx.set_materialize_grads(False)
        return (*trajectory.values, *trajectory.pieces)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, *_backward(ctx, list(cotangents)))


@untraced
def _backward(ctx: Any, cotangents: Cotangents) -> Cotangents:
    plan, held = _unpack(ctx)
    tape, members, create_graph = plan.tape, plan.tape.members, torch.is_grad_enabled()
    replayer = Replayer(tape.recording, ctx.needs_input_grad[2 + members :], create_graph)
    retrace = Retrace(tape, replayer)
    seeds = OutputCotangents(tape, cotangents[:members], cotangents[members:])
    count_before = replayer.field.count
    try:
        with replayer.replaying():
            if create_graph:
                of_z0 = differentiable_sweep(retrace, seeds, held)
            else:
                of_z0 = _sweep(plan, retrace, seeds, held)
    finally:
        held.clear()  # a traceback would keep it
        plan.stats.nfe_backward = replayer.field.count - count_before
    # The engine casts each total back to its tensor's dtype.
    return [*of_z0, *replayer.totals, *map(torch.zeros_like, plan.zeros_for)]


def _unpack(ctx: Any) -> tuple[Plan, Checkpoints]:
    saved = ctx.saved_tensors  # on a freed graph, this raises PyTorch's usual error
    plan: Plan = ctx.plan
    if not graph_is_retained():
        ctx.plan = None
        release_saved_tensors(ctx)
    return plan, plan.store.reclaim(saved)


def _sweep(plan: Plan, retrace: Retrace, seeds: OutputCotangents, held: Checkpoints) -> Cotangents:
    times, members = plan.tape.times, retrace.members
    pullback = plan.pullback(retrace, seeds)
    cotangent = seeds.of_result
    end = held[plan.tape.steps].state[:members]
    with time_bar("backward", times[-1], times[0], plan.progress) as reach:
        for rewound in plan.store.rewind(held, retrace, pullback.advance):
            if any_given(cotangent) or seeds.enter(rewound.n):
                cotangent = pullback(rewound, end, cotangent)
            end = rewound.checkpoint.state[:members]
            reach(times[rewound.n])
    pullback.finish()
    return cotangent[:members]
