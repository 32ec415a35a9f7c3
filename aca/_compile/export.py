"""A solve under `torch.export`: one turn is the body of a loop in the exported graph.

The program has no Python to ask, so each turn does all that any turn might need. It cannot raise
either. A sample that fails, or that runs out of turns, gets NaN.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aca._compile.graph_loop import graph_loop
from aca._problem.defaults import fit_to_field
from aca._problem.options import TIME_OPTIONS
from aca._problem.problem import TurnProblem
from aca._problem.state import flatten
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched.clock import Clock, advance, assess, needs_field, propose, start_clock
from aca._stepping.batched.solution import output_table
from aca._stepping.batched.step import UnitStep
from aca.solvers.combine import Scalar, State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.samples import select, spread
from aca.solvers.stepper import Transform
from aca.solvers.transfer import upload


class _Carried(NamedTuple):
    """What one turn hands to the next."""

    turns: Tensor
    failed: Tensor
    clock: Clock
    z: State
    outputs: State

    @classmethod
    def from_flat(cls, flat: tuple[Tensor, ...], members: int) -> _Carried:
        tensors = iter(flat)
        turns, failed, clock = next(tensors), next(tensors), Clock.from_flat(tensors)
        states = list(tensors)
        return cls(turns, failed, clock, states[:members], states[members:])


def solve_for_export(problem: TurnProblem, stats: Stats) -> Solution:
    times = flatten([getattr(problem.options, name) for name in TIME_OPTIONS])
    inputs = [*problem.z0, *(x for x in times if isinstance(x, Tensor))]
    problem = replace(problem, z0=[member.detach() for member in problem.z0])
    schedule, stepper, members = problem.schedule, problem.stepper, len(problem.z0)
    assert isinstance(stepper, RungeKutta)
    assert schedule.is_invalid is not None
    start, outputs = schedule.start, schedule.outputs
    coefficients = upload(stepper.interpolant.weights.tolist(), start.dtype, start.device)
    most_turns = problem.field.limit // stepper.error_stage_count

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        dtypes = problem.field.layout.dtypes
        copies = [x.to(dtype, copy=True) for x, dtype in zip(z, dtypes, strict=True)]
        return problem.field.invoke(problem.field.time(t), copies)

    def goes_on(*flat: Tensor) -> Tensor:
        carried = _Carried.from_flat(flat, members)
        return carried.clock.running.any() & (carried.turns < most_turns)

    def turn(*flat: Tensor) -> list[Tensor]:
        turns, failed, clock, z, tables = _Carried.from_flat(flat, members)
        proposal = propose(problem, clock)
        live = needs_field(problem, clock, proposal)
        unit = UnitStep(problem, field, clock.t, proposal.end, z, live, problem.z0, True)
        verdict = assess(problem, clock, proposal, unit.take(stepper.choose))
        move, following = advance(problem, clock, proposal, verdict)
        curve = unit.curve(move.live, None if outputs is None else move.live)
        if outputs is not None:
            rows = spread(torch.arange(len(outputs), device=start.device), start[None])
            h = move.end - clock.t
            is_held = (rows >= move.first_output) & (rows < move.last_output)
            theta = torch.where(is_held & move.live, (outputs - clock.t) / h, 0.0)
            values = replace(curve, coefficients=coefficients).at(theta)
            tables = select(
                is_held, select(theta == 1, [x[None] for x in curve.z1], values), tables
            )
        return flatten([turns + 1, failed | (verdict.failure != 0), following, curve.z1, tables])

    slope = field(schedule.interval(start, start).first, problem.z0) if problem.tolerance else []
    problem = fit_to_field(problem, slope)
    clock = start_clock(problem, field, slope)
    clock = clock._replace(running=clock.running & ~schedule.is_invalid)
    tables = [] if outputs is None else [x.new_zeros(len(outputs), *x.shape) for x in problem.z0]
    first = [start.new_zeros((), dtype=torch.long), schedule.is_invalid, clock, problem.z0, tables]
    return _solution(
        problem,
        _Carried.from_flat(graph_loop(goes_on, turn, flatten(first), inputs), members),
        stats,
    )


def _solution(problem: TurnProblem, last: _Carried, stats: Stats) -> Solution:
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
    t = (problem.schedule.direction * t).to(reported_dtype(options, layout))
    return Solution(
        t, layout.present(z), stats, reached=reached, failed=failed if options.per_sample else None
    )
