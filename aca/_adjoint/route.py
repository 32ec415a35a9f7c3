"""The default route: the Adaptive Checkpoint Adjoint.

The forward pass builds no graph, and stores the time and the input of each step. The backward pass
that is attached to its results rebuilds one step's graph at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from aca._adjoint.backward import BackwardPass, Targets
from aca._adjoint.budget import Budget
from aca._adjoint.drivers import Driver
from aca._adjoint.plan import MemoryPlan, Stagewise
from aca._field.reach import Captured
from aca._field.recorder import Inspector, Recorder, claim_field
from aca._problem.defaults import fit_to_field
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.scalar import Observer
from aca.solvers.algebra import State
from aca.solvers.stepper import Carry

FirstCallCheck = Callable[[Problem, State, bool], None]
"""Is given the problem, its first slope, and whether it will be differentiated. It may raise."""


@dataclass(frozen=True)
class Parts:
    """What every route is given, besides the problem and the driver of its loop."""

    stats: Stats
    targets: Targets
    observers: Sequence[Observer]
    first_call_checks: Sequence[FirstCallCheck] = ()

    def with_check(self, check: FirstCallCheck) -> Parts:
        return replace(self, first_call_checks=[*self.first_call_checks, check])

    def fit_and_check(self, problem: Problem, slope: State, differentiates: bool) -> Problem:
        """Fit the problem's defaults to the field's first call, and check that call."""
        problem = fit_to_field(problem, slope)
        for check in self.first_call_checks:
            check(problem, slope, differentiates)
        return problem


def solve_by_checkpoints(problem: Problem, driver: Driver, parts: Parts) -> Solution:
    with claim_field(problem.field) as captured:
        plan = choose_plan(problem, captured, parts.stats)
        problem, carry = make_first_call(problem, driver, parts, plan.recorder)
        return continue_by_checkpoints(problem, driver, parts, plan, carry)


def continue_by_checkpoints(
    problem: Problem, driver: Driver, parts: Parts, plan: MemoryPlan, carry: Carry
) -> Solution:
    """Take the steps that follow the field's first call, which gave `carry`."""
    recorder = plan.recorder
    if not needs_gradient(problem, recorder, parts.targets):
        # If a tensor that requires grad turns up after all, plain autograd will see it.
        return driver.run(problem, carry).solution()

    # The forward pass, without a graph. The driver offers each step's input to the store.
    with plan.open_store(problem) as store, recorder.active():
        forward = driver.record(problem, carry, recorder, store)
        plan.close_store(problem, forward.log)
    if not forward.log.steps:  # no sample of a batch had anywhere to go
        return forward.solution()
    recording = forward.finish_recording(recorder)

    # The backward pass. Autograd runs it when the results get their cotangents.
    sweep = plan.make_sweep(problem, forward, recording)
    return BackwardPass.of(forward, recording, sweep).attach(forward, parts.targets)


def choose_plan(
    problem: Problem, captured: Captured, stats: Stats, inspector: Inspector | None = None
) -> MemoryPlan:
    """The plan, and its recorder. The `inspector` is shown the field's first call."""
    if problem.options.memory_budget is not None:
        return Budget(problem, captured, stats, inspector)
    if problem.gradient == "stagewise":
        return Stagewise(problem, captured, stats)
    learned_times = problem.given_learned_times()
    recorder = Recorder(problem.field, captured, problem.z0, learned_times, inspector)
    return MemoryPlan(recorder, stats)


def make_first_call(
    problem: Problem, driver: Driver, parts: Parts, recorder: Recorder
) -> tuple[Problem, Carry]:
    """Evaluate the field at the start. Returns the fitted problem, and the first step's carry."""
    is_grad_enabled = torch.is_grad_enabled()
    with recorder.active():
        carry = driver.start(problem, recorder)
        differentiates = is_grad_enabled and needs_gradient(problem, recorder, parts.targets)
        return parts.fit_and_check(problem, carry.slope, differentiates), carry


def needs_gradient(problem: Problem, recorder: Recorder, targets: Targets) -> bool:
    """Whether the field's tensors, the times or the start require grad."""
    if recorder.expects_gradients or problem.timeline.shift is not None:
        return True
    return any(tensor.requires_grad for tensor in [*problem.z0, *targets.required])
