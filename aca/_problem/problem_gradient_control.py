"""The settings of the gradient's error control."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from aca._field.state import Layout
from aca._options import Options
from aca._problem.distributed import Consensus


@dataclass(frozen=True)
class GradientControl:
    """How closely the backward pass of an adaptive solve watches the gradient's error."""

    step_limit: float | None
    """The relative error that a step may add, if the user has set it."""
    neval_max: int
    consensus: Consensus | None

    def agree(self, *values: float) -> list[float]:
        """The largest of each value among the ranks, if there are several. NaN counts as inf."""
        local = [math.inf if math.isnan(value) else value for value in values]
        return self.consensus.largest(local) if self.consensus else local

    def together(self) -> AbstractContextManager[None]:
        return self.consensus.failing_together() if self.consensus else nullcontext()


def build_gradient_control(options: Options, layout: Layout) -> GradientControl | None:
    """None if the user has asked for the gradient of the steps as they are."""
    step_limit = None if options.gradient_rtol is None else float(options.gradient_rtol)
    if step_limit == math.inf or options.gradient == "backprop":
        return None
    group = options.process_group
    consensus = None if group is None else Consensus(group, layout.device)
    return GradientControl(step_limit, int(options.neval_max), consensus)
