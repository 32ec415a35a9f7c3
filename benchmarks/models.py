"""Textbook models, whose gradients must be right with every option at its default.

A field takes the array library first, so that SciPy can solve the very same function. The loss is
`WEIGHTS` times the first state at `times`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

WEIGHTS = np.array([1.0, -0.6, 0.8])


@dataclass(frozen=True)
class Model:
    field: Callable[[Any, Any, Any, Any], list[Any]]
    """From (numpy or torch, t, z, p) to a list of slopes."""
    z0: Sequence[float]
    p: Sequence[float]
    end: float

    @property
    def times(self) -> np.ndarray:
        return self.end * np.array([0.37, 0.71, 1.0])

    @property
    def scale(self) -> np.ndarray:
        size = np.abs(self.p)
        return np.where(size > 1e-6, size, 1.0)

    def outputs(self, p: np.ndarray) -> np.ndarray:
        tight = {"rtol": 1e-12, "atol": 1e-14, "max_step": self.end / 400}
        span, z0 = (0, self.end), np.array(self.z0, float)
        return solve_ivp(
            lambda t, z: self.field(np, t, z, p), span, z0, "DOP853", self.times, **tight
        ).y[0]

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Of the outputs with respect to `p`, by central differences of SciPy's solution."""
        shifts = np.diag(1e-5 * self.scale)
        columns = [
            (self.outputs(self.p + d) - self.outputs(self.p - d)) / (2 * d.sum()) for d in shifts
        ]
        return np.array(columns).T

    def func(self, t: Tensor, z: Tensor, p: Tensor) -> Tensor:
        """The field for torch. The last axis of `z` is the state's, and any other is a batch."""
        slopes = self.field(torch, t, z.unbind(-1), p)
        return torch.stack([x.expand(z.shape[:-1]) for x in slopes], -1)

    def error(self, gradient: np.ndarray) -> float:
        """The gradient's error, relative to the sizes of the terms that it is the sum of."""
        wrong = np.linalg.norm((gradient - WEIGHTS @ self.jacobian) * self.scale)
        return float(wrong / np.linalg.norm(np.abs(WEIGHTS) @ np.abs(self.jacobian) * self.scale))


def kepler(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    pull = p[0] / (z[0] ** 2 + z[1] ** 2) ** 1.5
    return [z[2], z[3], -pull * z[0], -pull * z[1]]


def epidemic(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [-p[0] * z[0] * z[1], p[0] * z[0] * z[1] - p[1] * z[1]]


def van_der_pol(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [z[1], p[0] * (1 - z[0] ** 2) * z[1] - z[0]]


def enzyme(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    rate = p[0] * z[0] / (p[1] + z[0])
    return [-rate, rate - 0.3 * z[1]]


def brusselator(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    rate = z[0] ** 2 * z[1] - p[1] * z[0]
    return [p[0] + rate - z[0], -rate]


def neuron(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [z[0] - z[0] ** 3 / 3 - z[1] + p[0], p[1] * (z[0] + 0.7 - 0.8 * z[1])]


def lorenz(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] * (z[1] - z[0]), z[0] * (p[1] - z[2]) - z[1], z[0] * z[1] - 8 / 3 * z[2]]


def rigid_body(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] * z[1] * z[2], -z[0] * z[2], -p[1] * z[0] * z[1]]


def mathieu(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [z[1], -(p[0] + p[1] * xp.cos(7 * t)) * z[0]]


def chua(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    diode = 0.2145 * (abs(z[0] + 1) - abs(z[0] - 1)) - 0.286 * z[0]
    return [p[0] * (z[1] + diode), z[0] - z[1] + z[2], -p[1] * z[1]]


def tanks(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    spill = p[0] * xp.clip(z[1] - p[1], 0, None)
    return [spill - 0.2 * z[0], 1 + xp.sin(2 * t) - spill]


def steady_state(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] - z[0] ** 2]


def zero_forcing(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] * xp.cos(5 * t) * z[0]]


def faint_forcing(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] * xp.cos(20 * t) - z[0]]


def invasion(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] * z[0] * (1 - z[0] / p[1])]


def chirp(xp: Any, t: Any, z: Any, p: Any) -> list[Any]:
    return [p[0] * xp.sin(p[1] * t * t) - z[0]]


SMOOTH = {
    "predators": Model(
        lambda xp, t, z, p: [(p[0] - p[1] * z[1]) * z[0], (p[3] * z[0] - p[2]) * z[1]],
        [34, 6],
        [0.55, 0.028, 0.8, 0.024],
        20,
    ),
    "epidemic": Model(epidemic, [1, 1e-4], [0.4, 0.1], 100),
    "van der pol": Model(van_der_pol, [2, 0], [5], 20),
    "orbit": Model(kepler, [0.5, 0, 0, 3**0.5], [1], 20),
    "duffing": Model(
        lambda xp, t, z, p: [z[1], p[2] * xp.cos(1.3 * t) - p[0] * z[1] - z[0] - p[1] * z[0] ** 3],
        [0, 0],
        [0.2, 0.5, 0.8],
        30,
    ),
    "enzyme": Model(enzyme, [1, 0], [1, 0.01], 3),
    "repressilator": Model(
        lambda xp, t, z, p: [p[0] / (1 + z[i - 1] ** 4) - p[1] * z[i] for i in range(3)],
        [1, 2, 3],
        [10, 1],
        30,
    ),
    "pendulum at rest": Model(
        lambda xp, t, z, p: [z[1], p[0] - 4 * xp.sin(z[0]) - 0.5 * z[1]], [0, 0], [0], 10
    ),
    "steady state": Model(steady_state, [0.5], [2], 200),
    "zero forcing": Model(zero_forcing, [1], [0], 3),
    "faint forcing": Model(faint_forcing, [1], [1e-9], 3),
    "fast and slow": Model(
        lambda xp, t, z, p: [p[0] * (z[1] - z[0]), p[0] * (z[0] - z[1]) - p[1] * z[1]],
        [1, 0],
        [100, 0.5],
        6,
    ),
    "late pulse": Model(
        lambda xp, t, z, p: [p[0] * xp.exp(-(((t - p[1]) / 0.3) ** 2)) - 0.3 * z[0]],
        [0],
        [1, 6],
        10,
    ),
    "steep sigmoid": Model(
        lambda xp, t, z, p: [p[0] + (p[1] - p[0]) * (1 + xp.tanh(100 * (z[0] - p[2]))) / 2],
        [0],
        [1, 3, 1],
        2,
    ),
    "brusselator": Model(brusselator, [1.5, 3], [1, 3], 20),
    "neuron": Model(neuron, [-1, 1], [0.5, 0.08], 100),
    "lorenz": Model(lorenz, [1, 1, 1], [10, 28], 4),
    "rigid body": Model(rigid_body, [0, 1, 1], [1, 0.51], 24),
    "unshaken spring": Model(mathieu, [1, 0], [1, 0], 12),
    "invasion": Model(invasion, [1e-6], [2, 3], 12),
    "nanomoles": Model(
        lambda xp, t, z, p: [p[0] * z[1] - p[1] * z[0], -p[0] * z[1]], [0, 1e-9], [2, 0.3], 12
    ),
    "idle resonator": Model(
        lambda xp, t, z, p: [z[1], p[0] * xp.sin(3 * t) - 9 * z[0] - 0.1 * z[1]], [0, 0], [0], 15
    ),
    "chirp": Model(chirp, [1], [0.01, 1], 8),
}

# The field is continuous, and its Jacobian jumps.
KINKS = {
    "saturation": Model(
        lambda xp, t, z, p: [z[1], xp.clip(-10 * z[0] - 2 * z[1], -p[0], p[0])], [3, 0], [1], 5
    ),
    "contact": Model(
        lambda xp, t, z, p: [z[1], 1000 * xp.clip(-z[0], 0, None) - p[0]], [1, 0], [9.8], 2
    ),
    "rectifier": Model(
        lambda xp, t, z, p: [p[0] * xp.clip(xp.sin(6 * t) - z[0], 0, None) - p[1] * z[0]],
        [0],
        [20, 0.5],
        5,
    ),
    "chua": Model(chua, [0.7, 0, 0], [15.6, 28], 5),
    "overflow": Model(tanks, [0, 0], [8, 2], 10),
    "drag": Model(
        lambda xp, t, z, p: [z[1], -p[0] * z[0] - p[1] * abs(z[1]) * z[1]], [1, 0], [4, 0.5], 10
    ),
    "dead zone": Model(
        lambda xp, t, z, p: [z[1], p[0] * (xp.clip(z[0], -p[1], p[1]) - z[0])], [1, 0], [20, 0.3], 6
    ),
}


JUMPS = {
    "two speeds": Model(
        lambda xp, t, z, p: [xp.where(z[0] < p[2], p[0], p[1])], [0], [1, 3, 1], 2.1
    ),
    "friction": Model(
        lambda xp, t, z, p: [z[1], -p[0] * z[0] - p[1] * xp.sign(z[1])], [1, 0], [1, 0.1], 7
    ),
    "infusion": Model(
        lambda xp, t, z, p: [p[2] * ((t > p[0]) & (t < p[0] + p[1])) - z[0]], [1], [1, 0.4, 2], 3
    ),
    "daily light": Model(
        lambda xp, t, z, p: [p[0] * (t % 24 < p[1]) - 0.1 * z[0]], [0], [1, 9], 100
    ),
}
"""The field itself jumps."""


# The mechanistic workloads for one sample, on sequences of any library's numbers.


def predators_sample(z: Any, rates: Any) -> list[Any]:
    (prey, hunters), (a, b, c, d) = z, rates
    return [(a - b * hunters) * prey, (d * prey - c) * hunters]


def hires_sample(z: Any, rates: Any) -> list[Any]:
    a, b, c, d, e, f, g, h = z
    k1, k2, k3, k4, k5, k6, bind, unbind, act, source = rates
    bound, released = bind * f * h, (k2 + unbind + act) * g
    return [
        -k1 * a + k2 * b + k6 * c + source,
        k1 * a - (k2 + k3) * b,
        -(k1 + k6) * c + k2 * d + k5 * e,
        k3 * b + k1 * c - (k2 + k4) * d,
        -(k1 + k5) * e + k2 * (f + g),
        -bound + k4 * d + k1 * e - k2 * f + unbind * g,
        bound - released,
        released - bound,
    ]


def lorenz_sample(z: Any, rho: Any) -> list[Any]:
    x, y, w = z
    return [10 * (y - x), x * (rho - w) - y, x * y - 8 / 3 * w]
