"""A solve among the rest of PyTorch: checkpointing, compiling, replicas and saving."""

import copy
import io
import pickle
import threading
from itertools import product
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import aca
from tests.conftest import needs_cuda
from tests.helpers import (
    INV_E,
    MODES,
    TIGHT,
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    every_mode,
    gradients,
    leaf,
    quick,
)
from tests.scenarios import Flow

pytestmark = pytest.mark.usefixtures("float64")

WRAPPERS = {
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "non_reentrant": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "save_on_cpu": lambda f, x: saved_on_cpu(f, x),
    "compiled": lambda f, x: torch.compile(lambda x: f(x.sin()).cos(), backend="aot_eager")(x),
}


def saved_on_cpu(f, x):
    with torch.autograd.graph.save_on_cpu():
        return f(x)


@pytest.mark.parametrize(
    ("wrapper", "mode"),
    quick(
        product(WRAPPERS, MODES),
        *product(WRAPPERS.keys() - {"compiled"}, MODES),
        *product(["compiled"], ["aca-adaptive", "checkpoints-fixed"]),
    ),
)
@pytest.mark.mostly_slow(3)
def test_inside(wrapper, mode):
    def scenario(solve):
        torch.compiler.reset()
        func, x, w = Net(nn.Dropout(0.2)), torch.randn(4, 3, requires_grad=True), leaf(0.5)

        def model(x):
            scale = w.exp()
            return solve(lambda t, z: scale * func(t, z), x, t_eval=[0.5, 1]).tanh()

        WRAPPERS[wrapper](model, x).sum().backward()
        return gradients([x, w, *func.parameters()])

    assert_matches_backprop(scenario, MODES[mode])


def test_flow_inside_a_checkpoint_is_solved_just_twice():
    func, x, solves = Flow(), torch.randn(4, 3, requires_grad=True), []
    func.noise = torch.randn(4, 3)

    def model(x):
        solves.append(1)
        return aca.solve(func, (x, torch.zeros(4)), method="rk4", h=0.25).z[1]

    checkpoint(model, x, use_reentrant=False).sum().backward()
    assert len(solves) == 2


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_resnet_under_checkpoint_sequential(use_reentrant):
    resnet = torchvision.models.resnet18(num_classes=3)
    inner = resnet.layer1[1]
    resnet.layer1[1] = aca.ODEBlock(Autonomous(inner), method="RK12", rtol=0.1, atol=0.1)
    stem = nn.Sequential(*list(resnet.children())[:4])
    model = nn.Sequential(stem, resnet.layer1, resnet.layer2)
    x = torch.randn(2, 3, 16, 16, requires_grad=True)
    found = []
    for run in (model, lambda x: checkpoint_sequential(model, 3, x, use_reentrant=use_reentrant)):
        model.zero_grad()
        run(x).square().mean().backward()
        found.append(gradients(model.parameters()))
    assert_same(*found)


class Autonomous(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, t, z):
        return self.net(z)


def replica_of(module):
    """What `nn.parallel.replicate` makes on a GPU: parameters become plain non-leaf attributes."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = replica_of(child)
    for name, parameter in module._parameters.items():
        setattr(replica, name, parameter.clone())
    return replica


@every_mode
@pytest.mark.parametrize("share", [replica_of, lambda module: module])
def test_threads(mode, share):
    block = aca.ODEBlock(Net(), mode, t1=nn.Parameter(torch.tensor(0.9)))
    batches, found = torch.randn(2, 4, 3), []
    expected = torch.autograd.grad(sum(block(x).sum() for x in batches), list(block.parameters()))

    def work(module, x):
        found.append(torch.autograd.grad(module(x).sum(), list(block.parameters())))

    threads = [threading.Thread(target=work, args=(share(block), x)) for x in batches]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_same([a + b for a, b in zip(*found, strict=True)], list(expected))


@needs_cuda
def test_data_parallel():
    block, x = aca.ODEBlock(Net(), method="rk4", h=0.25).cuda(), torch.randn(4, 3).cuda()
    models = (nn.DataParallel(block, device_ids=[0, 0]), block)
    assert_same(*(torch.autograd.grad(m(x).sum(), list(block.parameters())) for m in models))


def test_block_takes_arguments_and_overrides():
    block = aca.ODEBlock(lambda t, z, rate=0: rate * z, {"method": "euler"}, h=0.5)
    assert block.stats is None
    assert block(torch.tensor(1.0), 2.0) == 4
    assert block(torch.tensor(1.0), 2.0, h=1) == 3
    assert (block.stats.accepted, block.options.h) == (1, 0.5)
    with pytest.raises(aca.OptionError, match="rtoll"):
        aca.ODEBlock(Decay(), rtoll=1)


def test_block_registers_what_is_learned_in_its_options():
    end, scale = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(-1.0))
    block = aca.ODEBlock(
        lambda t, z, a, b, c: a * b * c * z, TIGHT, t1=end, args=(scale, torch.tensor(1.0), 1)
    )
    block(torch.tensor(1.0)).backward()
    assert list(block.state_dict()) == ["t1", "args.0"]
    assert gradients([end, scale]) == pytest.approx([-INV_E, INV_E])


def saved_and_loaded(block):
    file = io.BytesIO()
    torch.save(block, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_block_can_be_copied_after_a_solve(duplicate):
    block, x = aca.ODEBlock(Net(), t_eval=torch.tensor([0.5, 1]), checkpoints=2), torch.randn(3)
    z = block(x)
    assert torch.equal(duplicate(block)(x), z)
    assert block.stats.accepted


def test_block_saved_in_format_1_still_opens():
    block = torch.load(
        Path(__file__).parents[1] / "saved" / "block-format-1.pt", weights_only=False
    )
    assert list(block.state_dict()) == ["t1", "func.weight"]
    assert block.options.method == aca.ButcherTableau([[], [0.5]], [0, 1])
    assert (block.options.rtol, block.options.atol) == (1e-3, 1e-6)
    # z' = t·z by the midpoint rule, in two steps to t1 = 1
    assert block(torch.ones(1)).item() == pytest.approx(1.125 * (1 + 0.5 * 0.75 * 1.125))


def test_block_of_a_later_format_is_refused():
    state = aca.ODEBlock(Decay()).__getstate__() | {"format": 3}
    with pytest.raises(ValueError, match="newer aca"):
        aca.ODEBlock.__new__(aca.ODEBlock).__setstate__(state)
    assert b"aca._" not in pickle.dumps(aca.ODEBlock(Decay(), method=aca.ButcherTableau([[]], [1])))
