"""Gradients against closed forms, finite differences, torchdiffeq and backpropagation."""

import math

import pytest
import torch
import torchdiffeq
from torch import nn

import aca
from tests.helpers import (
    INV_E,
    ORDERS,
    TIGHT,
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    every_mode,
    every_precise_mode,
    gradients,
    leaf,
    quick,
    rounding_on,
    steps_for,
    unrefined,
)

pytestmark = pytest.mark.usefixtures("float64")


def test_gradient_is_that_of_the_steps_taken():
    func = Decay(-3.0)
    aca.odesolve_adjoint(func, torch.tensor(1.0), method="euler", h=0.25).backward()
    assert func.a.grad == pytest.approx(0.015625, abs=1e-15)


def test_problem_that_cannot_be_integrated_backwards():
    a = leaf(1.0)
    aca.odesolve_adjoint(lambda t, z: -a * z**3, torch.tensor(10.0), TIGHT, t1=10).backward()
    assert a.grad == pytest.approx(-0.111720, abs=1e-6)


@every_precise_mode
def test_end_times(mode):
    t0, t1 = leaf(0.0), leaf([1.0])
    aca.solve(lambda t, z: -(1 + t) * z, torch.tensor(1.0), mode, t0=t0, t1=t1).z.backward()
    assert (t0.grad.item(), t1.grad.item()) == pytest.approx((0.223130, -0.446260), abs=1e-5)


def test_fixed_grid_moves_with_t0():
    t0 = leaf(0.0)
    z = aca.odesolve_adjoint(
        lambda t, z: -(1 + t) * z, torch.tensor(1.0), method="euler", h=0.3, t0=t0
    )
    z.backward()
    assert t0.grad == pytest.approx(0.1304, abs=1e-4)


def test_times_of_an_empty_span():
    t0, t1 = leaf(0.5), leaf(0.5)
    aca.odesolve_adjoint(Decay(), torch.tensor(2.0), t0=t0, t1=t1).backward()
    assert (t0.grad, t1.grad) == (2, -2)


@every_precise_mode
@pytest.mark.mostly_slow(3)
def test_time_of_a_jump(mode):
    jump = leaf(0.401)
    z = aca.solve(
        lambda t, z: torch.where(t < jump, -z, -2 * z), torch.tensor(1.0), mode, jump_t=jump
    ).z
    z.backward()
    assert jump.grad == pytest.approx(math.exp(0.401 - 2), abs=1e-5)


def test_outputs_cost_at_most_one_more_evaluation_per_step():
    net = Net().layers
    solution = aca.solve(lambda t, z: net(z), torch.ones(3), t_eval=torch.linspace(0, 3, 51))
    solution.z.sum().backward()
    stats = solution.stats
    assert 0 < stats.nfe_backward <= stats.nfe_forward + stats.accepted


def test_backward_pass_evaluates_no_stage_that_no_output_needs():
    solution = aca.solve(Decay(), torch.tensor(1.0), TIGHT, t_eval=[0, 1])
    solution.z.sum().backward()
    assert solution.stats.nfe_backward == 6 * solution.stats.accepted


@pytest.mark.parametrize("wrap", [lambda z: [z], lambda z: {0: z}])
def test_parameters_get_gradients_when_the_state_needs_none(wrap):
    func = Decay()
    aca.odesolve_adjoint(lambda t, z: wrap(func(t, z[0])), wrap(torch.tensor(1.0)), TIGHT)[
        0
    ].backward()
    assert func.a.grad == pytest.approx(INV_E)


@every_precise_mode
def test_frozen_and_unused_parameters(mode):
    func = Decay()
    func.frozen, func.unused = (
        nn.Parameter(torch.tensor(1.0), False),
        nn.Parameter(torch.tensor(1.0)),
    )
    aca.solve(lambda t, z: func(t, z) * func.frozen, torch.tensor(1.0), mode).z.backward()
    assert func.a.grad == pytest.approx(INV_E, abs=1e-5)
    assert gradients([func.frozen, func.unused]) == [None, None]


@every_mode
def test_second_backward(mode):
    func = Net(nn.Dropout(0.2), nn.BatchNorm1d(8))
    loss = aca.solve(func, torch.randn(4, 3), mode).z.square().sum()
    loss.backward(retain_graph=True)
    once = [2 * grad for grad in gradients(func.parameters())]
    loss.backward()
    assert_same(gradients(func.parameters()), once)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@every_mode
@pytest.mark.parametrize("t_eval", [None, [0.5, 1]])
def test_result_changed_in_place(mode, t_eval):
    func, z0 = Net(), torch.randn(4, 3)
    in_place, out_of_place = (
        torch.autograd.grad(
            relu(aca.solve(func, z0, mode, t_eval=t_eval).z).sum(), func.parameters()
        )
        for relu in (torch.relu_, torch.relu)
    )
    assert_same(in_place, out_of_place)


def test_complex_state():
    a, seen = leaf(1.0), set()

    def field(t, z):
        seen.add(t.dtype)
        return 1j * a * z

    aca.odesolve_adjoint(field, torch.tensor(1 + 0j), TIGHT).real.backward()
    assert a.grad == pytest.approx(-0.841471, abs=1e-6)
    assert seen == {torch.float64}


@pytest.mark.parametrize(
    "options",
    [{"method": "rk4", "h": 0.3}, {"method": "heun3", "h": 0.3, "gradient": "stagewise"},
     {"method": "euler", "h": 0.13, "checkpoints": 2},
     {"method": "alf_fixed", "h": 0.3, "gradient": "reversible"}],
)  # fmt: skip
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.mostly_slow(3)
def test_finite_differences(options, check):
    def solve(z0, w, t0, t1, times, h):
        field = lambda t, z, w: torch.tanh(z @ w) * torch.cos(t)  # noqa: E731
        ends = aca.solve(field, z0, options, t0=t0, t1=t1, h=h, args=(w,)).z
        return ends, aca.solve(field, z0, options, t0=t0, t_eval=times, args=(w,)).z

    inputs = [torch.randn(2), torch.randn(2, 2), 0.1, 0.92, [0.33, 0.77], options["h"]]
    inputs = [torch.as_tensor(x).requires_grad_() for x in inputs]
    assert check(solve, inputs, rtol=1e-7, atol=1e-8, fast_mode=True)


def test_finite_differences_for_adaptive_steps_and_grids():
    def solve(z0, a, t0, t1, grid):
        field = lambda t, z: a * torch.sin(z + t)  # noqa: E731
        adaptive = aca.solve(field, z0, rtol=1e-12, atol=1e-13, t0=t0, t1=t1, method="dopri8").z
        return adaptive, aca.solve(field, z0, grid=grid, t_eval=[0.4]).z

    inputs = [leaf(x) for x in (0.3, 1.2, 0.9, 0.1, [0, 0.3, 0.5, 1])]
    assert torch.autograd.gradcheck(solve, inputs, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("more", [{}, {"gradient": "stagewise"}, {"checkpoints": 2}])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow_on_stand_in(unless={"method": ["rk4", "dopri5", "alf"]})
@pytest.mark.mostly_slow(3)
def test_equals_backprop_on_the_same_steps(method, more, sign, device):
    func, z0 = Net().to(device), torch.randn(4, 3, device=device, requires_grad=True)
    times = (sign * torch.tensor([0, 0.2, 0.21, 0.9, 1])).requires_grad_()
    inputs = [z0, times, *func.parameters()]
    ours = aca.solve(func, z0, steps_for(method) | more | unrefined(method), t1=sign, t_eval=times)
    plain = aca.odesolve(func, z0, method=method, grid=ours.stats.step_times, t_eval=times)
    actual, expected = (torch.autograd.grad(z.sin().sum(), inputs) for z in (ours.z, plain))
    assert_same(actual, expected, rounding_on(device, 1e-12))


@every_mode
def test_nested_complex_state_with_outputs_jumps_and_times(mode):
    def scenario(solve):
        net, w, t0 = Net(), leaf(0.5 + 1j), leaf(0.1)
        z0 = {"x": torch.randn(2, 3, requires_grad=True), "c": (leaf([1j, 2.0]), torch.ones(1))}

        def field(t, z):
            return {"x": net(t, z["x"]) + z["c"][0].abs().mean(), "c": (w * z["c"][0], t[None])}

        z = solve(field, z0, t0=t0, t1=1, t_eval=[0.1, 0.45, 0.7], jump_t=[0.5, 0.6])
        z["x"].square().sum().backward()
        return z, gradients([z0["x"], z0["c"][0], w, t0, *net.parameters()])

    assert_matches_backprop(scenario, mode)


def torchdiffeq_gradients(solve, **options):
    torch.manual_seed(0)
    func, z0 = Net(), torch.randn(4, 3, requires_grad=True)
    z = solve(func, z0, **options)
    return z, torch.autograd.grad(z.square().sum(), [z0, *func.parameters()])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("euler", "euler"),
        ("midpoint", "midpoint"),
        ("heun2", "heun2"),
        ("heun3", "heun3"),
        ("rk38", "rk4"),
    ],
)
def test_equals_torchdiffeq_on_a_fixed_grid(ours, theirs):
    grid = torch.linspace(0, 1, 9) ** 2
    assert_same(
        torchdiffeq_gradients(aca.odesolve_adjoint, method=ours, grid=grid, t_eval=grid),
        torchdiffeq_gradients(torchdiffeq.odeint, method=theirs, t=grid),
        1e-10,
    )


@pytest.mark.parametrize(
    "method", ["heun_euler", "fehlberg2", "bosh3", "dopri5", "tsit5", "dopri8"]
)
@pytest.mark.parametrize("theirs", [torchdiffeq.odeint, torchdiffeq.odeint_adjoint])
@pytest.mark.mostly_slow(5)
def test_agrees_with_torchdiffeq_to_the_tolerance(method, theirs):
    times = torch.tensor([0, 0.4, 1])
    tolerance = 1e-6 if method == "heun_euler" else 1e-8
    assert_same(
        torchdiffeq_gradients(
            aca.odesolve_adjoint, method=method, rtol=tolerance, atol=tolerance, t_eval=times
        ),
        torchdiffeq_gradients(theirs, t=times, rtol=1e-9, atol=1e-9),
        1e-4,
    )


def test_vectorized_jacobian():
    func, z0 = Net(), torch.randn(3)
    actual, expected = (
        torch.autograd.functional.jacobian(lambda z, f=f: f(func, z), z0, vectorize=True)
        for f in (aca.odesolve_adjoint, aca.odesolve)
    )
    assert_same(actual, expected)


@pytest.mark.parametrize(("h", "depth"), quick([(2e-3, 30), (1e-4, 0)], (2e-3, 30)))
def test_long_graph_is_freed_without_overflowing_the_stack(h, depth):
    z0 = leaf(1.0)

    def func(t, z):
        for _ in range(depth):
            z = -z
        return -z * z

    z = aca.solve(func, z0, method="rk4", h=h).z
    assert torch.autograd.grad(z, z0, create_graph=True)[0].item() == pytest.approx(0.25)
