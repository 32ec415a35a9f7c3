"""Adams methods with fixed steps (Hairer, Nørsett and Wanner, sections III.1 and III.5).

A step integrates the polynomial through the latest slopes. Its weights follow from the lengths of
those steps, so an uneven grid keeps the order. The order rises with the history, as in torchdiffeq,
and the first two steps are the 3/8 rule's.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca.solvers.algebra import State, combine, nonzero_terms, weighted_sum
from aca.solvers.interpolation import BY_ENDS, stage_of
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, ContinuousExtension, Interval, Step, Stepper, VectorField
from aca.solvers.transfer import upload

HIGHEST_ORDER = 12
_LEAST_HISTORY = 3
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(HIGHEST_ORDER // 2)  # exact for those degrees


@dataclass(frozen=True, eq=False)
class Adams(Stepper):
    """Adams-Bashforth, and with `max_iters` the Adams-Moulton corrector by fixed-point iteration.

    `Carry.state` is the earlier slopes, the latest first, and then one tensor of their steps'
    sizes. `Step.choices` is the number of corrections, and whether they converged.
    """

    starter: RungeKutta
    max_iters: int = 0
    max_order: int = HIGHEST_ORDER
    tolerances: tuple[Any, Any] = (1e-7, 1e-9)
    """`rtol` and `atol` of the corrector: each a number, or a list with a value per member."""
    extension: ContinuousExtension = BY_ENDS["cubic"]

    error_order = None

    @property
    def carried_states(self) -> int:  # type: ignore[override]
        return max(self.max_order - 2, 1)

    def like_torchdiffeq(
        self, interp: str, tolerances: Any, take: Callable[[str, Any], Any]
    ) -> Adams:
        max_order, max_iters = take("max_order", HIGHEST_ORDER), take("max_iters", self.max_iters)
        if max_order > HIGHEST_ORDER:
            raise ValueError(f"max_order must be at most {HIGHEST_ORDER}, but is {max_order}.")
        corrections = max_iters if self.max_iters else 0
        return Adams(self.starter, corrections, max_order, tolerances, BY_ENDS[interp])

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        *earlier, lengths = carry.state or [torch.zeros(0, dtype=torch.float64, device="cpu")]
        history = [carry.slope or field(interval.first, z)]
        history += [earlier[i : i + len(z)] for i in range(0, len(earlier), len(z))]
        h = torch.as_tensor(interval.h, dtype=torch.float64, device="cpu").reshape(1)
        if len(history) < _LEAST_HISTORY:
            start = self.starter.step(field, interval, z, Carry(history[0]))
            mean = weighted_sum(1.0, nonzero_terms(self.starter.tableau.b), start.stages)
        else:
            nodes = torch.cat([h.new_zeros(1), -lengths.cumsum(0) / h])
            mean = _sum(_quadrature(nodes), history)
            if self.max_iters:
                weights = _quadrature(torch.cat([h.new_ones(1), nodes]))
                mean, choices = self._correct(field, interval, z, mean, weights, history, choices)
        # As in torchdiffeq, a corrector that has not converged lowers the order.
        kept = min(len(history) - (choices is not None and not choices[1]), self.max_order - 2)
        handed_on = [x for slope in history[: max(kept, 0)] for x in slope]
        handed_on.append(torch.cat([h, lengths])[: max(kept, 0)])
        z1 = combine(z, interval.h, ((0, 1.0),), [mean])
        return Step(interval, z, z1, [history[0], mean, handed_on], choices)

    def _correct(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        mean: State,
        weights: Tensor,
        history: list[State],
        choices: tuple[int, bool] | None,
    ) -> tuple[State, tuple[int, bool]]:
        for count in range(1, (choices[0] if choices else self.max_iters) + 1):
            slope = field(interval.last, combine(z, interval.h, ((0, 1.0),), [mean]))
            before, mean = mean, _sum(weights, [slope, *history])
            if choices is None and self._has_converged(interval.h, before, mean):
                return mean, (count, True)
        if choices is None:
            warnings.warn(
                "The corrector of the Adams method did not converge, so the solution may be "
                "wrong. Take shorter steps, or use 'rodas5p' if the problem is stiff.",
                stacklevel=2,
            )
        return mean, choices or (self.max_iters, False)

    @torch.no_grad()
    def _has_converged(self, h: Any, before: State, after: State) -> bool:
        rtols, atols = (x if isinstance(x, list) else [x] * len(after) for x in self.tolerances)
        is_close = [
            ((h * (a - b)).abs() < atol + rtol * (h * a).abs().maximum((h * b).abs())).all()
            for a, b, rtol, atol in zip(before, after, rtols, atols, strict=True)
        ]
        return bool(torch.stack(is_close).all())

    def next_carry(self, step: Step) -> Carry:
        return Carry(state=step.stages[2])

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        return stage_of(field, step, index)

    def stages_held(self, interpolated: bool, choices: Any = None) -> int:
        return max(self.starter.stage_count, 1 + self.max_iters) + interpolated

    def extra_states(self, size: int) -> int:
        return (2 + self.max_iters) * self.max_order  # each sum stacks the history


def _quadrature(nodes: Tensor) -> Tensor:
    """The integral from 0 to 1 of each node's Lagrange polynomial."""
    points, weights = (torch.from_numpy(x) for x in ((_NODES + 1) / 2, _WEIGHTS / 2))
    is_own = torch.eye(len(nodes), dtype=torch.bool, device="cpu")
    gaps = (nodes[:, None] - nodes).masked_fill(is_own, 1)
    factors = ((points[:, None, None] - nodes) / gaps).masked_fill(is_own, 1)
    return (weights[:, None] * factors.prod(-1)).sum(0)


def _sum(weights: Tensor, slopes: list[State]) -> State:
    stacks = (torch.stack(member, -1) for member in zip(*slopes, strict=True))
    return [(x * upload(weights, x.dtype.to_real(), x.device)).sum(-1) for x in stacks]
