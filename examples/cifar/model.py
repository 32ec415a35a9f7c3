"""A ResNet with two blocks a stage, the second of which may be an ODE.

With widths (64, 128, 256, 512) it is ResNet-18 in its usual form for 32×32 images, and with a
solver it is the model of Zhuang et al. (ICML 2020). Both forms have the same parameters.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from examples.cifar.solver import Solver

NORMS = ("batch", "group")


def normalisation(kind: str, channels: int) -> nn.BatchNorm2d | nn.GroupNorm:
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    return nn.GroupNorm(channels // math.gcd(16, channels), channels)  # up to 16 channels a group


class Branch(nn.Module):
    """What a residual block adds to its input: two normalised convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: str) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = normalisation(norm, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = normalisation(norm, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))


class Field(nn.Module):
    """A residual branch read as dz/dt."""

    def __init__(self, channels: int, norm: str) -> None:
        super().__init__()
        self.branch = Branch(channels, channels, 1, norm)
        # Counted here rather than read from the solver, so that all gradients are counted alike.
        self.evaluations = 0

    def forward(self, t: Tensor | None, z: Tensor) -> Tensor:
        self.evaluations += 1
        return self.branch(z).to(z.dtype)


class ResidualStep(nn.Module):
    """The baseline's second block: z + f(z), which is one Euler step over [0, 1]."""

    def __init__(self, func: Field) -> None:
        super().__init__()
        self.func = func

    def forward(self, z: Tensor) -> Tensor:
        return z + self.func(None, z)


class Stage(nn.Module):
    """An ordinary block that may change the shape, then a block that keeps it."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, norm: str, solver: Solver | None
    ) -> None:
        super().__init__()
        self.branch = Branch(inputs, outputs, stride, norm)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, normalisation(norm, outputs))
        field = Field(outputs, norm)
        self.flow = solver.layer(field) if solver else ResidualStep(field)

    def forward(self, x: Tensor, **solve_options: Any) -> Tensor:
        # Under autocast only the field runs in bfloat16; the state it is added to does not.
        z0 = (self.shortcut(x) + self.branch(x)).relu_().float()
        return self.flow(z0, **solve_options).relu()


class ResNet(nn.Module):
    """Images (N, 3, 32, 32) to logits (N, classes). Without a solver it is the plain baseline."""

    def __init__(
        self, widths: Sequence[int], stem_pool: int, norm: str, classes: int, solver: Solver | None
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, widths[0], 3, padding=1, bias=False),
            nn.MaxPool2d(stem_pool) if stem_pool > 1 else nn.Identity(),
            normalisation(norm, widths[0]),
            nn.ReLU(inplace=True),
        )
        inputs = [widths[0], *widths]
        self.stages = nn.ModuleList(
            Stage(inputs[index], width, 2 if index else 1, norm, solver)
            for index, width in enumerate(widths)
        )
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor, **solve_options: Any) -> Tensor:
        x = self.stem(images)
        for stage in self.stages:
            x = stage(x, **solve_options)
        return self.head(x.mean((2, 3)))

    def fields(self) -> list[Field]:
        return [module for module in self.modules() if isinstance(module, Field)]

    def evaluations(self) -> int:
        """Calls of all the fields so far."""
        return sum(field.evaluations for field in self.fields())

    def zero_fields(self) -> None:
        """Make every second block the identity. Small fields need few steps."""
        for field in self.fields():
            nn.init.zeros_(field.branch.norm2.weight)
