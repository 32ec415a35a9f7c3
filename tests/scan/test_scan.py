"""`aca.scan`, against the plain loop."""

import gc
import itertools
import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import aca
from aca._field.state import flatten, refill
from benchmarks.memory import measure
from tests.helpers import Net, assert_same, gradients_of, leaf
from tests.scenarios import SCENARIOS

pytestmark = pytest.mark.usefixtures("float64")

STORES = {"all": {}, "some": {"checkpoints": 2}, "budget": {"memory_budget": "10MB"}}
every_store = pytest.mark.parametrize("store", STORES.values(), ids=STORES)


def plain_loop(step, z, xs, **_):
    if isinstance(xs, int):
        xs = range(xs)
    elif not isinstance(xs, list | range):
        xs = [refill(xs, rows) for rows in zip(*flatten(xs), strict=True)]
    ys = []
    for x in xs:
        z, y = step(z, x)
        ys.append(y)
    if y is None:
        return z, None
    return z, refill(y, [torch.stack(column) for column in zip(*map(flatten, ys), strict=True)])


def assert_as_loop(scenario, tolerance=1e-12, **options):
    """`scenario(scan)` returns its results, and the tensors to differentiate them for."""

    def observe(scan):
        torch.manual_seed(1)
        results, inputs, *more = scenario(partial(scan, **options))
        floats = [x for x in flatten(results) if x is not None and x.is_floating_point()]
        loss = sum((x * x.detach().cos()).sum() for x in floats)
        return results, torch.autograd.grad(loss, list(inputs)), [f() for f in more]

    ours = observe(aca.scan), torch.get_rng_state()
    theirs = observe(plain_loop), torch.get_rng_state()
    assert_same(ours[0][0], theirs[0][0], 0)
    assert_same(ours, theirs, tolerance)


def test_closed_form():
    rate = leaf(0.9)
    z, ys = aca.scan(lambda z, n: (rate * z, None), torch.tensor(2.0), 10)
    z.backward()
    assert ys is None
    assert rate.grad.item() == pytest.approx(20 * 0.9**9)


@settings(max_examples=15)
@given(st.integers(1, 12), st.none() | st.integers(1, 4), st.sampled_from(["nest", "list"]))
def test_any_length_and_store(steps, checkpoints, kind):
    def scenario(scan):
        net, z0 = Net(nn.Dropout(0.2), nn.BatchNorm1d(8)), torch.randn(4, 3, requires_grad=True)
        times, controls = torch.rand(steps), torch.randn(steps, 3, requires_grad=True)
        xs = (times, {"u": controls.sin()})
        if kind == "list":
            xs = [(t, {"u": u}) for t, u in zip(times, xs[1]["u"], strict=True)]

        def step(z, x):
            t, u = x[0], x[1]["u"]
            new = z["now"] + 0.1 * net(t, z["now"]) * u + 0.1 * torch.randn(4, 3) - z["old"][0] / 9
            return {"now": new, "old": (z["now"],), "n": z["n"] + 1}, (new.sum() * z["n"], z["n"])

        results = scan(step, {"now": z0, "old": (torch.zeros(4, 3),), "n": torch.tensor(0)}, xs)
        return results, [z0, controls, *net.parameters()], net.state_dict

    assert_as_loop(scenario, checkpoints=checkpoints)


@pytest.mark.parametrize("name", SCENARIOS)
@every_store
@pytest.mark.mostly_slow(21)
def test_scenarios_of_a_solve(name, store):
    def observe(scan):
        def solve(func, z0, t0=0.0, t1=1.0, t_eval=None, args=(), **_):
            def step(z, t):
                slopes = flatten(func(t, z, *args))
                z = refill(z, [x + 0.1 * k for x, k in zip(flatten(z), slopes, strict=True)])
                return z, z

            z0 = refill(z0, [x.clone() for x in flatten(z0)])  # a flow calls `requires_grad_`
            z, ys = scan(step, z0, torch.linspace(t0, t1, 5), **store)
            return z if t_eval is None else refill(ys, [x[-len(t_eval) :] for x in flatten(ys)])

        torch.manual_seed(1)
        return SCENARIOS[name](solve), torch.get_rng_state()

    assert_same(observe(aca.scan), observe(plain_loop), 1e-9)


class Sampler:
    """Its steps depend on what it counts and on what it appends, from the fifth step on too."""

    def __init__(self):
        self.index = 0
        self.history = []
        self.scale = 1.0

    def __call__(self, z, _):
        self.index += 1
        if self.index > 4:
            self.scale *= 0.5
        self.history.append(z.detach().mean())
        return (z * self.scale + self.history[self.index // 2]).sin() * self.index, None


@every_store
def test_step_may_advance_python_state(store):
    def scenario(scan):
        sampler, z0 = Sampler(), torch.randn(3, requires_grad=True)
        return scan(sampler, z0, 9), [z0], lambda: (sampler.index, sampler.scale, sampler.history)

    assert_as_loop(scenario, **store)


@every_store
def test_step_may_empty_a_list(store):
    def scenario(scan):
        factors, z0 = [0.5, 1.5, 2.0, 0.7, 1.1, 0.9], leaf(1.0)
        return scan(lambda z, _: (z.sin() * factors.pop(), None), z0, 5), [z0], factors.copy

    assert_as_loop(scenario, **store)


@every_store
def test_step_may_call_autograd(store):
    def step(z, _):
        (guidance,) = torch.autograd.grad(z.cos().sum(), z, create_graph=True)
        return z + guidance, None

    def scenario(scan):
        z0 = torch.randn(3, requires_grad=True)
        return scan(step, z0, 6), [z0]

    assert_as_loop(scenario, **store)


@pytest.mark.parametrize("start", [lambda x: x[:1].expand(40, 33), lambda x: x[:, ::2].t()])
def test_strided_states_give_the_same_bits(start):
    def scenario(scan):
        x = torch.randn(40, 33, dtype=torch.float32, requires_grad=True)

        def step(z, _):
            return torch.stack([z.sin().exp() + z.mean(0), z], -1)[..., 0], None

        return scan(step, start(x), 3), [x]

    assert_as_loop(scenario, 1e-3)


def test_step_that_detaches_at_other_times_in_a_replay_raises():
    weight, calls = leaf(2.0), itertools.count()
    z, _ = aca.scan(
        lambda z, _: (weight * (z if next(calls) > 1 else z.detach()), None), leaf(1.0), 4
    )
    with pytest.raises(aca.ReplayError, match="Step 1 depended on other tensors"):
        z.backward()


def test_long_log_is_not_part_of_each_snapshot():
    log, z0 = [], leaf(1.0)

    def step(z, n):
        log.append(n)
        return 1.001 * z, None

    aca.scan(step, z0, 300)[0].backward()
    assert z0.grad.item() == pytest.approx(1.001**300)
    assert log[:300] == list(range(300))


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("holder", ["attribute", "list"])
@pytest.mark.parametrize("source", ["z", "x"])
def test_history_outside_the_state_is_refused(first, holder, source):
    history = nn.Module() if holder == "attribute" else []

    def step(z, x):
        n, u = x
        kept = 2 * (z if source == "z" else u)
        if n > first:
            z = z + (history.last if holder == "attribute" else history[-1])
        if n >= first:
            setattr(history, "last", kept) if holder == "attribute" else history.append(kept)
        return z + u, None

    with pytest.raises(aca.ReplayError, match=r"^step uses .* member of the state, or write a"):
        aca.scan(step, leaf(1.0), (torch.arange(8), torch.ones(8, requires_grad=True)))


@every_store
def test_tensor_that_only_some_steps_use(store):
    def scenario(scan):
        guide, z0 = leaf(0.3), torch.randn(3)
        hidden = [0] * 300 + [guide]  # too long to be searched
        step = lambda z, n: ((z * hidden[-1] if 4 <= n < 6 else z).sin(), None)  # noqa: E731
        return scan(step, z0.requires_grad_(), 8), [z0, guide]

    assert_as_loop(scenario, **store)


def test_xs_that_repeat_are_captured_or_come_from_the_weights():
    def scenario(scan):
        weight, shared = leaf([0.5, 0.2]), leaf([0.1, 0.3])
        xs = [(shared, weight * n, "label") for n in range(4)]
        step = lambda z, x: ((z * weight + x[0] * shared + x[1]).sin(), z)  # noqa: E731
        return scan(step, 2 * weight, xs), [weight, shared]

    assert_as_loop(scenario)


@every_store
def test_second_derivatives(store):
    def function(z0, weight, xs):
        z, ys = aca.scan(lambda z, x: ((z * weight + x).sin(), z * x), z0, xs, **store)
        return z.sum() + ys.sum()

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2,), (2,), (4, 2)]]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("autocasts", [False, True])
def test_half_precision_stays_as_it_is(autocasts):
    def scenario(scan):
        dtype = torch.float32 if autocasts else torch.bfloat16
        net, z0 = nn.Linear(3, 3).to(dtype), torch.randn(4, 3).to(dtype).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            results = scan(lambda z, _: (net(z).tanh(), z.sum()), z0, 5)
        assert results[0].dtype == torch.bfloat16
        return results, [z0, net.weight]

    assert_as_loop(scenario, 3e-2)


def test_step_may_write_into_its_state():
    def step(z, n):
        if n > 3:
            z *= 2
        return z, None

    z0 = leaf(1.0)
    z, _ = aca.scan(step, z0, 6, checkpoints=2)
    z.backward()
    assert (z0.item(), z.item(), z0.grad.item()) == (1, 4, 4)


def test_hook_on_a_weight_fires_once():
    weight, seen = leaf(2.0), []
    weight.register_hook(seen.append)
    aca.scan(lambda z, _: (weight * z, None), torch.ones(()), 3)[0].backward()
    assert seen == [12]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_without_gradients_it_is_the_plain_loop(context):
    step = lambda z, x: (z + x, 2 * z)  # noqa: E731
    with context():
        assert_same(*(scan(step, torch.ones(2), range(3, 9, 2)) for scan in (aca.scan, plain_loop)))


def test_inside_checkpoint_and_transforms():
    def total(z0):
        return aca.scan(lambda z, x: (z.sin() * x, None), z0, torch.tensor([2.0, 3, 4]))[0].sum()

    z0 = torch.randn(3, requires_grad=True)
    expected = torch.func.grad(total)(z0)
    assert_same(gradients_of(checkpoint(total, z0, use_reentrant=False), [z0])[0], expected)
    assert_same(torch.func.jacfwd(total)(z0), expected)


def test_no_steps():
    z0 = torch.ones(2)
    assert aca.scan(lambda z, x: 1 / 0, z0, []) == (z0, None)


def test_progress_shows_both_passes(capsys):
    aca.scan(lambda z, _: (2 * z, None), leaf(1.0), 3, progress=True)[0].backward()
    shown = capsys.readouterr().err
    assert "forward: 100%" in shown
    assert "backward: 100%" in shown


@pytest.mark.parametrize("part", ["z", "y"])
def test_step_that_cannot_be_replayed_raises(part):
    def step(z, _):
        noisy = z * random.random()
        return (noisy, z) if part == "z" else (z, noisy)

    z, ys = aca.scan(step, leaf(1.0), 3)
    with pytest.raises(aca.ReplayError, match=r"Step 2 gave another result.*A plain loop"):
        (z + ys.sum()).backward()


def test_xs_that_are_refilled_before_the_backward_pass():
    weight, xs = leaf(0.0), torch.tensor([1.0, 2.0])
    z, _ = aca.scan(lambda z, x: (z + weight * x, None), torch.zeros(()), xs)
    xs.zero_()
    z.backward()
    assert weight.grad == 3


KEEP = lambda z, x: (z, None)  # noqa: E731
BAD_CALLS = {
    "step must be callable": (3, {}, 2),
    "must return a pair": (lambda z, x: z, {}, 2),
    r"Step 1 returned the z Tensor\[3\]": (lambda z, n: (z.repeat(3)[: 2 + n], None), {}, 2),
    r"Step 0 returned the z \(Tensor": (lambda z, n: ((z, z), None), {}, 2),
    "step 1 returned None": (lambda z, n: (z, None if n else z), {}, 2),
    r"step 1 returned Tensor\[1\]": (lambda z, n: (z, z[n:]), {}, 2),
    "y of a step must be None, a tensor": (lambda z, n: (z, n), {}, 2),
    "integer member": (lambda z, n: (z.long(), None), {}, 2),
    "same length": (KEEP, {}, (torch.ones(2), torch.ones(3))),
    "xs must be .* but is -1": (KEEP, {}, -1),
    "xs must be .* but is 2.5": (KEEP, {}, 2.5),
    "first axis, for the steps": (KEEP, {}, torch.tensor(3)),
    "checkpoints must be": (KEEP, {"checkpoints": 0}, 2),
    "cannot be combined": (KEEP, {"checkpoints": 2, "memory_budget": "1MB"}, 2),
    "at least [0-9]+ bytes": (KEEP, {"memory_budget": 10}, 2),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call(message):
    step, options, xs = BAD_CALLS[message]
    with pytest.raises(aca.OptionError, match=message):
        aca.scan(step, leaf([1.0, 2.0]), xs, **options)


@pytest.mark.parametrize("kind", ["slice", "passed on", "counted"])
def test_state_takes_no_more_memory_than_is_counted(kind):
    weight, table = torch.ones(2**15, requires_grad=True), torch.zeros(2**15, dtype=torch.long)

    def step(state, _):
        z, counts = state
        return ((weight * z)[:1], counts + 1 if kind == "counted" else counts), None

    def train():
        z0 = (torch.ones(1), table[:1] if kind == "slice" else table)
        budget = 25 * table.nbytes if kind == "counted" else None
        aca.scan(step, z0, 50, memory_budget=budget)[0][0].sum().backward()

    assert measure(train).peak < 25 * table.nbytes


class TestMemory:
    @pytest.fixture
    def usage(self, device):
        net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)).to(device)
        z0 = torch.randn(64, 64, device=device)

        def usage(steps, **options):
            def train():
                z, _ = aca.scan(lambda z, _: (z + net(z) / steps, None), z0, steps, **options)
                torch.autograd.grad(z.sum(), list(net.parameters()))

            return measure(train, device)

        usage(1)
        usage.state = z0.nbytes
        gc.disable()
        yield usage
        gc.enable()

    @pytest.mark.slow_on_stand_in
    def test_ten_times_the_steps_with_checkpoints(self, usage):
        assert usage(200, checkpoints=8).peak <= 1.1 * usage(20, checkpoints=8).peak

    @pytest.mark.slow_on_stand_in
    def test_each_step_takes_one_state_and_nothing_stays(self, usage):
        few, many = usage(5), usage(25)
        assert many.peak - few.peak == 20 * usage.state
        assert many.live == 0

    @pytest.mark.slow_on_stand_in
    def test_budget_holds(self, usage):
        assert usage(100, memory_budget="2.5MB").peak <= 2.5e6 < usage(150).peak
