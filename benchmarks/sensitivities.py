"""The reference gradient of small stiff systems, from SciPy and their sensitivity equations."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch.func import functional_call

from benchmarks.gradients import Gradient, members
from benchmarks.workloads import Workload, loss

_TINY = 1e-30


def gradient_by_sensitivities(workload: Workload) -> Gradient:
    """For a float64 state (B, D) and one parameter of shape (B, P), or both without B.

    Each sample carries the derivative of its state along each of its D + P inputs. The field gives
    their slopes by a complex step: the imaginary part of f(x + iεv) is ε·f'(x)·v, to rounding.
    """
    from scipy.integrate import solve_ivp  # here, so that the other references do without SciPy

    z0 = members(workload.z0)[0].detach().cpu()
    ((name, parameter),) = workload.func.state_dict().items()
    func = partial(functional_call, workload.func)
    if is_single := z0.dim() == 1:
        z0, parameter = z0[None], parameter[None]
    (batch, size), count = z0.shape, z0.shape[1] + parameter.shape[1]
    directions = torch.eye(count, dtype=torch.float64).expand(batch, -1, -1)
    moved = parameter.detach().cpu()[:, None] + 1j * _TINY * directions[..., size:]

    def slopes(t: float, flat: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(flat).view(batch, 1 + count, size)
        z = (rows[:, :1] + 1j * _TINY * rows[:, 1:]).flatten(0, 1)
        call = lambda p, z: func({name: p}, (t, z))  # noqa: E731
        f = (torch.vmap(call) if is_single else call)(moved.flatten(0, 1), z)
        f = f.view(batch, count, size)
        return torch.cat([f.real[:, :1], f.imag / _TINY], 1).flatten().numpy()

    start = torch.cat([z0[:, None], directions[..., :size]], 1)
    solution = solve_ivp(
        slopes,
        workload.times[[0, -1]].tolist(),
        start.flatten().numpy(),
        t_eval=workload.times[1:].tolist(),
        method="LSODA",
        rtol=workload.rtol,
        atol=workload.atol,
        lband=start[0].numel() - 1,  # the samples are independent
        uband=size - 1,
    )
    if not solution.success:
        raise RuntimeError(f"SciPy found no reference: {solution.message}")
    path = torch.tensor(solution.y.T).reshape(-1, *start.shape)
    z1 = path[:, :, 0].clone().requires_grad_()
    value = loss(z1)
    (cotangent,) = torch.autograd.grad(value, z1)
    gradient = (path[:, :, 1:] * cotangent[:, :, None]).sum((0, -1))
    gradient = gradient[0] if is_single else gradient
    return Gradient(value.detach(), [gradient[..., :size]], [gradient[..., size:]])
