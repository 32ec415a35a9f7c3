"""How time and memory grow with the batch, with the outputs and with the number of resets."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import CONTENDERS, Contender, aca_solution
from benchmarks.contest import pass_stopwatch, peak_bytes
from benchmarks.gradients import differentiate, members
from benchmarks.memory import peak_of_results
from benchmarks.report import Report, mebibytes, milliseconds, table
from benchmarks.timing import typical_times
from benchmarks.workloads import Workload

FACTOR = 10
RESETS = (10, 100, 1000)
CHECKPOINTS = 8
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


def run_sizes(report: Report, workload: Workload, repeats: int) -> None:
    sizes = {
        f"{x.times.shape[1]} × {len(x.times) - 1}": x
        for x in (workload, larger_batch(workload), more_outputs(workload))
    }
    report.add(
        "## Batch and outputs",
        f"`irregular`, then with {FACTOR} times the samples, and with {FACTOR} times the outputs. "
        f"Ratios are to the first row, so linear growth gives at most {FACTOR}.",
        _growth_table("samples × outputs", sizes, repeats),
    )


def run_resets(report: Report, workload: Workload, repeats: int) -> None:
    report.add(
        "## Resets",
        f"The field and the batch of `irregular` on one clock, with `checkpoints={CHECKPOINTS}` "
        f"and a reset every {PERIOD}. The first table stops at the same times, and resets nothing. "
        "Ratios are to a table's first row. With a fixed number of checkpoints, a longer solve "
        "recomputes each step more often, which shows in the backward pass's evaluations. The "
        "peak counts the tensors that operators return, and not the tape's records on the host.",
    )
    for kind in ("no reset", "on_jump", "on_event"):
        counts = {f"{count:,}": with_resets(workload, kind, count) for count in RESETS}
        report.add(_growth_table(kind, counts, repeats, _long_peak))
