"""Events and dense output."""

import math

import pytest
import torch
from torch import nn

import aca
from tests.helpers import (
    ORDERS,
    TIGHT,
    Decay,
    Net,
    assert_same,
    by_backprop,
    every_mode,
    every_precise_mode,
    gradients,
    leaf,
    steps_for,
    unrefined,
)

pytestmark = pytest.mark.usefixtures("float64")

LN2 = math.log(2)


def one():
    return torch.tensor(1.0)


@every_precise_mode
def test_time_of_an_event_and_its_gradients(mode):
    func, c, z0, t0 = Decay(), leaf(0.5), leaf(1.0), leaf(0.0)
    solution = aca.solve(func, z0, mode, t0=t0, t1=5, event=lambda t, z: z - c)
    inputs = [c, func.a, z0, t0]
    of_time = torch.autograd.grad(solution.event_t, inputs, retain_graph=True)
    of_state = torch.autograd.grad(solution.z, inputs)
    assert_same(
        torch.stack([solution.event_t, solution.t, solution.z]), torch.tensor([LN2, LN2, 0.5]), 1e-5
    )
    assert_same(torch.stack(of_time), torch.tensor([-2, LN2, 1, 1]), 1e-5)
    assert_same(torch.stack(of_state), torch.tensor([1.0, 0, 0, 0]), 1e-9)


def test_event_at_the_start():
    t0, z0 = leaf(0.3), leaf(1.0)
    solution = aca.solve(Decay(), z0, t0=t0, t_eval=[0.3, 0.5], event=lambda t, z: z - 1)
    assert (solution.event_t, solution.stats.accepted, solution.z.tolist()) == (0.3, 0, [1])
    assert torch.autograd.grad(solution.event_t, t0)[0] == 1


@every_precise_mode
def test_second_solve_from_the_event(mode):
    a, b, c = leaf(-1.0), leaf(-2.0), leaf(0.5)
    first = aca.solve(lambda t, z: a * z, one(), mode, t1=5, event=lambda t, z: z - c)
    z = aca.solve(lambda t, z: b * z, first.z, mode, t0=first.event_t, t1=1).z
    exact = c * torch.exp(b * (1 - c.log() / a))
    assert_same(*(torch.autograd.grad(x, [a, b, c]) for x in (z, exact)), 1e-5)


def test_event_that_never_happens():
    solution = aca.solve(Decay(), one(), TIGHT, t1=2, event=lambda t, z: z + 1)
    assert solution.event_t is None
    assert solution.z.item() == pytest.approx(math.exp(-2))


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("sign", [1, -1])
def test_first_component_to_reach_zero_wins(scale, sign):
    early, late = leaf(0.4), leaf(0.41)
    event = lambda t, z: torch.stack([scale * (late - sign * t), sign * t - early, z])  # noqa: E731
    solution = aca.solve(Decay(), one(), t1=sign * math.inf, event=event, method="rk4", h=1)
    solution.event_t.backward()
    assert solution.event_t.item() == pytest.approx(sign * 0.4, abs=1e-14)
    assert (early.grad, late.grad) == pytest.approx((sign, 0))


@pytest.mark.parametrize("at", [0.5, 1.0])
def test_event_exactly_on_a_step_time(at):
    solution = aca.solve(
        Decay(), one(), method="rk4", h=0.25, t_eval=[0.5, 1], event=lambda t, z: t - at
    )
    assert solution.event_t.item() == pytest.approx(at, abs=1e-15)
    assert solution.t[-1] == at


@pytest.mark.parametrize("times", [[0, 0.5, 0.69, 0.7, 1], [0.9, 1]])
def test_outputs_past_the_event_are_dropped(times):
    solution = aca.solve(Decay(), one(), TIGHT, t_eval=times, event=lambda t, z: z - 0.5)
    assert solution.t.tolist() == [t for t in times if t < LN2]
    assert_same(solution.z, torch.exp(-solution.t), 1e-9)
    assert solution.evaluate(solution.event_t).item() == pytest.approx(0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("floor", [0, 0.3, 1.1])
def test_ball_restarts_above_the_floor(dtype, floor):
    def fall(t, z):
        return torch.stack([z[1], z.new_tensor(-9.8)])

    t, z = 0.0, torch.tensor([10.0 + floor, 0.0], dtype=dtype)
    for _ in range(3):
        solution = aca.solve(fall, z, t0=t, t1=math.inf, event=lambda t, z: z[0] - floor)
        assert 0 < solution.z[0] - floor < 1e-5
        t, z = solution.event_t, solution.z * z.new_tensor([1, -0.5])
    assert t.item() == pytest.approx(math.sqrt(2 * 10 / 9.8) * 2.5, rel=1e-4)


def test_open_ended_solve_whose_event_never_happens():
    with pytest.raises(aca.StepLimitError, match="event has not happened"):
        aca.solve(lambda t, z: 0 * z, one().float(), t1=math.inf, event=lambda t, z: z)


def test_rounding_slack_does_not_grow_beyond_the_span():
    solution = aca.solve(Decay().float(), one().float(), t0=1e9, t1=1e9 + 1, dense_output=True)
    with pytest.raises(aca.OptionError, match="within"):
        solution.evaluate(1e9 + 50)


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_event_against_finite_differences(check):
    def solve(z0, a, c, t0):
        solution = aca.solve(
            lambda t, z: a * torch.sin(z + t),
            z0,
            method="rk4",
            h=0.13,
            t0=t0,
            t1=5,
            event=lambda t, z: (z * z).sum() + c * t * t - 3,
        )
        return solution.event_t, solution.z

    assert check(solve, [leaf(x) for x in ([0.3, 0.5], 1.2, 0.7, 0.1)], rtol=1e-6, atol=1e-7)


def test_event_under_torch_func():
    def event_time(c):
        options = TIGHT | {"gradient": "backprop"}
        return aca.solve(Decay(), one(), options, t1=5, event=lambda t, z: z - c).event_t

    assert torch.func.grad(event_time)(torch.tensor(0.5)).item() == pytest.approx(-2)


@every_mode
def test_learned_event_with_a_noisy_nested_field(mode):
    def run(options):
        torch.manual_seed(0)
        net, judge = Net(nn.Dropout(0.1)), nn.Linear(3, 1)
        solution = aca.solve(
            lambda t, z: {"x": net(t, z["x"])},
            {"x": torch.randn(3)},
            options,
            t_eval=[0.2, 0.4, 2],
            event=lambda t, z: 0.01 * judge(z["x"]) + 0.6 - t,
            dense_output=True,
        )
        (solution.event_t + solution.z["x"].sum() + solution.evaluate(0.3)["x"].sum()).backward()
        return solution.z, gradients([*net.parameters(), *judge.parameters()])

    assert_same(run(mode), run(by_backprop(mode)))


@pytest.mark.parametrize(
    ("event", "error"),
    [
        (lambda t, z: z > 0, aca.OptionError),
        (lambda t, z: None, aca.OptionError),
        (lambda t, z: z * math.nan, aca.NonFiniteError),
    ],
)
def test_bad_event(event, error):
    with pytest.raises(error, match="event"):
        aca.solve(Decay(), one(), event=event)


def test_event_without_a_slope_is_found():
    solution = aca.solve(Decay(), one(), TIGHT, event=lambda t, z: torch.sign(z - 0.5))
    assert solution.event_t.item() == pytest.approx(LN2)


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("sign", [1, -1])
def test_dense_output_equals_t_eval(method, sign):
    func, z0, t0 = Net(), torch.randn(2, 3, requires_grad=True), leaf(0.0)
    times = (sign * torch.tensor([0, 0.11, 0.5, 0.5, 0.93, 1])).requires_grad_()
    options = steps_for(method) | unrefined(method) | {"t0": t0, "t1": sign}
    order = [3, 0, 5, 1, 4, 2]
    dense = aca.solve(func, z0, options, dense_output=True).evaluate(times[order])
    direct = aca.solve(func, z0, options, t_eval=times).z[order]
    inputs = [z0, t0, times, *func.parameters()]
    assert_same(*((z, torch.autograd.grad(z.sin().sum(), inputs)) for z in (dense, direct)), 1e-9)


@every_mode
def test_dense_output_in_every_mode(mode):
    def run(options):
        torch.manual_seed(0)
        func = Net(nn.BatchNorm1d(8))
        solution = aca.solve(func, torch.randn(4, 3), options, dense_output=True, jump_t=[0.4])
        (solution.evaluate([0.1, 0.77]).sin().sum() + solution.z.sum()).backward()
        return gradients(func.parameters())

    assert_same(run(mode), run(by_backprop(mode)))


def test_shapes_and_limits_of_evaluate():
    solution = aca.solve(lambda t, z: z, [torch.ones(2)], dense_output=True)
    shapes = [
        solution.evaluate(t)[0].shape for t in (0.5, torch.tensor(0.5), [0.5], [], torch.rand(7))
    ]
    assert shapes == [(2,), (2,), (1, 2), (0, 2), (7, 2)]
    with pytest.raises(aca.OptionError, match=r"within \[0.0, 1.0\], but is 1.5"):
        solution.evaluate(1.5)
    with pytest.raises(aca.OptionError, match="dense_output=True"):
        aca.solve(Decay(), one()).evaluate(0.5)
    assert aca.solve(Decay(), one(), t1=0, dense_output=True).evaluate(0) == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"jump_t": [0.1], "on_jump": lambda t, z, i: z}, {"method": "rodas5p", "compile": True}],
)
@pytest.mark.parametrize("gradient", ["aca", "backprop"])
@pytest.mark.mostly_slow(5)
def test_either_loop_evaluates_in_the_step_of_its_event(options, gradient, graphs):
    rate = leaf(1.0)
    solution = aca.solve(
        lambda t, z: -rate * z,
        torch.ones(1),
        options,
        event=lambda t, z: z - 0.5,
        gradient=gradient,
    )
    at_event = solution.event_t.item()
    for t in (at_event, (solution.stats.step_times[-2] + at_event) / 2):
        z = solution.evaluate(t)
        (found,) = torch.autograd.grad(z, rate, retain_graph=True)
        assert [z.item(), found.item()] == pytest.approx([math.exp(-t), -t * math.exp(-t)], 1e-4)
    with pytest.raises(aca.OptionError, match="dense_output"):
        solution.evaluate(0.0)


@pytest.mark.parametrize("dense_output", [False, True])
@pytest.mark.parametrize("gradient", [{}, {"checkpoints": 2}, {"gradient": "backprop"}])
def test_times_equal_to_those_of_the_events_are_one_for_each_sample(dense_output, gradient):
    rates, options = leaf([1.0, 4.0, 0.1]), {"per_sample": True, "dense_output": dense_output}
    solution = aca.solve(
        lambda t, z: -rates * z, torch.ones(3), options | gradient, event=lambda t, z: z - 0.5
    )
    z = solution.evaluate(solution.event_t.detach())
    assert z.tolist() == pytest.approx([0.5, 0.5, math.exp(-0.1)], 1e-5)
    (found,) = torch.autograd.grad(z.sum(), rates)
    assert found.tolist() == pytest.approx(
        [-math.log(2) / 2, -math.log(2) / 8, -math.exp(-0.1)], 1e-4
    )
    if not dense_output:
        with pytest.raises(aca.OptionError, match="in sample 2, which no event"):
            solution.evaluate(torch.tensor([[math.nan, math.nan, 1.0]]) - 0.5)


def test_batch_without_any_event_evaluates_at_its_event_times():
    solution = aca.solve(lambda t, z: -z, torch.ones(2), per_sample=True, event=lambda t, z: z + 1)
    for t in (solution.event_t, solution.event_t.clone(), solution.t):
        assert torch.equal(solution.evaluate(t), solution.z)
