"""Pulling back one evaluation at a time (Matsubara et al., NeurIPS 2021).

The step is taken as in `whole_step`, but each evaluation is a single node of its graph. That node
gets its value and its graph in one of three ways:

    what the forward pass left    the value                the graph
    nothing                       is evaluated             is made when the node is reached
    the slope                     is that slope            is made when the node is reached
    the slope and its graph       is that slope            is that graph

The stages' inputs are sums of slopes, and so cost no evaluation.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from aca._adjoint.kept import KeptEvaluation, KeptEvaluations
from aca._adjoint.sweep import Measuring, whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._field.field import without_graph
from aca._field.replayer import Cotangents, Receiver, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._torch.autograd import graph_is_retained
from aca._torch.graphs import nodes_behind
from aca._torch.messages import is_modified_in_place_error
from aca._torch.saved import require_unmodified
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Transform, VectorField


def stage_by_stage(
    tape: Tape,
    step_input: StepInput,
    cotangent: Cotangents,
    estimator: Measuring | None,
    kept: KeptEvaluations[KeptEvaluation] | None = None,
) -> Cotangents:
    """Like `whole_step`, with one graph at a time. A slope not `kept` is evaluated twice."""
    n = step_input.n
    field = stagewise_field(tape, n, [] if kept is None else kept.take(n))
    return whole_step(tape, step_input, cotangent, estimator, field)


def stagewise_field(tape: Tape, n: int, kept: list[KeptEvaluation | None]) -> VectorField:
    """A field for step n whose evaluations are single nodes. It uses up `kept`, in order."""

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return as_one_node(tape, n, kept.pop(0) if kept else None, t, z, transform)

    return field


def as_one_node(
    tape: Tape,
    n: int,
    kept: KeptEvaluation | None,
    t: Scalar,
    z: State,
    transform: Transform | None = None,
) -> State:
    """An evaluation in step n. Its node adds the field's gradients to the totals by itself."""
    replayer = tape.replayer
    evaluation = Evaluation(tape, n, kept, replayer.effects.snapshot(), transform)
    # Autograd runs only the nodes that lead to a tensor that it is asked for, and z may not.
    anchor = replayer.targets[replayer.wanted[0]] if replayer.wanted else None
    slope = list(_Node.apply(evaluation, anchor, t, *z))
    if kept is not None:
        replayer.effects.restore(kept.effects)
    return slope


class Evaluation:
    """One evaluation of step n, which finds the side effects as they are in `effects`."""

    def __init__(
        self,
        tape: Tape,
        n: int,
        kept: KeptEvaluation | None,
        effects: Snapshot,
        transform: Transform | None = None,
    ) -> None:
        self.kept = kept
        self._tape = tape
        self._n = n
        self._effects = effects
        self._transform = transform

    def value(self, t: Scalar, z: State) -> State:
        if self.kept is not None:
            return [x.detach() for x in self.kept.slope]
        # Grad is on although the graph is dropped. Some kernels differ without it, and the replay
        # check must see the same computation that `pull` differentiates.
        with torch.enable_grad():
            return without_graph(self._tape.replayer(t, fresh_leaves(z), self._transform))

    def pull(
        self, t: Scalar, z: State, of_slope: Cotangents, retain: bool, watch: Receiver | None
    ) -> Cotangents:
        """The cotangents of the leaves `z`, and then that of `t` if that requires grad.

        If the graph was kept, these must be its own leaves. `retain` leaves that graph usable.
        """
        kept = self.kept
        replayer = self._tape.replayer
        pull = partial(replayer.pull, watch=watch, step=self._n)
        inputs = [*z, t] if isinstance(t, Tensor) and t.requires_grad else z
        if kept is not None and kept.graph is not None:
            try:
                if replayer.diverts:  # a pull that fails halfway would have added some shares
                    require_unmodified(nodes_behind([x.grad_fn for x in kept.slope]))
                return pull(kept.slope, of_slope, inputs, retain, leaves=kept.graph.leaves)
            except RuntimeError as error:
                # The graph may have saved a buffer that later calls wrote into. A replay has the
                # buffer's old value.
                if not is_modified_in_place_error(error):
                    raise
        replayer.effects.restore(self._effects)
        with torch.enable_grad():
            slope = replayer(t, z, self._transform)
        if kept is not None:
            self._compare(slope, kept.slope, of_slope)
        return pull(slope, of_slope, inputs)

    @torch.no_grad()
    def _compare(self, replayed: State, recorded: State, of_slope: Cotangents) -> None:
        """A step that is made of recorded slopes ends where it did, so check each slope instead.

        Only elements with a cotangent count: a replay may evaluate an idle sample elsewhere.
        """
        if replayed[0].is_cpu and all(map(torch.equal, replayed, recorded)):
            return
        counted = [
            y if cotangent is None else torch.where(cotangent != 0, x, y)
            for x, y, cotangent in zip(replayed, recorded, of_slope, strict=True)
        ]
        zeros = list(map(torch.zeros_like, recorded))
        self._tape.check.compare(self._n, zeros, counted, recorded, slack=1)


class _Node(torch.autograd.Function):
    """Stands for an `Evaluation` in a step's graph. An estimator may set its `share_watch`."""

    PLACE_OF_T = 2

    @staticmethod
    def forward(
        ctx: Any, evaluation: Evaluation, anchor: Tensor | None, t: Scalar, *z: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.evaluation = evaluation
        ctx.share_watch = None
        ctx.t = t.detach() if isinstance(t, Tensor) else t
        if evaluation.kept is None or evaluation.kept.graph is None:
            ctx.save_for_backward(*z)
        ctx.set_materialize_grads(False)
        return tuple(evaluation.value(ctx.t, list(z)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *of_slope: Tensor | None) -> tuple[Tensor | None, ...]:
        evaluation: Evaluation = ctx.evaluation
        t_needs_grad = ctx.needs_input_grad[_Node.PLACE_OF_T]
        retains = graph_is_retained()
        if not retains:
            ctx.evaluation = None  # frees what was kept
        if evaluation.kept is not None and evaluation.kept.graph is not None:
            t, z, _ = evaluation.kept.graph
        else:
            t = fresh_leaves([ctx.t])[0] if t_needs_grad else ctx.t
            z = fresh_leaves(ctx.saved_tensors)
        pulled = evaluation.pull(t, z, list(of_slope), retains, ctx.share_watch)
        of_t = pulled[-1] if t_needs_grad else None
        return (None, None, of_t, *pulled[: len(z)])
