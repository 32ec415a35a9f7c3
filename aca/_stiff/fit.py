"""Fitting a stiff method to one problem, and refusing the problems that it cannot solve."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._problem.field import Field
from aca._problem.problem import Problem
from aca._problem.tolerances import build_tolerance
from aca._stiff.jacobian import Linearizer
from aca._stiff.mass import build_mass, require_consistent
from aca._stiff.spectrum import PowerIteration
from aca._torch.autograd import AroundDraws
from aca._torch.transforms import vmap_active
from aca.solvers.chebyshev import Chebyshev
from aca.solvers.combine import State
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.stepper import Invoke, Stepper
from aca.solvers.vector import real_size

P = TypeVar("P", bound=Problem)

_LARGEST_DENSE = 4096  # real numbers in the state; its Jacobian then takes 128 MiB in float64
_MOST_ENTRIES = 2**27  # of a batch's Jacobians; a step holds some ten times that


def fit_stepper(problem: P) -> P:
    """The problem with a stepper that knows what it needs to of it. Most need nothing."""
    stepper, field, z0, options = problem.stepper, problem.field, problem.z0, problem.options
    if not isinstance(stepper, Rosenbrock | Chebyshev):
        return problem
    field.second_call_context = partial(_refusing_draws, options.method, field.layout.device)
    if isinstance(stepper, Chebyshev):
        span = abs(problem.extent.end - problem.extent.start)
        radius = PowerIteration(span if math.isfinite(span) else 1.0, options.grid is None)
        return replace(problem, stepper=Chebyshev(radius))
    batch_dims = int(options.per_sample)
    if (size := sum(real_size(x, batch_dims) for x in z0)) > _LARGEST_DENSE:
        raise OptionError(
            f"method='rodas5p' forms a dense Jacobian, so the state may hold at most "
            f"{_LARGEST_DENSE} real numbers, but it has {size}. Use 'rkc' for a large diffusive "
            "system, or per_sample=True for a batch of small ones."
        )
    if batch_dims and (entries := len(z0[0]) * size**2) > _MOST_ENTRIES:
        raise OptionError(
            f"method='rodas5p' forms a dense Jacobian for each sample. They may have "
            f"{_MOST_ENTRIES:,} entries in all, but would have {entries:,}. Solve fewer samples at "
            "a time."
        )
    check_start = None
    if options.mass is not None:
        field.call.mass = mass = build_mass(
            options.mass, [x.new_empty(x.shape[batch_dims:]) for x in z0]
        )
        tolerance = build_tolerance(replace(options, process_group=None, norm=None), field.layout)
        check_start = partial(require_consistent, mass, tolerance)
    linearizer = Linearizer(field.call, check_start, batch_dims)
    return replace(problem, stepper=Rosenbrock(linearizer, batch_dims, vmap_active()))


def _refusing_draws(method: object, device: torch.device) -> AroundDraws:
    def states(own: torch.Generator | None) -> list[Tensor]:
        if own is not None or device.type in ("cpu", "meta"):
            return [(own or torch.default_generator).get_state()]
        return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]

    def refuse(draw: Callable[[], Any], args: Any) -> Any:
        own = getattr(draw, "keywords", {}).get("generator")
        before, result = states(own), draw()
        if not all(map(torch.equal, before, states(own))):
            raise OptionError(
                f"method={method!r} needs derivatives of func, but func draws random numbers at "
                "every call. Draw them once before the solve, put dropout in eval mode, or use a "
                "fixed-step explicit method."
            )
        return result

    return AroundDraws(refuse)


def with_constant_member(stepper: Stepper, field: Field) -> Stepper:
    """The stepper for `field`, whose state has one more member, which has no slope."""
    if not isinstance(stepper, Rosenbrock):
        return stepper
    linearizer = Linearizer(field.call, None, stepper.batch_dims)

    def linearize(invoke: Invoke, t: Tensor, z: State) -> State:
        found = linearizer(lambda t, moving: invoke(t, [*moving, z[-1]])[:-1], t, z[:-1])
        return [*found[: len(z) - 1], torch.zeros_like(z[-1]), *found[len(z) - 1 :]]

    return replace(stepper, linearize=linearize, constant_members=1)
