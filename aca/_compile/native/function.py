"""The backward pass of a native solve, and the Function that joins it to the autograd graph.

A name that begins with `of_` is a cotangent: `of_z0` is that of z0.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.cotangents import any_batched
from aca._compile.batches import flattened, for_each_row, unflattened
from aca._compile.native.call import EngineProblem, Paths
from aca._compile.native.plan import Plan
from aca._compile.native.signals import Snapshot
from aca._compile.native.tables import Rows
from aca._field.inference import ordinary
from aca._field.replayer import Cotangents, with_cotangents
from aca._field.state import Layout, Nest, flatten
from aca._options import Options
from aca._problem.span import Knots
from aca._signal import Signal
from aca._solution import Solution
from aca._stats import Stats
from aca._torch.autograd import graph_is_retained
from aca._torch.interrupts import holding_signals
from aca.solvers.algebra import State


class Operands(NamedTuple):
    """The inputs of a native solve's Function, in their order."""

    z0: State
    roots: State
    reset_roots: State
    samples: State
    """The times and the values of each signal that is read."""
    table: State
    """The one that is made from those, if there are any."""


@dataclass(frozen=True)
class NativeTape:
    """All that a backward pass needs. It has its own copy of z0 and of the parameters."""

    plan: Plan
    problem: EngineProblem
    paths: Paths
    reached: np.ndarray
    """For each sample, how many of the engine's outputs it has come to."""
    steps: np.ndarray
    """For each sample, how many it has taken."""
    rows: Rows | None
    """None if the last output is every sample's last state, which then is no result of its own."""
    stats: Stats
    layout: Layout
    options: Options
    copied_options: dict[str, Any]
    knots: tuple[Knots, ...]
    snapshots: list[Snapshot]
    failed: Tensor | None
    solve: Callable[..., Solution]
    """`aca.solve` with given `knots`, for what the engine cannot do."""

    def operands_of(self, inputs: State) -> Operands:
        counts = [len(self.layout.shapes), len(self.plan.field.roots)]
        counts.append(0 if self.plan.resets is None else len(self.plan.resets.sources))
        counts.append(2 * len(self.snapshots))
        edges = [0, *accumulate(counts), len(inputs)]
        return Operands(*(list(inputs[first:last]) for first, last in pairwise(edges)))

    def pull(self, cotangents: State, operands: Operands) -> Cotangents | None:
        """The gradients of the inputs, or None if a step could not be refined."""
        field = self.plan.field
        resets = self.plan.resets
        engine = self.plan.engine
        problem = self.problem
        members = len(self.layout.shapes)
        of_outputs = self._joined(cotangents[:members])
        if self.rows is not None:
            of_last = self._joined(cotangents[members:])
            of_outputs = self.rows.cotangent(of_outputs, of_last, problem.outputs_width)

        # Each chunk has sums of its own for what the samples share.
        dtype = of_outputs.dtype
        chunks = len(engine.chunks(problem.samples))
        of_z0 = np.empty_like(of_outputs[0])
        of_own = np.empty(field.own.shape, dtype)
        of_shared = np.zeros((chunks, len(field.shared)))
        of_resets_own = np.zeros(0 if resets is None else resets.own.shape, dtype)
        of_resets_shared = np.zeros((chunks, 0 if resets is None else len(resets.shared)))
        of_table = np.zeros(operands.table[0].shape if operands.table else 0, dtype)
        efforts = np.zeros((chunks, 3), np.int64)
        head = ctypes.byref(problem), self.paths.address
        tail = of_outputs.ctypes.data, self.reached.ctypes.data

        def call(chunk: int, first: int, last: int) -> int:
            effort = efforts[chunk].ctypes.data
            # In the order of the engine's `Gradients`.
            of_field = of_z0, of_own, of_shared[chunk]
            arrays = *of_field, of_resets_own, of_resets_shared[chunk], of_table
            gradients = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
            return engine.library.pull_back(*head, first, last, *tail, effort, gradients)

        engine.run(problem, self.steps, call)
        has_stalled, evaluations, refined = efforts.max(0).tolist()
        if has_stalled:
            return None
        self.stats.nfe_backward = evaluations
        self.stats.refined = refined

        # From the engine's parameters to the constants that they were read from.
        of_shared[:, field.own_slots] = 0
        count = len(field.fixed) + sum(x.numel() for x in operands.roots)
        totals = np.bincount(field.shared, of_shared.sum(0), count)
        if of_own.size:
            totals += np.bincount(field.own.ravel(), of_own.ravel(), count)
        totals = totals[len(field.fixed) :]
        if resets is not None:
            sums = of_resets_shared.sum(0)
            of_resets = resets.of_roots(sums, of_resets_own, operands.reset_roots)
            totals = np.concatenate([totals, of_resets])
        shapes = [x.shape for x in [*operands.roots, *operands.reset_roots]]
        return [
            *split(of_z0, self.layout.shapes, leading=[]),
            *split(totals[None], shapes, leading=[]),
            *[None] * len(operands.samples),  # whose gradients come by way of the table
            *[torch.from_numpy(of_table)] * len(operands.table),
        ]

    def pull_batched(self, cotangents: State, operands: Operands) -> Cotangents | None:
        """`pull`, for each of a batch of cotangents."""

        def pull_one(flat: Tensor) -> Tensor:
            gradients = self.pull(unflattened(flat, like=cotangents), operands)
            if gradients is None:
                raise _Stalled
            return flattened([x for x in gradients if x is not None])

        like = [*operands.z0, *operands.roots, *operands.reset_roots]
        with suppress(_Stalled):
            flat = for_each_row(pull_one, flattened(cotangents))
            found = unflattened(flat, like=[*like, *operands.table])
            return [*found[: len(like)], *[None] * len(operands.samples), *found[len(like) :]]
        return None

    def _joined(self, members: State) -> np.ndarray:
        """The inverse of `split`."""
        samples = self.problem.samples
        pairs = zip(members, self.layout.shapes, strict=True)
        columns = [x.numpy().reshape(-1, samples, shape.numel() // samples) for x, shape in pairs]
        return np.concatenate(columns, 2).copy("C")

    def pull_eagerly(self, cotangents: State, inputs: State, create_graph: bool) -> Cotangents:
        """Solve again, with the recorded operations as the field, and differentiate that."""
        layout = self.layout
        operands = self.operands_of(inputs)
        resets = self.plan.resets
        samples = zip(operands.samples[::2], operands.samples[1::2], self.snapshots, strict=True)
        signals = [Signal(times, values, snapshot.kind) for times, values, snapshot in samples]

        def func(t: Tensor, z: Nest) -> Nest:
            pairs = zip(self.snapshots, signals, strict=True)
            read = [x for snapshot, signal in pairs for x in snapshot.placeholders(signal, t)]
            roots = list(operands.roots)
            for root, placeholder in self.plan.inputs.roots.items():
                roots[root] = read[placeholder]
            return layout.nest(self.plan.field.evaluate(t, flatten(z), roots))

        def on_jump(t: Tensor, z: Nest, index: Tensor | int) -> Nest:
            assert resets is not None
            return layout.nest(resets.evaluate(t, flatten(z), index, operands.reset_roots))

        options = replace(
            self.options,
            **self.copied_options,
            compile=False,
            args=(),
            on_jump=None if self.options.on_jump is None else on_jump,
            readout=None,
            print_neval=False,
        )
        again = self.solve(func, layout.nest(operands.z0), options, self.knots)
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


class _Stalled(Exception):
    pass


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
        gradients: Cotangents | None = None
        if not create_graph and any_batched([*cotangents]):
            gradients = tape.pull_batched([*cotangents], tape.operands_of(values))
        elif not create_graph:
            gradients = tape.pull([x.detach() for x in cotangents], tape.operands_of(values))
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
