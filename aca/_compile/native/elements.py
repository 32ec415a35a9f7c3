"""Following each element of a tensor through a field's operations.

Every tensor has an integer tensor of *codes*, which say what each element is:

- a positive code is a value that depends on t or z. It holds the sample and the *slot*, which is
  the value's place among those of one sample;
- any other is a *constant*, whose value torch computes once per solve.

Operations that only move data run on the codes, and so cost nothing at run time. Arithmetic makes
an instruction, which must be the same for every sample.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._compile.cache import NotCompilable

Slots = np.ndarray
"""An array of integers. Those from `PARAMETER` on stand for constants."""

Dims = int | Sequence[int] | None

PARAMETER = 2**30
ROOT = 2**40
"""The codes from -ROOT down are for constants that may change between solves."""
MOST_SLOTS = 2**17
MOST_ELEMENTS = 2**24
_SAMPLE = 2**32  # a positive code is (sample + 1) * _SAMPLE + slot
_NOBODY = -1  # the sample that a constant belongs to
_TOO_LARGE = f"it computes more than {MOST_SLOTS:,} numbers for one system"
_MIXES = "with per_sample, it must treat every sample alike and on its own"


class Instruction(NamedTuple):
    operation: str
    """Its name in `engine/operations.hpp`."""
    results: Slots
    operands: list[Slots]
    sizes: tuple[int, ...] = ()
    """The template arguments of a product. Other operations work element by element."""


class Builder:
    """Collects the instructions of one field."""

    def __init__(self, samples: int, dtype: torch.dtype) -> None:
        self.samples = samples
        self.dtype = dtype
        self.slots = 0
        self.instructions: list[Instruction] = []
        self.parameters: list[int | np.ndarray] = []
        """For each, the code of its constant, or an array with a code for each sample."""
        self.fixed = [np.zeros(1)]
        """The values of the constants that never change. The code 0 stands for zero."""
        self.context: Sequence[Tensor] = ()
        """The operands of the torch operation at hand. They tell which sample a constant serves."""
        self._fixed_count = 1
        self._parameter_slots: dict[int | bytes, int] = {}

    def new_slots(self, count: int) -> Tensor:
        """The codes of so many new values, with a row for each sample."""
        first = self.slots
        self.slots += count
        self.require_room(count * self.samples)
        return (torch.arange(self.samples)[:, None] + 1) * _SAMPLE + torch.arange(first, self.slots)

    def require_room(self, elements: int) -> None:
        if max(self.slots, len(self.parameters)) > MOST_SLOTS or elements > MOST_ELEMENTS:
            raise NotCompilable(_TOO_LARGE)

    def fix(self, value: Tensor | float) -> Tensor:
        """The codes of new constants that never change."""
        values = torch.as_tensor(value, dtype=torch.float64).detach()
        self.require_room(values.numel())
        first = self._fixed_count
        self._fixed_count += values.numel()
        self.fixed.append(values.flatten().numpy().copy())
        return -torch.arange(first, self._fixed_count).view(values.shape)

    def map(self, operation: str, *operands: Tensor) -> Tensor:
        """Add an instruction that works element by element, and return its result's codes."""
        operands = tuple(torch.broadcast_tensors(*operands))
        self.require_room(operands[0].numel())
        order = self._by_sample(self._owners(operands))
        codes = operands[0].new_empty(operands[0].shape)
        slots = [self.slots_of(x.flatten()[order]) for x in operands]
        results = self.new_slots(order.shape[1])
        codes.view(-1)[order] = results
        self.instructions.append(Instruction(operation, self.slots_of(results), slots))
        return codes

    def product(self, a: Tensor, b: Tensor) -> Tensor | None:
        """The matrix product, or None unless each row of `a` is one sample's and `b` is shared."""
        owners = _owners_of(a).amax(1)
        inner, columns = b.shape
        if self.samples == 1:
            owners = torch.zeros_like(owners)
        elif bool((b > 0).any() or (owners == _NOBODY).any()):
            return None
        order = self._by_sample(owners)
        rows = order.shape[1]
        is_transposed = inner > columns
        codes = a.new_empty(len(a), columns)
        shared = (b.t() if is_transposed else b).reshape(1, -1).expand(self.samples, -1)
        operands = [self.contiguous(a[order].flatten(1)), self.contiguous(shared)]
        results = self.new_slots(rows * columns)
        codes[order] = results.view(self.samples, rows, columns)
        sizes = rows, inner, columns, int(is_transposed)
        self.instructions.append(Instruction("Product", self.slots_of(results), operands, sizes))
        return codes

    def contiguous(self, table: Tensor) -> Slots:
        """`slots_of(table)`, or copies of them if they do not follow one another."""
        slots = self.slots_of(table)
        return slots if (np.diff(slots) == 1).all() else self.copy(slots)

    def copy(self, slots: Slots) -> Slots:
        results = self.slots_of(self.new_slots(len(slots)))
        self.instructions.append(Instruction("Copy", results, [slots]))
        return results

    def slots_of(self, table: Tensor) -> Slots:
        """From codes with a row for each sample to the slots that all the samples have."""
        codes = table.numpy()
        is_constant = codes[0] <= 0
        slots = codes[0] % _SAMPLE
        sample_numbers = np.arange(1, self.samples + 1, dtype=np.int64)
        expected = sample_numbers[:, None] * _SAMPLE + slots[~is_constant]
        if (codes[:, ~is_constant] != expected).any():
            raise NotCompilable(_MIXES)
        distinct_rows = codes[:1] if table.stride(0) == 0 else codes
        constants = distinct_rows[:, is_constant]
        if max(constants.shape[1], self.slots, len(self.parameters)) > MOST_SLOTS:
            raise NotCompilable(_TOO_LARGE)
        if (constants > 0).any():
            raise NotCompilable(_MIXES)
        is_shared = (constants == constants[0]).all(0).tolist()
        slots[is_constant] = [
            self._parameter(int(column[0]) if shared else column.copy())
            for column, shared in zip(constants.T, is_shared, strict=True)
        ]
        return slots

    def _parameter(self, codes: int | np.ndarray) -> int:
        """The slot of the parameter with this code, or with these codes for the samples."""
        key = codes if isinstance(codes, int) else codes.tobytes()
        if key not in self._parameter_slots:
            self._parameter_slots[key] = PARAMETER + len(self.parameters)
            self.parameters.append(codes)
        return self._parameter_slots[key]

    def _owners(self, operands: Sequence[Tensor]) -> Tensor:
        """Which sample each element of an operation's result belongs to."""
        shape = operands[0].shape
        if self.samples == 1:
            return torch.zeros(shape, dtype=torch.long)
        if not any(bool((x > 0).any()) for x in operands):
            operands = [x.expand(shape) for x in self.context if x.shape == shape] or operands
        owners = torch.stack(list(map(_owners_of, operands))).amax(0)
        if bool((owners != _NOBODY).all()):
            return owners
        # Constants among a sample's values, as from padding, lie along the same axis as those.
        for axis, size in enumerate(shape):
            if size != self.samples:
                continue
            later_axes = [1] * (len(shape) - axis - 1)
            along = torch.arange(self.samples).view(-1, *later_axes).expand(shape)
            if bool(((owners == along) | (owners == _NOBODY)).all()):
                return along
        raise NotCompilable(_MIXES)

    def _by_sample(self, owners: Tensor) -> Tensor:
        """The places of the flattened elements, with a row for each sample."""
        if owners.numel() % self.samples:
            raise NotCompilable(_MIXES)
        order = owners.flatten().argsort(stable=True)
        return order.view(self.samples, owners.numel() // self.samples)


def _owners_of(codes: Tensor) -> Tensor:
    return torch.where(codes > 0, codes // _SAMPLE - 1, _NOBODY)


class Elements:
    """A tensor's codes, with arithmetic that makes instructions."""

    def __init__(self, builder: Builder, codes: Tensor) -> None:
        self.builder = builder
        self.codes = codes
        self.shape = codes.shape

    def like(self, value: _Value) -> Elements:
        """A number, or codes, as elements of the same field."""
        if isinstance(value, Elements):
            return value
        codes = value if isinstance(value, Tensor) else self.builder.fix(value)
        return Elements(self.builder, codes)

    def apply(self, operation: str, *others: _Value) -> Elements:
        operands = [self.like(x).codes for x in others]
        return self.like(self.builder.map(operation, self.codes, *operands))

    def __add__(self, other: _Value) -> Elements:
        return self.apply("Add", other)

    def __sub__(self, other: _Value) -> Elements:
        return self.apply("Sub", other)

    def __mul__(self, other: _Value) -> Elements:
        if isinstance(other, int | float) and other == 1:
            return self
        return self.apply("Mul", other)

    def __truediv__(self, other: _Value) -> Elements:
        return self.apply("Div", other)

    def __lt__(self, other: _Value) -> Elements:
        return self.apply("Less", other)

    def __gt__(self, other: _Value) -> Elements:
        return self.like(other) < self

    def where(self, a: _Value, b: _Value) -> Elements:
        """`a` where these elements are not zero, and `b` elsewhere."""
        return self.apply("Where", a, b)

    def detach(self) -> Elements:
        return self.apply("Detach")

    def expand(self, shape: torch.Size) -> Elements:
        return self.like(self.codes.expand(shape))

    def axes(self, dims: Dims) -> list[int]:
        """The axes that a reduction's `dim` names, in order. None or an empty list means all."""
        rank = len(self.shape)
        given = [dims] if isinstance(dims, int) else dims or range(rank)
        return sorted(dim % rank for dim in given) if rank else []

    def reduce(
        self, operation: str, dims: Dims = None, keepdim: bool = False, in_order: bool = False
    ) -> Elements:
        """Combine pairs until one element is left.

        They are from the two halves, which vectorises well. With `in_order` they are neighbours,
        so that the first operand is always from the earlier elements.
        """
        rank = len(self.shape)
        dims = self.axes(dims)
        other_sizes = [size for dim, size in enumerate(self.shape) if dim not in dims]
        last_axes = list(range(rank - len(dims), rank))
        codes = self.codes.movedim(dims, last_axes).reshape(*other_sizes, -1)
        while codes.shape[-1] > 1:
            half = codes.shape[-1] // 2
            paired = codes[..., : 2 * half]
            sides = (paired[..., 0::2], paired[..., 1::2]) if in_order else paired.chunk(2, -1)
            pairs = self.builder.map(operation, *sides)
            codes = torch.cat([pairs, codes[..., 2 * half :]], -1)
        ones = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        return self.like(codes.reshape(ones if keepdim else other_sizes))

    def __matmul__(self, other: Elements) -> Elements:
        a = self.codes
        b = other.codes
        if a.dim() == 2:
            if (codes := self.builder.product(a, b)) is not None:
                return self.like(codes)
            if (codes := self.builder.product(b.t(), a.t())) is not None:
                return self.like(codes.t())
        return (self.like(a.unsqueeze(-1)) * b.unsqueeze(-3)).reduce("Add", -2)


_Value = Elements | Tensor | float
"""An operand: elements, their codes, or a number."""
