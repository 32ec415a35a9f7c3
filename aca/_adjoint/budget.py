"""Spending `memory_budget` on the fastest plan: a pullback, checkpoints, and then kept graphs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from aca._adjoint.backward import Sweeper
from aca._adjoint.drivers import ForwardPass
from aca._adjoint.kept_graphs import (
    BudgetRecorder,
    KeptGraph,
    KeptGraphs,
    giving_way,
    with_kept_graphs,
)
from aca._adjoint.plan import MemoryPlan
from aca._adjoint.schedules import best_positions, reversal_advances, thinned
from aca._adjoint.stores import StoreSome
from aca._adjoint.tape import StepLog
from aca._errors import OptionError
from aca._field.reach import Captured
from aca._field.recorder import Inspector, Recorder, Recording
from aca._field.state import flatten
from aca._field.watchers import Arguments, DispatchWatcher, Keywords
from aca._options import budget_bytes
from aca._problem.problem import Problem
from aca._stats import Stats
from aca._torch.autograd import (
    Operator,
    StorageWeakRef,
    result_types,
    saved_by,
    saved_tensor_hooks_active,
    storage_id,
)
from aca._torch.graphs import Survey
from aca.solvers.algebra import State, real_size
from aca.solvers.stepper import Invoke, Transform

_SCRATCH_TENSORS = 4  # a kernel's operands, result and workspace, in units of the largest tensor
_GRADIENT_COPIES = 3  # the total, one step's part, and one evaluation's
_SWEEP_STATES = 5  # a step's two ends, its replayed end, and their cotangents
_ERROR_STATES = 4  # error estimates and their cotangents
_ERROR_GRADIENT_COPIES = 2  # the total to go back to, and the errors of a step's part
_SMALL_CHANGE = 16 * 1024  # times, norms and generator states
_SETTLING_STEPS = 8  # after these, a step's length tells how many are to come
_MARGIN = 2  # by which that may be too high
_STEP_COST = {"aca": 3, "stagewise": 4}  # in graph-free steps
_BLOCK = 512  # an accelerator's allocator rounds each tensor up to this many bytes


class Budget(MemoryPlan):
    """Works out how many checkpoints each gradient mode can afford, and picks the fastest mode."""

    recorder: BudgetRecorder

    def __init__(
        self, problem: Problem, captured: Captured, stats: Stats, inspector: Inspector | None
    ) -> None:
        self._footprint = Footprint(inspector)
        learned_times = problem.given_learned_times()
        recorder = BudgetRecorder(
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

        # Hooks would hide a write into a saved tensor, and an outer checkpoint wants no graph kept.
        may_keep = self._whole_step_factor is None and not saved_tensor_hooks_active()
        if may_keep and "aca" in self._slots:
            self.recorder.kept = self._open_graphs(problem)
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
        sweeper = Sweeper.of(problem, forward, recording, is_stagewise=self._mode == "stagewise")
        kept = self.recorder.kept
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
            least = min(self._needs.values()) + self._per_checkpoint
            raise OptionError(
                f"memory_budget must be at least {least} bytes ({least / 2**20:.3g} MiB) for this "
                f"solve, but is {problem.options.memory_budget!r}."
            )

    def _open_graphs(self, problem: Problem) -> KeptGraphs[KeptGraph]:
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

        return KeptGraphs(room, lent=math.ceil(lent_bytes / each))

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
    errors += _ERROR_GRADIENT_COPIES * _gradient_bytes(recorder)
    # An error estimate may need another stage.
    step = _step_bytes(problem, footprint, recorder, mode, stages + 1)
    return step + errors + _substep_bytes(problem, recorder)


def _substep_bytes(problem: Problem, recorder: Recorder) -> int:
    """The memory that only a split step needs: its interpolant, and a substep's gradients."""
    if problem.gradient_control is None:
        return 0
    states = problem.stepper.stages_held(True) + 1
    return states * allocated_bytes(problem.z0) + _gradient_bytes(recorder)


def _gradient_bytes(recorder: Recorder) -> int:
    return allocated_bytes(recorder.used(), least_itemsize=4)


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
    states += 3 * problem.copied_outputs
    largest = max(footprint.largest, state)
    return (
        graphs * footprint.graph
        + stages * max(footprint.result - state, 0)  # a slope may be a view of a larger tensor
        + footprint.other_graphs
        + 2 * footprint.workspace  # a backward kernel may take more than the forward one
        + max(_SCRATCH_TENSORS * largest, footprint.peak - footprint.graph + 2 * largest)
        + states * state
        + _GRADIENT_COPIES * _gradient_bytes(recorder)
        + snapshots * recorder.snapshot_bytes()
        + 2 * recorder.copied_bytes()
        + _SMALL_CHANGE
    )


# The memory that one evaluation of the field needs, measured on the first.


class Footprint(Inspector):
    """Watches the first evaluation, and measures its memory in bytes."""

    def __init__(self, inner: Inspector | None) -> None:
        self.inner = inner
        self.graph = 0
        """The bytes that the evaluation's graph holds."""
        self.kept_graph = 0
        """The same, together with the evaluation's input and result."""
        self.result = 0
        """The new memory that its result keeps alive."""
        self.other_graphs = 0
        """The bytes that the graphs of the event and reset functions called so far hold."""
        self.largest = 0
        """The largest tensor that it makes, or whose gradient it needs."""
        self.workspace = 0
        """The most that one of its kernels takes for itself on a GPU."""
        self.peak = 0
        """The most that it holds at once, with or without a graph."""

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        allocations = _Allocations(self, t.device)
        # A fused TorchScript graph would hide the tensors that it saves.
        with torch.jit.optimized_execution(False), DispatchWatcher(allocations):
            slope = super().watch(invoke, transform, t, z)
        self._inputs = dict(map(_storage, z))
        self._made = allocations.alive()
        self.result = sum(self._new(slope).values())
        return slope

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        # The graph also holds any leaf that the evaluation has made for its own use.
        saved = self._saved(found, captured) | self._new(found.tensors)
        self.graph = sum(saved.values())
        self.kept_graph = sum((saved | self._inputs).values()) + self.result

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        self.other_graphs += sum(self._saved(found, captured).values())

    def _new(self, tensors: Iterable[Tensor]) -> dict[int, int]:
        """By address, the size of each of the tensors' storages that the evaluation has made."""
        return {address: size for address, size in map(_storage, tensors) if address in self._made}

    def _saved(self, found: Survey, captured: Iterable[Tensor]) -> dict[int, int]:
        """By address, the size of each storage that only the graph holds. Updates `largest`."""
        saved = dict(_storage(tensor) for node in found.nodes for tensor in saved_by(node))
        older_tensors = [*filter(_is_plain, captured), *found.tensors]
        existing = {_storage(tensor).address for tensor in older_tensors}
        for dtype, shape in result_types(found.nodes):
            self.largest = max(self.largest, dtype.itemsize * math.prod(shape))
        return {address: size for address, size in saved.items() if address not in existing}


class _Storage(NamedTuple):
    """The memory that a tensor keeps alive."""

    address: int
    size: int


class _Allocations:
    """Follows the memory that operators take, and tells the footprint."""

    def __init__(self, footprint: Footprint, device: torch.device) -> None:
        self._footprint = footprint
        self._device = device
        self._live: list[tuple[StorageWeakRef, _Storage]] = []
        """The storages that operators have made."""

    def alive(self) -> set[int]:
        return {storage.address for ref, storage in self._live if not ref.expired()}

    def __call__(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        before = _allocated_so_far(self._device)
        result = op(*args, **kwargs)
        allocated = _allocated_so_far(self._device) - before
        given = {_storage(x).address for x in flatten([args, kwargs]) if isinstance(x, Tensor)}
        made = [x for x in flatten(result) if _is_plain(x) and _storage(x).address not in given]
        self._live = [(ref, storage) for ref, storage in self._live if not ref.expired()]
        self._live += [(StorageWeakRef(x.untyped_storage()), _storage(x)) for x in made]

        footprint = self._footprint
        workspace = allocated - sum(_storage(x).size for x in made)
        footprint.workspace = max(footprint.workspace, workspace)
        sizes = [storage.size for _, storage in self._live]
        footprint.peak = max(footprint.peak, sum(sizes))
        footprint.largest = max([footprint.largest, *sizes])
        return result


def _is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a dense tensor of no subclass, and so has a storage."""
    if not isinstance(value, Tensor):
        return False
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _storage(tensor: Tensor) -> _Storage:
    if not _is_plain(tensor):
        return _Storage(id(tensor), tensor.numel() * tensor.itemsize)
    storage = tensor.untyped_storage()
    return _Storage(storage_id(storage), _rounded(storage.nbytes(), tensor.device))


def allocated_bytes(tensors: Iterable[Tensor], least_itemsize: int = 1) -> int:
    return sum(_rounded(x.numel() * max(x.itemsize, least_itemsize), x.device) for x in tensors)


def _rounded(size: int, device: torch.device) -> int:
    if device.type == "cpu":
        return size
    blocks = (size + _BLOCK - 1) // _BLOCK
    return blocks * _BLOCK


def _allocated_so_far(device: torch.device) -> int:
    """All that CUDA's allocator has ever handed out, which includes the workspaces of cuDNN."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
