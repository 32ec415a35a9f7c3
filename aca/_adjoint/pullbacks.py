"""How one step is differentiated: as one graph, or one stage's graph at a time."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

from aca._adjoint.cotangents import OutputCotangents, add
from aca._adjoint.stores import StepInput
from aca._adjoint.tape import Checkpoint, Retrace
from aca._problem.field import without_graph
from aca._replay.check import Check
from aca._replay.replayer import Cotangents, Replayer, fresh_leaves
from aca.solvers.combine import Scalar, State, VectorField


class Pullback(Protocol):
    def __call__(
        self, rewound: StepInput, recorded_end: State, cotangent: Cotangents
    ) -> Cotangents:
        """The cotangent of the step's input, from that of its result and of what was read from it.

        The gradients of the field's tensors go to the replayer's totals.
        """

    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        """Take steps again without a graph, in the same arithmetic as the forward pass."""

    def finish(self) -> None:
        """Called after the first step's turn."""


class WholeStep:
    def __init__(self, retrace: Retrace, seeds: OutputCotangents) -> None:
        self._retrace, self._seeds = retrace, seeds
        self._check = Check(retrace.tape.recording.precision, retrace.tape.times)

    def __call__(
        self, rewound: StepInput, recorded_end: State, cotangent: Cotangents
    ) -> Cotangents:
        state = fresh_leaves(rewound.checkpoint.state)
        with torch.enable_grad():
            results, weights = self._rebuild(rewound, state, recorded_end, cotangent)
        return self._retrace.replayer.pull(results, weights, state, rewound.n)

    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        return self._retrace.advance(checkpoint, start, stop)

    def finish(self) -> None:
        self._check.finish()

    def _field(self, n: int) -> VectorField:
        return self._retrace.replayer

    def _rebuild(
        self, rewound: StepInput, state: State, recorded_end: State, cotangent: Cotangents
    ) -> tuple[State, Cotangents]:
        """The step's graph. Its stages die on return, unless the graph itself needs them."""
        retrace, n, field = self._retrace, rewound.n, self._field(rewound.n)
        retrace.replayer.effects.restore(rewound.checkpoint.effects)
        step = retrace.step(field, n, state)
        self._check.compare(n, step.z0, step.z1, recorded_end, rewound.slack)
        results = retrace.next_state(n, step) if len(cotangent) > len(step.z1) else step.z1
        if retrace.timeline.shift is not None:
            readings, weights = self._seeds.with_graph(field, retrace.timeline, n, step)
            return [*results, *readings], [*cotangent, *weights]
        seeds = self._seeds.linear(n)
        results, weights = [*results], [*add(cotangent, seeds.z1)]
        for index, seed in seeds.stages.items():
            results += retrace.stepper.stage(field, step, index)
            weights += seed
        return ([*results, *step.z0], [*weights, *seeds.z0]) if seeds.z0 else (results, weights)


class StageByStage(WholeStep):
    """The same graph, but each evaluation in it is one node that keeps only its input.

    So a step costs one more pass over its stages, and the memory of one evaluation's graph
    (the idea of Matsubara et al., NeurIPS 2021).
    """

    def _field(self, n: int) -> VectorField:
        replayer = self._retrace.replayer
        return lambda t, z: list(_Evaluation.apply(replayer, n, t, *z))


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replayer: Replayer, n: int, t: Scalar, *z: Tensor) -> tuple[Tensor, ...]:
        ctx.replayer, ctx.n, ctx.effects = replayer, n, replayer.effects.snapshot()
        ctx.t = t.detach() if isinstance(t, Tensor) else t
        ctx.save_for_backward(*z)
        ctx.set_materialize_grads(False)
        # With grad, though the graph is dropped: the check then vouches for the very computation
        # that `backward` differentiates.
        with torch.enable_grad():
            return tuple(without_graph(replayer(ctx.t, fresh_leaves(z))))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        times = fresh_leaves([ctx.t]) if isinstance(ctx.t, Tensor) else []
        z = fresh_leaves(ctx.saved_tensors)
        ctx.replayer.effects.restore(ctx.effects)
        with torch.enable_grad():
            slope = ctx.replayer(times[0] if times else ctx.t, z)
        gradients = ctx.replayer.pull(slope, list(cotangents), [*times, *z], ctx.n)
        return (None, None, *gradients) if times else (None, None, None, *gradients)
