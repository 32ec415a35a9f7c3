"""Gradient error as the span or the tolerance varies: on the toy problem, and on harder ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes

from benchmarks import plotting
from benchmarks.accuracy import problems
from benchmarks.accuracy.problems import Case
from benchmarks.accuracy.study import STYLES, Settings, contenders
from benchmarks.contest import Result, check
from benchmarks.gradients import converted
from benchmarks.reference import reference_gradient
from benchmarks.report import bullets, scientific, table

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

TOY = (
    Sweep("z' = z, rtol 1e-5", "T", _SPANS, partial(problems.exponential, 1, rtol=1e-5)),
    Sweep("z' = -z, rtol 1e-5", "T", _SPANS, partial(problems.exponential, -1, rtol=1e-5)),
    Sweep("z' = z, T = 10", "rtol", _RTOLS, partial(problems.exponential, 1, 10)),
    Sweep("z' = -z, T = 10", "rtol", _RTOLS, partial(problems.exponential, -1, 10)),
)

IRREVERSIBLE = (
    Sweep(
        "van der Pol, rtol 1e-5", "T", (2, 5, 10, 15, 20), partial(problems.van_der_pol, rtol=1e-5)
    ),
    Sweep("z' = -z³ from 10, T = 10", "rtol", _RTOLS, partial(problems.contracting, 10)),
    Sweep("pde, rtol 1e-4", "T", (0.5, 1, 2, 4, 30), problems.pde),
)


def run_sweep(sweep: Sweep, settings: Settings) -> Curves:
    curves: Curves = {}
    for value in sweep.values:
        case = sweep.case(value)
        workload = converted(case.workload, device=settings.device)
        truth = case.closed_form or reference_gradient(workload, settings.references)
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


def _study(name: str, sweeps: Sequence[Sweep], columns: int, settings: Settings) -> list[str]:
    figure, panels = plotting.panels(len(sweeps), columns)
    blocks = ["Each cell is the error in dL/dz0 / in dL/dθ. The plot shows the larger of the two."]
    for axes, sweep in zip(panels, sweeps, strict=True):
        curves = run_sweep(sweep, settings)
        _draw(axes, sweep, curves)
        blocks += [f"### {sweep.title}", _table(sweep, curves), _failures(sweep, curves)]
    return [*blocks, settings.save(figure, name, "Gradient error")]


def toy(settings: Settings) -> list[str]:
    return ["## z' = kz with loss z(T)²", *_study("toy", TOY, 2, settings)]


def irreversible(settings: Settings) -> list[str]:
    heading = "## Problems that are hard to integrate backwards"
    return [heading, *_study("irreversible", IRREVERSIBLE, 3, settings)]
