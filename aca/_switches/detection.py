"""Which of a field's operations make it jump, and which signals it reads."""

from __future__ import annotations

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._jumps.operations import Comparison
from aca._problem.problem import Problem
from aca._problem.scalar_timeline import ScalarTimeline
from aca._signal import Signal
from aca._switches.continuity import Shape, shape_at
from aca._switches.holding import Site
from aca._switches.tracing import Seen, Trace, Tracing
from aca.solvers.combine import State

MOST_SWITCHES = 1000
"""For one sample. Each that changes costs a step, and every step looks at them all."""

_MOST_SITES = 200
_MOST_TESTED = 32  # small sites beyond these are taken to jump, which costs only time
_FEW = 64  # elements; a larger site is taken for a layer of a network, unless it is seen to jump


@dataclass
class Findings:
    switches: dict[Site, Seen] = field(default_factory=dict)
    signals: dict[Signal, bool] = field(default_factory=dict)
    """As in `Tracer`."""
    obstacle: str | None = None
    """Why the switches cannot be held."""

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
        # The layers of a network share their line of code, and one of them stands for all.
        is_small, line = site.shape.numel() <= _FEW * batch_size, site._replace(repeat=0)
        if found.seen.of_signal or (is_small and count >= _MOST_TESTED):
            shapes[line] = Shape.JUMP
        elif is_small or line not in shapes:
            shapes[line] = _shape(tracing, site, found)
        shape = shapes[line]
        if shape is Shape.UNDEFINED:
            findings.obstacle = f"a branch of {site} gives NaN past it (clamp its argument)"
        if shape is not Shape.KINK and (shape is not Shape.UNKNOWN or is_small):
            findings.switches[site] = found.seen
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
    return findings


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


def _shape(tracing: Tracing, site: Site, found: _Found) -> Shape:
    with suppress(Exception):  # the search may leave the field's domain, or the site's branch
        return shape_at(tracing, site, found.seen, found.path, found.trace.slope)
    return Shape.UNKNOWN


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
