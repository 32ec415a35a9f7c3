"""The gradients of the textbook models, with every solver at its defaults."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import torchdiffeq
from torch import Tensor

import aca
from benchmarks.accuracy.models import KINKS, SMOOTH, WEIGHTS, Model
from benchmarks.accuracy.study import ACA, ADJOINT, BACKPROP, Settings
from benchmarks.diffrax_process import is_installed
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


def _timed(gradient: Callable[[], np.ndarray], repeats: int) -> tuple[np.ndarray, float] | None:
    """The gradient and its median time, or None if the solver gives up."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        try:
            found = gradient()
        except AssertionError:  # torchdiffeq's way to fail
            return None
        seconds.append(time.perf_counter() - start)
    return found, median(seconds)


def _by_diffrax(name: str, repeats: int) -> tuple[np.ndarray, float] | None:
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

    gradient, p = jax.jit(jax.grad(loss)), jnp.array(model.p, float)
    gradient(p)  # compiles
    return _timed(lambda: np.asarray(gradient(p)), repeats)


def defaults(settings: Settings) -> list[str]:
    rows, right = [], dict.fromkeys([*SOLVERS, *["diffrax"] * is_installed()], 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name, model in MODELS.items():
            gradients = (partial(_gradient, model, x, settings.device) for x in SOLVERS.values())
            results = [_timed(gradient, settings.repeats) for gradient in gradients]
            if is_installed():
                results.append(pool.submit(_by_diffrax, name, settings.repeats).result())
            rows.append([name, *(_cell(model, result) for result in results)])
            for solver, result in zip(right, results, strict=True):
                right[solver] += result is not None and model.error(result[0]) < 0.01
    rows.append(["within 1%", *(f"{count} of {len(MODELS)}" for count in right.values())])
    return [
        "## Textbook models at the defaults",
        "Each cell is the gradient's error / the milliseconds of both passes, with dopri5 in "
        "float64. diffrax is jitted, with rtol=1e-6 and atol=1e-9.",
        table(["model", *right], rows),
    ]


def _cell(model: Model, result: tuple[np.ndarray, float] | None) -> str:
    if result is None:
        return "fails"
    milliseconds = 1000 * result[1]
    return f"{model.error(result[0]):.0e} / {milliseconds:.{int(milliseconds < 10)}f}"
