"""Switches and events in a large batch, whose scans are searched for dips a piece at a time."""

import pytest
import torch

import aca
from benchmarks.memory import measure

SLOW = pytest.mark.slow


def peak(name, batch, dtype):
    """The bytes of a solve and its gradient. Every sample has a switch or an event."""
    level, rate = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in (1.0, 2.0))
    z0 = torch.linspace(0.91, 0.99, batch, dtype=dtype)
    levels = level + torch.linspace(0, 0.01, batch, dtype=dtype)
    bounce = {"event": lambda t, z: z - level, "on_event": lambda t, z, fired: z - 1}
    func, z0, options = {
        "where": (lambda t, z: torch.where(z < level, rate, 3.0), z0, {}),
        "own levels": (lambda t, z: torch.where(z < levels, rate, 3.0), z0, {}),
        "sliding": (lambda t, z: torch.where(z < level, rate, -3.0), z0, {}),
        "sign": (lambda t, z: rate + torch.sign(z - level), z0[:, None], {}),
        "floor": (lambda t, z: rate + torch.floor(z / level), z0, {}),
        "two": (lambda t, z: rate + (z > level) + (z > 1.1 * level), z0, {}),
        "columns": (lambda t, z: rate + (z > level), torch.stack([z0, z0 + 0.005], 1), {}),
        "event": (lambda t, z: rate * z, z0, bounce),
    }[name]

    def train():
        solution = aca.solve(func, z0, t1=0.1, h=0.1, per_sample=True, **options)
        solution.z.sum().backward()

    return measure(train).peak


@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [
        ("where", torch.float32, 4_000),
        ("event", torch.float32, 2_000),
        pytest.param("where", torch.float64, 6_000, marks=SLOW),
        pytest.param("own levels", torch.float64, 6_000, marks=SLOW),
        pytest.param("sliding", torch.float64, 6_000, marks=SLOW),
        pytest.param("sign", torch.float64, 7_500, marks=SLOW),
        pytest.param("floor", torch.float64, 7_500, marks=SLOW),
        pytest.param("two", torch.float64, 8_000, marks=SLOW),
        pytest.param("columns", torch.float64, 8_000, marks=SLOW),
    ],
    ids=str,
)
def test_a_sample_takes_a_few_kilobytes(name, dtype, most):
    assert peak(name, 1000, dtype) <= most * 1000


@pytest.mark.parametrize("most", [1000, pytest.param(10_000, marks=SLOW)])
def test_memory_is_linear_in_the_batch(most):
    few, many = (peak("where", batch, torch.float32) for batch in (most // 10, most))
    assert many <= 10 * few
    assert many <= 40e6


def test_each_sample_keeps_its_own_dips():
    """The pieces differ: the first has no dip, and the last has a false one before the real one."""
    index = torch.arange(900)
    middle = torch.linspace(0.55, 0.58, 900, dtype=torch.float64)
    depth = torch.where(index < 300, -0.1, 0.01).double()

    def event(t, z):
        false_dip = ((z - 0.19).abs() - 0.01).clamp(min=0.001)
        real_dip = (z - middle).abs() - depth
        return torch.where(index < 800, real_dip, real_dip.minimum(false_dip))

    options = {"method": "rk4", "h": 1, "event": event, "per_sample": True}
    found = aca.solve(lambda t, z: torch.ones_like(z), torch.zeros_like(middle), **options).event_t
    expected = torch.where(depth > 0, middle - depth, torch.nan)
    torch.testing.assert_close(found, expected, equal_nan=True)
