"""Gradients that the error control of the forward pass cannot see."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchdiffeq
from torch import Tensor

import aca
from benchmarks.accuracy.hidden import CASES, Case
from benchmarks.accuracy.study import ACA, ADJOINT, BACKPROP, Settings
from benchmarks.report import table


def _ours(case: Case, **options: Any) -> Tensor:
    return aca.solve(case.func, case.z0, {"rtol": 1e-3, "atol": 1e-6}, t1=case.t1, **options).z


def _theirs(case: Case, adjoint: bool) -> Tensor:
    odeint = (
        partial(torchdiffeq.odeint_adjoint, adjoint_params=[case.wrt])
        if adjoint
        else torchdiffeq.odeint
    )
    return odeint(case.func, case.z0, torch.tensor([0.0, case.t1]), rtol=1e-3, atol=1e-6)[-1]


SOLVERS: dict[str, Callable[[Case], Tensor]] = {
    ACA: _ours,
    "aca, unrefined": partial(_ours, gradient_rtol=math.inf),
    BACKPROP: partial(_theirs, adjoint=False),
    ADJOINT: partial(_theirs, adjoint=True),
    "aca, tight": partial(_ours, rtol=1e-7, atol=1e-10, gradient_rtol=1e-6),
}


def _cell(make: Callable[[], Case], solver: Callable[[Case], Tensor]) -> str:
    case = make()
    calls: list[None] = []

    def counted(t: Tensor, z: Tensor) -> Tensor:
        calls.append(None)
        return case.func(t, z)

    try:
        return f"{case.error(solver(case._replace(func=counted))):.1e} / {len(calls)}"
    except AssertionError:  # torchdiffeq's way to fail
        return "fails"


def refinement(settings: Settings) -> list[str]:
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with settings.device:
            rows = [
                [name, *(_cell(make, s) for s in SOLVERS.values())] for name, make in CASES.items()
            ]
    finally:
        torch.set_default_dtype(dtype)
    return [
        "## Gradients that error control cannot see",
        "Each cell is the gradient's relative error / the evaluations of both passes, with dopri5 "
        "at rtol=1e-3 and atol=1e-6. The last column has rtol=1e-7, atol=1e-10 and "
        "gradient_rtol=1e-6.",
        table(["problem", *SOLVERS], rows),
    ]
