"""From the results of the batched loop to a `Solution`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aca._host import is_any
from aca._problem.problem import BatchedProblem
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched.dense import SampleDense, SampleEvaluator
from aca._stepping.batched.loop import BatchedLoop
from aca._stepping.batched.results import Results, is_batch, named_rows
from aca._stepping.dense import Readings
from aca._stepping.event_function import refuse_gradient
from aca.solvers.combine import State
from aca.solvers.samples import select, spread


def assemble(
    problem: BatchedProblem,
    loop: BatchedLoop,
    results: Results,
    stats: Stats,
    readings: Readings | None,
) -> Solution:
    layout, options, direction = problem.field.layout, problem.options, problem.timeline.direction
    dtype = reported_dtype(options, layout)
    if loop.no_gradient is not None:
        refuse_gradient(results.flat(), loop.no_gradient)
    *last, end = results.state
    pads = is_batch(problem, results.state)
    if problem.timeline.outputs is not None:
        t, z, reached = output_table(problem, results.outputs, loop.clock.outputs)
        if not pads:
            count = int(loop.clock.outputs)
            t, z, reached = t[:count], [member[:count] for member in z], reached[:count]
    else:
        t, z, reached = end, last, ~loop.failed
        if options.on_failure == "stop":
            t, *z = select(reached, [t, *z], [x.detach() for x in (t, *problem.z0)])
    t, event_t, event_times = (direction * t).to(dtype), None, None
    if loop.events is not None:
        event_times = (direction * results.event_times[0][:-1]).to(dtype)
        has_ended = loop.events.has_ended & ~loop.failed
        if pads or has_ended:
            event_t = torch.where(has_ended, direction * end, math.nan).to(dtype)
    last_times = [x for x in (event_t, None if options.t_eval is not None else t) if x is not None]
    evaluator = None
    if options.dense_output or event_t is not None:
        clock, dense = (direction, problem.timeline.start, problem.timeline.eps), None
        if results.interpolants:
            ends = torch.stack(loop.collector.interpolant_ends, -1).cummax(-1).values
            weights = problem.stepper.extension.weights
            dense = SampleDense(results.interpolants, ends, weights, readings)
        evaluator = SampleEvaluator(layout, *clock, results.state, last_times, dense)
    failed = loop.failed if options.per_sample else None
    return Solution(t, layout.present(z), stats, event_t, evaluator, event_times, reached, failed)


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
