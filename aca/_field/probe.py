"""Evaluating the field with grad in the forward pass, to see what a replay will need.

A graph shows which tensors need gradients (`UsedTensors`), and what the field *stashes*: the values
that it puts aside in an attribute or a variable, where they outlive the call. `Stashes` follows
those that are differentiable, `Caches` those that later calls read, and `LateValues` those that
only come once the field runs without grad.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import TypeGuard
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._field.buffers import ACCUMULATORS, Buffers
from aca._field.field import Field, OtherFunction, without_graph
from aca._field.reach import Captured, Slot, tensors_in
from aca._field.sealed import any_uses_sealed, seal
from aca._field.side_effects import WATCHED_CALLS, Bindings, Change, SideEffects
from aca._field.state import flatten, is_too_deep
from aca._field.watchers import (
    FunctionWatcher,
    TorchCall,
)
from aca._torch.autograd import (
    is_reentrant_checkpoint,
    is_sharded_by_fsdp,
    next_node_number,
    node_number,
    versions,
)
from aca._torch.graphs import CustomNode, Survey, edge_of, survey
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Invoke, Transform

_MOST_ATTRIBUTES = 16  # a dict that gains more entries than this is a log
_LAST = object()  # stands for the keys of a log, whose entries are taken to be alike


class Probe:
    """Evaluates with grad, shows the graph to `used`, `stashes` and `caches`, and drops it.

    The recorder sends evaluations here while `is_needed` is true:

    1. The first call shows the tensors that the field uses, the buffers that it writes and the
       slots that it rebinds.
    2. The second shows which values from the first it reuses, and which it just overwrites.
    3. Later calls come only while a captured tensor that requires grad is still unused, or if the
       field stashes differentiable values. After that the field runs without grad.

    Every call of an `OtherFunction` comes here.
    """

    def __init__(self, captured: Captured, effects: SideEffects) -> None:
        self.is_needed = True
        self.used = UsedTensors(captured)
        self.stashes = Stashes(captured, effects.buffers, self.used)
        self.caches = Caches(captured, effects.bindings, self.used)
        self.written_buffers: set[int] = set()
        """The ids of those that the field has written while it was probed."""
        self.obstacle: str | None = None
        """Why the field's graphs cannot be pulled back one by one, if they cannot."""
        self._effects = effects
        self._first_node = next_node_number()
        self._calls: Counter[str | None] = Counter()
        """By the name of the `OtherFunction`. None stands for func."""
        self._calls_with_new_tensors = 0
        self._has_own_leaves = False

    @property
    def shares_graphs(self) -> bool:
        """Whether an evaluation may use a graph that is not its own, such as a cached value's."""
        has_filled_hidden_cache = self.caches.may_be_hidden and self.stashes.exist
        return self.used.uses_hidden_graph or self.caches.exist or has_filled_hidden_cache

    @property
    def may_keep_graphs(self) -> bool:
        """Whether the first calls are over, and each evaluation's graph is all its own."""
        may_cache = self.caches.exist or self.caches.may_be_hidden or self.stashes.exist
        is_plain = not (may_cache or self.used.uses_hidden_graph or self.used.has_unreached)
        return is_plain and not self._has_own_leaves and self._calls[None] >= WATCHED_CALLS

    def is_new(self, name: str | None) -> bool:
        return not self._calls[name]

    def evaluate(
        self,
        field: Field,
        t: Scalar,
        inputs: State,
        transform: Transform | None,
        read_graph: Callable[[Survey], None] | None = None,
    ) -> State:
        """Evaluate with grad. This empties `inputs`, to see whether the field stashes them."""
        buffers = self._effects.buffers
        first_node = next_node_number()
        name = transform.name if isinstance(transform, OtherFunction) else None
        is_second_call = name is None and self._calls[None] == 1
        looks_for_scratch = is_second_call and not self._effects.bindings.replays_everything
        constants = self.caches.first_constants if looks_for_scratch else ()
        is_new = self.is_new(name)
        operations = _Operations(self._effects, is_new, constants, self._first_node)

        def watched(invoke: Invoke, t: Tensor, z: State) -> State:
            operations.note_made([t, *z])
            with FunctionWatcher(operations, sees_compiled=False):
                return transform(invoke, t, z) if transform else invoke(t, z)

        call = watched if name is None else OtherFunction(name, watched)
        with torch.enable_grad():
            slope = field.evaluate(t, inputs, call)
        self.used.add_older(operations.older)
        found, tensors = self._survey(t, inputs, slope, first_node)
        self.obstacle = self.obstacle or _obstacle(found, field)
        if is_new:
            buffers.after_first_call()
        if read_graph is not None:
            read_graph(found)
        self._calls[name] += 1

        # Let go of the graph. Whatever of it is still alive then, the field has stashed.
        slope = without_graph(slope)
        operations.note_made(inputs)
        del found, inputs[:]
        self.stashes.follow_buffers()
        self.written_buffers = set(buffers.advancing)
        self.stashes.follow(operations.made.values(), first_node)
        self._follow_slots(tensors, operations.unread, first_node, is_func=name is None)
        self._decide_if_needed()
        return slope

    def evaluate_and_keep(self, field: Field, t: Scalar, inputs: State) -> tuple[State, State]:
        """The slope with a graph that stays, and the tensors at which that graph begins.

        Values that the field stashes show only by their slots.
        """
        first_node = next_node_number()
        with torch.enable_grad():
            slope = field.evaluate(t, inputs)
        found, tensors = self._survey(t, inputs, slope, first_node)
        self.stashes.follow_buffers()
        self._calls[None] += 1
        new = [x for x in tensors if not self.used.has(x)]
        self._follow_slots(tensors, set(), first_node, is_func=True)
        # A leaf that the call made for its own use is told from the field's only by its death.
        self._has_own_leaves = not all(map(self.used.holds, new))
        self._decide_if_needed()
        return slope, found.tensors

    def follow_late_values(self) -> None:
        """Find what the field has stashed of the graphs from `evaluate_and_keep`."""
        for _, value in self._effects.bindings.unscanned():
            self.stashes.follow(
                (x for x in parts_of(value) if isinstance(x, Tensor)), self._first_node
            )

    def _survey(
        self, t: Scalar, inputs: State, slope: State, first_node: int
    ) -> tuple[Survey, list[Tensor]]:
        """An evaluation's graph, and the field's tensors in it."""
        found = survey(slope, self.used.non_leaves, first_node)
        own = self.stashes.note_inputs([*inputs, t] if isinstance(t, Tensor) else inputs)
        tensors = [x for x in found.tensors if id(x) not in own]
        self.stashes.refuse_recurrence(slope, found._replace(tensors=tensors))
        self.used.uses_hidden_graph |= found.meets_older_graph
        return found, tensors

    def _decide_if_needed(self) -> None:
        # A cached value needs its graph, and only a graph shows which stashed values to seal.
        self.is_needed = (
            self._calls[None] < WATCHED_CALLS
            or bool(self.used.unseen)
            or self.used.has_unreached
            or self.caches.exist
            or self.caches.may_be_hidden
            or self.stashes.exist
        )

    def _follow_slots(
        self, tensors: list[Tensor], unread: set[int], first_node: int, is_func: bool
    ) -> None:
        """Note the `tensors` that a call has used, and scan for rebound slots if that is due.

        `unread` has the ids of the constants from the first call that this one did not read.
        """
        is_due = self._calls[None] <= WATCHED_CALLS or bool(self.caches.stashed) or not is_func
        is_due |= self._effects.bindings.replays_everything
        new = self.used.add(tensors)
        if new:
            self.caches.note_uses(new)
            # A new tensor may come with a new cache. A field may have one for every step, so look
            # ever more rarely: when their count is the sum of at most two powers of two.
            self._calls_with_new_tensors += 1
            is_due |= self._calls_with_new_tensors.bit_count() <= 2 or not self.used.unseen
        for change in self._effects.bindings.scan(is_func) if is_due else ():
            self.stashes.follow(tensors_in(change.new), first_node)  # if made by compiled code
            self.caches.follow(change, unread, is_first_call=self._calls[None] == 1)


class _Operations:
    """Notes which of the `watched` tensors one evaluation reads, and which tensors it makes.

    `first_node` is the number of the solve's first node.
    """

    def __init__(
        self, effects: SideEffects, is_first_call: bool, watched: Iterable[int], first_node: int
    ) -> None:
        self.unread = set(watched)
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.older: State = []
        """The operands that were computed before the solve."""
        self._effects = effects
        self._is_first_call = is_first_call
        self._first_node = first_node

    def __call__(self, call: TorchCall) -> object:
        for x in call.operands:
            # A device's own thread numbers its nodes apart, so leave out what this call has made.
            has_history = isinstance(x, Tensor) and id(x) not in self.made and x.grad_fn
            if has_history and node_number(x.grad_fn) < self._first_node:
                self.older.append(x)
        self.unread.difference_update(map(id, call.operands))
        result = self._effects.run_watched(call, self._is_first_call)
        for x in result if isinstance(result, tuple | list) else (result,):
            if isinstance(x, Tensor):
                self.made[id(x)] = x
        return result

    def note_made(self, tensors: State) -> None:
        self.made.update(zip(map(id, tensors), tensors, strict=True))


def _obstacle(found: Survey, field: Field) -> str | None:
    custom_nodes = [node for node in found.nodes if isinstance(node, CustomNode)]
    if any(map(is_reentrant_checkpoint, custom_nodes)):
        return (
            "func calls torch.utils.checkpoint with use_reentrant=True, which hides the weights "
            'from the graph. Pass use_reentrant=False there, or pass gradient="backprop".'
        )
    if field.sharding is None and is_sharded_by_fsdp(found.tensors, custom_nodes):
        return (
            "FSDP shards a module that func calls, in a way that cannot be replayed: by the class "
            "FullyShardedDataParallel, deep in a large container, or with switches. Use "
            'fully_shard, on a module that func holds, or pass gradient="backprop".'
        )
    return None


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

    def final_versions(self, tensors: list[Tensor]) -> list[int | None]:
        """Their version counters now. None stands for a tensor that the field has written into."""
        pairs = zip(tensors, versions(tensors), strict=True)
        return [now if now == self._first_versions.get(id(x)) else None for x, now in pairs]

    def add(self, tensors: list[Tensor]) -> list[Tensor]:
        """Note the tensors at which an evaluation's graph begins. Returns the new ones."""
        new = [x for x in tensors if id(x) not in self._held]
        for x, version in zip(new, versions(new), strict=True):
            if id(x) in self._captured.tensors or x.grad_fn is not None:
                self._held[id(x)] = x
            else:
                self._uncaptured[id(x)] = x
            self._first_versions.setdefault(id(x), version)
            self.unseen.discard(id(x))
        return new

    def add_older(self, operands: list[Tensor]) -> None:
        """Note operands that were computed before the solve. Each gets a gradient of its own."""
        for x in operands:
            if self.non_leaves.setdefault(edge_of(x), x) is x:
                self.has_unreached |= id(x) not in self._captured.tensors


class Stashes:
    """Differentiable values that outlive the evaluation that made them, such as a logged penalty.

    No step's graph holds their part of the gradient. So they are sealed, and the field may not use
    one that depends on an earlier call's input. The probe calls these methods in order.
    """

    def __init__(self, captured: Captured, buffers: Buffers, used: UsedTensors) -> None:
        self.exist = False
        """Whether the field has been seen to stash a differentiable value."""
        self._buffers = buffers
        self._used = used
        self._older = dict(captured.tensors)
        self._past_inputs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._markers: list[Tensor] = []
        self._unsealed: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._accumulators: dict[int, Tensor] = {}

    def note_inputs(self, inputs: State) -> set[int]:
        """Returns the ids of the leaves that belong to this evaluation, and not to the field."""
        own = {id(x): x for x in [*inputs, *self._markers]}
        self._past_inputs.update(own)
        return set(own)

    def refuse_recurrence(self, slope: State, found: Survey) -> None:
        """Raise if the slope depends on an earlier call's input: a replay would lose that path."""
        may_have_a_past = self.exist or found.meets_older_graph
        if (may_have_a_past and self._has_a_past(found)) or _depends_on(slope, self._markers):
            raise ReplayError(
                "func uses a differentiable value from one of its earlier calls or from a reset, "
                "and no single step holds that part of the gradient. A history that needs "
                'gradients belongs in z: make it a member of the state, or pass gradient="backprop"'
                ". Detaching it would drop that part."
            )

    def follow_buffers(self) -> None:
        """Mark each buffer that gained a graph, to see if the next call reads or overwrites it."""
        written = self._buffers.with_graphs()
        self._accumulators.update({id(x): x for x in written})
        self.exist |= bool(written)
        self._markers = [_mark(buffer) for buffer in self._buffers.detach()]

    def follow(self, alive: Iterable[Tensor], first_node: int) -> None:
        """Seal those of an evaluation's surviving tensors that depend on the state.

        Others keep their graphs for now, since later evaluations may use them.
        """

        def is_made_here(x: Tensor) -> bool:
            is_recent = x.grad_fn is not None and node_number(x.grad_fn) >= first_node
            return id(x) in self._past_inputs or (is_recent and id(x) not in self._older)

        for tensor in [x for x in alive if x.requires_grad and is_made_here(x)]:
            self.exist = True
            if self._has_a_past(survey([tensor], self._used.non_leaves, first_node)):
                seal(tensor)
            else:
                self._unsealed[id(tensor)] = tensor

    def seal_all(self, may_be_caches: bool) -> None:
        """After the forward pass, seal the rest. A cache keeps its graph, for the next solve."""
        ACCUMULATORS.update(self._accumulators)
        stashed = list(self._accumulators.values())
        if not may_be_caches:
            stashed += self._unsealed.values()
        for x in stashed:
            seal(x)

    def _has_a_past(self, found: Survey) -> bool:
        """Whether a graph starts at an evaluation's input, or at a sealed value."""
        starts_at_input = any(id(tensor) in self._past_inputs for tensor in found.tensors)
        return starts_at_input or any_uses_sealed(found.nodes)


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
    weights = [
        torch.arange(1, x.numel() + 1, device=x.device).to(x).sin().view(x.shape) for x in results
    ]
    gradients = torch.autograd.grad(results, leaves, weights, retain_graph=True, allow_unused=True)
    return any(gradient is not None and bool(gradient.any()) for gradient in gradients)


class Caches:
    """Tells apart the two uses of a tensor that the field stashes.

    A cache is read by later calls, so a replay must have it. Scratch is overwritten before it is
    read, so snapshots can leave it out.
    """

    def __init__(self, captured: Captured, bindings: Bindings, used: UsedTensors) -> None:
        self.may_be_hidden = captured.has_hidden_caches
        """Whether the field reaches a cache such as `lru_cache`. Most hold no tensor at all."""
        self.exist = False
        """Whether an evaluation may use a differentiable value that an earlier one stashed."""
        self.stashed: set[int] = set()
        """The ids of the differentiable tensors that the field has stashed, and still holds."""
        self.first_constants: dict[int, Tensor] = {}
        """The tensors without grad that its first call stashed."""
        self._captured = captured
        self._bindings = bindings
        self._used = used

    def note_uses(self, tensors: list[Tensor]) -> None:
        self.exist |= not self.stashed.isdisjoint(map(id, tensors))

    def follow(self, change: Change, unread: set[int], is_first_call: bool) -> None:
        """Take note of a rebound slot. `unread` has the ids of constants that were not read."""
        used = self._used
        old = tensors_in(change.old)
        dropped = [x for x in old if not used.holds(x)]
        may_be_read = self.exist or self.may_be_hidden
        is_scratch = not may_be_read and not self.stashed.isdisjoint(map(id, dropped))
        for x in dropped:
            used.unseen.discard(id(x))
            if id(x) in self.stashed:
                self.stashed.remove(id(x))
                used.non_leaves.pop(edge_of(x), None)
                self._captured.forget(x)
        if is_scratch or (old and unread.issuperset(map(id, old))):
            self._bindings.treat_as_scratch(change.slot)
        for x in tensors_in(change.new):
            if not x.requires_grad and is_first_call and change.slot.place.is_python:
                self.first_constants[id(x)] = x
            if x.requires_grad and not used.holds(x):
                self.stashed.add(id(x))
                if x.grad_fn is not None:
                    used.non_leaves[edge_of(x)] = x
                if not is_scratch:
                    used.unseen.add(id(x))


class LateValues:
    """Values that a field stashes only after its first calls, when it runs without grad.

    Such a value has no graph, whether or not backpropagation would have given it one. If a solve
    ends with any, its steps are rehearsed with grad, to see which of them are differentiable.

    Make this at the end of the forward pass, before the side effects are closed.
    """

    def __init__(self, effects: SideEffects, captured: set[int], written_early: set[int]) -> None:
        self._buffers = effects.buffers
        self._written = list(filter(_may_lack_graph, effects.buffers.written(written_early)))
        self._stashed: dict[Slot, list[tuple[int, Tensor]]] = {}
        """By slot: the tensors, each with its position among the parts of the slot's value."""
        changes = effects.bindings.unscanned()
        counts = Counter(slot.place for slot, _ in changes)
        for (place, key), value in changes:
            is_log = place.is_sequence or counts[place] > _MOST_ATTRIBUTES
            slot = Slot(place, _LAST if is_log else key)
            for i, x in enumerate(parts_of(value)):
                if _may_lack_graph(x) and id(x) not in captured:
                    self._stashed.setdefault(slot, []).append((i, x))
        self._differentiable: dict[int, Tensor] = {}
        self._seen: set[tuple[Slot, int]] = set()

    def __bool__(self) -> bool:
        return bool(self._stashed or self._written)

    def look(self) -> None:
        """Call this after each evaluation of the rehearsal."""
        for slot, tensors in self._stashed.items():
            place, key = slot
            value = place.last() if key is _LAST else place.get(key)
            for i, part in enumerate(parts_of(value)):
                if isinstance(part, Tensor) and part.requires_grad and (slot, i) not in self._seen:
                    self._seen.add((slot, i))
                    self._differentiable.update({id(x): x for j, x in tensors if j == i})
        for x in self._written:
            if self._buffers.clone_has_graph(x):
                self._differentiable[id(x)] = x
                ACCUMULATORS[id(x)] = x

    def seal(self) -> bool:
        """Seal the values that the rehearsal has shown to be differentiable, if there are any."""
        for tensor in self._differentiable.values():
            seal(tensor)
        return bool(self._differentiable)


def _may_lack_graph(x: object) -> TypeGuard[Tensor]:
    if type(x) is not Tensor or x.grad_fn is not None:
        return False
    return x.is_floating_point() or x.is_complex()


def parts_of(value: object) -> list[object]:
    """The items of a nest, and the attributes of the records in it."""
    items = [] if is_too_deep(value) else flatten(value)
    records = [x for x in items if is_dataclass(x) or isinstance(x, SimpleNamespace)]
    return [*items, *(part for x in records for part in getattr(x, "__dict__", {}).values())]
