"""`aca.prepare`."""

import gc
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import aca
from aca._compile import signature
from tests.helpers import Decay, Net, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")


def decay(t, z, k):
    return k * z


def value_and_gradient(solution, x):
    assert solution.stats.backend == "native"
    return pytest.approx([solution.z.item(), gradients_of(solution.z.sum(), [x])[0].item()], 1e-4)


def test_new_starts_args_and_times():
    prepared = aca.prepare(decay, torch.ones(()), args=(leaf(-1.0),))
    for start, rate, times in [(2, -0.5, {}), (1e-12, 1, {}), (1, 1, {"t1": 2}), (1, 1, {})]:
        k, span = leaf(float(rate)), times.get("t1", 1)
        z = start * math.exp(rate * span)
        solution = prepared(torch.tensor(float(start)), k, **times)
        assert (solution.z / z).item() == pytest.approx(1, 1e-4)
        assert [z, span * z] == value_and_gradient(solution, k)
    with pytest.raises(aca.OptionError, match="but not rtol"):
        prepared(torch.ones(()), rtol=1e-3)


def test_every_change_of_the_closure_is_seen():
    held = {"k": leaf(-1.0), "gain": 1.0}
    prepared = aca.prepare(lambda t, z: held["k"] * (held["gain"] * t) * z, torch.ones(()))
    held["k"] = leaf(-1.0)  # the same value, and the slope at the start is zero whatever they are
    assert [math.exp(-0.5), math.exp(-0.5) / 2] == value_and_gradient(
        prepared(torch.ones(())), held["k"]
    )
    held["gain"] = 4.0
    assert [math.exp(-2), 2 * math.exp(-2)] == value_and_gradient(
        prepared(torch.ones(())), held["k"]
    )


class Sneaky:
    """z' = -rate·t·z, whose slope at the start is zero whatever the rate is."""

    def __init__(self):
        self.array = np.array([1.0, 3.0])
        self.table = [0.0] * 5000 + [1.0]
        self.index = torch.tensor([0])
        self.rates = torch.tensor([1.0, 3.0])
        self.first = 0

    def __call__(self, t, z):
        return -self.read() * t * z


# How the rate is read, and how it is changed from 1 to 3.
CHANGES = {
    "from_numpy": (lambda x: torch.from_numpy(x.array)[0], lambda x: x.array.fill(3)),
    "an array": (lambda x: torch.tensor(x.array)[0], lambda x: x.array.fill(3)),
    "a long list": (lambda x: x.table[-1], lambda x: x.table.__setitem__(-1, 3.0)),
    "an index": (lambda x: x.rates[x.index][0], lambda x: x.index.numpy().fill(1)),
    "a slice": (lambda x: x.rates[x.first :][0], lambda x: setattr(x, "first", 1)),
    "through NumPy": (lambda x: x.rates[0], lambda x: x.rates.numpy().fill(3)),
    "the strides": (lambda x: x.rates[0], lambda x: setattr(x, "rates", x.rates[1].expand(2))),
    "the environment": (
        lambda x: float(os.environ.get("RATE", 1)),
        lambda x: os.environ.update(RATE="3"),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_that_the_first_slope_does_not_show_is_seen(name, monkeypatch):
    monkeypatch.setenv("RATE", "1")
    read, change = CHANGES[name]
    func = Sneaky()
    func.read = lambda: read(func)
    prepared = aca.prepare(func, torch.ones(()), compile="native")
    assert prepared(torch.ones(())).z.item() == pytest.approx(math.exp(-0.5), 1e-4)
    change(func)
    assert prepared(torch.ones(())).z.item() == pytest.approx(math.exp(-1.5), 1e-4)


def test_later_calls_do_not_record_the_field_again(monkeypatch):
    prepared = aca.prepare(Net(), torch.ones(3))
    monkeypatch.delattr(signature.OperationLog, "watching")
    assert prepared(torch.randn(3)).stats.backend == "native"
    assert prepared(torch.randn(3), t1=2).stats.backend == "native"
    assert aca.solve(prepared.func, torch.randn(3), compile=True).stats.backend == "native"


def test_times_that_change_or_become_learned_are_read_again():
    end = torch.tensor(1.0)
    prepared = aca.prepare(Decay(), torch.ones(()), t1=end, compile="native")
    end *= 2
    assert prepared(torch.ones(())).z.item() == pytest.approx(math.exp(-2), 1e-4)
    end.requires_grad_()
    with pytest.raises(aca.OptionError, match="a time requires grad"):
        prepared(torch.ones(()))


def test_function_that_begins_to_read_values_is_seen():
    def decaying(rate):
        return lambda t, z: -z * rate(t)

    assert (
        aca.solve(decaying(lambda t: 1.0), torch.ones(()), compile=True).stats.backend == "native"
    )
    with pytest.warns(UserWarning, match="runs eagerly"):
        z = aca.solve(decaying(lambda t: float(t.tolist() < 0.5)), torch.ones(()), compile=True).z
    assert z.item() == pytest.approx(math.exp(-0.5), 1e-3)


def test_parameters_may_change_before_the_backward_pass():
    func = Decay()
    solution = aca.prepare(func, torch.ones(()))(torch.ones(()))
    func.a.detach().add_(1)
    assert [1 / math.e] * 2 == value_and_gradient(solution, func.a)


@pytest.mark.spawns
def test_pickled_to_another_process():
    script = "import pickle, sys, torch; s = pickle.load(sys.stdin.buffer)(torch.ones(()).double())"
    script += "; print(s.stats.backend, round(s.z.item(), 4))"
    given = pickle.dumps(aca.prepare(Decay(), torch.ones(())))
    done = subprocess.run(
        [sys.executable, "-c", script], input=given, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"native", b"0.3679"]


def test_preparing_leaves_no_trace_in_a_field_that_runs_eagerly():
    norm = torch.nn.BatchNorm1d(2)
    with pytest.warns(UserWarning, match="runs eagerly"):
        prepared = aca.prepare(lambda t, z: norm(z), torch.randn(4, 2), method="euler", h=0.5)
    assert norm.num_batches_tracked == 0
    assert prepared(torch.randn(4, 2)).stats.backend == "eager"


def test_preparing_leaves_a_lazy_module_usable():
    layer = torch.nn.LazyLinear(3, bias=False)
    prepared = aca.prepare(lambda t, z: layer(z), torch.ones(3), compile=False)
    z = prepared(torch.ones(3)).z
    assert z.tolist() == pytest.approx(torch.matrix_exp(layer.weight).sum(1).tolist(), 1e-3)


def test_field_that_starts_to_draw_gets_the_eager_solves_numbers():
    func, options = Net(torch.nn.Dropout(0.5)).eval(), {"method": "euler", "h": 0.5}
    assert aca.solve(func, torch.ones(3), options, compile=True).stats.backend == "native"

    def solve(**more):
        torch.manual_seed(0)
        return aca.solve(func.train(), torch.ones(3), options | more).z

    with pytest.warns(UserWarning, match="runs eagerly"):
        assert torch.equal(solve(compile=True), solve())


def test_memory_is_flat_over_many_calls():
    func = Decay()
    prepared = aca.prepare(func, torch.ones(()))

    def live_after(calls):
        for _ in range(calls):
            prepared(torch.ones(())).z.backward()
        gc.collect()
        return len(gc.get_objects())

    assert abs(live_after(30) - live_after(200)) < 20


def test_ctrl_c_stops_a_long_solve(request):
    prepared = aca.prepare(Decay(), torch.ones(()), max_step=0.01, neval_max=10**10)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        prepared(torch.ones(()), t1=3e5)
    assert time.monotonic() - start < 10  # it has 30 million steps


def test_prepared_solve_lets_go_of_its_arguments():
    prepared, k = aca.prepare(decay, torch.ones(()), args=(leaf(-1.0) * 1,)), leaf(-2.0) * 1
    assert prepared(torch.ones(()), k).stats.backend == "native"
    gone = weakref.ref(k)
    del k
    assert gone() is None
