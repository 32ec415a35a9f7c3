"""Time and memory: eager beside torchdiffeq and torchode, compiled against diffrax and CVODES."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import EXPLICIT_WORKLOADS, LARGE_WORKLOADS, SMALL_WORKLOADS
from benchmarks.contenders import CONTENDERS, entered
from benchmarks.contest import Result, Settings, compete, pass_stopwatch
from benchmarks.diffrax_race import METHOD, Peer, race
from benchmarks.gradients import converted
from benchmarks.inputs import make
from benchmarks.report import legend, notes, results_table, table, three_digits
from benchmarks.targets import targets_table

# Inductor keeps its precompiled headers under the temporary folder, wherever its cache is.
_CACHE_VARIABLES = (
    "ACA_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
    "TMPDIR",
)


DEFAULT_CONTENDERS = (
    *("torchdiffeq", "torchdiffeq-adjoint", "torchdiffeq-checkpoint", "torchode"),
    *("aca", "unchecked", "half-kept", "kept", "aca-odeint", "backprop"),
    *("stagewise", "checkpoints", "budget"),
)


def speed(settings: Settings) -> Iterator[str]:
    yield (
        f"{legend(settings.repeats, 'torchdiffeq.odeint')} torchdiffeq.odeint_adjoint uses its "
        "seminorm. torchode runs eagerly, and solves the batch as one system."
    )
    runs = {}
    for name in settings.chosen(EXPLICIT_WORKLOADS):
        workload = settings.workload(name)
        entries = entered(settings.contenders or DEFAULT_CONTENDERS, name, workload)
        runs[name] = compete(entries, workload, settings.reference(workload), settings.repeats)
        yield from (f"## {name}", results_table(runs[name], "torchdiffeq"))
    yield from ("## Targets", targets_table(runs))
    if find_spec("matplotlib"):  # `gpu_check` installs nothing, and may have to do without
        from benchmarks import plotting

        if figure := plotting.time_against_memory(runs):
            yield plotting.save(figure, settings.out / "speed.png", "Time against peak memory")


def small(settings: Settings) -> Iterator[str]:
    if settings.device.type != "cpu":
        yield "Not run: the native back end solves on the CPU."
        return
    from benchmarks import cvodes  # here, so that the other races run without CasADi

    peers = {name: {"cvodes": cvodes.enter} for name in cvodes.WORKLOADS}
    yield from _races(SMALL_WORKLOADS, ["prepared", "compiled", "aca", "torchode"], settings, peers)


def compiled(settings: Settings) -> Iterator[str]:
    return _races(LARGE_WORKLOADS, ["aca", "compiled"], settings, {})


def _races(
    workloads: Sequence[str],
    contenders: Sequence[str],
    settings: Settings,
    peers: Mapping[str, Mapping[str, Peer]],
) -> Iterator[str]:
    yield f"{legend(settings.repeats, 'diffrax')} {METHOD}"
    runs = {}
    for name in settings.chosen(workloads):
        runs[name], remarks = race(contenders, name, settings, peers.get(name, {}))
        yield from (f"## {name}", results_table(runs[name], "diffrax"), remarks)
    yield from ("## Targets", targets_table(runs))


def first_call(settings: Settings) -> Iterator[str]:
    """One workload for each back end, unless others are named."""
    names = settings.only_workloads or ["predators", "series"]
    runs = {name: first_calls("compiled", name, settings.device) for name in names}
    rows = [
        [name, *(three_digits(x.seconds) if x.seconds else "failed" for x in calls.values())]
        for name, calls in runs.items()
    ]
    yield "Seconds for the first pass with compile=True, in a new process."
    yield table(["workload", "cold cache", "warm cache"], rows)
    yield notes(call for calls in runs.values() for call in calls.values())
    yield targets_table(runs)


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
