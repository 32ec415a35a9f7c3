"""Tableaux, interpolants and their orders."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import aca
from aca.solvers import order
from aca.solvers.methods import TABLEAUX, named_stepper
from aca.solvers.tableau import stage_matrix
from tests.helpers import ADAPTIVE, ORDERS, TIGHT, assert_same

pytestmark = pytest.mark.usefixtures("float64")


def field(t, z):
    """Nonlinear and time-dependent; from z(0) = 1 the solution is `exact`."""
    return -z * z * (1 + torch.cos(t))


def exact(t):
    return 1 / (1 + t + torch.sin(t))


def test_trees_are_counted_as_in_the_literature():
    assert [len(order.trees(n)) for n in range(1, 9)] == [1, 1, 2, 4, 9, 20, 48, 115]


@pytest.mark.parametrize("name", TABLEAUX)
def test_tableau_meets_the_conditions_of_its_order_and_no_more(name):
    assert TABLEAUX[name].order == ORDERS[name]


@pytest.mark.parametrize("name", ADAPTIVE)
def test_error_estimate_has_the_order_that_the_controller_assumes(name):
    assert named_stepper(name).error_order == ADAPTIVE[name]


@pytest.mark.parametrize("name", TABLEAUX)
@pytest.mark.parametrize("theta", [0.3, 0.8])
def test_interpolant_meets_the_order_conditions(name, theta):
    tableau = named_stepper(name).tableau
    weights = sum(np.array(row) * theta ** (p + 1) for p, row in enumerate(tableau.b_dense))
    # A step to θ is itself a Runge-Kutta step, of size θ·h.
    assert order.order_of(stage_matrix(tableau) / theta, weights / theta) >= ORDERS[name] - 1


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize("between_steps", [False, True])
@pytest.mark.mostly_slow(3)
def test_order_of_convergence(name, between_steps):
    def error(steps):
        grid = torch.linspace(0, 2, steps + 1)
        times = grid[:-1] + 0.37 * (2 / steps) if between_steps else grid
        z = aca.solve(field, torch.tensor(1.0), method=name, grid=grid, t_eval=times).z
        return (z - exact(times)).abs().max()

    coarse, fine = (4, 16) if name == "dopri8" else (128, 256)  # dopri8 soon reaches rounding
    assert round(math.log(error(coarse) / error(fine), fine / coarse)) >= ORDERS[name]


@pytest.mark.parametrize("name", ADAPTIVE)
def test_adaptive_methods_agree_with_scipy(name):
    def oscillator(t, z):
        return torch.stack([z[1], (1 - z[0] ** 2) * z[1] - z[0]])

    expected = solve_ivp(
        lambda t, z: oscillator(t, torch.tensor(z)).numpy(), (0, 1), [2, 0], rtol=1e-11, atol=1e-12
    ).y[:, -1]
    z = aca.solve(oscillator, torch.tensor([2.0, 0.0]), method=name, rtol=1e-6, atol=1e-6).z
    assert_same(z, torch.tensor(expected), 1e-3 if name == "fehlberg2" else 2e-5)


def test_dopri8_is_as_good_between_steps_as_at_the_end():
    times = torch.linspace(0, 1, 101)
    solution = aca.solve(
        lambda t, z: -z, torch.tensor(1.0), method="dopri8", rtol=1e-10, atol=1e-10, t_eval=times
    )
    errors = (solution.z - torch.exp(-times)).abs()
    assert errors.max() < 10 * errors[-1]


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("RK2", "midpoint"),
        ("RK12", "heun_euler"),
        ("adaptive_heun", "heun_euler"),
        ("RK23", "bosh3"),
        ("RK45", "dopri5"),
        ("Dopri5", "dopri5"),
        ("DOP853", "dopri8"),
        ("Sym12Async", "alf"),
        ("fixedstep_sym12async", "alf_fixed"),
    ],
)
def test_aliases(alias, name):
    a, b = (aca.solve(field, torch.tensor(1.0), method=m, h=0.1).z for m in (alias, name))
    assert a == b


@pytest.mark.parametrize("name", ["rk4", "bosh3", "dopri5", "tsit5"])
def test_own_tableau_gets_an_interpolant_that_keeps_up(name):
    known = TABLEAUX[name]
    own = aca.ButcherTableau(stage_matrix(known), np.array(known.b), b_error=known.b_error)
    times = torch.linspace(0, 2, 14)
    options = {"h": 0.01} if known.b_error is None else TIGHT
    z = aca.solve(field, torch.tensor(1.0), options, method=own, t_eval=times).z
    assert_same(z, exact(times), 1e-8)
    assert pickle.loads(pickle.dumps(own)) == own


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": [[0.5]], "b": [1]}, "only explicit"),
        ({"a": [[], [1]], "b": [1]}, "b has 1 entries"),
        ({"a": [[], [1]], "b": [0.5, 0.4]}, "sum to 1"),
        ({"a": [[], [1]], "b": [0.5, 0.5], "c": [0, 0.5]}, "row 1 of a sums"),
        ({"a": [[], [2]], "b": [0.75, 0.25]}, "within its step"),
        ({"a": [[], [1]], "b": [0.5, 0.5], "b_error": [1, 0]}, "sum to 0"),
        ({"a": [[], [math.nan]], "b": [0.5, 0.5]}, "not finite"),
        ({"a": [[]], "b": [1], "b_dense": [[0.5]]}, "b_dense"),
    ],
)
def test_bad_tableau(arguments, message):
    with pytest.raises(ValueError, match=message):
        aca.ButcherTableau(**arguments)
