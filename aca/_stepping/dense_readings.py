"""Telling the backward pass where dense output was read, so that it can refine those steps.

The cotangent of a step's interpolant does not show the times at which it was read. They are noted
here when their own cotangents come, which is earlier in the same backward pass.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._torch.autograd import backward_pass_id
from aca.solvers.algebra_combine import State


class Reading(NamedTuple):
    """One member's cotangent at the times of one call of `DenseOutput.at`."""

    times: Tensor
    """Signed, and with a column for each sample."""
    theta: Tensor
    """The same as fractions of their steps."""
    steps: Tensor
    """The number of the step that each time falls in."""
    member: int
    cotangent: Tensor


class Readings:
    """The readings of one solve, for the backward pass that is running."""

    def __init__(self) -> None:
        self._by_pass: dict[int, list[Reading]] = {}

    def watch(self, members: State, times: Tensor, theta: Tensor, steps: Tensor) -> None:
        """Note the cotangents of these results when they come."""
        for m, member in enumerate(members):
            if member.grad_fn is not None:
                member.grad_fn.register_prehook(partial(self._note, times, theta, steps, m))

    def take(self) -> list[Reading]:
        found, self._by_pass = self._by_pass, {}
        return found.get(backward_pass_id(), [])

    def _note(
        self, times: Tensor, theta: Tensor, steps: Tensor, member: int, cotangents: Any
    ) -> None:
        if (cotangent := cotangents[0]) is None:
            return
        if torch.is_grad_enabled() and (times.requires_grad or theta.requires_grad):
            # Substeps are read at constant times, so their second derivatives would lack a term.
            zero = (times + theta).sum() * 0
            zero.register_hook(_refuse_mixed_derivative)
            cotangent = cotangent + zero.to(cotangent.dtype)
        # Drop the notes of passes that never reached the adjoint, such as one for the times.
        self._by_pass = {(key := backward_pass_id()): self._by_pass.get(key, [])}
        reading = Reading(times.detach(), theta.detach(), steps, member, cotangent)
        self._by_pass[key].append(reading)


def _refuse_mixed_derivative(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise ReplayError(
            "A step that does not resolve the gradient was read at an event or at a time that "
            "requires grad, and such a step has no second derivative. Pass a max_step that is "
            "short for every mode."
        )
