"""Fit a continuous normalising flow to two interlocking arcs, through torchdiffeq's interface."""

import math
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from aca import odeint_adjoint
from examples import cli

TO_NOISE = torch.tensor([0.0, 1.0])  # the data are at time 0, a standard normal at time 1


class Flow(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
        )

    def velocity(self, t: Tensor, x: Tensor) -> Tensor:
        return self.net(torch.cat([x, t.expand(len(x), 1)], 1))

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Rates of the points and of their log-volume. Two dimensions allow an exact divergence."""
        with torch.enable_grad():  # the forward pass of a solve runs without it
            x = state[0].requires_grad_()
            velocity = self.velocity(t, x)
            diagonal = [
                torch.autograd.grad(velocity[:, i].sum(), x, create_graph=True)[0][:, i]
                for i in range(2)
            ]
        return velocity, diagonal[0] + diagonal[1]

    def log_density(self, x: Tensor) -> Tensor:
        start = (x, torch.zeros(len(x)))
        noise, log_volume = odeint_adjoint(self, start, TO_NOISE, rtol=1e-3, atol=1e-3)
        return log_volume[-1] - noise[-1].square().sum(1) / 2 - math.log(2 * math.pi)

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        noise, to_data = torch.randn(count, 2), TO_NOISE.flip(0)
        return odeint_adjoint(
            self.velocity, noise, to_data, rtol=1e-4, atol=1e-4, adjoint_params=()
        )[-1]


def arcs(count: int) -> Tensor:
    angle = math.pi * torch.rand(count)
    upper = torch.stack([1.5 * angle.cos() - 0.75, 1.5 * angle.sin() - 0.4], 1)
    side = 2 * torch.randint(2, (count, 1)) - 1
    return side * upper + 0.12 * torch.randn(count, 2)


def gaussian_entropy(points: Tensor) -> float:
    """The loss of the best Gaussian, which a flow has to beat."""
    return float(1 + math.log(2 * math.pi) + points.T.cov().logdet() / 2)


def fit(iterations: int) -> Flow:
    flow = Flow()
    optimizer = torch.optim.Adam(flow.parameters(), 2e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in (bar := trange(iterations, desc="training")):
        loss = -flow.log_density(arcs(128)).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(flow.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return flow


@torch.no_grad()
def plot(flow: Flow, points: Tensor) -> Figure:
    ticks = torch.linspace(-3, 3, 100)
    density = flow.log_density(torch.cartesian_prod(ticks, ticks)).exp().view(len(ticks), -1)
    figure = Figure(figsize=(11, 4), layout="constrained")
    row = figure.subplots(1, 3, sharex=True, sharey=True)
    row[0].plot(*points.T, ".", markersize=2)
    row[1].pcolormesh(ticks.numpy(), ticks.numpy(), density.T.numpy())
    row[2].plot(*flow.sample(len(points)).T, ".", markersize=2)
    for axes, title in zip(row, ("Data", "Learned density", "Samples of the flow"), strict=True):
        axes.set(title=title, aspect="equal", xlim=(-3, 3), ylim=(-3, 3))
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("normalising_flow", __doc__, 400, argv)
    flow, unseen = fit(iterations), arcs(2000)
    with torch.no_grad():
        loss = -flow.log_density(unseen).mean()
    print(f"held-out loss {loss:.3f} nats; the best Gaussian's is {gaussian_entropy(unseen):.3f}")
    plot(flow, unseen).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
