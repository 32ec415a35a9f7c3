"""The random number generators that a field may draw from."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._torch.autograd import AroundDraws
from aca._torch.transforms import transforms_active
from aca.solvers.algebra_combine import State

States = list[Tensor]


class Generators:
    """Saves and restores generator states, so that a replay draws the same random numbers.

    It covers the default generators of the CPU and of `device`, and the field's `own`. Another
    thread may have moved them. So a replay touches them only once the field has been seen to draw.
    """

    def __init__(self, device: torch.device, own: Iterable[torch.Generator]) -> None:
        self._getters: list[Callable[[], Tensor]] = []
        self._setters: list[Callable[[Tensor], Any]] = []
        for generator in dict.fromkeys([torch.default_generator, *own]):
            self._getters.append(generator.get_state)
            self._setters.append(generator.set_state)
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            self._getters.append(partial(backend.get_rng_state, device=device))
            self._setters.append(partial(backend.set_rng_state, device=device))
        self._states = self._read()
        self._contents = _contents(self._states)
        self.any_drawn = False
        """Whether a generator moved while the field ran."""
        self.field_draws = False
        """Whether the field has been seen to draw."""
        self._is_closed = False
        self._present: States | None = None
        self.initialisations: dict[bytes, States] = {}
        """The states after each draw that filled a lazy parameter, by the states before it."""

    @property
    def snapshot_bytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    @property
    def are_replayed(self) -> bool:
        return self._present is not None

    def snapshot(self, field_ran: bool) -> States:
        """The generators' states. If nothing was drawn, the previous list is returned."""
        if not self._is_closed or self.are_replayed:
            states = self._read()
            if (contents := _contents(states)) != self._contents:
                self._states, self._contents = states, contents
                self.any_drawn |= field_ran
        return self._states

    def restore(self, states: States) -> None:
        if self.field_draws and self.any_drawn:
            self._present = self._present or self._read()
            self._write(states)
            self._contents = _contents(states)
        self._states = states

    def close(self) -> None:
        """End a pass. After a backward pass, the generators return to where it found them."""
        if self._present is not None:
            self._write(self._present)
        self._is_closed, self._present = True, None

    def noting(self) -> AroundDraws:
        """A context that notes the field's draws."""

        def note(draw: Callable[[], Any], args: Any) -> Any:
            before, result = _contents(self._read()), draw()
            self.field_draws |= (is_drawn := before != _contents(after := self._read()))
            if is_drawn and args and isinstance(args[0], torch.nn.Parameter):
                self.initialisations[before] = after
            return result

        return AroundDraws(note)

    def unless_it_draws(self, evaluate: Callable[[], State]) -> State | None:
        """The result of an evaluation. If that draws, its draws are taken back, and it is None."""
        before = self._read()
        with self.noting():
            result = evaluate()
        if self.field_draws:
            self._write(before)
        return None if self.field_draws else result

    def skipping_initialisations(self) -> AroundDraws:
        """A context for replays, in which lazy parameters are not filled again."""

        def skip(draw: Callable[[], Any], args: Any) -> Any:
            while after := self.initialisations.get(_contents(self._read())):
                self._write(after)
            return draw()

        return AroundDraws(skip)

    def _read(self) -> States:
        return [get() for get in self._getters]

    def _write(self, states: States) -> None:
        for set_state, state in zip(self._setters, states, strict=True):
            set_state(state)


def foreign_generators() -> tuple[Any, ...]:
    """The states of Python's and NumPy's global generators."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), *numpy_state[2:]


def saved_draws(device: torch.device) -> Callable[[], None]:
    """A function that takes back all later draws from the default generators."""
    if transforms_active():  # which wrap the generators' states, so that they cannot be set
        return lambda: None
    generators = Generators(device, ())
    return partial(generators._write, generators._states)


def _contents(states: States) -> bytes:
    """Bytes compare several times faster than tensors do."""
    return b"".join([state.numpy().tobytes() for state in states])
