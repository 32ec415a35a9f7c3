"""Between the engine's table of outputs, and a solution's `z` and `z1`.

The engine knows only outputs, so each sample's end is its last one. A table is indexed by output,
sample and element. A row that a sample has not reached repeats the last that it has.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """How many rows of the engine's table hold what, for each sample."""

    reached: np.ndarray
    given: np.ndarray
    """How many of those are outputs that the user has asked for."""
    has_failed: np.ndarray

    def results(self, table: np.ndarray, z0: np.ndarray, width: int) -> list[np.ndarray]:
        """The user's table, which has `width` rows, and the last state, with a leading axis."""
        last = np.where(self.has_failed[:, None], z0, table[-1:])
        if len(table) == width:
            return [table, last]
        rows = np.minimum(np.arange(1, width + 1)[:, None], self.given)
        return [np.take_along_axis(np.concatenate([z0[None], table]), rows[..., None], 0), last]

    def cotangent(self, of_given: np.ndarray, of_last: np.ndarray, width: int) -> np.ndarray:
        """The cotangent of the engine's table, which has `width` rows. It may reuse `of_given`."""
        of_table = of_given
        if len(of_given) < width:
            of_table = np.concatenate([of_given, np.zeros_like(of_last)])
            of_table[np.arange(width)[:, None] >= self.given] = 0
        (ended,) = np.nonzero(~self.has_failed)
        of_table[self.reached[ended] - 1, ended] += of_last[0, ended]
        return of_table
