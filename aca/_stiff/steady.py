"""Telling when a solve to infinity has settled.

A small slope is no criterion, since a slow mode has one long before it settles. And a state that
has settled still needs steps, for its gradient to do so. So the solve goes on until the state has
stood still for many time constants of its slowest mode. A mode that never decays, because it is
conserved, does not count.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._errors import Interrupted, SolveError
from aca._host import is_any
from aca._problem.problem import BatchedProblem
from aca.solvers.combine import State
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.samples import spread
from aca.solvers.stepper import VectorField
from aca.solvers.vector import to_vector

_STILL = 10  # tolerances, by which a step may change a state that stands still
_DECAYS = 16  # time constants
_MOST_PER_STEP = 2  # of those, since a step damps a mode by only so much, however long it is
_LONGEST = 100  # time constants; longer steps would only amplify the rounding in conserved modes
_CONSERVED = 10  # roundings of the fastest rate
_FAR = 1e12  # times the time so far
_FIRST_WINDOW = 150  # steps


class SteadyWatch:
    """Follows the accepted steps of one solve. Everything has an entry per sample."""

    def __init__(self, problem: BatchedProblem, field: VectorField) -> None:
        stepper, start = problem.stepper, problem.timeline.start
        assert isinstance(stepper, Rosenbrock)
        self._problem, self._field, self._stepper = problem, field, stepper
        self._members = len(problem.z0) - stepper.constant_members
        self._decays = torch.zeros_like(start)
        self._windows: list[_Window] = []

    @torch.no_grad()
    def after_step(
        self, is_free: Tensor, before: State, after: State
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Which samples have settled, which never will, and the longest next step.

        `is_free` marks those that have moved, and have only the infinite end ahead of them. The
        states have the signed time last.
        """
        (*z0, t0), (*z1, t1) = ([x.detach() for x in state] for state in (before, after))
        tolerance, h = self._problem.tolerance, t1 - t0
        assert tolerance is not None
        change = tolerance.error_norm([[b - a for a, b in zip(z0, z1, strict=True)]], z0, z1)
        is_still = is_free & (change <= _STILL) & (h > 0)
        rate = torch.zeros_like(h)
        if is_any(is_still):
            rate = torch.where(
                is_still, self._slowest_rate(t1, z1, torch.where(is_still, h, 1.0)), 0.0
            )
        decays = torch.where(rate > 0, self._decays + (rate * h).clamp(max=_MOST_PER_STEP), 0.0)
        self._decays = torch.where(is_free, decays, self._decays)
        longest = torch.where((rate > 0) & rate.isfinite(), _LONGEST / rate, math.inf)
        return is_free & (self._decays >= _DECAYS), self._oscillates(is_free, z0, z1, h), longest

    def _slowest_rate(self, t: Tensor, z: State, h: Tensor) -> Tensor:
        """The rate at which the slowest mode decays. It is at most 0 if this is no steady state."""
        timeline = self._problem.timeline
        carry = self._stepper.start(self._field, timeline.direction * t, z)
        jacobian, _, mass = carry.linearization
        mass = jacobian.new_ones(jacobian.shape[-1]) if mass is None else mass
        mass = mass if mass.dim() == 2 else mass.diag()
        scaled = jacobian * (timeline.direction * h).to(jacobian.dtype)[..., None, None]
        # An implicit Euler step multiplies the mode of rate λ by 1 / (1 - h·λ), and a constraint by
        # 0.
        euler = torch.linalg.solve_ex(mass - scaled, mass.expand_as(scaled))[0]
        factors = torch.linalg.eigvals(euler.nan_to_num(0, 0, 0).cpu()).to(h.device)
        eps = torch.finfo(jacobian.dtype).eps
        rounding = (
            _CONSERVED * eps * (1 + torch.linalg.matrix_norm(scaled) / mass.abs().max())[..., None]
        )
        is_ignored = ((1 - factors).abs() <= rounding) | (factors.abs() <= eps**0.5)
        rates = torch.where(is_ignored, math.inf, (1 / factors - 1).real).amin(-1) / h
        # Where nothing decays, only a slope of exactly zero stays still. And the field may change
        # later.
        slope = to_vector(carry.slope[: self._members], h.dim())
        has_modes = (factors.abs() <= eps**0.5).any(-1) | rates.isfinite()
        is_steady = has_modes | (slope == 0).all(-1)
        if self._problem.field.traits.reads_time:
            far = timeline.direction * (t + _FAR * (t - timeline.start))
            later = self._field(far, z)
            drift = [
                (b - a) * spread((1 / rates).clamp(min=0).maximum(h).to(a.real.dtype), a)
                for a, b in zip(carry.slope, later, strict=True)
            ]
            is_steady &= ~(self._problem.tolerance.error_norm([drift], z, z) > _STILL)  # type: ignore[union-attr]
        return torch.where(is_steady, rates, 0.0)

    def _oscillates(self, is_free: Tensor, z0: State, z1: State, h: Tensor) -> Tensor:
        """Whether the state has gone to and fro as widely as in the window of steps before."""
        start, end = (to_vector(z[: self._members], h.dim()) for z in (z0, z1))
        if not self._windows:
            self._windows = [_Window(_FIRST_WINDOW, start)]
        window, never = self._windows[-1], torch.zeros_like(is_free)
        if not window.add(is_free, start, end, h):
            return never
        *earlier, _ = self._windows
        self._windows = [window, _Window(2 * window.length, end)]
        if not earlier:
            return never
        width, before = window.high - window.low, earlier[0]
        is_undamped = (width >= 0.98 * (before.high - before.low)) & (window.path > 3 * width)
        is_undamped &= width > 1e-3 * window.high.abs().maximum(window.low.abs())
        takes_as_long = window.time < 4 * before.time
        return is_undamped.any(-1) & takes_as_long & (before.time > 0)


class _Window:
    """The range of the state over a run of steps, and the length of its path."""

    def __init__(self, length: int, start: Tensor) -> None:
        self.length, self._steps = length, 0
        self.low = self.high = start
        self.path, self.time = torch.zeros_like(start), torch.zeros_like(start[..., 0])

    def add(self, is_free: Tensor, start: Tensor, end: Tensor, h: Tensor) -> bool:
        """Returns whether the window is full."""
        self.low, self.high = self.low.minimum(end), self.high.maximum(end)
        self.path = self.path + (end - start).abs() * is_free[..., None]
        self.time, self._steps = self.time + h * is_free, self._steps + 1
        return self._steps == self.length


def never_settles() -> Interrupted:
    return Interrupted(
        SolveError,
        "the model does not settle: it keeps oscillating or drifting, or its rest is unstable",
        "If it settles only after a long transient, give an output time near the end of that.",
    )
