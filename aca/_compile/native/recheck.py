"""Whether a field that has been solved natively before is still the same.

Each later solve evaluates it once, which gives that solve's constants. Whatever Python state the
field reads can act only through the calls of torch that it makes. So a `Guard` compares those with
the calls of the first solve, which is several times faster than a new `Signature`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.signature import Signature
from aca._field.field import Field, without_graph
from aca._field.inference import copying_inference_tensors
from aca._field.side_effects import foreign_generators
from aca._field.watchers import FunctionWatcher, TorchCall
from aca._problem.problem import Problem
from aca._torch.autograd import (
    next_node_number,
    node_number,
    saved_tensor_hooks_suspended,
    unrecorded,
)
from aca.solvers.algebra import Scalar, State, is_autocast
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Invoke

CHANGED = "it has changed"
_ADMITTED: WeakKeyDictionary[object, object] = WeakKeyDictionary()
"""`Field.admitted`, by the `_identity` of the user's function."""


class CallLog:
    """Writes down one evaluation's calls of torch, with numbers in place of tensors.

    Given the `expected` entries, it stops before the first call that differs, since that may draw
    or update a buffer.
    """

    def __init__(self, expected: list[object] | None = None) -> None:
        self.entries: list[object] = []
        self.values: State = []
        """The tensors by their numbers. Holding them keeps Python from reusing their ids."""
        self.numbers: dict[int, int] = {}
        self.captured: list[int] = []
        """The numbers of those that no call has made."""
        self._expected = None if expected is None else iter(expected)

    def run(self, invoke: Invoke, t: Tensor, z: State) -> State:
        self._write(self._describe([t, *z]))
        self.captured = []
        with FunctionWatcher(self._on_call):
            slope = invoke(t, z)
        self._write(self._describe(slope))
        return slope

    def _on_call(self, call: TorchCall) -> object:
        numbers = self.numbers
        # Most operands are known tensors, and this runs at every call of a prepared solve.
        operands = [numbers[id(x)] if id(x) in numbers else self._describe(x) for x in call.args]
        named = {name: self._describe(x) for name, x in call.kwargs.items()}
        self._write((call.function, operands, named, torch.is_grad_enabled()))
        result = call.run()
        for made in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(made, Tensor) and id(made) not in numbers:
                self._number(made)
        return result

    def _write(self, entry: object) -> None:
        if self._expected is None:
            self.entries.append(entry)
        elif next(self._expected, None) != entry:
            raise NotCompilable(CHANGED)

    def _describe(self, value: object) -> object:
        if id(value) in self.numbers:
            return self.numbers[id(value)]
        if type(value) in (int, float):
            return type(value), value
        if isinstance(value, Tensor):
            self.captured.append(len(self.values))
            self._number(value)
            return _layout(value)
        if isinstance(value, tuple | list):
            return [type(value), *map(self._describe, value)]
        if isinstance(value, slice):
            return self._describe((value.start, value.stop, value.step, slice))
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        return type(value), value

    def _number(self, tensor: Tensor) -> None:
        self.numbers[id(tensor)] = len(self.values)
        self.values.append(tensor)


def _layout(x: Tensor) -> Hashable:
    with unrecorded():
        strides = x.stride() if x.layout == torch.strided else None
        kind = Tensor if type(x) is torch.nn.Parameter else type(x)
        return kind, x.shape, strides, x.dtype, x.device, x.is_conj(), x.requires_grad


class Seen(NamedTuple):
    """What a solve takes from its evaluation of the field."""

    slope: State
    roots: State
    tensors: State
    """As in `Signature`."""


@dataclass(frozen=True)
class Guard:
    """It holds no tensor of the user's. Its numbers are those of a `CallLog`."""

    entries: list[object]
    options: Hashable
    roots: list[int]
    tensors: list[int]
    fixed: dict[int, bytes]
    """The contents of the tensors whose values are part of the plan."""

    @classmethod
    def of(cls, problem: Problem, log: CallLog, seen: Seen) -> Guard | None:
        """None if the log does not show all that the field does, as with TorchScript."""
        field = problem.field
        if field.reaches_script or field.traits.runs_compiled:
            return None
        if not all(id(x) in log.numbers for x in [*seen.roots, *seen.tensors]):
            return None
        roots = [log.numbers[id(x)] for x in seen.roots]
        tensors = [log.numbers[id(x)] for x in seen.tensors]
        # An integer may be an index. A tensor that was made from an array is a literal.
        is_read_afresh = {n for n in tensors if log.values[n].is_floating_point()}
        fixed = {n: contents(log.values[n]) for n in log.captured if n not in is_read_afresh}
        return cls(log.entries, _watched_options(problem), roots, tensors, fixed)

    def look_again(self, problem: Problem, t: Scalar) -> Seen:
        """Evaluate the field, and raise `NotCompilable` unless it does what it did before."""
        field = problem.field
        if _watched_options(problem) != self.options or is_autocast(problem.z0[0]):
            raise NotCompilable(CHANGED)
        log = CallLog(self.entries)
        generators = foreign_generators()
        with torch.enable_grad():
            z = [x.detach().requires_grad_().clone() for x in problem.z0]
            first_node = next_node_number()
            slope = log.run(field.invoke, field.time(t), z)
        values = log.values
        roots = [values[n] for n in self.roots]
        tensors = [values[n] for n in self.tensors]
        # Code that the log cannot see may have begun to compute one of those.
        is_computed = any(x.grad_fn and node_number(x.grad_fn) >= first_node for x in tensors)
        is_same = all(contents(values[n]) == then for n, then in self.fixed.items())
        if is_computed or not is_same or foreign_generators() != generators:
            raise NotCompilable(CHANGED)
        return Seen(without_graph(slope), roots, tensors)


def contents(x: Tensor) -> bytes:
    dense = x.detach().to_dense().resolve_conj().resolve_neg()
    return dense.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def plan_key(problem: Problem, signature: Signature) -> Hashable:
    return signature.exact_key(), _options_key(problem)


def _watched_options(problem: Problem) -> Hashable:
    """Those of the plan, and those that decide what the first calls are watched for."""
    options = problem.options
    is_adaptive = problem.tolerance is not None
    reset = getattr(options.on_jump, "__code__", None)
    return _options_key(problem), is_adaptive, options.switches, problem.field.seeks_jumps, reset


def _options_key(problem: Problem) -> Hashable:
    """All that a plan depends on, besides the field."""
    stepper = problem.stepper
    options = problem.options
    method = stepper.tableau if isinstance(stepper, RungeKutta) else type(stepper)
    return method, bool(options.per_sample), options.compile == "native", torch.get_default_dtype()


def remember(field: Field) -> None:
    """Let the next solve of this function begin with the recheck, and skip the other checks."""
    with suppress(TypeError):  # not every callable can be hashed and weakly held
        _ADMITTED[_identity(field)] = field.admitted


def recall(field: Field) -> Any:
    """The `Field.admitted` that was last remembered for this function, or None."""
    with suppress(TypeError):
        return _ADMITTED.get(_identity(field))
    return None


def _identity(field: Field) -> object:
    """A lambda or a bound method is a new object at each use."""
    func = field.call.func
    if hasattr(func, "__self__"):
        return func.__self__
    return getattr(func, "__code__", func)


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Record a field as plain autograd runs it, whatever modes the caller has entered.

    One plan then serves training and inference alike. Otherwise:

    - saved-tensor hooks would be given the tensors of evaluations that only look at the field. An
      outer `checkpoint` counts those, and a first solve makes more of them than its recomputation;
    - inference mode would leave composite operations such as `linear` whole, and would not show
      what the field detaches, which a Jacobian depends on.
    """
    with saved_tensor_hooks_suspended():
        if not torch.is_inference_mode_enabled():
            yield
            return
        try:
            with torch.inference_mode(False), torch.no_grad(), copying_inference_tensors():
                yield
        except RuntimeError as error:
            raise NotCompilable(f"it runs only in inference mode ({error})") from error
