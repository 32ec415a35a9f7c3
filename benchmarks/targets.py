"""The speed and memory that the project holds itself to, and whether a run reached them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from benchmarks import EXPLICIT_WORKLOADS
from benchmarks.contest import Result
from benchmarks.inputs import WORKLOADS
from benchmarks.report import MIB, table


@dataclass(frozen=True)
class Target:
    """Upper limits by workload on a ratio to ``baseline``, or without one on the quantity."""

    contender: str
    quantity: Literal["time", "peak memory", "calls"]
    baseline: str | None
    limits: Mapping[str, float]
    beyond: str | None = None
    """A contender whose figure is first taken from both sides of the ratio."""

    def measured(self, results: Mapping[str, Result]) -> float | None:
        """``None`` if a solver that the target needs has failed."""
        value = self._read(results[self.contender])
        unit = 1.0 if self.baseline is None else self._read(results[self.baseline])
        least = 0.0 if self.beyond is None else self._read(results[self.beyond])
        if value is None or unit is None or least is None:
            return None
        return (value - least) / (unit - least)

    def _read(self, result: Result) -> float | None:
        if self.quantity == "time":
            return result.seconds
        if self.quantity == "calls":
            return None if result.evaluations is None else sum(result.evaluations)
        return None if result.peak_bytes is None else result.peak_bytes / MIB

    def applies(self, workload: str, results: Mapping[str, Result]) -> bool:
        needed = {self.contender, self.baseline, self.beyond} - {None}
        return workload in self.limits and needed <= results.keys()

    def describe(self, results: Mapping[str, Result]) -> str:
        unit = {"time": "s", "peak memory": "MiB", "calls": "all"}[self.quantity]
        scale = f"in {unit}" if self.baseline is None else f"÷ {results[self.baseline].label}"
        beyond = "" if self.beyond is None else f", both less {results[self.beyond].label}"
        return f"{results[self.contender].label}: {self.quantity} {scale}{beyond}"


TARGETS = (
    Target(
        "aca",
        "time",
        "torchdiffeq",
        {"tiny": 0.70, "series": 0.85, "flow": 1.0, "conv": 1.0, "pde": 0.55},
    ),
    Target(
        "aca",
        "peak memory",
        "torchdiffeq",
        {"series": 0.25, "flow": 0.15, "conv": 0.35, "pde": 0.07},
    ),
    Target("aca", "time", "unchecked", dict.fromkeys(EXPLICIT_WORKLOADS, 1.05)),
    Target("stagewise", "peak memory", "torchdiffeq-adjoint", {"conv": 0.5}),
    Target("budget", "peak memory", None, {"pde": 12}),
    Target("kept", "time", "backprop", dict.fromkeys(("conv", "series", "flow"), 1.1)),
    Target("half-kept", "time", "aca", dict.fromkeys(("conv", "series", "flow"), 0.6), "backprop"),
    Target("rkc", "time", "unchecked", {"diffusion": 0.15}),
    Target(
        "compiled",
        "time",
        "diffrax",
        {"tiny": 0.8, "series": 0.7, "flow": 0.8, "pde": 0.3}
        | {"irregular": 0.8, "kinetics": 0.25, "diffusion": 0.1},
    ),
    Target(
        "prepared",
        "time",
        "diffrax",
        {
            "dosing": 0.3,
            "driven": 0.3,
            "predators": 0.8,
            "tiny": 0.3,
            "hires": 0.06,
            "kinetics": 0.01,
            "irregular": 0.25,
            "ensemble": 0.05,
        },
    ),
    Target("prepared", "time", "cvodes", {"predators": 0.35, "hires": 0.35}),
    Target("compiled", "time", "aca", {"conv": 1.0}),
    Target("compiled", "peak memory", "aca", dict.fromkeys(WORKLOADS, 1.25)),
    Target("cold-cache", "time", None, dict.fromkeys(WORKLOADS, 60) | {"tiny": 30}),
    Target("warm-cache", "time", None, dict.fromkeys(WORKLOADS, 10)),
    Target("aca", "time", "torchode", {"irregular": 0.9}),
    Target("aca", "peak memory", "torchode", {"irregular": 0.25}),
    Target("aca", "time", "diffrax", {"kinetics": 1.5}),
)


def verdict(measured: float | None, limit: float) -> str:
    if measured is None:
        return "not shown: a solver failed"
    return "met" if measured <= limit else "MISSED"


def targets_table(
    runs: Mapping[str, Mapping[str, Result]], targets: Iterable[Target] = TARGETS
) -> str:
    """A row for each target that ``runs``, the results by workload and contender, can decide."""
    rows = [
        _row(target, workload, results)
        for target in targets
        for workload, results in runs.items()
        if target.applies(workload, results)
    ]
    if not rows:
        return "No target applies to this selection."
    return table(["target", "workload", "measured", "at most", "verdict"], rows)


def _row(target: Target, workload: str, results: Mapping[str, Result]) -> list[str]:
    measured, limit = target.measured(results), target.limits[workload]
    shown = "" if measured is None else f"{measured:.3f}"
    return [target.describe(results), workload, shown, f"{limit:g}", verdict(measured, limit)]
