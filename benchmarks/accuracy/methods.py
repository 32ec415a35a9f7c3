"""Gradient error against evaluations and against time, for each adaptive method."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks import plotting
from benchmarks.accuracy.problems import ATOL_PER_RTOL
from benchmarks.accuracy.study import ACA, ADJOINT, BACKPROP, STYLES, Settings, contenders
from benchmarks.contest import Result, compete
from benchmarks.gradients import converted
from benchmarks.reference import reference_gradient
from benchmarks.report import milliseconds, notes, scientific, table
from benchmarks.workloads import Workload, make

# A low order needs thousands of steps for what a high one does in tens, so it stops sooner.
RTOLS: dict[str, Sequence[float]] = {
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
    workload = converted(make("tiny"), dtype=torch.float64, device=settings.device)
    reference = reference_gradient(_at(workload, _REFERENCE_RTOL), settings.references)
    return {
        method: {
            rtol: compete(
                contenders(method),
                _at(workload, rtol),
                reference,
                settings.repeats,
                with_memory=False,
                turn_seconds=0,
            )
            for rtol in tolerances
        }
        for method, tolerances in rtols.items()
    }


@contextmanager
def _one_thread() -> Iterator[None]:
    """More threads gain nothing on forty numbers, and make the times depend on other load."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _evaluations(result: Result) -> float:
    return sum(result.evaluations or ())


def _milliseconds(result: Result) -> float:
    return 1e3 * (result.seconds or 0)


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.error is None:
        return "failed"
    cost = f"{_evaluations(result)} / {milliseconds(result.seconds)}"
    return f"{scientific(max(result.error))} / {cost}"


def _table(runs: Runs) -> str:
    solvers = (ACA, BACKPROP, ADJOINT)
    rows = [
        [method, scientific(rtol).replace(".0", ""), *(_cell(results.get(s)) for s in solvers)]
        for method, by_rtol in runs.items()
        for rtol, results in by_rtol.items()
    ]
    return table(["method", "rtol", *solvers], rows)


def _draw(runs: Runs, cost: Callable[[Result], float], unit: str) -> Figure:
    figure, panels = plotting.panels(len(runs), columns=4, inches=(3.0, 2.9))
    for axes, (method, by_rtol) in zip(panels, runs.items(), strict=True):
        for name, style in STYLES.items():
            results = [results[name] for results in by_rtol.values() if name in results]
            if points := [(cost(r), max(r.error)) for r in results if r.error]:
                axes.loglog(*zip(*points, strict=True), label=name, **style)
        axes.set(title=method, xlabel=unit)
        if axes is not panels[0]:  # so that the methods can be compared too
            axes.sharex(panels[0])
            axes.sharey(panels[0])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    panels[0].autoscale()
    figure.supylabel("relative gradient error", fontsize="medium")
    return figure


def methods(settings: Settings) -> list[str]:
    with _one_thread():
        runs = run_methods(RTOLS, settings)
    results = [r for by_rtol in runs.values() for row in by_rtol.values() for r in row.values()]
    by_evaluations = _draw(runs, _evaluations, "evaluations, both passes")
    by_time = _draw(runs, _milliseconds, "ms, both passes")
    return [
        "## Error against cost, by method",
        "The tiny workload in float64, on one thread. Each cell is the larger of the errors in"
        " dL/dz0 and dL/dθ / evaluations / milliseconds. An empty cell is a method that"
        " torchdiffeq lacks.",
        _table(runs),
        notes(results),
        settings.save(by_evaluations, "evaluations", "Gradient error against evaluations"),
        settings.save(by_time, "time", "Gradient error against time"),
    ]
