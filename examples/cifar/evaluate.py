"""Score a checkpoint with other solvers, steps and tolerances, without retraining.

python examples/cifar/evaluate.py runs/cpu --method euler rk4 dopri5 --h 1 0.25 --tol 1e-1 1e-3
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from examples.cifar import checkpoint, data
from examples.cifar.batches import scoring_batches
from examples.cifar.checkpoint import Checkpoint
from examples.cifar.cluster import DEVICES, Cluster, choose_device
from examples.cifar.config import Config, check_range
from examples.cifar.errors import RunError, reported
from examples.cifar.folder import RunFolder
from examples.cifar.scoring import score
from examples.cifar.solver import FIXED_STEP_METHODS, METHODS

HEADER = f"{'solver':<32}{'accuracy, %':>14}{'loss':>8}{'evaluations':>13}{'seconds':>9}"
ROW = "{solver:<32}{percent:>14}{loss:>8.3f}{evaluations:>13.1f}{seconds:>9.1f}"


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or the folder of its run")
    parser.add_argument(
        "--method", nargs="+", type=str.lower, choices=METHODS, help="default: the run's"
    )
    parser.add_argument("--h", nargs="+", type=float, help="steps for each fixed-step method")
    parser.add_argument("--tol", nargs="+", type=float, help="rtol = atol for each adaptive one")
    parser.add_argument("--json", action="store_true", help="print JSON lines, not a table")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    data.add_flags(parser)
    return parser.parse_args(argv)


def variants(trained: Config, flags: argparse.Namespace) -> Iterator[tuple[str, Config]]:
    """The run's own settings, then each combination that the flags ask for."""
    yield "as trained", trained
    if not (flags.method or flags.h or flags.tol):
        return
    methods = flags.method or [trained.method]
    _check_sweep(methods, flags.h, flags.tol)
    # The baseline's residual branches are fields too, so any checkpoint can be solved as an ODE.
    base = replace(trained, model="ode", gradient="aca")
    for method in methods:
        if method in FIXED_STEP_METHODS:
            for h in flags.h:
                yield f"{method}, h = {h:g}", replace(base, method=method, h=h)
            continue
        for rtol, atol in [(tol, tol) for tol in flags.tol or []] or [(base.rtol, base.atol)]:
            changed = replace(base, method=method, rtol=rtol, atol=atol)
            yield f"{method}, rtol = {rtol:g}", changed


def _check_sweep(methods: list[str], h: list[float] | None, tol: list[float] | None) -> None:
    check_range("tol", tol)
    fixed = [method for method in methods if method in FIXED_STEP_METHODS]
    if tol and fixed == methods:
        raise RunError("--tol is for adaptive methods; name one with --method")
    if fixed and not h:
        raise RunError(f"--method {fixed[0]} takes fixed steps; give their size with --h")
    if h and not fixed:
        raise RunError("--h is for fixed-step methods; name one with --method")


def evaluate(
    saved: Checkpoint, config: Config, split: data.Split, cluster: Cluster
) -> dict[str, Any]:
    model = config.build_model(saved.classes, cluster.device)
    model.load_state_dict(saved.model)
    started = time.perf_counter()
    result = score(model, scoring_batches(split, config.batch_size, cluster), cluster, config.amp)
    seconds = time.perf_counter() - started
    return vars(result) | {"standard_error": result.standard_error, "seconds": seconds}


def report(flags: argparse.Namespace) -> None:
    path = flags.checkpoint
    saved = checkpoint.load(RunFolder(path).checkpoint_file if path.is_dir() else path)
    configs = dict(variants(saved.config, flags))  # a bad flag fails before any slow work
    cluster = Cluster(choose_device(flags.device))
    dataset = data.load(data.source_from_flags(flags, saved.data_source), flags.data_root)
    if dataset.classes != saved.classes:
        raise RunError(f"the model has {saved.classes} classes and the data {dataset.classes}")
    if not flags.json:
        print(f"{len(dataset.test):,} held-out images, after epoch {len(saved.history)}\n{HEADER}")
    for name, config in configs.items():
        row = {"solver": name} | evaluate(saved, config, dataset.test, cluster)
        percent = f"{100 * row['accuracy']:.1f} ± {100 * row['standard_error']:.1f}"
        print(json.dumps(row) if flags.json else ROW.format(percent=percent, **row), flush=True)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    with reported():
        report(flags)


if __name__ == "__main__":
    main()
