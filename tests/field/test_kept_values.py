"""What a field keeps from an evaluation serves for logging, and is loud in a loss."""

import collections
import copy
import io
import queue
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import aca
from benchmarks.memory import measure
from tests.helpers import Decay, Net, every_mode, leaf

pytestmark = pytest.mark.usefixtures("float64")

EULER = {"method": "euler", "h": 0.1}
HOLDERS = {
    "distribution": (
        lambda s, x: s.table.update(q=Normal(x, 1.0)),
        lambda s: s.table["q"].log_prob(torch.ones(())),
    ),
    "new dict": (lambda s, x: setattr(s, "aux", {"kl": x}), lambda s: s.aux["kl"]),
    "new list": (lambda s, x: setattr(s, "aux", [x]), lambda s: s.aux[0]),
    "log of dicts": (
        lambda s, x: s.log.append({"x": x}),
        lambda s: torch.stack([e["x"] for e in s.log]),
    ),
    "out of reach": (lambda s, x: s.queue.put(x), lambda s: sum(s.queue.queue)),
    "closure": (lambda s, x: setattr(s, "get", lambda: x), lambda s: s.get()),
    "view": (lambda s, x: s.queue.put(x[None][0]), lambda s: s.queue.queue[-1]),
}
VALUES = {
    "of the state": lambda func, z: (func.a * z).square(),
    "of the weights": lambda func, z: func.a.square(),
    "the input": lambda func, z: z,
}
every_holder = pytest.mark.parametrize("holder", HOLDERS)
every_value = pytest.mark.parametrize("value", VALUES)


def solve_keeping(holder, make, options=EULER):
    func, (put, get) = Decay(), HOLDERS[holder]
    shelf = types.SimpleNamespace(table={}, log=[], queue=queue.Queue())

    def field(t, z):
        put(shelf, make(func, z))
        return func(t, z)

    return func, aca.solve(field, leaf(1.0), options).z, get(shelf)


@every_holder
@every_value
def test_loss_that_uses_a_kept_value_is_loud(holder, value):
    func, z, kept = solve_keeping(holder, VALUES[value])
    for differentiate in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, func.a)):
        for loss in (z + 0.1 * kept.mean(), kept.sum()):
            with pytest.raises(aca.ReplayError, match="stored during a solve"):
                differentiate(loss)


@every_holder
@every_value
def test_kept_value_can_be_logged_copied_and_detached(holder, value):
    func, z, kept = solve_keeping(holder, VALUES[value])
    assert kept.mean().cpu().numpy() == pytest.approx(np.asarray(kept).mean()) == float(kept.mean())
    file = io.BytesIO()
    torch.save(kept, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(kept))
    (z.type_as(kept) + kept.detach().sum() + torch.zeros_like(kept).sum()).backward()
    assert func.a.grad == pytest.approx(0.9**9)


@every_holder
@every_mode
def test_value_that_the_field_detached_may_enter_the_loss(holder, mode):
    func, z, kept = solve_keeping(holder, lambda func, z: (func.a * z).detach(), mode)
    (z + kept.sum()).backward()
    assert func.a.grad == pytest.approx(np.exp(-1), rel=0.1)


def test_log_keeps_values_and_no_graphs():
    func, log = Net(width=4096), []
    field = lambda t, z: log.append({"size": (slope := func(t, z)).norm()}) or slope  # noqa: E731
    z0 = torch.randn(4, 3)
    assert measure(lambda: aca.solve(field, z0, method="euler", h=0.01)).live < 4 * 4096 * 8


@pytest.mark.parametrize("delay", [1, 3, 8])
@pytest.mark.parametrize("make", [lambda: torch.zeros(10), lambda: collections.deque([0] * 10)])
def test_delayed_state_is_refused(delay, make):
    k, past = leaf(1.0), make()

    def field(t, z):
        i = round(10 * float(t))
        past[i] = z
        return k * z - (past[i - delay] if i >= delay else 0)

    with pytest.raises(aca.ReplayError, match="earlier calls"):
        aca.solve(field, torch.tensor(1.0), EULER).z.backward()


def test_scratch_tensor_that_each_call_overwrites_is_no_alarm():
    func, scratch = Decay(), torch.zeros(1)
    for _ in range(2):
        z = aca.solve(lambda t, z: scratch.copy_(func(t, z)) * 1, torch.ones(1), EULER).z
    assert z.item() == pytest.approx(0.9**10)


def test_module_with_kept_values_can_be_copied_and_used_again():
    func = Net(nn.utils.spectral_norm(nn.Linear(8, 8)))
    aca.solve(func, torch.ones(3), EULER).z.sum().backward()
    twin = copy.deepcopy(func)
    twin(torch.tensor(0.0), torch.ones(3)).sum().backward()
    assert twin.layers[1].weight_orig.grad is not None


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def into_a_slice(kept):
    total = torch.zeros(2)
    total[0].add_(kept)
    return total.sum()


@pytest.mark.parametrize(
    "route",
    [
        into_a_slice,
        lambda kept: torch.as_tensor(kept, dtype=torch.float32),
        lambda kept: aca.solve(Decay(), kept, EULER).z,
        Identity.apply,
    ],
)
def test_kept_value_is_loud_by_other_routes_too(route):
    _, z, kept = solve_keeping("new dict", VALUES["of the state"])
    assert f"{kept:.2f}" == "0.15"
    with pytest.raises(aca.ReplayError, match="stored during a solve"):
        (z + route(kept)).backward()


def caching_time(keep):
    """dz/dt = -z·(1 + s), where s is what the first call keeps of its time."""
    kept = {}

    def field(t, z):
        if not kept:
            kept["s"] = keep(t)
        return -z * (1 + kept["s"])

    return field


every_loop = pytest.mark.parametrize(
    "options", [{}, {"per_sample": True}, {"method": "rodas5p"}, {"compile": True}]
)


@every_loop
@pytest.mark.filterwarnings("ignore:func runs eagerly")
@pytest.mark.parametrize("keep", [lambda t: t, lambda t: 2 * t])
@pytest.mark.parametrize("name", ["t0", "grid"])
def test_value_cached_from_a_learned_time_is_refused(options, keep, name, graphs):
    times = {"t0": leaf(0.2)} if name == "t0" else {"grid": leaf([0.2, 0.6, 1.0])}
    with pytest.raises(aca.ReplayError, match="from one of its earlier calls"):
        aca.solve(caching_time(keep), torch.ones(2), options | times).z.sum().backward()


@every_loop
@pytest.mark.parametrize("learned", ["t0", "t1"])
def test_value_cached_from_a_constant_or_detached_time_is_right(options, learned, graphs):
    times = {"t0": torch.tensor(0.2), "t1": torch.tensor(1.0)}
    times[learned].requires_grad_()
    field = caching_time(torch.Tensor.detach if learned == "t0" else torch.clone)
    aca.solve(field, torch.ones(1), options | times, rtol=1e-7).z.sum().backward()
    slope = -1.2 * np.exp(-1.2 * 0.8)
    assert times[learned].grad == pytest.approx(slope if learned == "t1" else -slope, rel=1e-4)


@pytest.mark.parametrize("reset", ["on_jump", "on_event"])
@pytest.mark.parametrize("detaches", [False, True])
def test_time_that_a_reset_keeps_for_the_field(reset, detaches):
    last, when = {"t": torch.zeros(())}, leaf(0.5)

    def remember(t, z, _):
        last["t"] = t.detach() if detaches else t
        return z

    def solve():
        cause = {"jump_t": [when]} if reset == "on_jump" else {"event": lambda t, z: t - when}
        return aca.solve(
            lambda t, z: last["t"] + 0 * z, torch.zeros(()), cause | {reset: remember}
        ).z

    if detaches:
        solve().backward()
        assert when.grad == pytest.approx(-0.5)  # z = 0.5·(1 - when)
    else:
        with pytest.raises(aca.ReplayError, match="from one of its earlier calls"):
            solve().backward()
