"""A problem's options as the engine reads them."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from aca._adjoint.refine.estimators import EstimatorFactory
from aca._compile.native.call import EngineProblem
from aca._compile.native.call_inputs import rows
from aca._compile.native.plan import Plan
from aca._compile.native.settings import Times
from aca._problem.problem import Problem
from aca._problem.tolerances import minds_peaks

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
