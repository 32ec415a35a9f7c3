"""One native solve: what stands in its way, its forward pass, and its `Solution`."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from aca._compile.cache import NotCompilable
from aca._compile.native.call import (
    OUTCOME,
    EngineProblem,
    Paths,
    constants,
    with_inputs,
)
from aca._compile.native.function import Attach, NativeTape, split
from aca._compile.native.plan import Plan, find_plan, look_at
from aca._compile.native.recheck import (
    CHANGED,
    Guard,
    Seen,
    plain_autograd,
)
from aca._compile.native.resets import Records, record_resets
from aca._compile.native.settings import Times, copied_options, engine_settings
from aca._compile.native.signals import Read, knots_of, reading_placeholders, table_of
from aca._compile.native.tables import Rows
from aca._field.field import FieldTraits
from aca._field.inference import ordinary
from aca._options import changed
from aca._problem.defaults import fit_to_field, scales_atol
from aca._problem.problem import BatchedProblem, Chord, Located, Problem, ScalarProblem
from aca._problem.span import Knots
from aca._problem.timelines import BatchedTimeline, ScalarTimeline
from aca._solution import Solution, reported_dtype
from aca._stats import Stats
from aca._stepping.batched import failures
from aca._stepping.batched.clock import is_finite
from aca._stepping.batched.failures import Failure
from aca._stepping.failures import why_stalled
from aca._stepping.readout import read_out_afterwards
from aca.solvers.algebra import Scalar, State
from aca.solvers.rosenbrock import Rosenbrock
from aca.solvers.runge_kutta import RungeKutta

_UNSERVED = (
    "event",
    "mass",
    "norm",
    "callback",
    "progress",
    "dense_output",
    "process_group",
    "checkpoints",
    "memory_budget",
)
_MOST_STATES = 4096  # of one system
_MOST_STIFF_STATES = 256  # a stiff step inverts a dense matrix


@dataclass(frozen=True)
class Admitted:
    """What a native solve leaves on its field, so that the next one can skip the checks."""

    guard: Guard
    traits: FieldTraits
    plan: Plan
    timeline: ScalarTimeline | BatchedTimeline
    knots: tuple[Knots, ...]
    located: Located | None
    """These three are the problem's, once its signals and switches have been given stops."""
    witness: list[object] | None
    """All that decided those stops. None if the field has no comparison and reads no signal."""
    times: Times
    first_time: Scalar
    copied_options: dict[str, object]
    settings: EngineProblem | None
    """None if they depend on the start, as a default `atol` does."""

    def with_stops(self, problem: Problem) -> Problem:
        """The problem with the stops that were located, if it has the times that they were for."""
        plain = self.timeline if self.located is None else self.located.plain_timeline
        if problem.timeline is not plain:
            raise NotCompilable(CHANGED)
        return replace(problem, timeline=self.timeline, knots=self.knots, located=self.located)


class NativeSolve:
    """Making it evaluates the field once, which gives this solve's constants."""

    def __init__(self, problem: Problem, may_differentiate: bool) -> None:
        self._may_differentiate = may_differentiate
        self.problem = problem
        with plain_autograd():
            if any(x.is_inference() for x in problem.z0):
                self.problem = replace(problem, z0=ordinary(problem.z0))
            earlier: Admitted | None = problem.field.admitted
            if earlier is None:
                self._learn()
            else:
                self._recheck(earlier)

    def _learn(self) -> None:
        """Find the plan and the settings, and note what a later solve must check."""
        problem = self.problem
        field = problem.field
        self._read_options()
        look = look_at(problem, self._first_time, self._times.reset_indices, is_new=True)
        self._plan = find_plan(problem, look, self._first_time)
        roots = [look.signature.values[number] for number in self._plan.field.roots]
        self._take(Seen(look.slope, roots, look.signature.tensors), look.reads, look.records)
        self._settings = self._fitted_settings()

        guard = Guard.of(problem, look.log, self._seen)
        may_jump = field.traits.may_jump
        # Whether a comparison of the state is a switch depends on all values, so no guard can tell.
        if guard is not None and not (may_jump and self._plan.deciding_places is None):
            self._admit(guard, self._witness() if may_jump else None)

    def _recheck(self, earlier: Admitted) -> None:
        """Take from an earlier solve all that still holds. Raise if its plan does not."""
        if earlier.witness is not None:
            self.problem = earlier.with_stops(self.problem)
        problem = self.problem
        has_same_options = earlier.timeline is problem.timeline
        if has_same_options:
            self._times = earlier.times
            self._first_time = earlier.first_time
            self._copied = earlier.copied_options
        else:
            self._read_options()
            # The same calls show the same traits. Only a clock shows in the values.
            problem.field.traits = earlier.traits._replace(has_clock=None)
            problem.field.watches_next_call = False
        self._plan = earlier.plan
        with reading_placeholders() as reads:
            seen = earlier.guard.look_again(problem, self._first_time)
        records = record_resets(problem, self._times.reset_indices)
        if records.key() != self._plan.resets_key:
            raise NotCompilable(CHANGED)
        self._take(seen, reads, records)
        if earlier.witness is not None and self._witness() != earlier.witness:
            raise NotCompilable(CHANGED)

        if has_same_options and earlier.settings is not None:
            self._settings = earlier.settings
        else:
            self._settings = self._fitted_settings()
            self._admit(earlier.guard, earlier.witness)

    def _read_options(self) -> None:
        problem = self.problem
        _refuse_options(problem)
        self._times = Times.of(problem)
        self._first_time = problem.timeline.first_time()
        self._copied = copied_options(problem.options)

    def _take(self, seen: Seen, reads: list[Read], records: Records) -> None:
        resets = self._plan.resets
        self._seen = seen
        self._reads = reads
        self._reset_roots = [] if resets is None else resets.roots(records)

    def _fitted_settings(self) -> EngineProblem:
        fitted = fit_to_field(self.problem, self._seen.slope)
        return engine_settings(fitted, self._plan, self._times, self._seen.tensors)

    def _admit(self, guard: Guard, witness: list[object] | None) -> None:
        problem = self.problem
        is_lasting = problem.tolerance is None or not scales_atol(problem)
        problem.field.admitted = Admitted(
            guard=guard,
            traits=problem.field.traits,
            plan=self._plan,
            timeline=problem.timeline,
            knots=problem.knots,
            located=problem.located,
            witness=witness,
            times=self._times,
            first_time=self._first_time,
            copied_options=self._copied,
            settings=self._settings if is_lasting else None,
        )

    def _inputs(self) -> State:
        """All that the results depend on, in the order that `NativeTape` knows."""
        reads = self._reads
        samples = [x for read in reads for x in (read.signal.times, read.signal.values)]
        roots = list(self._seen.roots)
        for i in self._plan.inputs.roots if reads else ():
            roots[i] = roots[i].detach()  # a placeholder's gradient goes to the table
        return [*self.problem.z0, *roots, *self._reset_roots, *samples]

    def _witness(self) -> list[object]:
        field = self._plan.field
        records = self._may_differentiate and any(x.requires_grad for x in self._inputs())
        per_sample = bool(self.problem.options.per_sample)
        knots = knots_of(self._reads, self._times.spans, per_sample, records)
        values = constants(field.fixed, self._seen.roots, np.float64)[self._plan.deciding_places]
        return [records, values.tobytes(), *knots]

    def run(self, stats: Stats, solve_eagerly: Callable[..., Solution]) -> Solution:
        problem = self.problem
        engine = self._plan.engine
        layout = problem.field.layout
        reads = self._reads
        inputs = self._inputs()
        records = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        given = with_inputs(self._settings, self._plan.field, problem.z0, self._seen.roots)
        z0 = given.arrays["z0"]
        if self._plan.resets is not None:
            self._plan.resets.give_to(given, self._reset_roots, z0.dtype)
        if reads:
            inputs.append(table_of(reads, self._times.middles(), layout.dtypes[0]))
            self._plan.inputs.give_to(given, inputs[-1])
        paths = Paths(engine, given.samples)
        table = np.empty((given.outputs_width, *z0.shape), z0.dtype)
        outcomes = np.zeros(given.samples, OUTCOME)
        head = ctypes.byref(given), paths.address
        tail = records, table.ctypes.data, outcomes.ctypes.data
        _, starts, ends, *_ = self._times.spans.T
        solve = engine.library.solve
        engine.run(given, ends - starts, lambda _, first, last: solve(*head, first, last, *tail))

        self._count(stats, paths, outcomes, state_bytes=z0[0].nbytes if records else 0)
        if outcomes["chords"].any():
            self._examine(paths, outcomes["chords"].astype(int), z0)
        has_failed = outcomes["failure"] != Failure.NONE
        if has_failed.any():
            self._raise_if_due(outcomes, has_failed)

        t, reached = self._reached_times(outcomes)
        time_axis = [] if problem.timeline.outputs is None else [len(t)]
        rows = None
        if time_axis and (len(table) > len(t) or has_failed.any() or not reached.all()):
            given_rows = reached.reshape(len(t), -1).sum(0)
            rows = Rows(outcomes["outputs"].astype(int), given_rows, has_failed)
            table, last = rows.results(table, z0, width=len(t))
        results = split(table, layout.shapes, leading=time_axis)
        if rows is not None:
            results += split(last, layout.shapes, leading=[])
        failed = torch.from_numpy(has_failed) if problem.options.per_sample else None
        if records:
            tape = NativeTape(
                plan=self._plan,
                problem=given,
                paths=paths,
                reached=outcomes["outputs"].astype(np.int64),
                steps=outcomes["accepted"].copy(),
                rows=rows,
                stats=stats,
                layout=layout,
                options=problem.options,
                copied_options=self._copied,
                knots=problem.knots,
                snapshots=[read.snapshot(given.samples) for read in reads],
                failed=failed,
                solve=solve_eagerly,
            )
            results = list(Attach.apply(tape, results, *inputs))
        z = results[: len(layout.shapes)]
        z1 = results[len(z) :] or ([member[-1] for member in z] if time_axis else z)
        solution = Solution(
            t=torch.from_numpy(t).to(reported_dtype(problem.options, layout)),
            z=layout.nest(z),
            z1=layout.nest(z1),
            stats=stats,
            reached=torch.from_numpy(reached),
            failed=failed,
        )
        return read_out_afterwards(problem, solution)  # the states are too small to matter

    def _examine(self, paths: Paths, counts: np.ndarray, z0: np.ndarray) -> None:
        """Look at the steps in which the engine has found a jump, one of each sample at a time."""
        problem = fit_to_field(self.problem, self._seen.slope)
        assert problem.examiner is not None
        directions, starts, *_ = self._times.spans.T
        at_start = np.column_stack([z0, directions * starts])
        found = {
            i: paths.chords(i, counts[i], z0.shape[1]) for i in np.flatnonzero(counts).tolist()
        }
        batch = problem.z0[0].shape[: int(problem.options.per_sample)]
        for n in range(counts.max()):
            ends = np.stack([at_start, at_start])
            for sample in np.flatnonzero(counts > n).tolist():
                ends[:, sample] = found[sample][n]
            first, last = (
                split(x[:, :-1].astype(z0.dtype), problem.field.layout.shapes, leading=[])
                for x in ends
            )
            t0, t1 = torch.from_numpy(ends[..., -1]).reshape(2, *batch)
            chord = Chord(t0, first, t1, last)
            # The engine has seen a jump or a steep transition in it, so it counts as rough.
            problem.examiner.refuse_jump(problem, chord, is_rough=True, is_recorded=True)

    def _count(self, stats: Stats, paths: Paths, outcomes: np.ndarray, state_bytes: int) -> None:
        """Of a batch, the counts are those of the sample that made the most attempts."""
        sample = int((outcomes["accepted"] + outcomes["rejected"]).argmax())
        outcome = outcomes[sample]
        direction = float(self._times.spans[sample, 0])
        field = self.problem.field
        field.count = int(outcome["evaluations"])
        field.evaluated = 0  # the engine has made the first evaluation again
        field.calls.value += int(outcome["probes"])
        stats.backend = "native"
        stats.accepted = int(outcome["accepted"])
        stats.rejected = int(outcome["rejected"])
        stats.jacobians = int(outcome["jacobians"])
        stats.step_times = [direction * t for t in paths.times(sample, stats.accepted)]
        stats.checkpoint_bytes = int(outcomes["accepted"].sum()) * state_bytes

    def _raise_if_due(self, outcomes: np.ndarray, has_failed: np.ndarray) -> None:
        """Raise for the first sample that has failed, unless `on_failure` lets it stop."""
        problem = self.problem
        batch_dims = int(problem.options.per_sample)
        starts_badly = ~is_finite([*problem.z0, *self._seen.slope], batch_dims).numpy().reshape(-1)
        first = outcomes[has_failed.argmax()]
        h = float(first["h"])
        if starts_badly.any() and isinstance(problem, BatchedProblem):
            cause = failures.bad_start()
            has_failed = starts_badly
        elif problem.options.on_failure == "stop":
            return
        elif first["failure"] == Failure.TOO_MANY_EVALUATIONS:
            cause = problem.field.over_limit()
            problem.field.count = int(problem.field.limit)
        else:
            cause = why_stalled(float(first["t"]), h, float(first["error"]), problem.limits)
        if isinstance(problem, ScalarProblem):
            cause.h = h
            raise cause
        assert isinstance(problem, BatchedProblem)
        columns = has_failed, outcomes["t"], outcomes["t"] + outcomes["h"]
        shape = problem.timeline.start.shape
        fails, t, end = (torch.tensor(x.copy()).view(shape) for x in columns)
        raise failures.blame(problem, cause, fails, t, end)

    def _reached_times(self, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Solution.t` and `Solution.reached`."""
        problem = self.problem
        times = self._times
        is_time = (times.given_outputs < math.inf).T
        reached = is_time & (np.arange(len(is_time))[:, None] < outcomes["outputs"])
        if problem.timeline.outputs is None:
            t = outcomes["t"]
            reached = reached[0]
        else:
            t = np.where(is_time, times.given_outputs.T, math.nan)
        t = t * times.spans[:, 0]  # the directions
        if not problem.options.per_sample:
            t = t[..., 0]
            reached = reached[..., 0]
        return t, reached


def is_small(problem: Problem) -> bool:
    """Whether the whole state, with all its samples, would fit one system of the engine."""
    return sum(x.numel() for x in problem.z0) <= _MOST_STATES


def _refuse_options(problem: Problem) -> None:
    layout = problem.field.layout
    stepper = problem.stepper
    batch_dims = int(problem.options.per_sample)
    states = sum(shape[batch_dims:].numel() for shape in layout.shapes)
    has_one_real_dtype = set(layout.dtypes) in ({torch.float32}, {torch.float64})
    most = _MOST_STIFF_STATES if isinstance(stepper, Rosenbrock) else _MOST_STATES
    obstacles = {
        "native solves need Linux or macOS": sys.platform == "win32",
        f"one system has over {most} states": states > most,
        "it has switches": problem.has_switches,
        **{f"{name} is set": True for name in changed(problem.options, *_UNSERVED)},
        "perturb is set": isinstance(problem, ScalarProblem) and problem.timeline.perturbs,
        "it is solved to infinity": problem.settles,
        "a time requires grad": problem.timeline.shift is not None,
        f"the state is on {layout.device}": layout.device.type != "cpu",
        "the state is empty": not all(shape.numel() for shape in layout.shapes),
        "the state is not all float32 or all float64": not has_one_real_dtype,
        "this method has no native form": type(stepper) not in (RungeKutta, Rosenbrock),
        "this tableau has no null rules to check its gradient with": (
            isinstance(stepper, RungeKutta) and problem.gradient_control and not stepper.null_rules
        ),
    }
    for reason, stands in obstacles.items():
        if stands:
            raise NotCompilable(reason)
