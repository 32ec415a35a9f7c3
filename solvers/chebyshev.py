"""RKC, for large diffusive systems (Sommeijer, Shampine and Verwer, J. Comput. Appl. Math. 88).

It is explicit and of second order. With s stages it is stable for real h·ρ down to about -0.65·s²,
so each step takes as many stages as its length and the field's spectral radius ρ ask for.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from aca.solvers.algebra import Number, Scalar, State, weighted_sum
from aca.solvers.interpolation import BY_ENDS
from aca.solvers.stepper import Carry, ContinuousExtension, Interval, Step, Stepper, VectorField

MEAN_SLOPE = 1  # the index of the stage (z1 - z0) / h
END_SLOPE = 2  # and that of f(t1, z1)
_HERMITE = BY_ENDS["cubic"].weights


class Row(NamedTuple):
    """D_j = μ·D_(j-1) + ν·D_(j-2) + h·(of_slope·f_(j-1) + of_first·f_0), where D_j = Y_j - z0.

    The entries are floats, or 0-d tensors in a compiled graph.
    """

    mu: Number
    nu: Number
    of_slope: Number
    of_first: Number
    time: Number
    """The time of f_(j-1). In `_recurrence` it is a fraction of the step."""


@lru_cache(maxsize=64)
def _recurrence(stages: int) -> list[Row]:
    """The rows for D_1 to D_s, in the paper's symbols."""
    w0 = 1 + 2 / (13 * stages**2)
    # Chebyshev's polynomials T_j at w0, and their first and second derivatives.
    value = [1.0, w0]
    first = [0.0, 1.0]
    second = [0.0, 0.0]
    for _ in range(2, stages + 1):
        second.append(2 * w0 * second[-1] - second[-2] + 4 * first[-1])
        first.append(2 * w0 * first[-1] - first[-2] + 2 * value[-1])
        value.append(2 * w0 * value[-1] - value[-2])
    w1 = first[-1] / second[-1]
    b = [second[max(j, 2)] / first[max(j, 2)] ** 2 for j in range(stages + 1)]
    found = [Row(mu=0.0, nu=0.0, of_slope=0.0, of_first=b[1] * w1, time=0.0)]
    for j in range(2, stages + 1):
        of_slope = 2 * w1 * b[j] / b[j - 1]
        of_first = (b[j - 1] * value[j - 1] - 1) * of_slope
        time = w1 * b[j - 1] * first[j - 1]
        nu = -b[j] / b[j - 2] if j > 2 else 0.0  # D_0 is 0
        mu = of_slope * w0 / w1
        found.append(Row(mu, nu, of_slope, of_first, time))
    return found


def next_change(
    field: VectorField, h: Scalar, row: Row, z: State, first: State, change: State, before: State
) -> State:
    """D_j by the formula of `Row`. `first` is f_0, `change` is D_(j-1), and `before` is D_(j-2)."""
    slope = field(row.time, [a + b for a, b in zip(z, change, strict=True)])
    if isinstance(row.mu, Tensor):  # in a compiled graph, which serves every row
        weights = torch.stack([h * row.of_slope, h * row.of_first, row.mu, row.nu])
        following = []
        for a, b, c, d in zip(slope, first, change, before, strict=True):
            w = weights.to(a.dtype.to_real())
            following.append(w[0] * a + w[1] * b + w[2] * c + w[3] * d)
        return following
    following = weighted_sum(h, ((0, row.of_slope), (1, row.of_first)), [slope, first])
    for total, last, earlier in zip(following, change, before, strict=True):
        total.add_(last, alpha=row.mu)
        if row.nu:
            total.add_(earlier, alpha=row.nu)
    return following


class FusedStages(ABC):
    """A field that computes a whole stage by itself, as a compiled one does."""

    @abstractmethod
    def next_change(self, h: Scalar, row: Row, *states: State) -> State:
        """The function `next_change`, with this as its field."""


def step_rows(interval: Interval, stages: int) -> list[Row]:
    """The recurrence of a step, with the times that the field sees."""
    return [
        Row(mu, nu, of_slope, of_first, interval.time(fraction))
        for mu, nu, of_slope, of_first, fraction in _recurrence(stages)
    ]


def changes(
    field: VectorField, h: Scalar, rows: list[Row], z: State, slope: State
) -> Iterator[State]:
    """D_1, D_2 and so on. Working on differences from z keeps the rounding of many stages small."""
    change = weighted_sum(h, ((0, rows[0].of_first),), [slope])
    before = change  # in place of D_0, whose weight is 0
    yield change
    recur = field.next_change if isinstance(field, FusedStages) else partial(next_change, field)
    for row in rows[1:]:
        following = recur(h, row, z, slope, change, before)
        before = change
        change = following
        yield change


class SpectralRadius(Protocol):
    def __call__(self, field: VectorField, interval: Interval, z: State, slope: State) -> float:
        """An upper bound on |h|·ρ, for the Jacobian at the start of the step."""


@dataclass(frozen=True, eq=False)
class Chebyshev(Stepper):
    """The stepper for RKC. A step holds three stages: f(t0, z0), (z1 - z0) / h and f(t1, z1)."""

    radius: SpectralRadius | None = None

    error_order = 3
    extension = ContinuousExtension([0, MEAN_SLOPE, END_SLOPE], _HERMITE, ends_with_slope=True)
    has_many_stages = True
    advice = "'rkc' suits diffusion. Try 'rodas5p' for a small stiff system, or else 'dopri5'."

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> int:
        """The number of stages that makes the step stable."""
        assert self.radius is not None
        stiffness = self.radius(field, interval, z, carry.slope)
        return 1 + max(1, int(math.sqrt(1 + 1.54 * stiffness)))

    def step(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        carry: Carry,
        choices: int | None = None,
    ) -> Step:
        stages = choices or self.choose(field, interval, z, carry)
        rows = step_rows(interval, stages)
        # Only the last change is needed. Each of the others is freed as the recurrence moves on.
        (change,) = deque(changes(field, interval.h, rows, z, carry.slope), maxlen=1)
        z1 = [a + b for a, b in zip(z, change, strict=True)]
        mean_slope = weighted_sum(1 / interval.h, ((0, 1.0),), [change])
        return Step(interval, z, z1, [carry.slope, mean_slope], choices=len(rows))

    def errors(self, field: VectorField, step: Step) -> list[State]:
        self.stage(field, step, END_SLOPE)
        return [weighted_sum(step.interval.h, ((0, 0.4), (1, -0.8), (2, 0.4)), step.stages)]

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        if index == END_SLOPE and len(step.stages) == END_SLOPE:
            step.stages.append(field(step.interval.last, step.z1))
        return step.stages[index]

    def next_carry(self, step: Step) -> Carry | None:
        return Carry(step.stages[END_SLOPE]) if len(step.stages) > END_SLOPE else None

    def stages_held(self, interpolated: bool, choices: int | None = None) -> int:
        return max(choices or 0, 16) + 1
