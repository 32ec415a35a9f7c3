"""Which of a field's operations make it jump, and which signals it reads."""

from __future__ import annotations

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._field.jumps_operations import Comparison, Level
from aca._problem.problem import Problem
from aca._problem.timelines import ScalarTimeline
from aca._signal import Signal
from aca._switches.detection_continuity import MOST_TESTED, Shape, SiteTest
from aca._switches.holding import Site
from aca._switches.tracing import Seen, Trace, Tracing
from aca._torch.host import is_any, to_host
from aca.solvers.algebra_combine import State

MOST_SWITCHES = 1000
"""For one sample. Each that changes costs a step, and every step looks at them all."""

_MOST_SITES = 200
_TESTED_SITES = 32  # later ones are taken to be like the last that was tested in their line of code
_FINE = 4  # levels that are passed when the state changes by a tenth


@dataclass
class Findings:
    switches: dict[Site, Seen] = field(default_factory=dict)
    signals: dict[Signal, bool] = field(default_factory=dict)
    """As in `Tracer`."""
    obstacle: str | None = None
    """Why the switches cannot be held."""
    located_knots: int = 0
    """How many samples a signal passes at least, if it is read at another time than `t`."""

    @property
    def have_gradient_terms(self) -> bool:
        """False if the switches come at times that nothing learned can move."""
        return any(seen.is_learned for seen in self.switches.values())


class _Found(NamedTuple):
    seen: Seen
    path: dict[Site, Tensor]
    """The held values that make the field come to the site."""
    trace: Trace


def detect(problem: Problem, slope: State, differentiates: bool) -> Findings:
    """Trial evaluations show this. `slope` is the result of the field's first call."""
    tracing, findings = Tracing(problem, slope), Findings()
    if (first := _first_trace(tracing, differentiates)) is None:
        return findings
    findings.signals.update(first.tracer.signals)
    if problem.options.switches is not None and not problem.options.switches:
        return findings
    if first.is_detached:  # as a straight-through estimator is
        return findings
    batch_size = len(problem.z0[0]) if problem.options.per_sample else 1
    queue = {site: _Found(seen, {}, first) for site, seen in first.tracer.seen.items()}
    sites, shapes = list(queue), dict[Site, Shape]()
    for count, site in enumerate(sites):  # the loop appends to this list
        found = queue[site]
        others = _other_branches(tracing, site, found)
        for path, trace in others:
            findings.signals.update(trace.tracer.signals)
            for new, seen in trace.tracer.seen.items():
                if new not in queue:
                    queue[new] = _Found(seen, path, trace)
                    sites.append(new)
        if not _has_effect(site, found, others):
            continue
        # Testing takes some twenty evaluations, so one layer of a large network stands for all.
        is_large, line = site.shape.numel() > MOST_SWITCHES * batch_size, site._replace(repeat=0)
        if line not in shapes or not (is_large or count >= _TESTED_SITES):
            shapes[line] = _shape(tracing, site, found, is_large)
        if shapes[line] is not Shape.KINK and (shapes[line] is not Shape.UNKNOWN or not is_large):
            findings.switches[site] = found.seen
            findings.obstacle = findings.obstacle or _why_not_held(
                site, shapes[line], found, others
            )
            if not differentiates and _is_fine(tracing, site, found):
                findings.obstacle = "it is a fine quantisation, which the steps average out"
        if len(findings.switches) > _MOST_SITES or len(sites) > 2 * MOST_SWITCHES:
            findings.obstacle = f"it has more than {_MOST_SITES} of them"
            break
    if (size := sum(x.shape.numel() for x in findings.switches) // batch_size) > MOST_SWITCHES:
        findings.obstacle = (
            f"it has {size:,} of them, and at most {MOST_SWITCHES:,} can be followed (if they are "
            "those of a batch, pass per_sample=True)"
        )
    if not findings.have_gradient_terms and _are_declared(problem, tracing, findings):
        findings.switches = {}
    findings.located_knots = _count_located_knots(problem, tracing, findings)
    return findings


def _count_located_knots(problem: Problem, tracing: Tracing, findings: Findings) -> int:
    sites = [site for site, x in findings.switches.items() if x.of_signal and not x.on_state]
    if not sites:
        return 0
    with suppress(Exception):  # func may refuse the end, or read other signals there
        first, last = (tracing.at_time(t).tracer.seen for t in problem.extent[:2])
        return max(int(abs(to_host([last[x].held - first[x].held])).min()) for x in sites)
    return 0


def _first_trace(tracing: Tracing, differentiates: bool) -> Trace | None:
    with suppress(Exception):  # func may refuse a point that the solve would never reach
        return tracing.at(0.0, {})
    tracing.move_to_start()
    with nullcontext() if differentiates else suppress(Exception):  # or refuse to run with grad
        return tracing.at(0.0, {})
    return None


def _other_branches(
    tracing: Tracing, site: Site, found: _Found
) -> list[tuple[dict[Site, Tensor], Trace]]:
    """The evaluations that take a Python branch on this site the other way, unless that raises."""
    if not any(site in sites for sites in found.trace.tracer.branches):
        return []
    operation, held, traces = found.seen.operation, found.seen.held, []
    fired = torch.eye(operation.sides, dtype=torch.bool, device=held.device)
    choices = [operation.crossed(held, side.expand(*held.shape, -1)) for side in fired]
    if isinstance(operation, Comparison) and held.numel() > 1:  # for `any` and `all`
        choices = [torch.zeros_like(held), torch.ones_like(held)]
    for choice in choices:
        with suppress(Exception):
            path = {**found.path, site: choice}
            traces.append((path, tracing.at(0.0, path)))
    return traces


def _has_effect(site: Site, found: _Found, others: list[tuple[Any, Trace]]) -> bool:
    """False for a comparison that only guards an error, or decides what is logged."""
    trace = found.trace
    if site in trace.sites:
        return True
    if any(site in sites and len(sites) > 1 for sites in trace.tracer.branches):
        return bool(others)  # the other sites in the condition may hide its effect
    return any(
        other.formula != trace.formula or other.tracer.seen.keys() != trace.tracer.seen.keys()
        for _, other in others
    )


def _shape(tracing: Tracing, site: Site, found: _Found, is_large: bool) -> Shape:
    if found.seen.of_signal:  # whose knots all need a step
        return Shape.JUMP
    with suppress(Exception):  # the search may leave the field's domain, or the site's branch
        shape = SiteTest(tracing, site, found.seen, found.path).shape(
            1 if is_large else MOST_TESTED
        )
        # The search may end anywhere on a plateau, and not at its edge.
        is_doubtful = found.seen.is_clamped and not is_large and shape is Shape.KINK
        return Shape.UNKNOWN if is_doubtful else shape
    return Shape.UNKNOWN


def _why_not_held(
    site: Site, shape: Shape, found: _Found, others: list[tuple[Any, Trace]]
) -> str | None:
    if shape is Shape.UNDEFINED:
        return f"a branch of {site} gives NaN past it (clamp its argument)"
    if found.seen.is_selected:
        return f"{site} works on elements that a mask has selected (use torch.where on all of them)"
    if any(other.flags != found.trace.flags for _, other in others):
        return f"a branch of {site} sets a variable (keep that in the state, and use on_event)"
    return None


def _is_fine(tracing: Tracing, site: Site, found: _Found) -> bool:
    if found.seen.on_state and isinstance(found.seen.operation, Level):
        with suppress(Exception):
            later = tracing.at(1.0, found.path).tracer.seen[site]
            return is_any((later.held - found.seen.held).abs() > _FINE)
    return False


def _are_declared(problem: Problem, tracing: Tracing, findings: Findings) -> bool:
    """Whether no switch changes between one time of `jump_t` and the next."""
    timeline = problem.timeline
    if not (findings.switches and isinstance(timeline, ScalarTimeline) and timeline.jumps):
        return False
    ends = sorted({timeline.start, timeline.end, *timeline.jumps})
    with suppress(Exception):
        return all(math.isfinite(b - a) and _is_steady(tracing, a, b) for a, b in pairwise(ends))
    return False


def _is_steady(tracing: Tracing, start: float, end: float) -> bool:
    first, *later = (
        tracing.at_time(start + share * (end - start)).tracer.seen
        for share in (1e-4, 0.5, 1 - 1e-4)
    )
    return all(
        seen.keys() == first.keys() and all(torch.equal(seen[x].held, first[x].held) for x in seen)
        for seen in later
    )
