"""A `Solution` as plain data, which `torch.load` opens with its defaults.

Formats 1 and 2 were the objects themselves; `_compat.old_pickles` reads those.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from aca._problem.state import Layout
from aca._solution import Solution, evaluator_of
from aca._stats import Stats
from aca._stepping.batched.dense import SampleDense, SampleEvaluator
from aca._stepping.dense import Dense
from aca._stepping.scalar.dense import Evaluator

_FORMAT = 3
_TENSORS = ("t", "z", "event_t", "event_times", "reached", "failed")

Data = dict[str, Any]


def reduce_solution(solution: Solution) -> tuple[Any, ...]:
    data = {name: getattr(solution, name) for name in _TENSORS}
    evaluator, stats = _evaluator_data(evaluator_of(solution)), dict(vars(solution.stats))
    return _open_solution, ({**data, "format": _FORMAT, "stats": stats, "evaluator": evaluator},)


def _open_solution(data: Data) -> Solution:
    """Saved files call this as `aca._open_solution`, so its name and argument must stay."""
    if data["format"] != _FORMAT:
        raise ValueError(f"This Solution has format {data['format']}; it needs a newer aca.")
    evaluator = data["evaluator"] and _evaluator(data["evaluator"])
    tensors = {name: data[name] for name in _TENSORS}
    return Solution(**tensors, stats=Stats(**data["stats"]), _evaluate=evaluator)


_open_solution.__module__ = "aca"
torch.serialization.add_safe_globals([Stats])  # which users also save by itself


def _evaluator_data(evaluator: Any) -> Data | None:
    if evaluator is None:
        return None
    data = {"like": evaluator.layout.example(), "eps": float(evaluator.eps)}
    if (dense := evaluator.dense) is not None:
        data |= {"pieces": dense.interpolants, "coefficients": dense.coefficients.tolist()}
    if isinstance(evaluator, Evaluator):
        times = {"knots": list(map(float, dense.knots)), "knot_tensor": dense.knot_tensor}
        return data | times | {"end": float(evaluator.end), "is_whole": bool(evaluator.is_whole)}
    clock = {
        name: getattr(evaluator, name) for name in ("direction", "start", "last", "last_times")
    }
    return data | clock | {"piece_ends": dense and dense.ends}


def _evaluator(data: Data) -> Evaluator | SampleEvaluator:
    layout, coefficients = Layout(data["like"]), np.array(data.get("coefficients"))
    if "knots" in data:
        dense = Dense(data["knots"], data["knot_tensor"], data["pieces"], coefficients)
        return Evaluator(dense, layout, data["end"], data["eps"], data["is_whole"])
    interpolants = None
    if "pieces" in data:
        interpolants = SampleDense(data["pieces"], data["piece_ends"], coefficients, None)
    times = data["direction"], data["start"], data["eps"]
    return SampleEvaluator(layout, *times, data["last"], data["last_times"], interpolants)
