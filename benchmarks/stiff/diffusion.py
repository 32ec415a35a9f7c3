"""Time, gradient error and peak memory of rkc on one large stiff system, beside dopri5."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.contenders import Contender, aca_solution, aca_solver
from benchmarks.contest import Result, compete, peak_bytes
from benchmarks.gradients import converted, members
from benchmarks.memory import measure
from benchmarks.reference import DIFFUSION_H, reference_gradient
from benchmarks.report import Report, results_table, scientific, table
from benchmarks.targets import targets_table, verdict
from benchmarks.workloads import Workload, make

GRADIENT_ERROR_LIMIT = 5e-3


class Steps(NamedTuple):
    accepted: int
    rejected: int
    most_stages: int  # of any accepted step


def count_steps(workload: Workload, **options: Any) -> Steps:
    """Evaluations at a step's start serve the spectral radius, and do not count as stages."""
    times: list[Tensor] = []
    stages: list[int] = []

    def record(module: object, inputs: tuple[Tensor, ...]) -> None:
        times.append(inputs[0].clone())

    def callback(t: float, h: float, z: Tensor, accepted: bool) -> None:
        if accepted:
            stages.append(sum(bool(time > t) for time in times))
        times.clear()

    with torch.no_grad(), workload.func.register_forward_pre_hook(record):
        stats = aca_solution(workload, **options, callback=callback).stats
    return Steps(stats.accepted, stats.rejected, max(stages))


def graph_bytes(workload: Workload) -> int:
    """The peak memory of one evaluation of the field and its backward pass."""
    z = members(workload.z0)[0].detach().requires_grad_()
    inputs, cotangent = [z, *workload.func.parameters()], torch.ones_like(z)
    return measure(
        lambda: torch.autograd.grad(workload.func(workload.times[0], z), inputs, cotangent),
        z.device,
    ).peak


def _bounds_table(workload: Workload, result: Result, steps: Steps) -> str:
    assert result.error is not None
    assert result.peak_bytes is not None
    state_bytes = members(workload.z0)[0].nbytes
    peak, graph = result.peak_bytes / state_bytes, graph_bytes(workload) / state_bytes
    bound = steps.accepted + steps.most_stages + graph
    terms = f"{steps.accepted} steps + {steps.most_stages} stages + {graph:.1f} for a graph"
    error, limit = result.error.parameters, GRADIENT_ERROR_LIMIT
    rows = [
        [
            f"{result.label}: error in dL/dθ",
            scientific(error),
            scientific(limit),
            verdict(error, limit),
        ],
        [
            f"{result.label}: peak memory in states",
            f"{peak:.1f}",
            f"{terms} = {bound:.1f}",
            verdict(peak, bound),
        ],
    ]
    return table(["target", "measured", "at most", "verdict"], rows)


def run(report: Report, device: torch.device, repeats: int) -> None:
    workload = converted(make("diffusion"), device=device)
    options: dict[str, dict[str, Any]] = {
        "unchecked": {"method": "dopri5", "gradient_rtol": math.inf},
        "rkc": workload.options,
    }
    labels = {"unchecked": "dopri5, gradient_rtol=inf", "rkc": "rkc"}
    contenders = [Contender(name, labels[name], aca_solver(**options[name])) for name in options]
    report.add(
        "## diffusion",
        f"One forward and backward pass in float32. Times are medians of {repeats} rounds in which "
        "the methods take turns. Ratios are to dopri5. Evaluations are those of the field, forward "
        f"+ backward. Errors are relative, against rk4 in float64 with h = {DIFFUSION_H:g}.",
    )
    reference = reference_gradient(workload, report.path.parent / "references", DIFFUSION_H)
    results = compete(contenders, workload, reference, repeats, with_memory=False)
    steps = {
        name: count_steps(workload, **options[name])
        for name, result in results.items()
        if result.failure is None
    }
    # Counting the allocations of dopri5 would take longer than the rest, and no target needs them.
    if "rkc" in steps:
        results["rkc"].peak_bytes = peak_bytes(contenders[-1], workload)
    rows = [[labels[name], str(s.accepted), str(s.rejected)] for name, s in steps.items()]
    report.add(
        results_table(results, "unchecked"),
        table(["solver", "accepted steps", "rejected steps"], rows),
        targets_table({"diffusion": results}),
    )
    if "rkc" in steps:
        report.add(_bounds_table(workload, results["rkc"], steps["rkc"]))
