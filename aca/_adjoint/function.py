"""The autograd Function that joins a finished forward pass to the graph, and runs the sweep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.stores import Store
from aca._adjoint.tape import Checkpoints
from aca._errors import ReplayError, SolveError
from aca._field.field import without_graph
from aca._field.probe import LateValues
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, Replayer, fresh_leaves
from aca._field.trial import TrialEvaluator
from aca._stats import Stats
from aca._torch.autograd import differentiated_by_caller, graph_is_retained, release_saved_tensors
from aca._torch.interrupts import holding_signals, is_given_signals
from aca._torch.transforms import untraced
from aca.solvers.algebra import Scalar, State
from aca.solvers.control import StepLimits
from aca.solvers.stepper import Transform, VectorField


class Backward(Protocol):
    def __call__(
        self, checkpoints: Checkpoints, replayer: Replayer, cotangents: Cotangents
    ) -> Cotangents | None:
        """Sweep over a tape, given the results' cotangents.

        It returns the cotangent of z0, and leaves the other gradients in the replayer's totals. It
        may return None if the forward pass kept its graph, and no step needs refining.
        """

    @property
    def has_own_graph(self) -> bool:
        """Whether it holds the forward pass's graph, which the caller's pass then never enters."""

    def pull_own_graph(
        self, checkpoints: Checkpoints, is_wanted: list[bool], cotangents: Cotangents
    ) -> tuple[Cotangents, Backward]:
        """The gradients of z0 and the field's tensors, and a sweep that only has to check them."""

    def rehearse(
        self, checkpoints: Checkpoints, replayer: Replayer, results: int, field: VectorField
    ) -> None:
        """Take the steps again with this field, and differentiate nothing."""


class Targets:
    """Which of the field's tensors get gradients. By default, all that it used."""

    required: tuple[Tensor, ...] = ()
    """Tensors that get a gradient of zeros if the field did not use them."""

    def select(self, recording: Recording) -> list[Tensor | None]:
        """`recording.tensors`, with None in place of those that get no gradient."""
        return list(recording.tensors)


@dataclass(frozen=True)
class Adjoint:
    """All that a solve keeps for its backward pass."""

    backward: Backward
    store: Store
    recording: Recording
    stats: Stats
    shift: Tensor | None
    """What carries the gradients of the times. A replayer has it as its last target."""
    unused: Sequence[Tensor] = ()
    """Required targets that the field did not use."""

    def attach(self, results: State, z0: State, targets: Targets) -> State:
        """The results as functions of `z0`, of the targets and of differentiable times."""
        recording, inputs = self.recording, targets.select(self.recording)
        if self.shift is not None:
            inputs.append(self.shift)
            recording = recording.with_shift(self.shift)
        if recording.late is not None:
            recording = self._seal_late_values(recording, recording.late, len(results))
        used = set(map(id, recording.tensors))
        unused = [tensor for tensor in targets.required if id(tensor) not in used]
        adjoint = replace(self, recording=recording, unused=unused)
        if not recording.has_graph:
            return _interruptible(_Attach.apply(adjoint, results, *z0, *inputs, *unused))
        values = [result.detach() for result in results]
        graphs = [] if self.backward.has_own_graph else results
        return _interruptible(_Attach.apply(adjoint, values, *z0, *inputs, *unused, *graphs))

    def _seal_late_values(self, recording: Recording, late: LateValues, results: int) -> Recording:
        replayer = Replayer(recording, [False] * len(recording.tensors), None)

        def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
            with torch.enable_grad():
                slope = without_graph(replayer(t, fresh_leaves(z), transform))
            late.look()
            return slope

        # If the field cannot be replayed, the backward pass will say so.
        with suppress(ReplayError), _leaving_no_trace(recording), replayer.replaying():
            self.backward.rehearse(dict(self.store.held), replayer, results, field)
        return replace(recording, late=None, keeps_values=late.seal() or recording.keeps_values)


def _interruptible(results: Sequence[Tensor]) -> State:
    """Ctrl-C reaches a sweep only on the main thread. Solves of other threads stay parallel."""
    if results[0].is_cpu or not is_given_signals():
        return list(results)
    return differentiated_by_caller(list(results))


@contextmanager
def _leaving_no_trace(recording: Recording) -> Iterator[None]:
    """Put back the counters, logs and generators that a replay would leave advanced."""
    trial = TrialEvaluator(recording.field, recording.effects.bindings.written_owners())
    with trial.generators_preserved(recording.draws_elsewhere), trial.bindings_preserved():
        yield


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adjoint: Adjoint, results: State, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.adjoint = adjoint
        # Saved this way, checkpoints obey `save_on_cpu` and an outer `checkpoint`.
        ctx.save_for_backward(*adjoint.store.lend())
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @holding_signals
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        adjoint, checkpoints = _unpack(ctx)
        context, needs_grad = adjoint.recording.context.copy(), ctx.needs_input_grad[2:]
        create_graph = torch.is_grad_enabled()
        # Under inference mode no replay would get a graph. Leaving it turns grad mode on.
        with torch.inference_mode(False), torch.set_grad_enabled(create_graph):
            given = [x.clone() if x is not None and x.is_inference() else x for x in cotangents]
            backward = _check_kept_graph if adjoint.recording.has_graph else _backward
            gradients = context.run(backward, adjoint, checkpoints, needs_grad, given)
        return None, None, *(gradients or ())


@untraced
def _check_kept_graph(
    adjoint: Adjoint, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
) -> Cotangents:
    """The backward pass of results that have a graph of their own.

    A replay that leaves no trace checks the steps. Its gradients are used only if it refines one.
    Otherwise those of the graph are: from an inner pass if possible, which spares most of the
    replay, and else from the caller's pass, for which the results are the last inputs.
    """
    unrefined = [*[None] * (len(needs_grad) - len(cotangents)), *cotangents]
    if has_own_graph := adjoint.backward.has_own_graph:
        pulled, backward = adjoint.backward.pull_own_graph(checkpoints, [*needs_grad], cotangents)
        unrefined = [*pulled, *map(torch.zeros_like, adjoint.unused)]
        adjoint = replace(adjoint, backward=backward)
    with _leaving_no_trace(adjoint.recording):
        try:
            gradients = _backward(adjoint, checkpoints, needs_grad, cotangents)
        except (SolveError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # func may fail in any way when it is called again
            if not adjoint.recording.shares_graphs:  # for which the steps have been limited
                _refuse_unbounded_steps(adjoint.stats.step_times, error)
            gradients = None
    if gradients is None or not adjoint.stats.refined:
        return unrefined
    if has_own_graph:
        return gradients
    # The graph is still run. A hook in it would be given None, which it does not expect.
    return [*gradients, *(x if x is None else torch.zeros_like(x) for x in cotangents)]


def _refuse_unbounded_steps(times: list[float], cause: Exception) -> None:
    """Steps that keep growing as fast as they may have no error estimate behind them."""
    lengths, span = np.abs(np.diff(times)), abs(times[-1] - times[0])
    grew = lengths[1:] > 0.99 * StepLimits.most_growth * lengths[:-1]
    if (grew[:-1] & grew[1:] & (lengths[2:] > span / 100)).any():
        raise ReplayError(
            "The state is at rest, so its steps may be far too long for the gradient, and func "
            "could not be called again to check them; see the error above. Pass a max_step that "
            'is short for every mode, with gradient="backprop".'
        ) from cause


@untraced
def _backward(
    adjoint: Adjoint, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
) -> Cotangents | None:
    members, create_graph = len(checkpoints[0].z), torch.is_grad_enabled()
    replayer = Replayer(
        adjoint.recording, needs_grad[members:], checkpoints[0].z if create_graph else None
    )
    adjoint.stats.refined, count_before = 0, replayer.field.count
    try:
        with replayer.replaying():
            of_z0 = adjoint.backward(checkpoints, replayer, cotangents)
    finally:
        checkpoints.clear()  # a traceback would keep them alive
        adjoint.stats.nfe_backward = replayer.field.count - count_before
    if of_z0 is None:
        return None
    # The engine casts each total back to its tensor's dtype.
    return [*of_z0[:members], *replayer.totals, *map(torch.zeros_like, adjoint.unused)]


def _unpack(ctx: Any) -> tuple[Adjoint, Checkpoints]:
    saved = ctx.saved_tensors  # on a freed graph, this raises PyTorch's usual error
    adjoint: Adjoint = ctx.adjoint
    if not graph_is_retained():
        ctx.adjoint = None
        release_saved_tensors(ctx)
    return adjoint, adjoint.store.reclaim(saved)
