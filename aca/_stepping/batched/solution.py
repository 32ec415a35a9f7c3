"""From the results of the batched loop to a `Solution`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from aca._errors import ReplayError, SolveError
from aca._problem.problem import BatchedProblem
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched.loop import BatchedLoop
from aca._stepping.batched.results import Collector, Results, is_batch
from aca._stepping.dense import DenseOutput, Evaluator, Readings, never
from aca._stepping.events import refuse_gradient
from aca._torch.autograd import AccumulateGrad, hooks_muted
from aca._torch.graphs import nodes_since
from aca._torch.host import is_any
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, named_rows, noise_like, select, spread


def assemble(
    problem: BatchedProblem,
    loop: BatchedLoop,
    results: Results,
    stats: Stats,
    readings: Readings | None,
    first_node: int,
) -> Solution:
    """The graph of the solve, or of its results, begins at the node numbered `first_node`."""
    layout, options, direction = problem.field.layout, problem.options, problem.timeline.direction
    dtype = reported_dtype(options, layout)
    if reason := loop.no_gradient or _moved_tie(problem, loop, results, stats, first_node):
        refuse_gradient(results.flat(), reason)
    *last, end = results.state
    pads = is_batch(problem, results.state)
    if problem.timeline.outputs is not None:
        t, z, reached = output_table(problem, results.outputs, loop.clock.outputs)
        count: Any = loop.clock.outputs
        if problem.settles and (is_steady := problem.timeline.is_at_infinity) is not None:
            t, is_steady = t.masked_fill(is_steady, math.inf), is_steady & ~loop.failed
            z, reached = select(is_steady, [x[None] for x in last], z), reached | is_steady
            count = count + is_steady.sum(0)
        if not pads:
            count = int(count)
            t, z, reached = t[:count], [member[:count] for member in z], reached[:count]
    else:
        t, z, reached = end, last, ~loop.failed
        if problem.settles:
            t = t.masked_fill(problem.timeline.end.isinf() & reached, math.inf)
        if options.on_failure == "stop":
            t, *z = select(reached, [t, *z], [x.detach() for x in (t, *problem.z0)])
    t, event_t, event_times, switch_times = (direction * t).to(dtype), None, None, None
    if loop.events is not None:
        event_times = (direction * results.event_times[0][:-1]).to(dtype)
        if problem.has_switches:
            event_times, switch_times = loop.collector.split_events(event_times)
        has_ended = loop.events.has_ended & ~loop.failed
        if pads or has_ended:
            event_t = torch.where(has_ended, direction * end, math.nan).to(dtype)
    evaluator = None
    if results.interpolants or event_t is not None:
        evaluator = _evaluator(problem, loop.collector, results, readings)
        if pads:
            last_time = t if options.t_eval is None else None
            evaluator = replace(evaluator, last=last, last_time=last_time, event_t=event_t)
    failed = loop.failed if options.per_sample else None
    return Solution(
        t, layout.present(z), stats, event_t, evaluator, event_times, reached, failed, switch_times
    )


def _moved_tie(
    problem: BatchedProblem, loop: BatchedLoop, results: Results, stats: Stats, first_node: int
) -> str | None:
    if loop.events is None or (tied := loop.collector.tied_times(results.event_times[0])) is None:
        return None
    shift = problem.timeline.shift
    all_times = results.event_times if shift is None else [*results.event_times, shift]
    eps = torch.finfo(problem.field.layout.time_dtype).eps
    return MOVED_TIE if are_moved(tied, all_times, first_node, eps, stats) else None


def _evaluator(
    problem: BatchedProblem, collector: Collector, results: Results, readings: Readings | None
) -> Evaluator:
    timeline, (*last, end) = problem.timeline, results.state
    if results.interpolants:
        *members, spans = results.interpolants
        ends = torch.stack(collector.interpolant_ends, -1).cummax(-1).values
        weights, numbers = problem.stepper.extension.weights, collector.step_numbers
        dense = DenseOutput(
            members, spans, ends, weights, True, timeline.direction, readings, numbers
        )
    else:
        dense = DenseOutput.only_at(last, never(end), timeline.direction)
    end, is_whole = end.detach(), problem.options.dense_output
    return Evaluator(dense, problem.field.layout, end, timeline.eps, is_whole)


def output_table(
    problem: BatchedProblem, tables: State, counts: Tensor
) -> tuple[Tensor, State, Tensor]:
    """The signed output times, the states there, and which of them were reached.

    A sample's outputs that were not reached repeat its last one that was, without a gradient.
    """
    timeline = problem.timeline
    assert timeline.outputs is not None
    rows = spread(torch.arange(len(timeline.outputs), device=counts.device), counts[None])
    reached = rows < counts
    t = timeline.outputs_with_grad()
    t, z = torch.where(timeline.outputs < math.inf, t, math.nan), [table[:-1] for table in tables]
    if not torch.compiler.is_exporting() and not counts.numel():
        # An empty batch takes no step, but a loss still expects a graph.
        return t, [x.expand(len(t), *x.shape).clone() for x in problem.z0], reached
    if torch.compiler.is_exporting() or is_any(~reached):
        last = [named_rows(table, (counts - 1)[None])[0].detach() for table in tables]
        z = select(reached, z, select(counts > 0, last, [x.detach() for x in problem.z0]))
    return t, z, reached


# Resets at which several components of the event fire together.
#
# An input that moves their time could set them apart. There would then be two resets in place of
# one, and the solve has no derivative by that input. If nothing learned moves the time, it has.

MOVED_TIE = (
    "Several components of event fire at the same time, and a tensor that requires grad moves that "
    "time, so the gradient would be wrong if it set them apart. If they belong to independent "
    "systems, use per_sample=True. If they always fire together, keep only one of them."
)
_ROUNDINGS = 16  # the derivatives by the ends of the event's step cancel only to rounding


def are_moved(tied: Tensor, all_times: State, first_node: int, eps: float, stats: Stats) -> bool:
    """Whether any of the `tied` times has a derivative by an input of the solve.

    This takes a backward pass. A derivative that is only the rounding of that of `all_times`, at
    which the steps may begin, counts as none. The solve's graph begins at `first_node`.
    """
    if transforms_active():
        return True
    if not tied.requires_grad:
        return False
    inputs = _inputs_of(_mixed([tied]), first_node)
    try:
        of_tied = _derivatives([tied], inputs)
        if not any(x.any() for x in of_tied):
            return False
        of_all = _derivatives(all_times, inputs)
    except (ReplayError, SolveError):
        return True
    finally:
        stats.nfe_backward = stats.refined = 0
    return any((a > _ROUNDINGS * eps * b).any() for a, b in zip(of_tied, of_all, strict=True))


def _mixed(times: State) -> Tensor:
    """A sum with uneven weights, so that no two derivatives cancel."""
    pairs = zip(times, noise_like(times), strict=True)
    return torch.stack([(x.nan_to_num(0) * (1 + noise.abs())).sum() for x, noise in pairs]).sum()


def _derivatives(times: State, inputs: list[GradientEdge]) -> State:
    """Their sizes. An unused input has a 0-d zero."""
    nodes: list[Any] = [x.node for x in inputs]
    total = _mixed(times)
    with hooks_muted(x.variable for x in nodes if type(x) is AccumulateGrad):
        found = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)
    return [total.new_zeros(()) if x is None else x.to_dense().abs() for x in found]


def _inputs_of(result: Tensor, first_node: int) -> list[GradientEdge]:
    own = nodes_since(first_node, [result])
    inner = {None, *own}
    edges = {edge: None for node in own for edge in node.next_functions if edge[0] not in inner}
    return [GradientEdge(*edge) for edge in edges]
