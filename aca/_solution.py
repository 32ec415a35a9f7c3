"""What `solve` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from aca._errors import OptionError
from aca._forward.dense import Dense, time_tensor
from aca._problem.options import Time, Times
from aca._problem.state import Layout
from aca._problem.times import TimeReader, is_near
from aca._stats import Stats
from aca._torch import untraced


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `aca.solve`."""

    t: Tensor
    """The output times that were reached; without `t_eval`, the time at which the solve ended."""
    z: Any
    """The state at `t`, nested like `z0`. With `t_eval` each member has a leading time axis."""
    stats: Stats
    event_t: Tensor | None = None
    """When the event happened, differentiably; None if it did not."""
    _evaluate: Callable[[Any], Any] | None = field(default=None, repr=False)

    @untraced
    def evaluate(self, t: Time | Times) -> Any:
        """The state at one time, or at many in any order under a leading time axis.

        The result is differentiable, in `t` too. This needs `dense_output=True`, except in the
        step where an event happened: `sol.evaluate(sol.event_t)` always works.
        """
        if self._evaluate is None:
            raise OptionError("Solution.evaluate needs a solve with dense_output=True.")
        return self._evaluate(t)


@dataclass(frozen=True)
class Evaluator:
    """`Solution.evaluate` for the times from the first piece's start to `end`."""

    dense: Dense
    layout: Layout
    end: float
    eps: float
    is_whole: bool

    def __call__(self, t: Any) -> Any:
        reader = TimeReader(self.layout.device)
        moments = reader.many("t", t)
        values = [moment.value for moment in moments]
        self._check_range(values, max(reader.eps, self.eps))
        times = time_tensor(values, self.layout.device)
        if (shift := reader.shift()) is not None:
            times = times + shift[[moment.source for moment in moments]]
        members = self.dense.at(values, times)
        is_one_time = not isinstance(t, list | tuple | range) and getattr(t, "ndim", 0) == 0
        return self.layout.present([member[0] for member in members] if is_one_time else members)

    def _check_range(self, values: list[float], eps: float) -> None:
        low, high = sorted((self.dense.knots[0], self.end))
        for value in values:
            span = self.dense.knots[-1] - self.dense.knots[0]
            if not is_near(value, min(max(value, low), high), eps, span):
                hint = "" if self.is_whole else " For earlier times, pass dense_output=True."
                raise OptionError(f"t must be within [{low}, {high}], but is {value}.{hint}")
