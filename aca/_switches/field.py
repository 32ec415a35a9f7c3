"""The field and the margins of a problem whose switches are held.

If both sides of a switch push towards it, the solution slides along it. The field is then the
mixture of the two sides that keeps the switch's margin constant (Filippov, 1960).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from aca._field.field import Call
from aca._field.inference import saveable
from aca._field.jumps import Operation
from aca._field.reach import Captured
from aca._field.watchers import FunctionWatcher
from aca._problem.problem import Problem
from aca._switches.holding import Site, run_held
from aca._switches.tracing import Seen
from aca._torch.graphs import derivatives, differentiable_copies, leads_beyond
from aca._torch.host import is_any
from aca._torch.transforms import inner_grad, transforms_active
from aca.solvers.algebra import State, spread, to_vector

SLIDING_MARGINS = 3
"""Whether each side still pushes towards the switch, and whether the state is still on it."""

Settle = Callable[[Site, Operation, Tensor], Tensor]
"""Given an operation and its held values, returns the values to hold from now on."""


class Mode(NamedTuple):
    """The discrete state of a field that has switches. It is packed into one member of the state.

    While the solution slides along a switch, the field is a mixture of two sets of held values.
    """

    held: Tensor
    other: Tensor
    """The held values on the far side of the switch that it slides along. Otherwise `held`."""
    group: Tensor
    """Which held values belong to that switch. The field may make one comparison twice."""
    surface: Tensor
    """The index of that switch's margin under `held`, or -1. It has a last axis of length one."""
    offsets: Tensor
    """What is added to each margin, so that it is positive in spite of rounding.

    The margins are those under `held`, those under `other`, and the `SLIDING_MARGINS`.
    """
    roundings: Tensor
    """The unit in which the solver sees each margin. It is 0 for those that are not watched."""

    @property
    def slides(self) -> Tensor:
        return self.surface >= 0

    @property
    def most_drift(self) -> Tensor:
        """How far the state may be off the switch that it slides along."""
        return self.offsets[..., -1:]

    def packed(self) -> Tensor:
        return torch.cat([x.to(self.offsets.dtype) for x in self], -1).detach()


class Evaluation(NamedTuple):
    """One call of the user's field."""

    slope: State
    held: Tensor
    operations: dict[Site, Operation]
    """Those that the call came to. A Python branch may leave some out."""


class Sides(NamedTuple):
    """The field on both sides of a switch."""

    near: Evaluation
    far: Evaluation
    near_rate: Tensor
    """How fast the near side's slope changes the switch's margin, in the direction of the solve."""
    far_rate: Tensor

    @property
    def attract(self) -> Tensor:
        return (self.near_rate < 0) & (self.far_rate > 0)

    def mixture(self, slides: Tensor) -> State:
        """The slope along which the margin stays constant, or the near one where nothing slides."""
        gap = torch.where(slides, self.near_rate - self.far_rate, 1.0)
        share = torch.where(slides, self.near_rate / gap, 0.0)[..., 0]
        pairs = zip(self.near.slope, self.far.slope, strict=True)
        return [a + spread(share, a).to(a.dtype.to_real()) * (b - a) for a, b in pairs]


class HeldField:
    """The user's field, with its switches held.

    A `state` is a list of the user's members, with a packed `Mode` last. A `z` lacks the mode.
    """

    def __init__(self, problem: Problem, layout: SwitchLayout, reads_time: bool) -> None:
        own = problem.field
        self.layout = layout
        self._reads_time = reads_time
        self._saveable = saveable(Captured(problem.field.call).tensors.values())
        self.users_field = type(own)(Call(own.call.func, own.call.args), own.layout, math.inf)
        self.users_field.calls = own.calls
        self._direction = own.time(problem.timeline.direction)[..., None]
        self._never_branches = bool(problem.options.compile)
        self._inverse_mass = None
        if (mass := own.call.mass) is not None:
            matrix = mass if mass.dim() == 2 else mass.diag()
            self._inverse_mass = torch.linalg.pinv(matrix).t()

    def __call__(self, t: Tensor, state: State) -> State:
        *z, packed = state
        mode = self.layout.unpack(packed)
        if self._never_branches or is_any(mode.slides):
            slope = self.sides(t, z, mode).mixture(mode.slides)
        else:
            slope = self.evaluate(t, z, mode.held).slope
        # The mode is far larger than a small state, and each stage would hold a slope of that size.
        return [*slope, packed.new_zeros(()).expand_as(packed)]

    def event(self, t: Tensor, state: State) -> Tensor:
        """The watched margins, each in units of its rounding. They fire by falling to zero."""
        *z, packed = state
        mode = self.layout.unpack(packed)
        if is_any(mode.slides):
            sides = self.sides(t, z, mode)
            evaluation = sides.near
            margins = self.all_margins(sides, mode)
        else:
            evaluation = self.evaluate(t, z, mode.held)
            near = self.margins(evaluation)
            margins = torch.nn.functional.pad(near, (0, self.layout.event_count - near.shape[-1]))
        is_watched = mode.roundings > 0
        values = (margins + mode.offsets) / torch.where(is_watched, mode.roundings, 1.0)
        if any(x.has_plateau for x in evaluation.operations.values()):
            values = torch.where((margins == 0) & self._has_changed(evaluation), 0.0, values)
        return torch.where(is_watched, values, 1.0)

    def _has_changed(self, evaluation: Evaluation) -> Tensor:
        """For each margin, whether its operation would now give another value than the held one.

        This is for a margin that stops on a plateau, and so never passes its offset.
        """
        layout = self.layout
        held = evaluation.held
        parts = {site: x.natural() for site, x in evaluation.operations.items() if x.has_plateau}
        changed = layout.for_margins(layout.joined(parts, held, of_margins=False) != held)
        return torch.nn.functional.pad(changed, (0, layout.event_count - layout.margin_count))

    def evaluate(
        self, t: Tensor, z: State, held: Tensor, settle: Settle | None = None
    ) -> Evaluation:
        """Call the user's field under the `held` values, which `settle` may change on the way."""
        operations: dict[Site, Operation] = {}
        settled: dict[Site, Tensor] = {}

        def choose(site: Site, operation: Operation) -> Tensor | None:
            if site not in self.layout.slots:
                return None
            operation.has_plateau = self.layout.slots[site].has_plateau
            operations[site] = operation
            part = self.layout.part(site, held)
            if settle is not None:
                part = settle(site, operation, part)
                settled[site] = part
            return part

        inputs = self.users_field.copy_inputs(z)
        with FunctionWatcher(partial(run_held, Counter(), choose)):
            slope = self.users_field.invoke(t.clone(), inputs)
        if settled:
            held = self.layout.joined(settled, held, of_margins=False)
        return Evaluation(slope, held, operations)

    def margins(self, evaluation: Evaluation) -> Tensor:
        """Of shape (*batch, margin_count). They are 1 at a site that the call did not come to."""
        layout = self.layout
        held = evaluation.held
        operations = evaluation.operations.items()
        parts = {site: x.margins(layout.part(site, held)) for site, x in operations}
        ones = held.new_ones(*layout.batch, layout.margin_count)
        return layout.joined(parts, ones, of_margins=True)

    def all_margins(self, sides: Sides, mode: Mode) -> Tensor:
        """In the order of `Mode.offsets`."""
        near = self.margins(sides.near)
        # Drifting off the switch is an error of the steps, so its time gets no gradient.
        drift = near.gather(-1, mode.surface.clamp(min=0)).detach().abs()
        far = self.margins(sides.far)
        return torch.cat([near, far, -sides.near_rate, sides.far_rate, -drift], -1)

    def sides(self, t: Tensor, z: State, mode: Mode) -> Sides:
        near, rate_along = self.linearized(t, z, mode.held, mode.surface)
        far = self.evaluate(t, z, mode.other)
        return Sides(near, far, rate_along(near.slope), rate_along(far.slope))

    def linearized(
        self, t: Tensor, z: State, held: Tensor, surface: Tensor
    ) -> tuple[Evaluation, Callable[[State], Tensor]]:
        """An evaluation, and a function from a slope to the rate of the margin `surface` along it.

        That rate is ∂g/∂z · M⁻¹ · slope + ∂g/∂t for the margin g, times the solve's direction.
        """

        def margin(*inputs: Tensor) -> tuple[Tensor, Evaluation]:
            time = inputs[-1] if self._reads_time else t
            evaluation = self.evaluate(time, list(inputs[: len(z)]), held)
            return self.margins(evaluation).gather(-1, surface.clamp(min=0)).sum(), evaluation

        inputs = [*z, t] if self._reads_time else z
        if transforms_active():
            gradients = inner_grad(lambda x: margin(*x)[0], inputs)
            _, evaluation = margin(*inputs)
        else:
            with self._saveable():
                gradients, evaluation = _gradients(margin, inputs)

        def rate_along(slope: State) -> Tensor:
            dims = len(self.layout.batch)
            velocity = to_vector(slope, dims)
            if self._inverse_mass is not None:
                velocity = velocity @ self._inverse_mass
            rate = (to_vector(gradients[: len(z)], dims) * velocity).sum(-1)
            if self._reads_time:
                rate = rate + gradients[-1]
            return rate[..., None].to(held.dtype) * self._direction

        return evaluation, rate_along


def _gradients(
    function: Callable[..., tuple[Tensor, Evaluation]], inputs: State
) -> tuple[State, Evaluation]:
    """The gradients of the function's first result by the `inputs`, and its second result."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        own = differentiable_copies(inputs)
        total, evaluation = function(*own)
        needs_graph = is_grad_enabled and leads_beyond([total, *evaluation.slope], own)
        found = list(map(torch.zeros_like, inputs))
        if total.requires_grad:
            found = derivatives(total, own, None, needs_graph)
    if is_grad_enabled and not needs_graph:
        # The evaluation's graph leads only to the copies made here, so make one without it.
        _, evaluation = function(*inputs)
    return found, evaluation


# Where each held value and each margin lies, in vectors with a row per sample.


class _Slot(NamedTuple):
    start: int
    """Among the held values."""
    first_margin: int
    sides: int
    shape: tuple[int, ...]
    """Of one sample's held values."""
    batch_axis: int | None
    has_plateau: bool


class SwitchLayout:
    """A sample has `size` held values, which have `margin_count` margins."""

    def __init__(self, switches: Mapping[Site, Seen], batch: torch.Size) -> None:
        self.batch = batch
        self.slots: dict[Site, _Slot] = {}
        self.size = 0
        self.margin_count = 0
        for site, seen in switches.items():
            axis = site.shape.index(batch[0]) if batch else None
            shape = tuple(size for i, size in enumerate(site.shape) if i != axis)
            slot = _Slot(
                start=self.size,
                first_margin=self.margin_count,
                sides=seen.operation.sides,
                shape=shape,
                batch_axis=axis,
                has_plateau=seen.is_clamped,
            )
            self.slots[site] = slot
            self.size += math.prod(shape)
            self.margin_count += math.prod(shape) * slot.sides
        self.event_count = 2 * self.margin_count + SLIDING_MARGINS

    def unpack(self, packed: Tensor) -> Mode:
        sizes = [self.size, self.size, self.size, 1, self.event_count, self.event_count]
        *whole, offsets, roundings = packed.detach().split(sizes, -1)
        held, other, group, surface = (x.round() for x in whole)  # "rkc" perturbs every member
        return Mode(held, other, group > 0, surface.long(), offsets, roundings)

    def part(self, site: Site, vector: Tensor) -> Tensor:
        """One site's entries among the held values, in the shape of its operation."""
        slot = self.slots[site]
        return self._shaped(slot, vector[..., slot.start : slot.start + math.prod(slot.shape)])

    def margins_of(self, site: Site, vector: Tensor) -> Tensor:
        """One site's entries among the margins. They have a last axis for its `sides`."""
        slot = self.slots[site]
        end = slot.first_margin + math.prod(slot.shape) * slot.sides
        return self._shaped(slot, vector[..., slot.first_margin : end], slot.sides)

    def joined(self, parts: Mapping[Site, Tensor], others: Tensor, of_margins: bool) -> Tensor:
        """The inverse of `part`, or of `margins_of`: one vector from the entries of all sites.

        A site that is not in `parts` gets its entries from the vector `others`.
        """
        entries_of = self.margins_of if of_margins else self.part
        rows = []
        for site, slot in self.slots.items():
            part = parts[site].to(others.dtype) if site in parts else entries_of(site, others)
            if slot.batch_axis is not None:
                part = part.movedim(slot.batch_axis, 0)
            rows.append(part.reshape(*self.batch, -1))
        return rows[0] if len(rows) == 1 else torch.cat(rows, -1)

    def for_margins(self, vector: Tensor) -> Tensor:
        """Each held value's entry, repeated for each of its margins."""
        sizes = [math.prod(slot.shape) for slot in self.slots.values()]
        parts = zip(vector.split(sizes, -1), self.slots.values(), strict=True)
        return torch.cat([part.repeat_interleave(slot.sides, -1) for part, slot in parts], -1)

    def _shaped(self, slot: _Slot, entries: Tensor, *sides: int) -> Tensor:
        part = entries.reshape((*self.batch, *slot.shape, *sides))
        return part if slot.batch_axis is None else part.movedim(0, slot.batch_axis)
