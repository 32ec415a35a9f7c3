"""How time and memory grow with the steps, the batch, the outputs, the resets and the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torchdiffeq
from torch import Tensor

from benchmarks import loops, plotting
from benchmarks.contenders import (
    ACA,
    ADJOINT,
    BACKPROP,
    CONTENDERS,
    Contender,
    aca_solution,
    aca_solver,
    loop_solver,
    odeint_solver,
    prepared_solver,
)
from benchmarks.contest import Settings, pass_stopwatch, peak_bytes, typical_times
from benchmarks.gradients import differentiate, members
from benchmarks.inputs import driven
from benchmarks.memory import peak_of_results
from benchmarks.report import MIB, mebibytes, milliseconds, table
from benchmarks.workloads import Drug, Workload

STEP_COUNTS = (4, 16, 64, 256, 1024)

CHECKPOINTED = "aca, checkpoints=8"
LOOP = "a loop with torch.utils.checkpoint"
_STYLES = plotting.STYLES | {
    CHECKPOINTED: {"color": plotting.GREEN, "marker": "D", "markersize": 4},
    LOOP: {"color": "0.4", "marker": "x", "markersize": 8, "linestyle": ":"},
}


def _contenders(h: float) -> list[Contender]:
    theirs = {"method": "midpoint", "options": {"step_size": h}}
    solvers = {
        ACA: aca_solver(),
        CHECKPOINTED: aca_solver(checkpoints=8),
        LOOP: loop_solver(loops.checkpoint_each_step),
        BACKPROP: odeint_solver(torchdiffeq.odeint, **theirs),
        ADJOINT: odeint_solver(torchdiffeq.odeint_adjoint, **theirs),
    }
    return [Contender(name, name, solver) for name, solver in solvers.items()]


def run_steps(counts: Sequence[int], settings: Settings) -> dict[str, list[int]]:
    """For each solver, the peak bytes at each count."""
    series = settings.workload("series")

    def with_steps(count: int) -> Workload:
        options = {"method": "midpoint", "h": 1 / count}
        return replace(series, times=series.times.new_tensor([0.0, 1.0]), options=options)

    for contender in _contenders(1.0):  # CUDA's libraries allocate their workspaces on first use
        peak_bytes(contender, with_steps(1))
    peaks: dict[str, list[int]] = {}
    for count in counts:
        for contender in _contenders(1 / count):
            peaks.setdefault(contender.name, []).append(peak_bytes(contender, with_steps(count)))
    return peaks


def steps(settings: Settings) -> list[str]:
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
        "The field of the series workload on [0, 1] with fixed midpoint steps, in MiB.",
        table(["steps", *peaks], rows),
        plotting.save(
            figure, settings.out / "steps.png", "Peak memory against the number of steps"
        ),
    ]


FACTOR = 10
RESETS = (10, 100)
CHECKPOINTS = 8
SAMPLES = 1000
PERIOD = 0.01  # between two resets


def larger_batch(workload: Workload) -> Workload:
    """Copies of the samples, so that the steps stay the same."""
    (z0,) = members(workload.z0)
    return replace(workload, z0=z0.repeat(FACTOR, 1), times=workload.times.repeat(1, FACTOR))


def more_outputs(workload: Workload) -> Workload:
    """Further times between those of each sample, so that the steps stay the same."""
    times = workload.times
    shares = torch.linspace(0, 1, FACTOR + 1, device=times.device)[1:, None]
    later = torch.lerp(times[:-1, None], times[1:, None], shares).flatten(0, 1)
    return replace(workload, times=torch.cat([times[:1], later]))


def with_resets(workload: Workload, kind: str, count: int) -> Workload:
    """The same field on one clock, with a stop in the middle of each of ``count`` periods."""

    def shrink(t: Tensor, z: Tensor, which: object) -> Tensor:
        return 0.999 * z

    middles = [PERIOD * (index + 0.5) for index in range(count)]
    options: dict[str, dict[str, Any]] = {
        "no reset": {"jump_t": middles},
        "on_jump": {"jump_t": middles, "on_jump": shrink},
        "on_event": {
            "event": lambda t, z: (math.pi / PERIOD * t).cos(),
            "on_event": shrink,
            "max_step": 1.5 * PERIOD,
        },
    }
    times = workload.times.new_tensor([0.0, count * PERIOD])
    return replace(workload, times=times, options=options[kind] | {"checkpoints": CHECKPOINTS})


def more_patients(workload: Workload) -> Workload:
    """Copies of the patients of `dosing`."""
    drug = cast(Drug, workload.func)
    copies = Drug(
        drug.log_rates.detach().repeat(FACTOR, 1), cast(Tensor, drug.doses).repeat(1, FACTOR)
    )
    dose_times = cast(Tensor, workload.options["jump_t"]).repeat(1, FACTOR)
    options = workload.options | {"jump_t": dose_times, "on_jump": copies.swallow}
    return replace(larger_batch(workload), func=copies, options=options)


def more_doses(workload: Workload) -> Workload:
    """The course of `dosing`, taken again and again."""
    drug = cast(Drug, workload.func)
    longer = Drug(drug.log_rates.detach(), cast(Tensor, drug.doses).repeat(FACTOR, 1))
    course = workload.times.max().ceil()
    first_times = cast(Tensor, workload.options["jump_t"])
    dose_times = torch.cat([first_times + k * course for k in range(FACTOR)])
    options = workload.options | {"jump_t": dose_times, "on_jump": longer.swallow}
    return replace(workload, func=longer, times=FACTOR * workload.times, options=options)


def _native_table(settings: Settings) -> str:
    """A row for each larger workload, beside the one that it was made from."""
    dosing = settings.workload("dosing")
    pairs = {
        "doses of `dosing`": (dosing, more_doses(dosing)),
        "patients of `dosing`": (dosing, more_patients(dosing)),
        "samples of `driven`": (driven(SAMPLES), driven(FACTOR * SAMPLES)),
    }
    rows = []
    for label, pair in pairs.items():
        stopwatches = {}
        for size, workload in zip(("plain", "larger"), pair, strict=True):
            contender = replace(CONTENDERS["prepared"], solver=prepared_solver())
            differentiate(contender.solver, workload)  # which prepares it
            stopwatches[size] = pass_stopwatch(contender, workload)
        plain, larger = typical_times(stopwatches, settings.repeats).values()
        rows.append([label, milliseconds(plain), milliseconds(larger), f"{larger / plain:.1f}"])
    return table([f"{FACTOR} times the", "ms before", "ms", "ratio"], rows)


def _long_peak(contender: Contender, workload: Workload) -> int:
    return peak_of_results(partial(differentiate, contender.solver, workload))


def _growth_table(
    title: str,
    workloads: Mapping[str, Workload],
    repeats: int,
    peak: Callable[[Contender, Workload], int] = peak_bytes,
) -> str:
    """A row for each workload, with ratios to the first."""
    contender, counts, peaks = CONTENDERS["aca"], {}, {}
    for label, workload in workloads.items():
        solution = aca_solution(workload)  # this pass also warms up
        torch.autograd.grad(solution.z.sum(), list(workload.func.parameters()))
        stats = solution.stats
        counts[label] = [str(stats.accepted), f"{stats.nfe_forward} + {stats.nfe_backward}"]
        peaks[label] = peak(contender, workload)
    stopwatches = {label: pass_stopwatch(contender, x) for label, x in workloads.items()}
    seconds, first = typical_times(stopwatches, repeats), next(iter(workloads))
    rows = [
        [
            label,
            milliseconds(seconds[label]),
            f"{seconds[label] / seconds[first]:.2f}",
            mebibytes(peaks[label]),
            f"{peaks[label] / peaks[first]:.2f}",
            *counts[label],
        ]
        for label in workloads
    ]
    return table([title, "ms", "ratio", "peak MiB", "ratio", "steps", "evaluations"], rows)


def sizes(settings: Settings) -> Iterator[str]:
    workload = settings.workload("irregular")
    grown = (workload, larger_batch(workload), more_outputs(workload))
    yield "## Batch and outputs"
    yield (
        f"`irregular`, then with {FACTOR} times the samples, and with {FACTOR} times the outputs. "
        f"Ratios are to the first row, so linear growth gives at most {FACTOR}."
    )
    labelled = {f"{x.times.shape[1]} × {len(x.times) - 1}": x for x in grown}
    yield _growth_table("samples × outputs", labelled, settings.repeats)
    yield "## Resets"
    yield (
        f"The field and the batch of `irregular` on one clock, with `checkpoints={CHECKPOINTS}` "
        f"and a reset every {PERIOD}. The first table stops at the same times, and resets nothing. "
        "Ratios are to a table's first row. With a fixed number of checkpoints, a longer solve "
        "recomputes each step more often, which shows in the backward pass's evaluations. The "
        "peak counts the tensors that operators return, and not the tape's records on the host."
    )
    for kind in ("no reset", "on_jump", "on_event"):
        counts = {f"{count:,}": with_resets(workload, kind, count) for count in RESETS}
        yield _growth_table(kind, counts, settings.repeats, _long_peak)
    if settings.device.type == "cpu":
        yield "## Native solves"
        yield "A solve and its gradient by `aca.prepare`."
        yield _native_table(settings)
