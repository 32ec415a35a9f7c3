"""The checked times of a solve: as floats for the scalar loop, as tensors for the batched one."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._field.state import Layout, precise_dtype
from aca._options import Options
from aca._problem.span import NO_RESET, Ends, Extent, Knots, Span, read_span, read_step, repeats
from aca._problem.time_reader import CONSTANT, DeviceReader, HostReader, TimeReader, TimeTable
from aca._torch.transforms import grad_mode, vmap_active
from aca.solvers.algebra import Scalar, pick
from aca.solvers.control import uniform_grid
from aca.solvers.stepper import Interval
from aca.solvers.transfer import take_rows, upload

NO_STOP = -1
"""In place of a row of `BatchedTimeline.stops`, for a step that ends elsewhere."""

# The rows of `BatchedTimeline.shift`.
_START = 0
_SPACING = 1
_FIRST_STOP = 2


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
        return math.copysign(1.0, self.stops[-1] - self.start)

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
        start = self.with_grad(t0)
        end = self.with_grad(t1)
        first = start + self._nudge_for_float(t0, 1)
        last = end + self._nudge_for_float(t1, -1)
        return Interval(start, end - start, first, last)

    def first_time(self) -> Scalar:
        """The time that the field sees first."""
        return self.with_grad(self.start) + self._nudge_for_float(self.start, 1)

    def with_grad(self, t: float) -> Scalar:
        """A step time, as a tensor if it depends on a differentiable time."""
        time: Scalar = t
        if self.shift is not None:
            for source, weight in self._dependence(t):
                time = time + weight * self.shift[source]
        return time

    def given_with_grad(self, times: list[GivenTime]) -> Tensor | np.ndarray:
        """The times as a vector, which is a tensor only if one of them is differentiable."""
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
        """The derivatives of a step time by the entries of `shift`, as (source, derivative)."""
        if t in self.sources:
            terms = [(self.sources[t], 1.0)]
        elif self.spacing is not None:
            steps = round((t - self.start) / self.spacing.value)
            terms = [(self.sources[self.start], 1.0), (self.spacing.source, float(steps))]
        else:
            return []
        return [term for term in terms if term[0] != CONSTANT]

    def _nudge_for_float(self, t: float, side: int) -> float:
        """The offset from `t` to the next time in the field's dtype, if `t` is a jump, or else 0.

        `side` is 1 for the time after the jump, and -1 for the one before it.
        """
        if not self.jumps_at(t):
            return 0.0
        kind = np.float64 if self.time_dtype == torch.float64 else np.float32
        beside = np.nextafter(kind(t), kind(side * self.direction * math.inf))
        return float(beside) - t


def build_scalar_timeline(
    options: Options, layout: Layout, *, adaptive: bool, knots: Sequence[Knots] = ()
) -> ScalarTimeline:
    reader = HostReader(layout.device)
    span = read_span(reader, options, layout, adaptive=adaptive, knots=knots)

    def given(times: TimeTable) -> list[GivenTime]:
        """From signed times to true ones."""
        values = np.ravel(span.direction * times.values).tolist()
        return list(map(GivenTime, values, np.ravel(times.sources).tolist()))

    (start,) = given(span.start)
    stops = given(span.stops)[: span.last_stop + 1]
    jumps: frozenset[float] = frozenset()
    if span.jumps is not None:
        low, high = sorted((start.value, stops[-1].value))
        jumps = frozenset(t for t in (span.direction * span.jumps).tolist() if low <= t <= high)
    spacing = None
    if span.spacing is not None:
        spacing = GivenTime(float(span.spacing.values), int(span.spacing.sources))
    return ScalarTimeline(
        start=start.value,
        stops=[stop.value for stop in stops],
        sources=dict([*stops, start]),
        end_source=stops[-1].source,
        outputs=None if span.outputs is None else given(span.outputs),
        spacing=spacing,
        jumps=jumps,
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


@dataclass(frozen=True)
class BatchedTimeline:
    """Where each sample starts and ends, and every time between that the user has named.

    Its times are signed: each is the true time multiplied by `direction`, and so they all increase.
    They have no graph. A time that requires grad is its value plus its entry in `shift`, a tensor
    of zeros. Tables have the time axis first, and inf after a sample's last time.
    """

    direction: Tensor
    start: Tensor
    spacing: Tensor | None
    """The step of a uniform grid."""
    stops: Tensor
    """The times that steps must land on, in order. Only those of resets may repeat."""
    last_stop: Tensor
    """The row of `stops` that holds the end."""
    resets: Tensor | None
    """For each stop, the index in `jump_t` that `on_jump` is called with there, or `NO_RESET`."""
    first_step: Tensor | None
    """The size of an adaptive solve's first step, if the user gave it."""
    jumps: Tensor | None
    """The times at which the field is discontinuous, in order along the last axis."""
    outputs: Tensor | None
    output_keys: Tensor | None
    """Along the last axis: the time that a step must reach to be read for each output."""
    is_at_infinity: Tensor | None
    """Which outputs are the steady state. In `outputs` they look like padding."""
    shift: Tensor | None
    """Its rows are for the start, the spacing, the stops and the outputs."""
    eps: float
    """The precision of the coarsest time that the user gave."""
    time_dtype: torch.dtype
    extent: Extent
    is_invalid: Tensor | None
    """Under `torch.export`, which cannot raise: the samples whose times break a rule."""
    has_sparse_gradient: bool = False
    """Whether a stop's gradient is sparse. A dense one costs each step as much as all the stops."""

    @property
    def batch_dims(self) -> int:
        return self.start.dim()

    @property
    def end(self) -> Tensor:
        return pick(self.stops, self.last_stop)

    def start_with_grad(self) -> Tensor:
        return self.start if self.shift is None else self.start + self.shift[_START]

    def first_time(self) -> Scalar:
        """The time that the field sees first."""
        start = self.start_with_grad()
        return self.interval(start, start).first

    def with_grad(self, t: Tensor, stop: Tensor) -> Tensor:
        """The end `t` of a step, with its gradient. `stop` is its row in `stops`, or `NO_STOP`."""
        if self.shift is None:
            return t
        of_grid: Tensor | float = 0.0
        if self.spacing is not None:
            steps = ((t - self.start) / self.spacing).round()
            of_grid = self.shift[_START] + steps * self.shift[_SPACING]
        rows = (stop + _FIRST_STOP)[None]
        of_stop = self.shift.gather(0, rows, sparse_grad=self.has_sparse_gradient)[0]
        return t + torch.where(stop == NO_STOP, of_grid, of_stop)

    def outputs_with_grad(self, index: tuple[Tensor, ...] | Tensor | EllipsisType = ...) -> Tensor:
        assert self.outputs is not None
        if self.shift is None:
            return self.outputs[index]
        first_output = _FIRST_STOP + len(self.stops)
        return self.outputs[index] + self.shift[first_output:][index]

    def outputs_until(self, t: Tensor) -> Tensor:
        """How many outputs have been read once a step has reached `t`."""
        assert self.output_keys is not None
        return _count_keys_until(self.output_keys, t)

    def jumps_at(self, t: Tensor) -> Tensor:
        assert self.jumps is not None
        latest = (_count_keys_until(self.jumps, t) - 1).clamp(min=0)
        return self.jumps.gather(-1, latest[..., None])[..., 0] == t

    def interval(self, t0: Tensor, t1: Tensor) -> Interval:
        """The step between two signed times, in true time."""
        start = self.direction * t0
        end = self.direction * t1
        h = end - start
        if self.jumps is None:
            return Interval(start, h, start, end)
        first = start + self._nudge_per_sample(t0, 1)
        last = end + self._nudge_per_sample(t1, -1)
        return Interval(start, h, first, last)

    def _nudge_per_sample(self, t: Tensor, side: int) -> Tensor:
        """As `ScalarTimeline._nudge_for_float`, but from signed times, and without a branch."""
        true_time = self.direction * t.detach()
        towards = (side * self.direction).to(self.time_dtype)
        rounded = true_time.to(self.time_dtype)
        if torch.compiler.is_exporting():  # ONNX has no nextafter, and only float32 constants
            gap = rounded.abs() * torch.finfo(self.time_dtype).eps
            beside = rounded + towards * gap.clamp(min=torch.finfo(torch.float32).tiny)
        else:
            beside = torch.nextafter(rounded, towards * math.inf)
        return torch.where(self.jumps_at(t.detach()), beside - true_time, 0.0)


def build_batched_timeline(
    options: Options, layout: Layout, *, adaptive: bool, knots: Sequence[Knots] = ()
) -> BatchedTimeline:
    reader = DeviceReader(layout.shapes[0][: int(options.per_sample)], layout.device)
    first_step = None
    if adaptive and options.h is not None:
        with grad_mode(False):  # where an adaptive step ends has no gradient
            first_step = read_step(reader, options).values
    span = read_span(reader, options, layout, adaptive=adaptive, knots=knots)
    outputs = None if span.outputs is None else span.outputs.values
    keys = outputs
    if outputs is not None and span.resets is not None:
        outputs, keys = _order_around_resets(reader, span, outputs)
    return BatchedTimeline(
        direction=span.direction,
        start=span.start.values,
        spacing=None if span.spacing is None else span.spacing.values,
        stops=span.stops.values,
        last_stop=span.last_stop,
        resets=span.resets,
        first_step=first_step,
        jumps=None if span.jumps is None else _as_keys(span.jumps.sort(0)[0]),
        outputs=outputs,
        output_keys=None if keys is None else _as_keys(keys),
        is_at_infinity=span.is_at_infinity,
        shift=_signed_shift(reader, span),
        eps=reader.eps,
        time_dtype=layout.time_dtype,
        extent=span.extent,
        is_invalid=reader.faulty_samples() if torch.compiler.is_exporting() else None,
    )


def _signed_shift(reader: TimeReader, span: Span) -> Tensor | None:
    """`BatchedTimeline.shift`. The spacing is a magnitude, so its row gets no sign."""
    shift = reader.shift()
    if shift is None:
        return None
    start = shift[span.start.sources[None]]
    # Without a grid the spacing's row is never read, and the start's fills its place.
    spacing = shift[(span.spacing or span.start).sources[None]]
    later = [span.direction * shift[span.stops.sources]]
    if span.outputs is not None:
        later.append(span.direction * shift[span.outputs.sources])
    return torch.cat([span.direction * start, spacing, *later])


def _order_around_resets(reader: TimeReader, span: Span, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """An output at a reset's time reads the state before it, and its repeats the state after it.

    Returns the outputs, those within rounding of a reset moved onto it, and their keys.
    """
    stops = span.stops.values
    assert span.resets is not None
    reset_times = _as_keys(torch.where(span.resets != NO_RESET, stops, math.inf).sort(0)[0])
    rounding = Ends(span.start.values, pick(stops, span.last_stop), reader).rounding(outputs)
    following = torch.searchsorted(reset_times, _as_keys(outputs - rounding))
    nearest = reset_times.gather(-1, following.clamp(max=len(stops) - 1)).movedim(-1, 0)
    is_at_reset = (nearest - outputs).abs() <= rounding
    outputs = torch.where(is_at_reset, nearest, outputs)
    just_after = torch.nextafter(outputs, torch.full_like(outputs, math.inf))
    return outputs, torch.where(is_at_reset & repeats(reader, outputs), just_after, outputs)


def _as_keys(table: Tensor) -> Tensor:
    """With the time axis last, as `searchsorted` needs it."""
    return table.movedim(0, -1).contiguous()


def _count_keys_until(keys: Tensor, t: Tensor) -> Tensor:
    """How many of each sample's keys, which are in order along the last axis, are at most `t`."""
    if torch.compiler.is_exporting() or vmap_active():  # ONNX has no search, and vmap's warns
        return (keys <= t[..., None]).sum(-1)
    return torch.searchsorted(keys, t[..., None], right=True)[..., 0]
