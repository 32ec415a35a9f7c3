"""Fill a hole in an image: optimise a diffusion model's starting noise, through DDIM, so that
the sample fits the known pixels."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from tqdm import trange

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from benchmarks.memory import measure
from examples import cli

MODEL = "google/ddpm-cifar10-32"
LEARNING_RATE = 0.05


class InputError(Exception):
    """A flag's value cannot be used."""


@dataclass(frozen=True)
class Sampler:
    """Maps noise to an image in about [-1, 1]. Both have shape (1, channels, height, width)."""

    unet: UNet2DModel
    scheduler: DDIMScheduler

    @property
    def shape(self) -> tuple[int, ...]:
        size = self.unet.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return 1, self.unet.config.in_channels, height, width

    def step(self, x: Tensor, t: Tensor) -> tuple[Tensor, None]:
        prediction = self.unet(x, t).sample
        return self.scheduler.step(prediction, t, x).prev_sample, None

    def __call__(self, noise: Tensor) -> Tensor:
        image, _ = aca.scan(self.step, noise, self.scheduler.timesteps)
        return image


@dataclass(frozen=True)
class Task:
    original: Tensor
    known: Tensor
    """Of shape (height, width), and False in the hole."""

    def loss(self, image: Tensor) -> Tensor:
        return (image - self.original)[..., self.known].square().mean()


def fit(sampler: Sampler, task: Task, start: Tensor, iterations: int) -> Tensor:
    """The noise whose sample fits the known pixels."""
    noise = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([noise], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in (bar := trange(iterations, desc="fitting the noise")):
        loss = task.loss(sampler(noise))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():  # the model has only seen noise of this length
            noise *= start.norm() / noise.norm()
        bar.set_postfix(error=f"{loss.sqrt().item():.3f}", refresh=False)
    return noise.detach()


def plain_loop(sampler: Sampler, x: Tensor) -> Tensor:
    for t in sampler.scheduler.timesteps:
        x, _ = sampler.step(x, t)
    return x


def checkpointed_loop(sampler: Sampler, x: Tensor) -> Tensor:
    for t in sampler.scheduler.timesteps:
        x, _ = checkpoint(sampler.step, x, t, use_reentrant=False)
    return x


def print_peak_memory(sampler: Sampler, task: Task, noise: Tensor) -> None:
    ways: dict[str, Callable[[Tensor], Tensor]] = {
        "aca.scan": sampler,
        "checkpoint round each step": partial(checkpointed_loop, sampler),
        "plain backpropagation": partial(plain_loop, sampler),
    }

    def differentiate(name: str) -> None:
        task.loss(ways[name](noise.clone().requires_grad_())).backward()

    print("Peak tensor memory of one gradient, beside the weights:")
    for name in ways:
        peak = measure(partial(differentiate, name)).peak
        print(f"  {name:<28}{peak / 2**20:8.2f} MiB", flush=True)


def plot(task: Task, first: Tensor, fitted: Tensor) -> Figure:
    panels = {
        "Original": task.original,
        "Known pixels": task.original.where(task.known, 0),
        "First sample": first,
        "Fitted sample": fitted,
        "Hole filled": task.original.where(task.known, fitted),
    }
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        pixels = (image[0].permute(1, 2, 0).clamp(-1, 1) + 1) / 2
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def load_sampler(folder: Path | None, steps: int) -> Sampler:
    if folder is not None and not folder.is_dir():
        raise InputError(f"--model must be a folder, and {folder} is not one")
    source = MODEL if folder is None else str(folder)
    # A saved pipeline has a folder for each part. Older models keep all their files together.
    has_parts = folder is not None and (folder / "unet").is_dir()
    unet_folder = "unet" if has_parts else None
    scheduler_folder = "scheduler" if has_parts else None
    try:
        check_model(UNet2DModel.load_config(source, subfolder=unet_folder))
        # Without this flag, diffusers asks for the package accelerate.
        unet = UNet2DModel.from_pretrained(source, subfolder=unet_folder, low_cpu_mem_usage=False)
        # A clipped pixel would have no gradient.
        scheduler = DDIMScheduler.from_pretrained(
            source, subfolder=scheduler_folder, clip_sample=False
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot load a UNet and its scheduler from {source}: {error}") from error
    most = scheduler.config.num_train_timesteps
    if not 1 <= steps <= most:
        raise InputError(f"--steps must be from 1 to {most}, got {steps}")
    scheduler.set_timesteps(steps)
    return Sampler(unet.requires_grad_(False), scheduler)


def check_model(config: dict[str, object]) -> None:
    kind = config.get("_class_name")
    if kind != "UNet2DModel":
        raise InputError(f"--model must be an unconditional UNet2DModel, got {kind}")
    if config.get("num_class_embeds") or config.get("class_embed_type"):
        raise InputError("--model must be unconditional, but needs class labels")
    channels = config.get("in_channels", 3), config.get("out_channels", 3)
    if channels not in [(1, 1), (3, 3)]:
        raise InputError(
            "--model must map grey or RGB pixels to the same, "
            f"but maps {channels[0]} channels to {channels[1]}"
        )
    if not config.get("sample_size"):
        raise InputError("--model has no sample_size in its config.json")


def read_picture(flag: str, path: Path, shape: tuple[int, ...]) -> Tensor:
    """The picture's middle, scaled to this shape, with values in [-1, 1]."""
    _, channels, height, width = shape
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file).convert("RGB" if channels == 3 else "L")
    except OSError as error:
        raise InputError(f"cannot read {flag} {path}: {error}") from error
    pixels = np.atleast_3d(np.array(ImageOps.fit(picture, (width, height))))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1


def known_pixels(mask: Path | None, height: int, width: int) -> Tensor:
    if mask is None:
        known = torch.ones(height, width, dtype=torch.bool)
        known[height // 4 : -height // 4, width // 4 : -width // 4] = False
        return known
    known = read_picture("--mask", mask, (1, 1, height, width))[0, 0] < 0
    if known.all() or not known.any():
        raise InputError(
            f"--mask must be white in the hole and black elsewhere, but at {width}×{height} pixels "
            f"{mask} is all {'black' if known.all() else 'white'}"
        )
    return known


def load_task(flags: argparse.Namespace, sampler: Sampler) -> Task:
    known = known_pixels(flags.mask, *sampler.shape[2:])
    if flags.image is not None:
        return Task(read_picture("--image", flags.image, sampler.shape), known)
    with torch.no_grad():
        return Task(sampler(torch.randn(sampler.shape)).clamp(-1, 1), known)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.common_flags("inpainting", __doc__, iterations=40)
    add = parser.add_argument
    add("--model", type=Path, help=f"a folder that diffusers saved; default: download {MODEL}")
    add("--image", type=Path, help="is cropped and scaled to fit; default: a sample of the model")
    add("--mask", type=Path, help="a picture that is white in the hole; default: a central square")
    add("--steps", type=int, default=10, help="of DDIM; default: %(default)s")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    flags = cli.read_flags(parser, argv)
    try:
        sampler = load_sampler(flags.model, flags.steps)
        task = load_task(flags, sampler)
    except InputError as error:
        parser.error(str(error))

    start = torch.randn(sampler.shape)
    noise = fit(sampler, task, start, flags.iterations)
    with torch.no_grad():
        first = sampler(start)
        fitted = sampler(noise)
    before = task.loss(first).sqrt()
    after = task.loss(fitted).sqrt()
    print(f"RMS error of the known pixels, which span -1 to 1: from {before:.3f} to {after:.3f}")

    plot_file = flags.out / "inpainting.png"
    plot(task, first, fitted).savefig(plot_file)
    print(f"Saved {plot_file}")
    # This comes last, since on a larger model plain backpropagation may run out of memory.
    print_peak_memory(sampler, task, noise)


if __name__ == "__main__":
    main()
