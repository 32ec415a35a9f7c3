"""`Solution.evaluate` for the batched loop. It is plain code, which autograd differentiates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._problem.sample_times import SampleTimeReader
from aca._problem.state import Layout
from aca._problem.times import is_one_time
from aca._stepping.batched.results import named_rows
from aca._stepping.dense import Readings
from aca._stepping.interpolant import Interpolant
from aca.solvers.combine import State
from aca.solvers.order import Array
from aca.solvers.samples import select


@dataclass(frozen=True)
class SampleDense:
    """Each sample's solution, from its start to where it stopped."""

    interpolants: State
    """As in `Results`."""
    ends: Tensor
    """Along the last axis: the signed time up to which each interpolant holds."""
    coefficients: Array
    readings: Readings | None

    def at(self, times: Tensor) -> State:
        """The states at a table of signed times. A reset's own time reads the state before it."""
        keys = times.detach().movedim(0, -1).contiguous()
        steps = (
            torch.searchsorted(self.ends, keys).clamp(max=self.ends.shape[-1] - 1).movedim(-1, 0)
        )
        *interpolants, span = (named_rows(packed, steps) for packed in self.interpolants)
        start, end = span.unbind(-1)
        theta = (times - start) / torch.where(end == start, 1.0, end - start)
        interpolants = [
            packed.flatten(0, times.dim() - 1) for packed in interpolants
        ]  # each time is a sample
        z0, *stages = map(list, zip(*(packed.unbind(1) for packed in interpolants), strict=True))
        flat = Interpolant(z0, z0, stages, self.coefficients).at_one(theta.flatten())
        members = [member.unflatten(0, times.shape) for member in flat]
        if self.readings is not None:
            self.readings.watch(members, theta.detach(), steps, theta)
        return members


@dataclass(frozen=True)
class SampleEvaluator:
    layout: Layout
    direction: Tensor
    start: Tensor
    eps: float
    """These three are as in `BatchedTimeline`."""
    last: State
    """Each sample's last members, and its last signed time."""
    last_times: list[Tensor]
    """The tensors of the `Solution` that stand for those times."""
    dense: SampleDense | None

    def __call__(self, t: Any) -> Any:
        *members, end = self.last
        if any(t is time for time in self.last_times):
            return self.layout.present([member.clone() for member in members])
        if self.dense is None:
            raise OptionError(
                "Solution.evaluate needs a solve with dense_output=True, unless it is given the "
                "solution's own event_t."
            )
        reader = SampleTimeReader(end.shape, self.layout.device)
        times = self.direction * reader.many("t", t)
        nearest = times.detach().clamp(self.start, end.detach())
        eps = max(reader.eps, self.eps, 4 * torch.finfo(self.layout.time_dtype).eps)
        is_outside = (times - nearest).abs() > eps * nearest.abs()
        reader.refuse(
            is_outside.any(0), "t", t, "between t0 and the time at which the solve stopped"
        )
        reader.raise_faults()
        is_given = ~times.isnan()
        found = self.dense.at(torch.where(is_given, nearest + (times - times.detach()), self.start))
        found = select(is_given, found, [member.detach() for member in members])
        return self.layout.present([member[0] for member in found] if is_one_time(t) else found)
