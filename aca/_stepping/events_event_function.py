"""The `event` option as the solver calls it: on flat states, with its result checked."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Field, call_user
from aca._field.state import describe
from aca._options import Options
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.transfer import upload


class EventFunction:
    """Returns the components along a last axis, which follows the batch axis if there is one."""

    shape: torch.Size
    """The shape of the function's first result."""
    directions: Tensor
    """`event_direction` for each component. Both of these are known after the first call."""

    def __init__(self, options: Options, field: Field) -> None:
        assert options.event is not None
        self._function, self._field = options.event, field
        self._direction = options.event_direction
        self._batch = field.layout.shapes[0][: int(options.per_sample)]

    def __call__(self, t: Scalar, z: State) -> Tensor:
        return self.invoke(self._field.time(t), self._field.layout.demote([x.clone() for x in z]))

    def invoke(self, t: Tensor, z: State) -> Tensor:
        """The same for a time and members that the function may write into, in its own dtypes."""
        values = call_user("event", self._function, t, self._field.layout.nest(z))
        if getattr(values, "shape", None) != getattr(self, "shape", ...):
            self._check(values)
        return values.reshape(*self._batch, len(self.directions)).to(self.directions.dtype)

    def fires_at_start(self, values: Tensor) -> Tensor:
        """Which components fire where the solve begins. Those with a direction never do."""
        return (values == 0) & (self.directions == 0)

    def _check(self, values: Any) -> None:
        has_values = isinstance(values, Tensor) and 0 not in values.shape[len(self._batch) :]
        if not (has_values and values.is_floating_point()):
            came = values.dtype if has_values else describe(values)
            raise OptionError(f"event must return a real floating tensor, but returned {came}.")
        if values.shape[: len(self._batch)] != self._batch:
            raise OptionError(
                f"With per_sample, event must return shape [{self._batch[0]}] or "
                f"[{self._batch[0]}, K], but returned {list(values.shape)}."
            )
        count = values.shape[len(self._batch) :].numel()
        if hasattr(self, "shape"):
            if count == len(self.directions):  # such as [1] and then []
                return
            raise OptionError(
                f"event returned shape {list(self.shape)}, and later {list(values.shape)}."
            )
        dtype = torch.promote_types(values.dtype, torch.float32)
        directions = upload(self._direction, dtype, values.device).detach().reshape(-1)
        if len(directions) not in (1, count):
            raise OptionError(
                f"event_direction must be one value, or one for each of event's {count} "
                f"components, but has {len(directions)}."
            )
        self.shape, self.directions = values.shape, directions.expand(count)
