"""Spending `memory_budget` on the fastest plan: a pullback, checkpoints, and then kept graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.schedules import best_positions, reversal_advances, thinned
from aca._adjoint.stores import KeepSome
from aca._adjoint.tape import StepLog
from aca._errors import OptionError
from aca._field.kept_graphs import KeptGraph, KeptGraphs
from aca._field.recorder import Recorder, Watcher
from aca._field.state import flatten
from aca._options import budget_bytes
from aca._problem.problem import Problem
from aca._stats import Stats
from aca._torch.autograd import (
    StorageWeakRef,
    TorchDispatchMode,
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
_COMPILED = 1.25  # times an eager step's memory
_SETTLING_STEPS = 8  # after these, a step's length tells how many are to come
_MARGIN = 2  # by which that may be too high
_STEP_COST = {"aca": 3, "stagewise": 4}  # in graph-free steps


class Budget:
    """Works out how many checkpoints each gradient mode can afford, and picks the fastest mode."""

    def __init__(self, problem: Problem, footprint: Footprint, recorder: Recorder) -> None:
        self._problem, self._footprint, self._recorder = problem, footprint, recorder
        self.kept: KeptGraphs[Any] | None = None
        """The graphs that it has made room for."""
        self.is_compiled = bool(problem.options.compile)
        """Whether there is room for compiled steps, if those were asked for."""
        has_resets = bool(problem.field.call.others) or problem.constraints is not None
        self._is_provisional = has_resets or problem.stepper.has_many_stages
        """Whether only the forward pass can show all that is needed."""
        try:
            self._count_slots(None)
        except OptionError:
            if not self.is_compiled:
                raise
            self.run_eagerly()

    def run_eagerly(self) -> None:
        self.is_compiled = False
        self._count_slots(None)

    def _count_slots(self, choices: Any) -> None:
        problem = self._problem
        recorder = self._recorder
        given = self._problem.options.memory_budget
        total, state = budget_bytes(given) or 0, allocated_bytes(problem.z0)
        per_checkpoint = (
            state * (1 + problem.stepper.carried_states) + 2 * recorder.snapshot_bytes()
        )
        modes = ["stagewise"] if problem.stepper.has_many_stages else _STEP_COST
        fixed = {
            mode: _working_bytes(problem, self._footprint, recorder, mode, choices)
            for mode in modes
        }
        if self.is_compiled:  # it differentiates whole steps, unless they have many stages
            fixed = {mode: int(_COMPILED * fixed[mode]) for mode in list(modes)[:1]}
        self._spare, self._per_checkpoint = total - fixed.get("aca", total), per_checkpoint
        self.slots = {
            mode: (total - size) // max(per_checkpoint, 1)
            for mode, size in fixed.items()
            if total - size >= per_checkpoint
        }
        if not self.slots and self._is_provisional and not self.is_compiled:
            # Go on in the least memory, so that the error can name a budget that will do.
            self.slots = {min(fixed, key=fixed.__getitem__): 1}
        if not self.slots:
            least = min(fixed.values()) + per_checkpoint
            raise OptionError(
                f"memory_budget must be at least {least} bytes ({least / 2**20:.3g} MiB) for this "
                f"solve, but is {given!r}."
            )

    def open_store(self, stats: Stats) -> KeepSome:
        self._steps = steps = self._problem.count_steps()
        # Without a count, store for the mode with the most slots; `close_store` can drop some.
        mode = (
            max(self.slots, key=self.slots.__getitem__) if steps is None else self._fastest(steps)
        )
        stats.gradient, stats.checkpoints = mode, self.slots[mode]
        self._store = KeepSome(stats, self.slots[mode], steps)
        return self._store

    @property
    def allows_graphs(self) -> bool:
        # Hooks would hide a write into a saved tensor, and an outer checkpoint wants no graph kept.
        return "aca" in self.slots and not saved_tensor_hooks_active()

    def open_graphs(self, stats: Stats) -> KeptGraphs[KeptGraph]:
        """Room for the graphs of evaluations. It includes that for recomputing a step."""
        problem, footprint, recorder = self._problem, self._footprint, self._recorder
        stages = problem.stepper.stages_held(problem.interpolates) + bool(problem.gradient_control)
        lent_bytes = stages * footprint.graph + _substep_bytes(problem, recorder)
        each = footprint.kept_graph + recorder.snapshot_bytes()
        room = self._room(stats, each, stages, lent_bytes)
        self.kept = KeptGraphs(room, lent=math.ceil(lent_bytes / max(each, 1)))
        return self.kept

    def _room(
        self, stats: Stats, each: int, per_step: int, lent_bytes: int
    ) -> Callable[[int], int]:
        end = self._problem.extent.end

        def room(n: int) -> int:
            # Checkpoints come first. One saves as much time as a step's graph, in far less memory.
            spare = self._spare - (n + 1) * self._per_checkpoint
            if spare < 0 or (count := (spare + lent_bytes) // max(each, 1)) < per_step:
                return 0
            times = stats.step_times
            if n < _SETTLING_STEPS or not (h := abs(times[-1] - times[-2])):
                return count
            # Building a graph takes time, which is lost if the graph has to give way to later ones.
            to_come = abs(end - times[-1]) / h
            return 0 if _MARGIN * (count / per_step + 1) < to_come < math.inf else count

        return room

    def close_store(self, log: StepLog, stats: Stats) -> str:
        """Choose the mode for good, now that the forward pass is over."""
        steps, choices = log.steps, log.choices
        if self._is_provisional:  # now the longest step and the resets are known
            self._is_provisional = False
            self._count_slots(max(choices.values(), default=None))
        if (kept := self.kept) is not None:
            kept.capacity = kept.room(steps - 1)
        mode = self._fastest(steps, self._store.stored(steps) if self._steps is None else None)
        stats.gradient, stats.checkpoints = mode, self.slots[mode]
        self._store.shrink(self.slots[mode], steps)
        return mode

    def _fastest(self, steps: int, stored: Sequence[int] | None = None) -> str:
        """The fastest mode for this many steps. `stored` is what a finished forward pass kept."""

        def cost(mode: str) -> int:
            slots = self.slots[mode]
            kept = best_positions(steps, slots) if stored is None else thinned(stored, steps, slots)
            return _STEP_COST[mode] * steps + reversal_advances(kept, steps - 1, slots)

        return min(self.slots, key=cost)


def _working_bytes(
    problem: Problem, footprint: Footprint, recorder: Recorder, mode: str, choices: Any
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
    """What only a step that is split needs: its interpolant, and a substep's gradients."""
    if problem.gradient_control is None:
        return 0
    states = problem.stepper.stages_held(True) + 1
    return states * allocated_bytes(problem.z0) + _gradient_bytes(recorder)


def _gradient_bytes(recorder: Recorder) -> int:
    return allocated_bytes(recorder.used(), least_itemsize=4)


def _step_bytes(
    problem: Problem, footprint: Footprint, recorder: Recorder, mode: str, stages: int
) -> int:
    stepper, options = problem.stepper, problem.options
    state = allocated_bytes(problem.z0)
    graphs, snapshots = (stages, 3) if mode == "aca" else (1, 3 + stages)
    # A stage's value is freed as its cotangent is made. "stagewise" also keeps the stage's input.
    per_stage = 1 + (mode == "stagewise") + problem.interpolates + problem.scales_stages
    states = per_stage * stages + _SWEEP_STATES * (1 + stepper.carried_states)
    states += stepper.extra_states(sum(real_size(x, int(options.per_sample)) for x in problem.z0))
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

_BLOCK = 512  # an accelerator's allocator rounds each tensor up to this many bytes


class Footprint(Watcher):
    """Watches the first evaluation, and measures its memory in bytes."""

    def __init__(self, inner: Watcher | None) -> None:
        self.inner = inner
        self.graph = 0
        """The bytes that the evaluation's graph keeps."""
        self.kept_graph = 0
        """The same, together with the evaluation's input and result."""
        self.result = 0
        """The new memory that its result keeps alive."""
        self.other_graphs = 0
        """The bytes that the graphs of the event and reset functions called so far keep."""
        self.largest = 0
        """The largest tensor that it makes, or whose gradient it needs."""
        self.workspace = 0
        """The most that one of its kernels takes for itself on a GPU."""
        self.peak = 0
        """The most that it holds at once, with or without a graph."""

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        # A fused TorchScript graph would hide the tensors that it saves.
        with torch.jit.optimized_execution(False), _Allocations(self, t.device) as allocations:
            slope = super().watch(invoke, transform, t, z)
        self._inputs, self._made = dict(map(_storage, z)), allocations.alive()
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
        return {address: size for address, size in map(_storage, tensors) if address in self._made}

    def _saved(self, found: Survey, captured: Iterable[Tensor]) -> dict[int, int]:
        saved = dict(_storage(tensor) for node in found.nodes for tensor in saved_by(node))
        existing = {
            _storage(tensor)[0] for tensor in [*filter(_is_plain, captured), *found.tensors]
        }
        results = (result for node in found.nodes for result in result_types(node))
        self.largest = max([self.largest, *(d.itemsize * math.prod(shape) for d, shape in results)])
        return {address: size for address, size in saved.items() if address not in existing}


class _Allocations(TorchDispatchMode):
    def __init__(self, footprint: Footprint, device: torch.device) -> None:
        super().__init__()
        self._footprint, self._device = footprint, device
        self._live: list[tuple[StorageWeakRef, int, int]] = []
        """For each storage that an operation has made, also its address and its size."""

    def alive(self) -> set[int]:
        return {address for storage, address, _ in self._live if not storage.expired()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _allocated_so_far(self._device)
        result = op(*args, **(kwargs or {}))
        total = _allocated_so_far(self._device) - before
        given = {_storage(x)[0] for x in flatten([args, kwargs]) if isinstance(x, Tensor)}
        made = [x for x in flatten(result) if _is_plain(x) and _storage(x)[0] not in given]
        self._live = [entry for entry in self._live if not entry[0].expired()]
        self._live += [(StorageWeakRef(x.untyped_storage()), *_storage(x)) for x in made]
        sizes, footprint = [size for *_, size in self._live], self._footprint
        footprint.workspace = max(footprint.workspace, total - sum(_storage(x)[1] for x in made))
        footprint.peak = max(footprint.peak, sum(sizes))
        footprint.largest = max([footprint.largest, *sizes])
        return result


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _storage(tensor: Tensor) -> tuple[int, int]:
    """An identity for the memory that a tensor keeps alive, and its size."""
    if not _is_plain(tensor):
        return id(tensor), tensor.numel() * tensor.itemsize
    storage = tensor.untyped_storage()
    return storage_id(storage), _rounded(storage.nbytes(), tensor.device)


def allocated_bytes(tensors: Iterable[Tensor], least_itemsize: int = 1) -> int:
    return sum(_rounded(x.numel() * max(x.itemsize, least_itemsize), x.device) for x in tensors)


def _rounded(size: int, device: torch.device) -> int:
    return size if device.type == "cpu" else -(-size // _BLOCK) * _BLOCK


def _allocated_so_far(device: torch.device) -> int:
    """All that CUDA's allocator has ever handed out, which includes the workspaces of cuDNN."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
