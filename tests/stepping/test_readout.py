"""`readout` and `Solution.z1`, against the same function applied to the states afterwards."""

import math
import random

import pytest
import torch
from torch import nn

import aca
from benchmarks.memory import measure
from tests.helpers import (
    MODES,
    ORDERS,
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    every_batched_mode,
    every_mode,
    every_precise_mode,
    gradients_of,
    leaf,
    quick,
    steps_for,
)

pytestmark = pytest.mark.usefixtures("float64")

TIMES = [0.0, 0.15, 0.2, 0.2, 0.41, 0.9]
NAN = math.nan
OWN_TIMES = [[0.0, 0.1, 0.3, 0.5], [0.2, 0.15, NAN, 0.9], [0.9, 0.2, NAN, NAN]]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, t, z):
        decoded = self.linear(z).sin() * (1 + (t[:, None] if t.dim() else t))
        return {"decoded": decoded, "more": (z.square().sum(1), z.argmax(1))}


def afterwards(readout, solution):
    """Row by row. A row that was not reached repeats the last one that was, without a gradient."""
    rows = []
    for t, z, reached in zip(solution.t, solution.z, solution.reached, strict=True):
        found = readout(t.nan_to_num(0), z)
        row = [found["decoded"], *found["more"]]
        if reached.dim() and rows:
            masks = [reached.view(-1, *[1] * (x.dim() - 1)) for x in row]
            row = list(map(torch.where, masks, row, [x.detach() for x in rows[-1]]))
        rows.append(row)
    decoded, *more = (torch.stack(column) for column in zip(*rows, strict=True))
    return {"decoded": decoded, "more": tuple(more)}


def loss_of(z, z1):
    weights = torch.arange(1, 1 + len(z["decoded"]))[:, None, None]
    return (weights * z["decoded"]).square().sum() + z["more"][0].sin().sum() + z1.cos().sum()


def compare(options, func=None, more_inputs=(), tolerance=1e-10, order=1):
    net, decoder, z0 = Net(), Decoder(), torch.randn(4, 3, requires_grad=True)
    field = net if func is None else lambda t, z: func(net, t, z)
    inputs = [z0, *net.parameters(), *decoder.parameters(), *more_inputs]

    def derivatives(z, z1):
        loss = loss_of(z, z1)
        if order == 2:
            (first,) = torch.autograd.grad(loss, z0, create_graph=True)
            loss = first.square().sum()
        return z, z1, gradients_of(loss, inputs)

    options = {"t_eval": TIMES, "t1": 1.0} | options
    ours = aca.solve(field, z0, options | {"readout": decoder})
    plain = aca.solve(field, z0, options)
    expected = derivatives(afterwards(decoder, plain), plain.z1)
    assert_same(derivatives(ours.z, ours.z1), expected, tolerance)
    return ours.stats


@every_mode
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.mostly_slow(2)
def test_every_mode(mode, order):
    compare(mode, order=order)


@pytest.mark.parametrize(
    "method", [*ORDERS, "rodas5p", "rkc", "implicit_adams", "explicit_adams", "gl4", "trbdf2"]
)
@pytest.mark.mostly_slow(4)
def test_every_method(method):
    is_listed = method in ORDERS or method in ("rodas5p", "rkc")
    compare(steps_for(method) if is_listed else {"method": method, "h": 0.13}, tolerance=1e-8)


@every_batched_mode
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.mostly_slow(3)
def test_per_sample_with_padding(mode, order):
    compare(mode | {"per_sample": True, "t_eval": torch.tensor(OWN_TIMES)}, order=order)


OTHER_OPTIONS = {
    "backprop": {"gradient": "backprop"},
    "backwards": {"t0": 1.0, "t1": -0.1, "t_eval": TIMES[::-1]},
    "dense": {"dense_output": True},
    "jump": {"jump_t": [0.2, 0.6], "on_jump": lambda t, z, i: 0.5 * z + i},
    "event": {"event": lambda t, z: t - 0.5 + 0.01 * z.sum()},
    "reset": {"event": lambda t, z: t - 0.5 + 0.01 * z.sum(), "on_event": lambda t, z, _: 0.999 * z,
              "max_events": 1},
    "callback": {"callback": lambda *_: None},
    "no step": {"t1": 0.0, "t_eval": [0.0, 0.0]},
}  # fmt: skip


@pytest.mark.parametrize("options", OTHER_OPTIONS.values(), ids=OTHER_OPTIONS)
def test_with_other_options(options):
    compare(MODES["aca-adaptive"] | options)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("mode", quick(list(MODES)[:4], "aca-adaptive"))
def test_learned_times(mode, per_sample):
    times = leaf([0.05, 0.2, 0.41, 0.9])
    compare(MODES[mode] | {"t_eval": times, "per_sample": per_sample}, more_inputs=[times])


def test_field_that_switches():
    compare({"rtol": 1e-4}, lambda net, t, z: net(t, z) * torch.where(z[0, 0] < t, 1.0, 0.5))


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.mostly_slow(2)
def test_refined_steps_have_the_true_gradient(per_sample, order):
    rate, scale = leaf(3.0), leaf(2.0)
    z0 = torch.zeros(2, 1, requires_grad=True)
    times = torch.tensor([0.3, 1.0, 2.0])

    def readout(t, z):
        return scale * z[:, 0] + (t * scale) ** 2

    solution = aca.solve(
        lambda t, z: -rate * z, z0, t_eval=times, readout=readout, per_sample=per_sample
    )
    of_z0, of_scale = torch.autograd.grad(solution.z.sum(), [z0, scale], create_graph=order == 2)
    assert solution.stats.refined
    assert of_z0[0].item() == pytest.approx(2 * (-3 * times).exp().sum().item(), rel=5e-3)
    assert of_scale.item() == pytest.approx(8 * times.square().sum().item())
    if order == 2:
        expected = [(-3 * times).exp().sum().item(), -2 * (times * (-3 * times).exp()).sum().item()]
        found = torch.autograd.grad(of_z0[0], [scale, rate])
        assert [x.item() for x in found] == pytest.approx(expected, rel=1e-2)


@every_precise_mode
def test_last_state_has_the_closed_form(mode):
    func = Decay()
    solution = aca.solve(func, torch.ones(()), mode, t_eval=[0.25], t1=1, readout=lambda t, z: t)
    solution.z1.backward()
    assert solution.z.tolist() == [0.25]
    assert [solution.z1.item(), func.a.grad.item()] == pytest.approx([1 / math.e] * 2, abs=1e-5)


def test_without_output_times_it_reads_the_last_state():
    solution = aca.solve(Decay(), torch.ones(2), t1=2, readout=lambda t, z: t * z.sum())
    assert_same(solution.z, 2 * solution.z1.sum())
    plain = aca.solve(Decay(), torch.ones(2), t1=2)
    assert plain.z1 is plain.z


def test_steady_state():
    level, scale = leaf(2.0), leaf(3.0)
    options = {"method": "rodas5p", "t_eval": [1, math.inf], "readout": lambda t, z: scale * z}
    z = aca.solve(lambda t, z: level - z, torch.zeros(1), options).z
    assert z[:, 0].tolist() == pytest.approx([6 * (1 - 1 / math.e), 6], rel=1e-4)
    assert [x.item() for x in gradients_of(z[1, 0], [level, scale])] == pytest.approx([3, 2], 1e-3)


@pytest.mark.parametrize("per_sample", [False, True])
def test_event_before_the_first_output(per_sample):
    options = {"t_eval": [0.9], "event": lambda t, z: z[:, 0] - 0.5, "per_sample": per_sample}
    solution = aca.solve(Decay(), torch.ones(1, 1), options, readout=lambda t, z: 3 * z[:, 0])
    assert solution.z.tolist() == ([[3]] if per_sample else [])
    assert solution.z1.item() == pytest.approx(0.5)


def test_sample_without_an_output_is_not_read_where_the_readout_is_singular():
    rate, power = leaf(1.0), leaf(0.5)
    times = torch.tensor([[0.1, 4.0], [0.2, NAN]])
    options = {"t_eval": times, "per_sample": True, "readout": lambda t, z: (power * z) ** 0.5}
    solution = aca.solve(lambda t, z: rate + 0 * z, torch.zeros(2), options)
    expected = (times.nan_to_num(0) / 2).sqrt().sum()
    assert_same(gradients_of(solution.z.sum(), [rate, power]), [expected / 2, expected], 1e-6)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("mode", quick(list(MODES)[:7], "checkpoints-fixed", "stagewise-fixed"))
def test_draws_and_buffers_of_field_and_readout_are_replayed(mode, per_sample):
    def scenario(solve):
        func = Net(nn.Dropout(0.02))
        decoder = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.3))
        if not per_sample:
            decoder.append(nn.BatchNorm1d(5))
        options = {"t_eval": TIMES, "per_sample": per_sample, "readout": lambda t, z: decoder(z)}
        z = solve(func, torch.randn(4, 3), **options)
        inputs = [*func.parameters(), *decoder.parameters()]
        return z, gradients_of(z.sin().sum(), inputs), decoder.state_dict()

    unrefined = {"gradient_rtol": 1e9} if "rtol" in MODES[mode] else {}
    assert_matches_backprop(scenario, MODES[mode] | unrefined, 1e-9)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(
    "change", [lambda z, x: z * x.random(), lambda z, x: z[x.sample(range(9), 9)]]
)
def test_readout_that_cannot_be_replayed_raises(per_sample, change):
    options = {"t_eval": TIMES, "per_sample": per_sample}
    draws = random.Random(0)
    solution = aca.solve(Decay(), torch.randn(9), options, readout=lambda t, z: change(z, draws))
    with pytest.raises(aca.ReplayError, match="another result"):
        solution.z.sum().backward()


@pytest.mark.parametrize(
    ("readout", "options", "message"),
    [
        (3, {}, "readout must be callable"),
        (lambda t, z: 1.0, {}, "readout must return a tensor"),
        (lambda t, z: z[: 1 + int(t > 0.3)], {}, "same nesting and shapes"),
        (lambda t, z: z.sum(), {"per_sample": True}, "batch of 2"),
    ],
)
def test_bad_readout(readout, options, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.solve(Decay(), torch.ones(2), options, t_eval=TIMES, readout=readout)


COMPILED = {
    "dopri5": MODES["aca-adaptive"],
    "checkpoints": MODES["checkpoints-fixed"],
    "rkc": steps_for("rkc"),
    "dopri8": steps_for("dopri8"),
    "per_sample": MODES["aca-adaptive"] | {"per_sample": True},
}


@pytest.mark.filterwarnings("error:func runs eagerly")
@pytest.mark.parametrize("name", quick(list(COMPILED), "checkpoints"))
def test_inductor(graphs, name):
    assert compare(COMPILED[name] | {"compile": True}, tolerance=1e-8).backend == "inductor"


@pytest.mark.parametrize("t1", [None, 1.0])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("per_sample", [True, False])
@pytest.mark.mostly_slow(8)
def test_native(per_sample, order, t1):
    rate, z0 = leaf(0.7), torch.rand(4, 3, requires_grad=True)
    decoder = Decoder()
    options = {"t_eval": torch.tensor(OWN_TIMES) if per_sample else TIMES, "t1": t1}
    options |= {"per_sample": per_sample, "readout": decoder, "rtol": 1e-9, "atol": 1e-9}
    found = []
    for backend in ("native", False):
        solution = aca.solve(lambda t, z: -rate * z * z, z0, options, compile=backend)
        loss = loss_of(solution.z, solution.z1)
        if order == 2:
            loss = torch.autograd.grad(loss, z0, create_graph=True)[0].square().sum()
        inputs = [z0, rate, *decoder.parameters()]
        found.append([solution.z, solution.z1, solution.reached, gradients_of(loss, inputs)])
    assert_same(*found, 1e-6)


def test_block_trains_its_readout():
    block = aca.ODEBlock(Net(), t_eval=TIMES, readout=Decoder(), rtol=1e-3)
    block(torch.randn(4, 3))["decoded"].sum().backward()
    assert dict(block.named_parameters())["readout.linear.weight"].grad.any()


@pytest.mark.parametrize("odeint", [aca.odeint, aca.odeint_adjoint])
@pytest.mark.parametrize("method", ["dopri5", "rk4"])
@pytest.mark.parametrize("learns_times", [False, True])
@pytest.mark.mostly_slow(3)
def test_odeint(odeint, method, learns_times):
    func, scale, z0 = Net(), leaf(2.0), torch.randn(4, 3)
    t = torch.tensor([0, 0.3, 1.0], requires_grad=learns_times)
    inputs = [scale, *func.parameters(), *[t] * learns_times]
    readout = {"readout": lambda t, z: (scale * z.sin().sum() + t, z.argmax())}
    ours, places = odeint(func, z0, t, method=method, options=readout)
    states = odeint(func, z0, t, method=method)
    expected = scale * states.sin().sum((1, 2)) + t
    assert_same(places, states.flatten(1).argmax(1))
    assert_same(*([x, gradients_of(x.square().sum(), inputs)] for x in (ours, expected)), 1e-6)


def test_odeint_event_reads_both_ends():
    options = {"readout": lambda t, z: 2 * z + t}
    _, z = aca.odeint_event(
        Decay(), torch.ones(()), torch.zeros(()), event_fn=lambda t, z: z - 0.5, options=options
    )
    assert z.tolist() == pytest.approx([2, 1 + math.log(2)], rel=1e-5)


def test_under_vmap_and_jvp():
    def total(z0):
        return aca.solve(lambda t, z: -z, z0, t_eval=[0.5, 1], readout=lambda t, z: z * z).z

    expected = torch.tensor([-1.0, -2.0]).exp()
    assert_same(
        torch.vmap(total)(torch.tensor([1.0, 2.0])), torch.stack([expected, 4 * expected]), 1e-5
    )
    assert_same(torch.func.jvp(total, (torch.ones(()),), (torch.ones(()),))[1], 2 * expected, 1e-5)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.slow_on_stand_in
def test_ten_times_the_outputs_take_no_more_states(device, per_sample):
    rate, z0 = (
        torch.ones((), device=device, requires_grad=True),
        torch.ones(2, 2**15, device=device),
    )

    def peak(count):
        options = {"method": "rk4", "h": 0.5, "t_eval": torch.linspace(0.01, 1, count).tolist()}
        options |= {"per_sample": per_sample, "readout": lambda t, z: z.square().mean(1)}

        def train():
            aca.solve(lambda t, z: -rate * z, z0, options).z.sum().backward()

        return measure(train, device).peak

    assert peak(60) < peak(6) + z0.nbytes
