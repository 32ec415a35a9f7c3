"""An evaluation under `torch.export`, written down so that it can be repeated with real values.

Export traces with tensors that have shapes and no values. So the field cannot branch on a value,
and the list of its calls of torch is the whole field. Repeating the list runs none of the user's
code, and changes none of the user's tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._errors import users_frame
from aca._field.state import flatten, rebuild_sequence
from aca._field.watchers import FunctionWatcher, TorchCall
from aca._torch.compiler import example_number, example_tensor
from aca.solvers.algebra import State
from aca.solvers.stepper import Invoke


class Line(NamedTuple):
    """One call of a torch function, and the line of the user's that made it."""

    call: TorchCall
    results: list[object]
    file: str
    number: int


@dataclass(frozen=True)
class Transcript:
    """The tensors here are export's own, without values."""

    t: Tensor
    z: State
    lines: list[Line]
    slope: State


def transcribe(invoke: Invoke, t: Tensor, z: State) -> tuple[State, Transcript]:
    """Evaluate the field once, and return the slope with the calls of torch that made it."""
    lines: list[Line] = []

    def write_down(call: TorchCall) -> object:
        result = call.run()
        results = flatten(result)
        if call.facts.is_in_place or any(isinstance(x, Tensor) for x in results):
            frame = users_frame()[0] or sys._getframe()
            # The field may go on to change a list that it has passed, so copy the containers.
            call.args, call.kwargs = map_operands(lambda x: x, (call.args, call.kwargs))
            lines.append(Line(call, results, frame.f_code.co_filename, frame.f_lineno))
        return result

    with FunctionWatcher(write_down):
        slope = invoke(t, z)
    return slope, Transcript(t, z, lines, slope)


class RealField:
    """A transcript as a field of real tensors. Make it and call it in `outside_export`.

    The field's tensors have the values of export's example. Those that the model has computed
    before the solve have none, and get random ones.
    """

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._generator = torch.Generator().manual_seed(0)
        self._stand_ins: dict[int, Tensor] = {}

    def __call__(self, t: Tensor, z: State) -> State:
        """`t` is one time, also where the samples of the transcript had their own."""
        transcript = self._transcript
        made = dict(zip(map(id, transcript.z), z, strict=True))
        made[id(transcript.t)] = t.expand(_example_shape(transcript.t)).clone()

        def real(operand: Any) -> Any:
            if isinstance(operand, torch.SymInt | torch.SymFloat):
                return example_number(operand)
            if not isinstance(operand, Tensor):
                return operand
            return made[id(operand)] if id(operand) in made else self.stand_in(operand)

        for call, blanks, file, number in transcript.lines:
            args, kwargs = map_operands(real, (call.args, call.kwargs))
            results = flatten(_caller_at(file, number)(call.function, args, kwargs))
            made.update(zip(map(id, blanks), results, strict=True))
        return list(map(real, transcript.slope))

    def stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            example = example_tensor(tensor)
            values = self._random_like(tensor) if example is None else example.detach().clone()
            self._stand_ins[id(tensor)] = values
        return self._stand_ins[id(tensor)]

    def _random_like(self, tensor: Tensor) -> Tensor:
        """Positive values, which suit a root or a logarithm. Integers are 0, a valid index."""
        values = torch.rand(_example_shape(tensor), generator=self._generator, device="cpu")
        return values.to(tensor.device, tensor.dtype)


def _example_shape(tensor: Tensor) -> list[int]:
    return list(map(example_number, tensor.shape))


def _caller_at(file: str, line: int) -> Callable[..., object]:
    """Calls a function from this line, as the stack shows it. Switches are known by their lines."""
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line), {})


def map_operands(function: Callable[[Any], Any], operands: Any) -> Any:
    """The arguments of a call of torch, with `function` applied to all but their containers."""
    if isinstance(operands, dict):
        return {name: map_operands(function, x) for name, x in operands.items()}
    if isinstance(operands, slice):
        return slice(*map_operands(function, [operands.start, operands.stop, operands.step]))
    if isinstance(operands, tuple | list):
        return rebuild_sequence(operands, [map_operands(function, x) for x in operands])
    return function(operands)
