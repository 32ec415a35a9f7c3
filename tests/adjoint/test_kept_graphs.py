"""Graphs that the forward pass keeps: under `memory_budget`, and in `odeint`."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aca
from aca._compile.inductor.tensors import AddingGraph
from benchmarks.memory import measure
from tests.helpers import Net, assert_same, gradients_of, leaf, least_budget

pytestmark = pytest.mark.usefixtures("float64")

AMPLE = {"memory_budget": "1GB"}
LOOSE = {"rtol": 1e-3, "atol": 1e-3}
STEPS = {
    "dopri5": LOOSE | {"h": 5.0, "t1": 5.0},  # which starts with rejections
    "outputs": LOOSE | {"method": "tsit5", "t_eval": [0.3, 1.1, 2.0], "jump_t": [0.7]},
    "embedded": {"method": "heun_euler", "rtol": 0.1, "atol": 0.1},
    "dopri8": LOOSE | {"method": "dopri8", "t_eval": [0.3, 1.1, 2.0], "max_step": 0.4},
    "bosh3": LOOSE | {"method": "bosh3", "h": 2.0, "t_eval": [0.3, 2.0]},
    "rk4": {"method": "rk4", "h": 0.2},
    "leapfrog": {"method": "alf_fixed", "h": 0.2},
    "per_sample": LOOSE | {"per_sample": True, "max_step": 0.2},
    "resets": LOOSE | {"jump_t": [0.5], "on_jump": lambda t, z, _: z.sin()},
    "event": LOOSE | {"t1": 3.0, "event": lambda t, z: t - 1.3 + 0.01 * z.sum()},
}


def train(make_field, options, **more):
    torch.manual_seed(1)
    func, z0 = make_field(), torch.randn(4, 3, requires_grad=True)
    solution = aca.solve(func, z0, options, **more)
    found = torch.autograd.grad(solution.z.square().sum(), [z0, *func.parameters()])
    return solution.stats, [solution.z, *found, *func.buffers(), torch.get_rng_state()]


@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize("steps", STEPS)
def test_results_and_side_effects_are_those_of_recomputing(steps, has_effects):
    layers = [nn.Dropout(1e-3), *[nn.BatchNorm1d(8)] * (steps != "per_sample")] * has_effects
    field = lambda: Net(*copy.deepcopy(layers))  # noqa: E731
    (kept, found), (plain, expected) = (train(field, STEPS[steps] | x) for x in (AMPLE, {}))
    assert_same(found, expected)
    assert (kept.refined, plain.kept) == (plain.refined, 0)
    assert kept.kept >= kept.accepted - 2
    assert kept.nfe_backward < plain.nfe_backward


@pytest.mark.parametrize("steps", [{"method": "rk4", "h": 0.1}, LOOSE | {"max_step": 0.1}])
def test_more_room_keeps_more_steps_and_the_budget_holds(steps, device):
    func, z0 = Net(nn.Tanh(), size=16, width=256).to(device), torch.randn(64, 16, device=device)
    least, stats = least_budget(func, z0, steps), []

    def step(budget):
        solution = aca.solve(func, z0, steps, memory_budget=budget)
        torch.autograd.grad(solution.z.sum(), list(func.parameters()))
        stats.append(solution.stats)

    for budget in (least, 2 * least, 4 * least, 20 * least):
        assert measure(lambda budget=budget: step(budget), device).peak <= budget
    kept = [x.kept for x in stats]
    assert kept == sorted(kept)
    assert kept[0] < kept[2] < kept[3] == stats[3].accepted
    assert stats[3].nfe_backward <= 2


@pytest.mark.parametrize(
    ("method", "factor"),
    [("dopri5", 2.5), ("dopri5", 4), pytest.param("bosh3", 2.5, marks=pytest.mark.slow)],
)
def test_kept_graphs_give_way_to_a_step_that_is_split(method, factor):
    net, z0 = Net(nn.Tanh(), size=16, width=256), torch.zeros(64, 16, requires_grad=True)
    rest, stats = net.layers(z0).detach(), []
    func = lambda t, z: net.layers(z) - rest + 8 * (z.roll(1, 1) - z.roll(-1, 1))  # noqa: E731
    options = {"method": method, "max_step": 0.3, "t_eval": [0.5, 1.1, 1.5], "rtol": 1e-3}
    budget = int(factor * least_budget(func, z0, options))

    def step():
        solution = aca.solve(func, z0, options, memory_budget=budget)
        torch.autograd.grad(solution.z[..., 0].sum(), [z0, *net.parameters()])
        stats.append(solution.stats)

    assert measure(step).peak <= budget
    assert stats[0].refined
    assert stats[0].kept


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize(
    "field",
    [
        lambda z, w: -z * (z @ w).detach().requires_grad_().sin().mean(1, keepdim=True),
        lambda z, w: (z @ w)[:, :16],
    ],
    ids=["own leaf", "view"],
)
def test_budget_counts_all_that_an_evaluation_keeps_alive(field, factor):
    w, z0 = (0.1 * torch.randn(16, 512)).requires_grad_(), torch.randn(64, 16, requires_grad=True)
    func, options = (lambda t, z: field(z, w)), {"method": "rk4", "h": 0.1}
    budget = factor * least_budget(func, z0, options)
    step = lambda: aca.solve(func, z0, options, memory_budget=budget).z.sum().backward()  # noqa: E731
    assert measure(step).peak <= budget


def test_no_graph_is_kept_inside_an_outer_checkpoint():
    block = aca.ODEBlock(Net(), STEPS["rk4"] | AMPLE)
    checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=False)
    assert block.stats.kept == 0


def test_batched_cotangents_do_not_enter_compiled_graphs(graphs, monkeypatch):
    z0, k = leaf([1.0, 1.0]), leaf([1.0, 2.0])
    z = aca.solve(lambda t, z: -k * z, z0, method="rk4", h=0.05, compile="inductor").z
    monkeypatch.setattr(AddingGraph, "run", None)  # Inductor's kernels could not read them
    (found,) = torch.autograd.grad(z, z0, torch.eye(2), is_grads_batched=True)
    assert_same(found, (-k.detach()).exp().diag(), 1e-5)


def test_member_that_the_loss_never_reaches_has_no_gradient():
    a, b, z0 = leaf(0.5), leaf(2.0), (leaf(1.0), leaf(0.0))
    z = aca.solve(lambda t, z: (-a * z[0], b * z[1].sqrt()), z0, STEPS["rk4"] | AMPLE).z
    of_a, of_b = torch.autograd.grad(z[0], [a, b], allow_unused=True)
    assert of_a.item() == pytest.approx(-math.exp(-0.5), 1e-5)
    assert of_b is None


def by_budget(func, z0, t1):
    return aca.solve(func, z0, AMPLE, t1=t1).z


def by_odeint(func, z0, t1):
    return aca.odeint(func, z0, torch.tensor([0.0, t1]), rtol=1e-6)[-1]


def by_compiled_budget(func, z0, t1):
    solution = aca.solve(func, z0, AMPLE, t1=t1, compile="inductor")
    assert solution.stats.backend == "inductor"
    return solution.z


both = pytest.mark.parametrize("solve", [by_budget, by_odeint])
all_three = pytest.mark.parametrize("solve", [by_budget, by_odeint, by_compiled_budget])


@all_three
def test_gradient_at_rest_is_still_refined(solve, graphs):
    z0, matrix = leaf([0.0, 0.0]), torch.tensor([[0.0, 3], [-3, 0]])
    z = solve(lambda t, z: matrix @ z, z0, 10.0)
    assert_same(gradients_of(z[0], [z0])[0], torch.tensor([math.cos(30), math.sin(30)]), 1e-2)


@both
@pytest.mark.mostly_slow(2)
def test_faint_forcing_is_still_refined(solve):
    gain = leaf(0.0)
    z = solve(lambda t, z: -0.01 * z + gain * (200 * t).sin() ** 2, leaf(1.0), 2.0)
    assert gradients_of(z, [gain])[0].item() == pytest.approx(50 * (1 - math.exp(-0.02)), 1e-2)


@both
@pytest.mark.parametrize("start", ["leaf", "constant", "computed"])
def test_non_leaves_get_their_gradients_once_and_hooks_fire_once(solve, start):
    a, seen = leaf(0.5), []
    rate = a * a
    z0 = {"leaf": leaf(0.5), "constant": torch.tensor(0.5), "computed": 1 * a}[start]
    for x in (a, rate, *([z0] if start == "leaf" else [])):
        x.register_hook(seen.append)
    solve(lambda t, z: -(rate + a) * z, z0, 1.0).backward()
    assert a.grad.item() == pytest.approx(math.exp(-0.75) * ((start == "computed") - 1), abs=1e-5)
    assert len(seen) == 2 + (start == "leaf")


@both
def test_tensor_that_is_first_used_late(solve):
    early, late = leaf(1.0), leaf(2.0)
    z = solve(lambda t, z: -z * (late if t.item() > 0 else early), torch.ones(()), 1.0)
    assert gradients_of(z, [late])[0].item() == pytest.approx(-math.exp(-2), 1e-3)


def test_constant_that_is_written_into_after_the_forward_pass():
    a, gain = leaf(0.5), torch.ones(())
    z = aca.solve(lambda t, z: -a * z * gain, torch.ones(()), STEPS["rk4"] | AMPLE).z
    gain.mul_(2)
    assert gradients_of(z, [a])[0].item() == pytest.approx(-math.exp(-0.5), 1e-5)


def test_value_that_the_field_keeps_late_is_sealed():
    class Logging(Net):
        def forward(self, t, z):
            slope = super().forward(t, z)
            if t.item() > 0.5:
                self.penalty = slope.square().sum()
            return slope

    func = Logging()
    z = aca.solve(func, torch.ones(3), STEPS["rk4"] | AMPLE).z
    with pytest.raises(aca.ReplayError):
        (z.sum() + func.penalty).backward()


def test_weight_that_is_changed_behind_autograds_back_is_an_error():
    func = Net()
    z = aca.solve(func, torch.ones(3), STEPS["rk4"] | AMPLE).z
    func.layers[0].weight.data.mul_(2)
    with pytest.raises(aca.ReplayError):
        z.sum().backward()


@pytest.mark.parametrize("more", [{}, {"per_sample": True}])
def test_budget_with_compile(more, graphs):
    options = LOOSE | more | {"method": "heun_euler", "max_step": 0.1}
    expected = train(Net, options)[1]
    least = least_budget(Net(), torch.ones(4, 3), options)
    for budget in (least, "1GB"):
        assert_same(train(Net, options, compile=True, memory_budget=budget)[1], expected, 1e-9)


class InPlace(Net):
    def forward(self, t, z):
        slope = super().forward(t, z)
        slope[:, 0] += t.cos()
        return slope.mul_(2).tanh_()


def test_compiled_steps_keep_no_graphs(graphs):
    options = STEPS["bosh3"] | {"compile": "inductor"}
    ample, found = train(InPlace, options | AMPLE)
    plain, expected = train(InPlace, options)
    assert_same(found, expected)
    assert ample.kept == 0
    assert ample.nfe_backward == plain.nfe_backward


def test_compiled_budget_with_learned_times_and_a_second_pass(graphs):
    a, t = leaf(0.5), leaf([0.4, 1.0])
    solution = aca.solve(
        lambda t, z: -a * z, leaf(1.0), AMPLE, method="rk4", h=0.1, t_eval=t, compile="inductor"
    )
    z = (-a * t).exp().detach()
    for _ in range(2):
        found = torch.autograd.grad(solution.z.sum(), [a, t], retain_graph=True)
        assert_same(list(found), [-(t * z).sum().detach(), -0.5 * z], 1e-4)


@pytest.mark.parametrize(
    "graphs", ["traced", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True
)
def test_budget_limits_the_checkpoints_of_compiled_steps(graphs):
    func, z0 = Net(nn.Tanh(), size=16, width=256), torch.randn(64, 16)
    options = LOOSE | {"method": "bosh3", "max_step": 0.05, "compile": "inductor"}
    expected = gradients_of(aca.solve(func, z0, options).z.sum(), list(func.parameters()))
    least = least_budget(func, z0, options)
    slots = []

    def step(budget):
        solution = aca.solve(func, z0, options, memory_budget=budget)
        assert_same(gradients_of(solution.z.sum(), list(func.parameters())), expected)
        assert solution.stats.backend == "inductor"
        slots.append(solution.stats.checkpoints)

    for budget in (8 * least, 40 * least):
        step(budget)
        assert measure(lambda budget=budget: step(budget)).peak <= budget
    assert slots[0] < slots[-1]


@pytest.mark.parametrize(("z0_has_grad", "most"), [(True, 0), (False, 7)])
def test_odeint_checks_its_steps_without_taking_them_again(z0_has_grad, most):
    func, calls = Net(width=512), bytearray()
    func.register_forward_hook(lambda *_: calls.append(0))
    z0, t = torch.randn(4, 3, requires_grad=z0_has_grad), torch.linspace(0, 3, 4)
    weights, keywords = list(func.parameters()), {"rtol": 1e-6, "atol": 1e-8}
    loss, before = aca.odeint(func, z0, t, **keywords).square().sum(), len(calls)
    found = gradients_of(loss, weights)
    assert len(calls) - before <= most
    expected = aca.odeint(func, z0, t, **keywords, options={"gradient": "backprop"})
    assert_same(found, gradients_of(expected.square().sum(), weights))


@pytest.mark.parametrize("more", [{}, {"per_sample": True}])
def test_error_in_the_field_frees_the_kept_graphs(more):
    net = Net()
    inputs = []

    def func(t, z):
        if t.max() > 0.9:
            raise torch.OutOfMemoryError
        inputs.append(weakref.ref(z))
        return net.layers(z)

    with pytest.raises(torch.OutOfMemoryError) as caught:
        aca.solve(func, torch.ones(2, 3), AMPLE | more, method="rk4", h=0.1)
    assert caught.tb is not None  # which holds the frames of the solve
    assert len(inputs) > 30
    assert not any(reference() is not None for reference in inputs)


def test_budget_means_nothing_to_a_solve_without_a_gradient(graphs):
    for compile, backend in ((False, "eager"), ("inductor", "inductor")):
        solution = aca.solve(lambda t, z: -z, torch.ones(2), memory_budget=100, compile=compile)
        assert solution.stats.backend == backend
        assert_same(solution.z, torch.full((2,), math.exp(-1)), 1e-5)
