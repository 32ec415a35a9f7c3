"""The field's Jacobian and time derivative, by autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._graph import leaves_of, nodes_behind
from aca._problem.field import Call, without_graph
from aca._torch.autograd import is_undifferentiable_node, pull_back
from aca.solvers.combine import State
from aca.solvers.stepper import Invoke
from aca.solvers.vector import from_vector, to_vector

_LONGEST_LOOP = 8  # rows; beyond this, one batched backward pass beats a loop of them
_EXPORTS = ("__float__", "__array__", "item", "tolist", "numpy", "detach")


class Linearizer:
    """A `Transform` for one solve. It returns the slope's members, J, ∂f/∂t and any mass.

    `check_start` is given the state, the slope as a vector and J, at the first call.
    """

    def __init__(
        self, call: Call, check_start: Callable[[State, Tensor, Tensor], None] | None
    ) -> None:
        self._call, self._check_start = call, check_start
        self._is_first = self._can_batch = True

    def __call__(self, invoke: Invoke, t: Tensor, z: State) -> State:
        may_keep_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            given = [x if may_keep_graph else x.detach() for x in (to_vector(z), t)]
            point, time = (
                x.clone() if x.requires_grad else x.clone().requires_grad_() for x in given
            )
            watched = time.clone().as_subclass(_WatchedTime)
            slope = invoke(watched, [x.clone() for x in from_vector(point, z)])
            vector = to_vector(slope)
            # The graph is needed only if it leads somewhere besides the two tensors made here.
            keeps_graph = may_keep_graph and (
                any(x.requires_grad for x in given)
                or any(x is not point and x is not time for x in leaves_of([vector]))
            )
            if keeps_graph and self._is_first:
                _require_second_derivative(vector, point)
            jacobian, drift = self._derivatives(vector, point, time, keeps_graph)
        if self._is_first and self._check_start is not None:
            self._check_start(without_graph(z), vector.detach(), jacobian.detach())
        self._is_first = False
        found = [*slope, jacobian, drift[:0] if watched.is_exported else drift]
        mass = [] if self._call.mass is None else [self._call.mass.clone()]
        return (found if keeps_graph else without_graph(found)) + mass

    def _derivatives(
        self, slope: Tensor, point: Tensor, time: Tensor, keeps_graph: bool
    ) -> tuple[Tensor, Tensor]:
        size, inputs = len(point), (point, time)
        found: Any = None if slope.requires_grad and size else (None, None)
        unit = torch.eye(size, dtype=slope.dtype, device=slope.device)
        settings = {"retain_graph": True, "create_graph": keeps_graph, "allow_unused": True}
        if found is None and size > _LONGEST_LOOP and self._can_batch:
            try:
                found = torch.autograd.grad(slope, inputs, unit, is_grads_batched=True, **settings)
            except RuntimeError:  # some backward function has no batched form
                self._can_batch = False
        if found is None:
            rows = [torch.autograd.grad(slope, inputs, row, **settings) for row in unit]
            found = [
                None if parts[0] is None else torch.stack(parts)
                for parts in zip(*rows, strict=True)
            ]
        jacobian, drift = found
        return (
            slope.new_zeros(size, size) if jacobian is None else jacobian.to(slope.dtype),
            slope.new_zeros(size) if drift is None else drift.to(slope.dtype),
        )


class _WatchedTime(Tensor):
    """The time, which notes if the field takes it out of autograd's sight, as `float(t)` does."""

    is_exported = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS:
            args[0].is_exported = True
            args = (Tensor.__torch_function__(Tensor.detach, (), args[:1]), *args[1:])
        return Tensor.__torch_function__(func, (), args, kwargs)


def _require_second_derivative(slope: Tensor, point: Tensor) -> None:
    if not slope.requires_grad:
        return
    weights = torch.ones_like(slope, requires_grad=True)
    try:
        (row,) = torch.autograd.grad(slope, point, weights, create_graph=True, allow_unused=True)
        if row is None:
            return
        if not row.requires_grad or any(map(is_undifferentiable_node, nodes_behind([row.grad_fn]))):
            raise NotImplementedError("an operation in it has no second derivative")
        pull_back([row], [torch.ones_like(row)], [weights, point], True)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise OptionError(
            "method='rodas5p' differentiates func's Jacobian, but func cannot be differentiated "
            f"twice ({str(error).partition(chr(10))[0]}). Write it with ordinary torch operations, "
            "and without torch.compile, or use 'rkc', which needs no Jacobian."
        ) from error
