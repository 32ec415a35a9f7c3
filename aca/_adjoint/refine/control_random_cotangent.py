"""A stand-in for a cotangent that the error control cannot look at."""

from __future__ import annotations

from aca._adjoint.refine.control import PATIENCE, STABLE
from aca.solvers.algebra_combine import State
from aca.solvers.algebra_samples import sample_norms, spread
from aca.solvers.algebra_vector import noise_like


class RandomCotangent:
    """Noise, which has a share of every mode, and what the last step's pullback has left of it.

    A true cotangent soon loses the modes that decay fast, and resolving them in every step would
    take many times the steps. So once the noise has held back several steps in a row it becomes
    faint, and asks only that a step be stable.
    """

    def __init__(self, batch_dims: int) -> None:
        self._batch_dims, self._held_back = batch_dims, 0
        self._noise: State = []
        self._left: State = []

    def next(self, like: State, limit: float, renews: bool = False) -> State:
        """The cotangent for a step whose error may be `limit`. `renews` keeps the noise loud."""
        noise = self._noise = self._noise or noise_like(like)
        if not self._left:
            return noise
        weight = 2 if renews or self._held_back < PATIENCE else min(limit / STABLE, 2)
        return [x + weight * y for x, y in zip(self._left, noise, strict=True)]

    def carry(self, pulled: State, held_back: bool) -> None:
        """Take note of that cotangent's pullback, and of whether it asked for a shorter step."""
        self._held_back = self._held_back + 1 if held_back else 0
        scale = sample_norms(self._noise, self._batch_dims) / sample_norms(pulled, self._batch_dims)
        self._left = [
            (x * spread(scale, x)).to(x.dtype).nan_to_num(0, 0, 0).detach() for x in pulled
        ]
