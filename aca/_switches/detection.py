"""Which of a field's operations make it jump, and not just bend, and which signals it reads."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor

from aca._field.jumps import Comparison, Level
from aca._options import changed
from aca._problem.problem import Problem
from aca._signal import Signal
from aca._switches.holding import Site
from aca._switches.timed import Changes, Search
from aca._switches.tracing import Seen, Trace, Tracing
from aca._torch.host import is_any, to_host
from aca.solvers.algebra import Number, State, to_vector

MOST_SWITCHES = 1000
"""For one sample. Each that changes costs a step, and every step looks at them all."""

_MOST_SITES = 200
_MOST_TIMED = 5000  # elements, for one sample. Each round of the search looks at them all
_CALLS_PER_STOP = 7
_MOST_SEQUENCES = 16  # of two calls, in search of a memory
_TESTED_SITES = 32  # later ones are taken to be like the last that was tested in their line of code
_FINE = 4  # levels that are passed when the state changes by a tenth

MOST_TESTED = 4
"""The elements of one site that are tested. They are taken from different channels."""

_SECANT_STEPS = 8
_FAR = 0.1  # a distance along the line of `Tracing`
_SHRINKS = 0.3  # what is left of a square root's apparent jump at a hundredth of the distance


class Shape(IntEnum):
    """How the field behaves where a site changes. Among a site's elements, the largest counts."""

    UNKNOWN = 0
    """The branches do not differ here, or there is no such point nearby."""
    KINK = 1
    JUMP = 2
    UNDEFINED = 3
    """It jumps, and a branch gives NaN past the jump, so that branch cannot be held."""


@dataclass
class Findings:
    """The result of `detect`."""

    switches: dict[Site, Seen] = field(default_factory=dict)
    signals: dict[Signal, bool] = field(default_factory=dict)
    """As in `Tracer`."""
    obstacle: str | None = None
    """Why the switches cannot be held."""
    is_obstacle_fatal: bool = False
    """Whether even the value would be wrong without them."""
    timed: list[Site] = field(default_factory=list)
    """The switches in time alone that are not among `switches`, since `changes` has their times."""
    changes: Changes | None = None
    located_knots: int = 0
    """How many samples a signal passes at least, if it is read at another time than `t`."""

    @property
    def have_gradient_terms(self) -> bool:
        """False if the switches come at times that nothing learned can move."""
        return any(seen.is_learned for seen in self.switches.values())


class _Found(NamedTuple):
    """A site, as it was first seen."""

    seen: Seen
    path: dict[Site, Tensor]
    """The held values that make the field come to the site."""
    trace: Trace
    others: list[_Branch]


class _Branch(NamedTuple):
    """An evaluation in which a Python branch goes another way."""

    path: dict[Site, Tensor]
    """The held values that make it go that way."""
    trace: Trace


def detect(
    problem: Problem,
    slope: State,
    differentiates: bool,
    jumping: Container[Site] = (),
    locates_times: bool = True,
) -> Findings:
    """Find the switches and signals by trial evaluations. `slope` is from func's first call.

    `jumping` has sites at which the field is known to jump, whatever a test would say. Without
    `locates_times`, a switch in time alone is tested and listed as any other is.
    """
    tracing = Tracing(problem, slope)
    findings = Findings()
    first = _first_trace(tracing, differentiates)
    if first is None:
        return findings
    findings.signals.update(first.tracer.signals)
    if problem.options.switches is not None and not problem.options.switches:
        return findings

    candidates, traces = _explore(tracing, first, findings)
    if locates_times:
        _locate_in_time(problem, candidates, traces, differentiates, findings)
    if not first.is_detached:  # as a straight-through estimator is
        timed = set(findings.timed)
        others = {site: found for site, found in candidates.items() if site not in timed}
        _sort_out_kinks(problem, tracing, others, differentiates, jumping, findings)
    findings.located_knots = _count_located_knots(problem, tracing, findings)
    return findings


def _explore(
    tracing: Tracing, first: Trace, findings: Findings
) -> tuple[dict[Site, _Found], list[Trace]]:
    """The sites that have an effect, in every Python branch, and a trace of each branch."""
    known = {site: _Found(seen, {}, first, []) for site, seen in first.tracer.seen.items()}
    sites = list(known)
    traces = [first]
    candidates = {}
    for site in sites:  # the loop appends to this list
        if len(sites) > 2 * MOST_SWITCHES or _count_branches_in_time(traces[-1]) > _MOST_SITES:
            findings.obstacle = f"it has more than {_MOST_SITES} of them"
            findings.is_obstacle_fatal = known[site].seen.on_time  # steps could pass over a pulse
            findings.switches[site] = known[site].seen
            break
        found = known[site]
        found.others.extend(_other_branches(tracing, site, found))
        for branch in found.others:
            traces.append(branch.trace)
            findings.signals.update(branch.trace.tracer.signals)
            for new, seen in branch.trace.tracer.seen.items():
                if new not in known:
                    known[new] = _Found(seen, branch.path, branch.trace, [])
                    sites.append(new)
        if _has_effect(site, found):
            candidates[site] = found
    return candidates, traces


def _count_branches_in_time(trace: Trace) -> int:
    """Each takes an evaluation to explore, which has them all, so the work would be quadratic."""
    seen = trace.tracer.seen
    return sum(seen[site].on_time for site in frozenset().union(*trace.tracer.branches))


def _locate_in_time(
    problem: Problem,
    candidates: dict[Site, _Found],
    traces: list[Trace],
    differentiates: bool,
    findings: Findings,
) -> None:
    """Find the times of the indices and the switches that depend on time alone."""
    options = problem.options
    if problem.tolerance is None or math.isinf(problem.extent.end):
        return
    batch = problem.z0[0].shape[: int(options.per_sample)]
    most_elements = (_MOST_TIMED if problem.is_tight else MOST_SWITCHES) * batch.numel()
    # A number that a reset or a callback sets is no constant.
    has_constants = not changed(options, "on_event", "callback")
    if has_constants and candidates and options.on_jump is not None:
        has_constants = problem.has_pure_resets is not None and problem.has_pure_resets(problem)

    sites = []
    switches = []
    for site, found in candidates.items():
        if not has_constants or _sets_variable(found) or (differentiates and found.seen.is_learned):
            continue
        # Another branch may come to the same site with other constants.
        versions = [x.tracer.seen[site].timed for x in traces if site in x.tracer.seen]
        usable = [x for x in versions if x is not None and x.size <= most_elements]
        if len(usable) == len(versions):
            sites.append(site)
            switches += usable
    if problem.is_tight:  # else the user has asked for fewer steps than a table has rows
        indices = (x for trace in traces for x in trace.tracer.indices)
        switches += [x for x in indices if x.size <= most_elements]
    switches = list({x.formula: x for x in switches}.values())
    if not switches:
        return
    with suppress(Exception):  # `vmap` may refuse a line, or the samples may share a switch
        search = Search(problem, switches)
        findings.changes = search.changes(int(options.neval_max) // _CALLS_PER_STOP, MOST_SWITCHES)
    if findings.changes is not None:
        findings.timed = sites


def _sort_out_kinks(
    problem: Problem,
    tracing: Tracing,
    candidates: dict[Site, _Found],
    differentiates: bool,
    jumping: Container[Site],
    findings: Findings,
) -> None:
    """Add to the findings those candidates at which the field jumps."""
    batch_size = len(problem.z0[0]) if problem.options.per_sample else 1
    shapes: dict[Site, Shape] = {}
    for count, (site, found) in enumerate(candidates.items()):
        # Testing takes some twenty evaluations, so one layer of a large network stands for all.
        is_large = site.shape.numel() > MOST_SWITCHES * batch_size
        line = site._replace(repeat=0)
        may_skip_test = is_large or count >= _TESTED_SITES
        if line not in shapes or not may_skip_test:
            shapes[line] = _shape(tracing, site, found, is_large)
        shape = shapes[line]
        counts_as_kink = shape is Shape.KINK or (shape is Shape.UNKNOWN and is_large)
        if counts_as_kink and site not in jumping:
            continue
        findings.switches[site] = found.seen
        if not findings.is_obstacle_fatal:
            findings.obstacle = _why_not_held(site, shape, found) or findings.obstacle
            findings.is_obstacle_fatal = _is_remembered(tracing, found, candidates.values())
        if not differentiates and _is_fine(tracing, site, found):
            findings.obstacle = "it is a fine quantisation, which the steps average out"
        if len(findings.switches) > _MOST_SITES:
            findings.obstacle = f"it has more than {_MOST_SITES} of them"
            break

    size = sum(site.shape.numel() for site in findings.switches) // batch_size
    if size > MOST_SWITCHES:
        findings.obstacle = (
            f"it has {size:,} of them, and at most {MOST_SWITCHES:,} can be followed (if they are "
            "those of a batch, pass per_sample=True)"
        )


def _count_located_knots(problem: Problem, tracing: Tracing, findings: Findings) -> int:
    sites = [site for site, x in findings.switches.items() if x.of_signal and not x.on_state]
    if not sites:
        return 0
    with suppress(Exception):  # func may refuse the end, or read other signals there
        first = tracing.at_time(problem.extent.start).tracer.seen
        last = tracing.at_time(problem.extent.end).tracer.seen
        # A signal's held value is the number of its knots that lie behind.
        passed = [abs(to_host([last[x].held - first[x].held])) for x in sites]
        return max(int(counts.min()) for counts in passed)
    return 0


def _first_trace(tracing: Tracing, differentiates: bool) -> Trace | None:
    with suppress(Exception):  # func may refuse a point that the solve would never reach
        return tracing.at(0.0, {})
    tracing.move_to_start()
    with nullcontext() if differentiates else suppress(Exception):  # or refuse to run with grad
        return tracing.at(0.0, {})
    return None


def _other_branches(tracing: Tracing, site: Site, found: _Found) -> list[_Branch]:
    """The evaluations that take a Python branch on this site the other way, unless that raises."""
    if not any(site in sites for sites in found.trace.tracer.branches):
        return []
    operation = found.seen.operation
    held = found.seen.held
    fired = torch.eye(operation.sides, dtype=torch.bool, device=held.device)
    choices = [operation.crossed(held, side.expand(*held.shape, -1)) for side in fired]
    if isinstance(operation, Comparison) and held.numel() > 1:  # for `any` and `all`
        choices = [torch.zeros_like(held), torch.ones_like(held)]
    branches = []
    for choice in choices:
        with suppress(Exception):
            path = {**found.path, site: choice}
            branches.append(_Branch(path, tracing.at(0.0, path)))
    return branches


def _has_effect(site: Site, found: _Found) -> bool:
    """False for a comparison that only guards an error, or decides what is logged."""
    trace = found.trace
    others = found.others
    if site in trace.sites:
        return True
    if any(site in sites and len(sites) > 1 for sites in trace.tracer.branches):
        return bool(others)  # the other sites in the condition may hide its effect
    if any(other.trace.formula != trace.formula for other in others):
        return True
    return any(other.trace.tracer.seen.keys() != trace.tracer.seen.keys() for other in others)


def _shape(tracing: Tracing, site: Site, found: _Found, is_large: bool) -> Shape:
    if found.seen.of_signal:  # whose knots all need a step
        return Shape.JUMP
    with suppress(Exception):  # the search may leave the field's domain, or the site's branch
        test = SiteTest(tracing, site, found.seen, found.path)
        shape = test.shape(tested=1 if is_large else MOST_TESTED)
        # The search may end anywhere on a plateau, and not at its edge.
        is_doubtful = found.seen.is_clamped and not is_large and shape is Shape.KINK
        return Shape.UNKNOWN if is_doubtful else shape
    return Shape.UNKNOWN


def _why_not_held(site: Site, shape: Shape, found: _Found) -> str | None:
    if _sets_variable(found):
        return f"a branch of {site} sets a variable (keep that in the state, and use on_event)"
    if shape is Shape.UNDEFINED:
        return f"a branch of {site} gives NaN past it (clamp its argument)"
    if found.seen.is_selected:
        return f"{site} works on elements that a mask has selected (use torch.where on all of them)"
    return None


def _sets_variable(found: _Found) -> bool:
    """A trial stage would set it too, although the solution may never come there."""
    return any(other.trace.flags != found.trace.flags for other in found.others)


def _is_remembered(tracing: Tracing, found: _Found, candidates: Iterable[_Found]) -> bool:
    """Whether a later call's slope depends on the branch taken here, as a relay's does.

    A cache that is kept for each branch also sets a variable, but changes no slope.
    """
    setting = [other for other in found.others if other.trace.flags != found.trace.flags]
    paths = [{}, *(other.path for x in candidates for other in x.others)]
    with suppress(Exception):
        for other, path in islice(product(setting, paths), _MOST_SEQUENCES):
            slopes = (tracing.slope_after(earlier, path) for earlier in (found.path, other.path))
            if is_any(torch.sub(*map(to_vector, slopes)).abs() > 0):
                return True
    return False


def _is_fine(tracing: Tracing, site: Site, found: _Found) -> bool:
    """Whether the site quantises the state so finely that a small change passes many levels."""
    if found.seen.on_state and isinstance(found.seen.operation, Level):
        with suppress(Exception):
            later = tracing.at(1.0, found.path).tracer.seen[site]
            return is_any((later.held - found.seen.held).abs() > _FINE)
    return False


# Telling a jump from a kink.
#
# A leaky ReLU may be written with `where`, and the field is then continuous. So find a point where
# one element's margin is zero, and compare the field's limits from both sides of it.


class SiteTest:
    """Finds the `Shape` of one site. `path` has the held values that make the field come to it.

    A position `s` or `root` is one on the line of `Tracing`. An `element` is the index of one of
    the site's margins, as a tensor of shape (1,).
    """

    def __init__(
        self, tracing: Tracing, site: Site, seen: Seen, path: Mapping[Site, Tensor]
    ) -> None:
        self._tracing = tracing
        self._site = site
        self._seen = seen
        self._path = path
        self._near = max(1e-5, 300 * torch.finfo(seen.operation.magnitude().dtype).eps)

    def shape(self, tested: int) -> Shape:
        """Test the margin that is nearest to its zero, in each of `tested` channels."""
        seen = self._seen
        here = seen.operation.margins(seen.held).detach().flatten()
        ahead = self._margins(_FAR)
        distance = (here / (here - ahead)).abs().nan_to_num(math.inf)
        distance = distance.masked_fill(here == 0, math.inf)
        number = torch.arange(len(here), device=here.device) // seen.operation.sides
        shapes = []
        for channel in range(min(tested, seen.held.numel())):
            in_channel = distance.masked_fill(number % tested != channel, math.inf)
            element = in_channel.argmin(0, keepdim=True)
            root = self._root(element, here, ahead)
            shape = Shape.UNKNOWN if root is None else self._shape_at(root, element)
            if shape >= Shape.JUMP:
                return shape
            shapes.append(shape)
        if min(shapes) is Shape.UNKNOWN and len(shapes) == seen.held.numel():
            return Shape.UNKNOWN
        if Shape.KINK in shapes:
            return Shape.KINK
        # A site that matters elsewhere but never at its own zero, as sign(x) does where |x| > 1, is
        # a kink.
        all_fired = torch.ones(len(here), dtype=torch.bool, device=here.device)
        matters = is_any(self._effect(0.0, all_fired) > 0)
        return Shape.KINK if matters else Shape.UNKNOWN

    def _shape_at(self, root: Tensor, element: Tensor) -> Shape:
        margin_count = self._seen.held.numel() * self._seen.operation.sides
        fired = torch.arange(margin_count, device=root.device) == element
        distance = self._beyond_rounding(root, element)
        near = self._jump(root, distance)
        if is_any(near > 0) and is_any(near > _SHRINKS * self._jump(root, 100 * distance)):
            sides = torch.stack([self._effect(root + s, fired) for s in (-distance, distance)])
            return Shape.UNDEFINED if is_any(sides.isnan()) else Shape.JUMP
        return Shape.UNKNOWN if is_any(self._effect(root + _FAR, fired) == 0) else Shape.KINK

    def _beyond_rounding(self, root: Tensor, element: Tensor) -> float:
        """A distance at which the margin has both its signs. In c + 273.15, rounding hides less."""
        distance = self._near
        while distance < _FAR:
            before = self._margins(root - distance).gather(0, element)
            after = self._margins(root + distance).gather(0, element)
            if not is_any(before.sign() * after.sign() >= 0):
                return distance
            distance *= 10
        return self._near  # it stays at zero on one side

    def _jump(self, root: Tensor, distance: float) -> Tensor:
        """How far the lines through two points on either side miss each other, beyond rounding."""
        a, b, c, d = (self._slope(root + k * distance, self._path) for k in (-3, -1, 1, 3))
        miss = (c - b - (b - a + d - c) / 2).abs().nan_to_num(0)
        rounding = 16 * self._tracing.eps * c.abs().nan_to_num(0).max()
        smooth_change = ((b - a).abs() + (d - c).abs()).nan_to_num(0)
        excess = miss - rounding - 0.3 * smooth_change
        return excess.max().clamp(min=0)

    def _effect(self, s: Number, fired: Tensor) -> Tensor:
        """The most that the slope changes if these margins fire. NaN if a branch is undefined."""
        operation = self._seen.operation
        held = self._seen.held
        other = operation.crossed(held, fired.view(*held.shape, operation.sides))
        a = self._slope(s, {**self._path, self._site: held})
        b = self._slope(s, {**self._path, self._site: other})
        return (a - b).abs().masked_fill(a.isnan() & b.isnan(), 0).max()

    def _slope(self, s: Number, forced: Mapping[Site, Tensor]) -> Tensor:
        return to_vector(self._tracing.at(s, forced).slope)

    def _margins(self, s: Number) -> Tensor:
        forced = {**self._path, self._site: self._seen.held}
        found = self._tracing.at(s, forced).tracer.seen[self._site]
        return found.operation.margins(found.held).detach().flatten()

    def _root(self, element: Tensor, here: Tensor, ahead: Tensor) -> Tensor | None:
        """The zero of one margin, by the secant method, from the margins at 0 and at `_FAR`."""
        g0 = here.gather(0, element)[0]
        g1 = ahead.gather(0, element)[0]
        s0 = torch.zeros_like(g0)
        s1 = torch.full_like(g0, _FAR)
        for _ in range(_SECANT_STEPS):
            step = torch.where(g1 == 0, 0.0, g1 * (s1 - s0) / (g0 - g1))
            if is_any(~step.isfinite()):
                return None
            if not is_any(step.abs() > 0.3 * self._near * (1 + s1.abs())):
                return s1 + step
            s0 = s1
            g0 = g1
            s1 = s1 + step
            g1 = self._margins(s1).gather(0, element)[0]
        return None
