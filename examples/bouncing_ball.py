"""Learn a ball's restitution from the times of its bounces, by differentiating through events."""

import math
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

GRAVITY, DRAG, DROP_HEIGHT = 9.81, 0.05, 2.0
RESTITUTION, FIRST_GUESS = 0.8, 0.4
BOUNCES = 5
NOISE = 0.005  # seconds

State = tuple[Tensor, Tensor]  # height, velocity


def fall(t: Tensor, state: State) -> State:
    _, velocity = state
    return velocity, -GRAVITY - DRAG * velocity * velocity.abs()


def height(t: Tensor, state: State) -> Tensor:
    return state[0]


def drop(restitution: Tensor, dense_output: bool = False) -> aca.Solution:
    """One solve, from the release to the last bounce."""

    def bounce(t: Tensor, state: State, fired: Tensor) -> State:
        return state[0], -restitution * state[1]

    return aca.solve(
        fall,
        (restitution.new_tensor(DROP_HEIGHT), restitution.new_zeros(())),
        t1=math.inf,
        event=height,
        on_event=bounce,
        max_events=BOUNCES,
        rtol=1e-7,
        atol=1e-9,
        dense_output=dense_output,
    )


def bounce_times(restitution: Tensor) -> Tensor:
    times = drop(restitution).event_times
    assert times is not None
    return times


def observe() -> Tensor:
    exact = bounce_times(torch.tensor(RESTITUTION, dtype=torch.float64))
    return exact + NOISE * torch.randn_like(exact)


def fit(heard: Tensor, iterations: int) -> Tensor:
    logit = heard.new_tensor(FIRST_GUESS).logit().requires_grad_()
    optimizer = torch.optim.SGD([logit], lr=0.7)
    for _ in (bar := trange(iterations, desc="fitting")):
        optimizer.zero_grad()
        (bounce_times(logit.sigmoid()) - heard).square().mean().backward()
        optimizer.step()
        bar.set_postfix(restitution=f"{logit.sigmoid().item():.4f}", refresh=False)
    return logit.detach().sigmoid()


def path(restitution: Tensor) -> tuple[Tensor, Tensor]:
    """Times and heights, for drawing."""
    solution = drop(restitution, dense_output=True)
    times = torch.linspace(0, solution.t, 1000, dtype=torch.float64)
    return times, solution.evaluate(times)[0]


def plot(heard: Tensor, restitution: Tensor) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*path(heard.new_tensor(FIRST_GUESS)), "--", label=f"first guess, {FIRST_GUESS}")
    axes.plot(*path(restitution), label=f"learned, {restitution:.3f}")
    axes.plot(heard, torch.zeros_like(heard), "k^", label="observed bounces")
    axes.set(xlabel="time, s", ylabel="height, m")
    axes.legend(title="restitution")
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("bouncing_ball", __doc__, 20, argv)
    heard = observe()
    restitution = fit(heard, iterations)
    print(f"restitution {RESTITUTION}, learned {restitution:.4f}")
    plot(heard, restitution).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
