"""Runs contenders on one problem and records time, memory, evaluations and error, or a failure."""

from __future__ import annotations

import gc
import math
import re
import textwrap
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from torch import nn

import aca
from benchmarks.contenders import Contender
from benchmarks.gradients import (
    DIFFUSION_H,
    Gradient,
    GradientError,
    converted,
    differentiate,
    gradient_error,
    reference_gradient,
)
from benchmarks.inputs import make
from benchmarks.memory import measure
from benchmarks.workloads import State, Workload

Stopwatch = Callable[[], float]
"""Runs something once and returns the seconds that it took."""

TURN_SECONDS = 0.1


def stopwatch(fn: Callable[[], object], device: torch.device) -> Stopwatch:
    def run() -> float:
        _wait_for(device)
        start = time.perf_counter()
        fn()
        _wait_for(device)
        return time.perf_counter() - start

    return run


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def typical_times(
    stopwatches: Mapping[str, Stopwatch],
    rounds: int,
    turn_seconds: float = TURN_SECONDS,
    least_runs: int = 1,
) -> dict[str, float]:
    """The time of each, over rounds in which they take turns.

    Taking turns exposes all of them to the same spells. A shared machine has fast spells as well as
    slow ones, and the least time would go to whoever met one. So each time is taken as a share of
    its round's geometric mean, and the median share is scaled by the median round.
    """
    times: list[dict[str, float]] = []
    for _ in range(rounds):
        gc.collect()
        times.append(
            {name: _take_turn(run, turn_seconds, least_runs) for name, run in stopwatches.items()}
        )
    paces = [geometric_mean(turns.values()) for turns in times if turns]
    return {
        name: median(turns[name] / pace for turns, pace in zip(times, paces, strict=True))
        * median(paces)
        for name in stopwatches
    }


def _take_turn(run: Stopwatch, seconds: float, least_runs: int) -> float:
    """Short calls repeat, since the first pays for the caches that the last contender displaced."""
    times = [run() for _ in range(least_runs)]
    while sum(times) < seconds:
        times.append(run())
    return min(times)


EVALUATION_LIMIT = 20_000
"""Ends a hopeless solve. Unlike a time limit, it gives the same verdict on every machine."""

# How a solver says that it cannot solve a problem; torchdiffeq asserts. Anything else is a bug.
_FAILURES = (RuntimeError, AssertionError, ModuleNotFoundError, aca.OptionError)


@dataclass(frozen=True)
class Settings:
    """What the command line gives each study."""

    device: torch.device
    repeats: int
    out: Path
    only_workloads: Sequence[str] | None = None
    contenders: Sequence[str] | None = None
    """In place of the study's own."""

    def workload(self, name: str) -> Workload:
        return converted(make(name), device=self.device)

    def chosen(self, workloads: Iterable[str]) -> list[str]:
        return [x for x in workloads if self.only_workloads is None or x in self.only_workloads]

    def reference(self, workload: Workload) -> Gradient:
        h = DIFFUSION_H if workload.options.get("method") == "rkc" else None
        return reference_gradient(workload, self.out / "references", h)


@dataclass
class Result:
    """What was not measured is ``None``."""

    label: str
    failure: str | None = None
    error: GradientError | None = None
    evaluations: tuple[int, int] | None = None  # forward, backward
    seconds: float | None = None
    peak_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class CallCounter:
    limit: int
    calls: int = 0

    def __call__(self, func: nn.Module, arguments: object) -> None:
        if self.calls >= self.limit:
            raise RuntimeError(f"stopped after {self.limit:,} evaluations")
        self.calls += 1


@contextmanager
def counting_calls(func: nn.Module, limit: int = EVALUATION_LIMIT) -> Iterator[CallCounter]:
    counter = CallCounter(limit)
    # `checkpoint` abandons a recomputation at its last saved tensor, so a hook that runs after
    # the call would miss it.
    with func.register_forward_pre_hook(counter):
        yield counter


def check(
    contender: Contender,
    workload: Workload,
    reference: Gradient | None,
    limit: int = EVALUATION_LIMIT,
) -> Result:
    """One untimed pass, for the gradient error and the evaluations. It also warms up."""
    result = Result(contender.label)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            if contender.compiled:  # the counter reads its count, which a compiled step cannot
                gradient = differentiate(contender.solver, workload)
            else:
                gradient, result.evaluations = _count(contender, workload, limit)
        except _FAILURES as failure:
            return Result(contender.label, failure=describe(failure))
    result.warnings = sorted({describe(w.message) for w in caught if _is_for_users(w.category)})
    if reference is None:
        is_finite = all(part.isfinite().all() for part in gradient.z0 + gradient.parameters)
    else:
        result.error = gradient_error(gradient, reference)
        is_finite = math.isfinite(sum(result.error))
    if not is_finite:
        return Result(contender.label, failure="the gradient is not finite")
    return result


def _count(
    contender: Contender, workload: Workload, limit: int
) -> tuple[Gradient, tuple[int, int]]:
    forward_calls = 0

    def solve(problem: Workload) -> State:
        nonlocal forward_calls
        outputs = contender.solver(problem)
        forward_calls = counter.calls
        return outputs

    with counting_calls(workload.func, limit) as counter:
        gradient = differentiate(solve, workload)
    return gradient, (forward_calls, counter.calls - forward_calls)


def _is_for_users(category: type[Warning]) -> bool:
    return issubclass(category, (UserWarning, RuntimeWarning))


def describe(problem: Exception | str) -> str:
    """The kind of exception and its first sentence, which is all that fits under a table."""
    sentence = re.split(r"\n|\.\s|\.$|: tensor\(", str(problem))[0]
    return f"{type(problem).__name__}: {textwrap.shorten(sentence, 200)}"


def peak_bytes(contender: Contender, workload: Workload) -> int:
    return measure(partial(differentiate, contender.solver, workload), workload.times.device).peak


def pass_stopwatch(contender: Contender, workload: Workload) -> Stopwatch:
    return stopwatch(partial(differentiate, contender.solver, workload), workload.times.device)


def compete(
    contenders: Sequence[Contender],
    workload: Workload,
    reference: Gradient | None,
    rounds: int,
    *,
    with_memory: bool = True,
    turn_seconds: float = TURN_SECONDS,
    guests: dict[str, tuple[Result, Stopwatch]] | None = None,
) -> dict[str, Result]:
    """Results by contender name. ``guests`` were checked elsewhere, and only join the timing."""
    results, stopwatches = {}, {}
    for contender in contenders:
        result = results[contender.name] = check(contender, workload, reference)
        if result.failure is None:
            stopwatches[contender.name] = pass_stopwatch(contender, workload)
            result.peak_bytes = peak_bytes(contender, workload) if with_memory else None
    for name, guest in (guests or {}).items():
        results[name], stopwatches[name] = guest
    # A process that has waited for another is slow to wake, by up to 0.2 s. So each runs twice.
    least_runs = 2 if guests else 1
    for name, seconds in typical_times(stopwatches, rounds, turn_seconds, least_runs).items():
        results[name].seconds = seconds
    return results
