"""Loss and accuracy on held-out images."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from examples.cifar.batches import Batch
from examples.cifar.cluster import Cluster
from examples.cifar.model import ResNet


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float
    images: int
    evaluations: float  # of all fields together, per batch

    @property
    def standard_error(self) -> float:
        """Of the accuracy, from the choice of images. It says nothing of the choice of seed."""
        return math.sqrt(self.accuracy * (1 - self.accuracy) / self.images)


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    # float16 would need loss scaling, and its overflows would stop an adaptive solve.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@torch.no_grad()
def score(model: ResNet, batches: Iterable[Batch], cluster: Cluster, amp: bool) -> Score:
    model.eval()
    totals = torch.zeros(5, device=cluster.device)
    for images, labels in batches:
        before = model.evaluations()
        with autocast(cluster.device, amp):
            logits = model(images).float()
        totals[0] += F.cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(1) == labels).sum()
        totals[2:] += totals.new_tensor([len(labels), model.evaluations() - before, 1])
    loss, correct, seen, evaluations, count = cluster.sum(totals)
    return Score(loss / seen, correct / seen, int(seen), evaluations / count)
