"""The flags that the short examples share."""

import argparse
from pathlib import Path

import torch


def start(name: str, about: str, iterations: int, argv: list[str] | None) -> tuple[int, Path]:
    """Read the flags and seed PyTorch. Returns the iterations to run and the plot's path."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--iterations", type=int, default=iterations, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help=f"folder for {name}.png; default: results"
    )
    flags = parser.parse_args(argv)
    if flags.iterations < 1:
        parser.error(f"--iterations must be at least 1, got {flags.iterations}")
    try:  # find out now, not after training
        flags.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {flags.out} as the output folder: {error}")
    torch.manual_seed(flags.seed)
    # These tensors are too small to share out; more threads would only wait for each other.
    torch.set_num_threads(1)
    return flags.iterations, flags.out / f"{name}.png"
