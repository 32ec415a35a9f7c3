"""What the replay safeguards cost: on a small field, and on one that holds a data set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from benchmarks.cli import make_parser
from benchmarks.contenders import CONTENDERS, Contender, aca_solver
from benchmarks.contest import Result, compete
from benchmarks.gradients import converted, differentiate
from benchmarks.reference import reference_gradient
from benchmarks.report import Report, results_table, table
from benchmarks.targets import Target, targets_table, verdict
from benchmarks.textbook import solve_by_the_book
from benchmarks.timing import stopwatch, typical_times
from benchmarks.workloads import Workload, make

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


def main(argv: Sequence[str] | None = None) -> dict[str, Result]:
    args = make_parser("overhead", __doc__, repeats=15).parse_args(argv)
    report = Report(args.out / "overhead.md", "The cost of the replay safeguards", args.device, [])
    workload = converted(make("tiny"), device=args.device)
    reference = reference_gradient(workload, args.out / "references")
    contenders = [Contender("textbook", "textbook ACA", solve_by_the_book), CONTENDERS["aca"]]
    results = compete(contenders, workload, reference, args.repeats)
    report.add(
        "## tiny, against ACA with no safeguards",
        results_table(results, "textbook"),
        targets_table({"tiny": results}, [SAFEGUARD_TARGET]),
    )
    report.add(
        f"## A field that can reach {OBJECTS:,} objects",
        "The time added to one forward and backward pass.",
        _cargo_table(workload, args.repeats),
    )
    return results


if __name__ == "__main__":
    main()
