"""Rodas5P, a Rosenbrock method for stiff systems (Hairer and Wanner, section IV.7).

Each stage solves one linear system, with no Newton iteration. So a step is a fixed sequence of
operations, which replays exactly. Gradients flow through the Jacobian too.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca.solvers import rodas5p
from aca.solvers.algebra import (
    Scalar,
    State,
    cast_like,
    combine,
    detached,
    from_vector,
    maximum,
    minimum,
    nonzero_terms,
    product,
    sign,
    to_vector,
    weighted_sum,
    where,
)
from aca.solvers.newton import matvec
from aca.solvers.stepper import (
    Carry,
    ContinuousExtension,
    Interval,
    Jacobian,
    Step,
    Stepper,
    Transform,
    VectorField,
)
from aca.solvers.tolerance import Tolerance
from aca.solvers.transfer import is_plain

_INPUTS = [nonzero_terms(row) for row in rodas5p.A]
_COUPLINGS = [nonzero_terms([rodas5p.GAMMA * c for c in row]) for row in rodas5p.C]
_CHANGE = [*rodas5p.A[-1], 1.0]
DENSE_ROWS = np.array([_CHANGE, *rodas5p.H])
# The interpolant is z0 + θ·(z1 - z0) + (θ - θ²)·K_1 + (θ² - θ³)·K_2 + (θ³ - θ⁴)·K_3.
_DENSE_WEIGHTS = np.array([[1, 1, 0, 0], [0, -1, 1, 0], [0, 0, -1, 1], [0, 0, 0, -1]], float)
_LARGEST_INVERSE = 16  # unknowns; a batch of systems up to this size is inverted
ROUNDINGS = 32  # that a step's large coefficients leave in its error estimate; 21 have been seen
PARALLEL = 1e-4  # the squared sine of an angle that is too small to show a rotation
_POWERS = np.arange(1, 5)
# The weights of the u_i in the interpolant's change at θ = 1/2, and in its derivative by θ there.
MIDDLE = nonzero_terms((0.5**_POWERS @ _DENSE_WEIGHTS @ DENSE_ROWS).tolist())
MIDDLE_RATE = nonzero_terms((_POWERS * 0.5 ** (_POWERS - 1) @ _DENSE_WEIGHTS @ DENSE_ROWS).tolist())


class Linearization(NamedTuple):
    """The equation M·z' = f at one point, on the state as a vector."""

    jacobian: Tensor
    time_derivative: Tensor
    """∂f/∂t. It is empty if the field reads t in a way that autograd cannot follow."""
    mass: Tensor | None = None
    """A matrix, or its diagonal. None stands for the identity."""

    def times_mass(self, vector: Tensor) -> Tensor:
        if self.mass is None:
            return vector
        if self.mass.dim() == 1:
            return self.mass * vector
        return matvec(self.mass, vector)

    def mass_matrix(self) -> Tensor:
        mass = self.jacobian.new_ones(self.jacobian.shape[-1]) if self.mass is None else self.mass
        return mass if mass.dim() == 2 else mass.diag()

    def in_unit_time(self, h: Tensor) -> Linearization:
        """The same for M·dz/ds = h·f, where t = t0 + s·h. Each sample has its own h."""
        h = h.to(self.jacobian.dtype)[..., None]
        jacobian = self.jacobian * h[..., None]
        if self.mass is not None:  # M alone may be singular, and a step of h = 0 must stay finite
            unit = torch.eye(jacobian.shape[-1], dtype=h.dtype, device=h.device)
            jacobian = torch.where(h[..., None] == 0, -unit, jacobian)
        return Linearization(jacobian, self.time_derivative * (h * h), self.mass)


@dataclass(frozen=True, eq=False)
class Rosenbrock(Stepper):
    """The stepper for Rodas5P."""

    linearize: Transform | None = None
    """Returns the members of the slope, and then the parts of a `Linearization`."""
    batch_dims: int = 0
    """1 if each sample is a system of its own."""
    inverts: bool = False
    """Whether to avoid `lu_solve`, whose results are wrong under nested `vmap` (torch 2.14)."""
    constant_members: int = 0
    """How many members, the last ones, have no slope. They stay out of the linear systems."""
    settles: bool = False
    """Whether it solves for a steady state, near which the slopes are nothing but rounding."""

    error_order = 5
    system_states = 1
    takes_mass = True
    extension = ContinuousExtension([0, 1, 2, 3], _DENSE_WEIGHTS)
    advice = "If the problem is not stiff, 'dopri5' is cheaper."

    @property
    def damping(self) -> Rosenbrock:
        return self

    def with_jacobian(self, jacobian: Jacobian) -> Rosenbrock:
        return replace(
            self,
            linearize=jacobian.linearize,
            batch_dims=jacobian.batch_dims,
            inverts=jacobian.is_vmapped,
        )

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        found = field(t, z, self.linearize)
        slope = found[: len(z)]
        linearization = Linearization(*found[len(z) :])
        return Carry(slope, linearization=linearization)

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: None = None
    ) -> Step:
        """Solve for each stage u_i in turn. The module `rodas5p` has the formulas."""
        h = interval.h
        start = [self._vector(z)]
        slope = self._vector(carry.slope)
        system = _System(carry.linearization, h, self.inverts)
        drift = self._time_derivative(field, interval, z, carry)
        increments: list[State] = []
        point = start
        for inputs, couplings, time, d in zip(
            _INPUTS, _COUPLINGS, rodas5p.TIMES, rodas5p.D, strict=True
        ):
            if inputs:
                point = combine(start, 1.0, inputs, increments)
                slope = self._vector(field(interval.time(time), self._state(point[0], z)))
            right = rodas5p.GAMMA * h * (slope + h * d * drift if d else slope)
            if couplings:
                right = right + carry.linearization.times_mass(
                    weighted_sum(1.0, couplings, increments)[0]
                )
            increments.append([system.solve(right)])
        z1 = self._state(point[0] + increments[-1][0], z)
        return _RosenbrockStep(interval, z, z1, increments, system=system)

    def in_unit_time(
        self, field: VectorField, interval: Interval, z: State, carry: Carry
    ) -> Linearization:
        drift = self._time_derivative(field, interval, z, carry)
        return carry.linearization._replace(time_derivative=drift).in_unit_time(interval.h)

    def graph_key(self, carry: Carry) -> Hashable:
        knows_drift = carry.linearization.time_derivative.numel() > 0
        return type(self), self.constant_members, self.settles, knows_drift

    def errors(self, field: VectorField, step: Step) -> list[State]:
        return [self._change(step.stages[-1][0], step.z0)]

    @torch.no_grad()
    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        """The error at the step's end, or that of its interpolant, whichever is larger.

        A stiff mode is exact at the end of a step of any length, and so the end alone would allow
        steps that cannot be interpolated. The residual in the middle shows that.
        """
        assert isinstance(step, _RosenbrockStep)
        system = step.system
        h = step.interval.h
        z = step.z0
        (middle,) = combine([self._vector(z)], 1.0, MIDDLE, step.stages)
        slope = self._vector(field(step.interval.time(0.5), self._state(middle, z)))
        rate = system.linearization.times_mass(weighted_sum(1.0, MIDDLE_RATE, step.stages)[0])
        miss = system.solve(rodas5p.GAMMA * (h * slope - rate))
        error = torch.maximum(step.stages[-1][0].abs(), miss.abs())

        # An error that is the rounding of the step's own change does not shrink with the step.
        rounded = (self._vector(step.z1) - self._vector(z)).abs()
        if self.settles:
            # Near a steady state, the step's whole change comes from rounding the state.
            sizes = self._vector(z).abs()
            of_slope = matvec(system.linearization.jacobian.abs(), sizes)
            of_state = system.solve(rodas5p.GAMMA * h * of_slope).abs()
            rounded = rounded.maximum(of_state.minimum(sizes.amax(-1, keepdim=True)))
        tolerated = tolerance.scale(z, step.z1)
        scale = [
            allowed.maximum(ROUNDINGS * torch.finfo(x.dtype).eps * x.abs())
            for allowed, x in zip(tolerated, self._change(rounded, z), strict=True)
        ]
        return detached(tolerance.size(self._change(error, z), scale))

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        terms = nonzero_terms(DENSE_ROWS[index].tolist())
        return self._change(weighted_sum(1 / step.interval.h, terms, step.stages)[0], step.z0)

    @torch.no_grad()
    def damp(self, step: Step, cotangent: State) -> tuple[State, State]:
        assert isinstance(step, _RosenbrockStep)
        linearization = step.system.linearization
        solved = step.system.solve(self._vector(cotangent), adjoint=True)
        of_z = solved
        if linearization.mass is not None:
            transposed = linearization._replace(mass=linearization.mass.t())
            of_z = transposed.times_mass(solved)
        of_slope = rodas5p.GAMMA * step.interval.h * solved
        return self._change(of_z, cotangent), self._change(of_slope, cotangent)

    def has_mass(self, step: Step) -> bool:
        assert isinstance(step, _RosenbrockStep)
        return step.system.linearization.mass is not None

    def survival(self, cotangent: State, once: State, twice: State) -> Tensor:
        # Fit twice = a·once + b·cotangent. The roots of μ² = a·μ + b are 1 / (1 - γ·h·ρ).
        u, v, w = map(self._vector, (cotangent, once, twice))
        u, v, w = (x / u.norm(dim=-1, keepdim=True) for x in (u, v, w))
        uv = (u * v).sum(-1)
        uw = (u * w).sum(-1)
        vv = (v * v).sum(-1)
        vw = (v * w).sum(-1)
        spread = vv - uv * uv
        a = (vw - uv * uw) / spread
        b = (uw * vv - uv * vw) / spread
        oscillates = (spread > PARALLEL * vv) & (a * a + 4 * b < 0)
        growth = (1 + a / (2 * b)) / rodas5p.GAMMA  # the real part of h·ρ
        return torch.where(oscillates, growth.clamp(max=0).exp(), 0.0)

    def stages_held(self, interpolated: bool, choices: None = None) -> int:
        return len(_INPUTS) + 1

    def extra_states(self, size: int) -> int:
        # The Jacobian, the matrix and its factors, and the gradients and temporaries of each.
        return 14 * size + 4 * len(_INPUTS)

    def _time_derivative(
        self, field: VectorField, interval: Interval, z: State, carry: Carry
    ) -> Tensor:
        """∂f/∂t. If autograd could not find it, this takes a finite difference into the step."""
        known = carry.linearization.time_derivative
        if known.shape == carry.linearization.jacobian.shape[:-1]:
            return known
        slope = self._vector(carry.slope)
        t = detached(interval.start)
        h = detached(interval.h)
        delta = math.sqrt(torch.finfo(slope.dtype).eps) * maximum(abs(t), abs(h))
        delta = minimum(delta, abs(h) / 2) * sign(h)
        change = self._vector(field(interval.first + delta, z)) - slope
        delta = cast_like(where(delta == 0, 1.0, delta), slope)
        return change / (delta[..., None] if self.batch_dims else delta)

    def _vector(self, members: State) -> Tensor:
        """The members that are not constant, as one vector for each system."""
        moving = len(members) - self.constant_members
        return to_vector(members[:moving], self.batch_dims)

    def _state(self, vector: Tensor, z: State) -> State:
        """The inverse of `_vector`, with the constant members of `z`."""
        moving = len(z) - self.constant_members
        return from_vector(vector, z[:moving]) + z[moving:]

    def _change(self, vector: Tensor, like: State) -> State:
        """The inverse of `_vector`, with zeros for the constant members."""
        moving = len(like) - self.constant_members
        return from_vector(vector, like[:moving]) + list(map(torch.zeros_like, like[moving:]))


class _System:
    """M - h·γ·J, factorised. If it is singular the solutions are not finite, so the step fails."""

    def __init__(self, linearization: Linearization, h: Scalar, inverts: bool) -> None:
        self.linearization = linearization
        matrix = linearization.mass_matrix() - rodas5p.GAMMA * h * linearization.jacobian
        # The `_ex` forms do not wait for the device. For many small systems, a product with the
        # inverse is several times faster than substitution, above all in the backward pass.
        self._inverts = inverts or (matrix.dim() == 3 and matrix.shape[-1] <= _LARGEST_INVERSE)
        self._matrix: Tensor | None = None
        """The matrix, if `_Solve` gives it its gradient."""
        if self._inverts:
            self._factors = torch.linalg.inv_ex(matrix)[:-1]
            return
        if matrix.requires_grad and is_plain(matrix):
            # The derivative of a factorisation costs many times as much, and is not needed.
            self._matrix = matrix
            matrix = matrix.detach()
        self._factors = torch.linalg.lu_factor_ex(matrix)[:-1]

    def solve(self, vector: Tensor, adjoint: bool = False) -> Tensor:
        """The system's solution for this right side; with `adjoint`, that of its transpose."""
        column = vector.unsqueeze(-1)
        if self._inverts:
            (inverse,) = self._factors
            return product(inverse.mT if adjoint else inverse, column).squeeze(-1)
        if self._matrix is not None and torch.is_grad_enabled():
            return _Solve.apply(self._matrix, vector, self._factors, adjoint)
        return torch.linalg.lu_solve(*self._factors, column, adjoint=adjoint).squeeze(-1)


class _Solve(torch.autograd.Function):
    """A⁻¹·b from the LU factors of A. Its pullback is a transposed solve and an outer product."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, vector: Tensor, factors: Sequence[Tensor], adjoint: bool
    ) -> Tensor:
        column = torch.linalg.lu_solve(*factors, vector[..., None], adjoint=adjoint)
        solution = column[..., 0].clone()
        ctx.save_for_backward(matrix, solution, *factors)
        ctx.adjoint = adjoint
        return solution

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor, None, None]:
        matrix, solution, *factors = ctx.saved_tensors
        if torch.is_grad_enabled():
            transposed = matrix if ctx.adjoint else matrix.mT
            of_vector = torch.linalg.solve(transposed, cotangent.unsqueeze(-1))
        else:
            of_vector = torch.linalg.lu_solve(
                *factors, cotangent.unsqueeze(-1), adjoint=not ctx.adjoint
            )
        of_matrix = -of_vector * solution.unsqueeze(-2)
        if ctx.adjoint:
            of_matrix = of_matrix.mT
        return of_matrix, of_vector.squeeze(-1), None, None


@dataclass(slots=True)
class _RosenbrockStep(Step):
    """Its stages are the vectors u_i."""

    system: _System = field(kw_only=True)
