"""All that a field can reach: a breadth-first walk from its function and arguments.

The walk finds tensors, generators and *places*, the mutable containers that hold them. It is
bounded, and need not be complete. A missed tensor that requires grad is still found in the graph of
an evaluation. If a missed value changes a replayed step, `Check` raises an error.
"""

from __future__ import annotations

import dis
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from io import IOBase
from itertools import islice
from operator import is_
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aca._field.state import rebuild_sequence
from aca._torch import fsdp
from aca._torch.autograd import (
    MODULE_BUFFERS,
    MODULE_CONTENTS,
    MODULE_HOOK_FLAGS,
    MODULE_HOOKS,
    MODULE_PARAMETERS,
    global_module_hooks,
    module_attributes,
    parametrizations_cached,
    script_attribute_names,
)
from aca._torch.transforms import fsdp_may_be_active

Key = Any
"""Of a dict, an index or the name of an attribute, as the kind of place has it."""
Contents = dict[Key, Any]

MISSING = object()
"""The value of a key that is absent. Writing it deletes the key."""

PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None)})
_LONGEST_CONTAINER = 256
_LONGEST_DIFFERENTIABLE_CONTAINER = 4096

# A field may hold a whole data set. Modules and their parameters have a bound of their own, so
# that data cannot crowd them out.
_MOST_VALUES = 1000
_MOST_OTHER_PLACES = 128

# Objects from these packages hold the state of the process, not of a field, and are not restored.
_LIBRARIES = sys.stdlib_module_names | {"aca", "torch", "numpy", "tqdm", "_pytest", "hypothesis"}
_LRU_CACHE = type(lru_cache(len))
_SCRIPTS = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch.jit.CompilationUnit)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


class Place:
    """A mutable container of the user's, read and written by key.

    This class wraps a dict, such as an object's `__dict__`. Subclasses adapt other containers.
    """

    __slots__ = ("_is_plain", "identities", "initial", "owner")
    is_python = True
    """Whether the container is read by Python code, whose use of tensors can be watched."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._is_plain = type(self) is Place and type(owner) in (dict, OrderedDict)
        """Whether the owner can stand for its contents. A subclass may hide a dict's methods."""
        self.identities: tuple[int, ...] = (id(owner),)
        """The ids of the containers, by which two threads find that they share a place."""
        self.initial = self.read()
        """The container's contents when the solve began."""

    def read(self) -> Contents:
        return dict(self.owner) if self._is_plain else dict(dict.items(self.owner))

    def changed_keys(self, before: Contents) -> list[Key]:
        """The keys whose values differ from those in `before`."""
        now = self.owner if self._is_plain else self.read()
        if (
            len(now) == len(before)
            and all(map(is_, now.values(), before.values()))
            and now.keys() == before.keys()
        ):
            return []
        return differing(now, before)

    def get(self, key: Key) -> Any:
        """One value. For a plain dict this does not copy the rest, which may be a long log."""
        return dict.get(self.owner if type(self) is Place else self.read(), key, MISSING)

    def last(self) -> object:
        """The latest entry of a list, deque or dict."""
        is_log = self.is_sequence or isinstance(self.owner, dict)
        values = self.owner if is_log else self.read()
        return next(reversed(values.values() if isinstance(values, dict) else values), MISSING)

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.owner, list | deque)

    def write(self, key: Key, value: object) -> None:
        if value is MISSING:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value


class Slot(NamedTuple):
    """One entry of a place, such as an attribute, a list item or a closure variable."""

    place: Place
    key: Key

    def restore(self) -> None:
        """Put back what the walk found here."""
        self.place.write(self.key, self.place.initial.get(self.key, MISSING))

    def address(self) -> tuple[int, Key]:
        """The same for all slots of one variable, whichever function or walk led to them."""
        owner = self.place.owner
        if type(self.place) is Cells:
            return id(owner[self.key]), None
        return id(owner), self.key


class Hooks(Place):
    """A module's hooks. A hook that removes itself, as a lazy module's does, stays gone."""

    __slots__ = ()

    def write(self, key: Key, value: object) -> None:
        super().write(key, value)
        order = list(self.initial)
        for later in order[order.index(key) + 1 :] if key in order else ():
            if later in self.owner:  # hooks run in order, so one that returns needs its old place
                self.owner.move_to_end(later)


class Items(Place):
    """A list or a deque. Write in ascending order: deleting an item deletes all later ones."""

    __slots__ = ()

    def read(self) -> Contents:
        return dict(enumerate(self.owner))

    def write(self, key: Key, value: object) -> None:
        _write_item(self.owner, key, value)


def _write_item(items: list[object] | deque[object], index: int, value: object) -> None:
    if value is MISSING:
        while len(items) > index:
            items.pop()
    elif index < len(items):
        items[index] = value
    else:
        items.append(value)


class Additions(Place):
    """What is added to a list, deque or dict that is too long to enter, and whether it shrinks."""

    __slots__ = ("_length",)

    def __init__(self, owner: Any) -> None:
        self._length = len(owner)
        super().__init__(owner)

    @property
    def has_shrunk(self) -> bool:
        return len(self.owner) < self._length

    def read(self) -> Contents:
        owner = self.owner
        count = max(len(owner) - self._length, 0)
        if isinstance(owner, dict):
            return dict(reversed(list(islice(reversed(owner.items()), count))))
        return {i: owner[i] for i in range(self._length, len(owner))}

    def write(self, key: Key, value: object) -> None:
        if isinstance(self.owner, dict):
            super().write(key, value)
        else:
            _write_item(self.owner, key, value)


class Names(Place):
    """Some keys of a dict: the globals that a function names."""

    __slots__ = ("names",)

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.names = tuple(names)
        super().__init__(owner)

    def read(self) -> Contents:
        return {name: self.owner[name] for name in self.names if name in self.owner}


class Attributes(Names):
    """Attributes that no dict holds: `__slots__`, those of a class, a function's defaults."""

    __slots__ = ()

    def read(self) -> Contents:
        return {name: getattr(self.owner, name, MISSING) for name in self.names}

    def write(self, key: Key, value: object) -> None:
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

    def write(self, key: Key, value: object) -> None:
        setattr(self.owner, key, value)


class Cells(Place):
    """The variables of a closure."""

    __slots__ = ()

    def __init__(self, owner: tuple[CellType, ...]) -> None:
        super().__init__(owner)
        # Functions share cells, but not the tuples that hold them.
        self.identities = tuple(map(id, owner))

    def read(self) -> Contents:
        contents = {}
        for index, cell in enumerate(self.owner):
            with suppress(ValueError):  # not assigned yet
                contents[index] = cell.cell_contents
        return contents

    def write(self, key: Key, value: object) -> None:
        if value is MISSING:
            del self.owner[key].cell_contents
        else:
            self.owner[key].cell_contents = value


class BoundArguments(Place):
    """The positional arguments of a `functools.partial`, which only `__setstate__` can change."""

    __slots__ = ()

    def read(self) -> Contents:
        return {"args": self.owner.args}

    def write(self, key: Key, value: object) -> None:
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


def same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in PLAIN_TYPES and a == b)


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in a slot's value. Tuples are searched, since their items are not slots."""
    if isinstance(value, tuple) and is_worth_entering(value):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def substitute(value: object, swaps: dict[int, Tensor]) -> object:
    """The value with each tensor whose id is in `swaps` replaced. Tuples are rebuilt as needed."""
    if not isinstance(value, tuple) or not is_worth_entering(value):
        return swaps.get(id(value), value)
    items = [substitute(item, swaps) for item in value]
    unchanged = all(new is old for new, old in zip(items, value, strict=True))
    return value if unchanged else rebuild_sequence(value, items)


def differing(a: Contents, b: Contents) -> list[Key]:
    """The keys whose values differ between the two."""
    return [key for key in {**a, **b} if not same(a.get(key, MISSING), b.get(key, MISSING))]


class Captured:
    """The tensors, generators and mutable containers that can be reached from `root`.

    The walk follows attributes, submodules, containers, closures, default arguments and the globals
    that a function's code names. Each mutable container becomes a `Place`.
    """

    def __init__(self, root: object) -> None:
        self._places: list[Place] = []
        self._empty_hook_tables: list[Contents] = []
        """Most tables of hooks stay empty. One becomes a place only when it gets a hook."""
        self._owners: set[int] = set()
        self.tensors: dict[int, Tensor] = {}
        """The tensors by id, those nearest to the root first."""
        self.arrays: dict[int, np.ndarray] = {}
        """The NumPy arrays, likewise."""
        self.slots: dict[int, list[Slot]] = {}
        """For each tensor's or array's id, the slots that hold it."""
        self.buffers: set[int] = set()
        """The ids of the tensors that are registered buffers."""
        self.generators: list[torch.Generator] = []
        self.has_hidden_caches = parametrizations_cached()
        """Whether the field may fill a cache that the walk cannot see into, such as `lru_cache`."""
        self.has_script = False
        """Whether the field reaches a function or a module of TorchScript."""
        self.sharded_modules: list[nn.Module] = []
        """Those that FSDP shards on their own. Their weights and their hooks are FSDP's affair."""
        self._managed: set[int] = set()
        """The ids of the tables of parameters in those modules."""
        self._may_be_sharded = fsdp_may_be_active()
        self._has_iterators = False
        self._seen: set[int] = set()
        self._seen_globals: set[tuple[int, str]] = set()
        """Each as the id of its namespace, and its name."""
        self._queue: deque[object] = deque()
        self._values_left = _MOST_VALUES
        self._places_left = _MOST_OTHER_PLACES
        self._add(Place(vars(root)))
        self._add_hook_tables(global_module_hooks())
        self._walk()

    def places(self) -> list[Place]:
        if any(self._empty_hook_tables):
            for table in filter(None, self._empty_hook_tables):
                self._places.append(Hooks(table))
                self._places[-1].initial = {}
            self._empty_hook_tables = [table for table in self._empty_hook_tables if not table]
        return self._places

    def changed_slots(self, owners: set[int] | None = None) -> list[Slot]:
        """Those that differ from what the walk found, if need be only in these containers."""
        places = self.places()
        if owners is not None:
            places = [place for place in places if not owners.isdisjoint(place.identities)]
        return [Slot(place, key) for place in places for key in place.changed_keys(place.initial)]

    def extend(self, value: object, slot: Slot) -> None:
        """Continue the walk from a new value that the field has put in a slot."""
        self._note(value, slot.place, slot.key)
        self._walk()

    def owners(self) -> set[int]:
        """The ids of the containers behind the places."""
        return self._owners.union(map(id, self._empty_hook_tables))

    def uses_up_values(self) -> bool:
        """Whether the field holds an iterator, or has taken an item from a long container."""
        return self._has_iterators or any(
            type(place) is Additions and place.has_shrunk for place in self._places
        )

    def is_only_in_root(self, tensor: Tensor) -> bool:
        """Whether the root alone holds the tensor, as it does those in `args`."""
        return all(slot.place is self._places[0] for slot in self.slots[id(tensor)])

    def forget(self, tensor: Tensor) -> None:
        self.tensors.pop(id(tensor), None)
        self.slots.pop(id(tensor), None)

    def release(self) -> None:
        """Let go of the tensors. The places and slots are all that a replay needs."""
        self.tensors = {}

    def _walk(self) -> None:
        while self._queue:
            value = self._queue.popleft()
            self.has_script |= isinstance(value, _SCRIPTS)
            if isinstance(value, nn.Module):
                self._enter_module(value)
            elif isinstance(value, torch.Generator):
                self.generators.append(value)
            elif self._places_left > 0 and self._values_left > 0:
                self._enter(value)

    def _add(self, place: Place) -> None:
        self._places_left -= 1
        self._values_left -= len(place.initial)
        self._add_free(place)

    def _add_free(self, place: Place, skipped: frozenset[str] = frozenset()) -> None:
        """Add a place that does not count against the bounds."""
        self._places.append(place)
        self._owners.update(place.identities)
        for key, value in place.initial.items():
            if key not in skipped and type(value) not in PLAIN_TYPES:
                self._note(value, place, key)

    def _add_hook_tables(self, tables: Iterable[Contents]) -> None:
        for table in tables:
            if table:
                self._add_free(Hooks(table))
            else:
                self._empty_hook_tables.append(table)

    def _note(self, value: object, place: Place, key: Key) -> None:
        if isinstance(value, Tensor | np.ndarray):
            if isinstance(value, Tensor):
                self.tensors[id(value)] = value
            else:
                self.arrays[id(value)] = value
            self.slots.setdefault(id(value), []).append(Slot(place, key))
        elif not isinstance(value, tuple):
            self._visit(value)
        elif self._values_left > 0 and is_worth_entering(value):
            self._values_left -= len(value)
            for item in value:
                self._note(item, place, key)

    def _visit(self, value: object) -> None:
        if type(value) not in PLAIN_TYPES and id(value) not in self._seen:
            self._seen.add(id(value))
            self._queue.append(value)

    def _enter(self, value: object) -> None:
        self._has_iterators |= isinstance(value, Iterator) and not isinstance(value, IOBase)
        if isinstance(value, dict | list | deque):
            self._add(_place_for(value))
        elif isinstance(value, FunctionType):
            self._enter_function(value)
        elif isinstance(value, MethodType):
            self._visit(value.__self__)
            self._visit(value.__func__)
        elif isinstance(value, partial):
            self._add(BoundArguments(value))
            self._visit(value.func)
            self._visit(value.keywords)
        elif isinstance(value, _LRU_CACHE):
            self.has_hidden_caches = True
            self._visit(getattr(value, "__wrapped__", None))
        elif isinstance(value, type):
            self._enter_class(value)
        elif not isinstance(value, ModuleType) and _holds_field_state(type(value)):
            self._enter_object(value)

    def _enter_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self._enter_script_module(module)
            return
        attributes = module_attributes(module)
        self._add_free(Place(attributes), _MODULE_BOOKKEEPING)
        if self._may_be_sharded and fsdp.gathers_when_called(module):
            self.sharded_modules.append(module)
            self._managed.update(id(vars(x)[MODULE_PARAMETERS]) for x in module.modules())
        else:
            self._add_hook_tables(map(attributes.__getitem__, MODULE_HOOKS))
        for name in MODULE_CONTENTS:
            if attributes[name] and id(attributes[name]) not in self._managed:
                self._add_free(Place(attributes[name]))
        for name in MODULE_HOOK_FLAGS:
            if attributes[name]:
                self._add_free(Hooks(attributes[name]))
        for buffer in attributes[MODULE_BUFFERS].values():
            if buffer is not None:  # as BatchNorm's are when it tracks no statistics
                self.buffers.add(id(buffer))
        self._visit(type(module))

    def _enter_script_module(self, module: torch.jit.ScriptModule) -> None:
        # Containers are left out: TorchScript copies them on each read, so they always look new.
        values = {name: getattr(module, name) for name in script_attribute_names(module)}
        names = [k for k, v in values.items() if isinstance(v, Tensor) or type(v) in PLAIN_TYPES]
        self._add_free(ScriptAttributes(module, names))
        self.buffers.update(map(id, module.buffers(recurse=False)))
        for child in module.children():
            self._visit(child)

    def _enter_object(self, value: object) -> None:
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            self._visit(attributes)
        names = _slot_names(type(value)) if hasattr(type(value), "__slots__") else []
        if names:
            self._add(Attributes(value, names))
        self._visit(type(value))

    def _enter_class(self, kind: type) -> None:
        if _is_library(kind.__module__):
            return
        constants = []
        for name, member in vars(kind).items():
            if name.startswith("__") and name != "__call__":
                continue
            if hasattr(type(member), "__get__"):  # a method or a property: walk its function
                self._visit(getattr(member, "fget", None) or getattr(member, "__func__", member))
            else:
                constants.append(name)
        if constants:
            self._add(Attributes(kind, constants))
        for base in kind.__bases__:
            self._visit(base)

    def _enter_function(self, function: FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            self._enter_wrapper(function)
            return
        if function.__closure__:
            self._add(Cells(function.__closure__))
        if function.__defaults__:
            self._add(Attributes(function, ["__defaults__"]))
        for table in (function.__kwdefaults__, vars(function)):
            if table:
                self._visit(table)
        global_names, all_names = _names_in(function.__code__)
        for value in self._enter_globals(function.__globals__, global_names):
            if isinstance(value, ModuleType) and not _is_library(value.__name__):
                self._enter_globals(vars(value), all_names)

    def _enter_wrapper(self, function: FunctionType) -> None:
        """A library's decorator or transform: look only for the function inside."""
        self._visit(getattr(function, "__wrapped__", None))
        for value in Cells(function.__closure__ or ()).initial.values():
            if isinstance(value, FunctionType | MethodType | partial | nn.Module):
                self._visit(value)

    def _enter_globals(self, namespace: Contents, names: tuple[str, ...]) -> list[object]:
        """Add those of the named globals that are new. Returns the values of all that exist."""
        values = []
        fresh = []
        for name in filter(namespace.__contains__, names):
            values.append(namespace[name])
            if (id(namespace), name) not in self._seen_globals:
                self._seen_globals.add((id(namespace), name))
                fresh.append(name)
        if fresh:
            self._add(Names(namespace, fresh))
        return values


def _place_for(container: Contents | list[object] | deque[object]) -> Place:
    if not is_worth_entering(container):
        return Additions(container)
    return Place(container) if isinstance(container, dict) else Items(container)


def _is_library(module_name: str | None) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def _holds_field_state(kind: type) -> bool:
    module_name = str(kind.__module__)
    return (
        not _is_library(module_name)
        or kind is SimpleNamespace
        or module_name == "argparse"
        or module_name.startswith(("aca.", "torch.distributions", "torch.nn.utils"))
    )


def _slot_names(kind: type) -> list[str]:
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in slotted for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the code's globals, and the names of both its globals and its attributes."""
    instructions = dis.get_instructions(code)
    global_names = [i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    all_names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = _names_in(constant)
            global_names += inner_globals
            all_names += inner_names
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))
