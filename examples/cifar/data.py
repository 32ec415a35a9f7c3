"""Reading and checking images, from torchvision's CIFAR or from an .npz file."""

import argparse
import hashlib
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from examples.cifar.errors import RunError

DATASETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100"}
KEYS = ("x_train", "y_train", "x_test", "y_test")
MOST_CLASSES = 10_000  # a larger label is a mistake, and would size the last layer


@dataclass(frozen=True)
class Split:
    images: Tensor  # uint8, (N, 32, 32, 3)
    labels: Tensor  # int64, (N,)

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split

    @property
    def classes(self) -> int:
        return int(self.train.labels.max()) + 1

    def fingerprint(self) -> str:
        """Tells a resumed run whether its data changed, wherever the files have moved."""
        digest = hashlib.sha256()
        for split in (self.train, self.test):
            digest.update(split.images.numpy().data)
            digest.update(split.labels.numpy().data)
        return digest.hexdigest()


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data", "A checkpoint remembers --dataset or --data.")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--dataset", choices=DATASETS, help="from torchvision; default: cifar10")
    source.add_argument("--data", type=Path, metavar="FILE.npz", help=f"holds {', '.join(KEYS)}")
    group.add_argument(
        "--data-root", type=Path, default=Path("data"), help="torchvision's folder; default: data"
    )


def source_from_flags(flags: argparse.Namespace, saved: str | None = None) -> str:
    """The name of a torchvision data set, or the absolute path of a file."""
    if flags.data:
        return str(flags.data.absolute())
    return flags.dataset or saved or "cifar10"


def load(source: str, root: Path) -> Dataset:
    arrays = read_torchvision(source, root) if source in DATASETS else read_npz(Path(source))
    train = _checked_split(arrays, "train", source)
    test = _checked_split(arrays, "test", source)
    if test.labels.max() > train.labels.max():
        raise RunError(
            f"{source}: y_test has label {int(test.labels.max())}, "
            f"but the labels of y_train end at {int(train.labels.max())}"
        )
    return Dataset(train, test)


def read_torchvision(name: str, root: Path) -> dict[str, np.ndarray]:
    """Download if need be. torchvision unpickles only files that match the official checksums."""
    try:
        from torchvision import datasets
    except ImportError as error:
        raise RunError(f"{name} needs `pip install torchvision`; or use --data FILE.npz") from error
    reader = getattr(datasets, DATASETS[name])
    arrays: dict[str, np.ndarray] = {}
    for split in ("train", "test"):
        try:
            part = reader(root, train=split == "train", download=True)
        except (
            Exception
        ) as error:  # the network, HTTP, checksum and tar layers each raise their own
            raise RunError(
                f"could not download {name} into {root}: {error}. Check the connection, or "
                f"unpack {reader.filename} there yourself, or use --data FILE.npz"
            ) from error
        arrays |= {f"x_{split}": part.data, f"y_{split}": np.asarray(part.targets)}
    return arrays


def read_npz(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise RunError(f"{path}: no such data file")
    if not zipfile.is_zipfile(path):
        raise RunError(f"{path} is not a readable .npz archive; write it with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as archive:
            if missing := [key for key in KEYS if key not in archive]:
                found = ", ".join(archive) or "nothing"
                raise RunError(f"{path} lacks {', '.join(missing)}; it holds {found}")
            return {key: np.asarray(archive[key]) for key in KEYS}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RunError(
            f"{path} is damaged, or holds pickled objects, which are never loaded: {error}"
        ) from error


def _checked_split(arrays: dict[str, np.ndarray], split: str, source: str) -> Split:
    images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
    x, y = f"{source}: x_{split}", f"{source}: y_{split}"
    if images.shape[1:] != (32, 32, 3) or len(images) == 0:
        raise RunError(f"{x} must have shape (N, 32, 32, 3) with N > 0, got {images.shape}")
    if images.dtype != np.uint8:
        raise RunError(f"{x} must be uint8 pixels from 0 to 255, got {images.dtype}")
    labels = labels[:, 0] if labels.shape == (len(images), 1) else labels  # as Keras has them
    if labels.shape != (len(images),):
        raise RunError(
            f"{y} must have shape ({len(images)},), a label an image, got {labels.shape}"
        )
    if labels.dtype.kind not in "iu":
        raise RunError(f"{y} must hold integer labels, got {labels.dtype}")
    if labels.min() < 0 or labels.max() >= MOST_CLASSES:
        raise RunError(
            f"{y} must hold labels from 0 to at most {MOST_CLASSES - 1}, "
            f"got {labels.min()} to {labels.max()}"
        )
    return Split(
        torch.from_numpy(np.ascontiguousarray(images)), torch.from_numpy(labels.astype(np.int64))
    )
