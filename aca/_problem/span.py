"""From the time options to a timeline: where the solve starts and ends, and what lies between."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import torch

from aca._errors import OptionError, bad_value
from aca._problem.options import Options
from aca._problem.state import Layout
from aca._problem.timeline import ScalarTimeline
from aca._problem.times import CONSTANT, GivenTime, TimeReader, as_float, is_near

NEEDS_START = (
    "given, since t_eval lies far from the default start of 0 (pass t0=t_eval[0], or t0=0)"
)
NEEDS_END = "given, since the default end of 1 is not after t0"


def build_scalar_timeline(options: Options, layout: Layout, *, adaptive: bool) -> ScalarTimeline:
    reader = TimeReader(layout.device)
    grid = _read_grid(reader, options)
    outputs = None if options.t_eval is None else reader.many("t_eval", options.t_eval)
    if outputs == []:
        raise bad_value("t_eval", options.t_eval, "at least one time")
    start, end = _read_ends(reader, options, grid, outputs)
    if outputs is not None:
        outputs, end = _fit_outputs(outputs, start, end, reader.eps, options)
    landings, jumps = (
        [] if value is None else _within(reader.many(name, value), start, end, reader.eps)
        for name, value in (("step_t", options.step_t), ("jump_t", options.jump_t))
    )
    inner = sorted([*grid[1:-1], *landings, *jumps], key=lambda moment: moment.source != CONSTANT)
    sources = dict([*inner, end, start])  # of equal times, the last listed gets the gradient
    stops = sorted(sources.keys() - {start.value}, reverse=end.value < start.value)
    has_spacing = options.h is not None and not adaptive
    check_resolution(options, start.value, end.value, layout, has_spacing)
    return ScalarTimeline(
        start=start.value,
        stops=stops or [end.value],
        sources=sources,
        end_source=end.source,
        outputs=outputs,
        spacing=reader.one("h", abs(options.h)) if has_spacing else None,  # type: ignore[arg-type]
        jumps=frozenset(jump.value for jump in jumps),
        shift=reader.shift(),
        eps=reader.eps,
        time_dtype=layout.time_dtype,
    )


def _read_grid(reader: TimeReader, options: Options) -> list[GivenTime]:
    if options.grid is None:
        return []
    grid = reader.many("grid", options.grid)
    gaps = [b.value - a.value for a, b in pairwise(grid)]
    if not grid or not (all(gap > 0 for gap in gaps) or all(gap < 0 for gap in gaps)):
        raise bad_value("grid", options.grid, "strictly increasing or strictly decreasing times")
    return grid


def _read_ends(
    reader: TimeReader, options: Options, grid: list[GivenTime], outputs: list[GivenTime] | None
) -> tuple[GivenTime, GivenTime]:
    open_ended = options.event is not None
    t0 = None if options.t0 is None else reader.one("t0", options.t0)
    t1 = None if options.t1 is None else reader.one("t1", options.t1, finite=not open_ended)
    if grid:
        slack = reader.eps, grid[-1].value - grid[0].value
        return _agree("t0", t0, grid[0], *slack), _agree("t1", t1, grid[-1], *slack)
    if t0 is None and outputs and is_far_from_zero(outputs[0].value, outputs[-1].value):
        raise bad_value("t0", None, NEEDS_START)
    if t0 and t0.value >= 1 and t1 is None and outputs is None:
        raise bad_value("t1", None, NEEDS_END)
    return t0 or GivenTime(0.0), t1 or (outputs[-1] if outputs else GivenTime(1.0))


def is_far_from_zero(first: Any, last: Any) -> Any:
    """Whether output times look like dates, so that the default start of 0 cannot be meant."""
    return (first != last) & (abs(first) > 100) & (abs(first) > 10 * abs(last - first))


def _agree(
    name: str, given: GivenTime | None, of_grid: GivenTime, eps: float, span: float
) -> GivenTime:
    if given is None:
        return of_grid
    if not is_near(given.value, of_grid.value, eps, span):
        raise OptionError(
            f"{name}={given.value} and grid cannot be combined: that end of grid is "
            f"{of_grid.value}. Leave {name} out, or make them agree."
        )
    return GivenTime(of_grid.value, given.source or of_grid.source)


def _fit_outputs(
    outputs: list[GivenTime], start: GivenTime, end: GivenTime, eps: float, options: Options
) -> tuple[list[GivenTime], GivenTime]:
    """Check the output times against the span, and move its end out to the last of them."""
    direction = math.copysign(1, (end.value - start.value) or (outputs[-1].value - start.value))

    def snap(output: GivenTime) -> GivenTime:  # a float32 time may fall just outside a float64 span
        for edge, outwards in ((start.value, -direction), (end.value, direction)):
            if (output.value - edge) * outwards > 0 and is_near(
                output.value, edge, eps, end.value - start.value
            ):
                return GivenTime(edge, output.source)
        return output

    outputs = [snap(output) for output in outputs]
    if any((b.value - a.value) * direction < 0 for a, b in pairwise([start, *outputs])):
        way = "increasing" if direction > 0 else "decreasing"
        raise bad_value("t_eval", options.t_eval, f"{way} times from t0={start.value} on")
    if (outputs[-1].value - end.value) * direction <= 0:
        return outputs, end
    if options.grid is not None:
        raise bad_value("t_eval", options.t_eval, f"within grid, which ends at {end.value}")
    return outputs, outputs[-1]


def _within(
    moments: list[GivenTime], start: GivenTime, end: GivenTime, eps: float
) -> list[GivenTime]:
    """Those moments that the solve passes. One within rounding of an end is that end."""
    low, high = sorted((start.value, end.value))
    snapped = [
        next(
            (edge for edge in (start, end) if is_near(moment.value, edge.value, eps, high - low)),
            moment,
        )
        for moment in moments
    ]
    return [moment for moment in snapped if low <= moment.value <= high]


def check_resolution(
    options: Options, start: float, end: float, layout: Layout, has_spacing: bool
) -> None:
    """Far from 0, the field's time may overflow, and a short step may not move time at all."""
    farthest = max(abs(t) for t in (start, end) if math.isfinite(t))
    limits = torch.finfo(layout.time_dtype)
    for name, t in (("t0", start), ("t1", start if options.event is not None else end)):
        if abs(t) > limits.max:
            raise bad_value(name, t, f"within the range of {layout.time_dtype}, as func sees t so")
    for name in ("h", "max_step") if has_spacing else ("max_step",):
        step = getattr(options, name)
        if abs(as_float(step)) < 2 * math.ulp(farthest):
            raise bad_value(name, step, f"large enough to move a time of {farthest:g}")
