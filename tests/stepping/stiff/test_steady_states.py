"""A solve to infinity gives the steady state, against closed forms and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import expm

import aca
from tests.helpers import assert_same, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")

STEADY = {"method": "rodas5p", "t1": math.inf, "rtol": 1e-6}


def test_slow_mode_is_waited_for():
    k = leaf(0.5)

    def func(t, z):
        a, b, c = z
        return torch.stack([1 - 2 * a * a, 2 * a * a - k * b, 1e-4 * (b - c)])

    solution = aca.solve(func, torch.zeros(3), STEADY)
    assert solution.t == math.inf
    assert [solution.z[2].item(), gradients_of(solution.z[2], [k])[0].item()] == pytest.approx(
        [2, -4], 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "more", [{}, {"checkpoints": 2}, {"gradient": "backprop"}, {"compile": True}]
)
@pytest.mark.mostly_slow(7)
def test_gradient_settles_under_a_conservation_law_although_the_state_has(more, dtype, graphs):
    k, z0 = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in (1.0, [1.0, 2.0]))
    flux = lambda z: k * z[1] - 2 * z[0]  # noqa: E731
    a = aca.solve(lambda t, z: torch.stack([flux(z), -flux(z)]), z0, STEADY | more).z[0]
    of_k, of_z0 = gradients_of(a, [k, z0])
    assert [a.item(), of_k.item(), *of_z0.tolist()] == pytest.approx([1, 2 / 3, 1 / 3, 1 / 3], 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_closed_networks_of_reactions_match_the_matrix_exponential(seed):
    rates = 10 ** np.random.default_rng(seed).uniform(-2, 3, (4, 4))
    matrix, z0 = rates - np.diag(rates.sum(0)), torch.rand(4, requires_grad=True)
    z = aca.solve(lambda t, z: torch.tensor(matrix) @ z, z0, STEADY).z
    limit = torch.tensor(expm(matrix * 1e3))
    assert_same([z, gradients_of(z[0], [z0])[0]], [limit @ z0, limit[0]], 1e-5)


def test_outputs_doses_and_a_steady_state_for_some_samples():
    supply = leaf([1.0, 4.0, 9.0])
    solution = aca.solve(
        lambda t, z: supply - z * z,
        supply.sqrt(),
        method="rodas5p",
        rtol=1e-6,
        per_sample=True,
        t_eval=torch.tensor([[50, 50, math.inf], [math.inf, 60, math.nan]]),
        jump_t=[50.0],
        on_jump=lambda t, z, index: z + 1,
    )
    assert solution.reached.tolist() == [[True, True, True], [True, True, False]]
    assert solution.t[0].tolist() == [50, 50, math.inf]
    assert_same(solution.z, supply.sqrt().expand(2, 3), 1e-5)
    last = solution.z[[1, 1, 0], [0, 1, 2]]
    assert_same(gradients_of(last.sum(), [supply])[0], 0.5 / supply.sqrt(), 1e-4)


@pytest.mark.parametrize(
    "later", [lambda t: (t > 500) * 1.0, lambda t: torch.sigmoid((t - 500) / 20)]
)
@pytest.mark.mostly_slow(2)
def test_input_that_comes_long_after_a_rest(later):
    gain = leaf(2.0)
    z = aca.solve(lambda t, z: 1 + gain * later(t) - z, torch.ones(()), STEADY).z
    assert [z.item(), gradients_of(z, [gain])[0].item()] == pytest.approx([3, 1], 1e-4)


def test_with_a_constraint_and_through_odeint():
    c = leaf(2.0)
    func = lambda t, z: torch.stack([1 - z[1], z[1] - c * z[0]])  # noqa: E731
    t = torch.tensor([0, math.inf])
    z = aca.odeint_adjoint(func, torch.ones(2), t, method="rodas5p", options={"mass": [1, 0]})[-1]
    assert [*z.tolist(), gradients_of(z[0], [c])[0].item()] == pytest.approx([0.5, 1, -0.25], 1e-4)


@pytest.mark.parametrize(
    "func",
    [
        lambda t, z: torch.stack([z[1], (1 - z[0] ** 2) * z[1] - z[0]]),
        lambda t, z: torch.stack([1 - z[0], 1e-3 + 0 * z[1]]),
        lambda t, z: 1e-9 + 0 * z,
    ],
    ids=["van der Pol", "accumulator", "slow drift"],
)
def test_model_that_does_not_settle_raises_promptly(func):
    with pytest.raises(aca.SolveError, match="does not settle") as caught:
        aca.solve(func, torch.tensor([2.0, 1]), STEADY, rtol=1e-4)
    assert caught.value.stats.accepted < 1200


def test_sample_that_does_not_settle_is_given_up():
    loss = torch.tensor([1.0, 0.0])
    solution = aca.solve(
        lambda t, z: 1 - loss * z, torch.zeros(2), STEADY, per_sample=True, on_failure="stop"
    )
    assert solution.failed.tolist() == [False, True]
    assert solution.z[0].item() == pytest.approx(1)


@pytest.mark.parametrize("times", [{"t1": math.inf}, {"t_eval": [1, math.inf]}])
def test_other_methods_name_rodas5p(times):
    with pytest.raises(aca.OptionError, match="rodas5p"):
        aca.solve(lambda t, z: -z, torch.ones(()), times)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_slow_drift_beside_a_fast_mode_is_followed(dtype):
    def func(t, z):
        return torch.stack([100 * (1 - z[0]), -1e-3 * z[1] / (1 + z[1].abs())])

    z0, options = torch.tensor([1, 1e3], dtype=dtype), STEADY | {"rtol": 1e-4}
    assert aca.solve(func, z0, options).z.tolist() == pytest.approx([1, 0], abs=1e-4)
    with pytest.raises(aca.SolveError, match="does not settle"):
        aca.solve(lambda t, z: torch.stack([1e3 * (1 - z[0]), 1e-8 * z[0]]), z0, options)


@pytest.mark.parametrize(
    ("slopes", "z0", "mass", "dtype"),
    [
        (lambda x, y, k: [1e-3 * (y - x), 1e12 * (y - k)], [1, 1], [1, 0], torch.float64),
        (lambda x, y, k: [1e-2 * (y - x), 1e4 * (y - k)], [1, 1], [1, 0], torch.float32),
        (lambda x, y, k: [1e-4 * (y / 1e12 - x), 1e12 * k - y], [1, 1e12], None, torch.float64),
        (lambda x, y, k: [y - x, k - y], [1, 1], None, torch.float32),
        (
            lambda x, y, k: [(y - x) / 1e5, (k - y) / 100 - (y - x) / 1e5],
            [1, 1],
            [1e-4, 1e-9],
            torch.float32,
        ),
    ],
)
def test_gradient_settles_from_rest_in_any_units(slopes, z0, mass, dtype):
    k, z0 = torch.ones((), dtype=dtype, requires_grad=True), torch.tensor(z0, dtype=dtype)
    z = aca.solve(lambda t, z: torch.stack(slopes(*z, k)), z0, STEADY, mass=mass, rtol=1e-4).z
    assert gradients_of(z[0], [k])[0].item() == pytest.approx(1, 1e-2)


@pytest.mark.parametrize(
    ("slopes", "z0", "expected"),
    [
        (lambda a, b: [-2 * a * a, a * a], [1.0, 0], [0, 0.5]),
        (lambda a, b: [-a, a * a], [1.0, 0], [0, 0.5]),
        (lambda s, i, r: [-2 * s * i, (2 * s - 1) * i, i], [0.99, 0.01, 0], [0.1998, 0, 0.8002]),
    ],
)
def test_flux_that_dies_out_is_no_drift(slopes, z0, expected):
    z = aca.solve(lambda t, z: torch.stack(slopes(*z)), torch.tensor(z0), STEADY).z
    assert z.tolist() == pytest.approx(expected, abs=1e-4)


def cycle(forth, back, onward, home):
    """The rates of a ⇄ b → c → a, and its steady state."""
    rates = torch.tensor([[-forth, back, home], [forth, -back - onward, 0], [0, onward, -home]])
    shares = torch.tensor([(back + onward) / forth, 1, onward / home])
    return rates, shares / shares.sum()


@pytest.mark.parametrize("as_matrix", [False, True])
@pytest.mark.parametrize(
    "constants", [(2e6, 1e5, 3e-5, 1.5e-6), (1e5, 3e6, 2e-3, 7e-5), (1e4, 1e4, 1e-6, 1e-6)]
)
def test_fast_exchange_in_a_slow_cycle(constants, as_matrix):
    rates, expected = cycle(*constants)
    forth, back, onward, home = constants

    def func(t, z):
        if as_matrix:
            return rates @ z
        a, b, c = z
        binding = forth * a - back * b
        return torch.stack([home * c - binding, binding - onward * b, onward * b - home * c])

    z = aca.solve(
        func, torch.tensor([1.0, 0, 0]), method="rodas5p", t1=math.inf, neval_max=10_000
    ).z
    assert z.tolist() == pytest.approx(expected.tolist(), 1e-4)


@pytest.mark.parametrize(("damping", "rtol"), [(0.1, None), (1.0, 1e-7), (1.0, 1e-8)])
@pytest.mark.mostly_slow(3)
def test_oscillation_dies_out_in_float32_without_chasing_the_rounding(damping, rtol):
    def func(t, z):
        return torch.stack([z[1], -z[0] - damping * z[1]])

    z0 = torch.tensor([1, 0], dtype=torch.float32)
    solution = aca.solve(func, z0, method="rodas5p", t1=math.inf, rtol=rtol, neval_max=10_000)
    assert solution.z.abs().max() < 1e-9


def test_oscillation_about_a_rest_away_from_zero_dies_out_in_float32():
    def func(t, z):
        return torch.stack([z[1], 1 - z[0] - 0.5 * z[1]])

    z = aca.solve(func, torch.zeros(2).float(), method="rodas5p", t1=math.inf, neval_max=3000).z
    assert z.tolist() == pytest.approx([1, 0], abs=1e-6)


def test_slow_cycle_with_an_output_on_the_way():
    rates, expected = cycle(2e6, 1e5, 3e-5, 1.5e-6)
    options = {"method": "rodas5p", "t_eval": torch.tensor([1, math.inf]), "neval_max": 10_000}
    z = aca.solve(lambda t, z: rates @ z, torch.tensor([1.0, 0, 0]), options).z
    assert z[1].tolist() == pytest.approx(expected.tolist(), 1e-4)
