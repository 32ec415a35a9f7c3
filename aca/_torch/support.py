"""Which torch versions are tested, and what happens when a private name is missing.

A missing name never fails the import. The function that needs the name is replaced by its fallback,
or else raises `UnsupportedTorchError` when called, so all other features keep working.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])

_OLDEST = (2, 11)
_NEWEST = (2, 14)
IS_TESTED = _OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= _NEWEST


class UnsupportedTorchError(RuntimeError):
    """The running torch lacks a private name for which there is no fallback."""


def lookup(name: str, owner: object = None) -> Any:
    """The object with this dotted name: an attribute of `owner`, or else imported from torch."""
    try:
        return resolve_name(name) if owner is None else attrgetter(name)(owner)
    except (AttributeError, ImportError) as error:
        if owner is not None:
            name = f"{(owner if isinstance(owner, type) else type(owner)).__name__}.{name}"
        oldest, newest = (f"{major}.{minor}" for major, minor in (_OLDEST, _NEWEST))
        raise UnsupportedTorchError(
            f"aca needs {name}, which torch {torch.__version__} does not have. aca is tested with "
            f"torch {oldest} to {newest}: install one of those, or a newer aca. "
            'gradient="backprop" without compile needs the least of torch, and may still work.'
        ) from error


def needs(*names: str, owner: object = None, fallback: Any = None) -> Callable[[F], F]:
    """Declare the private names that a function uses, as `lookup` takes them.

    They are checked once, at import. If all exist the function is left as it is, so calls cost
    nothing extra. Otherwise `fallback` takes its place, or failing that a stand-in that raises.
    """
    try:
        for name in names:
            lookup(name, owner)
    except UnsupportedTorchError as error:
        replacement = fallback or _stand_in(str(error))
        return lambda function: replacement
    return lambda function: function


def private_class(name: str) -> Any:
    """The class with this name, or a stand-in that can be subclassed but not instantiated."""
    try:
        return lookup(name)
    except UnsupportedTorchError as error:
        return _stand_in(str(error))


def _stand_in(message: str) -> Any:
    class Missing:
        def __init__(self, *args: object, **kwargs: object) -> None:
            raise UnsupportedTorchError(message)

    return Missing
