"""Fitting a stiff method to one problem, and refusing the problems that it cannot solve."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._field.field import Field
from aca._field.side_effects import torch_accessors
from aca._field.watchers import DispatchWatcher, Draw, watching_draws
from aca._options import method_name
from aca._problem.problem import Problem
from aca._stepping.stiff.constraints import Constraints, no_root
from aca._stepping.stiff.jacobian import Linearizer
from aca._stepping.stiff.spectrum import PowerIteration
from aca._torch.host import is_any, to_host
from aca._torch.transforms import vmap_active
from aca.solvers.algebra import State, real_size, to_vector
from aca.solvers.chebyshev import Chebyshev
from aca.solvers.newton import EXACT_DERIVATIVES
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.stepper import Invoke, Jacobian, Stepper

P = TypeVar("P", bound=Problem)

_LARGEST_DENSE = 4096  # real numbers in the state; its Jacobian then takes 128 MiB in float64
_MOST_ENTRIES = 2**27  # of a batch's Jacobians; a step holds some ten times that


def fit_stepper(problem: P) -> P:
    """The problem, with its stiff stepper given the spectral radius or the Jacobian it needs."""
    stepper = problem.stepper
    field = problem.field
    options = problem.options
    field.second_call_context = partial(_refusing_draws, options.method, field.layout.device)
    if isinstance(stepper, Chebyshev):
        span = abs(problem.extent.end - problem.extent.start)
        if not math.isfinite(span):
            span = 1.0
        radius = PowerIteration(span, is_adaptive=options.grid is None)
        return replace(problem, stepper=Chebyshev(radius))

    batch_dims = int(options.per_sample)
    _refuse_large_jacobians(problem, batch_dims)
    constraints = None
    if options.mass is not None:
        one_sample = [x.new_empty(x.shape[batch_dims:]) for x in problem.z0]
        field.call.mass = build_mass(options.mass, one_sample)
        constraints = Constraints.of(field.call, batch_dims)
    jacobian = Jacobian(Linearizer(field.call, batch_dims), batch_dims, is_any, vmap_active())
    fitted = stepper.with_jacobian(jacobian)
    return replace(problem, stepper=fitted, constraints=constraints)


def _refuse_large_jacobians(problem: Problem, batch_dims: int) -> None:
    system_states = problem.stepper.system_states
    most = _LARGEST_DENSE // system_states
    size = sum(real_size(x, batch_dims) for x in problem.z0)
    if size > most:
        raise OptionError(
            f"{method_name(problem.options)} forms a dense Jacobian, so the state may hold at most "
            f"{most} real numbers, but it has {size}. Use 'rkc' for a large diffusive "
            "system, or per_sample=True for a batch of small ones."
        )
    if not batch_dims:
        return
    entries = len(problem.z0[0]) * (size * system_states) ** 2
    if entries > _MOST_ENTRIES:
        raise OptionError(
            f"{method_name(problem.options)} forms a dense Jacobian for each sample. They may have "
            f"{_MOST_ENTRIES:,} entries in all, but would have {entries:,}. Solve fewer samples at "
            "a time."
        )


def _refusing_draws(method: object, device: torch.device) -> DispatchWatcher:
    """A watcher that raises if an operation changes the state of a random generator."""

    def refuse(draw: Draw) -> object:
        generator = draw.keywords.get("generator")
        if generator is not None:
            getters = [generator.get_state]
        else:
            getters = [get for get, _ in torch_accessors(device)]
        before = [get() for get in getters]
        result = draw()
        after = (get() for get in getters)
        if not all(map(torch.equal, before, after)):
            raise OptionError(
                f"method={method!r} needs derivatives of func, but func draws random numbers at "
                "every call. Draw them once before the solve, put dropout in eval mode, or use a "
                "fixed-step explicit method."
            )
        return result

    return watching_draws(refuse)


def with_constant_member(stepper: Stepper, field: Field) -> Stepper:
    """The stepper for `field`, whose state has one more member, which has no slope."""
    if not isinstance(stepper, Rosenbrock):  # an implicit method takes it as any other member
        return stepper
    linearizer = Linearizer(field.call, stepper.batch_dims)

    def linearize(invoke: Invoke, t: Tensor, z: State) -> State:
        *moving, constant = z
        found = linearizer(lambda t, x: invoke(t, [*x, constant])[:-1], t, moving)
        slope = found[: len(moving)]
        matrices = found[len(moving) :]
        return [*slope, torch.zeros_like(constant), *matrices]

    return replace(stepper, linearize=linearize, constant_members=1)


def with_consistent_start(problem: P) -> P:
    """The problem with a `z0` that meets the constraints. This is plain, differentiable code.

    The algebraic variables of the given `z0` are only a guess.
    """
    if problem.constraints is None or problem.is_empty_batch:
        return problem
    field = problem.field
    z0 = problem.z0
    consistent = problem.constraints.transform(len(z0), EXACT_DERIVATIVES)
    time = field.time(problem.timeline.first_time())

    # These calls do not count as the field's first, which is the one to watch.
    was_watching = field.watches_next_call
    field.watches_next_call = False
    found = consistent(field.invoke, time, z0)
    field.watches_next_call = was_watching

    dims = int(problem.options.per_sample)
    is_lost = to_vector(found, dims).isnan().any(-1) & to_vector(z0, dims).isfinite().all(-1)
    if is_any(is_lost):
        cause = no_root()
        cause.samples = np.flatnonzero(to_host([is_lost])[0]).tolist() if dims else []
        raise cause
    return replace(problem, z0=found)


# The `mass` option: checked, and laid out for the state as one real vector.


def build_mass(given: object, z0: State) -> Tensor:
    """The mass, of shape (n, n), or its diagonal. `z0` is one sample's, with n real numbers."""
    count = sum(x.numel() for x in z0)
    like = to_vector(z0)
    allowed = (
        f"a finite matrix of shape [{count}, {count}], or its diagonal, over the flattened state"
    )
    try:
        mass = _as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise bad_value("mass", given, allowed) from None
    if mass.dim() == 0:
        mass = mass.reshape(1)
    if mass.shape not in ((count,), (count, count)) or is_any(~mass.isfinite()):
        raise bad_value("mass", given, allowed)
    if not any(x.is_complex() for x in z0):
        if mass.is_complex():
            raise bad_value("mass", given, "real, like the state")
        return mass.to(like)
    return _on_real_parts(mass.to(like.device), z0).to(like)


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    if isinstance(value, list | tuple):  # `torch.tensor` would drop the graphs of its items
        return torch.stack([_as_tensor(item).cpu() for item in value])
    return torch.as_tensor(np.asarray(value) * 1.0, device="cpu")


def _on_real_parts(mass: Tensor, z0: State) -> Tensor:
    """The same linear map, acting on the real and imaginary parts of the elements.

    Between two complex elements, an entry a + bi becomes the block [[a, -b], [b, a]].
    """
    widths = torch.cat(
        [torch.full((x.numel(),), 2 if x.is_complex() else 1, device=x.device) for x in z0]
    )
    # For each real number, the element that it belongs to, and 0 or 1 for its part of that.
    element = torch.repeat_interleave(widths)
    part = torch.arange(len(element), device=mass.device) - (widths.cumsum(0) - widths)[element]
    matrix = mass.diag() if mass.dim() == 1 else mass
    entries = matrix[element][:, element]
    turn = part[:, None] - part
    of_real = entries.real * (turn == 0)
    of_imaginary = entries.imag * turn if entries.is_complex() else 0
    return of_real + of_imaginary
