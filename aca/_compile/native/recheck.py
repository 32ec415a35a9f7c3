"""Whether a field that has been solved natively before is still the same.

Each later solve evaluates it once. That gives the solve's constants, and records a `Signature`, so
no change of an operation or a Python number escapes. The operations are only compared with the
earlier ones, in which there was no obstacle.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from aca._compile.cache import NotCompilable
from aca._compile.signature import OperationLog, Signature
from aca._field.field import Field, without_graph
from aca._field.inference import copying_inference_tensors
from aca._field.side_effects import foreign_generators
from aca._field.watchers import Arguments, Keywords
from aca._problem.problem import Problem
from aca._torch.autograd import Operator, saved_tensor_hooks_suspended
from aca.solvers.algebra import Scalar, State
from aca.solvers.runge_kutta import RungeKutta

CHANGED = "it has changed"
_ADMITTED: WeakKeyDictionary[object, object] = WeakKeyDictionary()
"""`Field.admitted`, by the `_identity` of the user's function."""


class Outline(NamedTuple):
    """What must be equal for a plan to serve again. It is quicker to compare than a key."""

    operations: list[Operator]
    arguments: list[object]
    layouts: list[Hashable]
    others: Hashable


class _BareLog(OperationLog):
    """Stops before the first operation that differs, which may draw or update a buffer."""

    def __init__(self, inputs: State, expected: Outline) -> None:
        super().__init__(inputs, is_trial=True, with_lines=False)
        self._expected = zip(expected.operations, expected.arguments, strict=False)

    def _on_operator(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        self._note(op, args, kwargs)
        if next(self._expected, None) != (op, self.signature.arguments[-1]):
            raise NotCompilable(CHANGED)
        return self._run(op, args, kwargs)


def record_again(expected: Outline, field: Field, t: Scalar, z: State) -> tuple[State, Signature]:
    """The slope and the signature. Raises `NotCompilable` if the field is not as `expected`."""
    with torch.enable_grad():
        time = field.time(t)
        inputs = [x.detach().requires_grad_().clone() for x in z]
        generators = foreign_generators()
        log = _BareLog([time, *inputs], expected)
        with log.watching():
            slope = field.invoke(time, inputs)
    if log.reads_into_python or foreign_generators() != generators:
        raise NotCompilable(CHANGED)
    log.signature.has_custom_backward = log.made_hooked_tensor()
    log.signature.arguments.append(log.describe(slope))
    return without_graph(slope), log.signature


def outline(problem: Problem, signature: Signature) -> Outline:
    return Outline(
        signature.operations, signature.arguments, signature.layouts, _others(problem, signature)
    )


def plan_key(problem: Problem, signature: Signature) -> Hashable:
    return signature.key(), _others(problem, signature)


def _others(problem: Problem, signature: Signature) -> Hashable:
    """All that a plan depends on, besides the signature's own key."""
    stepper = problem.stepper
    options = problem.options
    method = stepper.tableau if isinstance(stepper, RungeKutta) else type(stepper)
    # A tensor of integers may be an index, so its values are part of the plan.
    indices = [x.numpy().tobytes() for x in signature.tensors if not x.is_floating_point()]
    flags = signature.has_custom_backward, bool(options.per_sample), options.compile == "native"
    return method, *flags, *indices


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
