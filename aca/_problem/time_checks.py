"""The times that are safe only if the field does not read `t`, or reads it with care."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.state import flatten
from aca._field.time_watch import TimeFollower
from aca._field.trial import TrialEvaluator
from aca._field.watchers import (
    FunctionWatcher,
)
from aca._problem.problem import FINE_ROUNDING, Problem
from aca._solution import Solution
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, noise_like

_PROBES = 8


def refuse_coarse_time(problem: Problem, steps: int) -> None:
    """Raise if the field reads a time that is too coarse for a solve of this many steps."""
    rounding = problem.time_rounding
    step = abs(problem.extent.end - problem.extent.start) / max(steps, 1)
    harmless = FINE_ROUNDING * max(1, step if math.isfinite(step) else 0)
    if rounding > harmless and problem.field.traits.reads_time:
        raise OptionError(
            f"func sees t in {problem.field.layout.time_dtype}, which rounds it to about "
            f"{rounding:.2g}. Subtract the first time from all times, or make z0 float64."
        )


def refuse_hidden_time(problem: Problem, solution: Solution) -> None:
    """Raise if the field computes with `t` out of autograd's sight, as `math.cos(t)` does.

    Call this if a step's times are learned, since they would lack a part of their gradient. A field
    that only logs `t`, or branches on it, passes: the test compares with a finite difference.
    """
    if transforms_active() or torch.compiler.is_exporting():
        return
    times = solution.stats.step_times
    if len(times) < 2 or not problem.field.traits.reads_time:
        return
    # The steps are densest where the field changes most.
    probes = np.interp((np.arange(_PROBES) + 0.382) / _PROBES, np.linspace(0, 1, len(times)), times)
    last = (x.detach() for x in flatten(solution.z))
    z = [x if problem.options.t_eval is None else x[-1] for x in last if x.numel()]
    trial, span = TrialEvaluator(problem.field), times[-1] - times[0]
    if len(z) == len(problem.z0) and any(
        _misses(problem, trial, t, span, z) for t in probes.tolist()
    ):
        raise OptionError(
            "func computes with t as a Python number or in NumPy, where autograd cannot follow, "
            "so the gradient of a learned time, or of the time of a switch or a reset, would be "
            "wrong. Use torch's functions, such as torch.cos(t)."
        )


def _misses(problem: Problem, trial: TrialEvaluator, t: float, span: float, z: State) -> bool:
    field, batch = problem.field, z[0].shape[: int(problem.options.per_sample)]

    def value(time: Tensor) -> Tensor:
        with trial.undoing_effects(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the very thing that is looked for
            slope = field.invoke(field.time(time.expand(batch)), field.copy_inputs(z))
        parts = [(w * x).real.sum() for w, x in zip(noise_like(z), slope, strict=True)]
        return torch.stack(parts).sum()

    time, eps = field.time(t).requires_grad_(), field.traits.eps
    follower = TimeFollower(time)
    with FunctionWatcher(follower):
        here = value(time)
    if not follower.is_exported:
        return False
    seen = torch.autograd.grad(here, time, materialize_grads=True)[0] if here.requires_grad else 0
    delta = span * eps**0.25 / 100
    with torch.no_grad():
        # At a jump, one of the two sides agrees.
        changes = torch.stack([value(time + delta) - here, here - value(time - delta)])
        allowed = 0.05 * changes.abs() + 8 * eps * here.abs()
        return bool(((changes - seen * delta).abs() > allowed).all())
