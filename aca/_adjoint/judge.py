"""Deciding whether a step resolves the gradient.

The forward pass controls the error of the state. It cannot see a mode that the state does not
excite, nor an error that the controller's feedback holds down, and the gradient suffers both. So
each step is pulled back as recorded, and then looked at again if it is suspect:

    the step is suspect if                    and is checked by        against
    `gradient_rtol` was given                 the error estimate       that tolerance
    z hardly moved, and the field uses t      a linearised estimate    a limit tied to the motion
    z hardly moved, under a stiff method      the same, if z0 or a time needs a gradient
    a weight is zero, and the field uses t    a linearised estimate    a few tolerances
    z hardly moved, and its error was near 0  a frozen Jacobian        a tenth of the tolerance
    z moved, and its error was near 0         the error estimate       a tenth of the tolerance
    the cotangent has a fast mode             a frozen Jacobian        a gross error

Errors are gross once they add up to many tolerances. Until then a solve counts as healthy, and
keeps the gradient of backpropagation. After its first wrong step it is judged more strictly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.error_size import Explained
from aca._adjoint.screen import Sizes, Tap, blind_steps, norm_or_zero
from aca._adjoint.substeps import Substeps
from aca._adjoint.tape import BaseTape, Tape
from aca._problem.gradient_control import GradientControl
from aca._replay.recorder import Recording
from aca._replay.replayer import Cotangents
from aca.solvers.response import Response

STILL, _BRISK, AT_REST = 3, 100, 1e-3  # a step's motion, in tolerances
LONG = 1 / 30  # of the whole solve
AMPLIFICATION = 30  # from a step's error in the state to its error in a gradient, when healthy
STIFF = 0.75  # of the stability bound
AUDIT_EVERY = 100  # steps; this finds a fast mode that is too faint for the tap


class Limits(NamedTuple):
    """Bounds on a step's relative error. They are set by measurement on networks and PDEs."""

    tolerance: float
    noise: float
    """What rounding alone can put into an estimate."""
    gross: float
    """The sum of errors at which a solve stops counting as healthy."""
    free: float
    """The error that each step may make without adding to that sum."""
    rtol: float

    @classmethod
    def of(cls, control: GradientControl, tape: BaseTape, wants_start: bool) -> Limits:
        precision, rtol = tape.replayer.recording.precision, control.rtol
        noise = max(30 * precision.eps, 2 * precision.low_eps)
        # Ordinary networks reach 6 tolerances in one step at rtol=1e-3, and 30 at 1e-8. The square
        # root keeps a margin above both.
        gross = max(20 * rtol, 20 * noise, 0.6 * math.sqrt(rtol))
        return cls(
            # At a tight tolerance, kinks cost substeps without end. Only the user may ask for one.
            tolerance=max(control.every_step or max(rtol, 1e-6), noise),
            noise=noise,
            gross=gross,
            free=gross / 7 * (1 if wants_start else 2),
            rtol=rtol,
        )

    @property
    def of_substeps(self) -> float:
        """The errors of many substeps add up. At tight tolerances the estimate is cautious."""
        return max(self.tolerance / 10, min(self.tolerance, 1e-4))

    def stiff(self, steps: Any) -> Any:
        """The bound for a mode at the limit of stability, given a number or an array of steps."""
        # Such a mode never decays, in the state (where its size is about rtol) or in the
        # cotangent. Their product enters the gradient at every step, some 100 times amplified.
        # Short solves get more room: there, refining costs the most and gains the least.
        return np.maximum(2e-5 / (self.rtol * steps) * np.maximum(1, 400 / steps), self.noise)


class Judge:
    """Judges the steps of one backward pass, last first."""

    def __init__(self, control: GradientControl, tape: Tape, wants_start: bool) -> None:
        self._control, self._log, self._response = control, tape.log, tape.stepper.response
        self._recording, self._wants_start = tape.replayer.recording, wants_start
        self.limits = Limits.of(control, tape, wants_start)
        self._linearises_still = linearises_still_steps(
            self._recording, self._response, wants_start
        )
        self._blind = blind_steps(tape.log.times, tape.log.errors)
        self._long = LONG * abs(tape.log.times[-1] - tape.log.times[0])
        self.size = 0.0
        """The norm of the latest cotangent."""
        self.is_broken = False
        """Whether NaN or inf has come in. It then flows on unchecked, as GradScaler needs."""
        self._peak = self._motion = self._allowed = self._incoming = 0.0
        self._free, self._error_sum, self._follows_wrong = self.limits.free, 0.0, False
        self._fine_length, self._fine_count = 0.0, 0
        self._zero_weights: list[float] | None = None
        """For each of the field's tensors, whether it has an element that is exactly zero."""

    @property
    def is_random(self) -> bool:
        return self._recording.effects.generators.are_replayed

    @property
    def floor(self) -> float:
        """The size below which the cotangent no longer matters, even for the gradient of z0."""
        return self._peak * (1e-16 if self._wants_start else 1e-8)

    def tap(self, n: int) -> Tap:
        t0, t1 = self._log.ends(n)
        h = abs(t1 - t0)
        measures_motion = h >= self._long and (self._motion < _BRISK or h >= 3 * self._long)
        return Tap(measures_motion, self._response is not None)

    def is_wrong(
        self, n: int, cotangent: Cotangents, tap: Tap, look: Callable[[], Substeps]
    ) -> bool:
        """Judge step n after its pullback. `look` gives the means to examine it."""
        screened = self._screen(n, cotangent, tap, look)
        guess, motion, is_broken, is_dormant = self._control.agree(
            *screened, any(self._zero_weights or ())
        )
        self.is_broken = bool(is_broken)
        if is_broken or not (
            found := self._examine(n, cotangent, guess, motion, bool(is_dormant), look)
        ):
            return False
        error, limit = found
        self._error_sum += max(error - self._free, 0)
        is_gross = error > self._free and self._error_sum > self.limits.gross
        self._follows_wrong = error > limit or is_gross
        if self._follows_wrong:  # the solve is not healthy, so there is no reason left to spare it
            self._free, self._error_sum = max(self.limits.tolerance, self.limits.free / 6), math.inf
        return self._follows_wrong

    def _examine(
        self,
        n: int,
        cotangent: Cotangents,
        guess: float,
        motion: float,
        is_dormant: bool,
        look: Callable[[], Substeps],
    ) -> tuple[float, float] | None:
        """A suspect step's relative error, and the limit above which it is wrong by itself."""
        agree, (t0, t1), limits = self._control.agree, self._log.ends(n), self.limits
        if self._control.every_step and not agree(self.is_random)[0]:
            return agree(look().attempt(t0, t1, cotangent).error)[0], limits.tolerance
        # By chance an estimate can be far below the error, so these limits ask for all that a
        # healthy step is sure to give. At rest, the rate h·ρ gives a second opinion.
        is_still = motion < STILL and abs(t1 - t0) >= self._long
        least = guess if is_still and motion < AT_REST else 0.0
        if is_dormant or (is_still and self._linearises_still):
            (error,) = agree(look().attempt(t0, t1, cotangent, self._explained(n)).error)
            limit = limits.tolerance * max(0.01, motion / STILL) if is_still else self._free
            if error > max(limit, limits.noise) or is_still:
                return max(error, least), max(limit, limits.noise)
        if n in self._blind and not self._skips_blind(abs(t1 - t0)):
            if is_still and self._response:
                error, rate = agree(*look().frozen_error(cotangent, self.floor))
                least = self._response.error(rate) if motion < AT_REST else 0.0
            else:
                (error,) = agree(look().attempt(t0, t1, cotangent).error)
            self._fine_length = abs(t1 - t0)
            self._fine_count = self._fine_count + 1 if error < 0.01 * limits.tolerance else 0
            return max(error, least), max(0.1 * limits.tolerance, limits.noise)
        is_audited = n >= AUDIT_EVERY and (self._log.steps - n) % AUDIT_EVERY == 1
        if self._response and (guess > self._free or self._follows_wrong or is_audited):
            error, rate = agree(*look().frozen_error(cotangent, self._least_scale()))
            is_stiff = rate > STIFF * self._response.stability_bound
            return error, limits.stiff(self._log.steps) if is_stiff else math.inf
        return None

    def _explained(self, n: int) -> Explained:
        """The state's error says nothing of a weight that is zero, so that gets no allowance."""
        of_state = AMPLIFICATION * self._log.errors[n]
        of_gradient = of_state * self._allowed * self._incoming
        zeros = self._zero_weights or [0.0] * len(self._recording.tensors)
        return Explained(of_state * self._control.rtol, [0.0 if x else of_gradient for x in zeros])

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
            size = norm_or_zero(look().total_cotangent(cotangent), tap.norms)
            zeros = find_zero_weights(self._recording, self._log.timeline.shift is not None, size)
            incoming, *values = torch.cat([torch.stack([size, *zeros]), tap.norms]).tolist()
            self._zero_weights, values = values[: len(zeros)], values[len(zeros) :]
        sizes, (t0, t1), control = Sizes(*values), self._log.ends(n), self._control
        self.size, self._peak = sizes.cotangent, max(self._peak, incoming)
        scale = max(incoming, self._least_scale())
        guess = sizes.error(self._response, t1 - t0) / scale if self._response else 0.0
        if self._response and not sizes.is_stable(self._response, scale):
            guess = max(self._free * 2, guess if math.isfinite(guess) else math.inf)
        self._incoming = incoming
        self._allowed = max(control.rtol * sizes.state + control.atol, 1e-300)
        # Noise would make the linearised estimate large, however short the step.
        motion = math.inf if self.is_random else sizes.motion / self._allowed
        self._motion = motion if math.isfinite(motion) else self._motion
        return guess, motion, not math.isfinite(incoming)

    def _skips_blind(self, h: float) -> bool:
        """Under `max_step` every step may be blind. After two that are fine, check one in eight."""
        skips = h <= 1.01 * self._fine_length and self._fine_count >= 2 and self._fine_count % 8 > 0
        self._fine_count += skips
        return skips


def linearises_still_steps(
    recording: Recording, response: Response | None, wants_start: bool
) -> bool:
    """Whether each long step in which the state hardly moved gets a linearised estimate.

    Without a `response`, nothing else shows that the cotangent decays too slowly over such a step.
    That spoils the gradient of z0, but hardly those of the field's tensors.
    """
    return recording.reads_time or (response is None and wants_start)


def find_zero_weights(recording: Recording, has_shift: bool, like: Tensor) -> list[Tensor]:
    """A weight of zero hides what it multiplies, which matters if that may depend on time."""
    if not recording.reads_time or recording.effects.generators.are_replayed:
        return []
    weights = recording.tensors[: len(recording.tensors) - has_shift]
    return [(x == 0).any().to(like) if x.layout == torch.strided else like * 0 for x in weights]
