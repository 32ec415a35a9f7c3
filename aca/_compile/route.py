"""The choice between the two compiled back ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aca._adjoint.function import Targets
from aca._compile.cache import NotCompilable
from aca._compile.counters import Counters
from aca._compile.inductor.program import Program
from aca._compile.native.library import BuildFailed
from aca._compile.native.recheck import recall, remember
from aca._compile.native.solve import NativeSolve
from aca._errors import warn
from aca._plan.driver import Compiled, Driver
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._stats import Stats
from aca.solvers.stepper import Carry

SolveEagerly = Callable[..., Solution]

_reported_failures: set[str] = set()


class Native(NamedTuple):
    solve: NativeSolve
    counters: Counters

    def run(self, problem: Problem, stats: Stats, solve_eagerly: SolveEagerly) -> Solution:
        real_calls, solution = problem.field.count, self.solve.run(stats, solve_eagerly)
        self.counters.add(problem.field.count - real_calls, is_replay=False)
        return solution


def choose_backend(
    problem: Problem,
    driver: Driver[Any],
    carry: Carry,
    records: bool,
    targets: Targets,
    program: Program,
) -> Compiled | Native:
    """The native back end where it serves, and else Inductor."""
    by_inductor = partial(driver.compile, problem, carry, records, program)
    if problem.options.compile == "inductor":
        return by_inductor()
    try:
        return _native(problem, driver, targets, program.tensors.counters)
    except NotCompilable as reason:
        if problem.options.compile == "native":
            raise
        failure = str(reason) if isinstance(reason, BuildFailed) else None
    return by_inductor() if failure is None else _after_failed_build(failure, by_inductor)


def _native(problem: Problem, driver: Driver[Any], targets: Targets, counters: Counters) -> Native:
    if not _allow_native(driver, targets):
        raise NotCompilable("it has adjoint_params, max_num_steps or callback methods")
    with counters.paused():
        solve = NativeSolve(problem)
    field = problem.field
    if counters.slots or counters.tensors or field.traits.may_jump:
        field.admitted = None  # the short way neither counts nor looks for switches
    remember(field)
    return Native(solve, counters)


def _after_failed_build(failure: str, by_inductor: Callable[[], Compiled]) -> Compiled:
    """The user can mend the build, and so hears of it in one warning, whatever Inductor does."""
    try:
        compiled = by_inductor()
    except NotCompilable as reason:
        raise NotCompilable(f"{failure}. Nor does Inductor serve: {reason}") from None
    if failure not in _reported_failures:
        _reported_failures.add(failure)
        warn(f"func is solved by Inductor, and not in faster native code, because {failure}.")
    return compiled


def solve_if_admitted(
    problem: Problem,
    driver: Driver[Any],
    targets: Targets,
    stats: Stats,
    solve_eagerly: SolveEagerly,
) -> Solution | None:
    """The short way, for a field that has been solved natively before, and has not changed."""
    field, backend = problem.field, problem.options.compile
    if not backend or backend == "inductor" or not _allow_native(driver, targets):
        return None
    if (admitted := field.admitted or recall(field)) is None:
        return None
    try:
        field.admitted = admitted
        solve = NativeSolve(problem)
    except NotCompilable:
        field.admitted, field.watches_next_call = None, True
        remember(field)
        return None
    return solve.run(stats, solve_eagerly)


def _allow_native(driver: Driver[Any], targets: Targets) -> bool:
    return not driver.obstacle and type(targets) is Targets
