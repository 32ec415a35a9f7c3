"""The field of the forward pass: it evaluates without a graph, and notes what a replay needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._field.field import OtherFunction, without_graph
from aca._field.kept_graphs import KeptGraph, KeptGraphs
from aca._field.probe import Probe
from aca._field.probe_late_values import LateValues
from aca._field.reach import Captured
from aca._field.recorder_precision import Precision, uncached_casts, without_inference_kernels
from aca._field.recorder_recording import Recording
from aca._field.recorder_watcher import Watcher
from aca._field.side_effects_effects import SideEffects, Snapshot
from aca._field.side_effects_sharing import claim
from aca._problem.problem import Problem
from aca._torch.autograd import parametrization_cache, saved_tensor_hooks_active, versions
from aca._torch.graphs import Survey
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.stepper import Invoke, Transform


class Mark(NamedTuple):
    """The field's side effects at some point of the forward pass."""

    serial: int
    """The evaluations so far, plus one for each time that other code changed the side effects."""
    snapshot: Snapshot


class Recorder:
    """The field of the forward pass, and all that the rest of the package sees of its workings."""

    _captured: Captured
    is_replayable = True
    keeps_graph = False
    kept: KeptGraphs[Any] | None = None
    """Set this, and it is given the evaluations' graphs."""

    def __init__(self, problem: Problem, scope: ExitStack, watcher: Watcher | None) -> None:
        self._field = field = problem.field
        self._watcher, self._given_learned_times = watcher, problem.given_learned_times()

        def walk() -> tuple[set[int], set[int]]:
            self._captured = Captured(field.call)
            return self._captured.owners(), set()

        scope.enter_context(claim(walk))
        self._constants = {i for i, t in self._captured.tensors.items() if not t.requires_grad}
        self._effects = SideEffects(self._captured, field.layout.device)
        self._precision = Precision(field.layout)
        self._probe = Probe(self._captured, self._effects)
        self._first_flags = [bool(watcher) or member.requires_grad for member in problem.z0]
        self._is_watching = True
        self.used, self.autocast = self._probe.used.all, self._precision.autocast
        self.swapped = self._effects.bindings.swapped
        self.rising_slots = self._effects.bindings.counters
        self.serial = 0

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if torch.is_grad_enabled():  # the result has no graph, so its derivatives would be zeros
            raise ReplayError(
                "Grad mode was turned on in the middle of a solve. func and callbacks must leave "
                "it as they found it, and a stepper must differentiate func inside a transform."
            )
        if not self.serial:
            return self._first_call(t, z, transform)
        self.serial += 1
        # The inputs require grad, as they would under backpropagation. They are aliases, since
        # flows call `requires_grad_` on them.
        inputs = [member.detach().requires_grad_() for member in z]
        if type(transform) is OtherFunction:
            read_graph = self._read_other_graph if self._probe.is_new(transform.name) else None
            t = self.probed_time(t, transform.name)
            return self._probe.evaluate(self._field, t, inputs, transform, read_graph)
        kept = self.kept if transform is None and self._probe.may_keep_graphs else None
        if kept is not None and kept.make_room():
            t = self.probed_time(t)
            slope, leaves = self._probe.evaluate_and_keep(self._field, t, inputs)
            if self._probe.may_keep_graphs:
                kept.add(self.serial, KeptGraph(t, inputs, slope, leaves, self.mark().snapshot))
            return without_graph(slope)
        if self._probe.is_needed:
            return self._probe.evaluate(self._field, self.probed_time(t), inputs, transform)
        return without_graph(self._field.evaluate(t, inputs, transform))

    def probed_time(self, t: Scalar, function: str | None = None) -> Scalar:
        """A learned time becomes a leaf, so that the graph shows what is kept of it."""
        if not isinstance(t, Tensor):
            return t
        return t.detach().requires_grad_(function in self._given_learned_times)

    def _first_call(self, t: Scalar, z: State, transform: Transform | None) -> State:
        watcher = self._watcher or Watcher()
        self.first_mark = self._mark = Mark(0, self._effects.snapshot(field_ran=False))
        self.serial = 1

        def watched(invoke: Invoke, t: Tensor, z: State) -> State:
            return watcher.watch(invoke, transform, t, z)

        def read_graph(found: Survey) -> None:
            self._precision.read_graph(found)
            watcher.read_graph(found, self._captured.tensors.values())

        inputs = [
            x.detach().requires_grad_(flag) for x, flag in zip(z, self._first_flags, strict=True)
        ]
        return self._probe.evaluate(self._field, self.probed_time(t), inputs, watched, read_graph)

    def _read_other_graph(self, found: Survey) -> None:
        self._precision.read_graph(found)
        if self._watcher:
            self._watcher.read_other_graph(found, self._captured.tensors.values())

    @property
    def expects_gradients(self) -> bool:
        return self._probe.used.expects_gradients

    def may_not_replay(self) -> bool:
        """Whether the calls so far show that a replay may fail, where that is no error."""
        return False

    def mark(self) -> Mark:
        if self._is_watching:
            field_ran = self._mark.serial != self.serial
            snapshot = self._effects.snapshot(field_ran=field_ran)
            if not field_ran and snapshot is not self._mark.snapshot:
                self.serial += 1
            self._mark = Mark(self.serial, snapshot)
        return self._mark

    def snapshot_bytes(self) -> int:
        """The memory of each snapshot of the side effects that the field has shown so far."""
        self.mark()
        return self._effects.snapshot_bytes

    def copied_bytes(self) -> int:
        return self._effects.buffers.copied_bytes

    @property
    def has_side_effects(self) -> bool:
        self.mark()
        return not self._effects.is_static

    def obstacle(self, counted: set[int]) -> str | None:
        """Why the field cannot be compiled, given the ids of the tensors that it only counts in."""
        self.mark()
        if self._effects.buffers.advancing - counted:
            return "it updates a buffer, as BatchNorm does in training"
        if self._captured.uses_up_values():
            return "it holds an iterator or empties a list, whose later values a graph would miss"
        if self._probe.used.uses_hidden_graph or self._probe.used.has_unreached:
            return "it uses a computed tensor that is out of reach"
        return None

    def keep_first_effects(self) -> None:
        """Let replays start with what the first call has cached. Graphs cannot fill a cache."""
        self.first_mark = Mark(0, self.mark().snapshot)

    def stop_watching(self) -> None:
        """Look for no more tensors or side effects. Only for a field that is known to be pure."""
        self._is_watching = self._probe.is_needed = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # Graph nodes are numbered per thread, so a field's own backward passes must stay here.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(uncached_casts())
            stack.enter_context(without_inference_kernels())
            if saved_tensor_hooks_active():
                # Graphs made in here are dropped at once; an outer checkpoint must not count them.
                # These hooks break `jacrev` in a field, so they come only where others have.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
            try:
                yield
            except BaseException:
                self._effects.buffers.detach()
                raise

    def finish(self) -> Recording:
        probe, tensors = self._probe, self.used()
        self._refuse_unfrozen(tensors)
        captured, late = set(self._captured.tensors), None
        if not probe.is_needed:
            late = LateValues(self._effects, captured, probe.written_buffers) or None
        kept_steps = 0
        if self.kept is not None:
            probe.follow_late_values()
            kept_steps = self.kept.finish(is_usable=probe.may_keep_graphs)
        # An unused non-leaf may be the last solve's result, and holding it would chain all solves
        # together. Its replacement is a clone, since the field may not write into a leaf.
        unused = probe.used.unused_non_leaves()
        with torch.enable_grad():
            self._effects.close({id(x): x.detach().requires_grad_().clone() for x in unused})
        probe.kept.seal_all(may_be_caches=probe.shares_graphs or bool(probe.used.unseen))
        final = [
            None if probe.used.is_written_by_field(tensor) else version
            for tensor, version in zip(tensors, versions(tensors), strict=True)
        ]
        recording = self._recording(tensors, final, probe.kept.exist)
        return replace(recording, late=late, kept_steps=kept_steps)

    def _refuse_unfrozen(self, used: list[Tensor]) -> None:
        for identity in self._constants.difference(map(id, used)):
            x = self._captured.tensors.get(identity)
            if (
                type(x) in (Tensor, torch.nn.Parameter)
                and x is not None
                and x.requires_grad
                and x.is_leaf
            ):
                raise ReplayError(
                    f"A tensor of shape {list(x.shape)} began to require grad in the middle of "
                    "the solve, so its gradient would be lost. Turn that on before the solve."
                )

    def _recording(
        self, tensors: list[Tensor], final: list[int | None], keeps_values: bool
    ) -> Recording:
        self._captured.release()
        self._field.finish()
        return Recording(
            self._field,
            self._effects,
            self._precision,
            tensors,
            final,
            self._constants,
            self._probe.shares_graphs,
            keeps_values or self._probe.shares_graphs,
            self.keeps_graph,
            copy_context(),
            torch.get_default_device(),
            parametrization_cache(),
        )


def _same(tensor: Tensor) -> Tensor:
    return tensor
