"""What goes wrong, and how the user is told."""

from __future__ import annotations

import difflib
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

from aca._stats import Stats


class OptionError(ValueError):
    """A bad call. The message names the option, its value and what is allowed."""


class SolveError(RuntimeError):
    """The forward pass could not go on from time `t` with step `h`; `stats` is the work so far."""

    def __init__(self, message: str, t: float, h: float, stats: Stats) -> None:
        super().__init__(message)
        self.t = t
        self.h = h
        self.stats = stats

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.t, self.h, self.stats)


class NonFiniteError(SolveError):
    """The field gives NaN or inf however short the step."""


class StepSizeError(SolveError):
    """The tolerance needs a step below `min_step`, or below the resolution of time."""


class StepLimitError(SolveError):
    """The solve needs more than `neval_max` evaluations."""


class ReplayError(RuntimeError):
    """The backward pass cannot reproduce the forward pass, so its gradient would be wrong."""


class Interrupted(Exception):
    """Raised where the time and step are not known. `run` adds them, and raises a `kind`."""

    def __init__(self, kind: type[SolveError], reason: str, advice: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
        self.advice = advice
        self.h = 0.0


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, or nothing."""
    nearest = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("aca", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
