"""The random number generators that a field may draw from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

States = list[Tensor]


class Generators:
    """Saves and restores generator states, so that a replay draws the same random numbers.

    It covers the default generators of the CPU and of `devices`, and the field's `own`.
    """

    def __init__(self, devices: Iterable[torch.device], own: Iterable[torch.Generator]) -> None:
        self._getters: list[Callable[[], Tensor]] = []
        self._setters: list[Callable[[Tensor], Any]] = []
        for generator in dict.fromkeys([torch.default_generator, *own]):
            self._getters.append(generator.get_state)
            self._setters.append(generator.set_state)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                self._getters.append(partial(backend.get_rng_state, device=device))
                self._setters.append(partial(backend.set_rng_state, device=device))
        self._states = [get() for get in self._getters]
        self._contents = list(map(_contents, self._states))
        self.any_drawn = False
        self._is_closed = False

    @property
    def snapshot_bytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    def snapshot(self) -> States:
        """The generators' states. If nothing was drawn, the previous list is returned."""
        if self._is_closed and not self.any_drawn:
            return self._states
        for index, get in enumerate(self._getters):
            state = get()
            if (contents := _contents(state)) != self._contents[index]:
                self._contents[index] = contents
                self._states = [*self._states[:index], state, *self._states[index + 1 :]]
                self.any_drawn = True
        return self._states

    def close(self) -> None:
        """End the forward pass. If the field drew nothing, replays ignore the generators."""
        self._is_closed = True

    def restore(self, states: States) -> None:
        if self.any_drawn:  # otherwise do not disturb other threads that use the generators
            for set_state, state in zip(self._setters, states, strict=True):
                set_state(state)
            self._states, self._contents = states, list(map(_contents, states))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """On exit, put the generators back into the states that they had on entry."""
        present = [get() for get in self._getters] if self.any_drawn else None
        try:
            yield
        finally:
            if present is not None:
                self.restore(present)


def _contents(state: Tensor) -> bytes:
    return state.numpy().tobytes()  # bytes compare several times faster than tensors do
