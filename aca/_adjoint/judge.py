"""Deciding whether a step resolves the gradient.

The forward pass controls the error of the state. It cannot see a mode that the state does not
excite, nor an error that the controller's feedback holds down, and the gradient suffers both. So
each step is pulled back as recorded, and then looked at again if it is suspect:

    the step is suspect if                    and is checked by        against
    `gradient_rtol` was given                 the error estimate       that tolerance
    z hardly moved, and the field uses t      a linearised estimate    a limit tied to the motion
    z hardly moved, and its error was near 0  a frozen Jacobian        a tenth of the tolerance
    z moved, and its error was near 0         the error estimate       a tenth of the tolerance
    the cotangent has a fast mode             a frozen Jacobian        a gross error

Errors are gross once they add up to many tolerances. Until then a solve counts as healthy, and
keeps the gradient of backpropagation. After its first wrong step it is judged more strictly.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from aca._adjoint.screen import Sizes, Tap, blind_steps, norm_or_zero
from aca._adjoint.substeps import Explained, Substeps
from aca._adjoint.tape import Tape
from aca._problem.gradient_control import GradientControl
from aca._replay.replayer import Cotangents

_GROSS = 20  # tolerances; ordinary networks reach about 6 in a single step
_FREE_SHARE = 1 / 7  # of a gross error, which each step may make without it being added up
_STILL, _BRISK = 3, 100  # a step's motion, in tolerances
_LONG = 1 / 30  # of the whole solve
_AMPLIFICATION = 30  # from a step's error in the state to its error in a gradient, when healthy
_SUDDEN_GROWTH = 30  # of the cotangent within one step
_STIFF = 0.75  # of the stability bound
_AUDIT_EVERY = 100  # steps; this finds a fast mode that is too faint for the tap


class Judge:
    """Judges the steps of one backward pass, last first."""

    def __init__(self, control: GradientControl, tape: Tape, wants_start: bool) -> None:
        self._control, self._log, self._response = control, tape.log, tape.stepper.response
        precision, rtol = tape.replayer.recording.precision, control.rtol
        self._noise = max(30 * precision.eps, 2 * precision.low_eps)
        # At a tight tolerance, kinks cost substeps without end. So only the user may ask for one.
        self.tolerance = max(control.every_step or max(rtol, 1e-6), self._noise)
        self._gross = max(_GROSS * rtol, _GROSS * self._noise, 0.6 * math.sqrt(rtol))
        self._free = _FREE_SHARE * self._gross * (1 if wants_start else 2)
        self._free_once_wrong = max(self.tolerance, self._free / 6)
        # At the limit of stability a fast mode never decays, in the state or in the cotangent.
        # Their product enters the gradient at every step, so even a faint one can add up.
        self._stiff_limit = max(2e-5 / (rtol * tape.log.steps), self._noise)
        self._wants_start = wants_start
        self._generators = tape.replayer.effects.generators
        self._blind = blind_steps(tape.log.times, tape.log.errors)
        self._long = _LONG * abs(tape.log.times[-1] - tape.log.times[0])
        self.size = 0.0
        """The norm of the latest cotangent."""
        self.is_broken = False
        """Whether NaN or inf has come in. It then flows on unchecked, as GradScaler needs."""
        self._peak = self._excess = self._motion = self._allowed = self._incoming = 0.0
        self._fine_length, self._fine_count = 0.0, 0
        self._follows_wrong = False
        self._reads_time: bool | None = None

    @property
    def is_random(self) -> bool:
        return self._generators.are_replayed

    @property
    def floor(self) -> float:
        """The size below which the cotangent no longer matters, even for the gradient of z0."""
        return self._peak * (1e-16 if self._wants_start else 1e-8)

    def tap(self, n: int) -> Tap:
        t0, t1 = self._log.ends(n)
        h = abs(t1 - t0)
        return Tap(h >= self._long and (self._motion < _BRISK or h >= 3 * self._long))

    def is_wrong(
        self, n: int, cotangent: Cotangents, tap: Tap, look: Callable[[], Substeps]
    ) -> bool:
        """Judge step n after its pullback. `look` gives the means to examine it."""
        guess, motion, is_broken = self._control.agree(*self._screen(n, cotangent, tap, look))
        self.is_broken = bool(is_broken)
        if is_broken or not (found := self._examine(n, cotangent, guess, motion, look)):
            return False
        error, limit = found
        self._excess += max(error - self._free, 0)
        self._follows_wrong = error > limit or (error > self._free and self._excess > self._gross)
        if self._follows_wrong:
            self._free, self._excess = self._free_once_wrong, math.inf
        return self._follows_wrong

    def _examine(
        self,
        n: int,
        cotangent: Cotangents,
        guess: float,
        motion: float,
        look: Callable[[], Substeps],
    ) -> tuple[float, float] | None:
        """A suspect step's relative error, and the limit above which it is wrong by itself."""
        agree, (t0, t1), response = self._control.agree, self._log.ends(n), self._response
        if self._control.every_step and not agree(self.is_random)[0]:
            return agree(look().attempt(t0, t1, cotangent).error)[0], self.tolerance
        is_still = motion < _STILL and abs(t1 - t0) >= self._long
        if is_still and self._reads_time is None:
            self._reads_time = bool(agree(look().reads_time())[0])
        # By chance an estimate can be far below the error. So these limits ask for all that a
        # healthy step is sure to give.
        if is_still and self._reads_time:
            of_state = _AMPLIFICATION * self._log.errors[n]
            explained = Explained(
                of_state * self._control.rtol, of_state * self._allowed * self._incoming
            )
            (error,) = agree(look().attempt(t0, t1, cotangent, explained).error)
            return error, max(self.tolerance * max(0.01, motion / _STILL), self._noise)
        if n in self._blind and not self._skips_blind(abs(t1 - t0)):
            if is_still and response:
                (error,) = agree(look().frozen_error(cotangent, self.floor)[0])
            else:
                (error,) = agree(look().attempt(t0, t1, cotangent).error)
            self._fine_length = abs(t1 - t0)
            self._fine_count = self._fine_count + 1 if error < 0.01 * self.tolerance else 0
            return error, max(0.1 * self.tolerance, self._noise)
        is_audited = n >= _AUDIT_EVERY and (self._log.steps - n) % _AUDIT_EVERY == 1
        if response and (guess > self._free or self._follows_wrong or is_audited):
            error, rate = agree(*look().frozen_error(cotangent, self._least_scale()))
            return (
                error,
                self._stiff_limit if rate > _STIFF * response.stability_bound else math.inf,
            )
        return None

    def _least_scale(self) -> float:
        """The gradients of the field's tensors come mostly from where the cotangent is largest."""
        return max(self.floor if self._wants_start else self._peak, 1e-300)

    def _screen(
        self, n: int, cotangent: Cotangents, tap: Tap, look: Callable[[], Substeps]
    ) -> tuple[float, float, bool]:
        """Read the tap, which is the step's one wait for the device.

        Returns a guess at the cotangent's relative error, the state's motion in tolerances, and
        whether the cotangent came in with NaN or inf.
        """
        if self.size:
            values, incoming = tap.norms.tolist(), self.size
        else:  # no later step has measured it
            size = norm_or_zero(look().total_cotangent(cotangent), tap.norms).reshape(1)
            incoming, *values = torch.cat([size, tap.norms]).tolist()
        sizes, (t0, t1), control = Sizes(*values), self._log.ends(n), self._control
        self.size, self._peak = sizes.cotangent, max(self._peak, incoming)
        scale = max(incoming, self._least_scale())
        guess = sizes.error(self._response, t1 - t0) / scale if self._response else 0.0
        if not sizes.cotangent <= _SUDDEN_GROWTH * scale:
            guess = math.inf
        self._incoming, self._allowed = (
            incoming,
            max(control.rtol * sizes.state + control.atol, 1e-300),
        )
        # Noise would make the linearised estimate large, however short the step.
        motion = math.inf if self.is_random else sizes.motion / self._allowed
        self._motion = motion if math.isfinite(motion) else self._motion
        return guess, motion, not math.isfinite(incoming)

    def _skips_blind(self, h: float) -> bool:
        """Under `max_step` every step may be blind. After two that are fine, check one in eight."""
        skips = h <= 1.01 * self._fine_length and self._fine_count >= 2 and self._fine_count % 8 > 0
        self._fine_count += skips
        return skips
