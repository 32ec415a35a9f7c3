"""What a solve cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Stats:
    """The counts of one solve. It holds no tensors, so it is safe to keep."""

    nfe_forward: int = 0
    """Evaluations of the field in the forward pass."""
    nfe_backward: int = 0
    """Evaluations in the latest backward pass, which fills this in."""
    accepted: int = 0
    rejected: int = 0
    step_times: list[float] = field(default_factory=list, repr=False)
    """Where the accepted steps begin and end; valid as the `grid` option."""
    checkpoint_bytes: int = 0
    """The most bytes of step inputs that were stored at once."""
    gradient: str = "aca"
    """The gradient mode, as given or as `memory_budget` chose it."""
    checkpoints: int | None = None
    """The limit on stored step inputs, as given or as `memory_budget` chose it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older file lacks the counts that were added since.
        vars(self).update({**vars(Stats()), **state})
