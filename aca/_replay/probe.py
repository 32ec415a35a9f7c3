"""Which tensors need gradients: found by evaluating with grad, and reading the graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._problem.field import Field, without_graph
from aca._replay.bindings import Change
from aca._replay.captured import Captured
from aca._replay.effects import SideEffects
from aca._replay.graph import Edge, Survey, edge_of, leaves_of, survey
from aca._replay.places import Slot, tensors_in
from aca._replay.stored_values import Readers, guard
from aca._torch.autograd import is_sharded_by_fsdp, next_node_number, versions
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Transform

_LEAST_PROBES = 2  # the second call shows whether the field reuses values from the first


class Probe:
    """Finds the tensors that need gradients, by evaluating with grad and reading the graph.

    The recorder sends evaluations here while `is_needed` is true. The phases are:

    1. The first call finds the tensors that the field uses, the buffers that it writes and the
       slots that it rebinds. Its graph is shown to `read_graph`.
    2. The second call shows which values from the first call the field reuses, and which it just
       overwrites. Reusing a differentiable value that depends on an earlier input is an error.
    3. Later calls are probed only while a captured tensor that requires grad is still unused, or if
       the field keeps a cache. After that `is_needed` is false, and the field runs without grad.
    4. When the forward pass ends, `used` lists the tensors that were found, and
       `guard_stored_values` protects the values that the field stored for other code.
    """

    def __init__(self, captured: Captured, effects: SideEffects) -> None:
        self.is_needed = True
        self.uses_hidden_graph = False
        """Whether an evaluation used a non-leaf that no captured slot holds."""
        self._captured, self._effects = captured, effects
        self._count = 0
        differentiable = [tensor for tensor in captured.tensors.values() if tensor.requires_grad]
        self._unseen = set(map(id, differentiable))
        self._non_leaves: dict[Edge, Tensor] = {
            edge_of(tensor): tensor for tensor in differentiable if tensor.grad_fn is not None
        }
        self._made_by_field: set[int] = set()
        self._keeps_caches = captured.has_hidden_caches
        self._markers: list[Tensor] = []
        self._stored_values: dict[Slot, None] = {}
        self._stored: dict[int, Tensor] = {}  # tensors without grad that the first call stored
        self._unread: set[int] = set()
        self._used: dict[int, Tensor] = {}
        self._first_versions: dict[int, int] = {}
        # Held weakly, since leaves that the field makes for its own use die with their graph.
        self._uncaptured: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._past_inputs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    @property
    def expects_gradients(self) -> bool:
        return bool(self._used or self._unseen or self._uncaptured)

    @property
    def shares_graphs(self) -> bool:
        """Whether an evaluation may use a graph that is not its own, such as a cached value's."""
        return self.uses_hidden_graph or self._keeps_caches

    def used(self) -> list[Tensor]:
        """The tensors that require grad and that some evaluation used."""
        return [*self._used.values(), *self._uncaptured.values()]

    def unused_non_leaves(self) -> list[Tensor]:
        return [tensor for tensor in self._non_leaves.values() if id(tensor) not in self._used]

    def is_written_by_field(self, tensor: Tensor) -> bool:
        return versions([tensor])[0] != self._first_versions.get(id(tensor))

    def evaluate(
        self,
        field: Field,
        t: Scalar,
        inputs: State,
        transform: Transform | None,
        read_graph: Callable[[Survey], None] | None = None,
    ) -> State:
        first_node = next_node_number()
        readers = Readers(self._stored) if self._stored and self._count == 1 else None
        with torch.enable_grad(), readers or nullcontext():
            slope = field.evaluate(t, inputs, transform)
        self._unread = readers.unread if readers else set()
        found = survey(slope, self._non_leaves, first_node)
        own = set(map(id, [*inputs, *self._markers]))
        tensors = [tensor for tensor in found.tensors if id(tensor) not in own]
        _refuse_sharding(found)
        self._refuse_recurrence(slope, tensors)
        if self._count == 0:
            self._effects.buffers.after_first_call()
        if read_graph is not None:
            read_graph(found)
        self._learn(tensors, found.meets_older_graph)
        self._past_inputs.update({id(tensor): tensor for tensor in inputs})
        self._follow_buffers()
        return without_graph(slope)

    def guard_stored_values(self) -> None:
        """After the forward pass, make stored values with incomplete graphs raise in backward."""
        slots = list(self._stored_values)
        for log in self._effects.bindings.logs:
            added = [(key, value) for key, value in log.read().items() if key >= len(log.initial)]
            if any(tensor.requires_grad for _, value in added for tensor in tensors_in(value)):
                slots += [Slot(log, key) for key, _ in added]

        def is_sound(tensor: Tensor) -> bool:
            # Once probing has stopped, calls run without grad, so no stored graph can be trusted.
            leaves = leaves_of([tensor]) if self.is_needed else []
            return bool(leaves) and not any(id(leaf) in self._past_inputs for leaf in leaves)

        guard(slots, is_sound)

    def _follow_buffers(self) -> None:
        """Find the buffers in which the field accumulates a differentiable value.

        Each buffer that gained a graph in the first call gets a marker. A buffer that still depends
        on a marker after the second call accumulates, and counts as a stored value.
        """
        for buffer in self._effects.buffers.with_graphs():
            if _depends_on([buffer], self._markers):
                self._stored_values.update(dict.fromkeys(self._captured.slots[id(buffer)]))
        written = self._effects.buffers.detach()
        self._markers = [_mark(buffer) for buffer in written] if self._count == 1 else []

    def _learn(self, tensors: list[Tensor], meets_older_graph: bool) -> None:
        new = [t for t in tensors if id(t) not in self._used]
        for tensor in new:
            is_held = id(tensor) in self._captured.tensors or tensor.grad_fn is not None
            (self._used if is_held else self._uncaptured)[id(tensor)] = tensor
            self._first_versions.setdefault(id(tensor), versions([tensor])[0])
            self._unseen.discard(id(tensor))
            self._keeps_caches |= id(tensor) in self._made_by_field
        self.uses_hidden_graph |= meets_older_graph
        self._count += 1
        if self._count <= _LEAST_PROBES or new or self._made_by_field:
            for change in self._effects.bindings.scan():
                self._follow(change)
        # A field with a cache may refill it at any call, and the cached value needs a graph.
        self.is_needed = self._count < _LEAST_PROBES or bool(self._unseen) or self._keeps_caches

    def _follow(self, change: Change) -> None:
        """Take note of the tensors that the field has put in a slot, or dropped from one."""
        dropped = [tensor for tensor in tensors_in(change.old) if id(tensor) not in self._used]
        was_wasted = any(id(tensor) in self._made_by_field for tensor in dropped)
        is_scratch = was_wasted and not self._keeps_caches
        for tensor in dropped:
            self._unseen.discard(id(tensor))
            if id(tensor) in self._made_by_field:
                self._made_by_field.remove(id(tensor))
                self._non_leaves.pop(edge_of(tensor), None)
                self._captured.forget(tensor)
        old = tensors_in(change.old)
        if is_scratch or (old and self._unread.issuperset(map(id, old))):
            self._effects.bindings.treat_as_scratch(change.slot)
        for tensor in tensors_in(change.new):
            if not tensor.requires_grad and self._count == 1 and change.slot.place.is_python:
                self._stored[id(tensor)] = tensor
            if tensor.requires_grad and id(tensor) not in self._used:
                self._stored_values[change.slot] = None
                self._made_by_field.add(id(tensor))
                if tensor.grad_fn is not None:
                    self._non_leaves[edge_of(tensor)] = tensor
                if not is_scratch:
                    self._unseen.add(id(tensor))

    def _refuse_recurrence(self, slope: State, tensors: list[Tensor]) -> None:
        """Raise if the slope depends on an earlier call's input: a replay would lose that path."""
        kept = [t for t in tensors if id(t) in self._made_by_field and id(t) not in self._used]
        recurs = any(id(tensor) in self._past_inputs for tensor in [*tensors, *leaves_of(kept)])
        if recurs or _depends_on(slope, self._markers):
            raise ReplayError(
                "func uses a differentiable value from one of its earlier calls, and no single "
                "step holds that part of the gradient. Detach the value, make it a member of the "
                'state, or pass gradient="backprop".'
            )


def _mark(buffer: Tensor) -> Tensor:
    """Add a zero leaf to the buffer. The leaf's gradient shows whether a call reads the buffer."""
    marker = torch.zeros_like(buffer, requires_grad=True)
    with torch.enable_grad():
        buffer.add_(marker)
    return marker


def _depends_on(slope: State, leaves: list[Tensor]) -> bool:
    results = [part for part in slope if part.requires_grad]
    if not (results and leaves):
        return False
    # The weights are uneven, since the plain sum of a normalised result has a zero gradient.
    weights = [torch.arange(1, x.numel() + 1).to(x).sin().view(x.shape) for x in results]
    gradients = torch.autograd.grad(results, leaves, weights, retain_graph=True, allow_unused=True)
    return any(gradient is not None and bool(gradient.any()) for gradient in gradients)


def _refuse_sharding(found: Survey) -> None:
    if is_sharded_by_fsdp(found.tensors, found.nodes):
        raise ReplayError(
            "FSDP shards func on its own, so its parameters are gone by the time of the backward "
            'pass. Shard a module around the whole solve, or pass gradient="backprop".'
        )
