"""The stiff methods: rkc beside dopri5, and rodas5p beside SciPy's Radau and diffrax."""

from __future__ import annotations

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy.integrate import solve_ivp

import aca
from benchmarks import plotting
from benchmarks.contenders import Contender, aca_solver
from benchmarks.contest import Settings, compete, stopwatch, typical_times
from benchmarks.diffrax_race import is_installed
from benchmarks.report import milliseconds, results_table, scientific, table
from benchmarks.targets import targets_table


class Problem(NamedTuple):
    name: str
    field: Callable[[Any], list[Any]]  # from the state to the components of its derivative
    z0: tuple[float, ...]
    t1: float
    atol_per_rtol: float


class Outcome(NamedTuple):
    z1: np.ndarray
    steps: int  # accepted
    evaluations: int


def _robertson(z: Any) -> list[Any]:
    a, b, c = z
    r1, r2, r3 = 0.04 * a, 3e7 * b * b, 1e4 * b * c
    return [r3 - r1, r1 - r2 - r3, r2]


def _van_der_pol(z: Any) -> list[Any]:
    x, v = z
    return [v, 1000 * (1 - x * x) * v - x]


PROBLEMS = (
    Problem("Robertson", _robertson, (1.0, 0.0, 0.0), 1e5, 1e-4),
    Problem("van der Pol, μ = 1000", _van_der_pol, (2.0, 0.0), 1e3, 1e-2),  # one jump, at t = 807
)


# The next three functions run in a worker process, and only that imports JAX.

DIFFRAX_METHODS = ("Kvaerno3", "Kvaerno5")

_evaluations: list[None] = []


@cache
def _jitted(method: str, problem: Problem, counting: bool) -> Any:
    """The solve as a function of rtol. Counting is slow, so the timed program does without it."""
    import diffrax
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)

    def field(t: Any, z: Any, args: None) -> Any:
        if counting:
            jax.debug.callback(lambda: _evaluations.append(None))
        return jax.numpy.stack(problem.field(z))

    def solve(rtol: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            getattr(diffrax, method)(),
            0.0,
            problem.t1,
            None,
            jax.numpy.array(problem.z0),
            stepsize_controller=diffrax.PIDController(rtol, rtol * problem.atol_per_rtol),
            max_steps=100_000,
        )
        return solution.ys[-1], solution.stats["num_accepted_steps"]

    quick_to_compile = {"xla_backend_optimization_level": 0}
    return jax.jit(solve, compiler_options=quick_to_compile if counting else None)


def _kvaerno(method: str, problem: Problem, rtol: float) -> Outcome:
    """Counts the evaluations, and compiles the program that `_kvaerno_seconds` times."""
    import jax

    _evaluations.clear()
    jax.block_until_ready(_jitted(method, problem, True)(rtol))
    jax.effects_barrier()
    z1, steps = _jitted(method, problem, False)(rtol)
    return Outcome(np.array(z1), int(steps), len(_evaluations))


def _kvaerno_seconds(method: str, problem: Problem, rtol: float) -> float:
    program = _jitted(method, problem, False)
    start = time.perf_counter()
    program(rtol)[0].block_until_ready()
    return time.perf_counter() - start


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
    return worker.submit(_kvaerno_seconds, method, problem, rtol).result()


def sweep(problem: Problem, repeats: int, worker: Executor, methods: Sequence[str]) -> list[Run]:
    """Every solver at every tolerance. ``worker`` runs ``methods``, which are diffrax's."""
    pending = {
        (method, rtol): worker.submit(_kvaerno, method, problem, rtol)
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
    return figure


def _table(runs: Sequence[Run]) -> str:
    rows = [
        [solver, f"{rtol:g}", scientific(error), milliseconds(seconds), str(steps), str(calls)]
        for solver, rtol, error, seconds, steps, calls in runs
    ]
    return table(["solver", "rtol", "error", "ms", "steps", "evaluations"], rows)


def stiff(settings: Settings) -> Iterator[str]:
    workload = settings.workload("diffusion")
    explicit = aca_solver(method="dopri5", gradient_rtol=math.inf)
    contenders = [
        Contender("unchecked", "dopri5, gradient_rtol=inf", explicit),
        Contender("rkc", "rkc", aca_solver()),
    ]
    reference = settings.reference(workload)
    results = compete(contenders, workload, reference, settings.repeats, with_memory=False)
    yield from ("## diffusion", results_table(results, "unchecked"))
    yield targets_table({"diffusion": results})
    yield from work_precision(settings)


def work_precision(settings: Settings) -> Iterator[str]:
    methods = DIFFRAX_METHODS if is_installed() else ()
    yield "## Work and precision"
    yield (
        "A forward solve in float64, always on the CPU. diffrax is jitted, and compiling is not "
        "timed. The error is the largest relative one among the components at the end, against "
        f"Radau at rtol {REFERENCE_RTOL:g}. Evaluations include Radau's finite differences, but "
        "not the derivative passes by which the others form their Jacobians."
    )
    yield "" if methods else 'diffrax is not installed: `pip install -e ".[jax]"`.'
    sweeps = {}
    # JAX gets a process of its own, so that its thread pool and PyTorch's never meet.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        for problem in PROBLEMS:
            sweeps[problem.name] = sweep(problem, settings.repeats, worker, methods)
            yield f"### {problem.name}"
            yield f"To t = {problem.t1:g}, with atol = {problem.atol_per_rtol:g} × rtol."
            yield _table(sweeps[problem.name])
    yield plotting.save(draw(sweeps), settings.out / "stiff.png", "Error against cost")
