"""A problem's times and options as the engine reads them."""

from __future__ import annotations

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.native.call import EngineProblem, rows
from aca._compile.native.plan import Plan
from aca._field.state import flatten
from aca._options import TIME_OPTIONS, Options
from aca._problem.problem import Problem
from aca._problem.span import NO_RESET
from aca._problem.timelines import BatchedTimeline, ScalarTimeline
from aca._problem.tolerances import minds_peaks
from aca.solvers.algebra import as_float

_MUTABLE = (*TIME_OPTIONS, "rtol", "atol")  # the options that may hold a tensor or an array
_WORK_PER_POLL = 2**22  # operations; some milliseconds


def engine_settings(
    problem: Problem, plan: Plan, times: Times, tensors: list[Tensor]
) -> EngineProblem:
    """All but the state and the parameters. `problem` is fitted, and `tensors` are the field's."""
    options = problem.options
    given = EngineProblem(**vars(problem.limits))
    given.point_to(**{k: v for k, v in times._asdict().items() if isinstance(v, np.ndarray)})
    given.resets_width = times.reset_times.shape[1]
    given.stops_width = times.stops.shape[1]
    given.jumps_width = times.jumps.shape[1]
    given.outputs_width = times.outputs.shape[1]
    given.time_eps = problem.timeline.eps
    given.stops_at_nan = options.on_failure == "stop"
    given.neval_max = min(int(options.neval_max), 2**62)
    given.attempts_per_poll = 1 + _WORK_PER_POLL // (plan.work + 1000)
    if (tolerance := problem.tolerance) is not None:
        samples = len(times.spans)
        rtols = [x.expand(z.shape) for x, z in zip(tolerance.rtol, problem.z0, strict=True)]
        atols = [x.expand(z.shape) for x, z in zip(tolerance.atol, problem.z0, strict=True)]
        given.point_to(rtols=rows(rtols, samples), atols=rows(atols, samples))
        given.is_adaptive = True
        given.minds_peaks = minds_peaks(options, problem.field.layout)
    if problem.input_guard is not None:
        for name, value in vars(problem.input_guard).items():
            setattr(given, name, value)
    estimators = EstimatorFactory.of(problem)
    if problem.gradient_control and estimators:
        watched = estimators.watched({i: x for i, x in enumerate(tensors) if x.requires_grad})
        # Each parameter of a small model is watched, and each root of a large one.
        if watched.is_small:
            is_wanted = plan.root_of >= 0
            groups = np.where(is_wanted, is_wanted.cumsum() - 1, -1)
        else:
            groups = plan.root_of
        given.point_to(groups=groups.astype(np.int64))
        given.group_count = int(groups.max()) + 1 if watched.size else 0
        given.is_checked = True
        given.seeks_jumps = problem.examines_steps
        # Later solves keep the first one's signs, although their values may be steeper.
        may_steepen = problem.examines_steps and problem.field.traits.may_steepen
        given.examines_all = problem.examines_every_step() or may_steepen
        given.has_default_rtol = problem.has_default_rtol
        given.asks_for_accuracy = problem.asks_for_accuracy
        given.is_small = watched.is_small
        given.rtol = problem.aimed_rtol
        given.eps = problem.field.traits.eps
        given.step_limit = problem.gradient_control.step_limit or 0.0
    return given


class Times(NamedTuple):
    """Tables of signed times, with a row for each sample."""

    spans: np.ndarray
    """The columns are those of `Span` in `engine/problem.hpp`."""
    stops: np.ndarray
    jumps: np.ndarray
    outputs: np.ndarray
    """Those of the engine. Each sample's last is its end, which may need a further column."""
    given_outputs: np.ndarray
    """Those of the user. Without `t_eval`, the end is the one output."""
    reset_times: np.ndarray
    reset_variants: np.ndarray
    """For each of `reset_times`, a position in `reset_indices`."""
    reset_indices: list[int]
    """The indices of `jump_t` that `on_jump` is called with, in any sample."""

    def middles(self) -> np.ndarray:
        """The true time in the middle of each interval that ends at a stop, for each sample."""
        direction, start, end = self.spans.T[:3]
        edges = np.vstack([start, np.minimum(self.stops.T, end)])
        return direction * (edges[:-1] + edges[1:]) / 2

    @classmethod
    def of(cls, problem: Problem) -> Times:
        timeline = problem.timeline
        if isinstance(timeline, ScalarTimeline):
            h = problem.options.h
            first_step = 0.0 if h is None else abs(as_float(h))
            columns, tables = _of_one(timeline, first_step)
        else:
            columns, tables = _of_batch(timeline)
        spans = np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, len(columns))
        samples = len(spans)
        stops, jumps, keys, given, resets = (x.reshape(samples, x.size // samples) for x in tables)
        outputs = _with_ends(keys, ends=spans[:, 2:3])
        reset_times, reset_variants, reset_indices = _resets_among(stops, resets.astype(int))
        arrays = (spans, stops, jumps, outputs, given, reset_times)
        spans, stops, jumps, outputs, given, reset_times = (x.astype(float, "C") for x in arrays)
        return cls(spans, stops, jumps, outputs, given, reset_times, reset_variants, reset_indices)


def _resets_among(
    stops: np.ndarray, resets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The last three fields of `Times`. `resets` has the index at each stop, or no columns."""
    is_reset = resets != NO_RESET
    order = np.argsort(~is_reset, axis=1, kind="stable")[:, : is_reset.sum(1).max()]
    times = np.where(is_reset, stops[:, : resets.shape[1]], np.inf)
    indices = np.unique(resets[is_reset])
    variants = np.searchsorted(indices, np.take_along_axis(resets, order, 1))
    return np.take_along_axis(times, order, 1), variants.astype(np.int64, "C"), indices.tolist()


def _with_ends(outputs: np.ndarray, ends: np.ndarray) -> np.ndarray:
    has_end = (outputs == ends).any(1, keepdims=True)
    if has_end.all():
        return outputs
    return np.sort(np.concatenate([outputs, np.where(has_end, np.inf, ends)], 1))


def _of_one(
    timeline: ScalarTimeline, first_step: float
) -> tuple[list[ArrayLike], list[np.ndarray]]:
    """The columns of `Times.spans`, and the tables that `Times.of` names."""
    sign = timeline.direction
    spacing = timeline.spacing.value if timeline.spacing else 0.0
    outputs = [timeline.end] if timeline.outputs is None else [x.value for x in timeline.outputs]
    tables = [np.sort(sign * np.array([*x])) for x in (timeline.stops, timeline.jumps, outputs)]
    tables += [tables[-1], np.empty(0)]
    return [sign, sign * timeline.start, sign * timeline.end, first_step, spacing], tables


def _of_batch(timeline: BatchedTimeline) -> tuple[list[ArrayLike], list[np.ndarray]]:
    """Likewise. An output that reads the state after a reset has a key just after its time."""
    end = timeline.end
    columns = timeline.direction, timeline.start, end, timeline.first_step, timeline.spacing
    keys = end[..., None] if timeline.output_keys is None else timeline.output_keys
    outputs = keys if timeline.outputs is None else timeline.outputs.movedim(0, -1)
    resets = None if timeline.resets is None else timeline.resets.movedim(0, -1)
    tables = timeline.stops.movedim(0, -1), timeline.jumps, keys, outputs, resets
    return (
        [0.0 if x is None else x.detach().numpy() for x in columns],
        [np.empty(0) if x is None else x.numpy() for x in tables],
    )


def copied_options(options: Options) -> dict[str, object]:
    """The times and tolerances as they are now, whatever the user later writes into them.

    A backward pass that must solve again eagerly takes these.
    """
    given = {name: getattr(options, name) for name in _MUTABLE}
    clones = {id(x): x.detach().clone() for x in flatten(given) if isinstance(x, Tensor)}
    return deepcopy(given, clones)


def contents(options: Options) -> list[object]:
    """The times and tolerances in a form that is cheap to make, and that `==` can compare.

    It differs if one of them has been written into, or has begun to require grad.
    """
    found: list[object] = []
    for x in flatten([getattr(options, name) for name in _MUTABLE]):
        if isinstance(x, Tensor):
            has_grad = x.requires_grad and torch.is_grad_enabled()
            found.append((has_grad, x.detach().cpu().double().numpy().tobytes()))
        elif isinstance(x, np.ndarray):
            found.append(x.tobytes())
        else:
            found.append(x)
    return found
