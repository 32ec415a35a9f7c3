"""A run's folder. The checkpoint is the truth; the metrics and the plot are derived from it."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from examples.cifar import checkpoint
from examples.cifar.checkpoint import Checkpoint, replacing
from examples.cifar.errors import RunError


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def plot_file(self) -> Path:
        return self.path / "curves.png"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second job out. The system drops the lock when this one dies, however it dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise RunError(f"cannot use {self.path} as the run's folder: {error}") from error
        with lock:
            if not _try_to_lock(lock.fileno()):
                raise RunError(f"another job is training in {self.path}; choose another --out")
            yield

    def open(self, resume: bool) -> Checkpoint | None:
        """The checkpoint to go on from, or None if the folder is free for a new run."""
        if self.checkpoint_file.exists():
            if resume:
                return checkpoint.load(self.checkpoint_file)
            raise RunError(
                f"{self.path} already holds a run; add --resume to continue it, "
                "or choose another --out"
            )
        for file in (self.metrics_file, self.plot_file):
            if file.exists():
                raise RunError(f"{file} exists with no checkpoint to resume; choose another --out")
        return None

    def record(self, state: Checkpoint) -> None:
        checkpoint.save(state, self.checkpoint_file)
        with replacing(self.metrics_file) as file:
            file.writelines(f"{json.dumps(metrics)}\n".encode() for metrics in state.history)
        if state.history and can_plot():
            from examples.cifar.curves import plot_curves

            with replacing(self.plot_file) as file:
                plot_curves({self.path.name: state.history}).savefig(file, format="png")


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def _try_to_lock(descriptor: int) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # some cluster file systems have no locks
        print(f"warning: cannot lock the run's folder against other jobs: {error}", file=sys.stderr)
    return True
