"""Why a solve cannot go on, in the words that both loops use."""

from __future__ import annotations

import math

from aca._errors import Interrupted, NonFiniteError, SolveError, StepLimitError, StepSizeError
from aca._problem.problem import Problem
from aca._stats import Stats
from aca.solvers.algebra import Mask, Number, maximum
from aca.solvers.control import StepLimits, is_at_min_step

HORIZON = 1e15
"""In a wait for an event, steps that grow without bound get this far before anything overflows."""

_FRESH_NOISE = (
    " If func draws fresh noise or a dropout mask at every call, error control shrinks the steps "
    "to follow that: draw it once before the solve, or use a fixed-step method."
)
_TRY_PER_SAMPLE = (
    " If the first axis is a batch of independent problems, per_sample=True gives each its own "
    "steps, and names the one that fails."
)


def why_stalled(t: float, h: float, error: float, limits: StepLimits) -> Interrupted:
    """The controller has rejected an attempt of length `h` from `t`, and has no shorter one."""
    is_finite = math.isfinite(error)
    if is_at_min_step(t, h, limits):
        outcome = "misses the tolerance" if is_finite else "gives NaN or inf"
        return Interrupted(
            StepSizeError if is_finite else NonFiniteError,
            f"a step of min_step={limits.min_step} {outcome}",
            "Lower min_step, or loosen rtol and atol.",
        )
    if not is_finite:
        return Interrupted(
            NonFiniteError,
            "the state or func's result is NaN or inf, however short the step",
            "Check z0, the parameters, and func near this time.",
        )
    return Interrupted(
        StepSizeError,
        "the tolerance needs a step below the resolution of time",
        "The solution may blow up here. If func jumps here, pass jump_t; or loosen the tolerance.",
    )


def unsolved_step() -> Interrupted:
    return Interrupted(
        SolveError,
        "Newton's method does not solve the equations of an implicit step",
        "Take shorter steps, and check that func is finite there. 'rodas5p' chooses its own.",
    )


def is_past_horizon(t: Number, start: Number, end: Number) -> Mask:
    """Whether a solve that only an event can end has waited for it in vain."""
    return (abs(end) == math.inf) & (abs(t) > HORIZON * maximum(abs(start), 1))


def returned_nan() -> Interrupted:
    advice = "Check event, and that the state is finite."
    return Interrupted(NonFiniteError, "event returned NaN", advice)


def never_happens() -> Interrupted:
    return Interrupted(StepLimitError, "the event has not happened", "It probably never will.")


def explain(cause: Interrupted, problem: Problem, stats: Stats) -> SolveError:
    """The error for the user: where the forward pass stopped, why, and what may help."""
    t = stats.step_times[-1] if cause.t is None else cause.t
    start, end = cause.ends or (problem.extent.start, problem.extent.end)
    whose = f" of sample {cause.samples[0]}" if cause.samples else ""
    message = (
        f"The solve{whose} from {start:.6g} to {end:.6g} stopped at t={t:.9g}, after "
        f"{stats.accepted} steps and with h={cause.h:.3g}: {cause.reason}. {cause.advice}"
    )
    if cause.kind is StepLimitError and problem.options.event is not None:
        message += " Check that event can reach zero in this direction of time."
    if cause.kind in (StepLimitError, StepSizeError) and problem.field.count:
        message = f"{message} {problem.stepper.advice}".rstrip()
        if problem.tolerance:
            message += _FRESH_NOISE
    if cause.samples and problem.options.on_failure == "raise" and stats.accepted:
        message += ' on_failure="stop" gives up on such a sample, and finishes the others.'
    elif _may_be_a_batch(problem) and cause.kind is not SolveError and problem.field.count:
        message += _TRY_PER_SAMPLE
    return cause.kind(message, t, cause.h, stats)


def _may_be_a_batch(problem: Problem) -> bool:
    """Whether all members share a first axis, which `per_sample` could take for the batch."""
    sizes = {shape[0] if shape else 0 for shape in problem.field.layout.shapes}
    return len(sizes) == 1 and min(sizes) > 1 and not problem.options.per_sample
