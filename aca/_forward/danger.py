"""Signs in the forward pass that the steps may not resolve the gradient.

They matter where the backward pass cannot refine the steps, which then leaves only a warning.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._errors import warn
from aca._forward.loop import Attempt, Observer
from aca._problem.problem import Problem
from aca._torch.transforms import transforms_active
from aca.solvers.combine import State
from aca.solvers.stepper import Stepper
from aca.solvers.tolerance import largest_rms

BLIND_ERROR = 1e-5
"""A step whose error is below this fraction of the tolerance was not held back by its error."""

AT_REST = 1e-3  # a step's motion, in tolerances
LONG_STEP = 0.05  # of the whole solve
STIFF = 0.8  # of the stability bound
STIFFNESS_TEST_EVERY = 5
_LEAST_STIFF_TESTS = 3


class DangerWatch(Observer):
    """Looks for a state at rest, and for stiffness. It waits for the device only when asked."""

    def __init__(self, problem: Problem) -> None:
        assert problem.tolerance is not None
        self._tolerance, self._stepper = problem.tolerance, problem.stepper
        self._steps, self._span = 0, 0.0
        self._motions: list[tuple[float, Tensor]] = []
        response = self._stepper.response
        self._stiff_rate = STIFF * response.stability_bound if response else math.inf
        self._stiff_tests: Tensor | int = 0
        """A running count on the device, where a list would take 512 bytes for each test."""
        self._last_stage: tuple[State, State] | None = None

    def after_attempt(self, attempt: Attempt) -> None:
        if self._last_stage is not None:
            self._test_stiffness(attempt)
        if not attempt.is_accepted:
            return
        step, h = attempt.step, abs(attempt.t1 - attempt.t0)
        self._steps, self._span = self._steps + 1, self._span + h
        if self._steps % STIFFNESS_TEST_EVERY == 0:
            with torch.no_grad():
                self._last_stage = self._stepper.last_stage(step)
        if attempt.error < BLIND_ERROR and h >= LONG_STEP * self._span:
            with torch.no_grad():
                scale = self._tolerance.scale(step.z0, step.z1)
                motion = [
                    (b - a) / unit for a, b, unit in zip(step.z0, step.z1, scale, strict=True)
                ]
                self._motions.append((h, largest_rms(motion).detach()))

    def finish(self) -> None:
        self._last_stage = None

    def warn_if_seen(self, why_unrefined: str, advice: str) -> None:
        motions = [motion for h, motion in self._motions if h >= LONG_STEP * self._span]
        counts = [self._stiff_tests] if isinstance(self._stiff_tests, Tensor) else []
        sizes = [size.double() if size.is_cpu else size.float() for size in motions + counts]
        values = torch.stack(sizes).tolist() if sizes else []
        is_at_rest = any(motion < AT_REST for motion in values[: len(motions)])
        warn_of(is_at_rest, sum(values[len(motions) :]), self._stepper, why_unrefined, advice)

    @torch.no_grad()
    def _test_stiffness(self, following: Attempt) -> None:
        """Estimate h·ρ from two nearby slopes (Hairer and Wanner, section IV.2)."""
        assert self._last_stage is not None
        (slope, offset), self._last_stage = self._last_stage, None
        if following.carry.slope and following.step.interval.first == following.t0:  # no jump
            change = [a - b for a, b in zip(following.carry.slope, slope, strict=True)]
            is_stiff = joint_norm(change) / joint_norm(offset) > self._stiff_rate
            self._stiff_tests = is_stiff + self._stiff_tests


def joint_norm(members: State) -> Tensor:
    if len(members) == 1:
        return vector_norm(members[0])
    return vector_norm(torch.stack([vector_norm(member) for member in members]))


def warn_of(
    is_at_rest: bool, stiff_tests: float, stepper: Stepper, why_unrefined: str, advice: str
) -> None:
    if is_at_rest:
        warn_unrefined("the state is at rest, so the steps grew unchecked", why_unrefined, advice)
    elif stiff_tests >= _LEAST_STIFF_TESTS:
        advice = f"{advice} {stepper.advice}"
        warn_unrefined("the steps are at the limit of stability", why_unrefined, advice)


def warn_unrefined(danger: str, why_unrefined: str, advice: str) -> None:
    warn(
        f"The gradient may be wrong although the solution is accurate: {danger}, and steps are "
        f"not refined {why_unrefined}. {advice} gradient_rtol=math.inf turns this warning off."
    )


def under_backprop() -> tuple[str, str]:
    """Why steps that autograd differentiates are not refined, and what to do about it."""
    if transforms_active():
        return "under torch.func transforms", "Pass a max_step that is short for every mode."
    return (
        'with gradient="backprop"',
        'Use odeint_adjoint or gradient="aca", or a max_step that is short for every mode.',
    )
