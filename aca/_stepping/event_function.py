"""The `event` option as the solver calls it: on flat states, with its result checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._problem.field import Field, call_user
from aca._problem.options import Options
from aca._problem.state import describe
from aca._torch.transforms import transforms_active
from aca.solvers.combine import Scalar, State
from aca.solvers.transfer import upload

EXACT_DERIVATIVES = 3
"""The order up to which the derivatives of an event's time are exact."""

FLAT_EVENT = (
    "event does not change where it fires, so that time has no gradient. Write it as a continuous "
    "function that crosses zero, such as z - level in place of a comparison."
)


class EventFunction:
    """Returns the components along a last axis, which follows the batch axis if there is one."""

    shape: torch.Size
    """The shape of the function's own result."""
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
            self._check_first(values)
        return values.reshape(*self._batch, len(self.directions)).to(self.directions.dtype)

    def _check_first(self, values: Any) -> None:
        has_values = isinstance(values, Tensor) and 0 not in values.shape[len(self._batch) :]
        if not (has_values and values.is_floating_point()):
            came = values.dtype if has_values else describe(values)
            raise OptionError(f"event must return a real floating tensor, but returned {came}.")
        if hasattr(self, "shape"):
            raise OptionError(
                f"event returned shape {list(self.shape)}, and later {list(values.shape)}."
            )
        if values.shape[: len(self._batch)] != self._batch:
            raise OptionError(
                f"With per_sample, event must return shape [{self._batch[0]}] or "
                f"[{self._batch[0]}, K], but returned {list(values.shape)}."
            )
        count = values.shape[len(self._batch) :].numel()
        dtype = torch.promote_types(values.dtype, torch.float32)
        directions = upload(self._direction, dtype, values.device).detach().reshape(-1)
        if len(directions) not in (1, count):
            raise OptionError(
                f"event_direction must be one value, or one for each of event's {count} "
                f"components, but has {len(directions)}."
            )
        self.shape, self.directions = values.shape, directions.expand(count)


def derivative(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """The derivative of each element of the result by the same element of `at`, without a graph."""
    if transforms_active():
        return torch.func.grad(lambda x: function(x).sum())(at.detach()).detach()
    with torch.enable_grad():
        at = at.detach().requires_grad_()
        total = function(at).sum()
    if not total.requires_grad:
        return torch.zeros_like(at)
    # The event's own tensors may hang on a graph that the caller has yet to use.
    return torch.autograd.grad(total, at, retain_graph=True, materialize_grads=True)[0]


def refuse_gradient(results: list[Tensor], reason: str) -> None:
    """Raise once these results are differentiated."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise OptionError(reason)

    if transforms_active():  # forward mode runs no hook
        raise OptionError(reason)
    for result in results:
        if result.grad_fn is not None:
            result.register_hook(refuse)
