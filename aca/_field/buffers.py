"""Tensors that a field writes in place, such as BatchNorm's statistics, and their past values.

A replay works on clones, so the real tensors are never written.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from aca._field.buffers_arrays import (
    LARGEST_COPY,
    MOST_COPIED,
    MOST_WATCHED,
    ChangedAfterForwardPass,
    sampled,
)
from aca._field.reach import Captured
from aca._field.sealed import unseal
from aca._torch.autograd import base_of, versions

Values = dict[int, Tensor]
"""Copies of tensors, keyed by the id of the user's real tensor."""

ACCUMULATORS: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""Sealed tensors that a field writes in place. A solve that finds one unseals and watches it."""


class Buffers:
    """Watches the captured tensors that require no grad, and keeps their past values.

    A tensor that the field writes in place is called advancing, and snapshots hold its value.
    Writes are detected by version counters, and after the first call also by comparing values.

    A tensor's initial value is lost unless it is copied before the field runs, and only small ones
    are. A "loose" tensor is one that is not a registered buffer. The number of those that are
    watched, and their copied bytes, are limited too.
    """

    def __init__(self, captured: Captured) -> None:
        self._real = _watched(captured)
        self._live = dict(self._real)
        self._initial = _copies(self._real, captured.buffers)
        self._versions = versions(list(self._live.values()))
        self._lazy = {
            i: tensor
            for i, tensor in captured.tensors.items()
            if i in captured.buffers and is_lazy(tensor)
        }
        self.advancing: set[int] = set()
        self._unversioned: set[int] = set()
        self._slots = captured.slots
        self._uncopied: dict[int, object] = {}
        """After the forward pass, the `_stamp` of each tensor that has no copy."""
        self._values: Values = {}

    @property
    def any_written(self) -> bool:
        return bool(self.advancing)

    @property
    def copied_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._initial.values())

    @property
    def snapshot_bytes(self) -> int:
        return sum(self._real[identity].nbytes for identity in self.advancing)

    @property
    def has_uncopied(self) -> bool:
        return len(self._initial) < len(self._real)

    def copy_before_write(self, operands: list[object]) -> None:
        """Copy a large tensor after all, since the field may be about to write into it."""
        for identity in (self._real.keys() - self._initial.keys()).intersection(map(id, operands)):
            self._initial[identity] = self._real[identity].detach().clone()

    def after_first_call(self) -> None:
        """Find the tensors that the call wrote. BatchNorm's writes leave the version as it was."""
        by_version = self._moved()
        self._unversioned |= set(self._differing()).difference(by_version, self.advancing)
        if born := {i: tensor for i, tensor in self._lazy.items() if not is_lazy(tensor)}:
            # A lazy module's buffers had no value to compare with, so assume that they change.
            self._lazy = {i: tensor for i, tensor in self._lazy.items() if i not in born}
            self._real.update(born)
            self._live.update(born)
            self._initial.update({i: tensor.clone() for i, tensor in born.items()})
            self._versions += versions(list(born.values()))
            self._unversioned.update(born)
        self.advancing |= self._unversioned | set(by_version)

    def written(self, known: set[int]) -> list[Tensor]:
        """The tensors that have been written in place, but for those with the `known` ids."""
        return [self._real[i] for i in self.advancing.union(self._moved()) - known]

    def clone_has_graph(self, tensor: Tensor) -> bool:
        """In a replay, whether a differentiable value has been written into the tensor's clone."""
        return self._live.get(id(tensor), tensor).requires_grad

    def with_graphs(self) -> list[Tensor]:
        """The tensors that gained a graph, as the field wrote into them with grad enabled."""
        return [x for x in self._real.values() if x.grad_fn is not None and base_of(x) is None]

    def detach(self) -> list[Tensor]:
        return [tensor.detach_() for tensor in self.with_graphs()]

    def snapshot(self, field_ran: bool) -> Values:
        """The advancing tensors' values. If none has changed, the previous dict is returned."""
        if not self._live:
            return self._values
        stale = [*self._moved(), *(self._unversioned if field_ran else ())]
        if stale:
            self.advancing.update(stale)
            fresh = {identity: self._live[identity].detach().clone() for identity in stale}
            self._values = {**self._values, **fresh}
            self._versions = versions(list(self._live.values()))
            for identity, value in fresh.items():
                # A large tensor has no initial copy, so its earliest known value stands in. If
                # that changes a replayed step, `Check` raises an error.
                self._initial.setdefault(identity, value)
        return self._values

    def close(self) -> None:
        """End the forward pass."""
        self._uncopied = {i: _stamp(x) for i, x in self._real.items() if i not in self._initial}
        self.finish()

    def begin_replay(self) -> dict[int, Any]:
        """What stands in for each tensor that other code changed after the solve began."""
        copies = {i: self._initial[i].clone() for i in self._differing() if i not in self.advancing}
        overwritten = {
            i: ChangedAfterForwardPass(self._real[i])
            for i, stamp in self._uncopied.items()
            if _stamp(self._real[i]) != stamp
            and all(slot.place.is_python for slot in self._slots[i])
        }
        return copies | overwritten

    def restore(self, values: Values) -> Values:
        """Clones of a snapshot's values, to stand in for the tensors that the field writes."""
        if not self.advancing:
            return {}
        clones = {i: values.get(i, self._initial[i]).clone() for i in self.advancing}
        self._live, self._values = clones, values
        self._versions = versions(list(clones.values()))
        return clones

    def finish(self) -> None:
        """End a forward or backward pass. Later, only the clones from `restore` are watched."""
        self._live, self._values = {}, {}

    def _moved(self) -> list[int]:
        now = versions(list(self._live.values()))
        if now == self._versions:
            return []
        return [i for i, a, b in zip(self._live, now, self._versions, strict=True) if a != b]

    def _differing(self) -> list[int]:
        pairs = {i: (self._real[i], copy) for i, copy in self._initial.items()}
        verdicts = {i: differ(*pair) for i, pair in pairs.items()}
        pending = {i: verdict for i, verdict in verdicts.items() if isinstance(verdict, Tensor)}
        if pending:  # wait for the accelerator once, not once per tensor
            device = next(iter(pending.values())).device
            flags = torch.stack([verdict.to(device) for verdict in pending.values()]).tolist()
            verdicts.update(zip(pending, flags, strict=True))
        return [identity for identity, differs in verdicts.items() if differs]


def _stamp(tensor: Tensor) -> object:
    """A value that changes when the tensor is refilled.

    A sample of its elements also shows writes through NumPy. On a device that would take a wait, so
    there the version counter serves.
    """
    can_sample = tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize > 1
    return sampled(tensor) if can_sample else versions([tensor])


def _watched(captured: Captured) -> Values:
    for identity in ACCUMULATORS.keys() & captured.tensors.keys():
        unseal(ACCUMULATORS.pop(identity))
    constant = {
        identity: tensor
        for identity, tensor in captured.tensors.items()
        if type(tensor) in (Tensor, nn.Parameter)
        and not tensor.requires_grad
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    }
    loose = [identity for identity in constant if identity not in captured.buffers]
    for identity in loose[MOST_WATCHED:]:
        del constant[identity]
    return constant


def _copies(watched: Values, registered: set[int]) -> Values:
    copies = {}
    room = MOST_COPIED
    for identity, tensor in watched.items():
        cost = 0 if identity in registered else tensor.nbytes
        if tensor.nbytes <= LARGEST_COPY and cost <= room:
            copies[identity], room = tensor.clone(), room - cost
    return copies


def differ(a: Tensor, b: Tensor) -> bool | Tensor:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return True
    if a.is_cpu and torch.equal(a, b):
        return False
    differs = ((a != b) & ((a == a) | (b == b))).any()  # NaN is the same as NaN
    return bool(differs) if a.is_cpu else differs
