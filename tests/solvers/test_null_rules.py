"""The estimate against the true error of a pullback, on equations with a closed form."""

import numpy as np
import pytest
import torch

import aca
from aca.solvers.methods import named_stepper
from aca.solvers.tableau import stage_matrix


def linear_pullback(method, rate):
    """The estimated and the true error of one step of length 1, for z' = rate·z."""
    stepper = named_stepper(method)
    used = slice(stepper.stage_count)
    a, b = stage_matrix(stepper.tableau)[used, used], np.array(stepper.tableau.b[used])
    stages = np.linalg.solve(np.eye(len(b)) - rate * a.T, rate * b)
    estimate = sum(stepper.null_rules.errors(abs(stepper.null_rules.weights @ stages)[:, None]))
    return estimate.item(), abs(1 + stages.sum() - np.exp(rate))


@pytest.mark.parametrize("method", ["dopri5", "tsit5", "dopri8", "bosh3", "heun_euler"])
@pytest.mark.parametrize("direction", [-1, 1j, (1j - 1) / 2**0.5])
def test_estimate_is_large_where_the_error_is_and_small_where_it_is_not(method, direction):
    for length in np.geomspace(0.01, 30, 60):
        estimate, error = linear_pullback(method, length * direction)
        assert estimate > min(error, 1) / 30 or error < 1e-5
        assert estimate < 1e-2 or error > 1e-6


@pytest.mark.usefixtures("float64")
def test_tableau_of_the_user_is_controlled():
    kutta = aca.ButcherTableau(
        [[], [0.5], [-1, 2]], [1 / 6, 2 / 3, 1 / 6], b_error=[1 / 6, -1 / 3, 1 / 6]
    )
    z0 = torch.zeros((), requires_grad=True)
    solution = aca.solve(lambda t, z: -2 * z, z0, t1=5, method=kutta)
    solution.z.backward()
    assert z0.grad.item() == pytest.approx(np.exp(-10), rel=0.01)
    assert solution.stats.refined
