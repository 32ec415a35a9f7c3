"""A state and a field's constants as the engine reads them."""

from __future__ import annotations

from typing import Any

import numpy as np

from aca._compile.native.call import EngineProblem
from aca._compile.native.lowering_lowered import Lowered
from aca.solvers.algebra_combine import State


def with_inputs(settings: EngineProblem, field: Lowered, z0: State, roots: State) -> EngineProblem:
    """A copy of `settings`, with copies of the state and of the parameters."""
    problem, states = settings.copy(), rows(z0, len(field.own))
    values = [field.fixed, *(x.detach().numpy().ravel() for x in roots)]
    constants = np.concatenate(values, dtype=states.dtype, casting="unsafe")
    problem.samples, problem.own_count = field.own.shape
    shared, own = constants[field.shared], np.ascontiguousarray(constants[field.own])
    problem.point_to(z0=states, shared=shared, own=own, own_slots=field.own_slots)
    return problem


def rows(members: State, samples: int) -> Any:
    """A copy of a state, with a row for each sample."""
    return np.concatenate([x.detach().numpy().reshape(samples, -1) for x in members], 1).copy("C")
