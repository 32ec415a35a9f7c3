"""Deciding which samples' steps do not resolve the gradient, by the rules of `_adjoint.judge`.

Each quantity is an array with an element per sample. The samples that are suspect for one reason
are examined together, at the cost of one pullback.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aca._adjoint import judge, screen
from aca._adjoint.error_size import Explained
from aca._forward.danger import BLIND_ERROR
from aca._host import to_host
from aca._problem.gradient_control import GradientControl
from aca._replay.replayer import Cotangents
from aca._turns.move import any_set
from aca._turns.substeps import TurnSubsteps
from aca._turns.tape import TurnTape
from aca._turns.writer import Entry
from aca.solvers.combine import State
from aca.solvers.samples import sample_norms

Look = Callable[[], TurnSubsteps]

_EARLY = 0.5  # of a limit; a guess may be this far below the truth


class SampleTap(screen.Tap):
    """Measures the first three of `screen.Sizes` for each sample."""

    def measure(self, z0: State, z1: State, cotangent: Cotangents) -> Tensor:
        groups = (cotangent[:-1], self._at_slope, self._at_point)
        self.norms = torch.stack([_norms(group, z0[-1]) for group in groups])
        self._at_slope.clear()
        self._at_point.clear()
        return self.norms


class SampleJudge:
    """Judges the turns of one backward pass, last first."""

    size: np.ndarray
    """The norm of each sample's latest cotangent."""

    def __init__(self, control: GradientControl, tape: TurnTape, wants_start: bool) -> None:
        self._control, self._tape, self._wants_start = control, tape, wants_start
        self._entries, self._response = tape.log.entries, tape.problem.stepper.response
        self.limits = judge.Limits.of(control, tape, wants_start)
        sizes = [(entry.h, entry.error, entry.motion) for entry in self._entries]
        h, errors, motions = np.array(sizes).swapaxes(0, 1)
        self._long = judge.LONG * h.sum(0, dtype=float)
        self._steps = np.maximum((h > 0).sum(0), 1)
        self._blind = _blind_steps(h, errors)
        self._still = (motions < judge.STILL) & (h >= self._long)
        self._linearises_still = judge.linearises_still_steps(
            tape.replayer.recording, self._response, wants_start
        )
        self._peak, self._error_sum, self._guess_sum = np.zeros((3, len(self._long)))
        self._free = np.full_like(self._long, self.limits.free)
        self._follows_wrong, self._is_broken = np.zeros((2, len(self._long)), np.bool_)
        self._zero_weights: list[bool] | None = None
        self._measure_cotangents()

    @property
    def is_random(self) -> bool:
        return self._tape.replayer.effects.generators.are_replayed

    @property
    def floor(self) -> np.ndarray:
        """The size below which a cotangent no longer matters, even for the gradient of z0."""
        return self._peak * (1e-16 if self._wants_start else 1e-8)

    def tap(self) -> SampleTap:
        return SampleTap(measures_rate=self._response is not None)

    @np.errstate(all="ignore")
    def wrong_samples(self, n: int, tap: SampleTap, look: Look) -> np.ndarray:
        """Judge turn n after its pullback. `look` gives the means to examine it."""
        entry, limits = self._entries[n], self.limits
        size, at_slope, at_point = to_host(tap.norms).astype(float)
        incoming = self.size + self._size_of_readings(n)
        # NaN or inf that has come in flows on unchecked, as GradScaler needs.
        self._is_broken |= ~np.isfinite(incoming)
        incoming = np.where(incoming == 0, size, incoming)  # the loss read only an event's time
        self.size, self._incoming = size, incoming
        is_judged = (entry.h > 0) & (incoming != 0) & ~self._is_broken
        np.maximum(self._peak, incoming, out=self._peak, where=is_judged & np.isfinite(incoming))
        guess, is_fast = self._guess(entry, is_judged, at_slope, at_point)
        if not self._may_be_suspect(n, is_fast):
            return np.zeros_like(is_judged)
        error, limit = self._examine(n, is_judged, guess, is_fast, look)
        is_examined = ~np.isnan(limit)
        error = np.where(is_examined, np.nan_to_num(error, nan=np.inf, posinf=np.inf), 0)
        self._error_sum += np.maximum(error - self._free, 0)
        is_wrong = (error > limit) | ((error > self._free) & (self._error_sum > limits.gross))
        self._follows_wrong = np.where(is_examined, is_wrong, self._follows_wrong)
        # Such a sample is not healthy, so there is no reason left to spare it.
        self._free[is_wrong] = max(limits.tolerance, limits.free / 6)
        self._error_sum[is_wrong] = np.inf
        return is_wrong

    def _guess(
        self, entry: Entry, is_judged: np.ndarray, at_slope: np.ndarray, at_point: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A guess at the cotangent's relative error, and whether that calls for a look."""
        size = self.size
        if (response := self._response) is None:
            return np.zeros(len(size)), size < 0
        scale = np.maximum(self._incoming, self._least_scale())
        rate = np.where(at_slope > 0, entry.h * at_point / at_slope, 0)
        guess = np.fmin(at_point / response.second_stage(rate), size) * response.error(rate) / scale
        is_stable = screen.Sizes(size, at_slope, at_point).is_stable(response, scale)
        guess = np.where(is_stable, guess, np.fmax(2 * self._free, guess))
        # Among many samples some guess is always high, and the whole batch pays for a look. So wait
        # until the errors could come near to being gross, unless the step is close to unstable.
        self._guess_sum += np.where(is_judged, np.fmax(guess - self._free, 0), 0)
        is_pressing = ~is_stable | (rate > _EARLY * response.stability_bound)
        is_pressing |= self._guess_sum > _EARLY * self.limits.gross
        return guess, (guess > self._free) & is_pressing

    def _may_be_suspect(self, n: int, is_fast: np.ndarray) -> bool:
        """False if `_examine` is sure to find no reason for a look, as it is in most turns."""
        reasons = is_fast | self._blind[n] | self._still[n] | self._follows_wrong
        for_all = self._control.every_step or any(self._zeros()) or self._is_audited(n)
        return bool(for_all) or any_set(reasons)

    def _is_audited(self, n: int) -> bool:
        """All samples are audited in the same turns, since the batch pays for each."""
        return n >= judge.AUDIT_EVERY and (len(self._entries) - n) % judge.AUDIT_EVERY == 1

    def _examine(
        self, n: int, pending: np.ndarray, guess: np.ndarray, is_fast: np.ndarray, look: Look
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each suspect's relative error and its limit. The limit is NaN for the other samples.

        A new reason for a look must also be added to `_may_be_suspect`.
        """
        entry, limits, response = self._entries[n], self.limits, self._response
        errors, bounds = np.zeros_like(guess), np.full_like(guess, np.nan)

        def settle(mask: np.ndarray, error: np.ndarray, limit: np.ndarray | float) -> None:
            np.copyto(errors, error, where=mask)
            np.copyto(bounds, limit, where=mask)
            pending[mask] = False

        if self._control.every_step and not self.is_random:
            if pending.any():
                settle(pending.copy(), look().error(pending), limits.tolerance)
            return errors, bounds
        # Noise would make the linearised estimate large, however short the step.
        motion = np.full_like(guess, np.inf) if self.is_random else entry.motion
        is_still = self._still[n] & (not self.is_random)
        is_at_rest = is_still & (motion < judge.AT_REST)
        if (mask := pending & (any(self._zeros()) | (is_still & self._linearises_still))).any():
            error = look().error(mask, self._explained(entry, mask, look))
            of_still = limits.tolerance * np.maximum(0.01, motion / judge.STILL)
            limit = np.maximum(np.where(is_still, of_still, self._free), limits.noise)
            settle(
                mask & (is_still | ~(error <= limit)), np.maximum(error, guess * is_at_rest), limit
            )
        is_blind, tenth = pending & self._blind[n], max(0.1 * limits.tolerance, limits.noise)
        if response and (mask := is_blind & is_still).any():
            error, rate = look().frozen_error(mask, np.maximum(self.floor, 1e-300))
            settle(mask, np.maximum(error, np.where(is_at_rest, response.error(rate), 0)), tenth)
        if (mask := pending & is_blind).any():
            settle(mask, look().error(mask), tenth)
        is_due = is_fast | self._follows_wrong | self._is_audited(n)
        if response and (mask := pending & is_due).any():
            error, rate = look().frozen_error(mask, self._least_scale())
            is_stiff = rate > judge.STIFF * response.stability_bound
            settle(mask, error, np.where(is_stiff, limits.stiff(self._steps), np.inf))
        return errors, bounds

    def _explained(self, entry: Entry, mask: np.ndarray, look: Look) -> Explained:
        """The state's error says nothing of a weight that is zero, so that gets no allowance."""
        of_state, control = judge.AMPLIFICATION * entry.error, self._control
        allowed = control.rtol * look().state_sizes + control.atol
        of_gradient = float((of_state * allowed * self._incoming)[mask].sum())
        zeros = self._zeros() or [False] * len(self._tape.replayer.totals)
        return Explained(of_state * control.rtol, [0.0 if x else of_gradient for x in zeros])

    def _zeros(self) -> list[bool]:
        if self._zero_weights is None:
            schedule = self._tape.problem.schedule
            recording, has_shift = self._tape.replayer.recording, schedule.shift is not None
            flags = judge.find_zero_weights(recording, has_shift, schedule.start.new_zeros(()))
            self._zero_weights = list(to_host(flags)[:, 0] > 0) if flags else []
        return self._zero_weights

    def _least_scale(self) -> np.ndarray:
        """The gradients of the field's tensors come mostly from where the cotangent is largest."""
        return np.maximum(self.floor if self._wants_start else self._peak, 1e-300)

    def _measure_cotangents(self) -> None:
        given, clock = self._tape.cotangents, self._tape.problem.schedule.start
        inputs = [x if x is None else x.select(1 + clock.dim(), 0) for x in given.pieces[:-1]]
        tables = [
            sample_norms(parts, 1 + clock.dim()).to(clock) if parts else clock[None][:0]
            for parts in ([x for x in table if x is not None] for table in (given.outputs, inputs))
        ]
        rows = to_host(
            torch.cat([_norms(given.state[:-1], clock)[None].to(clock), *tables]).unbind()
        )
        self.size = rows[0]
        of_outputs, self._of_pieces = np.split(rows[1:], [len(tables[0])])
        self._is_broken |= ~np.isfinite(of_outputs).all(0)
        self._of_outputs_before = np.concatenate([0 * rows[:1], of_outputs.cumsum(0)])

    def _size_of_readings(self, n: int) -> np.ndarray | float:
        move, sums = self._entries[n].move, self._of_outputs_before
        size = self._of_pieces[n] if len(self._of_pieces) else 0.0
        if len(sums) > 1:
            samples = np.arange(sums.shape[1])
            size = size + sums[move.last_output, samples] - sums[move.first_output, samples]
        return size


def _norms(members: Cotangents, clock: Tensor) -> Tensor:
    given = [member for member in members if member is not None]
    return sample_norms(given, clock.dim()) if given else torch.zeros_like(clock)


def _blind_steps(h: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """`screen.blind_steps` for each sample. All three arrays have a row per turn."""
    is_tiny = errors < BLIND_ERROR
    blind, turns = is_tiny & (h > 0), np.arange(len(h))[:, None]
    controlled = np.where(is_tiny, 0, h)
    for order in (slice(None), slice(None, None, -1)):
        nearest = np.maximum.accumulate(turns * (controlled[order] > 0))
        blind[order] &= h[order] > np.take_along_axis(controlled[order], nearest, 0)
    return blind
