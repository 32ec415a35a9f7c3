"""Why a solve cannot go on, in the words that both loops use."""

from __future__ import annotations

import math

from aca._errors import Interrupted, NonFiniteError, SolveError, StepLimitError, StepSizeError
from aca.solvers.algebra import Mask, Number, maximum
from aca.solvers.control import StepLimits, is_at_min_step

HORIZON = 1e15
"""In a wait for an event, steps that grow without bound get this far before anything overflows."""


def why_stalled(t: float, h: float, error: float, limits: StepLimits) -> Interrupted:
    """The controller has rejected an attempt of length `h` from `t`, and has no shorter one."""
    is_finite = math.isfinite(error)
    if is_at_min_step(t, h, limits):
        return Interrupted(
            StepSizeError if is_finite else NonFiniteError,
            f"a step of min_step={limits.min_step} "
            + ("misses the tolerance" if is_finite else "gives NaN or inf"),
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
