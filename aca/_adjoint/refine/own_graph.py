"""Measuring the steps while the forward pass's own graph is pulled back, for `odeint`.

That graph is differentiated in one inner pass, with hooks at each stage. The caller's backward pass
gets the gradients only once the steps have passed, since it could not take a wrong one back.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from aca._adjoint.cotangents import any_batched
from aca._adjoint.refine.estimators import Estimator, EstimatorFactory, NullRuleEstimator
from aca._adjoint.tape import Checkpoints
from aca._field.kept_graphs import EvaluationNodes, KeptGraphs
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, left_as_they_are
from aca._torch.autograd import hooks_muted
from aca._torch.graphs import may_lead_to
from aca.solvers.algebra import State
from aca.solvers.stepper import Stepper

_HISTORY_PER_STEP = 200  # nodes; the inner pass walks all that lie behind its inputs


class Measured(NamedTuple):
    """By step number."""

    estimators: dict[int, Estimator]
    """For the steps all of whose stages were seen."""
    cotangents: dict[int, Cotangents]
    """Of each step's input."""


@dataclass(frozen=True)
class OwnGraph:
    """The graph of a solve that begins at z0 and the field's known tensors, and nowhere else."""

    results: list[GradientEdge | None]
    z0: State
    recording: Recording
    evaluations: KeptGraphs[EvaluationNodes]
    stepper: Stepper
    estimators: EstimatorFactory

    @staticmethod
    def is_separate(z0: State, recording: Recording) -> bool:
        """Whether an inner pass stops at its inputs, and does not run on from one to another."""
        inputs = [x for x in [*z0, *recording.tensors] if x.requires_grad]
        return not may_lead_to(inputs, inputs, _HISTORY_PER_STEP * recording.kept_steps)

    @staticmethod
    def edges(results: State) -> list[GradientEdge | None]:
        """They keep the graph, but not the values, which the caller may write into."""
        return [get_gradient_edge(x) if x.requires_grad else None for x in results]

    def pull(
        self, checkpoints: Checkpoints, is_wanted: list[bool], cotangents: Cotangents
    ) -> tuple[Cotangents, Measured | None]:
        """The gradients of z0 and of the field's tensors, as backpropagation gives them."""
        tensors, create_graph = [*self.z0, *self.recording.tensors], torch.is_grad_enabled()
        wanted = [i for i, x in enumerate(tensors) if is_wanted[i] and x.requires_grad]
        pairs = zip(self.results, cotangents, strict=True)
        given = [(edge, x) for edge, x in pairs if edge is not None and x is not None]
        gradients, measured = Cotangents([None] * len(tensors)), None
        if not (given and wanted):
            return gradients, None
        with ExitStack() as scope:
            # One thread runs the nodes strictly from the last to the first.
            scope.enter_context(torch.autograd.set_multithreading_enabled(False))
            scope.enter_context(hooks_muted(self.recording.tensors))
            scope.enter_context(left_as_they_are(self.recording, self.recording.tensors))
            if not (create_graph or any_batched(cotangents)):
                of_field = {i - len(self.z0): tensors[i] for i in wanted if i >= len(self.z0)}
                measured = self._watch(checkpoints, of_field, scope)
            edges, weights = zip(*given, strict=True)
            inputs = [tensors[i] for i in wanted]
            found = torch.autograd.grad(
                edges, inputs, weights, True, create_graph, allow_unused=True
            )
        for i, gradient in zip(wanted, found, strict=True):
            gradients[i] = gradient
        return gradients, measured

    def _watch(
        self, checkpoints: Checkpoints, tensors: dict[int, Tensor], scope: ExitStack
    ) -> Measured:
        """Put hooks on the graph, until `scope` ends. The result is complete only then."""
        watched, steps = self.estimators.watched(tensors), max(checkpoints)
        measured, open_steps = Measured({}, {}), list[tuple[int, NullRuleEstimator]]()

        def measure_after(n: int) -> None:
            """The pass has left these steps, so their stages' cotangents can go."""
            while open_steps and open_steps[-1][0] > n:
                step, estimator = open_steps.pop()
                estimator.measure(checkpoints[step].z, measured.cotangents[step])
                measured.estimators[step] = estimator

        def note(n: int, member: int, cotangent: Tensor | None) -> None:
            measured.cotangents[n][member] = cotangent
            measure_after(n)

        def remove_later(*handles: Any) -> None:
            for handle in handles:
                scope.callback(handle.remove)

        scope.callback(measure_after, -1)
        for n in range(steps + 1):
            z, stages = checkpoints[n].z, self.evaluations.of_step(n)
            measured.cotangents[n] = [None] * len(z)
            for member, x in enumerate(z):
                if x.requires_grad:
                    remove_later(x.register_hook(partial(note, n, member)))
            # A stage whose input requires no grad shows no cotangent, as the first may not.
            seen = [x for x in stages if x is not None]
            kinds = {tuple(node is not None for node in x.inputs) for x in seen}
            if len(seen) == len(stages) and len(kinds) == 1 and any(*kinds):
                estimator = NullRuleEstimator(self.stepper, 0, watched)
                estimator.skips_unused = True
                for inputs, own in seen:
                    remove_later(*estimator.watch_stage(inputs), *estimator.watch_shares(own))
                open_steps.append((n, estimator))
        return measured
