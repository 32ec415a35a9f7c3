"""Pickles that name only `aca`, so that saved files outlive a move of the private modules.

Pickle would store a class under the module that defines it. Instead, an instance of a public class
is stored as the call `aca._blank("ODEBlock")`, followed by its state.
"""

from __future__ import annotations

import copyreg
from typing import Any

import torch

_CLASSES: dict[str, Any] = {}


def register(kind: type) -> None:
    """Save instances of this class under its public name. A user's subclass keeps its own name."""
    _CLASSES[kind.__name__] = kind
    copyreg.pickle(kind, _reduce)
    if not issubclass(kind, Exception):
        # `torch.load(weights_only=True)` allows a class under its `__module__`, so a user's
        # `safe_globals([aca.ODEBlock])` would match neither `aca._blank` nor the `aca.ODEBlock` of
        # older files. The class of the field still needs the user's permission.
        torch.serialization.add_safe_globals([_blank, (kind, f"aca.{kind.__name__}")])


def register_reduction(kind: type, reduce: Any, rebuild: Any) -> None:
    """Save instances of this class as plain data, from which the function `rebuild` makes one."""
    copyreg.pickle(kind, reduce)
    torch.serialization.add_safe_globals([rebuild])


def _blank(name: str, *args: Any) -> Any:
    """An instance without state. Saved files call this, so its name and arguments must stay."""
    if name not in _CLASSES:
        raise ValueError(f"This file holds an aca.{name}; it needs a newer aca.")
    return _CLASSES[name].__new__(_CLASSES[name], *args)


_blank.__module__ = "aca"


def _reduce(instance: Any) -> tuple[Any, ...]:
    name = type(instance).__name__
    if isinstance(instance, Exception):
        return _blank, (name, *instance.args), vars(instance)
    _, _, state, *_ = instance.__reduce_ex__(2)
    return _blank, (name,), state
