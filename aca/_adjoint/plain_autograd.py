"""The route without a tape: the loop runs as plain PyTorch code, and autograd follows it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from aca._adjoint.drivers import Driver
from aca._adjoint.refine.forward import limiting_steps
from aca._adjoint.route import Parts
from aca._errors import OptionError, warn
from aca._field.state import flatten
from aca._options import changed
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._torch.transforms import forward_mode_active, has_graph, transforms_active
from aca.solvers.algebra import State


def solve_by_autograd(problem: Problem, driver: Driver, parts: Parts) -> Solution:
    is_transformed = transforms_active()
    problem = replace(problem, z0=list(map(_alias_for_first_call, problem.z0)))
    carry = driver.start(problem, problem.field)
    if is_transformed and problem.gradient != "backprop":
        parts.stats.gradient = "backprop"
        _warn_of_reverse_mode(problem, problem.z0 + carry.slope)
    differentiates = torch.is_grad_enabled() or forward_mode_active()
    problem = parts.fit_and_check(problem, carry.slope, differentiates)
    if is_transformed:
        problem = limiting_steps(problem)  # no backward pass of ours will refine them
    return with_kept_count(driver.run(problem, carry).solution())


def with_kept_count(solution: Solution) -> Solution:
    """Note in its stats that a solution with a graph has that of every step."""
    if any(map(has_graph, flatten([solution.z, solution.z1]))):
        solution.stats.kept = solution.stats.accepted
    return solution


def _alias_for_first_call(member: Tensor) -> Tensor:
    """An alias of a member of z0.

    A field may differentiate with respect to its input. If that were z0 itself, the derivative
    would also run through every captured tensor that was computed from z0.
    """
    is_followed = torch.is_grad_enabled() or transforms_active()
    return member.view_as(member) if is_followed else member.detach()


def _warn_of_reverse_mode(problem: Problem, tensors: State) -> None:
    """Under `torch.func`, forward mode needs no tape, but reverse mode keeps every graph.

    `tensors` are z0 and the first slope. They have graphs only in reverse mode.
    """
    if not (torch.is_grad_enabled() and any(map(has_graph, tensors))):
        return
    advice = (
        "Use backward() for the adjoint's memory, or jvp or jacfwd with nothing that requires grad"
    )
    for name in changed(problem.options, "checkpoints", "memory_budget"):
        raise OptionError(
            f"{name} cannot be combined with reverse mode under torch.func, which keeps every "
            f"step's graph. {advice}."
        )
    warn(
        "Under torch.func transforms, reverse mode keeps every step's graph, so memory grows with "
        f'the number of steps. {advice}. gradient="backprop" turns this warning off.'
    )
