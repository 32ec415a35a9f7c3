"""The look that all the plots share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

BLUE, GREEN, ORANGE, RED = "#0072b2", "#009e73", "#e69f00", "#d55e00"
"""These stay apart for colour-blind readers."""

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


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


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
