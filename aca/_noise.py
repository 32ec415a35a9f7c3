"""On the way to an error: whether the field gives different results for the same input."""

from __future__ import annotations

from contextlib import suppress

import torch

from aca._errors import Interrupted, StepLimitError, StepSizeError
from aca._problem.field import Field
from aca._problem.problem import BatchedProblem, Problem
from aca._replay.trial import TrialEvaluator
from aca._stats import Stats
from aca.solvers.combine import Scalar, State

_MOST_REPEATS = 16  # two dropout masks on a small state are often equal
_ROUNDINGS = 32  # a kernel that sums in no fixed order is not noise


def is_stopped_by_noise(problem: Problem, cause: Interrupted, stats: Stats) -> bool:
    """Whether error control ran out of steps on a field that draws fresh noise at every call.

    This calls the field a few more times, uncounted, and undoes the side effects of those calls.
    """
    field, options = problem.field, problem.options
    awaits_event = options.event is not None and field.refused is None
    ran_out = cause.kind is StepSizeError or (cause.kind is StepLimitError and not awaits_event)
    # With a process group the field may hold a collective, which must not run on some ranks only.
    if not (ran_out and problem.tolerance and field.count) or options.process_group is not None:
        return False
    last: Scalar = stats.step_times[-1]
    if isinstance(problem, BatchedProblem):
        last = problem.timeline.direction * problem.timeline.start
    t, z = field.refused or (last, problem.z0)
    with suppress(Exception):  # a failed diagnosis must not hide the error that it was for
        return _varies(field, t.detach() if isinstance(t, torch.Tensor) else t, z)
    return False


def _varies(field: Field, t: Scalar, z: State) -> bool:
    trial = TrialEvaluator(field)
    with trial.generators_preserved() as has_drawn:
        first = trial.evaluate(t, z)
        for _ in range(_MOST_REPEATS):
            if any(map(_differ, first, trial.evaluate(t, z))):
                return True
            if not has_drawn():
                break
    return False


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    rounding = _ROUNDINGS * torch.finfo(a.dtype).eps
    return a.numel() > 0 and bool((a - b).abs().max() > rounding * a.abs().max())
