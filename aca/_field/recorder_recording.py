"""What the forward pass has learned about a field."""

from __future__ import annotations

from contextvars import Context
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from aca._field.field import Field
from aca._field.probe_late_values import LateValues
from aca._field.recorder_precision import Precision
from aca._field.side_effects_effects import SideEffects


@dataclass(frozen=True)
class Recording:
    """All that it takes to call a field again."""

    field: Field
    effects: SideEffects
    precision: Precision
    tensors: list[Tensor]
    """The tensors that the field used and that require grad."""
    versions: list[int | None]
    """Their version counters after the forward pass; None for those that the field writes."""
    constants: set[int]
    """The ids of the captured tensors that required no grad."""
    shares_graphs: bool
    """Whether an evaluation may use a graph that is not its own, such as a cached value's."""
    keeps_values: bool
    """Whether the field is known to keep differentiable values, or to cache them."""
    has_graph: bool
    """Whether the forward pass kept its graph, so that a replay only checks the steps."""
    context: Context
    """With `default_device`, what the thread of a backward pass would otherwise lack."""
    default_device: torch.device
    parametrizations: Any = None
    """The cache of `parametrize.cached()`, if the forward pass ran inside that."""
    late: LateValues | None = None
    kept_steps: int = 0
    """How many steps have `KeptGraphs`, which hold the field's tensors themselves."""
    draws_elsewhere: bool = False
    """Whether it has been seen to draw from Python's or NumPy's global generator."""
    has_shift: bool = False
    """Whether the last of `tensors` is not the field's, but carries the gradients of the times."""

    @property
    def may_reuse_graphs(self) -> bool:
        """Whether the stages of a replayed step may share a value that the field has cached."""
        return self.shares_graphs or self.late is not None or (self.has_graph and self.keeps_values)

    @property
    def field_tensors(self) -> list[Tensor]:
        return self.tensors[:-1] if self.has_shift else self.tensors

    def with_shift(self, shift: Tensor) -> Recording:
        tensors, versions = [*self.tensors, shift], [*self.versions, None]
        return replace(self, tensors=tensors, versions=versions, has_shift=True)
