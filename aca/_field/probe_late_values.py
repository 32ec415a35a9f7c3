"""Values that a field keeps or caches only after its first calls, when it runs without grad.

Such a value has no graph, whether or not backpropagation would have given it one. If a solve ends
with any, its steps are rehearsed with grad, to see which of them are differentiable.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from aca._field.buffers import ACCUMULATORS
from aca._field.reach_places import Slot
from aca._field.sealed import seal
from aca._field.side_effects_effects import SideEffects
from aca._field.state import flatten, is_too_deep

_MOST_ATTRIBUTES = 16  # a dict that gains more entries than this is a log
_LAST = object()  # stands for the keys of a log, whose entries are taken to be alike


class LateValues:
    """Make this at the end of the forward pass, before the side effects are closed."""

    def __init__(self, effects: SideEffects, captured: set[int], written_early: set[int]) -> None:
        self._buffers = effects.buffers
        self._written = list(filter(_may_lack_graph, effects.buffers.written(written_early)))
        self._stored: dict[Slot, list[tuple[int, Tensor]]] = {}
        """By slot: the tensors, each with its position among the parts of the slot's value."""
        changes = effects.bindings.unscanned()
        counts = Counter(slot.place for slot, _ in changes)
        for (place, key), value in changes:
            is_log = place.is_sequence or counts[place] > _MOST_ATTRIBUTES
            for i, x in enumerate(parts_of(value)):
                if _may_lack_graph(x) and id(x) not in captured:
                    self._stored.setdefault(Slot(place, _LAST if is_log else key), []).append(
                        (i, x)
                    )
        self._differentiable: dict[int, Tensor] = {}
        self._seen: set[tuple[Slot, int]] = set()

    def __bool__(self) -> bool:
        return bool(self._stored or self._written)

    def look(self) -> None:
        """Call this after each evaluation of the rehearsal."""
        for slot, tensors in self._stored.items():
            place, key = slot
            value = place.last() if key is _LAST else place.get(key)
            for i, part in enumerate(parts_of(value)):
                if isinstance(part, Tensor) and part.requires_grad and (slot, i) not in self._seen:
                    self._seen.add((slot, i))
                    self._differentiable.update({id(x): x for j, x in tensors if j == i})
        for x in self._written:
            if self._buffers.clone_has_graph(x):
                self._differentiable[id(x)] = ACCUMULATORS[id(x)] = x

    def seal(self) -> bool:
        """Seal the values that the rehearsal has shown to be differentiable, if there are any."""
        for tensor in self._differentiable.values():
            seal(tensor)
        return bool(self._differentiable)


def _may_lack_graph(x: Any) -> bool:
    is_leaf = type(x) is Tensor and x.grad_fn is None
    return is_leaf and (x.is_floating_point() or x.is_complex())


def parts_of(value: Any) -> list[Any]:
    """The items of a nest, and the attributes of the records in it."""
    items = [] if is_too_deep(value) else flatten(value)
    records = [x for x in items if is_dataclass(x) or isinstance(x, SimpleNamespace)]
    return [*items, *(part for x in records for part in getattr(x, "__dict__", {}).values())]
