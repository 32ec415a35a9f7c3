"""The solution between step times. It is plain PyTorch code, which autograd differentiates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._problem.timeline import ScalarTimeline
from aca._problem.times import GivenTime, precise_dtype
from aca._torch.autograd import backward_pass_id
from aca.solvers.combine import Scalar, State
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.order import Array
from aca.solvers.transfer import take_rows, upload


class Reading(NamedTuple):
    """The cotangents of one member at the times of one call of `Dense.at`."""

    times: Any
    """Floats; or from the batched loop a table of fractions of their steps."""
    interpolants: Any
    """The interpolant that each time falls in."""
    member: int
    cotangent: Tensor


class Readings:
    """Tells the adjoint at which times dense output was read, so that it can refine a step.

    The cotangent of an interpolant does not show those times. It arrives later in the same backward
    pass.
    """

    def __init__(self) -> None:
        self._by_pass: dict[int, list[Reading]] = {}

    def watch(self, members: State, times: Any, interpolants: Any, with_grad: Tensor) -> None:
        """Note the cotangents of these results when they come. `with_grad` holds their times."""
        for m, member in enumerate(members):
            if member.grad_fn is not None:
                member.grad_fn.register_prehook(
                    partial(self._note, times, interpolants, with_grad, m)
                )

    def _note(
        self, times: Any, interpolants: Any, with_grad: Tensor, member: int, cotangents: Any
    ) -> None:
        if (cotangent := cotangents[0]) is None:
            return
        if torch.is_grad_enabled() and with_grad.requires_grad:
            # Substeps are read at constant times, so their second derivatives would lack a term.
            zero = with_grad.sum() * 0
            zero.register_hook(_refuse_mixed_derivative)
            cotangent = cotangent + zero.to(cotangent.dtype)
        # Drop the notes of passes that never reached the adjoint, such as one for the times.
        self._by_pass = {(key := backward_pass_id()): self._by_pass.get(key, [])}
        self._by_pass[key].append(Reading(times, interpolants, member, cotangent))

    def take(self) -> list[Reading]:
        found, self._by_pass = self._by_pass, {}
        return found.get(backward_pass_id(), [])


def _refuse_mixed_derivative(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise ReplayError(
            "A step that does not resolve the gradient was read at an event or at a time that "
            "requires grad, and such a step has no second derivative. Pass a max_step that is "
            "short for every mode."
        )


@dataclass(frozen=True)
class Dense:
    """The solution over a run of consecutive steps."""

    knots: Sequence[float]
    """Where the interpolants begin and end."""
    knot_tensor: Tensor
    """The same times as a tensor, with their gradients."""
    interpolants: State
    """Per member: (step, the step's input and then its stages, *shape)."""
    coefficients: Array
    readings: Readings | None = None

    def at(self, values: Sequence[float], times: Tensor) -> State:
        """The state at `times`, whose floats are `values`. A knot belongs to the step it ends."""
        direction = np.sign(self.knots[-1] - self.knots[0])
        inner = direction * np.array(self.knots[1:-1])
        index = np.searchsorted(inner, direction * np.array(values)).tolist()
        start, h = take_rows(self.knot_tensor, index), take_rows(self.knot_tensor.diff(), index)
        weights = stage_weights(self.coefficients, (times - start) / h, h[:, None])
        rows = [
            (packed if len(packed) == 1 else take_rows(packed, index)).unbind(1)
            for packed in self.interpolants
        ]
        members = [interpolate(z0, stages, weights) for z0, *stages in rows]
        if self.readings is not None:
            self.readings.watch(members, values, index, times)
        return members

    def at_one(self, value: float, time: Tensor | None = None) -> State:
        times = self.knot_tensor.new_full((1,), value) if time is None else time.reshape(1)
        return [member[0] for member in self.at([value], times)]


def time_tensor(times: Sequence[Scalar], device: torch.device) -> Tensor:
    dtype = precise_dtype(device)
    if not any(isinstance(t, Tensor) for t in times):
        return upload(times, dtype, device)
    return torch.stack([upload(t, dtype, device) for t in times])


def moment_tensor(
    timeline: ScalarTimeline, moments: list[GivenTime], device: torch.device
) -> Tensor:
    return upload(timeline.moments_with_grad(moments), precise_dtype(device), device)


def tangent_line(timeline: ScalarTimeline, z0: State, slope: State) -> Dense:
    """The dense output of a solve that never left its start: right there in value and slope."""
    start, length = timeline.with_grad(timeline.start), max(1.0, abs(timeline.start))
    knot_tensor = time_tensor([start, start + length], z0[0].device)
    interpolants = [torch.stack(rows).unsqueeze(0) for rows in zip(z0, slope, strict=True)]
    return Dense(
        [timeline.start, timeline.start + length], knot_tensor, interpolants, np.ones((1, 1))
    )
