"""Data that is written in place: by the field, or by other code between the two passes.

A field writes into tensors such as BatchNorm's statistics. A replay works on clones of those, so
the real tensors are never written.

Other code may refill a tensor or a NumPy array after the forward pass. `Check` compares only
values, so it would miss a change in front of a weight of zero. A replay therefore gets a copy
of the old data. Where there is none, reading the new data is an error.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from aca._errors import ReplayError
from aca._field.reach import Captured
from aca._field.sealed import unseal
from aca._torch.autograd import base_of, versions

LARGEST_COPY = 256 * 1024
"""Bytes. A larger array or tensor may be a data set, and is not copied."""
MOST_COPIED = 1024 * 1024
MOST_WATCHED = 64
_SAMPLES = 256  # elements of an array that is not copied; a refill changes some of them

Copies = dict[int, Tensor]
"""Copies of tensors, keyed by the id of the user's real tensor."""

ACCUMULATORS: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""Sealed tensors that a field writes in place. A solve that finds one unseals and watches it."""


class Arrays:
    """Watches the NumPy arrays that a field can reach, by their ids."""

    def __init__(self, arrays: dict[int, np.ndarray]) -> None:
        self._real = dict(list(arrays.items())[:MOST_WATCHED])
        self._copies: dict[int, np.ndarray] = {}
        self._samples: dict[int, bytes] = {}
        room = MOST_COPIED
        for identity, array in self._real.items():
            if array.nbytes <= min(LARGEST_COPY, room):
                self._copies[identity] = array.copy()
                room -= array.nbytes
            else:
                self._samples[identity] = sampled(array)

    def close(self) -> None:
        """End the forward pass. An array that has changed by now is the field's own scratch."""
        self._real = {i: array for i, array in self._real.items() if not self._has_changed(i)}

    def begin_replay(self) -> dict[int, Any]:
        """What stands in for each array that has changed since."""
        return {
            i: self._copies[i].copy() if i in self._copies else ChangedAfterForwardPass(array)
            for i, array in self._real.items()
            if self._has_changed(i)
        }

    def _has_changed(self, identity: int) -> bool:
        array = self._real[identity]
        if identity in self._copies:
            return array.tobytes() != self._copies[identity].tobytes()
        return sampled(array) != self._samples[identity]


def sampled(data: np.ndarray | Tensor) -> bytes:
    """Some elements of an array, or of a tensor on the CPU."""
    size = math.prod(data.shape)
    positions = np.linspace(0, size - 1, min(_SAMPLES, size)).astype(np.int64)
    if isinstance(data, Tensor):
        return data.detach().take(torch.from_numpy(positions)).view(torch.uint8).numpy().tobytes()
    return np.asarray(data).flat[positions].tobytes()


class ChangedAfterForwardPass:
    """Stands in for data whose old values are lost. A field that never reads them can replay."""

    def __init__(self, data: np.ndarray | Tensor) -> None:
        self.shape = data.shape
        self.ndim = data.ndim
        self.size = data.size
        self.dtype = data.dtype
        self.device = getattr(data, "device", "cpu")

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _changed(f"of shape {list(self.shape)} ")

    __len__ = __getitem__ = __array__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and NumPy ask for protocols this way
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise _changed("")


def _changed(which: str) -> ReplayError:
    return ReplayError(
        f"A tensor or an array {which}that func reads was changed after the forward pass, and was "
        "too large to be copied, so no step can be replayed. Call backward() before changing it, "
        "or give each solve a copy of its own."
    )


class Buffers:
    """Watches the captured tensors that require no grad, and remembers their past values.

    A tensor that the field writes in place is called advancing, and snapshots hold its value.
    Writes are detected by version counters, and after the first call also by comparing values.

    A tensor's initial value is lost unless it is copied before the field runs, and only small ones
    are. A "loose" tensor is one that is not a registered buffer. The number of those that are
    watched, and their copied bytes, are limited too.
    """

    def __init__(self, captured: Captured) -> None:
        self._real = _watched(captured)
        self._live = dict(self._real)
        """What the field writes into in this pass: the real tensors, or a replay's clones."""
        self._initial = _copies(self._real, captured.buffers)
        self._versions = versions(list(self._live.values()))
        self._lazy = {
            i: tensor
            for i, tensor in captured.tensors.items()
            if i in captured.buffers and is_lazy(tensor)
        }
        self.advancing: set[int] = set()
        """The ids of the tensors that the field writes."""
        self._unversioned: set[int] = set()
        """Those of them whose writes leave the version counter as it was."""
        self._slots = captured.slots
        self._uncopied: dict[int, object] = {}
        """After the forward pass, the `_stamp` of each tensor that has no copy."""
        self._values: Copies = {}

    @property
    def any_written(self) -> bool:
        return bool(self.advancing)

    @property
    def copied_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._initial.values())

    @property
    def snapshot_bytes(self) -> int:
        return sum(self._real[identity].nbytes for identity in self.advancing)

    def copy_before_write(self, operands: list[object]) -> None:
        """Copy a large tensor after all, since the field may be about to write into it."""
        for identity in (self._real.keys() - self._initial.keys()).intersection(map(id, operands)):
            self._initial[identity] = self._real[identity].detach().clone()

    def after_first_call(self) -> None:
        """Find the tensors that the call wrote. BatchNorm's writes leave the version as it was."""
        by_version = self._moved()
        self._unversioned |= set(self._differing()).difference(by_version, self.advancing)
        born = {i: tensor for i, tensor in self._lazy.items() if not is_lazy(tensor)}
        if born:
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
        """Drop the graphs that the tensors have gained. Returns those tensors."""
        return list(map(Tensor.detach_, self.with_graphs()))

    def snapshot(self, field_ran: bool) -> Copies:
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

    def restore(self, values: Copies) -> Copies:
        """Clones of a snapshot's values, to stand in for the tensors that the field writes."""
        if not self.advancing:
            return {}
        clones = {i: values.get(i, self._initial[i]).clone() for i in self.advancing}
        self._live = clones
        self._values = values
        self._versions = versions(list(clones.values()))
        return clones

    def finish(self) -> None:
        """End a forward or backward pass. Later, only the clones from `restore` are watched."""
        self._live = {}
        self._values = {}

    def _moved(self) -> list[int]:
        now = versions(list(self._live.values()))
        if now == self._versions:
            return []
        return [i for i, a, b in zip(self._live, now, self._versions, strict=True) if a != b]

    def _differing(self) -> list[int]:
        """The ids of the tensors whose values differ from their initial copies."""
        verdicts: dict[int, bool | Tensor] = {}
        on_device: dict[int, Tensor] = {}
        for identity, copy in self._initial.items():
            verdicts[identity] = verdict = differ(self._real[identity], copy)
            if isinstance(verdict, Tensor):
                on_device[identity] = verdict
        if on_device:  # wait for the accelerator once, not once per tensor
            device = next(iter(on_device.values())).device
            flags = torch.stack([verdict.to(device) for verdict in on_device.values()]).tolist()
            verdicts.update(zip(on_device, flags, strict=True))
        return [identity for identity, differs in verdicts.items() if differs]


def _stamp(tensor: Tensor) -> object:
    """A value that changes when the tensor is refilled.

    A sample of its elements also shows writes through NumPy. On a device that would take a wait, so
    there the version counter serves.
    """
    can_sample = tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize > 1
    return sampled(tensor) if can_sample else versions([tensor])


def _watched(captured: Captured) -> Copies:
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


def _copies(watched: Copies, registered: set[int]) -> Copies:
    copies = {}
    room = MOST_COPIED
    for identity, tensor in watched.items():
        cost = 0 if identity in registered else tensor.nbytes
        if tensor.nbytes <= LARGEST_COPY and cost <= room:
            copies[identity] = tensor.clone()
            room -= cost
    return copies


def differ(a: Tensor, b: Tensor) -> bool | Tensor:
    """On an accelerator the answer stays there, as a tensor."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return True
    if a.is_cpu and torch.equal(a, b):
        return False
    differs = ((a != b) & ((a == a) | (b == b))).any()  # NaN is the same as NaN
    return bool(differs) if a.is_cpu else differs
