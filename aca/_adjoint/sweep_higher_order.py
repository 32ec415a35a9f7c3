"""The backward pass under `create_graph`: the gradient's own graph needs every step's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from aca._adjoint.tape import Checkpoint, StepInput, Tape
from aca._field.replayer import Cotangents, Replayer, fresh_leaves, with_weights
from aca._field.replayer_targets import entangled, take_back_double_counts
from aca._torch.graphs import edge_of, safe_to_walk, survey
from aca.solvers.algebra_combine import State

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
