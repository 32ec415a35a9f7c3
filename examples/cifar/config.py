"""The settings that define a run, their presets, and their command-line flags."""

import argparse
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from examples.cifar.errors import RunError
from examples.cifar.model import NORMS, ResNet
from examples.cifar.solver import GRADIENTS, METHODS, Solver

SWITCH = argparse.BooleanOptionalAction
POSITIVE = ("stem_pool", "atol", "h", "epochs", "batch_size", "lr", "widths", "milestones")
NON_NEGATIVE = ("rtol", "momentum", "weight_decay", "crop_padding", "seed")


def setting(default: Any, text: str, **flag: Any) -> Any:
    """A field of `Config`, carrying the keywords of its flag."""
    return dataclasses.field(default=default, metadata={"help": text, **flag})


@dataclass(frozen=True)
class Config:
    """The defaults are the `paper` preset. Checkpoints store these fields by name."""

    model: str = setting("ode", "resnet is the plain baseline", choices=("ode", "resnet"))
    widths: tuple[int, ...] = setting(
        (64, 128, 256, 512), "channels of each stage", type=int, nargs="+"
    )
    stem_pool: int = setting(1, "shrink images by this factor after the stem", type=int)
    norm: str = setting("batch", "normalisation layers", choices=NORMS)
    zero_init: bool = setting(False, "start with fields of zero", action=SWITCH)
    gradient: str = setting("aca", "adjoint is torchdiffeq's continuous one", choices=GRADIENTS)
    method: str = setting("rk12", f"one of {', '.join(METHODS)}", type=str.lower)
    rtol: float = setting(1e-2, "relative tolerance of an adaptive method", type=float)
    atol: float = setting(1e-2, "absolute tolerance of an adaptive method", type=float)
    h: float | None = setting(None, "the fixed step, or the first adaptive one", type=float)
    epochs: int = setting(90, "passes over the training set", type=int)
    batch_size: int = setting(128, "images a step, over all processes together", type=int)
    lr: float = setting(0.1, "largest learning rate of SGD", type=float)
    schedule: str = setting(
        "steps",
        "steps divides the rate by ten after each milestone; triangle rises and falls linearly",
        choices=("steps", "triangle"),
    )
    milestones: tuple[int, ...] = setting((30, 60), "epochs, for steps", type=int, nargs="*")
    momentum: float = setting(0.9, "momentum of SGD", type=float)
    weight_decay: float = setting(5e-4, "weight decay of SGD", type=float)
    crop_padding: int = setting(4, "most pixels by which a random crop shifts", type=int)
    amp: bool = setting(False, "bfloat16 autocast", action=SWITCH)
    seed: int = setting(0, "fixes the initial weights and every batch", type=int)

    def __post_init__(self) -> None:
        for name in POSITIVE + NON_NEGATIVE:
            check_range(name, getattr(self, name), allow_zero=name in NON_NEGATIVE)
        if self.stem_pool > 32:
            raise RunError(f"--stem-pool {self.stem_pool} is larger than the 32×32 images")
        self.solver()

    def solver(self) -> Solver | None:
        if self.model == "resnet":
            return None
        return Solver(self.method, self.rtol, self.atol, self.h, self.gradient)

    def build_model(self, classes: int, device: torch.device) -> ResNet:
        torch.manual_seed(self.seed)
        model = ResNet(self.widths, self.stem_pool, self.norm, classes, self.solver())
        if self.zero_init:
            model.zero_fields()
        # Convolutions are faster with the channels last, on CPUs and on tensor cores. But torch
        # 2.14 then crashes in a strided 1 × 1 convolution of few channels.
        is_wide = all(width % 8 == 0 for width in self.widths)
        layout = torch.channels_last if is_wide else torch.contiguous_format
        return model.to(device, memory_format=layout)  # type: ignore[call-overload]

    def learning_rate(self, progress: float) -> float:
        """The rate after `progress` epochs. Being a pure function, it has no state to save."""
        if self.schedule == "steps":
            return self.lr / 10 ** sum(progress >= milestone for milestone in self.milestones)
        done = progress / self.epochs
        return self.lr * min(done / 0.2, (1 - done) / 0.8)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(name: str, value: Any, allow_zero: bool = False) -> None:
    for number in value if isinstance(value, tuple | list) else [value]:
        if number is None or (allow_zero and number == 0):
            continue
        if not 0 < number < math.inf:
            allowed = "zero or positive" if allow_zero else "positive"
            raise RunError(f"{flag_name(name)} must be finite and {allowed}, got {number}")


PRESETS = {
    "paper": Config(),
    "cpu": Config(
        widths=(16, 32, 64),
        stem_pool=2,
        zero_init=True,
        h=0.25,
        epochs=8,
        batch_size=64,
        schedule="triangle",
        crop_padding=1,
    ),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Each flag overrides the preset.")
    group.add_argument("--preset", choices=PRESETS, help="default: paper")
    for field in dataclasses.fields(Config):
        group.add_argument(flag_name(field.name), **field.metadata)


def from_flags(flags: argparse.Namespace, saved: Config | None = None) -> Config:
    """The flags, laid over the preset if one is named, or else over a resumed run's settings."""
    base = PRESETS[flags.preset] if flags.preset else saved or PRESETS["paper"]
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name in vars(base)
        if (value := getattr(flags, name)) is not None
    }
    config = dataclasses.replace(base, **given)
    _refuse_unused(config, set(given))
    if saved:
        _refuse_changes(saved, config)
    return config


def _refuse_unused(config: Config, given: set[str]) -> None:
    unused: dict[str, str] = {}
    solver = config.solver()
    if solver is None:
        unused |= dict.fromkeys(("gradient", "method", "rtol", "atol", "h"), "--model resnet")
    elif not solver.adaptive:
        unused |= dict.fromkeys(("rtol", "atol"), f"--method {config.method}")
    if config.schedule != "steps":
        unused["milestones"] = f"--schedule {config.schedule}"
    for name, reason in unused.items():
        if name in given:
            raise RunError(f"{flag_name(name)} has no effect with {reason}")


def _refuse_changes(saved: Config, config: Config) -> None:
    # The triangle is stretched over all the epochs, so their number is part of its past.
    free = {"epochs"} if saved.schedule == "steps" else set()
    changes = [
        f"{flag_name(name)} was {was} and is now {getattr(config, name)}"
        for name, was in vars(saved).items()
        if name not in free and getattr(config, name) != was
    ]
    if changes:
        raise RunError(
            f"--resume cannot change a run's settings: {'; '.join(changes)}. "
            "Leave out --preset and these flags, or start a new run with another --out"
        )
