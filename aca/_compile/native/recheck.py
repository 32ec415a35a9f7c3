"""The one evaluation of a field that has been solved natively before.

It gives the constants, and records a `Signature`, so no change of an operation or a Python number
escapes it. It does not look into each operation, since an equal record has had no obstacle.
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
from aca._field.watchers import (
    Arguments,
    Keywords,
)
from aca._problem.problem import Problem
from aca._torch.autograd import Operator, saved_tensor_hooks_suspended
from aca.solvers.algebra import Scalar, State
from aca.solvers.runge_kutta import RungeKutta

CHANGED = "it has changed"
_ADMITTED: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Outline(NamedTuple):
    """What must be equal for a plan to serve again. It is quicker to compare than a key."""

    operations: list[Any]
    arguments: list[Any]
    layouts: list[Any]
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
    with torch.enable_grad():
        time, inputs = field.time(t), [x.detach().requires_grad_().clone() for x in z]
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
    """A tensor of integers may be an index, so its values are part of the plan."""
    stepper, options = problem.stepper, problem.options
    method = stepper.tableau if isinstance(stepper, RungeKutta) else type(stepper)
    indices = (x.numpy().tobytes() for x in signature.tensors if not x.is_floating_point())
    flags = signature.has_custom_backward, bool(options.per_sample), options.compile == "native"
    return method, *flags, *indices


def remember(field: Field) -> None:
    """Let the next solve of this function begin with the recheck, and skip the other checks."""
    with suppress(TypeError):  # not every callable can be hashed and weakly held
        _ADMITTED[_identity(field)] = field.admitted


def recall(field: Field) -> Any:
    with suppress(TypeError):
        return _ADMITTED.get(_identity(field))
    return None


def _identity(field: Field) -> object:
    """A lambda or a bound method is a new object at each use."""
    func = field.call.func
    return func.__self__ if hasattr(func, "__self__") else getattr(func, "__code__", func)


# Recording a field as plain autograd runs it, whatever modes the caller has entered.
#
# One plan then serves training and inference alike. Otherwise:
#
# - saved-tensor hooks would be given the tensors of evaluations that only look at the field. An
# outer
#   `checkpoint` counts those, and a first solve makes more of them than its recomputation;
# - inference mode would leave composite operations such as `linear` whole, and would not show what
#   the field detaches, which a Jacobian depends on.


@contextmanager
def plain_autograd() -> Iterator[None]:
    with saved_tensor_hooks_suspended():
        if not torch.is_inference_mode_enabled():
            yield
            return
        try:
            with torch.inference_mode(False), torch.no_grad(), copying_inference_tensors():
                yield
        except RuntimeError as error:
            raise NotCompilable(f"it runs only in inference mode ({error})") from error
