"""Runs the benchmarks, and writes a report for each study. All of them take about an hour."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.contest import Settings
from benchmarks.inputs import WORKLOADS
from benchmarks.report import environment

STUDIES = {
    "speed": "speed",
    "small": "speed",
    "compiled": "speed",
    "first_call": "speed",
    "steps": "scaling",
    "sizes": "scaling",
    "large": "large",
    "overhead": "overhead",
    "clients": "clients",
    "stiff": "stiff",
    "defaults": "accuracy",
    "refinement": "accuracy",
    "sweeps": "sweeps",
    "methods": "sweeps",
}
"""Each is a function that yields Markdown. Its module is imported, with its peers, when it runs."""

_UNTIL_EXIT = ExitStack()


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    settings = Settings(args.device, args.repeats, args.out, args.workloads, args.contenders)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.studies or STUDIES:
        study = getattr(importlib.import_module(f"benchmarks.{STUDIES[name]}"), name)
        with (args.out / f"{name}.md").open("w", encoding="utf-8") as report:
            # Each block is written as it arrives, so a run that is stopped loses little.
            for block in chain([f"# {name}", environment(args.device)], study(settings)):
                for file in (report, sys.stdout) if block else ():
                    print(block, end="\n\n", file=file, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)

    def add_selection(flag: str, choices: Collection[str]) -> None:
        described = f"only these, of {', '.join(choices)}"
        parser.add_argument(flag, nargs="+", choices=list(choices), metavar="NAME", help=described)

    add_selection("--studies", STUDIES)
    add_selection("--workloads", WORKLOADS)
    add_selection("--contenders", CONTENDERS)
    parser.add_argument(
        "--device", type=device_named, default="cpu", help="cpu (default) or cuda[:N]"
    )
    parser.add_argument("--repeats", type=_positive, default=7, help="rounds of timing (default 7)")
    parser.add_argument(
        "--out", type=Path, default="results", help="folder for the output (default results)"
    )
    return parser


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


if __name__ == "__main__":
    main()
