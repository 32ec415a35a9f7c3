"""Each element is solved to its own size, and those that only look small cost nothing."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import aca
from tests.helpers import leaf

pytestmark = pytest.mark.usefixtures("float64")


def epidemic(t, z, rate=0.5):
    s, i, _ = z.unbind(-1)
    return torch.stack([-rate * s * i, rate * s * i - 0.2 * i, 0.2 * i + 1e-3 * s], -1)


def infected(seed, end=60.0, rate=0.5):
    def func(t, z):
        return epidemic(t, torch.from_numpy(z), rate).numpy()

    return solve_ivp(func, (0, end), [1, seed, 0], "DOP853", rtol=1e-11, atol=1e-30).y[1, -1]


WAYS = {
    "solve": lambda z0: aca.solve(epidemic, z0, t1=60).z,
    "odeint": lambda z0: aca.odeint(epidemic, z0, torch.tensor([0, 60.0]))[-1],
    "native": lambda z0: aca.solve(epidemic, z0, t1=60, compile="native").z,
    "rodas5p": lambda z0: aca.solve(epidemic, z0, t1=60, method="rodas5p").z,
    "per_sample": lambda z0: aca.solve(epidemic, z0[None], t1=60, per_sample=True).z[0],
    "vmap": lambda z0: torch.vmap(lambda z: aca.solve(epidemic, z, t1=60).z)(z0[None])[0],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", [1.25e-10, 1e-7, 1e-16])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.mostly_slow(11)
def test_seed_of_an_epidemic(way, seed, dtype):
    z = WAYS[way](torch.tensor([1, seed, 0], dtype=dtype))
    assert z[1].item() == pytest.approx(infected(seed), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_seeds_of_every_size_in_one_batch(dtype):
    seeds = torch.logspace(-14, -2, 13)
    z = aca.solve(lambda t, z: z * (1 - z), seeds.to(dtype), t1=30).z
    expected = 1 / (1 + (1 / seeds - 1) * math.exp(-30))
    torch.testing.assert_close(z.double(), expected, rtol=1e-3, atol=0)


def test_seeds_of_every_size_that_grow_by_way_of_another_element():
    def seir(t, z):
        s, e, i = z
        return [-0.9 * s * i, 0.9 * s * i - 0.4 * e, 0.4 * e - 0.2 * i]

    seeds = torch.logspace(-14, -2, 25)
    z0 = torch.stack([1 + 0 * seeds, seeds, 0 * seeds])
    z = aca.solve(lambda t, z: torch.stack(seir(t, z)), z0, t1=70).z
    expected = solve_ivp(seir, (0, 70), z0[:, 0].numpy(), "DOP853", rtol=1e-9, atol=1e-25).y[:, -1]
    assert z[:, 0].tolist() == pytest.approx(expected, rel=1e-3, abs=0)


def test_seed_beside_unrelated_elements_of_every_size():
    def func(t, z):
        return torch.cat([epidemic(t, z[:3]), -0.01 * z[3:]])

    z0 = torch.cat([torch.tensor([1, 1.25e-10, 0]), torch.logspace(-9, -4, 6)])
    assert aca.solve(func, z0, t1=60).z[1].item() == pytest.approx(infected(1.25e-10), rel=1e-3)


def test_gradient_through_a_seed():
    rate = leaf(0.5)
    aca.solve(epidemic, torch.tensor([1, 1.25e-10, 0]), t1=60, args=(rate,)).z[1].backward()
    above, below = (infected(1.25e-10, rate=0.5 + d) for d in (1e-6, -1e-6))
    assert rate.grad.item() == pytest.approx((above - below) / 2e-6, rel=1e-3)


@settings(max_examples=6)
@given(exponent=st.integers(-14, -4), speed=st.floats(2, 8), is_kicked=st.booleans())
def test_small_oscillator_beside_a_slow_decay(exponent, speed, is_kicked):
    size = 10.0**exponent

    def func(t, z):
        return torch.stack([-0.01 * z[0], z[2], -(speed**2) * z[1]])

    z0 = torch.tensor([1, 0, size * speed] if is_kicked else [1, size, 0])
    wave = math.sin if is_kicked else math.cos
    x = aca.solve(func, z0, t1=10).z[1].item()
    assert x == pytest.approx(size * wave(10 * speed), abs=2e-3 * size)


def test_small_response_from_zero():
    def func(t, z):
        return torch.stack([-0.01 * z[0], 1e-9 * torch.cos(20 * t)])

    z = aca.solve(func, torch.tensor([1.0, 0.0]), t1=10).z
    assert z[1].item() == pytest.approx(1e-9 * math.sin(200) / 20, rel=1e-2)


GRID = torch.linspace(-1, 1, 129, dtype=torch.float64)[:-1]


def laplacian(u):
    return u.roll(1, -1) - 2 * u + u.roll(-1, -1)


def gaussian(width):
    return torch.exp(-(GRID**2) / (2 * width**2))


def spectral(t, u):
    waves = torch.fft.rfftfreq(len(u), dtype=u.dtype)
    return torch.fft.irfft(-20j * waves * torch.fft.rfft(u))


def ring(t, z):
    """Three masses on springs. Symmetry keeps some coordinates at zero, but for rounding."""
    position, velocity = z
    return torch.stack([velocity, position.sum(0) - 3 * position])


def chain(t, z):
    return torch.cat([z.new_zeros(1), z[:-1]]) - z


ANGLES = torch.tensor([1.0, 1 / 3, -1 / 3], dtype=torch.float64) * math.pi
NOISE = 1e-17 * torch.from_numpy(np.random.default_rng(0).standard_normal(128))
HARMLESS = {
    "heat": (lambda t, u: 5 * laplacian(u), gaussian(0.1)),
    "heat from a narrow peak": (lambda t, u: 5 * laplacian(u), gaussian(0.03)),
    "advection": (lambda t, u: 10 * (u.roll(1) - u), gaussian(0.08)),
    "spectral advection": (spectral, gaussian(0.08)),
    "wave": (
        lambda t, z: torch.stack([z[1], 50 * laplacian(z[0])]),
        torch.stack([gaussian(0.06), 0 * GRID]),
    ),
    "a block in noise": (lambda t, u: 5 * laplacian(u), (GRID.abs() < 0.1) + NOISE),
    "a Gaussian spectrum": (lambda t, u: -3 * GRID.to(u) ** 2 * u, gaussian(0.1)),
    "rounded symmetry": (
        ring,
        torch.stack([torch.stack([ANGLES.cos(), ANGLES.sin()], 1), torch.zeros(3, 2)]),
    ),
    "chain from zeros": (chain, torch.eye(8)[0]),
    "chain from noise": (chain, torch.eye(8)[0] + NOISE[:8]),
    "slow product": (lambda t, z: torch.stack([-z[0], 1e-6 * z[0]]), torch.tensor([1.0, 0.0])),
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_zeros_noise_and_tails_cost_no_steps(name, dtype):
    func, z0 = HARMLESS[name]

    def attempts(**options):
        stats = aca.solve(func, z0.to(dtype), t1=3, **options).stats
        return stats.accepted + stats.rejected

    assert attempts() <= 1.1 * attempts(atol=1e-9)


def test_given_atol_is_kept():
    z0 = torch.tensor([1, 1.25e-10, 0])
    given, default = (aca.solve(epidemic, z0, t1=30, atol=atol).stats for atol in (1e-9, None))
    assert given.accepted < default.accepted / 2


def centre_of_mass(t, z):
    """Three masses on springs. The last slope is the sum of their forces, and so only rounding."""
    a, b, c = z[:3]
    pulls = [
        1.3 * (b - a) + 0.7 * (c - a),
        1.3 * (a - b) + 0.9 * (c - b),
        0.7 * (a - c) + 0.9 * (b - c),
    ]
    forces = torch.stack(pulls)
    return torch.cat([z[3:6], forces, forces.mean()[None]])


def cancelling(t, z):
    return torch.stack([z[1], -z[0], (z[0] + z[1]) - z[0] - z[1]])


def driven_by(drive):
    return lambda t, z: torch.stack([-0.1 * z[0], drive(t, z[0]) - z[1]])


ROUNDED = {
    "a sum of forces": (centre_of_mass, [0.1, 0.5, -0.3, 0, 0, 0, 0]),
    "terms that cancel": (cancelling, [0.6, 0.8, 0]),
    "terms that cancel, from noise": (cancelling, [0.6, 0.8, 1e-17]),
    "a threshold": (driven_by(lambda t, x: torch.relu(0.6 - x)), [1, 1e-12]),
    "a later ramp": (driven_by(lambda t, x: torch.relu(t - 5)), [1, 1e-12]),
    "a later step": (driven_by(lambda t, x: float(t.item() > 5)), [1, 1e-12]),
}


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_steps_do_not_follow_the_rounding_of_a_slope(name, dtype):
    func, start = ROUNDED[name]
    z0 = torch.tensor(start, dtype=dtype)
    shared = aca.solve(func, z0, t1=10, atol=1e-9)
    own = aca.solve(func, z0, t1=10, neval_max=2 * shared.stats.nfe_forward)
    torch.testing.assert_close(own.z, shared.z, rtol=1e-4, atol=1e-4)
