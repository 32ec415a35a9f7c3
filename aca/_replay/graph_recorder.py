"""The field of a forward pass that keeps its graph, and is recorded only to check the gradient."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from aca._graph import edge_of, safe_to_walk, survey
from aca._problem.field import OtherFunction
from aca._problem.problem import Problem
from aca._replay.generators import foreign_generators
from aca._replay.operations import Operations
from aca._replay.places import tensors_in
from aca._replay.precision import uncached_casts
from aca._replay.recorder import Mark, Recorder, Recording
from aca._torch.autograd import is_sharded_by_fsdp, next_node_number
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Transform

_WATCHED_CALLS = 2  # the second call shows which values from the first the field keeps


class GraphRecorder(Recorder):
    """Evaluates just as backpropagation would, and so takes any field. It only looks on."""

    keeps_graph = True

    def __init__(self, problem: Problem, scope: ExitStack) -> None:
        super().__init__(problem, scope, None)
        captured = [x for x in self._captured.tensors.values() if x.requires_grad]
        self._unseen, self._used = set(map(id, captured)), dict[int, Tensor]()
        self._non_leaves = {edge_of(x): x for x in captured if x.grad_fn is not None}
        self._calls, self._shares_graphs, self._is_plain = 0, False, True
        self._draws_elsewhere = False
        self.used = lambda: list(self._used.values())

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if not self.serial:
            self.first_mark = self._mark = Mark(0, self._effects.snapshot(field_ran=False))
        self.serial += 1
        is_func = type(transform) is not OtherFunction
        self._calls += is_func
        is_early = self._calls <= _WATCHED_CALLS and is_func
        # An older graph may hold all the earlier steps, and is not to be walked at every call.
        if not is_early and (self._shares_graphs or not self._unseen):
            return self._field(t, z, transform)
        buffers, first_node = self._effects.buffers, next_node_number()
        inputs = [x.view_as(x) for x in z]
        time = t.view_as(t) if isinstance(t, Tensor) else t
        with ExitStack() as stack:
            if is_early:
                before_write = buffers.copy_before_write if buffers.has_uncopied else None
                stack.enter_context(Operations((), before_write, self._effects.generators.noting))
            states = is_early and foreign_generators()
            slope = self._field(time, inputs, transform)
        self._find_tensors(slope, [*inputs, time], first_node, is_early)
        if is_early:
            self._draws_elsewhere |= states != foreign_generators()
            self.is_replayable &= not self._captured.uses_up_values()
            buffers.after_first_call()
            self._scan()
        return safe_to_walk(slope)

    @property
    def expects_gradients(self) -> bool:
        return bool(self._used or self._unseen)

    def may_not_replay(self) -> bool:
        return self._shares_graphs or not self.is_replayable

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Autocast's cached copy of a weight would also sum its gradient in half precision.
        with uncached_casts():
            yield

    def finish(self) -> Recording:
        self._scan()
        is_plain = self._is_plain and not (
            self._shares_graphs or self._effects.buffers.with_graphs()
        )
        self._effects.close({}, keeps_graphs=True)
        final: list[int | None] = [None] * len(self.used())  # `Check` sees any change that matters
        recording = self._recording(self.used(), final, self._shares_graphs, is_plain)
        return replace(recording, draws_elsewhere=self._draws_elsewhere)

    def _find_tensors(
        self, slope: State, inputs: list[Any], first_node: int, is_early: bool
    ) -> None:
        own = {edge_of(x): x for x in inputs if isinstance(x, Tensor) and x.grad_fn is not None}
        found = survey(slope, {**self._non_leaves, **own}, first_node)
        self._precision.read_graph(found)
        self._shares_graphs |= found.meets_older_graph
        self.is_replayable &= not is_sharded_by_fsdp(found.tensors, found.nodes)
        given = set(map(id, inputs))
        # Later calls may make any number of leaves for their own use.
        for x in found.tensors:
            if id(x) not in given and (is_early or id(x) in self._unseen):
                self._used[id(x)] = x
                self._unseen.discard(id(x))

    def _scan(self) -> None:
        """A value that has a graph is not put back for a replay. The field computes it again."""
        bindings = self._effects.bindings
        for change in bindings.scan():
            if any(x.requires_grad for x in tensors_in(change.new)):
                bindings.treat_as_scratch(change.slot)
                self._is_plain = False
        self._is_plain &= not bindings.logs
