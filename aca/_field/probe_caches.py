"""Telling apart the two uses of a tensor that the field stores in an attribute or a variable.

A cache is read by later calls, so a replay must have it. Scratch is overwritten before it is read,
so snapshots can leave it out.
"""

from __future__ import annotations

from torch import Tensor

from aca._field.probe_used_tensors import UsedTensors
from aca._field.reach import Captured
from aca._field.reach_places import tensors_in
from aca._field.side_effects import Bindings, Change
from aca._torch.graphs import edge_of


class Caches:
    def __init__(self, captured: Captured, bindings: Bindings, used: UsedTensors) -> None:
        self.exist = captured.has_hidden_caches
        """Whether an evaluation may use a differentiable value that an earlier one stored."""
        self.stored: set[int] = set()
        """The ids of the differentiable tensors that the field has stored, and still holds."""
        self.first_constants: dict[int, Tensor] = {}
        """The tensors without grad that its first call stored."""
        self._captured, self._bindings, self._used = captured, bindings, used

    def note_uses(self, tensors: list[Tensor]) -> None:
        self.exist |= not self.stored.isdisjoint(map(id, tensors))

    def follow(self, change: Change, unread: set[int], is_first_call: bool) -> None:
        """Take note of a rebound slot. `unread` has the ids of constants that were not read."""
        used, old = self._used, tensors_in(change.old)
        dropped = [x for x in old if not used.holds(x)]
        is_scratch = not self.exist and not self.stored.isdisjoint(map(id, dropped))
        for x in dropped:
            used.unseen.discard(id(x))
            if id(x) in self.stored:
                self.stored.remove(id(x))
                used.non_leaves.pop(edge_of(x), None)
                self._captured.forget(x)
        if is_scratch or (old and unread.issuperset(map(id, old))):
            self._bindings.treat_as_scratch(change.slot)
        for x in tensors_in(change.new):
            if not x.requires_grad and is_first_call and change.slot.place.is_python:
                self.first_constants[id(x)] = x
            if x.requires_grad and not used.holds(x):
                self.stored.add(id(x))
                if x.grad_fn is not None:
                    used.non_leaves[edge_of(x)] = x
                if not is_scratch:
                    used.unseen.add(id(x))
