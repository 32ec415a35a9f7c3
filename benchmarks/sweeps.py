"""Gradient error as the span, the tolerance or the method varies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torchdiffeq
from matplotlib.axes import Axes
from torch import Tensor, nn

from benchmarks import plotting
from benchmarks.contenders import ACA, ADJOINT, BACKPROP, Contender, aca_solver, odeint_solver
from benchmarks.contest import Result, Settings, check
from benchmarks.gradients import Gradient, converted
from benchmarks.plotting import STYLES
from benchmarks.report import bullets, notes, scientific, table
from benchmarks.workloads import Workload, make

ATOL_PER_RTOL = 1e-3
"""The ratio in aca's default tolerances."""


_TORCHDIFFEQ_NAMES = {
    "heun_euler": "adaptive_heun",
    "fehlberg2": "fehlberg2",
    "bosh3": "bosh3",
    "dopri5": "dopri5",
    "dopri8": "dopri8",
}


def contenders(method: str = "dopri5") -> list[Contender]:
    """The adjoint keeps its default norm, which unlike its seminorm controls the error in dL/dθ."""
    solvers = {ACA: aca_solver(method=method)}
    if theirs := _TORCHDIFFEQ_NAMES.get(method):
        solvers[BACKPROP] = odeint_solver(method=theirs)
        solvers[ADJOINT] = odeint_solver(torchdiffeq.odeint_adjoint, method=theirs)
    return [Contender(name, name, solver) for name, solver in solvers.items()]


class Case(NamedTuple):
    workload: Workload
    closed_form: Gradient | None = None


def _double(values: float | list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


class Power(nn.Module):
    """z' = k·zⁿ."""

    def __init__(self, k: float, n: int) -> None:
        super().__init__()
        self.k = nn.Parameter(_double(k))
        self.n = n

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.k * z**self.n


class VanDerPol(nn.Module):
    def __init__(self, mu: float) -> None:
        super().__init__()
        self.mu = nn.Parameter(_double(mu))

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        x, v = z
        return torch.stack([v, self.mu * (1 - x * x) * v - x])


def _workload(func: nn.Module, z0: list[float], end: float, rtol: float) -> Workload:
    return Workload(func, _double(z0), _double([0.0, end]), rtol, rtol * ATOL_PER_RTOL)


def exponential(k: float, end: float, rtol: float) -> Case:
    """The ACA paper's toy problem: z' = kz from z0 = 1, so the loss z(T)² is z0²·exp(2kT)."""
    loss = _double(math.exp(2 * k * end))
    truth = Gradient(loss, z0=[2 * loss], parameters=[2 * end * loss])
    return Case(_workload(Power(k, 1), [1.0], end, rtol), truth)


def contracting(end: float, rtol: float) -> Case:
    """z' = kz³ with k = -1 from z0 = 10, so the loss z(T)² is 1 / (1/z0² - 2kT)."""
    k, z0 = -1.0, 10.0
    loss = _double(1 / (z0**-2 - 2 * k * end))
    truth = Gradient(loss, z0=[2 * loss**2 / z0**3], parameters=[2 * end * loss**2])
    return Case(_workload(Power(k, 3), [z0], end, rtol), truth)


def van_der_pol(end: float, rtol: float) -> Case:
    """The limit cycle attracts forwards in time, and so repels backwards."""
    return Case(_workload(VanDerPol(1.0), [2.0, 0.0], end, rtol))


def pde(end: float) -> Case:
    """The float32 workload, stopped at ``end``."""
    return Case(replace(make("pde"), times=torch.tensor([0.0, end])))


Curves = dict[str, list[Result]]
"""For each solver, a result at each value of a sweep."""


@dataclass(frozen=True)
class Sweep:
    title: str
    variable: str
    values: Sequence[float]
    case: Callable[[float], Case]

    def show(self, value: float) -> str:
        return scientific(value).replace(".0", "") if self.variable == "rtol" else f"{value:g}"


_SPANS = (1, 2, 4, 6, 8, 10)
_RTOLS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9)

SWEEPS = (
    Sweep("z' = z, T = 10", "rtol", _RTOLS, partial(exponential, 1, 10)),
    Sweep("z' = -z, T = 10", "rtol", _RTOLS, partial(exponential, -1, 10)),
    Sweep("z' = -z, rtol 1e-5", "T", _SPANS, partial(exponential, -1, rtol=1e-5)),
    Sweep("van der Pol, rtol 1e-5", "T", (2, 5, 10, 15, 20), partial(van_der_pol, rtol=1e-5)),
    Sweep("z' = -z³ from 10, T = 10", "rtol", _RTOLS, partial(contracting, 10)),
    Sweep("pde, rtol 1e-4", "T", (0.5, 1, 2, 4, 30), pde),
)


def run_sweep(sweep: Sweep, settings: Settings) -> Curves:
    curves: Curves = {}
    for value in sweep.values:
        case = sweep.case(value)
        workload = converted(case.workload, device=settings.device)
        truth = case.closed_form or settings.reference(workload)
        for contender in contenders():
            curves.setdefault(contender.name, []).append(check(contender, workload, truth))
    return curves


def _table(sweep: Sweep, curves: Curves) -> str:
    rows = [
        [sweep.show(value), *map(_cell, results)]
        for value, *results in zip(sweep.values, *curves.values(), strict=True)
    ]
    return table([sweep.variable, *curves], rows)


def _cell(result: Result) -> str:
    return " / ".join(map(scientific, result.error)) if result.error else "failed"


def _failures(sweep: Sweep, curves: Curves) -> str:
    return bullets(
        f"{name} failed at {sweep.variable} = {sweep.show(value)}. {result.failure}."
        for name, results in curves.items()
        for value, result in zip(sweep.values, results, strict=True)
        if result.failure
    )


def _draw(axes: Axes, sweep: Sweep, curves: Curves) -> None:
    for name, results in curves.items():
        errors = [max(result.error) if result.error else math.nan for result in results]
        axes.plot(sweep.values, errors, label=name, **STYLES[name])
        failed = [x for x, result in zip(sweep.values, results, strict=True) if result.failure]
        if failed:
            axes.plot(
                failed,
                [1.0] * len(failed),
                "x",
                color=STYLES[name]["color"],
                markeredgewidth=2,
                transform=axes.get_xaxis_transform(),
                clip_on=False,
                label=f"{name} failed",
            )
    axes.set_title(sweep.title, pad=10)
    axes.set(xlabel=sweep.variable, ylabel="relative gradient error", yscale="log")
    if max(sweep.values) > 20 * min(sweep.values):
        axes.set_xscale("log")


def sweeps(settings: Settings) -> list[str]:
    figure, panels = plotting.panels(len(SWEEPS), columns=3)
    blocks = ["Each cell is the error in dL/dz0 / in dL/dθ. The plot shows the larger of the two."]
    for axes, sweep in zip(panels, SWEEPS, strict=True):
        curves = run_sweep(sweep, settings)
        _draw(axes, sweep, curves)
        blocks += [f"## {sweep.title}", _table(sweep, curves), _failures(sweep, curves)]
    return [*blocks, plotting.save(figure, settings.out / "sweeps.png", "Gradient error")]


# A low order needs thousands of steps for what a high one does in tens, so it stops sooner.
METHOD_RTOLS: dict[str, Sequence[float]] = {
    "heun_euler": (1e-1, 1e-2, 1e-3, 1e-4),
    "fehlberg2": (1e-3, 1e-4, 1e-5, 1e-6),
    "alf": (1e-1, 1e-2, 1e-3, 1e-4),
    "bosh3": (1e-3, 1e-4, 1e-5, 1e-6),
    "dopri5": (1e-3, 1e-5, 1e-7, 1e-9),
    "tsit5": (1e-3, 1e-5, 1e-7, 1e-9),
    "dopri8": (1e-3, 1e-5, 1e-7, 1e-9),
}
_REFERENCE_RTOL = 1e-10  # which the reference tightens further

Runs = Mapping[str, Mapping[float, Mapping[str, Result]]]
"""Results by method, rtol and solver."""


def _at(workload: Workload, rtol: float) -> Workload:
    return replace(workload, rtol=rtol, atol=rtol * ATOL_PER_RTOL)


def run_methods(rtols: Mapping[str, Sequence[float]], settings: Settings) -> Runs:
    workload = converted(settings.workload("tiny"), dtype=torch.float64)
    reference = settings.reference(_at(workload, _REFERENCE_RTOL))
    return {
        method: {
            rtol: {x.name: check(x, _at(workload, rtol), reference) for x in contenders(method)}
            for rtol in tolerances
        }
        for method, tolerances in rtols.items()
    }


def _method_cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.error is None:
        return "failed"
    return f"{scientific(max(result.error))} / {sum(result.evaluations or ())}"


def _method_table(runs: Runs) -> str:
    solvers = (ACA, BACKPROP, ADJOINT)
    rows = [
        [
            method,
            scientific(rtol).replace(".0", ""),
            *(_method_cell(results.get(s)) for s in solvers),
        ]
        for method, by_rtol in runs.items()
        for rtol, results in by_rtol.items()
    ]
    return table(["method", "rtol", *solvers], rows)


def methods(settings: Settings) -> Iterator[str]:
    runs = run_methods(METHOD_RTOLS, settings)
    yield (
        "The tiny workload in float64. Each cell is the larger of the errors in dL/dz0 and dL/dθ / "
        "the evaluations of both passes. An empty cell is a method that torchdiffeq lacks."
    )
    yield _method_table(runs)
    yield notes(r for by_rtol in runs.values() for row in by_rtol.values() for r in row.values())
