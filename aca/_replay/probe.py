"""Which tensors need gradients: found by evaluating with grad, and reading the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._graph import Edge, Survey, edge_of, survey
from aca._problem.field import Field, OtherFunction, without_graph
from aca._replay.bindings import Change
from aca._replay.buffers import ACCUMULATORS
from aca._replay.captured import Captured
from aca._replay.effects import SideEffects
from aca._replay.operations import Operations
from aca._replay.places import tensors_in
from aca._replay.stored_values import any_uses_sealed, seal
from aca._torch.autograd import is_sharded_by_fsdp, next_node_number, node_number, versions
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Invoke, Transform

_LEAST_PROBES = 2  # the second call shows whether the field reuses values from the first


class Probe:
    """Finds the tensors that need gradients, by evaluating with grad and reading the graph.

    The recorder sends evaluations here while `is_needed` is true. The phases are:

    1. The first call finds the tensors that the field uses, the buffers that it writes and the
       slots that it rebinds. Its graph is shown to `read_graph`.
    2. The second call shows which values from the first call the field reuses, and which it just
       overwrites. Reusing a differentiable value that depends on an earlier input is an error.
    3. Later calls are probed only while a captured tensor that requires grad is still unused, or if
       the field keeps differentiable values. After that the field runs without grad.
    4. When the forward pass ends, `used` lists the tensors that were found, and
       `seal_kept_values` protects the values that the field stored for other code.

    Every call of an `OtherFunction` is probed.
    """

    def __init__(self, captured: Captured, effects: SideEffects) -> None:
        self.is_needed = True
        self.uses_hidden_graph = False
        """Whether an evaluation used a non-leaf that no captured slot holds."""
        self.has_unreached = False
        """Whether it used such a one that is older than the solve. That gets its own gradient."""
        self._captured, self._effects, self._first_node = captured, effects, next_node_number()
        self.written_buffers: set[int] = set()
        self._count = self._novelties = 0
        self._called: set[str | None] = set()
        differentiable = [tensor for tensor in captured.tensors.values() if tensor.requires_grad]
        self._unseen = set(map(id, differentiable))
        self._non_leaves: dict[Edge, Tensor] = {
            edge_of(tensor): tensor for tensor in differentiable if tensor.grad_fn is not None
        }
        self._made_by_field: set[int] = set()
        self._keeps_caches = captured.has_hidden_caches
        self._markers: list[Tensor] = []
        self._keeps_values = False
        self._kept: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._accumulators: dict[int, Tensor] = {}
        self._known = dict(captured.tensors)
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

    @property
    def keeps_graphs(self) -> bool:
        """Whether the field has been seen to keep or cache a differentiable value."""
        return self._keeps_values or self.shares_graphs

    def is_new(self, name: str | None) -> bool:
        """Whether the `OtherFunction` of this name has yet to be called. None stands for func."""
        return name not in self._called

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
        """Evaluate with grad. This empties `inputs`, so as to see whether the field keeps them."""
        buffers, first_node = self._effects.buffers, next_node_number()
        name = transform.name if isinstance(transform, OtherFunction) else None
        is_new = self.is_new(name)
        self._called.add(name)
        before_write = buffers.copy_before_write if is_new and buffers.has_uncopied else None
        stored = self._stored if self._count == 1 and name is None else ()
        operations = Operations(
            stored, before_write, self._effects.generators.noting, self._first_node
        )

        def watched(invoke: Invoke, t: Tensor, z: State) -> State:
            operations.made.update({id(x): x for x in [t, *z]})
            with operations:
                return transform(invoke, t, z) if transform else invoke(t, z)

        with torch.enable_grad():
            slope = field.evaluate(t, inputs, OtherFunction(name, watched) if name else watched)
        self._unread = operations.unread
        for tensor in operations.older:
            if self._non_leaves.setdefault(edge_of(tensor), tensor) is tensor:
                self.has_unreached |= id(tensor) not in self._captured.tensors
        found = survey(slope, self._non_leaves, first_node)
        times = [t] if isinstance(t, Tensor) else []
        self._past_inputs.update({id(x): x for x in [*inputs, *times, *self._markers]})
        own = set(map(id, [*inputs, *times, *self._markers]))
        tensors = [tensor for tensor in found.tensors if id(tensor) not in own]
        _refuse_sharding(found)
        self._refuse_recurrence(slope, found._replace(tensors=tensors))
        if is_new:
            buffers.after_first_call()
        if read_graph is not None:
            read_graph(found)
        slope, meets_older_graph = without_graph(slope), found.meets_older_graph
        operations.made.update({id(tensor): tensor for tensor in inputs})
        del found, inputs[:]
        self._follow_buffers()
        self.written_buffers = set(buffers.advancing)
        self._follow_kept(operations.made.values(), first_node)
        self._learn(tensors, meets_older_graph, first_node, is_func=name is None)
        return slope

    def seal_kept_values(self) -> None:
        """After the forward pass, seal what the field has kept, unless that is a cache."""
        ACCUMULATORS.update(self._accumulators)
        caches = self.shares_graphs or self._unseen
        for tensor in [*self._accumulators.values(), *(() if caches else self._kept.values())]:
            seal(tensor)

    def _follow_kept(self, alive: Iterable[Tensor], first_node: int) -> None:
        """Seal the values that outlive an evaluation and depend on the state.

        Others keep their graphs for now, since later evaluations may use them.
        """
        kept = [
            x
            for x in alive
            if id(x) in self._past_inputs
            or (
                x.grad_fn is not None
                and node_number(x.grad_fn) >= first_node
                and id(x) not in self._known
            )
        ]
        for tensor in filter(lambda x: x.requires_grad, kept):
            self._keeps_values = True
            if self._is_incomplete(survey([tensor], self._non_leaves, first_node)):
                seal(tensor)
            else:
                self._kept[id(tensor)] = tensor

    def _is_incomplete(self, found: Survey) -> bool:
        """Whether a graph starts at an evaluation's input or a sealed value, which have a past."""
        if any(id(tensor) in self._past_inputs for tensor in found.tensors):
            return True
        return any_uses_sealed(found.nodes)

    def _follow_buffers(self) -> None:
        """Mark each buffer that gained a graph, to see if the next call reads or overwrites it."""
        written = self._effects.buffers.with_graphs()
        self._accumulators.update({id(x): x for x in written})
        self._keeps_values |= bool(written)
        self._markers = [_mark(buffer) for buffer in self._effects.buffers.detach()]

    def _learn(
        self, tensors: list[Tensor], meets_older_graph: bool, first_node: int, is_func: bool
    ) -> None:
        new = [t for t in tensors if id(t) not in self._used]
        for tensor in new:
            is_held = id(tensor) in self._captured.tensors or tensor.grad_fn is not None
            (self._used if is_held else self._uncaptured)[id(tensor)] = tensor
            self._first_versions.setdefault(id(tensor), versions([tensor])[0])
            self._unseen.discard(id(tensor))
            self._keeps_caches |= id(tensor) in self._made_by_field
        self.uses_hidden_graph |= meets_older_graph
        self._count += is_func
        # A new tensor may come with a new cache. If every step has one, scan ever more rarely.
        self._novelties += bool(new)
        is_due = new and (self._novelties.bit_count() <= 2 or not self._unseen)
        if self._count <= _LEAST_PROBES or is_due or self._made_by_field or not is_func:
            for change in self._effects.bindings.scan(is_func):
                self._follow_kept(tensors_in(change.new), first_node)  # if made by compiled code
                self._follow(change)
        # A cached value needs its graph, and only a graph shows which kept values to seal.
        self.is_needed = (
            self._count < _LEAST_PROBES
            or bool(self._unseen)
            or self._keeps_caches
            or self._keeps_values
            or self.has_unreached
        )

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
                self._made_by_field.add(id(tensor))
                if tensor.grad_fn is not None:
                    self._non_leaves[edge_of(tensor)] = tensor
                if not is_scratch:
                    self._unseen.add(id(tensor))

    def _refuse_recurrence(self, slope: State, found: Survey) -> None:
        """Raise if the slope depends on an earlier call's input: a replay would lose that path."""
        if (self._count and self._keeps_values and self._is_incomplete(found)) or _depends_on(
            slope, self._markers
        ):
            raise ReplayError(
                "func uses a differentiable value from one of its earlier calls or from a reset, "
                "and no single step holds that part of the gradient. Detach the value, make it a "
                'member of the state, or pass gradient="backprop".'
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
