"""On the way to an error: whether the field gives different results for the same input."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from aca._errors import Interrupted, StepLimitError, StepSizeError
from aca._problem.field import Field, without_graph
from aca._problem.problem import Problem
from aca._problem.times import as_float
from aca._replay.captured import Captured
from aca._replay.places import MISSING, same, substitute
from aca._stats import Stats
from aca._torch.autograd import transforms_active
from aca.solvers.combine import State

_MOST_REPEATS = 16  # two dropout masks on a small state are often equal
_LARGEST_CLONE = 2**20  # elements; a larger tensor that is no buffer may be a data set
_ROUNDINGS = 32  # a kernel that sums in no fixed order is not noise


def is_stopped_by_noise(problem: Problem, cause: Interrupted, stats: Stats) -> bool:
    """Whether error control ran out of steps on a field that draws fresh noise at every call.

    This calls the field a few more times, uncounted, and undoes the side effects of those calls.
    """
    field, options = problem.field, problem.options
    awaits_event = options.event is not None and field.refused is None
    ran_out = cause.kind is StepSizeError or (cause.kind is StepLimitError and not awaits_event)
    # With a process group the field may hold a collective, which must not run on some ranks only.
    if not (ran_out and problem.tolerance and field.count) or options.process_group is not None:
        return False
    t, z = field.refused or (stats.step_times[-1], problem.z0)
    with suppress(Exception):  # a failed diagnosis must not hide the error that it was for
        return _varies(field, as_float(t), z)
    return False


def _varies(field: Field, t: float, z: State) -> bool:
    with _generators_preserved(Captured(field.call), field.layout.device) as has_drawn:
        first = _evaluate_aside(field, t, z)
        for _ in range(_MOST_REPEATS):
            if any(map(_differ, first, _evaluate_aside(field, t, z))):
                return True
            if not has_drawn():
                break
    return False


def _evaluate_aside(field: Field, t: float, z: State) -> State:
    """Evaluate on clones of the field's buffers, and put its attributes back afterwards."""
    captured = Captured(field.call)
    clones = {
        identity: x.clone()
        for identity, x in captured.tensors.items()
        if not x.requires_grad and (identity in captured.buffers or x.numel() <= _LARGEST_CLONE)
    }
    differentiable = not transforms_active()
    inputs = [x.detach().requires_grad_() if differentiable else x for x in z]
    try:
        for place, key in {slot for identity in clones for slot in captured.slots[identity]}:
            place.write(key, substitute(place.initial[key], clones))
        slope = field.invoke(field.time(t), field.copy_inputs(inputs))
        return [part.clone() for part in without_graph(slope)]
    finally:
        for place in captured.places:
            now = place.read()
            for key in {**place.initial, **now}:
                if not same(before := place.initial.get(key, MISSING), now.get(key, MISSING)):
                    place.write(key, before)


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    rounding = _ROUNDINGS * torch.finfo(a.dtype).eps
    return a.numel() > 0 and bool((a - b).abs().max() > rounding * a.abs().max())


@contextmanager
def _generators_preserved(captured: Captured, device: torch.device) -> Iterator[Callable[[], bool]]:
    """Undo the draws from every generator in reach. Yields a test of whether there were any."""
    held = [value for place in captured.places for value in place.initial.values()]
    owners = [torch.default_generator, random, np.random, *captured.generators, *held]
    accessors = [pair for owner in owners if (pair := _accessors(owner))]
    if device.type not in ("cpu", "meta"):
        backend = torch.get_device_module(device)
        get, put = backend.get_rng_state, backend.set_rng_state
        accessors.append((partial(get, device=device), partial(put, device=device)))
    states = [get() for get, _ in accessors]

    def undo_draws() -> Iterator[Callable[[], object]]:
        for (get, put), state in zip(accessors, states, strict=True):
            if _comparable(get()) != _comparable(state):
                yield partial(put, state)

    try:
        yield lambda: any(undo_draws())
    finally:
        for undo in undo_draws():
            undo()


def _accessors(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The functions that get and set a generator's state. None for anything else."""
    if owner is np.random or isinstance(owner, torch.Generator | np.random.RandomState):
        return owner.get_state, owner.set_state
    if owner is random or type(owner) is random.Random:
        return owner.getstate, owner.setstate
    if isinstance(owner, np.random.Generator):
        bits = owner.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    return None


def _comparable(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return list(map(_comparable, state.values() if isinstance(state, dict) else state))
    return state.tolist() if isinstance(state, torch.Tensor | np.ndarray) else state
