"""From a call's mapping and keywords to `Options`, with hints for other solvers' keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from aca._errors import OptionError, bad_value, suggestion
from aca._options import DEFAULTS, Options, OptionsLike, changed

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


def merge(
    options: OptionsLike, overrides: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Options:
    if isinstance(options, Options):
        if not overrides and not defaults:
            return options
        options = {name: getattr(options, name) for name in changed(options, *DEFAULTS)}
    elif not isinstance(options, Mapping | None):
        hint = " Pass output times as t_eval=..." if isinstance(options, Tensor | list) else ""
        raise bad_value("options", options, "a mapping or an aca.Options", hint)
    given = {
        name: x
        for name, x in {**(options or {}), **overrides}.items()
        if x is not None or name not in DEFAULTS
    }
    for name in given.keys() - DEFAULTS.keys():
        _check_foreign_key(name, given.pop(name))
    return Options(**{**(defaults or {}), **given})


def _check_foreign_key(name: str, value: Any) -> None:
    if name == "return_solver":
        if value:
            raise OptionError(
                "return_solver is not supported. Call sol = aca.solve(func, z0, options, "
                "dense_output=True), then read sol.z, sol.stats and sol.evaluate(t)."
            )
    elif name not in _WITHOUT_EFFECT:
        hint = suggestion(_OTHER_NAMES.get(name, name), DEFAULTS)
        raise OptionError(f"Unknown option {name!r}.{hint} The options are {', '.join(DEFAULTS)}.")
