"""The times of a solve. Control runs on floats; a time becomes a tensor only for its gradient."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aca._problem.times import CONSTANT, GivenTime
from aca.solvers.combine import Scalar
from aca.solvers.controllers import uniform_grid
from aca.solvers.stepper import Interval
from aca.solvers.transfer import take_rows, upload


@dataclass(frozen=True)
class ScalarTimeline:
    """Where a solve starts and ends, and every time between that the user has named.

    The times that require grad are gathered into `shift`, a tensor of zeros that carries their
    graph. Such a time is its float plus its entry in `shift`, whose index is called its source.
    """

    start: float
    stops: list[float]
    """The times after `start` that steps must land on, in order. The last is the end."""
    sources: dict[float, int]
    """The source of the start and of each stop."""
    end_source: int
    """The source of the end. If the end equals the start, `sources` holds only the start's."""
    outputs: list[GivenTime] | None
    """The output times."""
    spacing: GivenTime | None
    """The magnitude of the step of a uniform grid."""
    jumps: frozenset[float]
    shift: Tensor | None
    """None if no time requires grad."""
    eps: float
    """The precision of the coarsest time that the user gave."""
    time_dtype: torch.dtype

    @property
    def end(self) -> float:
        return self.stops[-1]

    @property
    def direction(self) -> float:
        return math.copysign(1.0, self.end - self.start)

    def fixed_steps(self) -> Iterator[float]:
        """The end of each step of a solve without error control."""
        if self.spacing is None:
            return iter(self.stops)
        return uniform_grid(self.start, self.direction * self.spacing.value, self.stops, self.eps)

    def jumps_at(self, t: float) -> bool:
        return t in self.jumps

    def interval(self, t0: float, t1: float) -> Interval:
        if self.shift is None and not self.jumps:
            return Interval(t0, t1 - t0, t0, t1)
        start, end = self.with_grad(t0), self.with_grad(t1)
        first, last = start + self._nudge(t0, 1), end + self._nudge(t1, -1)
        return Interval(start, end - start, first, last)

    def first_time(self) -> Scalar:
        """The time that the field sees first."""
        return self.with_grad(self.start) + self._nudge(self.start, 1)

    def with_grad(self, t: float) -> Scalar:
        """A step time, as a tensor if it depends on a differentiable time."""
        time: Scalar = t
        if self.shift is not None:
            for source, weight in self._dependence(t):
                time = time + weight * self.shift[source]
        return time

    def moments_with_grad(self, moments: list[GivenTime]) -> Tensor | np.ndarray:
        values = [moment.value for moment in moments]
        sources = [moment.source for moment in moments]
        if self.shift is None or not any(sources):
            return np.array(values)
        return upload(values, self.shift.dtype, self.shift.device) + take_rows(self.shift, sources)

    def outputs_until(self, t: float) -> int:
        """How many output times come no later than `t`."""
        direction = self.direction
        return bisect.bisect(self.outputs or (), direction * t, key=lambda s: direction * s.value)

    def coincides(self, output: GivenTime, t: float) -> bool:
        """Whether an output time is the step time `t`, in its gradient as well as its value."""
        if output.value != t:
            return False
        own = [(output.source, 1.0)] if output.source != CONSTANT else []
        return self._dependence(t) == own

    def _dependence(self, t: float) -> list[tuple[int, float]]:
        """The derivatives of a step time with respect to the entries of `shift`."""
        if t in self.sources:
            terms = [(self.sources[t], 1.0)]
        elif self.spacing is not None:
            steps = round((t - self.start) / self.spacing.value)
            terms = [(self.sources[self.start], 1.0), (self.spacing.source, float(steps))]
        else:
            return []
        return [term for term in terms if term[0] != CONSTANT]

    def _nudge(self, t: float, side: int) -> float:
        """The offset that puts the field's time, in its own dtype, on one side of a jump."""
        if not self.jumps_at(t):
            return 0.0
        kind = np.float64 if self.time_dtype == torch.float64 else np.float32
        return float(np.nextafter(kind(t), kind(side * self.direction * math.inf))) - t
