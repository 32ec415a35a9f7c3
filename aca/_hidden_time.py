"""A field may compute with `t` out of autograd's sight, as `math.cos(t)` does.

A step whose times are learned would then lack a part of their gradient.
"""

from __future__ import annotations

import math
import warnings

import torch

from aca._errors import OptionError
from aca._problem.problem import BaseProblem
from aca._problem.state import flatten
from aca._replay.aside import Aside
from aca._solution import Solution
from aca._torch.transforms import transforms_active
from aca.solvers.combine import State
from aca.solvers.vector import noise_like

_FRACTIONS = (0.382, 0.618)  # of the solve; at its ends a derivative often vanishes


def refuse_hidden_time(problem: BaseProblem, solution: Solution) -> None:
    """A field that only logs `t`, or branches on it, passes: compare with a finite difference."""
    if not (problem.steps_have_grad and problem.field.habits.exports_time) or transforms_active():
        return
    start, end = solution.stats.step_times[0], solution.stats.step_times[-1]
    last = (x.detach() for x in flatten(solution.z))
    z = [x if problem.options.t_eval is None else x[-1] for x in last]
    if all(
        _misses_derivative(problem, start + s * (end - start), end - start, z) for s in _FRACTIONS
    ):
        raise OptionError(
            "func computes with t as a Python number or in NumPy, where autograd cannot follow, "
            "so the gradient of a time that requires grad would be wrong. Use torch's functions, "
            "such as torch.cos(t), or detach the times."
        )


def _misses_derivative(problem: BaseProblem, t: float, span: float, z: State) -> bool:
    field, aside, weights = problem.field, Aside(problem.field), noise_like(z)
    batch = z[0].shape[: int(problem.options.per_sample)]

    def value(time: torch.Tensor) -> torch.Tensor:
        with aside.generators_preserved(), aside.on_clones(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            slope = field.invoke(field.time(time.expand(batch)), field.copy_inputs(z))
        return torch.stack([(w * x).real.sum() for w, x in zip(weights, slope, strict=True)]).sum()

    time, delta = (
        field.time(t).requires_grad_(),
        span * math.sqrt(math.sqrt(field.habits.eps)) / 100,
    )
    here = value(time)
    seen = torch.autograd.grad(here, time, materialize_grads=True)[0] if here.requires_grad else 0
    with torch.no_grad():
        change = (value(time + delta) - value(time - delta)) / 2
        return bool(
            (change - seen * delta).abs() > 0.05 * change.abs() + 8 * field.habits.eps * here.abs()
        )
