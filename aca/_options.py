"""`Options`: merging a call's keywords into them, and the checks that need no state."""

from __future__ import annotations

import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict, TypeGuard, get_args

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, bad_value, suggestion
from aca._field.state import Nest
from aca._torch.host import is_vmapped
from aca.solvers.algebra import Mask, Number
from aca.solvers.methods import NAMES, named_stepper, tableau_stepper
from aca.solvers.stepper import Invertible, Stepper
from aca.solvers.tableau import ButcherTableau

Time = float | Tensor
Times = Sequence[Time] | Tensor | np.ndarray
Gradient = Literal["aca", "backprop", "stagewise", "reversible"]

FORMAT_1_TOLERANCES = {"rtol": 1e-3, "atol": 1e-6}
"""The defaults when `Options` and blocks were stored in format 1."""

TIME_OPTIONS = ("t0", "t1", "t_eval", "h", "grid", "step_t", "jump_t")

_LARGEST: Any = sys.float_info.max  # mypy would not compare a float with a `numbers.Rational`

# The options that cannot go together, and those that need another. Each comes with the reason.
_EXCLUSIVE = {
    ("h", "grid"): "each sets the steps",
    ("memory_budget", "gradient"): "the budget chooses the gradient mode",
    ("memory_budget", "checkpoints"): "the budget chooses the number of checkpoints",
    ("process_group", "event"): "the ranks would stop at different times",
    ("process_group", "memory_budget"): "the ranks could choose different schedules",
}
_EXCLUDED_BY_GRADIENT = {
    ("backprop", "checkpoints"): "backpropagation keeps every step",
    ("reversible", "checkpoints"): "a reversible solve stores no checkpoints",
    ("reversible", "compile"): "only whole steps are compiled, and only forwards",
    ("stagewise", "compile"): "only whole steps are compiled",
}
_NEEDS = {
    "on_failure": ("per_sample", "one failure ends a solve whose samples share their steps"),
    "on_jump": ("jump_t", "it gives the times of the jumps"),
    "on_event": ("event", "it says when to reset"),
    "event_direction": ("event", "it has the crossings to count"),
    "max_events": ("on_event", "without it the first event ends the solve"),
}

# Keys of torch_ACA and TorchDiffEqPack that cannot change a correct result.
_WITHOUT_EFFECT = {
    "print_direction",
    "print_time",
    "step_dif_ratio",
    "regenerate_graph",
    "delete_graph",
    "interpolation_method",
}

# What other solvers call our options. The nearest spelling would often be the wrong option.
_OTHER_NAMES = {
    **dict.fromkeys(("step_size", "stepsize", "step", "dt", "dt0", "first_step", "h0"), "h"),
    **dict.fromkeys(("max_steps", "max_num_steps", "maxiters", "mxstep", "max_nfe"), "neval_max"),
    **dict.fromkeys(("dtmax", "dt_max", "hmax"), "max_step"),
    **dict.fromkeys(("dtmin", "dt_min", "hmin"), "min_step"),
    **dict.fromkeys(("t", "ts", "saveat"), "t_eval"),
    "solver": "method",
    "reltol": "rtol",
    "abstol": "atol",
    "tstops": "step_t",
    "grid_constructor": "grid",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """The options of a solve, frozen and typed.

    `aca.solve` and `aca.ODEBlock` take the same names as keywords, or as the keys of a mapping.
    `None` always means the default. A time may be a number or a tensor, and gets a gradient if it
    requires one. With fixed steps, `rtol`, `atol`, `norm`, `safety`, `min_step` and `max_step` have
    no effect, and the solve warns if they are set.

    Args:
        method: An `aca.ButcherTableau`, or a name in any letter case. The adaptive methods are
            "dopri5" (the default), "tsit5", "dopri8", "bosh3", "fehlberg2", "heun_euler" and
            "alf"; for stiff problems, "rodas5p" (small systems) and "rkc" (large diffusive
            ones). The fixed-step methods, which need `h` or `grid`, are "euler", "midpoint",
            "heun2", "heun3", "rk4", "rk38", "alf_fixed", "explicit_adams", "implicit_adams", and
            the implicit "implicit_euler", "implicit_midpoint", "trapezoid", "sdirk2", "trbdf2",
            "radauIIA3", "radauIIA5", "gl4" and "gl6".
        t0: The start time. Default: the start of `grid`, or 0.
        t1: The end time. Default: the end of `grid`, or the last of `t_eval`, or 1. If it is below
            `t0`, the solve runs backwards. With `event`, it may be infinite. Without, and with
            "rodas5p", `math.inf` gives the steady state, and so does that as the last of `t_eval`.
        t_eval: The output times, in order from `t0` on; repeats are allowed. Outputs are
            interpolated, so they do not change the steps. A time beyond `t1` extends the solve.
        h: The step size of a fixed-step method, or the first step size of an adaptive one. Its
            sign is ignored. Not with `grid`.
        grid: The step times, both ends included. Any method then runs without error control.
        rtol: The relative tolerance: a number, a tensor that broadcasts to the state, or one of
            these per member, nested like the state. Default: 1e-6, or 1e-8 for "rodas5p" in
            float64 unless it solves for a steady state. If `func` computes in float16 it is
            about 1e-4, and in bfloat16 1e-3. Networks train well at 1e-3, in far fewer steps.
        atol: The absolute tolerance, in the same forms. Default: `rtol / 1000`, times the largest
            entry of `z0` if that is below 1. A far smaller element gets `rtol` times its own size.
        norm: A function from the scaled error, which is nested like the state, to a scalar. A step
            is accepted at 1 or less. Default: the largest root mean square of any member. With
            the default `rtol` it is at least the largest scaled error, over 32.
        safety: The fraction of the predicted best step size to take, above 0 and at most 1.
        min_step: The smallest step size. Missing the tolerance at it raises `StepSizeError`.
        max_step: The largest step size.
        step_t: Times that steps must land on.
        jump_t: Times at which `func` is discontinuous. Steps land on them, and never evaluate
            `func` across one.
        neval_max: The most evaluations of `func` in the forward pass, and likewise in refining
            steps. Needing more raises `StepLimitError`: before the first step, if `h`, `max_step`
            or the step times show a need for over 1000, and no `event` or `callback` is given.
        args: A tuple of further arguments, as in `func(t, z, *args)`. Tensors in it get gradients.
        mass: For "rodas5p", the constant M in M·z' = func(t, z), over the flattened state: a
            matrix or its diagonal. It may require grad. If it is singular, the equations must be
            of index 1, and the algebraic variables of `z0` are only a first guess. Default: the
            identity.
        gradient: How to differentiate. The modes agree to rounding, unless steps are refined.
            "aca" stores the input of each step, and rebuilds one step's graph at a time.
            "stagewise" rebuilds the graph of one evaluation at a time: less memory, and more
            calls unless the state is small.
            "reversible" inverts the steps instead of storing them, and needs "alf" or "alf_fixed".
            "backprop" keeps every step's graph, as all do in `torch.func`'s reverse mode.
            Default: "aca", unless the function that you call names another.
        gradient_rtol: The relative error that one step of an adaptive solve may add to the
            gradient. By default all steps together may add a few times the square root of `rtol`.
            A number cannot go with fixed steps or "backprop". `math.inf` turns the control off.
        checkpoints: The most step inputs to store at once, `z0` included. The backward pass
            recomputes the others. Default: all. Not with "backprop" or "reversible".
        memory_budget: Bytes, or text such as "500MB" in KB, MB, GB, KiB, MiB or GiB. The solve
            picks the fastest `gradient` and `checkpoints` that fit, and keeps the graphs of as many
            steps as the rest has room for. Not with either of those, or `process_group`.
        event: The solve stops where a component of `event(t, z)`, a scalar or a vector, first
            reaches zero.
        dense_output: Whether to store each step's input and stages, for `Solution.evaluate`.
        callback: Called as `callback(t, h, z, accepted)` after each attempt to step by the signed
            `h` from state `z` at time `t`. `z` is a copy for logging; a loss should use `t_eval`.
        compile: Whether to compile the solve and its backward pass. True takes the faster back end
            that applies. "native" or "inductor" takes that one, or raises an error that says what
            stands in the way. Not with "stagewise" or "reversible".
        process_group: A `torch.distributed` group whose ranks share one error norm, and so take
            the same steps, as a collective inside `func` needs. Not with `event`, `on_jump`,
            `per_sample`, `memory_budget` or "rkc".
        progress: Whether to show a progress bar, in both passes.
        print_neval: Whether to print the number of evaluations in the forward pass.
        per_sample: Whether the first axis of every member is a batch of B independent problems,
            each with its own steps. `func` then sees `t` of shape (B,). `t0`, `t1` and `h` may have
            shape (B,), and `t_eval`, `grid`, `step_t` and `jump_t` shape (T, B), with NaN after a
            sample's last time. `norm` returns (B,), `event` returns (B,) or (B, K), and `callback`
            gets tensors. Not with "rkc", the leapfrog or Adams methods, or `process_group`.
        on_failure: With `per_sample`, "stop" gives up on a failing sample and finishes the others;
            see `Solution.failed`. A sample that fails at its first evaluation always raises.
        on_jump: Called as `on_jump(t, z, index)` at `jump_t[index]`. It returns the state from
            which the solve goes on. A jump at `t0` is applied, and one at `t1` is not. `index` is
            an int, or with `per_sample` a long tensor of shape (B,). Not with the leapfrog or Adams
            methods.
        on_event: Called as `on_event(t, z, fired)` at an event, which then does not end the solve.
            It returns the state to go on from. `fired` is a bool tensor shaped like `event`'s
            result. Not with the leapfrog or Adams methods.
        event_direction: With -1 or 1, only falling or rising crossings count, and a zero at the
            start does not fire; with 0, both count. One value, or one per component.
        max_events: With `on_event`, the event of this number ends the solve, before its reset.
        switches: Whether to locate the jumps of `func` itself, such as that of `torch.where(z < 1,
            a, b)`, so that the gradient has their terms. Default: only with adaptive steps. False
            also accepts a jump that cannot be located, and a kink under a second derivative.
        readout: Called as `readout(t, z)` at each output time. It returns a nest of tensors, which
            `Solution.z` holds in place of the state, so the states at those times take no memory.
            Every tensor that it uses gets its gradient. With `per_sample`, `t` has shape (B,), and
            the first axis of each result must be the batch.

    Raises:
        OptionError: If a value is not allowed, or two options cannot be combined. Times and
            tolerances are checked later, by the solve.

    Example:
        >>> import aca, torch
        >>> options = aca.Options(method="euler", h=0.5)
        >>> aca.solve(lambda t, z: z, torch.ones(()), options).z
        tensor(2.2500)
        >>> aca.solve(lambda t, z: z, torch.ones(()), options, h=1).z
        tensor(2.)
    """

    method: str | ButcherTableau = "dopri5"
    t0: Time | None = None
    t1: Time | None = None
    t_eval: Times | None = None
    h: Time | None = None
    grid: Times | None = None
    rtol: Any = None
    atol: Any = None
    norm: Callable[[Nest], Tensor | float] | None = None
    safety: float = 0.9
    min_step: float = 0.0
    max_step: float = math.inf
    step_t: Times | None = None
    jump_t: Times | None = None
    neval_max: int = 500_000
    args: Sequence[Any] = ()
    gradient: Gradient | None = None
    mass: Any = None
    gradient_rtol: float | None = None
    checkpoints: int | None = None
    memory_budget: int | str | None = None
    event: Callable[[Tensor, Nest], Tensor] | None = None
    dense_output: bool = False
    callback: Callable[[Number, Number, Nest, Mask], object] | None = None
    compile: bool | Literal["native", "inductor"] = False
    process_group: Any = None
    progress: bool = False
    print_neval: bool = False
    per_sample: bool = False
    on_failure: Literal["raise", "stop"] = "raise"
    on_jump: Callable[[Tensor, Nest, Any], Nest] | None = None
    on_event: Callable[[Tensor, Nest, Tensor], Nest] | None = None
    event_direction: Any = 0
    max_events: int | None = None
    switches: bool | None = None
    readout: Callable[[Tensor, Nest], Nest] | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        for name, default in DEFAULTS.items():
            if values[name] is None:
                values[name] = default
            elif values[name] is not default and name in RULES:
                is_allowed, allowed = RULES[name]
                if isinstance(values[name], np.ndarray) and values[name].size == 1:
                    values[name] = values[name].flat[0]
                if not (_is_read_later(self, name) or is_allowed(values[name])):
                    hint = batch_hint(values[name], 0) if name == "h" else ""
                    raise bad_value(name, values[name], allowed, hint)
        stepper = stepper_for(self.method)
        gradient = self.gradient
        modes = get_args(Gradient)
        if gradient is not None and gradient not in modes:
            raise bad_value("gradient", gradient, f"one of {modes}", suggestion(gradient, modes))
        check_combinations(self, stepper, changed(self, *DEFAULTS))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "format": 2}

    def __setstate__(self, state: dict[str, object]) -> None:
        # An older file lacks the options that were added since. Format 1 always has tolerances.
        values = {**DEFAULTS, **state}
        saved_format = values.pop("format", 1)
        if saved_format not in (1, 2):
            raise ValueError(f"These Options have format {saved_format}; they need a newer aca.")
        vars(self).update(values)


class Overrides(TypedDict, total=False):
    """`Options` as keywords, so that editors complete them."""

    method: str | ButcherTableau | None
    t0: Time | None
    t1: Time | None
    t_eval: Times | None
    h: Time | None
    grid: Times | None
    rtol: Any
    atol: Any
    norm: Callable[[Nest], Tensor | float] | None
    safety: float | None
    min_step: float | None
    max_step: float | None
    step_t: Times | None
    jump_t: Times | None
    neval_max: int | None
    args: Sequence[Any] | None
    gradient: Gradient | None
    mass: Any
    gradient_rtol: float | None
    checkpoints: int | None
    memory_budget: int | str | None
    event: Callable[[Tensor, Nest], Tensor] | None
    dense_output: bool | None
    callback: Callable[[Number, Number, Nest, Mask], object] | None
    compile: bool | Literal["native", "inductor"] | None
    process_group: Any
    progress: bool | None
    print_neval: bool | None
    per_sample: bool | None
    on_failure: Literal["raise", "stop"] | None
    on_jump: Callable[[Tensor, Nest, Any], Nest] | None
    on_event: Callable[[Tensor, Nest, Tensor], Nest] | None
    event_direction: Any
    max_events: int | None
    switches: bool | None
    readout: Callable[[Tensor, Nest], Nest] | None


OptionsLike = Options | Mapping[str, Any] | None

DEFAULTS = {field.name: field.default for field in fields(Options)}


def merge(
    options: OptionsLike,
    overrides: Mapping[str, object],
    defaults: Mapping[str, object] | None = None,
) -> Options:
    """A call's options. `overrides` beat `options`, which beat the function's own `defaults`."""
    if isinstance(options, Options):
        if not overrides and not defaults:
            return options
        options = {name: getattr(options, name) for name in changed(options, *DEFAULTS)}
    elif not isinstance(options, Mapping | None):
        hint = " Pass output times as t_eval=..." if isinstance(options, Tensor | list) else ""
        raise bad_value("options", options, "a mapping or an aca.Options", hint)
    given = {**(options or {}), **overrides}
    for name, value in list(given.items()):
        if value is None and name in DEFAULTS:  # None means the default
            del given[name]
    for name in given.keys() - DEFAULTS.keys():
        _check_foreign_key(name, given.pop(name))
    if defaults:
        given = {**defaults, **given}
    return Options(**given)


def _check_foreign_key(name: str, value: object) -> None:
    """Raise for a key that is no option, unless it is another solver's and can be ignored."""
    if name == "return_solver":
        if value:
            raise OptionError(
                "return_solver is not supported. Call sol = aca.solve(func, z0, options, "
                "dense_output=True), then read sol.z, sol.stats and sol.evaluate(t)."
            )
    elif name not in _WITHOUT_EFFECT:
        hint = suggestion(_OTHER_NAMES.get(name, name), DEFAULTS)
        raise OptionError(f"Unknown option {name!r}.{hint} The options are {', '.join(DEFAULTS)}.")


def changed(options: Options, *names: str) -> list[str]:
    """Those of the named options that are not at their defaults."""
    values = vars(options)
    found = []
    for name in names:
        value = values[name]
        default = DEFAULTS[name]
        if value is default:
            continue
        if isinstance(value, int | float | str) and value == default:  # a tensor is never compared
            continue
        found.append(name)
    return found


def is_adaptive(options: Options) -> bool:
    return stepper_for(options.method).error_order is not None and options.grid is None


def stepper_for(method: str | ButcherTableau) -> Stepper:
    if isinstance(method, ButcherTableau):
        return tableau_stepper(method)
    if isinstance(method, str) and method.lower() in NAMES:
        return named_stepper(method.lower())
    allowed = f"an aca.ButcherTableau or one of {', '.join(NAMES)}"
    raise bad_value("method", method, allowed, suggestion(method, NAMES))


# Which options can go together.


def check_combinations(options: Options, stepper: Stepper, given: list[str]) -> None:
    """`given` names the options that are not at their defaults."""
    gradient = options.gradient
    for name, (needed, reason) in _NEEDS.items():
        if name in given and needed not in given:
            raise OptionError(f"{name} needs {needed}: {reason}.")
    for name in ("per_sample", "on_jump", "on_event"):
        if name in given:
            refuse_for_batched_loop(options, stepper, name)
    for (first, second), reason in _EXCLUSIVE.items():
        if first in given and second in given:
            raise OptionError(f"{first} and {second} cannot be combined: {reason}.")
    for (mode, name), reason in _EXCLUDED_BY_GRADIENT.items():
        if gradient == mode and name in given:
            raise OptionError(f"gradient={mode!r} and {name} cannot be combined: {reason}.")
    if gradient == "reversible" and not isinstance(stepper, Invertible):
        allowed = "'alf' or 'alf_fixed' with gradient='reversible', which inverts each step"
        raise bad_value("method", options.method, allowed)
    if options.mass is not None and not stepper.takes_mass:
        raise OptionError(
            f"mass and method={options.method!r:.40} cannot be combined: use 'rodas5p'."
        )
    if options.process_group is not None and stepper.has_many_stages:
        raise OptionError(
            "process_group and method='rkc' cannot be combined: the ranks' steps would have "
            "different numbers of stages."
        )
    if options.gradient_rtol is not None and options.gradient_rtol < math.inf:
        _check_refinable(options, stepper)
    if options.min_step > options.max_step:
        raise OptionError(f"min_step={options.min_step} is above max_step={options.max_step}.")


def method_name(options: Options) -> str:
    """For a message. A tableau is too long to show."""
    return f"method={options.method!r}" if isinstance(options.method, str) else "this method"


def _check_refinable(options: Options, stepper: Stepper) -> None:
    """Raise if `gradient_rtol` is set for a solve whose backward pass refines no steps."""
    if options.gradient == "backprop":
        other = "gradient='backprop'"
        reason = "that mode differentiates the steps as they are"
    elif options.grid is not None or stepper.error_order is None:
        other = method_name(options) if options.grid is None else "grid"
        reason = "fixed steps are never refined"
    else:
        return
    raise OptionError(f"gradient_rtol and {other} cannot be combined: {reason}.")


def refuse_for_batched_loop(options: Options, stepper: Stepper, name: str) -> None:
    """Raise if the batched loop, which `name` calls for, cannot serve these options."""
    if options.process_group is not None:
        other = "process_group"
        reason = "the ranks could not agree on their steps"
    elif options.gradient == "reversible":
        other = "gradient='reversible'"
        reason = "such steps cannot be inverted"
    elif stepper.carried_states:
        other = f"method={options.method!r}"
        reason = "a method that carries a history needs one clock and no resets"
    elif stepper.has_many_stages and name in ("per_sample", "vmap"):
        other = "method='rkc'"
        reason = "each sample would need its own number of stages"
    else:
        return
    raise OptionError(f"{name} and {other} cannot be combined: {reason}.")


# Which values each option allows, taken by itself.


def _is_read_later(options: Options, name: str) -> bool:
    """Whether this is an `h` that is not one number. The solve checks it with the other times."""
    if name != "h":
        return False
    h = options.h
    is_unreadable = isinstance(h, Tensor) and (torch.compiler.is_exporting() or is_vmapped(h))
    return bool(options.per_sample) or is_unreadable


def budget_bytes(budget: object) -> int | None:
    """The number of bytes that a `memory_budget` stands for, or None if it is malformed."""
    if not isinstance(budget, str):
        if is_real(budget) and 0 < budget < math.inf:
            return int(budget)
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(i?)b|b)?\s*", budget.lower())
    if not match:
        return None
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = {None: 0, "k": 1, "m": 2, "g": 3}[prefix]
    size = float(number) * base**power
    if size == math.inf or round(size) == 0:
        return None
    return round(size)


def overflows(value: object) -> bool:
    """Whether this is an exact number, such as 10**400, that no float can hold."""
    return isinstance(value, numbers.Rational) and not -_LARGEST <= value <= _LARGEST


def batch_hint(times: object, dims: int) -> str:
    """A sentence for times that have one axis more than the `dims` that are allowed."""
    shape = getattr(times, "shape", ())
    # The shape of nested lists is read along their first items.
    while isinstance(times, list | tuple) and times and len(shape) <= dims + 1:
        first = times[0]
        shape = (*shape, len(times), *getattr(first, "shape", ()))
        times = first
    if len(shape) != dims + 1 or math.prod(shape) == 1:
        return ""
    return " For times that differ between the samples of a batch, pass per_sample=True."


def _is_direction(value: object) -> bool:
    try:
        signs = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    except (ValueError, TypeError):
        return False
    is_numeric = signs.dtype.kind in "iuf" and signs.size > 0
    return is_numeric and bool(np.isin(signs, (-1, 0, 1)).all())


def _is_float(value: object) -> bool:
    return is_real(value) and not overflows(value)


def is_real(value: object) -> TypeGuard[float | Tensor]:
    """Whether this is one real number of any kind but bool, or a tensor of one real element."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_count(value: object) -> bool:
    return is_real(value) and bool(1 <= value < math.inf and value == int(value))


def _is_group(value: object) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def _is_flag(value: object) -> bool:
    return isinstance(value, int | np.bool_) and value in (0, 1)


def _is_compile_setting(value: object) -> bool:
    if isinstance(value, str):
        return value in ("native", "inductor")
    return _is_flag(value)


_FLAG = (_is_flag, "True or False")
RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "h": (lambda x: _is_float(x) and 0 < abs(x) < math.inf, "a finite number other than 0"),
    "safety": (lambda x: is_real(x) and 0 < x <= 1, "a number above 0 and at most 1"),
    "min_step": (lambda x: _is_float(x) and 0 <= x < math.inf, "a finite number, at least 0"),
    "max_step": (lambda x: _is_float(x) and x > 0, "a number above 0, or math.inf"),
    "gradient_rtol": (lambda x: _is_float(x) and x > 0, "a number above 0, or math.inf"),
    "neval_max": (is_count, "a whole number, at least 1"),
    "checkpoints": (is_count, "a whole number, at least 1"),
    "memory_budget": (
        lambda x: budget_bytes(x) is not None,
        'a positive number of bytes, or text such as "500MB" in KB, MB, GB, KiB, MiB or GiB',
    ),
    "args": (lambda x: isinstance(x, tuple | list), "a tuple, such as (x,)"),
    "norm": (callable, "callable"),
    "event": (callable, "callable"),
    "callback": (callable, "callable"),
    "process_group": (_is_group, "a torch.distributed.ProcessGroup that this rank is in"),
    "dense_output": _FLAG,
    "compile": (_is_compile_setting, 'True, False, "native" or "inductor"'),
    "progress": _FLAG,
    "print_neval": _FLAG,
    "per_sample": _FLAG,
    "switches": _FLAG,
    "on_failure": (lambda x: isinstance(x, str) and x in ("raise", "stop"), '"raise" or "stop"'),
    "readout": (callable, "callable"),
    "on_jump": (callable, "callable"),
    "on_event": (callable, "callable"),
    "event_direction": (_is_direction, "-1, 0 or 1, or one of these per component of event"),
    "max_events": (is_count, "a whole number, at least 1"),
}
"""By option: a test of its value, and the words for what passes it."""
