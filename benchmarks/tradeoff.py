"""Plots time against peak memory for every gradient mode and torchdiffeq's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks import EXPLICIT_WORKLOADS, plotting
from benchmarks.cli import add_selection, make_parser
from benchmarks.contenders import CONTENDERS, entered
from benchmarks.contest import EVALUATION_LIMIT, Result, compete
from benchmarks.gradients import converted
from benchmarks.plotting import Point
from benchmarks.reference import reference_gradient
from benchmarks.report import MIB, Report, environment, legend, results_table
from benchmarks.workloads import make

DEFAULT_CONTENDERS = (
    "aca",
    "torchdiffeq",
    "torchdiffeq-adjoint",
    "torchdiffeq-checkpoint",
    "compiled",
    "backprop",
    "stagewise",
    "checkpoints",
    "stagewise-checkpoints",
    "budget",
    "half-kept",
    "kept",
    "reversible",
)

_TITLES = {"conv": "conv: an image block", "pde": "pde: a large state, many steps"}


def _points(results: Mapping[str, Result]) -> list[Point]:
    points = []
    for name, result in results.items():
        if result.seconds is not None and result.peak_bytes is not None:
            ours = result.label.startswith("aca")
            text = "aca, default" if name == "aca" else result.label.removeprefix("aca, ")
            colour = plotting.BLUE if ours else plotting.RED
            points.append(Point(result.peak_bytes / MIB, result.seconds, text, colour))
    return points


def _draw_panel(axes: Axes, workload: str, results: Mapping[str, Result]) -> None:
    points = _points(results)
    for point in points:
        marker = "o" if point.colour == plotting.BLUE else "s"
        axes.plot(point.x, point.y, marker, color=point.colour, markersize=7)
    if points:
        axes.set_xscale("log")
        axes.set_xlim(min(p.x for p in points) / 2.5, max(p.x for p in points) * 2.5)
        axes.set_ylim(0, max(p.y for p in points) * 1.15)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(_TITLES.get(workload, workload), loc="left", fontweight="bold")
    axes.set(xlabel="peak memory, MiB (log scale)", ylabel="forward + backward, seconds")
    if failed := [result.label for result in results.values() if result.failure]:
        note = f"Failed, or stopped at {EVALUATION_LIMIT:,} evaluations:\n" + "; ".join(failed)
        below_the_label = axes.annotate(note, (0.5, -0.3), xycoords=axes.xaxis.label)
        below_the_label.set(ha="center", va="top", size=8.5, color="0.3")


def draw(runs: Mapping[str, Mapping[str, Result]], hardware: str) -> Figure:
    figure, panels = plotting.panels(len(runs), columns=2, inches=(5.6, 4.8))
    for axes, (workload, results) in zip(panels, runs.items(), strict=True):
        _draw_panel(axes, workload, results)
    figure.supxlabel(
        "Lower left is better. Blue circles are the modes of aca. All use dopri5 except reversible,"
        f" which needs the second-order leapfrog method alf.\n{hardware}",
        fontsize=8.5,
        color="0.3",
        wrap=True,
    )
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, results in zip(panels, runs.values(), strict=True):
        if points := _points(results):
            plotting.label_points(axes, points)
    return figure


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Result]]:
    parser = make_parser("tradeoff", __doc__, repeats=5)
    add_selection(parser, "--workloads", EXPLICIT_WORKLOADS, ["conv", "pde"])
    add_selection(parser, "--contenders", CONTENDERS, DEFAULT_CONTENDERS)
    args = parser.parse_args(argv)

    report = Report(args.out / "tradeoff.md", "Time against memory", args.device, ["torchdiffeq"])
    report.add(legend(args.repeats, "torchdiffeq.odeint"))
    runs = {}
    for name in args.workloads:
        workload = converted(make(name), device=args.device)
        reference = reference_gradient(workload, args.out / "references")
        runs[name] = compete(entered(args.contenders, name), workload, reference, args.repeats)
        report.add(f"## {name}", results_table(runs[name], "torchdiffeq"))
    plotting.save(draw(runs, environment(args.device, ["torchdiffeq"])), args.out / "tradeoff.png")
    report.add("![Time against peak memory](tradeoff.png)")
    return runs


if __name__ == "__main__":
    main()
