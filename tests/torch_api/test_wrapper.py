"""Keeping a compiled graph's temporaries between calls, on wrappers like those Inductor writes."""

import pytest
import torch

from aca._torch.compiler import compile_graph, trace_graph
from aca._torch.wrapper import with_workspace

ALLOCATED = []


def empty_strided_cpu(shape, stride, dtype):
    ALLOCATED.append(shape)
    return torch.empty_strided(shape, stride, dtype=dtype)


def reinterpret_tensor(tensor, shape, stride, offset):
    return tensor.as_strided(shape, stride, offset)


def call(args):
    (x,) = args
    args.clear()
    small = empty_strided_cpu((2,), (1,), torch.float32)
    row = reinterpret_tensor(small, (1, 2), (2, 1), 0)
    large = empty_strided_cpu((5000,), (1,), torch.float32)
    torch.mul(x, 2, out=small)
    result = empty_strided_cpu((1, 2), (2, 1), torch.float32)
    torch.add(row, 1, out=result)
    del small
    del large
    alias = result.view(2)
    return (alias,)


def test_only_small_temporaries_are_kept():
    run = with_workspace(call)()
    ALLOCATED.clear()
    (first,), (second,) = run([torch.ones(2)]), run([torch.zeros(2)])
    assert (first.tolist(), second.tolist()) == ([3, 3], [1, 1])
    assert ALLOCATED == [(5000,), (1, 2)] * 2


def test_each_pass_has_its_own():
    bind = with_workspace(call)
    ALLOCATED.clear()
    bind(), bind()
    assert ALLOCATED == [(2,), (2,)]


def branching(args):
    if args:
        return (empty_strided_cpu((2,), (1,), torch.float32),)


@pytest.mark.parametrize("run", [branching, print])
def test_other_code_is_left_as_it_is(run):
    assert with_workspace(run)() is run


@pytest.mark.slow
def test_inductor_writes_such_wrappers():
    inputs = [torch.randn(3, 3)]
    graph = trace_graph(lambda x: [(x.sin() @ x.cos()).exp().t().contiguous()], inputs, {})
    run = compile_graph(graph, inputs, 2**13)
    bound = with_workspace(run)()
    assert bound is not run
    points = torch.randn(2, 3, 3)
    found = [bound([x.clone()])[0] for x in points]
    torch.testing.assert_close(torch.stack(found), (points.sin() @ points.cos()).exp().mT)
