"""Learn a pendulum's Hamiltonian, and follow it and the true one for 1,000 periods.

The orbits have two periods for each iteration of the training.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

Energy = Callable[[Tensor], Tensor]
START, PERIOD = torch.tensor([1.0, 0.0]), 6.7
STEP = 1.0  # a whole number of steps in a period would resonate


def true_energy(z: Tensor) -> Tensor:
    return z[..., 1] ** 2 / 2 - z[..., 0].cos()


def flow(energy: Energy, t: Tensor, z: Tensor) -> Tensor:
    with torch.enable_grad():
        z = z if z.requires_grad else z.detach().requires_grad_()
        (slope,) = torch.autograd.grad(energy(z).sum(), z, create_graph=True)
    return torch.stack([slope[..., 1], -slope[..., 0]], -1)


def learn(iterations: int) -> Energy:
    """From pairs of states that are half a second apart."""
    net, before = (
        nn.Sequential(nn.Linear(2, 32), nn.Softplus(), nn.Linear(32, 1)),
        3 * torch.rand(128, 2) - 1.5,
    )
    advance = partial(aca.odesolve_adjoint, z0=before, method="rk4", h=0.5, t1=0.5)
    after, optimizer = (
        advance(partial(flow, true_energy)).detach(),
        torch.optim.Adam(net.parameters(), 0.03),
    )
    for _ in range(iterations):
        optimizer.zero_grad()
        (advance(partial(flow, net)) - after).square().mean().backward()
        optimizer.step()
    return net.requires_grad_(False)


@torch.no_grad()
def energy_errors(energy: Energy, method: str, periods: int) -> Tensor:
    times = torch.arange(0, periods * PERIOD, STEP)
    orbit = aca.odeint(partial(flow, energy), START, times, method=method)
    return (energy(orbit) - energy(START)).flatten()


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("hamiltonian", __doc__, 500, argv)
    periods, figure = 2 * iterations, Figure(figsize=(9, 4), layout="constrained")
    systems = {"pendulum": true_energy, "learned Hamiltonian": learn(iterations)}
    for axes, (name, energy) in zip(figure.subplots(1, 2), systems.items(), strict=True):
        for method in ("rk4", "gl4"):
            errors = energy_errors(energy, method, periods)
            print(f"{name}, {method}: the energy is off by at most {errors.abs().max():.2g}")
            axes.plot(torch.linspace(0, periods, len(errors)), errors, label=method)
        axes.set(title=name, xlabel="periods", ylabel="error in the energy")
        axes.legend()
    figure.savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
