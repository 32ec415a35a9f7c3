"""A run's whole state in one file, which loads with `weights_only=True`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from examples.cifar.config import Config
from examples.cifar.errors import RunError

# Raise this when a key changes its name or meaning, and keep reading the older formats.
FORMAT_VERSION = 1

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    data_source: str
    data_fingerprint: str
    classes: int
    model: dict[str, Tensor]
    optimizer: dict[str, Any]
    history: list[Metrics]  # an entry for each finished epoch


def save(checkpoint: Checkpoint, path: Path) -> None:
    plain = vars(checkpoint) | {"config": asdict(checkpoint.config)}
    with replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **plain}, file)


def load(path: Path) -> Checkpoint:
    if not path.is_file():
        raise RunError(f"{path}: no such checkpoint")
    try:
        plain = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise RunError(
            f"{path} is damaged, or holds more than tensors and plain data ({type(error).__name__})"
        ) from error
    if not isinstance(plain, dict) or "format_version" not in plain:
        raise RunError(f"{path} was not written by train.py: it has no format_version")
    if plain["format_version"] != FORMAT_VERSION:
        raise RunError(
            f"{path} has format {plain['format_version']} and this code reads format "
            f"{FORMAT_VERSION}; use the version that wrote it, or a newer one"
        )
    try:
        entries = {field.name: plain[field.name] for field in fields(Checkpoint)}
        entries["config"] = Config(**plain["config"])
        return Checkpoint(**entries)
    except (KeyError, TypeError) as error:
        raise RunError(f"{path} has a missing or unknown entry: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file such that a kill or a full disk leaves all of the old one or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as the latter
        raise RunError(f"could not write {path}, which is left as it was: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
