"""How much error a pullback may have."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from aca.solvers.algebra import State, noise_like, sample_norms, spread
from aca.solvers.control import StepLimits
from aca.solvers.order import Array

# These are set by measurement, on textbook models and on networks.
BUDGET = 5
"""The steps' relative errors may add up to this many times the square root of `rtol`."""
FAR_OFF, UNSTABLE = 30, 0.3
"""A step is far off if it misses its limit by this factor, or a fast mode gives it this error."""
STRICT_BUDGET = 0.005
"""After such a step the budget is the square root of `rtol`, or this if it is less."""
FEW_PARAMETERS, LOOSE = 32, 1e-3
"""A network is small with at most so many parameters, and another model with `MOST_WATCHED`, if
`rtol` is below `LOOSE`. Each parameter's gradient is then watched."""
ROUGHNESS_IF_SMALL, ROUGHNESS_IF_LARGE = 3, 0.25
"""The weight of roughness. One kink can spoil a small model, while a network's many average out."""
KINK, MOST_EXCUSED = 0.01, 3
"""The most of a step's relative error that a large model's kinks and outputs can explain, and the
most by which that divides the error. A method of two stages cannot tell a kink from a fast mode."""
MOST_WATCHED = 2048
"""About how many elements of a large tensor are watched."""
STACKED = 2**13
"""Up to this many elements, one product with the stacked stages is faster than several sums."""
FAINT = 1e-2
"""A watched gradient counts as at least this share of the largest one."""
ROUNDINGS = 4
"""A change of the loss by less than this many roundings of the state is noise."""
FORWARD_STRICTNESS = 10
"""A method's own estimate sees less of a kink than the null rules do."""
STABLE, PATIENCE = 0.01, 4
"""Up to this relative error, a step still damps a mode that decays. A random cotangent asks for no
more once it has held back so many steps in a row."""
EXTINCT = 1e-16
"""A cotangent below this share of its largest size has died out, and is not resolved."""
IDLE_ERROR, IDLE_LENGTH = 1e-9, 1e-3
"""A leapfrog step is idle if its relative error is below the one, and its share of the span is
above the other."""
LAST_SLIVER = 1e-3
"""If this share of a step is left and is still not finite, the derivative at its start is not."""
SHORTEST_FIRST_SUBSTEP, SUBSTEP_LIMITS = 0.02, StepLimits(most_growth=2.7)
"""An estimate can pass by chance on a substep that is far too long, so they start short."""


class Estimate(NamedTuple):
    """The norms that an estimator found. The first four have an entry per sample."""

    state: Array
    cotangent: Array
    """Of the step's input."""
    error: Array
    """Of that cotangent, from modes that are too fast for the step."""
    roughness: Array
    """Its error from a Jacobian that has a kink, or changes too fast."""
    shares: Array
    """What the step adds to each watched gradient."""
    share_errors: Array


class ErrorControl:
    """Judges the pullbacks of one pass, in order. `eps` is the precision of the field's results."""

    def __init__(self, step_limit: float | None, rtol: float, steps: int, eps: float = 0.0) -> None:
        self._step_limit, self._rtol, self._eps = step_limit, rtol, eps
        self._budget, self._accepted = BUDGET * math.sqrt(rtol), 0
        self.steps = steps
        """The pullbacks that share the budget: the recorded steps, and the substeps so far."""
        self.floor: Any = 1e-300
        """For each sample, the size at which the cotangent has died out."""
        self.ignores_overflow = False
        self._reserve: Any = 1.0
        self._cost: Any = 0.0
        self._latest: Any = np.zeros(1)
        self._share_sums: Any = 0.0
        self._largest_shares: Any = 0.0

    @property
    def limit(self) -> float:
        """A step's even share of the budget. It has a floor, or more steps would ask for more."""
        return self._step_limit or max(self._budget / self.steps, min(self._rtol, self._budget**2))

    @np.errstate(all="ignore")
    def error(self, found: Estimate, is_whole: bool) -> float:
        """The pullback's largest error, in units of its limit. It is NaN after an overflow.

        The steps share a budget evenly. A whole step may also take half of what is left of a
        second budget, the reserve, so that a healthy solve keeps the gradient of backpropagation.
        """
        size = np.maximum(found.cotangent, self.floor) + 0 * found.cotangent
        fast, rough, of_shares = found.error / size, found.roughness / size, 0.0
        if len(found.shares) and fast.max() < 1:  # else the shares may be off by any factor
            noise = ROUNDINGS * self._eps * float(found.state @ found.cotangent)
            of_shares = self.of_shares(found.shares, found.share_errors, noise)
        # A fast mode's errors add up. The others have random signs, and add up in squares. The
        # shares so far are those of only some of the steps.
        root = 1 if self._step_limit else math.sqrt(self.steps)
        errors = fast + np.maximum(rough, of_shares * (self._accepted + 1) / self.steps) / root
        limit, self._cost, self._latest = self.limit, 0.0, errors
        if (error := self._largest(errors) / limit) <= 1 or not is_whole or self._step_limit:
            return error
        cost = fast / self._budget + (np.maximum(rough, of_shares) / self._budget) ** 2
        self._cost = np.where(errors > limit, cost, 0)
        return self._largest(np.minimum(errors / limit, 2 * self._cost / self._reserve))

    def accept(self, found: Estimate) -> None:
        """Take note of the pullback that was judged last."""
        self.count_step()
        self.add_shares(found.shares)
        self._reserve = self._reserve - self._cost
        self.floor = np.fmax(self.floor, EXTINCT * found.cotangent)

    def hardest_samples(self) -> list[int]:
        """Those whose errors have set the length of the latest substep."""
        return np.flatnonzero(~(self._latest < np.nanmax(self._latest, initial=0) / 10)).tolist()

    def count_step(self) -> None:
        self._accepted += 1
        self.steps = max(self.steps, self._accepted)

    def add_shares(self, shares: Array) -> None:
        if len(shares) and np.shape(self._share_sums) in ((), shares.shape):
            self._share_sums = self._share_sums + shares

    def reject(self, found: Estimate, error: float) -> None:
        """Take note of a whole step that has failed."""
        if error > FAR_OFF or (found.error > UNSTABLE * found.cotangent).any():
            self._budget = min(math.sqrt(self._rtol), STRICT_BUDGET)

    def _largest(self, errors: Array) -> float:
        return float(
            (errors[np.isfinite(errors)] if self.ignores_overflow else errors).max(initial=0)
        )

    def of_shares(self, shares: Array, errors: Array, noise: float) -> float:
        """The largest error of a watched gradient, relative to all its shares so far."""
        if np.shape(self._share_sums) not in ((), shares.shape):  # the field uses other tensors now
            self._share_sums = self._largest_shares = 0.0
        # A gradient that starts from nothing has no scale but what longer attempts have found.
        self._largest_shares = np.fmax(self._largest_shares, shares)
        sums = np.fmax(self._share_sums + shares, self._largest_shares)
        relative = (errors - noise) / np.fmax(sums, FAINT * sums.max())
        return float(np.fmax.reduce(relative, initial=0))


# A stand-in for a cotangent that the error control cannot look at.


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
