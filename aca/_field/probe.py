"""Evaluating the field with grad in the forward pass, to see what a replay will need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._field.field import Field, OtherFunction, without_graph
from aca._field.probe_caches import Caches
from aca._field.probe_kept_values import KeptValues
from aca._field.probe_late_values import parts_of
from aca._field.probe_used_tensors import WATCHED_CALLS, UsedTensors
from aca._field.reach import Captured
from aca._field.reach_places import tensors_in
from aca._field.side_effects_effects import SideEffects
from aca._torch.autograd import is_sharded_by_fsdp, next_node_number
from aca._torch.graphs import Survey, survey
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.stepper import Invoke, Transform


class Probe:
    """Evaluates with grad, shows the graph to `used`, `kept` and `caches`, and drops it.

    The recorder sends evaluations here while `is_needed` is true:

    1. The first call shows the tensors that the field uses, the buffers that it writes and the
       slots that it rebinds.
    2. The second shows which values from the first it reuses, and which it just overwrites.
    3. Later calls come only while a captured tensor that requires grad is still unused, or if the
       field keeps differentiable values. After that the field runs without grad.

    Every call of an `OtherFunction` comes here.
    """

    def __init__(self, captured: Captured, effects: SideEffects) -> None:
        self.is_needed = True
        self.used = UsedTensors(captured)
        self.kept = KeptValues(captured, effects.buffers, self.used)
        self.caches = Caches(captured, effects.bindings, self.used)
        self.written_buffers: set[int] = set()
        """The ids of those that the field has written while it was probed."""
        self._effects, self._first_node = effects, next_node_number()
        self._calls: Counter[str | None] = Counter()
        """By the name of the `OtherFunction`. None stands for func."""
        self._calls_with_new_tensors, self._has_own_leaves = 0, False

    @property
    def shares_graphs(self) -> bool:
        """Whether an evaluation may use a graph that is not its own, such as a cached value's."""
        return self.used.uses_hidden_graph or self.caches.exist

    @property
    def may_keep_graphs(self) -> bool:
        """Whether the first calls are over, and each evaluation's graph is all its own."""
        is_plain = not (self.shares_graphs or self.used.has_unreached or self.kept.exist)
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
        """Evaluate with grad. This empties `inputs`, so as to see whether the field keeps them."""
        buffers, first_node = self._effects.buffers, next_node_number()
        name = transform.name if isinstance(transform, OtherFunction) else None
        is_second_call = name is None and self._calls[None] == 1
        constants = self.caches.first_constants if is_second_call else ()
        operations = self._effects.watching(self.is_new(name), constants, self._first_node)

        def watched(invoke: Invoke, t: Tensor, z: State) -> State:
            operations.made.update({id(x): x for x in [t, *z]})
            with operations:
                return transform(invoke, t, z) if transform else invoke(t, z)

        with torch.enable_grad():
            slope = field.evaluate(t, inputs, OtherFunction(name, watched) if name else watched)
        self.used.add_older(operations.older)
        found, tensors = self._survey(t, inputs, slope, first_node)
        _refuse_sharding(found)
        if self.is_new(name):
            buffers.after_first_call()
        if read_graph is not None:
            read_graph(found)
        self._calls[name] += 1

        # Let go of the graph. Whatever of it is still alive then, the field has kept.
        slope = without_graph(slope)
        operations.made.update({id(x): x for x in inputs})
        del found, inputs[:]
        self.kept.follow_buffers()
        self.written_buffers = set(buffers.advancing)
        self.kept.follow(operations.made.values(), first_node)
        self._follow_slots(tensors, operations.unread, first_node, is_func=name is None)
        self._decide_if_needed()
        return slope

    def evaluate_and_keep(self, field: Field, t: Scalar, inputs: State) -> tuple[State, State]:
        """The slope with a graph that stays, and the tensors at which that graph begins.

        Values that the field keeps show only by their slots.
        """
        first_node = next_node_number()
        with torch.enable_grad():
            slope = field.evaluate(t, inputs)
        found, tensors = self._survey(t, inputs, slope, first_node)
        self.kept.follow_buffers()
        self._calls[None] += 1
        new = [x for x in tensors if not self.used.has(x)]
        self._follow_slots(tensors, set(), first_node, is_func=True)
        # A leaf that the call made for its own use is told from the field's only by its death.
        self._has_own_leaves = not all(map(self.used.holds, new))
        self._decide_if_needed()
        return slope, found.tensors

    def follow_late_values(self) -> None:
        """Find what the field has stored of the graphs from `evaluate_and_keep`."""
        for _, value in self._effects.bindings.unscanned():
            self.kept.follow(
                (x for x in parts_of(value) if isinstance(x, Tensor)), self._first_node
            )

    def _survey(
        self, t: Scalar, inputs: State, slope: State, first_node: int
    ) -> tuple[Survey, list[Tensor]]:
        """An evaluation's graph, and the field's tensors in it."""
        found = survey(slope, self.used.non_leaves, first_node)
        own = self.kept.note_inputs([*inputs, t] if isinstance(t, Tensor) else inputs)
        tensors = [x for x in found.tensors if id(x) not in own]
        self.kept.refuse_recurrence(slope, found._replace(tensors=tensors))
        self.used.uses_hidden_graph |= found.meets_older_graph
        return found, tensors

    def _decide_if_needed(self) -> None:
        # A cached value needs its graph, and only a graph shows which kept values to seal.
        self.is_needed = (
            self._calls[None] < WATCHED_CALLS
            or bool(self.used.unseen)
            or self.used.has_unreached
            or self.caches.exist
            or self.kept.exist
        )

    def _follow_slots(
        self, tensors: list[Tensor], unread: set[int], first_node: int, is_func: bool
    ) -> None:
        is_due = self._calls[None] <= WATCHED_CALLS or bool(self.caches.stored) or not is_func
        if new := self.used.add(tensors):
            self.caches.note_uses(new)
            # A new tensor may come with a new cache. A field may have one for every step, so look
            # ever more rarely: when their count is the sum of at most two powers of two.
            self._calls_with_new_tensors += 1
            is_due |= self._calls_with_new_tensors.bit_count() <= 2 or not self.used.unseen
        for change in self._effects.bindings.scan(is_func) if is_due else ():
            self.kept.follow(tensors_in(change.new), first_node)  # if made by compiled code
            self.caches.follow(change, unread, is_first_call=self._calls[None] == 1)


def _refuse_sharding(found: Survey) -> None:
    if is_sharded_by_fsdp(found.tensors, found.nodes):
        raise ReplayError(
            "FSDP shards func on its own, so its parameters are gone by the time of the backward "
            'pass. Shard a module around the whole solve, or pass gradient="backprop".'
        )
