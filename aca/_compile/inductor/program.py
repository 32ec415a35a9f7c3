"""Making graphs of one solve's field, or finding them in the cache.

A function to be traced takes and returns a flat list of tensors. The field's own tensors are passed
last, and the tracer recognises them when the field reaches for them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.cache import CACHE, Graph, NotCompilable
from aca._compile.counters import Counters
from aca._compile.inductor.rewrites import REWRITES
from aca._compile.inductor.tensors import Tensors
from aca._compile.signature import UNSTEADY, Signature, evaluate_and_record
from aca._errors import ReplayError
from aca._field.field import Field, without_graph
from aca._field.recorder import Recorder
from aca._field.replayer import Cotangents, Receiver, fresh_leaves, with_cotangents
from aca._problem.problem import Problem
from aca._torch.autograd import hooks_muted, versions
from aca._torch.compiler import compile_graph, trace_graph
from aca._torch.interrupts import interruptible
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Stepper, Transform, VectorField

_FAST_LOOPS = 2**13  # elements; below this, waking a second thread costs more than it saves

Traced = Callable[[VectorField, Iterator[Tensor]], list[Tensor]]
"""A function of the field and of flat inputs, the field's own tensors last. It is also the graph's
key in the cache, so it must be hashable and hold no tensor."""


class Program:
    """Makes graphs while the field is as its first evaluation, at time `t`, left it."""

    def __init__(
        self,
        problem: Problem,
        recorder: Recorder,
        signature: Signature,
        counters: Counters,
        t: Scalar,
    ) -> None:
        self.tensors = Tensors(signature, problem.field, counters)
        self._field = problem.field
        self._recorder = recorder
        self._z0 = problem.z0
        self._start = t
        self._versions = versions(signature.tensors)

    def graph(
        self, function: Traced, examples: Callable[[], list[Tensor]], key: Hashable = None
    ) -> Graph:
        """`function` compiled. `examples` makes its inputs, up to the field's tensors.

        `key` stands for a function that cannot be its own key.
        """
        family, constants = self.tensors.key
        settings = (torch.get_num_threads(), torch.get_default_dtype())
        return CACHE.get(
            (key or function, settings, family),
            constants,
            lambda: self._build(function, examples()),
        )

    def example_state(self) -> State:
        return [member.detach().clone(memory_format=torch.contiguous_format) for member in self._z0]

    def wanted(self) -> tuple[int, ...]:
        """Which of the field's tensors get gradients."""
        used = set(map(id, self._recorder.used()))
        return tuple(i for i, tensor in enumerate(self.tensors.values) if id(tensor) in used)

    def require_unchanged(self) -> None:
        """Call this after other functions of the user's have run, which may have changed func."""
        with self.tensors.counters.paused():
            _, signature = evaluate_and_record(self._field, self._start, self._z0)
        is_same = self._matches(signature, self.tensors.values)
        if not is_same or versions(signature.tensors) != self._versions:
            raise ReplayError(
                "func changed during the solve, probably in a callback or a reset, but its "
                "compiled steps did not. Leave out compile, make the change between solves, or "
                "keep what changes in the state."
            )

    def _matches(self, signature: Signature, tensors: list[Tensor]) -> bool:
        has_same_tensors = list(map(id, signature.tensors)) == list(map(id, tensors))
        return has_same_tensors and not signature.obstacle and signature.key() == self.tensors.key

    def _build(self, function: Traced, inputs: list[Tensor]) -> Graph:
        counters = self.tensors.counters
        with self._stand_ins() as tensors, torch.compiler.set_stance("force_eager"):
            with counters.paused():
                # Twice, in case the value of a counter enters the arithmetic.
                for _ in range(2 if counters.slots else 1):
                    _, again = evaluate_and_record(self._field, self._start, self._z0)
                if not self._matches(again, tensors):
                    raise NotCompilable(again.obstacle or UNSTEADY)
            field = _TracedField(self._field, counters, self._recorder.precision.autocast)
            return _trace(function, field, [*inputs, *tensors])

    @contextmanager
    def _stand_ins(self) -> Iterator[list[Tensor]]:
        """Non-leaves become leaves, as in a replay, so that no gradient is traced through them."""
        real = self.tensors.values
        swaps = {id(x): fresh_leaves([x])[0] for x in real if x.grad_fn is not None}
        with self._recorder.effects.bindings.swapped(swaps), hooks_muted(real):
            yield [swaps.get(id(x), x) for x in real]


@dataclass
class _TracedField:
    """Evaluates as the recorded call did, whose inputs required grad."""

    field: Field
    counters: Counters
    autocast: Callable[[], AbstractContextManager[None]]
    calls: int = 0

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        self.calls += 1
        needs_graph = torch.is_grad_enabled()
        time = self.field.time(t)
        if not needs_graph:
            z = fresh_leaves(z)
        slope = transform(self._invoke, time, z) if transform else self._invoke(time, z)
        return slope if needs_graph else without_graph(slope)

    def _invoke(self, t: Tensor, z: State) -> State:
        with torch.enable_grad(), self.autocast(), self.counters.paused():
            return self.field.invoke(t, self.field.copy_inputs(z))


def _trace(function: Traced, field: _TracedField, inputs: list[Tensor]) -> Graph:
    with torch.autocast(field.field.layout.device.type, enabled=False):
        traced = trace_graph(lambda *flat: _owned(function(field, iter(flat))), inputs, REWRITES)
        _copy_constants(traced)
        with interruptible():
            run = compile_graph(traced, without_graph(inputs), _FAST_LOOPS)
    return Graph(run, evaluations=field.calls)


def _copy_constants(graph: GraphModule) -> None:
    """A constant may share its memory with a NumPy array, which the user is free to change."""
    for name in {node.target for node in graph.graph.nodes if node.op == "get_attr"}:
        constant = getattr(graph, name)
        if isinstance(constant, Tensor):
            setattr(graph, name, constant.detach().clone())


def _owned(results: Sequence[Tensor]) -> list[Tensor]:
    """Results in the layout that the next call expects, sharing no memory with anything."""
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


# What the traced functions share


class TracedPull:
    """The pullback of one step in a graph. Take the step by `estimator`, if there is one."""

    def __init__(
        self, estimators: EstimatorFactory | None, stepper: Stepper, tensors: State
    ) -> None:
        self.estimator = None
        if estimators:
            watched = estimators.watched(dict(enumerate(tensors)))
            self.estimator = estimators.estimator(stepper, watched)
        self._tensors = tensors
        self._gradients: State = []

    def __call__(
        self, results: State, cotangents: State, z: State, times: State, totals: State
    ) -> State:
        """The cotangent of z, the new totals, the times' cotangents, and the estimator's norms."""
        inputs = [*z, *times]
        pulled: Any  # cotangents without a None
        if self.estimator:
            pulled = self.estimator.pull(self._pull, results, [*cotangents], inputs)
            norms = [self.estimator.norms]
        else:
            pulled = self._pull(results, [*cotangents], inputs)
            norms = []
        of_z = pulled[: len(z)]
        of_times = pulled[len(z) :]
        return [*of_z, *added(totals, self._gradients), *of_times, *norms]

    def _pull(
        self,
        results: State,
        cotangents: Cotangents,
        inputs: State,
        retain: bool = True,
        watch: Receiver | None = None,
        *,
        adds: bool = True,
    ) -> Cotangents:
        found = gradients_of(results, cotangents, [*inputs, *self._tensors])
        gradients = found[len(inputs) :]
        if adds:
            self._gradients = gradients
        if watch is not None:
            for key, share in enumerate(gradients):
                watch(key, share)
        return [*found[: len(inputs)]]


def gradients_of(results: State, cotangents: Sequence[Tensor | None], targets: State) -> State:
    """One for each target, with zeros where the results do not depend on it."""
    results, of_results = with_cotangents(results, list(cotangents))
    gradients = torch.autograd.grad(
        results, targets, of_results, retain_graph=True, materialize_grads=True
    )
    if any(gradient.is_sparse for gradient in gradients):
        raise NotCompilable("it has a sparse gradient")
    return list(gradients)


def added(totals: list[Tensor], parts: list[Tensor]) -> list[Tensor]:
    return [a + b for a, b in zip(totals, parts, strict=True)]


def take(inputs: Iterator[Tensor], count: int) -> list[Tensor]:
    return list(islice(inputs, count))
