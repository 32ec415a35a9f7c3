"""How much error a pullback may have."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from aca.solvers.algebra import State, noise_like, sample_norms, spread
from aca.solvers.control import StepLimits
from aca.solvers.order import Array

# These are set by measurement, on textbook models and on networks. The native engine gets each
# under the same name, from `_compile/native/source.py`.
BUDGET = 5
"""The steps' relative errors may add up to this many times the square root of `rtol`."""
FAR_OFF = 30
"""A step is far off if it misses its limit by this factor."""
UNSTABLE = 0.3
"""A step is also far off if a fast mode gives it this relative error."""
STRICT_BUDGET = 0.005
"""After a step that is far off, the budget is the square root of `rtol`, or this if it is less."""
FEW_PARAMETERS = 32
"""A network is small with at most so many parameters, and another model with `MOST_WATCHED`. Each
parameter's gradient is then watched."""
LOOSE = 1e-3
"""At this `rtol` and above, no model counts as small."""
ROUGHNESS_IF_SMALL = 3
"""The weight of roughness in a small model, which one kink can spoil."""
ROUGHNESS_IF_LARGE = 0.25
"""The weight of roughness in a large model, whose many kinks average out."""
KINK = 0.01
"""The most of a step's relative error that a large model's kinks and outputs can explain."""
LONE_KINK = 1e4
"""Roughness that is this many times the error of the fast modes comes from a single kink."""
MOST_EXCUSED = 3
"""The most by which kinks divide an error. Two stages cannot tell a kink from a fast mode."""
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
STABLE = 0.01
"""Up to this relative error, a step still damps a mode that decays."""
PATIENCE = 4
"""A random cotangent asks only for `STABLE` once it has held back so many steps in a row."""
EXTINCT = 1e-16
"""A cotangent below this share of its largest size has died out, and is not resolved."""
IDLE_ERROR = 1e-9
"""A leapfrog step is idle if its relative error is below this, and it is long."""
IDLE_LENGTH = 1e-3
"""The share of the span from which a leapfrog step is long."""
LAST_SLIVER = 1e-3
"""If this share of a step is left and is still not finite, the derivative at its start is not."""
SHORTEST_FIRST_SUBSTEP = 0.02
"""As a share of its step. An estimate can pass by chance on a substep that is far too long, so
substeps start short."""
SUBSTEP_LIMITS = StepLimits(most_growth=2.7)
"""For the same reason, substeps grow slowly."""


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
    """Judges the pullbacks of one pass, in order.

    Args:
        step_limit: The relative error that each pullback may have. If None, they share a budget.
        rtol: Sets that budget.
        steps: The number of pullbacks that are expected.
        eps: The precision of the field's results.
    """

    def __init__(self, step_limit: float | None, rtol: float, steps: int, eps: float = 0.0) -> None:
        self._step_limit = step_limit
        self._rtol = rtol
        self._eps = eps
        self._budget = BUDGET * math.sqrt(rtol)
        self._accepted = 0
        self.steps = steps
        """The pullbacks that share the budget: the recorded steps, and the substeps so far."""
        self.ignores_overflow = False
        # A float among these stands for an array whose entries are all the same.
        self.floor: Array | float = 1e-300
        """For each sample, the size at which the cotangent has died out."""
        self._reserve: Array | float = 1.0
        """For each sample, the share of the reserve that is left. See `error`."""
        self._cost: Array | float = 0.0
        """The share of the reserve that the latest pullback takes, if it is accepted."""
        self._latest: Array = np.zeros(1)
        """Each sample's relative error in the latest pullback."""
        self._share_sums: Array | float = 0.0
        """For each watched gradient, the sum of the accepted pullbacks' shares."""
        self._largest_shares: Array | float = 0.0

    @property
    def limit(self) -> float:
        """A step's even share of the budget. It has a floor, or more steps would ask for more."""
        if self._step_limit:
            return self._step_limit
        return max(self._budget / self.steps, min(self._rtol, self._budget**2))

    @np.errstate(all="ignore")
    def error(self, found: Estimate, is_whole: bool) -> float:
        """The pullback's largest error, in units of its limit. It is NaN after an overflow.

        With λ the cotangent of the step's input, each sample's relative error is

            fast + max(rough, of_shares · progress) / √steps

        where `fast` is `found.error` / |λ|, `rough` is `found.roughness` / |λ|, and `of_shares` is
        the largest relative error of a watched gradient. A fast mode's errors add up over the
        steps. The other two have random signs and add up in squares, hence the root, which a fixed
        `step_limit` leaves out. `of_shares` is relative to the steps so far only, and `progress` is
        their share of all steps.

        The steps share a budget evenly. A whole step may also take half of what is left of a
        second budget, the reserve, so that a healthy solve has the gradient of backpropagation.
        As a share of the reserve, that costs

            fast / budget + (max(rough, of_shares) / budget)²

        A lone kink's estimate depends on where in the step it lies, and may be several times too
        small. So its `rough` is added to `fast` there.
        """
        nan_if_overflowed = 0 * found.cotangent
        size = np.maximum(found.cotangent, self.floor) + nan_if_overflowed
        fast = found.error / size
        rough = found.roughness / size
        of_shares = 0.0
        if len(found.shares) and fast.max() < 1:  # else the shares may be off by any factor
            noise = ROUNDINGS * self._eps * float(found.state @ found.cotangent)
            of_shares = self.of_shares(found.shares, found.share_errors, noise)
        of_final_shares = of_shares * (self._accepted + 1) / self.steps
        root = 1 if self._step_limit else math.sqrt(self.steps)
        errors = fast + np.maximum(rough, of_final_shares) / root

        self._latest = errors
        self._cost = 0.0
        limit = self.limit
        error = self._largest(errors) / limit
        may_use_reserve = is_whole and not self._step_limit
        if error <= 1 or not may_use_reserve:
            return error
        of_kink = np.where(rough > LONE_KINK * fast, rough, 0)
        cost = (fast + of_kink) / self._budget + (np.maximum(rough, of_shares) / self._budget) ** 2
        self._cost = np.where(errors > limit, cost, 0)
        of_half_reserve = 2 * self._cost / self._reserve
        return self._largest(np.minimum(errors / limit, of_half_reserve))

    def accept(self, found: Estimate) -> None:
        """Take note of the pullback that was judged last."""
        self.count_step()
        self.add_shares(found.shares)
        self._reserve = self._reserve - self._cost
        self.floor = np.fmax(self.floor, EXTINCT * found.cotangent)

    def is_without_share(self, count: int) -> Array:
        """For each of the `count` watched gradients, whether it is still exactly zero."""
        return np.broadcast_to(self._share_sums, count) == 0

    def hardest_samples(self) -> list[int]:
        """The samples whose errors have set the length of the latest substep."""
        is_easy = self._latest < np.nanmax(self._latest, initial=0) / 10  # false for NaN
        return np.flatnonzero(~is_easy).tolist()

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
        if self.ignores_overflow:
            errors = errors[np.isfinite(errors)]
        return float(errors.max(initial=0))

    def of_shares(self, shares: Array, errors: Array, noise: float) -> float:
        """The largest error of a watched gradient, relative to all its shares so far.

        `shares` are those of one pullback, and `errors` theirs, of which `noise` is excused.
        """
        if np.shape(self._share_sums) not in ((), shares.shape):  # the field uses other tensors now
            self._share_sums = 0.0
            self._largest_shares = 0.0
        # A gradient that starts from nothing has no scale but what longer attempts have found.
        self._largest_shares = np.fmax(self._largest_shares, shares)
        sums = np.fmax(self._share_sums + shares, self._largest_shares)
        relative = (errors - noise) / np.fmax(sums, FAINT * sums.max())
        return float(np.fmax.reduce(relative, initial=0))


class RandomCotangent:
    """A stand-in for a cotangent that the error control cannot look at.

    It is the sum of noise, which has a share of every mode, and of the last step's pullback.

    A true cotangent soon loses the modes that decay fast, and resolving them in every step would
    take many times the steps. So once the noise has held back several steps in a row it becomes
    faint, and asks only that a step be stable.
    """

    def __init__(self, batch_dims: int) -> None:
        self._batch_dims = batch_dims
        self._held_back = 0
        """How many steps in a row the noise has made shorter."""
        self._noise: State = []
        self._left: State = []
        """The last step's pullback, scaled to the size of the noise."""

    def next(self, like: State, limit: float, renews: bool = False) -> State:
        """The cotangent for a step whose error may be `limit`. With `renews` the noise is loud."""
        if not self._noise:
            self._noise = noise_like(like)
        noise = self._noise
        if not self._left:
            return noise
        is_loud = renews or self._held_back < PATIENCE
        weight = 2 if is_loud else min(limit / STABLE, 2)
        return [x + weight * y for x, y in zip(self._left, noise, strict=True)]

    def carry(self, pulled: State, held_back: bool) -> None:
        """Take note of that cotangent's pullback, and of whether it asked for a shorter step."""
        self._held_back = self._held_back + 1 if held_back else 0
        scale = sample_norms(self._noise, self._batch_dims) / sample_norms(pulled, self._batch_dims)
        self._left = [
            (x * spread(scale, x)).to(x.dtype).nan_to_num(0, 0, 0).detach() for x in pulled
        ]
