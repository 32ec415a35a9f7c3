"""The names of torch_ACA that `aca` has no use for itself."""

from __future__ import annotations

from collections.abc import Callable

from typing_extensions import Unpack

from aca._api import odesolve, solve_for_state
from aca._field.state import Nest
from aca._options import OptionsLike, Overrides, merge
from aca._torch.transforms import untraced

odesolve_endtime = odesolve


@untraced
def odesolve_adjoint_sym12(
    func: Callable[..., Nest], z0: Nest, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Nest:
    """Solve like `aca.odesolve_adjoint`, but invert the steps instead of storing their inputs.

    By default `gradient` is "reversible" and `method` is "alf", the asynchronous leapfrog. That
    method stalls where solutions decay, and in time even on a pendulum. Keep it for short solves.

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
        ReplayError: If the inverted steps drift, or the forward pass cannot be reproduced.

    Example:
        >>> import aca, torch
        >>> def spring(t, z):
        ...     position, velocity = z
        ...     return velocity, -position
        >>> start = torch.tensor(1.0, requires_grad=True)
        >>> position, _ = aca.odesolve_adjoint_sym12(spring, (start, torch.zeros(())), atol=1e-3)
        >>> position.backward()
        >>> round(start.grad.item(), 2)  # cos(1)
        0.54
    """
    defaults = {"method": "alf", "gradient": "reversible"}
    return solve_for_state(func, z0, merge(options, overrides, defaults))
