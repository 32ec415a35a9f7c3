"""Fields that jump get the ODE's own gradient, with no help from the user."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aca
from benchmarks.memory import measure
from benchmarks.models import JUMPS, WEIGHTS
from tests.helpers import gradients_of, leaf, least_budget, quick

pytestmark = pytest.mark.usefixtures("float64")

PATHS = {
    "aca": {},
    "checkpoints": {"checkpoints": 2},
    "stagewise": {"gradient": "stagewise"},
    "backprop": {"gradient": "backprop"},
    "rodas5p": {"method": "rodas5p", "rtol": 1e-5},
    "rkc": {"method": "rkc", "rtol": 1e-5},
    "fixed": {"method": "rk4", "h": 0.25, "switches": True},
    "compile": {"compile": True},
    "budget": {"memory_budget": "1MB"},
}
every_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


def assert_gradient(value, inputs, expected, tolerance=1e-3):
    found = torch.cat([value.reshape(1), *(x.reshape(-1) for x in gradients_of(value, inputs))])
    assert found.tolist() == pytest.approx(expected, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", JUMPS)
@pytest.mark.mostly_slow(7)
def test_textbook_model(name, dtype):
    model = JUMPS[name]
    p = torch.tensor(model.p, dtype=dtype, requires_grad=True)
    z = aca.solve(
        lambda t, z: torch.stack(model.field(torch, t, z, p)),
        torch.tensor(model.z0, dtype=dtype),
        t_eval=model.times,
    ).z
    (gradient,) = torch.autograd.grad(z[:, 0] @ torch.tensor(WEIGHTS, dtype=dtype), p)
    assert model.error(gradient.numpy()) < 0.01


@pytest.mark.parametrize("form", ["where", "if", "event", "odeint"])
@pytest.mark.mostly_slow(2)
def test_threshold_of_another_variable(form):
    k = leaf(1.0)

    def func(t, z):
        a, b, _ = z
        rate = (1.5 if b >= 4 else 0.05) if form == "if" else torch.where(b >= 4, 1.5, 0.05)
        return torch.stack([-k * a, k * a, rate + 0 * a])

    z0, at = torch.tensor([10.0, 0, 0]), math.log(10 / 6)
    if form == "odeint":
        z = aca.odeint(func, z0, torch.tensor([0.0, 5]))[-1]
    else:
        event = {"event": lambda t, z: z[1] - 4, "on_event": lambda t, z, fired: z}
        solution = aca.solve(func, z0, event if form == "event" else {}, t1=5)
        z = solution.z
        assert_gradient(solution.switch_times, [k], [at, -at])
        assert solution.event_times is None or solution.event_times.tolist() == pytest.approx([at])
    assert_gradient(z[2], [k], [7.5 - 1.45 * at, 0.740697])


@pytest.mark.parametrize("jump_t", [None, [0.7]])
def test_learned_time_of_a_switch(jump_t):
    s = leaf(0.7)
    z = aca.solve(lambda t, z: torch.where(t < s, 1.0, 0.0), leaf(0.0), t1=2, jump_t=jump_t).z
    assert_gradient(z, [s], [0.7, 1])


@every_path
@pytest.mark.filterwarnings("error:func runs eagerly")
@pytest.mark.mostly_slow(2)
def test_thermostat_slides(path, graphs):
    p = leaf([1.0, 2.0, 1.1])
    z = aca.solve(lambda t, z: torch.where(z < p[2], p[0], -p[1]), torch.zeros(()), path, t1=3).z
    assert_gradient(z, [p], [1.1, 0, 0, 1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("path", quick(PATHS, "aca", "rodas5p"))
def test_dry_friction_sticks(path, dtype, graphs):
    mu, x0 = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in (0.3, 1.0))
    solution = aca.solve(
        lambda t, z: (z[1], -z[0] - mu * z[1].sign()), (x0, 0 * x0.detach()), PATHS[path], t1=10
    )
    assert_gradient(solution.z[0], [mu, x0], [-0.2, -4, 1], 0.01)
    assert solution.switch_times[-1].item() == pytest.approx(2 * math.pi, 0.01)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("sign", [torch.sign, lambda v: (v > 0) * 1.0 - (v < 0) * 1.0])
@pytest.mark.mostly_slow(4)
def test_growing_force_breaks_stiction(sign, dtype):
    mu = torch.tensor(0.5, dtype=dtype, requires_grad=True)
    v = aca.solve(lambda t, v: t - mu * sign(v), torch.zeros((), dtype=dtype), t1=2).z
    assert_gradient(v, [mu], [1.5**2 / 2, -1.5])


def test_one_switch_written_twice_slides_in_both_places():
    c = leaf(1.0)

    def func(t, z):
        heat = torch.where(z[0] < c, 3.0, 0.0)
        return torch.stack([heat - z[0], torch.where(z[0] < c, 1.0, 0.0)])

    on_time = aca.solve(func, torch.zeros(2), t1=2).z[1]
    at = math.log(1.5)  # from then on the heater runs a share c / 3 of the time
    assert_gradient(on_time, [c], [at + (2 - at) / 3, (2 - at) / 3 + (2 / 3) / 2])


def test_switch_on_the_far_side_is_watched_while_sliding():
    off = leaf(2.0)

    def func(t, z):
        if z >= 1:
            return (-1.0 if t < off else 1.0) + 0 * z
        return 1 + 0 * z

    assert_gradient(aca.solve(func, torch.zeros(()), t1=3).z, [off], [2, -1])


@pytest.mark.parametrize("grad", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_pulse_is_not_stepped_over(grad):
    with grad():
        z = aca.solve(lambda t, z: -z + 20 * (1 < t < 1.05), torch.ones(()), t1=2).z
    assert z.item() == pytest.approx(0.51257, 1e-4)


OPERATIONS = {
    "floor": (lambda x: x.floor(), 1 + 2 * 0.6, 2),
    "in place": (lambda x: x.clone().floor_(), 1 + 2 * 0.6, 2),
    "ceil": (torch.ceil, 0.8 + 2 + 3 * 0.6, 2),
    "round": (torch.round, 1 + 2 + 3 * 0.1, 3),
    "floor_divide": (lambda x: x // 2, 0.6, 1),
    "remainder": (lambda x: x % 2, (4 - 0.04 + 0.36) / 2, 0.4),
    "heaviside": (lambda x: torch.heaviside(x - 1, x.new_zeros(())), 1.6, 1),
    "index": (lambda x: torch.tensor([0.0, 1, 5])[x.long()], 1 + 5 * 0.6, 5),
    "bucketize": (lambda x: torch.bucketize(x, torch.tensor([1.0, 2])) * 1.0, 1 + 2 * 0.6, 2),
    "argmax": (lambda x: torch.stack([x, 2 - x]).argmax() * 1.0, 0.8, -1),
    "topk": (lambda x: torch.stack([x, 2 - x, 0 * x]).topk(1)[1][0] * 1.0, 0.8, -1),
    "threshold": (lambda x: torch.nn.functional.threshold(x, 1, 0), (2.6**2 - 1) / 2, 2.6),
}


@pytest.mark.parametrize(("function", "value", "slope"), OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.mostly_slow(4)
def test_integral_of_an_operation(function, value, slope):
    x0 = leaf(0.2)
    z = aca.solve(lambda t, z: (1 + 0 * t, function(z[0])), (x0, torch.zeros(())), t1=2.4).z
    assert_gradient(z[1], [x0], [value, slope])


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("levels", [[0.5, 1, 9], [1.0, 1, 1]], ids=["apart", "together"])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.mostly_slow(3)
def test_each_sample_of_a_batch_has_its_own_gradient(levels, per_sample, backwards):
    c, sign = leaf(levels), -1 if backwards else 1
    solution = aca.solve(
        lambda t, z: sign * torch.where(z < c, 1.0, 3.0),
        torch.zeros(3),
        t1=2 * sign,
        per_sample=per_sample,
    )
    switched = [x for x in levels if x < 2]
    total = sum(6 - 2 * x if x < 2 else 2 for x in levels)
    assert_gradient(solution.z.sum(), [c], [total, *(-2 * (x < 2) for x in levels)])
    times = solution.switch_times
    assert (sign * times[~times.isnan()]).tolist() == pytest.approx(switched)
    assert times.shape == ((1, 3) if per_sample else (len(switched),))


def test_thermostats_slide_per_sample_and_raise_on_one_clock():
    c = leaf([0.5, 1.0])

    def solve(**options):
        return aca.solve(
            lambda t, z: torch.where(z < c, 1.0, -1.0), torch.zeros(2), t1=2, **options
        )

    assert_gradient(solve(per_sample=True).z.sum(), [c], [1.5, 1, 1])
    with pytest.raises(aca.SolveError, match="per_sample=True"):
        solve()


def test_with_doses_an_ending_event_and_dense_output():
    rate, seen = leaf(2.0), []
    solution = aca.solve(
        lambda t, z: {"x": torch.where(z["x"] > 1, -rate, -0.5)},
        {"x": torch.zeros(())},
        t1=math.inf,
        jump_t=[0.0],
        on_jump=lambda t, z, index: {"x": z["x"] + 3},
        event=lambda t, z: z["x"] - 0.25,
        dense_output=True,
        callback=lambda t, h, z, accepted: seen.append(list(z)),
    )
    assert_gradient(solution.event_t, [rate], [2.5, -0.5])
    assert_gradient(solution.evaluate(2.0)["x"], [rate], [0.5, -0.25])
    assert solution.event_times.tolist() == pytest.approx([2.5])
    assert solution.switch_times.tolist() == pytest.approx([1])
    assert seen[0] == ["x"]


def test_reset_that_takes_the_state_off_its_switch():
    c = leaf(1.0)
    z = aca.solve(
        lambda t, z: torch.where(z < c, 1.0, -1.0),
        torch.zeros(()),
        t_eval=[2.2, 4],
        jump_t=[2],
        on_jump=lambda t, z, index: 2 * z,
    ).z
    assert_gradient(z[0], [c], [1.8, 2])
    assert_gradient(z[1], [c], [1, 1])


def test_second_derivative_and_torch_func():
    def end(a):  # 1 + 3·(2 - 1/a)
        return aca.solve(lambda t, z: torch.where(z < 1, a, 3.0), torch.zeros(()), t1=2).z

    a = leaf(0.8)
    (first,) = torch.autograd.grad(end(a), a, create_graph=True)
    assert_gradient(first, [a], [3 / 0.8**2, -6 / 0.8**3])
    assert torch.func.jvp(end, (a.detach(),), (torch.ones(()),))[1] == pytest.approx(3 / 0.8**2)
    found = torch.func.vmap(torch.func.jacfwd(end))(torch.tensor([0.8, 2.0]))
    assert found.tolist() == pytest.approx([3 / 0.8**2, 0.75])


@settings(max_examples=2)
@given(st.integers(0, 10**6))
def test_random_piecewise_systems_match_finite_differences(seed):
    torch.manual_seed(seed)
    matrices, normal = 0.5 * torch.randn(2, 2, 2), torch.randn(2)
    p, way = torch.randn(7, requires_grad=True), torch.randn(7)

    def loss(p, rtol):
        def func(t, z):
            sides = matrices @ z + p[:4].view(2, 2)
            return torch.where(normal @ z > 0.3 * torch.sin(3 * t), *sides) + (t > 1 + 0.2 * p[4])

        return aca.solve(func, 0.3 * p[5:], t1=2, rtol=rtol).z.sin().sum()

    (gradient,) = torch.autograd.grad(loss(p, 1e-6), p)
    with torch.no_grad():
        expected = (loss(p + 1e-4 * way, 1e-9) - loss(p - 1e-4 * way, 1e-9)) / 2e-4
    assert abs(gradient @ way - expected) < 2e-3 * (1 + gradient.norm())


def train_square_wave(switches):
    """The calls of the field, and the solve's counts."""
    duty, calls = leaf(0.4), []
    period = leaf(1.0)  # so that both edges are events

    def func(t, z):
        calls.append(0)
        return (t % period < duty) + 0 * z

    options = {"t1": switches / 2 - 0.1, "checkpoints": 4 + switches // 100}
    solution = aca.solve(func, torch.zeros(256), options)
    solution.z.mean().backward()
    assert duty.grad.item() == pytest.approx(switches / 2)
    return len(calls), solution.stats


@pytest.mark.parametrize("count", quick([4, 100], 4))
def test_ten_times_the_switches_take_ten_times_the_work(count):
    (few, small), (many, large) = train_square_wave(count), train_square_wave(10 * count)
    assert large.nfe_forward + large.nfe_probes < 12 * (small.nfe_forward + small.nfe_probes)
    assert many < 12 * few or large.checkpoints == small.checkpoints  # more are recomputed then
    assert large.checkpoint_bytes <= 3 * small.checkpoint_bytes  # 14 slots, beside 5


@pytest.mark.parametrize(("few", "many"), quick([(4, 8), (10, 100)], (4, 8)))
def test_more_switches_take_the_same_memory(few, many):
    """`measure` keeps a record of every allocation, and for 1,000 switches that takes 13 GB."""
    small, large = (measure(partial(train_square_wave, n)).peak for n in (few, many))
    assert large < 1.25 * small


def test_sliding_gives_no_graph_to_a_solve_that_needs_none():
    solution = aca.solve(lambda t, z: t - z.sign(), torch.zeros(()), t1=2)
    assert solution.z.item() == pytest.approx(0.5)
    assert not solution.z.requires_grad


def through_a_view(t, z, p):
    table = torch.zeros(1, *z.shape)
    row = table[0]
    table += torch.where(z < 1, p, 3 * p)
    return row


# Each is slow until z = 1 and then three times as fast, unless it has values of its own.
FORMS = {
    "saturates": (lambda t, z, p: torch.where(z.clamp(max=1) >= 1, 3 * p, p), 4, 6),
    "leaves a plateau": (lambda t, z, p: torch.where((z - 1).relu() > 0, 3 * p, p), 4, 6),
    "empties": (lambda t, z, p: p * (3 - 2 * (1 - z).relu().sign()), 4, 6),
    "fills": (lambda t, z, p: p * (1 + 2 * (z - 1).relu().sign()), 4, 6),
    "gated": (lambda t, z, p: torch.where((z > 1) & (t > 0.9), 3 * p, p), 4, 6),
    "item": (lambda t, z, p: (3 * p if (z[0] > 1).item() else p) + 0 * z, 4, 6),
    "position": (lambda t, z, p: p * (3 - 2 * torch.stack([z, 2 - z]).max(0).indices), 4, 6),
    "view": (through_a_view, 4, 6),
    "narrow band": (lambda t, z, p: 1 - 0.5 * ((z - 1).abs() < 0.02 * p), 1.96, -0.04),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("func", "value", "slope"), FORMS.values(), ids=FORMS)
@pytest.mark.mostly_slow(7)
def test_ways_to_write_a_switch(func, value, slope, dtype):
    p = torch.ones((), dtype=dtype, requires_grad=True)
    z = aca.solve(func, torch.zeros(1, dtype=dtype), t1=2, args=(p,)).z
    assert_gradient(z, [p], [value, slope])


def test_small_jump_far_from_zero_and_beside_a_kink():
    p = torch.tensor(293.0, dtype=torch.float32, requires_grad=True)
    func = lambda t, z: torch.where(z < p, 1.0, 0.5 * (z - p) + torch.tensor([1, 1.05]).float())  # noqa: E731
    z = aca.solve(func, torch.tensor([292.99, 292]).float(), t1=2).z
    assert gradients_of(z[1], [p])[0].item() == pytest.approx(1 - 1.05 * math.exp(0.5), 0.01)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.mostly_slow(2)
def test_least_budget_that_the_error_names_is_accepted(per_sample):
    p, z0, options = leaf(1.0), torch.zeros(3), {"t1": 2, "per_sample": per_sample}

    def func(t, z):
        return torch.where(z < 1, p, 3.0)

    least = least_budget(func, z0, options)
    assert_gradient(aca.solve(func, z0, options, memory_budget=least).z[0], [p], [4, 3])
    with pytest.raises(aca.OptionError, match=f"at least {least} "):
        aca.solve(func, z0, options, memory_budget=least - 1)


def test_second_derivative_while_sliding_beside_a_member_that_the_switch_does_not_read():
    level = leaf(0.5)

    def func(t, z):
        return torch.where(z[0] < level, 1.0, -1.0), z[0]

    area = aca.solve(func, (torch.zeros(()), torch.zeros(()))).z[1]  # level - level² / 2
    (first,) = torch.autograd.grad(area, level, create_graph=True)
    assert_gradient(first, [level], [0.5, -1])
