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
from aca._options import Options, stepper_for
from aca._problem.time_reader import CONSTANT, TimeReader, TimeTable
from aca.solvers.algebra import as_float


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


# Where a solve starts and ends, for the arrays of either `TimeReader`.


def read_ends(
    reader: TimeReader, options: Options, grid: TimeTable | None, outputs: TimeTable | None
) -> tuple[TimeTable, TimeTable]:
    may_not_end = options.event is not None and (options.on_event is None or options.max_events)
    t0 = reader.one("t0", 0.0 if options.t0 is None else options.t0)
    t1 = reader.one("t1", 1.0 if options.t1 is None else options.t1, finite=False)
    if not may_not_end:
        _refuse_infinity(reader, options, "t1", reader.xp.isinf(t1.values))
    if outputs is not None:
        _refuse_infinity(reader, options, "t_eval", reader.xp.isinf(outputs.values).any(0))
    if grid is not None:
        return _ends_of_grid(reader, options, grid, t0, t1)
    if outputs is None:
        if options.t0 is not None and options.t1 is None:
            allowed = "given, since the default end of 1 is not after t0"
            reader.refuse(t0.values >= 1, "t1", None, allowed)
        return t0, t1
    last = last_time(reader, outputs, t0)
    if options.t0 is None:
        # Times that look like dates cannot be meant to follow the default start.
        first, length = abs(outputs.values[0]), abs(last.values - outputs.values[0])
        allowed = "given, since t_eval lies far from the default start of 0"
        is_far = (length > 0) & (first > 100) & (first > 10 * length)
        reader.refuse(is_far, "t0", None, f"{allowed} (pass t0=t_eval[0], or t0=0)")
    return t0, last if options.t1 is None else t1


def _refuse_infinity(reader: TimeReader, options: Options, name: str, is_infinite: Any) -> None:
    if options.event is not None:
        reader.refuse(is_infinite, name, getattr(options, name), "finite")
    elif stepper_for(options.method).damping is None:
        allowed = "finite, unless method='rodas5p' is to find the steady state"
        reader.refuse(is_infinite, name, getattr(options, name), allowed)


def _ends_of_grid(
    reader: TimeReader, options: Options, grid: TimeTable, t0: TimeTable, t1: TimeTable
) -> tuple[TimeTable, TimeTable]:
    """If `t0` or `t1` is given too, it must agree with the grid, and it takes the gradient."""
    first, last = TimeTable(*(x[0] for x in grid)), last_time(reader, grid, t0)
    reader.refuse(reader.xp.isnan(first.values), "grid", options.grid, "at least one time")
    ends = Ends(first.values, last.values, reader)

    def agreed(name: str, given: TimeTable, own: TimeTable) -> TimeTable:
        if (value := getattr(options, name)) is None:
            return own
        is_off = abs(given.values - own.values) > ends.rounding(own.values)
        reader.refuse(is_off, name, value, "left out, or equal to that end of grid")
        sources = reader.xp.where(given.sources == CONSTANT, own.sources, given.sources)
        return own._replace(sources=sources)

    return agreed("t0", t0, first), agreed("t1", t1, last)


def last_time(reader: TimeReader, times: TimeTable, default: TimeTable) -> TimeTable:
    count = (~reader.xp.isnan(times.values)).sum(0)
    row = reader.xp.where(count > 0, count - 1, 0)[None]
    return where_times(
        reader, count > 0, TimeTable(*(reader.take(x, row)[0] for x in times)), default
    )


def where_times(reader: TimeReader, mask: Any, chosen: TimeTable, other: TimeTable) -> TimeTable:
    return TimeTable(*(reader.xp.where(mask, a, b) for a, b in zip(chosen, other, strict=True)))


class Ends(NamedTuple):
    """The start and the end, for telling which times are within rounding of another."""

    start: Any
    end: Any
    reader: TimeReader

    def rounding(self, t: Any) -> Any:
        """How far from `t` a time may be and still count as `t`. That is little beside the span."""
        xp, length = self.reader.xp, abs(self.end - self.start)
        rounding = self.reader.eps * abs(t)
        rounding = xp.where(length == 0, rounding, xp.minimum(rounding, 0.01 * length))
        return xp.where(rounding < math.inf, rounding, 0.0)

    def snapped(self, times: Any) -> Any:
        """A time within rounding of an end is that end."""
        for edge in (self.start, self.end):
            times = self.reader.xp.where(abs(times - edge) <= self.rounding(edge), edge, times)
        return times


# Merging the times that steps must land on into one table.

NO_RESET = -1


def merge_stops(
    reader: TimeReader,
    start: TimeTable,
    end: TimeTable,
    resets: TimeTable | None,
    others: list[TimeTable],
) -> tuple[TimeTable, Any]:
    """`Span.stops` and `Span.resets`."""
    xp, last = reader.xp, TimeTable(*(x[None] for x in end))
    if not (tables := [resets, *others] if resets else others):
        return last, None
    values, sources = (xp.concatenate(parts) for parts in zip(*tables, strict=True))
    row = reader.row_numbers(values)
    index = xp.where(row < (len(resets.values) if resets else 0), row, NO_RESET)

    def sorted_by(key: Any, *columns: Any) -> list[Any]:
        order = reader.sorting_order(key)
        return [reader.take(x, order) for x in columns]

    if reader.has_gradients:  # of equal times the first is kept, and that should have a gradient
        is_dispensable = xp.where((index == NO_RESET) & (sources == CONSTANT), 1, 0)
        values, sources, index = sorted_by(is_dispensable, values, sources, index)
    is_after_start = (values > start.values) | ((values == start.values) & (index != NO_RESET))
    values = xp.where(is_after_start & (values < end.values), values, math.inf)
    values, sources, index = sorted_by(values, values, sources, index)
    values = xp.where(repeats(reader, values) & (index == NO_RESET), math.inf, values)

    # The end goes first, so that it comes before the padding even if it is infinite.
    pairs = zip((*last, xp.full_like(index[:1], NO_RESET)), (values, sources, index), strict=True)
    values, sources, index = (xp.concatenate(pair) for pair in pairs)
    values, sources, index = sorted_by(values, values, sources, index)
    index = xp.where(values < end.values, index, NO_RESET) if resets else None
    return TimeTable(values, sources), index


def repeats(reader: TimeReader, values: Any) -> Any:
    """Which times equal the one before."""
    xp = reader.xp
    return values == xp.concatenate([xp.full_like(values[:1], math.nan), values[:-1]])
