"""Error against time and evaluations: rodas5p beside SciPy's Radau and diffrax's Kvaerno pair."""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy.integrate import solve_ivp

import aca
from benchmarks import diffrax_process, plotting
from benchmarks.report import Report, milliseconds, scientific, table
from benchmarks.stiff import kvaerno
from benchmarks.stiff.problems import PROBLEMS, Outcome, Problem
from benchmarks.timing import stopwatch, typical_times

RTOLS = (1e-3, 1e-4, 1e-5)
REFERENCE_RTOL = 1e-10

_TURN_SECONDS = 0.02
_COLOURS = (plotting.BLUE, plotting.RED, plotting.GREEN, plotting.ORANGE)


class Run(NamedTuple):
    solver: str
    rtol: float
    error: float
    seconds: float
    steps: int
    evaluations: int


def rodas5p(problem: Problem, rtol: float) -> Outcome:
    solution = aca.solve(
        lambda t, z: torch.stack(problem.field(z)),
        torch.tensor(problem.z0, dtype=torch.float64),
        method="rodas5p",
        t1=problem.t1,
        rtol=rtol,
        atol=rtol * problem.atol_per_rtol,
    )
    return Outcome(solution.z.numpy(), solution.stats.accepted, solution.stats.nfe_forward)


def radau(problem: Problem, rtol: float) -> Outcome:
    evaluations = 0  # SciPy's own count leaves out the finite differences for its Jacobians

    def field(t: float, z: np.ndarray) -> list[float]:
        nonlocal evaluations
        evaluations += 1
        return problem.field(z)

    atol = rtol * problem.atol_per_rtol
    solution = solve_ivp(field, (0, problem.t1), problem.z0, "Radau", rtol=rtol, atol=atol)
    if not solution.success:
        raise RuntimeError(f"Radau failed on {problem.name}: {solution.message}")
    return Outcome(solution.y[:, -1], len(solution.t) - 1, evaluations)


def _seconds_in(worker: Executor, method: str, problem: Problem, rtol: float) -> float:
    return worker.submit(kvaerno.seconds, method, problem, rtol).result()


def sweep(problem: Problem, repeats: int, worker: Executor, methods: Sequence[str]) -> list[Run]:
    """Every solver at every tolerance. ``worker`` runs ``methods``, which are diffrax's."""
    pending = {
        (method, rtol): worker.submit(kvaerno.solve, method, problem, rtol)
        for method in methods
        for rtol in RTOLS
    }
    exact = radau(problem, REFERENCE_RTOL).z1
    outcomes, stopwatches = {}, {}
    for solver, solve in {"aca rodas5p": rodas5p, "SciPy Radau": radau}.items():
        for rtol in RTOLS:
            key = f"{solver} {rtol}"
            outcomes[key] = solver, rtol, solve(problem, rtol)
            stopwatches[key] = stopwatch(partial(solve, problem, rtol), torch.device("cpu"))
    for (method, rtol), future in pending.items():
        key = f"{method} {rtol}"
        outcomes[key] = f"diffrax {method}", rtol, future.result()
        stopwatches[key] = partial(_seconds_in, worker, method, problem, rtol)
    seconds = typical_times(stopwatches, repeats, _TURN_SECONDS)
    return [
        Run(solver, rtol, float(np.abs(z1 / exact - 1).max()), seconds[key], steps, evaluations)
        for key, (solver, rtol, (z1, steps, evaluations)) in outcomes.items()
    ]


def draw(sweeps: Mapping[str, Sequence[Run]]) -> Figure:
    figure, panels = plotting.panels(2 * len(sweeps), columns=2, inches=(4.8, 3.4))
    costs = {"seconds": "forward solve, seconds", "evaluations": "evaluations of the field"}
    remaining = iter(panels)
    for name, runs in sweeps.items():
        solvers = dict.fromkeys(run.solver for run in runs)
        for cost, label in costs.items():
            axes = next(remaining)
            for solver, colour, marker in zip(solvers, _COLOURS, "os^v", strict=False):
                points = [(getattr(run, cost), run.error) for run in runs if run.solver == solver]
                axes.loglog(*zip(*points, strict=True), marker=marker, color=colour, label=solver)
            axes.set_title(name, loc="left", fontweight="bold")
            axes.set(xlabel=label, ylabel="relative error at the end")
            axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _table(runs: Sequence[Run]) -> str:
    rows = [
        [solver, f"{rtol:g}", scientific(error), milliseconds(seconds), str(steps), str(calls)]
        for solver, rtol, error, seconds, steps, calls in runs
    ]
    return table(["solver", "rtol", "error", "ms", "steps", "evaluations"], rows)


def run(report: Report, repeats: int) -> None:
    methods = kvaerno.METHODS if diffrax_process.is_installed() else ()
    report.add(
        "## Work and precision",
        f"A forward solve in float64, always on the CPU. Times are medians of {repeats} rounds in "
        "which the solvers take turns; diffrax is jitted, and compiling is not timed. The error is "
        "the largest relative one among the components at the end, against Radau at rtol "
        f"{REFERENCE_RTOL:g}. Evaluations are calls of the field. They include Radau's finite "
        "differences, but not the derivative passes by which the others form their Jacobians.",
        "" if methods else 'diffrax is not installed, and was skipped: `pip install -e ".[jax]"`.',
    )
    sweeps = {}
    # JAX gets a process of its own, so that its thread pool and PyTorch's never meet.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        for problem in PROBLEMS:
            sweeps[problem.name] = sweep(problem, repeats, worker, methods)
            report.add(
                f"### {problem.name}",
                f"To t = {problem.t1:g}, with atol = {problem.atol_per_rtol:g} × rtol.",
                _table(sweeps[problem.name]),
            )
    plotting.save(draw(sweeps), report.path.parent / "work-precision.png")
    report.add("![Error against time and evaluations](work-precision.png)")
