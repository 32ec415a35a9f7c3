"""Small float64 problems, with the true gradient where it has a closed form."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.gradients import Gradient
from benchmarks.workloads import Workload, make

ATOL_PER_RTOL = 1e-3
"""The ratio in aca's default tolerances."""


class Case(NamedTuple):
    workload: Workload
    closed_form: Gradient | None = None


def _double(values: float | list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


class Power(nn.Module):
    """z' = k·zⁿ."""

    def __init__(self, k: float, n: int) -> None:
        super().__init__()
        self.k = nn.Parameter(_double(k))
        self.n = n

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.k * z**self.n


class VanDerPol(nn.Module):
    def __init__(self, mu: float) -> None:
        super().__init__()
        self.mu = nn.Parameter(_double(mu))

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        x, v = z
        return torch.stack([v, self.mu * (1 - x * x) * v - x])


def _workload(func: nn.Module, z0: list[float], end: float, rtol: float) -> Workload:
    return Workload(func, _double(z0), _double([0.0, end]), rtol, rtol * ATOL_PER_RTOL)


def exponential(k: float, end: float, rtol: float) -> Case:
    """The ACA paper's toy problem: z' = kz from z0 = 1, so the loss z(T)² is z0²·exp(2kT)."""
    loss = _double(math.exp(2 * k * end))
    truth = Gradient(loss, z0=[2 * loss], parameters=[2 * end * loss])
    return Case(_workload(Power(k, 1), [1.0], end, rtol), truth)


def contracting(end: float, rtol: float) -> Case:
    """z' = kz³ with k = -1 from z0 = 10, so the loss z(T)² is 1 / (1/z0² - 2kT)."""
    k, z0 = -1.0, 10.0
    loss = _double(1 / (z0**-2 - 2 * k * end))
    truth = Gradient(loss, z0=[2 * loss**2 / z0**3], parameters=[2 * end * loss**2])
    return Case(_workload(Power(k, 3), [z0], end, rtol), truth)


def van_der_pol(end: float, rtol: float) -> Case:
    """The limit cycle attracts forwards in time, and so repels backwards."""
    return Case(_workload(VanDerPol(1.0), [2.0, 0.0], end, rtol))


def pde(end: float) -> Case:
    """The float32 workload, stopped at ``end``."""
    return Case(replace(make("pde"), times=torch.tensor([0.0, end])))
