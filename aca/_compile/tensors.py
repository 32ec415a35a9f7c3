"""What the compiled graphs of one solve are called with, and the totals that they add to."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._compile.cache import Graph
from aca._compile.counters import Counters
from aca._compile.signature import Signature
from aca._errors import ReplayError
from aca._problem.field import Field
from aca._problem.times import precise_dtype
from aca._replay.replayer import Cotangents, Replayer
from aca.solvers.combine import State
from aca.solvers.transfer import upload

_LARGEST_COPY = 64 * 1024


class Tensors:
    """What every graph of a solve is called with: the field's tensors, and a few numbers."""

    def __init__(self, signature: Signature, field: Field, counters: Counters) -> None:
        self.values, self.key, self.counters = signature.tensors, signature.key(), counters
        self._field, self._device = field, field.layout.device
        self._has_counters = bool(counters.slots or counters.tensors)
        self._numbers: dict[int, tuple[Tensor, Any]] = {}
        self._fingerprints: list[Tensor] = []

    def numbers(self, values: Sequence[Any]) -> Tensor:
        """Floats as a tensor, which is valid until the next call."""
        if (kept := self._numbers.get(len(values))) is not None:
            kept[1](*values)  # several times cheaper than making a tensor
            return kept[0]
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
        """Where each of these tensors stands among a replayer's."""
        position = {id(tensor): i for i, tensor in enumerate(replayer.recording.tensors)}
        return [position[id(self.values[i])] for i in wanted]

    def remember(self) -> None:
        self._fingerprints = [_fingerprint(tensor) for tensor in self.values]

    def as_remembered(self) -> list[Tensor]:
        """The tensors as they were. The graphs read nothing else, so no step needs checking."""
        return list(map(_as_before, self.values, self._fingerprints))


class Totals:
    """Calls the graph that adds to a replayer's totals, during one backward pass."""

    def __init__(
        self, graph: Graph, tensors: Tensors, wanted: tuple[int, ...], replayer: Replayer
    ) -> None:
        self._tensors, self._replayer = tensors, replayer
        self._run, self._evaluations = graph.bind(), graph.evaluations
        self.values = tensors.as_remembered()
        self._slots = tensors.positions(wanted, replayer)
        self._zeros = partial(zero_totals, wanted, tensors)
        replayer.totals = self._blank_totals()
        self.field_tensors = {i: replayer.targets[i] for i in self._slots}
        """`BaseTape.field_tensors`, in the order in which the graph's gauge has them."""

    @contextmanager
    def apart(self) -> Iterator[Cotangents]:
        """Meanwhile `run` adds to the totals that this yields, and not to the replayer's."""
        totals, self._replayer.totals = self._replayer.totals, self._blank_totals()
        try:
            yield self._replayer.totals
        finally:
            self._replayer.totals = totals

    def _blank_totals(self) -> Cotangents:
        zeros = dict(zip(self._slots, self._zeros(), strict=True))
        return [zeros.get(i) for i in range(len(self._replayer.totals))]

    def run(self, inputs: list[Tensor], members: int) -> list[Tensor]:
        """The graph's results, without the totals, which follow the first `members` of them."""
        self._tensors.count(self._evaluations, True)
        totals: list[Any] = self._replayer.totals
        for i in self._slots:
            inputs.append(totals[i].contiguous())
            totals[i] = None  # so that the call can free it as it goes
        inputs += self.values
        results = list(self._run(inputs))
        for i, total in zip(self._slots, results[members:], strict=False):
            totals[i] = total
        del results[members : members + len(self._slots)]
        return results

    def finish(self) -> None:
        for i in set(self._slots).difference(self._replayer.wanted):
            self._replayer.totals[i] = None


def zero_totals(wanted: tuple[int, ...], tensors: Tensors) -> State:
    likes = (tensors.values[i] for i in wanted)
    return [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in likes]


def dense(cotangent: Sequence[Tensor | None], like: State) -> State:
    """Members in the layout that graphs take, with zeros for None."""
    return [
        x.new_zeros(x.shape) if part is None else part.resolve_conj().contiguous()
        for part, x in zip(cotangent, like, strict=True)
    ]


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
