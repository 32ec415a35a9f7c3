"""Fit a latent ODE to oscillations that are each observed at their own irregular times."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

SPAN, OBSERVATIONS, NOISE = 6.0, 16, 0.05
LATENT, HIDDEN = 4, 32


@dataclass(frozen=True)
class Oscillations:
    """Damped waves. Each attribute is a column, with a row for each series."""

    amplitude: Tensor
    frequency: Tensor
    phase: Tensor

    @classmethod
    def draw(cls, count: int) -> "Oscillations":
        amplitude, frequency, phase = torch.rand(3, count, 1)
        return cls(0.7 + 0.6 * amplitude, 1.0 + 0.5 * frequency, 2 * math.pi * phase)

    def at(self, times: Tensor) -> Tensor:
        return self.amplitude * (-0.1 * times).exp() * (self.frequency * times + self.phase).sin()

    def observe(self) -> tuple[Tensor, Tensor]:
        """Times and noisy values, each (series, observations)."""
        times = SPAN * torch.rand(len(self.phase), OBSERVATIONS).sort().values
        return times, self.at(times) + NOISE * torch.randn_like(times)


class Dynamics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, LATENT))

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.net(z)


class LatentODE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.reader = nn.GRU(2, HIDDEN, batch_first=True)
        self.posterior = nn.Linear(HIDDEN, 2 * LATENT)
        self.dynamics = Dynamics()
        self.readout = nn.Linear(LATENT, 1)

    def encode(self, times: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log spread of z(0). The series is read backwards, to end nearest to time 0."""
        _, summary = self.reader(torch.stack([times - SPAN / 2, values], -1).flip(1))
        mean, log_spread = self.posterior(summary[0]).chunk(2, -1)
        return mean, log_spread - 2  # start narrow, or the noise drowns the first gradients

    def decode(self, z0: Tensor, times: Tensor) -> Tensor:
        """Each series takes its own steps, to its own times. The solver puts time first."""
        z = aca.solve(self.dynamics, z0, per_sample=True, t_eval=times.T, rtol=1e-3, atol=1e-4).z
        return self.readout(z).squeeze(-1).T

    def negative_elbo(self, times: Tensor, values: Tensor) -> Tensor:
        mean, log_spread = self.encode(times, values)
        z0 = mean + log_spread.exp() * torch.randn_like(mean)
        misfit = ((self.decode(z0, times) - values) / NOISE).square() / 2
        divergence = (mean.square() + (2 * log_spread).exp() - 1) / 2 - log_spread
        return (misfit.sum() + divergence.sum()) / len(values)

    @torch.no_grad()
    def predict(self, times: Tensor, values: Tensor, at: Tensor) -> Tensor:
        return self.decode(self.encode(times, values)[0], at.expand(len(times), -1))


def fit(iterations: int) -> LatentODE:
    model = LatentODE()
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in (bar := trange(iterations, desc="training")):
        loss = model.negative_elbo(*Oscillations.draw(48).observe())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.1f}", refresh=False)
    return model


def rms_errors(model: LatentODE, start: float, end: float) -> tuple[float, float]:
    """On new series between two times: the model's error, and that of predicting zero."""
    series, grid = Oscillations.draw(256), torch.linspace(start, end, 50)
    truth = series.at(grid)
    error = model.predict(*series.observe(), at=grid) - truth
    return float(error.square().mean().sqrt()), float(truth.square().mean().sqrt())


def plot(model: LatentODE) -> Figure:
    series, grid = Oscillations.draw(4), torch.linspace(0, 1.5 * SPAN, 150)
    times, values = series.observe()
    truth, predicted = series.at(grid), model.predict(times, values, at=grid)
    figure = Figure(figsize=(10, 5), layout="constrained")
    for index, axes in enumerate(figure.subplots(2, 2, sharex=True, sharey=True).flat):
        axes.plot(grid, truth[index], "--", color="grey", label="truth")
        axes.plot(grid, predicted[index], label="latent ODE")
        axes.plot(times[index], values[index], "k.", label="observations")
        axes.axvspan(SPAN, grid[-1], color="0.93", label="beyond the training span")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("time")
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("latent_ode", __doc__, 1000, argv)
    model = fit(iterations)
    for name, span in {"within": (0, SPAN), "beyond": (SPAN, 1.5 * SPAN)}.items():
        error, signal = rms_errors(model, *span)
        print(f"RMS error {name} the training span: {error:.3f}, on a signal of {signal:.3f}")
    plot(model).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
