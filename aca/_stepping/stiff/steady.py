"""Telling when a solve to infinity has settled.

A small slope is no criterion, since a slow mode has one long before it settles. And a state that
has settled still needs steps, for its gradient to do so. So the solve goes on until the state has
stood still for many time constants of its slowest mode. A mode that never decays, because it is
conserved, does not count, provided that the state does not drift along it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._errors import Interrupted, SolveError
from aca._problem.problem import BatchedProblem
from aca._torch.host import is_any
from aca.solvers.algebra import State, spread, to_vector
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.stepper import VectorField

_STILL = 10  # tolerances, by which a step may change a state that stands still
_DECAYS = 16  # time constants
_MOST_PER_STEP = 2  # of those, since a step damps a mode by only so much, however long it is
_LONGEST = 100  # time constants; longer steps would only amplify the rounding in conserved modes
_CONSERVED = 10  # roundings of the Jacobian's entries, which may be all there is to a mode's rate
_LEFT = 1e-3  # tolerances, the distance from rest that the decays may have left
_FAR = 1e12  # times the time so far
_FIRST_WINDOW = 150  # steps


class SteadyWatch:
    """Follows the accepted steps of one solve. Everything has an entry per sample."""

    def __init__(self, problem: BatchedProblem, field: VectorField) -> None:
        stepper = problem.stepper
        assert isinstance(stepper, Rosenbrock)
        self._problem = problem
        self._field = field
        self._stepper = stepper
        self._members = len(problem.z0) - stepper.constant_members
        self._decays = torch.zeros_like(problem.timeline.start)
        """For how many time constants of its slowest mode the state has stood still."""
        self._windows: list[_Window] = []

    @torch.no_grad()
    def after_step(
        self, is_free: Tensor, before: State, after: State
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Which samples have settled, which never will, and the longest next step.

        `is_free` marks those that have moved, and have only the infinite end ahead of them. The
        states have the signed time last.
        """
        *z0, t0 = (x.detach() for x in before)
        *z1, t1 = (x.detach() for x in after)
        h = t1 - t0
        tolerance = self._problem.tolerance
        assert tolerance is not None
        change = tolerance.error_norm([[b - a for a, b in zip(z0, z1, strict=True)]], z0, z1)
        is_still = is_free & (change <= _STILL) & (h > 0)
        rate = torch.zeros_like(h)
        drifts = is_still
        if is_any(is_still):
            rate, drifts = self._look_at_modes(t1, z1, torch.where(is_still, h, 1.0))
            rate = torch.where(is_still, rate, 0.0)
        decays = torch.where(rate > 0, self._decays + (rate * h).clamp(max=_MOST_PER_STEP), 0.0)
        self._decays = torch.where(is_free, decays, self._decays)
        # A drift that outlasts the decays is followed, with steps of any length.
        is_decaying = (rate > 0) & rate.isfinite() & (self._decays < 2 * _DECAYS)
        longest = torch.where(is_decaying, _LONGEST / rate, math.inf)
        has_settled = is_free & (self._decays >= _DECAYS) & ~drifts
        return has_settled, self._oscillates(is_free, z0, z1, h), longest

    def _look_at_modes(self, t: Tensor, z: State, h: Tensor) -> tuple[Tensor, Tensor]:
        """The rate at which the slowest mode decays, and whether the state drifts.

        The rate is at most 0 if this is no steady state.
        """
        timeline = self._problem.timeline
        tolerance = self._problem.tolerance
        assert tolerance is not None
        carry = self._stepper.start(self._field, timeline.direction * t, z)
        jacobian = carry.linearization.jacobian
        mass = carry.linearization.mass_matrix()
        rates, conserves = _decay_rates(jacobian, mass, timeline.direction * h)

        # The state drifts if its slope is larger than a small distance from rest would explain.
        scales = [x.to(y) for x, y in zip(tolerance.scale(z, z), z, strict=True)]
        slope = to_vector(carry.slope[: self._members], h.dim()).abs()
        state = to_vector(z[: self._members], h.dim()).abs()
        scale = to_vector(scales[: self._members], h.dim()).abs()
        distance = _LEFT * scale + 10 * _CONSERVED * torch.finfo(state.dtype).eps * state
        explained = (jacobian.abs() * distance[..., None, :]).sum(-1)
        drifts = conserves & (slope > explained).any(-1)

        if self._problem.field.traits.reads_time:  # the field may change later
            later = self._field(timeline.direction * (t + _FAR * (t - timeline.start)), z)
            duration = (1 / rates).clamp(min=0).maximum(h)
            change = [
                (b - a) * spread(duration.to(a.real.dtype), a)
                for a, b in zip(carry.slope, later, strict=True)
            ]
            rates = torch.where(tolerance.error_norm([change], z, z) > _STILL, 0.0, rates)
        return rates, drifts

    def _oscillates(self, is_free: Tensor, z0: State, z1: State, h: Tensor) -> Tensor:
        """Whether the state has gone to and fro as widely as in the window of steps before."""
        start = to_vector(z0[: self._members], h.dim())
        end = to_vector(z1[: self._members], h.dim())
        if not self._windows:
            self._windows = [_Window(_FIRST_WINDOW, start)]
        *earlier, window = self._windows
        no_sample = torch.zeros_like(is_free)
        is_full = window.add(is_free, start, end, h)
        if not is_full:
            return no_sample
        self._windows = [window, _Window(2 * window.length, end)]
        if not earlier:
            return no_sample
        (before,) = earlier
        width = window.high - window.low
        is_undamped = (width >= 0.98 * (before.high - before.low)) & (window.path > 3 * width)
        is_undamped &= width > 1e-3 * window.high.abs().maximum(window.low.abs())
        takes_as_long = window.time < 4 * before.time
        return is_undamped.any(-1) & takes_as_long & (before.time > 0)


def _decay_rates(jacobian: Tensor, mass: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The least rate of decay among the modes that have one, and whether any mode is conserved.

    An implicit Euler step takes the share -h·λ / (1 - h·λ) off the mode of rate λ, and all of a
    constraint. A mode counts as conserved if rounding the Jacobian's entries could explain its
    share. That does not depend on the units of the variables or of the equations.
    """
    eps = torch.finfo(jacobian.dtype).eps
    like = h
    jacobian, mass, h = (x.cpu().double() for x in (jacobian, mass, h))
    scaled = (jacobian * h[..., None, None]).nan_to_num(0, 0, 0)
    inverse = torch.linalg.inv_ex(mass - scaled)[0].nan_to_num(0, 0, 0)
    shares, right = torch.linalg.eig((-inverse @ scaled).nan_to_num(0, 0, 0))
    left = torch.linalg.solve_ex(right, inverse.to(right.dtype))[0]
    of_each = (left.abs() @ scaled.abs() @ right.abs()).diagonal(0, -2, -1)
    # This bound holds where equal rates leave too few eigenvectors (Bauer, 1963).
    bound = (inverse.abs() @ scaled.abs()).nan_to_num(0, 0, 0)
    of_all = torch.linalg.eigvals(bound).abs().amax(-1, keepdim=True)
    of_algebra = torch.finfo(torch.float64).eps * of_all
    rounding = eps * of_each.fmin(of_all) + of_algebra
    is_conserved = shares.abs() <= _CONSERVED * rounding
    # The share of a fast mode may be rounded to over 1, which would make it look unstable.
    is_instant = (1 - shares).abs() <= eps**0.5 + _CONSERVED * of_algebra
    is_ignored = is_conserved | is_instant
    rates = torch.where(is_ignored, math.inf, (shares / (1 - shares)).real).amin(-1) / h.abs()
    return rates.to(like), is_conserved.any(-1).to(like.device)


class _Window:
    """The range of the state over a run of steps, and the length of its path."""

    def __init__(self, length: int, start: Tensor) -> None:
        self.length = length
        self._steps = 0
        self.low = start
        self.high = start
        self.path = torch.zeros_like(start)
        self.time = torch.zeros_like(start[..., 0])

    def add(self, is_free: Tensor, start: Tensor, end: Tensor, h: Tensor) -> bool:
        """Add the step from the state `start` to `end`. Returns whether the window is full."""
        self.low = self.low.minimum(end)
        self.high = self.high.maximum(end)
        self.path = self.path + (end - start).abs() * is_free[..., None]
        self.time = self.time + h * is_free
        self._steps += 1
        return self._steps == self.length


def never_settles() -> Interrupted:
    return Interrupted(
        SolveError,
        "the model does not settle: it keeps oscillating or drifting, or its rest is unstable",
        "If it settles only after a long transient, give an output time near the end of that.",
    )
