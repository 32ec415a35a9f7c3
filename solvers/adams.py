"""Adams methods with fixed steps (Hairer, Nørsett and Wanner, sections III.1 and III.5).

A step integrates the polynomial through the latest slopes. Its weights follow from the lengths of
those steps, so an uneven grid keeps the order. The order rises with the history, as in torchdiffeq,
and the first two steps are the 3/8 rule's.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aca.solvers.algebra import Scalar, State, combine, nonzero_terms, weighted_sum
from aca.solvers.interpolation import BY_ENDS, stage_of
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import (
    Carry,
    ContinuousExtension,
    GivenTolerances,
    Interval,
    Step,
    Stepper,
    VectorField,
)
from aca.solvers.transfer import upload

HIGHEST_ORDER = 12
_LEAST_HISTORY = 3
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(HIGHEST_ORDER // 2)  # exact for those degrees

Corrections = tuple[int, bool]
"""How many times a step ran the corrector, and whether that converged."""


@dataclass(frozen=True, eq=False)
class Adams(Stepper):
    """Adams-Bashforth, and with `max_iters` the Adams-Moulton corrector by fixed-point iteration.

    `Carry.state` is the earlier slopes, the latest first, and then one tensor of their steps'
    sizes. `Step.choices` is the `Corrections`. A step's stages are f(t0, z0), the mean slope
    (z1 - z0) / h, and the next step's `Carry.state`.
    """

    starter: RungeKutta
    max_iters: int = 0
    max_order: int = HIGHEST_ORDER
    tolerances: GivenTolerances = (1e-7, 1e-9)
    """`rtol` and `atol` of the corrector."""
    extension: ContinuousExtension = BY_ENDS["cubic"]

    error_order = None

    @property
    def carried_states(self) -> int:  # type: ignore[override]
        return max(self.max_order - 2, 1)

    def like_torchdiffeq(
        self, interp: str, tolerances: GivenTolerances, take: Callable[[str, int], int]
    ) -> Adams:
        max_order = take("max_order", HIGHEST_ORDER)
        max_iters = take("max_iters", self.max_iters)
        if max_order > HIGHEST_ORDER:
            raise ValueError(f"max_order must be at most {HIGHEST_ORDER}, but is {max_order}.")
        has_corrector = self.max_iters > 0
        if has_corrector and any(tolerance is None for tolerance in tolerances):
            raise ValueError("rtol and atol must each be one value, or one for each member of y0.")
        return Adams(
            self.starter,
            max_iters=max_iters if has_corrector else 0,
            max_order=max_order,
            tolerances=tolerances,
            extension=BY_ENDS[interp],
        )

    def step(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        carry: Carry,
        choices: Corrections | None = None,
    ) -> Step:
        if carry.state:
            *earlier, lengths = carry.state
        else:
            earlier = []
            lengths = torch.zeros(0, dtype=torch.float64, device="cpu")
        history = [carry.slope or field(interval.first, z)]
        history += [earlier[i : i + len(z)] for i in range(0, len(earlier), len(z))]
        h = torch.as_tensor(interval.h, dtype=torch.float64, device="cpu").reshape(1)

        if len(history) < _LEAST_HISTORY:
            start = self.starter.step(field, interval, z, Carry(history[0]))
            mean = weighted_sum(1.0, nonzero_terms(self.starter.tableau.b), start.stages)
        else:
            # The times of the slopes, in steps from this step's start.
            nodes = torch.cat([h.new_zeros(1), -lengths.cumsum(0) / h])
            mean = _sum(_quadrature(nodes), history)
            if self.max_iters:
                weights = _quadrature(torch.cat([h.new_ones(1), nodes]))
                mean, choices = self._correct(
                    field, interval, z, mean, weights=weights, history=history, choices=choices
                )

        usable = len(history)
        if choices is not None:
            _, has_converged = choices
            if not has_converged:  # as in torchdiffeq, this lowers the order
                usable -= 1
        count = max(min(usable, self.max_order - 2), 0)
        handed_on = [x for slope in history[:count] for x in slope]
        handed_on.append(torch.cat([h, lengths])[:count])
        z1 = combine(z, interval.h, ((0, 1.0),), [mean])
        return Step(interval, z, z1, [history[0], mean, handed_on], choices)

    def _correct(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        mean: State,
        *,
        weights: Tensor,
        history: list[State],
        choices: Corrections | None,
    ) -> tuple[State, Corrections]:
        """Iterate on the mean slope: mean = Σ weight·slope, over f(t1, z + h·mean) and `history`.

        A replay is given the `choices` of the forward pass, and iterates just as often.
        """
        iterations = self.max_iters if choices is None else choices[0]
        for count in range(1, iterations + 1):
            slope = field(interval.last, combine(z, interval.h, ((0, 1.0),), [mean]))
            before = mean
            mean = _sum(weights, [slope, *history])
            if choices is None and self._has_converged(interval.h, before, mean):
                return mean, (count, True)
        if choices is not None:
            return mean, choices
        warnings.warn(
            "The corrector of the Adams method did not converge, so the solution may be "
            "wrong. Take shorter steps, or use 'rodas5p' if the problem is stiff.",
            stacklevel=2,
        )
        return mean, (self.max_iters, False)

    @torch.no_grad()
    def _has_converged(self, h: Scalar, before: State, after: State) -> bool:
        """Whether two mean slopes give the same change h·mean, within the tolerances."""
        rtols, atols = (x if isinstance(x, list) else [x] * len(after) for x in self.tolerances)
        is_close = []
        for a, b, rtol, atol in zip(before, after, rtols, atols, strict=True):
            difference = (h * (a - b)).abs()
            size = (h * a).abs().maximum((h * b).abs())
            is_close.append((difference < atol + rtol * size).all())
        return bool(torch.stack(is_close).all())

    def next_carry(self, step: Step) -> Carry:
        return Carry(state=step.stages[2])

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        return stage_of(field, step, index)

    def stages_held(self, interpolated: bool, choices: Corrections | None = None) -> int:
        stages = max(self.starter.stage_count, 1 + self.max_iters)
        return stages + 1 if interpolated else stages

    def extra_states(self, size: int) -> int:
        return (2 + self.max_iters) * self.max_order  # each sum stacks the history


def _quadrature(nodes: Tensor) -> Tensor:
    """The integral from 0 to 1 of each node's Lagrange polynomial."""
    points = torch.from_numpy((_NODES + 1) / 2)
    weights = torch.from_numpy(_WEIGHTS / 2)
    is_own = torch.eye(len(nodes), dtype=torch.bool, device="cpu")
    gaps = (nodes[:, None] - nodes).masked_fill(is_own, 1)
    factors = ((points[:, None, None] - nodes) / gaps).masked_fill(is_own, 1)
    return (weights[:, None] * factors.prod(-1)).sum(0)


def _sum(weights: Tensor, slopes: list[State]) -> State:
    """Σ weight·slope, for weights that are a tensor on the host."""
    stacks = (torch.stack(member, -1) for member in zip(*slopes, strict=True))
    return [(x * upload(weights, x.dtype.to_real(), x.device)).sum(-1) for x in stacks]
