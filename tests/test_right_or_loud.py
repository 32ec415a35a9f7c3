"""What could give a wrong result in silence is right, or raises and names the cause."""

import collections
import gc
import itertools
import math
import queue
import types
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import aca
from tests.helpers import INV_E, Decay, Net, assert_matches_backprop, assert_same, leaf, quick

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]

FIXED = {"method": "rk4", "h": 0.1}
PATHS = {
    "adaptive": {},
    "fixed": FIXED,
    "checkpoints": FIXED | {"checkpoints": 2},
    "stagewise": FIXED | {"gradient": "stagewise"},
    "per_sample": {"per_sample": True},
    "reversible": {"method": "alf_fixed", "h": 0.1, "gradient": "reversible"},
}
every_path = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)

SHELVES = {
    "list": (list, list.append, sum),
    "long list": (lambda: [0.0] * 300, list.append, sum),
    "deque": (collections.deque, collections.deque.append, sum),
    "dict": (dict, lambda d, x: d.update({len(d): x}), lambda d: sum(d.values())),
    "long dict": (
        lambda: dict.fromkeys(range(300), 0.0),
        lambda d, x: d.update({len(d): x}),
        lambda d: sum(d.values()),
    ),
    "tensor": (lambda: torch.zeros(1), torch.Tensor.add_, lambda x: x),
}
every_shelf = pytest.mark.parametrize("shelf", SHELVES)


def keeping_late(shelf, options, prepare=lambda x: x):
    """The solution of z' = -kz, with the penalty that the field has kept since z fell below 0.6."""
    (make, put, total), k = SHELVES[shelf] if isinstance(shelf, str) else shelf, leaf(1.0)
    kept = make()

    def field(t, z):
        if z < 0.6:
            put(kept, prepare((0.6 - z) ** 2))
        return -k * z

    return k, aca.solve(field, torch.ones(1), options).z, total(kept)


@every_path
@every_shelf
def test_penalty_that_is_kept_late_is_loud(shelf, options):
    k, z, penalty = keeping_late(shelf, options)
    with pytest.raises(aca.ReplayError, match="stored during a solve"):
        torch.autograd.grad(z + penalty, k)


@every_path
@every_shelf
def test_value_that_is_kept_late_may_be_logged_or_detached(shelf, options):
    k, z, logged = keeping_late(shelf, options)
    assert torch.autograd.grad(z, k)[0] == pytest.approx(-INV_E, rel=0.01)
    k, z, detached = keeping_late(shelf, options, torch.Tensor.detach)
    assert type(detached) is torch.Tensor
    assert logged.numpy() == pytest.approx(detached.numpy())
    assert torch.autograd.grad(z + detached, k)[0] == pytest.approx(-INV_E, rel=0.01)


def test_penalty_that_is_kept_late_and_out_of_reach_is_loud():
    k, z, penalty = keeping_late((queue.Queue, queue.Queue.put, lambda q: sum(q.queue)), {})
    with pytest.raises(aca.ReplayError, match="kept a differentiable value"):
        torch.autograd.grad(z + penalty, k)


@pytest.mark.parametrize("record", [lambda z: z, lambda z: types.SimpleNamespace(z=2 * z)])
def test_only_the_differentiable_of_the_late_values_are_sealed(record):
    k, log, kept = leaf(1.0), [], {}

    def field(t, z):
        if t > 0.5:
            log.append(record(z))
            z = z * kept.setdefault("constant", torch.ones(()))
        return -k * z

    for _ in range(2):
        z = aca.solve(field, torch.ones(()), FIXED).z
        assert torch.autograd.grad(z, k)[0] == pytest.approx(-INV_E, rel=1e-4)
    assert type(kept["constant"]) is torch.Tensor
    with pytest.raises(aca.ReplayError, match="stored during a solve"):
        (k + getattr(log[0], "z", log[0])).backward()


@pytest.mark.parametrize("place", ["long list", "closure"])
def test_second_derivative_through_non_leaves_that_depend_on_each_other(place):
    def scenario(solve):
        k = leaf(0.7)
        c = k.exp()
        find = HIDING_PLACES.get(place, lambda items: items.copy().__getitem__)([c, c * c])
        z = solve(lambda t, z: 0.1 * find(1) - find(0) * z + k, c * 2)
        (first,) = torch.autograd.grad(z, k, create_graph=True)
        return first, torch.autograd.grad(first, k)

    assert_matches_backprop(scenario, {"gradient_rtol": 1e9})


def test_buffer_that_every_call_overwrites_is_loud():
    k, buffer = leaf(1.0), torch.zeros(())
    z = aca.solve(lambda t, z: buffer.copy_(z * z) * 0 - k * z, torch.ones(()), FIXED).z
    with pytest.raises(aca.ReplayError, match="stored during a solve"):
        (z + buffer).backward()


def caching_late(make):
    k, cache = leaf(1.0), {}

    def field(t, z):
        if t > 0.5 and not cache:
            cache["rate"] = make(k)
        return -(cache["rate"] if t > 0.5 else k) * z

    return k, field


@pytest.mark.parametrize("solver", [aca.odesolve_adjoint, aca.odesolve])
def test_value_that_is_cached_late_is_right_in_its_own_solve(solver):
    k, field = caching_late(lambda k: k * 1)
    z = solver(field, torch.ones(()), neval_max=2000)
    assert torch.autograd.grad(z, k)[0] == pytest.approx(-INV_E, rel=1e-3)


def test_value_that_is_cached_late_is_loud_in_a_later_solve_unless_it_is_a_constant():
    def second_gradient(make):
        k, field = caching_late(make)
        aca.solve(field, torch.ones(()), FIXED)
        return torch.autograd.grad(aca.solve(field, torch.ones(())).z, k)[0]

    with pytest.raises(aca.ReplayError, match="stored during a solve"):
        second_gradient(lambda k: k * 1)
    assert second_gradient(lambda k: torch.ones(())) == pytest.approx(-INV_E / 2, rel=0.02)


def in_a_queue(items):
    holder = queue.Queue()
    holder.queue.extend(items)
    return lambda i: holder.queue[i]


HIDING_PLACES = {
    "deque": lambda items: (lambda held: lambda i: held[i])(collections.deque(items)),
    "long list": lambda items: (lambda held: lambda i: held[299 + i])([0] * 299 + items),
    "queue": in_a_queue,
}


@every_path
@pytest.mark.parametrize("place", HIDING_PLACES)
@pytest.mark.parametrize("uses_leaf", [False, True])
@pytest.mark.mostly_slow(3)
def test_non_leaf_gets_its_gradient_wherever_it_is(place, uses_leaf, options):
    def scenario(solve):
        w, hooked = leaf([0.3, 0.5]), []
        first = w.exp()
        second = first * 2 if uses_leaf else w.sin()
        first.retain_grad()
        second.register_hook(hooked.append)
        find = HIDING_PLACES[place]([first, second])

        def field(t, z):
            slope = -(find(0) + (find(1) if t.max() > 0.3 else find(1).detach())) * z
            return slope + w if uses_leaf else slope

        z = solve(field, torch.ones(1, 2))
        found = torch.autograd.grad(z.sum(), [first, second, w])
        return found, first.grad, hooked if not uses_leaf else None

    assert_matches_backprop(scenario, options | ({} if "h" in options else {"gradient_rtol": 1e9}))


def test_tensor_that_begins_to_require_grad_during_the_solve():
    k, w = leaf(1.0), torch.ones(())
    with pytest.raises(aca.ReplayError, match="began to require grad"):
        aca.solve(lambda t, z: -k * w.requires_grad_(bool(t > 0.5)) * z, torch.ones(()), FIXED)


@every_path
def test_spectral_norm_that_was_cached_in_a_block_that_has_ended(options):
    def scenario(solve):
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        with parametrize.cached():
            z = solve(lambda t, z: layer(z).tanh(), torch.randn(2, 3))
        return torch.autograd.grad(z.sum(), list(layer.parameters())), layer.state_dict()

    assert_matches_backprop(scenario, options | ({} if "h" in options else {"gradient_rtol": 1e9}))


@every_path
def test_start_that_is_a_slice(options):
    series = torch.randn(6, 5, 8, requires_grad=True)
    aca.solve(lambda t, z: -z.view(-1).view(6, 8), series[:, -1], options).z.sum().backward()
    assert series.grad[:, -1].numpy() == pytest.approx(INV_E, rel=0.01)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiled_steps_notice_rows_that_have_traded_places(dtype):
    labels = torch.eye(10, dtype=dtype)[torch.randint(10, (2048,))]
    w = torch.randn(10, dtype=dtype, requires_grad=True)
    z = aca.solve(lambda t, z: labels @ w * z, labels[:, 0] + 1, FIXED, compile=True).z
    labels.numpy()[:] = labels.numpy()[::-1].copy()
    with pytest.raises(aca.ReplayError, match="has changed"):
        z.sum().backward()


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("source", ["iterator", "list"])
def test_field_that_uses_up_values_is_not_compiled(source):
    def final(**options):
        values = [2.0] * 500 + [1.0] * 5
        rates = itertools.chain(reversed(values)) if source == "iterator" else None
        field = lambda t, z: -(next(rates) if rates else values.pop()) * z  # noqa: E731
        return aca.solve(field, torch.ones(()), FIXED | options).z

    with pytest.warns(UserWarning, match="runs eagerly"):
        assert final(compile=True) == final()


@pytest.mark.parametrize("count", quick([3, 34], 3))
def test_many_batch_sizes_are_compiled_once(count, graphs):
    func = Decay()
    for _ in range(2):
        for size in range(1, count + 1):
            aca.solve(func, torch.ones(size), method="euler", h=1, compile=True).z.sum().backward()
        assert graphs.compilations == 2 * count


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
def test_times_that_would_run_the_wrong_way(options):
    def solve(**times):
        return aca.solve(lambda t, z: -z / 1000, torch.ones(1), options, **times).z

    with pytest.raises(aca.OptionError, match="t0 must be given"):
        solve(t_eval=[1900, 1910])
    with pytest.raises(aca.OptionError, match="t1 must be given"):
        solve(t0=2)
    for times in ({"t0": 0, "t_eval": [1900, 1910]}, {"t_eval": [1910]}, {"t_eval": [200, 1910]}):
        assert solve(**times)[-1] == pytest.approx(math.exp(-1.91), rel=1e-4)
    assert solve(t0=0.5) == pytest.approx(math.exp(-0.0005))


@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"method": "rk4", "h": 300}])
def test_timestamps_in_float32(options):
    times, z0 = {"t0": 1.7e9, "t1": 1.7e9 + 3 * 86400}, torch.ones(1).float()
    with pytest.raises(aca.OptionError, match="Subtract the first time"):
        aca.solve(lambda t, z: torch.cos((t - 1.7e9) / 600) + 0 * z, z0, options, **times)
    z = aca.solve(lambda t, z: -z / (3 * 86400), z0, options, **times).z
    assert z == pytest.approx(INV_E, rel=1e-3)


@pytest.mark.parametrize("options", [{}, FIXED, {"gradient": "backprop"}, {"per_sample": True}])
def test_learned_time_of_a_field_that_hides_its_time(options):
    warnings.filterwarnings("ignore", "Converting a tensor")  # which torch says once in a process
    t1, log = leaf(2.0), []
    for rate in (math.cos, lambda t: math.cos(t) if t > 1.2 else 1.0):
        solve = partial(aca.solve, lambda t, z, rate=rate: rate(t) * z, torch.ones(1), options)
        if options is FIXED:
            with pytest.raises(aca.OptionError, match=r"torch\.cos"):
                solve(t1=t1)
        else:
            z = solve(t1=t1).z
            assert torch.autograd.grad(z, t1)[0] == pytest.approx(math.cos(2) * z.item(), rel=1e-3)
    logging = lambda t, z: log.append(t.item()) or t.cos() * z  # noqa: E731
    aca.solve(logging, torch.ones(1), options, t1=t1).z.backward()
    assert t1.grad == pytest.approx(-1.0331, rel=0.01)


@pytest.mark.parametrize("odeint", [aca.odeint, aca.odeint_adjoint])
def test_learned_output_time_on_the_grid(odeint):
    t = leaf([0.0, 0.5, 1.0])
    y = odeint(lambda t, y: -y, torch.ones(()), t, method="rk4", options={"step_size": 0.25})
    y[1].backward()
    assert t.grad.tolist() == pytest.approx([0.6065, -0.6065, 0], rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"t1": 12}, {"per_sample": True}, FIXED])
def test_repeated_output_at_a_dose_that_ends_the_solve(options):
    dose = leaf(50.0)
    resets = {"jump_t": [12], "on_jump": lambda t, z, _: z + dose, "t_eval": [12, 12]}
    z = aca.solve(lambda t, z: -0.1 * z, torch.tensor([100.0]), options | resets).z
    assert z.flatten().tolist() == pytest.approx([30.12, 80.12], rel=1e-3)
    assert torch.autograd.grad(z.sum(), dose)[0] == pytest.approx(1)


def test_option_that_is_set_on_a_block_takes_effect():
    block = aca.ODEBlock(Decay())
    block.t1 = 3
    assert (block.t1, block.options.t1) == (3, 3)
    assert block(torch.ones(())).item() == pytest.approx(math.exp(-3), rel=1e-4)
    block.t1 = nn.Parameter(torch.tensor(2.0))
    block(torch.ones(())).backward()
    assert dict(block.named_parameters())["t1"].grad == pytest.approx(-math.exp(-2), rel=1e-3)
    with pytest.raises(aca.OptionError, match="safety"):
        block.safety = 7


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
def test_odeint_does_not_force_a_step_of_min_step(options):
    with pytest.raises(aca.StepSizeError, match="min_step"):
        aca.odeint(
            lambda t, y: -10 * y,
            torch.ones(1),
            torch.tensor([0.0, 2]),
            options={"min_step": 0.5} | options,
        )


def test_exported_loop_refuses_to_be_differentiated():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = aca.ODEBlock(Decay(), method="heun_euler", rtol=1e-3)

        def forward(self, x):
            return x + self.block(x)

    program = torch.export.export(Residual(), (torch.ones(2),)).module()
    x = torch.ones(2, requires_grad=True)
    for wrt in (x, next(program.parameters())):
        y = program(x)
        assert y.tolist() == pytest.approx([1 + INV_E] * 2, rel=1e-2)
        with pytest.raises(RuntimeError, match="derivative"):
            torch.autograd.grad(y.sum(), wrt)


@pytest.mark.parametrize(
    "resets",
    [
        {"jump_t": [0.5], "on_jump": lambda t, z, _: z + z.mean()},
        {"event": lambda t, z: t - 0.5, "on_event": lambda t, z, _: z + z.mean()},
    ],
)
def test_reset_that_couples_the_samples(resets):
    with pytest.raises(aca.OptionError, match=r"independent samples, but on_(jump|event)"):
        aca.solve(lambda t, z: -z, torch.tensor([1.0, 3.0]), resets, per_sample=True)


@pytest.mark.parametrize("gradient", [{}, {"checkpoints": 2}])
def test_sample_whose_backward_pass_runs_out_of_evaluations(gradient):
    speeds, scale = torch.tensor([1j, 3000j, 2j]) - 0.1, leaf(1.0)
    z0 = torch.tensor([1, 0, 1], dtype=torch.complex128, requires_grad=True)

    def solve(on_failure):
        options = {"per_sample": True, "on_failure": on_failure, "neval_max": 400} | gradient
        return aca.solve(lambda t, z: scale * speeds * z, z0, options, t_eval=[0.5, 1])

    with pytest.raises(aca.StepLimitError, match=r"sample 1"):
        solve("raise").z.real.sum().backward()
    solution = solve("stop")
    assert not solution.failed.any()
    found = torch.autograd.grad(solution.z.real.sum(), [z0, scale])
    exact = (z0 * torch.exp(scale * speeds * solution.t))[:, ::2]
    assert_same(found, torch.autograd.grad(exact.real.sum(), [z0, scale]), 1e-4)
    assert solution.failed.tolist() == [False, True, False]


def test_block_is_a_leaf_for_torch_fx():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = nn.Sequential(nn.Linear(3, 3), aca.ODEBlock(Net(), FIXED), nn.Linear(3, 1))
    x = torch.randn(2, 3)
    assert_same(extraction.create_feature_extractor(model, ["1"])(x)["1"], model[:2](x))
    assert_same(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
@pytest.mark.parametrize("name", ["grid", "step_t"])
def test_millions_of_step_times_are_refused_unread(name, options):
    unreadable = np.broadcast_to(np.nan, 10**7)
    with pytest.raises(aca.StepLimitError, match=f"{name} has 10,000,000 times"):
        aca.solve(Decay(), torch.ones(1), options | {name: unreadable})


def test_batch_of_large_jacobians_is_refused():
    with pytest.raises(aca.OptionError, match="fewer samples"):
        aca.solve(Decay(), torch.ones(1000, 4096), method="rodas5p", per_sample=True)


@pytest.mark.parametrize("options", [{}, {"neval_max": 30}, {"gradient": "backprop"}])
def test_caught_error_frees_its_tensors_without_the_collector(options):
    seen, k = [], leaf(1.0)

    def attempt():
        try:
            field = lambda t, z: seen.append(weakref.ref(z)) or k * z * z  # noqa: E731
            z0 = torch.tensor([1.0, 0.1])
            seen.append(weakref.ref(z0))
            aca.solve(field, z0, options, t1=2, rtol=1e-2, per_sample=True)
        except aca.SolveError:
            return True

    def count():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    attempt()
    gc.collect()
    gc.disable()
    try:
        before = count()
        assert attempt()
        assert count() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
def test_event_without_a_slope_is_loud_once_it_is_differentiated(options):
    k = leaf(1.0)
    event = lambda t, z: (z > 0.5).double() - 0.5  # noqa: E731
    time = aca.solve(lambda t, z: -k * z, torch.ones(1), options, event=event).event_t
    assert time.item() == pytest.approx(math.log(2), rel=1e-4)
    with pytest.raises(aca.OptionError, match="continuous function"):
        time.backward()


def test_odeint_keeps_the_gradient_of_its_graph():
    """The array changes between the passes, and a zero weight hides that from a replay."""
    w, inputs, loss = torch.zeros(2, requires_grad=True), np.zeros(2), 0
    for row in np.eye(2):
        inputs[:] = row
        loss = loss + aca.odesolve(lambda t, z: w @ torch.tensor(inputs) - z, torch.ones(()))
    assert torch.autograd.grad(loss, w)[0].tolist() == pytest.approx([1 - INV_E] * 2, rel=1e-4)


def test_start_of_odeint_may_be_overwritten():
    func, w = Decay(), leaf(1.0)
    x = w * 1
    x += aca.odesolve(lambda t, z: func(t, z + 0), x)
    assert torch.autograd.grad(x, w)[0] == pytest.approx(1 + INV_E, rel=1e-4)


def test_odeint_at_rest_is_loud_if_it_cannot_replay():
    def differentiate(z0):
        field = lambda t, z: checkpoint(lambda z: -2 * z, z, use_reentrant=True)  # noqa: E731
        aca.odesolve(field, z0, t1=5).backward()
        return z0.grad

    assert differentiate(leaf(1.0)) == pytest.approx(math.exp(-10), rel=0.01)
    with pytest.raises(aca.ReplayError, match="at rest"):
        differentiate(leaf(0.0))
