"""Runs the device tests and the speed and memory benchmarks in a time limit, and writes one report.

It needs no network. Each part runs in a process of its own and this one never imports torch, so a
crash or a hang costs only that part.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
_GRACE_SECONDS = 5
_LOG_LINES = 150
_MEMORY_MODES = "torchdiffeq aca backprop stagewise checkpoints stagewise-checkpoints budget"
_DESCRIBE = """
import sys, torch
from benchmarks.__main__ import device_named
device = device_named(sys.argv[1])
torch.ones(1, device=device).item()
name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU, and no GPU"
print(f"{name}. Python {sys.version.split()[0]}, torch {torch.__version__}.")
"""
_IF_MISSING = {
    "xdist": "the tests run in one process",
    "torchode": "the benchmarks leave it out",
}


class Part(NamedTuple):
    name: str
    arguments: list[str]
    """For the Python interpreter."""
    ends_by: float
    """As a fraction of the time limit, so time that an earlier part left over is not lost."""
    needs: tuple[str, ...] = ()
    is_essential: bool = False
    """Whether the later parts are pointless if this one fails."""


class Outcome(NamedTuple):
    verdict: str
    seconds: float = 0.0
    output: str = ""


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def make_parts(device: str, scratch: Path) -> list[Part]:
    # Only files with device tests are collected, since the others need more packages.
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"def test_\w+\([^)]*\bdevice\b|needs_cuda", path.read_text("utf-8"))
    ]
    pytest = ["-m", "pytest", f"--device={device}", "-v", "--tb=short", "--color=no"]
    pytest += ["--continue-on-collection-errors"]
    if is_installed("xdist"):
        pytest += ["-n", str(min(4, os.cpu_count() or 1))]
    of_memory = [name for name in files if re.search("memory|large_models|test_scan", name)]
    others = [name for name in files if name not in of_memory]
    benchmarks = ["-m", "benchmarks", f"--device={device}", f"--out={scratch}"]
    also_slow = ["-m", ""] if device == "cuda" else []
    speed = [*benchmarks, "--studies=speed"]
    is_real = device != "sim"  # the stand-in has no convolutions, and torchode is untried on it
    rivals = ["torchdiffeq", "torchdiffeq-adjoint", *filter(is_installed, ["torchode"] * is_real)]
    large = ["conv", "pde"] if is_real else ["series"]  # `pde` is too slow there
    workloads = dict.fromkeys(["tiny", "series", "flow", *large])
    race = ["--repeats=3", "--workloads", *workloads, "--contenders", *rivals]
    memory = ["--repeats=1", "--workloads", *large, "--contenders", *_MEMORY_MODES.split()]
    rounds = 3 if device == "cuda" else 1  # a CPU has no time for more passes of a large model
    beside_loops = [*benchmarks, "--studies=large", f"--repeats={rounds}"]
    # The stand-in is too slow for these models.
    large_models = [Part("Large models", beside_loops, 0.45, ("torchdiffeq",))] if is_real else []
    return [
        Part("Device", ["-c", _DESCRIBE, device], 0.1, ("torch",), is_essential=True),
        Part("Memory tests", [*pytest, *also_slow, *of_memory], 0.3, ("pytest", "hypothesis")),
        *large_models,
        Part("Speed", [*speed, *race, "aca"], 0.7, ("torchdiffeq",)),
        Part("Memory", [*speed, *memory], 0.8, ("torchdiffeq",)),
        Part("Other tests", [*pytest, *others], 1.0, ("pytest", "hypothesis")),
    ]


def run(part: Part, seconds: float) -> Outcome:
    if missing := [module for module in part.needs if not is_installed(module)]:
        return Outcome(f"not run: needs {' and '.join(missing)}")
    if seconds <= 0:
        return Outcome("not run: out of time")
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            verdict = f"failed with status {status}" if status else "ok"
        except subprocess.TimeoutExpired:
            verdict = "stopped at its time limit"
        finally:
            _stop(process)
        log.seek(0)
        return Outcome(verdict, time.monotonic() - start, log.read().decode(errors="replace"))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the process and its children. The interrupt lets pytest print the failures so far."""
    for number in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)


def _details(name: str, outcome: Outcome) -> str:
    if not name.lower().endswith("tests"):  # the benchmarks print Markdown, table by table
        text, heading, error = outcome.output.partition("Traceback (most recent call last)")
        text = re.sub(r"^## ", "### ", re.sub(r"\A# .*\n", "", text), flags=re.MULTILINE)
        return f"{text.strip()}\n\n{_quoted(heading + error)}".strip()
    # pytest's own summary is missing if it was killed, so count its line for each test.
    pattern = r"^(?:\[gw\d+\] \[.*?\]|\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b"
    found = [(line, re.match(pattern, line)) for line in outcome.output.splitlines()]
    counts = Counter(match[1].lower() for _, match in found if match)
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "No test finished"
    bad = [line for line, match in found if match and match[1] in ("FAILED", "ERROR")]
    rest = [line for line, match in found if line and not match and not line.startswith("tests/")]
    log = "" if outcome.verdict == "ok" else _quoted("\n".join(rest))
    return "\n\n".join(filter(None, [f"{summary}.", _quoted("\n".join(bad)), log]))


def _quoted(text: str) -> str:
    lines = text.splitlines()[-_LOG_LINES:]
    return "\n".join(["```text", *lines, "```"]) if lines else ""


def render(device: str, outcomes: dict[str, Outcome]) -> str:
    rows = [f"| {name} | {x.verdict} | {x.seconds:.0f} |" for name, x in outcomes.items()]
    blocks = [
        f"# Check on `{device}`",
        "\n".join(["| part | result | seconds |", "|---|---|--:|", *rows]),
        *(f"{x} is not installed, so {y}." for x, y in _IF_MISSING.items() if not is_installed(x)),
        *(f"## {name}\n\n{_details(name, x)}" for name, x in outcomes.items() if x.output),
    ]
    return "\n\n".join(blocks) + "\n"


def check(parts: Sequence[Part], device: str, seconds: float, report: Path) -> bool:
    """Run the parts in turn, keeping the report current. Returns whether all ran and succeeded."""
    start = time.monotonic()
    outcomes = {part.name: Outcome("not run") for part in parts}
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(render(device, outcomes), "utf-8")
    for part in parts:
        outcome = outcomes[part.name] = run(part, start + part.ends_by * seconds - time.monotonic())
        report.write_text(render(device, outcomes), "utf-8")
        print(f"{part.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
        if part.is_essential and outcome.verdict != "ok":
            break
    print(f"The report is in {report}")
    return all(outcome.verdict == "ok" for outcome in outcomes.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu", "sim"], default="cuda", help="default cuda"
    )
    parser.add_argument("--seconds", type=float, default=540, help="time limit (default 540)")
    parser.add_argument("--out", type=Path, default="results", help="folder (default results)")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        parts = make_parts(args.device, Path(scratch))
        return 0 if check(parts, args.device, args.seconds, args.out / "gpu-check.md") else 1


if __name__ == "__main__":
    sys.exit(main())
