"""Everything that can be entered in a comparison, by the name that the command line uses."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torchdiffeq

import aca
from benchmarks.gradients import Solver, differentiate
from benchmarks.memory import measure
from benchmarks.peers import odeint_solver, odeint_with_checkpoint, solve_with_torchode
from benchmarks.workloads import State, Workload, make

BUDGET = "12MiB"
AMPLE = "8GiB"


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    solver: Solver
    only_on: str | None = None  # the one workload that its settings are meant for
    compiled: bool = False


def _options(workload: Workload, options: dict[str, Any]) -> dict[str, Any]:
    later = workload.times[1:]
    span: dict[str, Any] = {"t_eval": later} if len(later) > 1 else {"t1": float(later)}
    tolerances = {} if "h" in options else {"rtol": workload.rtol, "atol": workload.atol}
    return {**span, **tolerances, **workload.options, **options}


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
        Contender("torchode", "torchode", solve_with_torchode),
        Contender("aca", "aca", aca_solver()),
        Contender("aca-odeint-adjoint", "aca.odeint_adjoint", odeint_solver(aca.odeint_adjoint)),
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
            only_on="pde",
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
        Contender(
            "compiled-kept",
            "aca, compile=True, room for every graph",
            aca_solver(compile=True, memory_budget=AMPLE),
            compiled=True,
        ),
        Contender("prepared", "aca.prepare", prepared_solver(), compiled=True),
    )
}


def entered(names: list[str], workload_name: str) -> list[Contender]:
    chosen = [CONTENDERS[name] for name in names]
    if "half-kept" in names:
        solve = partial(differentiate, CONTENDERS["kept"].solver, make(workload_name))
        half = aca_solver(memory_budget=measure(solve).peak // 2)
        chosen = [replace(x, solver=half) if x.name == "half-kept" else x for x in chosen]
    return [contender for contender in chosen if contender.only_on in (None, workload_name)]
