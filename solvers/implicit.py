"""Implicit Runge-Kutta methods with fixed steps (Hairer and Wanner, sections IV.5, IV.6 and IV.8).

Newton's method solves for all the stages at once. Its unknowns are x_i = z0 + h·k_i, which have the
size of the state, so that their rounding is the state's even in a stiff problem or at rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aca.solvers.algebra import State, detached, from_vector, to_vector
from aca.solvers.interpolation import BY_ENDS, stage_of
from aca.solvers.newton import (
    EXACT_DERIVATIVES,
    MOST_ITERATIONS,
    linear_solve,
    matvec,
    newton,
    with_implicit_gradient,
)
from aca.solvers.order import Array, order_of
from aca.solvers.stepper import (
    Carry,
    ContinuousExtension,
    GivenTolerances,
    Interval,
    Invoke,
    Jacobian,
    Step,
    Stepper,
    Transform,
    VectorField,
)
from aca.solvers.transfer import upload

_OWN_STAGES = 2  # the index of k_1, after the two stages that `BY_ENDS` reads


@dataclass(frozen=True, eq=False)
class ImplicitRungeKutta(Stepper):
    """The method with the stage matrix `a` and the weights `b`."""

    a: Array
    b: Array
    jacobian: Jacobian | None = None
    interp: str | None = None
    """A key of `BY_ENDS`. By default the stages give the interpolant."""
    max_iters: int = MOST_ITERATIONS

    error_order = None

    @property
    def system_states(self) -> int:  # type: ignore[override]
        return len(self.b)

    @cached_property
    def extension(self) -> ContinuousExtension:  # type: ignore[override]
        """For a collocation method, this is its polynomial."""
        if self.interp is not None:
            return BY_ENDS[self.interp]
        degree = min(len(self.b), order_of(self.a, self.b))
        powers = np.vander(self.a.sum(1), degree, increasing=True)
        rows = np.linalg.pinv(powers) / np.arange(1, degree + 1)[:, None]
        rows[-1] += self.b - rows.sum(0)
        return ContinuousExtension([_OWN_STAGES + i for i in range(len(self.b))], rows)

    def with_jacobian(self, jacobian: Jacobian) -> ImplicitRungeKutta:
        return replace(self, jacobian=jacobian)

    def like_torchdiffeq(
        self, interp: str, tolerances: GivenTolerances, take: Callable[[str, int], int]
    ) -> ImplicitRungeKutta:
        return replace(self, interp=interp, max_iters=take("max_iters", MOST_ITERATIONS))

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: None = None
    ) -> Step:
        assert self.jacobian is not None
        equations = _StageEquations(self.a, self.jacobian, field, interval, z)
        start = equations.start
        guess = torch.cat([start.detach()] * len(self.b), -1)
        root = newton(equations.linearize, guess, self.jacobian.is_any, self.max_iters)
        has_failed = ~root.is_found
        matrix = torch.where(has_failed[..., None, None], equations.unit, root.jacobian)
        # This runs without grad too, since a tape finds the field's tensors in plain evaluations.
        x = with_implicit_gradient(
            torch.where(has_failed[..., None], guess, root.point),
            lambda x: linear_solve(matrix, equations.residual(x)),
            EXACT_DERIVATIVES if torch.is_grad_enabled() else 1,
        )
        changes = equations.changes(x)
        change = matvec(changes.mT, upload(self.b, x.dtype, x.device))
        slopes = [from_vector(y / interval.h, z) for y in (change, *changes.unbind(-2))]
        z1 = from_vector(start + change, z)
        return Step(interval, z, z1, [carry.slope, *slopes], has_failed=has_failed)

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        return stage_of(field, step, index)

    def stages_held(self, interpolated: bool, choices: None = None) -> int:
        stages = EXACT_DERIVATIVES * len(self.b) + 1
        return stages + 1 if interpolated else stages

    def extra_states(self, size: int) -> int:
        # Newton's matrix at two points, its inverse and factors, and the temporaries of each.
        return (12 * len(self.b) * size + 8 * EXACT_DERIVATIVES) * len(self.b)


class _StageEquations:
    """x_i - z0 - h·f(t_i, z0 + Σ a_ij·(x_j - z0)) = 0, with the x_i joined in one vector."""

    def __init__(
        self, a: Array, jacobian: Jacobian, field: VectorField, interval: Interval, z: State
    ) -> None:
        self._jacobian = jacobian
        self._field = field
        self._z = z
        self._h = interval.h
        self._times = [interval.time(round(c, 15)) for c in a.sum(1).tolist()]
        start = to_vector(z, jacobian.batch_dims)
        self.start = start
        self._a = upload(a, start.dtype, start.device)
        self.unit = torch.eye(len(a) * start.shape[-1], dtype=start.dtype, device=start.device)

    def changes(self, x: Tensor) -> Tensor:
        """h·k_i, as the rows of a matrix."""
        return x.unflatten(-1, (len(self._a), -1)) - self.start[..., None, :]

    def residual(self, x: Tensor) -> Tensor:
        return self._residual(x, self._evaluate(x, None))

    def linearize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and Newton's matrix, whose block (i, j) is δ_ij·I - h·a_ij·J_i."""
        found = self._evaluate(x, self._linearize)
        jacobians = torch.stack([stage[len(self._z)] for stage in found], -3)
        blocks = jacobians[..., :, :, None, :] * self._a[:, None, :, None]
        matrix = self.unit - detached(self._h) * blocks.reshape(*x.shape[:-1], *self.unit.shape)
        return self._residual(x, found).detach(), matrix.detach()

    @torch.no_grad()
    def _linearize(self, invoke: Invoke, t: Tensor, z: State) -> State:
        """No gradient flows through Newton's matrix, so the field needs no second derivative."""
        return self._jacobian.linearize(invoke, t, z)

    def _evaluate(self, x: Tensor, transform: Transform | None) -> list[State]:
        """The field, or its `transform`, at the input of each stage."""
        changes = self.changes(x).mT
        return [
            self._field(t, from_vector(self.start + matvec(changes, row), self._z), transform)
            for t, row in zip(self._times, self._a, strict=True)
        ]

    def _residual(self, x: Tensor, found: list[State]) -> Tensor:
        slopes = [to_vector(stage[: len(self._z)], self._jacobian.batch_dims) for stage in found]
        return self.changes(x).flatten(-2) - self._h * torch.cat(slopes, -1)


def collocation(*nodes: float) -> ImplicitRungeKutta:
    """The method whose polynomial has the field's slope at these fractions of the step."""
    ends = np.array([*nodes, 1.0])
    powers = np.arange(1, len(nodes) + 1)
    integrals = ends[:, None] ** powers / powers  # of 1, θ, θ² and so on, from 0 to each end
    rows = integrals @ np.linalg.inv(np.vander(nodes, increasing=True))
    return ImplicitRungeKutta(rows[:-1], rows[-1])


def stiffly_accurate(*rows: list[float]) -> ImplicitRungeKutta:
    """The method whose result is its last stage."""
    return ImplicitRungeKutta(np.array(rows, float), np.array(rows[-1], float))
