"""The checkpoint adjoint itself: rebuild a step, pull the cotangent back, let the graph go."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from aca._adjoint.cotangents import any_given
from aca._adjoint.screen import Tap
from aca._adjoint.tape import BaseTape, StepInput
from aca._replay.replayer import Cotangents, fresh_leaves
from aca.solvers.stepper import VectorField

Pullback = Callable[[Any, StepInput, Cotangents, Tap | None], Cotangents]
"""Takes a tape, a step and the cotangent of its result, and returns the cotangent of its input.

If it is given a tap, it also takes the tap's measurements.
"""


def sweep(tape: BaseTape, pullback: Pullback, skips: bool = True) -> Cotangents:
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
    tape: BaseTape,
    step_input: StepInput,
    cotangent: Cotangents,
    tap: Tap | None,
    field: VectorField | None = None,
) -> Cotangents:
    """The default pullback, which differentiates the step as one graph."""
    n, field = step_input.n, field or tape.replayer
    field = tap.around(field) if tap else field
    state = fresh_leaves(step_input.checkpoint.state)
    with torch.enable_grad():
        step = tape.replay(field, step_input, state)
        results, weights = tape.results(field, n, step, cotangent)
    del step  # frees the stages that the graph does not need
    cotangent = tape.replayer.pull(results, weights, state, n)  # which frees the graph
    if tap:
        tap.measure(step_input.checkpoint.z, step_input.end, cotangent)
    return cotangent
