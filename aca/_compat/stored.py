"""A `Solution` as plain data, which `torch.load` opens with its defaults."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from aca._compat.stored_old_solutions import from_format_3
from aca._field.state import Layout
from aca._solution import Solution, evaluator_of
from aca._stats import Stats
from aca._stepping.dense import DenseOutput, Evaluator

_FORMAT = 4
_TENSORS = ("t", "z", "event_t", "event_times", "reached", "failed", "switch_times")
_OF_DENSE = ("interpolants", "spans", "valid_until", "in_unit_time", "direction")
_OF_EVALUATOR = ("end", "eps", "is_whole", "last", "last_time", "event_t")

Data = dict[str, Any]


def reduce_solution(solution: Solution) -> tuple[Any, ...]:
    data = {name: getattr(solution, name) for name in _TENSORS}
    evaluator, stats = _evaluator_data(evaluator_of(solution)), dict(vars(solution.stats))
    return _open_solution, ({**data, "format": _FORMAT, "stats": stats, "evaluator": evaluator},)


def _open_solution(data: Data) -> Solution:
    """Saved files call this as `aca._open_solution`, so its name and argument must stay."""
    if data["format"] > _FORMAT:
        raise ValueError(f"This Solution has format {data['format']}; it needs a newer aca.")
    evaluator = data["evaluator"]
    if evaluator is not None:
        evaluator = _evaluator(evaluator) if data["format"] == _FORMAT else from_format_3(evaluator)
    tensors: Data = {name: data.get(name) for name in _TENSORS}
    return Solution(**tensors, stats=Stats(**data["stats"]), _evaluate=evaluator)


_open_solution.__module__ = "aca"
torch.serialization.add_safe_globals([Stats])  # which users also save by itself


def _evaluator_data(evaluator: Evaluator | None) -> Data | None:
    if evaluator is None:
        return None
    data = {name: getattr(evaluator, name) for name in _OF_EVALUATOR}
    data |= {name: getattr(evaluator.dense, name) for name in _OF_DENSE}
    data |= {"eps": float(evaluator.eps), "is_whole": bool(evaluator.is_whole)}
    return data | {"like": evaluator.layout.example(), "weights": evaluator.dense.weights.tolist()}


def _evaluator(data: Data) -> Evaluator:
    dense = DenseOutput(weights=np.array(data["weights"]), **{x: data[x] for x in _OF_DENSE})
    return Evaluator(dense, Layout(data["like"]), **{x: data[x] for x in _OF_EVALUATOR})
