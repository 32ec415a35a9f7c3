"""What one evaluation of a field did, operation by operation.

Each solve records its first evaluation. Whatever Python state the field reads can act only through
the operations and constants that it dispatches, so two evaluations with equal records are the same
function of their tensors. That makes the record an exact key for compiled graphs, and it names
every tensor that the graphs must take as an input. That holds only while no tensor's value reaches
Python, so every record also watches for that, whether or not its graphs are in the cache already.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from aca._errors import users_frame
from aca._field.field import Field, without_graph
from aca._field.replayer import fresh_leaves
from aca._field.side_effects import foreign_generators
from aca._field.watchers import (
    Arguments,
    DispatchWatcher,
    FunctionWatcher,
    Keywords,
    TorchCall,
    writes_in_place,
)
from aca._torch.autograd import (
    Operator,
    base_of,
    has_hooks,
    hooks_muted,
    next_node_number,
    saved_tensor_hooks_suspended,
    unwatched,
    versions,
)
from aca._torch.graphs import Edge, edge_of, survey
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Invoke, Transform

WRITES = "it writes into a tensor that it keeps"
UNSTEADY = "it does not do the same thing each time that it is called"
LITERAL = torch.ops.aten.lift_fresh.default  # how `torch.tensor(...)` enters a computation
_ADDS = (torch.ops.aten.add_.Tensor, torch.ops.aten.add_.Scalar)
_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default)


@dataclass
class Signature:
    """The operations, constants and tensors of one evaluation: the key of its compiled graphs."""

    operations: list[Operator] = field(default_factory=list)
    arguments: list[Any] = field(default_factory=list)
    """For each operation, (args, kwargs, whether grad was enabled); and last, the slope.

    Each tensor in them is replaced by (its number, whether it requires grad), and each sequence is
    a list. The entry of a `LITERAL` is (dtype, shape, values) instead.
    """
    layouts: list[Hashable] = field(default_factory=list)
    """The shapes, dtypes and devices of the inputs, and then the layouts of `tensors`."""
    tensors: list[Tensor] = field(default_factory=list)
    """The field's own tensors (neither inputs nor results of operations), in order of first use."""
    obstacle: str | None = None
    """The reason why the field cannot be compiled, or None if there is none."""
    counters: dict[int, tuple[Tensor, float]] = field(default_factory=dict)
    """By id: the tensors that the field only adds a number to, and that number.

    Those additions are not among the `operations`.
    """
    writes: bool = False
    """Whether the field writes into any other tensor of its own."""
    has_custom_backward: bool = False
    values: list[Tensor] = field(default_factory=list)
    """Only for a trial: every tensor, by the number that `arguments` has for it."""
    lines: list[str] = field(default_factory=list)
    """Only if asked for: where the user's code made each operation."""
    obstacle_line: str = ""

    def key(self) -> tuple[Hashable, str]:
        family = (*map(id, self.operations), *self.layouts)  # the part that ignores constants
        return family, repr(self.arguments)  # repr tells 1 from 1.0, and NaN equals NaN

    def exact_key(self) -> Hashable:
        """For a native build. A tensor of integers may be an index, so its values count too."""
        indices = [x.numpy().tobytes() for x in self.tensors if not x.is_floating_point()]
        return self.key(), self.has_custom_backward, *indices


def record(
    invoke: Invoke, t: Tensor, z: State, is_trial: bool = False, with_lines: bool = False
) -> tuple[State, Signature]:
    """Evaluate the field once, and return the slope with the evaluation's signature.

    A trial is no part of the solve, so its writes into the field's tensors are noted and skipped.
    """
    with unwatched():  # or the watchers around this call would take its reads for the field's
        log = OperationLog([t, *z], is_trial, with_lines)
        first_node = next_node_number()
    signature = log.signature
    generators_before = foreign_generators()
    with log.watching():
        slope = invoke(t, z)
    with unwatched():
        signature.arguments.append(log.describe(slope))
        inputs = [x for x in [t, *z, *signature.tensors] if x.requires_grad]
        signature.has_custom_backward = _has_custom_backward(log, slope, inputs, first_node)
    if signature.has_custom_backward and not signature.obstacle:
        _record_backward(log, slope, inputs)
    if foreign_generators() != generators_before:
        signature.obstacle = "it draws Python's or NumPy's random numbers"
    with unwatched():
        log.note_obstacles()
    return slope, signature


def evaluate_and_record(
    field: Field, t: Scalar, z: State, with_lines: bool = False, transform: Transform | None = None
) -> tuple[State, Signature]:
    """An evaluation that the solve does not count, and its signature."""

    def invoke(t: Tensor, z: State) -> State:
        mass = field.call.mass  # which the graphs must take as an input too
        slope = transform(field.invoke, t, z) if transform else field.invoke(t, z)
        return slope if mass is None else [*slope, mass.clone()]

    # The operations of saved-tensor hooks would look like the field's own.
    with torch.enable_grad(), saved_tensor_hooks_suspended():
        inputs = field.copy_inputs(fresh_leaves(z))
        slope, signature = record(
            invoke, field.time(t), inputs, is_trial=True, with_lines=with_lines
        )
    return without_graph(slope[: len(z)]), signature


def _has_custom_backward(log: OperationLog, slope: State, inputs: State, first_node: int) -> bool:
    """Whether the field has tensor hooks or custom Functions.

    Their backward code is Python too, so it may read state that the evaluation itself does not.
    """
    known: dict[Edge, Tensor] = {edge_of(x): x for x in inputs if x.grad_fn is not None}
    nodes = survey(slope, known, first_node).nodes
    return log.made_hooked_tensor() or any(isinstance(x, BackwardCFunction) for x in nodes)


def _record_backward(log: OperationLog, slope: State, inputs: State) -> None:
    results = [part for part in slope if part.requires_grad]
    if not (results and inputs):
        return
    # Given tensors, `grad` would itself go through the function watcher, which is off inside it.
    ends = [get_gradient_edge(x) for x in results]
    starts = [get_gradient_edge(x) for x in inputs]
    with hooks_muted(log.signature.tensors), log.watching():
        weights = [x.detach() for x in results]
        torch.autograd.grad(ends, starts, weights, retain_graph=True, allow_unused=True)


def _bytes(literal: Tensor) -> bytes:
    return literal.numpy(force=True).tobytes()


class OperationLog:
    """Writes each dispatched operation into a `Signature`, with tensors replaced by numbers."""

    def __init__(self, inputs: Sequence[Tensor], is_trial: bool, with_lines: bool) -> None:
        self._is_trial = is_trial
        self._with_lines = with_lines
        self.signature = Signature(layouts=[(x.shape, x.dtype, x.device) for x in inputs])
        self._first_versions: list[int] = []
        self.reads_into_python = False
        """Whether a tensor's values have passed through Python. A trace would freeze them."""
        self._borrowed: list[tuple[Tensor, bytes]] = []
        """The literals that share their memory with a NumPy array, and their contents then."""
        self._alive = list(inputs)  # held, so that Python cannot reuse a tensor's id
        self.signature.values = self._alive if is_trial else []
        self._numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with DispatchWatcher(self._on_operator), FunctionWatcher(self._on_call):
            yield

    def _on_call(self, call: TorchCall) -> object:
        """Not every read of a tensor's values dispatches an operator."""
        self.reads_into_python |= call.reads_into_python
        return call.run()

    def _on_operator(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        signature = self.signature
        if not hasattr(op, "tags"):
            signature.obstacle = f"it calls the higher-order operator {op.__name__}"
            return op(*args, **kwargs)
        if op in _ADDS and self._is_counter(*args, **kwargs):
            counter, amount = args
            _, earlier = signature.counters.get(id(counter), (None, 0))
            signature.counters[id(counter)] = counter, earlier + amount
            return counter if self._is_trial else op(*args)
        self._note(op, args, kwargs)
        if self._with_lines:
            signature.lines.append(users_line())
        obstacle = None if signature.obstacle else _obstacle(op, args)
        if obstacle:
            signature.obstacle = obstacle
            signature.obstacle_line = users_line()
        if self._is_trial and writes_in_place(op) and self._is_captured(args[0]):
            signature.obstacle = WRITES
            return args[0]
        return self._run(op, args, kwargs)

    def _run(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        result = op(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else (result,)
        for made in results:
            if isinstance(made, Tensor):
                self._number(made)
        return result

    def _note(self, op: Operator, args: Arguments, kwargs: Keywords) -> None:
        self.signature.operations.append(op)
        if op is LITERAL:
            self._note_literal(args[0])
        else:
            named = {}
            for name, value in kwargs.items():
                named[name] = self.describe(value)
            self.signature.arguments.append((self.describe(args), named, torch.is_grad_enabled()))

    def note_obstacles(self) -> None:
        """Add the obstacles that show only once the evaluation is over."""
        signature = self.signature
        reads_counter = not signature.counters.keys().isdisjoint(map(id, signature.tensors))
        if reads_counter or versions(signature.tensors) != self._first_versions:
            signature.writes = True
            signature.obstacle = WRITES
        if any(_bytes(tensor) != contents for tensor, contents in self._borrowed):
            signature.obstacle = "it writes into a NumPy array that it uses as a tensor"
        if self.reads_into_python and not signature.obstacle:
            signature.obstacle = "it reads the values of a tensor into Python or NumPy"

    def made_hooked_tensor(self) -> bool:
        captured = set(map(id, self.signature.tensors))
        return any(has_hooks(tensor) for tensor in self._alive if id(tensor) not in captured)

    def describe(self, value: object) -> object:
        """`value` in the form of `Signature.arguments`. An unknown tensor is the field's own."""
        if isinstance(value, tuple | list):
            return [self.describe(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._numbers:
            self._admit(value)
        return self._numbers[id(value)], value.requires_grad

    def _is_captured(self, value: object) -> bool:
        """Whether `value` is one of the field's own tensors, or a view of one."""
        base = base_of(value) if isinstance(value, Tensor) else None
        return any(x is value or x is base for x in self.signature.tensors)

    def _is_counter(self, tensor: Tensor, amount: object, *more: object, **named: object) -> bool:
        """Whether `tensor.add_`, with these arguments, only counts."""
        is_unused = id(tensor) not in self._numbers and not tensor.requires_grad
        return is_unused and type(amount) in (int, float) and not (more or named)

    def _note_literal(self, literal: Tensor) -> None:
        seen = self.reads_into_python
        self.signature.arguments.append((literal.dtype, literal.shape, literal.tolist()))
        if not literal.untyped_storage().resizable():
            self._borrowed.append((literal, _bytes(literal)))
        self.reads_into_python = seen  # these reads are not the field's

    def _number(self, tensor: Tensor) -> None:
        self._numbers[id(tensor)] = len(self._alive)
        self._alive.append(tensor)

    def _admit(self, tensor: Tensor) -> None:
        self._number(tensor)
        self.signature.tensors.append(tensor)
        self._first_versions += versions([tensor])
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            self.signature.obstacle = "it uses a sparse tensor or a tensor subclass"
            return
        layout = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj())
        self.signature.layouts.append(layout)


def users_line() -> str:
    """The innermost line of the running code that is neither torch's nor ours."""
    frame, _ = users_frame()
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _obstacle(op: Operator, args: Arguments) -> str | None:
    tags = op.tags
    if torch.Tag.data_dependent_output in tags:
        return "it branches on the value of a tensor, or reads one as a number"
    if op in _INDEXING:
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return "it indexes with a mask" if has_mask else None
    if torch.Tag.dynamic_output_shape in tags:
        return f"the shape that {op} gives depends on data"
    if "c10d" in op.namespace:
        return "it communicates with other processes"
    return None
