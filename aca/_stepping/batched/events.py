"""Finding each sample's first event within its step, and noticing when events pile up."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._stepping.batched.clock import Verdict, failing
from aca._stepping.batched.failures import Failure
from aca._stepping.batched.step import EventHits
from aca._stepping.dense import Interpolant
from aca._stepping.events import (
    Bracket,
    EventFunction,
    NearZero,
    Scan,
    longest_step,
    narrow,
)
from aca._stepping.leaps import look_beside_leaps, refuse_touch
from aca._torch.graphs import derivative
from aca._torch.host import is_any
from aca.solvers.algebra import State, resolution, select

_NEAR = 32  # roundings; a component that stays this close to zero has not left it
_MOST_CHATTER = 20  # events in a row, each of a component that has not left zero since its last
_HASTY = 1000  # resolutions of time; a component that fires again this soon cannot be followed
_MARGIN_LEAP = 1000  # roundings; a switch's margin that changes more within one rounding has jumped
_LEAP = 0.1  # of the largest value so far; a change of this size within one rounding is a jump


class EventWatch:
    """The events of one solve. Each step calls `scan`, and then `locate` if that saw something."""

    def __init__(
        self, problem: BatchedProblem, function: EventFunction, differentiates: bool
    ) -> None:
        self._problem = problem
        self._function = function
        self._differentiates = differentiates
        self._own = slice(0, -problem.switch_margins or None)
        """The components that are the user's. The others are the margins of switches."""
        start = problem.timeline.start
        zeros = torch.zeros_like(start, dtype=torch.long)
        self.count = zeros
        """How many events each sample has had, with its switches."""
        self._own_count = zeros
        """The same without the switches."""
        self._chatter = zeros
        """How many events in a row were of a component that had not left zero."""
        self._is_at_start = torch.ones_like(start, dtype=torch.bool)
        self._near: NearZero | None = None
        minus_infinity = torch.full_like(start, -math.inf)[..., None]
        self._last_times = minus_infinity
        """When each component last fired."""
        self._largest = minus_infinity
        """The largest size that each component has had."""
        self._longest_step = torch.zeros_like(start)
        self._rounding: Tensor | None = None

    @property
    def has_ended(self) -> Tensor:
        """Which samples an event has ended."""
        options = self._problem.options
        most = 1 if options.on_event is None else options.max_events
        return self._own_count >= (math.inf if most is None else int(most))

    @torch.no_grad()
    def scan(
        self, t: Tensor, end: Tensor, interpolant: Interpolant, moved: Tensor, fallback: State
    ) -> Tensor:
        """Look along the steps that `moved`. Returns which of them `locate` must see.

        The steps go from the signed times `t` to `end`. The event function sees the other samples
        at their start, in the state `fallback`.
        """
        start = self._problem.timeline.start
        self._t = torch.where(moved, t, start)
        self._end = torch.where(moved, end, start)
        self._interpolant = interpolant.detached()
        self._moved = moved
        self._fallback = fallback
        self._longest_step = self._longest_step.maximum(self._end - self._t)

        self._scan = Scan(self._values, self._interpolant, t, self._rounding)
        self._rounding = self._scan.rounding
        values = self._scan.values
        self._largest = values.abs().amax(0).fmax(self._largest)
        first = values[0]
        last = values[-1]
        nearly_one = 1 - _NEAR * torch.finfo(last.dtype).eps ** 0.75
        self.approaches = (last < nearly_one * first).any(-1)
        """Whether a margin has shrunk in the step, so that a switch may yet come."""
        if self._near is None:
            self._near = NearZero.none(values[0])
        self._was_at_start = self._is_at_start
        self._is_at_start = self._is_at_start & ~moved
        return moved & (self._scan.may_cross() | (self._near.band >= 0).any(-1))

    def take_back_scan(self) -> None:
        """Some of the steps just scanned are rejected after all, and the scan will be repeated."""
        self._is_at_start = self._was_at_start

    def longest_step(self) -> Tensor:
        """For each sample, the longest next step that resolves the event function."""
        h = self._end - self._t
        roughness = self._scan.roughness(self._largest)
        elapsed = self._end - self._problem.timeline.start
        longest = longest_step(h, roughness, elapsed, self._problem.span())
        return torch.where(self._moved & (h > 0), longest, math.inf)

    def after_resets(self) -> None:
        """The state may now be of another size, and the margins of switches in other units."""
        self._rounding = None

    def release(self) -> None:
        """Let go of the step."""
        del self._scan, self._interpolant, self._fallback

    def locate(self, verdict: Verdict) -> tuple[Verdict, EventHits | None]:
        """Find each sample's first event in the scanned step. The hits are None if none has one.

        In the new verdict, a sample fails if its event function is NaN or its events pile up.
        """
        assert self._near is not None
        problem = self._problem
        timeline = problem.timeline
        with torch.no_grad():
            self._scan.resolve(self._largest)
        values = self._scan.values
        verdict = failing(verdict, values.isnan().any(0).any(-1), Failure.EVENT_NAN)
        accepted = verdict.is_accepted
        with torch.no_grad():
            # Bracket the first crossing between two nodes of the scan.
            h = self._end - self._t
            room = timeline.end - self._t
            reach = torch.where(h > 0, self._longest_step.minimum(room) / h, 0.0)
            true_t = timeline.direction * self._t
            true_end = timeline.direction * self._end
            touch = look_beside_leaps(self._scan, self._own, true_t, true_end)
            wide = self._scan.bracket(self._near, self._function.directions, reach)
            refuse_touch(touch, wide, true_t, true_end)
            self._near = NearZero(*select(accepted, list(wide.near), list(self._near)))

            # An event at the very start of the solve comes before any crossing.
            at_start = self._function.fires_at_start(values[0])
            at_start = at_start & (self._was_at_start & accepted)[..., None]
            starts = at_start.any(-1)
            wide = wide._replace(is_found=wide.is_found & accepted & ~starts)
            if not is_any(wide.is_found | starts):
                return verdict, None

            # Narrow the bracket, and see which components cross within it.
            bracket = narrow(wide, self._values, self._interpolant, self._t, self._end)
            crossed = (bracket.margins(bracket.at_outside) <= 0) & bracket.is_found[..., None]
            theta = torch.where(bracket.is_found, bracket.inside, 0.0)
            past = torch.where(bracket.is_found, bracket.outside, 0.0)
            fired = crossed | at_start
            fires = fired.any(-1)
            if problem.options.on_event is not None:
                # A component that jumps across zero is never near it, so go on from past the jump.
                leaps = crossed & self._leaps(bracket, wide)
                theta = torch.where(leaps.any(-1), past, theta)
                fired = self._one_switch(fired, leaps)
                verdict = failing(verdict, self._piles_up(theta, fired), Failure.PILE_UP)
                fires = fires & verdict.is_accepted
                fired = fired & verdict.is_accepted[..., None]
                self._note_near(bracket, fired & ~leaps & self._is_own(), crossed)

        number = self.count
        is_own = fired[..., self._own].any(-1)
        self.count = number + fires.long()
        self._own_count = self._own_count + is_own.long()
        resets = fires & ~self.has_ended

        rate = self._rate(theta, fired, resets)
        if problem.has_switches:
            is_flat = fires & ~is_own & (rate == 0)
            if is_any(is_flat):  # the margin may be leaving a plateau
                theta = torch.where(is_flat, past, theta)
                rate = self._rate(theta, fired, resets)
        rate = torch.where(fired.any(-1) & ~starts, rate, math.inf)
        hits = EventHits(
            fires=fires,
            theta=theta,
            past=past,
            fired=fired,
            rate=rate,
            number=number,
            resets=resets,
            is_switch=fires & ~is_own,
        )
        return verdict, hits

    def _is_own(self) -> Tensor:
        """The slice `_own`, as a mask of the components."""
        directions = self._function.directions
        index = torch.arange(len(directions), device=directions.device)
        return index < len(directions) - self._problem.switch_margins

    def _leaps(self, narrow: Bracket, wide: Bracket) -> Tensor:
        """Which components change by more than rounding within the narrowed bracket."""
        leap = (narrow.at_outside - narrow.at_inside).abs()
        width = wide.outside - wide.inside
        change = (wide.at_outside - wide.at_inside).abs()
        # A margin comes in units of its rounding. Its inputs, the time too, may add to that.
        share = torch.finfo(leap.dtype).eps * self._end.abs() / ((self._end - self._t) * width)
        of_field = self._problem.field.traits.eps * self._largest
        of_margin = _MARGIN_LEAP * (1 + of_field) + 8 * share[..., None] * change
        leaps = leap > torch.where(self._is_own(), _LEAP * self._largest, of_margin)
        if not is_any(leaps):
            return leaps
        share_of_change = torch.where(leaps, leap / change, 0.0).amax(-1).clamp(max=1)
        stair = width * share_of_change
        return leaps & ~self._is_rounding(narrow, leap, stair.to(width.dtype))

    def _is_rounding(self, narrow: Bracket, leap: Tensor, stair: Tensor) -> Tensor:
        """Which leaps are one of many, as where a large number is added and taken away again.

        At the mean slope, it would take the fraction `stair` of the step to change by as much.
        """
        theta = narrow.inside

        def change(values: Tensor) -> Tensor:
            return (values - narrow.at_inside).abs()

        inside = self._interpolant.at_one(theta)
        outside = self._interpolant.at_one(narrow.outside)
        behind = [a - 4 * (b - a) for a, b in zip(inside, outside, strict=True)]
        is_of_state = change(self._values(theta, behind)) > leap
        is_flat = change(self._scan.at(theta - stair / 4)) == 0
        repeats = change(self._scan.at(theta - 2 * stair)) > leap / 2
        return is_of_state | (is_flat & repeats)

    def _one_switch(self, fired: Tensor, leaps: Tensor) -> Tensor:
        """Select the user's components, or else the first margin, unless one has leapt.

        The other margins fire next, after steps of length zero, and get gradients of their own.
        """
        own = fired & self._is_own()
        margins = fired & ~own.any(-1, keepdim=True) & ~leaps.any(-1, keepdim=True)
        return own | (margins & (margins.cumsum(-1) == 1))

    def _values(self, theta: Tensor, z: State) -> Tensor:
        """The event function at the state `z` and the fraction `theta` of the step."""
        t = self._problem.timeline.direction * torch.lerp(self._t, self._end, theta)
        values = self._function(t, select(self._moved, z, self._fallback))
        return values if torch.is_grad_enabled() else values.detach()

    def _piles_up(self, theta: Tensor, fired: Tensor) -> Tensor:
        """Note these events. Returns which samples' events come too fast to be followed."""
        assert self._near is not None
        start = self._problem.timeline.start
        t = torch.lerp(self._t, self._end, theta)
        soon = _HASTY * resolution(torch.maximum(t.abs(), t - start))
        is_hasty = fired & (t[..., None] - self._last_times <= soon[..., None])
        has_stayed = fired & (self._near.band >= 0) & (self._last_times > -math.inf)
        if is_any(has_stayed):  # it may have left zero and come back between two nodes
            halfway = self._scan.at(theta / 2)
            has_stayed = has_stayed & (halfway.abs() <= self._near.band)
        chatter = (self._chatter + 1) * has_stayed.any(-1)
        self._chatter = torch.where(fired.any(-1), chatter, self._chatter)
        self._last_times = torch.where(fired, t[..., None], self._last_times)
        return is_hasty.any(-1) | (self._chatter >= _MOST_CHATTER)

    def _note_near(self, bracket: Bracket, fired: Tensor, crossed: Tensor) -> None:
        """Remember that the `fired` components are now within rounding of zero."""
        assert self._near is not None
        rounding = torch.where(crossed, bracket.at_outside - bracket.at_inside, 0.0).abs()
        band = torch.where(crossed, bracket.at_inside.abs(), 0.0) + _NEAR * rounding
        fresh = NearZero(band, rounding, side=bracket.side * crossed, is_undecided=fired)
        self._near = NearZero(*select(fired, list(fresh), list(self._near)))

    def _rate(self, theta: Tensor, fired: Tensor, resets: Tensor) -> Tensor:
        """`EventHits.rate`, at the fractions `theta`."""
        if not self._differentiates:
            return torch.full_like(theta, math.inf)
        return derivative(lambda x: deciding_value(self._scan.at(x), fired, resets), theta)


def deciding_value(values: Tensor, fired: Tensor, resets: Tensor) -> Tensor:
    """For each sample, the value whose zero gives the event's time its derivative.

    That is the first component that fired. At a reset any others are added, with weights that
    cannot cancel by design, so that the time moves with whatever moves one of them.
    `solution.are_moved` relies on that. `values` and `fired` have a last axis for the components.
    """
    rank = fired.cumsum(-1).to(values.dtype) - 1
    counts = fired & ((rank == 0) | resets[..., None])
    terms = torch.where(counts, values, 0.0) / (1 + math.pi * rank.clamp(min=0))
    return terms.sum(-1)
