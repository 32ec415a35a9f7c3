"""One forward and backward pass, and its error against a float64 reference by another solver."""

from __future__ import annotations

import copy
import hashlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torchdiffeq
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from benchmarks.inputs import Shaker
from benchmarks.workloads import State, Workload, loss

Solver = Callable[[Workload], State]
"""Returns the states at every time of the workload but the first."""


class Gradient(NamedTuple):
    loss: Tensor
    z0: list[Tensor]
    parameters: list[Tensor]


class GradientError(NamedTuple):
    """Relative errors in the Euclidean norm. The two parts differ in scale, so they stay apart."""

    z0: float
    parameters: float


def members(state: State) -> tuple[Tensor, ...]:
    return state if isinstance(state, tuple) else (state,)


def nest_like(state: State, parts: Sequence[Tensor]) -> State:
    return tuple(parts) if isinstance(state, tuple) else parts[0]


def converted(workload: Workload, **to: Any) -> Workload:
    """A copy on another ``device`` or in another ``dtype``."""
    z0 = nest_like(workload.z0, [part.to(**to) for part in members(workload.z0)])
    # A deep copy of a buffer copies its storage, which the stand-in device cannot do.
    clones = {id(buffer): buffer.clone() for buffer in workload.func.buffers()}
    func, options = copy.deepcopy((workload.func, workload.options), clones)  # with any methods
    options = {name: x.to(**to) if isinstance(x, Tensor) else x for name, x in options.items()}
    times = workload.times.to(**to)
    return replace(workload, func=func.to(**to), z0=z0, times=times, options=options)


def differentiate(solver: Solver, workload: Workload) -> Gradient:
    """The unit that is timed: the loss, and its gradient for the initial state and parameters."""
    z0 = [part.detach().requires_grad_() for part in members(workload.z0)]
    try:
        value = loss(solver(replace(workload, z0=nest_like(workload.z0, z0))))
        value.backward()
        return Gradient(value.detach(), _grads(z0), _grads(list(workload.func.parameters())))
    finally:
        workload.func.zero_grad()


def _grads(leaves: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]


def gradient_error(gradient: Gradient, reference: Gradient) -> GradientError:
    return GradientError(
        relative_error(gradient.z0, reference.z0),
        relative_error(gradient.parameters, reference.parameters),
    )


def relative_error(parts: Sequence[Tensor], reference_parts: Sequence[Tensor]) -> float:
    actual, expected = _joined(parts), _joined(reference_parts)
    return float((actual - expected).norm() / expected.norm())


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten().cpu().double() for part in parts])


TIGHTENING = 1e-3
"""The reference's tolerances, as a fraction of the workload's."""

DIFFUSION_H = 1 / 400
"""The spectral radius of `diffusion` is about 800, so h·ρ is 2. rk4 is stable up to 2.78."""

_LEAST_SEGMENTS = 8


def reference_gradient(
    workload: Workload, cache: Path | None = None, h: float | None = None
) -> Gradient:
    """Backpropagate through torchdiffeq in float64. ``cache`` is a folder for the result.

    With ``h``, take rk4 steps of that size. On a stiff problem, adaptive steps would hover at the
    edge of stability, which spoils the gradient. A workload for rodas5p is too stiff for either,
    and goes to SciPy.
    """
    is_stiff = workload.options.get("method") == "rodas5p"
    compute = gradient_by_sensitivities if is_stiff else partial(differentiate, _solve_in_segments)
    exact = converted(workload, dtype=torch.float64)
    exact = replace(exact, rtol=exact.rtol * TIGHTENING, atol=exact.atol * TIGHTENING)
    fixed_steps: dict[str, object] = {"method": "rk4", "options": {"step_size": h}}
    doses = {name: x for name, x in exact.options.items() if name in ("jump_t", "on_jump")}
    exact = replace(exact, options=doses if h is None else fixed_steps)
    if cache is None:
        return compute(exact)
    path = cache / f"{_fingerprint(exact)}.pt"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".tmp")
        loss, *parts = compute(exact)
        torch.save((loss.cpu(), *([x.cpu() for x in part] for part in parts)), unfinished)
        unfinished.replace(path)
    return Gradient(*torch.load(path, map_location="cpu", weights_only=True))


def _solve_in_segments(workload: Workload) -> State:
    """The whole graph would take many gigabytes, so it is rebuilt a segment at a time."""
    if workload.times.dim() == 2:
        return _solve_on_one_clock(workload)
    per_interval = max(1, _LEAST_SEGMENTS // (len(workload.times) - 1))
    parts, outputs = members(workload.z0), []
    for start, end in pairwise(workload.times.tolist()):
        edges = torch.linspace(start, end, per_interval + 1, dtype=torch.float64)
        for span in edges.to(workload.times.device).unfold(0, 2, 1):
            # The other kind of checkpoint would rerun whenever a field calls autograd itself.
            parts = checkpoint(partial(_advance, workload, span), *parts, use_reentrant=True)
        outputs.append(parts)
    return nest_like(workload.z0, [torch.stack(path) for path in zip(*outputs, strict=True)])


def _solve_on_one_clock(workload: Workload) -> Tensor:
    """For times that differ by sample: stretch each sample's next interval to the unit interval."""

    def advance(start: Tensor, end: Tensor, z: Tensor) -> Tensor:
        return torchdiffeq.odeint(
            lambda s, z: (end - start)[:, None] * workload.func(torch.lerp(start, end, s), z),
            z,
            start.new_tensor([0.0, 1.0]),
            rtol=workload.rtol,
            atol=workload.atol,
            options={"norm": lambda error: error.square().mean(1).max().sqrt()},
        )[-1]

    # Each sample's outputs and doses, in the order of their times.
    outputs = len(workload.times)
    jump_t = cast(Tensor, workload.options.get("jump_t", workload.times[:0]))
    times, rows = torch.cat([workload.times, jump_t]).sort(dim=0, stable=True)
    path = list(members(workload.z0))
    for (start, end), row in zip(pairwise(times), rows[1:], strict=True):
        z = checkpoint(partial(advance, start, end), path[-1], use_reentrant=True)
        if len(jump_t):
            on_jump = cast(Callable[..., Tensor], workload.options["on_jump"])
            dosed = on_jump(end, z, (row - outputs).clamp(min=0))
            z = torch.where((row >= outputs)[:, None], dosed, z)
        path.append(z)
    return torch.stack(path).take_along_dim(rows.argsort(0)[1:outputs, :, None], 0)


def _advance(workload: Workload, span: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
    z = nest_like(workload.z0, parts)
    options = workload.options
    if isinstance(workload.func, Shaker):  # its steps must land on the samples
        options = {"options": {"step_t": workload.func.force.times}}
    paths = torchdiffeq.odeint(
        workload.func, z, span, rtol=workload.rtol, atol=workload.atol, **options
    )
    return tuple(path[-1] for path in members(paths))


def _fingerprint(workload: Workload) -> str:
    """Changes with the problem's numbers, its field's code and the code of the reference."""
    codes = (type(workload.func), Workload, _advance)
    sources = [Path(inspect.getfile(code)) for code in codes]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    digest.update(repr((workload.func, workload.rtol, workload.atol, workload.options)).encode())
    for tensor in (*workload.func.state_dict().values(), *members(workload.z0), workload.times):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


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
