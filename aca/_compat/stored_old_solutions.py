"""Opening a `Solution` of format 1, 2 or 3.

Formats 1 and 2 hold private objects as they were then. Those load as bare records, which have the
same facts as the plain data of format 3.
"""

from __future__ import annotations

import math
import sys
from types import ModuleType
from typing import Any

import numpy as np

from aca._field.state import Layout
from aca._problem.span import Extent
from aca._solution import Solution
from aca._stepping.dense import DenseOutput, Evaluator

_OLD_CLASSES = {
    "aca._dense": ["Dense"],
    "aca._state": ["Layout"],
    "aca._problem.state": ["Layout"],
    "aca._solution": ["Evaluator"],
    "aca._forward.dense": ["Dense", "Readings"],
    "aca._turns.dense": ["SampleDense", "SampleEvaluator"],
    "aca._problem.schedule": ["Schedule"],
}


class _Record:
    """An object of a class that is gone. Unpickling fills in its attributes."""


def from_format_3(data: dict[str, Any]) -> Evaluator:
    layout, eps = Layout(data["like"]), data["eps"]
    if "knots" in data:  # of the scalar loop
        direction = math.copysign(1, data["knots"][-1] - data["knots"][0])
        parts = data["pieces"], np.array(data["coefficients"])
        dense = DenseOutput.of_steps(data["knot_tensor"], direction, *parts)
        return Evaluator(dense, layout, dense.direction * data["end"], eps, data["is_whole"])
    *last, end = data["last"]
    end, is_whole = end.detach(), "pieces" in data
    if is_whole:
        (*members, spans), ends, weights = data["pieces"], data["piece_ends"], data["coefficients"]
        dense = DenseOutput(members, spans, ends, np.array(weights), True, data["direction"])
    else:
        dense = DenseOutput.only_at(last, end, data["direction"])
    own_times = [*data["last_times"], None]
    return Evaluator(dense, layout, end, eps, is_whole, last, own_times[-2:][0], own_times[0])


def _from_records(old: Any) -> Evaluator:
    layout = Layout.__new__(Layout)
    vars(layout).update(vars(old.layout))
    data = {**vars(old), "like": layout.example()}
    if old.dense is not None:
        dense = vars(old.dense)
        data |= dense | {"knot_tensor": dense.get("knot_tensor", dense.get("lifted"))}
        data["piece_ends"] = dense.get("ends")
    if "schedule" in data:
        data |= {"direction": old.schedule.direction, "eps": old.schedule.eps}
    return from_format_3(data)


def _set_state(solution: Solution, state: dict[str, Any]) -> None:
    records = {name: _from_records(x) for name, x in state.items() if isinstance(x, _Record)}
    solution.__init__(**state | records)  # type: ignore[misc]


Solution.__setstate__ = _set_state  # type: ignore[attr-defined]
for _module, _names in _OLD_CLASSES.items():
    vars(sys.modules.setdefault(_module, ModuleType(_module))).update(
        dict.fromkeys(_names, _Record)
    )
vars(sys.modules["aca._problem.schedule"])["Extent"] = Extent
