"""Nearly free measurements of a step's pullback, which tell whether it needs a closer look."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._forward.danger import BLIND_ERROR, joint_norm
from aca._replay.replayer import Cotangents
from aca.solvers.combine import Scalar, State
from aca.solvers.response import Response
from aca.solvers.stepper import Interval, Stepper, Transform, VectorField

_SUDDEN_GROWTH = 6  # of the cotangent within one step
_NEARLY_UNSTABLE = 0.8  # of the stability bound


class Sizes(NamedTuple):
    """Norms, each over all members."""

    cotangent: Any
    """Of the cotangent of the step's input."""
    at_slope: Any
    """Of the cotangent of the second stage's slope."""
    at_point: Any
    """Of the cotangent of that stage's input: the last one times the transposed Jacobian."""
    state: float = 0.0
    motion: float = math.inf
    """Of z1 - z0, if that was measured."""

    def rate(self, h: float) -> float:
        """An estimate of h·ρ, where ρ is the fastest rate among the cotangent's modes.

        On its way back to the second stage the cotangent has met the Jacobian several times, as in
        a power iteration. Both norms are from one evaluation, so a kink cannot inflate their ratio.
        """
        return abs(h) * self.at_point / self.at_slope if self.at_slope else 0.0

    def is_stable(self, response: Response, incoming: Any) -> Any:
        """False if the step amplified the cotangent so much that a small `rate` cannot be trusted.

        That happens if the state's elements differ much in scale, as a position and a speed may.
        The sizes may be arrays.
        """
        at_limit = response.second_stage(_NEARLY_UNSTABLE * response.stability_bound)
        return (self.cotangent <= _SUDDEN_GROWTH * incoming) & (
            self.at_point <= at_limit * incoming
        )

    def error(self, response: Response, h: float) -> float:
        """A guess at the local error of the cotangent, as if it had just that one fast mode."""
        if not (rate := self.rate(h)):
            return 0.0
        amplitude = min(self.at_point / (response.second_stage(rate) or 1.0), self.cotangent)
        return amplitude * response.error(rate)


class Tap:
    """A field that passes on every call, and notes the cotangents around the second one."""

    norms: Tensor
    """`Sizes`, on the device."""

    def __init__(self, measures_motion: bool = True, measures_rate: bool = True) -> None:
        self._measures_motion, self._measures_rate = measures_motion, measures_rate
        self._calls = 0
        self._at_slope: Cotangents = []
        self._at_point: Cotangents = []

    def around(self, field: VectorField) -> VectorField:
        def tapped(t: Scalar, z: State, transform: Transform | None = None) -> State:
            slope = field(t, z, transform)
            self._calls += 1
            if self._calls != 2:
                return slope
            # A field may return one of its inputs. The alias keeps the two cotangents apart.
            slope = [x if x.grad_fn is None else x.view_as(x) for x in slope]
            for members, found in ((slope, self._at_slope), (z, self._at_point)):
                for member in members:
                    if member.grad_fn is not None:
                        member.grad_fn.register_prehook(found.extend)
            return slope

        return tapped if self._measures_rate else field

    def measure(self, z0: State, z1: State, cotangent: Cotangents) -> Tensor:
        """Call this after the pullback, with the cotangent that it returned."""
        groups: list[Any] = [cotangent, self._at_slope, self._at_point]
        if self._measures_motion:
            groups += [z1, [b - a for a, b in zip(z0, z1, strict=True)]]
        self.norms = torch.stack([norm_or_zero(group, z1[0]) for group in groups])
        self._at_slope.clear()
        self._at_point.clear()
        return self.norms


def frozen_norms(
    stepper: Stepper,
    interval: Interval,
    pull: Callable[[State], State],
    cotangent: State,
    norm: Callable[[State], Tensor],
) -> Tensor:
    """Take the step on the linear equation λ' = Jᵀλ, where `pull` multiplies by Jᵀ.

    Returns the norms of λ, of Jᵀλ, of Jᵀ times the first error estimate, and of each estimate.
    """

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return pull(z)

    step = stepper.step(field, interval, cotangent, stepper.start(field, 0.0, cotangent))
    errors = stepper.errors(field, step)
    return torch.stack(list(map(norm, [cotangent, step.stages[0], pull(errors[0]), *errors])))


def norm_or_zero(members: Cotangents | State, like: Tensor) -> Tensor:
    given = [member for member in members if member is not None]
    return joint_norm(given) if given else like.new_zeros((), dtype=like.dtype.to_real())


def blind_steps(times: list[float], errors: list[float]) -> set[int]:
    """The steps that error control did not hold back, nor would have at a neighbour's length.

    A step just after the start or just before a stop has a tiny error because it is short. It is
    not blind if the nearest step on either side whose error did count was at least as long.
    """
    blind = {n for n, error in enumerate(errors) if error < BLIND_ERROR}
    vouched = set()
    for order in (range(len(errors)), reversed(range(len(errors)))) if blind else ():
        controlled = -math.inf
        for n in order:
            h = abs(times[n + 1] - times[n])
            if n not in blind:
                controlled = h
            elif h <= controlled:
                vouched.add(n)
    return blind - vouched
