"""The graphs of evaluations that the forward pass keeps, so that a replay need not make them again.

Where not all fit, the latest are kept. The backward pass frees those before it recomputes any, so
the same memory serves both. If it has to recompute sooner, the oldest graphs give way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from aca._adjoint.cotangents import add, linear_combination
from aca._adjoint.scalar_tape import ScalarTape, StepCotangents
from aca._adjoint.sweep import Measuring, evaluation_gradients, whole_step
from aca._adjoint.tape import StepInput, Tape
from aca._field.field import without_graph
from aca._field.recorder import Mark, Recorder, Recording
from aca._field.replayer import Cotangents, Pulled
from aca._field.side_effects import Snapshot
from aca._torch.autograd import graph_is_retained
from aca._torch.messages import is_modified_in_place_error
from aca.solvers.algebra import Scalar, State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Transform

T = TypeVar("T")


class KeptGraph(NamedTuple):
    """An evaluation whose inputs are leaves, so that its graph is tied to no other."""

    t: Scalar
    z: State
    slope: State
    leaves: list[Tensor]
    """The tensors at which the graph begins."""
    effects: Snapshot
    """The field's side effects after the evaluation."""


class KeptGraphs(Generic[T]):
    """Holds evaluations by their serial numbers. `room(n)` of them fit while step n is taken.

    Splitting a step takes the memory of `lent` of them.
    """

    def __init__(self, room: Callable[[int], int], lent: int = 0) -> None:
        self.room = room
        self.capacity = room(0)
        self.lent = lent
        self._graphs: dict[int, T] = {}
        self._oldest: deque[int] = deque()
        self._pending: list[int] = []
        """The evaluations that belong to no accepted step so far."""
        self._steps: dict[int, list[int]] = {}
        """The evaluations that a replay of each step makes, in order."""

    def make_room(self) -> bool:
        """Whether the next evaluation can be kept."""
        self.set_aside(1)
        return self.capacity > 0

    def set_aside(self, count: int) -> None:
        """Drop the oldest graphs, until there is memory for this many others."""
        self._shrink(max(self.capacity - count, 0))

    def add(self, serial: int, graph: T) -> None:
        self._graphs[serial] = graph
        self._oldest.append(serial)
        self._pending.append(serial)

    def drop_pending(self, after: int = 0, until: float = float("inf")) -> None:
        """Let go of the evaluations between these serial numbers, which no replay will make."""
        for serial in self._pending:
            if after < serial <= until:
                self._graphs.pop(serial, None)
        self._pending = [serial for serial in self._pending if serial in self._graphs]

    def assign(self, n: int, serials: Iterable[int], last: int) -> None:
        """Note the evaluations of step n. Any after `last` may still serve the next step."""
        self._steps[n] = list(serials)
        self._pending = [serial for serial in self._pending if serial not in self._steps[n]]
        self.drop_pending(until=last)
        self.capacity = self.room(n + 1)
        self._shrink(self.capacity)

    @property
    def steps(self) -> int:
        """After the forward pass, the number of steps that have graphs."""
        return len(self._steps)

    def finish(self, is_usable: bool) -> None:
        """End the forward pass. Unless `is_usable`, all graphs are dropped."""
        self.drop_pending()
        self._shrink(self.capacity if is_usable else 0)
        del self.room  # which holds the whole problem
        self._steps = {
            n: serials
            for n, serials in self._steps.items()
            if not self._graphs.keys().isdisjoint(serials)
        }

    def of_step(self, n: int) -> list[T | None]:
        return [self._graphs.get(serial) for serial in self._steps.get(n, ())]

    def take(self, n: int) -> list[T | None]:
        """Hand over the evaluations of step n, and let go of those of any later step."""
        taken: list[T | None] = []
        while self._steps:
            latest = next(reversed(self._steps))
            if latest < n:
                break
            graphs = [self._graphs.pop(serial, None) for serial in self._steps.pop(latest)]
            taken = graphs if latest == n else []
        return taken

    def _shrink(self, count: int) -> None:
        while len(self._graphs) > count:
            self._graphs.pop(self._oldest.popleft(), None)


class KeepingRecorder(Recorder, Generic[T]):
    """A recorder that owns `KeptGraphs`, and tells them which evaluations each step is made of."""

    kept: KeptGraphs[T] | None = None

    def note_step(self, n: int, replayed: list[tuple[Mark, Mark]], end: Mark) -> None:
        if self.kept is not None:
            spans = (range(before.serial + 1, after.serial + 1) for before, after in replayed)
            self.kept.assign(n, chain.from_iterable(spans), last=end.serial)

    def note_rejection(self, start: Mark) -> None:
        if self.kept is not None:
            self.kept.drop_pending(after=start.serial)

    @contextmanager
    def _dropping_graphs_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.kept is not None:
                self.kept.finish(is_usable=False)  # a traceback would keep the graphs alive
            raise


class BudgetRecorder(KeepingRecorder[KeptGraph]):
    """Keeps the graph of each evaluation that there is room for, once it has been given `kept`."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._dropping_graphs_on_error(), super().active():
            yield

    def finish(self) -> Recording:
        if self.kept is None:
            return super().finish()
        self.probe.follow_late_values()
        self.kept.finish(is_usable=self.probe.may_keep_graphs)
        return replace(super().finish(), allows_stand_ins=not self.kept.steps)

    def _later_call(self, t: Scalar, inputs: State, transform: Transform | None) -> State:
        kept = self.kept
        may_keep = transform is None and self.probe.may_keep_graphs
        if kept is None or not (may_keep and kept.make_room()):
            return super()._later_call(t, inputs, transform)
        t = self.probed_time(t)
        slope, leaves = self.probe.evaluate_and_keep(self._field, t, inputs)
        if self.probe.may_keep_graphs:
            serial = self.serial
            effects = self.mark().snapshot
            assert effects is not None
            kept.add(serial, KeptGraph(t, inputs, slope, leaves, effects))
        return without_graph(slope)


# A pullback that reads a step's evaluations from those graphs.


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
        graph = graphs.pop(0) if graphs else None
        if graph is None or transform is not None or (_has_grad(t) and not _has_grad(graph.t)):
            if graph is None:
                held += 1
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
    **settings: bool,
) -> T:
    """Call `open_step`, which splits a step, once the kept graphs have left it its memory."""
    kept.take(step_input.n)
    kept.set_aside(kept.lent)
    return open_step(tape, step_input, **settings)


def _is_plain(tape: ScalarTape, graphs: list[KeptGraph | None]) -> bool:
    """Whether the step is nothing but sums of its kept evaluations, with constant weights."""
    return (
        type(tape.stepper) is RungeKutta
        and len(graphs) == tape.stepper.stage_count
        and all(graphs)
        and tape.timeline.shift is None
        and tape.replayer.effects.is_static
    )


def _pull_stages(
    tape: ScalarTape,
    step_input: StepInput,
    graphs: list[KeptGraph | None],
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
        graph = graphs.pop()
        assert graph is not None
        terms = [(h * tableau.b[i], of_z1), (1, direct.stages.get(i, []))]
        terms += [(h * tableau.a[j][i], g) for j, g in of_inputs.items()]
        of_slope = linear_combination(terms)
        pulled = _pull_evaluation(tape, n, graph, graph.effects, of_slope, graph.z, retains=False)
        of_inputs[i] = pulled.cotangent
        tape.replayer.add(pulled.gradients)
        if estimator is not None:
            estimator.add_stage(i, pulled)
        del graph, pulled
    of_z = linear_combination([(1, x) for x in (of_z1, direct.z0, *of_inputs.values())])
    if estimator is not None:
        estimator.measure(step_input.checkpoint.z, of_z)
    return of_z


def _pull_evaluation(
    tape: Tape,
    n: int,
    graph: KeptGraph,
    effects: Snapshot,
    cotangent: Cotangents,
    inputs: State,
    retains: bool,
) -> Pulled:
    """Pull the cotangent of a kept graph's slope back to `inputs`.

    `effects` are the side effects before the evaluation, and `retains` leaves the graph usable.
    """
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
    """Stands for a kept evaluation in a step's graph. Its `inputs` are t, z and the field's."""

    PLACE_OF_T = 3

    @staticmethod
    def forward(
        ctx: Any, tape: Tape, n: int, graph: KeptGraph, *inputs: Scalar
    ) -> tuple[Tensor, ...]:
        ctx.call = (tape, n, graph, tape.replayer.effects.snapshot())
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in graph.slope)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, n, graph, effects = ctx.call
        retains = graph_is_retained()
        t_needs_grad = ctx.needs_input_grad[_Playback.PLACE_OF_T]
        inputs = [graph.t, *graph.z] if t_needs_grad else graph.z
        pulled = _pull_evaluation(tape, n, graph, effects, list(cotangents), inputs, retains)
        if not retains:
            ctx.call = None  # frees the kept graph
        return evaluation_gradients(pulled, t_needs_grad)


def _has_grad(t: Scalar) -> bool:
    return isinstance(t, Tensor) and t.requires_grad
