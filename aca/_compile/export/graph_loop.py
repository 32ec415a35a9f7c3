"""A `while` loop inside an exported graph, whose body may be any code that torch can trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._compile.export.transcript import map_operands
from aca._errors import OptionError, warn
from aca._field.state import flatten
from aca._field.watchers import FunctionWatcher, TorchCall
from aca._torch.autograd import versions
from aca._torch.compiler import while_loop


def graph_loop(
    goes_on: Callable[..., Tensor],
    body: Callable[..., list[Tensor]],
    first: list[Tensor],
    inputs: list[Tensor],
) -> tuple[Tensor, ...]:
    """`while goes_on(*x): x = body(*x)`, in the graph. `body` may capture any tensor.

    Differentiating the results with respect to those tensors, or to `inputs`, is an error.
    """
    count = len(first)
    first = _owned(first)
    trial = _Captures(first)
    with FunctionWatcher(trial):
        body(*first)
    _check_writes(trial)

    def lifted(*flat: Tensor) -> tuple[Tensor, ...]:
        own = dict(zip(trial.captured, flat[count:], strict=True))
        with FunctionWatcher(partial(_substitute, own, iter(trial.literals))):
            return tuple(_owned(body(*flat[:count])))

    # A loop's inputs may not share memory, and nothing in it is differentiated.
    captured = [x.detach().clone() for x in trial.captured.values()]
    results = while_loop(lambda *flat: goes_on(*flat[:count]), lifted, first, captured)
    return tuple(_refusing_gradients(list(results), [*inputs, *trial.captured.values()]))


def _refusing_gradients(results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The results plus a zero whose derivative by the inputs is an error.

    Otherwise a model's gradient would silently lack all that passes through the loop. An exported
    program cannot call Python, so this takes an operation of torch's that has no derivative.
    """
    if torch.onnx.is_in_onnx_export():
        return results
    zeros = [x.reshape(-1)[:0].sum().float() for x in inputs if x.is_floating_point()]
    zero = torch.floor_divide(torch.stack([x.to(zeros[0].device) for x in zeros]).sum(), 1)
    return [x + zero if x.is_floating_point() or x.is_complex() else x for x in results]


def _check_writes(trial: _Captures) -> None:
    """The loop works on copies of the captured tensors, so what it writes there may be lost."""
    now = dict(zip(trial.captured, versions(list(trial.captured.values())), strict=True))
    written = {key for key, version in trial.first_versions.items() if now[key] != version}
    if written & trial.read:
        raise OptionError(
            "func writes into a tensor that it also reads, such as a buffer, and an exported loop "
            "cannot carry that from step to step. Call eval(), or make it a part of the state."
        )
    if written:
        warn(
            "func writes into a tensor, such as a counter or BatchNorm's statistics, and the "
            "exported loop will not keep what it writes. For inference, call eval() first."
        )


def _owned(tensors: list[Tensor]) -> list[Tensor]:
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def _is_literal(call: TorchCall) -> bool:
    """Whether this call makes a tensor from Python data. A loop's body cannot hold such a one."""
    has_tensors = any(isinstance(x, Tensor) for x in call.value_operands)
    return call.facts.is_constructor and not has_tensors


class _Captures:
    """Finds the tensors that code uses although they are neither its inputs nor its own results."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self._own = {id(x): x for x in inputs}
        self.captured: dict[int, Tensor] = {}
        self.literals: list[int] = []
        """The ids of the captured tensors that the code made from Python data, in order."""
        self.first_versions: dict[int, int] = {}
        self.read: set[int] = set()
        """The ids of the captured tensors that it used for more than to update them in place."""

    def __call__(self, call: TorchCall) -> object:
        operands = (x for x in call.operands if isinstance(x, Tensor))
        foreign = [x for x in operands if id(x) not in self._own]
        for x, version in zip(foreign, versions(foreign), strict=True):
            if id(x) not in self.captured:
                self.captured[id(x)] = x
                self.first_versions[id(x)] = version
        result = call.run()
        if any(isinstance(x, Tensor) for x in flatten(result)):
            self.read.update(id(x) for x in foreign if x is not result)
        if _is_literal(call):
            self.captured[id(result)] = result
            self.literals.append(id(result))
        else:
            made = (x for x in flatten(result) if isinstance(x, Tensor))
            self._own.update({id(x): x for x in made if id(x) not in self.captured})
        return result


def _substitute(inputs: dict[int, Tensor], literals: Iterator[int], call: TorchCall) -> object:
    """Give an operation the loop's own inputs in place of the captured tensors."""
    if _is_literal(call):
        return inputs[next(literals)].clone()
    reads_table = call.function is Tensor.__getitem__ and id(call.args[0]) in inputs
    args, kwargs = map_operands(lambda x: inputs.get(id(x), x), (call.args, call.kwargs))
    if reads_table:
        return _look_up(*args)
    return call.function(*args, **kwargs)


def _look_up(table: Tensor, index: Any) -> Tensor:
    """`table[index]`, where 0-d tensors in the index stay tensors.

    Export would turn each into a number, with checks of its range that `torch.export.save` cannot
    write when they lie in a loop.
    """
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [part for part in parts if isinstance(part, Tensor | list)]
    if not arrays or not all(map(_is_one_integer, arrays)):
        return table[index]
    like = table[tuple(0 if isinstance(part, Tensor) else part for part in parts)]
    found = table[tuple(part[None] if isinstance(part, Tensor) else part for part in parts)]
    return found.reshape_as(like)


def _is_one_integer(index: object) -> bool:
    return isinstance(index, Tensor) and not index.dim() and index.dtype in (torch.int, torch.long)
