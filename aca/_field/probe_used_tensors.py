"""Which of a field's tensors need gradients, as the graphs of its evaluations show."""

from __future__ import annotations

from weakref import WeakValueDictionary

from torch import Tensor

from aca._field.reach import Captured
from aca._torch.autograd import versions
from aca._torch.graphs import edge_of

WATCHED_CALLS = 2
"""The second call shows which values from the first the field reuses."""


class UsedTensors:
    """Sorts the tensors that require grad into those that the field has used, and the others."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        differentiable = [x for x in captured.tensors.values() if x.requires_grad]
        self.unseen = set(map(id, differentiable))
        """The ids of the captured tensors that no evaluation has used yet."""
        self.non_leaves = {edge_of(x): x for x in differentiable if x.grad_fn is not None}
        """Where a walk over an evaluation's graph stops."""
        self.uses_hidden_graph = False
        """Whether an evaluation has used a non-leaf that is not among those."""
        self.has_unreached = False
        """Whether it has used one that is older than the solve, and that no captured slot holds."""
        self._held: dict[int, Tensor] = {}
        # Held weakly, since leaves that the field makes for its own use die with their graph.
        self._uncaptured: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._first_versions: dict[int, int] = {}

    @property
    def expects_gradients(self) -> bool:
        return bool(self._held or self.unseen or self._uncaptured)

    def all(self) -> list[Tensor]:
        return [*self._held.values(), *self._uncaptured.values()]

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._held

    def has(self, tensor: Tensor) -> bool:
        return self.holds(tensor) or id(tensor) in self._uncaptured

    def unused_non_leaves(self) -> list[Tensor]:
        return [x for x in self.non_leaves.values() if not self.holds(x)]

    def is_written_by_field(self, tensor: Tensor) -> bool:
        return versions([tensor])[0] != self._first_versions.get(id(tensor))

    def add(self, tensors: list[Tensor]) -> list[Tensor]:
        """Note the tensors at which an evaluation's graph begins. Returns the new ones."""
        new = [x for x in tensors if not self.holds(x)]
        for x in new:
            is_held = id(x) in self._captured.tensors or x.grad_fn is not None
            (self._held if is_held else self._uncaptured)[id(x)] = x
            self._first_versions.setdefault(id(x), versions([x])[0])
            self.unseen.discard(id(x))
        return new

    def add_older(self, operands: list[Tensor]) -> None:
        """Note operands that were computed before the solve. Each gets a gradient of its own."""
        for x in operands:
            if self.non_leaves.setdefault(edge_of(x), x) is x:
                self.has_unreached |= id(x) not in self._captured.tensors
