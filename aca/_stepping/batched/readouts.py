"""The outputs of a batched step, as inputs of the option `readout`."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._stepping.batched.finish import Index, find_slots, read_outputs
from aca._stepping.batched.step import BatchedInterpolant, Decisions, Summary
from aca._stepping.readout import lent_where_idle
from aca.solvers.algebra import State


class ReadoutInput(NamedTuple):
    t: Tensor
    z: State
    places: Index
    """Where the results belong in their tables, once they have a leading axis of length one."""


def readout_input(
    problem: BatchedProblem,
    t: Tensor,
    interpolant: BatchedInterpolant,
    decisions: Decisions,
    summary: Summary,
    slot: int,
) -> ReadoutInput:
    """Each sample's output in this slot, of the step that began at the signed times `t`."""
    timeline = problem.timeline
    assert timeline.outputs is not None
    start = problem.step_start(t)
    end = timeline.with_grad(decisions.end, decisions.stop)
    up_to_slot = summary._replace(width=slot + 1, pairs=None)
    slots = find_slots(timeline, decisions, up_to_slot, start, end, first=slot)
    z = [x[0] for x in read_outputs(problem, interpolant, slots, summary, is_still=end == start)]
    rows, *samples = slots.places
    count = len(timeline.outputs)
    times = timeline.outputs_with_grad((rows.clamp(max=count - 1), *samples))[0]
    time, z = lent_where_idle(rows[0] < count, timeline.direction * times, z)
    return ReadoutInput(time, z, slots.places)
