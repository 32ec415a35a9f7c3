"""The look that all the plots share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from benchmarks.contenders import ACA, ADJOINT, BACKPROP
from benchmarks.contest import EVALUATION_LIMIT, Result
from benchmarks.report import MIB

BLUE, GREEN, ORANGE, RED = "#0072b2", "#009e73", "#e69f00", "#d55e00"
"""These stay apart for colour-blind readers."""

# Equal errors are common, so the markers are made to show through each other.
STYLES: dict[str, dict[str, Any]] = {
    ACA: {"color": BLUE, "marker": "o", "markersize": 4, "zorder": 3},
    BACKPROP: {"color": ORANGE, "marker": "s", "markersize": 7, "fillstyle": "none"},
    ADJOINT: {"color": RED, "marker": "^", "fillstyle": "none", "linestyle": "--"},
}

_PANEL_INCHES = (4.0, 3.2)
_DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1))
_ADJACENT = 7  # in points; a label that is further away gets a line to its point
_PLACES = (*product([_ADJACENT], _DIRECTIONS[:4]), *product((16, 28, 42), _DIRECTIONS))


class Point(NamedTuple):
    x: float
    y: float
    text: str
    colour: str


def panels(
    count: int, columns: int, inches: tuple[float, float] = _PANEL_INCHES
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((columns * inches[0], rows * inches[1]), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.9")
        panel.set_axisbelow(True)
    return figure, axes


def save(figure: Figure, path: Path, description: str) -> str:
    """Add a legend, write the plot, and return the Markdown that shows it."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        columns = 3 if len(entries) > 4 else 4
        figure.legend(
            entries.values(), entries, loc="outside upper center", ncols=columns, frameon=False
        )
    figure.savefig(path)
    return f"![{description}]({path.name})"


def label_points(axes: Axes, points: Sequence[Point]) -> None:
    """Write each text at the nearest free place by its point. The layout must be final."""
    centres = axes.transData.transform([(point.x, point.y) for point in points])
    taken = [Bbox.from_bounds(x - 7, y - 7, 14, 14) for x, y in centres]
    for index, point in enumerate(points):
        label = axes.annotate(
            point.text,
            (point.x, point.y),
            (0, 0),
            textcoords="offset points",
            color=point.colour,
            fontsize=9,
            in_layout=False,
            bbox={"color": "white", "alpha": 0.8, "pad": 0.5},
        )
        distance, direction = min(
            _PLACES,
            key=lambda place: _badness(_move(label, *place), taken, axes.bbox, centres, index),
        )
        taken.append(_move(label, distance, direction))
        if distance > _ADJACENT:
            _draw_leader(axes, point, label.xyann)


def _move(label: Annotation, distance: float, direction: tuple[int, int]) -> Bbox:
    dx, dy = direction
    label.xyann = (distance * dx, distance * dy)
    label.set_horizontalalignment(("right", "center", "left")[dx + 1])  # type: ignore[arg-type]
    label.set_verticalalignment(("top", "center", "bottom")[dy + 1])  # type: ignore[arg-type]
    return label.get_window_extent().padded(2)


def _badness(box: Bbox, taken: Sequence[Bbox], frame: Bbox, centres: np.ndarray, own: int) -> float:
    """A label should cover nothing, stay in the frame, and be nearest to its own point."""
    middle = (box.y0 + box.y1) / 2
    gaps = np.linalg.norm(centres.clip((box.x0, middle), (box.x1, middle)) - centres, axis=1)
    misleading = gaps[own] > gaps.min() + 1
    outside = not (frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1))
    return sum(box.overlaps(other) for other in taken) + 2 * outside + 0.5 * misleading


def _draw_leader(axes: Axes, point: Point, offset: tuple[float, float]) -> None:
    line: dict[str, Any] = {"arrowstyle": "-", "color": point.colour, "lw": 0.6, "shrinkB": 4}
    axes.annotate("", (point.x, point.y), offset, textcoords="offset points", arrowprops=line)


_PLOTTED = {
    "conv": "conv: an image block",
    "flow": "flow: a normalising flow",
    "series": "series: a latent ODE",
    "pde": "pde: a large state, many steps",
}
_DIAL = ("budget", "aca", "half-kept", "kept")
_NOT_PLOTTED = ("unchecked", "aca-odeint", "checkpoints")  # they would cover their neighbours


def _points(results: Mapping[str, Result]) -> list[Point]:
    points = []
    for name, result in results.items():
        if result.seconds and result.peak_bytes and name not in _NOT_PLOTTED:
            ours = result.label.startswith("aca")
            text = "aca, default" if name == "aca" else result.label.removeprefix("aca, ")
            colour = BLUE if ours else RED
            points.append(Point(result.peak_bytes / MIB, result.seconds, text, colour))
    return points


def _draw_panel(axes: Axes, workload: str, results: Mapping[str, Result]) -> None:
    points, dial = _points(results), _points({x: results[x] for x in _DIAL if x in results})
    axes.plot([p.x for p in dial], [p.y for p in dial], color=BLUE, linewidth=1)
    for point in points:
        marker = "o" if point.colour == BLUE else "s"
        axes.plot(point.x, point.y, marker, color=point.colour, markersize=7)
    if points:
        axes.set_xscale("log")
        axes.set_xlim(min(p.x for p in points) / 2.5, max(p.x for p in points) * 2.5)
        axes.set_yscale("log")
        axes.set_ylim(min(p.y for p in points) / 1.3, max(p.y for p in points) * 1.3)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(_PLOTTED.get(workload, workload), loc="left", fontweight="bold")
    axes.set(xlabel="peak memory, MiB", ylabel="forward + backward, seconds")
    if failed := [result.label for result in results.values() if result.failure]:
        note = f"Failed, or stopped at {EVALUATION_LIMIT:,} evaluations:\n" + "; ".join(failed)
        below_the_label = axes.annotate(note, (0.5, -0.3), xycoords=axes.xaxis.label)
        below_the_label.set(ha="center", va="top", size=8.5, color="0.3")


def time_against_memory(runs: Mapping[str, Mapping[str, Result]]) -> Figure | None:
    if not (runs := {name: runs[name] for name in _PLOTTED if name in runs}):
        return None
    figure, all_axes = panels(len(runs), columns=2, inches=(5.8, 4.2))
    for axes, (workload, results) in zip(all_axes, runs.items(), strict=True):
        _draw_panel(axes, workload, results)
    caption = "The axes are logarithmic. Circles are aca, and the line joins its memory budgets."
    figure.supxlabel(caption, fontsize=9, color="0.3")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, results in zip(all_axes, runs.values(), strict=True):
        if points := _points(results):
            label_points(axes, points)
    return figure
