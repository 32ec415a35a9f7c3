"""The pullback of a step whose evaluations' graphs the forward pass has kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar, runtime_checkable

from torch import Tensor

from aca._adjoint.cotangents import add, linear_combination
from aca._adjoint.kept import KeptEvaluation, KeptEvaluations, KeptGraph
from aca._adjoint.scalar_tape import ScalarTape, StepCotangents
from aca._adjoint.stagewise import Evaluation, as_one_node
from aca._adjoint.sweep import Measuring, whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._field.replayer import Cotangents, Receiver
from aca.solvers.algebra import Scalar, State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Transform

T = TypeVar("T")


@runtime_checkable
class MeasuringStages(Protocol):
    """An estimator that needs no more than the pullbacks of a step's evaluations."""

    def stage_watch(self, stage: int) -> Receiver | None: ...

    def add_stage(self, of_input: Cotangents) -> None: ...

    def measure(self, z: State, cotangent: Cotangents) -> None: ...


def with_kept_graphs(
    kept: KeptEvaluations[KeptEvaluation],
    tape: Tape,
    step_input: StepInput,
    cotangent: Cotangents,
    estimator: Measuring | None,
) -> Cotangents:
    """`whole_step`, which evaluates the field only where no graph was kept."""
    n = step_input.n
    replayer = tape.replayer
    graphs = kept.take(n)
    if (
        isinstance(tape, ScalarTape)
        and _is_plain(tape, graphs)
        and (estimator is None or isinstance(estimator, MeasuringStages))
    ):
        direct = tape.outputs.of_step(n)
        if all(stage < len(graphs) for stage in direct.stages):
            return _pull_stages(tape, step_input, graphs, cotangent, direct, estimator)
    held = len([graph for graph in graphs if graph is not None])  # the graphs that this step holds

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        nonlocal held
        evaluation = graphs.pop(0) if graphs else None
        if evaluation is None:
            held += 1
        elif transform is None and (_has_grad(_graph_of(evaluation).t) or not _has_grad(t)):
            return as_one_node(tape, n, evaluation, t, z)
        kept.set_aside(held)
        return replayer(t, z, transform)

    return whole_step(tape, step_input, cotangent, estimator, field)


def giving_way(
    kept: KeptEvaluations[KeptEvaluation],
    open_step: Callable[..., T],
    tape: Tape,
    step_input: StepInput,
    **settings: bool,
) -> T:
    """Call `open_step`, which splits a step, once the kept graphs have left it its memory."""
    kept.take(step_input.n)
    kept.set_aside(kept.lent)
    return open_step(tape, step_input, **settings)


def _is_plain(tape: ScalarTape, graphs: list[KeptEvaluation | None]) -> bool:
    """Whether the step is nothing but sums of its kept evaluations, with constant weights."""
    return (
        type(tape.stepper) is RungeKutta
        and len(graphs) == tape.stepper.stage_count
        and all(graphs)
        and tape.log.has_linear_outputs
        and tape.replayer.effects.is_static
    )


def _pull_stages(
    tape: ScalarTape,
    step_input: StepInput,
    graphs: list[KeptEvaluation | None],
    cotangent: Cotangents,
    direct: StepCotangents,
    estimator: MeasuringStages | None,
) -> Cotangents:
    """The pullback of a Runge-Kutta step, without taking its sums again for a graph of them.

    With λ the cotangent of the step's result and J_i the field's Jacobian at stage i, the cotangent
    of that stage's input is g_i = J_iᵀ·h·(b_i·λ + Σ_j a_ji·g_j). That of the step's input is
    λ + Σ g_i. The outputs add their `direct` cotangents. This uses up `graphs`.
    """
    assert type(tape.stepper) is RungeKutta
    tableau = tape.stepper.tableau
    n = step_input.n
    h = tape.interval(n).h
    assert not isinstance(h, Tensor)  # the times of a plain step are constants
    of_z1 = add(cotangent, direct.z1)
    of_inputs: dict[int, Cotangents] = {}
    for i in reversed(range(len(graphs))):
        kept = graphs.pop()
        assert kept is not None
        terms = [(h * tableau.b[i], of_z1), (1, direct.stages.get(i, []))]
        terms += [(h * tableau.a[j][i], g) for j, g in of_inputs.items()]
        of_slope = linear_combination(terms)
        t, z, _ = _graph_of(kept)
        watch = None if estimator is None else estimator.stage_watch(i)
        of_inputs[i] = Evaluation(tape, n, kept, kept.effects).pull(t, z, of_slope, False, watch)
        if estimator is not None:
            estimator.add_stage(of_inputs[i])
        del kept, z
    of_z = linear_combination([(1, x) for x in (of_z1, direct.z0, *of_inputs.values())])
    if estimator is not None:
        estimator.measure(step_input.checkpoint.z, of_z)
    return of_z


def _graph_of(evaluation: KeptEvaluation) -> KeptGraph:
    assert evaluation.graph is not None
    return evaluation.graph


def _has_grad(t: Scalar) -> bool:
    return isinstance(t, Tensor) and t.requires_grad
