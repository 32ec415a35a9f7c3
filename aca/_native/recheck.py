"""The one evaluation of a prepared solve. It gives the constants, and shows any change.

It records what a `Signature` does, so no change of an operation or a Python number escapes it. But
it looks for no obstacle, since an equal record has had none.
"""

from __future__ import annotations

from typing import Any

import torch

from aca._compile.signature import OperationLog, Signature
from aca._problem.field import Field, without_graph
from aca.solvers.combine import Scalar, State


class _BareLog(OperationLog):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper costs as much as the operation

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(op, args, kwargs or {})
        return self._run(op, args, kwargs or {})


def record_again(field: Field, t: Scalar, z: State) -> tuple[State, Signature]:
    with torch.enable_grad():
        time, inputs = field.time(t), [x.detach().requires_grad_().clone() for x in z]
        with _BareLog([time, *inputs], is_trial=True, with_lines=False) as log:
            slope = field.invoke(time, inputs)
    log.signature.arguments.append(log.describe(slope))
    return without_graph(slope), log.signature


def outline(signature: Signature) -> tuple[Any, ...]:
    """What must be equal for a plan to serve again. It is quicker to compare than a key."""
    return signature.operations, signature.arguments, signature.layouts, indices_of(signature)


def indices_of(signature: Signature) -> tuple[bytes, ...]:
    """A tensor of integers may be an index, so its values are part of the plan."""
    return tuple(x.numpy().tobytes() for x in signature.tensors if not x.is_floating_point())
