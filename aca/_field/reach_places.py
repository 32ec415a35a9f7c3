"""The mutable containers in which a field keeps its values, behind one interface."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from aca._field.state import rebuild_sequence

MISSING: Any = object()
"""The value of a key that is absent. Writing it deletes the key."""

PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None)})
_LONGEST_CONTAINER = 256
_LONGEST_DIFFERENTIABLE_CONTAINER = 4096


class Place:
    """A mutable container of the user's, read and written by key.

    This class wraps a dict, such as an object's `__dict__`. Subclasses adapt other containers.
    """

    __slots__ = ("initial", "owner")
    is_python = True
    """Whether the container is read by Python code, whose use of tensors can be watched."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.initial = self.read()
        """The container's contents when the solve began."""

    def read(self) -> dict[Any, Any]:
        return dict(self.owner)

    def get(self, key: Any) -> Any:
        """One value. For a plain dict this does not copy the rest, which may be a long log."""
        return (self.owner if type(self) is Place else self.read()).get(key, MISSING)

    def last(self) -> Any:
        """The latest entry of a list, deque or dict."""
        is_log = self.is_sequence or isinstance(self.owner, dict)
        values = self.owner if is_log else self.read()
        return next(reversed(values.values() if isinstance(values, dict) else values), MISSING)

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.owner, list | deque)

    def identities(self) -> Iterable[int]:
        return (id(self.owner),)

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value


class Slot(NamedTuple):
    """One entry of a place, such as an attribute, a list item or a closure variable."""

    place: Place
    key: Any

    def address(self) -> tuple[int, Any]:
        """The same for all slots of one variable, whichever function or walk led to them."""
        owner = self.place.owner
        return (id(owner[self.key]), None) if type(self.place) is Cells else (id(owner), self.key)


class Hooks(Place):
    """A module's hooks. A hook that removes itself, as a lazy module's does, stays gone."""

    __slots__ = ()

    def write(self, key: Any, value: Any) -> None:
        super().write(key, value)
        order = list(self.initial)
        for later in order[order.index(key) + 1 :] if key in order else ():
            if later in self.owner:  # hooks run in order, so one that returns needs its old place
                self.owner.move_to_end(later)


class Items(Place):
    """A list. Write in ascending order: deleting an item also deletes all later items."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.owner[key:]
        else:
            self.owner[key : key + 1] = [value]


class Queue(Items):
    """A deque."""

    __slots__ = ()

    def write(self, key: Any, value: Any) -> None:
        while value is MISSING and len(self.owner) > key:
            self.owner.pop()
        if value is not MISSING and key < len(self.owner):
            self.owner[key] = value
        elif value is not MISSING:
            self.owner.append(value)


class Additions(Place):
    """What is added to a list, deque or dict that is too long to enter, and whether it shrinks."""

    __slots__ = ("_length",)

    def __init__(self, owner: Any) -> None:
        self._length = len(owner)
        super().__init__(owner)

    @property
    def has_shrunk(self) -> bool:
        return len(self.owner) < self._length

    def read(self) -> dict[Any, Any]:
        owner, count = self.owner, max(len(self.owner) - self._length, 0)
        if isinstance(owner, dict):
            return dict(reversed(list(islice(reversed(owner.items()), count))))
        return {i: owner[i] for i in range(self._length, len(owner))}

    def write(self, key: Any, value: Any) -> None:
        (Place if isinstance(self.owner, dict) else Queue).write(self, key, value)  # type: ignore[arg-type]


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
        # Bypass the owner's own __setattr__, which raises in a frozen dataclass.
        base: Any = type if isinstance(self.owner, type) else object
        if value is not MISSING:
            base.__setattr__(self.owner, key, value)
        elif hasattr(self.owner, key):
            base.__delattr__(self.owner, key)


class ScriptAttributes(Attributes):
    """The attributes of a TorchScript module. They live in C++, behind its own `__setattr__`."""

    __slots__ = ()
    is_python = False

    def write(self, key: Any, value: Any) -> None:
        setattr(self.owner, key, value)


class Cells(Place):
    """The variables of a closure."""

    __slots__ = ()

    def identities(self) -> Iterable[int]:
        return map(id, self.owner)  # functions share cells, but not the tuples that hold them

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
    """The positional arguments of a `functools.partial`, which only `__setstate__` can change."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return {"args": self.owner.args}

    def write(self, key: Any, value: Any) -> None:
        bound: partial[Any] = self.owner
        bound.__setstate__((bound.func, value, bound.keywords, vars(bound)))  # type: ignore[attr-defined]


def is_worth_entering(container: Any) -> bool:
    """Whether to look at the items of a container.

    A long container is assumed to be data, unless its first item is a tensor that requires grad.
    """
    if len(container) <= _LONGEST_CONTAINER:
        return True
    first = next(iter(container.values() if isinstance(container, dict) else container))
    is_differentiable = isinstance(first, Tensor) and first.requires_grad
    return is_differentiable and len(container) <= _LONGEST_DIFFERENTIABLE_CONTAINER


def same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in PLAIN_TYPES and a == b)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a slot's value. Tuples are searched, since their items are not slots."""
    if isinstance(value, tuple) and is_worth_entering(value):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def substitute(value: Any, swaps: dict[int, Tensor]) -> Any:
    """The value with each tensor whose id is in `swaps` replaced. Tuples are rebuilt as needed."""
    if not isinstance(value, tuple) or not is_worth_entering(value):
        return swaps.get(id(value), value)
    items = [substitute(item, swaps) for item in value]
    unchanged = all(new is old for new, old in zip(items, value, strict=True))
    return value if unchanged else rebuild_sequence(value, items)


def differing(a: dict[Any, Any], b: dict[Any, Any]) -> list[Any]:
    """The keys whose values differ between the two dicts."""
    if len(a) == len(b) and all(map(is_, a.values(), b.values())) and a.keys() == b.keys():
        return []
    return [key for key in {**a, **b} if not same(a.get(key, MISSING), b.get(key, MISSING))]
