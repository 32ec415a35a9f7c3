"""The two ways to watch a field while it runs. A third, in `reach`, looks at its objects.

- A `FunctionWatcher` sees the calls of torch that Python makes. It sits above autograd, so it can
  put a differentiable result in a call's place, and it sees values that are read into Python.
- A `DispatchWatcher` sees the kernels that run. So it also sees TorchScript and backward code.

Each takes a *handler*, which is given every operation, runs it or not, and returns its result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._field.jumps import integer_dtype
from aca._field.operations import CONVERSIONS, OPERATIONS, Facts
from aca._field.state import flatten
from aca._torch.autograd import LightDispatchMode, Operator, is_torchs_own
from aca._torch.transforms import untraced_for_free

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class TorchCall:
    """One call of a torch function or method, or one access to a tensor's attribute."""

    __slots__ = ("args", "facts", "function", "kwargs", "operands")

    def __init__(self, function: Any, args: Arguments, kwargs: Keywords | None) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs or {}
        self.operands = flatten([*args, *self.kwargs.values()])
        """All the arguments, without the lists and tuples round them."""
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        self.facts = OPERATIONS[name]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def outputs(self, result: object) -> list[object]:
        """What the call has made, and the operand that it has written into, if any."""
        written = self.operands[:1] if self.facts.is_in_place else []
        return [*flatten(result), *written]

    @property
    def value_operands(self) -> list[object]:
        """The operands whose values the call reads."""
        return self.operands[1:] if self.facts.reads_only_shape else self.operands

    @property
    def reads_into_python(self) -> bool:
        """Whether values pass through Python, as in `x.item()` or `torch.tensor([x])`."""
        if not self.facts.is_constructor:
            return self.facts.reads_into_python
        lists = [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, list | tuple)]
        return any(isinstance(x, Tensor) for x in flatten(lists))

    @property
    def exports_values(self) -> bool:
        """Whether it reads values into Python for more than to print them."""
        return self.reads_into_python and not self.facts.prints

    @property
    def may_jump(self) -> bool:
        if self.facts.name in CONVERSIONS:
            return integer_dtype(self.operands) is not None
        return self.facts.may_jump and self.facts.jumps_with(self.kwargs)


class Descendants:
    """A set of tensors, by which a handler follows what is computed from some inputs.

    It keeps none alive. Python reuses the id of a tensor that has died, so that one is forgotten.
    """

    def __init__(self, inputs: Iterable[object] = ()) -> None:
        self._identities: set[int] = set()
        self._references: list[ref[Tensor]] = []
        self.add(inputs)

    def add(self, values: Iterable[object]) -> None:
        for x in values:
            if isinstance(x, Tensor):
                self._identities.add(id(x))
                self._references.append(ref(x, partial(_forget, self._identities, id(x))))

    def has_any(self, values: Iterable[object]) -> bool:
        return not self._identities.isdisjoint(map(id, values))


def _forget(identities: set[int], identity: int, _: object) -> None:
    identities.discard(identity)


class FunctionWatcher(TorchFunctionMode):
    """Gives each call of torch in this thread to `handler`.

    Without `sees_compiled`, code under `torch.compile` runs as if it were not watched.
    """

    def __init__(self, handler: Callable[[TorchCall], object], sees_compiled: bool = True) -> None:
        super().__init__()
        self._handler = handler
        self._sees_compiled = sees_compiled
        self.missed_calls = False
        """Whether compiled code has run unwatched."""

    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if not self._sees_compiled and torch.compiler.is_dynamo_compiling():
            self.missed_calls = True  # the compiled code repeats this assignment
            return func(*args, **(kwargs or {}))
        return self._handler(TorchCall(func, args, kwargs))


class DispatchWatcher(LightDispatchMode):
    """Gives each operator that this thread dispatches to `handler`, with its arguments.

    With `sees_compiled`, code under `torch.compile` runs eagerly meanwhile.
    """

    def __init__(
        self, handler: Callable[[Operator, Arguments, Keywords], object], sees_compiled: bool = True
    ) -> None:
        super().__init__(sees_compiled)
        self._handler = handler

    @untraced_for_free  # or Dynamo would compile the handler, in a field that it has given up on
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        return self._handler(op, args, kwargs or {})


Draw = partial[object]
"""An operator that may draw random numbers, bound to its arguments."""


def watching_draws(around: Callable[[Draw], object]) -> DispatchWatcher:
    """A context in which `around` runs each operator that may draw random numbers."""

    def handle(op: Operator, args: Arguments, kwargs: Keywords) -> object:
        # Only torch's own operators say whether they draw.
        if is_torchs_own(op) and torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        return around(partial(op, *args, **kwargs))

    # A compiled field that ran eagerly would draw other numbers.
    return DispatchWatcher(handle, sees_compiled=False)


def writes_in_place(op: Operator) -> bool:
    """Whether an operator writes into the values of its first operand."""
    return facts_of(op).is_in_place and torch.Tag.inplace_view not in op.tags


def facts_of(op: Operator) -> Facts:
    """An operator's name ends in that of its overload, as "div.Tensor" does."""
    return OPERATIONS[op.__name__.partition(".")[0]]
