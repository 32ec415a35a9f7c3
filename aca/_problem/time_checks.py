"""Refusing times that the field would see too coarsely, or would hide from autograd."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Field
from aca._field.state import flatten
from aca._field.trial import TrialEvaluator
from aca._problem.generic_point import LATER
from aca._problem.problem import FINE_ROUNDING, Problem
from aca._solution import Solution
from aca._torch.graphs import derivative
from aca._torch.host import is_any
from aca._torch.transforms import derivative_levels, transforms_active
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
    """Raise where a derivative needs ∂f/∂t, if the field hides that, as `math.cos(t)` does.

    Call this if a step's times are learned. Fixed steps need it at once. Adaptive steps have
    slivers, and need it only for a second derivative. A field that only logs `t`, or branches on
    it, passes: the test compares autograd's derivative with a finite difference.
    """
    traits = problem.field.traits
    times = solution.stats.step_times
    z = [x.detach() for x in flatten(solution.z1)]
    if torch.compiler.is_exporting() or len(times) < 2 or not traits.hides_time:
        return
    check = partial(_require_derivative, problem.field, problem.options.per_sample, times, z)
    if problem.tolerance is None:
        if traits.reads_into_python:  # to detach `t` is the user's own choice
            check("with fixed steps the gradient")
    elif derivative_levels() > 1:
        check("a second derivative")
    elif not transforms_active():

        def check_if_differentiable(_: Tensor | None) -> None:
            if torch.is_grad_enabled():
                check("a second derivative")

        event_times = [solution.event_t, solution.event_times, solution.switch_times]
        for result in flatten([solution.z, solution.z1, event_times]):
            if result is not None and result.grad_fn is not None:
                result.register_hook(check_if_differentiable)


def _require_derivative(
    field: Field, per_sample: bool, times: list[float], z: State, what: str
) -> None:
    # The steps are densest where the field changes most.
    fractions = (np.arange(_PROBES) + LATER) / _PROBES
    probes = np.interp(fractions, np.linspace(0, 1, len(times)), times).tolist()
    trial = TrialEvaluator(field)
    batch = z[0].shape[: int(per_sample)]
    direction = noise_like(z)

    def value(time: Tensor) -> Tensor:
        """The slope at this time, projected onto a fixed random direction."""
        with trial.undoing_effects(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the very thing that is looked for
            slope = field.invoke(field.time(time.expand(batch)), field.copy_inputs(z))
        return torch.stack(
            [(w * x).real.sum() for w, x in zip(direction, slope, strict=True)]
        ).sum()

    eps = field.traits.eps
    delta = (times[-1] - times[0]) * eps**0.25 / 100
    if any(_autograd_misses_change(value, field.time(t), delta, eps) for t in probes):
        raise OptionError(
            "func computes with t where autograd cannot follow: as a Python number, in NumPy, or "
            f"detached. So {what} by a learned time, or by the time of a switch or a reset, would "
            "be wrong. Use torch's functions, such as torch.cos(t)."
        )


def _autograd_misses_change(
    value: Callable[[Tensor], Tensor], t: Tensor, delta: float, eps: float
) -> bool:
    """Whether autograd's derivative differs from both one-sided differences."""
    rate = derivative(value, t)
    here = value(t).detach()
    # At a jump, one of the two sides agrees.
    changes = torch.stack([value(t + delta) - here, here - value(t - delta)]).detach()
    allowed = 0.05 * changes.abs() + 8 * eps * here.abs()
    return is_any(((changes - rate * delta).abs() > allowed).all())
