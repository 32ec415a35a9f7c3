"""Time, peak memory, evaluations and gradient error, beside torchdiffeq and torchode."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks import EXPLICIT_WORKLOADS
from benchmarks.cli import add_selection, make_parser
from benchmarks.contenders import BUDGET, CONTENDERS, aca_solution, entered
from benchmarks.contest import Result, compete
from benchmarks.gradients import converted
from benchmarks.reference import reference_gradient
from benchmarks.report import Report, legend, results_table
from benchmarks.targets import targets_table
from benchmarks.workloads import Workload, make

DEFAULT_CONTENDERS = (
    "torchdiffeq",
    "torchdiffeq-adjoint",
    "torchode",
    "aca",
    "aca-odeint-adjoint",
    "unchecked",
    "stagewise",
    "checkpoints",
    "budget",
)


def _budget_choice(workload: Workload) -> str:
    stats = aca_solution(workload, memory_budget=BUDGET).stats
    return f"The budget chose `gradient={stats.gradient!r}` and `checkpoints={stats.checkpoints}`."


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Result]]:
    parser = make_parser("speed", __doc__, repeats=5)
    add_selection(parser, "--workloads", EXPLICIT_WORKLOADS, EXPLICIT_WORKLOADS)
    add_selection(parser, "--contenders", CONTENDERS, DEFAULT_CONTENDERS)
    args = parser.parse_args(argv)

    report = Report(args.out / "speed.md", "Speed", args.device, ["torchdiffeq", "torchode"])
    report.add(
        legend(args.repeats, "torchdiffeq.odeint")
        + " torchdiffeq.odeint_adjoint uses its seminorm. torchode runs eagerly, and solves the"
        " batch as one system."
    )
    runs = {}
    for name in args.workloads:
        workload = converted(make(name), device=args.device)
        reference = reference_gradient(workload, args.out / "references")
        runs[name] = compete(entered(args.contenders, name), workload, reference, args.repeats)
        report.add(f"## {name}", results_table(runs[name], "torchdiffeq"))
        if "budget" in runs[name] and not runs[name]["budget"].failure:
            report.add(_budget_choice(workload))
    report.add("## Targets", targets_table(runs))
    return runs


if __name__ == "__main__":
    main()
