"""Identify a mass with dry friction, from its response to a sampled and saturating force."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

NAMES = ("stiffness", "friction", "force limit")
TRUTH, FIRST_GUESS = torch.tensor([1.0, 0.4, 1.2]), torch.tensor([1.4, 0.25, 0.9])
TIMES = torch.linspace(0, 10, 51)
NOISE = 0.01
COMMAND = aca.Signal(torch.arange(11.0), [0, 0.3, 1.8, 1.8, 0.8, 0.8, 0.9, -0.2, -1.6, -0.6, -0.6])


def simulate(parameters: Tensor) -> aca.Solution:
    """The mass sticks while the other forces are below the friction. The solve finds when."""
    stiffness, friction, limit = parameters

    def motion(t: Tensor, state: Tensor) -> Tensor:
        position, velocity = state
        force = COMMAND(t).clamp(-limit, limit) - stiffness * position
        return torch.stack([velocity, force - friction * velocity.sign()])

    return aca.solve(motion, torch.zeros(2), t_eval=TIMES, rtol=1e-4)


def fit(observed: Tensor, iterations: int) -> Tensor:
    return cli.least_squares(lambda p: simulate(p).z[:, 0] - observed, FIRST_GUESS, iterations)


def plot(observed: Tensor, parameters: Tensor) -> Figure:
    solution, figure = simulate(parameters), Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(COMMAND.times, COMMAND.values, "0.6", label="commanded force")
    axes.plot(TIMES, observed, "k.", label="measured position")
    axes.plot(TIMES, solution.z[:, 0], label="fitted position")
    axes.vlines(solution.switch_times, -1.8, 2.2, "r", ":", label="sticks, slips or turns")  # type: ignore[arg-type]
    axes.set_xlabel("time")
    axes.legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("stiction", __doc__, 15, argv)
    observed = simulate(TRUTH).z[:, 0] + NOISE * torch.randn_like(TIMES)
    parameters = fit(observed, iterations)
    cli.print_recovered(NAMES, TRUTH, parameters)
    plot(observed, parameters).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
