"""A race against jitted diffrax, in a process of its own, so that two thread pools never meet."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.contenders import aca_solution, entered
from benchmarks.contest import Result, Settings, Stopwatch, compete, describe
from benchmarks.gradients import (
    Gradient,
    gradient_error,
    relative_error,
)
from benchmarks.report import scientific
from benchmarks.workloads import Workload


class Problem(NamedTuple):
    name: str
    z0: list[np.ndarray]
    parameters: list[np.ndarray]
    buffers: list[np.ndarray]
    times: np.ndarray  # (T,), or (T, B) if they differ by sample
    jump_times: np.ndarray | None  # (doses, B)
    per_sample: bool
    solver: str
    rtol: float
    atol: float
    platform: str
    device_index: int


class Tuning(NamedTuple):
    max_steps: int
    scan_kind: Literal["bounded"] | None = None  # how diffrax loops over the stages of a step


class Outcome(NamedTuple):
    loss: float
    z0_gradient: list[np.ndarray]
    parameter_gradient: list[np.ndarray]
    accepted: int  # with per-sample steps, of the sample that made the most attempts
    rejected: int
    tuning: Tuning
    first_call_seconds: float


def is_installed() -> bool:
    return importlib.util.find_spec("diffrax") is not None


class DiffraxProcess:
    """A context manager. The worker idles between calls, so it can take turns with PyTorch."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self) -> DiffraxProcess:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def load(
        self, name: str, workload: Workload, solver: str = "Dopri5", tune: bool = True
    ) -> Outcome:
        """Compile the workload, with the same weights and initial state, and solve it once."""
        return self._pool.submit(_load, _as_problem(name, workload, solver), tune).result()

    def seconds(self, solver: str) -> float:
        """Time one pass of the workload that ``solver`` last loaded, by the worker's clock."""
        return self._pool.submit(_seconds, solver).result()


def _as_problem(name: str, workload: Workload, solver: str) -> Problem:
    device = workload.times.device
    jump_times = workload.options.get("jump_t")
    return Problem(
        name,
        _arrays(workload.z0 if isinstance(workload.z0, tuple) else [workload.z0]),
        _arrays(workload.func.parameters()),
        _arrays(workload.func.buffers()),
        workload.times.cpu().numpy(),
        jump_times.cpu().numpy() if isinstance(jump_times, Tensor) else None,
        bool(workload.options.get("per_sample")),
        solver,
        workload.rtol,
        workload.atol,
        device.type,
        device.index or 0,
    )


def _arrays(tensors: Iterable[Tensor]) -> list[np.ndarray]:
    return [tensor.detach().cpu().numpy() for tensor in tensors]


# These two functions run in the worker.

_loaded: dict[str, Any] = {}


def _load(problem: Problem, tune: bool) -> Outcome:
    # JAX would otherwise reserve most of a GPU that PyTorch also needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks.jax_solver import fastest_pass

    _loaded[problem.solver] = fastest_pass(problem, tune)
    return _loaded[problem.solver].outcome


def _seconds(solver: str) -> float:
    return _loaded[solver].seconds()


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
    if not is_installed():
        return Result(label, failure="It is not installed; the `jax` extra has it"), ""
    if name == "conv" and workload.times.device.type == "cpu":
        return Result(label, failure="Not run: on a CPU it takes minutes on this workload"), ""
    try:
        outcome = process.load(name, workload, solver)
    except RuntimeError as failure:
        return Result(label, failure=describe(failure)), ""
    loss_error = relative_error([as_gradient(outcome).loss], [reference.loss])
    max_steps, scan_kind = outcome.tuning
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
    contenders: Sequence[str], name: str, settings: Settings, other_peers: Mapping[str, Peer]
) -> tuple[dict[str, Result], str]:
    """The results by contender, and a paragraph on the steps that they took."""
    workload = settings.workload(name)
    reference, peers, remarks = settings.reference(workload), {}, [_aca_steps(workload)]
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
        entries = entered(settings.contenders or contenders, name, workload)
        results = compete(entries, workload, reference, settings.repeats, guests=guests)
    ours = {entry.name: results[entry.name] for entry in entries}
    others = {key: results[key] for key in other_peers}
    return ours | fastest_first(peers) | others, " ".join(filter(None, remarks))
