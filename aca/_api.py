"""The public functions `solve`, `odesolve_adjoint` and `odesolve`."""

from __future__ import annotations

from collections.abc import Callable

from typing_extensions import Unpack

from aca._field.state import Nest, Nesting, flatten
from aca._options import Gradient, Options, OptionsLike, Overrides, Times, merge
from aca._problem.build import build_problem
from aca._problem.time_reader import is_one_time
from aca._solution import Solution
from aca._solve import run
from aca._torch.transforms import untraced


@untraced
def solve(
    func: Callable[..., Nest], z0: Nest, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Solution:
    """Solve dz/dt = func(t, z, *args), differentiably, with the graph of only one step at a time.

    By default the solve runs from t = 0 to 1 with the adaptive method "dopri5". The forward pass
    stores the input of each step, and the backward pass rebuilds one step's graph at a time. With
    adaptive steps it also checks each step's gradient, and refines the steps that fail.

    Args:
        func: The field: any callable that returns dz/dt with the nesting and shapes of `z`. `t` is
            a 0-d tensor. Every tensor that `func` uses gets its gradient, without being listed.
        z0: The state at `t0`: a floating or complex tensor, or any nest of tuples, lists and dicts
            of them, on one device. These members may differ in shape and dtype.
        options: A mapping or an `aca.Options`, which describes each key. It is never modified.
        **overrides: Options that take precedence over `options`.

    Returns:
        An `aca.Solution`. Its `z` is the final state, shaped like `z0`. With `t_eval`, a member of
        shape S gives shape (len(t_eval), *S).

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end.
        ReplayError: Mostly from the backward pass, if it cannot reproduce the forward pass.

    References:
        Zhuang et al., "Adaptive Checkpoint Adjoint Method for Gradient Estimation in Neural ODE",
        ICML 2020.

    Example:
        >>> import aca, torch
        >>> rate = torch.tensor(-1.0, requires_grad=True)
        >>> sol = aca.solve(lambda t, z: rate * z, torch.ones(3), t_eval=[0.5, 1], rtol=1e-6)
        >>> sol.z.shape
        torch.Size([2, 3])
        >>> sol.z[-1, 0].backward()
        >>> rate.grad  # exp(-1)
        tensor(0.3679)
    """
    return run(build_problem(func, z0, merge(options, overrides)))


@untraced
def odesolve_adjoint(
    func: Callable[..., Nest], z0: Nest, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Nest:
    """Solve like `aca.solve`, but return only the state.

    Args:
        func: The field, called as `func(t, z, *args)`. It returns dz/dt, shaped like `z`.
        z0: The state at `t0`: a tensor, or any nest of tuples, lists and dicts of tensors.
        options: A mapping or an `aca.Options`, which describes each key.
        **overrides: Options that take precedence over `options`.

    Returns:
        The final state, shaped like `z0`. With `t_eval`, the state at each output time: every
        member gains a leading time axis, unless `t_eval` holds just one time.

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end.
        ReplayError: Mostly from the backward pass, if it cannot reproduce the forward pass.

    Example:
        >>> import aca, torch
        >>> z0 = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> z1 = aca.odesolve_adjoint(lambda t, z: -z, z0, {"method": "rk4", "h": 0.1})
        >>> z1.sum().backward()
        >>> z0.grad
        tensor([0.3679, 0.3679])
    """
    return solve_for_state(func, z0, merge(options, overrides))


@untraced
def odesolve(
    func: Callable[..., Nest], z0: Nest, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Nest:
    """Solve like `aca.odesolve_adjoint`, but keep every step's graph for backpropagation.

    So `func` may be any differentiable code. The gradient of adaptive steps is checked, unless
    you pass `gradient="backprop"` yourself. `checkpoints` and `memory_budget` select "aca".
    `aca.odesolve_endtime` is another name for this function.

    Args:
        func: The field, called as `func(t, z, *args)`. It returns dz/dt, shaped like `z`.
        z0: The state at `t0`: a tensor, or any nest of tuples, lists and dicts of tensors.
        options: A mapping or an `aca.Options`, which describes each key.
        **overrides: Options that take precedence over `options`.

    Returns:
        The final state, shaped like `z0`. With `t_eval`, the state at each output time: every
        member gains a leading time axis, unless `t_eval` holds just one time.

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end.

    Example:
        >>> import aca, torch
        >>> aca.odesolve(lambda t, z: -z, torch.ones(()), method="euler", h=0.5, t_eval=[0.5, 1])
        tensor([0.5000, 0.2500])
    """
    return solve_for_state(func, z0, merge(options, overrides), "backprop")


def solve_for_state(
    func: Callable[..., Nest], z0: Nest, options: Options, default_gradient: Gradient = "aca"
) -> Nest:
    """Return only the state. As in torch_ACA, a single output time gives it no time axis."""
    solution = run(build_problem(func, z0, options, default_gradient))
    if options.t_eval is None or len(solution.t) != 1 or _count(options.t_eval) != 1:
        return solution.z
    tables = flatten(solution.z)
    return Nesting(solution.z, tables).nest([table[0] for table in tables])


def _count(times: Times) -> int:
    return 1 if is_one_time(times) else len(times)
