"""Running the scalar loop, with or without a tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aca._adjoint.refine.substeps import ScalarSubsteps, idle_leapfrog_steps
from aca._adjoint.scalar_tape import ScalarTape
from aca._adjoint.stores import Store
from aca._adjoint.writer import MarkBeforeHooks, ScalarWriter
from aca._compile.inductor.program import Program
from aca._compile.inductor.scalar import compile_steps
from aca._errors import Interrupted
from aca._field.recorder import Recorder
from aca._plan.driver import Compiled, Driver, LoopRecord, Outcome
from aca._problem.problem import ScalarProblem
from aca._solution import Solution
from aca._stats import Stats
from aca._stepping.dense import Readings
from aca._stepping.scalar import Callback, Observer, ScalarLoop, Trajectory, assemble, integrate
from aca._stepping.scalar_events import Event
from aca.solvers.algebra import State
from aca.solvers.stepper import Carry, VectorField


class ScalarDriver(Driver[ScalarProblem]):
    def __init__(self, problem: ScalarProblem, observers: Sequence[Observer], stats: Stats) -> None:
        options, field, self._stats = problem.options, problem.field, stats
        self._observers = list(observers)
        if observers:
            self.obstacle = "max_num_steps and func's callback methods need steps without resets"
        if options.callback is not None:
            self._observers.append(Callback(options.callback, field.layout))
        self.event = None if options.event is None else Event(options, field, problem.ends_on_zero)
        self._has_hooks = bool(self._observers) or self.event is not None
        """Whether other code of the user's runs between the field's evaluations."""

    def start(self, problem: ScalarProblem, field: VectorField) -> Carry:
        for observer in self._observers:
            observer.before_solve(problem)
        return problem.stepper.start(field, problem.timeline.first_time(), problem.z0)

    def compile(
        self, problem: ScalarProblem, carry: Carry, differentiates: bool, program: Program
    ) -> Compiled:
        return compile_steps(problem, differentiates, program)

    def run(self, problem: ScalarProblem, carry: Carry, compiled: Any) -> Outcome:
        stepper = compiled or problem.stepper
        loop = ScalarLoop(problem, problem.field, stepper, carry, self._observers)
        return self._integrate(loop, compiled)

    def record(
        self, problem: ScalarProblem, carry: Carry, compiled: Any, recorder: Recorder, store: Store
    ) -> Outcome:
        writer = ScalarWriter(problem, compiled or problem.stepper, recorder, store)
        if self._has_hooks:
            observers = [writer, MarkBeforeHooks(recorder), *self._observers]
            loop = ScalarLoop(problem, recorder, writer, carry, observers, writer.read)
        else:
            loop = ScalarLoop(problem, recorder, writer, carry, [writer])
        results, solution, _ = self._integrate(loop, compiled)
        if problem.timeline.outputs is None:  # the caller may write into it, and the tape needs it
            results[: len(problem.z0)] = [member.clone() for member in writer.result]
        always_refined = (
            idle_leapfrog_steps(problem, writer.log) if problem.gradient_control else ()
        )
        recorded = LoopRecord(
            writer.log, problem.z0, writer.result, ScalarTape, ScalarSubsteps, always_refined
        )
        return Outcome(results, solution, recorded)

    def _integrate(self, loop: ScalarLoop, compiled: Compiled | None) -> Outcome:
        problem, members = loop.problem, len(loop.problem.z0)
        try:
            values, interpolants, knots, crossing = integrate(loop, self.event, self._stats)
        except Interrupted as cause:
            cause.h = abs(loop.h)
            raise
        if compiled and self._has_hooks:
            compiled.program.require_unchanged()

        def solution(results: State, readings: Readings | None) -> Solution:
            trajectory = Trajectory(results[:members], results[members:], knots, crossing)
            return assemble(problem, trajectory, self.event, self._stats, readings)

        return Outcome(values + interpolants, solution)
