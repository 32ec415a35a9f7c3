"""One solve's field as compiled graphs see it: a signature, and the tensors to call them with."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from aca._compile.cache import CACHE, Graph, NotCompilable
from aca._compile.counters import Counters
from aca._compile.rewrites import REWRITES
from aca._compile.signature import Signature, record
from aca._errors import ReplayError
from aca._problem.field import Field, without_graph
from aca._problem.problem import BaseProblem
from aca._problem.times import precise_dtype
from aca._replay.recorder import Recorder
from aca._replay.replayer import Replayer, fresh_leaves
from aca._torch.autograd import hooks_muted, versions
from aca._torch.compiler import compile_graph, trace_graph
from aca._torch.wrapper import with_workspace
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Transform, VectorField
from aca.solvers.transfer import upload

_LARGEST_COPY = 64 * 1024
_FAST_LOOPS = 2**13  # elements; below this, waking a second thread costs more than it saves


Traced = Callable[[VectorField, Iterator[Tensor]], list[Tensor]]
"""A function of the field and of flat inputs, the field's own tensors last. It is also the graph's
key in the cache, so it must be hashable and hold no tensor."""


class Program:
    """Makes graphs while the field is as its first evaluation, at time `t`, left it."""

    def __init__(
        self,
        problem: BaseProblem,
        recorder: Recorder,
        signature: Signature,
        counters: Counters,
        t: Scalar,
    ) -> None:
        self.tensors = Tensors(signature.tensors, problem.field, counters)
        self._field, self._recorder, self._z0 = problem.field, recorder, problem.z0
        self._start = t.detach() if isinstance(t, Tensor) else t
        self._key, self._versions = signature.key(), versions(signature.tensors)

    def graph(
        self, function: Traced, examples: Callable[[], list[Tensor]], key: Hashable = None
    ) -> Graph:
        """`function` compiled. `examples` makes its inputs, up to the field's tensors.

        `key` stands for a function that cannot be its own key.
        """
        family, constants = self._key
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
        """For a solve in which the user's other functions have run."""
        with self.tensors.counters.paused():
            _, signature = evaluate_and_record(self._field, self._start, self._z0)
        if (
            not self._matches(signature, self.tensors.values)
            or versions(signature.tensors) != self._versions
        ):
            raise ReplayError(
                "func changed during the solve, probably in a callback or a reset, but its "
                "compiled steps did not. Leave out compile, make the change between solves, or "
                "keep what changes in the state."
            )

    def _matches(self, signature: Signature, tensors: list[Tensor]) -> bool:
        has_same_tensors = list(map(id, signature.tensors)) == list(map(id, tensors))
        return has_same_tensors and not signature.obstacle and signature.key() == self._key

    def _build(self, function: Traced, inputs: list[Tensor]) -> Graph:
        calls = count()

        def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
            next(calls)
            return self._evaluate(t, z, transform)

        with self._stand_ins() as tensors, torch.compiler.set_stance("force_eager"):
            with self.tensors.counters.paused():
                # Twice, in case the value of a counter enters the arithmetic.
                for _ in range(1 + bool(self.tensors.counters.slots)):
                    _, again = evaluate_and_record(self._field, self._start, self._z0)
                if not self._matches(again, tensors):
                    unsteady = "it does not do the same thing each time that it is called"
                    raise NotCompilable(again.obstacle or unsteady)
            with torch.autocast(self._field.layout.device.type, enabled=False):
                traced = trace_graph(
                    lambda *flat: _owned(function(field, iter(flat))), [*inputs, *tensors], REWRITES
                )
                _copy_constants(traced)
                run = compile_graph(traced, without_graph([*inputs, *tensors]), _FAST_LOOPS)
        return Graph(run, next(calls), with_workspace(run))

    @contextmanager
    def _stand_ins(self) -> Iterator[list[Tensor]]:
        """Non-leaves become leaves, as in a replay, so that no gradient is traced through them."""
        real = self.tensors.values
        swaps = {id(x): fresh_leaves([x])[0] for x in real if x.grad_fn is not None}
        with self._recorder.swapped(swaps), hooks_muted(real):
            yield [swaps.get(id(x), x) for x in real]

    def _evaluate(self, t: Scalar, z: State, transform: Transform | None) -> State:
        """Evaluate as the recorded call did, whose inputs required grad."""
        keeps_graph, field = torch.is_grad_enabled(), self._field

        def invoke(t: Tensor, z: State) -> State:
            with torch.enable_grad(), self._recorder.autocast(), self.tensors.counters.paused():
                return field.invoke(t, field.copy_inputs(z))

        z = z if keeps_graph else fresh_leaves(z)
        slope = transform(invoke, field.time(t), z) if transform else invoke(field.time(t), z)
        return slope if keeps_graph else without_graph(slope)


def evaluate_and_record(field: Field, t: Scalar, z: State) -> tuple[State, Signature]:
    """An evaluation that the solve does not count, and its signature."""

    def invoke(t: Tensor, z: State) -> State:
        mass = field.call.mass  # which the graphs must take as an input too
        return field.invoke(t, z) + ([] if mass is None else [mass.clone()])

    with torch.enable_grad():
        inputs = field.copy_inputs(fresh_leaves(z))
        slope, signature = record(invoke, field.time(t), inputs, is_trial=True)
    return without_graph(slope[: len(z)]), signature


class Tensors:
    """What every graph of a solve is called with: the field's tensors, and a few numbers."""

    def __init__(self, values: list[Tensor], field: Field, counters: Counters) -> None:
        self.values, self.counters = values, counters
        self._field, self._device = field, field.layout.device
        self._has_counters = bool(counters.slots or counters.tensors)
        self._numbers: dict[int, tuple[Tensor, Any]] = {}
        self._fingerprints: list[Tensor] = []

    def numbers(self, values: Sequence[Any]) -> Tensor:
        """Floats as a tensor, which is valid until the next call."""
        dtype = precise_dtype(self._device)
        if self._device.type != "cpu":
            return upload(values, dtype, self._device)
        if len(values) not in self._numbers:
            tensor = torch.empty(len(values), dtype=dtype, device="cpu")
            self._numbers[len(values)] = tensor, tensor.numpy()
        tensor, view = self._numbers[len(values)]
        view[:] = values  # several times cheaper than making a tensor
        return tensor

    def count(self, evaluations: int, is_replay: bool = False) -> None:
        """Count a graph's evaluations, for the solve and for the field's own counters."""
        self._field.add_evaluations(evaluations)
        if self._has_counters:
            self.counters.add(evaluations, is_replay=is_replay)

    def positions(self, wanted: Sequence[int], replayer: Replayer) -> list[int]:
        """Where each of these tensors stands among a replayer's."""
        position = {id(tensor): i for i, tensor in enumerate(replayer.recording.tensors)}
        return [position[id(self.values[i])] for i in wanted]

    def remember(self) -> None:
        self._fingerprints = [_fingerprint(tensor) for tensor in self.values]

    def as_remembered(self) -> list[Tensor]:
        """The tensors as they were. The graphs read nothing else, so no step needs checking."""
        return list(map(_as_before, self.values, self._fingerprints))


def _copy_constants(graph: torch.fx.GraphModule) -> None:
    """A constant may share its memory with a NumPy array, which the user is free to change."""
    for name in {node.target for node in graph.graph.nodes if node.op == "get_attr"}:
        if isinstance(constant := getattr(graph, name), Tensor):
            setattr(graph, name, constant.detach().clone())


def _owned(results: Sequence[Tensor]) -> list[Tensor]:
    """Results in the layout that the next call expects, sharing no memory with anything."""
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


def _fingerprint(tensor: Tensor) -> Tensor:
    """A small tensor's copy; the exact sum of a large one's bits."""
    tensor = tensor.detach()
    if tensor.nbytes <= _LARGEST_COPY:
        return tensor.clone()
    flat = tensor.resolve_conj().reshape(-1)
    kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return flat.view(kind).sum(dtype=kind)


def _as_before(tensor: Tensor, fingerprint: Tensor) -> Tensor:
    is_copy = (tensor.shape, tensor.stride()) == (fingerprint.shape, fingerprint.stride())
    if is_copy and not tensor.requires_grad:
        return fingerprint
    now = _fingerprint(tensor)
    if now.dtype == fingerprint.dtype and (
        torch.equal(now, fingerprint) or torch.equal(now.nan_to_num(), fingerprint.nan_to_num())
    ):
        return tensor
    raise ReplayError(
        f"No step can be replayed: a tensor of shape {list(tensor.shape)} that func uses has "
        "changed since the solve began, most likely by optimizer.step(). Call backward() before "
        "changing it."
    )
