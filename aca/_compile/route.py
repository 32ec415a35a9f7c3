"""The compiled route, and the choice between its two back ends.

Native code makes both passes by itself. Inductor gives the checkpoint adjoint another stepper and
another tape. A field that neither can serve is solved by the default route.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from aca._adjoint.backward import Sweeper, Targets, is_higher_order
from aca._adjoint.drivers import Driver, ForwardPass
from aca._adjoint.plan import MemoryPlan
from aca._adjoint.route import (
    Parts,
    choose_plan,
    continue_by_checkpoints,
    make_first_call,
    needs_gradient,
)
from aca._adjoint.stores import Store
from aca._adjoint.sweep import Pullback, Sweep
from aca._adjoint.tape import OpenTape, StepLog, TapeInputs
from aca._compile.admission import SignatureInspector, compile_or_warn
from aca._compile.cache import NotCompilable
from aca._compile.counters import Counters
from aca._compile.inductor.batched import compile_batched
from aca._compile.inductor.program import Program
from aca._compile.inductor.scalar import compile_steps
from aca._compile.native.library import BuildFailed
from aca._compile.native.recheck import recall, remember
from aca._compile.native.resets import has_pure_resets
from aca._compile.native.solve import NativeSolve, is_small
from aca._errors import warn
from aca._field.recorder import Recording, claim_field
from aca._field.replayer import Cotangents
from aca._problem.problem import BatchedProblem, Problem, ScalarProblem
from aca._solution import Solution
from aca._stats import Stats
from aca._switches.rewriting import with_switch_times
from aca.solvers.stepper import Carry

SolveEagerly = Callable[..., Solution]
"""Solves `(func, z0, options)`. The native engine falls back on it in some backward passes."""

_MEMORY_FACTOR = 1.25  # of a compiled step, over that of an eager one
_reported_failures: set[str] = set()


class Inductor(Protocol):
    """A solve's steps as graphs that Inductor has compiled."""

    @property
    def program(self) -> Program: ...

    def take_over(self, driver: Any) -> None:
        """Make the driver of this loop take its steps by these graphs."""

    def replay(self, log: Any) -> tuple[OpenTape, Pullback]:
        """The tape and the pullback that take the steps of this loop's log again."""


class Native(NamedTuple):
    """A native solve that is ready to run, and the field's counters, which it must advance."""

    solve: NativeSolve
    counters: Counters

    def run(self, problem: Problem, stats: Stats, solve_eagerly: SolveEagerly) -> Solution:
        real_calls = problem.field.count
        solution = self.solve.run(stats, solve_eagerly)
        self.counters.add(problem.field.count - real_calls, is_replay=False)
        return solution


def solve_compiled(
    solve_eagerly: SolveEagerly, problem: Problem, driver: Driver, parts: Parts
) -> Solution:
    """Evaluate the field once, compile it if it allows that, and solve by what came of it."""
    if (known := _known_native_solve(problem, parts)) is not None:
        return with_switch_times(known.problem, known.run(parts.stats, solve_eagerly))
    if problem.options.compile != "inductor":
        problem = replace(problem, has_pure_resets=has_pure_resets)

    with claim_field(problem.field) as captured:
        inspector = SignatureInspector()
        eager_plan = choose_plan(problem, captured, parts.stats, inspector)
        recorder = eager_plan.recorder
        problem, carry = make_first_call(problem, driver, parts, recorder)
        is_grad_enabled = torch.is_grad_enabled()
        differentiates = is_grad_enabled and needs_gradient(problem, recorder, parts.targets)

        compiled = None
        plan = eager_plan.for_whole_steps(problem, _MEMORY_FACTOR) if differentiates else eager_plan
        if plan is None:
            parts.stats.why_not_native = "memory_budget has no room for a compiled step"
        elif problem.is_empty_batch:
            parts.stats.why_not_native = "the batch is empty"
        else:
            build = partial(_choose_backend, problem, parts, carry, differentiates)
            with recorder.active():
                compiled = compile_or_warn(
                    problem, recorder, inspector.signature, carry, build, parts.stats
                )

        if isinstance(compiled, Native):
            return compiled.run(problem, parts.stats, solve_eagerly)
        if compiled is None or plan is None:
            if not differentiates:
                return driver.run(problem, carry).solution()
            return continue_by_checkpoints(problem, driver, parts, eager_plan, carry)

        parts.stats.backend = "inductor"
        compiled.take_over(driver)
        if not differentiates:
            with torch.no_grad():
                outcome = driver.run(problem, carry)
                _require_unchanged(driver, compiled)
            return outcome.solution()
        plan = _InductorPlan(plan, parts.stats, driver, compiled)
        return continue_by_checkpoints(problem, driver, parts, plan, carry)


class _InductorPlan(MemoryPlan):
    """Another plan's store, and a backward pass that uses the compiled graphs where it can."""

    def __init__(self, plan: MemoryPlan, stats: Stats, driver: Driver, compiled: Inductor) -> None:
        super().__init__(plan.recorder, stats)
        self._plan = plan
        self._driver = driver
        self._compiled = compiled

    def open_store(self, problem: Problem) -> Store:
        return self._plan.open_store(problem)

    def close_store(self, problem: Problem, log: StepLog) -> None:
        _require_unchanged(self._driver, self._compiled)
        self._plan.close_store(problem, log)

    def make_sweep(self, problem: Problem, forward: ForwardPass, recording: Recording) -> Sweep:
        # The graphs compute each stage afresh, whatever the field has cached.
        recording = replace(recording, stages_share_graphs=False)
        eager = Sweeper.of(problem, forward, recording, is_stagewise=False)
        open_tape, pullback = self._compiled.replay(forward.log)
        return partial(_sweep, Sweeper(open_tape, pullback, eager.refinement), eager)


def _sweep(by_graphs: Sweeper, eager: Sweeper, inputs: TapeInputs) -> Cotangents:
    """Compiled graphs take plain tensors, and cannot be differentiated again."""
    sweeper = eager if is_higher_order(inputs.cotangents) else by_graphs
    return sweeper(inputs)


def _require_unchanged(driver: Driver, compiled: Inductor) -> None:
    """A callback of the user's may have changed the field, and the graphs would not follow."""
    if driver.calls_hooks:
        compiled.program.require_unchanged()


def _known_native_solve(problem: Problem, parts: Parts) -> NativeSolve | None:
    """The short way, for a field that has been solved natively before, and has not changed."""
    field = problem.field
    if problem.options.compile == "inductor" or not _allow_native(parts):
        return None
    if problem.located is not None:  # the long way has begun, and has given it stops
        return None
    if problem.has_coarse_time:  # only the long way checks what the field does with it
        return None
    field.admitted = field.admitted or recall(field)
    if field.admitted is None:
        return None
    try:
        return NativeSolve(problem, torch.is_grad_enabled())
    except NotCompilable:
        field.admitted = None
        field.watches_next_call = True
        remember(field)  # that it is no longer admitted
        return None


def _choose_backend(
    problem: Problem, parts: Parts, carry: Carry, differentiates: bool, program: Program
) -> Inductor | Native:
    """The native back end where it serves, and else Inductor."""
    by_inductor = partial(_compile_steps, problem, carry, differentiates, program)
    if problem.options.compile == "inductor":
        return by_inductor()
    try:
        return _native(problem, parts, differentiates, program.tensors.counters)
    except NotCompilable as reason:
        if problem.options.compile == "native":
            raise
        parts.stats.why_not_native = str(reason)
        failure = str(reason) if isinstance(reason, BuildFailed) else None
    if failure is None:
        return by_inductor()
    return _after_failed_build(failure, by_inductor)


def _compile_steps(
    problem: Problem, carry: Carry, differentiates: bool, program: Program
) -> Inductor:
    if problem.options.compile is True and _gains_little(problem):
        raise NotCompilable(
            "it is small, and most of its time goes to locating events or switches, which no "
            'graph holds. compile="inductor" compiles its steps all the same'
        )
    if isinstance(problem, BatchedProblem):
        return compile_batched(problem, carry, differentiates, program)
    assert isinstance(problem, ScalarProblem)
    return compile_steps(problem, differentiates, program)


def _gains_little(problem: Problem) -> bool:
    """Whether a minute in Inductor would fail to make the solve twice as fast.

    A pendulum gains 1.4 times with dry friction and 1.7 with bounces, and else 2.3 to 7.
    """
    locates_often = problem.has_switches or problem.options.on_event is not None
    return locates_often and is_small(problem)


def _native(problem: Problem, parts: Parts, differentiates: bool, counters: Counters) -> Native:
    if not _allow_native(parts):
        raise NotCompilable("it has adjoint_params, max_num_steps or callback methods")
    field = problem.field
    field.admitted = None
    with counters.paused():
        solve = NativeSolve(problem, differentiates)
    if counters.slots or counters.tensors:
        field.admitted = None  # the short way does not count
    remember(field)
    return Native(solve, counters)


def _after_failed_build(failure: str, by_inductor: Callable[[], Inductor]) -> Inductor:
    """Fall back on Inductor. The user can mend the build, so tell of its `failure` either way."""
    try:
        compiled = by_inductor()
    except NotCompilable as reason:
        raise NotCompilable(f"{failure}. Nor does Inductor serve: {reason}") from None
    if failure not in _reported_failures:
        _reported_failures.add(failure)
        warn(f"func is solved by Inductor, and not in faster native code, because {failure}.")
    return compiled


def _allow_native(parts: Parts) -> bool:
    """The engine serves neither torchdiffeq's callbacks nor its `adjoint_params`."""
    return not parts.observers and type(parts.targets) is Targets
