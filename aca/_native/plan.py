"""A field that has been translated and built, and the cache of those."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from aca._compile.cache import NotCompilable
from aca._compile.program import UNSTEADY, evaluate_and_record
from aca._compile.signature import Signature
from aca._native import library
from aca._native.call import Engine, EngineProblem
from aca._native.lowering import Lowered, lower
from aca._native.recheck import plan_key
from aca._native.source import source
from aca._problem.problem import Problem
from aca._replay.replayer import filled, fresh_leaves, with_weights
from aca._torch.autograd import hooks_muted
from aca.solvers.combine import Scalar, State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.vector import noise_like

_MOST_PLANS = 64
# Up to this many operations per evaluation, the engine is faster than Inductor's kernels.
_SMALL_SYSTEM, _SMALL_SAMPLE = 300_000, 12_000


@dataclass(frozen=True)
class Plan:
    """It holds no tensor of the user's."""

    field: Lowered
    engine: Engine
    work: int
    """About how many operations one sample's step takes."""
    root_of: Any
    """For each parameter, the index of the root that it gets a gradient for, or -1."""

    def problem(
        self, z0: State, roots: State, settings: EngineProblem | None = None
    ) -> EngineProblem:
        """A copy of `settings`, with the state and the parameters filled in."""
        field, states = self.field, rows(z0, len(self.field.own))
        values = [field.fixed, *(x.detach().numpy().ravel() for x in roots)]
        constants = np.concatenate(values, dtype=states.dtype, casting="unsafe")
        problem = EngineProblem() if settings is None else settings.copy()
        problem.samples, problem.own_count = field.own.shape
        shared, own = constants[field.shared], np.ascontiguousarray(constants[field.own])
        problem.point_to(z0=states, shared=shared, own=own, own_slots=field.own_slots)
        return problem


def rows(members: State, samples: int) -> Any:
    """A copy of a state, with a row for each sample."""
    return np.concatenate([x.detach().numpy().reshape(samples, -1) for x in members], 1).copy("C")


_plans: dict[Hashable, Plan | str] = {}
_lock = threading.RLock()


def find_plan(problem: Problem, key: Hashable, t: Scalar) -> Plan:
    with _lock:
        if (plan := _plans.pop(key, None)) is None:
            _, signature = evaluate_and_record(problem.field, t, problem.z0, with_lines=True)
            if plan_key(problem, signature) != key:
                raise NotCompilable(UNSTEADY)
            plan = _plan_or_reason(problem, signature, t)
        _plans[key] = plan
        if len(_plans) > _MOST_PLANS:
            del _plans[next(iter(_plans))]
    if isinstance(plan, str):
        raise NotCompilable(plan)
    return plan


def _plan_or_reason(problem: Problem, signature: Signature, t: Scalar) -> Plan | str:
    """A compiler that is missing or fails raises instead, since that may be mended."""
    dims, stepper, dtype = int(problem.options.per_sample), problem.stepper, problem.z0[0].dtype
    members = [math.prod(x.shape[dims:]) for x in problem.z0]
    is_batch, states = dims and len(problem.z0[0]) > 1, sum(members)
    lanes = library.vector_bytes() // dtype.itemsize if is_batch else 1
    try:
        field = lower(signature, len(members), dims)
        work = sum(
            math.prod(x.sizes[:3]) if x.sizes else len(x.results) for x in field.instructions
        )
        if not isinstance(stepper, RungeKutta):
            work += states * (work + states**2) // stepper.stages_held(False)
        if problem.options.compile != "native" and work > (
            _SMALL_SAMPLE if is_batch else _SMALL_SYSTEM
        ):
            return "it is too large to gain from that"
        root_of = _roots_with_gradients(field, [signature.values[n] for n in field.roots])
        real = "double" if dtype == torch.float64 else "float"
        text = source(field, root_of >= 0, members, stepper, real, lanes)
    except NotCompilable as reason:
        return str(reason)
    plan = Plan(
        field, Engine(library.load(text), lanes), work * stepper.stages_held(False), root_of
    )
    return plan if _agrees(plan, problem, signature, t) else "its translation gives another result"


def _roots_with_gradients(field: Lowered, roots: State) -> Any:
    labels = [np.full(x.numel(), i if x.requires_grad else -1) for i, x in enumerate(roots)]
    of_constants = np.concatenate([np.full(len(field.fixed), -1), *labels])
    root_of = of_constants[field.shared]
    root_of[field.own_slots] = of_constants[field.own].max(0, initial=-1)
    return root_of


@torch.enable_grad()
def _agrees(plan: Plan, problem: Problem, signature: Signature, t: Scalar) -> bool:
    """Compare the value and one pullback with func's, at a point that the record has not seen."""
    field, noise, samples = problem.field, noise_like(problem.z0), len(plan.field.own)
    z = fresh_leaves(
        [x * (1 + 0.01 * y) + 0.001 * y.abs() for x, y in zip(problem.z0, noise, strict=True)]
    )
    time = field.time(t).detach() + 0.001
    slope = field.invoke(time.clone(), field.copy_inputs(z))
    results, weights = with_weights(slope, [*noise])
    with hooks_muted(signature.tensors):
        of_z = (
            torch.autograd.grad(results, z, weights, True, allow_unused=True)
            if results
            else [None] * len(z)
        )
    expected = np.stack([rows(slope, samples), rows(filled(of_z, z), samples)])
    found, given = np.empty_like(expected), [rows([time], samples), rows(noise, samples)]
    at = plan.problem(z, [signature.values[n] for n in plan.field.roots])
    plan.engine.library.evaluate(ctypes.byref(at), *(x.ctypes.data for x in (*given, *found)))
    is_finite = np.isfinite(expected)
    sizes = np.abs(expected).max((1, 2), keepdims=True, initial=0, where=is_finite)
    with np.errstate(invalid="ignore"):
        is_close = (
            np.abs(found - expected)
            <= 10 * max(field.traits.eps, np.finfo(found.dtype).eps) ** 0.5 * sizes
        )
    return bool((is_close | ~is_finite).all())
