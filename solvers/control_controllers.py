"""The rules of `control` for one trajectory, whose times are floats and may decrease."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from aca.solvers import control
from aca.solvers.control import ControllerState, StepLimits


class Controller(Protocol):
    """Proposes the end of each attempt, and accepts or rejects it. One serves one solve."""

    def propose(self, t: float) -> float:
        """The end of the next attempt from `t`."""

    def accept(self, error: float) -> bool:
        """Whether to accept that attempt, whose error is given in units of the tolerance."""

    def limit_next(self, longest: float) -> None:
        """Keep the next attempt at most this long."""
        return


class Stalled(Exception):
    """No step that the controller may take meets the tolerance."""


class GridController(Controller):
    """Steps through given times and accepts every step."""

    def __init__(self, ends: Iterable[float]) -> None:
        self._ends = iter(ends)

    def propose(self, t: float) -> float:
        return next(self._ends)

    def accept(self, error: float) -> bool:
        return True


def uniform_grid(t0: float, h: float, stops: Sequence[float], eps: float) -> Iterator[float]:
    """The points t0 + n·h after t0, merged with `stops`, the last of which is the end."""
    direction = math.copysign(1, h)
    t = start = direction * t0
    for stop in stops:
        lands = False
        while not lands:
            t, lands = control.propose_on_grid(t, direction * stop, start, abs(h), eps)
            yield stop if lands else direction * t


class AdaptiveController(Controller):
    """Chooses each step by the error of the last, and lands on each of `stops`."""

    def __init__(self, h: float, error_order: int, stops: Sequence[float], limits: StepLimits):
        self._error_order, self._limits = error_order, limits
        self._stops = list(reversed(stops))
        self._state = ControllerState.starting_at(h, limits)

    def propose(self, t: float) -> float:
        stop = self._stops[-1]
        direction = math.copysign(1, stop - t)
        self._t = direction * t
        self._proposal = control.propose(self._t, direction * stop, self._state, self._limits)
        return direction * self._proposal.end

    def accept(self, error: float) -> bool:
        is_accepted, has_stalled, self._state = control.accept_or_reject(
            self._t, self._proposal, error, self._state, self._error_order, self._limits
        )
        if has_stalled:
            raise Stalled
        if is_accepted and self._proposal.lands:
            self._stops.pop()
        return is_accepted

    def limit_next(self, longest: float) -> None:
        self._state = self._state.limited(longest, self._limits)
