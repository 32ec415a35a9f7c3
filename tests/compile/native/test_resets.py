"""Native solves with `on_jump`, against closed forms and against the eager path."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aca
from benchmarks import workloads
from tests.helpers import assert_same, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")

NATIVE = {"compile": "native"}


class Dosed:
    """z' = -k·z, and each jump adds a dose. Each sample has a column of doses."""

    def __init__(self, doses):
        self.k = leaf(0.7)
        self.doses = doses.requires_grad_()

    def __call__(self, t, z):
        return -self.k * z

    def add(self, t, z, index):
        if isinstance(index, int):
            return z + self.doses[index]
        return z + self.doses.gather(0, index[None])[0]

    def exact(self, z0, jump_t, t):
        """Just before any jump at t, from the start at 0."""
        elapsed = (t - jump_t).nan_to_num(-1)
        left = self.doses * (-self.k * elapsed).exp() * (elapsed > 0)
        return z0 * (-self.k * t).exp() + left.sum(0)


def assert_gradients(found, expected, inputs, tolerance=1e-4):
    both = [[z, *gradients_of(z.sin().sum(), inputs)] for z in (found, expected)]
    assert_same(*both, tolerance)


@settings(max_examples=15)
@given(jump_t=st.lists(st.sampled_from([0, 0.3, 0.31, 1, 1.7, 2, 2.5]), min_size=1, max_size=5))
def test_doses_at_any_times(jump_t):
    """They may repeat, and lie at the start, at an output, at the end or beyond it."""
    model = Dosed(1 + torch.rand(len(jump_t)))
    z0 = leaf(1.0)
    jump_t = torch.tensor(jump_t, dtype=torch.float64)
    t_eval = torch.tensor([0, 0.5, 1, 2])
    sol = aca.solve(model, z0, NATIVE, t_eval=t_eval, jump_t=jump_t, on_jump=model.add)
    exact = torch.stack([model.exact(z0, jump_t, t) for t in t_eval])
    assert_gradients(sol.z, exact, [z0, model.k, model.doses])


@pytest.mark.parametrize("method", ["dopri5", "rodas5p"])
@pytest.mark.mostly_slow(2)
def test_each_sample_has_its_own_doses_and_padding(method):
    model = Dosed(1 + torch.rand(4, 11))
    z0 = torch.rand(11, requires_grad=True)
    jump_t = 2 * torch.rand(4, 11).sort(0).values
    jump_t[2:, ::3] = math.nan
    t_eval = 2 * torch.rand(3, 11).sort(0).values
    options = {"method": method, "per_sample": True, "t0": 0, "t_eval": t_eval, "jump_t": jump_t}
    sol = aca.solve(model, z0, options | NATIVE, on_jump=model.add)
    exact = torch.stack([model.exact(z0, jump_t, t) for t in t_eval])
    assert_gradients(sol.z, exact, [z0, model.k, model.doses])


@pytest.mark.parametrize(
    "times",
    [
        {"t_eval": [0, 0, 0.5, 0.5, 1, 1], "jump_t": [0, 0.5, 1]},
        {"t0": 1, "t_eval": [0.5, 0.5, -0.2], "jump_t": [0.5, 0.1, 0.8]},
        {"t1": 1, "jump_t": [0.9, 0.2, 0.2], "method": "dopri5", "grid": [0, 0.5, 1]},
        {"t_eval": [0.1, 0.4], "t1": 1, "jump_t": [0.2, 0.6, 0.7]},
        {"t1": 1, "jump_t": [3, 4, 5]},
    ],
)
def test_outputs_round_a_jump_are_the_eager_ones(times):
    model = Dosed(torch.tensor([1, 2, 3.0]))
    z0 = leaf(1.0)
    ours, eager = (aca.solve(model, z0, times | x, on_jump=model.add) for x in (NATIVE, {}))
    assert_same([ours.t, ours.reached, ours.z1], [eager.t, eager.reached, eager.z1], 1e-9)
    assert_gradients(ours.z, eager.z, [z0, model.k], 1e-9)
    assert ours.stats.step_times == pytest.approx(list(dict.fromkeys(eager.stats.step_times)))


class Encoder(nn.Module):
    """An ODE-RNN: a network takes in an observation at each jump."""

    def __init__(self):
        super().__init__()
        self.drift = nn.Linear(3, 3)
        self.cell = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
        self.observed = nn.Parameter(torch.randn(3, 5, 1))
        self.log_gain = nn.Parameter(torch.zeros(()))

    def forward(self, t, z):
        return self.drift(z).tanh()

    def observe(self, t, z, index):
        x = self.observed[index, torch.arange(5)] * self.log_gain.exp()
        return z + self.cell(torch.cat([z, x, t[:, None]], 1))


@pytest.mark.parametrize("order", [1, 2])
def test_reset_that_calls_a_network(order):
    model = Encoder()
    z0 = torch.randn(5, 3, requires_grad=True)
    options = {"per_sample": True, "jump_t": torch.rand(3, 5), "on_jump": model.observe}
    inputs = [z0, *model.parameters()]

    def gradients(**backend):
        loss = aca.solve(model, z0, options | backend).z.sin().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, z0, create_graph=True)[0].square().sum()
        return gradients_of(loss, inputs)

    assert_same(gradients(**NATIVE), gradients(), 1e-7)


def test_dosing_has_the_eager_gradient():
    w = workloads.make("dosing")
    options = {**w.options, "t_eval": w.times[:3], "rtol": w.rtol, "atol": w.atol}
    ours, eager = (aca.solve(w.func, w.z0, options | x).z for x in (NATIVE, {}))
    assert_gradients(ours, eager, list(w.func.parameters()), 1e-6)


def test_prepared_solve_follows_its_doses_and_times():
    model = Dosed(torch.tensor([1, 2, 3.0]))
    amounts = [1.5, 2.5, 3.5]

    def add(t, z, index):
        return model.add(t, z, index) + amounts[index]

    z0 = torch.ones(())
    options = {"t1": 2, "jump_t": [0.5, 1, 3], "on_jump": add}
    prepared = aca.prepare(model, z0, options)

    def check(**times):
        sol = prepared(z0, **times)
        assert sol.stats.backend == "native"
        assert_same(sol.z, aca.solve(model, z0, options | times).z, 1e-9)

    check()
    with torch.no_grad():
        model.doses *= 2
    check()
    amounts[1] = 7.0
    check()
    check(t1=4)
    check(jump_t=[1.5, 0.1, 0.2])


def logging(calls):
    return lambda t, z, index: calls.append(index) or z + 1


NOT_NATIVE = {
    "in the same way for every index": lambda t, z, index: z + 1 if index else 2 * z,
    "draws random numbers": lambda t, z, index: z + torch.rand(()),
    "branches on the value": lambda t, z, index: z + 1 if z > 0 else z,
    "sets an attribute": logging([]),
}


@pytest.mark.parametrize("reason", NOT_NATIVE)
def test_reset_that_is_not_native_says_why_and_leaves_no_trace(reason):
    state = torch.get_rng_state()
    with pytest.raises(aca.OptionError, match=f"on_jump has no native form: .*{reason}"):
        aca.solve(
            lambda t, z: -z, torch.ones(()), NATIVE, jump_t=[0.2, 0.4], on_jump=NOT_NATIVE[reason]
        )
    assert torch.equal(torch.get_rng_state(), state)


def test_reset_that_writes_into_an_array_is_not_native():
    rate = np.ones(1)

    def speed_up(t, z, index):
        rate[0] += 1
        return z

    with pytest.raises(aca.OptionError, match="or an array"):
        aca.solve(lambda t, z: -rate[0] * z, torch.ones(()), NATIVE, jump_t=[0.5], on_jump=speed_up)
    assert rate[0] == 1


def test_reset_that_a_later_one_undoes_is_not_native():
    pump = {"rate": 0.0}

    def switch(t, z, index):
        pump["rate"] = (2.0, 0.0)[index]
        return z

    options = {"jump_t": [0.2, 0.4], "on_jump": switch}
    with pytest.raises(aca.OptionError, match="sets an attribute"):
        aca.solve(lambda t, z: pump["rate"] - z, torch.ones(()), options | NATIVE)
    assert pump == {"rate": 0.0}


@pytest.mark.parametrize("starts_at", [None, 0.1])
@pytest.mark.parametrize("place", ["a set", "a long list", "a storage"])
def test_reset_that_changes_the_field_unseen_is_loud(place, starts_at):
    seen = set()
    rates = [0.0] * 1000
    rate = torch.zeros(())
    write = {
        "a set": lambda: seen.add(0),
        "a long list": lambda: rates.__setitem__(500, 2.0),
        "a storage": lambda: setattr(rate, "data", torch.ones(())),
    }[place]

    def func(t, z):
        infusion = 0 if starts_at is None else t > starts_at
        return z * (len(seen) + rates[500] + rate) + infusion

    options = {"jump_t": [0.5], "on_jump": lambda t, z, index: write() or z}
    with pytest.raises(aca.ReplayError, match="on_jump changes a value that func reads"):
        aca.solve(func, torch.zeros(()), options | NATIVE)


@pytest.mark.filterwarnings("ignore:func runs eagerly")
def test_doses_from_an_iterator_are_not_used_up_by_a_trial():
    doses = iter([1.0, 2.0, 4.0, 8.0])
    options = {"jump_t": [0.2, 0.4], "on_jump": lambda t, z, index: z + next(doses)}
    sol = aca.solve(lambda t, z: 0 * z + (t > 0.5), torch.zeros(()), options, compile=True)
    assert sol.z.item() == pytest.approx(3.5)


def test_ragged_table_of_doses():
    amounts = torch.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)
    first = torch.tensor([0, 3])
    options = {
        "per_sample": True,
        "jump_t": torch.tensor([[0.1, 0.1], [0.2, torch.nan], [0.3, torch.nan]]),
        "on_jump": lambda t, z, index: z + amounts[first + index],
    }
    z1 = aca.solve(lambda t, z: 0 * z, torch.zeros(2), options | NATIVE).z
    assert z1.tolist() == [6, 4]
    assert torch.autograd.grad(z1[0] + 2 * z1[1], amounts)[0].tolist() == [1, 1, 1, 2]
