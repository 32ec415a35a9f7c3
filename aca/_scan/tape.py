"""Recording a scan's steps, and taking them again."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.backward import BackwardPass, Sweeper, Targets
from aca._adjoint.budget import slots_for_one_call
from aca._adjoint.cotangents import ResultsAndCotangents, any_given, rows_of
from aca._adjoint.footprint import Footprint
from aca._adjoint.readouts import digest
from aca._adjoint.stores import Store, StoreAll, StoreSome
from aca._adjoint.sweep import whole_step
from aca._adjoint.sweep_wrappers import with_progress
from aca._adjoint.tape import Checkpoint, Checkpoints, StepLog, Tape, TapeInputs
from aca._errors import ReplayError
from aca._field.field import without_graph
from aca._field.reach import Captured
from aca._field.recorder import Inspector, Recorder, claim_field
from aca._field.replayer import Cotangents, fresh_leaves
from aca._field.side_effects import Snapshot
from aca._options import Options
from aca._scan.step import StepField
from aca._stats import Stats
from aca._stepping.batched.step import UNIT
from aca.solvers.algebra import Scalar, State
from aca.solvers.order import Array
from aca.solvers.stepper import Step, Stepping, Transform, VectorField

Loop = Callable[[Callable[[int, State], State], State | None], State]
"""Runs all steps by a function of (n, z), or the later ones given the first step's results."""


def scan_by_checkpoints(step: StepField, options: Options, stats: Stats, loop: Loop) -> State:
    """The last state and the tables of ys, joined to the caller's graph."""
    with claim_field(step) as captured, _in_the_words_of_scan():
        footprint = None if options.memory_budget is None else Footprint(None)
        step.is_recorded = True
        recorder = _StepRecorder(step, captured, footprint)
        with recorder.active():
            first = recorder(0.0, [*step.z0, *_learned(step, step.learned, 0)])
        has_inputs = step.learned or any(x.requires_grad for x in step.z0)
        if not (has_inputs or recorder.expects_gradients):
            step.is_recorded = False
            # If a tensor that requires grad turns up after all, plain autograd will see it.
            return loop(lambda n, z: step.evaluate(float(n), z), first)

        if footprint is not None:
            stats.checkpoints = slots_for_one_call(
                options, [*step.z0, *step.call.discrete.members], footprint, recorder
            )
        store: Store = StoreAll(stats)
        if stats.checkpoints is not None:
            store = StoreSome(stats, stats.checkpoints, step.steps)
        log = _ScanLog(times=list(map(float, range(step.steps + 1))), step=step)
        members = len(step.z0)
        waiting = [first]
        del first

        def record(n: int, z: State) -> State:
            effects = recorder.first_mark.snapshot if waiting else recorder.mark().snapshot
            assert effects is not None
            store.add(n, Checkpoint(list(map(_compact, z)) if n else z, [], effects))
            inputs = [*z, *_learned(step, step.learned, n)]
            results = waiting.pop() if waiting else recorder(float(n), inputs)
            log.sources.append(step.sources)
            if len(results) > members:
                log.digests.append(digest(results[members:], z))
            return results

        with store, recorder.active():
            results = loop(record, None)
            store.finish(step.steps, list(map(_compact, results[:members])))
            results[:members] = [x.clone() for x in results[:members]]  # the caller may write
        recording = recorder.finish().with_given(step.learned)
        sweeper = Sweeper(partial(_ScanTape, log), whole_step, refinement=None)
        wrappers = [partial(with_progress, log.times)] if options.progress else []
        backward = _BackwardPass(recording, store, sweeper, wrappers, stats)
        return backward.join(results, step.z0, Targets())


def _compact(x: Tensor) -> Tensor:
    """A slice would keep all of a larger tensor alive."""
    return x.clone() if x.untyped_storage().nbytes() > x.nbytes else x


def _learned(step: StepField, tensors: Sequence[Tensor], n: int) -> State:
    """Of these `tensors`, which stand for `step.learned`, those in the x of step n."""
    return [tensors[i] for i in step.learned_in(n)]


class _StepRecorder(Recorder):
    """Unlike a field, a step may do something else each time. So every call has a graph, and is
    followed by a look at all that it can rebind."""

    def __init__(self, step: StepField, captured: Captured, footprint: Footprint | None) -> None:
        inputs = [*step.z0, *_learned(step, step.learned, 0)]
        super().__init__(
            step, captured, inputs, learned_times=set(), inspector=footprint or Inspector()
        )
        self.effects.bindings.replays_everything = True

    def _later_call(self, t: Scalar, inputs: State, transform: Transform | None) -> State:
        if self.probe.is_needed:
            return super()._later_call(t, inputs, transform)
        results, _ = self.probe.evaluate_and_keep(self._field, t, inputs)
        return without_graph(results)


@dataclass(kw_only=True)
class _ScanLog(StepLog):
    step: StepField
    sources: list[int] = field(default_factory=list)
    """`StepField.sources` for each step."""
    digests: list[Tensor] = field(default_factory=list)
    """Of each step's y, if there is one."""


class _ScanTape(Tape):
    """A `Step` has the tensors of its y as its one stage."""

    log: _ScanLog

    def __init__(self, log: _ScanLog, inputs: TapeInputs) -> None:
        super().__init__(log, inputs)
        members = len(self.checkpoints[self.steps].z)
        self.last_cotangent = inputs.cotangents[:members]
        self._of_ys = inputs.cotangents[members:]
        self._learned = self.replayer.targets[len(self.replayer.recording.field_tensors) :]

    def lengths(self, n: int) -> Array:
        return np.ones(1)

    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Step:
        self.replayer.effects.restore(effects)
        inputs = [*state, *_learned(self.log.step, self._learned, n)]
        if torch.is_grad_enabled():
            results = field(float(n), inputs)
        else:
            with torch.enable_grad():  # as in the forward pass, since a step may call autograd
                results = without_graph(self.replayer(float(n), fresh_leaves(inputs)))
        self._require_same_sources(n)
        return Step(UNIT, state, results[: len(state)], stages=[results[len(state) :]])

    def _require_same_sources(self, n: int) -> None:
        """A step that detaches at other times than before would still give the same values."""
        # A cache is a source only once it is filled.
        has_cache = self.replayer.recording.shares_graphs
        if self.log.step.sources != self.log.sources[n] and not has_cache:
            raise ReplayError(
                f"Step {n} depended on other tensors when the backward pass replayed it, so the "
                "gradient would be wrong. It probably decides what to detach by Python's random "
                "numbers, an iterator or a long list. Decide that before the scan."
            )

    def is_read(self, n: int) -> bool:
        return any_given(self._of_ys)

    def outputs_with_cotangents(
        self, field: VectorField, n: int, step: Step
    ) -> ResultsAndCotangents:
        if not self.is_read(n):
            return [], []
        (y,) = step.stages
        self.check.compare_digests(n, digest(y, step.z0), self.log.digests[n])
        return y, rows_of(self._of_ys, n)


class _BackwardPass(BackwardPass):
    def gradients(
        self, checkpoints: Checkpoints, needs_grad: Sequence[bool], cotangents: Cotangents
    ) -> Cotangents:
        with _in_the_words_of_scan():
            return super().gradients(checkpoints, needs_grad, cotangents)


_WORDS = {
    r"\bfunc\b": "step",
    r" or (from )?a reset|, from t=\S+ to \S+,": "",
    r"the step at t=": "step ",
    r"[Pp]ass (it|that) in args": "hold it in a variable or a module",
    r'pass gradient="backprop"': "write a plain loop",
    r'gradient="backprop"': "A plain loop",
}


@contextmanager
def _in_the_words_of_scan() -> Iterator[None]:
    """The recorder's and the replayer's errors speak of a solve, and of options that it has."""
    try:
        yield
    except ReplayError as error:
        for theirs, ours in _WORDS.items():
            error.args = (re.sub(theirs, ours, str(error)),)
        raise
