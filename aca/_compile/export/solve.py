"""A solve under `torch.export`: one step is the body of a loop in the exported graph.

The program has no Python to ask, so each step does all that any step might need. It cannot raise
either. A sample that fails, or that runs out of steps, gets NaN.

The times of a signal become stops of the loop. A switch would have to be located, which the loop
cannot do, so it is refused. Telling a switch from a kink takes values, and export has none: the
field's first call is therefore repeated on real tensors, outside the export.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aca._compile.export.graph_loop import graph_loop
from aca._compile.export.transcript import RealField, Transcript, map_operands, transcribe
from aca._errors import OptionError
from aca._field.field import watch_call
from aca._field.samples import is_observed
from aca._field.state import flatten
from aca._field.trial import TrialEvaluator
from aca._options import TIME_OPTIONS, Options
from aca._problem.build import build_problem
from aca._problem.defaults import fit_to_field
from aca._problem.problem import BatchedProblem, Problem
from aca._problem.span import Knots
from aca._problem.timelines import build_batched_timeline
from aca._signal import Signal, is_near_change, knots_until
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched.clock import Clock, advance, assess, needs_field, propose, start_clock
from aca._stepping.batched.solution import output_table
from aca._stepping.batched.step import UnitStep
from aca._switches.detection import detect
from aca._switches.holding import Site
from aca._switches.rewriting import undeclared
from aca._torch.compiler import example_tensor, outside_export
from aca.solvers.algebra import Scalar, State, select, spread
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Transform
from aca.solvers.transfer import upload


def solve_for_export(problem: BatchedProblem, stats: Stats) -> Solution:
    slope: State = []
    if problem.tolerance is not None:  # fixed steps keep their grid, as in an eager solve
        slope, transcript = _first_call(problem)
        if problem.options.switches is None:
            _refuse_switches(transcript, problem.options)
        problem = _with_stops_at_signals(problem, transcript)

    times = flatten([getattr(problem.options, name) for name in TIME_OPTIONS])
    inputs = [*problem.z0, *(x for x in times if isinstance(x, Tensor))]
    problem = replace(problem, z0=[member.detach() for member in problem.z0])
    return _solution(problem, _run_loop(problem, slope, inputs), stats)


def _first_call(problem: BatchedProblem) -> tuple[State, Transcript]:
    """The slope at the start, and the calls of torch that the field made for it."""
    t = problem.field.time(problem.timeline.first_time())
    z = problem.field.copy_inputs([member.detach() for member in problem.z0])
    slope, transcript = transcribe(problem.field.invoke, t, z)
    # If the field ends in a `no_grad` block, something must use its result. See `grad_mode`.
    return [member.clone() for member in slope], transcript


# The loop


class _Carried(NamedTuple):
    """What one step hands to the next."""

    attempts: Tensor
    failed: Tensor
    clock: Clock
    z: State
    outputs: State
    """For each member of the state, a table with a row for each output time."""

    @classmethod
    def from_flat(cls, flat: tuple[Tensor, ...], members: int) -> _Carried:
        tensors = iter(flat)
        attempts = next(tensors)
        failed = next(tensors)
        clock = Clock.from_flat(tensors)
        states = list(tensors)
        return cls(attempts, failed, clock, z=states[:members], outputs=states[members:])


def _run_loop(problem: BatchedProblem, slope: State, inputs: list[Tensor]) -> _Carried:
    """Put the loop into the graph, and return what its last step hands on.

    `slope` is that at the start; fixed steps need none. A gradient by `inputs` will be an error.
    """
    timeline = problem.timeline
    stepper = problem.stepper
    assert isinstance(stepper, RungeKutta)
    assert timeline.is_invalid is not None
    members = len(problem.z0)
    start = timeline.start
    outputs = timeline.outputs
    coefficients = upload(stepper.extension.weights.tolist(), start.dtype, start.device)
    most_attempts = problem.field.limit // stepper.error_stage_count
    problem = fit_to_field(problem, slope)

    def field(t: Scalar, z: State, transform: Transform | None = None) -> State:
        return problem.field.invoke(problem.field.time(t), problem.field.copy_inputs(z))

    def goes_on(*flat: Tensor) -> Tensor:
        carried = _Carried.from_flat(flat, members)
        return carried.clock.running.any() & (carried.attempts < most_attempts)

    def attempt(*flat: Tensor) -> list[Tensor]:
        attempts, failed, clock, z, tables = _Carried.from_flat(flat, members)
        proposal = propose(problem, clock)
        active = needs_field(problem, clock, proposal)
        unit = UnitStep(
            problem, field, clock.t, proposal.end, z, active, problem.z0, is_fallback_smooth=True
        )
        verdict = assess(problem, clock, proposal, unit.take(stepper.choose))
        decisions, following = advance(problem, clock, proposal, verdict)
        reads = None if outputs is None else decisions.active
        interpolant = unit.interpolant(decisions.active, reads)
        if outputs is not None:
            rows = spread(torch.arange(len(outputs), device=start.device), start[None])
            h = decisions.end - clock.t
            is_held = (rows >= decisions.first_output) & (rows < decisions.last_output)
            theta = torch.where(is_held & decisions.active, (outputs - clock.t) / h, 0.0)
            values = replace(interpolant, coefficients=coefficients).at(theta)
            values = select(theta == 1, [x[None] for x in interpolant.z1], values)
            tables = select(is_held, values, tables)
        attempts = attempts + 1
        failed = failed | (verdict.failure != 0)
        return flatten(_Carried(attempts, failed, following, interpolant.z1, tables))

    clock = start_clock(problem, field, slope)
    clock = clock._replace(running=clock.running & ~timeline.is_invalid)
    tables = [] if outputs is None else [x.new_zeros(len(outputs), *x.shape) for x in problem.z0]
    first = _Carried(
        attempts=start.new_zeros((), dtype=torch.long),
        failed=timeline.is_invalid,
        clock=clock,
        z=problem.z0,
        outputs=tables,
    )
    last = graph_loop(goes_on, attempt, flatten(first), inputs)
    return _Carried.from_flat(last, members)


def _solution(problem: BatchedProblem, last: _Carried, stats: Stats) -> Solution:
    layout = problem.field.layout
    options = problem.options
    failed = last.failed | last.clock.running
    t = last.clock.t
    z1 = last.z
    if options.on_failure == "stop":
        z1 = select(failed, problem.z0, z1)
    z = z1
    reached = ~failed
    if last.outputs:
        # `output_table` drops a last row, which the eager loop's tables have to spare.
        tables = [torch.cat([table, table[:1]]) for table in last.outputs]
        t, z, reached = output_table(problem, tables, last.clock.outputs, problem.z0)
    if options.on_failure == "raise":
        z1 = _with_nan(failed, z1)
        z = _with_nan(failed[None], z) if last.outputs else z1
    return Solution(
        t=(problem.timeline.direction * t).to(reported_dtype(options, layout)),
        z=layout.present(z),
        z1=layout.present(z1),
        stats=stats,
        reached=reached,
        failed=failed if options.per_sample else None,
    )


def _with_nan(mask: Tensor, members: State) -> State:
    return [torch.where(spread(mask, x), math.nan, x) for x in members]


# Signals


def _with_stops_at_signals(problem: BatchedProblem, transcript: Transcript) -> BatchedProblem:
    """The problem whose steps land on the times of the signals that the field reads."""
    options = problem.options
    knots = tuple(
        Knots(_padded_knots(signal, bool(options.per_sample)), jumps)
        for signal, jumps in _signals(transcript).items()
    )
    if not knots:
        return problem
    timeline = build_batched_timeline(options, problem.field.layout, adaptive=True, knots=knots)
    return replace(problem, timeline=timeline, knots=knots)


def _signals(transcript: Transcript) -> dict[Signal, bool]:
    """The signals that the field reads, and whether what is read jumps at their knots."""
    signals: dict[Signal, bool] = {}
    for line in transcript.lines:
        if line.call.function is knots_until:
            _, _, signal, jumps = line.call.args
            signals[signal] = signals.get(signal, False) or jumps
    return signals


def _padded_knots(signal: Signal, per_sample: bool) -> Tensor:
    """NaN stands for a time at which nothing changes, since no shape may depend on a value."""
    times = signal.times.detach()
    channels = signal.values.detach().reshape(*times.shape, -1)
    matters = is_observed(times, channels).any(-1) & is_near_change(channels, signal.kind)
    table = times.masked_fill(~matters, math.nan)
    return table if per_sample else table.flatten()


# Switches


def _refuse_switches(transcript: Transcript, options: Options) -> None:
    if not any(line.call.may_jump for line in transcript.lines):
        return
    try:
        switches = outside_export(lambda: _find_switches(transcript, options))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise OptionError(
            "func compares or rounds values, and could not be run outside the export to see "
            f"whether it jumps ({error}). If it does not, or jump_t lists all its jumps, pass "
            "switches=False."
        ) from error
    if switches:
        raise OptionError(
            f"func jumps, at {switches[0]}. An exported solve cannot locate such a switch, and "
            "may step over it. List the times of all switches in jump_t, or smooth the jump. If "
            "jump_t has them already, or the error control may find them alone, pass "
            "switches=False."
        )


def _find_switches(transcript: Transcript, options: Options) -> list[Site]:
    field = RealField(transcript)
    problem = _example_problem(field, list(map(field.stand_in, transcript.z)), options)
    t = problem.field.time(problem.timeline.first_time())
    with TrialEvaluator(problem.field).generators_preserved():
        z = problem.field.copy_inputs(problem.z0)
        slope, problem.field.traits = watch_call(problem.field.invoke, t, z)
    # An error must not pass for the absence of switches, as it does if nothing is differentiated.
    findings = detect(problem, slope, differentiates=True)
    if findings.changes is not None:
        is_missing = len(undeclared(problem, findings.changes.of_switches)) > 0
        if is_missing or problem.options.jump_t is None:  # then only kinks in time may stay
            findings = detect(problem, slope, differentiates=True, locates_times=False)
    return list(findings.switches)


def _example_problem(field: RealField, z0: State, options: Options) -> Problem:
    """A problem of real tensors. It has the example's times if known, so `jump_t` is checked."""

    def func(t: Tensor, z: State) -> State:
        # A solve looks into its field for tensors, and would make dynamic sizes static by reading
        # those of the transcript. It does not look into a function of this package.
        return field(t, z)

    times = {name: getattr(options, name) for name in ("t0", "t1", "t_eval", "jump_t")}
    if all(example_tensor(x) is not None for x in flatten(times) if isinstance(x, Tensor)):
        examples = map_operands(lambda x: field.stand_in(x) if torch.is_tensor(x) else x, times)
        with suppress(OptionError):  # the samples have times of their own, or these break a rule
            return build_problem(func, z0, Options(**examples))
    return build_problem(func, z0, Options())
