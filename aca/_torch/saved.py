"""Saved-tensor hooks, and reading what a node has saved without setting them off.

Unpacking a tensor would make a `checkpoint` recompute, and hooks of our own would break `jacrev`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from aca._torch.messages import is_modified_in_place_error
from aca._torch.support import needs

_RAW = "_raw_saved_"
_PRIVATE = ("torch._C._autograd.SavedTensor.data", "torch._C._autograd.SavedTensor.unpack_hook")


class Hooks(NamedTuple):
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


@needs("torch._C._autograd._top_saved_tensors_default_hooks", fallback=lambda: None)
def active_hooks() -> Hooks | None:
    """The innermost saved-tensor hooks, which must exist. Only a graph can reach them otherwise."""
    return Hooks(*torch._C._autograd._top_saved_tensors_default_hooks(False))


class Saved(NamedTuple):
    tensors: list[Tensor]
    """Those that the node holds."""
    hook: object
    """The hook that will unpack the others, or None. Each `checkpoint` has a hook of its own."""
    hidden: list[str]
    """The names of those others. A node's own results are "result", "result1" and so on."""


@needs(*_PRIVATE)
def saved_by(node: Node) -> Saved:
    held = [x for value in getattr(node, "__dict__", {}).values() for x in _items(value)]
    hook = None
    hidden = []
    for name, saved in _raw_saved(node):
        held.append(saved.data)
        if saved.unpack_hook is not None and not isinstance(saved.data, Tensor):
            hook = saved.unpack_hook
            hidden.append(name)
    return Saved([x for x in held if isinstance(x, Tensor)], hook, hidden)


@needs(*_PRIVATE)
def require_unmodified(nodes: Iterable[Node]) -> None:
    """Raise now what a backward pass would raise, if a saved tensor has been written into."""
    for node in nodes:
        for name in {name for name, saved in _raw_saved(node) if saved.unpack_hook is None}:
            try:
                getattr(node, "saved_tensors" if hasattr(node, "__dict__") else f"_saved_{name}")
            except RuntimeError as error:
                if is_modified_in_place_error(error):
                    raise


def _raw_saved(node: Node) -> Iterator[tuple[str, Any]]:
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # freed by a backward pass inside the field
            yield from ((name, x) for x in _items(getattr(node, _RAW + name)) if x is not None)


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, tuple | list) else [value]
