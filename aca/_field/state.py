"""Nested states: flattened once at the API's edge, and nested again for the user's functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca.solvers.algebra import State
from aca.solvers.transfer import has_float64

Nest = Any
"""A state as the user has it: a tensor, or tuples, lists and dicts of them, to any depth."""

_shape_of = attrgetter("shape")
_NESTS = (tuple, list, dict)
MOST_LEVELS = 256
"""Nests are walked by recursion, which takes up to three of Python's 1000 frames per level."""


class Nesting:
    """The nesting and shapes of a nest of tensors. It holds none of the tensors."""

    def __init__(self, nest: Nest, members: list[Tensor]) -> None:
        self.is_tensor = isinstance(nest, Tensor)
        self.shapes = list(map(_shape_of, members))
        self._skeleton = _fill(nest, iter(self.shapes))

    def nest(self, members: Sequence[object]) -> Nest:
        return members[0] if self.is_tensor else _fill(self._skeleton, iter(members))

    def align(self, value: Nest) -> list[Any] | None:
        """The parts of `value` in member order, or None if it is nested differently."""
        parts: list[Any] = []
        return parts if _align(self._skeleton, value, parts) else None

    def tensors_of(self, value: Nest) -> State | None:
        """The same, but None also unless the parts are tensors of these shapes."""
        parts = self.align(value)
        if parts is None or not all(isinstance(part, Tensor) for part in parts):
            return None
        return parts if list(map(_shape_of, parts)) == self.shapes else None

    def __str__(self) -> str:
        return describe(self._skeleton)


class Layout(Nesting):
    """The nesting, shapes and dtypes of a solve's state."""

    def __init__(self, z0: Nest) -> None:
        if is_too_deep(z0):
            raise OptionError(f"z0 must be a finite nest of tensors, but is {describe(z0)}.")
        members = flatten(z0)
        _check_members(members)
        super().__init__(z0, members)
        self.dtypes: list[torch.dtype] = []
        self.working_dtypes: list[torch.dtype] = []
        """Half precision would swallow small steps, so the solver works in float32."""
        for member in members:
            self.dtypes.append(member.dtype)
            self.working_dtypes.append(torch.promote_types(member.dtype, torch.float32))
        self.is_promoted = self.dtypes != self.working_dtypes
        self.device = members[0].device
        is_double = torch.float64 in self.dtypes or torch.complex128 in self.dtypes
        self.time_dtype = torch.float64 if is_double else torch.float32

    def example(self) -> Nest:
        """A state of this layout that takes next to no memory."""
        zeros = (torch.zeros((), dtype=dtype, device=self.device) for dtype in self.dtypes)
        return self.nest([x.expand(shape) for x, shape in zip(zeros, self.shapes, strict=True)])

    def promote(self, members: State) -> State:
        """Members in the dtypes that the solver computes in."""
        return _cast(members, self.working_dtypes) if self.is_promoted else members

    def demote(self, members: State) -> State:
        """Members in the user's dtypes."""
        return _cast(members, self.dtypes) if self.is_promoted else members

    def present(self, members: State) -> Nest:
        """The members nested like z0, in its dtypes."""
        return self.nest(self.demote(members))

    def present_copy(self, members: State) -> Nest:
        """A copy for a callback or an event function, which may write into it."""
        return self.present([member.clone() for member in members])


def nesting_of(value: Nest, demand: str) -> Nesting:
    """Raise unless the value is a nest of tensors. `demand` begins the message."""
    parts = [] if is_too_deep(value) else flatten(value)
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise OptionError(
            f"{demand} a tensor, or tuples, lists and dicts of tensors, not {describe(value)}."
        )
    return Nesting(value, parts)


def flatten(value: Nest) -> list[Any]:
    """The leaves of a nest, in order. They need not be tensors."""
    if not isinstance(value, _NESTS) or isinstance(value, torch.Size):
        return [value]
    leaves = []
    for child in value.values() if isinstance(value, dict) else value:
        leaves += flatten(child) if isinstance(child, _NESTS) else [child]
    return leaves


def is_inexact(x: object) -> bool:
    """Whether x is a tensor of real or complex numbers."""
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def is_too_deep(value: object) -> bool:
    """Whether a nest has more than `MOST_LEVELS` levels, as one that contains itself does."""
    if not isinstance(value, _NESTS):
        return False
    level: list[Nest] = [value]
    for _ in range(MOST_LEVELS + 1):
        nests = {id(x): x for x in level if _is_nest(x)}.values()
        if not nests:
            return False
        level = [
            child for nest in nests for child in (nest.values() if isinstance(nest, dict) else nest)
        ]
    return True


def describe(value: object) -> str:
    """The nesting and shapes of a value, for a message."""
    if is_too_deep(value):
        return f"a {type(value).__name__} that contains itself or is over {MOST_LEVELS} levels deep"
    return _describe(value)


def _describe(value: Nest) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_describe(item)}" for key, item in value.items()) + "}"
    if _is_nest(value):
        return "(" + ", ".join(map(_describe, value)) + ")"
    if isinstance(value, Tensor | torch.Size):
        return f"Tensor{list(value.shape if isinstance(value, Tensor) else value)}"
    return "None" if value is None else type(value).__name__


def broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own in (1, full) for own, full in sizes)


def refill(nest: Nest, leaves: Iterable[object]) -> Nest:
    """A copy of the nest that has other leaves."""
    return _fill(nest, iter(leaves))


def rebuild_sequence(like: Nest, items: list[object]) -> Nest:
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def _is_nest(value: object) -> bool:
    return isinstance(value, _NESTS) and not isinstance(value, torch.Size)


def _fill(skeleton: Nest, members: Iterator[object]) -> Nest:
    if not _is_nest(skeleton):
        return next(members)
    if isinstance(skeleton, dict):
        filled = skeleton.copy()
        filled.update({key: _fill(child, members) for key, child in skeleton.items()})
        return filled
    return rebuild_sequence(skeleton, [_fill(child, members) for child in skeleton])


def _align(skeleton: Nest, value: Nest, parts: list[Any]) -> bool:
    if not _is_nest(skeleton):
        parts.append(value)
        return True
    if isinstance(skeleton, dict):
        same_keys = isinstance(value, Mapping) and value.keys() == skeleton.keys()
        return same_keys and all(_align(skeleton[key], value[key], parts) for key in skeleton)
    if not isinstance(value, tuple | list) or len(value) != len(skeleton):
        return False
    return all(_align(child, part, parts) for child, part in zip(skeleton, value, strict=True))


def _cast(members: State, dtypes: list[torch.dtype]) -> State:
    return [member.to(dtype) for member, dtype in zip(members, dtypes, strict=True)]


def _check_members(members: list[Any]) -> None:
    allowed = "z0 must be a floating or complex tensor, or tuples, lists and dicts of them"
    if not members:
        raise OptionError(f"{allowed}, but it is empty.")
    for member in members:
        if not isinstance(member, Tensor):
            raise OptionError(f"{allowed}, but it holds {describe(member)}.")
        if not (member.is_floating_point() or member.is_complex()):
            raise OptionError(f"{allowed}, but it has dtype {member.dtype}. Try z0.float().")
        if member.layout != torch.strided:
            raise OptionError(f"z0 must be dense, but has layout {member.layout}.")
        if member.device != members[0].device:
            devices = f"{members[0].device} and {member.device}"
            raise OptionError(f"z0 must be on one device, but has members on {devices}.")


def precise_dtype(device: torch.device) -> torch.dtype:
    """The finest real dtype that the device has. Times are computed in it."""
    return torch.float64 if has_float64(device) else torch.float32
