"""Graphs that the forward pass keeps: under `memory_budget`, and in `odeint`."""

import copy
import math

import pytest
import torch
from torch import nn

import aca
from benchmarks.memory import measure
from tests.helpers import Net, assert_same, gradients_of, leaf, least_budget

pytestmark = pytest.mark.usefixtures("float64")

AMPLE = {"memory_budget": "1GB"}
LOOSE = {"rtol": 1e-3, "atol": 1e-3}
STEPS = {
    "dopri5": LOOSE | {"h": 5.0, "t1": 5.0},  # which starts with rejections
    "outputs": LOOSE | {"method": "tsit5", "t_eval": [0.3, 1.1, 2.0], "jump_t": [0.7]},
    "embedded": {"method": "heun_euler", "rtol": 0.1, "atol": 0.1},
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


@pytest.mark.parametrize("steps", STEPS)
def test_results_and_side_effects_are_those_of_recomputing(steps):
    layers = [] if steps == "per_sample" else [nn.BatchNorm1d(8), nn.Dropout(1e-3)]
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
    assert kept[0] == 0 < kept[2] < kept[3] == stats[3].accepted
    assert stats[3].nfe_backward <= 2


def by_budget(func, z0, t1):
    return aca.solve(func, z0, AMPLE, t1=t1).z


def by_odeint(func, z0, t1):
    return aca.odeint(func, z0, torch.tensor([0.0, t1]), rtol=1e-6)[-1]


both = pytest.mark.parametrize("solve", [by_budget, by_odeint])


@both
def test_gradient_at_rest_is_still_refined(solve):
    z0, matrix = leaf([0.0, 0.0]), torch.tensor([[0.0, 3], [-3, 0]])
    z = solve(lambda t, z: matrix @ z, z0, 10.0)
    assert_same(gradients_of(z[0], [z0])[0], torch.tensor([math.cos(30), math.sin(30)]), 1e-2)


@both
def test_faint_forcing_is_still_refined(solve):
    gain = leaf(0.0)
    z = solve(lambda t, z: -0.01 * z + gain * (200 * t).sin() ** 2, leaf(1.0), 5.0)
    assert gradients_of(z, [gain])[0].item() == pytest.approx(50 * (1 - math.exp(-0.05)), 1e-2)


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
    options = LOOSE | more | {"max_step": 0.05}
    expected = train(Net, options)[1]
    least = least_budget(Net(), torch.ones(4, 3), options)
    for budget in (least, "1GB"):
        assert_same(train(Net, options, compile=True, memory_budget=budget)[1], expected, 1e-9)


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
