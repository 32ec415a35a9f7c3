"""Batches of normalised images.

An epoch's order, crops and flips depend on the seed and the epoch's number alone. So a resumed run
needs no generator state, and any number of processes sees the same batches between them.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from examples.cifar.cluster import Cluster
from examples.cifar.config import Config
from examples.cifar.data import Split

Batch = tuple[Tensor, Tensor]

PIXEL_MEAN, PIXEL_SPREAD = 120.0, 64.0  # close enough for CIFAR: a normalisation layer follows


def training_batches(split: Split, config: Config, epoch: int, cluster: Cluster) -> Iterator[Batch]:
    """This process's share of every full batch."""
    random = np.random.default_rng([config.seed, epoch])
    order = torch.from_numpy(random.permutation(len(split)))
    corners = torch.from_numpy(random.integers(2 * config.crop_padding + 1, size=(len(split), 2)))
    flips = torch.from_numpy(random.random(len(split)) < 0.5)
    for batch in order.split(config.batch_size)[: len(split) // config.batch_size]:
        mine = batch[cluster.rank :: cluster.size]
        images = crop_and_flip(split.images[mine], config.crop_padding, corners[mine], flips[mine])
        yield _to_device(images, split.labels[mine], cluster.device)


def scoring_batches(split: Split, batch_size: int, cluster: Cluster) -> Iterator[Batch]:
    """Whole batches are dealt out, since an adaptive solver's steps depend on a batch's members."""
    for start in range(0, len(split), batch_size)[cluster.rank :: cluster.size]:
        batch = slice(start, start + batch_size)
        yield _to_device(split.images[batch], split.labels[batch], cluster.device)


def crop_and_flip(images: Tensor, padding: int, corners: Tensor, flips: Tensor) -> Tensor:
    """Cut a window at `corners` (N, 2) from each zero-padded image (N, H, W, 3); mirror some."""
    padded = F.pad(images, (0, 0, padding, padding, padding, padding))
    rows = corners[:, :1] + torch.arange(images.shape[1])
    columns = corners[:, 1:] + torch.arange(images.shape[2])
    columns = torch.where(flips[:, None], columns.flip(1), columns)
    return padded[torch.arange(len(images))[:, None, None], rows[:, :, None], columns[:, None, :]]


def _to_device(images: Tensor, labels: Tensor, device: torch.device) -> Batch:
    pixels = images.to(device).permute(0, 3, 1, 2).float().contiguous()
    return (pixels - PIXEL_MEAN) / PIXEL_SPREAD, labels.to(device)
