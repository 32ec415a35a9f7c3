"""`compile=True` in the forward pass: each attempt is one call of a compiled graph."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.graphs import Forward
from aca._compile.program import Program
from aca._compile.signature import Signature, record
from aca._compile.tape import backward_graphs
from aca._errors import warn
from aca._forward.integrate import Trajectory
from aca._problem.problem import Problem
from aca._replay.recorder import Recorder, Watcher
from aca.solvers.combine import State
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, Interval, Invoke, Step, Stepping, VectorField
from aca.solvers.tolerance import Tolerance, blend, default_norm

_WARNED: WeakSet[Any] = WeakSet()


class SignatureWatcher(Watcher):
    """Records the signature of the solve's first evaluation."""

    signature: Signature

    def watch(self, invoke: Invoke, t: Tensor, z: State) -> State:
        slope, self.signature = record(invoke, t, z)
        return slope


@dataclass(slots=True)
class _CompiledStep(Step):
    errors: Any = None


class CompiledSolve(Stepping):
    """Takes a solve's steps by a compiled graph. Stages that only outputs need stay eager."""

    def __init__(
        self, problem: Problem, method: RungeKutta, program: Program, checks_at_end: bool
    ) -> None:
        tolerance = problem.tolerance
        tolerances = (
            [x.contiguous() for x in (*tolerance.rtol, *tolerance.atol)] if tolerance else []
        )
        self._function = function = Forward(
            method,
            members=len(problem.z0),
            adaptive=tolerance is not None,
            own_norm=tolerance is not None and tolerance.norm is not default_norm,
            all_stages=problem.interpolates,
            tolerance_shapes=tuple(x.shape for x in tolerances),
        )
        slope = problem.z0 if function.reuses_stage else []
        self._graph = program.graph(
            function, lambda: [*(x.new_zeros(x.shape) for x in slope), *tolerances]
        )
        self._program, self._checks_at_end = program, checks_at_end
        self._constants = [*tolerances, *program.tensors.values]
        self._times, self._count = program.tensors.times, problem.field.add_evaluations
        self._reuses_stage, self._evaluations = function.reuses_stage, function.evaluations
        self._stages_end = function.members * (1 + function.returned_stages)
        self._end_stage = method.stage_count if function.all_stages else 1
        self.backward: Any = None
        """The graphs of the backward pass, if there will be one."""

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: None = None
    ) -> Step:
        members, end = self._function.members, self._stages_end
        self._count(self._evaluations)
        given = [x.contiguous() for x in (z + carry.slope if self._reuses_stage else z)]
        results = list(self._graph([self._times(interval), *given, *self._constants]))
        stages = [carry.slope] if self._reuses_stage else []
        stages += [results[i : i + members] for i in range(members, end, members)]
        return _CompiledStep(interval, z, results[:members], stages, None, results[end:])

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        errors, members = step.errors, self._function.members  # type: ignore[attr-defined]
        if not self._function.own_norm:
            return blend([size.item() for size in errors])
        return blend(
            [tolerance.norm(errors[i : i + members]) for i in range(0, len(errors), members)]
        )

    def next_carry(self, step: Step) -> Carry:
        """The carry is empty if the graph evaluates its own first stage."""
        return Carry(step.stages[self._end_stage]) if self._reuses_stage else Carry()

    def finish(self, trajectory: Trajectory) -> Trajectory:
        if self._checks_at_end:
            self._program.require_unchanged()
        return trajectory


def compile_or_warn(
    problem: Problem,
    recorder: Recorder,
    watcher: SignatureWatcher,
    differentiates: bool,
    has_hooks: bool,
) -> CompiledSolve | None:
    """Call this after the first evaluation. `has_hooks` says that user code runs between steps."""
    try:
        method = _compilable_method(problem, watcher.signature.obstacle or recorder.obstacle())
        program = Program(problem, recorder, watcher.signature)
        compiled = CompiledSolve(problem, method, program, has_hooks)
        if differentiates:
            compiled.backward = backward_graphs(problem, method, program, recorder.used())
    except NotCompilable as reason:
        _warn_once(problem.field.call.func, reason)
        return None
    recorder.stop_watching()  # a field without branches or side effects has nothing more to show
    return compiled


def _compilable_method(problem: Problem, obstacle: str | None) -> RungeKutta:
    if obstacle is not None:
        raise NotCompilable(obstacle)
    if problem.timeline.shift is not None:
        raise NotCompilable("the times of the solve require grad")
    if type(problem.stepper) is not RungeKutta:
        raise NotCompilable(f"{type(problem.stepper).__name__} methods have no compiled form")
    if problem.z0[0].is_meta:
        raise NotCompilable("the state is on the meta device")
    return problem.stepper


def _warn_once(func: Any, reason: NotCompilable) -> None:
    owner = getattr(func, "__self__", func)  # each look-up makes a new bound method
    with suppress(TypeError):  # not every callable can be hashed and weakly held
        if owner in _WARNED:
            return
        _WARNED.add(owner)
    warn(f"func runs eagerly in spite of compile=True, because {reason}.")
