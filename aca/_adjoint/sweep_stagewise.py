"""A pullback that holds the graph of one evaluation at a time (Matsubara et al., NeurIPS 2021)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from aca._adjoint.sweep import Measuring, whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._field.field import without_graph
from aca._field.replayer import Cotangents, Replayer, fresh_leaves
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.stepper import Transform, VectorField


def stage_by_stage(
    tape: Tape, step_input: StepInput, cotangent: Cotangents, estimator: Measuring | None
) -> Cotangents:
    """Like `whole_step`, at the cost of one more pass over the stages."""
    return whole_step(
        tape, step_input, cotangent, estimator, stagewise_field(tape.replayer, step_input.n)
    )


def stagewise_field(replayer: Replayer, n: int) -> VectorField:
    """A field for step n whose evaluations are single graph nodes, which keep only their inputs."""

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return list(_Evaluation.apply(replayer, n, transform, t, *z, *replayer.targets))

    return field


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        replayer: Replayer,
        n: int,
        transform: Transform | None,
        t: Scalar,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        z = inputs[: len(inputs) - len(replayer.targets)]
        ctx.call = replayer, n, transform, replayer.effects.snapshot()
        ctx.t = t.detach() if isinstance(t, Tensor) else t
        ctx.save_for_backward(*z)
        ctx.set_materialize_grads(False)
        # Grad is on although the graph is dropped. Some kernels differ without it, and the replay
        # check must see the same computation that `backward` differentiates.
        with torch.enable_grad():
            return tuple(without_graph(replayer(ctx.t, fresh_leaves(z), transform)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        replayer, n, transform, effects = ctx.call
        times = fresh_leaves([ctx.t]) if ctx.needs_input_grad[3] else []
        z = fresh_leaves(ctx.saved_tensors)
        replayer.effects.restore(effects)
        with torch.enable_grad():
            slope = replayer(times[0] if times else ctx.t, z, transform)
        pulled = replayer.pull_without_adding(slope, list(cotangents), [*times, *z], step=n)
        return (*[None] * (4 - len(times)), *pulled.cotangent, *pulled.gradients)
