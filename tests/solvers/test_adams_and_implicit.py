"""The Adams methods and the implicit Runge-Kutta methods."""

import math

import pytest
import torch
import torchdiffeq

import aca
from aca.solvers.methods import named_stepper
from aca.solvers.order import order_of
from benchmarks.memory import measure
from tests.helpers import Net, assert_matches_backprop, assert_same, gradients_of, leaf, quick

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:The corrector", "ignore:Functional"),
]

ORDERS = {"implicit_euler": 1, "implicit_midpoint": 2, "trapezoid": 2, "sdirk2": 2, "trbdf2": 2}
ORDERS |= {"radauIIA3": 3, "gl4": 4, "radauIIA5": 5, "gl6": 6}
ADAMS = ["explicit_adams", "implicit_adams", "fixed_adams"]


def pendulum(t, z):
    return torch.stack([z[..., 1], -z[..., 0].sin()], -1)


@pytest.mark.parametrize("method", ORDERS)
def test_order_by_the_conditions_and_by_the_error(method):
    stepper = named_stepper(method.lower())
    assert order_of(stepper.a, stepper.b) == ORDERS[method]
    ends = [
        aca.solve(lambda t, z: t.cos() * z, torch.ones(()), method=method, h=h).z
        for h in (1 / 4, 1 / 8)
    ]
    coarse, fine = (abs(z.item() - math.exp(math.sin(1))) for z in ends)
    assert math.log2(coarse / fine) == pytest.approx(ORDERS[method], abs=0.4)


@pytest.mark.parametrize("method", ADAMS)
@pytest.mark.parametrize(
    "options", [{}, {"max_order": 5, "max_iters": 1}, {"max_order": 3, "interp": "cubic"}]
)
def test_adams_has_torchdiffeqs_results(method, options):
    func, z0, t = Net(), torch.randn(2, 3, requires_grad=True), torch.tensor([0, 0.3, 1])

    def results(odeint):
        z = odeint(func, z0, t, method=method, options=options | {"step_size": 1 / 16})
        return [z, *gradients_of(z.square().sum(), [z0, *func.parameters()])]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        expected = results(torchdiffeq.odeint)
    assert_same(results(aca.odeint), expected, 1e-9)
    assert_same(results(aca.odeint_adjoint), expected, 1e-9)


def test_adams_keeps_its_order_on_an_uneven_grid():
    t = torch.linspace(0, 1, 31) ** 1.5
    z = aca.odeint(
        lambda t, z: -z, torch.ones(()), t, method="implicit_adams", options={"max_order": 5}
    )
    assert_same(z, (-t).exp(), 1e-7)


@pytest.mark.parametrize("method", quick([*ADAMS[:2], *ORDERS], "implicit_adams", "gl4", "trbdf2"))
def test_gradcheck(method):
    def outputs(z0, k, times):
        func = lambda t, z: k * pendulum(t, z) + t  # noqa: E731
        grid = times[-1] * torch.linspace(0, 1, 5 if method in ADAMS else 3) ** 1.2
        return aca.solve(func, z0, method=method, grid=grid, t_eval=times, checkpoints=2).z

    inputs = leaf([1.0, 0.2]), leaf(0.8), leaf([0.2, 0.5])
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(outputs, inputs, fast_mode=True)


@pytest.mark.parametrize("method", ["implicit_adams", "radauIIA3"])
@pytest.mark.parametrize("mode", [{}, {"gradient": "stagewise"}, {"memory_budget": "8MB"}])
def test_modes_match_backprop(method, mode):
    def scenario(solve):
        func, z0 = Net(), torch.randn(3, requires_grad=True)
        z = solve(func, z0, t_eval=[0.3, 1], jump_t=[0.8])
        return z, torch.autograd.grad(z.square().sum(), [z0, *func.parameters()])

    assert_matches_backprop(scenario, {"method": method, "h": 0.2} | mode, 1e-9)


@pytest.mark.parametrize("method", ["implicit_euler", "sdirk2", "trbdf2", "radauIIA5"])
def test_stiff_problem_in_float32(method):
    k = torch.tensor(2.0, dtype=torch.float32, requires_grad=True)
    z = aca.solve(
        lambda t, z: 1e5 * (k - z**3), torch.tensor(1.25).float(), method=method, h=0.25
    ).z
    assert [z.item(), gradients_of(z, [k])[0].item()] == pytest.approx(
        [2 ** (1 / 3), 2 ** (1 / 3) / 6], 1e-3
    )


@pytest.mark.parametrize("periods", quick([5, 1000], 5))
def test_gauss_keeps_the_energy_where_rk4_loses_it(periods):
    def energies(method):
        steps = torch.arange(11 * periods + 1.0)  # a period is 8.35
        z = aca.odeint(pendulum, torch.tensor([2.0, 0]), steps * 0.73, method=method)
        return z[:, 1] ** 2 / 2 - z[:, 0].cos() + math.cos(2)

    gauss, explicit = (energies(method).abs() for method in ("gl4", "rk4"))
    assert gauss.max() < 1.5 * gauss[:22].max()  # no more than in the first two periods
    assert explicit[-1] > 5 * gauss.max()


def test_step_without_a_solution_is_an_error_and_spares_other_samples():
    options, z0 = {"method": "implicit_euler", "h": 1.0}, leaf([0.09, 1.0])
    with pytest.raises(aca.SolveError, match="Newton's method does not solve"):
        aca.solve(lambda t, z: z * z, z0, options)
    solution = aca.solve(lambda t, z: z * z, z0, options, per_sample=True, on_failure="stop")
    assert solution.failed.tolist() == [False, True]
    assert gradients_of(solution.z.sum(), [z0])[0].tolist() == pytest.approx([1.25, 0])


def test_corrector_that_does_not_converge_warns():
    with pytest.warns(UserWarning, match="did not converge"):
        aca.solve(lambda t, z: -9 * z, torch.ones(()), method="implicit_adams", h=0.25)


def test_complex_member_beside_a_real_one():
    z0 = torch.tensor([1 + 1j], requires_grad=True), leaf([1.0])
    z = aca.solve(lambda t, z: (1j * z[0], -z[1]), z0, method="gl4", h=0.25).z
    assert_same(z, (z0[0] * torch.tensor(1j).exp(), z0[1] / math.e), 1e-5)


def test_large_state_is_refused():
    with pytest.raises(aca.OptionError, match=r"'gl6' forms a dense Jacobian.*at most 1365"):
        aca.solve(pendulum, torch.ones(1000, 2), method="gl6", h=0.1)


def test_adams_stores_a_state_and_a_slope_for_each_step():
    def peak(steps):
        z0 = torch.ones(4096, 2, requires_grad=True)
        return measure(
            lambda: aca.solve(pendulum, z0, method="explicit_adams", h=1 / steps).z.sum().backward()
        ).peak

    assert (peak(40) - peak(20)) / 20 == pytest.approx(2 * 8 * 8192, 0.02)
