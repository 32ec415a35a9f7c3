"""Plot the training curves of one or several runs.

python -m examples.cifar.curves runs/aca runs/adjoint --out runs/curves.png
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Title, key in metrics.jsonl, and the factor that gives the title's unit.
PANELS = (
    ("Training loss", "train_loss", 1),
    ("Held-out accuracy, %", "test_accuracy", 100),
    ("Peak memory of a step, MB", "peak_memory_bytes", 1e-6),
    ("Forward evaluations a step", "nfe_forward", 1),
    ("Backward evaluations a step", "nfe_backward", 1),
    ("Training time, s", "train_seconds", 1),
)


def plot_curves(histories: Mapping[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (title, key, factor) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
        for history in histories.values():
            known = [metrics for metrics in history if metrics[key] is not None]
            values = [metrics[key] * factor for metrics in known]
            axes.plot([metrics["epoch"] for metrics in known], values, ".-")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if key != "test_accuracy":
            axes.set_ylim(bottom=0)
    # Without these arguments, a name with $ would be typeset, and one that starts with _ left out.
    for text in figure.axes[0].legend(figure.axes[0].lines, list(histories)).get_texts():
        text.set_parse_math(False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Plot several runs together.")
    parser.add_argument("runs", type=Path, nargs="+", help="folders that train.py wrote")
    parser.add_argument("--out", type=Path, required=True, help="the image to write")
    flags = parser.parse_args(argv)
    try:
        lines = {str(run): (run / "metrics.jsonl").read_text().splitlines() for run in flags.runs}
        histories = {name: [json.loads(line) for line in text] for name, text in lines.items()}
        plot_curves(histories).savefig(flags.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
