"""The command-line options that the benchmarks share."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

import torch

_UNTIL_EXIT = ExitStack()


def make_parser(command: str, description: str | None, repeats: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{command}", description=description)
    parser.add_argument(
        "--device", type=device_named, default="cpu", help="cpu (default) or cuda[:N]"
    )
    parser.add_argument(
        "--repeats",
        type=_positive,
        default=repeats,
        help=f"rounds of timing, of which the median counts (default {repeats})",
    )
    parser.add_argument(
        "--out", type=Path, default="results", help="folder for the output (default results)"
    )
    return parser


def add_selection(
    parser: argparse.ArgumentParser, flag: str, choices: Collection[str], default: Collection[str]
) -> None:
    parser.add_argument(
        flag,
        nargs="+",
        choices=list(choices),
        default=list(default),
        metavar="NAME",
        help=f"any of {', '.join(choices)} (default {' '.join(default)})",
    )


def device_named(text: str) -> torch.device:
    if text == "sim":  # the stand-in of the tests, which computes on the CPU
        simdevice = importlib.import_module("tests.simdevice")
        simdevice.register()
        return _UNTIL_EXIT.enter_context(simdevice.in_use())
    kind, _, index = text.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, not {text!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(text)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)
