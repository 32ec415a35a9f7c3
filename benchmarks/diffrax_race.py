"""A race against jitted diffrax, which enters every solver that suits the workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks import diffrax_process
from benchmarks.contenders import aca_solution, entered
from benchmarks.contest import Result, compete, describe
from benchmarks.diffrax_process import DiffraxProcess, Outcome
from benchmarks.gradients import Gradient, gradient_error, relative_error
from benchmarks.reference import DIFFUSION_H, reference_gradient
from benchmarks.report import scientific
from benchmarks.timing import Stopwatch
from benchmarks.workloads import Workload

SOLVERS = {
    "kinetics": ("Kvaerno3", "Kvaerno5"),
    "hires": ("Kvaerno3", "Kvaerno5"),
    "diffusion": ("Heun", "Bosh3"),
}
"""On any other workload diffrax runs Dopri5, as aca does.

diffrax has no Chebyshev method. On `diffusion` stability limits the steps, and Heun and Bosh3 go
further per evaluation than Dopri5. The implicit solvers would factorise a matrix of 16,384 rows,
and Kvaerno3 with GMRES in place of that is far slower than the explicit ones.
"""

METHOD = (
    "diffrax runs under `jax.jit` in its own process, and under `jax.vmap` if each sample has its "
    "own steps. It has a checkpoint for every step and the fastest of three settings; its memory "
    "is not measured. Where it enters several solvers, the ratios are to the fastest whose "
    "gradient is right."
)

Peer = Callable[[str, Workload, Gradient], tuple[Result, Stopwatch]]

_AGREEMENT = 0.05
"""No workload's tolerance explains a larger error: diffrax would be solving another problem."""


def as_gradient(outcome: Outcome) -> Gradient:
    return Gradient(
        torch.tensor(outcome.loss),
        [torch.tensor(part) for part in outcome.z0_gradient],
        [torch.tensor(part) for part in outcome.parameter_gradient],
    )


def check_diffrax(outcome: Outcome, reference: Gradient, label: str = "diffrax") -> Result:
    gradient = as_gradient(outcome)
    error = gradient_error(gradient, reference)
    differences = (*error, relative_error([gradient.loss], [reference.loss]))
    if not all(difference <= _AGREEMENT for difference in differences):
        return Result(label, failure="Its loss or gradient disagrees with the reference")
    return Result(label, error=error)


def _enter_diffrax(
    process: DiffraxProcess, name: str, workload: Workload, solver: str, reference: Gradient
) -> tuple[Result, str]:
    """Its result so far, and a paragraph on how it ran."""
    label = f"diffrax {solver}" if name in SOLVERS else "diffrax"
    if not diffrax_process.is_installed():
        return Result(label, failure="It is not installed; the `jax` extra has it"), ""
    if name == "conv" and workload.times.device.type == "cpu":
        return Result(label, failure="Not run: on a CPU it takes minutes on this workload"), ""
    try:
        outcome = process.load(name, workload, solver)
    except RuntimeError as failure:
        return Result(label, failure=describe(failure)), ""
    loss_error = relative_error([as_gradient(outcome).loss], [reference.loss])
    max_steps, scan_kind = outcome.settings
    whose = " for its slowest sample" if workload.options.get("per_sample") else ""
    return check_diffrax(outcome, reference, label), (
        f"{label} took {outcome.accepted} steps and rejected {outcome.rejected}{whose}, with an "
        f"error of {scientific(loss_error)} in the loss. It was fastest with "
        f"`max_steps={max_steps}` and `scan_kind={scan_kind!r}`. Its first call took "
        f"{outcome.first_call_seconds:.1f} s."
    )


def _aca_steps(workload: Workload) -> str:
    with torch.no_grad():
        stats = aca_solution(workload).stats
    method = workload.options.get("method", "dopri5")
    unit = "batched steps" if workload.options.get("per_sample") else "steps"
    return f"Eager aca took {stats.accepted} {unit} of {method} and rejected {stats.rejected}."


def fastest_first(peers: Mapping[str, Result]) -> dict[str, Result]:
    """The results by solver, with the fastest under the name "diffrax", which targets refer to."""
    best, *others = sorted(peers, key=lambda solver: peers[solver].seconds or float("inf"))
    return {"diffrax": peers[best]} | {solver: peers[solver] for solver in others}


def race(
    contenders: Sequence[str],
    name: str,
    workload: Workload,
    repeats: int,
    out: Path,
    other_peers: Mapping[str, Peer] = {},
) -> tuple[dict[str, Result], str]:
    """The results by contender, and a paragraph on the steps that they took."""
    h = DIFFUSION_H if name == "diffusion" else None
    reference = reference_gradient(workload, out / "references", h)
    peers, remarks = {}, [_aca_steps(workload)]
    with DiffraxProcess() as process:
        for solver in SOLVERS.get(name, ["Dopri5"]):
            peers[solver], remark = _enter_diffrax(process, name, workload, solver, reference)
            remarks.append(remark)
        guests: dict[str, tuple[Result, Stopwatch]] = {
            solver: (peer, partial(process.seconds, solver))
            for solver, peer in peers.items()
            if not peer.failure
        }
        guests |= {key: enter(name, workload, reference) for key, enter in other_peers.items()}
        entries = entered(list(contenders), name)
        results = compete(entries, workload, reference, repeats, guests=guests)
    ours = {entry.name: results[entry.name] for entry in entries}
    return ours | fastest_first(peers) | {key: results[key] for key in other_peers}, " ".join(
        filter(None, remarks)
    )
