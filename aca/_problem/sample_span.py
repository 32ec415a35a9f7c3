"""From the time options to a `BatchedTimeline`, by the rules that `span` has for floats."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import bad_value
from aca._problem.batched_timeline import BatchedTimeline, Extent
from aca._problem.options import Options
from aca._problem.sample_times import SampleTimeReader
from aca._problem.span import NEEDS_END, NEEDS_START, check_resolution, is_far_from_zero
from aca._problem.state import Layout
from aca._torch.transforms import transforms_active
from aca.solvers.samples import pick

_UNKNOWN = Extent(0.0, 0.0, math.inf, 1)


class _Span(NamedTuple):
    """Signed times, without their graphs."""

    start: Tensor
    end: Tensor
    eps: float

    def rounding(self, t: Tensor) -> Tensor:
        """How far from `t` a time may be and still count as `t`, as in `times.is_near`."""
        length = self.end - self.start
        most = torch.where(length == 0, math.inf, 0.01 * length.abs())
        return torch.minimum(self.eps * t.abs(), most).nan_to_num(0, 0)

    def snapped(self, times: Tensor) -> Tensor:
        """A time within rounding of an end is that end."""
        for edge in (self.start, self.end):
            times = torch.where((times - edge).abs() <= self.rounding(edge), edge, times)
        return times


def build_batched_timeline(
    options: Options, layout: Layout, *, adaptive: bool
) -> tuple[BatchedTimeline, Tensor | None]:
    """The schedule, and the size of the first step if it is adaptive and the user gave one."""
    reader = SampleTimeReader(layout.shapes[0][: int(options.per_sample)], layout.device)
    grid, outputs = (_read_in_order(reader, options, name) for name in ("grid", "t_eval"))
    jumps, landings = (
        None if value is None else reader.many(name, value)
        for name, value in (("jump_t", options.jump_t), ("step_t", options.step_t))
    )
    h = None if options.h is None else reader.one("h", options.h).abs()
    start, end = _read_ends(reader, options, grid, outputs)
    last = end if outputs is None else _last(outputs, start)
    backwards = (end < start) | ((end == start) & (last < start))
    direction = 1 - 2 * backwards.to(start.dtype)
    start, end = direction * start, direction * end
    grid, outputs, jumps, landings = (
        None if table is None or not len(table) else direction * table
        for table in (grid, outputs, jumps, landings)
    )
    span, values = _Span(start.detach(), end.detach(), reader.eps), None
    if outputs is not None:
        values, end = _fit_outputs(reader, options, outputs, span, end)
        span = span._replace(end=end.detach())
        if options.on_jump is not None and jumps is not None:
            end = end + _past_last_jump(values, jumps.detach(), span)
            span = span._replace(end=end.detach())
    if grid is not None:
        allowed = "strictly increasing or strictly decreasing times"
        reader.refuse((grid[1:] <= grid[:-1]).any(0), "grid", options.grid, allowed)
    stops, shifts, resets = _merge_stops(span, end, jumps, [landings, grid], options)
    last_stop = (stops < span.end).sum(0)
    keys = values
    if values is not None and resets is not None:
        values, keys = _order_around_resets(values, stops, resets, span)
    spacing = None if adaptive or h is None else h
    if h is not None:
        _check_step(reader, options, h.detach(), span, adaptive)
    is_exporting = torch.compiler.is_exporting()
    extent = (
        _UNKNOWN
        if is_exporting
        else _check(reader, options, layout, direction, span, spacing, last_stop)
    )
    tables = [start[None], (start if spacing is None else spacing)[None], shifts]
    tables += [] if outputs is None else [outputs]
    has_grad = transforms_active() or any(table.requires_grad for table in tables)
    timeline = BatchedTimeline(
        direction=direction,
        start=span.start,
        spacing=None if spacing is None else spacing.detach(),
        stops=stops,
        last_stop=last_stop,
        resets=resets,
        jumps=None if jumps is None else _as_keys(_padded(span.snapped(jumps.detach())).sort(0)[0]),
        outputs=values,
        output_keys=None if keys is None else _as_keys(keys),
        shift=_shift(torch.cat(tables)) if has_grad and not is_exporting else None,
        eps=reader.eps,
        time_dtype=layout.time_dtype,
        extent=extent,
        is_invalid=reader.faulty() if is_exporting else None,
    )
    return timeline, h.detach() if adaptive and h is not None else None


def _read_in_order(reader: SampleTimeReader, options: Options, name: str) -> Tensor | None:
    if (value := getattr(options, name)) is None:
        return None
    times = reader.many(name, value)
    if not len(times):
        raise bad_value(name, value, "at least one time")
    is_missing = times.isnan()
    allowed = "padded with NaN only after a sample's last time"
    reader.refuse((is_missing[:-1] & ~is_missing[1:]).any(0), name, value, allowed)
    return times


def _read_ends(
    reader: SampleTimeReader, options: Options, grid: Tensor | None, outputs: Tensor | None
) -> tuple[Tensor, Tensor]:
    may_not_end = options.event is not None and (options.on_event is None or options.max_events)
    t0 = reader.one("t0", 0.0 if options.t0 is None else options.t0)
    t1 = reader.one("t1", 1.0 if options.t1 is None else options.t1, finite=not may_not_end)
    if grid is None:
        if options.t0 is None and outputs is not None:
            reader.refuse(is_far_from_zero(outputs[0], _last(outputs, t0)), "t0", None, NEEDS_START)
        if options.t0 is not None and options.t1 is None and outputs is None:
            reader.refuse(t0 >= 1, "t1", None, NEEDS_END)
        return t0, _last(outputs, t0) if options.t1 is None and outputs is not None else t1
    reader.refuse(grid[0].isnan(), "grid", options.grid, "at least one time")
    ends = [grid[0], _last(grid, t0)]
    span = _Span(ends[0].detach(), ends[1].detach(), reader.eps)
    for i, (name, given) in enumerate((("t0", t0), ("t1", t1))):
        if (value := getattr(options, name)) is not None:
            is_off = (given - ends[i]).abs() > span.rounding(ends[i].detach())
            reader.refuse(is_off, name, value, "left out, or equal to that end of grid")
            ends[i] = ends[i].detach() + _shift(given) if given.requires_grad else ends[i]
    return ends[0], ends[1]


def _last(times: Tensor, default: Tensor) -> Tensor:
    count = (~times.isnan()).sum(0)
    return torch.where(count > 0, pick(times, (count - 1).clamp(min=0)), default)


def _fit_outputs(
    reader: SampleTimeReader, options: Options, outputs: Tensor, span: _Span, end: Tensor
) -> tuple[Tensor, Tensor]:
    """Check the output times against the span, and move its end out to the last of them."""
    values = outputs.detach()
    is_outside = (values < span.start) | (values > span.end)  # as a float32 time may just be
    values = torch.where(is_outside, span.snapped(values), values)
    earlier = torch.cat([span.start[None], values[:-1]])
    allowed = "in order from t0 on, with NaN for any padding"
    reader.refuse((values < earlier).any(0), "t_eval", options.t_eval, allowed)
    is_beyond = _last(values, span.start) > span.end
    if options.grid is not None:
        reader.refuse(is_beyond, "t_eval", options.t_eval, "within grid")
    return _padded(values), torch.where(is_beyond, _last(outputs, span.start), end)


def _past_last_jump(outputs: Tensor, jumps: Tensor, span: _Span) -> Tensor:
    """A repeated output at a jump asks for the state after it. At the end, go on a little."""
    outputs_at_end, jumps_at_end = ((span.snapped(x) == span.end).sum(0) for x in (outputs, jumps))
    beyond = 8 * span.eps * span.end.abs().clamp(min=1)
    return torch.where((outputs_at_end > 1) & (jumps_at_end > 0), beyond, 0.0)


def _merge_stops(
    span: _Span, end: Tensor, jumps: Tensor | None, others: list[Tensor | None], options: Options
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The stops in order, the same times with their graphs, and `BatchedTimeline.resets`."""
    resets = [jumps] if jumps is not None and options.on_jump is not None else []
    plain = [table for table in ([] if resets else [jumps]) + others if table is not None]
    if not (resets or plain):
        return span.end[None], end[None], None
    # Of equal times the first is kept, so that should be one that has a gradient.
    given = torch.cat([*resets, *sorted(plain, key=lambda table: not table.requires_grad)])
    row = torch.arange(len(given), device=given.device).reshape(-1, *[1] * end.dim())
    index = torch.where(row < sum(map(len, resets)), row, -1).expand(given.shape)
    values = span.snapped(given.detach())
    is_passed = (values < span.end) & (
        (values > span.start) | ((values == span.start) & (index >= 0))
    )
    values, order = _stable_sort(torch.where(is_passed, values, math.inf))
    repeats = values == torch.cat([torch.full_like(values[:1], math.nan), values[:-1]])
    values = torch.where(repeats & (index.gather(0, order) < 0), math.inf, values)
    # The end goes first, so that it comes before the padding even if it is infinite.
    stops, final = _stable_sort(torch.cat([span.end[None], values]))
    with_graphs = torch.cat([end[None], given.gather(0, order)]).gather(0, final)
    indices = torch.cat([torch.full_like(index[:1], -1), index.gather(0, order)]).gather(0, final)
    return stops, with_graphs, torch.where(stops < span.end, indices, -1) if resets else None


def _stable_sort(table: Tensor) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_exporting():
        return table.sort(dim=0, stable=True)
    # ONNX has no stable sort. The ranks all differ, so any sort will do for them.
    row = torch.arange(len(table), device=table.device).reshape(-1, *[1] * (table.dim() - 1))
    precedes = (table < table[:, None]) | ((table == table[:, None]) & (row < row[:, None]))
    order = precedes.sum(1).sort(0)[1]
    return table.gather(0, order), order


def _order_around_resets(
    outputs: Tensor, stops: Tensor, resets: Tensor, span: _Span
) -> tuple[Tensor, Tensor]:
    """An output at a reset's time reads the state before it, and its repeats the state after it.

    Returns the outputs, those within rounding of a reset moved onto it, and their keys.
    """
    times = _as_keys(torch.where(resets >= 0, stops, math.inf).sort(0)[0])
    rounding = span.rounding(outputs)
    following = torch.searchsorted(times, _as_keys(outputs - rounding))
    nearest = times.gather(-1, following.clamp(max=len(stops) - 1)).movedim(-1, 0)
    is_at_reset = (nearest - outputs).abs() <= rounding
    outputs = torch.where(is_at_reset, nearest, outputs)
    repeats = outputs == torch.cat([torch.full_like(outputs[:1], math.nan), outputs[:-1]])
    just_after = torch.nextafter(outputs, torch.full_like(outputs, math.inf))
    return outputs, torch.where(is_at_reset & repeats, just_after, outputs)


def _check_step(
    reader: SampleTimeReader, options: Options, h: Tensor, span: _Span, adaptive: bool
) -> None:
    reader.refuse(h == 0, "h", options.h, "a finite number other than 0")
    if not adaptive:
        farthest = torch.maximum(span.start.abs(), span.end.abs().nan_to_num(0, 0))
        is_lost = h < 2 * torch.finfo(h.dtype).eps * farthest
        reader.refuse(is_lost, "h", options.h, "large enough to move the time")


def _check(
    reader: SampleTimeReader,
    options: Options,
    layout: Layout,
    direction: Tensor,
    span: _Span,
    spacing: Tensor | None,
    last_stop: Tensor,
) -> Extent:
    """Raise for the faults found so far. This is the one time that the host reads the times."""
    step = torch.full_like(direction, math.inf) if spacing is None else spacing
    starts, ends, steps, stops = reader.raise_faults(
        direction * span.start, direction * span.end, step, last_stop + 1
    )
    if not starts.size:
        return _UNKNOWN
    far = np.abs([starts, np.nan_to_num(ends, posinf=0, neginf=0)]).max(0).argmax()
    check_resolution(options, float(starts[far]), float(ends[far]), layout, False)
    busiest = (np.abs(ends - starts) / (1 if spacing is None else steps)).argmax()
    start, end, h = (float(row[busiest]) for row in (starts, ends, steps))
    return Extent(start, end, h, int(stops.max()))


def _shift(times: Tensor) -> Tensor:
    finite = torch.where(times.isfinite(), times, 0.0)
    return finite - finite.detach()


def _padded(times: Tensor) -> Tensor:
    return torch.where(times.isnan(), math.inf, times)


def _as_keys(table: Tensor) -> Tensor:
    return table.movedim(0, -1).contiguous()
