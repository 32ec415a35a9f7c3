"""What the compiled graphs of one solve are called with, and the totals that they add to."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._compile.cache import Graph
from aca._compile.counters import Counters
from aca._compile.signature import Signature
from aca._errors import ReplayError
from aca._field.field import Field
from aca._field.replayer import Cotangents, Receiver, Replayer
from aca._field.state import precise_dtype
from aca.solvers.algebra import Scalar, State
from aca.solvers.transfer import upload

_LARGEST_COPY = 64 * 1024  # bytes; of a larger tensor, only a checksum is remembered
_CHUNK = 2**13  # words; a checksum works in at most 64 chunks, to keep its temporaries small


class Tensors:
    """What every graph of a solve is called with: the field's tensors, and a few numbers."""

    def __init__(self, signature: Signature, field: Field, counters: Counters) -> None:
        self.values = signature.tensors
        self.key = signature.key()
        self.counters = counters
        self._field = field
        self._device = field.layout.device
        self._has_counters = bool(counters.slots or counters.tensors)
        self._numbers: dict[int, tuple[Tensor, Callable[..., None]]] = {}
        """By length: a tensor that `numbers` reuses, and the function that writes into it."""
        self._memories: list[_Memory] = []

    def numbers(self, values: Sequence[Scalar]) -> Tensor:
        """Floats as a tensor, which is valid until the next call."""
        if (cached := self._numbers.get(len(values))) is not None:
            tensor, write = cached
            write(*values)  # several times cheaper than making a tensor
            return tensor
        tensor = upload(list(values), precise_dtype(self._device), self._device)
        if tensor.is_cpu:
            # This `data` is NumPy's view of the bytes. The tensor is ours, and needs no gradient.
            write = partial(struct.Struct(f"{len(values)}d").pack_into, tensor.numpy().data, 0)
            self._numbers[len(values)] = tensor, write
        return tensor

    def count(self, evaluations: int, is_replay: bool = False) -> None:
        """Count a graph's evaluations, for the solve and for the field's own counters."""
        self._field.add_evaluations(evaluations)
        if self._has_counters:
            self.counters.add(evaluations, is_replay=is_replay)

    def positions(self, wanted: Sequence[int], replayer: Replayer) -> list[int]:
        """For these indices into `values`, where each tensor stands among a replayer's."""
        position = {id(tensor): i for i, tensor in enumerate(replayer.recording.tensors)}
        return [position[id(self.values[i])] for i in wanted]

    def remember(self) -> None:
        """Note the tensors' values, so that the backward pass can tell if they have changed."""
        self._memories = [_remembered(tensor) for tensor in self.values]

    def as_remembered(self) -> list[Tensor]:
        """The tensors as they were. The graphs read nothing else, so no step needs checking."""
        return list(map(_as_before, self.values, self._memories))


class AddingGraph:
    """Calls the graph that adds to a replayer's totals, during one backward pass."""

    def __init__(
        self, graph: Graph, tensors: Tensors, wanted: tuple[int, ...], replayer: Replayer
    ) -> None:
        self._tensors = tensors
        self._totals = replayer.totals
        self._wanted = replayer.wanted
        self._graph = graph
        self.values = tensors.as_remembered()
        self._slots = tensors.positions(wanted, replayer)
        self._zeros = partial(zero_totals, wanted, tensors)
        replayer.totals.sums = self._blank_totals()
        self.field_tensors = {i: replayer.targets[i] for i in self._slots}
        """`Tape.field_tensors`, in the order in which the graph's estimator has them."""

    @contextmanager
    def diverted(self, *receivers: Receiver) -> Iterator[None]:
        """What `run` adds meanwhile is given to the `receivers` at the end, not to the totals."""
        totals = self._totals
        sums_before = totals.sums
        totals.sums = self._blank_totals()
        try:
            yield
            shares: list[Any] = totals.sums
        finally:
            totals.sums = sums_before
        for receive in receivers:
            for i in self._slots:
                receive(i, shares[i])

    def _blank_totals(self) -> Cotangents:
        zeros = dict(zip(self._slots, self._zeros(), strict=True))
        return [zeros.get(i) for i in range(len(self._totals.sums))]

    def run(self, inputs: list[Tensor], members: int) -> list[Tensor]:
        """Call the graph with `inputs`, the totals and the field's tensors. It consumes `inputs`.

        The new totals follow the first `members` of the graph's results. The rest are returned.
        """
        graph = self._graph
        self._tensors.count(graph.evaluations, is_replay=True)
        totals: list[Any] = self._totals.sums
        for i in self._slots:
            inputs.append(totals[i].contiguous())
            totals[i] = None  # so that the call can free it as it goes
        inputs += self.values
        results = list(graph.run(inputs))
        for i, total in zip(self._slots, results[members:], strict=False):
            totals[i] = total
        del results[members : members + len(self._slots)]
        return results

    def finish(self) -> None:
        """Drop the totals that this backward pass was not asked for."""
        for i in set(self._slots).difference(self._wanted):
            self._totals.sums[i] = None


def zero_totals(wanted: tuple[int, ...], tensors: Tensors) -> State:
    likes = (tensors.values[i] for i in wanted)
    return [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in likes]


def dense(cotangent: Sequence[Tensor | None], like: State) -> State:
    """Members in the layout that graphs take, with zeros for None."""
    return [
        x.new_zeros(x.shape) if part is None else part.resolve_conj().contiguous()
        for part, x in zip(cotangent, like, strict=True)
    ]


class _Memory(NamedTuple):
    """A tensor as it was: a copy if it is small, and otherwise a checksum."""

    value: Tensor
    is_copy: bool


def _remembered(tensor: Tensor) -> _Memory:
    tensor = tensor.detach()
    if tensor.nbytes <= _LARGEST_COPY:
        return _Memory(tensor.clone(), is_copy=True)
    kind = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    words = tensor.resolve_conj().reshape(-1).view(kind)
    doublings = (len(words) // (64 * _CHUNK)).bit_length()
    weights = _checksum_weights(_CHUNK << doublings, words.device)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(len(weights))]
    return _Memory(torch.stack(sums), is_copy=False)


def _checksum_weights(length: int, device: torch.device) -> Tensor:
    """They look random, so that the sum changes if values only trade places. Integers wrap."""
    weights = torch.arange(1, length + 1, device=device) * 0x2545F4914F6CDD1D
    return (weights ^ weights >> 29) * 0x2545F4914F6CDD1D | 1


def _as_before(tensor: Tensor, then: _Memory) -> Tensor:
    """The copy if it can stand in for the tensor, and else the tensor, which must be unchanged."""
    if then.is_copy and not tensor.requires_grad and then.value.stride() == tensor.stride():
        return then.value
    now = _remembered(tensor).value
    if now.dtype == then.value.dtype and (
        torch.equal(now, then.value) or torch.equal(now.nan_to_num(), then.value.nan_to_num())
    ):
        return tensor
    raise ReplayError(
        f"No step can be replayed: a tensor of shape {list(tensor.shape)} that func uses has "
        "changed since the solve began, most likely by optimizer.step(). Call backward() before "
        "changing it."
    )
