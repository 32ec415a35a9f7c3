"""A switch fires where it should, however far that is from zero, and in any mix of dtypes."""

import math

import pytest
import torch

import aca

EPOCH = 1.7e9
PRESSURE = 101325.0


def doubles(value, requires_grad=False):
    return torch.tensor(value, dtype=torch.float64, requires_grad=requires_grad)


def single(condition):
    return torch.where(condition, 1.0, 0.0).float()


@pytest.mark.parametrize(
    "is_on",
    [
        lambda t: t < EPOCH + 60,
        lambda t: t - EPOCH < 60,
        lambda t: (t > EPOCH + 100) & (t < EPOCH + 160),
        lambda t: (t - EPOCH) % 100 < 20,
    ],
    ids=["once", "elapsed", "window", "periodic"],
)
def test_switch_at_a_timestamp_in_a_field_that_has_a_float32_value(is_on):
    z = aca.solve(lambda t, z: single(is_on(t)), doubles(0.0), t0=EPOCH, t1=EPOCH + 300).z
    assert z.item() == pytest.approx(60, abs=1e-4)


@pytest.mark.parametrize(
    "is_below", [lambda x, c: x < c, lambda x, c: x - c < 0], ids=["compared", "subtracted"]
)
@pytest.mark.parametrize(
    ("start", "dtype", "tolerance"),
    [(PRESSURE, torch.float64, 1e-8), (1e11, torch.float64, 1e-4), (PRESSURE, torch.float32, 0.03)],
)
def test_switch_at_a_level_far_from_zero(is_below, start, dtype, tolerance):
    """The last two tolerances are a few roundings of the level."""
    speed = torch.ones((), dtype=dtype, requires_grad=True)
    z = aca.solve(
        lambda t, z: torch.stack([speed, single(is_below(z[0], start + 1))]),
        torch.tensor([start, 0], dtype=dtype),
        t1=3,
    ).z
    z[1].backward()
    assert [z[1].item(), speed.grad.item()] == pytest.approx([1, -1], abs=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 0.02)])
def test_level_far_from_zero_is_crossed_there_and_back(dtype, tolerance):
    def func(t, z):  # the height is 4·t - t², which is above 3 from t = 1 to 3
        return torch.stack([4 - 2 * t, single(z[0] > PRESSURE + 3)])

    z = aca.solve(func, torch.tensor([PRESSURE, 0], dtype=dtype), t1=4).z
    assert z[1].item() == pytest.approx(2, tolerance)


@pytest.mark.parametrize("coarse", [torch.float32, torch.bfloat16])
def test_coarse_value_elsewhere_in_the_field_leaves_the_switch_exact(coarse):
    level = doubles(1.1, requires_grad=True)

    def func(t, z):
        return torch.stack([1 + 0 * t, (z[0] < level).to(coarse).double()])

    z = aca.solve(func, doubles([0.0, 0]), t1=3).z
    z[1].backward()
    assert [z[1].item(), level.grad.item()] == pytest.approx([1.1, 1], 1e-9)


def test_operand_that_has_passed_through_float32_keeps_its_term():
    speed = doubles(1.0, requires_grad=True)

    def func(t, z):
        return torch.stack([speed, (z[0].float().exp().double() < 3).double()])

    z = aca.solve(func, doubles([0.0, 0]), t1=3).z
    z[1].backward()
    assert [z[1].item(), speed.grad.item()] == pytest.approx([math.log(3), -math.log(3)], 1e-5)


@pytest.mark.parametrize(
    ("is_below", "dtype"),
    [
        (lambda x: x + 20 < 21, torch.float32),
        (lambda x: x + 273.15 < 274.15, torch.float32),
        (lambda x: x + 1e11 < 1e11 + 1, torch.float64),
        (lambda x: (EPOCH + x) - (EPOCH + 1) < 0, torch.float64),
    ],
    ids=["room", "kelvin", "large", "taken away again"],
)
@pytest.mark.mostly_slow(3)
def test_offset_that_the_field_adds_itself(is_below, dtype):
    speed = torch.ones((), dtype=dtype, requires_grad=True)
    z0 = torch.zeros(2, dtype=dtype)
    z = aca.solve(lambda t, z: torch.stack([speed, single(is_below(z[0]))]), z0, t1=3).z
    z[1].backward()
    assert [z[1].item(), speed.grad.item()] == pytest.approx([1, -1], abs=1e-3)


def test_timestamp_with_a_delay_that_is_computed_in_float32():
    def func(t, z):
        return single(t < EPOCH + (60 + 0 * z.float()).double())

    z = aca.solve(func, doubles(0.0), t0=EPOCH, t1=EPOCH + 300).z
    assert z.item() == pytest.approx(60, abs=1e-4)
