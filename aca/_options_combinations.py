"""The options that cannot go together, and those that need another."""

from __future__ import annotations

import math
from typing import Any

from aca._errors import OptionError, bad_value
from aca.solvers.stepper import Invertible, Stepper

OptionValues = Any
"""An `aca.Options`. That class calls these checks while it is being made."""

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


def check_combinations(options: OptionValues, stepper: Stepper, given: list[str]) -> None:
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


def method_name(options: OptionValues) -> str:
    """For a message. A tableau is too long to show."""
    return f"method={options.method!r}" if isinstance(options.method, str) else "this method"


def _check_refinable(options: OptionValues, stepper: Stepper) -> None:
    method = method_name(options)
    if options.gradient == "backprop":
        other, reason = "gradient='backprop'", "that mode differentiates the steps as they are"
    elif options.grid is not None or stepper.error_order is None:
        other, reason = method if options.grid is None else "grid", "fixed steps are never refined"
    else:
        return
    raise OptionError(f"gradient_rtol and {other} cannot be combined: {reason}.")


def refuse_for_batched_loop(options: OptionValues, stepper: Stepper, name: str) -> None:
    """Raise if the batched loop, which `name` calls for, cannot serve these options."""
    if options.process_group is not None:
        other, reason = "process_group", "the ranks could not agree on their steps"
    elif options.gradient == "reversible":
        other, reason = "gradient='reversible'", "such steps cannot be inverted"
    elif stepper.carried_states:
        other = f"method={options.method!r}"
        reason = "a method that carries a history needs one clock and no resets"
    elif stepper.has_many_stages and name in ("per_sample", "vmap"):
        other, reason = "method='rkc'", "each sample would need its own number of stages"
    else:
        return
    raise OptionError(f"{name} and {other} cannot be combined: {reason}.")
