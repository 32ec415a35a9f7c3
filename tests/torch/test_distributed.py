"""Two gloo processes on loopback. One pair runs all the jobs, since starting it takes seconds."""

import datetime
import gc
import itertools
import os
import re
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from filelock import FileLock
from torch import nn
from torch.utils.checkpoint import checkpoint

import aca
from tests.helpers import MODES, Net, assert_same, gradients

pytestmark = pytest.mark.spawns


class TwoSolves(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.block = aca.ODEBlock(Net(), options)

    def forward(self, x):
        return self.block(self.block(x).tanh())


def half(x, rank):
    return x if rank is None else x.chunk(2)[rank]


def batch():
    torch.manual_seed(0)
    return torch.randn(8, 3) * torch.tensor([0.1] * 4 + [3.0] * 4)[:, None]


def data_parallel(rank):
    found = {}
    for name, options in MODES.items():
        x, model = batch(), TwoSolves(options)
        wrapped = model if rank is None else nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            parts = x.chunk(2) if rank is None else [half(x, rank)]
            (sum(wrapped(part).square().mean() for part in parts) / len(parts)).backward()
        found[name] = gradients(model.parameters())
    return found


def shared_steps(rank):
    found = {}
    for name, options in {
        "default": {},
        "own norm": {"norm": lambda error: error[0].abs().max(), "method": "bosh3"},
        "checkpoints": {"checkpoints": 2, "method": "bosh3"},
    }.items():
        x, net = half(batch(), rank), Net()

        def field(t, z, net=net):
            if rank is not None:
                dist.all_reduce(torch.zeros(1))  # would hang if the ranks fell out of step
            return net(t, z[0]), z[0].square().sum(1)

        group = None if rank is None else dist.group.WORLD
        solution = aca.solve(field, (x, x[:, 0]), options, t1=3, rtol=1e-5, process_group=group)
        solution.z[1].sum().backward()
        for gradient in gradients(net.parameters()) if group else ():
            dist.all_reduce(gradient)
        found[name] = solution.stats.step_times, gradients(net.parameters())
    return found


def refine_together(rank):
    """Only one rank has a mode that the steps do not resolve."""
    rates, z0 = torch.tensor([0.1, 3.0]), torch.zeros(2, requires_grad=True)

    def field(t, z):
        if rank is not None:
            dist.all_reduce(torch.zeros(1))  # would hang if the ranks fell out of step
        return -half(rates, rank) * z

    group = None if rank is None else dist.group.WORLD
    solution = aca.solve(field, half(z0, rank), t1=3, process_group=group)
    solution.z.sum().backward()
    return solution.stats.refined, half(z0.grad / torch.exp(-3 * rates), rank).tolist()


def failures(rank):
    def broken(t, z):
        if rank == 0 and t > 0.5:
            raise KeyError
        return -z

    def fails_at_the_end(t, h, z, accepted):
        if rank == 1 and t + h >= 1:
            raise KeyError

    found = []
    for field, options in [
        (lambda t, z: z * (float("nan") if rank else 1), {}),
        (lambda t, z: rank * z * z, {"t1": 2}),
        (broken, {}),
        (lambda t, z: -z, {"callback": fails_at_the_end}),
    ]:
        try:
            aca.solve(field, torch.ones(2), options, process_group=dist.group.WORLD)
        except Exception as error:
            found.append(type(error).__name__)
    return found


def sharded(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    x, model = batch(), TwoSolves(MODES["aca-fixed"])
    if rank is not None:
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model, mesh=mesh)
    model(half(x, rank)).square().mean().backward()
    return whole_gradients(model)


def whole_gradients(model):
    found = gradients(model.parameters())
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in found]


class Blocks(nn.Module):
    """The block for the time has no input that requires grad, and the last one comes late."""

    def __init__(self):
        super().__init__()
        layers = ([nn.Linear(8, 8), nn.Tanh()] for _ in range(3))
        self.blocks = nn.ModuleList(nn.Sequential(*x) for x in layers)
        self.of_time = nn.Sequential(nn.Linear(1, 8), nn.Tanh())
        self.first = nn.Linear(3, 8)
        self.last = nn.Linear(8, 3)

    def forward(self, t, z):
        x = self.first(z) + self.of_time(t.reshape(1, 1))
        x = checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=False)
        GATHERED.append(sum(type(block[0].weight) is nn.Parameter for block in self.blocks))
        return self.last(x + (self.blocks[2](x) * (t - 0.5) ** 3 if t > 0.5 else 0))


GATHERED = [0] * 1000  # too long for a solve to restore


class Model(nn.Module):
    def __init__(self, solve):
        super().__init__()
        self.field = Blocks()
        self.head = nn.Linear(3, 3)
        self.solve = solve

    def forward(self, x):
        return self.head(self.solve(self.field, x))


def shard(model, root):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for block in [*model.field.blocks, model.field.of_time]:
        fully_shard(block, mesh=mesh)
    if root != "model":
        fully_shard(model.field, mesh=mesh)
    fully_shard(model.head if root == "field" else model, mesh=mesh)


def solving(**options):
    def solve(func, z0, group):
        return aca.solve(func, z0, options, process_group=group, switches=False).z

    return solve


def scanning(func, z0, group):
    step = lambda z, t: (z + func(t, z) / 4, None)  # noqa: E731
    return aca.scan(step, z0, torch.linspace(0, 1, 4), checkpoints=2)[0]


def at_rest(func, z0, group):
    """The steps are far too long for the gradient, and so are refined."""
    field = lambda t, z: func(t, z) - func(t, z).detach() - 5 * z  # noqa: E731
    solution = aca.solve(field, 0 * z0, t1=1.5, rtol=1e-4, process_group=group, switches=False)
    return solution.z + 1


SHARDED_SOLVES = {
    "rk4": solving(method="rk4", h=0.34),
    "stagewise": solving(method="heun2", h=0.34, gradient="stagewise", checkpoints=2),
    "budget": lambda f, z0, group: aca.solve(f, z0, method="heun2", h=0.34, memory_budget="9MB").z,
    "adaptive": solving(rtol=1e-3, t_eval=[0.4, 1]),
    "adaptive stagewise": solving(method="bosh3", rtol=1e-2, gradient="stagewise"),
    "refined": at_rest,
    "scan": scanning,
}


def sharded_by_blocks(rank):
    found = {}
    roots = itertools.cycle(["model", "field", "both"])
    for name, solve in SHARDED_SOLVES.items():
        for root in ("model", "field", "both") if name == "rk4" else [next(roots)]:
            group = None if rank is None else dist.group.WORLD
            x, model = batch(), Model(partial(solve, group=group))
            if rank is not None:
                shard(model, root)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(1 if name == "refined" else 2):
                optimizer.step()
                model(half(x, rank)).square().mean().backward()
            found[name, root] = whole_gradients(model)
    return found


def sharded_in_other_ways(rank):
    x, model = half(batch(), rank).requires_grad_(), Model(None)
    shard(model, "field")
    field, found = model.field, {}
    del GATHERED[1000:]
    torch.autograd.grad(aca.solve(field, x, method="rk4", h=0.5).z.sum(), x)
    found["left alone"] = all(weight.grad is None for weight in field.parameters())
    found["gathered"] = max(GATHERED)
    calls = {
        "steps": lambda: aca.solve(field, x, method="euler", h=0.5 / (1 + rank)),
        "scan": lambda: aca.scan(lambda z, t: (field(t, z), None), x, torch.ones(2 + rank)),
        "odeint": lambda: aca.odeint(field, x, torch.arange(2.0)),
        "nested": lambda: aca.scan(lambda z, _: (scanning(field, z, None), None), x, 2),
        "no group": lambda: aca.solve(field, x),
        "no grad": torch.no_grad()(lambda: aca.solve(field, x, t1=0.4, max_step=1 - 0.99 * rank)),
        "span": lambda: solving(t1=0.2 + 0.2 * rank, h=0.1, max_step=0.1)(
            field, x, dist.group.WORLD
        ),
        "backward": lambda: (
            solving(method="euler", h=0.25, checkpoints=1 + 3 * rank)(field, x, None)
            .sum()
            .backward()
        ),
    }
    for name, call in calls.items():
        model = Model(None)  # FSDP is not made to go on after an error
        shard(model, "field")
        field = model.field
        with pytest.raises(aca.OptionError) as caught:
            call()
        found[name] = str(caught.value)
    return found


def code_of_the_manual(rank):
    """The one block of the docs that needs several processes."""
    page = (Path(__file__).parents[2] / "docs" / "samplers.md").read_text("utf-8")
    (block,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    noise = half(batch(), rank)
    model = nn.Sequential(OrderedDict(first=nn.Linear(3, 4), f=nn.Tanh(), last=nn.Linear(4, 3)))
    exec(block, {"aca": aca, "model": model, "noise": noise, "velocity": lambda t, z: model(z)})
    return all(weight.grad.to_local().any() for weight in model.parameters())


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    jobs = (data_parallel, shared_steps, refine_together, failures, sharded)
    jobs += (sharded_by_blocks, code_of_the_manual, sharded_in_other_ways)
    torch.save({job.__name__: job(rank) for job in jobs}, folder / f"{rank}.pt")
    dist.barrier()  # with the next line, keeps gloo's threads from aborting the exit
    gc.collect()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, float64):
    """The workers of xdist share one run. Their own folders lie in one for the session."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            mp.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("job", [data_parallel, shared_steps, sharded])
def test_two_ranks_give_what_one_process_does(ranks, job):
    expected = job(None)
    for results in ranks:
        assert_same(results[job.__name__], expected, 1e-8)


def test_ranks_refine_together(ranks):
    (count, first), (other_count, second) = (results["refine_together"] for results in ranks)
    assert count == other_count > 0
    assert first + second == pytest.approx([1, 1], rel=0.01)


def test_ranks_fail_together(ranks):
    assert ranks[0]["failures"] == ["NonFiniteError", "StepSizeError", "KeyError", "SolveError"]
    assert ranks[1]["failures"] == ["NonFiniteError", "StepSizeError", "SolveError", "KeyError"]


def test_field_that_is_sharded_block_by_block_has_the_gradient_of_one_process(ranks):
    expected = sharded_by_blocks(None)
    for results in ranks:
        for (name, root), found in results["sharded_by_blocks"].items():
            # Each rank judges its own part of the gradient, and so may refine other steps.
            assert_same(found, expected[name, root], 1e-3 if name == "refined" else 1e-8)


def test_replay_frees_each_block_and_fills_grad_only_in_backward(ranks):
    for results in ranks:
        assert results["sharded_in_other_ways"]["left alone"]
        assert results["sharded_in_other_ways"]["gathered"] == 0


@pytest.mark.parametrize(
    "name", ["steps", "scan", "odeint", "nested", "no group", "no grad", "span", "backward"]
)
def test_what_sharding_rules_out_raises_on_all_ranks(ranks, name):
    for results in ranks:
        assert "FSDP shards a module" in results["sharded_in_other_ways"][name]


def test_code_of_the_manual_trains_a_sharded_model(ranks):
    assert all(results["code_of_the_manual"] for results in ranks)
