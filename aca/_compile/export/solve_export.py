"""Signals and switches under `torch.export`.

The times of a signal become stops of the exported loop. A switch would have to be located, which
that loop cannot do, so it is refused. Telling a switch from a kink takes values, and export has
none: the field's first call is therefore repeated on real tensors, outside the export.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from aca._compile.export.solve import first_call
from aca._compile.export.transcript import RealField, Transcript, map_operands
from aca._errors import OptionError
from aca._field.first_call import watch_call
from aca._field.jumps import may_jump
from aca._field.operations import operation_name
from aca._field.samples import is_observed
from aca._field.state import flatten
from aca._field.trial import TrialEvaluator
from aca._options import Options
from aca._problem.build import build_problem
from aca._problem.problem import BatchedProblem, Problem
from aca._problem.span import Knots
from aca._problem.timelines_batched_timeline import build_batched_timeline
from aca._signal import Signal, is_near_change, knots_until
from aca._switches.detection import detect
from aca._switches.holding import Site
from aca._torch.compiler import example_tensor, outside_export
from aca.solvers.algebra_combine import State


def settle_for_export(problem: BatchedProblem) -> tuple[BatchedProblem, State]:
    """The problem whose steps land on its signals' times, and the slope at its start."""
    options = problem.options
    if problem.tolerance is None:  # fixed steps keep their grid, as in an eager solve
        return problem, []
    slope, transcript = first_call(problem)
    if options.switches is None:
        _refuse_switches(transcript, options)
    knots = tuple(
        Knots(_padded_knots(signal, bool(options.per_sample)), jumps)
        for signal, jumps in _signals(transcript).items()
    )
    if knots:
        timeline = build_batched_timeline(options, problem.field.layout, adaptive=True, knots=knots)
        problem = replace(problem, timeline=timeline, knots=knots)
    return problem, slope


def _signals(transcript: Transcript) -> dict[Signal, bool]:
    """The signals that the field reads, and whether what is read jumps at their knots."""
    signals: dict[Signal, bool] = {}
    for call in transcript.calls:
        if call.function is knots_until:
            _, _, signal, jumps = call.args
            signals[signal] = signals.get(signal, False) or jumps
    return signals


def _padded_knots(signal: Signal, per_sample: bool) -> Tensor:
    """NaN stands for a time at which nothing changes, since no shape may depend on a value."""
    times = signal.times.detach()
    channels = signal.values.detach().reshape(*times.shape, -1)
    matters = is_observed(times, channels).any(-1) & is_near_change(channels, signal.kind)
    table = times.masked_fill(~matters, math.nan)
    return table if per_sample else table.flatten()


def _refuse_switches(transcript: Transcript, options: Options) -> None:
    if not any(may_jump(operation_name(call.function), call.kwargs) for call in transcript.calls):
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
    return list(detect(problem, slope, differentiates=True).switches)


def _example_problem(field: RealField, z0: State, options: Options) -> Problem:
    """It has the times of export's example if those are known, so that `jump_t` can be checked."""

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
