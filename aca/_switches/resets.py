"""How the held values change: at a switch, and after the user's own resets.

The solver reports one switch at a time, so each gets the gradient of its own time, also where
several come together. Nothing here has a gradient itself.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._errors import Interrupted, SolveError
from aca._field.jumps import Operation
from aca._problem.problem import Problem
from aca._problem.tolerances import RTOL
from aca._switches.field import Evaluation, HeldField, Mode, Sides
from aca._switches.holding import Site
from aca._torch.host import is_any, to_host
from aca.solvers.algebra import Mask, State, noise_like, split_states

_ROUNDINGS = 16  # of a margin's operands, which the formula that gives them may add up to
_PLAINLY = 8  # roundings; a held value whose margin is further below zero is wrong
_NEAR = 1000  # roundings; a margin this small is at its switch
_SAME_SURFACE = 1e-3  # the relative difference of two margins' gradients that is put down to noise

TWO_SLIDING = (
    "The solution slides along one switch of func, and would have to slide along a second. If they "
    "belong to independent systems, pass per_sample=True. Otherwise smooth one of them, as "
    "tanh(v / 0.001) does sign(v)."
)


class ModeChanger:
    """Gives the `Mode` at the start, and after each switch or reset.

    Its methods take the true time `t`, and the user's members `z` without the packed mode.
    """

    def __init__(self, field: HeldField, problem: Problem) -> None:
        self._field = field
        self._layout = field.layout
        self._eps = problem.field.traits.eps
        self._rtol = problem.rtol or RTOL
        atols = []
        if problem.tolerance is not None:
            atols = [float(to_host([x.min()]).min()) for x in problem.tolerance.atol]
        atol = min(atols, default=0.0)
        self._least = min(max(atol, 1e-22), 1e-9) / _NEAR
        """The least rounding of a margin, and its least offset."""
        span = abs(problem.extent.end - problem.extent.start)
        self._duration = span if math.isfinite(span) else 1.0

    @torch.no_grad()
    def first_mode(self, t: Tensor, z: State) -> Mode:
        layout = self._layout
        zeros = t.new_zeros(*layout.batch, layout.size)
        offsets = t.new_zeros(*layout.batch, layout.event_count)
        mode = Mode(
            held=zeros,
            other=zeros,
            group=zeros > 0,
            surface=(zeros[..., :1] - 1).long(),
            offsets=offsets,
            roundings=offsets,
        )

        def as_it_comes(site: Site, operation: Operation, held: Tensor) -> Tensor:
            return operation.natural().to(held)

        found = self._field.evaluate(t, z, zeros, as_it_comes)
        return self.settled(t, z, mode._replace(held=found.held, other=found.held))

    @torch.no_grad()
    def after_switch(self, t: Tensor, z: State, mode: Mode, fired: Tensor) -> Mode:
        """The mode after the margins that have `fired`, which are in the order of `Mode.offsets`.

        `fired` marks at most one margin of each sample. It marks none if one has leapt.
        """
        field = self._field
        count = self._layout.margin_count
        slid = mode.slides
        of_near, of_far, near_lets_go, far_lets_go, _ = fired.split([count, count, 1, 1, 1], -1)

        # Change the held values whose margins have fired, on either side.
        near = field.evaluate(t, z, mode.held)
        held = self._crossed(near, of_near)
        other = torch.where(mode.held == mode.other, held, mode.other)
        if is_any(of_far):
            other = self._crossed(field.evaluate(t, z, mode.other)._replace(held=other), of_far)
        has_changed = (held != mode.held) | (other != mode.other)
        is_fresh = has_changed | (mode.group & (near_lets_go | far_lets_go))

        # If a side no longer pushes towards the switch, the solution leaves it to that side.
        held, other = torch.where(far_lets_go, other, held), torch.where(near_lets_go, held, other)
        goes_on = slid & ~near_lets_go & ~far_lets_go

        # A sample that was not sliding may begin to. Let `settled` try that.
        crosses = of_near.any(-1, keepdim=True)
        surface = of_near.long().argmax(-1, keepdim=True)
        enters = crosses & ~slid
        if is_any(enters):
            beyond = self._with_duplicates(
                t, z, mode, near, alone=held, surface=surface, enters=enters
            )
            held = torch.where(enters, mode.held, held)
            other = torch.where(enters, beyond, other)
        following = Mode(
            held=held,
            other=other,
            group=torch.where(enters, held != other, mode.group & goes_on),
            surface=torch.where(enters, surface, torch.where(goes_on, mode.surface, -1)),
            offsets=mode.offsets.masked_fill(fired, 0),
            roundings=mode.roundings,
        )
        following = self.settled(t, z, following, is_fresh, enters)

        # A sliding sample that has crossed a second switch must not be pushed back to it.
        is_second = crosses & slid & following.slides
        if is_any(is_second):
            _, rate_along = field.linearized(t, z, mode.held, surface)
            slope = field.sides(t, z, following).mixture(following.slides)
            if is_any(is_second & (rate_along(slope) > 0)):
                raise Interrupted(SolveError, "two switches hold the solution", TWO_SLIDING)
        return following

    @torch.no_grad()
    def settled(
        self, t: Tensor, z: State, mode: Mode, is_fresh: Mask = False, enters: Mask = False
    ) -> Mode:
        """The mode with each held value that is plainly wrong put right, and its margins watched.

        One change can call for another, so the field's own order of operations decides them in
        turn. `is_fresh` marks the held values that have just changed, and must stay. `enters` marks
        the samples that have just come to a switch, and may begin to slide along it.
        """
        layout = self._layout
        field = self._field
        if is_any(mode.slides):  # a sample that is too far off its switch stops sliding
            margins = field.margins(field.evaluate(t, z, mode.held))
            margin = margins.gather(-1, mode.surface.clamp(min=0))
            stays = mode.slides & ((margin.abs() < mode.most_drift / 2) | enters)
            mode = mode._replace(group=mode.group & stays, surface=mode.surface.where(stays, -1))
        slack = (mode.offsets + _PLAINLY * mode.roundings)[..., : layout.margin_count]

        def settle(site: Site, operation: Operation, held: Tensor) -> Tensor:
            is_past = (operation.margins(held) + layout.margins_of(site, slack) < 0).any(-1)
            is_wrong = is_past & ~layout.part(site, mode.group | is_fresh)
            return torch.where(is_wrong, operation.natural().to(held), held)

        near = field.evaluate(t, z, mode.held, settle)
        if not is_any(mode.slides):
            return self._watching(mode._replace(held=near.held, other=near.held), near, None)

        # A sample slides on if both sides push towards its switch. Otherwise it stays or passes.
        other = field.evaluate(t, z, mode.other.where(mode.slides, near.held), settle).held
        sides = field.sides(t, z, mode._replace(held=near.held, other=other))
        slides = mode.slides & sides.attract
        passes = mode.slides & (sides.far_rate <= 0) & ((sides.near_rate < 0) | enters)
        held = torch.where(passes, other, near.held)
        mode = mode._replace(
            group=mode.group & slides,
            surface=mode.surface.where(slides, -1),
            held=held,
            other=other.where(slides, held),
        )
        if is_any(passes):
            near = field.evaluate(t, z, held)
        return self._watching(mode, near, sides if is_any(slides) else None)

    def _watching(self, mode: Mode, near: Evaluation, sides: Sides | None) -> Mode:
        """The mode with offsets that make every watched margin positive.

        `near` is the evaluation under `mode.held`. `sides` is None if no sample slides.
        """
        layout = self._layout
        slides = mode.slides
        margins = self._field.margins(near)
        noise = self._noise(near)
        is_free = ~layout.for_margins(mode.group)
        if sides is None:
            unused = (0, layout.event_count - layout.margin_count)
            margins = torch.nn.functional.pad(margins, unused)
            noise = torch.nn.functional.pad(noise, unused)
            is_watched = torch.nn.functional.pad(is_free, unused)
        else:
            margins = self._field.all_margins(sides._replace(near=near), mode)
            gap = (sides.far_rate - sides.near_rate).abs()
            of_rates = 8 * self._eps * gap
            of_surface = noise.gather(-1, mode.surface.clamp(min=0))
            noise = torch.cat([noise, self._noise(sides.far), of_rates, of_rates, of_surface], -1)
            of_near, of_far, *_ = margins.split(layout.margin_count, -1)
            is_own = is_free & slides & (of_near != of_far)
            is_watched = torch.cat([is_free, is_own, slides, slides, slides], -1)
        roundings = _ROUNDINGS * noise + self._least
        # An offset delays its switch, so only a margin that is within rounding of zero gets one.
        offsets = (noise - margins.abs()).clamp(min=0) + 2 * (-margins).clamp(min=0) + self._least
        # Do not raise an offset that will do, so that switches that came together stay together.
        will_do = (mode.offsets > 0) & (margins + mode.offsets > 0)
        offsets = torch.where(will_do, mode.offsets.minimum(offsets), offsets)
        if sides is not None:
            # How far the errors of the steps may carry the state off the switch.
            size = self._magnitudes(near).gather(-1, mode.surface.clamp(min=0))
            drift = 10 * self._rtol * size + 100 * self._eps * self._duration * gap
            band = drift + _NEAR * roundings[..., -1:] - 4 * margins[..., -1:]
            offsets = torch.cat([offsets[..., :-1], band], -1)
        return mode._replace(offsets=offsets * is_watched, roundings=roundings * is_watched)

    def _magnitudes(self, evaluation: Evaluation) -> Tensor:
        parts = {site: x.magnitude() for site, x in evaluation.operations.items()}
        return self._by_margin(parts, evaluation)

    def _noise(self, evaluation: Evaluation) -> Tensor:
        parts = {site: x.rounding() for site, x in evaluation.operations.items()}
        return self._by_margin(parts, evaluation)

    def _by_margin(self, parts: dict[Site, Tensor], evaluation: Evaluation) -> Tensor:
        """From an entry for each held value of each site, a vector with one for each margin."""
        by_value = self._layout.joined(parts, torch.zeros_like(evaluation.held), of_margins=False)
        return self._layout.for_margins(by_value)

    def _crossed(self, evaluation: Evaluation, fired: Tensor) -> Tensor:
        """The evaluation's held values, changed as the margins that have `fired` call for."""
        layout = self._layout
        held = evaluation.held
        parts = {
            site: x.crossed(layout.part(site, held), layout.margins_of(site, fired))
            for site, x in evaluation.operations.items()
        }
        return layout.joined(parts, held, of_margins=False)

    def _with_duplicates(
        self,
        t: Tensor,
        z: State,
        mode: Mode,
        near: Evaluation,
        alone: Tensor,
        surface: Tensor,
        enters: Tensor,
    ) -> Tensor:
        """The held values beyond a switch that the field may test in several places.

        In `alone` only the value of the margin `surface` has changed. If the solution passes the
        switch anyway, that is the result, and the duplicates follow in turn.
        """
        field = self._field

        # A duplicate's margin is near zero too.
        margins = field.margins(near)
        roundings = mode.roundings[..., : self._layout.margin_count]
        reach = _NEAR * roundings + 4 * margins.gather(-1, surface).abs()
        is_same = enters & (margins.abs() <= reach) & (roundings > 0)
        if not is_any(is_same.sum(-1) > 1):
            return alone

        # It also changes in one proportion to the switch's own margin, along three random ways.
        noise = noise_like([*z, *z, *z])
        changes = []
        for way in split_states(noise, len(z)):
            moved = [x + 0.01 * (x.abs() + 0.01) * y for x, y in zip(z, way, strict=True)]
            changes.append(field.margins(field.evaluate(t, moved, mode.held)) - margins)
        ratios = torch.stack([x / x.gather(-1, surface) for x in changes])
        is_same = is_same & (ratios[0] > 0) & (ratios.std(0) <= _SAME_SURFACE * ratios[0])
        has_duplicates = is_same.sum(-1, keepdim=True) > 1
        if not is_any(has_duplicates):
            return alone

        together = self._crossed(near, is_same)
        _, rate_along = field.linearized(t, z, mode.held, surface)
        rate_alone = rate_along(field.evaluate(t, z, alone).slope)
        rate_together = rate_along(field.evaluate(t, z, together).slope)
        is_stopped = (rate_alone >= 0) | (rate_together > 0)
        return torch.where(has_duplicates & is_stopped, together, alone)
