"""The random number generators that a field may draw from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aca._torch.autograd import AroundDraws

States = list[Tensor]


class Generators:
    """Saves and restores generator states, so that a replay draws the same random numbers.

    It covers the default generators of the CPU and of `devices`, and the field's `own`. A callback
    or another thread may have moved them too. So a replay touches them only once the field is about
    to draw.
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
        self._states = self._read()
        self._contents = _contents(self._states)
        self.any_drawn = False
        """Whether any code drew during the forward pass."""
        self._is_closed = False
        self._present: States | None = None
        self._initialisations: dict[bytes, States] = {}

    @property
    def snapshot_bytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    @property
    def are_replayed(self) -> bool:
        """Whether the field has drawn in the running backward pass."""
        return self._present is not None

    def snapshot(self) -> States:
        """The generators' states. If nothing was drawn, the previous list is returned."""
        if not self._is_closed or self.are_replayed:
            states = self._read()
            if (contents := _contents(states)) != self._contents:
                self._states, self._contents, self.any_drawn = states, contents, True
        return self._states

    def restore(self, states: States) -> None:
        self._states = states
        if self.are_replayed:
            self._write(states)
            self._contents = _contents(states)

    def close(self) -> None:
        """End a pass. After a backward pass, the generators return to where it found them."""
        if self._present is not None:
            self._write(self._present)
        self._is_closed, self._present = True, None

    def noting_initialisation(self) -> AroundDraws:
        """Notes the draws that fill a lazy module's parameters. A replay has to skip them."""

        def note(draw: Callable[[], Any], args: Any) -> Any:
            before, result = _contents(self._read()), draw()
            if (
                args
                and isinstance(args[0], torch.nn.Parameter)
                and before != _contents(after := self._read())
            ):
                self._initialisations[before] = after
            return result

        return AroundDraws(note)

    def watch(self) -> AroundDraws | None:
        """The context for a replayed evaluation, if it needs one."""
        is_needed = self.any_drawn and (self._initialisations or not self.are_replayed)
        return AroundDraws(self._replay_draw) if is_needed else None

    def _replay_draw(self, draw: Callable[[], Any], args: Any) -> Any:
        if not self.are_replayed:
            self._present = self._read()
            self.restore(self._states)
        while after := self._initialisations.get(_contents(self._read())):
            self._write(after)
        return draw()

    def _read(self) -> States:
        return [get() for get in self._getters]

    def _write(self, states: States) -> None:
        for set_state, state in zip(self._setters, states, strict=True):
            set_state(state)


def _contents(states: States) -> bytes:
    """Bytes compare several times faster than tensors do."""
    return b"".join([state.numpy().tobytes() for state in states])
