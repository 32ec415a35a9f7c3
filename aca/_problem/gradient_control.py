"""From `gradient_rtol` and the tolerances to the settings of the gradient's error control."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from aca._host import to_host
from aca._problem.distributed import Consensus
from aca._problem.options import Options
from aca._problem.state import Layout, flatten


@dataclass(frozen=True)
class GradientControl:
    """How closely the backward pass of an adaptive solve watches the gradient's error."""

    every_step: float | None
    """The tolerance to hold every step to, or None to check only the steps that look suspect."""
    rtol: float
    """The state's relative tolerance, as one number."""
    atol: float
    """The norm of the absolute tolerance of the state, or with `per_sample` of one sample."""
    neval_max: int
    consensus: Consensus | None

    def agree(self, *values: float) -> list[float]:
        """The largest of each value among the ranks, if there are several. NaN counts as inf."""
        local = [math.inf if math.isnan(value) else value for value in values]
        return self.consensus.largest(local) if self.consensus else local

    def together(self) -> AbstractContextManager[None]:
        return self.consensus.failing_together() if self.consensus else nullcontext()


def build_gradient_control(options: Options, layout: Layout) -> GradientControl | None:
    every_step = None if options.gradient_rtol is None else float(options.gradient_rtol)
    if every_step == math.inf:
        return None
    rtol, atol = _typical(options.rtol), _typical(options.atol)
    elements = sum(shape[int(options.per_sample) :].numel() for shape in layout.shapes)
    group = options.process_group
    consensus = None if group is None else Consensus(group, layout.device)
    return GradientControl(
        every_step,
        min(rtol or atol, 1.0),
        atol * math.sqrt(elements),
        int(options.neval_max),
        consensus,
    )


def _typical(tolerance: object) -> float:
    """The least positive value of a tolerance that differs between elements, or else 0."""
    if isinstance(tolerance, float):
        return tolerance
    given = [float(x) if isinstance(x, int) else x for x in flatten(tolerance)]  # may pass int64
    parts = [to_host([torch.as_tensor(part) * 1.0]) for part in given]
    return min((float(x[x > 0].min()) for x in parts if (x > 0).any()), default=0.0)
