"""Calling the engine. `engine/problem.hpp` has the same layouts, and says what they mean."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p

import numpy as np
import torch
from numpy.typing import DTypeLike

from aca._compile.native.lowering import Lowered
from aca._torch.interrupts import release_signal
from aca.solvers.algebra import State


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


_COUNTS = "failure accepted rejected jacobians outputs probes chords unused"
OUTCOME = np.dtype(
    [*_fields(float, "t h error"), ("evaluations", np.int64), *_fields(np.uint32, _COUNTS)]
)
"""How one sample's forward pass went. Its "failure" is a `Failure` of the batched loop."""
_MOST_CHUNKS = 32  # of a batch, whatever the number of threads, so that sums have one order
_OUT_OF_MEMORY = 2
_NO_MEMORY = "The native solve ran out of memory."
_ShouldStop = ctypes.CFUNCTYPE(ctypes.c_int)


class EngineProblem(ctypes.Structure):
    """The engine's `Problem`. `arrays` has the arrays that its pointers point to, by name."""

    _fields_ = (
        *_fields(c_double, "safety min_step max_step most_growth most_shrinkage"),
        ("stops", c_void_p),
        ("stops_width", c_int64),
        ("jumps", c_void_p),
        ("jumps_width", c_int64),
        ("outputs", c_void_p),
        ("outputs_width", c_int64),
        ("reset_times", c_void_p),
        ("resets_width", c_int64),
        *_fields(c_void_p, "reset_variants reset_places reset_own_slots"),
        ("reset_own_count", c_int64),
        *_fields(c_void_p, "reset_shared reset_own"),
        ("input_table", c_void_p),
        ("input_width", c_int64),
        ("input_slots", c_void_p),
        ("input_count", c_int64),
        ("input_columns", c_void_p),
        ("spans", c_void_p),
        *_fields(c_double, "vanishing_error vanishing_change steps_at_rest steps_in_motion"),
        *_fields(c_double, "samples_at_rest samples_in_motion"),
        *_fields(c_double, "time_eps rtol eps step_limit"),
        *_fields(c_int64, "samples neval_max is_adaptive minds_peaks stops_at_nan"),
        *_fields(c_int64, "is_checked is_small seeks_jumps examines_all"),
        *_fields(c_int64, "has_default_rtol asks_for_accuracy"),
        ("groups", c_void_p),
        ("group_count", c_int64),
        ("own_slots", c_void_p),
        ("own_count", c_int64),
        ("attempts_per_poll", c_int64),
        *_fields(c_void_p, "z0 rtols atols shared own order"),
        ("should_stop", _ShouldStop),
    )

    def copy(self) -> EngineProblem:
        other = EngineProblem.from_buffer_copy(self)
        vars(other)["arrays"] = dict(vars(self).get("arrays", {}))
        return other

    def point_to(self, **arrays: np.ndarray) -> None:
        """The arrays must be contiguous. They stay alive as long as this does."""
        for name, array in arrays.items():
            setattr(self, name, array.ctypes.data)
        vars(self).setdefault("arrays", {}).update(arrays)


class Engine:
    """A loaded build. Its calls release the GIL."""

    def __init__(self, library: ctypes.CDLL, lanes: int) -> None:
        self.library = library
        self._lanes = lanes
        # The functions are in `engine/exports.hpp`.
        of_both_passes = (c_void_p, c_void_p, c_int64, c_int64)  # problem, paths, first, last
        library.solve.argtypes = [*of_both_passes, c_int64, c_void_p, c_void_p]
        library.pull_back.argtypes = [*of_both_passes, *[c_void_p] * 4]
        library.evaluate.argtypes = [c_void_p] * 5
        library.new_paths.argtypes = [c_int64]
        library.new_paths.restype = c_void_p
        library.free_paths.argtypes = [c_void_p]
        for of_path in (library.step_times, library.chords):
            of_path.argtypes = [c_void_p, c_int64]
            of_path.restype = ctypes.POINTER(c_double)
        assert library.problem_size() == ctypes.sizeof(EngineProblem)

    def chunks(self, samples: int) -> list[tuple[int, int]]:
        """Ranges of samples, as (first, one past the last). Each begins at a whole vector."""
        vectors = math.ceil(samples / (self._lanes * _MOST_CHUNKS))
        size = self._lanes * vectors
        return [(first, min(first + size, samples)) for first in range(0, samples, size)]

    def run(
        self, problem: EngineProblem, costs: np.ndarray, call: Callable[[int, int, int], int]
    ) -> None:
        """`call(i, first, last)` runs a pass on chunk i. Ctrl-C ends it within a poll.

        A vector's lanes wait for the slowest, so samples of like `costs` are put side by side.
        """
        if problem.samples > self._lanes and costs.min() < costs.max():
            problem.point_to(order=np.argsort(costs, kind="stable")[::-1].astype(np.int64))
        chunks = self.chunks(problem.samples)
        errors: list[BaseException] = []
        waiting = iter(enumerate(chunks))

        def should_stop() -> bool:
            try:
                release_signal()
            except BaseException as error:  # it could not pass through the engine
                errors.append(error)
            return bool(errors)

        def work() -> None:
            for i, chunk in waiting:
                if not should_stop() and call(i, *chunk) == _OUT_OF_MEMORY:
                    errors.append(MemoryError(_NO_MEMORY))

        problem.should_stop = _ShouldStop(should_stop)
        count = min(torch.get_num_threads(), len(chunks)) - 1
        helpers = [threading.Thread(target=work) for _ in range(count)]
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            while helper.is_alive():
                helper.join(0.05)
                should_stop()
        if errors:
            raise errors.pop(0)


class Paths:
    """The checkpoints of one solve, in the engine's memory."""

    def __init__(self, engine: Engine, samples: int) -> None:
        self._library = engine.library
        self.address = engine.library.new_paths(samples)
        if not self.address:
            raise MemoryError(_NO_MEMORY)
        weakref.finalize(self, engine.library.free_paths, self.address)

    def times(self, sample: int, steps: int) -> list[float]:
        return self._library.step_times(self.address, sample)[: steps + 1]

    def chords(self, sample: int, count: int, states: int) -> np.ndarray:
        """The steps that may hold a jump, of shape (count, two ends, the states and the time)."""
        flat = self._library.chords(self.address, sample)[: count * 2 * (states + 1)]
        return np.reshape(flat, (count, 2, states + 1))


def with_inputs(settings: EngineProblem, field: Lowered, z0: State, roots: State) -> EngineProblem:
    """A copy of `settings`, with copies of the state and of the parameters."""
    problem = settings.copy()
    states = rows(z0, len(field.own))
    values = constants(field.fixed, roots, states.dtype)
    problem.samples, problem.own_count = field.own.shape
    shared = values[field.shared]
    own = np.ascontiguousarray(values[field.own])
    problem.point_to(z0=states, shared=shared, own=own, own_slots=field.own_slots)
    return problem


def constants(fixed: np.ndarray, roots: State, dtype: DTypeLike) -> np.ndarray:
    """A copy of a function's constants, in the order that its places refer to."""
    values = [fixed, *(x.detach().numpy().ravel() for x in roots)]
    return np.concatenate(values, dtype=dtype, casting="unsafe")


def rows(members: State, samples: int) -> np.ndarray:
    """A copy of a state, with a row for each sample."""
    return np.concatenate([x.detach().numpy().reshape(samples, -1) for x in members], 1).copy("C")
