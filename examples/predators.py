"""Sample the posterior of a predator and prey model with Pyro's NUTS, on simulated counts."""

from __future__ import annotations

import sys
from pathlib import Path

import pyro
import torch
from matplotlib.figure import Figure
from pyro.distributions import LogNormal
from pyro.infer import MCMC, NUTS
from torch import Tensor

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

NAMES = ("birth", "predation", "death", "growth")
TRUTH = torch.tensor([0.55, 0.028, 0.8, 0.024], dtype=torch.float64)
PRIOR = torch.tensor([0.6, 0.03, 0.7, 0.03], dtype=torch.float64)
START, YEARS = torch.tensor([34.0, 6.0], dtype=torch.float64), torch.arange(1.0, 21)
NOISE = 0.15


def growth(t: Tensor, log_counts: Tensor, rates: Tensor) -> Tensor:
    """In logarithms, no population can turn negative."""
    (prey, hunters), (birth, predation, death, feeding) = log_counts.exp(), rates
    return torch.stack([birth - predation * hunters, feeding * prey - death])


def sample(simulate: aca.Prepared, observed: Tensor, draws: int) -> Tensor:
    def model() -> None:
        rates = pyro.sample("rates", LogNormal(PRIOR.log(), 0.5).to_event(1))
        try:
            fit = LogNormal(simulate(START.log(), rates).z, NOISE).log_prob(observed).sum()
        except aca.SolveError:  # the sampler's first steps may try absurd rates
            fit = rates.sum() * 0 - torch.inf
        pyro.factor("counts", fit)

    kernel = NUTS(model, step_size=0.01, full_mass=True, max_tree_depth=7)
    chain = MCMC(kernel, draws, initial_params={"rates": PRIOR.log()})
    chain.run()
    return chain.get_samples()["rates"]


def plot(simulate: aca.Prepared, observed: Tensor, rates: Tensor) -> Figure:
    figure, times = Figure(figsize=(9, 4), layout="constrained"), torch.linspace(0, 25, 200)
    axes = figure.subplots()
    curves = torch.stack([simulate(START.log(), x, t_eval=times).z.exp() for x in rates[-50:]])
    for i, (name, colour) in enumerate([("prey", "C0"), ("hunters", "C3")]):
        axes.plot(times, curves[..., i].T, colour, alpha=0.08)
        axes.plot(YEARS, observed[:, i], "o", color=colour, label=name)
    axes.set(xlabel="year", ylabel="count", title="Counts, and draws from the posterior")
    axes.legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    draws, plot_file = cli.start("predators", __doc__, 400, argv)
    simulate = aca.prepare(growth, START.log(), t0=0, t_eval=YEARS, atol=1e-6, args=(TRUTH,))
    observed = LogNormal(simulate(START.log(), TRUTH).z, NOISE).sample()
    rates = sample(simulate, observed, draws)
    cli.print_recovered(NAMES, TRUTH, rates.mean(0))
    print(
        "Relative standard deviations:", (rates.std(0) / rates.mean(0)).round(decimals=3).tolist()
    )
    plot(simulate, observed, rates).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
