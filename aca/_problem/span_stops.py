"""Merging the times that steps must land on into one table."""

from __future__ import annotations

import math
from typing import Any

from aca._problem.time_reader import TimeReader, TimeTable
from aca._problem.time_reader_times import CONSTANT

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
