"""Large models: memory, calls and time beside a loop with ``torch.utils.checkpoint``."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from benchmarks import TRANSFORMER_WORKLOADS, loops
from benchmarks.contenders import CONTENDERS, loop_solver
from benchmarks.contest import Result, Settings, compete, counting_calls, peak_bytes
from benchmarks.gradients import converted, differentiate
from benchmarks.report import mebibytes, notes, ratio, scientific, table
from benchmarks.targets import Target, targets_table
from benchmarks.workloads import Workload, make

MODES = ("aca", "stagewise")
"""The contenders of the library."""


@dataclass(frozen=True)
class Case:
    workload: str
    method: str
    steps: int | None = None
    """``None`` for adaptive steps."""
    dtype: torch.dtype = torch.float32
    checks_gradient: bool = True

    @property
    def loop_each_call(self) -> str:
        return "torchdiffeq-checkpoint" if self.steps is None else "loop-each-call"

    @property
    def loops(self) -> tuple[str, ...]:
        """The contenders to beat. torchdiffeq has no place for a ``checkpoint`` round a step."""
        if self.steps is None:
            return (self.loop_each_call,)
        return ("loop-each-step", self.loop_each_call)

    @property
    def contenders(self) -> tuple[str, ...]:
        return (*self.loops, *MODES)

    def build(self, device: torch.device | str = "cpu", base: Workload | None = None) -> Workload:
        """The workload with this case's dtype and options. ``base`` replaces the named workload."""
        options: dict[str, object] = {"method": self.method}
        if self.steps is not None:
            options["h"] = 1 / self.steps
        if not self.checks_gradient:
            options["gradient_rtol"] = math.inf
        workload = converted(base or make(self.workload), device=device, dtype=self.dtype)
        return replace(workload, options=options)


CASES = {
    "finetune-euler": Case("finetune", "euler", steps=4),
    "finetune-heun2": Case("finetune", "heun2", steps=2),
    "finetune-bfloat16": Case("finetune", "euler", steps=3, dtype=torch.bfloat16),
    "finetune-dopri5": Case("finetune", "dopri5"),
    "finetune-dopri5-unchecked": Case("finetune", "dopri5", checks_gradient=False),
    "sampler-rk4": Case("sampler", "rk4", steps=2),
    "sampler-dopri5": Case("sampler", "dopri5"),
}

_OF_THE_BETTER_LOOP = {"finetune-euler": 1.1, "finetune-heun2": 1.1}
_OF_THE_WEIGHTS = {
    "finetune-bfloat16": 2.2,
    "finetune-dopri5": 2.2,
    "finetune-dopri5-unchecked": 1.2,
}
_SAMPLERS = ("sampler-rk4", "sampler-dopri5")

TARGETS = (
    *(Target(mode, "peak memory", "better-loop", _OF_THE_BETTER_LOOP) for mode in MODES),
    *(Target(mode, "peak memory", "weights", _OF_THE_WEIGHTS) for mode in MODES),
    Target("stagewise", "peak memory", "each-call", dict.fromkeys(_SAMPLERS, 1.1)),
    Target("stagewise", "calls", "each-call", dict.fromkeys(_SAMPLERS, 1.0)),
    *(Target(mode, "time", "better-loop", dict.fromkeys(CASES, 1.05)) for mode in MODES),
)
"""By case. Their baselines are those of ``_baselines``."""


class Cost(NamedTuple):
    """Of one forward and backward pass."""

    peak_bytes: int
    calls: int


def cost(
    case: Case, contender: str, device: torch.device | str = "cpu", base: Workload | None = None
) -> Cost:
    """Runs one of the case's contenders once. ``base`` replaces the case's workload."""
    if contender not in case.contenders:
        raise ValueError(f"{contender!r} is not one of this case's contenders, {case.contenders}.")
    workload = case.build(device, base)
    with counting_calls(workload.func) as counter:
        peak = peak_bytes(CONTENDERS[contender], workload)
    return Cost(peak, counter.calls)


def weight_bytes(workload: Workload) -> int:
    return sum(parameter.nbytes for parameter in workload.func.parameters())


def large(settings: Settings) -> Iterator[str]:
    yield (
        "One forward and backward pass. Calls are those of the field, in both passes. Times are "
        f"medians of {settings.repeats} rounds in which the solvers take turns. The better loop is "
        "the faster one for time, and the smaller one for memory. With dopri5 the only loop is "
        "torchdiffeq's, with a checkpoint round each call. The difference is that of the "
        "parameters' gradient, relative to plain backpropagation in the same dtype. It is left "
        "out with dopri5, where each solver takes steps of its own."
    )
    workloads = settings.chosen(TRANSFORMER_WORKLOADS)
    runs = {name: _run(x, settings) for name, x in CASES.items() if x.workload in workloads}
    entries = [(name, x) for name in runs for x in CASES[name].contenders if x in runs[name]]
    header = ["case", "solver", "peak MiB", "calls", "time ÷ the better loop", "difference"]
    yield table(header, [[name, *_cells(x, runs[name])] for name, x in entries])
    results = [(name, runs[name][contender]) for name, contender in entries]
    yield notes(replace(x, label=f"On {name}, {x.label}") for name, x in results)
    yield from ("## Targets", targets_table(runs, TARGETS))


def _run(case: Case, settings: Settings) -> dict[str, Result]:
    """The results of the case's contenders, and the baselines. ``--contenders`` only narrows."""
    workload = case.build(settings.device, settings.workload(case.workload))
    chosen = [CONTENDERS[x] for x in case.contenders if x in (settings.contenders or CONTENDERS)]
    reference = None if case.steps is None else differentiate(loop_solver(loops.plain), workload)
    results = compete(chosen, workload, reference, settings.repeats)
    return results | _baselines(case, workload, results)


def _baselines(case: Case, workload: Workload, results: Mapping[str, Result]) -> dict[str, Result]:
    baselines = {"weights": Result("the weights", peak_bytes=weight_bytes(workload))}
    if case.loop_each_call in results:
        each_call = results[case.loop_each_call]
        baselines["each-call"] = replace(each_call, label="the loop round each call")
    if all(name in results for name in case.loops):
        baselines["better-loop"] = _better_loop([results[name] for name in case.loops])
    return baselines


def _better_loop(results: Sequence[Result]) -> Result:
    """The least time and the least memory, which may be those of different loops."""
    return Result(
        "the better loop",
        seconds=min((x.seconds for x in results if x.seconds), default=None),
        peak_bytes=min((x.peak_bytes for x in results if x.peak_bytes), default=None),
    )


def _cells(contender: str, results: Mapping[str, Result]) -> list[str]:
    result = results[contender]
    if result.failure:
        return [result.label, "failed", "", "", ""]
    better_loop = results.get("better-loop", Result("not run"))
    return [
        result.label,
        mebibytes(result.peak_bytes),
        str(sum(result.evaluations or ())),
        ratio(result.seconds, better_loop.seconds),
        "" if result.error is None else scientific(result.error.parameters),
    ]
