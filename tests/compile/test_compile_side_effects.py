"""compile=True on fields that count their calls, or keep values from their first call."""

import collections
import gc
import math
import weakref

import pytest
import torch
from torch import nn

import aca
from tests.compile import first_is_quick
from tests.helpers import (
    COMPILED,
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    by_backprop,
    gradients,
    leaf,
    quick,
)

pytestmark = COMPILED

EULER = {"method": "euler", "h": 0.3, "compile": True}
LOOPS = {
    "euler": EULER,
    "checkpoints": {"method": "bosh3", "rtol": 1e-3, "checkpoints": 2, "compile": True},
    "per_sample": {"method": "heun_euler", "rtol": 0.01, "per_sample": True, "compile": True},
    "reset": EULER | {"jump_t": [0.5], "on_jump": lambda t, z, index: 2 * z},
    "rodas5p": {"method": "rodas5p", "rtol": 1e-3, "compile": True},
    "rkc": {"method": "rkc", "rtol": 1e-3, "compile": True},
}
CALLS = 0


def in_attribute():
    class Counting(Decay):
        nfe = 0

        def forward(self, t, z):
            self.nfe += 1
            return self.a * z

    func = Counting()
    return func, lambda: func.nfe


def in_closure():
    calls = 0

    def field(t, z):
        nonlocal calls
        calls = 1 + calls
        return -z

    return field, lambda: calls


def in_global():
    def field(t, z):
        global CALLS
        CALLS += 1
        return -z

    before = CALLS
    return field, lambda: CALLS - before


def in_shared_variables():
    calls, before = 0, CALLS

    def count():
        global CALLS
        nonlocal calls
        calls, CALLS = calls + 1, CALLS + 1

    def field(t, z):
        global CALLS
        nonlocal calls
        calls, CALLS = calls + 1, CALLS + 1
        count()
        return -z

    return field, lambda: (calls + CALLS - before) / 4


def in_dict():
    counts = collections.Counter()

    def field(t, z):
        counts["rows"] += 3
        return -z

    return field, lambda: counts["rows"] / 3


def in_buffer():
    class Counting(Decay):
        def forward(self, t, z):
            self.calls += 1
            return self.a * z

    func = Counting()
    func.register_buffer("calls", torch.tensor(0.0))
    return func, lambda: func.calls.item()


def in_tensor():
    calls = torch.tensor(0)

    def field(t, z):
        calls.add_(1)
        return -z

    return field, calls.item


COUNTERS = {
    x.__name__: x for x in (in_attribute, in_closure, in_global, in_shared_variables, in_dict)
}
TENSOR_COUNTERS = {x.__name__: x for x in (in_buffer, in_tensor)}


def check_counts(place, options, graphs):
    field, count = (COUNTERS | TENSOR_COUNTERS)[place]()
    for _ in range(2):  # the second solve finds its graphs in the cache
        before, z0, compilations = count(), leaf([[1.0], [2.0]]), graphs.compilations
        solution = aca.solve(field, z0, options)
        stats = solution.stats
        assert count() - before == stats.nfe_forward
        solution.z.sum().backward()
        assert_same(z0.grad, solution.z / z0, 1e-9)  # the solution is linear in z0
        replayed = stats.nfe_backward * (place in COUNTERS)  # a replay leaves tensors alone
        assert count() - before == stats.nfe_forward + replayed
    assert graphs.compilations == compilations > 0


@pytest.mark.parametrize("place", COUNTERS | TENSOR_COUNTERS)
def test_counters_go_on_counting(place, graphs):
    check_counts(place, EULER, graphs)


@pytest.mark.parametrize("place", ["in_attribute", "in_buffer"])
@pytest.mark.parametrize("loop", list(LOOPS)[1:])
@first_is_quick
def test_counters_in_every_loop(loop, place, graphs):
    check_counts(place, LOOPS[loop], graphs)


@pytest.mark.parametrize("place", ["in_attribute", "in_buffer"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("loop", ["euler", "per_sample", "rodas5p", "rkc"])
@first_is_quick
def test_counters_without_gradients(loop, context, place, graphs):
    field, count = (COUNTERS | TENSOR_COUNTERS)[place]()
    with context():
        solution = aca.solve(field, torch.ones(2, 1), LOOPS[loop])
    assert count() == solution.stats.nfe_forward
    assert solution.z.flatten().tolist() == pytest.approx([math.exp(-1)] * 2, abs=0.06)
    assert graphs.compilations == 1


def test_callback_sees_the_count_so_far():
    (field, count), seen = in_attribute(), []
    aca.solve(field, torch.ones(2), EULER, callback=lambda *_: seen.append(count()))
    assert seen == [2, 3, 4, 5]  # the eager first call, and one more in each step


TABLE = [1.0] * 3 + [2.0] * 99
READS = {
    "comparison": lambda n: 2.0 if n > 3 else 1.0,
    "float on the left": lambda n: 2.0 if 0.1 * n > 0.35 else 1.0,
    "index": lambda n: TABLE[n],
    "math": lambda n: 2.0 if math.sqrt(n) > 1.8 else 1.0,
    "shift": lambda n: 1.0 + (n >> 2),
    "range": lambda n: 2.0 if len(range(n)) > 3 else 1.0,
    "sum": lambda n: 2.0 if n + 1 > 4 else 1.0,
    "tensor": lambda n: (torch.tensor(1.0) * n).clamp(min=3),
}


@pytest.mark.parametrize("read", READS)
def test_counter_that_the_field_reads_runs_eagerly(read):
    def solve(options):
        calls = 0

        def field(t, z):
            nonlocal calls
            calls += 1
            return -z * READS[read](calls)

        return aca.solve(field, torch.ones(2), options, h=0.1).z, calls

    with pytest.warns(UserWarning, match="reads its own counter"):
        found = solve(EULER)
    assert_same(found, solve(by_backprop(EULER)))


class Bookkeeping(Decay):
    """`keep(self, is_first)` does its bookkeeping, and returns a factor for the slope."""

    def __init__(self, keep):
        super().__init__()
        self.keep, self.has_run, self.nfe = keep, False, 0
        self.register_buffer("count", torch.tensor(1.0))

    def forward(self, t, z):
        is_first, self.has_run = not self.has_run, True
        return self.a * z * self.keep(self, is_first)


def counts_solves(func, is_first):
    func.nfe += is_first
    if is_first:
        func.count += 1
    return 1


def counts_later_calls(func, is_first):
    if not is_first:
        func.count += 1
    return 1


def keeps_a_size(func, is_first):
    if is_first:
        func.size = 2
    return torch.ones(func.size) / func.size


def reads_its_buffer(func, is_first):
    func.count += 1
    return func.count.clamp(min=3)


def reads_its_buffer_later(func, is_first):
    func.count += 1
    return 3 if is_first else func.count.clamp(min=3)


def counts_through_data(func, is_first):
    func.count.data += 1
    return 1


def writes_later(func, is_first):
    if not is_first:
        func.count.mul_(2)
    return 1


def writes_a_view_later(func, is_first):
    if not is_first:
        func.count[None][0] = func.count + 1
    return 1


def counts_in_a_float(func, is_first):
    func.nfe += 0.5
    return 1


def bookkeeping(keep):
    def scenario(solve):
        func = Bookkeeping(keep)
        z = solve(func, torch.ones(2))
        return z, func.count.clone(), func.nfe, torch.autograd.grad(z.sum(), func.a)

    return scenario


@pytest.mark.parametrize("keep", [counts_solves, keeps_a_size])
def test_first_call_with_books_of_its_own(keep):
    assert_matches_backprop(bookkeeping(keep), EULER)


def test_counter_beside_an_integer_that_is_read():
    def keep(func, is_first):
        func.nfe += 1
        return keeps_a_size(func, is_first)

    func = Bookkeeping(keep)
    assert aca.solve(func, torch.ones(2), EULER).stats.nfe_forward == func.nfe


@pytest.mark.parametrize(
    "keep",
    [
        reads_its_buffer,
        reads_its_buffer_later,
        counts_later_calls,
        counts_through_data,
        writes_later,
        writes_a_view_later,
        counts_in_a_float,
    ],
)
def test_running_eagerly_leaves_no_trace_of_the_attempt(keep):
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_matches_backprop(bookkeeping(keep), EULER)


class Classifier(Net):
    """As in the examples of torchdiffeq and torch_ACA, which read the count after each pass."""

    def __init__(self):
        super().__init__(nn.GroupNorm(2, 8), nn.ReLU(inplace=True))
        self.nfe = 0

    def forward(self, t, z):
        self.nfe += 1
        return super().forward(t, z)


@pytest.mark.parametrize(
    "solve",
    [
        lambda f, z, more: aca.odeint_adjoint(
            f, z, torch.tensor([0.0, 1.0]), rtol=1e-3, options=more
        ),
        lambda f, z, more: aca.odesolve_adjoint(f, z, {"method": "RK23", "rtol": 1e-3} | more),
    ],
    ids=["torchdiffeq", "torch_ACA"],
)
@first_is_quick
def test_classifier_that_counts(solve):
    def train(more):
        torch.manual_seed(1)
        func, counts = Classifier(), []
        optimizer = torch.optim.SGD(func.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            z = solve(func, torch.randn(4, 3), more)
            counts.append(func.nfe)
            func.nfe = 0
            z.square().mean().backward()
            assert func.nfe > 0
            func.nfe = 0
            optimizer.step()
        return counts, list(func.parameters())

    assert_same(train({"compile": True}), train({}), 1e-9)


class Ffjord(Net):
    """As in FFJORD: a buffer counts the calls, and each solve's first call draws the noise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("_num_evals", torch.tensor(0.0))

    def before_odeint(self):
        self._e = None
        self._num_evals.fill_(0)

    def forward(self, t, states):
        y = states[0]
        self._num_evals += 1
        if self._e is None:
            self._e = torch.randn_like(y)
        with torch.set_grad_enabled(True):
            y.requires_grad_(True)
            t.requires_grad_(True)
            dy = super().forward(t[:, None] if t.dim() else t, y)
            (row,) = torch.autograd.grad(dy, y, self._e, create_graph=True)
        return dy, -(row * self._e).sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("loop", "learns_time"),
    quick([(loop, loop != "rodas5p") for loop in LOOPS] + [("rkc", False)], ("euler", True)),
)
def test_ffjord(loop, learns_time, graphs):
    options = LOOPS[loop] | ({"on_jump": lambda t, z, index: z} if loop == "reset" else {})

    def scenario(solve):
        func, root, seen = Ffjord(), leaf(0.9), []
        for _ in range(2):
            func.before_odeint()
            end = root * root if learns_time else 0.81
            z, logp = solve(func, (torch.randn(2, 3), torch.zeros(2, 1)), t_eval=None, t1=end)
            noise, count = func._e, func._num_evals.item()
            (z.square().sum() + logp.sum()).backward()
            assert (func._e is noise, func._num_evals.item()) == (True, count)
            seen.append((z, logp, noise))
        return seen, gradients([root, *func.parameters()])

    if loop == "rkc" and learns_time:
        with pytest.warns(UserWarning, match="times that require grad"):
            assert_matches_backprop(scenario, options, 1e-9)
    else:
        assert_matches_backprop(scenario, options, 1e-9)
        assert 2 <= graphs.compilations <= 3


class Cached(nn.Module):
    """Computes its rates once per solve. They are differentiable, and also used directly."""

    def __init__(self):
        super().__init__()
        self.logs, self.rates = nn.Parameter(torch.randn(3)), None

    def forward(self, t, z):
        if self.rates is None:
            self.rates = self.logs.exp()
        return torch.sin(z * self.logs) - self.rates * z


@pytest.mark.parametrize("loop", quick(LOOPS, "euler"))
@pytest.mark.parametrize("create_graph", quick([False, True], False))
def test_differentiable_value_cached_at_the_first_call(loop, create_graph, graphs):
    def scenario(solve):
        func, seen = Cached(), []
        for _ in range(2):
            func.rates = None
            loss = solve(func, torch.ones(2, 3)).square().sum() + func.rates.sum()
            (slope,) = torch.autograd.grad(loss, func.logs, create_graph=create_graph)
            seen += [slope, *(torch.autograd.grad(slope.sum(), func.logs) if create_graph else ())]
            with torch.no_grad():
                func.logs -= 0.1
        return seen

    assert_matches_backprop(scenario, LOOPS[loop], 1e-9)
    assert 2 <= graphs.compilations <= 3


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("checkpoints", [None, 2])
@pytest.mark.parametrize("kind", ["start", "differentiable"])
@first_is_quick
def test_refined_steps_see_the_cached_value(kind, checkpoints, per_sample):
    a, kept = leaf(2.0), {}

    def field(t, z):
        if not kept:
            kept["factor"] = 1 + t.detach().sum() if kind == "start" else a / 2
        return -a * kept["factor"] * z

    z0 = leaf([[0.0]])
    options = {"t1": 5, "checkpoints": checkpoints, "per_sample": per_sample}
    # A field that reads `t` takes short steps at rest, which the default limit would let pass.
    solution = aca.solve(field, z0, options, gradient_rtol=1e-8, compile=True)
    solution.z.sum().backward()
    assert z0.grad.item() == pytest.approx(math.exp(-10), rel=0.02)
    assert solution.stats.refined


@pytest.mark.parametrize("loop", quick(LOOPS, "euler"))
def test_cached_value_that_depends_on_the_state_is_refused(loop):
    kept = {}

    def field(t, z):
        if not kept:
            kept["start"] = 2 * z
        return kept["start"] - z

    with pytest.warns(match="runs eagerly"), pytest.raises(aca.ReplayError, match="earlier calls"):
        aca.solve(field, leaf([[1.0]]), LOOPS[loop]).z.sum().backward()


@pytest.mark.parametrize("loop", quick(LOOPS, "euler"))
def test_cache_keeps_no_model_alive(loop, graphs):
    func, z0 = Cached(), torch.ones(2, 3)
    aca.solve(func, z0, LOOPS[loop]).z.sum().backward()
    alive = [weakref.ref(x) for x in (func, func.logs, func.rates, z0)]
    del func, z0
    gc.collect()
    assert [reference() for reference in alive] == [None] * 4
    assert graphs.compilations >= 2


@pytest.mark.parametrize("loop", quick(["euler", "per_sample", "rkc"], "euler"))
def test_two_solves_with_their_own_noise_before_one_backward_pass(loop):
    def scenario(solve):
        func, state = Ffjord(), (torch.randn(2, 3), torch.zeros(2, 1))
        for _ in range(2):
            func.before_odeint()
            state = solve(func, state)
        func.before_odeint()
        loss = state[0].square().sum() + state[1].sum()
        for _ in range(2):
            loss.backward(retain_graph=True)
        return gradients(func.parameters()), func._num_evals, func._e

    assert_matches_backprop(scenario, LOOPS[loop], 1e-9)


@pytest.mark.parametrize("place", ["in_attribute", "in_buffer"])
@pytest.mark.parametrize("loop", ["euler", "per_sample", "rkc"])
@first_is_quick
def test_counters_under_create_graph(loop, place):
    (func, count), z0 = (COUNTERS | TENSOR_COUNTERS)[place](), torch.ones(1, 1)
    solution = aca.solve(func, z0, LOOPS[loop], event=lambda t, z: t - 0.8)
    torch.autograd.grad(solution.z, func.a, create_graph=True)
    stats = solution.stats
    assert count() == stats.nfe_forward + stats.nfe_backward * (place in COUNTERS)


@pytest.mark.parametrize("checkpoints", [None, 1])
@first_is_quick
def test_reset_that_counts_and_calls_the_field(checkpoints):
    def scenario(solve):
        func = Cached()
        func.resets = 0

        def on_jump(t, z, index):
            func.resets += 1
            return z + func.resets * func(t, z)

        z = solve(func, torch.ones(2, 3), jump_t=[0.0, 0.4, 0.7], on_jump=on_jump)
        return z, torch.autograd.grad(z.sum(), func.logs), func.resets

    assert_matches_backprop(scenario, EULER | {"checkpoints": checkpoints})


@pytest.mark.parametrize("checkpoints", quick([None, 1], 1))
def test_reset_that_reads_the_counter_buffer(checkpoints):
    (func, _), z0 = in_buffer(), leaf(1.0)
    resets = {"jump_t": [0.4, 0.7], "on_jump": lambda t, z, index: z * func.calls.clone()}
    z = aca.solve(func, z0, EULER | resets, checkpoints=checkpoints).z
    assert_same(torch.autograd.grad(z, z0)[0], z)  # the solution is linear in z0


def test_callback_that_clears_the_cached_value():
    func = Cached()
    with pytest.raises(aca.ReplayError, match="changed during the solve"):
        aca.solve(func, torch.ones(3), EULER, callback=lambda *_: setattr(func, "rates", None))
