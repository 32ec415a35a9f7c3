"""Timing that stays comparable on a machine whose speed drifts."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping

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


def best_times(
    stopwatches: Mapping[str, Stopwatch], rounds: int, turn_seconds: float = TURN_SECONDS
) -> dict[str, float]:
    """The least time of each, over rounds in which they take turns.

    Taking turns exposes all of them to the same slow spells. Other load can only add time, so the
    least is the steadiest estimate.
    """
    best = dict.fromkeys(stopwatches, math.inf)
    for _ in range(rounds):
        gc.collect()
        for name, run in stopwatches.items():
            best[name] = min(best[name], _take_turn(run, turn_seconds))
    return best


def _take_turn(run: Stopwatch, seconds: float) -> float:
    """Short calls repeat, since the first pays for the caches that the last contender displaced."""
    times = [run()]
    while sum(times) < seconds:
        times.append(run())
    return min(times)
