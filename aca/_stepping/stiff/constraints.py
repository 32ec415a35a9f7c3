"""Solving for the algebraic variables of M·z' = f, where the mass M is singular.

The equations are combined into those that have a derivative, K·M·z' = K·f, and the constraints,
0 = C·f. Each row is zero in K or in C. A consistent state keeps M·z, and meets the constraints. So
it is the root of K·M·(z - given) + C·f(z), whose Jacobian is K·M + C·J. That matrix is regular if
and only if the equations have index 1 (Hairer and Wanner, section VI.1).
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._errors import Interrupted, OptionError, SolveError
from aca._field.field import Call
from aca._stepping.stiff.jacobian import Linearizer
from aca._torch.host import is_any, to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, from_vector, noise_like, product, to_vector
from aca.solvers.newton import Linearize, Root, linear_solve, matvec, newton, with_implicit_gradient
from aca.solvers.stepper import Invoke, Transform

_SINGULAR = 100  # roundings; a pivot below this, in rows of size one, is taken for zero

_HIGHER_INDEX = (
    "With this mass the equations are not of index 1{where}: the constraints cannot be solved for "
    "the variables that mass leaves without a derivative. Each constraint must involve those. "
    "Differentiate one that does not, until it does."
)


class Constraints:
    """The constraints of one solve. It holds no graph, and no tensor of the state.

    For a state of n real numbers, `rows` is K + C, of shape (n, n), and `is_constraint` marks the
    rows of C. `inverse` is the pseudo-inverse of the mass.
    """

    def __init__(
        self, call: Call, rows: Tensor, is_constraint: Tensor, inverse: Tensor, batch_dims: int
    ) -> None:
        self._call = call
        self._batch_dims = batch_dims
        self._inverse = inverse
        self._k = rows * ~is_constraint[:, None]
        self._c = rows * is_constraint[:, None]
        self._linearize = Linearizer(call, batch_dims)

    @classmethod
    def of(cls, call: Call, batch_dims: int) -> Constraints | None:
        """None if the mass is regular."""
        assert call.mass is not None
        mass = call.mass.detach()
        # Rows of one size keep a small capacitance from looking like none.
        size = mass.abs() if mass.dim() == 1 else mass.abs().amax(1)
        scale = 1 / torch.where(size > 0, size, 1.0)
        if mass.dim() == 1:
            rows = scale.diag()
            is_constraint = mass == 0
            inverse = torch.where(is_constraint, 0.0, 1 / mass).diag()
        else:
            rounding = 4 * len(mass) * torch.finfo(mass.dtype).eps
            left, sizes, right = torch.linalg.svd(scale[:, None] * mass)
            rows = left.t() * scale
            is_constraint = sizes <= rounding * sizes[0]
            # The pseudo-inverse. `pinv` would put its tolerance on the device in float64.
            inverse = product(right.t() * torch.where(is_constraint, 0.0, 1 / sizes), rows)
        if not is_any(is_constraint):
            return None
        return cls(call, rows, is_constraint, inverse, batch_dims)

    def transform(self, members: int, orders: int, due: Tensor | None = None) -> Transform:
        """From a state to the consistent one, whose first `orders` derivatives are exact.

        Only the first `members` move, and only the samples that are `due`; None means all. One
        that has no consistent state gets NaN.
        """

        def consistent(invoke: Invoke, t: Tensor, z: State) -> State:
            constant = z[members:]

            def invoke_moving(t: Tensor, moving: State) -> State:
                return invoke(t, [*moving, *constant])[:members]

            found = self._solve(invoke_moving, t, z[:members], orders, due)
            return [*found, *constant]

        return consistent

    def _solve(self, invoke: Invoke, t: Tensor, z: State, orders: int, due: Tensor | None) -> State:
        """The root x of K·M·(x - z) + C·f(t, x). For a sample that is not `due`, that of x - z."""
        assert self._call.mass is not None
        dims = self._batch_dims
        mass = self._call.mass
        if mass.dim() != 2:
            mass = mass.diag()
        given = to_vector(z, dims)
        c = self._c if due is None else self._c * due[..., None, None]
        unit = torch.eye(len(mass), dtype=mass.dtype, device=mass.device)
        k_mass = product(self._k, mass)
        if due is not None:
            k_mass = torch.where(due[..., None, None], k_mass, unit)

        def linearize(x: Tensor) -> tuple[Tensor, Tensor]:
            found = self._linearize(invoke, t.detach(), from_vector(x, z))
            slope = to_vector(found[: len(z)], dims)
            jacobian = found[len(z)]
            residual = matvec(k_mass, x - given) + matvec(c, slope)
            return residual.detach(), (k_mass + c @ jacobian).detach()

        root = self._root(linearize, given.detach(), mass.detach())
        matrix = torch.where(root.is_found[..., None, None], root.jacobian, unit)

        def newton_step(x: Tensor) -> Tensor:
            slope = to_vector(invoke(t.clone(), [y.clone() for y in from_vector(x, z)]), dims)
            # This term is zero, but tells how a learned mass turns the constraints.
            slope = slope - matvec(mass, matvec(self._inverse, slope.detach()))
            residual = matvec(k_mass, x - given) + matvec(c, slope)
            return linear_solve(matrix, residual)

        x = root.point
        if torch.is_grad_enabled() or transforms_active():
            x = with_implicit_gradient(x, newton_step, orders)
        return from_vector(x.masked_fill(~root.is_found[..., None], math.nan), z)

    def _root(self, linearize: Linearize, guess: Tensor, mass: Tensor) -> Root:
        """Newton's method, with a second try from elsewhere. Raises if the index is not 1."""
        root = newton(linearize, guess, is_any)
        is_bad = ~root.is_found | _is_singular(root.jacobian)
        if not is_any(is_bad):
            return root

        # The guess may lie where a constraint is flat, as 0 does for y³ = 1.
        away = 0.3 * (1 + guess.abs()) * (1 + 0.1 * noise_like([guess])[0])
        away = away - matvec(self._inverse, matvec(mass, away))  # so that M·z stays as it is
        retry = torch.where(is_bad[..., None], guess + away, root.point)
        root = newton(linearize, retry, is_any)
        _, jacobian_at_retry = linearize(retry)
        is_singular = _is_singular(jacobian_at_retry) & _is_singular(root.jacobian)
        if is_any(is_singular):
            sample = to_host([is_singular])[0].argmax() % len(guess)
            where = f" in sample {sample}" if self._batch_dims else ""
            raise OptionError(_HIGHER_INDEX.format(where=where))
        return root


def no_root() -> Interrupted:
    return Interrupted(
        SolveError,
        "Newton's method finds no state that meets the constraints of mass",
        "Check that they have a root. The state's own values of the variables that mass leaves "
        "without a derivative are the first guess, so give better ones.",
    )


def _is_singular(matrix: Tensor) -> Tensor:
    """Whether a pivot is within rounding of zero, once the rows and columns have size one."""
    for axis in (-1, -2):
        size = matrix.abs().amax(axis, keepdim=True)
        matrix = matrix / torch.where(size > 0, size, 1.0)
    pivots = torch.linalg.lu_factor_ex(matrix)[0].diagonal(0, -2, -1)
    return pivots.abs().amin(-1) <= _SINGULAR * torch.finfo(matrix.dtype).eps
