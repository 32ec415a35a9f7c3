"""The times of a solve as the engine reads them: signed, with a row for each sample."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._field.state import flatten
from aca._options import TIME_OPTIONS, Options
from aca._problem.problem import Problem
from aca._problem.time_reader_times import as_float
from aca._problem.timelines import ScalarTimeline
from aca._problem.timelines_batched_timeline import BatchedTimeline

_MUTABLE = (*TIME_OPTIONS, "rtol", "atol")


class Times(NamedTuple):
    spans: Any
    """The columns are those of `Span` in `engine/problem.hpp`."""
    stops: Any
    jumps: Any
    outputs: Any
    """Without `t_eval`, the end is the one output."""

    @classmethod
    def of(cls, problem: Problem) -> Times:
        timeline, h = problem.timeline, problem.options.h
        if isinstance(timeline, ScalarTimeline):
            first_step = 0.0 if h is None else abs(as_float(h))
            columns, tables = _of_one(timeline, first_step)
        else:
            columns, tables = _of_batch(timeline)
        spans = np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, len(columns))
        rows = (np.reshape(x, (len(spans), np.size(x) // len(spans))) for x in tables)
        return cls(*(np.ascontiguousarray(x, float) for x in (spans, *rows)))


def _of_one(timeline: ScalarTimeline, first_step: float) -> tuple[list[Any], list[Any]]:
    sign, spacing = timeline.direction, timeline.spacing.value if timeline.spacing else 0.0
    outputs = [timeline.end] if timeline.outputs is None else [x.value for x in timeline.outputs]
    tables = [np.sort(sign * np.array([*x])) for x in (timeline.stops, timeline.jumps, outputs)]
    return [sign, sign * timeline.start, sign * timeline.end, first_step, spacing], tables


def _of_batch(timeline: BatchedTimeline) -> tuple[list[Any], list[Any]]:
    end = timeline.end
    columns = timeline.direction, timeline.start, end, timeline.first_step, timeline.spacing
    outputs = end[..., None] if timeline.output_keys is None else timeline.output_keys
    tables = timeline.stops.movedim(0, -1), timeline.jumps, outputs
    return (
        [0.0 if x is None else x.detach().numpy() for x in columns],
        [np.empty(0) if x is None else x.numpy() for x in tables],
    )


def copied_options(options: Options) -> dict[str, Any]:
    """The times and tolerances as they are now, whatever the user later writes into them."""
    given = {name: getattr(options, name) for name in _MUTABLE}
    clones = {id(x): x.detach().clone() for x in flatten(given) if isinstance(x, Tensor)}
    return deepcopy(given, clones)


def contents(options: Options) -> list[Any]:
    """What shows whether those have changed, or have begun to require grad."""
    return [
        (x.requires_grad and torch.is_grad_enabled(), x.detach().cpu().double().numpy().tobytes())
        if isinstance(x, Tensor)
        else x.tobytes()
        if isinstance(x, np.ndarray)
        else x
        for x in flatten([getattr(options, name) for name in _MUTABLE])
    ]
