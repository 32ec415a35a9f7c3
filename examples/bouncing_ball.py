"""Learn a ball's restitution from the times of its bounces, by differentiating through events."""

import sys
from dataclasses import dataclass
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
LONGEST_FLIGHT = 5.0
CLEARANCE = 1e-9  # a flight that began exactly on the floor would end at once
TOLERANCES = {"rtol": 1e-7, "atol": 1e-9}

State = tuple[Tensor, Tensor]  # height, velocity


@dataclass(frozen=True)
class Flight:
    t0: Tensor
    z0: State
    t1: Tensor


def fall(t: Tensor, state: State) -> State:
    _, velocity = state
    return velocity, -GRAVITY - DRAG * velocity * velocity.abs()


def height(t: Tensor, state: State) -> Tensor:
    return state[0]


def flights(restitution: Tensor) -> list[Flight]:
    t = restitution.new_zeros(())
    state = (restitution.new_tensor(DROP_HEIGHT), restitution.new_zeros(()))
    flown = []
    for _ in range(BOUNCES):
        landing = aca.solve(fall, state, TOLERANCES, t0=t, t1=t + LONGEST_FLIGHT, event=height)
        if landing.event_t is None:
            raise ValueError(f"with restitution {restitution:.2f} the ball does not come down")
        flown.append(Flight(t, state, landing.event_t))
        t = landing.event_t
        state = (restitution.new_tensor(CLEARANCE), -restitution * landing.z[1])
    return flown


def bounce_times(restitution: Tensor) -> Tensor:
    return torch.stack([flight.t1 for flight in flights(restitution)])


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
    times, heights = [], []
    for flight in flights(restitution):
        times.append(torch.linspace(flight.t0, flight.t1, 40, dtype=torch.float64))
        heights.append(aca.solve(fall, flight.z0, TOLERANCES, t0=flight.t0, t_eval=times[-1]).z[0])
    return torch.cat(times), torch.cat(heights)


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
