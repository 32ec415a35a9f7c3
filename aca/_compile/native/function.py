"""The backward pass of a native solve, and the Function that joins it to the autograd graph.

A name that begins with `of_` is a cotangent: `of_z0` is that of z0.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.cotangents import any_batched
from aca._compile.native.call import EngineProblem, Paths
from aca._compile.native.plan import Plan
from aca._compile.native.tables import Rows
from aca._field.inference import ordinary
from aca._field.replayer import Cotangents, with_cotangents
from aca._field.state import Layout, Nest, flatten
from aca._options import Options
from aca._solution import Solution
from aca._stats import Stats
from aca._torch.autograd import graph_is_retained
from aca._torch.interrupts import holding_signals
from aca.solvers.algebra import State


@dataclass(frozen=True)
class NativeTape:
    """All that a backward pass needs. It has its own copy of z0 and of the parameters."""

    plan: Plan
    problem: EngineProblem
    paths: Paths
    outcomes: np.ndarray
    rows: Rows | None
    """None if the last output is every sample's last state, which then is no result of its own."""
    stats: Stats
    layout: Layout
    options: Options
    copied_options: dict[str, Any]
    failed: Tensor | None
    solve: Callable[..., Solution]
    """`aca.solve`, for what the engine cannot do."""

    def pull(self, cotangents: State, roots: State) -> State | None:
        """The gradients of z0 and of the roots, or None if a step could not be refined."""
        field = self.plan.field
        engine = self.plan.engine
        problem = self.problem
        members = len(self.layout.shapes)
        of_outputs = self._joined(cotangents[:members])
        if self.rows is not None:
            of_last = self._joined(cotangents[members:])
            of_outputs = self.rows.cotangent(of_outputs, of_last, problem.outputs_width)
        of_z0 = np.empty_like(of_outputs[0])
        of_own = np.empty(field.own.shape, of_outputs.dtype)
        of_shared = np.zeros((len(engine.chunks(problem.samples)), len(field.shared)))
        outcomes = np.zeros_like(self.outcomes)
        outcomes["outputs"] = self.outcomes["outputs"]
        head = ctypes.byref(problem), self.paths.address
        arrays = [x.ctypes.data for x in (of_outputs, outcomes, of_z0, of_own)]

        def call(chunk: int, first: int, last: int) -> int:
            return engine.library.pull_back(
                *head, first, last, *arrays, of_shared[chunk].ctypes.data
            )

        engine.run(problem, call)
        if outcomes["failure"].any():
            return None
        self.stats.nfe_backward = int(outcomes["evaluations"].max())
        self.stats.refined = int(outcomes["refined"].max())

        # From the engine's parameters to the constants that they were read from.
        of_shared[:, field.own_slots] = 0
        count = len(field.fixed) + sum(x.numel() for x in roots)
        totals = np.bincount(field.shared, of_shared.sum(0), count)
        if of_own.size:
            totals += np.bincount(field.own.ravel(), of_own.ravel(), count)
        of_roots = split(totals[None, len(field.fixed) :], [x.shape for x in roots], leading=[])
        return [*split(of_z0, self.layout.shapes, leading=[]), *of_roots]

    def _joined(self, members: State) -> np.ndarray:
        """The inverse of `split`."""
        samples = self.problem.samples
        pairs = zip(members, self.layout.shapes, strict=True)
        columns = [x.numpy().reshape(-1, samples, shape.numel() // samples) for x, shape in pairs]
        return np.concatenate(columns, 2).copy("C")

    def pull_eagerly(self, cotangents: State, inputs: State, create_graph: bool) -> Cotangents:
        """Solve again, with the recorded operations as the field, and differentiate that."""
        layout = self.layout
        members = len(layout.shapes)

        def func(t: Tensor, z: Nest) -> Nest:
            return layout.nest(self.plan.field.evaluate(t, flatten(z), inputs[members:]))

        options = replace(
            self.options,
            **self.copied_options,
            compile=False,
            args=(),
            readout=None,
            print_neval=False,
        )
        again = self.solve(func, layout.nest(inputs[:members]), options)
        results = flatten(again.z if self.rows is None else [again.z, again.z1])
        results, weights = with_cotangents(results, [*cotangents])
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(
            torch.autograd.grad(
                results, wanted, weights, create_graph=create_graph, allow_unused=True
            )
        )
        self.stats.nfe_backward = again.stats.nfe_forward + again.stats.nfe_backward
        self.stats.refined = again.stats.refined
        if self.failed is not None:
            assert again.failed is not None
            self.failed.logical_or_(again.failed)
        return [next(found) if x.requires_grad else None for x in inputs]


def split(table: np.ndarray, shapes: list[torch.Size], leading: list[int]) -> State:
    """Tensors of the shapes `(*leading, *shape)`, each from its columns of the table.

    The table's last two axes are the samples, and the elements of one sample.
    """
    members = []
    first = 0
    for shape in shapes:
        last = first + shape.numel() // table.shape[-2]
        columns = np.ascontiguousarray(table[..., first:last]).reshape((*leading, *shape))
        members.append(torch.from_numpy(columns))
        first = last
    return members


class Attach(torch.autograd.Function):
    """The results as functions of z0 and of the roots."""

    @staticmethod
    def forward(ctx: Any, tape: NativeTape, results: State, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tape = tape
        # The eager solve needs the inputs' graphs, and their values as they are now.
        copies = (x.detach().clone() for x in inputs)
        ctx.inputs = inputs
        ctx.save_for_backward(*copies)
        return tuple(results)

    @staticmethod
    @holding_signals
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.saved_tensors
        tape: NativeTape = ctx.tape
        inputs = ctx.inputs
        if not graph_is_retained():
            ctx.tape = None
            ctx.inputs = None
        create_graph = torch.is_grad_enabled()
        gradients: State | Cotangents | None = None
        if not (create_graph or any_batched([*cotangents])):
            roots = values[len(tape.layout.shapes) :]
            gradients = tape.pull([x.detach() for x in cotangents], roots)
        if gradients is None:
            # Under inference mode the eager solve would get no graph. Leaving it turns grad on.
            with torch.inference_mode(False):
                as_they_were = [_with_value(x, y) for x, y in zip(inputs, values, strict=True)]
                gradients = tape.pull_eagerly(ordinary([*cotangents]), as_they_were, create_graph)
        pairs = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        of_inputs = [gradient if is_needed else None for gradient, is_needed in pairs]
        return None, None, *of_inputs


def _with_value(x: Tensor, value: Tensor) -> Tensor:
    """A tensor with the graph of `x`, and the `value` that `x` had in the forward pass."""
    if not x.requires_grad:
        return value
    return torch.where(x == value, x, value + (x - x.detach()))
