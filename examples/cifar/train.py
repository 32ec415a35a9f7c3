"""Train an ODE-ResNet, or the plain ResNet, on CIFAR. See docs/cifar.md.

python examples/cifar/train.py --preset cpu --data FILE.npz --out runs/cpu
torchrun --nproc-per-node 4 examples/cifar/train.py --preset paper --out runs/paper
"""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from examples.cifar import config, data
from examples.cifar.checkpoint import Metrics
from examples.cifar.cluster import DEVICES, Cluster, join
from examples.cifar.errors import RunError, reported
from examples.cifar.folder import RunFolder, can_plot
from examples.cifar.trainer import Trainer


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("runs/cifar"), help="the run's folder")
    parser.add_argument("--resume", action="store_true", help="go on from its last finished epoch")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--memory-budget", help="for each ODE block, as in 500MB; more is faster")
    data.add_flags(parser)
    config.add_flags(parser)
    return parser.parse_args(argv)


def prepare(flags: argparse.Namespace, folder: RunFolder, cluster: Cluster) -> tuple[Trainer, str]:
    """A trainer, new or resumed, and the source of its data. Writes nothing into the folder."""
    saved = folder.open(flags.resume)
    settings = config.from_flags(flags, saved.config if saved else None)
    source = data.source_from_flags(flags, saved.data_source if saved else None)
    with cluster.leader_first():  # one download, not one for each process
        dataset = data.load(source, flags.data_root)
    trainer = Trainer(settings, dataset, cluster, flags.memory_budget)
    if saved:
        trainer.restore(saved)
    if len(trainer.history) > settings.epochs:
        raise RunError(f"--epochs {settings.epochs} is less than the {len(trainer.history)} done")
    cluster.wait()  # nobody may see the leader's new files and take them for an older run
    return trainer, source


def introduce(trainer: Trainer, folder: RunFolder, resume: bool) -> None:
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    print(trainer.config)
    print(f"{parameters:,} parameters on {trainer.cluster.size} × {trainer.cluster.device.type}")
    if resume:
        print(f"{folder.path} holds {len(trainer.history)} of {trainer.config.epochs} epochs")
    if not can_plot():
        print("the curves will not be plotted; that needs `pip install matplotlib`")


def summarise(metrics: Metrics) -> str:
    line = (
        "epoch {epoch}: loss {train_loss:.3f}, held-out accuracy {test_accuracy:.1%}, "
        "{nfe_forward:.1f} + {nfe_backward:.1f} evaluations a step, {train_seconds:.0f} s"
    ).format_map(metrics)
    peak = metrics["peak_memory_bytes"]
    return line if peak is None else f"{line}, peak {peak / 1e6:.0f} MB"


def train(flags: argparse.Namespace, folder: RunFolder, cluster: Cluster) -> None:
    trainer, source = prepare(flags, folder, cluster)
    if cluster.leads:
        introduce(trainer, folder, flags.resume)
        # Saves a new run's settings, and mends the metrics if a kill came between two files.
        folder.record(trainer.snapshot(source))
    while len(trainer.history) < trainer.config.epochs:
        metrics = trainer.run_epoch()
        if cluster.leads:
            folder.record(trainer.snapshot(source))
            print(summarise(metrics), flush=True)
    cluster.wait()


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    folder = RunFolder(flags.out)
    with (
        reported(),
        join(flags.device) as cluster,
        folder.locked() if cluster.leads else nullcontext(),
    ):
        train(flags, folder, cluster)


if __name__ == "__main__":
    main()
