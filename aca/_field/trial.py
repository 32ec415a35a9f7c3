"""Evaluating the field for a diagnosis, and leaving no trace of it."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from aca._field.buffers import differ
from aca._field.field import Field, without_graph
from aca._field.inference import saveable
from aca._field.reach import Captured, Slot
from aca._field.recorder import Recording
from aca._field.side_effects import Accessors, torch_accessors
from aca._field.state import refill
from aca._field.watchers import (
    Arguments,
    DispatchWatcher,
    FunctionWatcher,
    Keywords,
    TorchCall,
)
from aca._torch.autograd import Operator, saved_tensor_hooks_suspended
from aca._torch.transforms import has_derivative, outside_transforms, transforms_active
from aca.solvers.algebra import Scalar, State, noise_like
from aca.solvers.stepper import Invoke

_NUDGE = 1e-3
_LARGEST_CLONE = 2**20  # elements; a larger tensor that is no buffer may be a data set


class TrialEvaluator:
    """Calls that are not counted, and whose side effects are undone."""

    def __init__(self, field: Field, written: set[int] | None = None) -> None:
        """`written` has the ids of the containers that the field changes, if they are known.

        Changes to the others are then left alone, since another thread has made them.
        """
        self._field = field
        self._captured = Captured(field.call)
        self._saveable = saveable(self._captured.tensors.values())
        self._written = written

    def evaluate(self, t: Scalar, z: State, invoke: Invoke | None = None) -> State:
        with self.isolated():
            return self.evaluate_isolated(t, z, invoke)

    def evaluate_isolated(self, t: Scalar, z: State, invoke: Invoke | None = None) -> State:
        """`evaluate`, for use inside `isolated`."""
        field = self._field
        differentiable = not transforms_active()
        inputs = [x.detach().requires_grad_() if differentiable else x for x in z]
        slope = (invoke or field.invoke)(field.time(t), field.copy_inputs(inputs))
        return [part.clone() for part in without_graph(slope)]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        # An outer checkpoint must not count what a trial saves, or end its recomputation there.
        with self.on_clones(), self._saveable(), saved_tensor_hooks_suspended():
            yield

    @contextmanager
    def undoing_effects(self) -> Iterator[None]:
        with self.generators_preserved(), self.on_clones():
            yield

    @contextmanager
    def on_clones(self) -> Iterator[None]:
        """Give the field clones of its buffers, and put its attributes back afterwards."""
        captured = self._captured
        cloned = {
            identity
            for identity, x in captured.tensors.items()
            if not (x.requires_grad and x.is_leaf)  # a running sum may have gained a graph
            and (identity in captured.buffers or x.numel() <= _LARGEST_CLONE)
        }
        with (
            self.bindings_preserved(),
            DispatchWatcher(_OnClones(cloned)) if cloned else nullcontext(),
        ):
            yield

    @contextmanager
    def nudging_learned(self) -> Iterator[None]:
        """Meanwhile the field sees each tensor that is differentiated changed a little."""
        learned = list(filter(has_derivative, self._captured.tensors.values()))
        dense = {id(x) for x in learned if x.layout == torch.strided}
        # TorchScript's operations reach only the dispatcher, and `torch.func`'s inputs never do.
        with nudging(learned), DispatchWatcher(_OnClones(dense, nudged)):
            yield

    @contextmanager
    def bindings_preserved(self) -> Iterator[Callable[[], list[Slot]]]:
        """Put attributes and variables back. Yields a function that lists those that changed."""
        try:
            yield self.changed_slots
        finally:
            for slot in self.changed_slots():
                slot.restore()

    @contextmanager
    def buffers_preserved(self) -> Iterator[None]:
        """Put back the values of the modules' buffers."""
        buffers = (self._captured.tensors[identity] for identity in self._captured.buffers)
        saved = [(x, x.detach().clone()) for x in buffers if not is_lazy(x)]
        try:
            yield
        finally:
            for buffer, value in saved:
                if differ(buffer, value):
                    buffer.detach().copy_(value)

    @contextmanager
    def arrays_preserved(self) -> Iterator[Callable[[], bool]]:
        """Put back the values of NumPy arrays. Yields a test of whether any has changed."""
        arrays = self._captured.arrays.values()
        saved = [(x, x.copy()) for x in arrays if x.flags.writeable and x.size <= _LARGEST_CLONE]

        def changed() -> list[tuple[np.ndarray, np.ndarray]]:
            return [(x, old) for x, old in saved if x.tobytes() != old.tobytes()]

        try:
            yield lambda: bool(changed())
        finally:
            for x, old in changed():
                x[...] = old

    def uses_up_values(self) -> bool:
        """Whether a trial might take values from an iterator, which cannot be undone."""
        return self._captured.uses_up_values()

    def changed_slots(self) -> list[Slot]:
        return self._captured.changed_slots(self._written)

    def generators_preserved(
        self, also_global: bool = True
    ) -> AbstractContextManager[Callable[[], bool]]:
        """Undo the draws from every generator in reach. Yields a test of whether there were any."""
        return _generators_preserved(self._captured, self._field.layout.device, also_global)


Probe = Callable[..., State]
"""Evaluates the field at (t, z), only to look at it. The result has no graph."""


@contextmanager
def probing(field: Field) -> Iterator[Probe]:
    """A context for several such evaluations, whose side effects are undone together at its end."""
    trial = TrialEvaluator(field)
    with trial.generators_preserved(), trial.isolated():
        yield trial.evaluate_isolated


def nudged(x: Tensor) -> Tensor:
    """Each element grown by a thousandth or two of itself, or by as much if it is zero."""
    size = torch.where(x == 0, 1, x.detach())
    return x + _NUDGE * size * (1 + noise_like([x])[0].real.sin().abs())


def nudging(tensors: list[Tensor]) -> FunctionWatcher:
    """A context in which torch's functions get these tensors `nudged`, with their gradients."""
    chosen = {id(x) for x in tensors if x.layout == torch.strided}

    def run_nudged(call: TorchCall) -> object:
        if call.facts.is_in_place or chosen.isdisjoint(map(id, call.operands)):
            return call.run()
        operands = [nudged(x) if id(x) in chosen else x for x in call.operands]
        call.args, call.kwargs = refill((call.args, call.kwargs), operands)
        return call.run()

    return FunctionWatcher(run_nudged)


@contextmanager
def leaving_no_trace(recording: Recording) -> Iterator[None]:
    """Put back the counters, logs and generators that a replay would leave advanced."""
    trial = TrialEvaluator(recording.field, recording.effects.bindings.written_owners())
    with trial.generators_preserved(recording.draws_elsewhere), trial.bindings_preserved():
        yield


class _OnClones:
    """Gives this thread's operations a clone in place of each tensor whose id is listed."""

    def __init__(self, cloned: set[int], copy: Callable[[Tensor], Tensor] = torch.clone) -> None:
        self._cloned = cloned
        self._copy = copy
        self._clones: dict[int, torch.Tensor] = {}

    def __call__(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        is_exact = self._copy is torch.clone
        if is_exact and op is torch.ops.aten.index.Tensor and id(args[0]) not in self._clones:
            return op(args[0], self._swapped(args[1]))  # reading a few rows needs no clone of all
        named = {name: self._swapped(x) for name, x in kwargs.items()}
        return op(*map(self._swapped, args), **named)

    def _swapped(self, value: Any) -> object:
        if type(value) is list:
            return list(map(self._swapped, value))
        if id(value) in self._cloned and id(value) not in self._clones:
            with torch.inference_mode(value.is_inference()):  # or a view of it would fail
                self._clones[id(value)] = self._copy(value)
        return self._clones.get(id(value), value)


@contextmanager
def _generators_preserved(
    captured: Captured, device: torch.device, also_global: bool
) -> Iterator[Callable[[], bool]]:
    held = [value for place in captured.places() for value in place.initial.values()]
    shared = [torch.default_generator, random, np.random]
    owners = [x for x in [*captured.generators, *held] if not any(x is y for y in shared)]
    owners += [random, np.random] if also_global else []
    accessors = list(filter(None, map(_accessors, owners)))
    accessors += torch_accessors(device) if also_global else []
    with outside_transforms():  # which would wrap the states, so that they cannot be read or set
        states = [get() for get, _ in accessors]

    def undo_draws() -> list[Callable[[], object]]:
        with outside_transforms():
            return [
                partial(put, state)
                for (get, put), state in zip(accessors, states, strict=True)
                if _comparable(get()) != _comparable(state)
            ]

    try:
        yield lambda: bool(undo_draws())
    finally:
        for undo in undo_draws():
            with outside_transforms():
                undo()


def _accessors(owner: Any) -> Accessors | None:
    """None for anything but a generator."""
    if owner is np.random or isinstance(owner, torch.Generator | np.random.RandomState):
        return owner.get_state, owner.set_state
    if owner is random or type(owner) is random.Random:
        return owner.getstate, owner.setstate
    if isinstance(owner, np.random.Generator):
        bits = owner.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    return None


def _comparable(state: object) -> object:
    """A generator's state, with bytes in place of its arrays."""
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    if isinstance(state, tuple) and not isinstance(state[0], int):
        return list(map(_comparable, state))
    if isinstance(state, torch.Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    return state
