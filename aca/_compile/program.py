"""One solve's field as compiled graphs see it: a signature, and the tensors to call them with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from aca._compile.cache import CACHE, Graph, NotCompilable
from aca._compile.graphs import Backward, Forward
from aca._compile.rewrites import REWRITES
from aca._compile.signature import Signature, record
from aca._errors import ReplayError
from aca._problem.field import without_graph
from aca._problem.problem import Problem
from aca._problem.times import as_float, precise_dtype
from aca._replay.recorder import Recorder
from aca._replay.replayer import fresh_leaves
from aca._torch.autograd import hooks_muted
from aca._torch.compiler import compile_graph, trace_graph
from aca.solvers.combine import Scalar, State
from aca.solvers.stepper import Interval

_LARGEST_COPY = 64 * 1024
_FAST_LOOPS = 2**13  # elements; below this, waking a second thread costs more than it saves


class Program:
    """Makes graphs while the field is as the forward pass found it."""

    def __init__(self, problem: Problem, recorder: Recorder, signature: Signature) -> None:
        self.tensors = Tensors(signature.tensors, problem.field.layout.device)
        self._field, self._recorder, self._z0 = problem.field, recorder, problem.z0
        self._start = as_float(problem.timeline.first_time())
        self._key = signature.key()

    def graph(self, function: Forward | Backward, examples: Callable[[], list[Tensor]]) -> Graph:
        """`function` compiled. `examples` makes what lies between z and the field's tensors."""
        family, constants = self._key
        settings = (torch.get_num_threads(), torch.get_default_dtype())
        return CACHE.get(
            (function, settings, family), constants, lambda: self._build(function, examples())
        )

    def require_unchanged(self) -> None:
        """For the end of a solve in which the user's other functions have run."""
        signature = self._signature_now()
        same = [id(a) for a in signature.tensors] == [id(b) for b in self.tensors.values]
        if not same or signature.obstacle or signature.key() != self._key:
            raise ReplayError(
                "func changed during the solve, probably in a callback, but its compiled steps did "
                "not. Leave out compile, or make the change between solves."
            )

    def _build(self, function: Forward | Backward, examples: list[Tensor]) -> Graph:
        z0 = [member.detach().contiguous().clone() for member in self._z0]
        with self._stand_ins() as tensors, torch.compiler.set_stance("force_eager"):
            again = self._signature_now()
            if again.obstacle:
                raise NotCompilable(again.obstacle)
            if again.key() != self._key or list(map(id, again.tensors)) != list(map(id, tensors)):
                raise NotCompilable("it does not do the same thing each time that it is called")
            start = self._start
            inputs = [
                self.tensors.times(Interval(start, 0.0, start, start)).clone(),
                *z0,
                *examples,
            ]
            with torch.autocast(self._field.layout.device.type, enabled=False):
                traced = trace_graph(
                    lambda *flat: _owned(function(self._evaluate, iter(flat))),
                    [*inputs, *tensors],
                    REWRITES,
                )
                _copy_constants(traced)
                return compile_graph(traced, without_graph([*inputs, *tensors]), _FAST_LOOPS)

    @contextmanager
    def _stand_ins(self) -> Iterator[list[Tensor]]:
        """Non-leaves become leaves, as in a replay, so that no gradient is traced through them."""
        real = self.tensors.values
        swaps = {id(x): fresh_leaves([x])[0] for x in real if x.grad_fn is not None}
        with self._recorder.swapped(swaps), hooks_muted(real):
            yield [swaps.get(id(x), x) for x in real]

    def _signature_now(self) -> Signature:
        with torch.enable_grad():
            inputs = self._field.copy_inputs(fresh_leaves(self._z0))
            return record(self._field.invoke, self._field.time(self._start), inputs)[1]

    def _evaluate(self, t: Scalar, z: State, transform: Any = None) -> State:
        """Evaluate as the recorded call did, whose inputs required grad."""
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad(), self._recorder.autocast():
            inputs = self._field.copy_inputs(z if keeps_graph else fresh_leaves(z))
            slope = self._field.invoke(self._field.time(t), inputs)
        return slope if keeps_graph else without_graph(slope)


class Tensors:
    """The inputs that every graph of a solve takes: the times, and the field's tensors."""

    def __init__(self, values: list[Tensor], device: torch.device) -> None:
        self.values = values
        self._device = device
        self._times = torch.empty(len(Interval._fields), dtype=precise_dtype(device), device="cpu")
        self._times_view = self._times.numpy()
        self._fingerprints: list[Tensor] = []

    def times(self, interval: Interval) -> Tensor:
        if self._device.type != "cpu":
            return torch.tensor(interval, dtype=self._times.dtype).to(
                self._device, non_blocking=True
            )
        self._times_view[:] = interval  # several times cheaper than making a tensor
        return self._times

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
