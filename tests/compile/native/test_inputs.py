"""Native solves that read signals or switch in time, against closed forms and the eager path."""

import math

import pytest
import torch

import aca
from aca._switches import rewriting
from tests.helpers import assert_same, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")

NATIVE = {"compile": "native"}
KINDS = ["hold", "linear", "cubic"]


def both(func, z0, options, inputs, order=1):
    """The native and the eager results, each with its gradients."""
    found = []
    for backend in (NATIVE, {}):
        z = aca.solve(func, z0, options | backend).z
        loss = z.nan_to_num().sin().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, z0, create_graph=True)[0].square().sum()
        found.append([z, *gradients_of(loss, inputs)])
    return found


def test_held_signal_has_its_closed_form():
    times = torch.tensor([0, 0.3, 0.31, 1.2, 2.0])
    values = leaf([1, 50, 0, -2, 7.0])
    u = aca.Signal(times, values, "hold")
    k = leaf(0.7)
    z = aca.solve(lambda t, z: u(t) - k * z, torch.zeros(()), NATIVE, t1=2).z
    exact = (values[:-1] * (k * (times - 2)).exp().diff() / k).sum()
    assert_same(*([x, *gradients_of(x, [values, k])] for x in (z, exact)), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["dopri5", "rodas5p"])
@pytest.mark.parametrize("times", [{"t_eval": [0.4, 1, 2.5]}, {"t0": 1.7, "t1": -0.3}])
@pytest.mark.mostly_slow(5)
def test_each_kind_with_channels_and_gaps(kind, method, times):
    values = torch.randn(9, 2)
    values[3, 0] = values[4:6, 1] = math.nan
    values.requires_grad_()
    u = aca.Signal(torch.linspace(0, 2, 9) ** 1.2, values, kind)
    z0 = leaf([1.0, 0.5])

    def func(t, z):
        return u(t) * z.flip(0).cos() + 0.1 * u.derivative(t) - z

    options = {"method": method, "gradient_rtol": 1e9} | times
    assert_same(*both(func, z0, options, [z0, values]), 1e-7)


@pytest.mark.parametrize("has_own_times", [False, True])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.mostly_slow(3)
def test_each_sample_reads_at_its_own_time(has_own_times, order):
    times = torch.linspace(0, 2, 6)
    values = torch.randn(6, 2)
    if has_own_times:
        times = 2 * torch.rand(6, 5).sort(0).values
        times[4:, ::2] = math.nan
        values = torch.randn(6, 5, 2)
    u = aca.Signal(times, values.requires_grad_())
    z0 = torch.rand(5, 2, requires_grad=True)
    t_eval = 2 * torch.rand(3, 5).sort(0).values
    t_eval[2, 1] = math.nan
    options = {"per_sample": True, "t0": 0, "t_eval": t_eval}
    assert_same(*both(lambda t, z: u(t) - z**3, z0, options, [z0, values], order), 1e-5)


def test_float32_state_and_a_brief_pulse_among_constant_samples():
    times = torch.linspace(0, 10, 1001)
    u = aca.Signal(times, (100.0 * (times == times[600])).float())
    sol = aca.solve(lambda t, z: u(t) + 0 * z, torch.zeros((), dtype=torch.float32), NATIVE, t1=10)
    assert sol.z.item() == pytest.approx(1, rel=1e-3)
    assert sol.stats.accepted < 100


def test_jacobian_by_the_values():
    values = leaf([1, 2, 3.0])
    u = aca.Signal([0, 1, 2], values)
    z = aca.solve(lambda t, z: u(t) + 0 * z, torch.zeros(()), NATIVE, t_eval=[1, 2]).z
    (found,) = torch.autograd.grad(z, values, torch.eye(2), is_grads_batched=True)
    assert_same(found, torch.tensor([[0.5, 0.5, 0], [0.5, 1, 0.5]]), 1e-9)


@pytest.mark.parametrize(
    ("reason", "read", "options"),
    [
        ("another time than t", lambda u, t: u(2 * t), {"switches": False}),
        ("fixed steps", lambda u, t: u(t), {"method": "rk4", "h": 0.1}),
    ],
)
def test_read_that_is_not_native_says_why(reason, read, options):
    u = aca.Signal([0, 1, 2], [0, 1, 0])
    with pytest.raises(aca.OptionError, match=reason):
        aca.solve(lambda t, z: read(u, t) - z, torch.zeros(()), options | NATIVE)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.mostly_slow(3)
def test_brief_infusion_beside_doses(per_sample, order):
    k = leaf(0.3)
    dose = leaf(2.0)

    def func(t, z):
        return 300.0 * ((t > 6) & (t < 6.02)) - k * z

    options = {"t1": 10, "jump_t": [3], "on_jump": lambda t, z, _: z + dose}
    z = aca.solve(func, torch.ones(2), options | NATIVE, per_sample=per_sample).z[0]
    infused = 300 * ((-3.98 * k).exp() - (-4 * k).exp()) / k
    exact = (-10 * k).exp() + dose * (-7 * k).exp() + infused
    if order == 2:
        z, exact = (torch.autograd.grad(x, k, create_graph=True)[0] for x in (z, exact))
    assert_same(*([x, *gradients_of(x, [k, dose])] for x in (z, exact)), 1e-4)


@pytest.fixture
def searches(monkeypatch):
    """A list that grows whenever a solve looks for signals and switches."""
    found = []
    detect = rewriting.detect
    monkeypatch.setattr(rewriting, "detect", lambda *args: found.append(1) or detect(*args))
    return found


def test_prepared_solve_looks_for_switches_only_when_their_times_may_have_changed(searches):
    start = torch.tensor(6.0)

    def func(t, z, k):
        return 300.0 * ((t > start) & (t < start + 0.02)) - k * z

    prepared = aca.prepare(func, torch.zeros(()), t1=10, args=(torch.tensor(0.3),))

    def check(k, count):
        sol = prepared(torch.zeros(()), torch.tensor(k))
        left = 10 - start.item()
        exact = 300 * (math.exp(-k * (left - 0.02)) - math.exp(-k * left)) / k
        assert sol.z.item() == pytest.approx(exact, rel=1e-4)
        assert sol.switch_times.tolist() == pytest.approx([start.item(), start.item() + 0.02])
        assert (sol.stats.backend, len(searches)) == ("native", count)

    check(0.3, count=1)
    check(0.5, count=1)
    start.numpy()[...] = 2.5
    check(0.5, count=2)
    check(0.1, count=2)


@pytest.mark.parametrize("is_learned", [False, True])
def test_prepared_solve_follows_the_samples_of_its_signal(is_learned, searches):
    values = torch.zeros(101, requires_grad=is_learned)
    u = aca.Signal(torch.linspace(0, 10, 101), values)
    prepared = aca.prepare(lambda t, z: u(t) + 0 * z, torch.zeros(()), t1=10)
    for row, expected in [(60, 1), (60, 2), (17, 3)]:
        values.detach().numpy()[row] += 10
        assert prepared(torch.zeros(())).z.item() == pytest.approx(expected, rel=1e-6)
    assert len(searches) == (1 if is_learned else 3)
    u.times = 0.5 * u.times
    assert prepared(torch.zeros(())).z.item() == pytest.approx(1.5, rel=1e-6)


def test_kink_that_becomes_a_jump_is_noticed_by_a_prepared_solve():
    step = torch.zeros(())
    prepared = aca.prepare(lambda t, z: torch.where(z > 1, z + step, 1.0), torch.zeros(()), t1=2)
    assert prepared(torch.zeros(())).stats.backend == "native"
    step += 1
    prepared.options = aca.Options(t1=2, compile="native")
    with pytest.raises(aca.OptionError, match="func jumps"):
        prepared(torch.zeros(()))
