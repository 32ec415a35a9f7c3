"""The stiff methods: rkc beside dopri5, and rodas5p beside SciPy and diffrax."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.cli import add_selection, make_parser
from benchmarks.report import Report
from benchmarks.stiff import diffusion, work_precision

STUDIES = ("diffusion", "work-precision")


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("stiff", __doc__, repeats=3)
    add_selection(parser, "--studies", STUDIES, STUDIES)
    args = parser.parse_args(argv)

    peers = ["torchdiffeq", "scipy", "diffrax", "jax"]
    report = Report(args.out / "stiff.md", "Stiff problems", args.device, peers)
    if "diffusion" in args.studies:
        diffusion.run(report, args.device, args.repeats)
    if "work-precision" in args.studies:
        work_precision.run(report, args.repeats)


if __name__ == "__main__":
    main()
