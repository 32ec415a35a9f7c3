"""The field's Jacobian and time derivative, by autograd."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Call, without_graph
from aca._field.inference import copying_inference_tensors
from aca._field.time_watch import TimeFollower
from aca._field.watchers import (
    FunctionWatcher,
)
from aca._torch.autograd import is_undifferentiable_node, next_node_number, pull_back
from aca._torch.graphs import (
    derivatives,
    differentiable_copies,
    leads_beyond,
    nodes_behind,
    nodes_since,
)
from aca._torch.host import is_any
from aca._torch.transforms import inner_vjp, level_with_graph, transforms_active
from aca.solvers.algebra import State, from_vector, to_vector
from aca.solvers.stepper import Invoke
from aca.solvers.transfer import is_traced

_LONGEST_LOOP = 8  # rows; beyond this, one batched backward pass beats a loop of them
_WITH_POLES = ("Pow", "Div", "Sqrt", "Rsqrt", "Reciprocal", "Log")  # graph nodes, by their names


class Linearizer:
    """A `Transform` for one solve. It returns the slope's members, J, ∂f/∂t and any mass.

    With a batch axis, one backward pass gives a row of every sample's Jacobian.
    """

    def __init__(self, call: Call, batch_dims: int) -> None:
        self._call, self._batch_dims = call, batch_dims
        self._is_first = self._can_batch = True
        self._hides_time = False

    def __call__(self, invoke: Invoke, t: Tensor, z: State) -> State:
        linearize = self._by_transforms if transforms_active() else self._by_autograd
        *slope, jacobian, drift = linearize(invoke, t, z)
        self._is_first = False
        mass = [] if self._call.mass is None else [self._call.mass.clone()]
        return [*slope, jacobian, drift[..., :0] if self._hides_time else drift, *mass]

    def _by_autograd(self, invoke: Invoke, t: Tensor, z: State) -> State:
        may_keep_graph, dims = torch.is_grad_enabled(), self._batch_dims
        saveable = copying_inference_tensors if torch.is_inference_mode_enabled() else nullcontext
        with (
            torch.inference_mode(False),  # which turns a device's own thread on again
            torch.autograd.set_multithreading_enabled(False),
            torch.enable_grad(),
            saveable(),
        ):
            given = [x if may_keep_graph else x.detach() for x in (to_vector(z, dims), t)]
            point, time = differentiable_copies(given)
            slope = self._evaluate(invoke, time, given[1], from_vector(point, z))
            vector = to_vector(slope, dims)
            # The graph is needed only if it leads somewhere besides the two tensors made here.
            keeps_graph = may_keep_graph and leads_beyond([vector], [point, time])
            if keeps_graph and self._is_first:
                _require_second_derivative(vector, point)
            first_node = next_node_number()
            rows = self._rows(vector, point, time, keeps_graph)
            if keeps_graph:
                _drop_infinite_curvature(rows, first_node)
            if keeps_graph and is_traced():
                _mute_infinite_graph(rows, first_node)
            elif keeps_graph:
                rows = _without_infinite_graph(rows)
            found = [*slope, *_by_sample(vector, *rows)]
        for leaf in (point, time):
            if leaf.is_leaf:  # a field that logs its input keeps it alive, but it is owed nothing
                leaf.requires_grad_(False)
        return found if keeps_graph else without_graph(found)

    def _by_transforms(self, invoke: Invoke, t: Tensor, z: State) -> State:
        def function(point: Tensor, time: Tensor) -> Tensor:
            slope = self._evaluate(invoke, time, t, from_vector(point, z))
            return to_vector(slope, self._batch_dims)

        vector, pull, *_ = inner_vjp(function, to_vector(z, self._batch_dims), t)
        first_node = next_node_number()
        rows = _without_infinite_graph(torch.func.vmap(pull)(_unit_rows(vector)))
        _drop_infinite_curvature(rows, first_node)
        return [*from_vector(vector, z), *_by_sample(vector, *rows)]

    def _evaluate(self, invoke: Invoke, time: Tensor, plain_time: Tensor, z: State) -> State:
        """The first call finds out whether autograd can follow what the field does with t."""
        if self._is_first:
            try:
                seen = time.clone()
                follower = TimeFollower(seen)
                with FunctionWatcher(follower):
                    slope = invoke(seen, [x.clone() for x in z])
                self._hides_time = follower.is_hidden
                return slope
            except TypeError:  # `torch.full` takes t as a number only if it requires no grad
                self._hides_time = True
        return invoke((plain_time if self._hides_time else time).clone(), [x.clone() for x in z])

    def _rows(self, slope: Tensor, point: Tensor, time: Tensor, keeps_graph: bool) -> Any:
        """The derivatives of each element of the slope, stacked. None stands for zeros."""
        size, inputs, unit = slope.shape[-1], (point, time), _unit_rows(slope)
        found: Any = None if slope.requires_grad and size else (None, None)
        settings = {"retain_graph": True, "create_graph": keeps_graph, "allow_unused": True}
        if found is None and size > _LONGEST_LOOP and self._can_batch:
            try:
                # `is_grads_batched` would loop over the rows for many operations, such as `roll`.
                row_of = partial(derivatives, slope, inputs, keeps_graph=keeps_graph)
                found = torch.vmap(row_of)(unit)
            except RuntimeError:  # some backward function has no batched form
                self._can_batch = False
        if found is None:
            rows = [torch.autograd.grad(slope, inputs, row, **settings) for row in unit]
            found = [
                None if parts[0] is None else torch.stack(parts)
                for parts in zip(*rows, strict=True)
            ]
        return found


def _without_infinite_graph(rows: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The graph of an infinite Jacobian would give NaN. Asking a device about that takes a wait."""
    by_z = rows[0]
    if by_z is None or by_z.is_meta or not is_any(~by_z.detach().sum().isfinite()):
        return rows
    return [None if x is None else x.detach() for x in rows]


def _mute_infinite_graph(rows: Sequence[Tensor | None], first_node: int) -> None:
    """The same for a tracer, which cannot branch. The nodes of such a Jacobian pass on zeros."""
    if rows[0] is None:
        return
    is_finite = rows[0].detach().sum().isfinite()

    def mute(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if x is None else torch.where(is_finite, x, 0) for x in gradients)

    nodes = set(nodes_since(first_node, [x for x in rows if x is not None and x.requires_grad]))
    for node in nodes:
        if any(earlier is not None and earlier not in nodes for earlier, _ in node.next_functions):
            node.register_hook(mute)


def _drop_infinite_curvature(rows: Sequence[Tensor | None], first_node: int) -> None:
    """Count an infinite second derivative, as that of x**1.5 or of |v|·v at 0, as none.

    Only the method needs it, not the ODE's gradient, so that is left to error control too. The
    Jacobian's own nodes are those from `first_node` on.
    """
    for node in nodes_since(first_node, [level_with_graph(x) for x in rows if x is not None]):
        if type(node).__name__.startswith(_WITH_POLES):
            node.register_hook(_finite)


def _finite(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.nan_to_num(0, 0, 0) for x in gradients)


def _unit_rows(slope: Tensor) -> Tensor:
    size = slope.shape[-1]
    unit = torch.eye(size, dtype=slope.dtype, device=slope.device)
    return unit.expand(*slope.shape[:-1], size, size).movedim(-2, 0)


def _by_sample(slope: Tensor, by_z: Tensor | None, by_t: Tensor | None) -> State:
    """J and ∂f/∂t from their rows. An infinite derivative, as of √0, is left to error control."""
    return [
        slope.new_zeros(shape)
        if rows is None
        else rows.nan_to_num(0, 0, 0).movedim(0, axis).to(slope.dtype)
        for rows, axis, shape in (
            (by_z, -2, (*slope.shape, slope.shape[-1])),
            (by_t, -1, slope.shape),
        )
    ]


def _require_second_derivative(slope: Tensor, point: Tensor) -> None:
    if not slope.requires_grad:
        return
    weights = torch.ones_like(slope, requires_grad=True)
    try:
        (row,) = torch.autograd.grad(slope, point, weights, create_graph=True, allow_unused=True)
        if row is None or not (row.requires_grad or row.any()):  # a constant, or a step function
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
