"""What a step decided for each sample. It is a constant to the step's derivative."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca.solvers.transfer import upload


class Decisions(NamedTuple):
    """Each entry has one element per sample: a tensor on the device, or an array on the host."""

    accepted: Any
    """Whether the sample's step is accepted."""
    active: Any
    """Whether that step depends on the field. One of length zero need not."""
    end: Any
    """The signed time at which the step ends."""
    stop: Any
    """The row of the stop that `end` is, or `NO_STOP`."""
    first_output: Any
    last_output: Any
    """The step holds the outputs from the first up to, but not including, this one."""
    reads: Any
    """Whether anything is read from the step's interpolant."""
    jump: Any
    """The index that `on_jump` is called with at the step's end, or -1."""
    restarts: Any
    """Whether the field jumps at the step's end, so that any constraints must be solved again."""


class DecisionsOnDevice:
    """`Decisions` from the host, as tensors. A replay reads few, so each is made on demand."""

    def __init__(self, decisions: Decisions, like: Tensor) -> None:
        self._decisions, self._like = decisions, like

    def __getattr__(self, name: str) -> Tensor:
        vars(self)[name] = tensor = to_device(getattr(self._decisions, name), self._like)
        return tensor


HOST_DTYPES = Decisions(bool, bool, np.float64, np.int32, np.int32, np.int32, bool, np.int32, bool)


class EventHits(NamedTuple):
    """The events of a step in which some sample has one."""

    fires: Tensor
    theta: Tensor
    """The last fraction of the step before the zero."""
    past: Tensor
    """The first fraction at or past it."""
    fired: Tensor
    """Which components have crossed there, along a last axis."""
    rate: Tensor
    """The derivative of their `deciding_value` by θ. It is inf if the time gets no gradient."""
    number: Tensor
    """How many events the sample has had before."""
    resets: Tensor
    """Whether `on_event` is applied. Otherwise the event ends the sample's solve."""
    is_switch: Tensor
    """Whether it is a switch of the field, and no event of the user's."""

    @property
    def ends_solve(self) -> Tensor:
        return self.fires & ~self.resets

    @property
    def is_tied(self) -> Tensor:
        return self.resets & (self.fired.sum(-1) > 1)


class Summary(NamedTuple):
    """What Python must know of a move, so as to skip the work that no sample needs."""

    width: int
    """The most outputs that any sample's step holds."""
    pairs: np.ndarray | None
    """Two rows: the number of each output, and its sample. None if samples cannot be listed."""
    reads: bool
    any_active: bool
    all_active: bool
    any_zero_length: bool
    jumps: list[int]
    """The indices in `Decisions.jump`, each once."""
    restarts: bool

    @classmethod
    def of(cls, decisions: Decisions, t: np.ndarray, lists_samples: bool) -> Summary:
        """`decisions` is on the host, and so is `t`, the times at which its steps begin."""
        counts, pairs = decisions.last_output - decisions.first_output, None
        if (width := int(counts.max())) and lists_samples:
            samples = np.repeat(np.arange(len(counts)), counts)
            rows = np.arange(len(samples)) + (decisions.last_output - counts.cumsum())[samples]
            pairs = np.stack([rows, samples]).astype(np.int32)
        active, jumps = int(np.count_nonzero(decisions.active)), decisions.jump[decisions.jump >= 0]
        return cls(
            width,
            pairs,
            any_set(decisions.reads),
            active > 0,
            active == len(decisions.active),
            any_set(decisions.accepted & (decisions.end == t)),
            sorted(set(jumps.tolist())),
            any_set(decisions.restarts),
        )


def any_set(array: np.ndarray) -> bool:
    """`array.any()`, several times faster on the short arrays that every step has."""
    return bool(np.count_nonzero(array))


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    """An array whose first axis has an element per sample, as a tensor to go with the clock."""
    tensor, kind = torch.from_numpy(array if like.dim() else array[0, ...]), array.dtype.kind
    if kind == "i":
        tensor = tensor.long()
    return (
        tensor
        if like.is_cpu
        else upload(tensor, like.dtype if kind == "f" else tensor.dtype, like.device)
    )
