"""per_sample beside torchode and jitted diffrax, and how it and resets scale."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks import PER_SAMPLE_WORKLOADS, scaling
from benchmarks.cli import add_selection, make_parser
from benchmarks.contenders import entered
from benchmarks.contest import Result, compete
from benchmarks.diffrax_race import METHOD, race
from benchmarks.gradients import converted
from benchmarks.reference import reference_gradient
from benchmarks.report import Report, legend, results_table
from benchmarks.targets import targets_table
from benchmarks.workloads import make

STUDIES = (*PER_SAMPLE_WORKLOADS, "sizes", "resets")


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Result]]:
    parser = make_parser("per_sample", __doc__, repeats=5)
    add_selection(parser, "--studies", STUDIES, STUDIES)
    args = parser.parse_args(argv)

    peers = ["torchode", "diffrax", "jax", "scipy"]
    report = Report(args.out / "per-sample.md", "One clock per sample", args.device, peers)
    report.add(legend(args.repeats, "the other library"))
    irregular, runs = converted(make("irregular"), device=args.device), {}
    if "irregular" in args.studies:
        reference = reference_gradient(irregular, args.out / "references")
        contenders = entered(["torchode", "aca"], "irregular")
        runs["irregular"] = compete(contenders, irregular, reference, args.repeats)
        report.add(
            "## irregular",
            "torchode runs eagerly. In both solvers each sample has its own times and steps.",
            results_table(runs["irregular"], "torchode"),
        )
    if "kinetics" in args.studies:
        kinetics = converted(make("kinetics"), device=args.device)
        runs["kinetics"], remarks = race(["aca"], "kinetics", kinetics, args.repeats, args.out)
        report.add(
            "## kinetics",
            f"In float64. The reference is SciPy's LSODA on the sensitivity equations. {METHOD}",
            results_table(runs["kinetics"], "diffrax"),
            remarks,
        )
    if "sizes" in args.studies:
        scaling.run_sizes(report, irregular, args.repeats)
    if "resets" in args.studies:
        scaling.run_resets(report, irregular, args.repeats)
    report.add("## Targets", targets_table(runs))
    return runs


if __name__ == "__main__":
    main()
