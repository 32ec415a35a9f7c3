"""Refusing times that the field would see too coarsely, or would hide from autograd."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.state import flatten
from aca._field.time_watch import following
from aca._field.trial import TrialEvaluator
from aca._problem.problem import FINE_ROUNDING, Problem
from aca._solution import Solution
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, noise_like

_PROBES = 8  # the number of times at which the field's derivative by `t` is tested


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
    fractions = (np.arange(_PROBES) + 0.382) / _PROBES
    probes = np.interp(fractions, np.linspace(0, 1, len(times)), times).tolist()
    z = []
    for member in flatten(solution.z):
        member = member.detach()
        if member.numel():
            z.append(member if problem.options.t_eval is None else member[-1])
    trial = TrialEvaluator(problem.field)
    span = times[-1] - times[0]
    if len(z) != len(problem.z0):
        return
    if any(_autograd_misses_change(problem, trial, t, span, z) for t in probes):
        raise OptionError(
            "func computes with t as a Python number or in NumPy, where autograd cannot follow, "
            "so the gradient of a learned time, or of the time of a switch or a reset, would be "
            "wrong. Use torch's functions, such as torch.cos(t)."
        )


def _autograd_misses_change(
    problem: Problem, trial: TrialEvaluator, t: float, span: float, z: State
) -> bool:
    """Whether autograd's derivative of the field by `t` differs from both one-sided differences."""
    field = problem.field
    batch = z[0].shape[: int(problem.options.per_sample)]

    def value(time: Tensor) -> Tensor:
        """The slope at this time, projected onto a fixed random direction."""
        with trial.undoing_effects(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the very thing that is looked for
            slope = field.invoke(field.time(time.expand(batch)), field.copy_inputs(z))
        parts = [(w * x).real.sum() for w, x in zip(noise_like(z), slope, strict=True)]
        return torch.stack(parts).sum()

    time = field.time(t).requires_grad_()
    eps = field.traits.eps
    with following(time) as follower:
        here = value(time)
    if not follower.is_exported:
        return False
    derivative: Tensor | float = 0
    if here.requires_grad:
        (derivative,) = torch.autograd.grad(here, time, materialize_grads=True)
    delta = span * eps**0.25 / 100
    with torch.no_grad():
        # At a jump, one of the two sides agrees.
        changes = torch.stack([value(time + delta) - here, here - value(time - delta)])
        allowed = 0.05 * changes.abs() + 8 * eps * here.abs()
        return bool(((changes - derivative * delta).abs() > allowed).all())
