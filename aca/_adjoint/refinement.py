"""Error control for the gradient: the backward pass redoes a wrong step as adaptive substeps."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from aca._adjoint.judge import Judge
from aca._adjoint.screen import Tap, norm_or_zero
from aca._adjoint.stagewise import stagewise_field
from aca._adjoint.substeps import Substeps, commit
from aca._adjoint.sweep import Pullback, sweep
from aca._adjoint.tape import StepInput, Tape
from aca._errors import Interrupted, StepLimitError, warn
from aca._forward.danger import DangerWatch, warn_unrefined
from aca._forward.dense import Readings
from aca._problem.gradient_control import GradientControl
from aca._replay.replayer import Cotangents
from aca._stats import Stats
from aca._torch.autograd import is_batched
from aca.solvers.control import AdaptiveController, Stalled, StepLimits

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
    danger: DangerWatch
    is_stagewise: bool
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
            self.danger.warn_if_seen(why, _LIMIT_THE_STEPS)
        return False

    def sweep(self, tape: Tape, pullback: Pullback, stats: Stats, wants_start: bool) -> Cotangents:
        refiner = Refiner(self, pullback, Judge(self.control, tape, wants_start), stats)
        try:
            with self.control.together():
                cotangent = sweep(tape, refiner, skips=self.control.consensus is None)
        except Interrupted as cause:
            message = f"The backward pass stopped: {cause.reason}. {cause.advice}"
            raise cause.kind(message, *refiner.position, stats) from None
        if self.control.every_step and tape.replayer.effects.generators.are_replayed:
            warn("gradient_rtol has no effect, since func draws random numbers.")
        return cotangent


class Refiner:
    """A `Pullback` that wraps another, and redoes the steps that its judge finds wrong."""

    def __init__(
        self, refinement: Refinement, pullback: Pullback, judge: Judge, stats: Stats
    ) -> None:
        self._control, self._is_stagewise = refinement.control, refinement.is_stagewise
        self._pullback, self._judge, self._stats = pullback, judge, stats
        self.position = math.nan, 0.0
        """The time and the size of the latest substep."""
        self._next_h = 0.0
        self._evaluations = 0
        self._has_given_up = False

    def __call__(
        self, tape: Tape, step_input: StepInput, cotangent: Cotangents, _: Tap | None = None
    ) -> Cotangents:
        judge, n = self._judge, step_input.n
        if self._has_given_up or judge.is_broken:
            return self._pullback(tape, step_input, cotangent, None)

        def look() -> Substeps:
            # A step is pulled back twice, which a custom Function or compiled code may not allow.
            by_stages = self._is_stagewise or tape.replayer.recording.has_custom_nodes
            field = stagewise_field(tape.replayer, n) if by_stages else tape.replayer
            return Substeps(tape, field, step_input, judge.floor)

        totals_before, tap = tape.replayer.save_totals(), judge.tap(n)
        pulled = self._pullback(tape, step_input, cotangent, tap)
        if not judge.is_wrong(n, cotangent, tap, look):
            return pulled
        is_random, is_unread = self._control.agree(
            judge.is_random, not tape.outputs.has_readings(n)
        )
        if is_random or is_unread:
            self._give_up("if func draws random numbers" if is_random else _UNKNOWN_TIMES)
            return pulled
        del pulled
        tape.replayer.totals = list(totals_before)
        try:
            refined = self._refine(tape, look(), cotangent)
        except Stalled as stalled:
            # Either no substep is short enough, or the gradient itself is NaN or inf.
            self._give_up(None if stalled.non_finite else "below the resolution of time")
            tape.replayer.totals = list(totals_before)
            return self._pullback(tape, step_input, cotangent, None)
        self._stats.refined += 1
        judge.size = float(norm_or_zero(refined, step_input.end[0]))
        return refined

    def _refine(self, tape: Tape, substeps: Substeps, cotangent: Cotangents) -> Cotangents:
        """Pull back through one step by adaptive substeps, last first."""
        t, start, field = substeps.end, substeps.start, tape.replayer.field
        # The errors of many substeps add up. At tight tolerances the estimate is cautious enough.
        tolerance = max(self._judge.limits.tolerance / 10, min(self._judge.limits.tolerance, 1e-4))
        h = min(self._next_h or _FIRST_SUBSTEP * abs(t - start), 0.4 * abs(t - start))
        if substeps.damping is not None:
            # Its error peaks for substeps as short as the stiff modes, so approach from above.
            h = 0.5 * abs(t - start)
        controller = AdaptiveController(h, tape.stepper.error_order or 1, [start], _LIMITS)
        cotangent = substeps.open(cotangent)
        while t != start:
            earlier, count = controller.propose(t), field.count
            self.position = t, abs(t - earlier)
            trial = substeps.attempt(earlier, t, cotangent)
            self._evaluations += field.count - count
            if self._evaluations > self._control.neval_max:
                raise self._out_of_evaluations()
            if controller.judge(t, earlier, self._control.agree(trial.error)[0] / tolerance):
                commit(trial, tape.replayer.totals)
                t, cotangent = earlier, substeps.unless_negligible(trial.cotangent)
            del trial
        self._next_h = controller.h
        return substeps.close(cotangent)

    def _give_up(self, why_unrefined: str | None) -> None:
        self._has_given_up = True
        if why_unrefined is not None:
            warn_unrefined("a step does not resolve it", why_unrefined, _LIMIT_THE_STEPS)

    def _out_of_evaluations(self) -> Interrupted:
        return Interrupted(
            StepLimitError,
            "refining the steps that do not resolve the gradient needs more than "
            f"neval_max={self._control.neval_max} evaluations",
            "Raise neval_max, loosen gradient_rtol, or use a method of higher order, or "
            "'rodas5p' if the problem is stiff. "
            "gradient_rtol=math.inf gives the unrefined gradient, which is probably wrong.",
        )
