"""Where each held value and each margin lies, in vectors with a row per sample."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from aca._switches.holding import Site
from aca._switches.tracing import Seen

SLIDING_MARGINS = 3
"""Whether each side still pushes towards the switch, and whether the state is still on it."""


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
    def __init__(self, switches: Mapping[Site, Seen], batch: torch.Size) -> None:
        self.batch, self.slots = batch, dict[Site, _Slot]()
        self.size = self.margin_count = 0
        for site, seen in switches.items():
            axis = site.shape.index(batch[0]) if batch else None
            shape = tuple(size for i, size in enumerate(site.shape) if i != axis)
            slot = _Slot(
                self.size, self.margin_count, seen.operation.sides, shape, axis, seen.is_clamped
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
        """The same among the margins."""
        slot = self.slots[site]
        end = slot.first_margin + math.prod(slot.shape) * slot.sides
        return self._shaped(slot, vector[..., slot.first_margin : end], slot.sides)

    def joined(self, parts: Mapping[Site, Tensor], others: Tensor, of_margins: bool) -> Tensor:
        """The inverse of those two. `others` has the entries for the sites that have no part."""
        rows = []
        for site, slot in self.slots.items():
            default = self.margins_of if of_margins else self.part
            part = parts[site].to(others.dtype) if site in parts else default(site, others)
            part = part if slot.batch_axis is None else part.movedim(slot.batch_axis, 0)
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
