"""What cannot be replayed is an error, and what can be raises no false alarm."""

import copy
import os
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import aca
from aca._field.reach import Captured
from aca.solvers.transfer import has_float64
from tests.helpers import INV_E, Decay, Net, assert_same, every_mode, gradients, leaf

pytestmark = pytest.mark.usefixtures("float64")


@every_mode
@pytest.mark.parametrize("fused", [False, True])
def test_optimizer_step_between_the_passes(mode, fused, device):
    func = Net().to(device)
    for parameter in func.parameters():
        parameter.grad = torch.ones_like(parameter)
    z = aca.solve(func, torch.randn(4, 3, device=device), mode).z
    # A fused step is seen only by its effect, which must exceed the rounding of float32.
    torch.optim.Adam(func.parameters(), lr=0.01, fused=fused).step()
    with pytest.raises(aca.ReplayError, match=r"optimizer\.step|changed after the forward pass"):
        z.sum().backward()


@every_mode
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
@pytest.mark.parametrize("create_graph", [False, True])
def test_random_numbers_that_are_not_torchs(mode, draw, create_graph):
    func = Decay()
    z = aca.solve(lambda t, z: func(t, z) * (1 + 0.01 * draw()), torch.tensor(1.0), mode).z
    with pytest.raises(aca.ReplayError, match=r"[Ss]tep \d+.*t=.*gradient="):
        torch.autograd.grad(z, func.a, create_graph=create_graph)


def test_start_changed_in_place():
    z0 = torch.ones(3)
    z = aca.odesolve_adjoint(Decay(), z0)
    z0 += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


def test_large_constant_changed_in_place():
    func, table = Decay(), torch.ones(100_000)
    z = aca.odesolve_adjoint(lambda t, z: func(t, z) + table[0], torch.tensor(2.0))
    table += 1
    with pytest.raises(aca.ReplayError, match="changed after"):
        z.backward()


def test_state_beyond_reach(monkeypatch):
    func = Decay()
    monkeypatch.setenv("RATE", "1")
    z = aca.odesolve_adjoint(lambda t, z: func(t, z) * float(os.environ["RATE"]), torch.tensor(1.0))
    monkeypatch.setenv("RATE", "2")
    with pytest.raises(aca.ReplayError):
        z.backward()


@every_mode
@pytest.mark.mostly_slow(5)
def test_tensor_that_is_both_beyond_reach_and_used_late(mode):
    weights = [leaf(1.0) for _ in range(5000)]
    z = aca.solve(lambda t, z: -z * weights[int(t > 0.5)], torch.tensor(1.0), mode).z
    if "memory_budget" in mode:  # the graphs that are kept show it
        z.backward()
        assert weights[1].grad.item() == pytest.approx(-z.item() / 2, 0.02)
        return
    with pytest.raises(aca.ReplayError, match="Pass it in args"):
        z.backward()


def test_such_a_tensor_is_found_when_nothing_else_needs_a_gradient():
    weights = [leaf(1.0) for _ in range(5000)]
    field = lambda t, z: -z * weights[-1] if t > 0.5 else -z  # noqa: E731
    aca.odesolve_adjoint(field, torch.tensor(1.0), jump_t=[0.5], rtol=1e-8).backward()
    assert weights[-1].grad == pytest.approx(-0.5 / np.e, abs=1e-5)


@pytest.mark.parametrize("in_place", [False, True])
def test_differentiable_memory_of_earlier_calls(in_place):
    func = Decay()
    func.memory = torch.zeros(())

    def field(t, z):
        func.memory = func.memory.add_(z) if in_place else func.memory + z
        return func(t, z) + 0.01 * func.memory

    with pytest.raises(aca.ReplayError, match="earlier calls"):
        aca.solve(field, leaf(1.0), method="euler", h=0.1).z.backward()


def test_leaf_that_is_out_of_reach_and_behind_the_start_counts_once():
    weights = [leaf(1.0) for _ in range(5000)]
    z = aca.odesolve_adjoint(lambda t, z: -z * weights[0], (3 * weights[0]).exp())
    (first,) = torch.autograd.grad(z, weights[0], create_graph=True)
    found = [first.item(), torch.autograd.grad(first, weights[0])[0].item()]
    assert found == pytest.approx([2 * np.exp(2), 4 * np.exp(2)], rel=1e-4)


def test_autograd_in_the_field_without_enable_grad():
    def field(t, z):
        return -torch.autograd.grad(z.requires_grad_() ** 2 / 2, z, create_graph=True)[0]

    with pytest.raises(RuntimeError, match="enable_grad"):
        aca.solve(field, leaf(1.0))


STORES = {
    "sum": lambda func, z, slope: setattr(func, "kept", func.kept + slope),
    "sum in place": lambda func, z, slope: func.kept.add_(slope),
    "last": lambda func, z, slope: setattr(func, "kept", slope),
    "input": lambda func, z, slope: setattr(func, "kept", z),
    "log": lambda func, z, slope: func.log.append(slope),
}


@pytest.mark.parametrize("store", STORES)
def test_value_that_the_field_leaves_behind_refuses_to_be_differentiated(store):
    func = Decay()
    func.kept, func.log = torch.zeros(()), []

    def field(t, z):
        STORES[store](func, z, func(t, z))
        return func(t, z)

    def solve():
        return aca.solve(field, leaf(1.0), method="euler", h=0.25).z

    (solve() + solve()).backward()  # harmless while no loss uses it
    assert func.a.grad == pytest.approx(2 * 0.75**3)
    z = solve()
    with pytest.raises(aca.ReplayError, match="stored during a solve"):
        (z + (func.log[-1] if func.log else func.kept)).backward()


@pytest.mark.parametrize("rate", [-40.0, 40.0])
def test_inversion_that_drifts(rate):
    z = aca.odesolve_adjoint_sym12(Decay(rate), torch.tensor(1.0), method="alf_fixed", h=0.002)
    with pytest.raises(aca.ReplayError, match="drifts"):
        z.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inversion_back_to_zero_is_no_alarm(dtype):
    func, z0 = Net().to(dtype), torch.zeros(4, 3, dtype=dtype)
    actual, expected = (
        torch.autograd.grad(solve(func, z0, method="alf_fixed", h=0.002).sum(), func.parameters())
        for solve in (aca.odesolve_adjoint_sym12, aca.odesolve)
    )
    assert_same(actual, expected, 1e-4)


@every_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_kernels_that_round_differently_each_time_are_no_alarm(mode, dtype, device):
    if dtype == torch.float64 and not has_float64(device):
        pytest.skip("the device has no float64")
    func, noise = Net().to(device, dtype), random.Random(0)

    def field(t, z):
        return func(t, z) * (1 + noise.choice([-1, 0, 1]) * torch.finfo(dtype).eps)

    aca.solve(field, torch.randn(16, 3).to(device, dtype), mode).z.sum().backward()
    assert all(gradient.isfinite().all() for gradient in gradients(func.parameters()))


@every_mode
def test_infinite_cotangent_flows_through(mode):
    func = Decay()
    (aca.solve(func, torch.tensor(1.0), mode).z * float("inf")).backward()
    assert not func.a.grad.isfinite()


@every_mode
def test_failed_backward_leaves_the_field_as_it_was(mode):
    func, w, fuse = Net(nn.Dropout(0.2), nn.BatchNorm1d(8)), leaf(1.0), bytearray()
    func.scale = w.exp()
    w.register_hook(lambda gradient: 2 * gradient)

    def field(t, z):
        if fuse and fuse.pop():
            raise MemoryError
        return func(t, z) * func.scale * w

    z = aca.solve(field, torch.randn(4, 3), mode).z
    func.eval()
    objects, values = [func.scale, *func.buffers()], copy.deepcopy(func.state_dict())
    generator = torch.get_rng_state()
    fuse.extend([True, False, False, False])
    with pytest.raises(MemoryError):
        z.sum().backward()
    assert list(map(id, objects)) == list(map(id, [func.scale, *func.buffers()]))
    assert_same((func.state_dict(), torch.get_rng_state()), (values, generator), 0)
    assert not any(module.training for module in func.modules())
    assert torch.autograd.grad(w * 1, w)[0] == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: list(range(1000, 101_000)),
        lambda: [[{"x": [i]} for i in range(200)] for _ in range(250)],
        lambda: {i: tuple((j, [j]) for j in range(200)) for i in range(250)},
    ],
)
def test_walk_is_bounded_and_finds_the_parameters_first(make):
    func = Net()
    func.data = make()
    reach = Captured(types.SimpleNamespace(func=func))
    assert sum(len(place.initial) for place in reach.places()) < 1500
    assert set(reach.tensors) == set(map(id, func.parameters()))


def numpy_noise(rate):
    generator = np.random.default_rng(0)
    return lambda t, z: -rate * z * (1 + 1e-9 * generator.random()), generator.random


def iterator(rate):
    values = iter(range(10**6))
    return lambda t, z: -rate * z * (1 + 1e-12 * next(values)), lambda: 0


def memory(rate):
    seen = [torch.zeros(())]

    def func(t, z):
        seen.append(0.9 * seen[-1] + 1e-9 * z)
        return seen[-1] - rate * z

    return func, lambda: len(seen)


def cached(rate):
    kept = {}
    return lambda t, z: -kept.setdefault("rate", rate * 1) * z, lambda: len(kept)


def energy(rate):
    def func(t, z):
        z = z if z.requires_grad else z.requires_grad_()
        return -torch.autograd.grad(rate * z * z / 2, z, create_graph=True)[0]

    return func, lambda: 0


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
@pytest.mark.parametrize("make", [numpy_noise, iterator, memory, cached, energy])
@pytest.mark.parametrize("start", [1.0, 0.0])
@pytest.mark.mostly_slow(3)
def test_odeint_takes_what_the_adjoint_refuses(make, start, options):
    def run(**more):
        rate, z0 = leaf(2.0), leaf([start])
        func, state = make(rate)
        aca.odeint(func, z0, torch.tensor([0.0, 1.5]), rtol=1e-5, options=options | more)[
            1
        ].sum().backward()
        return z0.grad.item(), state()

    found, state = run()
    assert found == pytest.approx(np.exp(-3), rel=0.01)
    if make is not memory:  # which counts its calls, and gets shorter steps
        assert state == run(gradient="backprop")[1]


READS = {
    "number": lambda data: float(data[0]),
    "tensor": lambda data: torch.as_tensor(data)[-1].clone(),
    "interpolated": lambda data: np.interp(0.5, np.arange(len(data)), data),
}


def two_solves_of_one_buffer(data, read, mode):
    gain, total = leaf(0.0), 0
    for value in (1.0, 3.0):
        data[:] = value
        total = total + aca.solve(lambda t, z: gain * read(data) - z, torch.ones(()), mode).z
    total.backward()
    return gain.grad.item()


@pytest.mark.parametrize("mode", [{}, {"gradient": "stagewise"}, {"compile": "inductor"}], ids=str)
@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.filterwarnings("ignore:func runs eagerly")
@pytest.mark.mostly_slow(5)
def test_array_that_is_refilled_in_front_of_a_gain_of_zero(read, mode, graphs):
    data = np.zeros(5)
    assert two_solves_of_one_buffer(data, read, mode) == pytest.approx(4 * (1 - INV_E), 1e-4)
    assert (data == 3).all()


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_large_data_that_is_refilled_is_refused_only_if_it_is_read(zeros, read):
    with pytest.raises(aca.ReplayError, match="too large to be copied"):
        two_solves_of_one_buffer(zeros(100_000), read, {})
    unread = two_solves_of_one_buffer(zeros(100_000), lambda data: data.shape[0] / 1e5, {})
    assert unread == pytest.approx(2 * (1 - INV_E), 1e-4)


def test_array_that_the_field_writes_is_its_own():
    calls, func = np.zeros(1), Decay()

    def counting(t, z):
        calls[0] += 1
        return func(t, z)

    solution = aca.solve(counting, torch.ones(()), method="rk4", h=0.5)
    solution.z.backward()
    assert calls[0] == solution.stats.nfe_forward + solution.stats.nfe_backward


def test_large_tensor_is_judged_by_its_values():
    data = np.zeros(100_000)
    view = torch.from_numpy(data)
    with pytest.raises(aca.ReplayError, match="too large to be copied"):
        two_solves_of_one_buffer(data, lambda data: view[0], {})
    func = Decay()
    z = aca.odesolve_adjoint(lambda t, z: func(t, z) + view[0], torch.ones(()))
    view.clamp_(min=0)  # which changes nothing
    z.backward()
    assert func.a.grad.item() == pytest.approx(INV_E + 3 * (1 - 2 * INV_E), 1e-4)
