"""The times of a solve as floats. A time becomes a tensor only for its gradient."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._field.state import Layout
from aca._options import Options
from aca._problem.span import Extent, Knots, read_span
from aca._problem.time_reader import TimeTable
from aca._problem.time_reader_readers import HostReader
from aca._problem.time_reader_times import CONSTANT, precise_dtype
from aca.solvers.algebra_combine import Scalar
from aca.solvers.control_controllers import uniform_grid
from aca.solvers.stepper import Interval
from aca.solvers.transfer import take_rows, upload


class GivenTime(NamedTuple):
    """A time that the user gave."""

    value: float
    source: int = CONSTANT
    """Its index in `TimeReader.shift()`."""


@dataclass(frozen=True)
class ScalarTimeline:
    """Where a solve starts and ends, and every time between that the user has named.

    Its times are true ones, and not signed. `time_reader` explains `shift` and the sources.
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
    extent: Extent
    perturbs: bool = False
    """Whether every step time counts as a jump, so that no step sees its own ends."""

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

    @property
    def has_jumps(self) -> bool:
        return self.perturbs or bool(self.jumps)

    def jumps_at(self, t: float) -> bool:
        return self.perturbs or t in self.jumps

    def interval(self, t0: float, t1: float) -> Interval:
        if self.shift is None and not self.has_jumps:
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

    def given_with_grad(self, times: list[GivenTime]) -> Tensor | np.ndarray:
        values = [time.value for time in times]
        sources = [time.source for time in times]
        if self.shift is None or not any(sources):
            return np.array(values)
        return upload(values, self.shift.dtype, self.shift.device) + take_rows(self.shift, sources)

    def tensor_of(self, times: list[GivenTime], device: torch.device) -> Tensor:
        return upload(self.given_with_grad(times), precise_dtype(device), device)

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


def build_scalar_timeline(
    options: Options, layout: Layout, *, adaptive: bool, knots: Sequence[Knots] = ()
) -> ScalarTimeline:
    reader = HostReader(layout.device)
    span = read_span(reader, options, layout, adaptive=adaptive, knots=knots)

    def given(times: TimeTable) -> list[GivenTime]:
        values = np.ravel(span.direction * times.values).tolist()
        return list(map(GivenTime, values, np.ravel(times.sources).tolist()))

    (start,), stops = given(span.start), given(span.stops)[: span.last_stop + 1]
    jumps = [] if span.jumps is None else (span.direction * span.jumps).tolist()
    low, high = sorted((start.value, stops[-1].value))
    return ScalarTimeline(
        start=start.value,
        stops=[stop.value for stop in stops],
        sources=dict([*stops, start]),
        end_source=stops[-1].source,
        outputs=None if span.outputs is None else given(span.outputs),
        spacing=span.spacing and GivenTime(float(span.spacing.values), int(span.spacing.sources)),
        jumps=frozenset(t for t in jumps if low <= t <= high),
        shift=reader.shift(),
        eps=reader.eps,
        time_dtype=layout.time_dtype,
        extent=span.extent,
    )


def time_tensor(times: Sequence[Scalar], device: torch.device) -> Tensor:
    dtype = precise_dtype(device)
    if not any(isinstance(t, Tensor) for t in times):
        return upload(times, dtype, device)
    return torch.stack([upload(t, dtype, device) for t in times])
