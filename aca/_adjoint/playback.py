"""A pullback that reads a step's evaluations from the graphs that the forward pass has kept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from aca._adjoint.sweep import Measuring, whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._replay.kept_graphs import KeptGraph, KeptGraphs
from aca._replay.replayer import Cotangents, Pulled
from aca._torch.autograd import graph_is_retained
from aca._torch.messages import is_modified_in_place_error
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Transform


def with_kept_graphs(
    kept: KeptGraphs[KeptGraph],
    tape: Tape,
    step_input: StepInput,
    cotangent: Cotangents,
    estimator: Measuring | None,
) -> Cotangents:
    """`whole_step`, which evaluates the field only where no graph was kept."""
    graphs, replayer = kept.take(step_input.n)[::-1], tape.replayer

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        graph = graphs.pop() if graphs else None
        if graph is None or transform is not None or (_has_grad(t) and not _has_grad(graph.t)):
            return replayer(t, z, transform)
        slope = _Playback.apply(tape, step_input.n, graph, t, *z, *replayer.targets)
        replayer.effects.restore(graph.effects)
        return list(slope)

    return whole_step(tape, step_input, cotangent, estimator, field if graphs else None)


class _Playback(torch.autograd.Function):
    """Stands for one evaluation in the graph of a step."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, n: int, graph: KeptGraph, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.call = tape, n, graph, tape.replayer.effects.snapshot()
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in graph.slope)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, n, (t, z, slope, _), effects = ctx.call
        replayer, retains = tape.replayer, graph_is_retained()
        inputs = [t, *z] if ctx.needs_input_grad[3] else z

        def pull(slope: State) -> Pulled:
            return replayer.pull_without_adding(slope, list(cotangents), inputs, retains, step=n)

        try:
            pulled = pull(slope)
        except RuntimeError as error:
            if not is_modified_in_place_error(error):
                raise
            # The graph has saved a buffer that later calls wrote into. A replay has its old value.
            replayer.effects.restore(effects)
            with torch.enable_grad():
                again = replayer(t, z)
            tape.check.compare(n, list(map(torch.zeros_like, again)), again, slope, slack=1)
            pulled = pull(again)
        ctx.call = ctx.call if retains else None
        return (*[None] * (4 - len(inputs) + len(z)), *pulled.cotangent, *pulled.gradients)


def _has_grad(t: Scalar) -> bool:
    return isinstance(t, Tensor) and t.requires_grad
