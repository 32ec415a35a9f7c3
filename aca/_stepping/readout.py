"""The option `readout`, which both loops call on one output at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import OtherFunction, call_user
from aca._field.state import Nest, Nesting, describe, flatten, nesting_of
from aca._field.trial import TrialEvaluator
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._torch.host import is_any
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import Scalar, State, named_rows, select
from aca.solvers.stepper import Invoke, VectorField

ReadOut = Callable[[Scalar, State], State]
"""Calls the readout at a time and a state, through the field of the pass."""


class Readout:
    """The user's function on flat states, for one solve. Its first call fixes its results' form."""

    def __init__(self, problem: Problem) -> None:
        assert problem.options.readout is not None
        self._function = problem.options.readout
        self._layout = problem.field.layout
        self._batch = problem.z0[0].shape[:1] if problem.options.per_sample else torch.Size()
        self.nesting: Nesting | None = None

    @property
    def call(self) -> OtherFunction:
        """The transform by which a field calls the readout in place of func."""
        return OtherFunction("readout", self._invoke)

    def through(self, field: VectorField) -> ReadOut:
        return partial(field, transform=self.call)

    def nest(self, parts: State) -> Nest:
        assert self.nesting is not None
        return self.nesting.nest(parts)

    def at_start(self, problem: Problem) -> State:
        """The result for z0, which stands in where no output was reached. It leaves no trace."""
        field = problem.field
        with torch.no_grad(), TrialEvaluator(field).undoing_effects():
            return [x.clone() for x in field(problem.timeline.first_time(), problem.z0, self.call)]

    def no_rows(self, problem: Problem) -> State:
        """The tables of a solve that has reached no output."""
        return [x[None][:0] for x in self.at_start(problem)]

    def padded(self, problem: Problem, tables: State, reached: Tensor) -> State:
        """`padded`, which calls the readout at the start only if some sample needs that."""
        needs_start = is_any(~reached[0])
        return padded(
            tables, reached, self.at_start(problem) if needs_start else [x[0] for x in tables]
        )

    def _invoke(self, _: Invoke, t: Tensor, z: State) -> State:
        result = call_user("readout", self._function, t, self._layout.nest(z))
        if self.nesting is None:
            self.nesting = nesting_of(result, "readout must return")
            if any(shape[: len(self._batch)] != self._batch for shape in self.nesting.shapes):
                raise OptionError(
                    f"With per_sample, each result of readout needs the batch of {self._batch[0]} "
                    f"as its first axis, but it returned {describe(result)}."
                )
        parts = self.nesting.tensors_of(result)
        if parts is None:
            raise OptionError(
                "readout must return the same nesting and shapes at every time: first it returned "
                f"{self.nesting}, and later {describe(result)}."
            )
        return parts


class Rows:
    """Stacks up to `count` results. Without a graph, each goes straight into its final place."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._in_place = not (torch.is_grad_enabled() or transforms_active())
        self._rows: list[State] = []
        self._tables: State = []
        self._filled = 0

    def append(self, parts: State) -> None:
        if not self._in_place:
            self._rows.append(parts)
            return
        self._tables = self._tables or [x.new_empty(self._count, *x.shape) for x in parts]
        for i, part in enumerate(parts):
            dtype = torch.promote_types(self._tables[i].dtype, part.dtype)  # as `stack` does
            self._tables[i] = self._tables[i].to(dtype)
            self._tables[i][self._filled] = part
        self._filled += 1

    def stacked(self) -> State:
        """A table for each part, or none if no result has come."""
        if not self._in_place:
            return [torch.stack(column) for column in zip(*self._rows, strict=True)]
        filled = self._filled
        return [x if filled == len(x) else x[:filled].clone() for x in self._tables]


def lent_where_idle(is_due: Tensor, t: Tensor, z: State) -> tuple[Tensor, State]:
    """The inputs of a readout, in which a sample that has no output borrows those of one that has.

    The readout's derivative may be infinite at the sample's own state, and zero times that is NaN.
    """
    if not is_due.dim():
        return torch.where(is_due, t, 0.0), z
    lender = is_due.long().argmax(0, keepdim=True)
    own = [t, *z]
    t, *z = select(is_due, own, [x.detach().index_select(0, lender) for x in own])
    return t, z


def solve_then_read_out(problem: Problem, solve: Callable[[Problem], Solution]) -> Solution:
    """Solve for the states, and apply any readout only to the solution."""
    plain = replace(problem, options=replace(problem.options, readout=None))
    return read_out_afterwards(problem, solve(plain))


def read_out_afterwards(problem: Problem, solution: Solution) -> Solution:
    """Apply any readout to the states of a solve that has stored them after all."""
    if problem.options.readout is None:
        return solution
    readout = Readout(problem)
    field = problem.field
    states = flatten(solution.z)
    if problem.timeline.outputs is None:
        return replace(solution, z=readout.nest(field(solution.t, states, readout.call)))
    rows = Rows(len(solution.t))
    for row, (t, is_reached) in enumerate(zip(solution.t, solution.reached, strict=True)):
        t, z = lent_where_idle(is_reached, t, [x[row] for x in states])
        rows.append(field(t, z, readout.call))
    tables = rows.stacked() or readout.no_rows(problem)
    if torch.compiler.is_exporting():  # which can neither branch on values nor undo a call
        start = field(problem.timeline.first_time(), problem.z0, readout.call)
        tables = padded(tables, solution.reached, start)
    elif is_any(~solution.reached):
        tables = readout.padded(problem, tables, solution.reached)
    return replace(solution, z=readout.nest(tables))


def padded(tables: State, reached: Tensor, start: State) -> State:
    """A row that was not `reached` repeats the last that was, or `start`, without a gradient."""
    counts = reached.sum(0)
    last = [named_rows(table, (counts - 1)[None])[0].detach() for table in tables]
    return select(reached, tables, select(counts > 0, last, [x.detach() for x in start]))
