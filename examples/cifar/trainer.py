"""The model, its optimizer, and one epoch of training."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import aca
from benchmarks.memory import measure
from examples.cifar.batches import scoring_batches, training_batches
from examples.cifar.checkpoint import Checkpoint, Metrics
from examples.cifar.cluster import Cluster
from examples.cifar.config import Config
from examples.cifar.data import Dataset
from examples.cifar.errors import RunError
from examples.cifar.scoring import autocast, score

STEP_METRICS = ("train_loss", "train_accuracy", "nfe_forward", "nfe_backward")


class Trainer:
    def __init__(
        self, config: Config, data: Dataset, cluster: Cluster, memory_budget: str | None = None
    ) -> None:
        _check_batch_size(config.batch_size, len(data.train), cluster.size)
        self.config, self.data, self.cluster = config, data, cluster
        self.model = config.build_model(data.classes, cluster.device)
        self.replica = cluster.replicate(self.model)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay
        )
        self.solve_options = _shared_step_control(config, cluster)
        if memory_budget is not None:
            self.solve_options |= _budget_options(config, cluster, memory_budget)
        self.history: list[Metrics] = []

    def restore(self, saved: Checkpoint) -> None:
        if saved.data_fingerprint != self.data.fingerprint():
            raise RunError(f"the data differ from those the run began with, {saved.data_source}")
        self.model.load_state_dict(saved.model)
        self.optimizer.load_state_dict(saved.optimizer)
        self.history = list(saved.history)

    def snapshot(self, data_source: str) -> Checkpoint:
        return Checkpoint(
            config=self.config,
            data_source=data_source,
            data_fingerprint=self.data.fingerprint(),
            classes=self.data.classes,
            model=self.model.state_dict(),
            optimizer=self.optimizer.state_dict(),
            history=self.history,
        )

    def run_epoch(self) -> Metrics:
        """Train on every full batch once, score the held-out images, and extend the history."""
        epoch = len(self.history) + 1
        started = time.perf_counter()
        metrics = {"epoch": epoch} | self._train(epoch)
        trained = time.perf_counter()
        self.cluster.adopt_leaders_buffers(self.model)
        batches = scoring_batches(self.data.test, self.config.batch_size, self.cluster)
        held_out = score(self.model, batches, self.cluster, self.config.amp)
        metrics |= {
            "test_loss": held_out.loss,
            "test_accuracy": held_out.accuracy,
            "train_seconds": trained - started,
            "test_seconds": time.perf_counter() - trained,
        }
        if not all(math.isfinite(metrics[key]) for key in ("train_loss", "test_loss")):
            raise RunError(f"the loss is not finite in epoch {epoch}; try a lower --lr")
        self.history.append(metrics)
        return metrics

    def _train(self, epoch: int) -> Metrics:
        self.replica.train()
        steps = len(self.data.train) // self.config.batch_size
        batches = training_batches(self.data.train, self.config, epoch, self.cluster)
        title = f"epoch {epoch}/{self.config.epochs}"
        totals = torch.zeros(len(STEP_METRICS), device=self.cluster.device)
        with tqdm(batches, title, steps, leave=False, disable=not self.cluster.leads) as bar:
            for index, batch in enumerate(bar):
                rate = self.config.learning_rate(epoch - 1 + (index + 0.5) / steps)
                step = partial(self._step, *batch, rate, totals)
                if index < steps - 1:
                    step()
                else:  # counting allocations slows a CPU down, so one step stands for the epoch
                    peak = _peak_bytes(step, self.cluster.device)
        means = self.cluster.sum(totals / (steps * self.cluster.size))
        return dict(zip(STEP_METRICS, means, strict=True)) | {"lr": rate, "peak_memory_bytes": peak}

    def _step(self, images: Tensor, labels: Tensor, rate: float, totals: Tensor) -> None:
        """One update. Adds its STEP_METRICS to `totals`, which spares a wait for the device."""
        before = self.model.evaluations()
        with autocast(self.cluster.device, self.config.amp):
            logits = self.replica(images, **self.solve_options)
            loss = F.cross_entropy(logits, labels)
        between = self.model.evaluations()
        loss.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        totals[0] += loss.detach()
        totals[1] += (logits.argmax(1) == labels).float().mean()
        totals[2] += between - before
        totals[3] += self.model.evaluations() - between


def _peak_bytes(step: Callable[[], None], device: torch.device) -> int | None:
    """Tensor memory above the weights and the optimizer's state.

    The process's resident size would not do: it is mostly PyTorch and the data set.
    """
    if device.type == "mps":  # it has no counter of the peak
        step()
        return None
    return measure(step, device).peak


def _shared_step_control(config: Config, cluster: Cluster) -> dict[str, Any]:
    """Have all processes take the steps that one would take on the whole batch.

    Passed with each training call and not stored in the layers, because in scoring the processes
    run different numbers of batches and must not wait for each other.
    """
    solver = config.solver()
    if cluster.size > 1 and solver and solver.adaptive and solver.gradient != "adjoint":
        return {"process_group": dist.group.WORLD}
    return {}


def _budget_options(config: Config, cluster: Cluster, memory_budget: str) -> dict[str, Any]:
    """A budget changes no result, so it is no setting of the run, and may differ on resuming."""
    solver = config.solver()
    if solver is None or solver.gradient != "aca" or (cluster.size > 1 and solver.adaptive):
        raise RunError(
            "--memory-budget needs --model ode, --gradient aca, and one process or fixed steps"
        )
    return {"memory_budget": aca.Options(memory_budget=memory_budget).memory_budget}


def _check_batch_size(batch_size: int, images: int, processes: int) -> None:
    if batch_size > images:
        raise RunError(f"--batch-size {batch_size} is more than the {images} training images")
    if batch_size % processes:
        raise RunError(f"--batch-size {batch_size} does not divide among {processes} processes")
