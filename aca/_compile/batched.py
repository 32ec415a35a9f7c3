"""`compile=True` for the turn loop: an attempt, controller included, is one call of a graph.

So is the pullback of a turn's steps. What follows the steps stays eager, which lets events and
resets be any code.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._adjoint.batched_tape import TurnTape
from aca._adjoint.batched_writer import TurnLog
from aca._adjoint.cotangents import add
from aca._adjoint.sweep import Measuring
from aca._adjoint.tape import StepInput
from aca._backward import Replay
from aca._compile.batched_graphs import TurnFunctions
from aca._compile.cache import Graph, NotCompilable
from aca._compile.graphs import take
from aca._compile.program import Program
from aca._compile.tensors import Tensors, Totals, dense, zero_totals
from aca._problem.problem import TurnProblem
from aca._problem.state import flatten
from aca._replay.effects import Snapshot
from aca._replay.replayer import Cotangents, fresh_leaves
from aca._stepping.batched.attempt import Attempt, Attempter, Listener, Steps
from aca._stepping.batched.clock import Clock, Verdict, blank_clock
from aca._stepping.batched.decisions import Move, Summary
from aca._stepping.batched.finish import Turn
from aca._stepping.batched.step import TurnCurve
from aca.solvers.combine import State
from aca.solvers.sample_control import Pace, Proposal
from aca.solvers.samples import select
from aca.solvers.stepper import Carry, Stepping, VectorField


@dataclass(frozen=True)
class TurnGraphs:
    """The graphs of one solve, and the tensors to call them with."""

    tensors: Tensors
    constants: list[Tensor]
    wanted: tuple[int, ...]
    stages: int
    attempt: Graph
    pull: Graph | None
    step: Graph | None
    """For a backward pass that needs the values of a step."""


def compile_turns(
    problem: TurnProblem, carry: Carry, differentiates: bool, program: Program
) -> CompiledTurns:
    if problem.stepper.has_many_stages:
        raise NotCompilable("method='rkc' has no compiled form with resets")
    if problem.tolerance is not None and problem.options.norm is not None:
        raise NotCompilable("the compiled controller cannot call a norm of your own")
    functions, clock = TurnFunctions(problem, program.wanted()), blank_clock(problem)
    named = functions.constants()
    hides_time = carry.linearization is not None and not carry.linearization.time_derivative.numel()
    constants, key = list(named.values()), functions.key(named, hides_time)

    def graph(name: str, first: list[Tensor], states: int, last: Any = list) -> Graph:
        def examples() -> list[Tensor]:
            members = (x for _ in range(states) for x in program.example_state())
            return [*(x.clone() for x in constants + first), *members, *last()]

        wanted = functions.wanted if name == "pull" else ()
        return program.graph(getattr(functions, name), examples, (name, wanted, key))

    attempt, pull, step = graph("attempt", flatten(clock), 2), None, None
    if differentiates:
        span = [clock.t, clock.t, clock.running, clock.running]
        pull = graph(
            "pull",
            span,
            3 + functions.stages,
            lambda: zero_totals(functions.wanted, program.tensors),
        )
        options = problem.options
        if (
            problem.field.call.others
            or problem.times_have_grad
            or options.dense_output
            or options.checkpoints
        ):
            step = graph("step", span, 2)
        program.tensors.remember()
    graphs = TurnGraphs(
        program.tensors, constants, functions.wanted, functions.stages, attempt, pull, step
    )
    return CompiledTurns(graphs, program)


class CompiledTurns(NamedTuple):
    graphs: TurnGraphs
    program: Program
    """For the forward pass alone, since it holds the recorder and z0."""

    def replay(self, log: TurnLog) -> Replay:
        return Replay(partial(CompiledTurnTape, self.graphs, log), CompiledTurnTape.pull_turn)


class CompiledAttempter(Attempter):
    def __init__(
        self,
        problem: TurnProblem,
        field: VectorField,
        listener: Listener,
        graphs: TurnGraphs,
        program: Program,
    ) -> None:
        super().__init__(problem, field, listener, None)
        self._graphs, self._program, self._run = graphs, program, graphs.attempt.bind()

    def attempt(self, clock: Clock, state: State, rest: State) -> tuple[Attempt, Steps]:
        graphs, z = self._graphs, state[:-1]
        self._listener.before_start()
        self.starts += 1
        given = [x.contiguous() for x in (*clock[:-1], *clock.pace, *z, *rest)]
        results = iter(self._run([*graphs.constants, *given, *graphs.tensors.values]))
        self._listener.after_step()
        # Only now, so that the tape logs tensor counters for the resets. A replay adds nothing.
        graphs.tensors.count(graphs.attempt.evaluations)
        proposal = Proposal(*take(results, 2))
        verdict = Verdict._make([*take(results, 3), Pace(*take(results, 3))])
        move = Move(*take(results, len(Move._fields)))
        attempt = Attempt(proposal, verdict, move, Clock.from_flat(results), next(results))
        return attempt, _CompiledSteps(_curve(self._problem, graphs, z, list(results)), move.live)

    def after_resets(self) -> None:
        self._program.require_unchanged()


@dataclass(frozen=True)
class _CompiledSteps:
    taken: TurnCurve
    moved: Tensor

    def curve(self, moved: Tensor | None, reads: Tensor | None) -> TurnCurve:
        return self.taken

    def curve_for(self, move: Move, summary: Summary) -> TurnCurve:
        if move.live is not self.moved:  # the search for events may have made a sample fail
            self.taken.z1 = select(move.live, self.taken.z1, self.taken.z0)
        return self.taken


class CompiledTurnTape(TurnTape):
    """A tape that recomputes and differentiates its steps by compiled graphs."""

    def __init__(self, graphs: TurnGraphs, *parts: Any) -> None:
        super().__init__(*parts)
        assert graphs.pull is not None
        self._graphs = graphs
        self._totals = Totals(graphs.pull, graphs.tensors, graphs.wanted, self.replayer)
        self.field_tensors = self._totals.field_tensors

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Turn:
        self.replayer.effects.restore(effects)
        return self.finish_turn(field, n, state[-1], self._step(n, state))

    def pull_turn(
        self, step_input: StepInput, cotangent: Cotangents, gauge: Measuring | None
    ) -> Cotangents:
        """A `Pullback`: first through what follows the steps, and then by one call through them."""
        n, (*z, t), graphs = step_input.n, step_input.checkpoint.z, self._graphs
        problem = self.problem
        if self.is_plain(n):
            of_input, of_curve = self.pull_plain(n, t, cotangent)
            of_curve += [None] * (len(z) * (1 + graphs.stages) - len(of_curve))
        else:
            of_input, of_curve = self._pull_finish(step_input, cotangent)
        inputs = self._inputs(n, step_input.checkpoint.z) + dense(of_curve, z * (1 + graphs.stages))
        results = self._totals.run(inputs, len(z))
        if gauge:
            gauge.norms = results[-1]
        if not problem.times_have_grad:
            return add(of_input, [*results[: len(z)]])
        if problem.schedule.shift is not None:
            move = self.decisions(n)[0]
            with torch.enable_grad():
                end = problem.schedule.with_grad(move.end, move.stop)
            self.replayer.pull([end], [results[len(z) + 1]], [], n)
        return add(of_input, [*results[: len(z) + 1]])

    def finish(self) -> None:
        self._totals.finish()
        super().finish()

    def _pull_finish(
        self, step_input: StepInput, cotangent: Cotangents
    ) -> tuple[Cotangents, Cotangents]:
        """The cotangents of the turn's input, and of its curve's end and stages."""
        n, (state, _, effects), end, slack = step_input
        curve, replayer = self._step(n, state), self.replayer
        *curve.z0, t = state = fresh_leaves(state)
        curve.z1, *curve.stages = map(fresh_leaves, [curve.z1, *curve.stages])
        replayer.effects.restore(effects)
        with torch.enable_grad():
            turn = self.finish_turn(replayer, n, t, curve)
            results, weights = self.results(replayer, n, turn, cotangent)
        self.check.compare(n, turn.z0, turn.z1, end, slack)
        pulled = replayer.pull(results, weights, [*state, *curve.z1, *chain(*curve.stages)], n)
        return pulled[: len(state)], pulled[len(state) :]

    def _step(self, n: int, state: State) -> TurnCurve:
        graphs = self._graphs
        assert graphs.step is not None
        graphs.tensors.count(graphs.step.evaluations, is_replay=True)
        results = graphs.step.run(self._inputs(n, state) + self._totals.values)
        return _curve(self.problem, graphs, state[:-1], list(results))

    def _inputs(self, n: int, state: State) -> list[Tensor]:
        move, (*z, t) = self.decisions(n)[0], state
        given = [t, move.end, move.live, move.reads, *z, *self.log.rest]
        return [*self._graphs.constants, *(x.contiguous() for x in given)]


def _curve(problem: TurnProblem, graphs: TurnGraphs, z: State, flat: list[Tensor]) -> TurnCurve:
    z1, *stages = (flat[i * len(z) : (i + 1) * len(z)] for i in range(1 + graphs.stages))
    slope = flat[(1 + graphs.stages) * len(z) :]
    return TurnCurve(z, z1, stages, problem.stepper.interpolant.weights, slope)
