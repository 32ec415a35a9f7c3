"""The float64 gradient that errors are measured against. It does not use ``aca``."""

from __future__ import annotations

import hashlib
import inspect
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torchdiffeq
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.gradients import Gradient, converted, differentiate, members, nest_like
from benchmarks.sensitivities import gradient_by_sensitivities
from benchmarks.workloads import State, Workload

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
    exact = replace(exact, options={} if h is None else fixed_steps)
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

    path = list(members(workload.z0))
    for start, end in pairwise(workload.times):
        path.append(checkpoint(partial(advance, start, end), path[-1], use_reentrant=True))
    return torch.stack(path[1:])


def _advance(workload: Workload, span: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
    z = nest_like(workload.z0, parts)
    paths = torchdiffeq.odeint(
        workload.func, z, span, rtol=workload.rtol, atol=workload.atol, **workload.options
    )
    return tuple(path[-1] for path in members(paths))


def _fingerprint(workload: Workload) -> str:
    """Changes with the problem's numbers, its field's code and the code of the reference."""
    codes = (type(workload.func), Workload, _advance, gradient_by_sensitivities)
    sources = [Path(inspect.getfile(code)) for code in codes]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    digest.update(repr((workload.func, workload.rtol, workload.atol, workload.options)).encode())
    for tensor in (*workload.func.state_dict().values(), *members(workload.z0), workload.times):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
