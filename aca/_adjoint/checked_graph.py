"""The field of a forward pass that keeps its graph, and is recorded only to check the gradient."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from aca._field.field import OtherFunction
from aca._field.kept_graphs import EvaluationNodes, KeptGraphs
from aca._field.probe import WATCHED_CALLS
from aca._field.reach import tensors_in
from aca._field.recorder import Mark, Recorder, Recording, uncached_casts
from aca._field.side_effects import foreign_generators
from aca._problem.problem import Problem, ScalarProblem
from aca._torch.autograd import is_sharded_by_fsdp, next_node_number
from aca._torch.graphs import edge_of, is_custom_node, safe_to_walk, survey
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Transform


class GraphRecorder(Recorder):
    """Evaluates just as backpropagation would, and so takes any field. It only looks on."""

    keeps_graph = True

    def __init__(self, problem: Problem, scope: ExitStack) -> None:
        super().__init__(problem.field, problem.z0, problem.given_learned_times(), scope, None)
        self._used, self._calls = self._probe.used, 0
        self._keeps_values = self._draws_elsewhere = False
        # The evaluations are listed for as long as the graph could be differentiated on its own.
        is_listed = isinstance(problem, ScalarProblem) and problem.timeline.shift is None
        self.kept = KeptGraphs(lambda n: sys.maxsize) if is_listed else None

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if not self.serial:
            self.first_mark = self._mark = Mark(0, self._effects.snapshot(field_ran=False))
        self.serial += 1
        is_early = type(transform) is not OtherFunction and self._calls < WATCHED_CALLS
        # An older graph may hold all the earlier steps, and is not to be walked at every call.
        is_watched = bool(self._used.unseen) or self.kept is not None
        if not is_early and (self._used.uses_hidden_graph or not is_watched):
            return self._field(t, z, transform)
        first_node, inputs = next_node_number(), [x.view_as(x) for x in z]
        aliases = [x.grad_fn for x in inputs]
        time = t.view_as(t) if isinstance(t, Tensor) else t
        states = foreign_generators() if is_early else None
        with self._effects.watching(is_first_call=True) if is_early else nullcontext():
            slope = self._field(time, inputs, transform)
        nodes = self._find_tensors(slope, [*inputs, time], first_node, is_early)
        if is_early:
            self._draws_elsewhere |= states != foreign_generators()
            self.is_replayable &= not self._captured.uses_up_values()
            self._calls += 1
            self._effects.buffers.after_first_call()
            self._scan()
        slope = safe_to_walk(slope)
        if self.kept is not None:
            nodes += [x.grad_fn for x in slope if x.requires_grad]
            self.kept.add(self.serial, EvaluationNodes(aliases, nodes))
        return slope

    def may_not_replay(self) -> bool:
        return self._used.uses_hidden_graph or not self.is_replayable

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Autocast's cached copy of a weight would also sum its gradient in half precision.
        with uncached_casts():
            yield

    def finish(self) -> Recording:
        self._scan()
        keeps_values = self._keeps_values or bool(self._effects.buffers.with_graphs())
        self._effects.close({}, has_graph=True)
        final: list[int | None] = [None] * len(self.used())  # `Check` sees any change that matters
        recording = self._recording(self.used(), final, keeps_values)
        steps = self.kept.finish(is_usable=not recording.keeps_values) if self.kept else 0
        return replace(recording, draws_elsewhere=self._draws_elsewhere, kept_steps=steps)

    def _find_tensors(
        self, slope: State, inputs: list[Any], first_node: int, is_early: bool
    ) -> list[Any]:
        """Returns the evaluation's own nodes."""
        own = {edge_of(x): x for x in inputs if isinstance(x, Tensor) and x.grad_fn is not None}
        found = survey(slope, {**self._used.non_leaves, **own}, first_node)
        if is_early or self._used.unseen:
            self._precision.read_graph(found)
        self._used.uses_hidden_graph |= found.meets_older_graph
        self.is_replayable &= not is_sharded_by_fsdp(found.tensors, found.nodes)
        given = set(map(id, inputs))
        # Later calls may make any number of leaves for their own use.
        known = (x for x in found.tensors if is_early or id(x) in self._used.unseen)
        self._used.add([x for x in known if id(x) not in given])
        # A custom Function may do anything in its backward, as reentrant checkpointing does.
        is_plain = not (found.meets_older_graph or any(map(is_custom_node, found.nodes)))
        if not (is_plain and all(id(x) in given or self._used.has(x) for x in found.tensors)):
            self.kept = None
        return found.nodes

    def _scan(self) -> None:
        """A value that has a graph is not put back for a replay. The field computes it again."""
        bindings = self._effects.bindings
        for change in bindings.scan():
            if any(x.requires_grad for x in tensors_in(change.new)):
                bindings.treat_as_scratch(change.slot)
                self._keeps_values = True
        self._keeps_values |= bool(bindings.logs)
