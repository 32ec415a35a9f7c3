"""Peak memory against the number of steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torchdiffeq

from benchmarks import plotting
from benchmarks.accuracy.study import ACA, ADJOINT, BACKPROP, STYLES, Settings
from benchmarks.contenders import Contender, aca_solver
from benchmarks.contest import peak_bytes
from benchmarks.gradients import converted
from benchmarks.peers import odeint_solver
from benchmarks.report import MIB, mebibytes, table
from benchmarks.workloads import make

STEP_COUNTS = (4, 16, 64, 256, 1024)

CHECKPOINTED = "aca, checkpoints=8"
_STYLES = STYLES | {CHECKPOINTED: {"color": plotting.GREEN, "marker": "D", "markersize": 4}}


def _contenders(h: float) -> list[Contender]:
    theirs = {"method": "midpoint", "options": {"step_size": h}}
    solvers = {
        ACA: aca_solver(method="midpoint", h=h),
        CHECKPOINTED: aca_solver(method="midpoint", h=h, checkpoints=8),
        BACKPROP: odeint_solver(torchdiffeq.odeint, **theirs),
        ADJOINT: odeint_solver(torchdiffeq.odeint_adjoint, **theirs),
    }
    return [Contender(name, name, solver) for name, solver in solvers.items()]


def run_steps(counts: Sequence[int], settings: Settings) -> dict[str, list[int]]:
    """For each solver, the peak bytes at each count."""
    series = converted(make("series"), device=settings.device)
    workload = replace(series, times=series.times.new_tensor([0.0, 1.0]))
    for contender in _contenders(1.0):  # CUDA's libraries allocate their workspaces on first use
        peak_bytes(contender, workload)
    peaks: dict[str, list[int]] = {}
    for count in counts:
        for contender in _contenders(1 / count):
            peaks.setdefault(contender.name, []).append(peak_bytes(contender, workload))
    return peaks


def memory(settings: Settings) -> list[str]:
    peaks = run_steps(STEP_COUNTS, settings)
    figure, (axes,) = plotting.panels(1, columns=1, inches=(8.0, 4.0))
    for name, sizes in peaks.items():
        axes.loglog(STEP_COUNTS, [size / MIB for size in sizes], label=name, **_STYLES[name])
    axes.set(xlabel="steps", ylabel="peak memory, MiB")
    axes.set_xticks(STEP_COUNTS, map(str, STEP_COUNTS))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    rows = [
        [str(count), *map(mebibytes, sizes)]
        for count, *sizes in zip(STEP_COUNTS, *peaks.values(), strict=True)
    ]
    return [
        "## Peak memory against the number of steps",
        "The field of the series workload on [0, 1] with fixed midpoint steps, in MiB.",
        table(["steps", *peaks], rows),
        settings.save(figure, "memory", "Peak memory against the number of steps"),
    ]
