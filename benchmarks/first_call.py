"""The time of a contender's first pass in a new process, with a cold or a warm compiler cache."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.contest import Result, pass_stopwatch
from benchmarks.gradients import converted
from benchmarks.workloads import make

# Inductor keeps its precompiled headers under the temporary folder, wherever its cache is.
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR")


def first_calls(contender: str, workload: str, device: torch.device) -> dict[str, Result]:
    """Two new processes, one after the other, on a cache that starts empty."""
    arguments = [contender, workload, str(device)]
    with tempfile.TemporaryDirectory() as cache:
        cold = _in_new_process("first call, cold cache", arguments, cache)
        warm = _in_new_process("first call, warm cache", arguments, cache)
    return {"cold-cache": cold, "warm-cache": warm}


def _in_new_process(label: str, arguments: list[str], cache: str) -> Result:
    child = subprocess.run(
        [sys.executable, "-m", __name__, *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | dict.fromkeys(_CACHE_VARIABLES, cache),
        capture_output=True,
        text=True,
    )
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        return Result(label, failure=last_line or f"exit status {child.returncode}")
    return Result(label, seconds=float(child.stdout.split()[-1]))


def _time_first_pass(contender: str, workload: str, device: str) -> float:
    """Importing torch and aca is not counted; whatever the first call imports is."""
    return pass_stopwatch(CONTENDERS[contender], converted(make(workload), device=device))()


if __name__ == "__main__":
    print(_time_first_pass(*sys.argv[1:]))
