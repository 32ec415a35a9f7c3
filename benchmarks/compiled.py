"""compile=True beside eager aca and jitted diffrax, with the time that compiling takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from benchmarks import ALL_WORKLOADS
from benchmarks.cli import add_selection, make_parser
from benchmarks.contest import Result
from benchmarks.diffrax_race import METHOD, race
from benchmarks.first_call import first_calls
from benchmarks.gradients import converted
from benchmarks.report import Report, legend, notes, results_table, table, three_digits
from benchmarks.targets import targets_table
from benchmarks.workloads import make


def _first_call_table(calls: Mapping[str, Result]) -> str:
    rows = [
        [call.label, "failed" if call.seconds is None else three_digits(call.seconds)]
        for call in calls.values()
    ]
    return table(["aca, compile=True, in a new process", "s"], rows)


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Result]]:
    parser = make_parser("compiled", __doc__, repeats=7)
    add_selection(parser, "--workloads", ALL_WORKLOADS, ALL_WORKLOADS)
    parser.add_argument(
        "--skip-first-call", action="store_true", help="do not time compiling, the slow part"
    )
    args = parser.parse_args(argv)

    report = Report(args.out / "compiled.md", "compile=True", args.device, ["diffrax", "jax"])
    report.add(f"{legend(args.repeats, 'diffrax')} `kinetics` is in float64. {METHOD}")
    runs = {}
    for name in args.workloads:
        workload = converted(make(name), device=args.device)
        runs[name], remarks = race(["aca", "compiled"], name, workload, args.repeats, args.out)
        report.add(f"## {name}", results_table(runs[name], "diffrax"), remarks)
        if not args.skip_first_call:
            calls = first_calls("compiled", name, args.device)
            report.add(_first_call_table(calls), notes(calls.values()))
            runs[name] |= calls
    report.add("## Targets", targets_table(runs))
    return runs


if __name__ == "__main__":
    main()
