"""The checkpoint adjoint itself: rebuild a step, pull the cotangent back, let the graph go."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from aca._adjoint.cotangents import any_given
from aca._adjoint.tape import Checkpoint, StepInput, Tape, TapeInputs
from aca._field.field import without_graph
from aca._field.replayer import (
    Cotangents,
    Pulled,
    Replayer,
    entangled,
    fresh_leaves,
    take_back_double_counts,
    with_weights,
)
from aca._torch.graphs import edge_of, safe_to_walk, survey
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Stepping, Transform, VectorField

Pull = Callable[[State, Cotangents, State, bool], Pulled]
"""Takes results, their cotangents, the inputs to pull back to, and whether to keep the graph."""


class Measuring(Stepping, Protocol):
    """Takes a step in the stepper's place, and then measures the error of its pullback."""

    norms: torch.Tensor

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled: ...


Pullback = Callable[[Any, StepInput, Cotangents, Measuring | None], Cotangents]
"""Takes a tape, a step and the cotangent of its result, and returns the cotangent of its input.

If it is given an estimator, it also leaves its measurements there.
"""

Sweep = Callable[[TapeInputs], Cotangents | None]
"""Returns the cotangent of z0, and leaves the other gradients in the replayer's totals.

One that only checks a gradient, as that of the checked graph does, returns None if all is well.
"""

SweepWrapper = Callable[[Sweep, TapeInputs], Cotangents | None]


def sweep(tape: Tape, pullback: Pullback, skips: bool = True) -> Cotangents:
    """The cotangent of z0. The gradients of the field's tensors add up in the tape's replayer.

    Steps that have no cotangent are skipped, unless `skips` is false.
    """
    cotangent = tape.last_cotangent
    for step_input in tape.rewind():
        if any_given(cotangent) or tape.is_read(step_input.n) or not skips:
            cotangent = pullback(tape, step_input, cotangent, None)
    tape.finish()
    return cotangent


def whole_step(
    tape: Tape,
    step_input: StepInput,
    cotangent: Cotangents,
    estimator: Measuring | None,
    field: VectorField | None = None,
) -> Cotangents:
    """The default pullback, which differentiates the step as one graph."""
    n, field = step_input.n, field or tape.replayer
    state = fresh_leaves(step_input.checkpoint.state)
    with torch.enable_grad():
        step = tape.replay(field, step_input, state, estimator)
        results, weights = tape.results(field, n, step, cotangent)
    del step  # frees the stages that the graph does not need
    pull = partial(tape.replayer.pull_without_adding, step=n)  # which frees the graph
    pulled = (
        estimator.pull(pull, results, weights, state)
        if estimator
        else pull(results, weights, state)
    )
    tape.replayer.add(pulled.gradients)
    return pulled.cotangent


# A pullback that holds the graph of one evaluation at a time (Matsubara et al., NeurIPS 2021).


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


# The backward pass under `create_graph`: the gradient's own graph needs every step's.

SplitStep = Callable[[StepInput, State], tuple[State, tuple[State, Cotangents]]]
"""Takes a step from a state as several substeps. Returns the result, and `Tape.readings`."""


def differentiable_sweep(tape: Tape, split: Mapping[int, SplitStep]) -> Cotangents:
    """Take all the steps again as one graph, and differentiate that.

    Returns the gradient of z0, and leaves the others in the replayer's totals.
    """
    replayer, real_z0, create_graph = tape.replayer, tape.checkpoints[0].z, torch.is_grad_enabled()
    with torch.enable_grad():
        z0 = [
            x.view_as(x) if x.requires_grad and create_graph else fresh_leaves([x])[0]
            for x in real_z0
        ]
        results, weights = with_weights(*_rebuild(tape, z0, split))
    if not results:
        return [None] * len(z0)
    inputs = [*z0, *_targets(replayer, results, z0)]
    found = torch.autograd.grad(results, inputs, weights, True, create_graph, allow_unused=True)
    by_id: dict[int, Tensor | None] = dict(zip(map(id, inputs), found, strict=True))
    take_back_double_counts(by_id, inputs, entangled(inputs), create_graph)
    gradients = [by_id[id(x)] for x in inputs]
    for i, gradient in zip(replayer.wanted, gradients[len(z0) :], strict=True):
        replayer.totals[i] = gradient
    return gradients[: len(z0)]


def _rebuild(tape: Tape, z0: State, split: Mapping[int, SplitStep]) -> tuple[State, Cotangents]:
    results: State = []
    weights: Cotangents = []
    field, held = tape.replayer, tape.checkpoints
    checkpoint = held[0]._replace(z=z0, carried=[])
    for n in range(tape.steps):
        checkpoint = checkpoint._replace(
            z=safe_to_walk(checkpoint.z), carried=safe_to_walk(checkpoint.carried)
        )
        if n in split:
            checkpoint, (readings, cotangents) = _take_split(tape, n, checkpoint, split[n])
        else:
            step = tape.take(field, n, checkpoint.state, checkpoint.effects)
            checkpoint = tape.after(n, step)
            if n + 1 in held:
                tape.check.compare(n, step.z0, step.z1, held[n + 1].z, math.sqrt(n + 1))
            readings, cotangents = tape.readings(field, n, step)
        results += readings
        weights += cotangents
    tape.finish()
    return results + checkpoint.z, weights + tape.last_cotangent


def _take_split(
    tape: Tape, n: int, checkpoint: Checkpoint, split: SplitStep
) -> tuple[Checkpoint, tuple[State, Cotangents]]:
    """The next checkpoint has the values of the recorded step, and the graph of the substeps."""
    after = tape.advance(checkpoint, n, n + 1)
    graph, readings = split(StepInput(n, checkpoint, after.z, 1.0), checkpoint.state)
    state = [x - x.detach() + value.detach() for x, value in zip(graph, after.state, strict=False)]
    return after._replace(z=state[: len(after.z)], carried=state[len(after.z) :]), readings


def _targets(replayer: Replayer, results: State, z0: State) -> list[Tensor]:
    """The tensors to differentiate for: each stand-in, or the real tensor if func used that."""
    tensors = replayer.recording.tensors
    aliases = {edge_of(x): x for x in [*z0, *replayer.targets] if x.grad_fn is not None}
    found = survey(results, aliases, first_node=0).tensors
    replayer.note_leaves(found, z0, step=0)
    direct = set(map(id, found)) & set(map(id, tensors))
    return [
        tensors[i] if id(tensors[i]) in direct else replayer.targets[i] for i in replayer.wanted
    ]
