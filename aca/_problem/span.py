"""The rules for the time options: where a solve starts and ends, and what lies between.

They are written once, for the arrays of either `TimeReader`. One trajectory is a batch without a
batch axis. Each sample's times are signed: multiplied by its direction, so that they increase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import bad_value
from aca._field.state import Layout
from aca._options import Options
from aca._problem.span_ends import Ends, last_time, read_ends, where_times
from aca._problem.span_stops import merge_stops
from aca._problem.time_reader import TimeReader, TimeTable
from aca._problem.time_reader_times import as_float


class Extent(NamedTuple):
    """What Python knows of a solve's true times: those of the sample that has the most to do."""

    start: float
    end: float
    spacing: float
    """inf if there is no uniform grid."""
    stops: int


class Knots(NamedTuple):
    """The times of a signal that steps must land on."""

    times: Tensor
    are_jumps: bool


class Span(NamedTuple):
    """The checked, signed times of a solve. A table has inf after a sample's last time."""

    direction: Any
    start: TimeTable
    stops: TimeTable
    """The times that steps must land on, in order. Only those of resets may repeat."""
    last_stop: Any
    """The row of `stops` that holds the end."""
    resets: Any
    """For each stop, the index in `jump_t` that `on_jump` gets there, or `NO_RESET`. Or None."""
    jumps: Any
    """The times at which the field is discontinuous, in any order. Or None."""
    outputs: TimeTable | None
    is_at_infinity: Any
    """Which of the outputs are the steady state, and so no padding. Or None."""
    spacing: TimeTable | None
    """The step of a uniform grid."""
    extent: Extent


@np.errstate(all="ignore")
def read_span(
    reader: TimeReader, options: Options, layout: Layout, *, adaptive: bool, knots: Sequence[Knots]
) -> Span:
    xp = reader.xp
    grid, outputs = (_read_in_order(reader, options, name) for name in ("grid", "t_eval"))
    start, end = read_ends(reader, options, grid, outputs)
    landings, jumps = (
        None if value is None else reader.many(name, value)
        for name, value in (("step_t", options.step_t), ("jump_t", options.jump_t))
    )
    spacing = None if adaptive or options.h is None else read_step(reader, options)

    last = (end if outputs is None else last_time(reader, outputs, start)).values
    is_backwards = xp.where(end.values == start.values, last, end.values) < start.values
    direction = xp.where(is_backwards, -1.0, xp.ones_like(start.values))
    start, end = (x._replace(values=direction * x.values) for x in (start, end))
    grid, outputs, jumps, landings = (
        None if x is None or not len(x.values) else x._replace(values=direction * x.values)
        for x in (grid, outputs, jumps, landings)
    )
    if grid is not None:
        allowed = "strictly increasing or strictly decreasing times"
        reader.refuse((grid.values[1:] <= grid.values[:-1]).any(0), "grid", options.grid, allowed)
    is_at_infinity = None if outputs is None else outputs.values == math.inf
    if outputs is not None:
        outputs, end = _fit_outputs(reader, options, outputs, direction, start, end)
        if options.on_jump is not None and jumps is not None:
            end = _past_last_jump(reader, outputs, jumps, start, end)
    ends = Ends(start.values, end.values, reader)
    jumps, landings = (x and x._replace(values=ends.snapped(x.values)) for x in (jumps, landings))

    resets = jumps if options.on_jump is not None else None
    others = [x for x in (None if resets else jumps, landings, grid) if x is not None]
    jump_times = [] if jumps is None else [jumps.values]
    for times, are_jumps in knots:
        values, sources = reader.constants(times)
        others.append(TimeTable(ends.snapped(direction * values), sources))
        jump_times += [others[-1].values] if are_jumps else []
    stops, indices = merge_stops(reader, start, end, resets, others)
    last_stop = (stops.values < end.values).sum(0)
    extent = _check_extent(options, layout, direction, ends, spacing, last_stop)
    all_jumps = _padded(reader, xp.concatenate(jump_times)) if jump_times else None
    return Span(
        direction,
        start,
        stops,
        last_stop,
        indices,
        all_jumps,
        outputs,
        is_at_infinity,
        spacing,
        extent,
    )


def read_step(reader: TimeReader, options: Options) -> TimeTable:
    h = reader.one("h", options.h, absolute=True)
    reader.refuse(h.values == 0, "h", options.h, "a finite number other than 0")
    return h


def _read_in_order(reader: TimeReader, options: Options, name: str) -> TimeTable | None:
    if (value := getattr(options, name)) is None:
        return None
    times = reader.many(name, value, finite=name == "grid")
    if not len(times.values):
        raise bad_value(name, value, "at least one time")
    is_missing = reader.xp.isnan(times.values)
    allowed = "padded with NaN only after a sample's last time"
    reader.refuse((is_missing[:-1] & ~is_missing[1:]).any(0), name, value, allowed)
    return times


def _fit_outputs(
    reader: TimeReader,
    options: Options,
    outputs: TimeTable,
    direction: Any,
    start: TimeTable,
    end: TimeTable,
) -> tuple[TimeTable, TimeTable]:
    """Check the output times against the span, and move its end out to the last of them."""
    xp, values = reader.xp, outputs.values
    is_outside = (values < start.values) | (values > end.values)  # as a float32 time may just be
    values = xp.where(is_outside, Ends(start.values, end.values, reader).snapped(values), values)
    earlier = xp.concatenate([start.values[None], values[:-1]])
    t0 = 0 if options.t0 is None and options.grid is None else options.t0
    since = f"t0={t0}" if isinstance(t0, int | float) else "t0"
    for way, sign in (("increasing", 1), ("decreasing", -1)):
        is_bad = (values < earlier).any(0) & (direction == sign)
        reader.refuse(is_bad, "t_eval", options.t_eval, f"{way} times from {since} on")
    last = last_time(reader, outputs._replace(values=values), start)
    is_beyond = last.values > end.values
    if options.grid is not None:
        reader.refuse(is_beyond, "t_eval", options.t_eval, "within grid")
    return outputs._replace(values=_padded(reader, values)), where_times(
        reader, is_beyond, last, end
    )


def _past_last_jump(
    reader: TimeReader, outputs: TimeTable, jumps: TimeTable, start: TimeTable, end: TimeTable
) -> TimeTable:
    """A repeated output at a jump asks for the state after it. At the end, go on a little."""
    ends = Ends(start.values, end.values, reader)
    outputs_there, jumps_there = (
        (ends.snapped(x.values) == ends.end).sum(0) for x in (outputs, jumps)
    )
    beyond = ends.end + 8 * reader.eps * abs(ends.end).clip(min=1)
    goes_on = (outputs_there > 1) & (jumps_there > 0)
    return end._replace(values=reader.xp.where(goes_on, beyond, ends.end))


def _check_extent(
    options: Options,
    layout: Layout,
    direction: Any,
    ends: Ends,
    spacing: TimeTable | None,
    last_stop: Any,
) -> Extent:
    """Raise for the faults found so far. This is the one time that the host reads the times."""
    reader, unknown = ends.reader, Extent(0.0, 0.0, math.inf, 1)
    xp = reader.xp
    farthest = xp.maximum(abs(ends.start), xp.where(xp.isinf(ends.end), 0.0, abs(ends.end)))
    step = xp.full_like(direction, math.inf) if spacing is None else spacing.values
    if spacing is not None:
        is_lost = step < 2 * xp.finfo(step.dtype).eps * farthest
        reader.refuse(is_lost, "h", options.h, "large enough to move the time")
    if xp is torch and torch.compiler.is_exporting():
        return unknown
    starts, stops, steps, counts, sizes = reader.to_host(
        direction * ends.start, direction * ends.end, step, last_stop + 1, farthest
    )
    if not starts.size:
        return unknown
    far = sizes.argmax()
    for name, t in (("t0", starts[far]), ("t1", np.nan_to_num(stops[far], posinf=0, neginf=0))):
        if abs(t) > torch.finfo(layout.time_dtype).max:
            allowed = f"within the range of {layout.time_dtype}, as func sees t so"
            raise bad_value(name, float(t), allowed)
    if as_float(options.max_step) < 2 * math.ulp(sizes[far]):
        allowed = f"large enough to move a time of {sizes[far]:g}"
        raise bad_value("max_step", options.max_step, allowed)
    busiest = (np.abs(stops - starts) / (1 if spacing is None else steps)).argmax()
    start, end, h = (float(row[busiest]) for row in (starts, stops, steps))
    return Extent(start, end, h, int(counts.max()))


def _padded(reader: TimeReader, times: Any) -> Any:
    return reader.xp.where(reader.xp.isnan(times), math.inf, times)
