"""The problem whose steps land on its signals' knots, and whose switches are events."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.field import Call, Field, call_user, conform
from aca._field.state import Layout
from aca._field.trial import TrialEvaluator
from aca._options import changed, refuse_for_batched_loop
from aca._problem.problem import BatchedProblem, Problem
from aca._problem.span import Knots
from aca._problem.timelines import (
    BatchedTimeline,
    ScalarTimeline,
    build_batched_timeline,
    build_scalar_timeline,
)
from aca._problem.tolerances import batched_norm
from aca._signal import Signal, changing_knots
from aca._solution import Solution, evaluator_of
from aca._stepping.events import EventFunction
from aca._stepping.stiff.fit import with_constant_member
from aca._switches.detection import Findings, detect
from aca._switches.field import HeldField, SwitchLayout
from aca._switches.resets import ModeChanger
from aca._torch.host import is_any, to_host
from aca._torch.transforms import vmap_active
from aca.solvers.algebra import State, select
from aca.solvers.tolerance import Tolerance


class Rewritten(Exception):
    """The field's first call has shown that another problem must be solved in place of this one."""

    def __init__(self, problem: Any, switched: SwitchedProblem | None) -> None:
        self.problem = problem
        """The user's problem, with the knots of its signals."""
        self.switched = switched


def rewrite_if_needed(
    problem: Problem, slope: State, differentiates: bool, has_observers: bool
) -> None:
    """Raise `Rewritten` if the field has switches or signals. `slope` is from its first call."""
    options = problem.options
    is_adaptive = problem.tolerance is not None
    if torch.compiler.is_exporting() or problem.is_empty_batch or problem.z0[0].is_meta:
        return
    findings = detect(problem, slope, differentiates)
    switched = None
    if has_knots := bool(findings.signals and is_adaptive):
        problem = _with_knots(problem, findings.signals, differentiates)
    if findings.switches:
        is_required = bool(options.switches) or (differentiates and findings.have_gradient_terms)
        if reason := findings.obstacle or _obstacle(problem, findings, has_observers):
            if is_required:
                raise OptionError(
                    f"func jumps, at {next(iter(findings.switches))}, and the gradient has a term "
                    f"from the time of each such switch. They cannot be located, because {reason}. "
                    "Pass switches=False for the gradient without those terms, or smooth the jump."
                )
        elif options.compile == "native":  # whose steps could pass over a pulse
            raise OptionError(
                f"func jumps, at {next(iter(findings.switches))}, and compile='native' has no "
                "switches. Pass compile=True, which locates them. Or list the times of the jumps "
                "in jump_t, and pass switches=False."
            )
        else:
            problem.refuse_too_many_steps(findings.located_knots)
            switched = SwitchedProblem(problem, findings, is_required)
    if has_knots or switched:
        raise Rewritten(problem, switched)


def _obstacle(problem: Problem, findings: Findings, has_observers: bool) -> str | None:
    if has_observers:
        return "max_num_steps and func's callback methods need steps without resets"
    batch = problem.z0[0].shape[: int(problem.options.per_sample)]
    if batch and any(batch[0] not in site.shape for site in findings.switches):
        return "with per_sample each sample must have its own"
    try:
        refuse_for_batched_loop(
            problem.options, problem.stepper, "vmap" if vmap_active() else "switches"
        )
    except OptionError as error:
        return str(error).rstrip(".")
    return None


def _with_knots(problem: Any, signals: Mapping[Signal, bool], differentiates: bool) -> Any:
    options, layout = problem.options, problem.field.layout
    ends = _ends(problem.timeline)
    tables = [
        (changing_knots(x, ends, bool(options.per_sample), differentiates), jumps)
        for x, jumps in signals.items()
    ]
    knots = tuple(Knots(*table) for table in tables if len(table[0]))
    build = build_batched_timeline if isinstance(problem, BatchedProblem) else build_scalar_timeline
    with torch.set_grad_enabled(problem.timeline.shift is not None):
        timeline = build(options, layout, adaptive=True, knots=knots)
    problem = replace(problem, timeline=timeline, knots=knots)
    problem.refuse_too_many_steps()
    return problem


def _ends(timeline: ScalarTimeline | BatchedTimeline) -> Tensor:
    """The earliest and the latest time of any sample, on the host."""
    if isinstance(timeline, ScalarTimeline):
        times = np.array([timeline.start, timeline.end])
    else:
        times = to_host([timeline.direction * timeline.start, timeline.direction * timeline.end])
    return torch.from_numpy(np.array([times.min(), times.max()]))


class SwitchedProblem:
    """Turns a problem into one with resets, whose state has the `Mode` as a last member."""

    def __init__(self, problem: Problem, findings: Findings, is_required: bool) -> None:
        self.is_required = is_required
        """False if the user's problem as it is would give right results too, only less surely."""
        self._own, options = problem, problem.options
        batch = problem.z0[0].shape[: int(options.per_sample)]
        self._layout = SwitchLayout(findings.switches, batch)
        self._reads_time = any(seen.on_time for seen in findings.switches.values())

    def problem(self) -> BatchedProblem:
        own, options = self._own, self._own.options
        functions = _Functions(own, HeldField(own, self._layout, self._reads_time))
        with TrialEvaluator(own.field).undoing_effects():
            z0 = [*own.z0, functions.first_mode(own.field.time(own.timeline.first_time()), own.z0)]
        options = replace(
            options,
            args=(),
            event=functions.event,
            on_event=functions.on_event,
            on_jump=options.on_jump and functions.on_jump,
            callback=options.callback and functions.callback,
            event_direction=functions.directions,
            max_events=1 if options.event and not options.on_event else options.max_events,
        )
        layout = Layout([*own.field.layout.demote(own.z0), z0[-1]])
        field = Field(Call(functions.field, ()), layout, own.field.limit)
        field.call.mass, field.traits, field.count = (
            own.field.call.mass,
            own.field.traits,
            own.field.count,
        )
        field.call.others = {
            x: getattr(options, x) for x in changed(options, "event", "on_jump", "on_event")
        }
        timeline = build_batched_timeline(
            replace(own.options, on_jump=options.on_jump),
            layout,
            adaptive=own.tolerance is not None,
            knots=own.knots,
        )
        parts = {x.name: getattr(own, x.name) for x in fields(Problem)}
        parts |= {"field": field, "z0": z0, "options": options, "timeline": timeline}
        parts |= {
            "tolerance": self._tolerance(z0[-1]),
            "stepper": with_constant_member(own.stepper, field),
        }
        return BatchedProblem(**parts, switch_margins=self._layout.event_count)

    def _tolerance(self, packed: Tensor) -> Tolerance | None:
        if (own := self._own.tolerance) is None:
            return None
        norm = batched_norm(self._own.options, self._own.field.layout)
        one = packed.new_ones(())
        return Tolerance([*own.rtol, one], [*own.atol, one], lambda scaled: norm(scaled[:-1]))

    def solution(self, found: Solution) -> Solution:
        """The solution of `problem()`, without the last member."""
        layout, evaluator = self._own.field.layout, evaluator_of(found)
        if evaluator is not None:
            dense = replace(evaluator.dense, interpolants=evaluator.dense.interpolants[:-1])
            evaluator = replace(evaluator, dense=dense, layout=layout, last=evaluator.last[:-1])
        found = replace(found, z=layout.nest(found.z[:-1]), _evaluate=evaluator)
        if self._own.options.event is None:
            return replace(found, event_t=None, event_times=None)
        return found


class _Functions:
    """The options of the rewritten problem. The user's own functions see only the user's state."""

    def __init__(self, problem: Problem, field: HeldField) -> None:
        options, self.field = problem.options, field
        self._changer, self._layout = ModeChanger(field, problem), problem.field.layout
        self._on_jump, self._on_event, self._callback = (
            options.on_jump,
            options.on_event,
            options.callback,
        )
        self._event, self.directions = None, [-1] * field.layout.event_count
        if options.event is not None:
            self._event = EventFunction(options, field.users_field)
            with torch.no_grad():
                self._event(problem.timeline.first_time(), problem.z0)
            self.directions[:0] = self._event.directions.tolist()

    def first_mode(self, t: Tensor, z: State) -> Tensor:
        return self._changer.first_mode(t.detach(), [x.detach() for x in z]).packed()

    def event(self, t: Tensor, state: State) -> Tensor:
        margins = self.field.event(t, state)
        if self._event is None:
            return margins
        return torch.cat([self._event.invoke(t, state[:-1]).to(margins.dtype), margins], -1)

    def on_event(self, t: Tensor, state: State, fired: Tensor) -> State:
        count = self.field.layout.event_count
        own, mode = fired[..., :-count], self.field.layout.unpack(state[-1])
        z = [x.detach() for x in state[:-1]]
        mode = self._changer.after_switch(t.detach(), z, mode, fired[..., -count:])
        state = [*state[:-1], mode.packed()]
        if self._event is None or self._on_event is None or not is_any(own):
            return state
        reset = self._reset("on_event", self._on_event, t, state, own.reshape(self._event.shape))
        return select(own.any(-1), reset, state)

    def on_jump(self, t: Tensor, state: State, index: Any) -> State:
        return self._reset("on_jump", self._on_jump, t, state, index)

    def callback(self, t: Any, h: Any, state: State, accepted: Any) -> None:
        assert self._callback is not None
        self._callback(t, h, self._layout.nest(state[:-1]), accepted)

    def _reset(self, name: str, function: Any, t: Tensor, state: State, which: Any) -> State:
        layout, mode = self._layout, self.field.layout.unpack(state[-1])
        result = call_user(name, function, t.clone(), layout.present_copy(state[:-1]), which)
        z = conform(layout.align(result), result, layout, name)
        return [*z, self._changer.settled(t.detach(), [x.detach() for x in z], mode).packed()]
