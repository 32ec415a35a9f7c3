"""The field's Jacobian and time derivative, by autograd."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Call, without_graph
from aca._field.inference import copying_inference_tensors
from aca._field.time_watch import following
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

Rows = Sequence[Tensor | None]
"""The slope's derivatives by z and by t, with a leading axis for its elements. None is zeros."""


class Linearizer:
    """A `Transform` for one solve. It returns the slope's members, J, ∂f/∂t and any mass.

    For n real numbers in a sample, J has shape (*batch, n, n) and ∂f/∂t has (*batch, n), or
    (*batch, 0) if autograd cannot follow the field's use of t. With a batch axis, one backward pass
    gives a row of every sample's Jacobian.
    """

    def __init__(self, call: Call, batch_dims: int) -> None:
        self._call = call
        self._batch_dims = batch_dims
        self._is_first = True
        self._can_batch = True
        self._hides_time = False

    def __call__(self, invoke: Invoke, t: Tensor, z: State) -> State:
        linearize = self._by_transforms if transforms_active() else self._by_autograd
        *slope, jacobian, drift = linearize(invoke, t, z)
        self._is_first = False
        mass = [] if self._call.mass is None else [self._call.mass.clone()]
        if self._hides_time:
            drift = drift[..., :0]
        return [*slope, jacobian, drift, *mass]

    def _by_autograd(self, invoke: Invoke, t: Tensor, z: State) -> State:
        dims = self._batch_dims
        may_need_graph = torch.is_grad_enabled()
        saveable = copying_inference_tensors if torch.is_inference_mode_enabled() else nullcontext
        with (
            torch.inference_mode(False),  # which turns a device's own thread on again
            torch.autograd.set_multithreading_enabled(False),
            torch.enable_grad(),
            saveable(),
        ):
            plain_point = to_vector(z, dims)
            plain_time = t
            if not may_need_graph:
                plain_point = plain_point.detach()
                plain_time = t.detach()
            point, time = differentiable_copies([plain_point, plain_time])
            slope = self._evaluate(invoke, time, plain_time, from_vector(point, z))
            vector = to_vector(slope, dims)
            # The graph is needed only if it leads somewhere besides the two tensors made here.
            needs_graph = may_need_graph and leads_beyond([vector], [point, time])
            if needs_graph and self._is_first:
                _require_second_derivative(vector, point)
            first_node = next_node_number()
            rows = self._rows(vector, point, time, needs_graph)
            if needs_graph:
                _drop_infinite_curvature(rows, first_node)
                if is_traced():
                    _mute_infinite_graph(rows, first_node)
                else:
                    rows = _without_infinite_graph(rows)
            found = [*slope, *_by_sample(vector, rows)]
        for leaf in (point, time):
            if leaf.is_leaf:  # the field may have stashed its input, which is owed no gradient
                leaf.requires_grad_(False)
        return found if needs_graph else without_graph(found)

    def _by_transforms(self, invoke: Invoke, t: Tensor, z: State) -> State:
        def function(point: Tensor, time: Tensor) -> Tensor:
            slope = self._evaluate(invoke, time, t, from_vector(point, z))
            return to_vector(slope, self._batch_dims)

        vector, pull, *_ = inner_vjp(function, to_vector(z, self._batch_dims), t)
        first_node = next_node_number()
        rows = _without_infinite_graph(torch.func.vmap(pull)(_unit_rows(vector)))
        _drop_infinite_curvature(rows, first_node)
        return [*from_vector(vector, z), *_by_sample(vector, rows)]

    def _evaluate(self, invoke: Invoke, time: Tensor, plain_time: Tensor, z: State) -> State:
        """The slope. The first call finds out whether autograd can follow the field's use of t.

        If it cannot, the field gets `plain_time` in place of `time`, its differentiable copy.
        """
        if self._is_first:
            try:
                seen = time.clone()
                with following(seen) as follower:
                    slope = invoke(seen, [x.clone() for x in z])
                self._hides_time = follower.is_hidden
                return slope
            except TypeError:  # `torch.full` takes t as a number only if it requires no grad
                self._hides_time = True
        t = plain_time if self._hides_time else time
        return invoke(t.clone(), [x.clone() for x in z])

    def _rows(self, slope: Tensor, point: Tensor, time: Tensor, needs_graph: bool) -> Rows:
        size = slope.shape[-1]
        inputs = (point, time)
        unit = _unit_rows(slope)
        if not slope.requires_grad or size == 0:
            return [None, None]
        if size > _LONGEST_LOOP and self._can_batch:
            try:
                # `is_grads_batched` would loop over the rows for many operations, such as `roll`.
                row_of = partial(derivatives, slope, inputs, create_graph=needs_graph)
                batched: Rows = torch.vmap(row_of)(unit)
                return batched
            except RuntimeError:  # some backward function has no batched form
                self._can_batch = False
        rows = [
            torch.autograd.grad(
                slope, inputs, row, retain_graph=True, create_graph=needs_graph, allow_unused=True
            )
            for row in unit
        ]
        by_input = zip(*rows, strict=True)
        return [None if parts[0] is None else torch.stack(parts) for parts in by_input]


def _without_infinite_graph(rows: Rows) -> Rows:
    """Detach an infinite Jacobian, whose graph would give NaN. This waits for the device."""
    by_z = rows[0]
    if by_z is None or by_z.is_meta or not is_any(~by_z.detach().sum().isfinite()):
        return rows
    return [None if x is None else x.detach() for x in rows]


def _mute_infinite_graph(rows: Rows, first_node: int) -> None:
    """The same for a tracer, which cannot branch. The nodes of such a Jacobian pass on zeros."""
    if rows[0] is None:
        return
    is_finite = rows[0].detach().sum().isfinite()

    def mute(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if x is None else torch.where(is_finite, x, 0) for x in gradients)

    with_graph = [x for x in rows if x is not None and x.requires_grad]
    nodes = set(nodes_since(first_node, with_graph))
    for node in nodes:
        if any(earlier is not None and earlier not in nodes for earlier, _ in node.next_functions):
            node.register_hook(mute)


def _drop_infinite_curvature(rows: Rows, first_node: int) -> None:
    """Count an infinite second derivative, as that of x**1.5 or of |v|·v at 0, as none.

    The ODE's gradient has no such term, only the method's, and so error control can make up for
    it. The Jacobian's own nodes are those from `first_node` on.
    """
    for node in nodes_since(first_node, [level_with_graph(x) for x in rows if x is not None]):
        if type(node).__name__.startswith(_WITH_POLES):
            node.register_hook(_finite)


def _finite(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.nan_to_num(0, 0, 0) for x in gradients)


def _unit_rows(slope: Tensor) -> Tensor:
    """For a slope of shape (*batch, n), the unit vectors as cotangents: (n, *batch, n)."""
    size = slope.shape[-1]
    unit = torch.eye(size, dtype=slope.dtype, device=slope.device)
    return unit.expand(*slope.shape[:-1], size, size).movedim(-2, 0)


def _by_sample(slope: Tensor, rows: Rows) -> State:
    """J and ∂f/∂t from their rows. An infinite derivative, as of √0, is left to error control."""
    by_z, by_t = rows
    if by_z is None:
        jacobian = slope.new_zeros((*slope.shape, slope.shape[-1]))
    else:
        jacobian = by_z.nan_to_num(0, 0, 0).movedim(0, -2).to(slope.dtype)
    if by_t is None:
        drift = slope.new_zeros(slope.shape)
    else:
        drift = by_t.nan_to_num(0, 0, 0).movedim(0, -1).to(slope.dtype)
    return [jacobian, drift]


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
        pull_back([row], [torch.ones_like(row)], [weights, point], retain=True)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        first_line = str(error).partition("\n")[0]
        raise OptionError(
            "method='rodas5p' differentiates func's Jacobian, but func cannot be differentiated "
            f"twice ({first_line}). Write it with ordinary torch operations, "
            "and without torch.compile, or use 'rkc', which needs no Jacobian."
        ) from error
