"""Pointing the installed torchdiffeq's functions at ours, for the packages that import it."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from aca._compat import torchdiffeq as ours
from aca._errors import warn

_NAMES = ("odeint", "odeint_adjoint", "odeint_event", "odeint_dense")
# torchdiffeq's private modules call one another, and the others cannot have imported it.
_LEFT_ALONE = sys.stdlib_module_names - {"__main__"} | {"aca", "torchdiffeq", "torch", "numpy"}


class Patch:
    """What `patch_torchdiffeq` returns. The patch holds until each of these has been undone."""

    def __init__(self, missed: list[str]) -> None:
        self.missed = missed
        """The places that still hold one of torchdiffeq's own functions."""

    def undo(self) -> None:
        with _STATE.lock:
            _STATE.patches.discard(self)
            if not _STATE.patches:
                _STATE.restore()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_torchdiffeq() -> Patch:
    """Make torchdiffeq's `odeint`, `odeint_adjoint`, `odeint_event` and `odeint_dense` be ours.

    This is for packages that import torchdiffeq themselves. It also replaces those functions among
    the globals of the modules that are imported already, and warns if it sees one elsewhere, such
    as in a default argument. torchdiffeq's other names and private modules stay as they are.

    Returns:
        An object whose `undo()` ends the patch, as leaving a `with` block on it does. After several
        calls, the patch holds until all are undone. Its `missed` lists what the warning names.

    Raises:
        ImportError: If torchdiffeq is not installed.

    Example:
        >>> import aca, torchdiffeq
        >>> with aca.patch_torchdiffeq():
        ...     torchdiffeq.odeint is aca.odeint
        True
        >>> torchdiffeq.odeint is aca.odeint
        False
    """
    try:
        package = importlib.import_module("torchdiffeq")
    except ImportError as error:
        raise ImportError("patch_torchdiffeq needs torchdiffeq: pip install torchdiffeq") from error
    with _STATE.lock:
        patch = Patch(_STATE.apply(package))
        _STATE.patches.add(patch)
    if patch.missed:
        warn(
            f"These still hold torchdiffeq's own solver: {', '.join(patch.missed)}. Call "
            "aca.patch_torchdiffeq() before importing their packages."
        )
    return patch


class _Replacement(NamedTuple):
    """A global whose value was one of torchdiffeq's functions, and is now ours."""

    namespace: dict[str, object]
    key: str
    theirs: object
    own: object


class _State:
    """What has been replaced in this process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.patches: set[Patch] = set()
        self._pairs: list[tuple[object, object]] = []
        """Each of torchdiffeq's functions, and ours."""
        self._replaced: list[_Replacement] = []
        self._older_modules: set[str] = set()

    def apply(self, package: ModuleType) -> list[str]:
        """Replace what can be replaced, and list the rest."""
        if not self.patches:
            present = [name for name in _NAMES if hasattr(package, name)]
            self._pairs = [(getattr(package, name), getattr(ours, name)) for name in present]
            self._older_modules = set(sys.modules)
        replacements = {id(theirs): own for theirs, own in self._pairs}
        missed = []
        for name, namespace in [("torchdiffeq", vars(package)), *_client_modules()]:
            for key, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[key] = replacements[id(value)]
                    self._replaced.append(_Replacement(namespace, key, value, namespace[key]))
                elif any(id(x) in replacements for x in _held_by(value, name)):
                    missed.append(f"{name}.{key}")
        return missed

    def restore(self) -> None:
        for namespace, key, theirs, own in self._replaced:
            if namespace.get(key) is own:
                namespace[key] = theirs
        # A module that was imported meanwhile has taken our functions from torchdiffeq.
        originals = {id(own): theirs for theirs, own in self._pairs}
        for name, namespace in _client_modules():
            keys = [key for key, value in list(namespace.items()) if id(value) in originals]
            if keys and name not in self._older_modules and not _imports_aca(namespace):
                namespace.update({key: originals[id(namespace[key])] for key in keys})
        self._pairs = []
        self._replaced = []


_STATE = _State()


def _client_modules() -> Iterator[tuple[str, dict[str, object]]]:
    """The name and the globals of each imported module that may use torchdiffeq."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _LEFT_ALONE:
            yield name, object.__getattribute__(module, "__dict__")  # which loads no lazy module


def _held_by(value: Any, module: str, depth: int = 2) -> Iterator[object]:
    """What a global holds: its items, defaults, closure, or the attributes of a class or object."""
    kind = type(value)  # `isinstance` would ask a proxy for its class
    held: list[object] = []
    if kind in (dict, list, tuple) and len(value) <= 100:
        held = list(value.values() if kind is dict else value)
    elif kind is partial:
        held = [value.func, *value.args, *value.keywords.values()]
    elif kind is staticmethod:
        held = [value.__func__]
    elif kind is FunctionType and value.__module__ == module:
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
    else:
        defining_class = value if issubclass(kind, type) else kind
        if module == vars(defining_class).get("__module__"):
            with suppress(TypeError):  # it has no `__dict__`
                held = list(vars(value).values())
    for item in held:
        yield item
        if depth > 1:
            yield from _held_by(item, module, depth - 1)


def _imports_aca(namespace: dict[str, Any]) -> bool:
    """Whether the module with these globals may have imported our functions on purpose."""
    code: CodeType | None = None
    with suppress(Exception):  # it has no loader, or its file is gone
        code = namespace["__loader__"].get_code(namespace["__name__"])
    return code is None or "aca" in code.co_names
