"""Everything that can be entered in a comparison. All solve under the same error norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
import torchdiffeq
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import aca
from benchmarks import EXPLICIT_WORKLOADS, TRANSFORMER_WORKLOADS, loops
from benchmarks.gradients import Solver, differentiate, members, nest_like
from benchmarks.memory import measure
from benchmarks.workloads import State, Workload


def odeint_solver(odeint: Callable[..., State] = torchdiffeq.odeint, **keywords: Any) -> Solver:
    """For any function that has the signature of ``torchdiffeq.odeint``."""

    def solve(workload: Workload) -> State:
        tolerances = {"rtol": workload.rtol, "atol": workload.atol}
        paths = odeint(workload.func, workload.z0, workload.times, **tolerances, **keywords)
        return nest_like(workload.z0, [path[1:] for path in members(paths)])

    return solve


def odeint_with_checkpoint(func: Callable[..., State], *arguments: Any, **keywords: Any) -> State:
    """``torchdiffeq.odeint``, which keeps only the input of each evaluation."""
    return torchdiffeq.odeint(
        partial(checkpoint, func, use_reentrant=False), *arguments, **keywords
    )


def loop_solver(loop: loops.Loop) -> Solver:
    """For a workload from t = 0 to 1 whose options have a fixed-step ``method`` and ``h``."""

    def solve(workload: Workload) -> State:
        (z0,) = members(workload.z0)
        method = cast(str, workload.options["method"])
        h = cast(float, workload.options["h"])
        return loop(workload.func, z0, method, round(1 / h))

    return solve


class _Row:
    """A state as the single row of a matrix, which is one system to torchode.

    With a row for each sample torchode would control each sample's error on its own. That is a
    stricter demand than the other solvers meet, and would count against it.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.sizes = [part.numel() for part in members(state)]

    def pack(self, state: State) -> Tensor:
        rows = [part.reshape(1, -1) for part in members(state)]
        return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)

    def split(self, row: Tensor) -> tuple[Tensor, ...]:
        return (row,) if len(self.sizes) == 1 else row.split(self.sizes, dim=-1)

    def unpack(self, row: Tensor) -> State:
        pairs = zip(self.split(row), members(self.state), strict=True)
        return nest_like(self.state, [part.view_as(like) for part, like in pairs])

    def largest_rms(self, row: Tensor) -> Tensor:
        norms = [part.norm(dim=1) / part.shape[1] ** 0.5 for part in self.split(row)]
        return norms[0] if len(norms) == 1 else torch.stack(norms).amax(dim=0)


def solve_with_torchode(workload: Workload) -> State:
    """Eager backpropagation with the step sizes held constant, as in the other solvers."""
    import torchode  # here, so that the other contenders run without it

    if workload.options.get("per_sample"):
        return _solve_each_with_torchode(workload)
    row = _Row(workload.z0)
    term = torchode.ODETerm(lambda t, y: row.pack(workload.func(t[0], row.unpack(y))))
    controller = torchode.IntegralController(
        workload.atol, workload.rtol, term=term, norm=row.largest_rms
    )
    solver = torchode.AutoDiffAdjoint(
        torchode.Dopri5(term=term), controller, backprop_through_step_size_control=False
    ).to(workload.times.device)
    times = workload.times
    t_eval = times[None, 1:] if len(times) > 2 else None
    solution = solver.solve(
        torchode.InitialValueProblem(row.pack(workload.z0), times[:1], times[-1:], t_eval)
    )
    status = torchode.Status(int(solution.status))
    if status != torchode.Status.SUCCESS:
        raise RuntimeError(status.name)
    return nest_like(workload.z0, row.split(solution.ys[0]))


def _solve_each_with_torchode(workload: Workload) -> State:
    """A row for each sample, with its own times and its own steps."""
    import torchode

    term = torchode.ODETerm(workload.func)
    controller = torchode.IntegralController(workload.atol, workload.rtol, term=term)
    solver = torchode.AutoDiffAdjoint(
        torchode.Dopri5(term=term), controller, backprop_through_step_size_control=False
    ).to(workload.times.device)
    times = workload.times
    solution = solver.solve(
        torchode.InitialValueProblem(workload.z0, times[0], times[-1], times[1:].T.contiguous())
    )
    if solution.status.any():
        raise RuntimeError(torchode.Status(int(solution.status.max())).name)
    return solution.ys.transpose(0, 1)


BUDGET = "12MiB"
AMPLE = "8GiB"
ACA, BACKPROP, ADJOINT = "aca", "torchdiffeq.odeint", "torchdiffeq.odeint_adjoint"


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    solver: Solver
    only_on: tuple[str, ...] = ()  # the workloads that it is meant for, if not all
    compiled: bool = False


def _options(workload: Workload, options: dict[str, Any]) -> dict[str, Any]:
    later = workload.times[1:]
    span: dict[str, Any] = {"t_eval": later} if len(later) > 1 else {"t1": float(later)}
    given = workload.options | options
    tolerances = {} if "h" in given else {"rtol": workload.rtol, "atol": workload.atol}
    return {**span, **tolerances, **given}


def aca_solution(workload: Workload, **options: Any) -> aca.Solution:
    return aca.solve(workload.func, workload.z0, _options(workload, options))


def prepared_solver() -> Solver:
    latest: list[aca.Prepared] = []

    def solve(workload: Workload) -> State:
        if not latest or latest[0].func is not workload.func:
            latest[:] = [aca.prepare(workload.func, workload.z0, _options(workload, {}))]
        return latest[0](workload.z0).z

    return solve


def aca_solver(**options: Any) -> Solver:
    def solve(workload: Workload) -> State:
        return aca_solution(workload, **options).z

    return solve


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("torchdiffeq", "torchdiffeq.odeint", odeint_solver()),
        Contender(
            "torchdiffeq-adjoint",
            "torchdiffeq.odeint_adjoint",
            odeint_solver(torchdiffeq.odeint_adjoint, adjoint_options={"norm": "seminorm"}),
        ),
        Contender(
            "torchdiffeq-checkpoint",
            "torchdiffeq.odeint, torch.utils.checkpoint",
            odeint_solver(odeint_with_checkpoint),
        ),
        Contender(
            "loop-each-step",
            "loop, checkpoint each step",
            loop_solver(loops.checkpoint_each_step),
            only_on=TRANSFORMER_WORKLOADS,
        ),
        Contender(
            "loop-each-call",
            "loop, checkpoint each call",
            loop_solver(loops.checkpoint_each_call),
            only_on=TRANSFORMER_WORKLOADS,
        ),
        Contender("torchode", "torchode", solve_with_torchode, (*EXPLICIT_WORKLOADS, "irregular")),
        Contender("aca", "aca", aca_solver()),
        Contender("unchecked", "aca, gradient_rtol=inf", aca_solver(gradient_rtol=math.inf)),
        Contender("backprop", "aca, backprop", aca_solver(gradient="backprop")),
        Contender("stagewise", "aca, stagewise", aca_solver(gradient="stagewise")),
        Contender("checkpoints", "aca, checkpoints=8", aca_solver(checkpoints=8)),
        Contender(
            "stagewise-checkpoints",
            "aca, stagewise, checkpoints=8",
            aca_solver(gradient="stagewise", checkpoints=8),
        ),
        Contender(
            "budget",
            f"aca, memory_budget={BUDGET}",
            aca_solver(memory_budget=BUDGET),
            only_on=("pde",),
        ),
        Contender("kept", "aca, room for every graph", aca_solver(memory_budget=AMPLE)),
        Contender("half-kept", "aca, half that room", aca_solver()),  # `entered` sets its budget
        Contender("aca-odeint", "aca.odeint", odeint_solver(aca.odeint)),
        Contender(
            "reversible",
            "aca, reversible (method alf)",
            aca_solver(gradient="reversible", method="alf"),
        ),
        Contender("compiled", "aca, compile=True", aca_solver(compile=True), compiled=True),
        Contender("prepared", "aca.prepare", prepared_solver(), compiled=True),
    )
}


def entered(names: Sequence[str], workload_name: str, workload: Workload) -> list[Contender]:
    chosen = [CONTENDERS[name] for name in names]
    if "half-kept" in names:
        solve = partial(differentiate, CONTENDERS["kept"].solver, workload)
        half = aca_solver(memory_budget=measure(solve, workload.times.device).peak // 2)
        chosen = [replace(x, solver=half) if x.name == "half-kept" else x for x in chosen]
    return [x for x in chosen if not x.only_on or workload_name in x.only_on]
