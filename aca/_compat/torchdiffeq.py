"""torchdiffeq's four functions, on the one solver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from aca._compat.conventions import AdjointParams
from aca._compat.translation import Translation, as_time
from aca._errors import OptionError, bad_value
from aca._field.state import Nest
from aca._torch.transforms import untraced
from aca.solvers.tableau import ButcherTableau


@untraced
def odeint(
    func: Callable[..., Nest],
    y0: Nest,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | ButcherTableau | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Callable[[Tensor, Nest], Tensor] | None = None,
) -> Nest:
    """Solve dy/dt = func(t, y) from `t[0]`, as torchdiffeq's `odeint` does.

    Every step's graph is kept, so `func` may be any differentiable code. The backward pass checks
    the gradient of adaptive steps, and refines those that do not resolve it.

    Args:
        func: The field. It returns dy/dt, shaped like `y`. Its methods `callback_step`,
            `callback_accept_step` and `callback_reject_step`, if any, are called with (t, y, dt).
        y0: The state at `t[0]`: a tensor, or any nest of tuples, lists and dicts of tensors.
        t: The output times, of shape (T,), increasing or decreasing. With the option
            `per_sample`, also (T, B).
        rtol: The relative tolerance of an adaptive method: a number, or one per member.
        atol: The absolute tolerance, in the same forms. With both defaults, it is at most a
            millionth of the largest entry of `y0`.
        method: A name that `aca.Options` lists, or an `aca.ButcherTableau`. Default: "dopri5".
            Here "rk4" is the 3/8 rule, as in torchdiffeq.
        options: torchdiffeq's options. Adaptive methods take `first_step`, `safety`, `ifactor`,
            `dfactor`, `min_step`, `max_step`, `max_num_steps`, `norm`, `step_t` and `jump_t`.
            Fixed-step methods take `step_size` or `grid_constructor` (without either they step on
            `t`), `interp` and `perturb`. These of `aca.Options` pass through: `gradient`,
            `checkpoints`, `memory_budget`, `compile`, `process_group`, `neval_max`, `args`,
            `gradient_rtol`, `mass`, `callback`, `progress`, `print_neval`, `per_sample`,
            `on_failure`, `on_jump`, `event_direction`, `switches` and `readout`.
        event_fn: Stop where `event_fn(t, y)` first reaches zero. `t` must then hold two times: the
            start, and one that gives only the direction.

    Returns:
        The state at each of `t`: a member of shape S gives shape (T, *S). With `event_fn`, the
        pair that `aca.odeint_event` returns.

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end. It is an `AssertionError` too.

    Example:
        >>> import aca, torch
        >>> aca.odeint(lambda t, y: -y, torch.tensor(1.0), torch.tensor([0.0, 1.0, 2.0]))
        tensor([1.0000, 0.3679, 0.1353])
    """
    call = Translation(
        func, y0, rtol=rtol, atol=atol, method=method, options=options, gradient="backprop"
    )
    return call.integrate(t) if event_fn is None else call.until_event(t, event_fn)


@untraced
def odeint_adjoint(
    func: Callable[..., Nest],
    y0: Nest,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | ButcherTableau | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Callable[[Tensor, Nest], Tensor] | None = None,
    adjoint_rtol: object = None,
    adjoint_atol: object = None,
    adjoint_method: str | None = None,
    adjoint_options: Mapping[str, object] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Nest:
    """Solve like `aca.odeint`, with backpropagation's gradient in the memory of one step.

    Unlike torchdiffeq's function, this one replays the forward steps and solves no second equation.

    Args:
        func: The field, called as `func(t, y)`. It need not be a module.
        y0: The state at `t[0]`: a tensor, or any nest of tuples, lists and dicts of tensors.
        t: The output times, of shape (T,), increasing or decreasing.
        rtol: As in `aca.odeint`.
        atol: As in `aca.odeint`.
        method: As in `aca.odeint`.
        options: As in `aca.odeint`.
        event_fn: As in `aca.odeint`.
        adjoint_rtol: Accepted, with no effect.
        adjoint_atol: Accepted, with no effect.
        adjoint_method: Accepted, with no effect.
        adjoint_options: Accepted, with no effect.
        adjoint_params: The tensors of `func` that get gradients. Default: all that it uses.

    Returns:
        The state at each of `t`: a member of shape S gives shape (T, *S). With `event_fn`, the
        pair that `aca.odeint_event` returns.

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end. It is an `AssertionError` too.
        ReplayError: Mostly from the backward pass, if it cannot reproduce the forward pass.

    Example:
        >>> import aca, torch
        >>> rate = torch.tensor(-1.0, requires_grad=True)
        >>> y = aca.odeint_adjoint(lambda t, y: rate * y, torch.ones(()), torch.linspace(0, 1, 5))
        >>> y[-1].backward()
        >>> rate.grad  # exp(-1)
        tensor(0.3679)
    """
    targets = None
    if adjoint_params is not None:
        listed = tuple(adjoint_params)
        if not all(isinstance(tensor, Tensor) for tensor in listed):
            raise bad_value("adjoint_params", listed, "tensors")
        targets = AdjointParams(listed)
    call = Translation(
        func,
        y0,
        rtol=rtol,
        atol=atol,
        method=method,
        options=options,
        gradient="aca",
        targets=targets,
    )
    if targets is not None and (options or {}).get("gradient") == "backprop":
        raise OptionError("adjoint_params and gradient='backprop' cannot be combined.")
    return call.integrate(t) if event_fn is None else call.until_event(t, event_fn)


@untraced
def odeint_event(
    func: Callable[..., Nest],
    y0: Nest,
    t0: Tensor,
    *,
    event_fn: Callable[[Tensor, Nest], Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Nest] = odeint,
    **kwargs: Any,
) -> tuple[Tensor, Nest]:
    """Solve dy/dt = func(t, y) from `t0` until an event, as torchdiffeq's `odeint_event` does.

    Args:
        func: The field. It returns dy/dt, shaped like `y`.
        y0: The state at `t0`: a tensor, or any nest of tuples, lists and dicts of tensors.
        t0: The start, a tensor of one element.
        event_fn: The solve stops where a component of `event_fn(t, y)` first reaches zero.
            If it is exactly zero at some time, that time is returned.
        reverse_time: Whether to solve towards earlier times.
        odeint_interface: The function that solves: `aca.odeint` or `aca.odeint_adjoint`.
        **kwargs: Passed on to `odeint_interface`. A fixed-step method needs the option `step_size`.

    Returns:
        A pair: the time of the event as a 0-d tensor, and the states at `t0` and at the event, in
        which a member of shape S gives shape (2, *S). Both are differentiable.

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass fails; a `StepLimitError` if the event never happens.

    Example:
        >>> import aca, torch
        >>> y0, t0 = torch.tensor(1.0), torch.tensor(0.0)
        >>> aca.odeint_event(lambda t, y: -y, y0, t0, event_fn=lambda t, y: y - 0.5)  # at log(2)
        (tensor(0.6931), tensor([1.0000, 0.5000]))
    """
    if getattr(odeint_interface, "__module__", "").startswith("torchdiffeq"):
        allowed = "aca.odeint or aca.odeint_adjoint, which differentiate the event's time"
        raise bad_value("odeint_interface", odeint_interface, allowed)
    start = as_time(t0)
    is_batch = start.numel() > 1 and (kwargs.get("options") or {}).get("per_sample")
    start = start[None] if is_batch else start.reshape(-1)
    direction = -1 if reverse_time else 1
    later = start.detach() + direction * (1 + start.detach().abs())
    return odeint_interface(func, y0, torch.cat([start, later]), event_fn=event_fn, **kwargs)


@untraced
def odeint_dense(
    func: Callable[..., Nest],
    y0: Nest,
    t0: Tensor | float,
    t1: Tensor | float,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | ButcherTableau | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[[Any], Nest]:
    """Solve dy/dt = func(t, y) from `t0` to `t1`, and return the solution as a function of time.

    Args:
        func: The field. It returns dy/dt, shaped like `y`.
        y0: The state at `t0`: a tensor, or any nest of tuples, lists and dicts of tensors.
        t0: The start, a number or a tensor of one element.
        t1: The end, in the same forms.
        rtol: As in `aca.odeint`.
        atol: As in `aca.odeint`.
        method: As in `aca.odeint`.
        options: As in `aca.odeint`.

    Returns:
        A differentiable function of times between `t0` and `t1`. One time gives a state shaped
        like `y0`. With T times, a member of shape S gives shape (T, *S).

    Raises:
        OptionError: For a bad call.
        SolveError: If the forward pass cannot reach the end. It is an `AssertionError` too.

    Example:
        >>> import aca, torch
        >>> y = aca.odeint_dense(lambda t, y: -y, torch.tensor(1.0), 0.0, 2.0)
        >>> y(torch.tensor([2.0, 1.0]))
        tensor([0.1353, 0.3679])
    """
    call = Translation(
        func, y0, rtol=rtol, atol=atol, method=method, options=options, gradient="backprop"
    )
    if (options or {}).get("readout") is not None:
        raise OptionError("readout and odeint_dense cannot be combined: there are no output times.")
    t = torch.stack([as_time(end).cpu().reshape(()) for end in (t0, t1)])
    return call.solve(t, t1=t[1], dense_output=True).evaluate
