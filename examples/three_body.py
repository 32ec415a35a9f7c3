"""Recover the masses of three bodies from a noisy record of their positions."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

# Units in which the gravitational constant is 1. The momentum is zero, so the orbits stay in view.
MASSES = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)
POSITIONS = torch.tensor([[1.0, 0, 0], [-0.2, 0, 0.1], [-1.2, 2.0, -0.4]], dtype=torch.float64)
VELOCITIES = torch.tensor(
    [[0.25, 1.1, 0.1], [0.1, -0.425, -0.1], [-0.9, -0.5, 0.2]], dtype=torch.float64
)
FIRST_GUESS = torch.full((3,), 1.5, dtype=torch.float64)

TIMES = torch.linspace(0, 16, 321, dtype=torch.float64)
OBSERVED = 161  # the first half of the times; the rest tests the prediction
NOISE = 0.01
# Orbits with wrong masses soon bear no likeness to the true ones, so fit a short arc first.
HORIZONS = (21, 61, OBSERVED)


def gravity(t: Tensor, state: tuple[Tensor, Tensor], masses: Tensor) -> tuple[Tensor, Tensor]:
    positions, velocities = state
    offsets = positions[None] - positions[:, None]  # [i, j] points from body i to body j
    # A body's offset from itself is zero; the identity only keeps 0/0 out of the sum.
    squared = offsets.square().sum(-1) + torch.eye(len(masses), dtype=masses.dtype)
    return velocities, (offsets * (masses * squared**-1.5)[..., None]).sum(1)


def orbits(masses: Tensor, times: Tensor, tolerance: float = 1e-7) -> Tensor:
    """Positions, (times, bodies, 3)."""
    options = {"method": "dopri8", "t_eval": times, "rtol": tolerance, "atol": tolerance}
    return aca.odesolve_adjoint(gravity, (POSITIONS, VELOCITIES), options, args=(masses,))[0]


def observe() -> Tensor:
    exact = orbits(MASSES, TIMES[:OBSERVED], tolerance=1e-11)
    return exact + NOISE * torch.randn_like(exact)


def refine(masses: Tensor, observed: Tensor, iterations: int) -> Tensor:
    """Least squares by L-BFGS, whose line search relies on the gradient matching the loss."""
    log_masses = masses.log().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [log_masses], max_iter=iterations, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        predicted = orbits(log_masses.exp(), TIMES[: len(observed)])
        # The logarithm has the same minimum, and a scale that does not depend on the horizon.
        loss = (predicted - observed).square().mean().log()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return log_masses.detach().exp()


def fit(observed: Tensor, iterations: int) -> Tensor:
    masses = FIRST_GUESS
    for horizon in tqdm(HORIZONS, "lengthening the arc"):
        masses = refine(masses, observed[:horizon], iterations)
    return masses


def plot(observed: Tensor, masses: Tensor) -> Figure:
    truth, fitted = orbits(MASSES, TIMES, tolerance=1e-11), orbits(masses, TIMES)
    past, future = slice(OBSERVED), slice(OBSERVED - 1, None)
    panels = {
        "First guess, and observations": (orbits(FIRST_GUESS, TIMES[past]), observed),
        "Fitted masses, and observations": (fitted[past], observed),
        "Prediction, and the true future": (fitted[future], truth[future]),
    }
    figure = Figure(figsize=(12, 4.3), layout="constrained")
    row = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, (lines, dots)) in zip(row, panels.items(), strict=True):
        for body in range(3):
            axes.plot(*lines[:, body, :2].T, color=f"C{body}", linewidth=1)
            axes.plot(*dots[:, body, :2].T, ".", color=f"C{body}", markersize=3)
        axes.set(title=title, xlabel="x", ylabel="y", aspect="equal")
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("three_body", __doc__, 25, argv)
    observed = observe()
    masses = fit(observed, iterations)
    for true, found in zip(MASSES.tolist(), masses.tolist(), strict=True):
        print(f"mass {true:.4f}, recovered {found:.4f}, error {abs(found / true - 1):.3%}")
    plot(observed, masses).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
