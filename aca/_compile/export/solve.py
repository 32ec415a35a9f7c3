"""A solve under `torch.export`: one step is the body of a loop in the exported graph.

The program has no Python to ask, so each step does all that any step might need. It cannot raise
either. A sample that fails, or that runs out of steps, gets NaN.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aca._compile.export.graph_loop import graph_loop
from aca._compile.export.transcript import Transcript, transcribe
from aca._field.state import flatten
from aca._options import TIME_OPTIONS
from aca._problem.defaults import fit_to_field
from aca._problem.problem import BatchedProblem
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched.clock import Clock, advance, assess, needs_field, propose, start_clock
from aca._stepping.batched.solution import output_table
from aca._stepping.batched.step import UnitStep
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.algebra_samples import select, spread
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Transform
from aca.solvers.transfer import upload


class _Carried(NamedTuple):
    """What one step hands to the next."""

    attempts: Tensor
    failed: Tensor
    clock: Clock
    z: State
    outputs: State

    @classmethod
    def from_flat(cls, flat: tuple[Tensor, ...], members: int) -> _Carried:
        tensors = iter(flat)
        attempts, failed, clock = next(tensors), next(tensors), Clock.from_flat(tensors)
        states = list(tensors)
        return cls(attempts, failed, clock, states[:members], states[members:])


def first_call(problem: BatchedProblem) -> tuple[State, Transcript]:
    """The slope at the start, and the calls of torch that the field made for it."""
    t = problem.field.time(problem.timeline.first_time())
    z = problem.field.copy_inputs([member.detach() for member in problem.z0])
    slope, transcript = transcribe(problem.field.invoke, t, z)
    # If the field ends in a `no_grad` block, something must use its result. See `grad_mode`.
    return [member.clone() for member in slope], transcript


def solve_for_export(problem: BatchedProblem, slope: State, stats: Stats) -> Solution:
    """`slope` is that of `first_call`. Fixed steps need none."""
    times = flatten([getattr(problem.options, name) for name in TIME_OPTIONS])
    inputs = [*problem.z0, *(x for x in times if isinstance(x, Tensor))]
    problem = replace(problem, z0=[member.detach() for member in problem.z0])
    timeline, stepper, members = problem.timeline, problem.stepper, len(problem.z0)
    assert isinstance(stepper, RungeKutta)
    assert timeline.is_invalid is not None
    start, outputs = timeline.start, timeline.outputs
    coefficients = upload(stepper.extension.weights.tolist(), start.dtype, start.device)
    most_attempts = problem.field.limit // stepper.error_stage_count

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return problem.field.invoke(problem.field.time(t), problem.field.copy_inputs(z))

    def goes_on(*flat: Tensor) -> Tensor:
        carried = _Carried.from_flat(flat, members)
        return carried.clock.running.any() & (carried.attempts < most_attempts)

    def attempt(*flat: Tensor) -> list[Tensor]:
        attempts, failed, clock, z, tables = _Carried.from_flat(flat, members)
        proposal = propose(problem, clock)
        active = needs_field(problem, clock, proposal)
        unit = UnitStep(problem, field, clock.t, proposal.end, z, active, problem.z0, True)
        verdict = assess(problem, clock, proposal, unit.take(stepper.choose))
        decisions, following = advance(problem, clock, proposal, verdict)
        interpolant = unit.interpolant(
            decisions.active, None if outputs is None else decisions.active
        )
        if outputs is not None:
            rows = spread(torch.arange(len(outputs), device=start.device), start[None])
            h = decisions.end - clock.t
            is_held = (rows >= decisions.first_output) & (rows < decisions.last_output)
            theta = torch.where(is_held & decisions.active, (outputs - clock.t) / h, 0.0)
            values = replace(interpolant, coefficients=coefficients).at(theta)
            tables = select(
                is_held, select(theta == 1, [x[None] for x in interpolant.z1], values), tables
            )
        return flatten(
            [attempts + 1, failed | (verdict.failure != 0), following, interpolant.z1, tables]
        )

    problem = fit_to_field(problem, slope)
    clock = start_clock(problem, field, slope)
    clock = clock._replace(running=clock.running & ~timeline.is_invalid)
    tables = [] if outputs is None else [x.new_zeros(len(outputs), *x.shape) for x in problem.z0]
    first = [start.new_zeros((), dtype=torch.long), timeline.is_invalid, clock, problem.z0, tables]
    return _solution(
        problem,
        _Carried.from_flat(graph_loop(goes_on, attempt, flatten(first), inputs), members),
        stats,
    )


def _solution(problem: BatchedProblem, last: _Carried, stats: Stats) -> Solution:
    layout, options = problem.field.layout, problem.options
    failed = last.failed | last.clock.running
    t, z, reached = last.clock.t, last.z, ~failed
    if last.outputs:
        tables = [torch.cat([table, table[:1]]) for table in last.outputs]
        t, z, reached = output_table(problem, tables, last.clock.outputs)
    elif options.on_failure == "stop":
        z = select(failed, problem.z0, z)
    if options.on_failure == "raise":
        z = [
            torch.where(spread(failed[None] if last.outputs else failed, x), math.nan, x) for x in z
        ]
    t = (problem.timeline.direction * t).to(reported_dtype(options, layout))
    return Solution(
        t, layout.present(z), stats, reached=reached, failed=failed if options.per_sample else None
    )
