"""The drop-in names beside torchdiffeq, on short solves at loose tolerances, as real code has them.

A solve of a few steps shows the fixed cost of every check, which a long one would hide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torchdiffeq
from torch import Tensor, nn

import aca
from benchmarks.contest import Settings, stopwatch, typical_times
from benchmarks.report import milliseconds, scientific, table
from benchmarks.targets import verdict

LIMITS = {"odeint": 1.1, "odeint_adjoint": 0.8}
"""Of the time, as a multiple of that of torchdiffeq's function of the same name."""

TOLERANCES = {"rtol": 1e-3, "atol": 1e-3}
_FLOW_TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}


class Client(NamedTuple):
    module: nn.Module
    """It holds all that gets a gradient."""
    loss: Callable[[ModuleType, str], Tensor]
    """Given a library, and the name of its function that is to solve."""


class TimeNet(nn.Module):
    """A small network, with a function of the time as one more input."""

    def __init__(self, size: int, feature: Callable[[Tensor], Tensor] = torch.clone) -> None:
        super().__init__()
        self.feature = feature
        self.first = nn.Linear(size + 1, 64)
        self.last = nn.Linear(64, size)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        time = self.feature(t).expand(len(z), 1)
        return self.last(self.first(torch.cat([z, time], 1)).tanh())


def _final_state(func: nn.Module, z0: Tensor) -> Client:
    def loss(library: ModuleType, name: str) -> Tensor:
        times = torch.tensor([0.0, 1.0], device=z0.device)
        return getattr(library, name)(func, z0, times, **TOLERANCES)[-1].square().mean()

    return Client(func, loss)


def network() -> Client:
    return _final_state(TimeNet(8), torch.randn(64, 8))


def zero_last_layer() -> Client:
    func = TimeNet(8)
    nn.init.zeros_(func.last.weight)
    nn.init.zeros_(func.last.bias)
    return _final_state(func, torch.randn(64, 8))


def clock_feature() -> Client:
    return _final_state(TimeNet(8, lambda t: (100 * t) % 24), torch.randn(64, 8))


class GraphDiffusion(nn.Module):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        edges = (torch.rand(nodes, nodes) < 0.02) | torch.eye(nodes, dtype=torch.bool)
        self.adjacency = (edges / edges.sum(1, keepdim=True)).to_sparse()
        self.rate = nn.Parameter(torch.ones(()))

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return 3 * self.rate.sigmoid() * (self.adjacency @ z - z)


def graph_diffusion() -> Client:
    return _final_state(GraphDiffusion(500), torch.randn(500, 16, requires_grad=True))


class Flow(nn.Module):
    """A normalising flow that estimates its divergence, and learns its end time."""

    def __init__(self, batch: int, size: int) -> None:
        super().__init__()
        self.net = TimeNet(size)
        self.end = nn.Parameter(torch.ones(()))
        self.noise = torch.randn(batch, size)

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = state[0].requires_grad_()
            velocity = self.net(t, x)
            (pulled,) = torch.autograd.grad(velocity, x, self.noise, create_graph=True)
        return velocity, -(pulled * self.noise).sum(1)


def flow() -> Client:
    func = Flow(64, 2)
    x = torch.randn(64, 2)

    def loss(library: ModuleType, name: str) -> Tensor:
        times = torch.stack([torch.zeros_like(func.end), func.end])
        start = (x.clone(), torch.zeros_like(x[:, 0]))
        z, change = getattr(library, name)(func, start, times, **_FLOW_TOLERANCES)
        return (z[-1].square().sum(1) / 2 + change[-1]).mean()

    return Client(func, loss)


class Ball(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gravity = nn.Parameter(torch.tensor([9.8]))
        self.restitution = nn.Parameter(torch.tensor([0.8]))

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return state[1], -self.gravity


def bouncing_ball() -> Client:
    ball = Ball()

    def loss(library: ModuleType, name: str) -> Tensor:
        t = torch.zeros_like(ball.gravity[0])
        state: Any = (torch.full_like(ball.gravity, 10), torch.zeros_like(ball.gravity))
        for _ in range(3):
            t, (height, velocity) = library.odeint_event(
                ball,
                state,
                t,
                event_fn=lambda t, state: state[0],
                odeint_interface=getattr(library, name),
                **_FLOW_TOLERANCES,
            )
            state = (height[-1] + 1e-3, -ball.restitution * velocity[-1])
        return t

    return Client(ball, loss)


CLIENTS = {
    "a network that reads t": network,
    "with a last layer of zeros": zero_last_layer,
    "diffusion on a graph": graph_diffusion,
    "a flow with a learned end": flow,
    "a clock feature": clock_feature,
    "a bouncing ball": bouncing_ball,
}


def build(name: str, device: torch.device) -> Client:
    torch.manual_seed(0)
    with device:
        return CLIENTS[name]()


def gradient(client: Client, library: ModuleType, name: str) -> Tensor:
    """One forward and backward pass."""
    client.module.zero_grad()
    client.loss(library, name).backward()
    return torch.cat([x.grad.flatten() for x in client.module.parameters() if x.grad is not None])


def _row(name: str, function: str, settings: Settings) -> list[str]:
    client = build(name, settings.device)
    runs = {x.__name__: partial(gradient, client, x, function) for x in (aca, torchdiffeq)}
    ours, theirs = (run() for run in runs.values())
    difference = float((ours - theirs).norm() / theirs.norm())
    stopwatches = {library: stopwatch(run, settings.device) for library, run in runs.items()}
    seconds = typical_times(stopwatches, settings.repeats, turn_seconds=0.1)
    ratio = seconds["aca"] / seconds["torchdiffeq"]
    times = map(milliseconds, seconds.values())
    return [name, *times, f"{ratio:.2f}", verdict(ratio, LIMITS[function]), scientific(difference)]


def clients(settings: Settings) -> Iterator[str]:
    header = ["client", "aca, ms", "torchdiffeq, ms", "ratio", "verdict", "gradients differ by"]
    for function, limit in LIMITS.items():
        yield f"## {function}, at most {limit} of torchdiffeq's time"
        yield table(header, [_row(name, function, settings) for name in CLIENTS])
