"""Threads that share a field get right gradients, and leave each other's state alone."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aca
from aca._field import side_effects
from tests.helpers import Decay, Net, assert_same

pytestmark = pytest.mark.usefixtures("float64")

STEPS = {"method": "midpoint", "h": 0.1}


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("mode", [{}, {"gradient": "stagewise"}, {"checkpoints": 2}])
def test_field_that_draws_nothing_leaves_the_generator_to_other_threads(mode):
    func, draws = Net(), []

    def field(t, z):
        draws.append(in_another_thread(lambda: torch.rand(()).item()))
        return func(t, z)

    z0 = torch.randn(3)
    start = torch.get_rng_state()
    aca.solve(field, z0, STEPS | mode).z.sum().backward()
    draws.append(torch.rand(()).item())
    torch.set_rng_state(start)
    assert draws == [torch.rand(()).item() for _ in draws]


def test_callback_that_draws_does_not_stop_refinement():
    z0 = torch.zeros((), requires_grad=True)
    solution = aca.solve(lambda t, z: -2 * z, z0, t1=5, callback=lambda *_: torch.rand(1))
    solution.z.backward()
    assert z0.grad == pytest.approx(4.54e-5, rel=0.01)


def penalty(func, solve, z0):
    (slope,) = torch.autograd.grad(solve(func, z0).square().sum(), z0, create_graph=True)
    return slope.square().sum()


def with_non_leaf(func, solve, z0):
    return solve(lambda t, z: func(t, z) * func.scale, z0).sum()


@pytest.mark.parametrize("loss", [penalty, with_non_leaf])
@pytest.mark.parametrize("layer", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.mostly_slow(7)
def test_eight_threads_share_a_module(loss, layer):
    func, starts = Net(layer(8)), [torch.randn(4, 3, requires_grad=True) for _ in range(24)]
    func.scale = func.layers[-1].bias.exp()
    func.layers[0].weight.register_hook(lambda gradient: 2 * gradient)
    objects = [func.scale, *func.parameters(), *func.buffers()]

    def gradient(solver, z0):
        total = loss(func, lambda f, z: solver(f, z, STEPS), z0)
        return torch.autograd.grad(total, list(func.parameters()), retain_graph=True)

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda z0: gradient(aca.odesolve_adjoint, z0), starts))
    assert list(map(id, objects)) == list(
        map(id, [func.scale, *func.parameters(), *func.buffers()])
    )
    assert_same(found, [gradient(aca.odesolve, z0) for z0 in starts], 1e-9)


def test_hooks_of_a_parameter_fire_in_other_threads_during_a_replay():
    func, seen = Decay(), []
    func.a.register_hook(lambda gradient: 2 * gradient)

    def field(t, z):
        seen.append(in_another_thread(lambda: torch.autograd.grad(func.a * 1, func.a)[0].item()))
        return func(t, z)

    aca.solve(field, torch.ones(()), STEPS).z.backward()
    assert set(seen) == {2}


def test_thread_that_cannot_get_at_the_field_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(side_effects, "_LONGEST_WAIT", 0.01)
    func, replaying = Net(nn.BatchNorm1d(8)), threading.Event()

    def field(t, z):
        if replaying.is_set():
            in_another_thread(lambda: aca.solve(func, torch.randn(4, 3), STEPS))
        return func(t, z)

    z = aca.solve(field, torch.randn(4, 3), STEPS).z
    replaying.set()
    with pytest.raises(aca.ReplayError, match="its own copy"):
        z.sum().backward()
    aca.solve(func, torch.randn(4, 3), STEPS).z.sum().backward()


def in_threads(count, function):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            return [job.result() for job in [pool.submit(function) for _ in range(count)]]
    finally:
        sys.setswitchinterval(interval)


def test_checks_of_independence_leave_a_shared_module_alone():
    layer = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval())
    layer[0].bias.requires_grad_(False)
    before = list(map(id, layer.state_dict(keep_vars=True).values()))

    def field(t, z):
        assert list(map(id, layer.state_dict(keep_vars=True).values())) == before
        return layer(z)

    def train():
        for _ in range(10):
            z = aca.solve(field, torch.ones(4, 3), STEPS, h=0.5, per_sample=True).z
            torch.autograd.grad(z.sum(), layer[0].weight)

    in_threads(2, train)
    assert type(layer[0].bias) is nn.Parameter


def test_threads_differentiate_with_respect_to_one_captured_non_leaf():
    rate = torch.tensor(0.5, requires_grad=True).exp()

    def differentiate(**options):
        z = aca.solve(lambda t, z: -rate * z, torch.ones(()), STEPS | options).z
        return torch.autograd.grad(z, rate)[0]

    found = in_threads(4, lambda: [differentiate() for _ in range(10)])
    assert_same(found, [[differentiate(gradient="backprop")] * 10] * 4)
