"""Problems whose solution is easy and whose gradient is not, with the true gradients.

Each hides a mode from the error control of the forward pass. Tensors get the default dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    func: Callable[[Tensor, Tensor], Tensor]
    z0: Tensor
    t1: float
    element: tuple[int, ...]
    """The index of the element of z(t1) to differentiate."""
    wrt: Tensor
    truth: Tensor

    def error(self, z: Tensor) -> float:
        (found,) = torch.autograd.grad(z[self.element].real, self.wrt)
        return float((found - self.truth).norm() / self.truth.norm())


def _leaf(value: float) -> Tensor:
    return torch.tensor(value, requires_grad=True)


def decay() -> Case:
    z0 = _leaf(0.0)
    return Case(lambda t, z: -2 * z, z0, 5, (), z0, torch.tensor(math.exp(-10)))


def pendulum() -> Case:
    """At rest, so the truth is the step response of the linearised pendulum."""
    u, frequency = _leaf(0.0), math.sqrt(4 - 0.25**2)

    def func(t: Tensor, z: Tensor) -> Tensor:
        return torch.stack([z[1], u - 4 * z[0].sin() - 0.5 * z[1]])

    swing = math.cos(10 * frequency) + 0.25 / frequency * math.sin(10 * frequency)
    return Case(func, torch.zeros(2), 10, (0,), u, torch.tensor((1 - math.exp(-2.5) * swing) / 4))


def forcing(amplitude: float = 0.0, frequency: float = 5) -> Case:
    w, integral = _leaf(amplitude), math.sin(3 * frequency) / frequency
    truth = torch.tensor(integral * math.exp(amplitude * integral))
    return Case(lambda t, z: w * torch.cos(frequency * t) * z, torch.tensor(1.0), 3, (), w, truth)


def steady(t1: float = 200) -> Case:
    a = _leaf(2.0)
    return Case(lambda t, z: a - z * z, torch.tensor(0.5), t1, (), a, torch.tensor(8**-0.5))


def heat(points: int = 99) -> Case:
    """The two sine waves are eigenvectors of the second difference, which gives a closed form."""
    d, n = _leaf(0.1), points + 1
    x = torch.arange(1, n) * math.pi / n

    def func(t: Tensor, u: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(u, (1, 1))
        return d * n**2 * (padded[2:] + padded[:-2] - 2 * u) - 0.3 * u

    modes = [
        ((2 * n * math.sin(k * math.pi / 2 / n)) ** 2, size) for k, size in ((1, 1), (3, -0.5))
    ]
    truth = sum(-rate * size * math.exp(-0.1 * rate - 0.3) for rate, size in modes)
    return Case(func, x.sin() + 0.5 * (3 * x).sin(), 1, (points // 2,), d, torch.tensor(truth))


def ring() -> Case:
    """The state stays uniform, so the truth is an integral over time for each Fourier mode."""
    source = torch.zeros(32, requires_grad=True)

    def func(t: Tensor, u: Tensor) -> Tensor:
        return 20 * (u.roll(1) + u.roll(-1) - 2 * u) + u * (1 - u) + source

    t = torch.linspace(0, 5, 100_001, dtype=torch.float64, device="cpu")
    u = 1 / (1 + 9 * torch.exp(-t))
    growth = (u * (1 - u))[-1] / (u * (1 - u))
    rates = 80 * torch.sin(torch.arange(17).to(t) * math.pi / 32) ** 2
    modes = torch.trapezoid(growth * torch.exp(-rates[:, None] * (5 - t)), t)
    return Case(
        func, torch.full((32,), 0.1), 5, (3,), source, torch.fft.irfft(modes).roll(3).to(source)
    )


CASES: dict[str, Callable[[], Case]] = {
    make.__name__: make for make in (decay, pendulum, forcing, steady, heat, ring)
}
