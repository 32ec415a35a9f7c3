"""The mutable containers in which a field keeps its values, behind one interface."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from aca._problem.state import rebuild_sequence

MISSING: Any = object()
"""The value of a key that is absent. Writing it deletes the key."""

PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None)})
_LONGEST_CONTAINER = 256
_LONGEST_DIFFERENTIABLE_CONTAINER = 4096


class Place:
    """A dict, such as an object's `__dict__`. Subclasses adapt the other containers."""

    __slots__ = ("initial", "owner")
    is_python = True
    """Whether the code that reads it is Python, so that its reads can be watched."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.initial = self.read()
        """What it held when the solve began."""

    def read(self) -> dict[Any, Any]:
        return dict(self.owner)

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value


class Slot(NamedTuple):
    place: Place
    key: Any


class Hooks(Place):
    """A module's forward hooks. One that removes itself, as a lazy module's does, stays removed."""

    __slots__ = ()


class Items(Place):
    """A list. Write in ascending order: a deletion takes the later items with it."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.owner[key:]
        else:
            self.owner[key : key + 1] = [value]


class Names(Place):
    """Some keys of a dict: the globals that a function names."""

    __slots__ = ("names",)

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.names = tuple(names)
        super().__init__(owner)

    def read(self) -> dict[Any, Any]:
        return {name: self.owner[name] for name in self.names if name in self.owner}


class Attributes(Names):
    """Attributes that no dict holds: `__slots__`, those of a class, a function's defaults."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return {name: getattr(self.owner, name, MISSING) for name in self.names}

    def write(self, key: Any, value: Any) -> None:
        # Past any __setattr__, which in a frozen dataclass would refuse.
        base: Any = type if isinstance(self.owner, type) else object
        if value is not MISSING:
            base.__setattr__(self.owner, key, value)
        elif hasattr(self.owner, key):
            base.__delattr__(self.owner, key)


class ScriptAttributes(Attributes):
    """The attributes of a TorchScript module, whose own `__setattr__` leads to where they are."""

    __slots__ = ()
    is_python = False

    def write(self, key: Any, value: Any) -> None:
        setattr(self.owner, key, value)


class Cells(Place):
    """The variables of a closure."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        contents = {}
        for index, cell in enumerate(self.owner):
            with suppress(ValueError):  # not assigned yet
                contents[index] = cell.cell_contents
        return contents

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.owner[key].cell_contents
        else:
            self.owner[key].cell_contents = value


class BoundArguments(Place):
    """The positional arguments of a `functools.partial`, which only unpickling can set."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return {"args": self.owner.args}

    def write(self, key: Any, value: Any) -> None:
        bound: partial[Any] = self.owner
        bound.__setstate__((bound.func, value, bound.keywords, vars(bound)))  # type: ignore[attr-defined]


def is_worth_entering(container: Any) -> bool:
    """A long container is taken for data, unless it starts with a tensor that requires grad."""
    if len(container) <= _LONGEST_CONTAINER:
        return True
    first = next(iter(container.values() if isinstance(container, dict) else container))
    is_differentiable = isinstance(first, Tensor) and first.requires_grad
    return is_differentiable and len(container) <= _LONGEST_DIFFERENTIABLE_CONTAINER


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in PLAIN_TYPES and a == b)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that a slot's value is, or holds in tuples, which have no slots of their own."""
    if isinstance(value, tuple) and is_worth_entering(value):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def substitute(value: Any, swaps: dict[int, Tensor]) -> Any:
    """The value with tensors replaced, by their ids. Tuples that hold any are rebuilt."""
    if not isinstance(value, tuple) or not is_worth_entering(value):
        return swaps.get(id(value), value)
    items = [substitute(item, swaps) for item in value]
    unchanged = all(new is old for new, old in zip(items, value, strict=True))
    return value if unchanged else rebuild_sequence(value, items)
