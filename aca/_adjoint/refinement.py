"""Error control for the gradient: the backward pass redoes a wrong step as adaptive substeps."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from aca._adjoint.judge import Judge
from aca._adjoint.screen import Tap, norm_or_zero
from aca._adjoint.stagewise import stagewise_field
from aca._adjoint.substeps import Substeps, commit
from aca._adjoint.sweep import Pullback, sweep
from aca._adjoint.tape import BaseTape, StepInput, Tape
from aca._errors import Interrupted, StepLimitError, warn
from aca._forward.danger import warn_unrefined
from aca._forward.dense import Readings
from aca._problem.gradient_control import GradientControl
from aca._replay.replayer import Cotangents, Replayer
from aca._stats import Stats
from aca._torch.transforms import is_batched
from aca.solvers.control import AdaptiveController, Stalled, StepLimits
from aca.solvers.stepper import Stepper, VectorField

_LIMIT_THE_STEPS = "Pass a max_step that is short for every mode."
_UNKNOWN_TIMES = "where dense output was read inside another solve, or differentiated twice"
# An estimate can pass by chance on a substep that is far too long. So substeps start short, and
# approach their limit from below.
_FIRST_SUBSTEP = 0.01  # of the step
_LIMITS = StepLimits(most_growth=2.7)


@dataclass(frozen=True)
class Refinement:
    """What a solve keeps for the error control of its backward passes."""

    control: GradientControl
    warn_of_danger: Callable[[str, str], None]
    """Warns if the forward pass saw a danger. It is told why that is not refined, and advice."""
    make_refiner: Callable[..., Refiner]
    """Takes the control, the tape, its pullback, the stats, and whether z0 needs a gradient."""
    readings: Readings = field(default_factory=Readings)

    def applies(self, cotangents: Cotangents) -> bool:
        """Whether this backward pass can be checked. If not, this warns of any danger."""
        if torch.is_grad_enabled():
            why = "under create_graph=True"
        elif any(cotangent is not None and is_batched(cotangent) for cotangent in cotangents):
            why = "for batched cotangents, as in jacobian(vectorize=True)"
        else:
            return True
        if self.control.every_step:
            warn(f"gradient_rtol has no effect {why}.")
        else:
            self.warn_of_danger(why, _LIMIT_THE_STEPS)
        return False

    def sweep(
        self, tape: BaseTape, pullback: Pullback, stats: Stats, wants_start: bool
    ) -> Cotangents:
        refiner = self.make_refiner(self.control, tape, pullback, stats, wants_start)
        try:
            with self.control.together():
                cotangent = sweep(tape, refiner, skips=self.control.consensus is None)
        except Interrupted as cause:
            message = f"The backward pass stopped: {cause.reason}. {cause.advice}"
            raise cause.kind(message, *refiner.position, stats) from None
        if self.control.every_step and tape.replayer.effects.generators.are_replayed:
            warn("gradient_rtol has no effect, since func draws random numbers.")
        return cotangent


class Refiner(ABC):
    """A `Pullback` that wraps another, and redoes the steps that its judge finds wrong."""

    def __init__(
        self, is_stagewise: bool, control: GradientControl, pullback: Pullback, stats: Stats
    ) -> None:
        self._control, self._is_stagewise = control, is_stagewise
        self._pullback, self._stats = pullback, stats
        self.position = math.nan, 0.0
        """The time and the size of the latest substep."""
        self._evaluations = 0
        self._has_given_up = False

    @abstractmethod
    def __call__(
        self, tape: Any, step_input: StepInput, cotangent: Cotangents, _: Tap | None = None
    ) -> Cotangents:
        """The cotangent of the step's input, refined if need be."""

    def _examining_field(self, replayer: Replayer, n: int) -> VectorField:
        # A step is pulled back twice, which a custom Function or compiled code may not allow.
        by_stages = self._is_stagewise or replayer.recording.has_custom_nodes
        return stagewise_field(replayer, n) if by_stages else replayer

    def _gives_up(self, is_random: float, is_unread: float) -> bool:
        if is_random or is_unread:
            self._give_up("if func draws random numbers" if is_random else _UNKNOWN_TIMES)
        return self._has_given_up

    def _give_up_stalled(self, stalled: Stalled) -> None:
        # Either no substep is short enough, or the gradient itself is NaN or inf.
        self._give_up(None if stalled.non_finite else "below the resolution of time")

    def _give_up(self, why_unrefined: str | None) -> None:
        self._has_given_up = True
        if why_unrefined is not None:
            warn_unrefined("a step does not resolve it", why_unrefined, _LIMIT_THE_STEPS)

    def _spend(self, evaluations: int) -> None:
        self._evaluations += evaluations
        if self._evaluations > self._control.neval_max:
            raise Interrupted(
                StepLimitError,
                "refining the steps that do not resolve the gradient needs more than "
                f"neval_max={self._control.neval_max} evaluations",
                "Raise neval_max, loosen gradient_rtol, or use a method of higher order, or "
                "'rodas5p' if the problem is stiff. "
                "gradient_rtol=math.inf gives the unrefined gradient, which is probably wrong.",
            )


def substep_controller(
    stepper: Stepper, start: float, end: float, last_h: float
) -> AdaptiveController:
    """A controller for substeps from `end` back to `start`. `last_h` is 0 for the first."""
    length = abs(end - start)
    h = min(last_h or _FIRST_SUBSTEP * length, 0.4 * length)
    if stepper.damping is not None:
        # Its error peaks for substeps as short as the stiff modes, so approach from above.
        h = 0.5 * length
    return AdaptiveController(h, stepper.error_order or 1, [start], _LIMITS)


class StepRefiner(Refiner):
    """The refiner for the loop whose times are floats."""

    def __init__(
        self,
        is_stagewise: bool,
        control: GradientControl,
        tape: Tape,
        pullback: Pullback,
        stats: Stats,
        wants_start: bool,
    ) -> None:
        super().__init__(is_stagewise, control, pullback, stats)
        self._judge = Judge(control, tape, wants_start)
        self._next_h = 0.0

    def __call__(
        self, tape: Tape, step_input: StepInput, cotangent: Cotangents, _: Tap | None = None
    ) -> Cotangents:
        judge, n = self._judge, step_input.n
        if self._has_given_up or judge.is_broken:
            return self._pullback(tape, step_input, cotangent, None)

        def look() -> Substeps:
            return Substeps(tape, self._examining_field(tape.replayer, n), step_input, judge.floor)

        totals_before, tap = tape.replayer.save_totals(), judge.tap(n)
        pulled = self._pullback(tape, step_input, cotangent, tap)
        if not judge.is_wrong(n, cotangent, tap, look):
            return pulled
        if self._gives_up(*self._control.agree(judge.is_random, not tape.outputs.has_readings(n))):
            return pulled
        del pulled
        tape.replayer.totals = list(totals_before)
        try:
            refined = self._refine(tape, look(), cotangent)
        except Stalled as stalled:
            self._give_up_stalled(stalled)
            tape.replayer.totals = list(totals_before)
            return self._pullback(tape, step_input, cotangent, None)
        self._stats.refined += 1
        judge.size = float(norm_or_zero(refined, step_input.end[0]))
        return refined

    def _refine(self, tape: Tape, substeps: Substeps, cotangent: Cotangents) -> Cotangents:
        """Pull back through one step by adaptive substeps, last first."""
        t, start, field = substeps.end, substeps.start, tape.replayer.field
        tolerance = self._judge.limits.of_substeps
        controller = substep_controller(tape.stepper, start, t, self._next_h)
        cotangent = substeps.open(cotangent)
        while t != start:
            earlier, count = controller.propose(t), field.count
            self.position = t, abs(t - earlier)
            trial = substeps.attempt(earlier, t, cotangent)
            self._spend(field.count - count)
            if controller.judge(t, earlier, self._control.agree(trial.error)[0] / tolerance):
                commit(trial.gradients, tape.replayer.totals)
                t, cotangent = earlier, substeps.unless_negligible(trial.cotangent)
            del trial
        self._next_h = controller.h
        return substeps.close(cotangent)
