"""A scan's step as a field, which maps the state to the next state and the step's `y`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError, bad_value
from aca._field.field import Call, Field, call_user
from aca._field.state import (
    Layout,
    Nest,
    Nesting,
    describe,
    flatten,
    is_inexact,
    nesting_of,
    refill,
)
from aca._torch.autograd import next_node_number, versions
from aca._torch.graphs import edges_leaving, nodes_since
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Transform

_XS = "a number of steps, a list, a range, or a tensor or a tuple or dict of tensors"


class Discrete:
    """A state's integer and bool members. They have no gradient, so they are replayed as an
    attribute that the step rebinds."""

    def __init__(self, members: State) -> None:
        self.members = members


class StepCall(Call):
    discrete: Discrete
    xs: Nest
    """Without their graphs. They stand here so that a replay notices if they are overwritten."""


class StepField(Field):
    """Is called with a step's index, and the inexact members of its z and its `learned` tensors.

    It returns the inexact members of the next z, and then the tensors of y.
    """

    call: StepCall

    def __init__(self, step: Callable[..., Any], z0: Nest, xs: object) -> None:
        self._state = nesting_of(z0, "z0 must be")
        members = flatten(z0)
        self._is_inexact = list(map(is_inexact, members))
        self.z0 = list(filter(is_inexact, members))
        if not self.z0:
            raise OptionError("z0 must have a floating or complex member, but has only others.")
        super().__init__(StepCall(step, ()), Layout(self.z0), limit=math.inf)
        self.layout.working_dtypes = self.layout.dtypes  # the state stays in the user's dtypes
        self.call.discrete = Discrete([x for x in members if not is_inexact(x)])
        self.learned: State = []
        """The tensors in `xs` that require grad, each once."""
        self._learned_in: dict[int, dict[int, int]] = {}
        """By step: for each place among the parts of its x, the index in `learned`."""
        self.steps = self._read_xs(xs)
        self.is_recorded = False
        self.sources = 0
        """If it `is_recorded`, how many older tensors the latest step's graph begins at."""
        self._ys: Nesting | None = None
        self._first_y: str | None = None

    def learned_in(self, n: int) -> list[int]:
        return list(self._learned_in.get(n, {}).values())

    def evaluate(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        self.add_evaluations(1)
        invoke = partial(self._take_step, int(t))
        first_node = next_node_number()
        copies = list(map(_exact_copy, z))  # a step may write into its inputs
        results = transform(invoke, self.time(t), copies) if transform else invoke(t, copies)
        if self.is_recorded:
            self.sources = len(edges_leaving(nodes_since(first_node, results)))
        return results

    def nest_state(self, inexact: State) -> Nest:
        """The state that has these members, and copies of the present discrete ones."""
        self._discrete_copies = list(map(torch.clone, self.call.discrete.members))
        kinds = {True: iter(inexact), False: iter(self._discrete_copies)}
        return self._state.nest([next(kinds[kind]) for kind in self._is_inexact])

    def nest_ys(self, tables: State) -> Nest:
        return None if self._ys is None else self._ys.nest(tables)

    def _take_step(self, n: int, _: object, inputs: State) -> State:
        members = len(self.layout.shapes)
        z = self.nest_state(inputs[:members])
        result = call_user("step", self.call.func, z, self._x(n, learned=inputs[members:]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise OptionError(
                f"step must return a pair (z, y), in which y may be None, not {describe(result)}."
            )
        z1, y = result
        return [*self._members_of(z1, n), *self._tensors_of(y, n)]

    def _x(self, n: int, learned: State) -> object:
        xs = self.call.xs
        x = xs[n] if isinstance(xs, list | range) else refill(xs, [x[n] for x in flatten(xs)])
        if not learned:
            return x
        parts = flatten(x)
        for place, tensor in zip(self._learned_in[n], learned, strict=True):
            parts[place] = tensor
        return refill(x, parts)

    def _members_of(self, z: Nest, n: int) -> State:
        members = self._state.tensors_of(z)
        if members is None:
            raise OptionError(
                f"step must return (z, y), and z must keep the nesting and shapes of z0, which is "
                f"{self._state}. Step {n} returned the z {describe(z)}."
            )
        if list(map(is_inexact, members)) != self._is_inexact:
            raise OptionError(
                f"Step {n} turned an integer member of z into a floating one, or back."
            )
        if not all(self._is_inexact):
            self._keep_discrete([x for x in members if not is_inexact(x)])
        return list(filter(is_inexact, members))

    def _keep_discrete(self, members: State) -> None:
        """A member that the step has only passed on is stored once, and not for each step."""
        copies = self._discrete_copies
        self._discrete_copies = []
        found = zip(members, copies, versions(copies), self.call.discrete.members, strict=True)
        kept = []
        for member, copy, writes, before in found:
            is_unchanged = member is copy and not writes and not copy.is_inference()
            kept.append(before if is_unchanged else member)
        self.call.discrete = Discrete(kept)

    def _tensors_of(self, y: Nest, n: int) -> State:
        if self._first_y is None:
            self._first_y = describe(y)
            self._ys = None if y is None else nesting_of(y, "The y of a step must be None,")
        if self._ys is None:
            tensors: State | None = [] if y is None else None
        else:
            tensors = self._ys.tensors_of(y)
        if tensors is None:
            raise OptionError(
                "Each y must have the same nesting and shapes, so that they can be stacked. The "
                f"first step returned {self._first_y}, and step {n} returned {describe(y)}."
            )
        return tensors

    def _read_xs(self, xs: object) -> int:
        """Put `xs` into the call, note the tensors that require grad, and count the steps."""
        if isinstance(xs, numbers.Integral) and not isinstance(xs, bool) and int(xs) >= 0:
            xs = range(int(xs))
        if isinstance(xs, range):
            self.call.xs = xs
            return len(xs)
        if isinstance(xs, list):
            self.call.xs = [self._note_learned(n, x) for n, x in enumerate(xs)]
            self._alias_once_each()
            return len(xs)
        tables = flatten(xs)
        if not tables or not all(isinstance(x, Tensor) and x.dim() for x in tables):
            raise bad_value("xs", xs, _XS, " Each tensor needs a first axis, for the steps.")
        if len({len(x) for x in tables}) > 1:
            raise OptionError(
                "The tensors in xs must have the same length along their first axis, but xs is "
                f"{describe(xs)}."
            )
        self.call.xs = refill(xs, [x.detach() if _is_learned(x) else x for x in tables])
        for place, table in enumerate(tables):
            for n, row in enumerate(table.unbind() if _is_learned(table) else ()):
                self._learn(n, place, row)
        return len(tables[0])

    def _note_learned(self, n: int, x: object) -> object:
        """Returns the x without its graphs."""
        parts = flatten(x)
        for place, part in enumerate(parts):
            if _is_learned(part):
                self._learn(n, place, part)
                parts[place] = part.detach()
        return refill(x, parts) if n in self._learned_in else x

    def _learn(self, n: int, place: int, tensor: Tensor) -> None:
        self._learned_in.setdefault(n, {})[place] = len(self.learned)
        self.learned.append(tensor)

    def _alias_once_each(self) -> None:
        """A list may repeat a tensor, or hold one that the step also captures."""
        unique = {id(x): x for x in self.learned}
        indices = {identity: index for index, identity in enumerate(unique)}
        for places in self._learned_in.values():
            places.update({place: indices[id(self.learned[i])] for place, i in places.items()})
        self.learned = [x.view_as(x) for x in unique.values()]


def _exact_copy(x: Tensor) -> Tensor:
    """A copy with the same strides, since a kernel's rounding may depend on those."""
    copy = x.clone()
    if transforms_active() or not x.numel() or copy.stride() == x.stride():
        return copy
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([span], [1]).clone().as_strided(x.shape, x.stride())


def _is_learned(x: object) -> bool:
    """Whether it needs a gradient from the tape. Plain autograd follows it by itself."""
    return isinstance(x, Tensor) and x.requires_grad and is_taped()


def is_taped() -> bool:
    """Whether a scan that starts now may use checkpoints."""
    is_followed = torch.compiler.is_exporting() or torch.jit.is_tracing() or transforms_active()
    return torch.is_grad_enabled() and not is_followed
