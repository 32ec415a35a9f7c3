"""The line that torch's error gains when a solve runs out of memory."""

from __future__ import annotations

import torch

from aca._options import Options
from aca._stats import Stats
from aca._torch.messages import is_out_of_memory_error

_FEW = 8
_NEW_LINE = "\naca: "
_SMALLER_CALLS = "Put torch.utils.checkpoint round the model's blocks, or use a smaller batch."


def advise_in_forward(error: RuntimeError, stats: Stats, options: Options) -> None:
    """Do nothing unless memory has run out."""
    advice = []
    if stats.gradient == "backprop" and torch.is_grad_enabled():
        advice.append('gradient="aca" keeps the graph of only one step at a time.')
    elif _could_store_fewer(stats):
        advice.append(_fewer_checkpoints(stats))
    if options.t_eval is not None and options.readout is None:
        advice.append("readout keeps only what you need of each output.")
    _add_line(error, advice)


def advise_in_backward(error: RuntimeError, stats: Stats) -> None:
    advice = []
    has_stages = stats.nfe_forward > stats.accepted + 1
    if stats.gradient == "backprop":
        advice.append('gradient="aca" keeps the graph of only one step at a time.')
    elif stats.gradient == "aca" and has_stages:
        advice.append('gradient="stagewise" holds the graph of one call of func, not of a step.')
    else:
        advice.append(_SMALLER_CALLS)
    if stats.gradient in ("aca", "stagewise") and _could_store_fewer(stats):
        advice.append(_fewer_checkpoints(stats))
    _add_line(error, advice)


def _could_store_fewer(stats: Stats) -> bool:
    return stats.checkpoint_bytes > 0 and stats.accepted > _FEW and stats.checkpoints != 1


def _fewer_checkpoints(stats: Stats) -> str:
    stored = f"The stored states take {stats.checkpoint_bytes / 2**20:.3g} MiB"
    if stats.checkpoints is None:
        return f"{stored}, and checkpoints={_FEW} would store fewer."
    return f"{stored}: lower checkpoints or memory_budget."


def _add_line(error: RuntimeError, advice: list[str]) -> None:
    """The innermost of several solves has the say."""
    message = str(error)
    if is_out_of_memory_error(error) and _NEW_LINE not in message:
        error.args = (f"{message}{_NEW_LINE}{' '.join(advice or [_SMALLER_CALLS])}",)
