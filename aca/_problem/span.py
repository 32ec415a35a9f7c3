"""The rules for the time options: where a solve starts and ends, and what lies between.

They are written once, for the arrays of either `TimeReader`. One trajectory is a batch without a
batch axis. Each sample's times are signed: multiplied by its direction, so that they increase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._errors import bad_value
from aca._field.state import Layout
from aca._options import Options, stepper_for
from aca._problem.time_reader import CONSTANT, ReaderArray, TimeReader, TimeTable
from aca.solvers.algebra import as_float

NO_RESET = -1
"""In `Span.resets`, a stop at which `on_jump` is not called."""


class Extent(NamedTuple):
    """What Python knows of a solve's true times: those of the sample that has the most to do."""

    start: float
    end: float
    spacing: float
    """inf if there is no uniform grid."""
    stops: int
    """The most stops that any sample has, its end included."""


class Knots(NamedTuple):
    """The times of a signal that steps must land on."""

    times: Tensor
    are_jumps: bool


class Span(NamedTuple):
    """The checked, signed times of a solve. A table has inf after a sample's last time."""

    direction: ReaderArray
    """1 or -1."""
    start: TimeTable
    stops: TimeTable
    """The times that steps must land on, in order. Only those of resets may repeat."""
    last_stop: ReaderArray
    """The row of `stops` that holds the end."""
    resets: ReaderArray | None
    """For each stop, the index in `jump_t` that `on_jump` gets there, or `NO_RESET`."""
    jumps: ReaderArray | None
    """The times at which the field is discontinuous, in any order."""
    outputs: TimeTable | None
    is_at_infinity: ReaderArray | None
    """Which of the outputs are the steady state, and so no padding."""
    spacing: TimeTable | None
    """The step of a uniform grid."""
    extent: Extent


class Ends(NamedTuple):
    """The start and the end, for telling which times are within rounding of another."""

    start: ReaderArray
    end: ReaderArray
    reader: TimeReader

    def rounding(self, t: ReaderArray) -> ReaderArray:
        """How far from `t` a time may be and still count as `t`. It is at most 1% of the span."""
        xp = self.reader.xp
        length = abs(self.end - self.start)
        rounding = self.reader.eps * abs(t)
        rounding = xp.where(length == 0, rounding, xp.minimum(rounding, 0.01 * length))
        return xp.where(rounding < math.inf, rounding, 0.0)

    def snapped(self, times: ReaderArray) -> ReaderArray:
        """A time within rounding of an end is that end."""
        for edge in (self.start, self.end):
            times = self.reader.xp.where(abs(times - edge) <= self.rounding(edge), edge, times)
        return times


@np.errstate(all="ignore")
def read_span(
    reader: TimeReader, options: Options, layout: Layout, *, adaptive: bool, knots: Sequence[Knots]
) -> Span:
    """Read and check all the time options. The signals' `knots` become stops too."""
    xp = reader.xp
    grid = _read_in_order(reader, options, "grid")
    outputs = _read_in_order(reader, options, "t_eval")
    start, end = _read_ends(reader, options, grid, outputs)
    landings = _read_unordered(reader, "step_t", options.step_t)
    jumps = _read_unordered(reader, "jump_t", options.jump_t)
    spacing = None
    if not adaptive and options.h is not None:
        spacing = read_step(reader, options)

    # Sign the times. If the end equals the start, the outputs give the direction.
    last = end if outputs is None else _last_time(reader, outputs, start)
    is_backwards = xp.where(end.values == start.values, last.values, end.values) < start.values
    direction = xp.where(is_backwards, -1.0, xp.ones_like(start.values))
    start = _signed(start, direction)
    end = _signed(end, direction)
    if grid is not None:
        grid = _signed(grid, direction)
    if outputs is not None:
        outputs = _signed(outputs, direction)
    if jumps is not None:
        jumps = _signed(jumps, direction)
    if landings is not None:
        landings = _signed(landings, direction)

    # Check their order, and settle the end.
    if grid is not None:
        allowed = "strictly increasing or strictly decreasing times"
        reader.refuse((grid.values[1:] <= grid.values[:-1]).any(0), "grid", options.grid, allowed)
    is_at_infinity = None
    if outputs is not None:
        is_at_infinity = outputs.values == math.inf
        outputs, end = _fit_outputs(reader, options, outputs, direction, start, end)
        if options.on_jump is not None and jumps is not None:
            end = _past_last_jump(reader, outputs, jumps, start, end)
    ends = Ends(start.values, end.values, reader)

    # Gather the times that steps must land on. With `on_jump`, the jumps are resets.
    resets = None
    other_stops = []
    jump_times = []
    if jumps is not None:
        jumps = jumps._replace(values=ends.snapped(jumps.values))
        jump_times.append(jumps.values)
        if options.on_jump is not None:
            resets = jumps
        else:
            other_stops.append(jumps)
    if landings is not None:
        other_stops.append(landings._replace(values=ends.snapped(landings.values)))
    if grid is not None:
        other_stops.append(grid)
    for times, are_jumps in knots:
        table = reader.constants(times)
        table = table._replace(values=ends.snapped(direction * table.values))
        other_stops.append(table)
        if are_jumps:
            jump_times.append(table.values)
    stops, reset_indices = _merge_stops(reader, start, end, resets, other_stops)
    last_stop = (stops.values < end.values).sum(0)

    extent = _check_extent(options, layout, direction, ends, spacing, last_stop)
    all_jumps = _padded_with_inf(reader, xp.concatenate(jump_times)) if jump_times else None
    return Span(
        direction=direction,
        start=start,
        stops=stops,
        last_stop=last_stop,
        resets=reset_indices,
        jumps=all_jumps,
        outputs=outputs,
        is_at_infinity=is_at_infinity,
        spacing=spacing,
        extent=extent,
    )


def read_step(reader: TimeReader, options: Options) -> TimeTable:
    h = reader.one("h", options.h, absolute=True)
    reader.refuse(h.values == 0, "h", options.h, "a finite number other than 0")
    return h


def _read_in_order(reader: TimeReader, options: Options, name: str) -> TimeTable | None:
    """Read `grid` or `t_eval`. Their order is checked later, once the direction is known."""
    value = getattr(options, name)
    if value is None:
        return None
    times = reader.many(name, value, finite=name == "grid")
    if not len(times.values):
        raise bad_value(name, value, "at least one time")
    is_missing = reader.xp.isnan(times.values)
    allowed = "padded with NaN only after a sample's last time"
    reader.refuse((is_missing[:-1] & ~is_missing[1:]).any(0), name, value, allowed)
    return times


def _read_unordered(reader: TimeReader, name: str, value: object) -> TimeTable | None:
    """Read `step_t` or `jump_t`. None if there are no times."""
    if value is None:
        return None
    times = reader.many(name, value)
    return times if len(times.values) else None


# The start and the end.


def _read_ends(
    reader: TimeReader, options: Options, grid: TimeTable | None, outputs: TimeTable | None
) -> tuple[TimeTable, TimeTable]:
    """The true start and end: `t0` and `t1`, or their defaults from `grid` or the outputs."""
    t0 = reader.one("t0", 0.0 if options.t0 is None else options.t0)
    t1 = reader.one("t1", 1.0 if options.t1 is None else options.t1, finite=False)
    event_may_end_solve = options.event is not None and (
        options.on_event is None or options.max_events is not None
    )
    if not event_may_end_solve:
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
    last = _last_time(reader, outputs, t0)
    if options.t0 is None:
        # Times that look like dates cannot be meant to follow the default start.
        first = abs(outputs.values[0])
        length = abs(last.values - outputs.values[0])
        allowed = "given, since t_eval lies far from the default start of 0"
        is_far = (length > 0) & (first > 100) & (first > 10 * length)
        reader.refuse(is_far, "t0", None, f"{allowed} (pass t0=t_eval[0], or t0=0)")
    if options.t1 is None:
        return t0, last
    return t0, t1


def _refuse_infinity(
    reader: TimeReader, options: Options, name: str, is_infinite: ReaderArray
) -> None:
    """An infinite time is allowed only where it asks for the steady state."""
    if options.event is not None:
        reader.refuse(is_infinite, name, getattr(options, name), "finite")
    elif stepper_for(options.method).damping is None:
        allowed = "finite, unless method='rodas5p' is to find the steady state"
        reader.refuse(is_infinite, name, getattr(options, name), allowed)


def _ends_of_grid(
    reader: TimeReader, options: Options, grid: TimeTable, t0: TimeTable, t1: TimeTable
) -> tuple[TimeTable, TimeTable]:
    """If `t0` or `t1` is given too, it must agree with the grid, and it takes the gradient."""
    first = TimeTable(grid.values[0], grid.sources[0])
    last = _last_time(reader, grid, t0)
    reader.refuse(reader.xp.isnan(first.values), "grid", options.grid, "at least one time")
    ends = Ends(first.values, last.values, reader)

    def agreed(name: str, given: TimeTable, of_grid: TimeTable) -> TimeTable:
        value = getattr(options, name)
        if value is None:
            return of_grid
        is_off = abs(given.values - of_grid.values) > ends.rounding(of_grid.values)
        reader.refuse(is_off, name, value, "left out, or equal to that end of grid")
        sources = reader.xp.where(given.sources == CONSTANT, of_grid.sources, given.sources)
        return of_grid._replace(sources=sources)

    return agreed("t0", t0, first), agreed("t1", t1, last)


def _fit_outputs(
    reader: TimeReader,
    options: Options,
    outputs: TimeTable,
    direction: ReaderArray,
    start: TimeTable,
    end: TimeTable,
) -> tuple[TimeTable, TimeTable]:
    """Check the output times against the span. Returns them, and the end moved out to the last."""
    xp = reader.xp
    values = outputs.values
    is_outside = (values < start.values) | (values > end.values)  # as a float32 time may just be
    values = xp.where(is_outside, Ends(start.values, end.values, reader).snapped(values), values)
    earlier = xp.concatenate([start.values[None], values[:-1]])
    t0 = 0 if options.t0 is None and options.grid is None else options.t0
    since = f"t0={t0}" if isinstance(t0, int | float) else "t0"
    for way, sign in (("increasing", 1), ("decreasing", -1)):
        is_bad = (values < earlier).any(0) & (direction == sign)
        reader.refuse(is_bad, "t_eval", options.t_eval, f"{way} times from {since} on")
    last = _last_time(reader, outputs._replace(values=values), start)
    is_beyond = last.values > end.values
    if options.grid is not None:
        reader.refuse(is_beyond, "t_eval", options.t_eval, "within grid")
    outputs = outputs._replace(values=_padded_with_inf(reader, values))
    return outputs, _where(reader, is_beyond, last, end)


def _past_last_jump(
    reader: TimeReader, outputs: TimeTable, jumps: TimeTable, start: TimeTable, end: TimeTable
) -> TimeTable:
    """The end, moved on a little if it has a jump and a repeated output.

    The repeat asks for the state after the jump, and a jump exactly at the end is not applied.
    """
    ends = Ends(start.values, end.values, reader)
    outputs_at_end = (ends.snapped(outputs.values) == ends.end).sum(0)
    jumps_at_end = (ends.snapped(jumps.values) == ends.end).sum(0)
    beyond = ends.end + 8 * reader.eps * abs(ends.end).clip(min=1)
    goes_on = (outputs_at_end > 1) & (jumps_at_end > 0)
    return end._replace(values=reader.xp.where(goes_on, beyond, ends.end))


# The stops, and the extent of the whole.


def _merge_stops(
    reader: TimeReader,
    start: TimeTable,
    end: TimeTable,
    resets: TimeTable | None,
    others: list[TimeTable],
) -> tuple[TimeTable, ReaderArray | None]:
    """Merge the times that steps must land on. Returns `Span.stops` and `Span.resets`."""
    xp = reader.xp
    last = TimeTable(end.values[None], end.sources[None])
    tables = others if resets is None else [resets, *others]
    if not tables:
        return last, None
    values = xp.concatenate([table.values for table in tables])
    sources = xp.concatenate([table.sources for table in tables])
    # The resets come first, so the row of each is its index in `jump_t`.
    row = reader.row_numbers(values)
    reset_count = 0 if resets is None else len(resets.values)
    index = xp.where(row < reset_count, row, NO_RESET)

    def sorted_by(key: ReaderArray, *columns: ReaderArray) -> list[ReaderArray]:
        order = reader.sorting_order(key)
        return [reader.take(x, order) for x in columns]

    if reader.has_gradients:  # of equal times only the first stays, and that should have a gradient
        is_dispensable = xp.where((index == NO_RESET) & (sources == CONSTANT), 1, 0)
        values, sources, index = sorted_by(is_dispensable, values, sources, index)
    # Times outside the span become padding, and so do repeats that are no resets.
    is_after_start = (values > start.values) | ((values == start.values) & (index != NO_RESET))
    values = xp.where(is_after_start & (values < end.values), values, math.inf)
    values, sources, index = sorted_by(values, values, sources, index)
    values = xp.where(repeats(reader, values) & (index == NO_RESET), math.inf, values)

    # The end goes first, so that it comes before the padding even if it is infinite.
    index_of_end = xp.full_like(index[:1], NO_RESET)
    values = xp.concatenate([last.values, values])
    sources = xp.concatenate([last.sources, sources])
    index = xp.concatenate([index_of_end, index])
    values, sources, index = sorted_by(values, values, sources, index)
    stops = TimeTable(values, sources)
    if resets is None:
        return stops, None
    return stops, xp.where(values < end.values, index, NO_RESET)


def _check_extent(
    options: Options,
    layout: Layout,
    direction: ReaderArray,
    ends: Ends,
    spacing: TimeTable | None,
    last_stop: ReaderArray,
) -> Extent:
    """Raise for the faults found so far. This is the one time that the host reads the times."""
    reader = ends.reader
    xp = reader.xp
    farthest = xp.maximum(abs(ends.start), xp.where(xp.isinf(ends.end), 0.0, abs(ends.end)))
    if spacing is None:
        step = xp.full_like(direction, math.inf)
    else:
        step = spacing.values
        is_lost = step < 2 * xp.finfo(step.dtype).eps * farthest
        reader.refuse(is_lost, "h", options.h, "large enough to move the time")
    unknown = Extent(start=0.0, end=0.0, spacing=math.inf, stops=1)
    if xp is torch and torch.compiler.is_exporting():
        return unknown
    t0, t1, h, stop_counts, magnitudes = reader.to_host(
        direction * ends.start, direction * ends.end, step, last_stop + 1, farthest
    )
    if not t0.size:  # an empty batch
        return unknown

    far = magnitudes.argmax()
    finite_t1 = np.nan_to_num(t1[far], posinf=0, neginf=0)
    for name, t in (("t0", t0[far]), ("t1", finite_t1)):
        if abs(t) > torch.finfo(layout.time_dtype).max:
            allowed = f"within the range of {layout.time_dtype}, as func sees t so"
            raise bad_value(name, float(t), allowed)
    if as_float(options.max_step) < 2 * math.ulp(magnitudes[far]):
        allowed = f"large enough to move a time of {magnitudes[far]:g}"
        raise bad_value("max_step", options.max_step, allowed)

    work = np.abs(t1 - t0) / (1 if spacing is None else h)
    busiest = work.argmax()
    return Extent(
        start=float(t0[busiest]),
        end=float(t1[busiest]),
        spacing=float(h[busiest]),
        stops=int(stop_counts.max()),
    )


# Small operations on tables.


def repeats(reader: TimeReader, values: ReaderArray) -> ReaderArray:
    """Which times equal the one before."""
    xp = reader.xp
    return values == xp.concatenate([xp.full_like(values[:1], math.nan), values[:-1]])


def _signed(times: TimeTable, direction: ReaderArray) -> TimeTable:
    return TimeTable(direction * times.values, times.sources)


def _last_time(reader: TimeReader, times: TimeTable, default: TimeTable) -> TimeTable:
    """Each sample's last time before its NaN padding, or `default` if it has none."""
    count = (~reader.xp.isnan(times.values)).sum(0)
    row = reader.xp.where(count > 0, count - 1, 0)[None]
    has_times = count > 0
    last = TimeTable(reader.take(times.values, row)[0], reader.take(times.sources, row)[0])
    return _where(reader, has_times, last, default)


def _where(reader: TimeReader, mask: ReaderArray, chosen: TimeTable, other: TimeTable) -> TimeTable:
    values = reader.xp.where(mask, chosen.values, other.values)
    sources = reader.xp.where(mask, chosen.sources, other.sources)
    return TimeTable(values, sources)


def _padded_with_inf(reader: TimeReader, times: ReaderArray) -> ReaderArray:
    return reader.xp.where(reader.xp.isnan(times), math.inf, times)
