"""Ctrl-C leaves the user's objects and torch's modes as they were, wherever it lands."""

import logging
import math
import os
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn

import aca
from tests.helpers import Net, assert_same, leaf

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")


@pytest.fixture
def ctrl_c(monkeypatch):
    """A function that has the kernel raise KeyboardInterrupt after some seconds."""
    # Python discards an interrupt that lands in a garbage collector's callback, such as Hypothesis
    # has. pytest's hook would keep it, and through its traceback every tensor of the running step.
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.autograd.is_multithreading_enabled(),
        torch.is_autocast_cache_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        signal.getsignal(signal.SIGINT),
    )


@pytest.mark.parametrize("count", [150, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{"method": "midpoint", "h": 0.5}, {"rtol": 0.1}])
def test_interrupt_at_seeded_moments(ctrl_c, options, count):
    func, w, z0 = Net(nn.Dropout(0.01), nn.BatchNorm1d(8)), leaf(0.1), torch.randn(4, 3)
    scale, moments, interrupted = w.exp(), random.Random(0), 0

    def objects():
        return [id(x) for x in (scale, *func.parameters(), *func.buffers())]

    def solve():
        return aca.solve(lambda t, z: func(t, z) * scale * w, z0, options).z.sum()

    def differentiate(loss):
        torch.autograd.grad(loss, [scale, *func.parameters()], retain_graph=True)

    loss = solve()
    func.eval()  # so that the backward pass has to change this, and to change it back
    for run in (solve, lambda: differentiate(loss)):
        start = time.perf_counter()
        run()
        seconds, before = time.perf_counter() - start, (objects(), modes())
        for _ in range(count // 2):
            try:
                ctrl_c(moments.uniform(1e-5, seconds))
                run()
                ctrl_c(0)
            except KeyboardInterrupt:
                interrupted += 1
            assert (objects(), modes()) == before
            assert not any(module.training for module in func.modules())
    assert interrupted > count / 20


def test_field_that_hangs_is_interrupted_at_once(ctrl_c):
    ctrl_c(0.05)
    with pytest.raises(KeyboardInterrupt):
        aca.solve(lambda t, z: time.sleep(1000), torch.ones(1))


def test_long_solve_is_interrupted(ctrl_c):
    ctrl_c(0.05)
    with pytest.raises(KeyboardInterrupt):
        aca.solve(torch.mul, torch.zeros(1), method="euler", h=1e-8, neval_max=10**9)


@pytest.fixture(autouse=True)
def _sigint_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def solve_that_signals(interface, device):
    """A loss, whose backward pass gets SIGINT in the field's third call, and a count of those."""
    func, z0 = Net().to(device), torch.randn(4, 3, device=device)
    log = logging.getLogger(f"calls {id(func)}")  # a library's object, which no replay rewinds
    log.calls = -math.inf

    def field(t, z):
        log.calls += 1
        if log.calls == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return func(t, z)

    loss = interface(field, z0).sum()
    log.calls = 0
    return loss, list(func.parameters()), log


INTERFACES = {
    "fixed": lambda func, z0: aca.solve(func, z0, method="midpoint", h=0.05).z,
    "adaptive": lambda func, z0: aca.solve(func, z0, max_step=0.1, t_eval=[0.5, 1]).z,
    "per_sample": lambda func, z0: aca.solve(func, z0, max_step=0.2, per_sample=True).z,
}


@pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
def test_backward_pass_is_interrupted_within_a_step(interface, device):
    loss, _, log = solve_that_signals(interface, device)
    before = modes()
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert 3 <= log.calls <= 7
    assert modes() == before


def test_handler_that_does_not_raise_lets_the_backward_pass_finish(device):
    loss, parameters, log = solve_that_signals(INTERFACES["fixed"], device)
    handled_at = []
    previous = signal.signal(signal.SIGINT, lambda *_: handled_at.append(log.calls))
    try:
        found = torch.autograd.grad(loss, parameters, retain_graph=True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert handled_at in ([3], [4])
    assert_same(found, torch.autograd.grad(loss, parameters))
