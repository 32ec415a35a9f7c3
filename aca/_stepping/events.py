"""Events: calling the user's function, and finding where in a step it first crosses zero.

`Scan` evaluates the function at nine evenly spaced nodes of the step's interpolant. The polynomial
through those values shows where it may dip across zero between two nodes, and it is evaluated there
too. If the function changes too fast for those nodes, the step gets more, and the next step is
shorter. The scan gives a `Bracket` around the first crossing, which `narrow` shrinks to rounding.

Every tensor here has one entry per sample, and the function's components along a last axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from aca._errors import OptionError
from aca._field.field import Field, call_user
from aca._field.state import describe
from aca._options import Options
from aca._stepping.dense import Interpolant
from aca._torch.host import is_any, to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import (
    Number,
    Scalar,
    State,
    maximum,
    noise_like,
    pick,
    resolution,
    select,
    where,
)
from aca.solvers.transfer import upload

EventValues = Callable[[Tensor, State], Tensor]
"""The event function, given the fraction of the step in place of the time."""

_INTERVALS = 8  # between the nine nodes of a block
_FINE = 8  # points of the fine grid in each interval
_NODES = np.linspace(0, 1, _INTERVALS + 1)
_FINE_POWERS = np.vander(np.linspace(-1, 1, _INTERVALS * _FINE + 1), len(_NODES))
_TO_FINE_GRID = _FINE_POWERS @ np.linalg.inv(np.vander(2 * _NODES - 1))
"""From the values at the nodes to those of their polynomial on the fine grid."""

_MOST_BEND = 0.25  # a difference over the one of an order less; some ten nodes a period give this
_FAINT = 1e-4  # of a component's largest value; smaller ripples are taken for rounding
_STAIRS = 32  # roundings; with these beside it, the staircase of rounding does not look rough
_OFF_NODE = 0.618  # of the way from the first node to the second
_LONGER_LOOKS = (0.03, *(30.0**n for n in range(9)))  # along a tangent, in steps
_MOST_BLOCKS = 100
_MOST_STEPS = 1000  # that the event function may ask for. Beyond that, a step gets more nodes
_SMALL_STATE = 1024  # elements; a larger state is interpolated at one node at a time
_LEAST_PIECE = 256  # curves; fewer are not worth searching apart
_MOST_PIECES = 32  # each costs some kernels, and a wait for the device
_PATIENT_ROUNDS = 12  # after these, every other round bisects, which bounds the work for any event

FLAT_EVENT = (
    "event does not change where it fires, so that time has no gradient. Write it as a continuous "
    "function that crosses zero, such as z - level in place of a comparison."
)


class EventFunction:
    """The `event` option as the solver calls it: on flat states, and with its result checked.

    It returns the components along a last axis, which follows the batch axis if there is one.
    """

    shape: torch.Size
    """The shape of the function's first result."""
    directions: Tensor
    """`event_direction` for each component. Both of these are known after the first call."""

    def __init__(self, options: Options, field: Field) -> None:
        assert options.event is not None
        self._function = options.event
        self._field = field
        self._direction = options.event_direction
        batch_dims = 1 if options.per_sample else 0
        self._batch = field.layout.shapes[0][:batch_dims]

    def __call__(self, t: Scalar, z: State) -> Tensor:
        time = self._field.time(t)
        copies = self._field.layout.demote([x.clone() for x in z])
        return self.invoke(time, copies)

    def invoke(self, t: Tensor, z: State) -> Tensor:
        """The same for a time and members that the function may write into, in its own dtypes."""
        values = call_user("event", self._function, t, self._field.layout.nest(z))
        is_first_call = not hasattr(self, "shape")
        if is_first_call or getattr(values, "shape", None) != self.shape:
            self._check(values)
        return values.reshape(*self._batch, len(self.directions)).to(self.directions.dtype)

    def fires_at_start(self, values: Tensor) -> Tensor:
        """Which components fire where the solve begins. Those with a direction never do."""
        return (values == 0) & (self.directions == 0)

    def _check(self, values: object) -> None:
        """Check a result of a new shape. The first one sets `shape` and `directions`."""
        if not isinstance(values, Tensor) or 0 in values.shape[len(self._batch) :]:
            raise _not_real(describe(values))
        if not values.is_floating_point():
            raise _not_real(values.dtype)
        if values.shape[: len(self._batch)] != self._batch:
            raise OptionError(
                f"With per_sample, event must return shape [{self._batch[0]}] or "
                f"[{self._batch[0]}, K], but returned {list(values.shape)}."
            )
        count = values.shape[len(self._batch) :].numel()
        if hasattr(self, "shape"):
            if count == len(self.directions):  # such as [1] and then []
                return
            raise OptionError(
                f"event returned shape {list(self.shape)}, and later {list(values.shape)}."
            )
        dtype = torch.promote_types(values.dtype, torch.float32)
        directions = upload(self._direction, dtype, values.device).detach().reshape(-1)
        if len(directions) not in (1, count):
            raise OptionError(
                f"event_direction must be one value, or one for each of event's {count} "
                f"components, but has {len(directions)}."
            )
        self.shape = values.shape
        self.directions = directions.expand(count)


def _not_real(returned: object) -> OptionError:
    return OptionError(f"event must return a real floating tensor, but returned {returned}.")


# Scanning a step for its first crossing.


class NearZero(NamedTuple):
    """The components that have fired and may still be within rounding of zero.

    The sign of such a value means nothing, so its side is remembered here. Say that a ball's height
    was 1e-16 just before its zero and -2e-16 just after. Its `rounding` is then 3e-16, and its
    `band` some tens of times that. After the bounce its slope is positive, and so is its `side`.
    While it stays in the band, it fires again only by going below zero by more than its rounding.
    """

    band: Tensor
    """Within this distance of zero a component is near. -1 once it has left."""
    rounding: Tensor
    """By how much its value changed between the last time before its zero and the first after."""
    side: Tensor
    """1 or -1 for the side of zero on which it counts as being; 0 if that is not known."""
    is_undecided: Tensor
    """Whether its slope has yet to confirm or change that side."""

    @classmethod
    def none(cls, values: Tensor) -> NearZero:
        zeros = torch.zeros_like(values)
        return cls(band=zeros - 1, rounding=zeros, side=zeros, is_undecided=zeros != 0)


class Bracket(NamedTuple):
    """Two fractions of a step, between which the first crossing lies if one was found."""

    is_found: Tensor
    inside: Tensor
    """The fraction before the crossing."""
    outside: Tensor
    """The fraction at or past the crossing."""
    at_inside: Tensor
    """The event function's values at `inside`; likewise `at_outside`."""
    at_outside: Tensor
    side: Tensor
    """The side that each crossing component comes from; 0 for the others."""
    slack: Tensor
    """How far past zero a component must be to have crossed. It is 0 unless that is near zero."""
    near: NearZero
    """As of `inside`, or of the step's end if nothing was found."""

    def margins(self, values: Tensor) -> Tensor:
        """Positive for each component that has not crossed."""
        return torch.where(self.side == 0, torch.inf, values * self.side + self.slack)


def longest_step(h: Number, roughness: Number, elapsed: Number, span: Number) -> Number:
    """The limit on the step after one of length `h`, so that it resolves the event function.

    `roughness` is that step's `Scan.roughness`. The limit is never below a small share of the
    solve's `span`, or of the time `elapsed` if the span is infinite.
    """
    least = where(span < math.inf, span, elapsed) / _MOST_STEPS
    return maximum(h / maximum(roughness, 1e-10), least)


class Scan:
    """The event function's values along one step.

    `nodes` holds fractions of the step. It is shaped (nodes, *batch), with the batch shape, dtype
    and device of `like`. `values` is shaped (nodes, *batch, components).

    `rounding` is that of an earlier scan. It is measured if it is None.
    """

    def __init__(
        self, event: EventValues, interpolant: Interpolant, like: Tensor, rounding: Tensor | None
    ) -> None:
        self._event = event
        self._interpolant = interpolant
        self._like = like
        self._evaluate(blocks=1)
        self._added: list[tuple[Tensor, Tensor]] = []
        self.is_first = rounding is None
        """Whether the step follows the start or a reset."""
        self.rounding = self._measure_rounding() if rounding is None else rounding
        """By how much rounding the state changes each component. That is much in z - 1e9."""

    def at(self, theta: Tensor) -> Tensor:
        return self._event(theta, self._interpolant.at_one(theta))

    def add_node(self, theta: Tensor) -> None:
        """One more fraction for `bracket` to look at, between the evenly spaced ones."""
        self._added.append((theta, self.at(theta)))

    def _measure_rounding(self) -> Tensor:
        z = self._interpolant.z0
        rounded = [
            x - x * noise.abs().clamp(min=1) * torch.finfo(x.dtype).eps
            for x, noise in zip(z, noise_like(z), strict=True)
        ]
        change = self._event(self.nodes[0], rounded) - self.values[0]
        return change.abs().nan_to_num(0, 0)

    def _evaluate(self, blocks: int) -> None:
        """Set `nodes` and `values`, for a step that is cut into so many blocks of nine nodes."""
        event = self._event
        interpolant = self._interpolant
        like = self._like
        nodes = upload(np.linspace(0, 1, blocks * _INTERVALS + 1), like.dtype, like.device)
        batch_axes = [1] * like.dim()
        self.nodes = nodes.reshape(-1, *batch_axes).expand(-1, *like.shape)
        is_small = sum(x.numel() for x in interpolant.z0) <= _SMALL_STATE
        values = [event(self.nodes[0], interpolant.z0)]
        for block in self.nodes[1:-1].split(_INTERVALS if is_small else 1):
            states = zip(*(member.unbind() for member in interpolant.at(block)), strict=True)
            values += [event(theta, list(z)) for theta, z in zip(block, states, strict=True)]
        values.append(event(self.nodes[-1], interpolant.z1))
        self.values = torch.stack(values)

        # A period that fits the nodes hides from them, but not from a point between two of them.
        theta = _OFF_NODE * self.nodes[1]
        self._miss = (self.at(theta) - self.values[0].lerp(self.values[1], _OFF_NODE)).abs()
        self._bend = self.values.diff(n=2, dim=0).abs().amax(0)

    def _is_aliased(self) -> Tensor:
        """Whether a value between two nodes is farther from their line than the bend explains."""
        noise = _FAINT * self.values.abs().amax(0) + 2 * self.rounding
        return self._miss > 0.7 * self._bend + noise

    def roughness(self, largest: Tensor) -> Tensor:
        """For each sample, the step's length over the longest that nine nodes would resolve.

        `largest` is each component's size so far. A jump or a kink spoils only a few differences,
        and shorter steps would not help, so the largest ones are left out.
        """
        blocks = _blocks(self.values)
        second = blocks.diff(n=2).abs().sort(descending=True).values
        third = blocks.diff(n=3).abs().sort(descending=True).values
        noise = _FAINT * largest + _STAIRS * self.rounding + torch.finfo(blocks.dtype).tiny
        of_shape = third[..., 3] / (second[..., 0] + noise) / _MOST_BEND
        of_size = (second[..., 2] / (blocks.abs().amax(-1) + noise) / _MOST_BEND).sqrt()
        roughness = of_shape.maximum(of_size).maximum(4.0 * self._is_aliased())
        return len(blocks) * roughness.nan_to_num(0, 0).amax((0, -1))

    def resolve(self, largest: Tensor) -> None:
        """Take more nodes, if those so far may be missing a crossing."""
        blocks = 1
        while blocks < _MOST_BLOCKS:
            needs_more = self.may_cross() & (self.roughness(largest) > 2 * blocks)
            if not is_any(needs_more):
                break
            blocks = 3 * blocks + 2  # so that a period that fitted the old nodes does not fit these
            self._evaluate(blocks)

    def may_cross(self) -> Tensor:
        """A cheap test that is false for most steps. NaN counts as true."""
        values = self.values
        is_clear = (values * values[0].sign()).amin(0) > self._bend
        return ~(is_clear & ~self._is_aliased()).all(-1)

    def bracket(self, near: NearZero, directions: Tensor, reach: Tensor | None = None) -> Bracket:
        """The two nodes around each sample's first crossing in one of the wanted `directions`.

        `near` is as of the step's start. `reach` is how many steps ahead a slope may be followed;
        it is 0 in a step of length zero.
        """
        reach = self.nodes[-1] if reach is None else reach
        is_near, near = self._decide_sides(near, reach)
        nodes, values = self._with_dip()

        # A component near zero stays on its side until it leaves the band, or uses up its slack.
        deficit = (-values[0] * near.side).clamp(min=0)
        slack = deficit + 2 * near.rounding + torch.finfo(values.dtype).tiny
        stays = (values.abs() <= torch.maximum(near.band, slack)) & (values * near.side + slack > 0)
        is_near = is_near & ((~stays).cumsum(0) == 0)
        sides = torch.where(is_near, near.side, values.sign())
        sides = torch.where(directions * sides > 0, 0.0, sides)  # its next crossing does not count

        margins = values[1:] * sides[:-1]
        crosses = (sides[:-1] != 0) & torch.where(is_near[:-1], margins <= -slack, margins <= 0)
        del margins  # which is as large as the scan
        is_before = crosses.any(-1).cumsum(0) == 0
        first = is_before.sum(0)
        is_found = ~is_before[-1]
        inside = first.clamp(max=len(crosses) - 1)
        return Bracket(
            is_found=is_found,
            inside=pick(nodes, inside),
            outside=pick(nodes, inside + 1),
            at_inside=pick(values, inside),
            at_outside=pick(values, inside + 1),
            side=pick(sides[:-1] * crosses, inside),
            slack=torch.where(pick(is_near, inside), slack, 0.0),
            near=near._replace(band=torch.where(pick(is_near, first), near.band, -1.0)),
        )

    def _decide_sides(self, near: NearZero, reach: Tensor) -> tuple[Tensor, NearZero]:
        """Give each component that starts at zero the side that it is heading for.

        Returns a mask of the components that start near zero, and `near` with their sides.
        """
        start = self.values[0]
        was_near = start.abs() <= near.band
        is_zero = (start == 0) & ~was_near
        band = torch.where(was_near, near.band, 0.0)
        rounding = torch.where(was_near, near.rounding, 0.0)
        side = torch.where(was_near, near.side, 0.0)
        is_undecided = is_zero | (was_near & near.is_undecided)
        # The tangent, unlike the interpolant, cannot come back to zero. The shortest look is best,
        # but a slow component needs a longer one to move by more than its rounding.
        theta = self.nodes[0]
        shortest_look = torch.finfo(start.dtype).eps ** 0.5
        for fraction in (shortest_look, *_LONGER_LOOKS):
            if not is_any(is_undecided & (theta < reach)[..., None]):
                break
            theta = reach.clamp(max=fraction)
            change = self._event(theta, self._interpolant.along_tangent(theta)) - start
            shows = is_undecided & (change.abs() > 2 * rounding)
            side = torch.where(shows, change.sign(), side)
            is_undecided = is_undecided & ~shows
        # A component that shows no slope stays on its side. A later slope is a fall through zero.
        is_undecided = is_undecided & ((side == 0) | (reach == 0)[..., None])
        return was_near | is_zero, NearZero(band, rounding, side, is_undecided)

    def _with_dip(self) -> tuple[Tensor, Tensor]:
        """The nodes and their values, and more at each predicted dip up to the first real one."""
        nodes = self.nodes
        values = self.values
        position, side = _predicted_dips(nodes, values)
        dips = position < math.inf

        # Evaluate the dips from the earliest on, until one really reaches zero.
        while is_any(dips):
            theta = torch.where(dips, position, 1.0).amin((0, -1))
            value = self.at(theta)
            nodes, values = _inserted(nodes, values, theta, value)
            is_later = position > theta[..., None]
            is_real = (dips & ~is_later & (side * value <= 0)).any(0).any(-1, keepdim=True)
            dips = dips & is_later & ~is_real
        for theta, value in self._added:
            nodes, values = _inserted(nodes, values, theta, value)
        return nodes, values


def _blocks(values: Tensor) -> Tensor:
    """Runs of nine nodes, along a new last axis. Neighbours share a node."""
    inner = values[:-1].unflatten(0, (-1, _INTERVALS)).movedim(1, -1)
    return torch.cat([inner, values[_INTERVALS::_INTERVALS, ..., None]], -1)


def _inserted(nodes: Tensor, values: Tensor, theta: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes and their values, with the node `theta` and its `value` sorted in."""
    nodes, order = torch.cat([nodes, theta[None]]).sort(dim=0, stable=True)
    values = torch.cat([values, value[None]])
    return nodes, values.gather(0, order[..., None].expand_as(values))


# Predicting dips across zero between the nodes.
#
# A curve is the values of one component of one sample. Curves are the columns of a matrix here.


class _Dips(NamedTuple):
    """Where curves may dip across zero. The first axis lists the dips of each, in any order."""

    position: Tensor
    """The fraction of the step. It is infinite in a row that this curve does not need."""
    side: Tensor
    """The side of zero from which the curve comes."""

    def shortened(self) -> _Dips:
        """The same dips in as few rows as hold them."""
        most = int(to_host([(self.position < math.inf).sum(0).max()]).max())
        position, rows = self.position.topk(most, dim=0, largest=False)
        return _Dips(position, self.side.gather(0, rows))

    def padded(self, rows: int) -> _Dips:
        added = (0, 0, 0, rows - len(self.position))
        return _Dips(pad(self.position, added, value=math.inf), pad(self.side, added))


def _predicted_dips(nodes: Tensor, values: Tensor) -> _Dips:
    """The dips of a scan, shaped (dips, *batch, components).

    The fine grid takes a hundred times the memory of the values, and shows only a few dips. So many
    curves are searched a piece at a time, and only the dips of each piece are kept.
    """
    shared_nodes = nodes.reshape(len(nodes), -1)[:, :1]
    to_fine = upload(_TO_FINE_GRID, nodes.dtype, nodes.device)

    def search(curves: Tensor) -> _Dips:
        kinds = [_smooth_dips(curves, to_fine), _sharp_dips(curves, shared_nodes)]
        return _joined(kinds, dim=0).shortened()

    curves = values.flatten(1)
    width = max(_LEAST_PIECE, math.ceil(curves.shape[1] / _MOST_PIECES))
    pieces = [search(piece) for piece in curves.split(width, dim=1)]
    rows = max(len(piece.position) for piece in pieces)
    dips = _joined([piece.padded(rows) for piece in pieces], dim=1)
    return _Dips(*(x.reshape(rows, *values.shape[1:]) for x in dips))


def _joined(parts: list[_Dips], dim: int) -> _Dips:
    return _Dips(*(torch.cat(tensors, dim) for tensors in zip(*parts, strict=True)))


def _smooth_dips(curves: Tensor, to_fine: Tensor) -> _Dips:
    """Where the polynomial through each block turns back at zero, or beyond it."""
    fine = (_blocks(curves).to(to_fine.dtype) @ to_fine.t()).movedim(-1, 1)
    fine = torch.cat([fine[:, :-1].flatten(0, 1), fine[-1:, -1]])

    # Fit a parabola to each three neighbours, and take its vertex if that lies among them.
    fall = fine[:-2] - fine[2:]
    bend = fine.diff(n=2, dim=0)
    offset = fall / (2 * bend)
    vertex = fine[1:-1] - fall * offset / 4
    middle = torch.arange(1, len(fine) - 1, device=curves.device)
    side = curves[middle // _FINE].sign()
    is_dip = (offset.abs() <= 1) & (side * bend > 0) & (side * vertex <= 0)
    position = (middle[:, None] + offset) / (len(fine) - 1)
    return _Dips(torch.where(is_dip, position, math.inf), side)


def _sharp_dips(curves: Tensor, nodes: Tensor) -> _Dips:
    """Where a V, as in |z| - 0.02, would reach zero near a node."""
    sizes = curves.abs()
    before = sizes[:1] + (sizes[2:3] - sizes[1:2]).abs()
    after = sizes[-1:] + (sizes[-3:-2] - sizes[-2:-1]).abs()
    left = torch.cat([before, sizes[:-1]])
    right = torch.cat([sizes[1:], after])
    slope = left.maximum(right) - sizes
    offset = (left - right) / (2 * slope)
    position = nodes + offset / (len(sizes) - 1)
    is_inside = (position > 0) & (position < 1) & (offset.abs() > 1e-3)
    is_dip = (sizes <= left.minimum(right)) & (sizes <= slope * offset.abs()) & is_inside
    return _Dips(torch.where(is_dip, position, math.inf), curves.sign())


# Narrowing a bracket to a time, and differentiating that time.


def narrow(
    bracket: Bracket, event: EventValues, interpolant: Interpolant, t0: Tensor, t1: Tensor
) -> Bracket:
    """Narrow each bracket in the step from `t0` to `t1`, by regula falsi with the Illinois rule."""
    eps = max(torch.finfo(x.dtype).eps for x in interpolant.z0)
    least = resolution(torch.lerp(t0, t1, bracket.outside)) / abs(t1 - t0)
    inside = bracket.inside
    outside = bracket.outside
    at_inside = bracket.at_inside
    at_outside = bracket.at_outside
    # The least margin at each end: above zero inside, and at or below zero outside.
    above = bracket.margins(at_inside).amin(-1).to(inside.dtype)
    below = bracket.margins(at_outside).amin(-1).to(inside.dtype)
    # A component that starts at zero first moves away from it, so its secant is of no use.
    from_zero = ((bracket.slack > 0) & (bracket.side != 0)).any(-1)
    reach = torch.ones_like(inside)
    moved_inside = torch.zeros_like(bracket.is_found)
    moved_outside = moved_inside

    for rounds in count():
        width = outside - inside
        fine = torch.maximum(least / 2, eps / 2 * outside + eps**2)
        is_open = bracket.is_found & (width > 2 * fine)
        if not is_any(is_open):
            break

        # The next point lies at this share of the width: on the secant, or else in the middle.
        share = (above / (above - below)).nan_to_num(0.5)
        bisects = rounds > _PATIENT_ROUNDS and rounds % 2 == 0
        share = torch.where((from_zero & (inside == bracket.inside)) | bisects, 0.5, share)
        # Stay away from the ends. Rounding makes the function flat there, so go ever farther.
        clearance = (fine * reach / width).clamp(max=0.5)
        clamped = share.clamp(clearance, 1 - clearance)
        reach = torch.where(clamped == share, reach, 4 * reach)
        theta = torch.where(is_open, inside + clamped * width, inside)

        values = event(theta, interpolant.at_one(theta))
        margin = bracket.margins(values).amin(-1).to(inside.dtype)
        is_inside = is_open & (margin > 0)
        is_outside = is_open & ~(margin > 0)
        # The Illinois rule: when the same end moves twice in a row, halve the other's margin.
        above = torch.where(is_outside & moved_outside, above / 2, above)
        below = torch.where(is_inside & moved_inside, below / 2, below)
        point = [theta, margin, values]
        inside, above, at_inside = select(is_inside, point, [inside, above, at_inside])
        outside, below, at_outside = select(is_outside, point, [outside, below, at_outside])
        moved_inside = is_inside
        moved_outside = is_outside
    return bracket._replace(
        inside=inside, outside=outside, at_inside=at_inside, at_outside=at_outside
    )


def refuse_gradient(results: list[Tensor], reason: str) -> None:
    """Raise once these results are differentiated."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise OptionError(reason)

    if transforms_active():  # forward mode runs no hook
        raise OptionError(reason)
    for result in results:
        if result.grad_fn is not None:
            result.register_hook(refuse)
