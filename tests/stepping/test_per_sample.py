"""With `per_sample`, each sample's results and gradients are those of solving it alone."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aca
from benchmarks import hidden as hard
from tests.helpers import (
    GRADIENTS,
    Net,
    assert_matches_backprop,
    assert_same,
    every_batched_mode,
    every_gradient,
    gradients,
    gradients_of,
    leaf,
    quick,
    steps_for,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]

NAN = math.nan
FINE = {"rtol": 1e-7, "atol": 1e-9}
solve = partial(aca.solve, per_sample=True)


def decay(t, z):
    return -z


# Known values


@every_gradient
def test_logistic_growth_at_each_samples_own_times(gradient):
    r, z0 = leaf(1.2), leaf([0.1, 0.4, 1.5])
    times = torch.tensor([[0.3, 1.1, 2], [0.7, 0.9, 3.5], [0.2, 1.6, 1.6]]).T
    solution = solve(lambda t, z: r * z * (1 - z), z0, FINE | gradient, t_eval=times)
    solution.z.sum().backward()
    found = [solution.z.sum().item(), r.grad.item(), *z0.grad.tolist()]
    assert found == pytest.approx([6.687287, 0.9329740, 6.371295, 2.015262, 0.7863268], rel=1e-5)
    assert torch.equal(solution.t, times)
    assert solution.reached.all()
    assert solution.failed.tolist() == [False] * 3


def test_hard_sample_is_not_drowned_by_easy_ones():
    w = torch.full((10_001,), 0.5)
    w[0] = 20
    own, shared, alone = (
        aca.solve(lambda t, z, w: w * torch.cos(w * t) * z, w * 0 + 1, options, args=(w,)).z[0]
        for w, per_sample in ((w, True), (w, False), (w[:1], False))
        for options in [{"t1": 2, "rtol": 1e-4, "per_sample": per_sample}]
    )
    assert_same(own, alone, 1e-8)
    assert own.item() == pytest.approx(2.106680, rel=0.01)
    assert shared.item() != pytest.approx(2.106680, rel=0.05)


# Against the ordinary loop

PROPERTY_METHODS = ["dopri5", "tsit5", "bosh3", "dopri8", "rodas5p", "rk4", "euler"]
EXTRAS = ["t_eval", "jump_t", "step_t", "event", "h"]


def check_against_solving_alone(seed, batch, size, method, gradient, extras):
    torch.manual_seed(seed)
    weight, rate, z0 = 0.7 * torch.randn(size, size), torch.randn(batch), torch.randn(batch, size)
    t0 = torch.randn(batch)
    span = (0.3 + torch.rand(batch)) * torch.randn(batch).sign()
    level = 0.1 + torch.rand(batch)

    def table(rows):
        times = t0 + span * torch.rand(rows, batch).sort(0).values
        return times.masked_fill(
            torch.arange(rows)[:, None] >= torch.randint(1, rows + 1, (batch,)), NAN
        )

    times = {"t0": t0, "t1": t0 + span} | {k: table(3) for k in EXTRAS[:3] if k in extras}
    options = steps_for(method) | GRADIENTS[gradient] | {"switches": False}  # jump_t names it
    if "h" in extras:
        times["h"] = 0.2 + 0.2 * torch.rand(batch)
    if "rtol" in options:
        options["gradient_rtol"] = math.inf  # the two loops refine by different substeps
    inputs = [x.requires_grad_() for x in (weight, rate, z0, level, *times.values())]
    switch = times["jump_t"][0].detach() if "jump_t" in times else t0.detach() - 9

    def run(i):
        def func(t, z):
            forcing = torch.sin(3 * t * rate[i]) + (t > switch[i])
            return torch.tanh(z @ weight) + forcing[..., None]

        own = {name: x[..., i] for name, x in times.items()}
        if isinstance(i, int):
            own = {name: x[~x.isnan()] if x.dim() else x for name, x in own.items()}
        if "event" in extras:
            own["event"] = lambda t, z: (z - z0[i].detach()).square().sum(-1) - level[i] ** 2
        return aca.solve(func, z0[i], options | own, per_sample=not isinstance(i, int))

    together, loss, expected_loss = run(slice(None)), 0, 0
    for i in range(batch):
        alone, reached = run(i), together.reached[..., i]
        found = [together.z[..., i, :], together.t[..., i]]
        found = [x[reached] for x in found] if "t_eval" in extras else found
        expected = [alone.z, alone.t]
        if alone.event_t is not None:
            found, expected = [*found, together.event_t[i]], [*expected, alone.event_t]
        elif "event" in extras:
            assert together.event_t[i].isnan()
        assert_same(found, expected, 1e-7)
        loss = loss + sum((x + i).sin().sum() for x in found)
        expected_loss = expected_loss + sum((x + i).sin().sum() for x in expected)
    assert_same(gradients_of(loss, inputs), gradients_of(expected_loss, inputs), 1e-6)


problems = given(
    seed=st.integers(0, 10_000),
    batch=st.integers(1, 3),
    size=st.integers(1, 3),
    method=st.sampled_from(PROPERTY_METHODS),
    gradient=st.sampled_from(["aca", "backprop", "stagewise", "checkpoints"]),
    extras=st.sets(st.sampled_from(EXTRAS)),
)


@pytest.mark.parametrize("examples", quick([30, 200], 30))
def test_each_sample_is_solved_as_if_alone(examples):
    settings(max_examples=examples)(problems(check_against_solving_alone))()


@pytest.mark.parametrize("method", ["dopri5", "rodas5p", "rk4"])
def test_batch_as_large_as_every_other_axis(method):
    check_against_solving_alone(1, 3, 3, method, "aca", EXTRAS)


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_against_finite_differences(check):
    def function(z0, k, t0, h, times):
        options = {"method": "midpoint", "h": h, "t0": t0, "t1": torch.tensor([1.0, -0.7])}
        return solve(lambda t, z: torch.sin(k * z + t), z0, options, t_eval=times).z

    times = leaf([[0.3, -0.2], [0.9, -0.6]])
    inputs = leaf([0.5, 1.0]), leaf(0.8), leaf([0.1, 0.05]), leaf([0.35, 0.45]), times
    assert check(function, inputs, fast_mode=True)


def test_each_sample_has_its_own_grid():
    grid = leaf([[0, 1], [0.3, 0.5], [0.4, NAN], [1, NAN]])
    z = solve(decay, torch.ones(2), method="euler", grid=grid).z
    expected = torch.stack([(1 - grid[:, 0].diff()).prod(), 1 - (grid[1, 1] - grid[0, 1])])
    assert_same(
        [z, gradients_of(z.sum(), [grid])], [expected, gradients_of(expected.sum(), [grid])]
    )


def test_tolerances_and_norm_of_each_sample():
    rtol, z0 = torch.tensor([[1e-2], [1e-6]]), torch.tensor([[1.0, 2], [1, 2]])
    options = {"t1": 3, "norm": lambda error: error.abs().amax(-1)}
    alone = [aca.solve(decay, z0[i], options, rtol=rtol[i]).z for i in range(2)]
    assert_same(solve(decay, z0, options, rtol=rtol).z, torch.stack(alone), 1e-9)


def test_stats_count_turns_and_callback_sees_every_sample():
    calls, t1 = [], torch.tensor([0.5, 1.0])
    options = {"method": "euler", "h": 0.25, "callback": lambda *facts: calls.append(facts)}
    stats = solve(decay, torch.ones(2), options, t1=t1).stats
    assert (stats.accepted, stats.rejected, stats.nfe_forward) == (4, 0, 4)
    assert stats.step_times == [0, 0.25, 0.5, 0.75, 1]
    t, h, z, accepted = (x.tolist() for x in calls[-1])
    assert (t, h, z, accepted) == ([0.5, 0.75], [0, 0.25], [0.75**2, 0.75**3], [False, True])


# Outputs that are not reached


@every_gradient
def test_padding_repeats_the_last_output_without_a_gradient(gradient):
    z0, times = leaf([1.0, 2, 3]), leaf([[0.5, 1, NAN], [1, NAN, NAN]])
    solution = solve(decay, z0, FINE | gradient, t_eval=times)
    assert solution.reached.tolist() == [[True, True, False], [True, False, False]]
    assert torch.equal(solution.t.isnan(), times.isnan())
    assert solution.z[1, 1] == solution.z[0, 1]
    assert solution.z[:, 2].tolist() == [3, 3]
    exact = torch.where(solution.reached, z0 * (-times.nan_to_num()).exp(), 0).sum()
    assert_same(*(gradients_of(x, [z0, times]) for x in (solution.z.sum(), exact)), 1e-6)


def test_each_sample_stops_at_its_own_event():
    z0 = leaf([1.0, 2, 9, 0.5])
    solution = solve(decay, z0, FINE, t_eval=[0.5, 1, 2], event=lambda t, z: z - 0.5)
    assert solution.reached.sum(0).tolist() == [1, 2, 3, 0]
    expected = [math.log(2), math.log(4), NAN, 0]
    assert solution.event_t.tolist() == pytest.approx(expected, rel=1e-6, nan_ok=True)
    assert solution.event_times[0].tolist() == pytest.approx(expected, rel=1e-6, nan_ok=True)
    assert solution.z[:, 0].tolist() == pytest.approx([math.exp(-0.5)] * 3)
    assert solution.evaluate(solution.event_t)[[0, 1, 3]].tolist() == pytest.approx([0.5] * 3)
    solution.event_t.nansum().backward()
    assert z0.grad.tolist() == pytest.approx([1, 0.5, 0, 0], rel=1e-5)


def test_open_ended_samples_in_both_directions():
    options = FINE | {"t1": torch.tensor([math.inf, -math.inf]), "event": lambda t, z: z - 1}
    event_t = solve(decay, torch.tensor([2, 0.5]), options).event_t
    assert event_t.tolist() == pytest.approx([math.log(2), -math.log(2)])


@pytest.mark.parametrize("method", ["dopri5", "rk4", "rodas5p"])
@pytest.mark.parametrize("lengths", [[0.0, 0.0], [0.0, 0.5]])
def test_empty_span(method, lengths):
    z0, t0, t1 = leaf([1.0, 2]), leaf([0.0, 0.0]), leaf(lengths)
    z = solve(decay, z0, steps_for(method), t0=t0, t1=t1).z
    assert z[0] == 1
    assert_same([x[0].item() for x in gradients_of(z.sum(), [z0, t0, t1])], [1.0, 1.0, -1.0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "rk4", "h": 0.5},
        {"method": "rodas5p"},
        {"event": lambda t, z: z[:, 0]},
        {"jump_t": [0.5], "on_jump": lambda t, z, index: z + 1},
    ],
)
def test_empty_batch(options):
    z0 = torch.ones(0, 3, requires_grad=True)
    solution = solve(decay, z0, options, t_eval=[0.5, 1])
    assert (solution.z.shape, solution.reached.shape) == ((2, 0, 3), (2, 0))
    solution.z.sum().backward()


# With the other features


class SampleNet(Net):
    def forward(self, t, z):
        return super().forward(t[:, None], z)


@every_batched_mode
def test_dropout_and_a_penalty_on_the_gradient(mode):
    def scenario(solve):
        func, z0 = SampleNet(nn.Dropout(0.05)), torch.randn(3, 3, requires_grad=True)
        times = leaf([[0.1, 0.3, -0.2], [0.5, NAN, -0.4]])
        loss = solve(func, z0, per_sample=True, t_eval=times).sin().sum()
        (slope,) = torch.autograd.grad(loss, z0, create_graph=True)
        (loss + slope.square().sum()).backward()
        return gradients([z0, times, *func.parameters()])

    assert_matches_backprop(scenario, mode, 1e-9)


@every_gradient
def test_dense_output(gradient):
    z0, k, times = leaf([1.0, 2]), leaf([1.0, 3]), leaf([[0.9, -0.1], [0.2, -0.5], [0.0, NAN]])
    t1 = torch.tensor([1, -0.5])
    solution = solve(lambda t, z: -k * z, z0, FINE | gradient, t1=t1, dense_output=True)
    found, exact = solution.evaluate(times), z0 * torch.exp(-k * times.nan_to_num(-0.5))
    assert_same(found, exact, 1e-6)
    losses = found.sum(), exact[~times.isnan()].sum()
    assert_same(*(gradients_of(x, [z0, k, times]) for x in losses), 1e-5)
    assert_same(solution.evaluate(0), z0)
    with pytest.raises(aca.OptionError, match="sample 1"):
        solution.evaluate(0.5)


@pytest.mark.parametrize("gradient", ["aca", "stagewise", "backprop"])
def test_nested_state_with_a_complex_member(gradient):
    w, t1 = leaf([1.0, 4]), leaf([1.0, 0.5])
    z0 = {"wave": torch.ones(2, 2, 3, dtype=torch.cdouble), "rest": (torch.ones(2).float(),)}

    def func(t, z):
        return {"wave": 1j * w[:, None, None] * z["wave"], "rest": (-z["rest"][0],)}

    z = solve(func, z0, t1=t1, rtol=1e-6, gradient=gradient).z
    found, exact = z["wave"][:, 1, 2], torch.exp(1j * w * t1)
    assert_same([found, z["rest"][0]], [exact, (-t1).exp().float()], 1e-5)
    assert_same(*(gradients_of(x.imag.sum(), [w, t1]) for x in (found, exact)), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_low_precision(dtype):
    z0, times = torch.ones(2, dtype=dtype, requires_grad=True), torch.tensor([[0.5, 0.1], [1, 2]])
    z = solve(decay, z0, t_eval=times.float()).z
    z[-1].sum().backward()
    assert z.dtype == z0.grad.dtype == dtype
    assert_same([z.double(), z0.grad.double()], [(-times).exp(), (-times[-1]).exp()], 4e-3)


def test_block_and_odeint():
    func, z0, times = SampleNet(), torch.randn(2, 3), torch.tensor([[0, 0.2], [1, -0.5]])
    options = {"rtol": 1e-7, "atol": 1e-9}
    expected = torch.stack(
        [
            aca.solve(partial(Net.forward, func), z0[i], options, t0=t[0], t_eval=t).z
            for i, t in enumerate(times.T)
        ],
        1,
    )
    block = aca.ODEBlock(func, options, per_sample=True, t0=times[0], t_eval=times)
    assert_same(block(z0), expected, 1e-8)
    for odeint in (aca.odeint, aca.odeint_adjoint):
        found = odeint(func, z0, times, rtol=1e-7, atol=1e-9, options={"per_sample": True})
        assert_same(found, expected, 1e-4)
        losses = found.sum(), expected.sum()
        assert_same(*(gradients_of(x, list(func.parameters())) for x in losses), 1e-3)


def test_samples_with_a_constraint():
    k, options = leaf([30.0, 2.0]), {"method": "rodas5p", "mass": [1.0, 0], "rtol": 1e-5}

    def func(t, z):
        return torch.stack([k * (1 - z[:, 0]), z[:, 1] - t * z[:, 0]], -1)

    t1 = leaf([0.1, 0.5])
    found, exact = (
        solve(func, torch.zeros(2, 2), options, t1=t1).z[:, 1],
        t1 * (1 - (-k * t1).exp()),
    )
    assert_same(*([x, gradients_of(x.sum(), [k, t1])] for x in (found, exact)), 1e-4)


@pytest.mark.parametrize("mass", quick([None, [1.0, 1, 0]], None))
def test_stiff_kinetics(mass):
    log_k = torch.tensor([[0.05, 2e7, 8e3], [0.001, 1, 1], [0.1, 1e3, 10]]).log().requires_grad_()

    def func(t, z):
        (a, b, c), (k1, k2, k3) = z.unbind(-1), log_k.exp().unbind(-1)
        last = k2 * b * b if mass is None else a + b + c - 1
        return torch.stack([k3 * b * c - k1 * a, k1 * a - k2 * b * b - k3 * b * c, last], -1)

    options = {"method": "rodas5p", "rtol": 1e-4, "atol": 1e-9, "mass": mass}
    solution = solve(func, torch.eye(3)[[0, 0, 0]], options, t1=torch.tensor([200, 1, 0.1]))
    solution.z[0, 0].backward()
    assert solution.z[0].tolist() == pytest.approx([0.4798459, 5.614243e-6, 0.5201484], rel=1e-3)
    assert log_k.grad[0].tolist() == pytest.approx([-0.2362581, -0.1101796, 0.2203616], rel=1e-3)
    assert not log_k.grad[1:].any()
    assert solution.stats.jacobians <= solution.stats.accepted + solution.stats.rejected


# Refinement

HIDDEN = hard.CASES | {"steady": partial(hard.steady, 60), "heat": partial(hard.heat, 29)}


def beside_healthy_samples(case, **options):
    """The case is sample 1 of 3. Returns the solution, and the rate of the other two."""
    rate = leaf(1.0)

    def func(t, z):
        return torch.stack([-rate * z[0], case.func(t[1], z[1]), rate * z[2].cos()])

    z0 = torch.stack([torch.ones_like(case.z0), case.z0, torch.zeros_like(case.z0)])
    return solve(func, z0, t1=torch.tensor([1, case.t1, -1.0]), **options), rate


@pytest.mark.parametrize(
    "name", [name for name in HIDDEN if name != "ring"]
)  # the slow test has it
@pytest.mark.mostly_slow(3)
def test_gradient_that_the_steps_do_not_resolve(name):
    case = HIDDEN[name]()
    solution, _ = beside_healthy_samples(case)
    assert case.error(solution.z[1]) < 0.02


@pytest.mark.parametrize(
    "options", [{}, {"checkpoints": 2}, {"gradient": "stagewise"}, {"method": "rodas5p"}]
)
@pytest.mark.mostly_slow(3)
def test_refining_one_sample_leaves_the_others_right(options):
    case = hard.pendulum()
    solution, rate = beside_healthy_samples(case, **options)
    found = gradients_of(solution.z[:, 0].sum(), [case.wrt, rate])
    assert_same(found, [case.truth, torch.tensor(-math.exp(-1) - 1 / math.cosh(1))], 4e-3)


@pytest.mark.parametrize("name", quick(hard.CASES, "forcing"))
def test_refinement_at_full_size_and_tight_tolerances(name):
    case = hard.CASES[name]()
    assert case.error(beside_healthy_samples(case)[0].z[1]) < 0.02
    solution, _ = beside_healthy_samples(case, rtol=1e-7, atol=1e-10, gradient_rtol=1e-6)
    assert case.error(solution.z[1]) < 1e-4


@pytest.mark.parametrize("reading", ["t_eval", "dense_output", "event"])
def test_refinement_of_what_is_read_inside_a_step(reading):
    z0, times = leaf([0.0, 1.0]), torch.tensor([[4, 0.5]])
    given = {"t_eval": times, "dense_output": True, "event": lambda t, z: t - times[0]}
    solution = solve(lambda t, z: -2 * z, z0, {reading: given[reading]}, t1=5)
    (solution.evaluate(times) if reading == "dense_output" else solution.z).sum().backward()
    assert z0.grad.tolist() == pytest.approx([math.exp(-8), math.exp(-1)], rel=0.02)


def test_healthy_samples_are_not_refined():
    solution = solve(SampleNet(), torch.randn(8, 3), t1=1 + torch.rand(8))
    solution.z.square().sum().backward()
    assert solution.stats.refined == 0


@pytest.mark.parametrize("create_graph", [False, True])
def test_odeint_refines_a_sample_at_rest(create_graph):
    z0 = leaf([1.0, 0.0])
    z = aca.odeint(lambda t, z: -2 * z, z0, torch.tensor([0.0, 5]), options={"per_sample": True})
    (found,) = torch.autograd.grad(z[1].sum(), z0, create_graph=create_graph)
    assert found.tolist() == pytest.approx([math.exp(-10)] * 2, rel=0.01)
