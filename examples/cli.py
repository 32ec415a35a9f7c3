"""The flags and the fitting that the short examples share."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch


def start(name: str, about: str, iterations: int, argv: list[str] | None) -> tuple[int, Path]:
    """Read the flags and seed PyTorch. Returns the iterations to run and the plot's path."""
    flags = read_flags(common_flags(name, about, iterations), argv)
    # These tensors are too small to share out; more threads would only wait for each other.
    torch.set_num_threads(1)
    return flags.iterations, flags.out / f"{name}.png"


def common_flags(name: str, about: str, iterations: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--iterations", type=int, default=iterations, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help=f"folder for {name}.png; default: results"
    )
    return parser


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Also checks the common flags, makes the output folder and seeds PyTorch."""
    flags = parser.parse_args(argv)
    if flags.iterations < 1:
        parser.error(f"--iterations must be at least 1, got {flags.iterations}")
    try:  # find out now, not after training
        flags.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {flags.out} as the output folder: {error}")
    torch.manual_seed(flags.seed)
    return flags


def print_recovered(names: tuple[str, ...], truth: torch.Tensor, found: torch.Tensor) -> None:
    for name, true, value in zip(names, truth.tolist(), found.tolist(), strict=True):
        print(f"{name} {true:.3g}, recovered {value:.4g}, error {abs(value / true - 1):.2%}")


def least_squares(
    residual: Callable[[torch.Tensor], torch.Tensor], guess: torch.Tensor, iterations: int
) -> torch.Tensor:
    """By L-BFGS, on logarithms, which keep the parameters positive."""
    logarithms = guess.log().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [logarithms], max_iter=iterations, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = residual(logarithms.exp()).square().mean()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return logarithms.detach().exp()
