"""Tables and plots of gradient error, for aca beside torchdiffeq's two modes."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.accuracy.defaults import defaults
from benchmarks.accuracy.methods import methods
from benchmarks.accuracy.refinement import refinement
from benchmarks.accuracy.steps import memory
from benchmarks.accuracy.study import Settings
from benchmarks.accuracy.sweeps import irreversible, toy
from benchmarks.cli import add_selection, make_parser
from benchmarks.report import Report

STUDIES = {
    study.__name__: study for study in (defaults, refinement, toy, irreversible, methods, memory)
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("accuracy", __doc__, repeats=3)
    add_selection(parser, "--studies", STUDIES, STUDIES)
    args = parser.parse_args(argv)
    report = Report(args.out / "accuracy.md", "Gradient accuracy", args.device, ["torchdiffeq"])
    for name in args.studies:
        report.add(*STUDIES[name](Settings(args.device, args.repeats, args.out)))


if __name__ == "__main__":
    main()
