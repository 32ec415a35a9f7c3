"""The solution between step times. It is plain PyTorch code, which autograd differentiates.

`Interpolant` covers one step, and `DenseOutput` a run of steps. `Evaluator` puts the checks of
`Solution.evaluate` in front of that. `Readings` tells the backward pass where it was read.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from aca._errors import OptionError, ReplayError
from aca._field.state import Layout, Nest
from aca._options import Time, Times
from aca._problem.span import Ends
from aca._problem.time_reader import DeviceReader, is_one_time
from aca._torch.autograd import backward_pass_id
from aca._torch.host import is_any, to_host
from aca._torch.transforms import vmap_active
from aca.solvers.algebra import State, named_rows, product, sample_size, select, split_states
from aca.solvers.interpolation import interpolate, stage_weights
from aca.solvers.order import Array
from aca.solvers.transfer import upload


@dataclass
class Interpolant:
    """One step's solution at fractions θ of the step. Each sample may have its own θ.

    z(θ) = z0 + Σ b_i(θ)·k_i, where either the stages k_i or the b_i include the factor h.
    """

    z0: State
    z1: State
    stages: list[State]
    """Empty if nothing is read from inside the step, or if the step has length zero."""
    coefficients: Array | Tensor
    """As in `ContinuousExtension.weights`."""

    def at(self, theta: Tensor, samples: Tensor | None = None) -> State:
        """The states at `theta`, which is (fractions, *batch). A member is (fractions, *shape).

        With `samples`, the columns of `theta` are for those samples alone.
        """
        return self._combined(self.weights(theta), samples)

    def at_one(self, theta: Tensor) -> State:
        return [member[0] for member in self.at(theta[None])]

    def along_tangent(self, theta: Tensor) -> State:
        """Where each sample would be at its `theta`, if its slope stayed as at the start."""
        first = upload(self.coefficients[0], theta.dtype, theta.device)
        weights = theta[None, ..., None] * first
        return [member[0] for member in self._combined(weights)]

    def weights(self, theta: Tensor) -> Tensor:
        """b_i(θ), along a new last axis."""
        flat = stage_weights(self.coefficients, theta.flatten(), 1.0)
        return flat.reshape(*theta.shape, flat.shape[1])

    def tensors(self) -> State:
        return [*self.z0, *self.z1, *chain(*self.stages)]

    def with_tensors(self, tensors: State) -> Self:
        """A copy that has these in place of its `tensors`."""
        z0, z1, *stages = split_states(tensors, len(self.z0))
        return replace(self, z0=z0, z1=z1, stages=stages)

    def detached(self) -> Interpolant:
        z0 = [x.detach() for x in self.z0]
        z1 = [x.detach() for x in self.z1]
        stages = [[x.detach() for x in stage] for stage in self.stages]
        return Interpolant(z0, z1, stages, self.coefficients)

    def _combined(self, weights: Tensor, samples: Tensor | None = None) -> State:
        """z0 + Σ weight_i·k_i, for `weights` of shape (fractions, *batch, stages)."""
        count = len(weights)
        batch_dims = weights.dim() - 2
        if not self.stages:
            return [member.expand(count, *member.shape) for member in self.z0]
        members = []
        for m, member in enumerate(self.z0):
            stages = torch.stack([stage[m] for stage in self.stages], batch_dims)
            if samples is not None:
                member = member.index_select(0, samples)
                stages = stages.index_select(0, samples)
            rows = stages.reshape(*stages.shape[: batch_dims + 1], sample_size(member, batch_dims))
            change = product(weights.to(member.dtype).transpose(0, batch_dims), rows)
            members.append(change.transpose(0, batch_dims).reshape(count, *member.shape) + member)
        return members


_TABLES: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def is_interpolant_table(tensor: Tensor) -> bool:
    """Whether the tensor is one of the `interpolants` of some dense output."""
    return id(tensor) in _TABLES


@dataclass(frozen=True)
class DenseOutput:
    """The interpolants of consecutive steps. Its times are signed, as in `_problem.span`.

    Users' files have the fields of this class and of `Evaluator` by name; see `_compat.stored`.
    """

    interpolants: State
    """Per member: (step, *batch, the step's input and then its stages, *shape)."""
    spans: Tensor
    """(step, *batch, 2): where each step starts and ends, with the gradients of those times."""
    valid_until: Tensor
    """(*batch, step), in order. An event ends an interpolant before its step does."""
    weights: Array
    """As in `ContinuousExtension`."""
    in_unit_time: bool
    """Whether the stages include the factor h, as those of the batched loop do."""
    direction: Tensor
    """1 or -1. A signed time is the true time multiplied by this."""
    readings: Readings | None = None
    step_numbers: Tensor | None = None
    """(step, *batch): each step's number in the solve, unless they are all the steps."""

    def __post_init__(self) -> None:
        _TABLES.update({id(table): table for table in self.interpolants})

    @classmethod
    def of_steps(
        cls,
        times: Tensor,
        direction: float,
        interpolants: State,
        weights: Array,
        *,
        readings: Readings | None = None,
        step_numbers: Tensor | None = None,
    ) -> DenseOutput:
        """From the scalar loop's interpolants, and the true `times` at which they meet."""
        signed = direction * times
        spans = torch.stack([signed[:-1], signed[1:]], -1)
        sign = torch.full((), direction, dtype=times.dtype, device=times.device)
        return cls(
            interpolants,
            spans,
            valid_until=signed[1:].detach(),
            weights=weights,
            in_unit_time=False,
            direction=sign,
            readings=readings,
            step_numbers=step_numbers,
        )

    @classmethod
    def only_at(cls, z: State, times: Tensor, direction: Tensor) -> DenseOutput:
        """A step of length zero for each sample."""
        members = [torch.stack([x, torch.zeros_like(x)], times.dim())[None] for x in z]
        spans = torch.stack([times, times], -1)[None]
        return cls(
            members,
            spans,
            valid_until=times[..., None],
            weights=np.ones((1, 1)),
            in_unit_time=True,
            direction=direction,
        )

    def at(self, times: Tensor) -> State:
        """The states at signed times, shaped (times, *batch). At a knot the earlier step counts."""
        rows = self._rows(times.detach())
        start, end = named_rows(self.spans, rows).unbind(-1)
        theta = (times - start) / torch.where(end == start, 1.0, end - start)
        h = 1.0 if self.in_unit_time else (self.direction * (end - start)).reshape(-1, 1)
        weights = stage_weights(self.weights, theta.flatten(), h)
        members = []
        for table in self.interpolants:
            if len(table) == 1 and times.dim() == 1:  # all times share the only step
                packed = table
            else:
                packed = named_rows(table, rows).flatten(0, times.dim() - 1)
            z0, *stages = packed.unbind(1)
            members.append(interpolate(z0, stages, weights).unflatten(0, times.shape))
        if self.readings is not None:
            steps = rows if self.step_numbers is None else named_rows(self.step_numbers, rows)
            # The scalar loop's substeps are read at times, and so follow the ends of their step.
            theta = theta if self.in_unit_time else theta.detach()
            self.readings.watch(members, times, theta, steps)
        return members

    def at_one(self, time: Tensor) -> State:
        return [member[0] for member in self.at(time[None])]

    def _rows(self, times: Tensor) -> Tensor:
        """For each time, the index of the interpolant that covers it."""
        keys = times.movedim(0, -1)
        ends = self.valid_until
        if vmap_active():  # under which searchsorted warns
            rows = (ends[..., None, :] < keys[..., None]).sum(-1)
        else:
            rows = torch.searchsorted(ends, keys.contiguous())
        return rows.clamp(max=ends.shape[-1] - 1).movedim(-1, 0)


def never(like: Tensor) -> Tensor:
    """The start of the interpolant of a sample that has none: later than any time."""
    return torch.full_like(like, torch.finfo(like.dtype).max)


@dataclass(frozen=True)
class Evaluator:
    """`Solution.evaluate`: it checks the user's times, and reads the dense output there."""

    dense: DenseOutput
    layout: Layout
    end: Tensor
    """The signed time at which each sample's solve stopped."""
    eps: float
    """The precision of the solve's own times."""
    is_whole: bool
    """False if there is only the step in which an event ended the solve."""
    last: State = field(default_factory=list)
    """Each sample's last state, in a batch or after an event."""
    last_time: Tensor | None = None
    """`Solution.t`, if that is the time of `last`."""
    event_t: Tensor | None = None
    """`Solution.event_t`."""

    def __call__(self, t: Time | Times) -> Nest:
        if t is not None and (t is self.last_time or t is self.event_t):
            return self.layout.present([member.clone() for member in self.last])

        table = t
        is_row = False  # whether `t` has one time for each sample
        if isinstance(t, Tensor) and self._equals_event_t(t):
            table = t[None]
            is_row = True
        reader = DeviceReader(self.end.shape, self.layout.device)
        values, sources = reader.many("t", table)
        if not self.last:
            reader.refuse(values.isnan().any(0), "t", t, "finite")
        times = self._checked(reader, self.dense.direction * values)
        if (shift := reader.shift()) is not None:
            times = times + self.dense.direction * shift[sources]

        found = self.dense.at(times)
        if self.last:
            # NaN gives the last state. It stands for a sample that has no event, or pads a table.
            last = self.last if is_row else [member.detach() for member in self.last]
            found = select(~values.isnan(), found, last)
        if is_row or is_one_time(t):
            found = [member[0] for member in found]
        return self.layout.present(found)

    def _equals_event_t(self, t: Tensor) -> bool:
        """A copy of `event_t` means one time per sample. All samples share any other vector."""
        own = self.event_t
        if own is None or not t.dim() or t.shape != own.shape:
            return False
        t = t.to(own)
        return not is_any((t != own) & ~(t.isnan() & own.isnan()))

    def _checked(self, reader: DeviceReader, times: Tensor) -> Tensor:
        """The times, with those that rounding has put just outside the solve moved into it."""
        start = self.dense.spans[0, ..., 0].detach()
        end = self.end
        reader.eps = max(reader.eps, self.eps, 4 * torch.finfo(self.layout.time_dtype).eps)
        nearest = times.minimum(end).maximum(start)
        end_of_steps = self.dense.spans[-1, ..., 1].detach().maximum(end)
        ends = Ends(start, end_of_steps, reader)
        is_outside = (times - nearest).abs() > ends.rounding(nearest)
        is_outside = is_outside | ((start > end) & ~times.isnan())
        (any_outside,) = reader.to_host(is_outside.any(0))
        if any_outside.any():
            raise self._outside(is_outside, times, start)
        return torch.where(times.isnan(), start, nearest)

    def _outside(self, is_outside: Tensor, times: Tensor, start: Tensor) -> OptionError:
        """The error for the first of the times that lie outside the solve."""
        true_times = [(self.dense.direction * x).expand_as(times) for x in (times, start, self.end)]
        rows = to_host([is_outside, *true_times])
        column = int(rows[0].argmax())
        t, t0, t1 = rows[1:, column].tolist()
        whose = f" in sample {column % len(self.end)}" if self.end.dim() else ""
        if abs(t0) == torch.finfo(start.dtype).max:  # see `never`
            return OptionError(
                f"t is {t}{whose}, which no event has ended. Pass dense_output=True."
            )
        hint = "" if self.is_whole else " For earlier times, pass dense_output=True."
        return OptionError(f"t must be within {sorted([t0, t1])}{whose}, but is {t}.{hint}")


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
    """Tells the backward pass where dense output was read, so that it can refine those steps.

    The cotangent of a step's interpolant does not show the times at which it was read. Those times
    are noted here when the values read get their cotangents, earlier in the same backward pass.
    """

    def __init__(self) -> None:
        self._by_pass: dict[int, list[Reading]] = {}

    def watch(self, members: State, times: Tensor, theta: Tensor, steps: Tensor) -> None:
        """Note the cotangents of these results when they come."""
        for m, member in enumerate(members):
            if member.grad_fn is not None:
                member.grad_fn.register_prehook(partial(self._note, times, theta, steps, m))

    def take(self) -> list[Reading]:
        """The readings of the backward pass that is running. All readings are then forgotten."""
        found = self._by_pass
        self._by_pass = {}
        return found.get(backward_pass_id(), [])

    def _note(
        self,
        times: Tensor,
        theta: Tensor,
        steps: Tensor,
        member: int,
        cotangents: tuple[Tensor | None, ...],
    ) -> None:
        cotangent = cotangents[0]
        if cotangent is None:
            return
        if torch.is_grad_enabled() and (times.requires_grad or theta.requires_grad):
            # Substeps are read at constant times, so their second derivatives would lack a term.
            zero = (times + theta).sum() * 0
            zero.register_hook(_refuse_mixed_derivative)
            cotangent = cotangent + zero.to(cotangent.dtype)
        # Drop the notes of passes that never reached the adjoint, such as one for the times.
        key = backward_pass_id()
        self._by_pass = {key: self._by_pass.get(key, [])}
        reading = Reading(times.detach(), theta.detach(), steps, member, cotangent)
        self._by_pass[key].append(reading)


def _refuse_mixed_derivative(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise ReplayError(
            "A step that does not resolve the gradient was read at an event or at a time that "
            "requires grad, and such a step has no second derivative. Pass a max_step that is "
            "short for every mode."
        )
