"""Timing that stays comparable on a machine whose speed drifts."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from statistics import geometric_mean, median

import torch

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
