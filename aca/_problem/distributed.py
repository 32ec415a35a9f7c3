"""One error norm over the ranks of a process group, so that all take the same steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from aca._errors import Interrupted, SolveError
from aca._field.state import Layout, precise_dtype
from aca.solvers.algebra import State
from aca.solvers.tolerance import Norm, peak


class _Channel:
    """Sums messages over the ranks.

    Every message has one length and ends in a failure flag. A rank that fails sends one too, so
    the others find out at their next message and do not wait for ever.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, length: int) -> None:
        self._group = group
        self._device = device
        self._length = length
        self._peer_failed = False

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        message = self._blank()
        try:
            yield
        except Exception:
            if not self._peer_failed:
                message[-1] = 1
                dist.all_reduce(message, group=self._group)
            raise
        self._exchange(message)  # a peer may have failed after the last message

    def _blank(self) -> torch.Tensor:
        return torch.zeros(self._length + 1, dtype=precise_dtype(self._device), device=self._device)

    def _exchange(self, message: torch.Tensor) -> list[float]:
        dist.all_reduce(message, group=self._group)
        *totals, failures = message.tolist()
        if failures:
            self._peer_failed = True
            reason = "another rank of process_group failed"
            raise Interrupted(SolveError, reason, "That rank's error gives the cause.")
        return totals


class SharedNorm(_Channel):
    """The default norm of the ranks' states joined, or the largest of their own `norm`s.

    A message has one entry for each rank's own size. After those come two for each member of the
    state: its sum of squares, and its number of elements.
    """

    def __init__(
        self, group: dist.ProcessGroup, layout: Layout, norm: Norm | None, minds_peaks: bool
    ) -> None:
        self._ranks = dist.get_world_size(group)
        super().__init__(group, layout.device, self._ranks + 2 * len(layout.shapes))
        self._norm = norm
        self._minds_peaks = minds_peaks

    def __call__(self, scaled: State) -> float:
        if self._norm is not None:
            return self.largest(self._norm(scaled))
        message = self._with_own(peak(scaled) if self._minds_peaks else 0.0)
        for i, member in zip(itertools.count(self._ranks, 2), scaled):
            message[i] = torch.linalg.vector_norm(member).to(message.dtype).square()
            message[i + 1] = member.numel()
        totals = self._exchange(message)
        peaks = totals[: self._ranks]
        squares = totals[self._ranks :: 2]
        counts = totals[self._ranks + 1 :: 2]
        rms = [math.sqrt(x / max(count, 1)) for x, count in zip(squares, counts, strict=True)]
        return _largest([*peaks, *rms])

    def largest(self, size: float | torch.Tensor) -> float:
        """The largest of the ranks' sizes."""
        return _largest(self._exchange(self._with_own(size)))

    def _with_own(self, size: float | torch.Tensor) -> torch.Tensor:
        message = self._blank()
        message[dist.get_rank(self._group)] = size
        return message


class Consensus(_Channel):
    """Lets the ranks base a decision in the backward pass on the same few numbers."""

    _MOST_VALUES = 4

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device, self._MOST_VALUES * dist.get_world_size(group))

    def largest(self, values: list[float]) -> list[float]:
        """The largest of each value among the ranks."""
        message = self._blank()
        first = self._MOST_VALUES * dist.get_rank(self._group)
        message[first : first + len(values)] = message.new_tensor(values)
        totals = self._exchange(message)
        return [max(totals[i :: self._MOST_VALUES]) for i in range(len(values))]


def _largest(sizes: list[float]) -> float:
    return math.nan if any(map(math.isnan, sizes)) else max(sizes)
