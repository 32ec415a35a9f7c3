"""The options of a solve, and the checks that need no state."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict, get_args

import numpy as np
import torch
from torch import Tensor

from aca._errors import OptionError, suggestion
from aca.solvers.methods import NAMES, named_stepper, tableau_stepper
from aca.solvers.stepper import RungeKutta
from aca.solvers.tableau import ButcherTableau

Time = float | Tensor
Times = Sequence[Time] | Tensor | np.ndarray
Gradient = Literal["aca", "backprop", "stagewise", "reversible"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """The options of a solve, frozen and typed. `None` always means the default.

    Raises:
        OptionError: If a value is not allowed, or two options cannot be combined.
    """

    method: str | ButcherTableau = "dopri5"
    """The name of a method, in any letter case, or a tableau."""
    t0: Time | None = None
    """The start. Default: 0, or the start of `grid`."""
    t1: Time | None = None
    """The end. Default: the end of `grid`, or the last of `t_eval`, or 1."""
    t_eval: Times | None = None
    """Output times, in order from `t0` on. They do not change the steps."""
    h: Time | None = None
    """The step of a fixed-step method, or the first step of an adaptive one. A magnitude."""
    grid: Times | None = None
    """The step times, both ends included. Any method then runs without error control."""
    rtol: Any = 1e-3
    """Relative tolerance: a number, a tensor that broadcasts, or one of these per member."""
    atol: Any = 1e-6
    """Absolute tolerance, in the same forms."""
    norm: Callable[[Any], Tensor | float] | None = None
    """The size of a scaled error that is nested like the state. Default: the largest member RMS."""
    safety: float = 0.9
    """The fraction of the predicted best step to take."""
    min_step: float = 0.0
    """Missing the tolerance at this step size is an error."""
    max_step: float = math.inf
    step_t: Times | None = None
    """Times that steps must land on."""
    jump_t: Times | None = None
    """Times where the field jumps. Steps land on them, and each sees its own side."""
    neval_max: int = 500_000
    """The most evaluations of the field in the forward pass."""
    args: Sequence[Any] = ()
    """Passed on to `func`. Tensors in it get gradients."""
    gradient: Gradient | None = None
    """How to differentiate. Default: "aca", except in `odesolve` and `odeint`."""
    checkpoints: int | None = None
    """The most step inputs to store at once, `z0` included. Default: all."""
    memory_budget: int | str | None = None
    """Bytes, or text such as "500MB". Picks the fastest `gradient` and `checkpoints` that fit."""
    event: Callable[[Tensor, Any], Tensor] | None = None
    """The solve stops where a component of `event(t, z)` first reaches zero."""
    dense_output: bool = False
    """Keep what `Solution.evaluate` needs."""
    callback: Callable[[float, float, Any, bool], object] | None = None
    """`callback(t, h, z, accepted)`, after each attempt to step by `h` from `z` at `t`."""
    compile: bool = False
    """Compile the step and its pullback."""
    process_group: Any = None
    """A `torch.distributed` group whose ranks share the error norm, and so the steps."""
    progress: bool = False
    """Show a bar over time, in both passes."""
    print_neval: bool = False
    """Print the number of evaluations of the forward pass."""

    def __post_init__(self) -> None:
        values = vars(self)
        for name, default in DEFAULTS.items():
            if values[name] is None:
                values[name] = default
            elif values[name] is not default and name in _RULES:
                is_allowed, allowed = _RULES[name]
                if not is_allowed(values[name]):
                    raise bad_value(name, values[name], allowed)
        _check_combinations(self, stepper_for(self.method))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "format": 1}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = {**DEFAULTS, **state}  # an older file lacks the options that were added since
        if (saved := values.pop("format", 1)) != 1:
            raise ValueError(f"These Options have format {saved}; they need a newer aca.")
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
    norm: Callable[[Any], Tensor | float] | None
    safety: float | None
    min_step: float | None
    max_step: float | None
    step_t: Times | None
    jump_t: Times | None
    neval_max: int | None
    args: Sequence[Any] | None
    gradient: Gradient | None
    checkpoints: int | None
    memory_budget: int | str | None
    event: Callable[[Tensor, Any], Tensor] | None
    dense_output: bool | None
    callback: Callable[[float, float, Any, bool], object] | None
    compile: bool | None
    process_group: Any
    progress: bool | None
    print_neval: bool | None


OptionsLike = Options | Mapping[str, Any] | None

DEFAULTS = {field.name: field.default for field in fields(Options)}

# Keys of torch_ACA and TorchDiffEqPack that cannot change a correct result.
_WITHOUT_EFFECT = {
    "print_direction",
    "print_time",
    "step_dif_ratio",
    "regenerate_graph",
    "delete_graph",
    "interpolation_method",
}


def merge(
    options: OptionsLike, overrides: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Options:
    if isinstance(options, Options):
        if not overrides and not defaults:
            return options
        options = {name: getattr(options, name) for name in changed(options, *DEFAULTS)}
    elif not isinstance(options, Mapping | None):
        raise bad_value("options", options, "a mapping or an aca.Options")
    given = {
        name: x
        for name, x in {**(options or {}), **overrides}.items()
        if x is not None or name not in DEFAULTS
    }
    for name in given.keys() - DEFAULTS.keys():
        _check_foreign_key(name, given.pop(name))
    return Options(**{**(defaults or {}), **given})


def changed(options: Options, *names: str) -> list[str]:
    """Those of the named options that are not at their defaults."""
    values = vars(options)
    return [
        name
        for name in names
        if values[name] is not DEFAULTS[name]
        and not (isinstance(values[name], int | float | str) and values[name] == DEFAULTS[name])
    ]


def stepper_for(method: str | ButcherTableau) -> RungeKutta:
    if isinstance(method, ButcherTableau):
        return tableau_stepper(method)
    if isinstance(method, str) and method.lower() in NAMES:
        return named_stepper(method.lower())
    allowed = f"an aca.ButcherTableau or one of {', '.join(NAMES)}"
    raise bad_value("method", method, allowed, suggestion(method, NAMES))


def budget_bytes(budget: Any) -> int | None:
    """The number of bytes that a `memory_budget` stands for, or None if it is malformed."""
    if not isinstance(budget, str):
        return int(budget) if _is_real(budget) and 0 < budget < math.inf else None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(i?)b|b)?\s*", budget.lower())
    if not match:
        return None
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** " kmg".index(prefix or " ")
    return round(float(number) * unit) or None


def bad_value(name: str, value: Any, allowed: str, hint: str = "") -> OptionError:
    shown = repr(value)
    shown = shown if len(shown) <= 120 else shown[:117] + "..."
    return OptionError(f"{name} must be {allowed}, but is {shown}.{hint}")


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_real(value) and 1 <= value < math.inf and value == int(value)


def _is_group(value: Any) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


_FLAG = (lambda x: isinstance(x, int | np.bool_) and x in (0, 1), "True or False")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "h": (lambda x: _is_real(x) and 0 < abs(x) < math.inf, "a finite number other than 0"),
    "safety": (lambda x: _is_real(x) and 0 < x <= 1, "a number above 0 and at most 1"),
    "min_step": (lambda x: _is_real(x) and 0 <= x < math.inf, "a finite number, at least 0"),
    "max_step": (lambda x: _is_real(x) and x > 0, "a number above 0"),
    "neval_max": (_is_count, "a whole number, at least 1"),
    "checkpoints": (_is_count, "a whole number, at least 1"),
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
    "compile": _FLAG,
    "progress": _FLAG,
    "print_neval": _FLAG,
}

_EXCLUSIVE = {
    ("h", "grid"): "each sets the steps",
    ("memory_budget", "gradient"): "the budget chooses the gradient mode",
    ("memory_budget", "checkpoints"): "the budget chooses the number of checkpoints",
    ("memory_budget", "compile"): "the memory of a compiled step cannot be predicted",
    ("process_group", "event"): "the ranks would stop at different times",
    ("process_group", "memory_budget"): "the ranks could choose different schedules",
}
_EXCLUDED_BY_GRADIENT = {
    ("backprop", "checkpoints"): "backpropagation keeps every step",
    ("reversible", "checkpoints"): "a reversible solve stores no checkpoints",
    ("reversible", "compile"): "only whole steps are compiled, and only forwards",
    ("stagewise", "compile"): "only whole steps are compiled",
}


def _check_combinations(options: Options, stepper: RungeKutta) -> None:
    gradient, modes = options.gradient, get_args(Gradient)
    if gradient is not None and gradient not in modes:
        raise bad_value("gradient", gradient, f"one of {modes}", suggestion(gradient, modes))
    given = changed(options, *DEFAULTS)
    for (first, second), reason in _EXCLUSIVE.items():
        if first in given and second in given:
            raise OptionError(f"{first} and {second} cannot be combined: {reason}.")
    for (mode, name), reason in _EXCLUDED_BY_GRADIENT.items():
        if gradient == mode and name in given:
            raise OptionError(f"gradient={mode!r} and {name} cannot be combined: {reason}.")
    if gradient == "reversible" and not stepper.carries_state:
        allowed = "'alf' or 'alf_fixed' with gradient='reversible', which inverts each step"
        raise bad_value("method", options.method, allowed)
    if options.min_step > options.max_step:
        raise OptionError(f"min_step={options.min_step} is above max_step={options.max_step}.")


def _check_foreign_key(name: str, value: Any) -> None:
    if name == "return_solver":
        if value:
            raise OptionError(
                "return_solver is not supported. Call sol = aca.solve(func, z0, options, "
                "dense_output=True), then read sol.z, sol.stats and sol.evaluate(t)."
            )
    elif name not in _WITHOUT_EFFECT:
        raise OptionError(
            f"Unknown option {name!r}.{suggestion(name, DEFAULTS)} "
            f"The options are {', '.join(DEFAULTS)}."
        )
