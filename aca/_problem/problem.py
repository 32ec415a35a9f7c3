"""`Problem`: a call, checked and flattened, in one form for each of the two loops."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from aca._errors import Interrupted, StepLimitError
from aca._field.field import Field
from aca._field.state import Layout, flatten
from aca._options import Gradient, Options
from aca._problem.distributed import Consensus, SharedNorm
from aca._problem.span import Extent, Knots
from aca._problem.timelines import (
    BatchedTimeline,
    ScalarTimeline,
    build_batched_timeline,
    build_scalar_timeline,
)
from aca._problem.tolerances import RTOL
from aca._torch.transforms import derivative_levels, grad_mode, transforms_active
from aca.solvers.algebra import Number, Scalar, State, as_float, combine, maximum, minimum, where
from aca.solvers.control import (
    AdaptiveController,
    Controller,
    GridController,
    InputGuard,
    RoughSteps,
    StepLimits,
    initial_step,
)
from aca.solvers.order import Array
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Step, Stepper, VectorField
from aca.solvers.tolerance import Tolerance

FINE_ROUNDING = 0.01  # a rounding of time below this, or below this share of a step, is harmless
_LOOSE_RTOL = 1e-5
BLURRED_RTOL = 1e-3  # from here up, the gradient's budget is larger than the terms of most jumps
_BRIEF_SOLVE = 1000  # evaluations; a shorter solve runs into its limit, and shows how far it got
_MOST_STEPS = 999_000_000  # whatever `neval_max` is: `stats.step_times` alone would fill 32 GB

Retake = Callable[[State], tuple[VectorField, Step]]
"""Takes an attempt again from another tensor for z0. Returns the stepper's field, and the step."""
DerivativeError = Callable[[VectorField, Step, Number, Retake], Number]
"""From (field, step, h, retake) to the error of the step's derivatives, in units of their limit."""


class Chord(NamedTuple):
    """The straight line between the two ends of a step. Its times are those that the field sees."""

    t0: Scalar
    z0: State
    t1: Scalar
    z1: State
    first_slope: Sequence[Tensor] = ()
    """The slope that the step began with, if an earlier step has evaluated it."""


class Located(NamedTuple):
    """What a search for signals and switches in time has left on a problem."""

    plain_timeline: ScalarTimeline | BatchedTimeline
    """That of the problem before it was given their stops."""
    switch_times: Array | None
    """Those of the switches in time alone, with a column for each sample, and NaN for padding."""


StepChooser = Callable[[], bool]
"""Is called after each step that is not rough, and says whether to examine it all the same."""


class StepExaminer(Protocol):
    """Looks along a step for what would cost a derivative a term. It lies in `_switches`."""

    def refuse_jump(
        self, problem: Problem, chord: Chord, *, is_rough: bool, is_recorded: bool
    ) -> None:
        """For a step of the forward pass. `is_recorded` says that a tape records it."""

    def step_chooser(self, problem: Problem) -> StepChooser | None:
        """For one solve. None if only its rough steps are to be examined."""

    def find_kink(self, problem: Problem, chord: Chord) -> str | None:
        """Why the step must not be differentiated twice, if it must not."""


@dataclass(frozen=True)
class Problem(ABC):
    """What to solve, and by which method. How to run it is not said here."""

    field: Field
    z0: State
    stepper: Stepper
    tolerance: Tolerance | None
    """None where the steps are fixed."""
    limits: StepLimits
    gradient: Gradient
    gradient_control: GradientControl | None
    """None where the steps are fixed, or the user has turned it off."""
    options: Options
    rtol: float
    """The relative tolerance as one number."""
    timeline: ScalarTimeline | BatchedTimeline
    _: KW_ONLY
    has_default_rtol: bool = False
    small_state: float | None = None
    """If `atol` is given but is a default, the size of the start below which it shrinks."""
    input_guard: InputGuard | None = None
    """Only where the field may have an input that the steps could miss."""
    is_fitted: bool = False
    """Whether `fit_to_field` has settled the defaults."""
    knots: tuple[Knots, ...] = ()
    located: Located | None = None
    has_pure_resets: Callable[[Problem], bool] | None = None
    """Tells whether `on_jump` changes nothing but the state, where it may be tried for that."""
    constraints: Any = None
    """The `Constraints` of a singular mass. That class lies in `_stepping`, a higher layer."""
    settles: bool = False
    """Whether an end at infinity stands for the steady state."""
    derivative_error: DerivativeError | None = None
    """Only where no backward pass can refine a step."""
    examiner: StepExaminer | None = None
    """Only with adaptive steps, and unless the user has turned switches off."""

    @property
    def aimed_rtol(self) -> float:
        """The `rtol` that sets the gradient's budget. All defaults aim at the same accuracy."""
        return max(self.rtol, RTOL) if self.has_default_rtol else self.rtol

    @property
    def is_tight(self) -> bool:
        """At a looser tolerance the user has asked for few calls, and gets fewer safeguards."""
        return self.rtol < _LOOSE_RTOL

    @property
    def asks_for_accuracy(self) -> bool:
        """A loose tolerance that the user has given is their own choice, and is never tightened."""
        return self.has_default_rtol or self.is_tight

    def error_with_derivatives(
        self, error: Number, h: Number, field: VectorField, step: Step, retake: Retake
    ) -> Number:
        """The larger of an attempt's error and that of its derivatives, if those are controlled."""
        if self.derivative_error is None:
            return error
        if isinstance(error, float) and not error <= 1:  # the attempt is rejected anyway
            return error
        accepted_h = where(error <= 1, h, 0.0)
        return maximum(error, self.derivative_error(field, step, accepted_h, retake))

    @property
    def examines_steps(self) -> bool:
        return self.examiner is not None and self.rtol < BLURRED_RTOL

    def rough_steps(self) -> RoughSteps | None:
        """For one solve, if its steps are to be examined."""
        return RoughSteps(self.stepper.error_order or 1) if self.examines_steps else None

    def examines_every_step(self) -> bool:
        """A weak jump need not disturb the error control, and nor need a kink."""
        if not self.examines_steps or self.gradient_control is None:
            return False
        return derivative_levels() > 1 or self.any_rank(self.field.traits.may_hide_jump)

    def step_chooser(self, is_recorded: bool) -> StepChooser | None:
        """`is_recorded` says that a tape records the steps."""
        if self.examiner is None:
            return None
        may_differentiate = is_recorded or torch.is_grad_enabled() or transforms_active()
        return self.examiner.step_chooser(self) if may_differentiate else None

    def guarded_first_step(self, h: Number) -> Number:
        if self.input_guard is None:
            return h
        return minimum(h, self.input_guard.longest_step(False, self.span()))

    @property
    def samples_interpolants(self) -> bool:
        return self.input_guard is not None and self.input_guard.samples_in_motion > 0

    def least_among_ranks(self, count: int) -> int:
        """For a count that decides how often the field is called, on which ranks must agree."""
        group = self.options.process_group
        if self.tolerance is not None and isinstance(self.tolerance.norm, SharedNorm):
            return -int(self.tolerance.norm.largest(-count))
        if group is not None:
            return -int(Consensus(group, self.field.layout.device).largest([-count])[0])
        if self.field.sharding is not None:
            return self.field.sharding.least(count)
        return count

    @abstractmethod
    def span(self) -> Number:
        """The length of the solve: a float, or a tensor with an entry per sample."""

    def finite_span(self) -> Tensor:
        """`span` as a tensor on the state's device, with 1 in place of infinity."""
        span = self.span()
        if isinstance(span, Tensor):
            return torch.where(span.isfinite(), span, 1.0)
        return self.field.time(span if math.isfinite(span) else 1.0)

    def any_rank(self, answer: bool) -> bool:
        """For a question that decides whether the field is called, on which ranks must agree."""
        return bool(-self.least_among_ranks(-int(answer)))

    @property
    def output_count(self) -> int:
        return 0 if self.timeline.outputs is None else len(self.timeline.outputs)

    @property
    def has_switches(self) -> bool:
        return False

    @property
    def is_empty_batch(self) -> bool:
        return bool(self.options.per_sample) and not len(self.z0[0])

    @property
    def steps_have_grad(self) -> bool:
        """Whether a step may begin or end at a time that requires grad."""
        if self.timeline.shift is None:
            return False
        if transforms_active():  # whose inputs need not say that they are differentiated
            return True
        options = self.options
        end = options.t_eval if options.t1 is None else options.t1
        times = [options.t0, end, options.h, options.grid, options.step_t, options.jump_t]
        return torch.is_grad_enabled() and _any_requires_grad(times)

    @property
    def needs_slivers(self) -> bool:
        """Whether a step at a learned time must have next to no length. See `slivers`."""
        return self.tolerance is not None and self.field.traits.hides_time

    @property
    def time_rounding(self) -> float:
        """The rounding of the field's time, if a start nearer to 0 would make it much finer."""
        start = self.timeline.extent.start
        end = self.timeline.extent.end
        if math.isinf(end) or abs(start) > 10 * abs(end - start):
            return abs(start) * torch.finfo(self.field.layout.time_dtype).eps
        return 0.0

    @property
    def has_coarse_time(self) -> bool:
        return self.time_rounding > FINE_ROUNDING

    @property
    def drops_checkpoints(self) -> bool:
        """Whether the backward pass may have to recompute a step's input."""
        return self.options.checkpoints is not None or self.options.memory_budget is not None

    def given_learned_times(self) -> set[str | None]:
        """Which functions get a `t` that has a gradient, at their first call. None is for func."""
        options = self.options
        if self.timeline.shift is None and options.on_event is None:
            return set()
        if not torch.is_grad_enabled():
            return set()
        learned: set[str | None] = {"on_event"}
        first_of_grid = flatten(options.grid)[:1]
        if _any_requires_grad([options.t0, first_of_grid]) or self.has_switches:
            learned.add(None)
        if _any_requires_grad(options.jump_t):
            learned.add("on_jump")
        return learned

    @property
    @abstractmethod
    def interpolates(self) -> bool:
        """Whether anything may be read from between the ends of a step."""

    @property
    @abstractmethod
    def scales_stages(self) -> bool:
        """Whether a replayed step holds each stage a second time, times a tensor h."""

    @property
    @abstractmethod
    def copied_outputs(self) -> int:
        """How many outputs the backward pass may compute again, or hold in another dtype."""

    @abstractmethod
    def count_steps(self) -> int | None:
        """The number of steps, if it is known before they are taken."""

    @property
    def extent(self) -> Extent:
        return self.timeline.extent

    def refuse_too_many_steps(self, located_knots: int = 0) -> None:
        """Raise now if even the longest steps allowed would run into the step limit.

        `located_knots` counts the samples of a signal that are found as switches, and are no stops.
        """
        start, end, spacing, stops = self.timeline.extent
        options = self.options
        if options.event is not None or start == end or math.isinf(end):
            return
        stops = max(stops, located_knots)
        h = self.limits.max_step if self.tolerance else spacing
        longest = h + 8 * math.ulp(max(abs(start), abs(end)))
        steps = max(stops, abs(end / longest - start / longest) - 1)
        evaluations_per_step = 1
        if isinstance(self.stepper, RungeKutta):
            evaluations_per_step = self.stepper.stage_count - self.stepper.carried_states
        evaluations = steps * evaluations_per_step
        # A callback may end the solve early, by raising.
        if evaluations > max(self.field.limit, _BRIEF_SOLVE) and options.callback is None:
            reason = self.field.over_limit().reason
            advice = "Take longer steps, or raise neval_max."
        elif steps > _MOST_STEPS:
            reason = "it needs more memory than a solve may take"
            advice = "Take longer steps."
        else:
            return
        source = "the step size" if spacing < math.inf else "max_step"
        if steps == stops and (self.knots or located_knots):
            source = "the samples of a Signal"
            advice = "Give it fewer samples, use a fixed-step method, or raise neval_max."
        elif steps == stops:
            source = "the given step times"
        cause = Interrupted(
            StepLimitError, f"{reason}, for about {steps + 1:.2g} steps set by {source}", advice
        )
        cause.h = min(h, abs(end - start) / stops)
        raise cause


@dataclass(frozen=True)
class ScalarProblem(Problem):
    """A problem for the scalar loop, whose times are floats."""

    timeline: ScalarTimeline
    ends_on_zero: bool = False
    """Whether an event that is exactly zero somewhere ends the solve there, not just before."""

    def span(self) -> float:
        return abs(self.timeline.end - self.timeline.start)

    @property
    def interpolates(self) -> bool:
        timeline = self.timeline
        between = any(output.value not in timeline.sources for output in timeline.outputs or ())
        return between or self.options.dense_output or self.options.event is not None

    @property
    def scales_stages(self) -> bool:
        return self.timeline.shift is not None

    @property
    def copied_outputs(self) -> int:
        copies = self.timeline.shift is not None or self.field.layout.is_promoted
        return self.output_count if copies else 0

    def count_steps(self) -> int | None:
        if self.tolerance is not None or self.options.event is not None:
            return None
        most = min(int(self.options.neval_max), _MOST_STEPS)
        return sum(1 for _ in islice(self.timeline.fixed_steps(), most))

    def controller(self, field: VectorField, slope: State) -> Controller:
        """A controller for one solve. Guessing the first step costs one evaluation of `field`."""
        timeline = self.timeline
        order = self.stepper.error_order
        if self.tolerance is None or order is None:
            return GridController(timeline.fixed_steps())
        if self.options.h is not None:
            h = abs(as_float(self.options.h))
        else:
            t0 = as_float(timeline.first_time())
            room = timeline.stops[0] - timeline.start

            def slope_after(h: float) -> State:
                """The slope after an Euler step of this size."""
                h = timeline.direction * h
                return field(t0 + h, combine(self.z0, h, ((0, 1.0),), [slope]))

            h = initial_step(slope_after, abs(room), self.z0, slope, self.tolerance, order)
        return AdaptiveController(self.guarded_first_step(h), order, timeline.stops, self.limits)


@dataclass(frozen=True)
class BatchedProblem(Problem):
    """A problem for the batched loop, whose times are tensors."""

    timeline: BatchedTimeline
    switch_margins: int = 0
    """How many of the event's components, the last ones, are the margins of switches."""

    def span(self) -> Tensor:
        return self.timeline.end - self.timeline.start

    @property
    def has_switches(self) -> bool:
        return self.switch_margins > 0

    @property
    def times_have_grad(self) -> bool:
        """Whether a step may start at a differentiable time."""
        return self.timeline.shift is not None or self.options.on_event is not None

    def step_start(self, t: Tensor) -> Tensor:
        """The samples' time for a step, without the graph that an ended sample's event gave it."""
        if self.times_have_grad or not t.requires_grad:
            return t
        return t.detach()

    @property
    def interpolates(self) -> bool:
        options = self.options
        has_outputs = options.t_eval is not None or options.dense_output
        return has_outputs or options.event is not None or self.samples_interpolants

    @property
    def scales_stages(self) -> bool:
        return True

    @property
    def copied_outputs(self) -> int:
        return self.output_count

    def count_steps(self) -> None:
        return None


@dataclass(frozen=True)
class GradientControl:
    """How closely the backward pass of an adaptive solve watches the gradient's error."""

    step_limit: float | None
    """The relative error that a step may add, if the user has set it."""
    neval_max: int
    consensus: Consensus | None

    def agree(self, *values: float) -> list[float]:
        """The largest of each value among the ranks, if there are several. NaN counts as inf."""
        local = [math.inf if math.isnan(value) else value for value in values]
        return self.consensus.largest(local) if self.consensus else local

    def together(self) -> AbstractContextManager[None]:
        return self.consensus.failing_together() if self.consensus else nullcontext()


def build_gradient_control(options: Options, layout: Layout) -> GradientControl | None:
    """None if the user has asked for the gradient of the steps as they are."""
    step_limit = None if options.gradient_rtol is None else float(options.gradient_rtol)
    if step_limit == math.inf or options.gradient == "backprop":
        return None
    group = options.process_group
    consensus = None if group is None else Consensus(group, layout.device)
    return GradientControl(step_limit, int(options.neval_max), consensus)


def _any_requires_grad(times: object) -> bool:
    return any(isinstance(t, Tensor) and t.requires_grad for t in flatten(times))


P = TypeVar("P", bound=Problem)


def with_knots(problem: P, more: list[Knots]) -> P:
    """The adaptive problem with more times that its steps must land on."""
    knots = (*problem.knots, *more)
    build = build_batched_timeline if isinstance(problem, BatchedProblem) else build_scalar_timeline
    with grad_mode(problem.timeline.shift is not None):
        timeline = build(problem.options, problem.field.layout, adaptive=True, knots=knots)
    return replace(problem, timeline=timeline, knots=knots)
