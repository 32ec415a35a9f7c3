"""`on_jump` and `on_event`: values, gradients and replay."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import aca
from tests.helpers import (
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    every_batched_mode,
    every_gradient,
    gradients,
    gradients_of,
    leaf,
    steps_for,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]

NAN = math.nan
FINE = {"rtol": 1e-7, "atol": 1e-9}
every_clock = pytest.mark.parametrize("per_sample", [False, True])
every_kind_of_step = pytest.mark.parametrize("method", ["dopri5", "rk4", "rodas5p"])


def decay(t, z):
    return -z


def still(t, z):
    return torch.zeros_like(z)


def add_one(t, z, which):
    return z + 1


def pair(first, second):
    return torch.stack(torch.broadcast_tensors(first, second), -1)


def drop(height, restitution=0.8, g=9.8, **options):
    return aca.solve(
        lambda t, z: pair(z[..., 1], torch.as_tensor(-g)),
        pair(height, torch.zeros(())),
        event=lambda t, z: z[..., 0],
        on_event=lambda t, z, fired: pair(z[..., 0], -restitution * z[..., 1]),
        **options,
    )


def bounce_times(height, restitution, g, count):
    flights = 2 * restitution ** torch.arange(count)
    return (2 * height / g).sqrt() * (flights.cumsum(0) - 1)


# Jumps


@pytest.mark.parametrize(
    "options",
    [
        {"rtol": 1e-5},
        {"rtol": 1e-5, "gradient": "backprop"},
        pytest.param({"rtol": 1e-5, "method": "rodas5p"}, marks=pytest.mark.slow),
        {"method": "rk4", "h": 0.7, "checkpoints": 4},
        {"rtol": 1e-5, "gradient": "stagewise", "per_sample": True},
    ],
    ids=str,
)
def test_repeated_doses(options):
    inputs = dose, tau, ka, ke = leaf(100.0), leaf(8.0), leaf(1.1), leaf(0.15)

    def func(t, z):
        return -ka * z[0], ka * z[0] - ke * z[1]

    _, blood = aca.solve(
        func,
        (torch.zeros(1), torch.zeros(1)),
        options,
        t1=30,
        jump_t=tau * torch.arange(4),
        on_jump=lambda t, z, index: (z[0] + dose, z[1]),
    ).z
    found = [x.item() for x in (blood, *gradients_of(blood.sum(), inputs))]
    expected = [66.65510, 0.6665510, 25.55892, -8.622287, -543.3481]
    assert found == pytest.approx(expected, rel=0.01 if "h" in options else 1e-4)


@every_clock
@pytest.mark.parametrize("sign", [1, -1])
def test_jump_at_the_start_is_applied_and_one_at_the_end_is_not(per_sample, sign):
    options = {"jump_t": [-sign, 0, sign, 2 * sign], "on_jump": add_one, "per_sample": per_sample}
    first = aca.solve(still, torch.zeros(2), options, t1=sign).z
    second = aca.solve(still, first, options, t0=sign, t1=2 * sign).z
    assert (first.tolist(), second.tolist()) == ([1, 1], [2, 2])
    assert aca.solve(still, first, options, t1=0).z.tolist() == [1, 1]


@every_clock
@every_kind_of_step
def test_output_at_a_jump_reads_before_it_and_its_repeats_after(per_sample, method):
    options = steps_for(method) | {"jump_t": [0, 0.5], "on_jump": add_one, "per_sample": per_sample}
    z = aca.solve(still, torch.zeros(1), options, t_eval=[0, 0, 0.2, 0.5, 0.5, 0.5, 1]).z
    assert z[:, 0].tolist() == [0, 1, 1, 1, 2, 2, 2]


def test_output_time_in_float32_is_still_at_its_jump():
    options = {"jump_t": [0.1, 0.7], "on_jump": add_one, "t1": 1}
    times = torch.tensor([0.1, 0.1, 0.7, 0.7]).float()
    assert aca.solve(still, torch.zeros(()), options, t_eval=times).z.tolist() == [0, 1, 1, 2]


@every_clock
@every_kind_of_step
def test_jump_times_may_be_unsorted_and_repeated(per_sample, method):
    """Each reset appends its index as a digit."""
    options = steps_for(method) | {"jump_t": [0.7, 0.2, 5, 0.7, 0, 0], "per_sample": per_sample}
    z = aca.solve(still, torch.zeros(2), options, on_jump=lambda t, z, i: 10 * z + i + 1).z
    assert z.tolist() == [56214] * 2


@every_gradient
def test_each_sample_has_its_own_doses(gradient):
    inputs = z0, k, doses, when, times = (
        leaf([1.0, 2, 3]),
        leaf(0.7),
        leaf([[1.0, 2, 3], [4, 5, 6]]),
        leaf([[0.6, -0.3, NAN], [0.2, NAN, NAN]]),
        leaf([[0.4, -0.1, 0.5], [1, -0.8, NAN]]),
    )

    def on_jump(t, z, index):
        assert (index.dtype, index.shape, t.shape) == (torch.long, (3,), (3,))
        return z + doses.gather(0, index[None])[0]

    options = FINE | gradient | {"jump_t": when, "on_jump": on_jump, "t_eval": times}
    solution = aca.solve(lambda t, z: -k * z, z0, options, per_sample=True)
    t, s = times.nan_to_num()[:, None], when.nan_to_num(9)
    exact = z0 * (-k * t[:, 0]).exp() + (doses * (k * (s - t)).exp() * (s.abs() < t.abs())).sum(1)
    found, exact = solution.z[solution.reached], exact[solution.reached]
    assert_same(found, exact, 1e-6)
    assert_same(*(gradients_of(x.square().sum(), inputs) for x in (found, exact)), 1e-5)


@pytest.mark.parametrize("method", ["dopri5", "rk4", "rodas5p", "rkc"])
@pytest.mark.mostly_slow(3)
def test_gru_cell_as_a_reset_equals_restarts_by_hand(method):
    func, cell, seen = Net(), nn.GRUCell(2, 3), torch.randn(2, 4, 2, requires_grad=True)
    z0, times = torch.randn(4, 3, requires_grad=True), leaf([0.25, 0.5])
    steps = {"method": method} | ({"h": 0.05} if method == "rk4" else {"rtol": 1e-6, "atol": 1e-6})
    on_jump = lambda t, z, index: cell(seen[index] * t, z)  # noqa: E731
    found = aca.solve(func, z0, steps, t1=0.75, jump_t=times, on_jump=on_jump).z
    z = aca.solve(func, z0, steps, t1=times[0]).z
    for index, t1 in enumerate([times[1], 0.75]):
        z = aca.solve(func, on_jump(times[index], z, index), steps, t0=times[index], t1=t1).z
    inputs = [z0, times, seen, *func.parameters(), *cell.parameters()]
    results = ([x, gradients_of(x.sin().sum(), inputs)] for x in (found, z))
    assert_same(*results, 2e-3 if method == "rkc" else 1e-4)


def test_fixed_grid_resumes_at_its_next_point():
    options = {"method": "euler", "h": 0.25, "jump_t": [0.1], "on_jump": add_one}
    options |= {"event": lambda t, z: t - 0.6, "on_event": add_one}
    z = aca.solve(lambda t, z: z, torch.ones(()), options).z
    assert z.item() == pytest.approx(((1.1 + 1) * 1.15 * 1.25 * 1.1 + 1) * 1.15 * 1.25)


@every_clock
def test_dense_output_across_resets(per_sample):
    dose, when, times = leaf(2.0), leaf([0.5]), leaf([0.9, 0.2, 0.6])
    options = FINE | {"jump_t": when, "on_jump": lambda t, z, i: z + dose, "dense_output": True}
    solution = aca.solve(decay, torch.ones(1), options, per_sample=per_sample)
    found = solution.evaluate(times)[:, 0]
    exact = (-times).exp() + dose * (when - times).exp() * (times > when)
    results = ([x, gradients_of(x.sum(), [dose, when, times])] for x in (found, exact))
    assert_same(*results, 1e-5)
    assert solution.evaluate(0.5).item() == pytest.approx(math.exp(-0.5))


def test_jump_with_a_constraint():
    dose = leaf(1.0)
    options = {"method": "rodas5p", "mass": [1.0, 0], "rtol": 1e-6, "jump_t": [0.5]}
    options["on_jump"] = lambda t, z, index: z + dose * torch.tensor([1, 2])
    z = aca.solve(lambda t, z: pair(-z[0], z[1] - 2 * z[0]), torch.tensor([1.0, 2]), options).z
    z[1].backward()
    assert z[1].item() == pytest.approx(2 * (math.exp(-1) + math.exp(-0.5)), rel=1e-5)
    assert dose.grad.item() == pytest.approx(2 * math.exp(-0.5), rel=1e-5)


def test_gradient_of_a_dose_of_zero_into_a_state_at_rest():
    dose = leaf(0.0)
    options = {"t1": 6, "jump_t": [1], "on_jump": lambda t, z, index: z + dose}
    aca.solve(lambda t, z: -2 * z, torch.zeros(()), options).z.backward()
    assert dose.grad.item() == pytest.approx(math.exp(-10), rel=0.02)


def test_block_and_odeint():
    options = {"jump_t": [0.5], "on_jump": add_one}
    expected = torch.tensor([math.exp(-1) + math.exp(-0.5)])
    assert_same(aca.ODEBlock(decay, FINE | options)(torch.ones(1)), expected, 1e-6)
    for odeint in (aca.odeint, aca.odeint_adjoint):
        z = odeint(Decay(), torch.ones(1), torch.tensor([0.0, 1]), options=options)
        assert_same(z[-1], expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_reset_sees_the_dtype_of_the_state(dtype):
    def reset(t, z, which):
        assert z["x"].dtype == dtype
        return {"x": 2 * z["x"]}

    z0 = torch.ones(2, dtype=dtype, requires_grad=True)
    options = {"jump_t": [0.3], "on_jump": reset, "event": lambda t, z: t - 0.6, "on_event": reset}
    z = aca.solve(lambda t, z: {"x": -z["x"]}, {"x": z0}, options).z["x"]
    z.real.sum().backward()
    assert [*z.tolist(), *z0.grad.tolist()] == pytest.approx([4 / math.e] * 4, rel=0.01)


# Events


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient": "backprop"},
        {"gradient": "stagewise", "per_sample": True},
        {"memory_budget": "1MB"},
        {"method": "rodas5p"},
        {"method": "rk4", "h": 0.3, "checkpoints": 3},
    ],
    ids=str,
)
@pytest.mark.mostly_slow(4)
def test_bouncing_ball(options):
    inputs = leaf([3.0]), leaf(0.8), leaf(9.8)
    solution = drop(*inputs, t1=5, **options)
    height = solution.z[0, 0]
    found = [x.item() for x in (height, *gradients_of(height, inputs))]
    assert found == pytest.approx([0.01774608, -1.595491, -25.77472, 0.4902264], rel=1e-5)
    times = solution.event_times.flatten(), bounce_times(*inputs, 6)
    assert_same(*([x, gradients_of(x.square().sum(), inputs)] for x in times), 1e-8)
    assert solution.event_t is None or solution.event_t.isnan().all()


def test_balls_with_their_own_clocks():
    inputs = heights, restitutions = leaf([3.0, 0.5, 100]), leaf([0.8, 0.9, 0.5])
    times = drop(*inputs, t1=2.1, per_sample=True).event_times
    assert (~times.isnan()).sum(0).tolist() == [2, 4, 0]
    exact = [bounce_times(heights[i], restitutions[i], 9.8, n) for i, n in enumerate((2, 4))]
    results = times.T[~times.T.isnan()], torch.cat(exact)
    assert_same(*([x, gradients_of(x.square().sum(), inputs)] for x in results), 1e-8)


@every_clock
def test_last_event_ends_the_solve_before_its_reset(per_sample):
    height = leaf([3.0])
    solution = drop(height, t1=math.inf, max_events=3, per_sample=per_sample)
    times = solution.event_t.sum(), bounce_times(height, 0.8, 9.8, 3)[-1]
    assert_same(*([x, gradients_of(x, [height])] for x in times), 1e-9)
    assert len(solution.event_times) == 3
    assert solution.z[0].tolist() == pytest.approx([0, -0.64 * math.sqrt(6 * 9.8)])


def test_event_without_a_reset_ends_a_solve_with_jumps():
    dose, options = leaf(1.0), FINE | {"t_eval": [0.25, 1, 3], "jump_t": [0.5, 2.5]}
    options |= {"on_jump": lambda t, z, index: z + dose, "event": lambda t, z: z - 0.5}
    solution = aca.solve(decay, torch.ones(()), options)
    exact = torch.log(2 * (1 + dose * math.exp(0.5)))
    assert_same(*([x, gradients_of(x, [dose])] for x in (solution.event_t, exact)), 1e-5)
    assert solution.t.tolist() == [0.25, 1]


@pytest.mark.parametrize("sign", [1, -1])
def test_spiking_neuron_in_both_directions_of_time(sign):
    inputs = current, threshold, rest = leaf(2.0), leaf(1.0), leaf(0.2)
    options = FINE | {"event": lambda t, z: z - threshold, "on_event": lambda t, z, fired: rest}
    solution = aca.solve(lambda t, z: sign * (current - z), rest, options, t_eval=[sign * 2.0])
    period = torch.log((current - rest) / (current - threshold))
    exact = sign * period * torch.arange(1, 4), current - (current - rest) * (3 * period - 2).exp()
    for found, expected in zip((solution.event_times, solution.z[0]), exact, strict=True):
        assert_same(*([x, gradients_of(x.sum(), inputs)] for x in (found, expected)), 1e-5)


@pytest.mark.parametrize(
    ("check", "per_sample"),
    [
        (gradcheck, False),
        pytest.param(gradgradcheck, True, marks=pytest.mark.slow),
        pytest.param(gradcheck, True, marks=pytest.mark.slow),
        pytest.param(gradgradcheck, False, marks=pytest.mark.slow),
    ],
)
def test_against_finite_differences(check, per_sample):
    def function(z0, k, level, when, times):
        solution = aca.solve(
            lambda t, z: 1 + k * torch.sin(z + t),
            z0,
            {"method": "midpoint", "h": 0.4, "t1": 1, "t_eval": times, "per_sample": per_sample},
            jump_t=when,
            on_jump=lambda t, z, index: z * k * t,
            event=lambda t, z: z * z - level,
            on_event=lambda t, z, fired: z * k * k - t * level,
        )
        assert len(solution.event_times)
        return solution.z, solution.event_times.nan_to_num()

    inputs = leaf([0.1, 0.45]), leaf(0.6), leaf(0.5), leaf([0.7]), leaf([0.3, 0.75, 0.9])
    assert check(function, inputs, fast_mode=True)


# Replay


@every_batched_mode
@every_clock
@pytest.mark.mostly_slow(3)
def test_dropout_in_the_field_and_in_the_resets(mode, per_sample):
    def scenario(solve):
        func, z0 = Net(nn.Dropout(0.05)), torch.randn(2, 3, requires_grad=True)
        kicks = [nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 3)) for _ in range(2)]
        when, alarm = leaf([0.0, 0.35]), leaf([0.2, 0.4])
        z = solve(
            lambda t, z: func(t[..., None], z),
            z0,
            per_sample=per_sample,
            t_eval=[0.1, 0.5],
            jump_t=when,
            on_jump=lambda t, z, index: z + kicks[0](z),
            event=lambda t, z: t - alarm,
            on_event=lambda t, z, fired: z + kicks[1](z),
        )
        z.sin().sum().backward()
        return z, gradients([z0, when, alarm, *nn.ModuleList([func, *kicks]).parameters()])

    assert_matches_backprop(scenario, mode, 1e-9)


@pytest.mark.parametrize("mode", [{}, {"checkpoints": 1}])
def test_buffers_of_a_reset_are_updated_once(mode):
    def scenario(solve):
        norm = nn.BatchNorm1d(3)
        z = solve(decay, torch.randn(4, 3), jump_t=[0.2, 0.6], on_jump=lambda t, z, index: norm(z))
        z.sin().sum().backward()
        assert norm.num_batches_tracked == 2
        return gradients(norm.parameters()), list(norm.buffers())

    assert_matches_backprop(scenario, mode | {"method": "rk4", "h": 0.25})


@every_gradient
def test_reset_may_write_into_its_state(gradient):
    z0, dose = leaf([1.0, 1]), leaf(2.0)

    def on_jump(t, z, index):
        z[0] += dose
        return z

    z = aca.solve(decay, z0, FINE | gradient, jump_t=[0, 0.5], on_jump=on_jump).z
    exact = z0 / math.e + dose * torch.tensor([math.exp(-1) + math.exp(-0.5), 0])
    assert_same(*([x, gradients_of(x.sum(), [z0, dose])] for x in (z, exact)), 1e-6)
    assert z0.tolist() == [1, 1]


def test_reset_that_changes_between_the_passes_is_refused():
    doses = iter(range(99))
    z = aca.solve(decay, leaf(1.0), jump_t=[0.5], on_jump=lambda t, z, i: z * (2 + next(doses))).z
    with pytest.raises(aca.ReplayError):
        z.backward()


@every_gradient
def test_nan_in_the_rows_that_are_not_due_goes_nowhere(gradient):
    z0, k = leaf([4.0, -1]), leaf(1.0)
    options = gradient | {"jump_t": [[0.5, NAN]], "on_jump": lambda t, z, i: (k * z).sqrt()}
    z = aca.solve(still, z0, options, method="euler", h=0.5, per_sample=True).z
    z.sum().backward()
    assert (z.tolist(), z0.grad.tolist(), k.grad.item()) == ([2, -1], [0.25, 1], 1)


@every_gradient
def test_nan_from_the_reset_of_a_sample_fails_only_that_sample(gradient):
    z0, k = leaf([4.0, -1]), leaf(1.0)
    options = gradient | {"jump_t": [0.5], "on_jump": lambda t, z, index: (k * z).sqrt()}
    solution = aca.solve(
        still, z0, options, method="euler", h=0.5, per_sample=True, on_failure="stop"
    )
    solution.z.sum().backward()
    assert solution.failed.tolist() == [False, True]
    assert (solution.z.tolist(), z0.grad.tolist(), k.grad.item()) == ([2, -1], [0.25, 0], 1)


# Bad calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_event": add_one}, "on_event needs event"),
        ({"on_jump": add_one}, "on_jump needs jump_t"),
        ({"event_direction": 1}, "event_direction needs event"),
        ({"event": decay, "max_events": 2}, "max_events needs on_event"),
        ({"event": decay, "on_event": add_one, "max_events": 0}, "max_events"),
        ({"event": decay, "on_event": add_one, "max_events": 1.5}, "max_events"),
        ({"event": decay, "on_event": add_one, "t1": math.inf}, "t1"),
        ({"event": decay, "on_event": 3}, "on_event"),
        ({"event": decay, "event_direction": 2}, "event_direction"),
        ({"event": decay, "event_direction": [1, -1, 0]}, "one for each"),
        ({"jump_t": [0.5], "on_jump": "add"}, "on_jump"),
        ({"jump_t": [NAN], "on_jump": add_one}, "jump_t"),
        ({"jump_t": [0.5], "on_jump": add_one, "method": "alf"}, "on_jump and method='alf'"),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.solve(decay, torch.ones(2), options)


@pytest.mark.parametrize("name", ["on_jump", "on_event"])
@pytest.mark.parametrize("result", [torch.ones(3), torch.ones(()), (torch.ones(2),) * 2, None])
def test_reset_with_another_shape_or_nesting(name, result):
    when = {"jump_t": [0.5]} if name == "on_jump" else {"event": lambda t, z: t - 0.5}
    with pytest.raises(aca.OptionError, match=name):
        aca.solve(decay, torch.ones(2), when | {name: lambda t, z, which: result})


def test_reset_that_returns_nan():
    with pytest.raises(aca.NonFiniteError) as caught:
        aca.solve(decay, torch.ones(2), jump_t=[0.5], on_jump=lambda t, z, index: z * NAN)
    assert caught.value.t == 0.5


@pytest.mark.parametrize("event", [lambda t, z: z[0].sign(), lambda t, z: z[0].sign() + z[0]])
def test_event_that_jumps_across_zero_goes_on_firing(event):
    sol = aca.solve(
        lambda t, z: torch.stack([z[1], -z[0]]),
        torch.tensor([1.0, 0.0]),
        t1=15,
        rtol=1e-6,
        event=event,
        on_event=lambda t, z, fired: z,
    )
    torch.testing.assert_close(
        sol.event_times, torch.pi * (torch.arange(5) + 0.5), rtol=1e-4, atol=0
    )


def test_tied_components_raise_only_if_a_gradient_is_taken():
    def spikes(current):
        reset = {"event": lambda t, z: z - 1, "on_event": lambda t, z, fired: z * ~fired}
        return aca.solve(lambda t, z: current - z, torch.zeros(2), **reset).event_times

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(spikes(torch.tensor([2.0, 2.0]))) == 1
        assert len(spikes(leaf([2.0, 2.1]))) == 2
    times = spikes(leaf([2.0, 2.0]))
    with pytest.raises(aca.OptionError, match="fire at the same time"):
        times.sum().backward()


TIES = {
    "times": lambda t, z, late: torch.stack([t - 1, 2 - 2 * t, t - late]),
    "clocks": lambda t, z, late: z[1:] - 1,
}


@every_gradient
@pytest.mark.parametrize("event", TIES.values(), ids=TIES)
@pytest.mark.parametrize("way", ["plain", "checkpoint", "learned start"])
@pytest.mark.mostly_slow(9)
def test_tie_that_nothing_learned_moves_has_a_gradient(event, way, gradient):
    k, dose, late = leaf(0.7), leaf(2.0), leaf(5.0)
    t0 = leaf(0.0) if way == "learned start" and event is TIES["times"] else 0.0
    seen = []
    k.register_hook(seen.append)

    def end(k):
        solution = aca.solve(
            lambda t, z: torch.cat([-k * z[:1], torch.ones(2)]),
            torch.tensor([1.0, 0, 0]),
            gradient,
            t0=t0,
            t1=2,
            event=lambda t, z: event(t, z, late),
            on_event=lambda t, z, fired: torch.cat([z[:1] + dose, z[1:]]),
        )
        assert solution.stats.nfe_backward == 0
        return solution.z[0]

    (checkpoint(end, k, use_reentrant=False) if way == "checkpoint" else end(k)).backward()
    expected = [-2 * math.exp(-1.4) - 2 * math.exp(-0.7), math.exp(-0.7)]
    assert [k.grad.item(), dose.grad.item()] == pytest.approx(expected, 1e-4)
    assert len(seen) == 1


@every_gradient
@pytest.mark.parametrize("moved", [0, 1])
def test_tie_raises_whichever_component_is_moved(moved, gradient):
    alarms = [torch.tensor(1.0), torch.tensor(1.0)]
    alarms[moved].requires_grad_()
    reset = {"event": lambda t, z: t - torch.stack(alarms), "on_event": lambda t, z, fired: z + 1}
    z = aca.solve(lambda t, z: -z, torch.ones(()), gradient | reset, t1=2).z
    with pytest.raises(aca.OptionError, match="fire at the same time"):
        z.backward()


@pytest.mark.parametrize("rate", [1e-7, 1e7])
def test_moved_tie_raises_in_any_unit_of_time(rate):
    speeds = torch.full((2,), math.log(rate), dtype=torch.float32, requires_grad=True).exp()
    reset = {"event": lambda t, z: z - 1, "on_event": lambda t, z, fired: z * ~fired}
    z = aca.solve(lambda t, z: speeds, torch.zeros(2).float(), reset, t1=1.5 / rate).z
    with pytest.raises(aca.OptionError, match="fire at the same time"):
        z[0].backward()


def test_reset_that_expects_args_is_told_that_it_gets_none():
    with pytest.raises(TypeError, match="gives on_jump 3 arguments, and never the option args"):
        aca.solve(
            lambda t, z, k: -k * z,
            torch.ones(()),
            args=(2.0,),
            jump_t=[0.5],
            on_jump=lambda t, z, index, k: z + k,
        )
