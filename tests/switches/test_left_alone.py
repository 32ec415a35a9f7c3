"""What is no switch keeps its steps and its gradient, and what cannot be located is loud."""

import math

import pytest
import torch
from torch import nn

import aca
from tests.helpers import gradients_of, leaf


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent / (1 + ctx.saved_tensors[0].abs()) ** 2


def guarded(x):
    if (x.abs() > 1e6).any():
        raise ValueError
    return x.tanh()


def logged(x, log=[]):  # noqa: B006
    if x.mean() > 0:
        log[:] = [x.detach()]
    return x.tanh()


def without_grad(x):
    with torch.no_grad():
        mask = x > 0
    return x.tanh() + 0.1 * mask


ACTIVATIONS = {
    "relu": torch.relu,
    "leaky": lambda x: torch.where(x > 0, x, 0.1 * x),
    "mask": lambda x: x * (x > 0),
    "elu": lambda x: torch.where(x > 0, x, x.exp() - 1),
    "huber": lambda x: torch.where(x.abs() < 0.3, x * x / 0.6, x.abs() - 0.15),
    "signed square": lambda x: x.sign() * x * x,
    "two masks": lambda x: (x + 1) * (x > 0) + x.exp() * (x <= 0),
    "hard tanh": lambda x: torch.where(x.abs() < 0.5, x, 0.5 * x.sign()),
    "maxout": lambda x: torch.stack([x, -x * x]).max(0).values,
    "padding": lambda x: x.masked_fill(torch.linspace(0, 1, x.shape[-1]) > 0.5, 0),
    "straight through": lambda x: x + (x.sign() - x).detach(),
    "surrogate": Spike.apply,
    "no_grad": without_grad,
    "dropout": lambda x: x * (torch.rand_like(x) > 1e-3),
    "sampling": lambda x: x + 1e-4 * (torch.rand_like(x) < x.sigmoid()),
    "guard": guarded,
    "log": logged,
}


@pytest.mark.parametrize("shape", [(2, 4), (32, 128)])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_networks_do_not_notice(activation, shape):
    first, last, z0 = nn.Linear(3, shape[1]), nn.Linear(shape[1], 3), torch.randn(shape[0], 3)

    def observe(switches):
        torch.manual_seed(1)
        solution = aca.solve(
            lambda t, z: last(activation(first(z))), z0, rtol=1e-2, switches=switches
        )
        assert solution.switch_times is None
        stats = solution.stats
        return stats.step_times, stats.nfe_forward, gradients_of(solution.z.sum(), [first.weight])

    torch.testing.assert_close(observe(None), observe(False), rtol=0, atol=0)


def test_tank_that_empties_is_continuous():
    k = leaf(1.0)
    solution = aca.solve(lambda t, h: -k * h.sqrt() if h > 0 else 0 * h, torch.ones(()), t1=3)
    assert solution.switch_times is None
    assert solution.z.item() == pytest.approx(0, abs=1e-4)


def top_k_by_comparison(z):
    return z * (z >= z.topk(8).values[:, -1:])


def top_k_by_positions(z):
    return z * torch.zeros_like(z).scatter(1, z.topk(8).indices, 1.0)


@pytest.mark.parametrize("mask", [top_k_by_comparison, top_k_by_positions, torch.sign])
def test_thousands_of_jumps_raise_at_once_unless_no_gradient_is_needed(mask):
    layer, z0, calls = nn.Linear(32, 32), torch.randn(256, 32), []

    def solve(**options):
        return aca.solve(lambda t, z: calls.append(1) or layer(mask(z)), z0, rtol=0.1, **options).z

    with pytest.raises(aca.OptionError, match="switches=False"):
        solve()
    assert len(calls) < 30
    with torch.no_grad():
        assert torch.equal(solve(), solve(switches=False))


@pytest.mark.parametrize(
    ("solve", "cause"),
    [
        (lambda f, z0: aca.solve(f, z0, method="alf", rtol=1e-2).z, "history"),
        (
            lambda f, z0: aca.odeint(f, z0, torch.arange(2.0), options={"max_num_steps": 1000}),
            "max_num_steps",
        ),
    ],
)
def test_path_that_cannot_locate_raises_only_if_a_term_would_be_lost(solve, cause):
    c, z0 = leaf(0.5), torch.zeros(())
    with pytest.raises(aca.OptionError, match=f"{cause}.*switches=False"):
        solve(lambda t, z: torch.where(z < c, 1.0, 2.0), z0)
    with torch.no_grad():
        assert solve(lambda t, z: torch.where(z < c, 1.0, 2.0), z0).max() == pytest.approx(1.5, 0.1)
    assert solve(lambda t, z: torch.where(t < 0.5, c, 2.0), z0).max().item() == pytest.approx(
        1.25, 0.1
    )


def test_branch_that_is_undefined_past_its_jump_raises():
    k = leaf(1.0)
    with pytest.raises(aca.OptionError, match="NaN"):
        aca.solve(lambda t, h: -k - h.sqrt() if h > 0 else -k / 2, torch.ones(()), t1=3)


def test_hidden_time_would_spoil_the_gradient_of_a_switch_with_fixed_steps():
    c = leaf(0.5)
    options = {"method": "rk4", "h": 0.1, "switches": True}
    with pytest.raises(aca.OptionError, match=r"torch\.cos"):
        aca.solve(lambda t, z: math.cos(t.item()) + (z > c), torch.zeros(()), options)


def test_declared_jumps_stay_in_the_scalar_loop():
    def solve(jump_t):
        return aca.solve(lambda t, z: (t > 1) * 1.0 + (t > 2), leaf(0.0), t1=3, jump_t=jump_t)

    assert solve([1, 2]).switch_times is None
    assert solve([1]).switch_times.tolist() == pytest.approx([1, 2])


def test_fixed_steps_and_switches_false_locate_nothing():
    for options in ({"method": "rk4", "h": 0.1}, {"switches": False}):
        assert aca.solve(lambda t, z: 1.0 + (z > 0.5), leaf(0.0), options).switch_times is None


class Relay:
    is_on = True

    def __call__(self, t, z, level):
        if z > level:
            self.is_on = False
        elif z < level / 2:
            self.is_on = True
        return (1.0 if self.is_on else -1.0) + 0 * z


def on_selected(t, z, level):
    slope, mask = torch.ones_like(z), z > 0
    slope[mask] = torch.where(z[mask] < level, 1.0, 3.0)
    return slope


@pytest.mark.parametrize(
    ("func", "z0", "cause"),
    [(Relay(), [0.0], "sets a variable"), (on_selected, [-0.5, 0.1], "mask")],
)
def test_switch_that_cannot_be_held_raises(func, z0, cause):
    with pytest.raises(aca.OptionError, match=cause):
        aca.solve(func, torch.tensor(z0), t1=2, args=(leaf(1.0),))


@torch.no_grad()
def test_fine_quantisation_without_a_gradient_is_not_followed():
    assert aca.solve(lambda t, z: -(256 * z).round() / 256, torch.ones(4)).switch_times is None


@pytest.mark.parametrize("show", [repr, "{}".format])
def test_printing_a_mask_is_no_switch(show):
    def func(t, z):
        show((z > 0.7) & (z < 0.9))
        return -z

    assert aca.solve(func, leaf([1.0, 0.5])).switch_times is None


def test_callback_that_is_an_empty_list_sees_the_users_state():
    class Log(list):
        def __call__(self, t, h, z, accepted):
            self.append(z)

    log = Log()
    solution = aca.solve(lambda t, z: torch.where(z < 0.5, 1.0, 2.0), leaf([0.0]), callback=log)
    assert len(solution.switch_times) == 1
    assert {type(z) for z in log} == {torch.Tensor}
