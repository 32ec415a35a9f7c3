"""Any field gets backprop's gradient in every mode, whatever it uses and whatever it changes."""

import contextvars
import math

import pytest
import torch
from torch import nn

import aca
from aca._field.reach import Place
from tests import simdevice
from tests.helpers import (
    INV_E,
    MODES,
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    by_backprop,
    every_mode,
    every_precise_mode,
    leaf,
    quick,
    rounding_on,
)
from tests.scenarios import SCENARIOS

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]

JUMPING = ("branch_on_time", "cache_per_interval", "many_knots")
"""Loose steps do not resolve these gradients, so they would be refined."""


@pytest.mark.parametrize(
    ("gradient_rtol", "peer"),
    [(1e9, "backprop"), pytest.param(1e-3, "aca", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.mostly_slow(5)
def test_odesolve_takes_every_field(name, gradient_rtol, peer):
    """It keeps backpropagation's gradient, or else refines as the adjoint does."""

    def observe(**options):
        def solve(func, z0, **more):
            return aca.odesolve(func, z0, {"rtol": 1e-2, "atol": 1e-2} | options | more)

        torch.manual_seed(1)
        return SCENARIOS[name](solve), torch.get_rng_state()

    if "cache" in name or name in (
        "many_knots",
        "non_leaf_in_large_container",
        "hooked_spectral_norm",
    ):
        gradient_rtol, peer = 1e9, "backprop"  # these are checked in other ways
    expected = observe(gradient=peer, gradient_rtol=gradient_rtol if peer == "aca" else None)
    assert_same(observe(gradient_rtol=gradient_rtol), expected, 1e-9)


@every_mode
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.mostly_slow(9)
def test_matches_backprop(name, mode):
    if name in JUMPING and "rtol" in mode:
        mode = mode | {"gradient_rtol": 1e9}
    assert_matches_backprop(SCENARIOS[name], mode, 1e-9)


@every_precise_mode
class TestClosedForms:
    def test_plain_tensor(self, mode):
        func, c = Decay(), leaf(1.0)
        aca.solve(lambda t, z: c * func(t, z), torch.tensor(1.0), mode).z.backward()
        assert c.grad == pytest.approx(-INV_E, abs=1e-5)

    def test_reassigned_attribute(self, mode):
        func = Decay(1.0)
        func.r, z = 1, torch.tensor(1.0)
        for func.r in (1, 2):
            z = aca.solve(lambda t, z: -func(t, z) * func.r, z, mode).z
        z.backward()
        assert func.a.grad == pytest.approx(-0.149361, abs=1e-5)
        assert func.r == 2

    def test_functional_call(self, mode):
        block, a = aca.ODEBlock(Decay(), mode), leaf(-2.0)
        torch.func.functional_call(block, {"func.a": a}, torch.tensor(1.0)).backward()
        assert a.grad == pytest.approx(0.135335, abs=1e-5)
        assert block.func.a.grad is None

    def test_hook(self, mode):
        func, calls = Decay(), []
        func.a.register_hook(lambda gradient: calls.append(1) or 2 * gradient)
        aca.solve(func, torch.tensor(1.0), mode).z.backward()
        assert (len(calls), func.a.grad.item()) == pytest.approx((1, 0.735759), abs=1e-5)

    def test_penalty(self, mode):
        func, z0 = Decay(), leaf(1.0)
        z = aca.solve(func, z0, mode).z
        (z + torch.autograd.grad(z, z0, create_graph=True)[0] ** 2).backward()
        assert func.a.grad == pytest.approx(0.638550, abs=1e-5)

    def test_gradient_field(self, mode):
        @torch.enable_grad()
        def field(t, z):
            return -torch.autograd.grad(z * z / 2, z, create_graph=True)[0]

        z0 = leaf(1.0)
        z = aca.solve(field, z0, mode).z
        z.backward()
        assert (z.item(), z0.grad.item()) == pytest.approx((INV_E, INV_E), abs=1e-5)


@every_mode
def test_counters_and_logs_go_on(mode):
    func, times = Net(), []
    func.nfe = 0

    def field(t, z):
        func.nfe += 1
        times.append(float(t))
        return func(t, z)

    solution = aca.solve(field, torch.randn(3), mode)
    assert func.nfe == solution.stats.nfe_forward
    func.nfe = 0
    solution.z.sum().backward()
    assert func.nfe == solution.stats.nfe_backward > 0
    assert len(times) == solution.stats.nfe_forward + func.nfe


@pytest.mark.parametrize("more", [{}, {"gradient": "stagewise"}, {"checkpoints": 1}])
def test_batch_norm_counts_forward_evaluations_only(more):
    norm = nn.BatchNorm1d(8)
    z = aca.solve(Net(norm), torch.randn(4, 3), more, method="rk4", h=0.25).z
    assert norm.num_batches_tracked == 16
    z.sum().backward()
    assert norm.num_batches_tracked == 16


@pytest.mark.parametrize("count", quick([20, 500], 20))
def test_adam_steps_stay_with_backprop(count):
    def trained(solve):
        layers = nn.Sequential(
            nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.Tanh()
        )
        optimizer = torch.optim.Adam(layers.parameters())
        for _ in range(count):
            optimizer.zero_grad()
            solve(lambda t, z: layers(z), torch.randn(3, 2, 4, 4)).square().mean().backward()
            optimizer.step()
        return layers.state_dict()

    assert_matches_backprop(trained, {"method": "midpoint", "h": 0.5}, 1e-8)


@every_mode
@pytest.mark.parametrize("forward_is_cast", [True, False])
def test_autocast_is_as_in_the_forward_pass(mode, forward_is_cast, device):
    simdevice.skip_for(device, "autocast")
    func, z0, seen = Net().float().to(device), torch.randn(4, 3).float().to(device), set()
    func.layers[0].register_forward_hook(lambda module, args, out: seen.add(out.dtype))

    def gradient(options):
        with torch.autocast(device.type, torch.bfloat16, enabled=forward_is_cast):
            z = aca.solve(func, z0, options, t_eval=[0.5, 1]).z
        assert z.dtype == torch.float32
        with torch.autocast(device.type, torch.bfloat16, enabled=not forward_is_cast):
            return torch.autograd.grad(z.sum(), func.layers[0].weight)[0]

    actual, expected = gradient(mode), gradient(by_backprop(mode))
    assert seen == {torch.bfloat16 if forward_is_cast else torch.float32}
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_weights_used_after_a_solve_under_autocast_keep_their_gradient():
    func = Net().float()
    with torch.autocast("cpu", torch.bfloat16):
        aca.solve(func, torch.randn(4, 3).float())
        loss = func.layers[0](torch.ones(3).float()).sum()
    loss.backward()
    assert_same(func.layers[0].weight.grad, torch.ones(8, 3).float())


def test_third_derivative():
    a = leaf(-1.0)
    value = aca.solve(lambda t, z: a * z, torch.tensor(1.0), rtol=1e-10, atol=1e-10, t1=2).z
    for _ in range(3):
        (value,) = torch.autograd.grad(value, a, create_graph=True)
    assert value.item() == pytest.approx(8 * math.exp(-2))


@pytest.mark.parametrize("name", ["dropout", "batch_norm", "flow"])
def test_on_the_device(name, device):
    with device:
        assert_matches_backprop(
            SCENARIOS[name], MODES["checkpoints-adaptive"], rounding_on(device, 1e-9)
        )


@pytest.mark.parametrize("mode", [{}, {"gradient": "stagewise"}, {"checkpoints": 1}])
@pytest.mark.parametrize(
    "steps", [{"grid": [0, 0.5, 1]}, {"rtol": 0.1, "atol": 0.1, "max_step": 0.5}]
)
@pytest.mark.parametrize("method", ["dopri8", "dopri5"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_callback_that_draws_before_the_stages_of_an_output(mode, steps, method, create_graph):
    def scenario(solve):
        func = Net(nn.Dropout(0.1))
        z = solve(
            func,
            torch.randn(4, 3),
            t_eval=[0.3, 0.9],
            callback=lambda t, h, z, _: func(torch.tensor(t), z),
        )
        return torch.autograd.grad(
            z.square().sum(), list(func.parameters()), create_graph=create_graph
        )

    assert_matches_backprop(scenario, mode | steps | {"method": method, "t1": 1}, 1e-9)


def test_no_registered_module_is_out_of_reach():
    def scenario(solve):
        experts = nn.ModuleList(Net(nn.BatchNorm1d(8)) for _ in range(220))  # 1,321 modules
        z = solve(
            lambda t, z: experts[-1](t, z) if t > 0.4 else experts[-2](t, z), torch.randn(4, 3)
        )
        return torch.autograd.grad(z.sum(), list(experts[-2:].parameters())), experts[
            -2:
        ].state_dict()

    assert_matches_backprop(scenario, {"method": "euler", "h": 0.25})


def test_dict_that_logs_every_call_costs_the_same_for_each_step(monkeypatch):
    writes, write = [], Place.write
    monkeypatch.setattr(Place, "write", lambda *args: writes.append(1) or write(*args))

    def count(steps):
        func, log = Decay(), {}
        field = lambda t, z: log.__setitem__(float(t), z.detach()) or func(t, z)  # noqa: E731
        writes.clear()
        aca.solve(field, torch.ones(2), method="euler", h=1 / steps).z.sum().backward()
        assert len(log) == steps
        return len(writes)

    assert count(400) < 11 * count(40)


def test_states_that_a_callback_collects_are_detached():
    seen = []
    aca.solve(Decay(), leaf(1.0), callback=lambda t, h, z, accepted: seen.append(z))
    assert seen
    assert not any(z.requires_grad for z in seen)


def test_field_sees_the_context_variables_of_the_forward_pass():
    rate, func = contextvars.ContextVar("rate"), Decay()
    token = rate.set(2.0)
    z = aca.solve(lambda t, z: rate.get() * func(t, z), torch.tensor(1.0), rtol=1e-8).z
    rate.reset(token)
    z.backward()
    assert func.a.grad == pytest.approx(2 * math.exp(-2), abs=1e-5)


@pytest.mark.parametrize("name", ["values", "keys", "get", "items"])
def test_dict_whose_keys_hide_its_methods(name):
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    rate = torch.tensor(1.0, requires_grad=True)
    z = aca.solve(
        lambda t, z, c: -z * c[name], torch.ones(()), args=(Attributes(**{name: rate}),)
    ).z
    z.backward()
    assert rate.grad.item() == pytest.approx(-INV_E, 1e-4)
