"""The field of the forward pass: it evaluates without a graph, and notes what a replay needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from aca._problem.field import Field, without_graph
from aca._replay.captured import Captured
from aca._replay.effects import SideEffects, Snapshot
from aca._replay.precision import Precision, uncached_casts, without_inference_kernels
from aca._replay.probe import Probe
from aca._torch import saved_tensor_hooks_active, versions
from aca.solvers.combine import Scalar, State


class Mark(NamedTuple):
    serial: int
    """The evaluations so far, plus one for each time that other code changed the effects."""
    snapshot: Snapshot


@dataclass(frozen=True)
class Recording:
    """All that it takes to call a field again."""

    field: Field
    effects: SideEffects
    precision: Precision
    tensors: list[Tensor]
    """The tensors that the field used and that require grad."""
    versions: list[int | None]
    """Theirs at the end of the forward pass; None for those that the field itself writes."""
    constants: set[int]
    """The ids of the reached tensors that required no grad."""
    shares_graphs: bool


class Recorder:
    def __init__(self, field: Field, z0: State) -> None:
        self._field = field
        self.captured = Captured(field.call)
        self._constants = {i for i, t in self.captured.tensors.items() if not t.requires_grad}
        self.effects = SideEffects(self.captured, field.layout.device)
        self.precision = Precision(field.layout)
        self.probe = Probe(self.captured, self.effects)
        self.probe.first_graph_readers.append(self.precision.read_graph)
        self._first_flags = [member.requires_grad for member in z0]
        self._serial = 0
        self._latest_mark: Mark | None = None

    def __call__(self, t: Scalar, z: State) -> State:
        # Aliases, since flows flag their input; flagged, as they would be under backpropagation.
        if self._serial:
            inputs = [member.detach().requires_grad_() for member in z]
        else:
            inputs = [
                x.detach().requires_grad_(f) for x, f in zip(z, self._first_flags, strict=True)
            ]
        self._serial += 1
        if self.probe.is_needed:
            return self.probe.evaluate(self._field, t, inputs)
        return without_graph(self._field.evaluate(t, inputs))

    def flag_all_inputs(self) -> None:
        """Make the first evaluation's graph as large as those of the backward pass."""
        self._first_flags = [True] * len(self._first_flags)

    def mark(self) -> Mark:
        last = self._latest_mark
        field_ran = last is not None and last.serial != self._serial
        snapshot = self.effects.snapshot(field_ran=field_ran)
        if last is not None and not field_ran and snapshot is not last.snapshot and self._serial:
            self._serial += 1
        self._latest_mark = Mark(self._serial, snapshot)
        return self._latest_mark

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(uncached_casts())
            stack.enter_context(without_inference_kernels())
            if saved_tensor_hooks_active():
                # Graphs made in here are dropped at once; an outer checkpoint must not count them.
                # These hooks break `jacrev` in a field, so they come only where others have.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
            try:
                yield
            except BaseException:
                self.effects.buffers.detach()
                raise

    def finish(self) -> Recording:
        probe, tensors = self.probe, self.probe.used()
        # An unused non-leaf may be the last solve's result, which would chain all solves together.
        unused = probe.unused_non_leaves()
        with torch.enable_grad():  # no leaves, since the field may write into them
            self.effects.close({id(x): x.detach().requires_grad_().clone() for x in unused})
        probe.guard_stored_values()
        self.captured.release()
        self._field.finish()
        final = [
            None if probe.is_written_by_field(tensor) else version
            for tensor, version in zip(tensors, versions(tensors), strict=True)
        ]
        return Recording(
            self._field,
            self.effects,
            self.precision,
            tensors,
            final,
            self._constants,
            probe.shares_graphs,
        )


def _same(tensor: Tensor) -> Tensor:
    return tensor
