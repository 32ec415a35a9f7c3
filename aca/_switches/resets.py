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
from aca.solvers.algebra import Mask, State, noise_like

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
    def __init__(self, field: HeldField, problem: Problem) -> None:
        self._field, self._layout = field, field.layout
        tolerance = problem.tolerance
        self._eps = problem.field.traits.eps
        self._rtol = problem.rtol or RTOL
        atol = [float(to_host([x.min()]).min()) for x in tolerance.atol] if tolerance else []
        self._least = min(max(min(atol, default=0.0), 1e-22), 1e-9) / _NEAR
        span = abs(problem.extent.end - problem.extent.start)
        self._duration = span if math.isfinite(span) else 1.0

    @torch.no_grad()
    def first_mode(self, t: Tensor, z: State) -> Mode:
        layout = self._layout
        zeros = t.new_zeros(*layout.batch, layout.size)
        offsets = t.new_zeros(*layout.batch, layout.event_count)
        mode = Mode(zeros, zeros, zeros > 0, (zeros[..., :1] - 1).long(), offsets, offsets)
        found = self._field.evaluate(t, z, zeros, lambda _, x, held: x.natural().to(held))
        return self.settled(t, z, mode._replace(held=found.held, other=found.held))

    @torch.no_grad()
    def after_switch(self, t: Tensor, z: State, mode: Mode, fired: Tensor) -> Mode:
        """`fired` marks at most one margin of each sample. It marks none if one has leapt."""
        count, field, slid = self._layout.margin_count, self._field, mode.slides
        of_near, of_far, near_lets_go, far_lets_go, _ = fired.split([count, count, 1, 1, 1], -1)
        near = field.evaluate(t, z, mode.held)
        held = self._crossed(near, of_near)
        other = torch.where(mode.held == mode.other, held, mode.other)
        if is_any(of_far):
            other = self._crossed(field.evaluate(t, z, mode.other)._replace(held=other), of_far)
        is_fresh = (
            (held != mode.held)
            | (other != mode.other)
            | (mode.group & (near_lets_go | far_lets_go))
        )
        held, other = torch.where(far_lets_go, other, held), torch.where(near_lets_go, held, other)
        goes_on = slid & ~near_lets_go & ~far_lets_go

        # A sample that was not sliding may begin to. Let `settled` try that.
        crosses, surface = of_near.any(-1, keepdim=True), of_near.long().argmax(-1, keepdim=True)
        enters = crosses & ~slid
        if is_any(enters):
            beyond = self._with_duplicates(t, z, mode, near, held, surface, enters)
            held, other = torch.where(enters, mode.held, held), torch.where(enters, beyond, other)
        following = Mode(
            held,
            other,
            torch.where(enters, held != other, mode.group & goes_on),
            torch.where(enters, surface, torch.where(goes_on, mode.surface, -1)),
            mode.offsets.masked_fill(fired, 0),
            mode.roundings,
        )
        following = self.settled(t, z, following, is_fresh, enters)
        if is_any(is_second := crosses & slid & following.slides):
            rate_along = field.linearized(t, z, mode.held, surface)[1]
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
        turn. `is_fresh` marks the held values that have just changed, and must stay.
        """
        layout, field, count = self._layout, self._field, self._layout.margin_count
        if is_any(mode.slides):
            margin = field.margins(field.evaluate(t, z, mode.held)).gather(
                -1, mode.surface.clamp(min=0)
            )
            stays = mode.slides & ((margin.abs() < mode.most_drift / 2) | enters)
            mode = mode._replace(group=mode.group & stays, surface=mode.surface.where(stays, -1))
        slack = (mode.offsets + _PLAINLY * mode.roundings)[..., :count]

        def settle(site: Site, operation: Operation, held: Tensor) -> Tensor:
            is_past = (operation.margins(held) + layout.margins_of(site, slack) < 0).any(-1)
            is_wrong = is_past & ~layout.part(site, mode.group | is_fresh)
            return torch.where(is_wrong, operation.natural().to(held), held)

        near = field.evaluate(t, z, mode.held, settle)
        if not is_any(mode.slides):
            return self._watching(mode._replace(held=near.held, other=near.held), near, None)
        other = field.evaluate(t, z, mode.other.where(mode.slides, near.held), settle).held
        sides = field.sides(t, z, mode._replace(held=near.held, other=other))
        slides = mode.slides & sides.attract
        passes = mode.slides & (sides.far_rate <= 0) & ((sides.near_rate < 0) | enters)
        held = torch.where(passes, other, near.held)
        group, surface = mode.group & slides, mode.surface.where(slides, -1)
        mode = Mode(held, other.where(slides, held), group, surface, mode.offsets, mode.roundings)
        if is_any(passes):
            near = field.evaluate(t, z, held)
        return self._watching(mode, near, sides if is_any(slides) else None)

    def _watching(self, mode: Mode, near: Evaluation, sides: Sides | None) -> Mode:
        """The mode with offsets that make every watched margin positive."""
        layout = self._layout
        slides = mode.slides
        margins = self._field.margins(near)
        noise = self._noise(near)
        is_free = ~layout.for_margins(mode.group)
        if sides is None:
            unused = (0, layout.event_count - layout.margin_count)
            margins, noise, is_watched = (
                torch.nn.functional.pad(x, unused) for x in (margins, noise, is_free)
            )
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
        # Keep an offset that will do, so that switches that came together stay together.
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
        by_value = self._layout.joined(parts, torch.zeros_like(evaluation.held), of_margins=False)
        return self._layout.for_margins(by_value)

    def _crossed(self, evaluation: Evaluation, fired: Tensor) -> Tensor:
        layout, held = self._layout, evaluation.held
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

        `alone` has only the one changed. If the solution passes anyway, the others follow in turn.
        """
        field, count = self._field, self._layout.margin_count
        margins, roundings = field.margins(near), mode.roundings[..., :count]
        reach = _NEAR * roundings + 4 * margins.gather(-1, surface).abs()
        is_same = enters & (margins.abs() <= reach) & (roundings > 0)
        if not is_any(is_same.sum(-1) > 1):
            return alone
        noise, changes = noise_like([*z, *z, *z]), []
        for i in range(0, len(noise), len(z)):
            moved = [x + 0.01 * (x.abs() + 0.01) * y for x, y in zip(z, noise[i:], strict=False)]
            changes.append(field.margins(field.evaluate(t, moved, mode.held)) - margins)
        ratios = torch.stack([x / x.gather(-1, surface) for x in changes])
        is_same = is_same & (ratios[0] > 0) & (ratios.std(0) <= _SAME_SURFACE * ratios[0])
        if not is_any(has_duplicates := is_same.sum(-1, keepdim=True) > 1):
            return alone
        together = self._crossed(near, is_same)
        rate_along = field.linearized(t, z, mode.held, surface)[1]
        rates = [rate_along(field.evaluate(t, z, held).slope) for held in (alone, together)]
        return torch.where(has_duplicates & ((rates[0] >= 0) | (rates[1] > 0)), together, alone)
