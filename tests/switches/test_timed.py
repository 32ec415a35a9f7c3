"""A switch in time alone is a stop, and costs what `jump_t` does."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aca
from tests.helpers import Net, leaf

pytestmark = pytest.mark.usefixtures("float64")


def calls(func, z0, **options):
    """Of both passes, probes included."""
    sol = aca.solve(func, z0, **options)
    if sol.z.requires_grad:
        sol.z.sum().backward()
    return sol.stats.nfe_forward + sol.stats.nfe_probes + sol.stats.nfe_backward


def doubled_for_a_while():
    net = Net()
    return lambda t, z: net(t, z) * (2 if 0.3 < t < 0.8 else 1), [0.3, 0.8]


def with_the_hour():
    net = Net()
    return lambda t, z: net(t, z + (100 * t) % 24 / 24), [0.24, 0.48, 0.72, 0.96]


@pytest.mark.parametrize("model", [doubled_for_a_while, with_the_hour])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("way", ["plain", "declared", "no_grad", "before any"])
def test_it_costs_what_jump_t_does(model, dtype, way):
    torch.set_default_dtype(dtype)
    func, times = model()
    z0 = torch.randn(4, 3)
    torch.set_default_dtype(torch.float64)
    options = {"rtol": 1e-3, "t1": 0.2 if way == "before any" else 1}
    with torch.set_grad_enabled(way != "no_grad"):
        least = calls(func, z0, jump_t=times, switches=False, **options)
        found = calls(func, z0, jump_t=times if way == "declared" else None, **options)
    assert found <= least + (10 * len(times) if way == "plain" else 5)


# Each is on from `start` for `width`.
WINDOWS = {
    "and": lambda t, start, width: (t > start) & (t < start + width),
    "if": lambda t, start, width: 1.0 if start <= t <= start + width else 0.0,
    "abs": lambda t, start, width: (t - start - width / 2).abs() < width / 2,
    "square": lambda t, start, width: (t - start - width / 2) ** 2 < width**2 / 4,
    "remainder": lambda t, start, width: (t - start) % 50 < width,
    "sign": lambda t, start, width: ((t - start).sign() - (t - start - width).sign()) / 2,
    "cosine": lambda t, start, width: (0.2 * (t - start - width / 2)).cos() > math.cos(0.1 * width),
    "in place": lambda t, start, width: (t - start).div_(width).sub_(0.5).abs_() < 0.5,
    "bucket": lambda t, start, width: torch.tensor([0, 1.0, 0])[
        torch.bucketize(t, torch.tensor([start, start + width]))
    ],
}


@pytest.mark.parametrize("name", WINDOWS)
@settings(max_examples=4)
@given(start=st.floats(0.1, 9), exponent=st.floats(-4, -0.1))
@pytest.mark.mostly_slow(5)
def test_narrow_pulse_is_found(name, start, exponent):
    width = 10**exponent
    height = leaf(1 / width)
    sol = aca.solve(
        lambda t, z: height * WINDOWS[name](t, start, width) + 0 * z, torch.ones(1), t1=10
    )
    sol.z.backward()
    assert sol.z.item() == pytest.approx(2, rel=1e-5)
    assert height.grad.item() == pytest.approx(width, rel=1e-5)
    assert sol.stats.rejected == 0


def test_switch_times_list_them_among_those_of_the_state():
    def func(t, z):
        return torch.where(t < 0.5, 1.0, 2.0) + (z > 1) + (t > 1.5) + (t > 5)

    sol = aca.solve(func, torch.zeros(()), t1=10, event=lambda t, z: t - 2)
    torch.testing.assert_close(sol.switch_times, torch.tensor([0.5, 0.75, 1.5]))


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("compile", [False, "native"])
def test_each_sample_has_its_own_times(direction, compile):
    starts = direction * torch.tensor([1.0, 2.5, 20.0])

    def func(t, z):
        return 100.0 * ((t - starts).abs() < 0.005) + 0 * z

    sol = aca.solve(func, torch.ones(3), t1=direction * 10, per_sample=True, compile=compile)
    torch.testing.assert_close(sol.z, 1 + direction * torch.tensor([1.0, 1.0, 0.0]))
    expected = starts + direction * torch.tensor([[-0.005], [0.005]])
    expected[:, 2] = math.nan
    torch.testing.assert_close(sol.switch_times, expected, equal_nan=True)


@pytest.mark.parametrize("index", [lambda t: int(t / 0.24), lambda t: (t / 0.24).long()])
def test_table_of_zeros_has_its_gradient(index):
    u = torch.zeros(100, requires_grad=True)
    assert calls(lambda t, z: u[index(t)] - 0.1 * z, torch.ones(()), t1=23.9) < 2500
    starts = 0.24 * torch.arange(100)
    ends = (starts + 0.24).clamp(max=23.9)
    expected = ((0.1 * (ends - 23.9)).exp() - (0.1 * (starts - 23.9)).exp()) / 0.1
    torch.testing.assert_close(u.grad, expected, rtol=1e-4, atol=0)


def test_table_that_a_branch_ends_is_not_read_past_its_end():
    u = torch.zeros(20, requires_grad=True)
    aca.solve(lambda t, z: (u[int(20 * t)] if t < 1 else 0) - z, torch.ones(()), t1=2).z.backward()
    edges = (torch.linspace(0, 1, 21) - 2).exp()
    torch.testing.assert_close(u.grad, edges.diff(), rtol=1e-4, atol=0)


def test_long_table_is_left_to_the_error_control():
    u = torch.linspace(0, 1, 100_001)
    sol = aca.solve(lambda t, z: u[int(t * 1e5)] + 0 * z, torch.ones(()))
    assert sol.z.item() == pytest.approx(1.5, rel=1e-4)
    assert sol.stats.accepted < 100


@pytest.mark.parametrize("count", [120, pytest.param(1200, marks=pytest.mark.slow)])
def test_many_pulses(count):
    centres = 1 + 3.0 * torch.arange(count) ** 1.1

    def func(t, z):
        return ((t - centres).abs() < 0.05).sum() + 0 * z

    sol = aca.solve(func, torch.zeros(()), t1=centres[-1].item() + 1)
    assert sol.z.item() == pytest.approx(0.1 * count, rel=1e-6)


def test_too_many_python_branches_are_refused():
    def func(t, z):
        return sum(1.0 for k in range(250) if k < t < k + 0.1) - z

    with pytest.raises(aca.OptionError, match="more than 200"):
        aca.solve(func, torch.zeros(()), t1=250)


def test_threshold_from_python_is_still_followed():
    def func(t, z):
        day = math.floor(t.item() / 5)
        return 50.0 * (t > 5 * day + 2) * (t < 5 * day + 2.02) + 0 * z

    assert aca.solve(func, torch.ones(()), t1=4.9).z.item() == pytest.approx(2, rel=1e-4)


def test_threshold_that_a_reset_moves_is_still_followed():
    class Infusion:
        until = -1.0

        def __call__(self, t, z):
            return 100.0 * (t < self.until) + 0 * z

        def begin(self, t, z, index):
            self.until = t.item() + 0.01
            return z

    infusion = Infusion()
    sol = aca.solve(infusion, torch.ones(()), t1=10, jump_t=[3], on_jump=infusion.begin)
    assert sol.z.item() == pytest.approx(2, rel=1e-4)
