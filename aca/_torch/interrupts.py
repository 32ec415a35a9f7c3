"""Keeping Ctrl-C out of the code that changes and restores state.

Python raises `KeyboardInterrupt` between any two instructions, also inside a `finally` or between
the halves of a context manager. So a signal that lands in library code is held until the field's
next evaluation, or the end of the pass. One that lands in the user's code is handled at once, and
so is a second one.
"""

from __future__ import annotations

import _signal as signal  # type: ignore  # `signal` without its enums, which cost 0.1 ms a solve
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_SIGNALS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, x)]
_LIBRARIES = sys.stdlib_module_names | {"aca", "torch", "numpy"}


class _Held(threading.local):
    """Only the main thread is given signals."""

    is_holding = False
    handler: Callable[[], object] | None = None


_held = _Held()


def is_given_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def holding_signals(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator, since a context manager could itself be interrupted halfway."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _held.is_holding or not is_given_signals():
            return function(*args, **kwargs)
        own = {}
        holders = {}
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                own[number] = handler
                holders[number] = partial(_hold, handler)
        try:
            _held.is_holding = True
            for number, holder in holders.items():
                signal.signal(number, holder)
            return function(*args, **kwargs)
        finally:
            try:
                for number, holder in holders.items():
                    if signal.getsignal(number) is holder:  # else the field has set its own
                        signal.signal(number, own[number])
            finally:
                _held.is_holding = False
                release_signal()

    return call


def release_signal() -> None:
    """Handle the signal that is held, if there is one. Call this where an exception is safe."""
    if (handler := _held.handler) is not None:
        _held.handler = None
        handler()


@contextmanager
def interruptible() -> Iterator[None]:
    """For long work in a library, such as compiling."""
    release_signal()
    was_holding = _held.is_holding
    _held.is_holding = False
    try:
        yield
    finally:
        _held.is_holding = was_holding


def _hold(
    handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None
) -> None:
    package = frame.f_globals.get("__name__", "").partition(".")[0] if frame else "aca"
    if _held.is_holding and _held.handler is None and package in _LIBRARIES:
        _held.handler = partial(handler, number, None)
    else:
        _held.handler = None
        handler(number, frame)
