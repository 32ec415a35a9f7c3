"""The backward pass under `create_graph`: the gradient's own graph needs every step's."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents
from aca._adjoint.stores import Checkpoints
from aca._adjoint.tape import Retrace
from aca._errors import ReplayError
from aca._replay.check import Check
from aca._replay.graph import edge_of, leaves_of, survey
from aca._replay.replayer import Cotangents, fresh_leaves, with_weights
from aca.solvers.combine import State


def differentiable_sweep(
    retrace: Retrace, seeds: OutputCotangents, held: Checkpoints
) -> Cotangents:
    """Take all the steps again as one graph, and differentiate that.

    Returns the gradient of z0, and leaves the others in the replayer's totals.
    """
    replayer, real_z0 = retrace.replayer, held[0].state[: retrace.members]
    z0 = [x.view_as(x) if x.requires_grad else fresh_leaves([x])[0] for x in real_z0]
    results, weights = with_weights(*_rebuild(retrace, seeds, held, z0))
    if not results:
        return [None] * len(z0)
    targets = _targets(retrace, results, z0, real_z0)
    gradients = torch.autograd.grad(
        results, [*z0, *targets], weights, create_graph=True, allow_unused=True
    )
    for i, gradient in zip(replayer.wanted, gradients[len(z0) :], strict=True):
        replayer.totals[i] = gradient
    return list(gradients[: len(z0)])


def _rebuild(
    retrace: Retrace, seeds: OutputCotangents, held: Checkpoints, z0: State
) -> tuple[State, Cotangents]:
    tape, field = retrace.tape, retrace.replayer
    check = Check(tape.recording.precision, tape.times)
    results: State = []
    weights: Cotangents = []
    state, effects = z0, held[0].effects
    for n in range(tape.steps):
        field.effects.restore(effects)
        step = retrace.step(field, n, state)
        state, effects = retrace.next_state(n, step), retrace.next_world(n)
        if n + 1 in held:
            recorded = held[n + 1].state[: retrace.members]
            check.compare(n, step.z0, step.z1, recorded, math.sqrt(n + 1))
        readings, cotangents = seeds.with_graph(field, retrace.timeline, n, step)
        results += readings
        weights += cotangents
    check.finish()
    return [*results, *state[: retrace.members]], [*weights, *seeds.of_result]


def _targets(retrace: Retrace, results: State, z0: State, real_z0: State) -> list[Tensor]:
    """What to differentiate for: the stand-ins, or the real leaf where func has got hold of it."""
    replayer, tensors = retrace.replayer, retrace.tape.recording.tensors
    aliases = {edge_of(x): x for x in [*z0, *replayer.targets] if x.grad_fn is not None}
    found = survey(results, aliases, first_node=0).tensors
    replayer.note_leaves(found, z0, step=0)
    direct = set(map(id, found)) & set(map(id, tensors))
    if direct:
        others = [x for x in [*real_z0, *tensors] if id(x) not in direct or x.grad_fn is not None]
        others += [x for x in real_z0 if id(x) in direct]
        if direct & set(map(id, leaves_of(others))):
            raise ReplayError(
                "Under create_graph, no step can be replayed: func uses a tensor that is out of "
                "reach, in a large container or a library's cache, and another input of the solve "
                "was computed from it, so its gradient would count twice. Pass it in args, or pass "
                'gradient="backprop".'
            )
    return [
        tensors[i] if id(tensors[i]) in direct else replayer.targets[i] for i in replayer.wanted
    ]
