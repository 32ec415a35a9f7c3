"""Gradients at the default options, and those that the forward pass's error control cannot see."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import torchdiffeq
from torch import Tensor

import aca
from benchmarks.contenders import ACA, ADJOINT, BACKPROP
from benchmarks.contest import Settings
from benchmarks.diffrax_race import is_installed
from benchmarks.hidden import CASES, Case
from benchmarks.models import KINKS, SMOOTH, WEIGHTS, Model
from benchmarks.report import table

MODELS = SMOOTH | KINKS
_MOST_EVALUATIONS = 200_000  # the continuous adjoint may otherwise never finish


def _ours(func: Any, z0: Tensor, times: Tensor, p: Tensor) -> Tensor:
    return aca.solve(func, z0, t_eval=times).z


def _backprop(func: Any, z0: Tensor, times: Tensor, p: Tensor) -> Tensor:
    return torchdiffeq.odeint(func, z0, times)


def _adjoint(func: Any, z0: Tensor, times: Tensor, p: Tensor) -> Tensor:
    return torchdiffeq.odeint_adjoint(func, z0, times, adjoint_params=[p])


SOLVERS = {ACA: _ours, BACKPROP: _backprop, ADJOINT: _adjoint}


def _gradient(model: Model, solver: Callable[..., Tensor], device: torch.device) -> np.ndarray:
    z0, p, times, weights = (
        torch.tensor(x, dtype=torch.float64, device=device)
        for x in (model.z0, model.p, [0, *model.times], WEIGHTS)
    )
    calls = iter(range(_MOST_EVALUATIONS))

    def func(t: Tensor, z: Tensor) -> Tensor:
        assert next(calls, None) is not None
        return model.func(t, z, p)

    z = solver(func, z0, times, p.requires_grad_())
    return torch.autograd.grad(z[1:, 0] @ weights, p)[0].cpu().numpy()


def _by_diffrax(name: str) -> np.ndarray:
    """This runs in a process of its own. diffrax has no default tolerances, so it gets ours."""
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    model = MODELS[name]

    def loss(p: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, z, p: jnp.stack(model.field(jnp, t, z, p))),
            diffrax.Dopri5(),
            t0=0.0,
            t1=model.end,
            dt0=None,
            y0=jnp.array(model.z0, float),
            args=p,
            saveat=diffrax.SaveAt(ts=model.times),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-9),
        )
        return solution.ys[:, 0] @ WEIGHTS

    return np.asarray(jax.jit(jax.grad(loss))(jnp.array(model.p, float)))


def _error(model: Model, solver: Callable[..., Tensor], device: torch.device) -> float | None:
    try:
        return model.error(_gradient(model, solver, device))
    except AssertionError:  # torchdiffeq's way to fail
        return None


def defaults(settings: Settings) -> Iterator[str]:
    errors = {
        solver: [_error(model, solve, settings.device) for model in MODELS.values()]
        for solver, solve in SOLVERS.items()
    }
    if is_installed():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = zip(MODELS.values(), pool.map(_by_diffrax, MODELS), strict=True)
            errors["diffrax"] = [model.error(gradient) for model, gradient in found]
    rows = [
        [name, *("fails" if x is None else f"{x:.0e}" for x in row)]
        for name, *row in zip(MODELS, *errors.values(), strict=True)
    ]
    right = (sum(x is not None and x < 0.01 for x in column) for column in errors.values())
    rows.append(["within 1%", *(f"{count} of {len(MODELS)}" for count in right)])
    yield "The gradient's error, with dopri5 in float64. diffrax gets rtol=1e-6 and atol=1e-9."
    yield table(["model", *errors], rows)


def _solve_case(case: Case, **options: Any) -> Tensor:
    return aca.solve(case.func, case.z0, {"rtol": 1e-3, "atol": 1e-6}, t1=case.t1, **options).z


def _solve_case_by_torchdiffeq(case: Case, adjoint: bool) -> Tensor:
    odeint = (
        partial(torchdiffeq.odeint_adjoint, adjoint_params=[case.wrt])
        if adjoint
        else torchdiffeq.odeint
    )
    return odeint(case.func, case.z0, torch.tensor([0.0, case.t1]), rtol=1e-3, atol=1e-6)[-1]


CASE_SOLVERS: dict[str, Callable[[Case], Tensor]] = {
    ACA: _solve_case,
    "aca, unrefined": partial(_solve_case, gradient_rtol=math.inf),
    BACKPROP: partial(_solve_case_by_torchdiffeq, adjoint=False),
    ADJOINT: partial(_solve_case_by_torchdiffeq, adjoint=True),
    "aca, tight": partial(_solve_case, rtol=1e-7, atol=1e-10, gradient_rtol=1e-6),
}


def _case_cell(make: Callable[[], Case], solver: Callable[[Case], Tensor]) -> str:
    case = make()
    calls: list[None] = []

    def counted(t: Tensor, z: Tensor) -> Tensor:
        calls.append(None)
        return case.func(t, z)

    try:
        return f"{case.error(solver(case._replace(func=counted))):.1e} / {len(calls)}"
    except AssertionError:  # torchdiffeq's way to fail
        return "fails"


def refinement(settings: Settings) -> list[str]:
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with settings.device:
            rows = [
                [name, *(_case_cell(make, s) for s in CASE_SOLVERS.values())]
                for name, make in CASES.items()
            ]
    finally:
        torch.set_default_dtype(dtype)
    return [
        "Each cell is the gradient's relative error / the evaluations of both passes, with dopri5 "
        "at rtol=1e-3 and atol=1e-6. The last column has rtol=1e-7, atol=1e-10 and "
        "gradient_rtol=1e-6.",
        table(["problem", *CASE_SOLVERS], rows),
    ]
