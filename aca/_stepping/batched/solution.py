"""From the results of the batched loop to a `Solution`.

Several components of the event may fire together at a reset. An input that moves the time of such
a tie could set them apart. There would then be two resets in place of one, and the solve has no
derivative by that input. So the gradient is refused, unless nothing learned moves that time.
"""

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
from aca._stepping.batched.results import Collector, Results, blank_tables, is_batch
from aca._stepping.dense import DenseOutput, Evaluator, Readings, never
from aca._stepping.events import refuse_gradient
from aca._stepping.readout import padded
from aca._torch.autograd import AccumulateGrad, hooks_muted
from aca._torch.graphs import edges_leaving, nodes_since
from aca._torch.host import is_any
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, noise_like, select, spread

MOVED_TIE = (
    "Several components of event fire at the same time, and a tensor that requires grad moves that "
    "time, so the gradient would be wrong if it set them apart. If they belong to independent "
    "systems, use per_sample=True. If they always fire together, keep only one of them."
)
_ROUNDINGS = 16  # the derivatives by the ends of the event's step cancel only to rounding


def assemble(
    problem: BatchedProblem,
    loop: BatchedLoop,
    results: Results,
    stats: Stats,
    readings: Readings | None,
    first_node: int,
) -> Solution:
    """The graph of the solve, or of its results, begins at the node numbered `first_node`."""
    layout = problem.field.layout
    options = problem.options
    timeline = problem.timeline
    direction = timeline.direction
    dtype = reported_dtype(options, layout)
    if loop.no_gradient is not None:
        refuse_gradient(results.flat(), loop.no_gradient)
    elif _has_moved_tie(problem, loop, results, stats, first_node):
        refuse_gradient(results.flat(), MOVED_TIE)
    *last, end = results.state
    pads = is_batch(problem, results.state)

    # The last state.
    t = end
    z1 = last
    reached = ~loop.failed
    if problem.settles:
        t = t.masked_fill(timeline.end.isinf() & reached, math.inf)
    if options.on_failure == "stop":
        if_failed = [x.detach() for x in (t, *problem.z0)]
        t, *z1 = select(reached, [t, *z1], if_failed)
    presented_z1 = layout.present(z1)

    # The outputs.
    z = presented_z1
    if timeline.outputs is not None:
        t, tables, reached = _outputs(problem, loop, results, pads)
        z = layout.present(tables) if loop.readout is None else loop.readout.nest(tables)
    t = (direction * t).to(dtype)

    # The events.
    event_t = None
    event_times = None
    switch_times = None
    if loop.events is not None:
        event_times = (direction * results.event_times[0][:-1]).to(dtype)
        if problem.has_switches:
            event_times, switch_times = loop.collector.split_events(event_times)
        has_ended = loop.events.has_ended & ~loop.failed
        if pads or has_ended:
            event_t = torch.where(has_ended, direction * end, math.nan).to(dtype)

    # The dense output.
    evaluator = None
    if results.interpolants or event_t is not None:
        evaluator = _evaluator(problem, loop.collector, results, readings)
        if pads:
            last_time = t if options.t_eval is None else None
            evaluator = replace(evaluator, last=last, last_time=last_time, event_t=event_t)

    return Solution(
        t=t,
        z=z,
        z1=presented_z1,
        stats=stats,
        event_t=event_t,
        _evaluate=evaluator,
        event_times=event_times,
        reached=reached,
        failed=loop.failed if options.per_sample else None,
        switch_times=switch_times,
    )


def _outputs(
    problem: BatchedProblem, loop: BatchedLoop, results: Results, pads: bool
) -> tuple[Tensor, State, Tensor]:
    """`output_table`, with any steady state in it. Only if it `pads` has it unreached rows."""
    timeline = problem.timeline
    readout = loop.readout
    counts = loop.clock.outputs
    tables = results.outputs
    start = problem.z0
    if readout is not None:
        needs_start = not tables or is_any(counts == 0)
        start = readout.at_start(problem) if needs_start else [x[0] for x in tables]
        tables = tables or blank_tables(problem, start)
    t, z, reached = output_table(problem, tables, counts, start)
    if problem.settles and (is_at_infinity := timeline.is_at_infinity) is not None:
        t = t.masked_fill(is_at_infinity, math.inf)
        is_steady = is_at_infinity & ~loop.failed
        last = results.state[:-1]
        if readout is not None:
            last = problem.field(timeline.direction * math.inf, last, readout.call)
        z = select(is_steady, [x[None] for x in last], z)
        reached = reached | is_steady
        counts = counts + is_steady.sum(0)
    if pads:
        return t, z, reached
    count = int(counts)
    return t[:count], [member[:count] for member in z], reached[:count]


def _evaluator(
    problem: BatchedProblem, collector: Collector, results: Results, readings: Readings | None
) -> Evaluator:
    timeline = problem.timeline
    *last, end = results.state
    if results.interpolants:
        *members, spans = results.interpolants
        dense = DenseOutput(
            interpolants=members,
            spans=spans,
            valid_until=torch.stack(collector.interpolant_ends, -1).cummax(-1).values,
            weights=problem.stepper.extension.weights,
            in_unit_time=True,
            direction=timeline.direction,
            readings=readings,
            step_numbers=collector.step_numbers,
        )
    else:
        dense = DenseOutput.only_at(last, never(end), timeline.direction)
    is_whole = problem.options.dense_output
    return Evaluator(dense, problem.field.layout, end.detach(), timeline.eps, is_whole)


def output_table(
    problem: BatchedProblem, tables: State, counts: Tensor, start: State
) -> tuple[Tensor, State, Tensor]:
    """The signed output times, the states there, and which of them were reached.

    `tables` is `Results.outputs`, and `counts` says how many outputs each sample has reached.
    A sample's outputs that were not reached repeat its last one that was, or else `start`,
    without a gradient.
    """
    timeline = problem.timeline
    assert timeline.outputs is not None
    rows = spread(torch.arange(len(timeline.outputs), device=counts.device), counts[None])
    reached = rows < counts
    t = timeline.outputs_with_grad()
    t = torch.where(timeline.outputs < math.inf, t, math.nan)
    z = [table[:-1] for table in tables]
    if not torch.compiler.is_exporting() and not counts.numel():
        # An empty batch takes no step, but a loss still expects a graph.
        return t, [x.expand(len(t), *x.shape).clone() for x in start], reached
    if torch.compiler.is_exporting() or is_any(~reached):
        z = padded(z, reached, start)
    return t, z, reached


# Ties: resets at which several components of the event fire together.


def _has_moved_tie(
    problem: BatchedProblem, loop: BatchedLoop, results: Results, stats: Stats, first_node: int
) -> bool:
    if loop.events is None:
        return False
    tied = loop.collector.tied_times(results.event_times[0])
    if tied is None:
        return False
    shift = problem.timeline.shift
    all_times = results.event_times if shift is None else [*results.event_times, shift]
    eps = torch.finfo(problem.field.layout.time_dtype).eps
    return are_moved(tied, all_times, first_node, eps, stats)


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
        # This backward pass is not the user's, and so does not count.
        stats.nfe_backward = 0
        stats.refined = 0
    return any((a > _ROUNDINGS * eps * b).any() for a, b in zip(of_tied, of_all, strict=True))


def _mixed(times: State) -> Tensor:
    """A sum with uneven weights, so that no two derivatives cancel."""
    pairs = zip(times, noise_like(times), strict=True)
    sums = [(x.nan_to_num(0) * (1 + noise.abs())).sum() for x, noise in pairs]
    return torch.stack(sums).sum()


def _derivatives(times: State, inputs: list[GradientEdge]) -> State:
    """The sizes of the mixed times' derivatives. An unused input has a 0-d zero."""
    nodes: list[Any] = [x.node for x in inputs]
    total = _mixed(times)
    with hooks_muted(x.variable for x in nodes if type(x) is AccumulateGrad):
        found = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)
    return [total.new_zeros(()) if x is None else x.to_dense().abs() for x in found]


def _inputs_of(result: Tensor, first_node: int) -> list[GradientEdge]:
    """The edges by which the result's graph leaves the nodes from `first_node` on, each once."""
    return [GradientEdge(*edge) for edge in edges_leaving(nodes_since(first_node, [result]))]
