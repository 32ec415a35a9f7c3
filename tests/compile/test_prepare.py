"""`aca.prepare` undoes its trial solve, whatever buffers the field has."""

import math

import pytest
import torch
from torch import nn

import aca
from tests.helpers import COMPILED, Net, assert_same, leaf

pytestmark = COMPILED


@pytest.mark.parametrize("middle", [2.0, math.nan], ids=["complete", "missing"])
@pytest.mark.parametrize("backend", [False, True, "inductor"])
@pytest.mark.mostly_slow(4)
def test_field_that_reads_a_signal(backend, middle):
    source = leaf([0.0, 0.0, middle, 4.0, 0.0])
    # `relu` saves its result, so the backward pass would notice a write into the values.
    signal = aca.Signal([0, 1, 1.01, 1.02, 1.04], source.relu())
    options = {"method": "heun_euler", "rtol": 1e-2, "t1": 2, "compile": backend}
    prepared = aca.prepare(lambda t, z: signal(t), torch.tensor(0.0), options)
    solution = prepared(torch.tensor(1.0))
    assert solution.z.item() == pytest.approx(1.08)
    assert solution.stats.backend == ("inductor" if backend else "eager")
    (gradient,) = torch.autograd.grad(solution.z, source)
    assert gradient[3].item() == pytest.approx(0.02 if math.isnan(middle) else 0.015)


def test_field_with_buffers_that_are_none():
    func, z0 = Net(nn.BatchNorm1d(8, track_running_stats=False)), torch.randn(4, 3)
    options = {"method": "euler", "h": 0.5, "compile": False}
    assert_same(aca.prepare(func, z0, options)(z0).z, aca.solve(func, z0, options).z)
