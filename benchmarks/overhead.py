"""What the safeguards cost: against ACA with none, and on a field that holds a data set."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.contenders import CONTENDERS, Contender, aca_solver
from benchmarks.contest import Settings, compete, stopwatch, typical_times
from benchmarks.gradients import differentiate
from benchmarks.report import results_table, table
from benchmarks.targets import Target, targets_table, verdict
from benchmarks.workloads import Workload

# The bare ACA has dopri5, one tensor and a module's parameters. Its arithmetic is as lean as the
# library's, and its controller follows the same rule (Hairer, Nørsett and Wanner, section II.4).

_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0)
_ROWS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
)
_SOLUTION = (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
_EMBEDDED = (1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60)
_ERROR = tuple(b - e for b, e in zip((*_SOLUTION, 0), _EMBEDDED, strict=True))


class Checkpoint(NamedTuple):
    t: float
    h: float
    z: Tensor


def _evaluate(func: nn.Module, t: float, z: Tensor) -> Tensor:
    return func(torch.scalar_tensor(t, dtype=z.dtype, device=z.device), z)


def _add_stages(
    total: Tensor, h: float, weights: Sequence[float], stages: Sequence[Tensor]
) -> Tensor:
    """Add every stage but the first, in place."""
    for index in range(1, len(weights)):
        if weights[index]:
            total.add_(stages[index], alpha=h * weights[index])
    return total


def _step(
    func: nn.Module, t: float, h: float, z: Tensor, slope: Tensor
) -> tuple[Tensor, list[Tensor]]:
    stages = [slope]
    for node, row in zip(_NODES, _ROWS, strict=True):
        point = _add_stages(z.add(slope, alpha=h * row[0]), h, row, stages)
        stages.append(_evaluate(func, t + node * h, point))
    return _add_stages(z.add(slope, alpha=h * _SOLUTION[0]), h, _SOLUTION, stages), stages


def _rms(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x)) / math.sqrt(x.numel())


def _first_step(workload: Workload, z: Tensor, slope: Tensor) -> float:
    scale = workload.atol + workload.rtol * z.abs()
    speed = _rms(slope / scale)
    trial = 0.01 * _rms(z / scale) / speed
    ahead = _evaluate(workload.func, trial, z.add(slope, alpha=trial))
    rate = max(speed, _rms((ahead - slope) / scale) / trial)
    return min(100 * trial, (10 / rate) ** 0.2)


@torch.no_grad()
def integrate(workload: Workload, z: Tensor) -> tuple[Tensor, list[Checkpoint]]:
    """The last state, and the start of each accepted step."""
    func, t, end = workload.func, 0.0, float(workload.times[-1])
    rtol, atol = z.new_tensor(workload.rtol), z.new_tensor(workload.atol)
    slope = _evaluate(func, t, z)
    h, most_growth, checkpoints = _first_step(workload, z, slope), 10.0, []
    while t < end:
        t_next = min(t + h, end)
        h = t_next - t
        z_next, stages = _step(func, t, h, z, slope)
        stages.append(_evaluate(func, t_next, z_next))
        scale = torch.addcmul(atol, torch.maximum(z.abs(), z_next.abs()), rtol)
        error = _rms(_add_stages(slope * (h * _ERROR[0]), h, _ERROR, stages) / scale)
        if error <= 1:
            checkpoints.append(Checkpoint(t, h, z))
            t, z, slope = t_next, z_next, stages[-1]
        h *= min(most_growth, max(0.2, 0.9 * max(error, 1e-10) ** -0.2))
        most_growth = 10.0 if error <= 1 else 1.0
    return z, checkpoints


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workload: Workload, z0: Tensor, *parameters: Tensor) -> Tensor:
        ctx.func, ctx.parameters = workload.func, parameters
        z1, ctx.checkpoints = integrate(workload, z0)
        return z1

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (cotangent,) = cotangents
        totals = [torch.zeros_like(parameter) for parameter in ctx.parameters]
        for t, h, saved in reversed(ctx.checkpoints):
            with torch.enable_grad():
                z = saved.detach().requires_grad_()
                z_next, _ = _step(ctx.func, t, h, z, _evaluate(ctx.func, t, z))
            cotangent, *parts = torch.autograd.grad(z_next, (z, *ctx.parameters), cotangent)
            torch._foreach_add_(totals, parts)
        return None, cotangent, *totals


def solve_by_the_book(workload: Workload) -> Tensor:
    return _Solve.apply(workload, workload.z0, *workload.func.parameters())


OBJECTS = 100_000
MOST_EXTRA_MILLISECONDS = 5
SAFEGUARD_TARGET = Target("aca", "time", "textbook", {"tiny": 1.10})


def _tree(size: int) -> list[object]:
    return [_tree(size // 10) for _ in range(10)] if size > 10 else [object() for _ in range(size)]


def _chain(size: int) -> object:
    head = None
    for _ in range(size):
        head = SimpleNamespace(next=head)
    return head


CARGO: dict[str, Callable[[int], object]] = {
    "a list of tensors": lambda size: [torch.zeros(2) for _ in range(size)],
    "a list of (tensor, label) pairs": lambda size: [(torch.zeros(2), 0) for _ in range(size // 2)],
    "a dict from names to numbers": lambda size: {f"word{i}": i for i in range(size)},
    "a list of records with a tensor each": lambda size: [
        SimpleNamespace(image=torch.zeros(2)) for _ in range(size // 2)
    ],
    "a tree of lists, ten to a list": _tree,
    "a linked list": _chain,
}


class Laden(nn.Module):
    """A field that can reach its cargo, and never uses it."""

    def __init__(self, func: nn.Module, cargo: object) -> None:
        super().__init__()
        self.func = func
        self.cargo = cargo

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.func(t, z)


def extra_milliseconds(workload: Workload, cargo: object, rounds: int) -> float:
    """Taken on a solve of one Euler step, where the noise of the steps cannot hide it."""
    one_step = aca_solver(method="euler", h=float(workload.times[-1]))
    stopwatches = {}
    for name, load in {"empty": None, "laden": cargo}.items():
        problem = replace(workload, func=Laden(workload.func, load))
        run = partial(differentiate, one_step, problem)
        stopwatches[name] = stopwatch(run, workload.times.device)
    seconds = typical_times(stopwatches, rounds, turn_seconds=0.02)
    return 1e3 * (seconds["laden"] - seconds["empty"])


def _cargo_table(workload: Workload, rounds: int) -> str:
    rows = []
    for shape, build in CARGO.items():
        extra = extra_milliseconds(workload, build(OBJECTS), rounds)
        limit = MOST_EXTRA_MILLISECONDS
        rows.append([shape, f"{extra:.2f}", str(limit), verdict(extra, limit)])
    return table(["the field holds", "extra ms", "at most", "verdict"], rows)


def overhead(settings: Settings) -> Iterator[str]:
    workload = settings.workload("tiny")
    contenders = [Contender("textbook", "textbook ACA", solve_by_the_book), CONTENDERS["aca"]]
    results = compete(contenders, workload, settings.reference(workload), settings.repeats)
    yield "## tiny, against ACA with no safeguards"
    yield results_table(results, "textbook")
    yield targets_table({"tiny": results}, [SAFEGUARD_TARGET])
    yield f"## A field that can reach {OBJECTS:,} objects"
    yield "The time added to one forward and backward pass."
    yield _cargo_table(workload, settings.repeats)
