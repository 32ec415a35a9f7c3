"""The workload with a measured input, and the list of all workloads."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import aca
from benchmarks import workloads
from benchmarks.workloads import Workload


class Shaker(nn.Module):
    """A mass on a hardening spring, which a measured force drives."""

    def __init__(self, times: Tensor, force: Tensor) -> None:
        super().__init__()
        self.constants = nn.Parameter(torch.tensor([4.0, 0.3, 1.0], dtype=torch.float64))
        self.force = aca.Signal(times, force)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        stiffness, damping, hardening = self.constants
        x, v = z
        return torch.stack([v, self.force(t) - stiffness * x - damping * v - hardening * x**3])


def driven(samples: int = 1000) -> Workload:
    """Two states, and a signal of 1,000 samples, read at 20 times."""
    sample_times = torch.linspace(0, 20, samples, dtype=torch.float64)
    force = (1.7 * sample_times).sin() + 0.3 * torch.randn_like(sample_times)
    z0 = torch.tensor([0.5, 0.0], dtype=torch.float64)
    times = torch.linspace(0, 20, 21, dtype=torch.float64)
    return Workload(Shaker(sample_times, force), z0, times, 1e-6, 1e-9)


WORKLOADS = workloads.WORKLOADS | {"driven": driven}


def make(name: str) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name]()
