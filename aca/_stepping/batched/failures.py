"""Why a sample cannot go on, and how the user is told."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
from torch import Tensor

from aca._errors import Interrupted, NonFiniteError, SolveError
from aca._problem.problem import BatchedProblem
from aca._stepping.failures import never_happens, returned_nan, unsolved_step, why_stalled
from aca._stepping.stiff.steady import never_settles
from aca._torch.host import to_host

_MOST_NAMED = 5


class Failure(IntEnum):
    NONE = 0
    STALLED = 1
    NOT_FINITE = 2
    EVENT_NAN = 3
    NO_EVENT = 4
    PILE_UP = 5
    UNSOLVED = 6
    TOO_MANY_EVALUATIONS = 7
    """Only the native engine, which has these numbers too, counts for each sample."""


def explain(problem: BatchedProblem, failure: int, t: float, h: float, error: float) -> Interrupted:
    """The cause of one sample's failure, in an attempt of length `h` from the true time `t`."""
    if failure == Failure.STALLED:
        return why_stalled(t, h, error, problem.limits)
    if failure == Failure.PILE_UP:
        return Interrupted(
            SolveError,
            f"the events pile up near t={t:.9g}",
            "They follow one another ever faster, as the bounces of a ball that comes to rest do. "
            "Let on_event switch to a state in which event stays away from zero, or pass "
            "max_events. If func itself jumps there, smooth that jump, or pass switches=False.",
        )
    if failure == Failure.UNSOLVED:
        return unsolved_step()
    if failure == Failure.EVENT_NAN:
        return returned_nan()
    return never_settles() if problem.settles else never_happens()


def bad_start() -> Interrupted:
    return Interrupted(
        NonFiniteError,
        "z0 or func's first result is NaN or inf",
        "Check z0 and the parameters. A sample that fails at its first evaluation always raises.",
    )


def blame(
    problem: BatchedProblem, cause: Interrupted, fails: Tensor, t: Tensor, end: Tensor
) -> Interrupted:
    """Tell `cause` which samples failed, in attempts between the signed times `t` and `end`."""
    timeline = problem.timeline
    true_t = timeline.direction * t
    true_start = timeline.direction * timeline.start
    true_end = timeline.direction * timeline.end
    rows = to_host([fails, true_t, end - t, true_start, true_end])
    columns = np.flatnonzero(rows[0])

    # The message gives the times of the first sample that failed.
    _, cause.t, cause.h, own_start, own_end = rows[:, columns[0]].tolist()
    cause.ends = (own_start, own_end)
    if problem.options.per_sample:
        samples = columns % len(timeline.start)  # under vmap, each call has its own columns
        cause.samples = list(dict.fromkeys(samples.tolist()))
        others = cause.samples[1:]
        if others:
            named = ", ".join(map(str, others[:_MOST_NAMED]))
            if len(others) > _MOST_NAMED:
                named += ", ..."
            cause.advice += f" Others stopped too: sample {named}."
    return cause
