"""A pullback that reads a step's evaluations from the graphs that the forward pass has kept."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from aca._adjoint.cotangents import add
from aca._adjoint.scalar_tape import ScalarTape, StepCotangents
from aca._adjoint.sweep import Measuring, whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._field.kept_graphs import KeptGraph, KeptGraphs
from aca._field.replayer import Cotangents, Pulled
from aca._field.side_effects import Snapshot
from aca._torch.autograd import graph_is_retained
from aca._torch.messages import is_modified_in_place_error
from aca.solvers.algebra import Scalar, State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Transform

T = TypeVar("T")


@runtime_checkable
class MeasuringStages(Protocol):
    """An estimator that needs no more than the pullbacks of a step's evaluations."""

    def add_stage(self, stage: int, pulled: Pulled) -> None: ...

    def measure(self, z: State, cotangent: Cotangents) -> None: ...


def with_kept_graphs(
    kept: KeptGraphs[KeptGraph],
    tape: Tape,
    step_input: StepInput,
    cotangent: Cotangents,
    estimator: Measuring | None,
) -> Cotangents:
    """`whole_step`, which evaluates the field only where no graph was kept."""
    n, replayer = step_input.n, tape.replayer
    graphs = kept.take(n)
    if isinstance(tape, ScalarTape) and _is_plain(tape, graphs, estimator):
        direct = tape.outputs.of_step(n)
        if all(stage < len(graphs) for stage in direct.stages):
            return _pull_stages(tape, step_input, graphs, cotangent, direct, estimator)
    held = sum(graph is not None for graph in graphs)

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        nonlocal held
        graph = graphs.pop(0) if graphs else None
        if graph is None or transform is not None or (_has_grad(t) and not _has_grad(graph.t)):
            held += graph is None
            kept.set_aside(held)
            return replayer(t, z, transform)
        slope = _Playback.apply(tape, n, graph, t, *z, *replayer.targets)
        replayer.effects.restore(graph.effects)
        return list(slope)

    return whole_step(tape, step_input, cotangent, estimator, field)


def giving_way(
    kept: KeptGraphs[KeptGraph],
    open_step: Callable[..., T],
    tape: Tape,
    step_input: StepInput,
    **settings: Any,
) -> T:
    """Call `open_step`, which splits a step, once the kept graphs have left it its memory."""
    kept.take(step_input.n)
    kept.set_aside(kept.lent)
    return open_step(tape, step_input, **settings)


def _is_plain(tape: ScalarTape, graphs: list[KeptGraph | None], estimator: Any) -> bool:
    """Whether the step is nothing but sums of its kept evaluations, with constant weights."""
    return (
        type(tape.stepper) is RungeKutta
        and len(graphs) == tape.stepper.stage_count
        and all(graphs)
        and tape.timeline.shift is None
        and tape.replayer.effects.is_static
        and (estimator is None or isinstance(estimator, MeasuringStages))
    )


def _pull_stages(
    tape: Any,
    step_input: StepInput,
    graphs: list[Any],
    cotangent: Cotangents,
    direct: StepCotangents,
    estimator: Any,
) -> Cotangents:
    """The pullback of a Runge-Kutta step, without taking its sums again for a graph of them.

    The cotangent of stage i's input is g_i = J_iᵀ·h·(b_i·λ + Σ_j a_ji·g_j), and that of the step's
    input is λ + Σ g_i.
    """
    n, tableau, h = step_input.n, tape.stepper.tableau, tape.interval(step_input.n).h
    of_z1, of_inputs = add(cotangent, direct.z1), dict[int, Cotangents]()
    for i in reversed(range(len(graphs))):
        graph = graphs.pop()
        later = [(h * tableau.a[j][i], g) for j, g in of_inputs.items()]
        of_slope = _sum_of([(h * tableau.b[i], of_z1), (1, direct.stages.get(i)), *later])
        pulled = _pull_evaluation(tape, n, graph, graph.effects, of_slope, graph.z, False)
        of_inputs[i] = pulled.cotangent
        tape.replayer.add(pulled.gradients)
        if estimator:
            estimator.add_stage(i, pulled)
        del graph, pulled
    of_z = _sum_of([(1, x) for x in (of_z1, direct.z0, *of_inputs.values())])
    if estimator:
        estimator.measure(step_input.checkpoint.z, of_z)
    return of_z


def _sum_of(terms: list[tuple[float, Cotangents | None]]) -> Cotangents:
    """Σ weight·cotangent. The first term must have an entry for each member."""
    total: Cotangents = [None] * len(terms[0][1] or ())
    for weight, cotangent in terms:
        for m, part in enumerate(cotangent or ()):
            if weight and part is not None:
                so_far = total[m]
                total[m] = part * weight if so_far is None else so_far.add_(part, alpha=weight)
    return total


def _pull_evaluation(
    tape: Tape,
    n: int,
    graph: KeptGraph,
    effects: Snapshot,
    cotangent: Cotangents,
    inputs: State,
    retains: bool,
) -> Pulled:
    """`effects` are the side effects before the evaluation."""
    replayer = tape.replayer
    pull = partial(replayer.pull_without_adding, step=n)
    try:
        return pull(graph.slope, cotangent, inputs, retains, leaves=graph.leaves)
    except RuntimeError as error:
        if not is_modified_in_place_error(error):
            raise
    # The graph has saved a buffer that later calls wrote into. A replay has its old value.
    replayer.effects.restore(effects)
    with torch.enable_grad():
        again = replayer(graph.t, graph.z)
    tape.check.compare(n, list(map(torch.zeros_like, again)), again, graph.slope, slack=1)
    return pull(again, cotangent, inputs, retains)


class _Playback(torch.autograd.Function):
    """Stands for one evaluation in the graph of a step."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, n: int, graph: KeptGraph, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.call = tape, n, graph, tape.replayer.effects.snapshot()
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in graph.slope)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, n, graph, effects = ctx.call
        z, retains = graph.z, graph_is_retained()
        inputs = [graph.t, *z] if ctx.needs_input_grad[3] else z
        pulled = _pull_evaluation(tape, n, graph, effects, list(cotangents), inputs, retains)
        ctx.call = ctx.call if retains else None
        return (*[None] * (4 - len(inputs) + len(z)), *pulled.cotangent, *pulled.gradients)


def _has_grad(t: Scalar) -> bool:
    return isinstance(t, Tensor) and t.requires_grad
