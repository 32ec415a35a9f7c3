"""What the package relies on in private torch APIs. Those of the compiler: test_compile.py."""

import re
from pathlib import Path

import torch
from torch import nn
from torch.autograd import forward_ad

import aca
from aca import _torch
from tests.helpers import leaf


def test_no_other_module_uses_them():
    root = Path(aca.__file__).parent
    private = re.compile(r"torch(\.\w+)*\._(?!_)|\._(version|base|backward_hooks|parameters)\b")
    sources = [*root.glob("*.py"), *root.glob("*/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["_torch.py"]


def test_versions():
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert _torch.versions([torch.ones(1), torch.ones(1).add_(1), uncounted]) == [0, 1, 0]


def test_is_view():
    assert [_torch.is_view(x) for x in (torch.ones(2), torch.ones(2)[0])] == [False, True]


def test_transforms_active():
    seen = [_torch.transforms_active()]
    torch.func.vmap(lambda x: seen.append(_torch.transforms_active()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(_torch.transforms_active())
    assert seen == [False, True, True]


def test_saved_tensor_hooks_active():
    with torch.autograd.graph.save_on_cpu():
        assert _torch.saved_tensor_hooks_active()
    assert not _torch.saved_tensor_hooks_active()


def test_saved_tensors_are_released_unless_the_graph_is_retained():
    seen = []

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            _torch.release_saved_tensors(ctx)
            try:
                seen.append((_torch.graph_is_retained(), len(ctx.saved_tensors)))
            except RuntimeError:
                seen.append((_torch.graph_is_retained(), 0))
            return gradient

    y = Identity.apply(leaf(1.0))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [(True, 1), (False, 0)]


def test_nodes():
    x = leaf([1.0, 2.0])
    older, mark, newer = x.exp(), _torch.next_node_number(), x.double().sin()
    assert _torch.node_number(older.grad_fn) < mark <= _torch.node_number(newer.grad_fn)
    assert type(older.grad_fn.next_functions[0][0]) is _torch.AccumulateGrad
    assert _torch.result_types(newer.grad_fn) == [(torch.float64, [2])]
    assert [saved.data_ptr() for saved in _torch.saved_by(older.grad_fn)] == [older.data_ptr()]


def test_pull_back_and_muted_hooks():
    x, unused = leaf(3.0), leaf(1.0)
    x.register_hook(torch.neg)
    with _torch.hooks_muted([x]):
        assert _torch.pull_back([x * x], [torch.tensor(2.0)], [x, unused], False) == (12, None)
    assert torch.autograd.grad(x * x, x) == (-6,)
    assert x.grad is None


def test_parametrizations_cached():
    with nn.utils.parametrize.cached():
        assert _torch.parametrizations_cached()
    assert not _torch.parametrizations_cached()


def test_module_internals():
    module = nn.BatchNorm1d(2)
    assert {*_torch.MODULE_CONTENTS, *_torch.MODULE_FORWARD_HOOKS} < set(vars(module))
    names = _torch.script_attribute_names(torch.jit.script(module))
    assert {"weight", "running_mean", "training"} <= set(names)
