"""Two gloo processes on loopback. One pair runs all the jobs, since starting it takes seconds."""

import datetime
import gc
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import aca
from tests.helpers import MODES, Net, assert_same, gradients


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
    if rank is None:
        return gradients(model.parameters()), True
    try:
        aca.solve(fully_shard(Net(), mesh=mesh), x)
        message = ""
    except aca.ReplayError as error:
        message = str(error)
    return [
        g.full_tensor() for g in gradients(model.parameters())
    ], 'gradient="backprop"' in message


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    jobs = (data_parallel, shared_steps, refine_together, failures, sharded)
    torch.save({job.__name__: job(rank) for job in jobs}, folder / f"{rank}.pt")
    dist.barrier()  # with the next line, keeps gloo's threads from aborting the exit
    gc.collect()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, float64):
    folder = tmp_path_factory.mktemp("ranks")
    mp.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("job", [data_parallel, shared_steps, sharded])
@pytest.mark.mostly_slow(3)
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
