"""From a call in torchdiffeq's terms to a solve. There are no numerics here."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._compat.conventions import (
    AdjointParams,
    AttemptLimit,
    Callbacks,
    GridOutputs,
    LooseField,
    StepCallback,
    as_assertion,
    joined,
    onto_zero,
)
from aca._errors import OptionError, SolveError, bad_value, suggestion, warn
from aca._field.state import Layout, Nest, flatten, is_too_deep, nesting_of, precise_dtype
from aca._options import Gradient, Options, batch_hint, is_count, stepper_for
from aca._problem.build import build_problem
from aca._problem.problem import BatchedProblem, Problem, ScalarProblem
from aca._problem.time_reader import HostReader
from aca._solution import Solution
from aca._solve import run
from aca._stepping.readout import solve_then_read_out
from aca._stepping.scalar import Observer
from aca._torch.host import is_any, is_vmapped
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Stepper
from aca.solvers.tableau import ButcherTableau, with_hermite_interpolant, with_linear_interpolant

_INTERPOLANTS = {"linear": with_linear_interpolant, "cubic": with_hermite_interpolant}
_CALLBACKS = ("callback_step", "callback_accept_step", "callback_reject_step")
# Options that mean the same in both libraries, and those that only this one has.
_ADAPTIVE = ("safety", "min_step", "max_step", "norm", "step_t", "jump_t")
_OWN = (
    *("gradient", "checkpoints", "memory_budget", "compile", "process_group", "neval_max"),
    *("gradient_rtol", "mass", "args", "callback", "progress", "print_neval"),
    *("per_sample", "on_failure", "on_jump", "event_direction", "switches", "readout"),
)
_SMALL_STATE = 1e-3  # below this, torchdiffeq's default atol is over a millionth of the state
# torchdiffeq's default tolerances.
_RTOL = 1e-7
_ATOL = 1e-9
_BATCHED = "per_sample, on_jump or vmap"
_KNOWN = (
    *(*_ADAPTIVE, *_OWN, "first_step", "ifactor", "dfactor", "max_num_steps", "dtype"),
    *("step_size", "grid_constructor", "interp", "perturb", "max_order", "max_iters"),
)


class Translation:
    """One call. Each option is taken out of `_given` as it is translated."""

    def __init__(
        self,
        func: Callable[..., Nest],
        y0: Nest,
        *,
        rtol: object,
        atol: object,
        method: str | ButcherTableau | None,
        options: Mapping[str, Any] | None,
        gradient: Gradient,
        targets: AdjointParams | None = None,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise bad_value("options", options, "a dict")
        self._func = func
        self._y0 = y0
        self._tolerances = {"rtol": our_tolerance(rtol, y0), "atol": our_tolerance(atol, y0)}
        self._has_default_rtol = rtol is None or (type(rtol) is float and rtol == _RTOL)
        has_defaults = self._has_default_rtol and type(atol) is float and atol == _ATOL
        self._small_state = _SMALL_STATE if has_defaults else None
        self._method = our_method(method)
        self._given = {name: value for name, value in (options or {}).items() if value is not None}
        self._gradient = gradient
        self._targets = targets
        self._observers: list[Observer] = []
        self._limits: dict[str, float] = {}
        self._stepper: Stepper | None = None
        self._perturbs = False
        self._is_linear = False
        self._is_batched_loop = False

    def integrate(self, t: Tensor) -> Nest:
        # torchdiffeq has no limit on evaluations, but an exported program must come to an end.
        limit = None if torch.compiler.is_exporting() else sys.maxsize
        has_readout = "readout" in self._given
        z = self.solve(t, t_eval=t, neval_max=limit).z
        return z if has_readout else joined(z)

    def until_event(self, t: Tensor, event_fn: Callable[..., Tensor]) -> tuple[Tensor, Nest]:
        """Solve from `t[0]`, in the direction of `t[1]` but without an end, until the event."""
        allowed = "two times with event_fn: the start, and one for the direction"
        if self._has_own_times(t):
            if len(t) != 2 or is_any(t[0] == t[1]):
                raise bad_value("t", t, allowed)
            return self._at_event(t, (t[1] - t[0]).detach() * math.inf, event_fn)
        times = _values(t)
        if len(times) != 2 or times[0] == times[1]:
            raise bad_value("t", t, allowed)
        return self._at_event(t, math.copysign(math.inf, times[1] - times[0]), event_fn)

    def _has_own_times(self, t: object) -> bool:
        """Whether the times differ between samples or inputs, so that Python cannot list them."""
        if not isinstance(t, Tensor) or not t.numel():
            return False
        is_table = t.dim() == 2 and bool(self._given.get("per_sample"))
        return is_table or torch.compiler.is_exporting() or is_vmapped(t)

    def _at_event(
        self, t: Tensor, never: Tensor | float, event_fn: Callable[..., Tensor]
    ) -> tuple[Tensor, Nest]:
        """`never` is the end of the solve: inf or -inf, for all samples or for each."""
        readout = self._given.get("readout")
        solution = self.solve(t, t1=never, event=event_fn)
        layout = Layout(self._y0)
        event_t = solution.t
        if self._is_batched_loop or solution.switch_times is not None:
            event_t = onto_zero(event_fn, layout, event_t, solution.z1, as_time(never))
        first = self._y0
        if readout is not None:
            start = as_time(t[0]).to(layout.device, layout.time_dtype).expand_as(event_t)
            first = readout(start, layout.present_copy(flatten(self._y0)))
        ends = [torch.stack(pair) for pair in zip(flatten(first), flatten(solution.z), strict=True)]
        if isinstance(t, Tensor) and t.is_floating_point():
            dtype = precise_dtype(event_t.device) if t.dtype == torch.float64 else t.dtype
            event_t = event_t.to(dtype)
        if readout is not None:
            return event_t, nesting_of(first, "readout must return").nest(ends)
        return event_t, joined(layout.nest(ends))

    def solve(self, t: Tensor, **ours: Any) -> Solution:
        """Solve from `t[0]`, with the translated options and the `aca.Options` in `ours`."""
        times = [0.0] if self._has_own_times(t) else _values(t)
        is_adaptive = stepper_for(self._method).error_order is not None
        if is_adaptive:
            ours.update(self._adaptive_options(times))
        else:
            ours.update(self._fixed_step_options(t, has_event="event" in ours))
        ours.update({name: self._given.pop(name) for name in _OWN if name in self._given})
        callbacks = self._callbacks(is_adaptive)
        self._report_unused_options()
        try:
            problem = self._problem(Options(t0=t[0], **ours))
            if any(callbacks):
                layout = problem.field.layout
                uses_dtype_of_t = (
                    isinstance(t, Tensor) and t.is_floating_point() and not is_adaptive
                )
                dtype = t.dtype if uses_dtype_of_t else precise_dtype(layout.device)
                self._observers.append(Callbacks(layout, dtype, *callbacks))
            if self._observers and isinstance(problem, BatchedProblem):
                raise OptionError(
                    "max_num_steps and func's callback methods cannot be combined with "
                    f"{_BATCHED}. Use the options neval_max and callback."
                )
            if isinstance(problem.timeline, GridOutputs):
                return self._solve_with_slopes(problem, problem.timeline)
            return run(problem, self._observers, self._targets)
        except SolveError as error:
            raise as_assertion(error) from None
        except OptionError as error:
            # The message begins with our name for the option. Put torchdiffeq's in its place.
            step = "first_step" if is_adaptive else "step_size"
            theirs = {"h": step, "t_eval": "t", "grid": "t, or what grid_constructor returns,"}
            name, _, rest = str(error).partition(" ")
            error.args = (f"{theirs.get(name, name)} {rest}",)
            raise

    def _solve_with_slopes(self, problem: Problem, timeline: GridOutputs) -> Solution:
        """The slopes are added to the states, so any readout must wait for them."""

        def solve(plain: Problem) -> Solution:
            return timeline.with_slopes(problem.field, run(plain, self._observers, self._targets))

        return solve_then_read_out(problem, solve)

    def _report_unused_options(self) -> None:
        for name in {"on_event", "max_events"}.intersection(self._given):
            raise OptionError(f"{name} needs aca.solve, since event_fn always ends the solve.")
        for name in self._given:
            if name in _KNOWN:
                warn(f"The option {name!r} does not apply to this method, and has no effect.")
            else:
                hint = suggestion(name, _KNOWN)
                warn(f"The option {name!r} is unknown, and has no effect.{hint}")

    def _problem(self, options: Options) -> ScalarProblem | BatchedProblem:
        """The usual problem, with the parts replaced in which torchdiffeq behaves differently."""
        problem = build_problem(self._func, self._y0, options, self._gradient)
        field = problem.field
        limits = replace(problem.limits, **self._limits)
        loose = LooseField(field.call, field.layout, field.limit)
        loose.watches_next_call = field.watches_next_call
        problem = replace(
            problem,
            has_default_rtol=self._has_default_rtol,
            small_state=self._small_state,
            stepper=self._stepper or problem.stepper,
        )
        if isinstance(problem, BatchedProblem):
            self._is_batched_loop = True
            if self._perturbs:
                raise OptionError(f"perturb cannot be combined with {_BATCHED}. Use jump_t.")
            return replace(problem, field=loose, limits=limits)
        timeline = problem.timeline
        if self._perturbs:
            timeline = replace(timeline, perturbs=True)
        if self._is_linear and timeline.shift is not None:
            timeline = GridOutputs(**vars(timeline))
        return replace(problem, field=loose, limits=limits, timeline=timeline, ends_on_zero=True)

    def _adaptive_options(self, times: list[float]) -> dict[str, object]:
        given = self._given
        given.pop("dtype", None)  # times are always in double precision
        growth = float(given.pop("ifactor", 10))
        shrinkage = float(given.pop("dfactor", 0.2))
        if not (growth >= 1 and 0 < shrinkage <= 1):
            raise OptionError(
                f"Need ifactor ≥ 1 and 0 < dfactor ≤ 1, not {growth} and {shrinkage}."
            )
        self._limits = {"most_growth": growth, "most_shrinkage": shrinkage}
        if "max_num_steps" in given:
            self._observers.append(AttemptLimit(float(given.pop("max_num_steps")), times))
        same = {name: given.pop(name) for name in _ADAPTIVE if name in given}
        same |= {name: finite_times(same[name]) for name in ("step_t", "jump_t") if name in same}
        return {
            "method": self._method,
            "h": unless_zero(given.pop("first_step", None)),
            **self._tolerances,
            **same,
        }

    def _fixed_step_options(self, t: Tensor, has_event: bool) -> dict[str, object]:
        given = self._given
        given.pop("norm", None)  # ignored without a warning, as rtol and atol are
        interp = given.pop("interp", "linear")
        if interp not in _INTERPOLANTS:
            raise bad_value("interp", interp, "'linear' or 'cubic'")
        self._perturbs = bool(given.pop("perturb", False))
        self._is_linear = interp == "linear"
        h = given.pop("step_size", None)
        make_grid = given.pop("grid_constructor", None)
        if h is not None and make_grid is not None:
            raise OptionError(
                "step_size and grid_constructor cannot be combined: each sets the steps."
            )
        if h is None and has_event:
            raise OptionError("With event_fn, a fixed-step method needs the option step_size.")
        grid = None
        if h is None:
            grid = t if make_grid is None else make_grid(self._func, flattened(self._y0), t)
        method = _interpolating(self._method, interp)
        layout = Layout(self._y0)
        tolerances = (
            _flat_tolerance(self._tolerances["rtol"], _RTOL, layout),
            _flat_tolerance(self._tolerances["atol"], _ATOL, layout),
        )
        try:
            self._stepper = stepper_for(method).like_torchdiffeq(
                interp, tolerances, self._take_count
            )
        except ValueError as error:
            raise OptionError(str(error)) from None
        return {"method": method, "h": h, "grid": grid}

    def _take_count(self, name: str, default: int) -> int:
        if name not in self._given:
            return default
        value = self._given.pop(name)
        if not is_count(value):
            raise bad_value(name, value, "a whole number, at least 1")
        return int(value)

    def _callbacks(
        self, is_adaptive: bool
    ) -> tuple[StepCallback | None, StepCallback | None, StepCallback | None]:
        before, accept, reject = (getattr(self._func, name, None) for name in _CALLBACKS)
        for name in _CALLBACKS:
            if hasattr(self._func, f"{name}_adjoint"):
                warn(f"{name}_adjoint is never called, as there is no adjoint solve. Use {name}.")
        if not is_adaptive and (accept or reject):
            warn("A fixed-step method calls only callback_step: it neither accepts nor rejects.")
            return before, None, None
        return before, accept, reject


# Single arguments in the forms that torchdiffeq takes, and in ours.


def our_method(method: str | ButcherTableau | None) -> str | ButcherTableau:
    name = method.lower() if isinstance(method, str) else None
    if name == "scipy_solver":
        raise OptionError(
            f"aca has no method {method!r}, which passes no gradient. The nearest is 'dopri5' "
            "(SciPy's RK45), 'bosh3' (RK23), 'dopri8' (DOP853), or 'rodas5p' for a stiff problem "
            "(Radau, BDF or LSODA)."
        )
    if name == "rk4":
        return "rk38"
    return method or "dopri5"


def our_tolerance(value: object, y0: Nest) -> object:
    """In torchdiffeq, an iterable is per member of a tuple, and per element of a tensor."""
    if isinstance(y0, Tensor):
        return np.array(value) if isinstance(value, list | tuple) else value
    if isinstance(value, Tensor | np.ndarray) and value.ndim:
        value = tuple(value)
    members = [] if is_too_deep(y0) else flatten(y0)
    if not (isinstance(value, list | tuple) and len(value) == len(members)):
        return value
    parts = []
    for part, member in zip(value, members, strict=True):
        is_flattened = getattr(part, "shape", None) == (member.numel(),)
        parts.append(part.reshape(member.shape) if is_flattened else part)
    return Layout(y0).nest(parts)


def _flat_tolerance(value: object, default: float, layout: Layout) -> object:
    """A tolerance for the iteration of an implicit method: one value, or one per member.

    None if it is not nested like the state.
    """
    if value is None:
        return default
    if isinstance(value, tuple | list | dict):
        return layout.align(value)
    return value


def flattened(y0: Nest) -> Tensor:
    return y0 if isinstance(y0, Tensor) else torch.cat([x.reshape(-1) for x in flatten(y0)])


def unless_zero(h: object) -> object:
    """A `first_step` of 0 asks for the default."""
    is_one_element = isinstance(h, Tensor) and not is_vmapped(h) and h.numel() == 1
    is_number = isinstance(h, int | float) or is_one_element
    if is_number and not torch.compiler.is_exporting() and h == 0:
        return None
    return h


def finite_times(times: object) -> object:
    """A time that is never reached may be given as inf."""
    if isinstance(times, list | tuple):
        return [t for t in times if not (isinstance(t, float) and math.isinf(t))]
    if not isinstance(times, Tensor) or is_vmapped(times) or torch.compiler.is_exporting():
        return times
    return times[~times.isinf()] if times.dim() <= 1 else times


def as_time(t: Tensor | float) -> Tensor:
    return t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64, device="cpu")


@cache
def _interpolating(method: str | ButcherTableau, interp: str) -> str | ButcherTableau:
    """An explicit Runge-Kutta method gets the interpolant `interp`. Others stay as they are."""
    stepper = stepper_for(method)
    if type(stepper) is RungeKutta:
        return _INTERPOLANTS[interp](stepper.tableau)
    return method


def _values(t: Tensor) -> list[float]:
    """The times as floats. Raises unless there is at least one, in one dimension."""
    times = []
    if isinstance(t, list | tuple) or getattr(t, "ndim", 0) == 1:
        reader = HostReader(torch.device("cpu"))
        times = reader.many("t", t, finite=False).values.tolist()
    if not times:
        raise bad_value("t", t, "a one-dimensional tensor of at least one time", batch_hint(t, 1))
    return times
