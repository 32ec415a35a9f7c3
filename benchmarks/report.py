"""Markdown for the results."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.contest import Result
from benchmarks.gradients import TIGHTENING

MIB = 2**20
_PEERS = ("torchdiffeq", "torchode", "diffrax", "jax", "casadi", "scipy")


def environment(device: torch.device) -> str:
    hardware = f"{_processor()}, {os.cpu_count()} cores, {torch.get_num_threads()} PyTorch threads"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}; {hardware}"
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    return f"{hardware}. {', '.join(versions + [_version(name) for name in _PEERS])}."


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded to read well in a terminal too. The first column is set left, the others right."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(_table_line(cells, widths) for cells in [header, rule, *lines[1:]])


def _table_line(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
    return f"| {' | '.join(padded)} |"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def scientific(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e+")


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else three_digits(seconds * 1e3)


def mebibytes(size: float | None) -> str:
    return "" if size is None else three_digits(size / MIB)


def ratio(value: float | None, baseline: float | None) -> str:
    return f"{value / baseline:.2f}" if value and baseline else ""


def legend(repeats: int, baseline: str) -> str:
    """How to read ``results_table``."""
    return (
        "One forward and backward pass, with the workload's dtype and method. Times are medians of "
        f"{repeats} rounds in which the solvers take turns. Ratios are to {baseline}. Evaluations "
        "are those of the field, forward + backward. Errors are relative, against a float64 "
        f"gradient at tolerances {1 / TIGHTENING:,.0f} times tighter."
    )


def results_table(results: Mapping[str, Result], baseline_name: str) -> str:
    """A row for each result, with ratios to the baseline, and notes on what went wrong."""
    baseline = results.get(baseline_name, Result("not run"))
    header = ["solver", "ms", "ratio", "peak MiB", "ratio", "evaluations"]
    header += ["error in dL/dz0", "error in dL/dθ"]
    rows = [_result_row(result, baseline) for result in results.values()]
    return f"{table(header, rows)}\n\n{notes(results.values())}".rstrip()


def _result_row(result: Result, baseline: Result) -> list[str]:
    if result.error is None:
        return [result.label, "failed", *[""] * 6]
    return [
        result.label,
        milliseconds(result.seconds),
        ratio(result.seconds, baseline.seconds),
        mebibytes(result.peak_bytes),
        ratio(result.peak_bytes, baseline.peak_bytes),
        " + ".join(map(str, result.evaluations or ())),
        *map(scientific, result.error),
    ]


def notes(results: Iterable[Result]) -> str:
    items = []
    for result in results:
        items += [f"{result.label} failed. {result.failure}."] if result.failure else []
        items += [f"{result.label} warned. {warning}." for warning in result.warnings]
    return bullets(items)
