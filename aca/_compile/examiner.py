"""Refinement's substeps and checks, by graphs that are compiled when a step first needs them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from aca._adjoint.error_size import Pulled
from aca._compile.cache import Graph, NotCompilable
from aca._compile.graphs import Backward, Frozen
from aca._compile.program import Traced, graph_in_replay
from aca._compile.tensors import Tensors, dense, zero_totals
from aca._replay.replayer import Cotangents, Replayer
from aca.solvers.combine import State
from aca.solvers.stepper import Interval


@dataclass(frozen=True)
class CompiledExaminer:
    """An `Examiner` for one backward pass."""

    function: Backward
    pull: Graph
    """That function's graph, which serves a substep as it does a step."""
    tensors: Tensors
    values: list[Tensor]
    """The field's tensors as they were in the forward pass."""
    replayer: Replayer

    def pull_substep(
        self, interval: Interval, z: State, cotangent: Cotangents
    ) -> list[Pulled] | None:
        function, given = self.function, dense([*z, *cotangent], z * 2)
        zeros, found = zero_totals(function.wanted, self.tensors), []
        for estimate in range(function.stepper.estimates):
            of_error = replace(function, read_stages=(), screens=False, estimate=estimate)
            if (results := self._try(of_error, interval, z, given + zeros)) is None:
                return None
            found.append(results)
        stages = z * len(function.read_stages)
        given += dense([None] * len(stages), stages)
        return list(map(self._as_pulled, [self._run(self.pull, interval, given + zeros), *found]))

    def frozen_norms(self, interval: Interval, z: State, cotangent: State) -> Tensor | None:
        z = [member.detach() for member in z]
        given = dense([*z, *cotangent], z * 2)
        results = self._try(Frozen(self.function.stepper, len(z)), interval, z, given)
        return results[0] if results else None

    def _try(
        self, function: Traced, interval: Interval, z: State, given: list[Tensor]
    ) -> list[Tensor] | None:
        inputs = [self.tensors.numbers(interval), *given]
        try:
            graph = graph_in_replay(
                function, self.tensors, self.replayer, interval.first, z, inputs
            )
        except NotCompilable:
            return None
        return self._run(graph, interval, given)

    def _run(self, graph: Graph, interval: Interval, given: list[Tensor]) -> list[Tensor]:
        self.tensors.count(graph.evaluations, is_replay=True)
        return list(graph.run([self.tensors.numbers(interval), *given, *self.values]))

    def _as_pulled(self, results: list[Tensor]) -> Pulled:
        members, replayer = self.function.members, self.replayer
        slots = self.tensors.positions(self.function.wanted, replayer)
        parts = dict(zip(slots, results[members:], strict=False))
        gradients = [
            parts.get(i) if i in replayer.wanted else None for i in range(len(replayer.totals))
        ]
        return Pulled([*results[:members]], gradients)
