"""The route of `odeint`: backpropagation through the forward pass's own graph, with a check.

The steps are recorded as in the default route. They are taken again only to judge the gradient, and
to mend it if a step does not resolve it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from aca._adjoint.backward import BackwardPass, Sweeper, Targets, is_higher_order
from aca._adjoint.cotangents import any_batched
from aca._adjoint.drivers import Driver, ForwardPass
from aca._adjoint.kept import KeepingRecorder, KeptEvaluations
from aca._adjoint.plain_autograd import with_kept_count
from aca._adjoint.refine.estimators import (
    Estimator,
    EstimatorFactory,
    NullRuleEstimator,
    worth_watching,
)
from aca._adjoint.refine.forward import limiting_steps
from aca._adjoint.refine.refiner import Refinement, Refiner, Rejected
from aca._adjoint.route import Parts, make_first_call, needs_gradient
from aca._adjoint.stores import StoreAll
from aca._adjoint.sweep import Pullback
from aca._adjoint.tape import Checkpoints, TapeInputs
from aca._errors import ReplayError, SolveError
from aca._field.field import OtherFunction, without_graph
from aca._field.reach import Captured, tensors_in
from aca._field.recorder import Mark, Recording, claim_field, uncached_casts
from aca._field.replayer import Cotangents, fresh_leaves, left_as_they_are
from aca._field.side_effects import WATCHED_CALLS, foreign_generators
from aca._field.trial import leaving_no_trace
from aca._field.watchers import FunctionWatcher
from aca._problem.problem import Problem, ScalarProblem
from aca._solution import Solution
from aca._torch.autograd import (
    hooks_muted,
    is_sharded_by_fsdp,
    next_node_number,
    saved_tensor_hooks_active,
)
from aca._torch.graphs import CustomNode, edge_of, may_lead_to, safe_to_walk, survey
from aca._torch.messages import is_out_of_memory_error
from aca._torch.transforms import untraced
from aca.solvers.algebra import Scalar, State
from aca.solvers.control import StepLimits
from aca.solvers.stepper import Stepper, Transform

_HISTORY_PER_STEP = 200  # nodes; the inner pass walks all that lie behind its inputs
_SHALLOW = 1000  # nodes; so many in a row can be freed without the help of `safe_to_walk`


def solve_by_checked_graph(problem: Problem, driver: Driver, parts: Parts) -> Solution:
    with claim_field(problem.field) as captured:
        recorder = GraphRecorder(problem, captured)
        # An inner pass must not set off the hooks of the user's z0.
        problem = replace(problem, z0=[x.view_as(x) for x in problem.z0])
        problem, carry = make_first_call(problem, driver, parts, recorder)
        problem = limiting_steps(problem, recorder.may_not_replay)
        if not (recorder.is_replayable and needs_gradient(problem, recorder, parts.targets)):
            return with_kept_count(driver.run(problem, carry).solution())

        # The forward pass keeps its graph. The checkpoints are tensors of that graph.
        with StoreAll(parts.stats) as store, recorder.active():
            forward = driver.record(problem, carry, recorder, store)
        if not forward.log.steps:
            return forward.solution()
        recording = forward.finish_recording(recorder)

        sweeper = Sweeper.of(problem, forward, recording, is_stagewise=False)
        graph = _own_graph(problem, forward.results, recording, recorder, sweeper.refinement)
        check = GraphCheck(recording, store, sweeper, forward.sweep_wrappers, parts.stats, graph)
        return with_kept_count(check.attach(forward, parts.targets))


@dataclass(frozen=True)
class GraphCheck(BackwardPass):
    """The backward pass of results that have a graph of their own.

    A replay that leaves no trace checks the steps. If it refines one, its gradients are returned.
    Otherwise the gradients are those of the forward pass's graph, which is differentiated in one of
    two ways:

    - Here, in an *inner pass*, if `graph` is given. That pass measures each step as it goes, and so
      the replay has to take again only the steps that are in doubt.
    - By the caller's own backward pass. For that, the results with their graphs are the Function's
      last inputs, and are handed their cotangents.
    """

    sweep: Sweeper
    graph: OwnGraph | None

    def attach(self, forward: ForwardPass, targets: Targets) -> Solution:
        values = [result.detach() for result in forward.results]
        graphs = forward.results if self.graph is None else []
        return forward.assemble(self.join(values, forward.start, targets, graphs))

    @untraced
    def gradients(
        self, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
    ) -> Cotangents:
        if self.graph is None:
            return self._through_callers_pass(checkpoints, needs_grad, cotangents)
        unrefined, measured = self.graph.pull(checkpoints, needs_grad, cotangents)
        if measured is not None and self._passes_as_measured(measured, steps=max(checkpoints)):
            return unrefined
        refined = self._refined(measured, checkpoints, needs_grad, cotangents)
        return unrefined if refined is None else refined

    def _passes_as_measured(self, measured: Measured, steps: int) -> bool:
        """Whether no step is in doubt. Merely setting up a replay would slow a short solve.

        This lacks the tape, and so excuses no step for its outputs, as `_Checker` may.
        """
        assert self.sweep.refinement is not None
        if self.sweep_wrappers or len(measured.estimators) < steps:
            return False
        errors = self.sweep.refinement.error_control(self.recording, steps)
        for n in reversed(range(steps)):
            found = measured.estimators[n].estimate(has_outputs=False)
            if not errors.error(found, is_whole=True) <= 1:
                return False
            errors.accept(found)
        self.stats.refined = 0
        self.stats.nfe_backward = 0
        return True

    def _through_callers_pass(
        self, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
    ) -> Cotangents:
        refined = self._refined(None, checkpoints, needs_grad, cotangents)
        if refined is None:
            of_other_inputs: Cotangents = [None] * (len(needs_grad) - len(cotangents))
            return of_other_inputs + cotangents
        # The graph is still run. A hook in it would be given None, which it does not expect.
        return refined + [x if x is None else torch.zeros_like(x) for x in cotangents]

    def _refined(
        self,
        measured: Measured | None,
        checkpoints: Checkpoints,
        needs_grad: Sequence[bool],
        cotangents: Cotangents,
    ) -> Cotangents | None:
        """The gradients of a replay, if that refines a step."""
        sweep = partial(self._sweep_unless_passed, measured)
        with leaving_no_trace(self.recording):
            try:
                gradients = self._replay(sweep, checkpoints, needs_grad, cotangents)
            except SolveError:
                raise
            except Exception as error:  # func may fail in any way when it is called again
                if isinstance(error, RuntimeError) and is_out_of_memory_error(error):
                    raise
                if not self.recording.shares_graphs:  # for which the steps have been limited
                    _refuse_unbounded_steps(self.stats.step_times, error)
                return None
        return gradients if self.stats.refined else None

    def _sweep_unless_passed(
        self, measured: Measured | None, inputs: TapeInputs
    ) -> Cotangents | None:
        sweeper = self.sweep
        if measured is not None:
            assert sweeper.refinement is not None
            checker = _Checker(sweeper.refinement, sweeper.open_tape(inputs.for_trial()))
            if checker.passes_all(measured, sweeper.pullback):
                return None
        if not is_higher_order(inputs.cotangents):
            return sweeper(inputs)
        splits = sweeper.find_splits(inputs)
        return sweeper.sweep_higher_order(inputs, splits) if splits else None


class _Checker(Refiner):
    def passes_all(self, measured: Measured, pullback: Pullback) -> bool:
        """Whether no step needs refining. Only those in doubt are taken again."""
        tape = self._tape
        totals = tape.replayer.totals
        with self._reporting():
            for step_input in tape.rewind():
                n = step_input.n
                if (estimator := measured.estimators.get(n)) is not None:
                    found, error = self._estimate_error(
                        estimator, tape.is_read(n), recheck=None, is_whole=True
                    )
                    if error <= 1:
                        self._errors.accept(found)
                        continue
                cotangent = measured.cotangents[n + 1]
                verdict = self._pull_whole(pullback, step_input, cotangent, totals.ignoring())
                if isinstance(verdict, Rejected):
                    return False
        tape.finish()
        return True


def _refuse_unbounded_steps(times: list[float], cause: Exception) -> None:
    """Steps that keep growing as fast as they may have no error estimate behind them."""
    lengths = np.abs(np.diff(times))
    span = abs(times[-1] - times[0])
    grew = lengths[1:] > 0.99 * StepLimits.most_growth * lengths[:-1]
    if (grew[:-1] & grew[1:] & (lengths[2:] > span / 100)).any():
        raise ReplayError(
            "The state is at rest, so its steps may be far too long for the gradient, and func "
            "could not be called again to check them; see the error above. Pass a max_step that "
            'is short for every mode, with gradient="backprop".'
        ) from cause


# The field of the forward pass.


class EvaluationNodes(NamedTuple):
    """An evaluation's place in the graph of a whole solve. It holds no tensor."""

    inputs: list[Node | None]
    """For each member, the node of an alias, or None if the member requires no grad."""
    own: list[Node]
    """The nodes that the evaluation has made."""


class GraphRecorder(KeepingRecorder[EvaluationNodes]):
    """Evaluates just as backpropagation would, and so takes any field. It only looks on."""

    def __init__(self, problem: Problem, captured: Captured) -> None:
        super().__init__(problem.field, captured, problem.z0, problem.given_learned_times())
        self.is_replayable = True
        self._used = self.probe.used
        self.probe.caches.exist = captured.has_hidden_caches  # nothing here looks for stashes
        self._watched_calls = 0
        self._stashes_values = False
        self._first_generators = foreign_generators()
        self._draws_elsewhere = False
        self._first_node = next_node_number()
        # The evaluations are listed for as long as the graph could be differentiated on its own.
        is_listed = isinstance(problem, ScalarProblem)
        self.kept = KeptEvaluations(lambda n: sys.maxsize) if is_listed else None
        self.markers: State = []
        """Leaves in place of the members of z0 that require no grad, in the first evaluation.
        Without them its stage would show no cotangent, and only a replay could check its step."""

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if not self.serial:
            self.first_mark = Mark(0, self.effects.snapshot(field_ran=False))
            self._mark = self.first_mark
        self.serial += 1
        is_early = type(transform) is not OtherFunction and self._watched_calls < WATCHED_CALLS
        # An older graph may hold all the earlier steps, and is not to be walked at every call.
        is_watched = bool(self._used.unseen) or self.kept is not None
        if not is_early and (self._used.uses_hidden_graph or not is_watched):
            return self._field(t, z, transform)

        # The aliases mark where the evaluation's own graph begins.
        first_node = next_node_number()
        if self.serial == 1 and self.kept is not None and transform is None:
            z = self._marked(z)
        inputs = [x.view_as(x) for x in z]
        aliases = [x.grad_fn for x in inputs]
        time = t.view_as(t) if isinstance(t, Tensor) else t
        handler = partial(self.effects.run_watched, is_first_call=True)
        with FunctionWatcher(handler, sees_compiled=False) if is_early else nullcontext():
            slope = self._field(time, inputs, transform)
        nodes = self._find_tensors(slope, [*inputs, time], first_node, is_early)
        if self.serial == 1 and self.markers and not self._is_learned(z, t):
            slope = without_graph(slope)
        if is_early:
            if self.captured.uses_up_values():
                self.is_replayable = False
            self._watched_calls += 1
            if self._watched_calls == WATCHED_CALLS:
                self._draws_elsewhere = foreign_generators() != self._first_generators
            self.effects.buffers.after_first_call()
            self._scan()
        is_deep = first_node - self._first_node > _SHALLOW
        slope = safe_to_walk(slope) if is_deep else [x.view_as(x) for x in slope]
        if self.kept is not None:
            nodes += [x.grad_fn for x in slope if x.grad_fn is not None]
            self.kept.add(self.serial, EvaluationNodes(aliases, nodes))
        return slope

    def _marked(self, z: State) -> State:
        if not (self.expects_gradients or any(x.requires_grad for x in z)):
            return z
        marked = [x if x.requires_grad else fresh_leaves([x])[0] for x in z]
        self.markers = [new for new, old in zip(marked, z, strict=True) if new is not old]
        return marked

    def _is_learned(self, marked: State, t: Scalar) -> bool:
        """Whether the first slope would have a graph without the markers."""
        has_inputs = len(self.markers) < len(marked) or (isinstance(t, Tensor) and t.requires_grad)
        return has_inputs or bool(self._used.all()) or self._used.uses_hidden_graph

    def may_not_replay(self) -> bool:
        """Whether the calls so far show that a replay may fail, where that is no error."""
        return self._used.uses_hidden_graph or not self.is_replayable

    @contextmanager
    def active(self) -> Iterator[None]:
        # Autocast's cached copy of a weight would also sum its gradient in half precision.
        with self._dropping_graphs_on_error(), uncached_casts():
            yield

    def finish(self) -> Recording:
        self._scan()
        calls_share_values = (
            self._stashes_values
            or bool(self.effects.buffers.with_graphs())
            or self.probe.shares_graphs
        )
        self.effects.close({})
        if self.kept is not None:
            self.kept.finish(is_usable=not calls_share_values)
        tensors = self.used()
        versions: list[int | None] = [None] * len(tensors)  # `Check` sees any change that matters
        return replace(
            self._recording(tensors, versions, late=None),
            # The caller's graph outlives every replay, and holds values as a stash would.
            stashes_values=True,
            needs_retaining=True,
            stages_share_graphs=calls_share_values,
            written_leaves=[],
            allows_stand_ins=self.kept is None or not self.kept.steps,
            draws_elsewhere=self._draws_elsewhere,
        )

    def _find_tensors(
        self, slope: State, inputs: list[Scalar], first_node: int, is_early: bool
    ) -> list[Node]:
        """Note the tensors that an evaluation has used, and return the nodes that it has made."""
        own = {edge_of(x): x for x in inputs if isinstance(x, Tensor) and x.grad_fn is not None}
        found = survey(slope, {**self._used.non_leaves, **own}, first_node)
        if is_early or self._used.unseen:
            self.precision.read_graph(found)
        if found.meets_older_graph:
            self._used.uses_hidden_graph = True
        if is_sharded_by_fsdp(found.tensors, found.nodes):
            self.is_replayable = False
        given = set(map(id, inputs))
        # Later calls may make any number of leaves for their own use.
        known = (x for x in found.tensors if is_early or id(x) in self._used.unseen)
        self._used.add([x for x in known if id(x) not in given])
        # A custom Function may do anything in its backward, as reentrant checkpointing does.
        has_custom_node = any(isinstance(node, CustomNode) for node in found.nodes)
        is_plain = not (found.meets_older_graph or has_custom_node)
        if not (is_plain and all(id(x) in given or self._used.has(x) for x in found.tensors)):
            self.kept = None
        return found.nodes

    def _scan(self) -> None:
        """Look for stashed values. One that has a graph is computed again by a replay."""
        bindings = self.effects.bindings
        for change in bindings.scan():
            if any(x.requires_grad for x in tensors_in(change.new)):
                bindings.treat_as_scratch(change.slot)
                self._stashes_values = True
        if bindings.logs:
            self._stashes_values = True


# Measuring the steps while the forward pass's own graph is pulled back.
#
# That graph is differentiated in one inner pass, with hooks at each stage. The caller's backward
# pass gets the gradients only once the steps have passed, since it could not take a wrong one back.


def _own_graph(
    problem: Problem,
    results: State,
    recording: Recording,
    recorder: GraphRecorder,
    refinement: Refinement | None,
) -> OwnGraph | None:
    """None if only a replay of every step can check the gradient."""
    stepper = problem.stepper
    evaluations = recorder.kept
    if refinement is None or refinement.control.consensus or stepper.null_rules is None:
        return None
    if evaluations is None or not evaluations.steps:
        return None
    if stepper.carried_states or saved_tensor_hooks_active():
        return None
    # An inner pass must stop at its inputs, and not run on from one to another.
    inputs = [x for x in [*problem.z0, *recording.tensors] if x.requires_grad]
    if may_lead_to(inputs, inputs, _HISTORY_PER_STEP * evaluations.steps):
        return None
    # Edges hold the graph, but not the values, which the caller may write into.
    edges = [get_gradient_edge(x) if x.requires_grad else None for x in results]
    return OwnGraph(
        edges, problem.z0, recorder.markers, recording, evaluations, stepper, refinement.estimators
    )


class Measured(NamedTuple):
    """The measurements of an inner pass, by step number."""

    estimators: dict[int, Estimator]
    """For the steps all of whose stages were seen."""
    cotangents: dict[int, Cotangents]
    """Of each step's input."""


@dataclass(frozen=True)
class OwnGraph:
    """The graph of a solve that begins at z0 and the field's known tensors, and nowhere else."""

    results: list[GradientEdge | None]
    z0: State
    markers: State
    recording: Recording
    evaluations: KeptEvaluations[EvaluationNodes]
    stepper: Stepper
    estimators: EstimatorFactory

    def pull(
        self, checkpoints: Checkpoints, is_wanted: Sequence[bool], cotangents: Cotangents
    ) -> tuple[Cotangents, Measured | None]:
        """The gradients of z0 and of the field's tensors, as backpropagation gives them."""
        tensors = [*self.z0, *self.recording.tensors]
        members = len(self.z0)
        create_graph = torch.is_grad_enabled()
        wanted = [i for i, x in enumerate(tensors) if is_wanted[i] and x.requires_grad]
        pairs = zip(self.results, cotangents, strict=True)
        given = [(edge, x) for edge, x in pairs if edge is not None and x is not None]
        gradients: Cotangents = [None] * len(tensors)
        measured = None
        if not (given and wanted):
            return gradients, None
        with ExitStack() as scope:
            # One thread runs the nodes strictly from the last to the first.
            scope.enter_context(torch.autograd.set_multithreading_enabled(False))
            scope.enter_context(hooks_muted(self.recording.tensors))
            scope.enter_context(left_as_they_are(self.recording, self.recording.tensors))
            if not (create_graph or any_batched(cotangents)):
                own = range(members, members + len(self.recording.field_tensors))
                field_tensors = {i - members: tensors[i] for i in wanted if i in own}
                measured = self._watch(checkpoints, field_tensors, scope)
            edges, of_results = zip(*given, strict=True)
            inputs = [*(tensors[i] for i in wanted), *self.markers]
            found = torch.autograd.grad(
                edges,
                inputs,
                of_results,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
        for i, gradient in zip(wanted, found, strict=False):
            gradients[i] = gradient
        return gradients, measured

    def _watch(
        self, checkpoints: Checkpoints, tensors: dict[int, Tensor], scope: ExitStack
    ) -> Measured:
        """Put hooks on the graph, until `scope` ends. The result is complete only then."""
        steps = max(checkpoints)
        watched = self.estimators.watched(worth_watching(tensors, self.recording, steps))
        measured = Measured(estimators={}, cotangents={})
        open_steps: list[tuple[int, NullRuleEstimator]] = []

        def measure_after(n: int) -> None:
            """The pass has left the steps after n, so their stages' cotangents can go."""
            while open_steps and open_steps[-1][0] > n:
                step, estimator = open_steps.pop()
                # A member that requires no grad has no cotangent. That after the step stands in.
                both = zip(measured.cotangents[step], measured.cotangents[step + 1], strict=True)
                cotangent = [after if before is None else before for before, after in both]
                estimator.measure(checkpoints[step].z, cotangent)
                measured.estimators[step] = estimator

        def note(n: int, member: int, cotangent: Tensor | None) -> None:
            measured.cotangents[n][member] = cotangent
            measure_after(n)

        def remove_hooks() -> None:
            for handle in handles:
                handle.remove()

        handles: list[RemovableHandle] = []
        scope.callback(measure_after, -1)
        scope.callback(remove_hooks)
        for n in range(steps + 1):
            z = checkpoints[n].z
            stages = self.evaluations.of_step(n)
            measured.cotangents[n] = [None] * len(z)
            for member, x in enumerate(z):
                if x.requires_grad:
                    handles.append(x.register_hook(partial(note, n, member)))
            # A stage whose input requires no grad shows no cotangent.
            seen = [x for x in stages if x is not None]
            grad_flags = {tuple(node is not None for node in x.inputs) for x in seen}
            if len(seen) == len(stages) and len(grad_flags) == 1 and any(grad_flags.pop()):
                estimator = NullRuleEstimator(self.stepper, batch_dims=0, watched=watched)
                estimator.skips_unused = True
                for stage in seen:
                    handles += estimator.watch_stage(stage.inputs)
                    handles += estimator.watch_shares(stage.own)
                open_steps.append((n, estimator))
        return measured
