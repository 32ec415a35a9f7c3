"""What goes wrong, and how the user is told."""

from __future__ import annotations

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from aca._stats import Stats


class OptionError(ValueError):
    """A bad call, or a result of `func` with the wrong nesting or shape.

    The message names the option, its value and what is allowed.

    Example:
        >>> import aca
        >>> try:
        ...     aca.Options(checkpoints=0)
        ... except aca.OptionError as error:
        ...     print(error)
        checkpoints must be a whole number, at least 1, but is 0.
    """


class SolveError(RuntimeError):
    """The forward pass cannot go on.

    This is the base class of `NonFiniteError`, `StepSizeError` and `StepLimitError`. It has the
    attributes `t`, `h` and `stats`.

    Args:
        message: The cause, and what to change.
        t: The time that the solve reached.
        h: The step that it was attempting.
        stats: The counts of the work so far, as in `Solution.stats`.

    Example:
        >>> import aca, torch
        >>> try:
        ...     aca.solve(lambda t, z: z**2, torch.ones(()), t1=2)  # z = 1 / (1 - t)
        ... except aca.SolveError as error:
        ...     print(f"stopped at t = {error.t:.2f}")
        stopped at t = 1.00
    """

    def __init__(self, message: str, t: float, h: float, stats: Stats) -> None:
        super().__init__(message)
        self.t = t
        self.h = h
        self.stats = stats

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.t, self.h, self.stats)


class NonFiniteError(SolveError):
    """An adaptive solve meets NaN or inf, however short the step.

    Fixed-step solves and backward passes let such values through, as `GradScaler` needs.

    Example:
        >>> import aca, torch
        >>> try:
        ...     aca.solve(lambda t, z: z.sqrt(), torch.tensor(-1.0))
        ... except aca.NonFiniteError as error:
        ...     print(error.stats.accepted)
        0
    """


class StepSizeError(SolveError):
    """The tolerance needs a step below `min_step`, or below the resolution of time.

    The problem may be stiff, or its solution may grow without bound.

    Example:
        >>> import aca, torch
        >>> try:
        ...     aca.solve(lambda t, z: -100 * z, torch.ones(()), min_step=0.1)
        ... except aca.StepSizeError as error:
        ...     print(error.h)
        0.1
    """


class StepLimitError(SolveError):
    """The solve needs more than `neval_max` evaluations, or waits for an event that never comes.

    Example:
        >>> import aca, torch
        >>> try:
        ...     aca.solve(lambda t, z: -z, torch.ones(()), t1=1000, neval_max=100)
        ... except aca.StepLimitError as error:
        ...     print(error.t < 1000)
        True
    """


class ReplayError(RuntimeError):
    """The backward pass cannot reproduce the forward pass, so its gradient would be wrong.

    Common causes are a parameter that is changed in place before `backward()`, and random numbers
    in `func` that do not come from torch. `gradient="backprop"` replays nothing, and avoids it.

    Example:
        >>> import aca, torch
        >>> rate = torch.tensor(-1.0, requires_grad=True)
        >>> z1 = aca.odesolve_adjoint(lambda t, z: rate * z, torch.ones(()))
        >>> with torch.no_grad():
        ...     rate += 1  # as an optimizer's step does
        >>> try:
        ...     z1.backward()
        ... except aca.ReplayError:
        ...     print("call backward() first")
        call backward() first
    """


class Interrupted(Exception):
    """Raised where the time and step are not known. `run` adds them, and raises a `kind`."""

    def __init__(self, kind: type[SolveError], reason: str, advice: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
        self.advice = advice
        self.h = 0.0
        self.t: float | None = None
        """Where the solve stopped, if that is not the last of `stats.step_times`."""
        self.ends: tuple[float, float] | None = None
        """The start and the end of the solve that failed, if each sample has its own."""
        self.samples: list[int] = []
        """With `per_sample`, those that have failed."""


def bad_value(name: str, value: object, allowed: str, hint: str = "") -> OptionError:
    """The error "`name` must be `allowed`, but is `value`", for the caller to raise."""
    try:
        shown = repr(value)
    except (ValueError, RecursionError):  # an int with thousands of digits, or a very deep nest
        shown = f"too large to show (type {type(value).__name__})"
    if len(shown) > 120:
        shown = shown[:117] + "..."
    return OptionError(f"{name} must be {allowed}, but is {shown}.{hint}")


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, or nothing."""
    nearest = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def users_frame() -> tuple[FrameType | None, int]:
    """The innermost frame outside this package and torch, and how far up from the caller it is."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("aca", "torch"):
        frame = frame.f_back
        depth += 1
    return frame, depth


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    _, depth = users_frame()
    warnings.warn(message, stacklevel=depth + 1)
