"""The processes that share a run: one, or the several that torchrun started."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from examples.cifar.errors import RunError

DEVICES = ("auto", "cpu", "cuda", "mps")


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier()

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        if not self.leads:
            self.wait()
        yield
        if self.leads:
            self.wait()

    def sum(self, values: Tensor) -> list[float]:
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def replicate(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model) if self.size > 1 else model

    def adopt_leaders_buffers(self, model: nn.Module) -> None:
        """Make every process score the BatchNorm statistics that go into the checkpoint."""
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)


def choose_device(name: str) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    if not available[name]:
        raise RunError(f"--device {name} is not available to this PyTorch; try --device cpu")
    if name != "cuda":
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise RunError(f"process {index} has no GPU of its own; lower --nproc-per-node")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join(device_name: str) -> Iterator[Cluster]:
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Cluster(device)
        return
    if device.type == "mps":
        raise RunError("MPS cannot be shared between processes; use one, or --device cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Cluster(device, dist.get_rank(), dist.get_world_size())
        # A process aborts if it exits while one of gloo's threads still holds a Python tensor. So
        # end on a collective that has none, and free whatever would keep those threads running.
        dist.barrier()
        gc.collect()
    finally:
        dist.destroy_process_group()
