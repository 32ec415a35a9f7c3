"""One native solve: what stands in its way, its forward pass, and its `Solution`."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.native.call import OUTCOME, EngineProblem, Paths, with_inputs
from aca._compile.native.function import Attach, NativeTape, split
from aca._compile.native.plan import Plan, find_plan
from aca._compile.native.recheck import (
    CHANGED,
    Outline,
    outline,
    plain_autograd,
    plan_key,
    record_again,
)
from aca._compile.native.settings import Times, copied_options, engine_settings
from aca._compile.signature import evaluate_and_record
from aca._field.inference import ordinary
from aca._options import changed
from aca._problem.defaults import fit_to_field, scales_atol
from aca._problem.problem import BatchedProblem, Problem, ScalarProblem
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched import failures
from aca._stepping.batched.clock import is_finite
from aca._stepping.batched.failures import Failure
from aca._stepping.failures import why_stalled
from aca.solvers.algebra import Scalar, is_autocast
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.runge_kutta import RungeKutta

_UNSERVED = (
    *("event", "on_jump", "mass", "norm", "callback", "progress", "dense_output"),
    *("process_group", "checkpoints", "memory_budget"),
)
_MOST_STATES, _MOST_STIFF_STATES = 4096, 256  # of one system; a stiff step inverts a dense matrix


@dataclass(frozen=True)
class Admitted:
    """What a native solve leaves on its field, so that the next one can skip the checks."""

    outline: Outline
    plan: Plan
    timeline: object
    times: Times
    first_time: Scalar
    copied_options: dict[str, Any]
    settings: EngineProblem | None
    """None if they depend on the start, as a default `atol` does."""


class NativeSolve:
    """Making it evaluates the field once, which gives this solve's constants."""

    def __init__(self, problem: Problem) -> None:
        with plain_autograd():
            if any(x.is_inference() for x in problem.z0):
                problem = replace(problem, z0=ordinary(problem.z0))
            self._admit(problem)

    def _admit(self, problem: Problem) -> None:
        field, earlier, settings = problem.field, problem.field.admitted, None
        if earlier is not None and earlier.timeline is problem.timeline:
            times, t, settings = earlier.times, earlier.first_time, earlier.settings
            self._copied = earlier.copied_options
        else:
            _refuse_options(problem)
            times, t = Times.of(problem), problem.timeline.first_time()
            self._copied = copied_options(problem.options)
        record = partial(record_again, earlier.outline) if earlier else evaluate_and_record
        self._slope, signature = record(field, t, problem.z0)
        if signature.obstacle or is_autocast(problem.z0[0]):
            raise NotCompilable(signature.obstacle or "autocast is on")
        # Whether a comparison is a switch depends on the values, so that is always looked into.
        if earlier is not None and (
            field.traits.may_jump or earlier.outline != outline(problem, signature)
        ):
            raise NotCompilable(CHANGED)
        plan = earlier.plan if earlier else find_plan(problem, plan_key(problem, signature), t)
        self._settings = settings or engine_settings(
            fit_to_field(problem, self._slope), plan, times, signature.tensors
        )
        if settings is None:
            is_lasting = problem.tolerance is None or not scales_atol(problem)
            lasting = self._settings if is_lasting else None
            field.admitted = Admitted(
                outline(problem, signature), plan, problem.timeline, times, t, self._copied, lasting
            )
        self._problem, self._plan, self._times = problem, plan, times
        self._roots = [signature.values[number] for number in plan.field.roots]

    def run(self, stats: Stats, solve_eagerly: Callable[..., Solution]) -> Solution:
        problem, engine, layout = self._problem, self._plan.engine, self._problem.field.layout
        inputs = [*problem.z0, *self._roots]
        records = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        given = with_inputs(self._settings, self._plan.field, problem.z0, self._roots)
        z0, paths = given.arrays["z0"], Paths(engine, given.samples)
        table = np.empty((given.outputs_width, *z0.shape), z0.dtype)
        outcomes = np.zeros(given.samples, OUTCOME)
        head = ctypes.byref(given), paths.address
        tail = records, table.ctypes.data, outcomes.ctypes.data
        engine.run(given, lambda _, first, last: engine.library.solve(*head, first, last, *tail))
        self._count(stats, paths, outcomes, z0[0].nbytes * records)
        has_failed = outcomes["failure"] != Failure.NONE
        if has_failed.any():
            self._raise_if_due(outcomes, has_failed)
        results = split(table, layout.shapes, [len(table)] * (problem.timeline.outputs is not None))
        failed = torch.from_numpy(has_failed) if problem.options.per_sample else None
        if records:
            tape = NativeTape(
                self._plan,
                given,
                paths,
                outcomes,
                stats,
                layout,
                problem.options,
                self._copied,
                failed,
                solve_eagerly,
            )
            results = list(Attach.apply(tape, results, *inputs))
        t, reached = self._reached_times(outcomes)
        return Solution(t, layout.nest(results), stats, reached=reached, failed=failed)

    def _count(self, stats: Stats, paths: Paths, outcomes: Any, state_bytes: int) -> None:
        """Of a batch, the counts are those of the sample that made the most attempts."""
        sample = int((outcomes["accepted"] + outcomes["rejected"]).argmax())
        outcome, direction = outcomes[sample], float(self._times.spans[sample, 0])
        stats.backend, self._problem.field.count = "native", int(outcome["evaluations"])
        stats.accepted, stats.rejected = int(outcome["accepted"]), int(outcome["rejected"])
        stats.jacobians = int(outcome["jacobians"])
        stats.step_times = [direction * t for t in paths.times(sample, stats.accepted)]
        stats.checkpoint_bytes = int(outcomes["accepted"].sum()) * state_bytes

    def _raise_if_due(self, outcomes: Any, has_failed: Any) -> None:
        problem, dims = self._problem, int(self._problem.options.per_sample)
        is_bad = ~is_finite([*problem.z0, *self._slope], dims).numpy().reshape(-1)
        failure, t, h, error, *_ = outcomes[has_failed.argmax()].tolist()
        if is_bad.any() and isinstance(problem, BatchedProblem):
            cause, has_failed = failures.bad_start(), is_bad
        elif problem.options.on_failure == "stop":
            return
        elif failure == Failure.TOO_MANY_EVALUATIONS:
            cause, problem.field.count = problem.field.over_limit(), int(problem.field.limit)
        else:
            cause = why_stalled(t, h, error, problem.limits)
        if isinstance(problem, ScalarProblem):
            cause.h = h
            raise cause
        assert isinstance(problem, BatchedProblem)
        columns = has_failed, outcomes["t"], outcomes["t"] + outcomes["h"]
        shape = problem.timeline.start.shape
        raise failures.blame(problem, cause, *(torch.tensor(x.copy()).view(shape) for x in columns))

    def _reached_times(self, outcomes: Any) -> tuple[Tensor, Tensor]:
        """`Solution.t` and `Solution.reached`."""
        problem, times = self._problem, self._times
        reached = np.arange(times.outputs.shape[1])[:, None] < outcomes["outputs"]
        t = np.where(times.outputs < math.inf, times.outputs, math.nan).T
        if problem.timeline.outputs is None:
            t, reached = outcomes["t"], reached[0]
        t = t * times.spans[:, 0]
        if not problem.options.per_sample:
            t, reached = t[..., 0], reached[..., 0]
        dtype = reported_dtype(problem.options, problem.field.layout)
        return torch.from_numpy(t).to(dtype), torch.from_numpy(reached)


def _refuse_options(problem: Problem) -> None:
    layout, stepper = problem.field.layout, problem.stepper
    states = sum(shape[int(problem.options.per_sample) :].numel() for shape in layout.shapes)
    most = _MOST_STIFF_STATES if isinstance(stepper, Rosenbrock) else _MOST_STATES
    obstacles = {
        "native solves need Linux or macOS": sys.platform == "win32",
        f"one system has over {most} states": states > most,
        "it has switches": problem.has_switches,
        **{f"{name} is set": True for name in changed(problem.options, *_UNSERVED)},
        "perturb is set": isinstance(problem, ScalarProblem) and problem.timeline.perturbs,
        "it is solved to infinity": problem.settles,
        "a time requires grad": problem.timeline.shift is not None,
        f"the state is on {layout.device}": layout.device.type != "cpu",
        "the state is empty": not all(shape.numel() for shape in layout.shapes),
        "the state is not all float32 or all float64": set(layout.dtypes)
        not in ({torch.float32}, {torch.float64}),
        "this method has no native form": type(stepper) not in (RungeKutta, Rosenbrock),
        "this tableau has no null rules to check its gradient with": (
            isinstance(stepper, RungeKutta) and problem.gradient_control and not stepper.null_rules
        ),
    }
    for reason in (reason for reason, stands in obstacles.items() if stands):
        raise NotCompilable(reason)
