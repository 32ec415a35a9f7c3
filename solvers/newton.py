"""Newton's method, damped, for one system or for a batch of them (Deuflhard, 2004, section 3.3).

It builds no graph. `with_implicit_gradient` differentiates a root by the implicit function theorem.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

EXACT_DERIVATIVES = 3
"""The order up to which the derivatives of a root are exact."""

MOST_ITERATIONS = 800  # on exp(x), each gains only 1, and x may be 709
_STALLED = 1e-3  # below this damping, a looser test accepts the root
_LEAST_DAMPING = 1e-8

Linearize = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a point to the residual and its Jacobian. Vectors lie along the last axis."""


class Root(NamedTuple):
    point: Tensor
    jacobian: Tensor
    """That of the residual, within rounding of the point."""
    is_found: Tensor
    """A mask, with an entry for each system."""


@torch.no_grad()
def newton(
    linearize: Linearize,
    guess: Tensor,
    is_any: Callable[[Tensor], bool],
    iterations: int = MOST_ITERATIONS,
) -> Root:
    """A root of the residual, by the steps x -= damping·J⁻¹·residual from `guess`.

    `guess` is (*batch, unknowns). `is_any` tells the host whether a mask has any element set.
    """
    x = guess
    residual, jacobian = linearize(guess)
    step = linear_solve(jacobian, residual)
    damping = torch.ones_like(guess[..., :1])
    eps = torch.finfo(x.dtype).eps
    for _ in range(iterations + 1):
        # The last step squares the error. An element also has the rounding of those it depends on.
        inverse = torch.linalg.inv_ex(jacobian)[0].abs()
        sizes = matvec(inverse, matvec(jacobian.abs(), x.abs()))
        allowed = eps**0.5 * x.abs() + 16 * eps * (sizes + eps * guess.abs())
        allowed = torch.where(damping < _STALLED, eps**0.5 * sizes.maximum(guess.abs()), allowed)
        is_found = ((step.abs() <= allowed) & step.isfinite()).all(-1, keepdim=True)
        goes_on = ~is_found & _length(step).isfinite() & (damping > _LEAST_DAMPING)
        if not is_any(goes_on):
            break

        trial = torch.where(goes_on, x - damping * step, x)
        residual, at_trial = linearize(trial)
        next_step = linear_solve(at_trial, residual)
        # This test does not depend on how the equations are scaled.
        is_nearer = _length(linear_solve(jacobian, residual)) < _length(step)
        improves = goes_on & is_nearer & _length(next_step).isfinite()
        x = torch.where(improves, trial, x)
        step = torch.where(improves, next_step, step)
        jacobian = torch.where(improves[..., None], at_trial, jacobian)
        damping = torch.where(improves, (2 * damping).clamp(max=1), damping / 4)
    return Root(torch.where(is_found, x - step, x), jacobian, is_found[..., 0])


def matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    """The product of each matrix and its vector. It avoids `@`, which autocast would round."""
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def linear_solve(matrix: Tensor, vector: Tensor) -> Tensor:
    """matrix⁻¹·vector. A singular matrix gives values that are not finite."""
    return torch.linalg.solve_ex(matrix, vector[..., None])[0][..., 0]


def with_implicit_gradient(
    root: Tensor, newton_step: Callable[[Tensor], Tensor], orders: int
) -> Tensor:
    """A root, with the gradient that the implicit function theorem gives it.

    `newton_step(x)` is the residual at x, with its graph, divided by its constant derivative at the
    root. Only the graph of these steps is used, so they leave the root where it is. Each makes one
    more order of its derivatives exact.
    """
    for _ in range(orders):
        step = newton_step(root)
        root = root - (step - step.detach())
    return root


def _length(vector: Tensor) -> Tensor:
    return vector.abs().amax(-1, keepdim=True)
