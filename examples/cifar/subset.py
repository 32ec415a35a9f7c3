"""Rebuild the subset of CIFAR-10 on which the docs' figures were measured.

python -m examples.cifar.subset data/cifar10-subset.npz
"""

import argparse
from pathlib import Path

import numpy as np

from examples.cifar.checkpoint import replacing
from examples.cifar.data import read_torchvision
from examples.cifar.errors import RunError, reported

TRAINING, HELD_OUT = slice(10_000), slice(-5_000, None)  # both of the official training images


def write_subset(path: Path, root: Path) -> None:
    if path.exists():
        raise RunError(f"{path} exists; remove it or choose another name")
    arrays = read_torchvision("cifar10", root)
    x, y = arrays["x_train"], arrays["y_train"]
    with replacing(path) as file:
        np.savez(
            file, x_train=x[TRAINING], y_train=y[TRAINING], x_test=x[HELD_OUT], y_test=y[HELD_OUT]
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the docs' subset of CIFAR-10.")
    parser.add_argument("file", type=Path, help="the .npz file to write")
    parser.add_argument("--data-root", type=Path, default=Path("data"), help="torchvision's folder")
    flags = parser.parse_args(argv)
    with reported():
        write_subset(flags.file, flags.data_root)


if __name__ == "__main__":
    main()
