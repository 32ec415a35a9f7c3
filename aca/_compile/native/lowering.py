"""From the operations of one evaluation to instructions on the values of one sample.

An operation on constants alone, such as `log_rates.exp()`, stays in torch whatever it is. Its
result is a *root*, as the field's own tensors are: each solve takes it from its first evaluation,
with its graph.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.native.elements import PARAMETER, ROOT, Builder, Elements, Instruction
from aca._compile.native.rules import ELEMENTWISE, INDICES, MOVES, NUMBERS, OF_MASKS, RULES
from aca._compile.signature import LITERAL, Signature
from aca._field.operations import OPERATIONS
from aca._field.state import flatten
from aca._field.watchers import Keywords, writes_in_place
from aca._torch.autograd import Operator, storage_id, versions
from aca.solvers.algebra import State

_REALS = (torch.float32, torch.float64)
_FORGOTTEN = torch.empty(0, device="cpu")


def lower(signature: Signature, members: int, batch_dims: int) -> Lowered:
    """Translate a field whose state has so many `members`.

    `signature` must be a trial's, and have its lines. `batch_dims` is 1 with `per_sample`, else 0.
    """
    if signature.has_custom_backward:
        raise NotCompilable("it has a custom autograd Function or a hook")
    with torch.no_grad(), torch.device("cpu"):
        lowering = _Lowering(signature, members, batch_dims)
        calls = zip(signature.operations, signature.arguments, signature.lines, strict=False)
        for position, (op, arguments, line) in enumerate(calls):
            try:
                lowering.add(op, arguments)
                lowering.forget_operands(arguments, position)
            except TypeError:  # its rule does not take these arguments
                raise NotCompilable(f"this form of {op} is not native, at {line}") from None
            except NotCompilable as reason:
                raise NotCompilable(f"{reason}, at {line}") from None
        slope = signature.arguments[-1]
        return lowering.finish(slope[:members])


class Call(NamedTuple):
    """One operation, as in a `Signature`, with the numbers of its results."""

    op: Operator
    args: list[Any]
    kwargs: Keywords
    has_grad: bool
    results: list[int]
    gives_roots: bool
    """Whether the results are constants that torch computes, so that it makes no instruction."""


@dataclass(frozen=True)
class Lowered:
    """A field in the engine's terms. It holds no tensor of the user's."""

    instructions: list[Instruction]
    slots: int
    slope: int
    """The first slot of the result."""
    roots: list[int]
    """Their numbers in the signature. The constants of a solve are `fixed`, and then the roots."""
    fixed: np.ndarray
    """The values of the constants that never change."""
    shared: np.ndarray
    """For each parameter, its place among the constants. For an own one, the first sample's."""
    own_slots: np.ndarray
    """The *own* parameters: those that differ between samples."""
    own: np.ndarray
    """For each sample, the places of the parameters in `own_slots`."""
    calls: list[Call]
    """With the next two, the means to evaluate the field in torch, given its roots."""
    stand_ins: dict[int, Tensor]
    """By number: the fixed constants, and zeros in place of the others."""
    returned: list[object]
    """The slope, as in `Signature.arguments`."""
    deciding: np.ndarray | None
    """The parameters that decide when its comparisons and roundings change. None if z has a say."""

    def places_of(self, parameters: np.ndarray) -> np.ndarray:
        """For each sample, the places of these parameters among the constants."""
        places = np.tile(self.shared[parameters], (len(self.own), 1))
        is_own = np.isin(parameters, self.own_slots)
        places[:, is_own] = self.own[:, np.searchsorted(self.own_slots, parameters[is_own])]
        return places

    def evaluate(self, t: Tensor, z: State, roots: State) -> State:
        """The slope, by running the recorded operations in torch."""
        values = {**self.stand_ins, **dict(zip(self.roots, roots, strict=True))}
        tensors = {**values, **dict(enumerate([t, *z]))}
        for op, args, kwargs, has_grad, results, gives_roots in self.calls:
            with torch.set_grad_enabled(has_grad and torch.is_grad_enabled()):
                if not gives_roots:
                    made = op(*fill_in(args, tensors.get), **fill_in(kwargs, tensors.get))
                elif writes_in_place(op):
                    target, _ = args[0]
                    made = tensors[target].copy_(values[results[0]])
                else:
                    made = [values[number].clone() for number in results]
            tensors.update(zip(results, tensors_of(made), strict=True))
        return fill_in(self.returned, tensors.get)


def described(value: object) -> list[tuple[int, bool]]:
    """The tensors among a signature's arguments: each one's number, and if it requires grad."""
    if type(value) is tuple and len(value) == 2:
        return [value]
    if type(value) is dict:
        value = list(value.values())
    if type(value) is list or type(value) is tuple:
        return [x for item in value for x in described(item)]
    return []


def fill_in(value: object, tensor: Callable[[int], object]) -> Any:
    """A signature's arguments, with `tensor(number)` in the place of each tensor."""
    if isinstance(value, dict):
        return {name: fill_in(item, tensor) for name, item in value.items()}
    if isinstance(value, list):
        return [fill_in(item, tensor) for item in value]
    return tensor(value[0]) if isinstance(value, tuple) else value


def tensors_of(value: object) -> State:
    return [x for x in flatten(value) if isinstance(x, Tensor)]


def rule_name(op: Operator) -> str:
    """Without the outer underscores, so that a rule serves the in-place form too."""
    return op.__name__.partition(".")[0].strip("_")


class _Lowering:
    """Runs the operations again, on copies, and holds each tensor's codes beside it.

    Tensors are known by their numbers in the signature.
    """

    def __init__(self, signature: Signature, members: int, batch_dims: int) -> None:
        self._values = signature.values
        first_member = signature.values[1]  # the time comes before it
        self._dtype = first_member.dtype
        samples = len(first_member) if batch_dims else 1
        self._builder = Builder(samples, self._dtype)
        self._real: dict[int, Tensor] = {}
        self._codes: dict[int, Tensor | None] = {}
        self._roots: dict[int, tuple[int, int]] = {}
        """By number: the place of the first element among those of all roots, and the version."""
        self._root_elements = 0
        self._stand_ins: dict[int, Tensor] = {}
        self._calls: list[Call] = []
        self._with_grad: set[int] = set()
        """The results that should require grad."""
        self._detached: set[int] = set()
        """The storages that a tensor shares with a detached alias, which has codes of its own."""
        self._read = {
            number: position
            for position, arguments in enumerate(signature.arguments)
            for number, _ in described(arguments)
        }
        """For each tensor that is read, the position of the last operation that does so."""
        for number, x in enumerate(self._values[: 1 + members]):
            self._set(number, x.detach().clone(), self._builder.new_slots(x.numel() // samples))
        captured = set(map(id, signature.tensors))
        for number, x in enumerate(self._values):
            if id(x) in captured:
                self._add_constant(number, x.detach().clone(), is_fixed=not x.is_floating_point())
        self._next = 0
        self._input_slots = self._builder.slots
        self._jumping: list[Instruction] = []
        """Those of the operations that may jump."""

    def add(self, op: Operator, arguments: Any) -> None:
        """Lower the next operation. `arguments` is its entry in `Signature.arguments`."""
        if op is LITERAL:
            dtype, shape, values = arguments
            (number,) = self._numbers(1)
            self._add_constant(number, torch.tensor(values, dtype=dtype).view(shape), is_fixed=True)
            self._calls.append(Call(op, [], {}, has_grad=True, results=[number], gives_roots=True))
            return
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotCompilable("it draws random numbers")
        args, kwargs, has_grad = arguments
        name = rule_name(op)
        codes = [self._codes_of(number) for number, _ in described([args, kwargs])]
        real = tensors_of(op(*fill_in(args, self._real.get), **fill_in(kwargs, self._real.get)))
        is_variable = not _is_factory(name) and any(bool((x > 0).any()) for x in codes)
        # A cast of a constant may round it, and torch knows what no_grad does to one.
        is_move = name in MOVES and (is_variable or (has_grad and name != "to_copy"))
        if name == "index_put" and args[3:] == [True]:  # it accumulates
            is_move = False
        is_fixed = _is_factory(name) or all(bool(((x <= 0) & (x > -ROOT)).all()) for x in codes)
        if name == "detach" and is_fixed:  # torch's factories end with this
            name = "alias"
            is_move = True
        results = self._numbers(len(real))
        call = Call(op, args, kwargs, has_grad, results, gives_roots=not (is_variable or is_move))
        self._calls.append(call)
        self._refuse_hidden_changes(name, call, real)
        if call.gives_roots:
            target = codes[0] if writes_in_place(op) else None
            for number, x in zip(call.results, real, strict=True):
                self._add_constant(number, x, is_fixed, target)
        elif name == "detach" and call.results[0] not in self._read:  # autograd has saved a result
            self._real[call.results[0]] = real[0]
        else:
            self._add_variable(name, call, real, codes, is_move)

    def forget_operands(self, arguments: object, position: int) -> None:
        """Free those that no later operation reads. In a large batch they take much memory."""
        for number, _ in described(arguments):
            is_last_read = self._read[number] == position
            # The storage of a detached alias is known by its address, which must not be reused.
            if is_last_read and number not in self._roots and not self._detached:
                self._real[number] = self._codes[number] = _FORGOTTEN

    def _refuse_hidden_changes(self, name: str, call: Call, real: State) -> None:
        """Refuse changes to a value or to its gradient that the codes would not follow."""
        operands = described([call.args, call.kwargs])
        if "out" in call.kwargs:
            raise NotCompilable("it passes out=")
        if writes_in_place(call.op) and storage_id(real[0].untyped_storage()) in self._detached:
            raise NotCompilable("it writes into a tensor that has a detached alias")
        if name == "detach" or (name in MOVES and not call.has_grad):
            read = (x for n, x in zip(call.results, real, strict=True) if n in self._read)
            self._detached.update(storage_id(x.untyped_storage()) for x in read)
        elif any(number in self._with_grad and not with_grad for number, with_grad in operands):
            raise NotCompilable("it detaches a tensor in place")
        elif call.has_grad and not _is_factory(name):
            is_differentiable = bool(real) and real[0].is_floating_point()
            if is_differentiable and any(with_grad for _, with_grad in operands):
                self._with_grad.add(call.results[0])

    def _add_variable(
        self, name: str, call: Call, real: State, codes: State, is_move: bool
    ) -> None:
        """`real` are the operation's results in torch, and `codes` are those of its operands."""
        op = call.op
        builder = self._builder
        self._check_dtype(real[0].dtype, name, call)
        if writes_in_place(op) and not call.has_grad:
            raise NotCompilable("it writes into a tensor under no_grad")
        builder.context = codes
        first_instruction = len(builder.instructions)
        found = self._move(name, call) if is_move else self._compute(name, call, real[0])
        if OPERATIONS[name].jumps_with(call.kwargs):
            self._jumping += builder.instructions[first_instruction:]
        if not call.has_grad:
            found = [builder.map("Detach", x) for x in found]
        for i, (number, x) in enumerate(zip(call.results, real, strict=True)):
            if i >= len(found):  # a rule gives only the first result
                self._real[number] = x
                self._codes[number] = None
            elif is_move:  # these codes share their memory just as the tensors do
                self._real[number] = x
                self._codes[number] = found[i]
            else:
                target = codes[0] if writes_in_place(op) else None
                self._set(number, x, found[i], target)

    def _compute(self, name: str, call: Call, result: Tensor) -> State:
        if result.dtype == torch.bool:
            name = OF_MASKS.get(name, name)
        if name not in RULES:
            raise NotCompilable(f"it uses {call.op}, which has no native form")
        builder = self._builder
        args, kwargs = fill_in(
            [call.args, call.kwargs], lambda number: Elements(builder, self._codes_of(number))
        )
        if name in ELEMENTWISE:
            if not isinstance(args[0], Elements):  # as in `2 ** z`
                args[0] = Elements(builder, builder.fix(args[0]))
            # A rule may compute with constants alone, and each sample needs that for its own.
            args = [x.expand(result.shape) if isinstance(x, Elements) else x for x in args]
            builder.context = [x.codes for x in args if isinstance(x, Elements)]
        return [RULES[name](*args, **kwargs).codes]

    def _move(self, name: str, call: Call) -> State:
        args, kwargs = fill_in([call.args, call.kwargs], self._codes_of)
        if name == "to_copy":
            return [args[0].clone()]
        if (place := INDICES.get(name)) is not None:
            if any(bool(((x > 0) | (x <= -ROOT)).any()) for x in tensors_of(args[place])):
                raise NotCompilable("it indexes with values that it computes")
            args[place] = fill_in(call.args[place], self._real.get)
        place = NUMBERS.get(name)
        if place is not None and place < len(args) and not tensors_of(args[place]):
            # Torch would pass a large code through a float, and so this one is small.
            args[place] = int(self._builder.fix(args[place]))
        return tensors_of(call.op(*args, **kwargs))

    def _check_dtype(self, dtype: torch.dtype, name: str, call: Call) -> None:
        """The engine computes in the state's dtype. Masks and counts are such numbers too."""
        if dtype.is_floating_point or dtype.is_complex:
            is_served = dtype in _REALS and dtype.itemsize <= self._dtype.itemsize
        elif name in ("to_copy", "copy"):  # which would round, unless the source is a mask
            source, _ = described(call.args)[-1]
            is_served = self._real[source].dtype in (torch.bool, dtype)
        else:
            is_served = True
        if not is_served:
            raise NotCompilable(f"it computes in {dtype}, and the state is {self._dtype}")

    def _add_constant(
        self, number: int, real: Tensor, is_fixed: bool, target: Tensor | None = None
    ) -> None:
        if real.is_complex() or not real.is_cpu:
            raise NotCompilable(f"it uses a tensor of {real.dtype} on {real.device}")
        self._builder.require_room(real.numel())
        if is_fixed:
            codes = self._builder.fix(real)
            self._stand_ins[number] = real.clone()
        else:
            self._roots[number] = self._root_elements, versions([real])[0]
            codes = -ROOT - self._root_elements - torch.arange(real.numel())
            self._root_elements += real.numel()
            self._stand_ins[number] = real.new_zeros(()).expand(real.shape)
        self._set(number, real, codes, target)

    def _set(self, number: int, real: Tensor, codes: Tensor, target: Tensor | None = None) -> None:
        """Note a tensor and its codes. An operation in place writes them into `target`."""
        if target is None:
            # With the strides of the real tensor, the codes allow the same views.
            target = torch.empty_like(real, dtype=torch.long)
        self._codes[number] = target.copy_(codes.reshape(real.shape))
        self._real[number] = real

    def _numbers(self, count: int) -> list[int]:
        """The numbers of the next results. The field's own tensors have theirs in between."""
        numbers: list[int] = []
        while len(numbers) < count:
            if self._next not in self._real:
                numbers.append(self._next)
            self._next += 1
        return numbers

    def _codes_of(self, number: int) -> Tensor:
        if (codes := self._codes[number]) is None:
            raise NotCompilable("it uses the indices of a maximum, or a layer's statistics")
        return codes

    def finish(self, returned: list[object]) -> Lowered:
        builder = self._builder
        members = fill_in(returned, self._codes_of)
        table = torch.cat([x.reshape(builder.samples, -1) for x in members], 1)
        slope = builder.copy(builder.slots_of(table))
        parameters = builder.parameters or [0]
        own_slots = [i for i, x in enumerate(parameters) if not isinstance(x, int)]
        own = np.array([parameters[i] for i in own_slots], np.int64).reshape(-1, builder.samples).T
        shared = np.array([x if isinstance(x, int) else x[0] for x in parameters], np.int64)
        fixed = np.concatenate(builder.fixed)
        roots, places = self._used_roots(-np.concatenate([shared, own.ravel()]), len(fixed))
        return Lowered(
            instructions=builder.instructions,
            slots=builder.slots,
            slope=int(slope[0]),
            roots=roots,
            fixed=fixed,
            shared=places[: len(shared)],
            own_slots=np.array(own_slots, np.int64),
            own=places[len(shared) :].reshape(own.shape),
            calls=self._calls,
            stand_ins=self._stand_ins,
            returned=returned,
            deciding=self._deciding_parameters(),
        )

    def _deciding_parameters(self) -> np.ndarray | None:
        is_needed = np.zeros(self._builder.slots, bool)
        for instruction in self._jumping:
            is_needed[instruction.results] = True
        parameters = [np.zeros(0, np.int64)]
        for instruction in reversed(self._builder.instructions):
            if is_needed[instruction.results].any():
                operands = np.concatenate(instruction.operands)
                is_needed[operands[operands < PARAMETER]] = True
                parameters.append(operands[operands >= PARAMETER] - PARAMETER)
        has_state = is_needed[1 : self._input_slots].any()  # the time comes first
        return None if has_state else np.unique(np.concatenate(parameters))

    def _used_roots(
        self, negated_codes: np.ndarray, fixed_count: int
    ) -> tuple[list[int], np.ndarray]:
        """The roots that have some of these codes, and each code's place among the constants."""
        roots = []
        places = negated_codes.copy()
        next_place = fixed_count
        for number, (first, version) in self._roots.items():
            real = self._real[number]
            offsets = negated_codes - ROOT - first
            is_in_root = (offsets >= 0) & (offsets < real.numel())
            if not is_in_root.any():
                continue
            if versions([real])[0] != version:
                raise NotCompilable("it writes into a tensor that it computed from parameters")
            roots.append(number)
            places[is_in_root] = next_place + offsets[is_in_root]
            next_place += real.numel()
        return roots, places


def _is_factory(name: str) -> bool:
    """Whether the operation gives constants, in the shape of its operand."""
    return OPERATIONS[name].reads_only_shape and not OPERATIONS[name].may_draw
