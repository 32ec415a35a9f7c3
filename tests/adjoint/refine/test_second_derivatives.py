"""A second derivative is the ODE's own, also where the first one vanishes, or else it raises."""

import math

import pytest
import torch
from torch import nn
from torch.func import grad, hessian, jacfwd

import aca

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Under torch.func"),
]

WAYS = {
    "create_graph": lambda f: lambda x: torch.autograd.functional.hessian(f, x),
    "grad of grad": lambda f: grad(grad(f)),
    "hessian": hessian,
    "forward twice": lambda f: jacfwd(jacfwd(f)),
}
# Nested forward mode takes torch some milliseconds for each operation.
SLOW = ("hessian", "forward twice")
every_way = pytest.mark.parametrize(
    "way", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in WAYS]
)


def second(way, function, at):
    return WAYS[way](function)(torch.tensor(at)).item()


@every_way
@pytest.mark.parametrize("centre", [0.0, 1.0])
def test_forcing_whose_first_derivative_vanishes(way, centre):
    def end(k):
        return aca.solve(
            lambda t, z: (k - centre) ** 2 * (50 * t).cos() - z, torch.ones(()), t1=0.5
        ).z

    expected = 2 * (math.cos(25) + 50 * math.sin(25) - math.exp(-0.5)) / 2501
    assert second(way, end, centre) == pytest.approx(expected, rel=1e-2)


@every_way
@pytest.mark.mostly_slow(2)
def test_pendulum_at_rest_with_a_squared_torque(way):
    def end(k):
        def func(t, z):
            return torch.stack([z[1], k * k - 4 * z[0].sin() - 0.5 * z[1]])

        return aca.solve(func, torch.zeros(2), t1=10).z[0]

    assert second(way, end, 0.0) == pytest.approx(0.4733, rel=1e-2)


KINKS = {
    "minimum": lambda t, z, p: -torch.minimum(p * z, torch.ones(())),
    "abs": lambda t, z, p: -p - (z - 1).abs(),
    "a learned time": lambda t, z, p: torch.relu(t - p) + 0 * z,
}


@every_way
@pytest.mark.parametrize("kink", KINKS)
@pytest.mark.mostly_slow(4)
def test_kink_that_moves_raises(way, kink):
    def end(p):
        return aca.solve(KINKS[kink], torch.tensor(2.0), t1=2, args=(p,)).z

    with pytest.raises(aca.OptionError, match="has a kink near t="):
        second(way, end, 1.25)


@pytest.mark.parametrize(
    "options", [{"per_sample": True}, {"method": "rodas5p"}, {"compile": "native"}]
)
@pytest.mark.mostly_slow(3)
def test_kink_raises_with_other_options(options):
    def end(p):
        func = KINKS["minimum"]
        return aca.solve(func, torch.tensor([2.0]), options, t1=2, args=(p,)).z.sum()

    with pytest.raises(aca.OptionError, match="has a kink near t="):
        second("create_graph", end, 1.25)


SOLVERS = {
    "solve": lambda func, z0: aca.solve(func, z0, t1=2).z,
    "odeint": lambda func, z0: aca.odeint(func, z0, torch.tensor([0, 2.0]))[-1],
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_kink_raises_only_when_the_second_derivative_is_taken(solver):
    def end(p):
        return SOLVERS[solver](lambda t, z: KINKS["minimum"](t, z, p), torch.tensor(2.0))

    p = torch.tensor(1.25, requires_grad=True)
    (first,) = torch.autograd.grad(end(p), p, create_graph=True)
    _, tangent = torch.autograd.functional.jvp(end, p, torch.ones(()))
    expected = -math.exp(-1) / 1.25**2  # z(2) = exp(-1) / p
    assert [first.item(), tangent.item()] == pytest.approx([expected] * 2, rel=1e-2)
    with pytest.raises(aca.OptionError, match="has a kink near t="):
        first.backward()


@every_way
def test_kink_at_a_fixed_time_loses_no_term(way):
    def end(p):
        return aca.solve(lambda t, z: -p * (t - 0.7).abs() * z, torch.ones(())).z

    assert second(way, end, 1.0) == pytest.approx(0.29**2 * math.exp(-0.29), rel=1e-2)


def test_penalty_on_a_relu_network_needs_a_loose_tolerance():
    net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))
    z0 = torch.randn(8, 2, requires_grad=True)

    def penalty(**options):
        z = aca.solve(lambda t, z: 3 * net(z), z0, **options).z
        return torch.autograd.grad(z.sum(), z0, create_graph=True)[0].square().sum()

    with pytest.raises(aca.OptionError, match="has a kink"):
        penalty().backward()
    for options in ({"rtol": 1e-3}, {"rtol": 1e-4, "switches": False}):
        assert torch.autograd.grad(penalty(**options), net[0].weight)[0].abs().sum() > 0
