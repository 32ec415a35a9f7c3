"""The names of torch_ACA that `aca` has no use for itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from typing_extensions import Unpack

from aca._api import odesolve, solve_for_state
from aca._problem.options import OptionsLike, Overrides, merge
from aca._problem.problem import Habits
from aca._torch import untraced

odesolve_endtime = odesolve


@untraced
def odesolve_adjoint_sym12(
    func: Callable[..., Any], z0: Any, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Any:
    """Like `odesolve_adjoint`, but `gradient` is "reversible" and `method` is "alf" by default."""
    defaults = {"method": "alf", "gradient": "reversible"}
    return solve_for_state(func, z0, merge(options, overrides, defaults), Habits())
