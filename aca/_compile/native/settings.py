"""A problem's times and options as the engine reads them."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.native.call import EngineProblem, rows
from aca._compile.native.plan import Plan
from aca._field.state import flatten
from aca._options import TIME_OPTIONS, Options
from aca._problem.problem import Problem
from aca._problem.timelines import BatchedTimeline, ScalarTimeline
from aca._problem.tolerances import minds_peaks
from aca.solvers.algebra import as_float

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


# A problem's options as the engine reads them.

_WORK_PER_POLL = 2**22  # operations; some milliseconds


def engine_settings(
    problem: Problem, plan: Plan, times: Times, tensors: list[Tensor]
) -> EngineProblem:
    """All but the state and the parameters. `problem` is fitted, and `tensors` are the field's."""
    given, options = EngineProblem(**vars(problem.limits)), problem.options
    given.point_to(**times._asdict())
    given.stops_width, given.jumps_width, given.outputs_width = (x.shape[1] for x in times[1:])
    given.time_eps, given.stops_at_nan = problem.timeline.eps, options.on_failure == "stop"
    given.neval_max = min(int(options.neval_max), 2**62)
    given.attempts_per_poll = 1 + _WORK_PER_POLL // (plan.work + 1000)
    if (tolerance := problem.tolerance) is not None:
        rtols, atols = (
            rows(
                [x.expand(z.shape) for x, z in zip(values, problem.z0, strict=True)],
                len(times.spans),
            )
            for values in (tolerance.rtol, tolerance.atol)
        )
        given.point_to(rtols=rtols, atols=atols)
        given.is_adaptive, given.minds_peaks = True, minds_peaks(options, problem.field.layout)
    if problem.idle is not None:
        given.idle_error, given.idle_steps = problem.idle.vanishing_error, problem.idle.steps
    if problem.gradient_control and (estimators := EstimatorFactory.of(problem)):
        watched = estimators.watched({i: x for i, x in enumerate(tensors) if x.requires_grad})
        # Each parameter of a small model is watched, and each root of a large one.
        is_wanted = plan.root_of >= 0
        groups = (
            np.where(is_wanted, is_wanted.cumsum() - 1, -1) if watched.is_small else plan.root_of
        )
        given.point_to(groups=groups.astype(np.int64))
        given.group_count = int(groups.max()) + 1 if watched.size else 0
        given.is_checked, given.is_small = True, watched.is_small
        given.rtol, given.eps = problem.aimed_rtol, problem.field.traits.eps
        given.step_limit = problem.gradient_control.step_limit or 0.0
    return given
