"""Checkpoint schedules: which step inputs to store when only some fit. All of it is on integers.

Steps are numbered from 0, and position n is the input of step n. A slot holds one position. The
input of the step being worked on takes no slot.

For a known number of steps this is the binomial schedule of Griewank and Walther (2000). For an
unknown number the checkpoints are placed online, the problem of Stumm and Walther (2010).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import comb
from typing import NamedTuple


def _repetitions(steps: int, slots: int) -> int:
    """The least r with C(slots + r, slots) ≥ steps: the most times that one step is taken."""
    if slots == 1:
        return steps - 1
    r = 0
    reach = 1
    while reach < steps:
        r += 1
        reach = reach * (slots + r) // r
    return r


def least_advances(steps: int, slots: int) -> int:
    """The fewest graph-free steps that reverse `steps` steps from their stored start."""
    r = _repetitions(steps, slots)
    return r * steps - comb(slots + r, slots + 1)


def best_advance(steps: int, slots: int) -> int:
    """How far beyond the stored start to put the next checkpoint. Needs at least two steps."""
    if slots == 1:
        return steps - 1
    if steps <= slots + 1:
        return 1
    r = _repetitions(steps, slots)
    # Steps before the checkpoint are taken once more. Steps after it have one slot fewer.
    return min(comb(slots + r - 1, slots), steps - comb(slots + r - 2, slots - 1))


def best_positions(steps: int, slots: int) -> list[int]:
    """The positions that an optimal forward pass stores."""
    positions = [0]
    while len(positions) < slots and steps - positions[-1] > 1:
        steps_left = steps - positions[-1]
        slots_left = slots - len(positions) + 1
        positions.append(positions[-1] + best_advance(steps_left, slots_left))
    return positions


class Offline:
    """The optimal placement, for when the number of steps is known in advance."""

    def __init__(self, steps: int, slots: int) -> None:
        self._positions = set(best_positions(steps, slots))

    def admit(self, position: int) -> int | None:
        """Offer the next position a slot. Returns the position to drop, which may be that one."""
        return None if position in self._positions else position


class Online:
    """A placement for when the number of steps is not known in advance.

    The gaps between its checkpoints stay near those of the best schedule for the steps so far.

    A gap with c slots for its reversal costs r repetitions per step while its length lies between
    C(c+r-1, r-1) and C(c+r, r), and a schedule is optimal when all gaps do so for one r. A new
    checkpoint is due when the last gap is full. To make room, two neighbouring gaps merge. Of the
    pairs whose merged gap stays within its upper bound, the one that is shortest relative to its
    lower bound is chosen. If there is no such pair, r goes up.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._positions: list[int] = []
        self._repetitions = 0
        self._shortest: list[int] = []
        self._longest: list[int] = []
        """The bounds on the length of each gap."""

    def admit(self, position: int) -> int | None:
        """Offer the next position a slot. Returns the position to drop, which may be that one."""
        positions = self._positions
        if len(positions) < self._slots:
            positions.append(position)
            return None
        if not self._longest:  # built late, since there may be far more slots than steps
            self._longest = [1] * self._slots
            self._allow_another_repetition()
        if position - positions[-1] < self._longest[-1]:
            return position
        positions.append(position)
        gaps = zip(positions, positions[2:], self._shortest, self._longest, strict=False)
        merges = [
            ((end - start) / shortest, index)
            for index, (start, end, shortest, longest) in enumerate(gaps, 1)
            if end - start <= longest
        ]
        if not merges:
            self._allow_another_repetition()
            return positions.pop()
        _, index = min(merges)
        return positions.pop(index)

    def _allow_another_repetition(self) -> None:
        self._repetitions += 1
        r = self._repetitions
        self._shortest = self._longest
        self._longest = [comb(slots + r, r) for slots in range(self._slots, 0, -1)]


class Move(NamedTuple):
    """Advance from the stored position `start` through `stops`, and reverse the step at the last.

    Each stop but the last is stored. With no stops, the step at `start` is reversed and its slot
    freed.
    """

    start: int
    stops: list[int]


def reversal(stored: Sequence[int], steps: int, slots: int) -> Iterator[Move]:
    """One move for each of the steps from `steps - 1` down to 0, binomial between `stored`."""
    stack = sorted(position for position in stored if position < steps)
    for step in reversed(range(steps)):
        start = stack[-1]
        position = start
        stops = []
        while position < step:
            position += best_advance(step - position + 1, slots - len(stack) + 1)
            stops.append(position)
            stack.append(position)
        stack.pop()
        yield Move(start, stops)


def reversal_advances(stored: Sequence[int], steps: int, slots: int) -> int:
    """How many graph-free steps `reversal` takes."""
    bounds = [*sorted(position for position in stored if position < steps), steps]
    return sum(least_advances(b - a, slots - i) for i, (a, b) in enumerate(pairwise(bounds)))


def thinned(stored: Sequence[int], steps: int, slots: int) -> list[int]:
    """At most `slots` of the stored positions, chosen nearest to the optimal positions."""
    if len(stored) <= slots:
        return sorted(stored)
    ideal = best_positions(steps, slots)
    return sorted({min(stored, key=lambda position: abs(position - goal)) for goal in ideal})
