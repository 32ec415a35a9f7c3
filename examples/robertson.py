"""Recover the three rate constants of Robertson's stiff reactions from noisy concentrations."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

# A → B, 2B → B + C and B + C → A + C. The rates span nine decades, which makes the system stiff.
RATES = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64)
FIRST_GUESS = torch.tensor([0.2, 3e6, 5e4], dtype=torch.float64)
START = torch.tensor([1.0, 0.0, 0.0], dtype=torch.float64)

TIMES = torch.logspace(-3, 5, 33, dtype=torch.float64)
NOISE = 0.03  # relative


def reactions(t: Tensor, z: Tensor, rates: Tensor) -> Tensor:
    a, b, c = z.unbind()
    r1, r2, r3 = (rates * torch.stack([a, b * b, b * c])).unbind()
    return torch.stack([r3 - r1, r1 - r2 - r3, r2])


def concentrations(rates: Tensor, times: Tensor = TIMES, rtol: float = 1e-3) -> Tensor:
    """(times, species). B stays below 4e-5, so the absolute tolerance must be far smaller."""
    options = {"method": "rodas5p", "t0": 0.0, "t_eval": times, "rtol": rtol, "atol": 1e-6 * rtol}
    return aca.odesolve_adjoint(reactions, START, options, args=(rates,))


def observe() -> Tensor:
    exact = concentrations(RATES, rtol=1e-6)
    return exact * (NOISE * torch.randn_like(exact)).exp()


def fit(observed: Tensor, iterations: int) -> Tensor:
    """Least squares by L-BFGS. Logarithms put all rates, and all species, on one scale."""
    log_rates = FIRST_GUESS.log().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [log_rates], max_iter=iterations, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = (concentrations(log_rates.exp()) / observed).log().square().mean()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return log_rates.detach().exp()


def plot(observed: Tensor, rates: Tensor) -> Figure:
    times = torch.logspace(-3, 5, 200, dtype=torch.float64)
    guessed, fitted = concentrations(FIRST_GUESS, times), concentrations(rates, times)
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    row = figure.subplots(1, 3)
    for species, axes in enumerate(row):
        axes.plot(times, guessed[:, species], "--", color="0.6", label="first guess")
        axes.plot(times, fitted[:, species], label="fitted rates")
        axes.plot(TIMES, observed[:, species], ".", color="black", label="observations")
        axes.set(title="ABC"[species], xlabel="time", ylabel="concentration", xscale="log")
    row[0].legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("robertson", __doc__, 25, argv)
    observed = observe()
    rates = fit(observed, iterations)
    for true, found in zip(RATES.tolist(), rates.tolist(), strict=True):
        print(f"rate {true:.4g}, recovered {found:.4g}, error {abs(found / true - 1):.2%}")
    plot(observed, rates).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
