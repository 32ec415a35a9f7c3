"""The checkpoint adjoint itself: recompute a step, pull the cotangent back, free the graph.

`sweep` is the loop over the steps, and `whole_step` does those three things for each. The rest of
the file is `differentiable_sweep`, which serves `create_graph`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from aca._adjoint.cotangents import ResultsAndCotangents, any_given
from aca._adjoint.tape import Checkpoint, StepInput, Tape, TapeInputs
from aca._field.replayer import (
    Cotangents,
    Receiver,
    Replayer,
    entangled,
    fresh_leaves,
    take_back_double_counts,
    with_cotangents,
)
from aca._torch.graphs import edge_of, safe_to_walk, survey
from aca.solvers.algebra import State
from aca.solvers.stepper import Stepping, VectorField

Pullback = Callable[[Any, StepInput, Cotangents, "Measuring | None"], Cotangents]
"""Takes a tape, a step and the cotangent of its result, and returns the cotangent of its input.

If it is given an estimator, it also leaves its measurements there. Some pullbacks need a tape of
their own kind.
"""

Sweep = Callable[[TapeInputs], Cotangents | None]
"""Returns the cotangent of z0, and leaves the other gradients in the replayer's totals.

One that only checks a gradient, as that of the checked graph does, returns None if all is well.
"""

SweepWrapper = Callable[[Sweep, TapeInputs], Cotangents | None]

SplitStep = Callable[[StepInput, State], tuple[State, ResultsAndCotangents]]
"""Takes a step from a state as several substeps. Returns the result, and the step's outputs."""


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
    """The default pullback, which differentiates the step as one graph.

    Given the cotangent of the step's result, it returns that of the step's input. `field` stands in
    for the tape's replayer.
    """
    n = step_input.n
    if field is None:
        field = tape.replayer

    # Recompute the step from its checkpoint, this time with a graph.
    state = fresh_leaves(step_input.checkpoint.state)
    with torch.enable_grad():
        step = tape.replay(field, step_input, state, estimator)
        results, of_results = tape.results(field, n, step, cotangent)
    del step  # frees the stages that the graph does not need

    # Pull the cotangents back through that graph. Autograd frees the graph as it goes.
    # It adds the gradients of the field's tensors to the replayer's totals.
    pull = partial(tape.replayer.pull, step=n)
    if estimator is None:
        step_input.end.clear()  # the replay has been checked, and no refinement will follow
        return pull(results, of_results, state)
    return estimator.pull(pull, results, of_results, state)


class Pull(Protocol):
    """`Replayer.pull`, for one step."""

    def __call__(
        self,
        results: State,
        cotangents: Cotangents,
        inputs: State,
        retain: bool = False,
        watch: Receiver | None = None,
        *,
        adds: bool = True,
    ) -> Cotangents: ...


class Measuring(Stepping, Protocol):
    """An estimator: it takes a step in the stepper's place, and measures its pullback's error."""

    norms: torch.Tensor

    def pull(
        self, pull: Pull, results: State, of_results: Cotangents, inputs: State
    ) -> Cotangents: ...


# The backward pass under `create_graph`: the gradient's own graph needs every step's.


def differentiable_sweep(tape: Tape, split: Mapping[int, SplitStep]) -> Cotangents:
    """Take all the steps again as one graph, and differentiate that.

    `split` has the steps that are to be taken as substeps. Returns the gradient of z0, and leaves
    the others in the replayer's totals.
    """
    replayer = tape.replayer
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        z0 = [_start_of_graph(member, create_graph) for member in tape.checkpoints[0].z]
        results, of_results = with_cotangents(*_rebuild(tape, z0, split))
    if not results:
        return [None] * len(z0)
    inputs = [*z0, *_targets(replayer, results, z0)]
    found = torch.autograd.grad(
        results, inputs, of_results, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    by_id: dict[int, Tensor | None] = dict(zip(map(id, inputs), found, strict=True))
    take_back_double_counts(by_id, inputs, entangled(inputs), create_graph)
    gradients = [by_id[id(x)] for x in inputs]
    for i, gradient in zip(replayer.wanted, gradients[len(z0) :], strict=True):
        replayer.totals.sums[i] = gradient
    return gradients[: len(z0)]


def _start_of_graph(member: Tensor, create_graph: bool) -> Tensor:
    """An alias of a member of z0 if the gradient's graph must lead back to it, and else a leaf."""
    if member.requires_grad and create_graph:
        return member.view_as(member)
    return fresh_leaves([member])[0]


def _rebuild(tape: Tape, z0: State, split: Mapping[int, SplitStep]) -> ResultsAndCotangents:
    """Take every step from z0. Returns the solve's results, and their cotangents."""
    results: State = []
    of_results: Cotangents = []
    field = tape.replayer
    held = tape.checkpoints
    checkpoint = held[0]._replace(z=z0, carried=[])
    for n in range(tape.steps):
        checkpoint = checkpoint._replace(
            z=safe_to_walk(checkpoint.z), carried=safe_to_walk(checkpoint.carried)
        )
        if n in split:
            checkpoint, (outputs, cotangents) = _take_split(tape, n, checkpoint, split[n])
        else:
            step = tape.take(field, n, checkpoint.state, checkpoint.effects)
            checkpoint = tape.after(n, step)
            if n + 1 in held:
                tape.check.compare(n, step.z0, step.z1, held[n + 1].z, math.sqrt(n + 1))
            outputs, cotangents = tape.outputs_with_cotangents(field, n, step)
        results += outputs
        of_results += cotangents
    tape.finish()
    return results + checkpoint.z, of_results + tape.last_cotangent


def _take_split(
    tape: Tape, n: int, checkpoint: Checkpoint, split: SplitStep
) -> tuple[Checkpoint, ResultsAndCotangents]:
    """The next checkpoint has the values of the recorded step, and the graph of the substeps."""
    after = tape.advance(checkpoint, n, n + 1)
    graph, outputs = split(StepInput(n, checkpoint, after.z, slack=1.0), checkpoint.state)
    state = [x - x.detach() + value.detach() for x, value in zip(graph, after.state, strict=False)]
    members = len(after.z)
    return after._replace(z=state[:members], carried=state[members:]), outputs


def _targets(replayer: Replayer, results: State, z0: State) -> list[Tensor]:
    """The tensors to differentiate for: each stand-in, or the real tensor if func used that."""
    tensors = replayer.recording.tensors
    aliases = {edge_of(x): x for x in [*z0, *replayer.targets] if x.grad_fn is not None}
    found = survey(results, aliases, first_node=0).tensors
    replayer.note_leaves(found, z0, step=0)
    used = set(map(id, found))
    return [tensors[i] if id(tensors[i]) in used else replayer.targets[i] for i in replayer.wanted]
