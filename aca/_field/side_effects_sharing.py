"""Keeping solves in different threads apart while a replay changes a field that they share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aca._errors import ReplayError

_LONGEST_WAIT = 120.0  # seconds
_CHANGED = threading.Condition()
_CLAIMS: list[tuple[int, set[int], set[int]]] = []


@contextmanager
def claim(find: Callable[[], tuple[set[int], set[int]]]) -> Iterator[None]:
    """Wait until no other thread's solve writes what this one reads, or reads what it writes.

    `find` returns the ids of the containers to read and of those to write. It is called again after
    each wait, since it may have seen another thread's temporary values.
    """
    me = threading.get_ident()

    def is_free() -> bool:
        _, reads, writes = found[0] = (me, *find())
        return not any(thread != me and (reads & w or writes & r) for thread, r, w in _CLAIMS)

    found: dict[int, tuple[int, set[int], set[int]]] = {}
    with _CHANGED:
        # A thread that waits while it holds a claim could be what the other thread waits for.
        is_nested = any(thread == me for thread, _, _ in _CLAIMS)
        if not _CHANGED.wait_for(is_free, 0 if is_nested else _LONGEST_WAIT):
            raise ReplayError(
                "Another thread is solving with the same func, and a backward pass has to change "
                "func's attributes or buffers for a while. Give each thread its own copy of func."
            )
        _CLAIMS.append(found[0])
    try:
        yield
    finally:
        with _CHANGED:
            _CLAIMS.remove(found[0])
            _CHANGED.notify_all()
