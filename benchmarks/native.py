"""Races the native back end against jitted diffrax and CVODES, on small problems."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks import SMALL_WORKLOADS, cvodes
from benchmarks.cli import add_selection, make_parser
from benchmarks.contest import Result
from benchmarks.diffrax_race import METHOD, race
from benchmarks.report import Report, results_table
from benchmarks.targets import targets_table
from benchmarks.workloads import make


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Result]]:
    parser = make_parser("native", __doc__, repeats=7)
    add_selection(parser, "--workloads", SMALL_WORKLOADS, SMALL_WORKLOADS)
    args = parser.parse_args(argv)

    report = Report(args.out / "native.md", "Small problems", args.device, ["diffrax", "casadi"])
    report.add(METHOD)
    runs = {}
    for name in args.workloads:
        peers = {"cvodes": cvodes.enter} if name in cvodes.WORKLOADS else {}
        runs[name], steps = race(
            ["prepared", "compiled"], name, make(name), args.repeats, args.out, peers
        )
        report.add(f"## {name}", results_table(runs[name], "diffrax"), steps)
    report.add("## Targets", targets_table(runs))
    return runs


if __name__ == "__main__":
    main()
