"""Learn a damped pendulum from noisy swings, then compare ACA's gradient with backprop's."""

import copy
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from benchmarks.memory import measure
from examples import cli

TIMES = torch.linspace(0, 12, 61)
SWINGS = 128
NOISE = 0.02
WINDOW = 8  # observations in a training segment; whole swings have many local minima


@dataclass(frozen=True)
class GradientReport:
    flat: Tensor
    error: float
    peak_bytes: int


class Field(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
        )

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.net(z)


def pendulum(t: Tensor, z: Tensor) -> Tensor:
    angle, velocity = z.unbind(-1)
    return torch.stack([velocity, -angle.sin() - 0.2 * velocity], -1)


def simulate(swings: int) -> Tensor:
    """Angle and velocity, (times, swings, 2), from starts too slow to go over the top."""
    starts = (2 * torch.rand(swings, 2) - 1) * torch.tensor([2.2, 0.8])
    return aca.solve(pendulum, starts, t_eval=TIMES, rtol=1e-6).z


def fit(observed: Tensor, iterations: int) -> Field:
    field = Field()
    optimizer = torch.optim.Adam(field.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in (bar := trange(iterations, desc="training")):
        first = torch.randint(len(TIMES) - WINDOW + 1, (SWINGS,))
        segments = observed[first + torch.arange(WINDOW)[:, None], torch.arange(SWINGS)]
        predicted = aca.odesolve_adjoint(field, segments[0], t_eval=TIMES[:WINDOW], rtol=1e-4)
        loss = (predicted - segments).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.1e}", refresh=False)
    return field


def backward(field: Field, observed: Tensor, **options: Any) -> None:
    field.zero_grad()
    predicted = aca.solve(field, observed[0], t_eval=TIMES, **options).z
    (predicted - observed).square().mean().backward()


def flat_gradient(field: Field) -> Tensor:
    return torch.cat([p.grad.flatten() for p in field.parameters() if p.grad is not None])


def distance(gradient: Tensor, reference: Tensor) -> float:
    return float((gradient - reference).norm() / reference.norm())


def compare_gradients(field: Field, observed: Tensor) -> dict[str, GradientReport]:
    """Differentiate the loss of whole swings, in float64 so that rounding hides nothing."""
    field, observed = copy.deepcopy(field).double(), observed.double()
    backward(field, observed, gradient="backprop", method="dopri8", rtol=1e-11, atol=1e-11)
    reference = flat_gradient(field)
    reports = {}
    for gradient in ("aca", "backprop"):
        usage = measure(partial(backward, field, observed, gradient=gradient, rtol=1e-7, atol=1e-7))
        flat = flat_gradient(field)
        reports[gradient] = GradientReport(flat, distance(flat, reference), usage.peak)
    return reports


def plot(truth: Tensor, predicted: Tensor) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    over_time, phase = figure.subplots(1, 2)
    for swing in range(4):
        true, learned, colour = truth[:, swing], predicted[:, swing], f"C{swing}"
        over_time.plot(TIMES, true[:, 0], ".", TIMES, learned[:, 0], "-", color=colour)
        phase.plot(*true.T, ".", *learned.T, "-", color=colour)
    over_time.set(xlabel="time", ylabel="angle")
    phase.set(xlabel="angle", ylabel="velocity")
    figure.suptitle("Swings not seen in training: the pendulum (dots) and the neural ODE (lines)")
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("demo", __doc__, 1000, argv)
    clean, unseen = simulate(SWINGS), simulate(SWINGS)
    observed = clean + NOISE * torch.randn_like(clean)
    field = fit(observed, iterations)
    with torch.no_grad():
        predicted = aca.solve(field, unseen[0], t_eval=TIMES, rtol=1e-5).z
    plot(unseen, predicted).savefig(plot_file)
    print(f"RMS error on unseen swings: {(predicted - unseen).square().mean().sqrt():.3f}")

    reports = compare_gradients(field, observed)
    print(f"\n{'gradient':<10}{'error':>10}{'peak memory':>14}")
    for name, report in reports.items():
        print(f"{name:<10}{report.error:>10.1e}{report.peak_bytes / 1e6:>11.1f} MB")
    gap = distance(reports["aca"].flat, reports["backprop"].flat)
    print("\nThe error is relative to a far tighter solve.")
    print(f"The two gradients differ from each other by {gap:.1e}.")
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
