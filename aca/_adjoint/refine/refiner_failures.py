"""Why a step cannot be refined."""

from __future__ import annotations

from aca._errors import Interrupted, SolveError, StepLimitError, StepSizeError

_UNREFINED = "gradient_rtol=math.inf gives the unrefined gradient, which is probably wrong."


def unresolved() -> Interrupted:
    advice = f"The derivative of func may be infinite here. {_UNREFINED}"
    return Interrupted(StepSizeError, "no step resolves the gradient", advice)


def not_finite(t: float) -> str:
    return (
        f"The gradient is NaN or inf, because torch's derivative of func is, near t={t:.6g}. That "
        "is so for a root or a power below 1 of exactly 0, and for a branch that torch.where has "
        "masked. Keep the argument away from there, as in x.clamp(min=1e-12) ** 0.8."
    )


def unknown_outputs() -> Interrupted:
    return Interrupted(
        SolveError,
        "a step does not resolve the gradient, and cannot be refined, since its dense output was "
        "read inside another solve or differentiated with respect to time",
        "Pass a max_step that is short for every mode.",
    )


def over_limit(neval_max: int) -> Interrupted:
    return Interrupted(
        StepLimitError,
        "refining the steps that do not resolve the gradient needs more than "
        f"neval_max={neval_max} evaluations",
        "Raise neval_max, loosen gradient_rtol, or use a method of higher order, or 'rodas5p' if "
        f"the problem is stiff. {_UNREFINED}",
    )
