"""The problem whose steps land on its signals' knots, and whose switches are events."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Call, Field, call_user, conform
from aca._field.state import Layout, Nest
from aca._field.trial import TrialEvaluator
from aca._options import refuse_for_batched_loop
from aca._problem.build import other_functions
from aca._problem.problem import BatchedProblem, Located, Problem, with_knots
from aca._problem.span import Knots
from aca._problem.timelines import (
    ScalarTimeline,
    build_batched_timeline,
)
from aca._problem.tolerances import batched_norm
from aca._signal import Signal, changing_knots
from aca._solution import Solution, evaluator_of
from aca._stepping.events import EventFunction
from aca._stepping.stiff.fit import with_constant_member
from aca._switches.detection import Findings, detect
from aca._switches.field import HeldField, SwitchLayout
from aca._switches.holding import Site
from aca._switches.resets import ModeChanger
from aca._switches.timed import true_ends
from aca._torch.host import is_any, to_host
from aca._torch.transforms import vmap_active
from aca.solvers.algebra import State, select
from aca.solvers.control import GRID_ROUNDINGS
from aca.solvers.order import Array
from aca.solvers.tolerance import Tolerance
from aca.solvers.transfer import upload


@dataclass(frozen=True)
class Rewriting:
    """The problem to solve in place of the user's."""

    problem: Problem
    """The user's problem, with stops for its signals and for its switches in time alone."""
    switched: SwitchedProblem | None


def with_switch_times(problem: Problem, solution: Solution) -> Solution:
    """Add to its `switch_times` those in time alone that the solve has reached."""
    if problem.located is None or (table := problem.located.switch_times) is None:
        return solution
    direction = problem.timeline.direction
    table = table if problem.options.per_sample else table[:, 0]
    times = upload(table, solution.t.dtype, solution.t.device)
    if solution.event_t is not None:
        times = times.masked_fill(direction * (times - solution.event_t.detach()) > 0, math.nan)
    if solution.switch_times is not None:
        times = torch.cat([times, solution.switch_times])
    times = times.gather(0, (direction * times.detach()).argsort(0))  # NaN comes last
    rows = int(to_host([times.isfinite().sum(0)]).max())
    return replace(solution, switch_times=times[:rows])


class Rewritten(Exception):
    """The field's first call has shown that the solve must begin again."""

    def __init__(self, rewriting: Rewriting) -> None:
        self.rewriting = rewriting


def rewrite_if_needed(
    problem: Problem,
    slope: State,
    differentiates: bool,
    has_observers: bool,
    jumping: Container[Site],
) -> None:
    """Raise `Rewritten` if the field has switches or signals. `slope` is from its first call.

    `jumping` is as in `detect`.
    """
    if torch.compiler.is_exporting() or problem.is_empty_batch or problem.z0[0].is_meta:
        return
    findings = detect(problem, slope, differentiates, jumping)
    knots = []
    times = None
    if problem.tolerance is not None:
        knots = _knots_of(problem, findings.signals, differentiates)
    if findings.changes is not None:
        stops = undeclared(problem, findings.changes.of_all)
        if len(stops):
            table = stops if problem.options.per_sample else stops[:, 0]
            knots.append(Knots(torch.from_numpy(table), are_jumps=True))
        if findings.timed and (len(stops) or problem.options.jump_t is None):
            times = findings.changes.of_switches
    problem = replace(problem, located=Located(problem.timeline, times))
    if knots:
        problem = with_knots(problem, knots)
        problem.refuse_too_many_steps()
    switched = None
    if findings.switches:
        switched = _switched(problem, findings, differentiates, has_observers)
    if knots or times is not None or switched is not None:
        raise Rewritten(Rewriting(problem, switched))


def undeclared(problem: Problem, times: Array) -> Array:
    """The rows of a table of true times that `jump_t` does not have already, but for rounding."""
    timeline = problem.timeline
    if not (isinstance(timeline, ScalarTimeline) and timeline.jumps):
        return times
    known = np.sort([*timeline.jumps, timeline.start, timeline.end])
    eps = max(timeline.eps, torch.finfo(timeline.time_dtype).eps)
    rounding = GRID_ROUNDINGS * eps * np.abs(times[:, 0])
    first, last = (np.searchsorted(known, times[:, 0] + x) for x in (-rounding, rounding))
    return times[(first == last) & ~np.isin(times[:, 0], known)]


def _switched(
    problem: Problem, findings: Findings, differentiates: bool, has_observers: bool
) -> SwitchedProblem | None:
    """None if the switches cannot be located, and need not be."""
    options = problem.options
    is_required = bool(options.switches) or (differentiates and findings.have_gradient_terms)
    first_site = next(iter(findings.switches))
    reason = findings.obstacle or _obstacle(problem, findings, has_observers)
    if findings.is_obstacle_fatal:
        raise OptionError(
            f"func jumps, at {first_site}, and the result may be wrong unless each such switch is "
            f"located. They cannot be, because {reason}. Pass switches=False to solve it anyway."
        )
    if reason and is_required:
        raise OptionError(
            f"func jumps, at {first_site}, and the gradient has a term "
            f"from the time of each such switch. They cannot be located, because {reason}. "
            "Pass switches=False for the gradient without those terms, or smooth the jump."
        )
    if reason:
        return None
    if options.compile == "native":  # whose steps could pass over a pulse
        raise OptionError(
            f"func jumps, at {first_site}, and compile='native' has no switches but those at "
            "fixed times. Pass compile=True, which locates the others. Or list the times of the "
            "jumps in jump_t, and pass switches=False."
        )
    problem.refuse_too_many_steps(findings.located_knots)
    return SwitchedProblem(problem, findings, is_required)


def _obstacle(problem: Problem, findings: Findings, has_observers: bool) -> str | None:
    """Why the options do not allow the switches to be located, if they do not."""
    if has_observers:
        return "max_num_steps and func's callback methods need steps without resets"
    batch = _batch_shape(problem)
    if batch and any(batch[0] not in site.shape for site in findings.switches):
        return "with per_sample each sample must have its own"
    feature = "vmap" if vmap_active() else "switches"
    try:
        refuse_for_batched_loop(problem.options, problem.stepper, feature)
    except OptionError as error:
        return str(error).rstrip(".")
    return None


def _batch_shape(problem: Problem) -> torch.Size:
    return problem.z0[0].shape[:1] if problem.options.per_sample else torch.Size()


def _knots_of(
    problem: Problem, signals: Mapping[Signal, bool], differentiates: bool
) -> list[Knots]:
    """A stop for each knot of the signals. `signals` is as in `Tracer`."""
    if not signals:
        return []
    of_samples = true_ends(problem)
    ends = torch.from_numpy(np.array([of_samples.min(), of_samples.max()]))
    knots = []
    for signal, jumps in signals.items():
        times = changing_knots(signal, ends, bool(problem.options.per_sample), differentiates)
        if len(times):
            knots.append(Knots(times, jumps))
    return knots


class SwitchedProblem:
    """Turns a problem into one with resets, whose state has the `Mode` as a last member."""

    def __init__(self, problem: Problem, findings: Findings, is_required: bool) -> None:
        self.is_required = is_required
        """False if the user's problem as it is would give right results too, only less surely."""
        self._own = problem
        self._layout = SwitchLayout(findings.switches, _batch_shape(problem))
        self._reads_time = any(seen.on_time for seen in findings.switches.values())

    def problem(self) -> BatchedProblem:
        own = self._own
        functions = _Functions(own, HeldField(own, self._layout, self._reads_time))
        with TrialEvaluator(own.field).undoing_effects():
            start = own.field.time(own.timeline.first_time())
            packed_mode = functions.first_mode(start, own.z0)

        # There is always an `on_event` now, so say so if the user's first event ends the solve.
        ends_at_event = own.options.event is not None and own.options.on_event is None
        options = replace(
            own.options,
            args=(),
            event=functions.event,
            on_event=functions.on_event,
            on_jump=None if own.options.on_jump is None else functions.on_jump,
            callback=None if own.options.callback is None else functions.callback,
            readout=None if own.options.readout is None else functions.readout,
            event_direction=functions.directions,
            max_events=1 if ends_at_event else own.options.max_events,
        )

        layout = Layout([*own.field.layout.demote(own.z0), packed_mode])
        field = Field(Call(functions.field, ()), layout, own.field.limit)
        field.call.mass = own.field.call.mass
        field.traits = own.field.traits
        field.count = own.field.count
        field.evaluated = own.field.evaluated
        field.call.others = other_functions(options, is_batched_loop=True)

        timeline = build_batched_timeline(
            replace(own.options, on_jump=options.on_jump),
            layout,
            adaptive=own.tolerance is not None,
            knots=own.knots,
        )
        parts = {x.name: getattr(own, x.name) for x in fields(Problem)}
        parts.update(
            field=field,
            z0=[*own.z0, packed_mode],
            options=options,
            timeline=timeline,
            tolerance=self._tolerance(packed_mode),
            stepper=with_constant_member(own.stepper, field),
        )
        return BatchedProblem(**parts, switch_margins=self._layout.event_count)

    def _tolerance(self, packed: Tensor) -> Tolerance | None:
        """The user's tolerance, with a norm that ignores the packed mode."""
        if (own := self._own.tolerance) is None:
            return None
        norm = batched_norm(self._own.options, self._own.field.layout)
        one = packed.new_ones(())
        return Tolerance([*own.rtol, one], [*own.atol, one], lambda scaled: norm(scaled[:-1]))

    def solution(self, found: Solution) -> Solution:
        """The solution of `problem()`, without the last member."""
        layout = self._own.field.layout
        evaluator = evaluator_of(found)
        if evaluator is not None:
            dense = replace(evaluator.dense, interpolants=evaluator.dense.interpolants[:-1])
            evaluator = replace(evaluator, dense=dense, layout=layout, last=evaluator.last[:-1])
        z = layout.nest(found.z[:-1]) if self._own.options.readout is None else found.z
        found = replace(found, z=z, z1=layout.nest(found.z1[:-1]), _evaluate=evaluator)
        if self._own.options.event is None:
            return replace(found, event_t=None, event_times=None)
        return found


class _Functions:
    """The options of the rewritten problem. The user's own functions see only the user's state."""

    def __init__(self, problem: Problem, field: HeldField) -> None:
        options = problem.options
        self.field = field
        self._changer = ModeChanger(field, problem)
        self._layout = problem.field.layout
        self._on_jump = options.on_jump
        self._on_event = options.on_event
        self._callback = options.callback
        self._readout = options.readout
        self._event: EventFunction | None = None
        self.directions = [-1] * field.layout.event_count
        """Of the event's components: first the user's, and then the margins."""
        if options.event is not None:
            self._event = EventFunction(options, field.users_field)
            with torch.no_grad():
                self._event(problem.timeline.first_time(), problem.z0)
            self.directions = [*self._event.directions.tolist(), *self.directions]

    def first_mode(self, t: Tensor, z: State) -> Tensor:
        return self._changer.first_mode(t.detach(), [x.detach() for x in z]).packed()

    def event(self, t: Tensor, state: State) -> Tensor:
        margins = self.field.event(t, state)
        if self._event is None:
            return margins
        own = self._event.invoke(t, state[:-1]).to(margins.dtype)
        return torch.cat([own, margins], -1)

    def on_event(self, t: Tensor, state: State, fired: Tensor) -> State:
        count = self.field.layout.event_count
        own = fired[..., :-count]
        mode = self.field.layout.unpack(state[-1])
        z = [x.detach() for x in state[:-1]]
        mode = self._changer.after_switch(t.detach(), z, mode, fired[..., -count:])
        state = [*state[:-1], mode.packed()]
        if self._event is None or self._on_event is None or not is_any(own):
            return state
        reset = self._reset("on_event", self._on_event, t, state, own.reshape(self._event.shape))
        return select(own.any(-1), reset, state)

    def on_jump(self, t: Tensor, state: State, index: Tensor | int) -> State:
        assert self._on_jump is not None
        return self._reset("on_jump", self._on_jump, t, state, index)

    def readout(self, t: Tensor, state: State) -> Nest:
        assert self._readout is not None
        return self._readout(t, self._layout.nest(state[:-1]))

    def callback(
        self, t: Tensor | float, h: Tensor | float, state: State, accepted: Tensor | bool
    ) -> None:
        assert self._callback is not None
        self._callback(t, h, self._layout.nest(state[:-1]), accepted)

    def _reset(
        self, name: str, function: Callable[..., Nest], t: Tensor, state: State, which: Tensor | int
    ) -> State:
        """Apply the user's reset, and settle the mode for the new state."""
        layout = self._layout
        mode = self.field.layout.unpack(state[-1])
        result = call_user(name, function, t.clone(), layout.present_copy(state[:-1]), which)
        z = conform(layout.align(result), result, layout, name)
        mode = self._changer.settled(t.detach(), [x.detach() for x in z], mode)
        return [*z, mode.packed()]
