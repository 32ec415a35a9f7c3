"""`Solution.evaluate` for the scalar loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from aca._errors import OptionError
from aca._host import is_vmapped
from aca._problem.state import Layout
from aca._problem.times import TimeReader, is_near, is_one_time
from aca._stepping.dense import Dense, time_tensor


@dataclass(frozen=True)
class Evaluator:
    """`Solution.evaluate` for the times from the first interpolant's start to `end`."""

    dense: Dense
    layout: Layout
    end: float
    eps: float
    is_whole: bool

    def __call__(self, t: Any) -> Any:
        if isinstance(t, Tensor) and is_vmapped(t):
            raise OptionError(
                "vmap cannot map over the times of Solution.evaluate if all its calls share the "
                "solve's steps. Pass all times at once, outside vmap, or map over t_eval."
            )
        reader = TimeReader(self.layout.device)
        moments = reader.many("t", t)
        values = [moment.value for moment in moments]
        self._check_range(values, max(reader.eps, self.eps))
        times = time_tensor(values, self.layout.device)
        if (shift := reader.shift()) is not None:
            times = times + shift[[moment.source for moment in moments]]
        members = self.dense.at(values, times)
        return self.layout.present([member[0] for member in members] if is_one_time(t) else members)

    def _check_range(self, values: list[float], eps: float) -> None:
        low, high = sorted((self.dense.knots[0], self.end))
        for value in values:
            span = self.dense.knots[-1] - self.dense.knots[0]
            if not is_near(value, min(max(value, low), high), eps, span):
                hint = "" if self.is_whole else " For earlier times, pass dense_output=True."
                raise OptionError(f"t must be within [{low}, {high}], but is {value}.{hint}")
