"""Differentiable values that outlive the evaluation that made them, such as a logged penalty.

No step's graph holds their part of the gradient. So they are sealed, and the field may not use one
that depends on an earlier call's input.
"""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._field.buffers import ACCUMULATORS, Buffers
from aca._field.probe_used_tensors import UsedTensors
from aca._field.reach import Captured
from aca._field.sealed import any_uses_sealed, seal
from aca._torch.autograd import node_number
from aca._torch.graphs import Survey, survey
from aca.solvers.algebra_combine import State


class KeptValues:
    """Follows the evaluations that run with grad, in the order of its methods."""

    def __init__(self, captured: Captured, buffers: Buffers, used: UsedTensors) -> None:
        self.exist = False
        """Whether the field has been seen to keep a differentiable value."""
        self._buffers, self._used = buffers, used
        self._older = dict(captured.tensors)
        self._past_inputs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._markers: list[Tensor] = []
        self._unsealed: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._accumulators: dict[int, Tensor] = {}

    def note_inputs(self, inputs: State) -> set[int]:
        """Returns the ids of the leaves that belong to this evaluation, and not to the field."""
        own = {id(x): x for x in [*inputs, *self._markers]}
        self._past_inputs.update(own)
        return set(own)

    def refuse_recurrence(self, slope: State, found: Survey) -> None:
        """Raise if the slope depends on an earlier call's input: a replay would lose that path."""
        may_have_a_past = self.exist or found.meets_older_graph
        if (may_have_a_past and self._has_a_past(found)) or _depends_on(slope, self._markers):
            raise ReplayError(
                "func uses a differentiable value from one of its earlier calls or from a reset, "
                "and no single step holds that part of the gradient. Detach the value, make it a "
                'member of the state, or pass gradient="backprop".'
            )

    def follow_buffers(self) -> None:
        """Mark each buffer that gained a graph, to see if the next call reads or overwrites it."""
        written = self._buffers.with_graphs()
        self._accumulators.update({id(x): x for x in written})
        self.exist |= bool(written)
        self._markers = [_mark(buffer) for buffer in self._buffers.detach()]

    def follow(self, alive: Iterable[Tensor], first_node: int) -> None:
        """Seal those of an evaluation's surviving tensors that depend on the state.

        Others keep their graphs for now, since later evaluations may use them.
        """

        def is_made_here(x: Tensor) -> bool:
            is_recent = x.grad_fn is not None and node_number(x.grad_fn) >= first_node
            return id(x) in self._past_inputs or (is_recent and id(x) not in self._older)

        for tensor in [x for x in alive if x.requires_grad and is_made_here(x)]:
            self.exist = True
            if self._has_a_past(survey([tensor], self._used.non_leaves, first_node)):
                seal(tensor)
            else:
                self._unsealed[id(tensor)] = tensor

    def seal_all(self, may_be_caches: bool) -> None:
        """After the forward pass, seal the rest. A cache keeps its graph, for the next solve."""
        ACCUMULATORS.update(self._accumulators)
        for x in [
            *self._accumulators.values(),
            *(() if may_be_caches else self._unsealed.values()),
        ]:
            seal(x)

    def _has_a_past(self, found: Survey) -> bool:
        """Whether a graph starts at an evaluation's input, or at a sealed value."""
        starts_at_input = any(id(tensor) in self._past_inputs for tensor in found.tensors)
        return starts_at_input or any_uses_sealed(found.nodes)


def _mark(buffer: Tensor) -> Tensor:
    """Add a zero leaf to the buffer. The leaf's gradient shows whether a call reads the buffer."""
    marker = torch.zeros_like(buffer, requires_grad=True)
    with torch.enable_grad():
        buffer.add_(marker)
    return marker


def _depends_on(slope: State, leaves: list[Tensor]) -> bool:
    results = [part for part in slope if part.requires_grad]
    if not (results and leaves):
        return False
    # The weights are uneven, since the plain sum of a normalised result has a zero gradient.
    weights = [
        torch.arange(1, x.numel() + 1, device=x.device).to(x).sin().view(x.shape) for x in results
    ]
    gradients = torch.autograd.grad(results, leaves, weights, retain_graph=True, allow_unused=True)
    return any(gradient is not None and bool(gradient.any()) for gradient in gradients)
