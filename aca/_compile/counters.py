"""A field's counts of its own calls. Graphs leave them out, and the solve keeps them up to date."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from aca._replay.places import Slot

_READS = (
    *("lt", "le", "gt", "ge", "eq", "ne", "bool", "hash", "int", "float", "neg", "format", "str"),
    *("sub", "mul", "mod", "truediv", "floordiv", "pow", "and", "divmod"),
    *("rsub", "rmul", "rmod", "rtruediv", "rfloordiv", "rpow", "rand"),
)


@dataclass
class Counters:
    """Where the field counts, and how much one evaluation adds there."""

    slots: dict[Slot, int] = field(default_factory=dict)
    tensors: list[tuple[Tensor, float]] = field(default_factory=list)

    def add(self, evaluations: int, *, is_replay: bool) -> None:
        """As in an eager solve, a replay counts in Python's numbers but leaves tensors alone."""
        for (place, key), increment in self.slots.items():
            place.write(key, place.get(key) + increment * evaluations)
        for tensor, amount in () if is_replay else self.tensors:
            tensor.add_(amount * evaluations)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For calls of the field that must not count, such as those that are traced."""
        before = {slot: slot.place.get(slot.key) for slot in self.slots}
        try:
            with _SkipAdding({id(x) for x, _ in self.tensors}) if self.tensors else nullcontext():
                yield
        finally:
            for (place, key), value in before.items():
                place.write(key, value)


class _SkipAdding(TorchFunctionMode):
    def __init__(self, counters: set[int]) -> None:
        super().__init__()
        self._counters = counters

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("add_", "__iadd__") and id(args[0]) in self._counters:
            return args[0]
        return func(*args, **(kwargs or {}))


class WatchedCount(int):
    """A count that notes in `reads` every use of it but adding to it."""

    reads: list[str]

    @classmethod
    def of(cls, count: int, reads: list[str]) -> WatchedCount:
        watched = cls(count)
        watched.reads = reads
        return watched

    def __add__(self, other: int) -> Any:
        total = int.__add__(self, other)
        if total is NotImplemented:
            self.reads.append("add")
            return total
        return self.of(total, self.reads)

    __radd__ = __add__


def _noting(name: str) -> Any:
    def method(count: WatchedCount, *args: Any) -> Any:
        count.reads.append(name)
        return getattr(int, name)(count, *args)

    return method


for _name in _READS:
    setattr(WatchedCount, f"__{_name}__", _noting(f"__{_name}__"))
