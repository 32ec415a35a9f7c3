"""Error control for the gradient: a sample's wrong step is redone as adaptive substeps."""

from __future__ import annotations

from functools import cache

import numpy as np

from aca._adjoint.cotangents import add
from aca._adjoint.error_size import Pulled
from aca._adjoint.refinement import Refiner, substep_controller
from aca._adjoint.screen import Tap
from aca._adjoint.substeps import commit
from aca._adjoint.sweep import Pullback
from aca._adjoint.tape import StepInput
from aca._host import to_host
from aca._problem.gradient_control import GradientControl
from aca._replay.replayer import Cotangents, filled
from aca._stats import Stats
from aca._turns.judge import SampleJudge
from aca._turns.move import any_set
from aca._turns.substeps import TurnSubsteps
from aca._turns.tape import TurnTape
from aca.solvers.control import Stalled
from aca.solvers.samples import sample_norms


class TurnRefiner(Refiner):
    """The wrong samples of a turn share their substeps, as fractions of their own steps."""

    def __init__(
        self,
        is_stagewise: bool,
        control: GradientControl,
        tape: TurnTape,
        pullback: Pullback,
        stats: Stats,
        wants_start: bool,
    ) -> None:
        super().__init__(is_stagewise, control, pullback, stats)
        self._judge = SampleJudge(control, tape, wants_start)
        self._next_h = np.zeros_like(self._judge.size)

    def __call__(
        self, tape: TurnTape, step_input: StepInput, cotangent: Cotangents, _: Tap | None = None
    ) -> Cotangents:
        judge, replayer, n = self._judge, tape.replayer, step_input.n
        if self._has_given_up:
            return self._pullback(tape, step_input, cotangent, None)

        @cache
        def look() -> TurnSubsteps:
            field = self._examining_field(replayer, n)
            return TurnSubsteps(tape, field, step_input, cotangent, judge.floor)

        totals_before, tap = replayer.save_totals(), judge.tap()
        pulled = self._pullback(tape, step_input, cotangent, tap)
        is_wrong = judge.wrong_samples(n, tap, look)
        if not any_set(is_wrong) or self._gives_up(judge.is_random, not look().has_readings()):
            return pulled
        del pulled
        replayer.totals = list(totals_before)
        try:
            refined = self._refine(tape, n, look(), is_wrong)
        except Stalled as stalled:
            self._give_up_stalled(stalled)
            replayer.totals = list(totals_before)
            return self._pullback(tape, step_input, cotangent, None)
        self._stats.refined += 1
        *members, clock = filled(refined, step_input.end)
        judge.size = to_host([sample_norms(members, clock.dim())])[0].astype(float)
        return refined

    def _refine(
        self, tape: TurnTape, n: int, substeps: TurnSubsteps, is_wrong: np.ndarray
    ) -> Cotangents:
        """Pull the wrong samples back by substeps, and the others as they were taken."""
        field, lengths = tape.replayer.field, tape.log.entries[n].h[is_wrong]
        total: Cotangents = []

        def keep(pulled: Pulled) -> None:
            commit(pulled.gradients, tape.replayer.totals)
            total[:] = add(total, pulled.cotangent)

        last_h = float((self._next_h[is_wrong] / lengths).min())
        controller = substep_controller(tape.problem.stepper, 0.0, 1.0, last_h)
        s, cotangent, tolerance = 1.0, substeps.finish.of_end, self._judge.limits.of_substeps
        keep(substeps.finish.beside)
        while s != 0:
            earlier, count = controller.propose(s), field.count
            self.position = tape.log.times[n], (s - earlier) * float(lengths.min())
            pulled, error = substeps.attempt(earlier, s, cotangent, is_wrong)
            self._spend(field.count - count)
            if controller.judge(s, earlier, error / tolerance):
                *of_members, of_time = pulled.cotangent
                keep(Pulled([*[None] * len(of_members), of_time], pulled.gradients))
                s, cotangent = earlier, substeps.unless_negligible(filled(of_members, cotangent))
            del pulled
        self._next_h[is_wrong] = controller.h * lengths
        if not is_wrong.all():
            keep(substeps.pull_whole(~is_wrong))
        return add(total, list(cotangent))
