"""Spending `memory_budget` on the fastest plan: a pullback, checkpoints, and then kept graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from aca._adjoint.backward import Sweeper
from aca._adjoint.drivers import ForwardPass
from aca._adjoint.footprint import Footprint, allocated_bytes
from aca._adjoint.kept import GraphOrSlopeRecorder, KeptEvaluation, KeptEvaluations
from aca._adjoint.kept_graphs import giving_way, with_kept_graphs
from aca._adjoint.plan import MemoryPlan, slope_bytes, stagewise_sweeper
from aca._adjoint.schedules import best_positions, reversal_advances, thinned
from aca._adjoint.stores import StoreSome
from aca._adjoint.tape import StepLog
from aca._errors import OptionError
from aca._field.reach import Captured
from aca._field.recorder import Inspector, Recorder, Recording
from aca._field.replayer import LARGE_GRADIENTS, LEFT_TO_AUTOGRAD
from aca._options import Options, budget_bytes
from aca._problem.problem import Problem
from aca._stats import Stats
from aca._torch.autograd import (
    saved_tensor_hooks_active,
)
from aca.solvers.algebra import State, real_size

_SCRATCH_TENSORS = 4  # a kernel's operands, result and workspace, in units of the largest tensor
_SHARES_AT_ONCE = 2  # of one tensor's gradient: a sum, and the share that is added to it
_SWEEP_STATES = 5  # a step's two ends, its replayed end, and their cotangents
_ERROR_STATES = 4  # error estimates and their cotangents
_SMALL_CHANGE = 16 * 1024  # times, norms and generator states
_SETTLING_STEPS = 8  # after these, a step's length tells how many are to come
_MARGIN = 2  # by which that may be too high
_STEP_COST = {"aca": 3, "stagewise": 4}  # in graph-free steps


class Budget(MemoryPlan):
    """Works out how many checkpoints each gradient mode can afford, and picks the fastest mode."""

    recorder: GraphOrSlopeRecorder

    def __init__(
        self, problem: Problem, captured: Captured, stats: Stats, inspector: Inspector | None
    ) -> None:
        self._footprint = Footprint(inspector)
        learned_times = problem.given_learned_times()
        recorder = GraphOrSlopeRecorder(
            problem.field, captured, problem.z0, learned_times, inspector=self._footprint
        )
        super().__init__(recorder, stats)
        self._total = budget_bytes(problem.options.memory_budget) or 0
        self._whole_step_factor: float | None = None
        has_resets = bool(problem.field.call.others) or problem.constraints is not None
        self._is_provisional = has_resets or problem.stepper.has_many_stages
        """Whether only the forward pass can show all that is needed."""
        self._needs: dict[str, int] = {}
        """For each gradient mode, the bytes that it takes apart from checkpoints."""
        self._slots: dict[str, int] = {}
        """For each mode that fits, the number of checkpoints that it has room for."""
        self._per_checkpoint = 0
        self._mode = "aca"

    def for_whole_steps(self, problem: Problem, factor: float) -> Budget | None:
        plan = copy(self)
        plan._whole_step_factor = factor
        plan._count_slots(problem, None)
        return plan if plan._slots else None

    def open_store(self, problem: Problem) -> StoreSome:
        self._count_slots(problem, None)
        if not self._slots and self._is_provisional:
            # Go on in the least memory, so that the error can name a budget that will do.
            self._slots = {min(self._needs, key=self._needs.__getitem__): 1}
        self._require_slots(problem)
        self._known_steps = problem.count_steps()
        if self._known_steps is None:
            # Store for the mode with the most slots. `close_store` can drop some.
            self._choose(max(self._slots, key=self._slots.__getitem__))
        else:
            self._choose(self._fastest(self._known_steps))
        self._store = StoreSome(self._stats, self._slots[self._mode], self._known_steps)

        if "aca" not in self._slots and not problem.stepper.has_many_stages:
            self.recorder.keep_slopes(self._open_slopes(problem))
        else:
            # Hooks would hide a write into a saved tensor, and an outer checkpoint wants no graph.
            may_keep = self._whole_step_factor is None and not saved_tensor_hooks_active()
            has_room = may_keep and "aca" in self._slots
            self.recorder.keep_graphs(self._open_graphs(problem) if has_room else None)
        return self._store

    def close_store(self, problem: Problem, log: StepLog) -> None:
        """Choose the mode for good, now that the forward pass is over."""
        if not log.steps:
            return
        if self._is_provisional:  # now the longest step and the resets are known
            self._count_slots(problem, max(log.choices.values(), default=None))
            self._require_slots(problem)
        if (kept := self.recorder.kept) is not None:
            kept.capacity = kept.room(log.steps - 1)
        stored = self._store.stored(log.steps) if self._known_steps is None else None
        self._choose(self._fastest(log.steps, stored))
        self._store.shrink(self._slots[self._mode], log.steps)

    def make_sweep(self, problem: Problem, forward: ForwardPass, recording: Recording) -> Sweeper:
        kept = self.recorder.kept
        if not self.recorder.keeps_graphs:
            return stagewise_sweeper(problem, forward, recording, kept)
        sweeper = Sweeper.of(problem, forward, recording, is_stagewise=self._mode == "stagewise")
        self._stats.kept = 0 if kept is None else kept.steps
        if kept is None or not kept.steps or self._mode == "stagewise":
            return sweeper
        refinement = sweeper.refinement
        if refinement is not None:
            open_step = partial(giving_way, kept, refinement.open_step)
            refinement = replace(refinement, open_step=open_step)
        return Sweeper(sweeper.open_tape, partial(with_kept_graphs, kept), refinement)

    def _choose(self, mode: str) -> None:
        self._mode = mode
        self._stats.gradient = mode
        self._stats.checkpoints = self._slots[mode]

    def _count_slots(self, problem: Problem, choices: int | None) -> None:
        """`choices` are those of the step that has the most stages, if that is known."""
        recorder = self.recorder
        states = allocated_bytes(problem.z0) * (1 + problem.stepper.carried_states)
        self._per_checkpoint = states + 2 * recorder.snapshot_bytes()
        if problem.stepper.has_many_stages:
            modes = ["stagewise"]
        elif self._whole_step_factor is not None:
            modes = ["aca"]
        else:
            modes = list(_STEP_COST)
        factor = self._whole_step_factor or 1
        self._needs = {
            mode: int(factor * _working_bytes(problem, self._footprint, recorder, mode, choices))
            for mode in modes
        }
        self._slots = {
            mode: (self._total - need) // max(self._per_checkpoint, 1)
            for mode, need in self._needs.items()
            if self._total - need >= self._per_checkpoint
        }

    def _require_slots(self, problem: Problem) -> None:
        if not self._slots:
            raise _too_small(problem.options, min(self._needs.values()) + self._per_checkpoint)

    def _open_graphs(self, problem: Problem) -> KeptEvaluations[KeptEvaluation]:
        """Room for the graphs of evaluations. It includes that for recomputing a step."""
        per_step = problem.stepper.stages_held(problem.interpolates)
        if problem.gradient_control is not None:
            per_step += 1  # an error estimate may need another stage
        lent_bytes = per_step * self._footprint.graph + _substep_bytes(problem, self.recorder)
        each = max(self._footprint.kept_graph + self.recorder.snapshot_bytes(), 1)
        end = problem.extent.end

        def room(n: int) -> int:
            # Checkpoints come first. One saves as much time as a step's graph, in far less memory.
            spare = self._total - self._needs["aca"] - (n + 1) * self._per_checkpoint
            count = (spare + lent_bytes) // each
            if spare < 0 or count < per_step:
                return 0
            times = self._stats.step_times
            if n < _SETTLING_STEPS or times[-1] == times[-2]:
                return count
            # Building a graph takes time, which is lost if the graph has to give way to later ones.
            to_come = abs(end - times[-1]) / abs(times[-1] - times[-2])
            return 0 if _MARGIN * (count / per_step + 1) < to_come < math.inf else count

        return KeptEvaluations(room, lent=math.ceil(lent_bytes / each))

    def _open_slopes(self, problem: Problem) -> KeptEvaluations[KeptEvaluation]:
        """Room for the slopes of evaluations, in all that the checkpoints leave over."""
        each = slope_bytes(problem, self.recorder)

        def room(n: int) -> int:
            spare = self._total - self._needs["stagewise"] - (n + 1) * self._per_checkpoint
            return max(spare // each, 0)

        return KeptEvaluations(room)

    def _fastest(self, steps: int, stored: Sequence[int] | None = None) -> str:
        """The fastest mode for this many steps. A finished forward pass has `stored` positions."""

        def cost(mode: str) -> int:
            slots = self._slots[mode]
            if stored is None:
                positions = best_positions(steps, slots)
            else:
                positions = thinned(stored, steps, slots)
            return _STEP_COST[mode] * steps + reversal_advances(positions, steps - 1, slots)

        return min(self._slots, key=cost)


def _working_bytes(
    problem: Problem, footprint: Footprint, recorder: Recorder, mode: str, choices: int | None
) -> int:
    """The most that the backward pass holds apart from checkpoints; the forward pass holds less."""
    stages = problem.stepper.stages_held(problem.interpolates, choices)
    if problem.gradient_control is None:
        return _step_bytes(problem, footprint, recorder, mode, stages)
    errors = _ERROR_STATES * allocated_bytes(problem.z0)
    errors += allocated_bytes(recorder.used())  # the step's share, until it has passed its check
    # An error estimate may need another stage.
    step = _step_bytes(problem, footprint, recorder, mode, stages + 1)
    return step + errors + _substep_bytes(problem, recorder)


def _substep_bytes(problem: Problem, recorder: Recorder) -> int:
    """The memory that only a split step needs: its interpolant, and its outputs' share."""
    if problem.gradient_control is None:
        return 0
    states = problem.stepper.stages_held(True) + 1
    of_outputs = allocated_bytes(recorder.used()) if problem.interpolates else 0
    return states * allocated_bytes(problem.z0) + of_outputs


def _gradient_bytes(recorder: Recorder) -> int:
    """The totals, and the shares that are on their way there."""
    tensors = recorder.used()
    totals = allocated_bytes(tensors, least_itemsize=4)
    if sum(x.numel() * x.itemsize for x in tensors) <= LARGE_GRADIENTS:
        return (1 + _SHARES_AT_ONCE) * totals
    largest = max(allocated_bytes([x], least_itemsize=4) for x in tensors)
    return totals + _SHARES_AT_ONCE * min(LEFT_TO_AUTOGRAD + largest, totals)


def _step_bytes(
    problem: Problem, footprint: Footprint, recorder: Recorder, mode: str, stages: int
) -> int:
    """The most that the pullback of a step with this many stages holds, without error control."""
    stepper = problem.stepper
    options = problem.options
    state = allocated_bytes(problem.z0)
    per_stage = 1  # in states; a stage's value is freed as its cotangent is made
    snapshots = 3
    if mode == "aca":
        graphs = stages
    else:  # one graph at a time, and each stage saves its input and its side effects
        graphs = 1
        per_stage += 1
        snapshots += stages
    if problem.interpolates:
        per_stage += 1
    if problem.scales_stages:
        per_stage += 1
    states = per_stage * stages + _SWEEP_STATES * (1 + stepper.carried_states)
    batch_dims = 1 if options.per_sample else 0
    states += stepper.extra_states(sum(real_size(x, batch_dims) for x in problem.z0))
    if options.event is not None:
        states += 3 * (stages + 1)  # the last step's interpolant, a copy and its cotangent
    if options.readout is None:
        states += 3 * problem.copied_outputs
    else:  # one output at a time, with a sum and a share for each row of the interpolant
        states += 3 + 2 * (stages + 2)
    return (
        (graphs - 1) * footprint.graph
        + stages * max(footprint.result - state, 0)  # a slope may be a view of a larger tensor
        + states * state
        + snapshots * recorder.snapshot_bytes()
        + _one_graph_bytes(footprint, recorder, state)
    )


def _one_graph_bytes(footprint: Footprint, recorder: Recorder, state: int) -> int:
    """What any backward pass holds: one evaluation's graph, the kernels' scratch, the gradients."""
    largest = max(footprint.largest, state)
    return (
        footprint.graph
        + footprint.other_graphs
        + footprint.recomputed
        + 2 * footprint.workspace  # a backward kernel may take more than the forward one
        + max(_SCRATCH_TENSORS * largest, footprint.peak - footprint.graph + 2 * largest)
        + _gradient_bytes(recorder)
        + 2 * recorder.copied_bytes()
        + _SMALL_CHANGE
    )


def slots_for_one_call(
    options: Options, z0: State, footprint: Footprint, recorder: Recorder
) -> int:
    """How many checkpoints fit into the budget, where a step is one call, as in a scan."""
    state = allocated_bytes(z0)
    snapshot = recorder.snapshot_bytes()
    need = _one_graph_bytes(footprint, recorder, state) + footprint.result
    need += (_SWEEP_STATES + 1) * state + 3 * snapshot
    per_checkpoint = max(state + 2 * snapshot, 1)
    slots = ((budget_bytes(options.memory_budget) or 0) - need) // per_checkpoint
    if slots < 1:
        raise _too_small(options, need + per_checkpoint)
    return slots


def _too_small(options: Options, least: int) -> OptionError:
    return OptionError(
        f"memory_budget must be at least {least} bytes ({least / 2**20:.3g} MiB) here, but is "
        f"{options.memory_budget!r}."
    )
