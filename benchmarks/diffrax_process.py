"""Jitted diffrax in a process of its own, so that its thread pool and PyTorch's never meet."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from benchmarks.jax_solver import JittedPass
    from benchmarks.workloads import Workload


class Problem(NamedTuple):
    name: str
    z0: list[np.ndarray]
    parameters: list[np.ndarray]
    buffers: list[np.ndarray]
    times: np.ndarray  # (T,), or (T, B) if they differ by sample
    per_sample: bool
    solver: str
    rtol: float
    atol: float
    platform: str
    device_index: int


class Settings(NamedTuple):
    max_steps: int
    scan_kind: Literal["bounded"] | None = None  # how diffrax loops over the stages of a step


class Outcome(NamedTuple):
    loss: float
    z0_gradient: list[np.ndarray]
    parameter_gradient: list[np.ndarray]
    accepted: int  # with per-sample steps, of the sample that made the most attempts
    rejected: int
    settings: Settings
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
    return Problem(
        name,
        _arrays(workload.z0 if isinstance(workload.z0, tuple) else [workload.z0]),
        _arrays(workload.func.parameters()),
        _arrays(workload.func.buffers()),
        workload.times.cpu().numpy(),
        bool(workload.options.get("per_sample")),
        solver,
        workload.rtol,
        workload.atol,
        device.type,
        device.index or 0,
    )


def _arrays(tensors: Iterable[Tensor]) -> list[np.ndarray]:
    return [tensor.detach().cpu().numpy() for tensor in tensors]


# The rest runs in the worker.

_loaded: dict[str, JittedPass] = {}


def _load(problem: Problem, tune: bool) -> Outcome:
    # JAX would otherwise reserve most of a GPU that PyTorch also needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks.jax_solver import fastest_pass

    _loaded[problem.solver] = fastest_pass(problem, tune)
    return _loaded[problem.solver].outcome


def _seconds(solver: str) -> float:
    return _loaded[solver].seconds()
