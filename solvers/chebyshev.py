"""RKC, for large diffusive systems (Sommeijer, Shampine and Verwer, J. Comput. Appl. Math. 88).

It is explicit and of second order. With s stages it is stable for real h·ρ down to about -0.65·s²,
so each step takes as many stages as its length and the field's spectral radius ρ ask for.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from aca.solvers.combine import State, weighted_sum
from aca.solvers.stepper import Carry, Interpolant, Interval, Step, Stepper, VectorField

_MEAN_SLOPE, _END_SLOPE = 1, 2
_HERMITE = np.array([[1, 0, 0], [-2, 3, -1], [1, -2, 1]], float)


class _Stage(NamedTuple):
    """D_j = μ·D_(j-1) + ν·D_(j-2) + h·(of_slope·f_(j-1) + of_first·f_0), where D_j = Y_j - z0."""

    mu: float
    nu: float
    of_slope: float
    of_first: float
    time: float
    """Of f_(j-1), as a fraction of the step."""


@lru_cache(maxsize=64)
def _recurrence(stages: int) -> list[_Stage]:
    w0 = 1 + 2 / (13 * stages**2)
    value, first, second = [1.0, w0], [0.0, 1.0], [0.0, 0.0]  # Chebyshev's T_j at w0, T' and T''
    for _ in range(2, stages + 1):
        second.append(2 * w0 * second[-1] - second[-2] + 4 * first[-1])
        first.append(2 * w0 * first[-1] - first[-2] + 2 * value[-1])
        value.append(2 * w0 * value[-1] - value[-2])
    w1 = first[-1] / second[-1]
    b = [second[max(j, 2)] / first[max(j, 2)] ** 2 for j in range(stages + 1)]
    rows = [_Stage(0.0, 0.0, 0.0, b[1] * w1, 0.0)]
    for j in range(2, stages + 1):
        of_slope = 2 * w1 * b[j] / b[j - 1]
        of_first = (b[j - 1] * value[j - 1] - 1) * of_slope
        time = w1 * b[j - 1] * first[j - 1]
        rows.append(_Stage(of_slope * w0 / w1, -b[j] / b[j - 2], of_slope, of_first, time))
    return rows


class SpectralRadius(Protocol):
    def __call__(self, field: VectorField, interval: Interval, z: State, slope: State) -> float:
        """An upper bound on |h|·ρ, for the Jacobian at the start of the step."""


@dataclass(frozen=True, eq=False)
class Chebyshev(Stepper):
    """The stepper for RKC. A step keeps three stages: f(t0, z0), (z1 - z0) / h and f(t1, z1)."""

    radius: SpectralRadius | None = None

    error_order = 3
    interpolant = Interpolant([0, _MEAN_SLOPE, _END_SLOPE], _HERMITE, ends_with_slope=True)
    has_many_stages = True
    advice = "'rkc' suits diffusion. Try 'rodas5p' for a small stiff system, or else 'dopri5'."

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> int:
        assert self.radius is not None
        return 1 + max(1, int(math.sqrt(1 + 1.54 * self.radius(field, interval, z, carry.slope))))

    def step(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        carry: Carry,
        choices: int | None = None,
    ) -> Step:
        first, *others = _recurrence(choices or self.choose(field, interval, z, carry))
        h = interval.h
        # Working on differences from z keeps the rounding of many stages small.
        change, before = weighted_sum(h, ((0, first.of_first),), [carry.slope]), None
        for mu, nu, of_slope, of_first, time in others:
            slope = field(interval.time(time), [a + b for a, b in zip(z, change, strict=True)])
            following = weighted_sum(h, ((0, of_slope), (1, of_first)), [slope, carry.slope])
            for total, last, earlier in zip(following, change, before or change, strict=True):
                total.add_(last, alpha=mu)
                if before:
                    total.add_(earlier, alpha=nu)
            change, before = following, change
        z1 = [a + b for a, b in zip(z, change, strict=True)]
        return Step(
            interval,
            z,
            z1,
            [carry.slope, weighted_sum(1 / h, ((0, 1.0),), [change])],
            len(others) + 1,
        )

    def errors(self, field: VectorField, step: Step) -> list[State]:
        self.stage(field, step, _END_SLOPE)
        return [weighted_sum(step.interval.h, ((0, 0.4), (1, -0.8), (2, 0.4)), step.stages)]

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        if index == len(step.stages) == _END_SLOPE:
            step.stages.append(field(step.interval.last, step.z1))
        return step.stages[index]

    def next_carry(self, step: Step) -> Carry | None:
        return Carry(step.stages[_END_SLOPE]) if len(step.stages) > _END_SLOPE else None

    def stages_held(self, interpolated: bool, choices: int | None = None) -> int:
        return max(choices or 0, 16) + 1
