"""What the studies share: their settings, the three solvers, and how each is drawn."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchdiffeq
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from benchmarks import plotting
from benchmarks.contenders import Contender, aca_solver
from benchmarks.peers import odeint_solver

ACA, BACKPROP, ADJOINT = "aca", "torchdiffeq.odeint", "torchdiffeq.odeint_adjoint"

# Equal errors are common, so the markers are made to show through each other.
STYLES: dict[str, dict[str, Any]] = {
    ACA: {"color": plotting.BLUE, "marker": "o", "markersize": 4, "zorder": 3},
    BACKPROP: {"color": plotting.ORANGE, "marker": "s", "markersize": 7, "fillstyle": "none"},
    ADJOINT: {"color": plotting.RED, "marker": "^", "fillstyle": "none", "linestyle": "--"},
}

_TORCHDIFFEQ_NAMES = {
    "heun_euler": "adaptive_heun",
    "fehlberg2": "fehlberg2",
    "bosh3": "bosh3",
    "dopri5": "dopri5",
    "dopri8": "dopri8",
}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    repeats: int
    out: Path

    @property
    def references(self) -> Path:
        return self.out / "references"

    def save(self, figure: Figure, name: str, description: str) -> str:
        """Add the legend, write the plot, and return the Markdown that shows it."""
        entries: dict[str, Artist] = {}
        for axes in figure.axes:
            handles, labels = axes.get_legend_handles_labels()
            entries.update(zip(labels, handles, strict=True))
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=4, frameon=False)
        plotting.save(figure, self.out / f"accuracy-{name}.png")
        return f"![{description}](accuracy-{name}.png)"


def contenders(method: str = "dopri5") -> list[Contender]:
    """The adjoint keeps its default norm, which unlike its seminorm controls the error in dL/dθ."""
    solvers = {ACA: aca_solver(method=method)}
    if theirs := _TORCHDIFFEQ_NAMES.get(method):
        solvers[BACKPROP] = odeint_solver(method=theirs)
        solvers[ADJOINT] = odeint_solver(torchdiffeq.odeint_adjoint, method=theirs)
    return [Contender(name, name, solver) for name, solver in solvers.items()]
