"""The record of a forward pass, and taking its steps again.

The record has two parts. A `StepLog` has the times and other small facts of all accepted steps.
Their inputs are `Checkpoint`s, which a store holds. A `Tape` joins the two for one backward pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._adjoint.cotangents import ResultsAndCotangents
from aca._adjoint.readouts import ReadoutLog
from aca._errors import ReplayError
from aca._field.recorder import Precision
from aca._field.replayer import Cotangents, Replayer
from aca._field.side_effects import Snapshot
from aca._problem.problem import BatchedProblem
from aca._problem.timelines import ScalarTimeline
from aca._stepping.batched.step import Decisions, Summary
from aca._stepping.dense import Reading
from aca._stepping.events import EventFunction
from aca.solvers.algebra import State
from aca.solvers.order import Array
from aca.solvers.stepper import Step, Stepper, Stepping, VectorField


@dataclass(kw_only=True)
class StepLog:
    """Written by the forward pass, and only read afterwards. Step n starts at `times[n]`."""

    times: list[float]
    choices: dict[int, Any] = field(default_factory=dict)
    """`Step.choices`, for the steps that made any."""
    before_start: dict[int, Snapshot] = field(default_factory=dict)
    """The side effects before `Stepper.start`, if a replay skips the work that led up to it."""
    before_step: dict[int, Snapshot] = field(default_factory=dict)
    """The same before `Stepper.step`: after a rejected attempt, for example."""
    readouts: ReadoutLog | None = None

    @property
    def steps(self) -> int:
        return len(self.times) - 1


@dataclass(kw_only=True)
class ScalarLog(StepLog):
    timeline: ScalarTimeline
    stepper: Stepper
    errors: list[float] = field(default_factory=list)
    """Each step's error estimate, in units of the tolerance."""
    tables: int = 0
    """How many of the results are tables of outputs. They follow the last state."""
    before_reading: dict[int, tuple[int, Snapshot]] = field(default_factory=dict)
    """How many evaluations after `step` a callback changed the side effects, and to what."""

    @property
    def has_linear_outputs(self) -> bool:
        """Whether each output is a sum of its step's input and stages, with constant weights."""
        return self.timeline.shift is None and self.readouts is None

    def ends(self, n: int) -> tuple[float, float]:
        return self.times[n], self.times[n + 1]

    def hands_on(self, n: int) -> bool:
        """Whether another step follows step n with no jump between, and so may use its carry."""
        return n + 1 < self.steps and not self.timeline.jumps_at(self.times[n + 1])


class Entry(NamedTuple):
    """One batched step. Its arrays are on the host, and have an element per sample."""

    decisions: Decisions
    summary: Summary
    hits: list[np.ndarray] | None
    """The fields of `EventHits`, if some sample had an event."""
    h: np.ndarray
    """The length of each accepted step, and 0 for the other samples."""


@dataclass(kw_only=True)
class BatchedLog(StepLog):
    """Its `times` are those of the sample that is furthest behind."""

    problem: BatchedProblem
    entries: list[Entry] = field(default_factory=list)
    before_finish: dict[int, Snapshot] = field(default_factory=dict)
    """The side effects before the outputs and resets, which follow the search for events."""
    fallback: State = field(default_factory=list)
    """The state at which the samples that are not stepping are evaluated."""
    event: EventFunction | None = None
    lengths: list[int] = field(default_factory=list)
    """How many tensors each part of the `Results` has."""
    first_readouts: dict[int, int] = field(default_factory=dict)
    """For each step that has outputs, the number of its first call among the `readouts`."""


class Checkpoint(NamedTuple):
    """All that it takes to start a step again."""

    z: State
    carried: State
    """The stepper's `Carry.state`, which most methods leave empty."""
    effects: Snapshot
    """The field's side effects before the step's first evaluation."""

    @property
    def state(self) -> State:
        return self.z + self.carried


Checkpoints = dict[int, Checkpoint] | UserDict[int, Checkpoint]
"""By step number. The entry after the last step holds the result, to check the replay against."""


class StepInput(NamedTuple):
    """All that a pullback is told of step n."""

    n: int
    checkpoint: Checkpoint
    end: State
    """Where the step ended in the forward pass. The step's last pullback may empty this list."""
    slack: float
    """By what factor rounding may make the replay miss `end` further than usual."""


Rewinding = Iterator[tuple[int, Checkpoint, float]]
"""Each step's number, its checkpoint, and its `StepInput.slack`."""


class TapeInputs(NamedTuple):
    """The arguments with which one backward pass opens its tape."""

    cotangents: Cotangents
    """Of the solve's results."""
    checkpoints: Checkpoints
    rewind: Callable[[Tape], Rewinding]
    """The `rewind` of the store that the checkpoints come from."""
    replayer: Replayer
    start_needs_grad: Sequence[bool] = ()
    readings: list[Reading] = []  # noqa: RUF012 (it is never written into)
    """Where dense output was read."""
    show_progress: Callable[[float], None] | None = None

    def for_trial(self) -> TapeInputs:
        """Inputs for a pass that comes before the real one, and leaves it its checkpoints."""
        return self._replace(checkpoints=self.checkpoints.copy(), show_progress=None)


class Tape(ABC):
    """The recorded steps during one backward pass, which uses up `checkpoints`.

    The stores and the sweeps need no more than this, and so serve both forward loops.
    """

    last_cotangent: Cotangents
    """The cotangent of the last step's result."""
    stepper: Stepper
    field_tensors: dict[int, Tensor]
    """The field's tensors that get gradients, as replays use them, by their index in the totals."""

    def __init__(self, log: StepLog, inputs: TapeInputs) -> None:
        self.log = log
        self.steps = log.steps
        self.times = log.times
        self.checkpoints = inputs.checkpoints
        self.replayer = inputs.replayer
        self.start_needs_grad = inputs.start_needs_grad
        self._rewind = inputs.rewind
        self._show_progress = inputs.show_progress
        recording = self.replayer.recording
        self.check = Check(recording.precision, log.times)
        count = len(recording.field_tensors)
        self.field_tensors = {}
        for i in self.replayer.wanted:
            if i < count:  # a further one carries the gradients of the times
                self.field_tensors[i] = self.replayer.targets[i]

    @abstractmethod
    def lengths(self, n: int) -> Array:
        """The length of step n, for each sample."""

    @abstractmethod
    def take(
        self,
        field: VectorField,
        n: int,
        state: State,
        effects: Snapshot,
        stepper: Stepping | None = None,
    ) -> Step:
        """Take step n, with the field's side effects put back as the forward pass had them.

        `stepper` stands in for the tape's own.
        """

    def after(self, n: int, step: Step) -> Checkpoint:
        """The checkpoint of step n + 1. Call this straight after taking step n."""
        effects = self.log.before_start.get(n + 1) or self.replayer.effects.snapshot()
        return Checkpoint(step.z1, self._carried(n, step), effects)

    def _carried(self, n: int, step: Step) -> State:
        """The `Carry.state` that step n hands on."""
        return []

    def _resume(self, n: int) -> object:
        """Call this between `Stepper.start` and `Stepper.step`. It returns the step's choices."""
        if n in self.log.before_step:
            self.replayer.effects.restore(self.log.before_step[n])
        return self.log.choices.get(n)

    @abstractmethod
    def is_read(self, n: int) -> bool:
        """Whether step n may have any cotangent besides that of its result."""

    @abstractmethod
    def outputs_with_cotangents(
        self, field: VectorField, n: int, step: Step
    ) -> ResultsAndCotangents:
        """All that the user took from step n, with its graph, and the cotangent of each part."""

    def results(
        self, field: VectorField, n: int, step: Step, cotangent: Cotangents
    ) -> ResultsAndCotangents:
        """All that later steps and the user took from step n, and the cotangent of each part.

        `cotangent` is the one that the later steps give the step's result.
        """
        outputs, of_outputs = self.outputs_with_cotangents(field, n, step)
        return step.z1 + outputs, cotangent + of_outputs

    def rewind(self) -> Iterator[StepInput]:
        """The input of each step, from the last step to the first."""
        end = list(self.checkpoints[self.steps].z)
        for n, checkpoint, slack in self._rewind(self):
            yield StepInput(n, checkpoint, end, slack)
            end = list(checkpoint.z)
            if self._show_progress is not None:
                self._show_progress(self.times[n])

    def replay(
        self, field: VectorField, step_input: StepInput, state: State, stepper: Stepping | None
    ) -> Step:
        """Take the step again from `state`, and check that it ends where it did before."""
        n, checkpoint, end, slack = step_input
        step = self.take(field, n, state, checkpoint.effects, stepper)
        self.check.compare(n, step.z0, step.z1, end, slack)
        return step

    @torch.no_grad()
    def advance(self, checkpoint: Checkpoint, start: int, stop: int) -> Checkpoint:
        """The checkpoint of step `stop`, recomputed without a graph from that of step `start`."""
        field = self.replayer.values
        for n in range(start, stop):
            step = self.take(field, n, checkpoint.state, checkpoint.effects)
            checkpoint = self.after(n, step)
            del step  # or its stages would live through the next step
        return checkpoint

    def finish(self) -> None:
        """End the pass. This raises if a replayed step did not end where the recorded one did."""
        self.check.finish()


OpenTape = Callable[[TapeInputs], Tape]
"""Opens a solve's log for one backward pass."""


class Check:
    """Compares each replayed step's end with the recorded one, and raises if they are far apart.

    On the CPU a mismatch raises `ReplayError` at once. On an accelerator the outcomes stay on the
    device, and `finish` reads them with a single synchronisation.
    """

    def __init__(self, precision: Precision, step_times: Sequence[float]) -> None:
        self._precision = precision
        self._step_times = step_times
        self._failed_step: Tensor | None = None

    def compare(self, step: int, z0: State, replayed: State, recorded: State, slack: float) -> None:
        """Check one step. `slack` scales the allowance, for when `recorded` was recomputed too."""
        on_cpu = recorded[0].is_cpu
        if on_cpu and all(map(torch.equal, replayed, recorded)):
            return
        missed = self._misses(z0, replayed, recorded, slack)
        if not on_cpu:
            earlier = -1 if self._failed_step is None else self._failed_step
            self._failed_step = torch.where(missed, step, earlier)
        elif missed:
            raise self._error(step)

    def compare_digests(self, step: int, replayed: Tensor, recorded: Tensor) -> None:
        """Check the `digest` of some results of a step."""
        self.compare(step, [torch.zeros_like(recorded)], [replayed], [recorded], slack=1)

    def finish(self) -> None:
        verdict = self._failed_step
        step = -1 if verdict is None or verdict.is_meta else int(verdict)
        if step >= 0:
            raise self._error(step)

    @torch.no_grad()
    def _misses(self, z0: State, replayed: State, recorded: State, slack: float) -> Tensor:
        # NaN compares false, so it passes and reaches the gradient, as GradScaler expects.
        length = vector_norm(_distances(recorded, z0))
        sizes = torch.stack([vector_norm(member) for member in recorded])
        allowed = self._precision.allowance * length + 2 * self._precision.eps * sizes
        return (_distances(replayed, recorded) > slack * allowed).any()

    def _error(self, step: int) -> ReplayError:
        t0, t1 = self._step_times[step : step + 2]
        return ReplayError(
            f"Step {step}, from t={t0:.6g} to {t1:.6g}, gave another result when the backward pass "
            "replayed it, so the gradient would be wrong. Likely causes: a tensor was changed "
            "after the forward pass (call backward() before optimizer.step()); func draws Python's "
            "or NumPy's random numbers (use torch's); or its result depends on a counter, or on "
            "state in a large container (pass that in args); or cuDNN draws an RNN's dropout masks "
            "(put nn.Dropout between single-layer RNNs, or set torch.backends.cudnn.enabled = "
            'False). gradient="backprop" replays nothing.'
        )


def _distances(a: State, b: State) -> Tensor:
    return torch.stack([vector_norm(x - y) for x, y in zip(a, b, strict=True)])
