"""One step for every sample, by a stepper that knows nothing of samples, and the decisions on it.

With t = t0 + s·h, a step of z' = f(t, z) is the step from s = 0 to 1 of dz/ds = h·f. The stepper is
given that equation, and so its times are the same floats for all samples. A sample that sits the
step out has h = 0.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._problem.problem import BatchedProblem
from aca._stepping.dense import Interpolant
from aca._stepping.scalar import interpolant_stages
from aca.solvers.algebra import Scalar, State, select, spread
from aca.solvers.stepper import Carry, Interval, Step, Stepping, Transform, VectorField
from aca.solvers.transfer import upload

UNIT = Interval(0.0, 1.0, 0.0, 1.0)

Choose = Callable[[VectorField, Interval, State, Carry], object]
"""Stands in for `Stepping.choose`. A tape also uses it to act between `start` and `step`."""


@dataclass
class BatchedInterpolant(Interpolant):
    slope: State
    """f(t0, z0). A step of length zero has no other trace of it."""


class UnitStep:
    """The step from the signed times `t0` to `t1`. It is also the field h·f, in unit time.

    `active` marks the samples that are stepping; None means all. The others are evaluated at
    `fallback`, a state where the field is finite. Their own state might give NaN, or an infinite
    derivative, and a zero cotangent times that would put NaN into the gradients that the samples
    share. Unless the field's derivative is known to be finite at `fallback` too, each stage of such
    a sample is cut off from the one before.
    """

    step: Step
    carry: Carry
    """In unit time."""

    def __init__(
        self,
        problem: BatchedProblem,
        field: VectorField,
        t0: Tensor,
        t1: Tensor,
        z: State,
        active: Tensor | None,
        fallback: State,
        is_fallback_smooth: bool = False,
    ) -> None:
        self._stepper = problem.stepper
        self._field = field
        self._z = z
        self._fallback = fallback
        self._guarded = None if is_fallback_smooth else active
        """If given, each stage of the samples outside this mask is evaluated at `fallback`."""
        timeline = problem.timeline
        t0 = problem.step_start(t0)
        if active is not None:
            t0 = torch.where(active, t0, timeline.start)
            t1 = torch.where(active, t1, timeline.start)
        self.interval = timeline.interval(t0, t1)
        self.input = z if active is None else select(active, z, fallback)
        self.h = torch.as_tensor(self.interval.h, device=t0.device)
        self._lengths = [spread(self.h.to(x.dtype.to_real()), x) for x in z]

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """h·f at the fraction `t` of the step."""
        if self._guarded is not None and torch.is_grad_enabled():
            z = select(self._guarded, z, self._fallback)
        if t == 1:
            time = self.interval.last
        else:
            time = torch.add(self.interval.start, self.h, alpha=float(t))
        if not t:
            time = self.interval.first
        found = self._field(time, z, transform)
        if transform is None:
            return self._scaled(found)
        return [x * spread(self.h.to(x.dtype.to_real()), x) for x in found]

    def take(
        self, choose: Choose, carry: Carry | None = None, stepper: Stepping | None = None
    ) -> UnitStep:
        """Take the step, which sets `self.step`, and return `self`.

        `carry` is the result of `Stepper.start`, if the caller has it already. `stepper` stands in
        for the problem's own.
        """
        interval = self.interval
        z = self.input
        if stepper is None:
            stepper = self._stepper
        if carry is None:
            carry = stepper.start(self._field, interval.first, z)
        self._slope = carry.slope
        linearization = None
        if carry.linearization is not None:
            linearization = self._stepper.in_unit_time(self._field, interval, z, carry)
        choices = choose(self._field, interval, z, carry)
        self.carry = Carry(self._scaled(carry.slope), linearization=linearization)
        self.step = stepper.step(self, UNIT, z, self.carry, choices)
        return self

    def again(self, z: State) -> tuple[UnitStep, Step]:
        """The same step, from another tensor for its input."""
        unit = copy(self)
        unit.input = z
        unit.take(choose=lambda *_: self.step.choices)
        return unit, unit.step

    def interpolant(self, moved: Tensor | None, reads: Tensor | None) -> BatchedInterpolant:
        """The interpolant of the samples that `moved`; None means all. The rest stay as they are.

        `reads` marks the samples that are read inside their steps; None means that none is.
        """
        z1 = self.step.z1 if moved is None else select(moved, self.step.z1, self._z)
        stages = []
        if reads is not None:
            self._guarded = reads  # a stage that comes on demand does not concern the others
            stages = interpolant_stages(self._stepper, self, self.step)
        weights = self._stepper.extension.weights
        return BatchedInterpolant(self._z, z1, stages, weights, self._slope)

    def interpolant_for(self, decisions: Decisions, summary: Summary) -> BatchedInterpolant:
        """The interpolant, without the work that the `summary` shows no sample to need."""
        if not summary.any_active:  # leave the field out of the graph altogether
            weights = self._stepper.extension.weights
            return BatchedInterpolant(self._z, self._z, [], weights, self._slope)
        moved = None if summary.all_active else decisions.active
        reads = decisions.reads if summary.reads else None
        return self.interpolant(moved, reads)

    def _scaled(self, slope: State) -> State:
        return [part * h for part, h in zip(slope, self._lengths, strict=True)]


# The decisions about each sample's step. They are constants to the step's derivative.


class Decisions(NamedTuple):
    """Each entry has one element per sample: a tensor on the device, or an array on the host."""

    accepted: Any
    """Whether the sample's step is accepted."""
    active: Any
    """Whether that step depends on the field. One of length zero need not."""
    end: Any
    """The signed time at which the step ends."""
    stop: Any
    """The row of the stop that `end` is, or `NO_STOP`."""
    first_output: Any
    last_output: Any
    """The step holds the outputs from the first up to, but not including, this one."""
    reads: Any
    """Whether anything is read from the step's interpolant."""
    jump: Any
    """The index that `on_jump` is called with at the step's end, or -1."""
    restarts: Any
    """Whether the field jumps at the step's end, so that any constraints must be solved again."""


HOST_DTYPES = Decisions(
    accepted=bool,
    active=bool,
    end=np.float64,
    stop=np.int32,
    first_output=np.int32,
    last_output=np.int32,
    reads=bool,
    jump=np.int32,
    restarts=bool,
)


class DecisionsOnDevice:
    """`Decisions` from the host, as tensors. A replay reads few, so each is made on demand."""

    def __init__(self, decisions: Decisions, like: Tensor) -> None:
        self._decisions = decisions
        self._like = like

    def __getattr__(self, name: str) -> Tensor:
        tensor = to_device(getattr(self._decisions, name), self._like)
        vars(self)[name] = tensor  # cached, so that the next access does not come here
        return tensor


class EventHits(NamedTuple):
    """The events of a step in which some sample has one."""

    fires: Tensor
    theta: Tensor
    """The last fraction of the step before the zero."""
    past: Tensor
    """The first fraction at or past it."""
    fired: Tensor
    """Which components have crossed there, along a last axis."""
    rate: Tensor
    """The derivative of their `deciding_value` by θ. It is inf if the time gets no gradient."""
    number: Tensor
    """How many events the sample has had before."""
    resets: Tensor
    """Whether `on_event` is applied. Otherwise the event ends the sample's solve."""
    is_switch: Tensor
    """Whether it is a switch of the field, and no event of the user's."""

    @property
    def ends_solve(self) -> Tensor:
        return self.fires & ~self.resets

    @property
    def is_tied(self) -> Tensor:
        return self.resets & (self.fired.sum(-1) > 1)


class Summary(NamedTuple):
    """The facts about a step by which Python skips the work that no sample needs."""

    width: int
    """The most outputs that any sample's step holds."""
    pairs: np.ndarray | None
    """Two rows: the number of each output, and its sample. None if samples cannot be listed."""
    reads: bool
    any_active: bool
    all_active: bool
    any_zero_length: bool
    jumps: list[int]
    """The indices in `Decisions.jump`, each once."""
    restarts: bool

    @classmethod
    def of(cls, decisions: Decisions, t: np.ndarray, lists_samples: bool) -> Summary:
        """`decisions` is on the host, and so is `t`, the times at which its steps begin."""
        counts = decisions.last_output - decisions.first_output
        width = int(counts.max())
        pairs = None
        if width and lists_samples:
            samples = np.repeat(np.arange(len(counts)), counts)
            # From an output's place in this list to its row in its sample's table.
            offsets = decisions.last_output - counts.cumsum()
            rows = np.arange(len(samples)) + offsets[samples]
            pairs = np.stack([rows, samples]).astype(np.int32)
        active_count = int(np.count_nonzero(decisions.active))
        jumps = decisions.jump[decisions.jump >= 0]
        return cls(
            width=width,
            pairs=pairs,
            reads=any_set(decisions.reads),
            any_active=active_count > 0,
            all_active=active_count == len(decisions.active),
            any_zero_length=any_set(decisions.accepted & (decisions.end == t)),
            jumps=sorted(set(jumps.tolist())),
            restarts=any_set(decisions.restarts),
        )


def any_set(array: np.ndarray) -> bool:
    """`array.any()`, several times faster on the short arrays that every step has."""
    return bool(np.count_nonzero(array))


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    """An array whose first axis has an element per sample, as a tensor to go with the clock.

    `like` is one of the clock's times. If that is 0-d, the result has no axis for the samples.
    """
    tensor = torch.from_numpy(array if like.dim() else array[0, ...])
    kind = array.dtype.kind
    if kind == "i":
        tensor = tensor.long()
    if like.is_cpu:
        return tensor
    dtype = like.dtype if kind == "f" else tensor.dtype
    return upload(tensor, dtype, like.device)
