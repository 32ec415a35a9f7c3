"""Where a solve starts and ends, for the arrays of either `TimeReader`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from aca._options import Options, stepper_for
from aca._problem.time_reader import TimeReader, TimeTable
from aca._problem.time_reader_times import CONSTANT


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
