"""The algebraic variables are solved for, with their gradients, against closed forms."""

import math

import pytest
import torch

import aca
from tests.helpers import assert_same, gradients_of, leaf, quick

pytestmark = pytest.mark.usefixtures("float64")

DAE = {"method": "rodas5p", "mass": [1, 0], "rtol": 1e-6}


def decay(c, power=1):
    """x' = -y, where y = c·x."""

    def func(t, z):
        x, y = z.unbind(-1)
        return torch.stack([-y, y**power - (c * x) ** power], -1)

    return func


@pytest.mark.parametrize("guess", [0.5, 0.1, 0.0, -30.0])
@pytest.mark.parametrize("power", [1, 3])
def test_start_is_only_a_guess(power, guess):
    c, z0 = leaf(0.5), leaf([1.0, guess])
    z = aca.solve(decay(c, power), z0, DAE, t_eval=[0, 0.02, 2]).z
    assert z[0].tolist() == pytest.approx([1, 0.5])
    assert gradients_of(z[1, 1], [c])[0].item() == pytest.approx(0.98015, 1e-4)
    of_c, of_z0 = gradients_of(z[2, 0], [c, z0])
    assert [of_c.item(), *of_z0.tolist()] == pytest.approx([-0.73576, 0.36788, 0], abs=1e-4)


@pytest.mark.parametrize(
    "more",
    [{}, {"checkpoints": 2}, {"gradient": "backprop"}, {"per_sample": True}, {"compile": True}],
)
@pytest.mark.parametrize("by", ["on_jump", "on_event"])
@pytest.mark.mostly_slow(7)
def test_reset_moves_a_differential_variable(by, more, graphs):
    c, dose = leaf(0.5), leaf(2.0)
    reset = {by: lambda t, z, _: z + dose * torch.tensor([1.0, 0])}
    reset |= {"jump_t": [1]} if by == "on_jump" else {"event": lambda t, z: t - 1}
    z0 = torch.tensor([[1.0, 0.1]])
    z = aca.solve(decay(c, 3), z0, DAE | reset | more, t_eval=[1.001, 2]).z[:, 0]
    x = (-c * torch.tensor([1.001, 2])).exp() * (1 + dose * c.exp())
    for found, expected in ((z[0, 1], c * x[0]), (z[1, 0], x[1])):
        assert_same(found, expected, 1e-5)
        assert_same(gradients_of(found, [c, dose]), gradients_of(expected, [c, dose]), 1e-3)


@pytest.mark.parametrize("how", ["jump_t", "switch", "signal", "state"])
@pytest.mark.mostly_slow(2)
def test_nonlinear_constraint_that_jumps(how):
    level = leaf(2.0)
    held = aca.Signal([0, 0.5], torch.stack([torch.ones(()), level]), "hold")

    def func(t, z):
        goal = (
            held(t)
            if how == "signal"
            else torch.where((z[0] if how == "state" else t) < 0.5, 1.0, level)
        )
        return torch.stack([z[1], z[1] ** 3 - goal**3])

    z = aca.solve(func, torch.zeros(2), DAE, jump_t=[0.5] if how == "jump_t" else None).z
    assert z.tolist() == pytest.approx([1.5, 2], 1e-5)
    assert gradients_of(z[0], [level])[0].item() == pytest.approx(0.5, 1e-4)


@pytest.mark.parametrize("t1", quick([0.05, 1], 0.05))
def test_full_and_learned_mass_matches_finite_differences(t1):
    def end(mix, rate):
        row = torch.stack([1 + 0 * mix, mix])
        func = lambda t, z: torch.stack([-rate * z[0], z[1].sinh() - z[0]])  # noqa: E731
        return aca.solve(func, torch.ones(2), DAE, mass=torch.outer(row, row), rtol=1e-9, t1=t1).z

    assert torch.autograd.gradcheck(end, (leaf(0.3), leaf(1.0)), eps=1e-4, atol=1e-4)


def test_second_derivative():
    c = leaf(0.5)
    y = aca.solve(decay(c, 3), torch.ones(2), DAE, t1=0.1).z[1]
    (first,) = torch.autograd.grad(y, c, create_graph=True)
    assert gradients_of(first, [c])[0].item() == pytest.approx(-0.195 * math.exp(-0.05), 1e-3)


@pytest.mark.parametrize("constraint", [lambda x, y: 0 * x, lambda x, y: x - 1])
def test_higher_index_is_named(constraint):
    with pytest.raises(aca.OptionError, match=r"mass.*index 1"):
        aca.solve(lambda t, z: torch.stack([-z[1], constraint(*z)]), torch.ones(2), DAE)


@pytest.mark.parametrize("x0", [-1.0, 1.0], ids=["start", "reset"])
def test_constraint_without_a_root(x0):
    reset = {"jump_t": [0.5], "on_jump": lambda t, z, index: z - 3}
    with pytest.raises(aca.SolveError, match="no state that meets the constraints"):
        aca.solve(
            lambda t, z: torch.stack([0 * z[0], z[1] ** 2 - z[0]]),
            torch.tensor([x0, 2]),
            DAE | reset,
        )


def test_infinite_jacobian_at_the_start():
    b = leaf(1.0)
    z = aca.solve(lambda t, z: 1 - b * z.sqrt(), torch.zeros(()), method="rodas5p", t1=3).z
    assert gradients_of(z, [b])[0].item() == pytest.approx(-1.1182, 0.01)


def test_small_variable_beside_a_large_one():
    k, z0 = (torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in (1.0, [300, 2e-4]))

    def start(sign):
        func = lambda t, z: torch.stack([-z[0], z[1] ** 2 - sign * 1e-8 * k])  # noqa: E731
        return aca.solve(func, z0, DAE, t_eval=[0, 1], rtol=1e-4).z[0, 1]

    y = start(1)
    assert [y.item(), gradients_of(y, [k])[0].item()] == pytest.approx([1e-4, 5e-5], 1e-4)
    with pytest.raises(aca.SolveError, match="finds no state"):
        start(-1)


def test_floating_capacitor_in_farads_and_ohms():
    k, mass = (
        torch.ones((), dtype=torch.float32, requires_grad=True),
        [[1e-9, -1e-9], [-1e-9, 1e-9]],
    )
    func = lambda t, z: torch.stack([k - z[0], -z[1]]) / 10  # noqa: E731
    v = aca.solve(func, torch.zeros(2).float(), DAE, mass=mass, t1=2e-8, rtol=1e-4).z[1]
    assert [v.item(), gradients_of(v, [k])[0].item()] == pytest.approx([0.5 / math.e] * 2, 1e-3)


def test_diode_from_the_supply_voltage():
    def func(t, z):
        return torch.stack([0 * z[0], (z[0] - z[1]) / 1e3 - 1e-14 * (z[1] / 0.02585).expm1()])

    v = aca.solve(func, torch.full((2,), 5.0), DAE).z[1].item()
    assert v == pytest.approx(0.02585 * math.log1p((5 - v) * 1e11))


@pytest.mark.parametrize(
    ("mass", "dtype"),
    [([1, 0], torch.float64), ([1, 0], torch.float32), ([[1, 0], [0.3, 0]], torch.float64)],
)
def test_loss_on_a_sum_that_a_constraint_holds_constant(mass, dtype):
    k = torch.tensor(2.0, dtype=dtype, requires_grad=True)
    share = torch.tensor(mass)[1].sum().item()  # of the first equation, in the second

    def func(t, z):
        a, b = z
        return torch.stack([-k * a, a + b - 1 - share * k * a])

    z0 = torch.tensor([1, 0], dtype=dtype)
    solution = aca.solve(func, z0, method="rodas5p", mass=mass, t_eval=[0.5, 1])
    z = solution.z
    for loss, expected in ((z[0, 0] + z[1].sum(), -0.5 / math.e), (z.sum(), 0)):
        assert gradients_of(loss, [k])[0].item() == pytest.approx(expected, abs=1e-5)
        assert solution.stats.refined == 0  # no substep could make rounding more accurate
