"""Compiled graphs by signature. The cache holds no tensor of any model."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

_MOST_VARIANTS = 8


class Graph(NamedTuple):
    run: Callable[[list[Tensor]], list[Tensor]]
    """From input tensors to results. A call may empty the list of inputs."""
    evaluations: int
    """How many evaluations of the field a call stands for."""


class NotCompilable(Exception):
    """The field must run eagerly. The message completes "func cannot be compiled, because ..."."""


class GraphCache:
    """A thread-safe cache of compiled graphs. It drops none: their code would stay loaded.

    A key has two parts: the family (operations and tensor layouts) and the constants. A family may
    have only a few variants, or a Python number that keeps changing would compile at every solve.
    """

    def __init__(self) -> None:
        self.compilations = 0
        self._entries: dict[tuple[Hashable, Hashable], Graph | str] = {}
        self._lock = threading.RLock()  # tracing is not safe across threads

    def get(self, family: Hashable, constants: Hashable, build: Callable[[], Graph]) -> Graph:
        """The graph for this key, built if need be. A failed build is cached too, not retried."""
        key = (family, constants)
        with self._lock:
            entry = self._entries.get(key) or self._build(family, build)
            self._entries[key] = entry
        if isinstance(entry, str):
            raise NotCompilable(entry)
        return entry

    def _build(self, family: Hashable, build: Callable[[], Graph]) -> Graph | str:
        """The graph, or the reason why it cannot be built."""
        if sum(other == family for other, _ in self._entries) >= _MOST_VARIANTS:
            raise NotCompilable(
                f"a Python number in it has taken {_MOST_VARIANTS} values, and each needs a graph "
                "of its own (keep it in a tensor)"
            )
        if sys.stderr is not None and sys.stderr.isatty():
            print("aca: compiling a graph, which may take half a minute ...", file=sys.stderr)
        try:
            graph = build()
        except NotCompilable as error:
            return str(error)
        except Exception as error:  # the tracer and the compiler raise many exception types
            first_line = str(error).strip().partition("\n")[0]
            return f"compiling failed with {type(error).__name__}: {first_line}"
        self.compilations += 1
        return graph


CACHE = GraphCache()
