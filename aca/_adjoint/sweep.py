"""The checkpoint adjoint itself: rebuild a step, pull the cotangent back, let the graph go."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch

from aca._adjoint.cotangents import any_given
from aca._adjoint.tape import StepInput, Tape
from aca._field.replayer import Cotangents, Pulled, fresh_leaves
from aca.solvers.algebra_combine import State
from aca.solvers.stepper import Stepping, VectorField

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
