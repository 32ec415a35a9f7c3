"""The solve functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from typing_extensions import Unpack

from aca._problem.options import Options, OptionsLike, Overrides, merge
from aca._problem.problem import Habits
from aca._problem.state import Layout, flatten
from aca._solution import Solution
from aca._solve import run
from aca._torch import untraced


@untraced
def solve(
    func: Callable[..., Any], z0: Any, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Solution:
    """Solve dz/dt = func(t, z, *args), with backprop's gradient in the memory of one step.

    Args:
        func: Any callable. `t` is a 0-d tensor, and `z` and the result are nested like `z0`. Every
            tensor that it uses gets its gradient, without being listed.
        z0: A floating or complex tensor, or any nest of tuples, lists and dicts of them.
        options: A mapping or an `aca.Options`, which describes each key. It is never modified.
        **overrides: Options that take precedence over `options`.

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end.
        ReplayError: Mostly from the backward pass, if it cannot reproduce the forward pass.
    """
    return run(func, z0, merge(options, overrides), Habits())


@untraced
def odesolve_adjoint(
    func: Callable[..., Any], z0: Any, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Any:
    """Like `solve`, but return only the state: at `t1`, or at each of `t_eval`.

    With `t_eval` each member has a leading time axis, unless `t_eval` holds just one time.
    """
    return solve_for_state(func, z0, merge(options, overrides), Habits())


@untraced
def odesolve(
    func: Callable[..., Any], z0: Any, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Any:
    """Like `odesolve_adjoint`, but `gradient` is "backprop" by default."""
    return solve_for_state(func, z0, merge(options, overrides), Habits(default_gradient="backprop"))


def solve_for_state(func: Callable[..., Any], z0: Any, options: Options, habits: Habits) -> Any:
    solution = run(func, z0, options, habits)
    if solution.t.shape != (1,) or _count(options.t_eval) != 1:
        return solution.z
    return Layout(z0).nest([member[0] for member in flatten(solution.z)])


def _count(times: Any) -> int:
    return 1 if getattr(times, "ndim", None) == 0 or not hasattr(times, "__len__") else len(times)
